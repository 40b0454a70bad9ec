// The data, and the making of elements. Stored text enters the page only as text nodes, never as markup.
"use strict";

const byId = (id) => document.getElementById(id);
const { sources, methods, metrics, limits } = JSON.parse(byId("report-data").textContent);
const trajectories = JSON.parse(byId("trajectory-data").textContent);

const NOTHING = "\u2013";
const PLUS_MINUS = " \u00b1 ";
const DOT = " \u00b7 ";
const COLOURS = 8; // in style.css; later runs repeat them with other dashes
const DASHES = ["none", "8 3", "10 3 2 3"];

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (value !== false) node.setAttribute(name, value);
  }
  for (const child of children.flat(2)) {
    if (child !== false && child !== null) node.append(child);
  }
  return node;
}

const html = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

const unique = (values) => [...new Set(values)];
const sum = (values) => values.reduce((total, value) => total + value, 0);
const whole = (value) => (value === null ? NOTHING : value.toLocaleString("en"));
const counted = (count, one, many = `${one}s`) => `${whole(count)} ${count === 1 ? one : many}`;
const percent = (value) => (typeof value === "number" ? (100 * value).toFixed(1) : NOTHING);
const range = (interval = []) => interval.map(percent).join(" to ");
const asPattern = (text) => text.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&");

function figure(value) {
  if (value === null) return NOTHING;
  const size = Math.abs(value);
  if (size >= 1e6 || (size > 0 && size < 1e-3)) return Number(value.toPrecision(4)).toExponential();
  return String(size >= 1e4 ? Math.round(value) : Number(value.toPrecision(4)));
}

function stroke(index, faint = false) {
  const dash = faint ? "1 5" : DASHES[Math.floor(index / COLOURS) % DASHES.length];
  return { class: `line colour-${index % COLOURS}`, "stroke-dasharray": dash };
}

function swatch(index, faint = false) {
  const line = svg("path", { d: "M2 5H22", ...stroke(index, faint) });
  return svg("svg", { class: "swatch", width: 24, height: 10, "aria-hidden": "true" }, line);
}

// The first cell of each row is its heading. The frame takes focus, so that keys can scroll a wide table.
function table(label, kind, headings, rows) {
  const row = ([first, ...rest]) =>
    html(
      "tr",
      {},
      html("th", { scope: "row" }, first),
      rest.map((cell) => html("td", {}, cell)),
    );
  const head = html(
    "thead",
    {},
    html(
      "tr",
      {},
      headings.map((heading) => html("th", { scope: "col" }, heading)),
    ),
  );
  const frame = { class: "frame", tabindex: 0, role: "region", "aria-label": label };
  return html("div", frame, html("table", { class: kind }, head, html("tbody", {}, rows.map(row))));
}

// Takes [value, label] pairs, and keeps the choice if it is still on offer.
function setOptions(select, options) {
  const chosen = select.value;
  select.replaceChildren();
  fill(
    select,
    {},
    options.map(([value, label]) => html("option", { value }, label)),
  );
  if (options.some(([value]) => String(value) === chosen)) select.value = chosen;
}

// Of all the trajectories in the files, be they on this page or not.
function storedCount(parts, outcome = "") {
  return sum(parts.map(({ counts }) => (outcome ? (counts[outcome] ?? 0) : sum(Object.values(counts)))));
}
