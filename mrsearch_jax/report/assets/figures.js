// The sections above the trajectories: runs, curves, accuracy and settings.

const ticked = sources.map(() => html("input", { type: "checkbox", checked: "", autocomplete: "off" }));
const swatches = sources.map(() => html("span"));
const curves = sources.map((source) => new Map(source.curves));
const datasets = unique([null, ...sources.flatMap(({ accuracy }) => accuracy.map(({ dataset }) => dataset))]);

const tickedSources = () => [...sources.keys()].filter((source) => ticked[source].checked);

// A score, with its interval below it.
const withInterval = (score, interval) => [percent(score), interval?.length > 0 && html("small", {}, range(interval))];

// Takes pairs of a reason, and the sources that it keeps off a chart.
function showAbsent(place, ...reasons) {
  const names = (absent) => absent.map((source, n) => [n > 0 && ", ", html("bdi", {}, sources[source].name)]);
  const lines = reasons.filter(([, absent]) => absent.length);
  place.replaceChildren(...lines.map(([reason, absent]) => html("span", {}, `${reason}: `, names(absent))));
}

function showRuns() {
  const rows = sources.map((source, index) => {
    const latest = source.accuracy.findLast(({ dataset }) => dataset === null);
    const lastStep = Math.max(0, ...source.curves.map(([, points]) => points.at(-1)[0]));
    return [
      html("label", {}, ticked[index], swatches[index], html("bdi", {}, source.name)),
      source.is_run ? `training, ${counted(lastStep, "step")}` : `evaluation, ${counted(latest.count, "question")}`,
      withInterval(latest?.final, latest?.interval),
      ...["", "fixed", "broken"].map((outcome) => whole(storedCount(source.parts, outcome))),
      whole(trajectories.filter((trajectory) => trajectory.source === index).length),
    ];
  });
  const headings = ["Name", "Kind", "Held-out score, %", "Trajectories", "Fixed", "Broken", "On this page"];
  byId("runs-table").append(table("Runs", "figures", headings, rows));
  for (const { name, notes } of sources) {
    byId("notes").append(...notes.map((note) => html("li", {}, html("bdi", {}, name), `: ${note}`)));
  }
}

function smoothed(points, count) {
  return points.map(([step, ...figures], n) => {
    const recent = points.slice(Math.max(0, n + 1 - count), n + 1).filter(isKnown);
    const mean = (column) => sum(recent.map((point) => point[column + 1])) / recent.length;
    return [step, ...figures.map((value, column) => (value === null ? null : mean(column)))];
  });
}

function showCurves() {
  const [metric, meaning] = metrics[byId("metric").value] ?? ["", ""];
  const count = Number(byId("smoothing").value);
  const lines = tickedSources()
    .filter((source) => curves[source].has(metric))
    .map((source) => ({ name: sources[source].name, source, points: curves[source].get(metric) }));
  const series = bySeeds(lines)
    .map((seeds) => meanLine(seeds))
    .map((line) => ({ ...line, smooth: count > 1 ? smoothed(line.points, count) : null }));
  const empty = "No ticked run has a value of this metric.";
  drawChart(byId("curves-chart"), series, { label: `${metric} by step`, xName: "step", format: figure, empty });
  byId("meaning").textContent = meaning;
  const absent = tickedSources().filter((source) => sources[source].is_run && !curves[source].has(metric));
  const behind = bySeeds(lines).flatMap(seedsWithGaps);
  showAbsent(
    byId("curves-absent"),
    ["Without this metric", absent],
    ["The mean leaves out the steps at which these have no value", behind],
  );
}

function showAccuracy() {
  const dataset = datasets[byId("dataset").value];
  const rows = tickedSources().flatMap((source) =>
    sources[source].accuracy.filter((row) => row.dataset === dataset).map((row) => ({ ...row, source })),
  );
  const groups = bySeeds(rows, ({ label }) => label);
  const series = groups
    .filter((seeds) => seeds.some((row) => row.by_episode.length))
    .map((seeds) => {
      const named = (name) => (sources[seeds[0].source].is_run ? `${name}, ${seeds[0].label}` : name);
      const lines = seeds.map(({ source, is_start, by_episode }) => {
        const points = by_episode.map((value, n) => [n + 1, value]);
        return { name: named(sources[source].name), source, faint: is_start, points };
      });
      return meanLine(lines, named(methodOf(seeds)));
    });
  const empty = "No ticked run has this by episode. The reward_episode curves show training, episode by episode.";
  const format = (value) => `${figure(100 * value)}%`;
  drawChart(byId("accuracy-chart"), series, { label: "Accuracy by episode", xName: "episode", format, empty });

  const rowsOf = (source) => rows.filter((row) => row.source === source);
  const undrawn = tickedSources().filter((source) => rowsOf(source).every((row) => !row.by_episode.length));
  showAbsent(
    byId("accuracy-absent"),
    [dataset === null ? "Not evaluated" : "Not evaluated on this", undrawn.filter((source) => !rowsOf(source).length)],
    ["With a final score only, in the table", undrawn.filter((source) => rowsOf(source).length)],
  );
  showScores(groups);
}

// A method's mean comes before its seeds.
function showScores(groups) {
  const episodes = [...Array(Math.max(0, ...groups.flat().map((row) => row.by_episode.length))).keys()];
  const named = ({ source, is_start }, name) => [swatch(colourOf(source), is_start), html("bdi", {}, name)];
  const ofOne = (row) => [
    named(row, sources[row.source].name),
    row.label,
    whole(row.count),
    ...episodes.map((n) => withInterval(row.by_episode[n], row.episode_intervals[n])),
    html("b", {}, percent(row.final)),
    range(row.interval) || NOTHING,
  ];
  const spread = (values) => {
    const figures = overSeeds(values);
    return figures[0] === null ? NOTHING : figures.map(percent).join(PLUS_MINUS);
  };
  const ofMethod = (seeds) => [
    html("b", {}, named(seeds[0], `${methodOf(seeds)}, ${seeds.length} seeds`)),
    seeds[0].label,
    "",
    ...episodes.map((n) => spread(seeds.map((row) => row.by_episode[n]))),
    html("b", {}, spread(seeds.map((row) => row.final))),
    "",
  ];
  const cells = groups.flatMap((seeds) => [...(seeds.length > 1 ? [ofMethod(seeds)] : []), ...seeds.map(ofOne)]);
  const numbered = episodes.map((n) => `Episode ${n + 1}`);
  const headings = ["Name", "Measured", "Questions", ...numbered, "Final", "95% interval"];
  byId("scores-table").replaceChildren(table("Held-out scores", "figures", headings, cells));
  byId("scores").hidden = !groups.length;
}

// Runs are compared with runs and evaluations with evaluations, since the two record different things.
function appendSettings(place, kind, group, isOpen) {
  if (!group.length) return;
  const settings = group.map((source) => new Map(source.settings));
  const rows = unique(settings.flatMap((own) => [...own.keys()]))
    .sort()
    .map((name) => [name, ...settings.map((own) => own.get(name) ?? "not recorded")]);
  const differs = ([, ...values]) => unique(values).length > 1;
  const [different, shared] = [rows.filter(differs), rows.filter((row) => !differs(row)).map((row) => row.slice(0, 2))];
  if (different.length) {
    const label = `Where the ${kind}s differ`;
    const headings = ["Setting", ...group.map(({ name }) => name)];
    place.append(html("h3", {}, label), table(label, "settings different", headings, different));
  }
  if (!shared.length) return;
  const owner = group.length > 1 ? `that the ${kind}s share` : `of the ${kind}`;
  const label = `${counted(shared.length, "setting")} ${owner}`;
  const list = table(label, "settings", ["Setting", "Value"], shared);
  place.append(html("details", { class: kind, open: isOpen && "" }, html("summary", {}, label), list));
}

function showSettings() {
  const place = byId("settings-tables");
  const open = [...place.querySelectorAll("details[open]")].map((node) => node.className);
  place.replaceChildren();
  for (const kind of ["run", "evaluation"]) {
    const group = sources.filter(({ is_run }, source) => ticked[source].checked && is_run === (kind === "run"));
    appendSettings(place, kind, group, open.includes(kind));
  }
  if (!tickedSources().length) place.append(html("p", { class: "hint" }, "No run is ticked."));
}

function showFigures() {
  swatches.forEach((place, source) => place.replaceChildren(swatch(colourOf(source))));
  showCurves();
  showAccuracy();
  showSettings();
}

const metricNames = metrics.map(([name]) => name);
setOptions(byId("metric"), [...metricNames.entries()]);
setOptions(
  byId("dataset"),
  datasets.map((name, index) => [index, name ?? "mean of all"]),
);
const telling = ["eval/em", "reward"].find((name) => curves.some((own) => own.get(name)?.length > 2));
byId("metric").value = Math.max(0, metricNames.indexOf(telling ?? "reward"));
byId("curves").hidden = document.querySelector("nav a").hidden = !metrics.length;
byId("seed-controls").hidden = methods.length === sources.length;
showRuns();
for (const id of ["runs", "curves", "accuracy"]) byId(id).addEventListener("change", showFigures);
// A phone also resizes as its toolbar hides, which must not clear a reading.
let drawnWidth = innerWidth;
addEventListener("resize", () => {
  if (innerWidth !== drawnWidth) showFigures();
  drawnWidth = innerWidth;
});
