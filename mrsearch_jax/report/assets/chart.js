// A line chart whose legend reads out the values under the pointer or a finger, or where the arrow keys lead.

// Returns round numbers that enclose low and high.
function ticks(low, high, wanted, least = 0) {
  if (high - low <= Math.max(Math.abs(high) * 1e-9, 1e-100)) {
    const margin = Math.max(Math.abs(high) / 10, least) || 1;
    low = low >= 0 ? Math.max(0, low - margin) : low - margin;
    if (high !== 1) high += margin; // shares end at 1
  }
  const rough = Math.max((high - low) / wanted, least);
  const unit = 10 ** Math.floor(Math.log10(rough));
  const step = unit * [1, 2, 5, 10].find((factor) => factor * unit >= rough * 0.999);
  const first = Math.floor(low / step + 1e-9);
  const last = Math.ceil(high / step - 1e-9);
  return Array.from({ length: last - first + 1 }, (_, n) => (first + n) * step);
}

const extent = (values) =>
  values.reduce(([low, high], v) => [Math.min(low, v), Math.max(high, v)], [Infinity, -Infinity]);
const scale = (low, high, from, to) => (value) =>
  high === low ? (from + to) / 2 : from + ((value - low) / (high - low)) * (to - from);

const isKnown = ([, value]) => value !== null;

// Returns the stretches between the gaps, which values of null leave.
function stretches(points) {
  const found = [[]];
  for (const point of points) {
    if (isKnown(point)) found.at(-1).push(point);
    else found.push([]);
  }
  return found.filter((stretch) => stretch.length);
}

// Returns a function that keeps a band within the range that `values` can have: a share lies between 0 and 1, and a
// count is never negative.
function clampLike(values) {
  const [least, most] = extent(values);
  const floor = least >= 0 ? 0 : -Infinity;
  const ceiling = least >= 0 && most <= 1 ? 1 : Infinity;
  return (value) => Math.min(Math.max(value, floor), ceiling);
}

// Draws one series. A smoothed line has the true one behind it, and its dots stay on the true values.
function drawLine({ colour, faint, points, smooth }, x, y, clamp) {
  const trace = (stretch) => `M${stretch.map(([at, value]) => `${x(at)} ${y(value)}`).join("L")}`;
  const line = (own) => svg("path", { d: stretches(own).map(trace).join(""), ...stroke(colour, faint) });
  const edge = (stretch, side) => stretch.map(([at, value, spread]) => [at, clamp(value + side * spread)]);
  const outline = (stretch) => `${trace([...edge(stretch, 1), ...edge(stretch, -1).reverse()])}Z`;
  const hasBand = points.some((point) => point.length > 2);
  const band = () => svg("path", { class: "band", d: stretches(smooth ?? points).map(outline).join("") });
  const isSparse = points.length <= 30 && !smooth;
  const marked = stretches(points).flatMap((stretch) => (isSparse || stretch.length === 1 ? stretch : []));
  const dot = ([at, value]) => svg("circle", { cx: x(at), cy: y(value), r: 3 });
  return svg(
    "g",
    { class: `series colour-${colour % COLOURS}` },
    hasBand && band(),
    smooth ? [svg("g", { class: "unsmoothed" }, line(points)), line(smooth)] : line(points),
    unique([...marked, ...points.slice(-1).filter(isKnown)]).map(dot),
  );
}

// Returns the legend's entry for a series, with its true value at `at`, or else the latest one before that.
function legendEntry({ name, colour, faint, points, smooth }, at, { xName, format }) {
  const index = points.findLastIndex(([own]) => own <= at);
  const [own = at, value = null, spread] = points[index] ?? [];
  const shown = value === null ? NOTHING : format(value) + (spread === undefined ? "" : PLUS_MINUS + format(spread));
  const remarks = [
    own !== at && `at ${xName} ${own}`,
    smooth && value !== null && `smoothed ${format(smooth[index][1])}`,
  ];
  const remark = remarks.some(Boolean) && html("small", {}, ` (${remarks.filter(Boolean).join(", ")})`);
  const label = html("span", {}, swatch(colour, faint), html("bdi", {}, name));
  return html("span", { class: "entry" }, label, " ", html("span", { class: "value" }, html("b", {}, shown), remark));
}

// Each of `series` has a name, a colour and sorted [x, y] points, or [x, y, spread] for a band. It may be `faint`, and
// have `smooth` points as well. If it is a mean, `seedValues` are the values that it was made from.
function drawChart(place, series, { label, xName, format, empty }) {
  const known = series.flatMap(({ points }) => points.filter(isKnown));
  const clamp = clampLike([...known.map(([, value]) => value), ...series.flatMap(({ seedValues }) => seedValues ?? [])]);
  const values = known.flatMap(([, value, spread = 0]) => [clamp(value - spread), clamp(value + spread)]);
  if (!values.length) return place.replaceChildren(html("p", { class: "empty" }, empty));

  const xs = unique(series.flatMap(({ points }) => points.map(([at]) => at))).sort((a, b) => a - b);
  const yTicks = ticks(...extent(values), 5);
  const left = 10 + 7.5 * Math.max(...yTicks.map((tick) => format(tick).length));
  const width = Math.max(place.clientWidth, 240);
  const height = 250;
  const bottom = 214;
  const xTicks = ticks(xs[0], xs.at(-1), width / 70, 1).filter((at) => at >= xs[0] && at <= xs.at(-1));
  const x = scale(xs[0], xs.at(-1), left + 10, width - 16);
  const y = scale(yTicks[0], yTicks.at(-1), bottom, 10);
  const cursor = svg("line", { class: "cursor", y1: 10, y2: bottom, visibility: "hidden" });
  const picture = svg(
    "svg",
    { class: "chart", viewBox: `0 0 ${width} ${height}`, tabindex: 0, role: "img" },
    yTicks.map((tick) => [
      svg("line", { class: "grid", x1: left, x2: width, y1: y(tick), y2: y(tick) }),
      svg("text", { x: left - 6, y: y(tick) + 4, "text-anchor": "end" }, format(tick)),
    ]),
    xTicks.map((tick) => svg("text", { x: x(tick), y: bottom + 17, "text-anchor": "middle" }, String(tick))),
    svg("text", { x: (left + width) / 2, y: height - 3, "text-anchor": "middle" }, xName),
    cursor,
    series.map((line) => drawLine(line, x, y, clamp)),
  );
  picture.setAttribute("aria-label", `${label}. The arrow keys read out values.`);
  const legend = html("div", { class: "legend", "aria-live": "polite" });

  let current = null; // an index into xs; with none, the legend has each line's last value
  function point(index) {
    current = index === null ? null : Math.max(0, Math.min(xs.length - 1, index));
    const at = xs.at(current ?? -1);
    fill(cursor, { x1: x(at), x2: x(at), visibility: current === null ? "hidden" : "visible" }, []);
    const heading = html("span", { class: "hint" }, current === null ? `last ${xName}` : `${xName} ${at}`);
    legend.replaceChildren(heading, ...series.map((line) => legendEntry(line, at, { xName, format })));
  }
  const showValues = () => legend.scrollIntoView({ block: "nearest" });
  function follow(event) {
    const box = picture.getBoundingClientRect();
    const distance = (n) => Math.abs(x(xs[n]) - ((event.clientX - box.left) * width) / box.width);
    point(xs.reduce((best, _, n) => (distance(n) < distance(best) ? n : best), 0));
  }
  for (const name of ["pointerdown", "pointermove"]) picture.addEventListener(name, follow);
  picture.addEventListener("keydown", (event) => {
    const from = current ?? xs.length;
    const to = { ArrowLeft: from - 1, ArrowRight: from + 1, Home: 0, End: xs.length }[event.key];
    if (to === undefined || event.altKey || event.metaKey) return;
    event.preventDefault();
    point(to);
    showValues();
  });
  // A finger leaves as it lifts, which is just when the values can be read.
  picture.addEventListener("pointerleave", (event) => event.pointerType === "mouse" && point(null));
  picture.addEventListener("focus", () => picture.matches(":focus-visible") && showValues());
  picture.addEventListener("blur", () => point(null));
  point(null);
  place.replaceChildren(picture, legend);
}
