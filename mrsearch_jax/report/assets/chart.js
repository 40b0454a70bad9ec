// A line chart whose legend reads out the values under the pointer, or where the arrow keys lead.

// Round numbers that enclose low and high.
function ticks(low, high, wanted, least = 0) {
  if (high - low <= Math.max(Math.abs(high) * 1e-9, 1e-100)) {
    const margin = Math.max(Math.abs(high) / 10, least) || 1;
    [low, high] = [low >= 0 ? Math.max(0, low - margin) : low - margin, high + margin];
  }
  const rough = Math.max((high - low) / wanted, least);
  const unit = 10 ** Math.floor(Math.log10(rough));
  const step = unit * [1, 2, 5, 10].find((factor) => factor * unit >= rough * 0.999);
  const [first, last] = [Math.floor(low / step + 1e-9), Math.ceil(high / step - 1e-9)];
  return Array.from({ length: last - first + 1 }, (_, n) => (first + n) * step);
}

const extent = (values) =>
  values.reduce(([low, high], v) => [Math.min(low, v), Math.max(high, v)], [Infinity, -Infinity]);
const scale = (low, high, from, to) => (value) =>
  high === low ? (from + to) / 2 : from + ((value - low) / (high - low)) * (to - from);

// A value of null leaves a gap.
function drawLine({ source, faint, points }, x, y) {
  const isGap = (n) => (points[n]?.[1] ?? null) === null;
  const path = points.map(([at, value], n) => (isGap(n) ? "" : `${isGap(n - 1) ? "M" : "L"}${x(at)} ${y(value)}`));
  const marked = points.filter((_, n) => !isGap(n) && (points.length <= 30 || (isGap(n - 1) && isGap(n + 1))));
  const dot = ([at, value]) => svg("circle", { class: `colour-${source % COLOURS}`, cx: x(at), cy: y(value), r: 3 });
  return svg("g", { class: "series" }, svg("path", { d: path.join(""), ...stroke(source, faint) }), marked.map(dot));
}

// Each of `series` has a name, a source's index, sorted [x, y] points, and may be faint.
function drawChart(place, series, { label, xName, format, empty }) {
  const values = series.flatMap(({ points }) => points.map(([, value]) => value)).filter((value) => value !== null);
  if (!values.length) return place.replaceChildren(html("p", { class: "empty" }, empty));

  const xs = unique(series.flatMap(({ points }) => points.map(([at]) => at))).sort((a, b) => a - b);
  const [width, height, left, bottom] = [Math.max(place.clientWidth, 240), 250, 54, 214];
  const yTicks = ticks(...extent(values), 5);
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
    series.map((line) => drawLine(line, x, y)),
  );
  picture.setAttribute("aria-label", `${label}. The arrow keys read out values.`);
  const legend = html("div", { class: "legend", "aria-live": "polite" });

  let current = null; // an index into xs; with none, the legend has each line's last value
  function point(index) {
    current = index === null ? null : Math.max(0, Math.min(xs.length - 1, index));
    const at = xs[current ?? 0];
    fill(cursor, { x1: x(at), x2: x(at), visibility: current === null ? "hidden" : "visible" }, []);
    const entry = ({ name, source, faint, points }) => {
      const value = (current === null ? points.at(-1) : points.find(([own]) => own === at))?.[1] ?? null;
      const shown = html("b", {}, value === null ? NOTHING : format(value));
      return html("span", { class: "entry" }, swatch(source, faint), html("bdi", {}, name), " ", shown);
    };
    const heading = current === null ? `last ${xName}` : `${xName} ${at}`;
    legend.replaceChildren(html("span", { class: "hint" }, heading), ...series.map(entry));
  }
  picture.addEventListener("pointermove", (event) => {
    const box = picture.getBoundingClientRect();
    const distance = (n) => Math.abs(x(xs[n]) - ((event.clientX - box.left) * width) / box.width);
    point(xs.reduce((best, _, n) => (distance(n) < distance(best) ? n : best), 0));
  });
  picture.addEventListener("keydown", (event) => {
    const from = current ?? xs.length;
    const to = { ArrowLeft: from - 1, ArrowRight: from + 1, Home: 0, End: xs.length }[event.key];
    if (to === undefined || event.altKey || event.metaKey) return;
    event.preventDefault();
    point(to);
  });
  for (const name of ["pointerleave", "blur"]) picture.addEventListener(name, () => point(null));
  point(null);
  place.replaceChildren(picture, legend);
}
