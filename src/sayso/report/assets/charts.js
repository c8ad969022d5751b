// The curves. uPlot draws them, and this file lets the mouse and the keyboard read each point.

const FONT = `11px ${getComputedStyle(document.body).fontFamily}`;
const themed = (name) => getComputedStyle(document.body).getPropertyValue(name);
const isEvaluation = ({ kind }) => kind === "test" || kind === "validation";
const several = data.runs.length > 1;
const colourOf = (series) =>
  several ? data.colours[series.experiment] : themed(isEvaluation(series) ? "--held-out" : "--accent");
const faded = (colour, share) => `color-mix(in srgb, ${colour} ${100 * share}%, transparent)`;

const ruler = Object.assign(document.createElement("canvas").getContext("2d"), { font: FONT });
const widest = (labels) => Math.max(0, ...(labels ?? []).map((label) => ruler.measureText(label).width));
const shortSteps = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 4 }).format;

// Each tick with all the digits that it has, and all of them in one notation.
function tickLabels(ticks) {
  const size = Math.max(...ticks.map(Math.abs));
  const exact = ticks.map((tick) => (Math.abs(tick) < size / 1e9 ? 0 : Number(tick.toPrecision(8))));
  return exact.map((tick) =>
    typeset(tick && (size < 1e-3 || size >= 1e6) ? tick.toExponential() : String(tick)),
  );
}

function lineOf(series, large) {
  const { kind, points } = series;
  const stroke = () => (kind === "seed" ? faded(colourOf(series), large ? 0.45 : 0.25) : colourOf(series));
  const dotted = isEvaluation(series) || points.length < 3;
  return {
    stroke,
    width: { seed: 1, validation: 1, test: 1 }[kind] ?? (large ? 2 : 1.5),
    dash: kind === "validation" ? [3, 3] : undefined,
    ...(isEvaluation(series) && (kind === "test" || points.length < 3) && { paths: () => null }),
    points: {
      show: dotted,
      size: { test: 9, seed: 4 }[kind] ?? 6,
      width: 1.5,
      fill: kind === "validation" ? () => themed("--card") : stroke,
    },
  };
}

// An evaluation's interval as a bar, and the seeds' range as a band.
function drawRanges(plot, chart) {
  const { ctx } = plot;
  const xy = (steps, value) => [plot.valToPos(steps, "x", true), plot.valToPos(value, "y", true)];
  ctx.save();
  for (const series of chart.series) {
    const points = series.points.filter((point) => isNumber(point.low));
    ctx.beginPath();
    if (series.kind === "mean") {
      for (const { steps, low } of points) ctx.lineTo(...xy(steps, low));
      for (const { steps, high } of points.reverse()) ctx.lineTo(...xy(steps, high));
    } else {
      const width = (series.kind === "test" ? 5 : 2) * devicePixelRatio;
      for (const { steps, low, high } of points) {
        const [[x, top], [, bottom]] = [xy(steps, high), xy(steps, low)];
        ctx.rect(x - width / 2, top, width, bottom - top);
      }
    }
    ctx.fillStyle = faded(colourOf(series), series.kind === "mean" ? 0.12 : 0.35);
    ctx.fill();
  }
  ctx.restore();
}

function drawChart(box, chart, reach) {
  const large = Boolean(box.closest(".large"));
  const [low, high] = chart.range;
  const axis = { font: FONT, stroke: () => themed("--soft"), ticks: { show: false }, gap: 6 };
  const options = {
    width: box.clientWidth,
    height: box.clientHeight,
    padding: [8, 18, 0, 0],
    legend: { show: false },
    cursor: { show: false },
    scales: {
      x: { time: false, range: () => [-0.02 * reach, 1.02 * reach] },
      y: { range: () => [low - 0.06 * (high - low), high + 0.06 * (high - low)] },
    },
    axes: [
      {
        ...axis,
        size: 24,
        ...(large && { label: "steps", labelFont: FONT, labelSize: 14, labelGap: -2 }),
        space: 60,
        grid: { show: false },
        values: (_, ticks) => ticks.map((tick) => (Number.isInteger(tick) ? shortSteps(Math.abs(tick)) : "")),
      },
      {
        ...axis,
        size: (_, labels) => Math.ceil(widest(labels)) + 12,
        space: large ? 32 : 22,
        grid: { stroke: () => themed("--line"), width: 1 },
        values: (_, ticks) => tickLabels(ticks),
      },
    ],
    series: [{}, ...chart.series.map((series) => ({ ...lineOf(series, large), spanGaps: true }))],
    hooks: { drawAxes: [(plot) => drawRanges(plot, chart)] },
  };
  const columns = ({ points }) => [points.map((point) => point.steps), points.map((point) => point.value)];
  const plot = new uPlot(options, uPlot.join(chart.series.map(columns)), box);
  new ResizeObserver(() => plot.setSize({ width: box.clientWidth, height: box.clientHeight })).observe(box);
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => plot.redraw());
  return plot;
}

// Reading a point

const marker = html("i", { class: "marker" });
const leadsToEpisodes = (series) => data.runs.some((run) => run.name === series.run && run.episodes.length);

function tipOf(chart, series, point) {
  const source =
    {
      test: "on the problems of sayso eval",
      validation: "evaluation during training",
      mean: `${data.labels[series.experiment]}, mean over seeds`,
    }[series.kind] ??
    (several && `${data.labels[series.experiment]}, run ${series.run}`);
  const range =
    isNumber(point.low) &&
    `${series.kind === "mean" ? "seeds" : "95% interval"}: ${figure(point.low)} to ${figure(point.high)}`;
  const updates = (point.first < point.update ? "mean of " : "") + updatesName(point.first, point.update);
  const lines = [range, `${updates} · ${whole(point.steps)} steps`, source];
  return [
    html("div", {}, `${chart.name} `, html("b", {}, figure(point.value))),
    lines.map((line) => line && html("small", {}, line)),
  ];
}

function makeReadable(box, chart, plot) {
  let [series, point] = [chart.series[0], chart.series[0].points.at(-1)];
  const position = ({ steps, value }) => [plot.valToPos(steps, "x"), plot.valToPos(value, "y")];
  const least = (items, cost) => items.reduce((best, each) => (cost(each) < cost(best) ? each : best));

  function read(wantedSeries, wantedPoint) {
    [series, point] = [wantedSeries, wantedPoint ?? point];
    const [x, y] = position(point);
    Object.assign(marker.style, { left: `${x}px`, top: `${y}px`, background: colourOf(series) });
    plot.over.append(marker);
    put("tip", tipOf(chart, series, point));
    const tip = Object.assign(byId("tip"), { hidden: false });
    const { left, top } = marker.getBoundingClientRect();
    const inside = Math.max(
      4,
      Math.min(left - tip.offsetWidth / 2, document.documentElement.clientWidth - tip.offsetWidth - 4),
    );
    const clear = top > tip.offsetHeight + 8 ? top - tip.offsetHeight - 8 : top + 20;
    Object.assign(tip.style, { left: `${scrollX + inside}px`, top: `${scrollY + clear}px` });
  }

  function readNearest({ clientX, clientY }) {
    const { left, top } = plot.over.getBoundingClientRect();
    const distance = ([, each]) => {
      const [x, y] = position(each);
      return Math.hypot(left + x - clientX, (top + y - clientY) / 4); // The pointer mostly chooses the step.
    };
    read(
      ...least(
        chart.series.flatMap((own) => own.points.map((each) => [own, each])),
        distance,
      ),
    );
  }

  function leave() {
    marker.remove();
    byId("tip").hidden = true;
  }

  function follow() {
    if (!leadsToEpisodes(series)) return;
    leave();
    openUpdate(series.run, point.update);
  }

  const along = (by) => read(series, series.points[series.points.indexOf(point) + by]);
  function across(by) {
    const next = chart.series.at((chart.series.indexOf(series) + by) % chart.series.length);
    read(
      next,
      least(next.points, (each) => Math.abs(each.steps - point.steps)),
    );
  }

  // A finger cannot hover, so its first tap only reads.
  let tapped = null;
  box.onclick = (event) => {
    readNearest(event);
    if (event.pointerType !== "touch" || tapped === point) follow();
    tapped = point;
  };
  box.onpointermove = readNearest;
  box.onpointerleave = (event) => event.pointerType === "touch" || leave();
  box.onblur = leave;
  box.onfocus = () => read(series, point);
  takeKeys(box, {
    ArrowLeft: () => along(-1),
    ArrowRight: () => along(1),
    Home: () => read(series, series.points[0]),
    End: () => read(series, series.points.at(-1)),
    ...(chart.series.length > 1 && { ArrowUp: () => across(-1), ArrowDown: () => across(1) }),
    Enter: follow,
    Escape: leave,
  });
}

const toPoint = ([steps, first, update, value, low, high]) => ({ steps, first, update, value, low, high });
const everySeries = data.charts.flatMap((chart) => chart.series);
for (const series of everySeries) series.points = series.points.map(toPoint);
const reach = everySeries.reduce((most, series) => Math.max(most, series.points.at(-1).steps), 1);
data.charts.forEach((chart, index) => {
  const box = byId(`plot${index}`);
  makeReadable(box, chart, drawChart(box, chart, reach));
});
