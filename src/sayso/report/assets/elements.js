// Elements and numbers. A run's text enters the page only as text nodes, never as markup.

const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);

// Children may be nested lists. Those that are false, null or undefined are left out.
function filled(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  for (const child of children.flat(Infinity)) if (child != null && child !== false) node.append(child);
  return node;
}

const html = (tag, attributes, ...children) => filled(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

function put(id, ...children) {
  byId(id).replaceChildren();
  filled(byId(id), {}, children);
}

const isNumber = (value) => typeof value === "number";
const whole = (number) => number.toLocaleString("en");
const percent = (share) => `${(100 * share).toFixed(1)}%`;
const typeset = (text) => text.replace(/e([+-])(\d)$/, "e$10$2").replaceAll("-", "−");
const updatesName = (first, last) => (first < last ? `updates ${first} to ${last}` : `update ${last}`);

// Three decimals, or three digits and an exponent for a number that those would hide.
function figure(number) {
  if (!isNumber(number)) return "–";
  const size = Math.abs(number);
  if (size && (size < 1e-3 || size >= 1e7)) return typeset(number.toExponential(2));
  return typeset(size && size < 0.01 ? number.toPrecision(3) : number.toFixed(3));
}

const signed = (number) => (number > 0 ? "+" : "") + figure(number);
