// Pictures: BabyAI's grid, and the critic's values.

const COLOURS = {
  r: ["red", "#e5484d"],
  g: ["green", "#30a46c"],
  b: ["blue", "#3b76e0"],
  p: ["purple", "#9a5bd6"],
  y: ["yellow", "#e9b90f"],
  e: ["grey", "#858b98"],
};

// Each thing's name, its path in a cell of side 1, and whether the path is filled.
const THINGS = {
  k: ["key", "M.5 .42a.13 .13 0 1 1 .01 0V.86M.51 .66h.16M.51 .82h.16", false],
  o: ["ball", "M.24 .5a.26 .26 0 1 0 .52 0a.26 .26 0 1 0 -.52 0", true],
  x: ["box", "M.22 .22h.56v.56h-.56zM.22 .42h.56", false],
  O: ["open door", "M.08 .08h.12v.84h-.12z", false],
  D: ["closed door", "M.1 .1h.8v.8h-.8zM.68 .5h.04", false],
  L: ["locked door", "M.1 .1h.8v.8h-.8zM.1 .1l.8 .8M.9 .1l-.8 .8", false],
  f: ["floor", "M.3 .3h.4v.4h-.4z", true],
  g: ["goal", "M.08 .08h.84v.84h-.84z", true],
  v: ["lava", "M.1 .35q.2 -.2 .4 0t.4 0M.1 .65q.2 -.2 .4 0t.4 0", false],
};

// A BabyAI snapshot's parts, or null for any other snapshot.
function readGrid(snapshot) {
  const found = /^grid1 (\S+) (\d+),(\d+),([0-3]) (\S\S)$/.exec(snapshot ?? "");
  if (!found) return null;
  const [x, y, direction] = found.slice(2, 5).map(Number);
  return {
    rows: found[1].split("/").map((row) => row.match(/../g) ?? []),
    x,
    y,
    direction,
    carried: found[5],
  };
}

function thingName(cell) {
  return cell[0] in THINGS && cell[1] in COLOURS ? `${COLOURS[cell[1]][0]} ${THINGS[cell[0]][0]}` : null;
}

function drawThing(cell, x, y) {
  const [, d, solid] = THINGS[cell[0]];
  const stroke = COLOURS[cell[1]][1];
  const look = { stroke, fill: solid ? stroke : "none", "stroke-width": 0.1, style: "stroke-linecap: round" };
  return svg("path", { d, ...look, transform: `translate(${x} ${y})` }, svg("title", {}, thingName(cell)));
}

// The last of `grids`, with the way that the agent came through the others.
function drawGrid(grids) {
  const { rows, x, y, direction } = grids.at(-1);
  const [width, height] = [rows[0].length, rows.length];
  const cells = rows.flatMap((row, y) => row.map((cell, x) => [cell, x, y]));
  const squares = (chosen) => chosen.map(([, x, y]) => `M${x} ${y}h1v1h-1z`).join("");
  const transform = `translate(${x + 0.5} ${y + 0.5}) rotate(${90 * direction})`;
  return svg(
    "svg",
    { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": "The whole grid" },
    svg("path", { class: "lines", fill: "none", d: squares(cells) }),
    svg("path", { class: "wall", d: squares(cells.filter(([cell]) => cell === "##")) }),
    svg("polyline", { class: "trail", points: grids.map(({ x, y }) => `${x + 0.5},${y + 0.5}`).join(" ") }),
    cells.filter(([cell]) => thingName(cell)).map((place) => drawThing(...place)),
    svg("path", { class: "agent", d: "M.36 0L-.3 .3L-.14 0L-.3 -.3z", transform }, svg("title", {}, "agent")),
  );
}

// The value at every step, with a dot on the present one.
function drawValues(values, present) {
  const low = Math.min(...values);
  const span = Math.max(...values) - low || 1;
  const points = values.map((value, at) => [
    (120 * at) / (values.length - 1),
    28 - (26 * (value - low)) / span,
  ]);
  const [cx, cy] = points[present];
  return svg("svg", {}, svg("polyline", { points: points.join(" ") }), svg("circle", { cx, cy, r: 3.5 }));
}
