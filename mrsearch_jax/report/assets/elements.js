// Reads the data, and makes elements. Stored text enters the page only as text nodes, never as markup.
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
const decimal = (value) => (typeof value === "number" ? value.toFixed(3) : NOTHING);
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

// Returns a table in which the first cell of each row is its heading.
function table(label, kind, headings, rows) {
  const columnHeading = (text) => html("th", { scope: "col" }, text);
  const cell = (content) => html("td", {}, content);
  const row = ([first, ...rest]) => html("tr", {}, html("th", { scope: "row" }, first), rest.map(cell));
  const head = html("thead", {}, html("tr", {}, headings.map(columnHeading)));
  const body = html("tbody", {}, rows.map(row));
  // The frame takes focus, so that keys can scroll a wide table.
  const frame = { class: "frame", tabindex: 0, role: "region", "aria-label": label };
  return html("div", frame, html("table", { class: kind }, head, body));
}

// Fills a menu from [value, label] pairs, and keeps the choice if it is still on offer.
function setOptions(select, options) {
  const chosen = select.value;
  const elements = options.map(([value, label]) => html("option", { value }, label));
  select.replaceChildren();
  fill(select, {}, elements);
  if (options.some(([value]) => String(value) === chosen)) select.value = chosen;
}

// Counts the trajectories in the files, be they on this page or not. A group is a column's value, such as "type=easy".
function storedCount(parts, outcome = "", group = null) {
  const countsOf = (part) => (group === null ? part.counts : (new Map(part.groups).get(group) ?? {}));
  const total = (counts) => (outcome ? (counts[outcome] ?? 0) : sum(Object.values(counts)));
  return sum(parts.map(countsOf).map(total));
}

// Returns a link within the page, to the present view with other values for some of the fields that view.js saves.
function viewLink(section, changes, ...children) {
  const link = html("a", { href: `#${section}` }, children);
  function update() {
    const view = currentView();
    for (const [name, values] of Object.entries(changes)) {
      view.delete(name);
      for (const value of values) view.append(name, value);
    }
    link.hash = `${section}&${view}`;
  }
  for (const event of ["focus", "pointerenter", "click"]) link.addEventListener(event, update);
  return link;
}

// Trajectories go by name, so that a link outlasts a newer report of the same runs. A URL holds no lone surrogate.
const inUrl = (name) => new URLSearchParams({ name }).get("name");
const placeOf = ({ source, part, line, branch }) =>
  inUrl(`${sources[source].name}/${part}/${line}${branch ? `.${branch}` : ""}`);
