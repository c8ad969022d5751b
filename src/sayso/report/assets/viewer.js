// The episode viewer: which episodes are listed, and which episode and step are open.

const STEP_MILLISECONDS = 600;
const VERDICTS = {
  successes: { tone: "good", mark: "✓ ", word: "success, " },
  failures: { tone: "bad", mark: "✕ ", word: "failure, " },
  none: { tone: "", mark: "", word: "" },
};

let place = {}; // `run`, `update`, `show`, `episode` and `step`, as the page's address holds them
let run = null;
let listed = []; // the newest first
let episode = null;
let at = 0;
let timer = null;

// A return above 0 is no success unless the run defines it so.
const verdictOf = (each) =>
  !run.judged || each.has_success === false ? "none" : each.success ? "successes" : "failures";
const lastStep = () => episode.steps.length - (finalState(episode) ? 0 : 1);

function address(wanted) {
  return `#${new URLSearchParams(Object.entries(wanted).filter(([, value]) => value))}`;
}

// Shows what `changes` ask for, and keeps it in the address, so that a reload comes back to it.
function go(changes) {
  show({ ...place, ...changes });
  history.replaceState(null, "", address(place));
}

function show(wanted) {
  const hadFocus = byId("viewer").contains(document.activeElement);
  const inList = byId("list").contains(document.activeElement);
  if (!run || ["run", "update", "show"].some((key) => wanted[key] !== place[key])) list(wanted);
  const found = run.episodes.find((each) => each.number === Number(wanted.episode));
  if (wanted.episode && !found) put("sampled", `Episode ${wanted.episode} is not among those on this page.`);
  byId("viewer").hidden = !(found ?? listed[0]);
  if ((found ?? listed[0]) !== episode) openEpisode(found ?? listed[0]);
  if (episode) openStep(Math.floor(Number(wanted.step)) - 1 || 0);
  place = {
    run: run.name,
    update: wanted.update,
    show: wanted.show,
    episode: episode?.number,
    step: at ? at + 1 : null,
  };
  // The keys must go on working when the focused button has been replaced or disabled.
  const focused = document.activeElement;
  if (inList) byId("list").querySelector("[aria-current=true]")?.focus({ preventScroll: true });
  else if (hadFocus && (focused.disabled || !byId("viewer").contains(focused)))
    byId("viewer").focus({ preventScroll: true });
}

// The list

function list(wanted) {
  run =
    data.runs.find((each) => each.name === wanted.run) ??
    data.runs.find((each) => each.episodes.length) ??
    data.runs[0];
  const update = Number(wanted.update);
  // In an update in which no episode ended, the next to end are those that it played.
  const span = update ? (run.spans.find((each) => each.last >= update) ?? run.spans.at(-1)) : null;
  const spans = span ? [span] : run.spans;
  const [all, successes] = ["episodes", "successes"].map((key) =>
    spans.reduce((sum, each) => sum + each[key], 0),
  );
  const logged = { episodes: all, successes, failures: all - successes };
  const kind = run.judged && ["successes", "failures"].includes(wanted.show) ? wanted.show : "episodes";
  listed = run.episodes
    .filter((each) => !span || (span.first <= each.update && each.update <= span.last))
    .filter((each) => kind === "episodes" || (kind === "successes") === Boolean(each.success))
    .reverse();

  const spanName = (each) => updatesName(each.first, each.last);
  const kindName = (key) => `${key === "episodes" ? "all results" : key} (${whole(logged[key])})`;
  choices(
    "run",
    data.runs.map((each) => [each.name, each.name]),
    run.name,
  );
  choices(
    "update",
    [["", "all updates"], ...run.spans.map((each) => [each.last, spanName(each)])],
    span?.last ?? "",
  );
  choices("filter", run.judged && all ? Object.keys(logged).map((key) => [key, kindName(key)]) : [], kind);
  const missed =
    span && (update < span.first || update > span.last) ? `No episode ended in update ${update}. ` : "";
  put(
    "sampled",
    missed,
    all ? sampleNote(kind, logged[kind], span ? ` of ${spanName(span)}` : "") : NO_EPISODES,
  );
  put("list", listed.map(listRow));
  episode = null;
}

const NO_EPISODES = "No episode is logged: none has ended yet, or the run learns from a data set.";

function sampleNote(kind, logged, scope) {
  if (!logged) return `There are no ${kind} among the episodes${scope}.`;
  if (listed.length === logged) return `Showing all ${kind}${scope} (${whole(logged)}).`;
  const counts = `Showing ${whole(listed.length)} of the ${whole(logged)} ${kind}${scope}`;
  const bias = run.judged && kind === "episodes" ? " The sample favours the rarer result." : "";
  return `${counts}: the page has no room for the other ${whole(logged - listed.length)}.${bias}`;
}

function choices(id, options, chosen) {
  put(
    id,
    options.map(([value, text]) => html("option", { value }, text)),
  );
  byId(id).value = chosen;
  byId(id).hidden = options.length < 2;
}

function listRow(each) {
  const { tone, mark } = VERDICTS[verdictOf(each)];
  const [question, answer] = preview(each);
  const about = `update ${each.update}${each.length > 1 ? ` · ${each.length} steps` : ""}`;
  const row = html(
    "button",
    { tabindex: -1 },
    html("span", {}, html("b", { class: tone }, mark, figure(each.return)), html("small", {}, about)),
    html("small", {}, question),
    html("span", { class: "reply" }, answer),
  );
  row.onclick = () => open(each);
  return row;
}

// Scrolls a row's own list, where scrollIntoView would move the page as well.
function reveal(row) {
  const list = row.parentNode;
  const lowest = row.offsetTop + row.offsetHeight - list.clientHeight;
  list.scrollTop = Math.min(row.offsetTop, Math.max(list.scrollTop, lowest));
}

// The episode

function open(wanted) {
  if (wanted) go({ episode: wanted.number, step: null });
}

function members() {
  const { update, group } = episode;
  const found =
    episode.members > 1 ? run.episodes.filter((each) => each.update === update && each.group === group) : [];
  return found.sort((one, other) => (other.advantage ?? other.return) - (one.advantage ?? one.return));
}

function openEpisode(wanted) {
  pause();
  episode = wanted;
  if (!episode) return;
  const { tone, word } = VERDICTS[verdictOf(episode)];
  byId("verdict").className = tone;
  put("verdict", `${word}return ${figure(episode.return)}`);
  const about = [`update ${episode.update}`, `seed ${episode.seed}`];
  if (isNumber(episode.advantage)) about.push(`advantage ${signed(episode.advantage)}`);
  if (episode.stop === "time_limit") about.push("cut at the time limit");
  if (!isWhole(episode))
    about.push(`the page has room for the first ${episode.steps.length} of its ${episode.length} steps`);
  put(
    "about",
    about.join(" · "),
    " · ",
    html("a", { href: address({ run: run.name, episode: episode.number }) }, "link"),
  );
  const columns = Object.entries(episode.columns);
  put(
    "columns",
    columns.map(([name, value]) => html("div", {}, html("dt", {}, name), html("dd", {}, value))),
  );

  const [whole, group] = [isConversation(episode), members()];
  byId("stepper").hidden = whole;
  put("conversation", whole && conversation(episode));
  put("group", group.length > 0 && groupView(group, episode, open));
  const hint = (keys, text) => [keys.map((key) => [html("kbd", {}, key), " "]), `${text}\u2003`];
  const sideways = whole
    ? group.length > 1 && hint(["←", "→"], "group")
    : [hint(["←", "→"], "step"), hint(["p"], "play")];
  put("keys", sideways, hint(["j", "k"], "episode"));

  const rows = [...byId("list").children];
  const current = listed.indexOf(episode);
  rows.forEach((row, index) =>
    filled(row, { "aria-current": index === current, tabindex: index === Math.max(current, 0) ? 0 : -1 }, []),
  );
  if (rows[current]) reveal(rows[current]);
}

function openStep(wanted) {
  const stepped = !isConversation(episode);
  at = stepped ? Math.max(0, Math.min(wanted, lastStep())) : 0;
  put("goal", episode.steps[at]?.goal ?? episode.goal ?? `Episode ${whole(episode.number)}`);
  put("step", stepped && stepView(episode, at));
  put("position", at < episode.steps.length ? `step ${at + 1} of ${episode.length}` : "the end");
  Object.assign(byId("slider"), { max: lastStep(), value: at });
  byId("back").disabled = at === 0;
  byId("forward").disabled = at >= lastStep();
  if (at >= lastStep()) pause();
  for (const row of byId("step").querySelectorAll(".chosen")) reveal(row);
  for (const text of byId("step").querySelectorAll(".prompt")) text.scrollTop = text.scrollHeight;
}

function move(by) {
  if (!isConversation(episode)) return go({ step: at + 1 + by });
  const group = members();
  open(group[group.indexOf(episode) + by]);
}

function pause() {
  clearInterval(timer);
  timer = null;
  put("run-through", "Play");
}

function playOrPause() {
  if (timer || isConversation(episode)) return pause();
  if (at >= lastStep()) go({ step: null });
  timer = setInterval(() => move(1), STEP_MILLISECONDS);
  put("run-through", "Pause");
}

// Where a point of a curve leads.
function openUpdate(name, update) {
  go({ run: name, update: Math.max(update, 1), show: null, episode: null, step: null });
  byId("episodes").scrollIntoView();
  byId("viewer").focus({ preventScroll: true });
}

const KEYS = {
  ArrowLeft: () => move(-1),
  ArrowRight: () => move(1),
  j: () => open(listed[listed.indexOf(episode) + 1]),
  k: () => open(listed[listed.indexOf(episode) - 1]),
  p: playOrPause,
};

// Calls the action of a key that is pressed alone, while `element` has the focus.
function takeKeys(element, actions) {
  element.addEventListener("keydown", (event) => {
    if (
      event.altKey ||
      event.ctrlKey ||
      event.metaKey ||
      event.shiftKey ||
      !Object.hasOwn(actions, event.key)
    )
      return;
    event.preventDefault();
    actions[event.key]();
  });
}

function followAddress() {
  const wanted = Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
  show(wanted);
  if (wanted.run) byId("episodes").scrollIntoView();
}

takeKeys(byId("viewer"), KEYS);
takeKeys(byId("list"), { ArrowDown: KEYS.j, ArrowUp: KEYS.k });
byId("back").onclick = KEYS.ArrowLeft;
byId("forward").onclick = KEYS.ArrowRight;
byId("run-through").onclick = playOrPause;
byId("slider").oninput = (event) => go({ step: Number(event.target.value) + 1 });
for (const [id, key] of [
  ["run", "run"],
  ["update", "update"],
  ["filter", "show"],
]) {
  byId(id).onchange = (event) => go({ [key]: event.target.value, episode: null, step: null });
}
window.onhashchange = followAddress;
followAddress();
