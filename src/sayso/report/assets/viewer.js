// The episode viewer: which episode and step are open, and how each is shown.

const byId = (id) => document.getElementById(id);
const runs = JSON.parse(byId("data").textContent);
const STEP_MILLISECONDS = 600;

let listed = []; // the episodes in the list, newest first
let episode = null;
let at = 0;
let timer = null;

const figure = (number) => (typeof number === "number" ? number.toFixed(3).replace("-", "−") : "–");
const percent = (share) => `${(100 * share).toFixed(1)}%`;
const shownRun = () => runs[byId("run").selectedIndex];

// An episode's verdict, by its success. A return above 0 is no success unless the run defines it so.
const VERDICTS = {
  true: { tone: "good", mark: "✓", word: "success, " },
  false: { tone: "bad", mark: "✕", word: "failure, " },
  null: { tone: "", mark: "", word: "" },
};
const success = (each) => (shownRun().judged && each.has_success !== false ? Boolean(each.success) : null);

function put(id, ...children) {
  byId(id).replaceChildren();
  filled(byId(id), {}, children);
}

function openRun() {
  const run = shownRun();
  put("sampled", run.note);
  byId("viewer").hidden = run.episodes.length === 0;
  const kinds = new Set(run.episodes.map((each) => String(success(each))));
  byId("filter").hidden = !kinds.has("true") && !kinds.has("false");
  for (const option of byId("filter").options) option.disabled = option.index > 0 && !kinds.has(option.value);
  if (byId("filter").selectedOptions[0].disabled) byId("filter").value = "all";
  const wanted = byId("filter").value;
  listed = run.episodes.filter((each) => wanted === "all" || String(success(each)) === wanted).reverse();
  put("list", listed.map(listRow));
  openEpisode(0);
}

function listRow(each, place) {
  const cells = [each.update, each.length, figure(each.return)].map((text) => html("span", {}, text));
  const { tone, mark } = VERDICTS[success(each)];
  const row = html("button", {}, html("span", { class: tone }, mark), cells);
  row.onclick = () => openEpisode(place);
  return row;
}

function openEpisode(place) {
  if (!listed[place]) return;
  pause();
  episode = listed[place];
  const rows = [...byId("list").children];
  rows.forEach((row, index) => filled(row, { "aria-current": index === place, tabindex: index === place ? 0 : -1 }, []));
  reveal(rows[place]);
  const { tone, word } = VERDICTS[success(episode)];
  byId("verdict").className = tone;
  put("verdict", `${word}return ${figure(episode.return)}`);
  const about = [`Episode ${episode.number.toLocaleString("en")}`, `update ${episode.update}`, `seed ${episode.seed}`];
  if (episode.stop === "time_limit") about.push("cut at the time limit");
  if (episode.steps.length < episode.length) {
    about.push(`the page has room for the first ${episode.steps.length} of its ${episode.length} steps`);
  }
  put("about", about.join(" · "));
  byId("slider").max = episode.steps.length - 1;
  openStep(0);
}

// Scrolls a row's own list, where scrollIntoView would move the page as well.
function reveal(row) {
  const list = row.parentNode;
  const lowest = row.offsetTop + row.offsetHeight - list.clientHeight;
  list.scrollTop = Math.min(row.offsetTop, Math.max(list.scrollTop, lowest));
}

function openStep(wanted) {
  const last = episode.steps.length - 1;
  at = Math.max(0, Math.min(wanted, last));
  const steps = episode.steps.slice(0, at + 1);
  const step = steps[at];
  byId("slider").value = at;
  byId("back").disabled = at === 0;
  byId("forward").disabled = at >= last;
  byId("step").hidden = !step;
  put("position", `step ${at + 1} of ${episode.length}`);
  put("goal", step?.goal ?? episode.goal ?? `Episode ${episode.number.toLocaleString("en")}`);
  if (at >= last) pause();
  if (!step) return;
  byId("step").className = step.candidates ? "" : "written";
  byId("seen").hidden = step.observation === step.prompt;
  put("observation", step.observation ?? "");
  showPicture(steps);
  (step.candidates ? showChoice : showReply)(step);
  showNumbers(steps);
  showPrompt(steps);
}

function showPicture(steps) {
  const grid = readGrid(steps[at].snapshot);
  if (!grid) return put("picture", steps[at].snapshot ? html("pre", {}, steps[at].snapshot) : []);
  const carried = thingName(grid.carried);
  const grids = steps.map((step) => readGrid(step.snapshot)).filter(Boolean);
  put("picture", drawGrid(grids), carried ? html("p", { class: "note" }, `Carrying: ${carried}`) : []);
}

function showChoice({ candidates, probabilities, action }) {
  const chosen = candidates.indexOf(action);
  put("decided", probabilities?.length ? "Candidates, with the chosen one marked" : "Candidates: a demonstration");
  const rows = candidates.map((text, index) => {
    const share = probabilities?.[index];
    return html(
      "div",
      { class: index === chosen ? "candidate chosen" : "candidate" },
      html("span", {}, text),
      html("i", { style: `width: ${percent(share ?? 0)}` }),
      html("span", {}, typeof share === "number" ? percent(share) : ""),
    );
  });
  put("action", rows);
  if (rows[chosen]) reveal(rows[chosen]);
}

function showReply({ action, tokens, logprobs, finished }) {
  put("decided", finished === false ? "Reply, cut at its length limit" : "Reply");
  const bars = (logprobs ?? []).map((logprob, index) => {
    const share = percent(Math.exp(logprob));
    return html("span", { title: `token ${tokens?.[index]}: ${share}` }, html("i", { style: `height: ${share}` }));
  });
  const odds = [html("h4", {}, "Each token's probability"), html("div", { class: "tokens" }, bars)];
  put("action", html("pre", {}, action), bars.length ? odds : []);
}

function showNumbers(steps) {
  put("value", figure(steps[at].value));
  put("reward", figure(steps[at].reward));
  put("earned", figure(steps.reduce((sum, step) => sum + step.reward, 0)));
  const values = episode.steps.map((step) => step.value);
  const drawn = values.length > 1 && values.every((value) => typeof value === "number");
  put("values", drawn ? [html("dt", {}, "value, step by step"), html("dd", {}, drawValues(values, at))] : []);
}

// Where a history only grows, a step holds the appended text alone.
function showPrompt(steps) {
  const start = Math.max(steps.findLastIndex((step) => !step.continues), 0);
  const earlier = steps
    .slice(start, -1)
    .flatMap((step) => [html("span", { class: "earlier" }, step.prompt), html("mark", {}, step.action)]);
  byId("read").hidden = !steps[at].prompt && !earlier.length;
  put("prompt", earlier, steps[at].prompt ?? "");
  byId("prompt").scrollTop = byId("prompt").scrollHeight;
}

function pause() {
  clearInterval(timer);
  timer = null;
  put("run-through", "Play");
}

function playOrPause() {
  if (timer) return pause();
  if (at >= episode.steps.length - 1) openStep(0);
  timer = setInterval(() => openStep(at + 1), STEP_MILLISECONDS);
  put("run-through", "Pause");
}

const KEYS = {
  ArrowLeft: () => openStep(at - 1),
  ArrowRight: () => openStep(at + 1),
  j: () => openEpisode(listed.indexOf(episode) + 1),
  k: () => openEpisode(listed.indexOf(episode) - 1),
  p: playOrPause,
};

document.onkeydown = (event) => {
  if (byId("viewer").hidden || event.altKey || event.ctrlKey || event.metaKey || !KEYS[event.key]) return;
  event.preventDefault();
  KEYS[event.key]();
};
byId("back").onclick = KEYS.ArrowLeft;
byId("forward").onclick = KEYS.ArrowRight;
byId("run-through").onclick = playOrPause;
byId("slider").oninput = (event) => openStep(Number(event.target.value));
byId("run").onchange = byId("filter").onchange = openRun;

put("run", runs.map((run) => html("option", {}, run.name)));
byId("run").selectedIndex = Math.max(runs.findIndex((run) => run.episodes.length), 0);
byId("runs").hidden = runs.length < 2;
openRun();
