// One episode's parts as elements: a conversation, a single step, and its group.

const isWritten = (step) => !step.candidates;
// Choices and grids are stepped through. Anything else reads best as a whole.
const isConversation = ({ steps }) => steps.every((step) => isWritten(step) && !readGrid(step.snapshot));
const isWhole = (episode) => episode.steps.length === episode.length;
const asText = (value) => (typeof value === "string" ? value : (JSON.stringify(value) ?? ""));

// A message's content is text, or a list of parts.
const contentOf = ({ content }) =>
  Array.isArray(content) ? content.map((part) => part?.text ?? asText(part)).join("") : asText(content ?? "");

// What the environment said before a step's action.
const messagesOf = ({ messages, observation }, role = "environment") =>
  messages ?? (observation ? [{ role, content: observation }] : []);

// The state after the last action, in the form of a step. Null where the log or the page lacks it.
function finalState(episode) {
  const { final_observation: observation, final_messages: messages, final_snapshot: snapshot } = episode;
  return isWhole(episode) && (observation || messages?.length || snapshot)
    ? { observation, messages, snapshot }
    : null;
}

// Conversations

function conversation(episode) {
  const said = (step) => [
    step.snapshot ? bubble("state", "", html("pre", {}, step.snapshot)) : null,
    messagesOf(step, step === episode.steps[0] && !episode.goal ? "prompt" : undefined).map(message),
  ];
  const turns = episode.steps.map((step, at) => [
    step.goal ? message({ role: "goal", content: step.goal }) : null,
    said(step),
    bubble("assistant", "own", reply(step), earned(episode, at)),
  ]);
  return [turns, said(finalState(episode) ?? {})];
}

const bubble = (role, kind, ...children) =>
  html("div", { class: `message ${kind}` }, html("div", { class: "role" }, role), html("div", {}, children));

function message(said) {
  const role = [said.role, said.name ? html("small", {}, said.name) : null];
  const content = contentOf(said);
  const text = content || !said.tool_calls ? html("div", { class: "text" }, content) : null;
  return bubble(role, said.role === "tool" ? "tool" : "", text, calls(said));
}

function calls(said) {
  return (said?.tool_calls ?? []).map((call) => {
    const { name, arguments: given } = call.function ?? call;
    const pairs = given && typeof given === "object" && Object.entries(given);
    const inside = pairs
      ? pairs.map(([key, value]) => `${key}=${JSON.stringify(value)}`).join(", ")
      : asText(given);
    return html("div", { class: "call" }, html("small", {}, "calls "), `${name}(${inside})`);
  });
}

function reply(step) {
  const broken = (step.broken_calls ?? []).map((reason) =>
    html("div", { class: "call bad" }, html("small", {}, "broken call "), reason),
  );
  return [written(step), step.pieces ? null : tokenBars(step), calls(step.message), broken];
}

// A reply's text, with each token shaded by its probability.
function written({ action, pieces, logprobs }) {
  let begun = 0; // A character that takes several tokens comes with the last, and gets the product of all.
  const token = (piece, at) => {
    begun += logprobs[at];
    if (!piece && at < pieces.length - 1) return null;
    const share = Math.exp(begun);
    begun = 0;
    const look = { class: piece.includes("\n") ? "token break" : "token", style: `--share: ${share}` };
    return html(
      "span",
      { ...look, title: `${JSON.stringify(piece)}: ${percent(share)}`, "data-share": percent(share) },
      piece,
    );
  };
  return html("div", { class: "text written" }, pieces && logprobs?.length ? pieces.map(token) : action);
}

// Logs of version 0.1 have each token's id, but not its text.
function tokenBars({ tokens, logprobs }) {
  const bars = (logprobs ?? []).map((logprob, at) => {
    const share = percent(Math.exp(logprob));
    return html(
      "span",
      { title: `token ${tokens?.[at]}: ${share}` },
      html("i", { style: `height: ${share}` }),
    );
  });
  return bars.length ? html("div", { class: "bars" }, bars) : null;
}

const namedNumbers = (step) => [step.rewards, step.metrics].flatMap((named) => Object.entries(named ?? {}));
const plainly = (number) => (Number.isInteger(number) ? typeset(String(number)) : figure(number));

// The line under a reply.
function earned(episode, at) {
  const step = episode.steps[at];
  const numbers = [["reward", step.reward], ...namedNumbers(step), ["value", step.value]];
  const read = html("details", {}, html("summary", {}, "what the model read"));
  read.addEventListener("toggle", () => read.append(prompt(episode, at)), { once: true });
  return html(
    "div",
    { class: "earned" },
    step.finished === false && html("span", { class: "bad" }, "cut at the length limit"),
    !step.logprobs?.length && html("span", {}, "a demonstration"),
    numbers.map(
      ([name, value]) =>
        isNumber(value) &&
        html("span", {}, `${name} `, html("b", { class: value ? "" : "zero" }, plainly(value))),
    ),
    step.prompt ? read : null,
  );
}

// Where a history only grows, a step holds the appended text alone.
function prompt(episode, at) {
  const steps = episode.steps.slice(0, at + 1);
  const start = Math.max(
    steps.findLastIndex((step) => !step.continues),
    0,
  );
  const earlier = steps
    .slice(start, -1)
    .map((step) => [html("span", { class: "earlier" }, step.prompt), html("mark", {}, step.action)]);
  return html("pre", { class: "prompt" }, earlier, steps[at].prompt);
}

// Single steps

// The step with this number or, one past the last, the state that it led to.
function stepView(episode, at) {
  const states = [...episode.steps, finalState(episode)].slice(0, at + 1);
  const [state, isFinal] = [states[at], at === episode.steps.length];
  const seen = messagesOf(state).map(contentOf).join("\n");
  const decision = isFinal
    ? html("h4", {}, "After the last action")
    : isWritten(state)
      ? ownReply(state)
      : choice(state);
  return [
    html(
      "div",
      { class: "scene" },
      picture(states),
      html("div", { class: "decision" }, decision, stepNumbers(episode, at)),
    ),
    seen && seen !== state.prompt
      ? [html("h4", {}, "Observation"), html("pre", { class: "observation" }, seen)]
      : null,
    state.prompt ? [html("h4", {}, "Prompt"), prompt(episode, at)] : null,
  ];
}

function picture(states) {
  const { snapshot } = states.at(-1);
  const grid = readGrid(snapshot);
  if (!grid) return snapshot ? html("div", { class: "picture" }, html("pre", {}, snapshot)) : null;
  const carried = thingName(grid.carried);
  const grids = states.map((state) => readGrid(state.snapshot)).filter(Boolean);
  return html(
    "div",
    { class: "picture" },
    drawGrid(grids),
    carried && html("p", { class: "note" }, `Carrying: ${carried}`),
  );
}

function ownReply(step) {
  const title = step.finished === false ? "Reply, cut at the length limit" : "Reply";
  return [html("h4", {}, title), html("div", { class: "own" }, reply(step))];
}

function choice({ candidates, probabilities, action }) {
  const chosen = candidates.indexOf(action);
  const rows = candidates.map((text, index) => {
    const share = probabilities?.[index];
    return html(
      "div",
      { class: index === chosen ? "candidate chosen" : "candidate" },
      html("span", {}, text),
      html("i", { style: `width: ${percent(share ?? 0)}` }),
      html("span", {}, isNumber(share) ? percent(share) : ""),
    );
  });
  const title = probabilities?.length
    ? "Candidates, with the chosen one marked"
    : "Candidates: the model did not make this choice";
  return [html("h4", {}, title), html("div", { class: "candidates" }, rows)];
}

function stepNumbers({ steps }, at) {
  const step = steps[at] ?? {};
  const total = steps.slice(0, at + 1).reduce((sum, each) => sum + each.reward, 0);
  const numbers = [
    ["value", step.value],
    ["reward", step.reward],
    ...namedNumbers(step),
    ["return so far", total],
  ];
  const entry = (name, value, attributes = {}) =>
    html("div", attributes, html("dt", {}, name), html("dd", {}, value));
  const values = steps.map((each) => each.value);
  const drawn = at < steps.length && steps.length > 1 && values.every(isNumber);
  return html(
    "dl",
    { class: "numbers" },
    numbers.map(([name, value]) => isNumber(value) && entry(name, figure(value))),
    drawn && entry("value, step by step", drawValues(values, at), { class: "values" }),
  );
}

// Groups

const actionsOf = (episode) => episode.steps.map((step) => step.action).join(", ");

// The members side by side, the best first. `open` is called with the one that is clicked.
function groupView(members, present, open) {
  const count =
    members.length < present.members
      ? `${members.length} of the ${present.members}`
      : `The ${members.length}`;
  const cards = members.map((each) => {
    const tone = each.advantage > 0 ? "good" : each.advantage < 0 ? "bad" : "";
    const advantage =
      isNumber(each.advantage) &&
      html("span", {}, html("small", {}, "advantage "), html("b", { class: tone }, signed(each.advantage)));
    const button = html("button", {}, advantage, html("small", {}, `return ${figure(each.return)}`));
    button.onclick = () => open(each);
    return html(
      "div",
      { class: "member", "aria-current": each === present },
      button,
      html("div", {}, afterPrompt(each)),
    );
  });
  return [html("h4", {}, `${count} episodes of this group`), html("div", { class: "members" }, cards)];
}

// What tells a group's members apart: all that follows the first prompt.
function afterPrompt(episode) {
  if (!isConversation(episode)) return actionsOf(episode);
  const answer = (said) =>
    html("div", { class: said.role === "tool" ? "text result" : "text" }, contentOf(said));
  const brief = (step) =>
    step.message?.tool_calls?.length ? [contentOf(step.message), calls(step.message)] : written(step);
  return episode.steps.map((step, at) => [at > 0 && messagesOf(step).map(answer), brief(step)]);
}

// The question and the answer, for the list.
function preview(episode) {
  const [first, last] = [episode.steps[0] ?? {}, episode.steps.at(-1) ?? {}];
  const asked = messagesOf(first).findLast((said) => said.role !== "assistant");
  const question = episode.goal ?? (asked ? contentOf(asked) : first.prompt);
  return [question, isConversation(episode) ? last.action : actionsOf(episode)].map((text) =>
    asText(text ?? "").slice(0, 120),
  );
}
