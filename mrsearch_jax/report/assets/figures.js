// The sections above the trajectories: runs, curves, accuracy and settings.

const ticked = sources.map(() => html("input", { type: "checkbox", checked: "" }));
const curves = sources.map((source) => new Map(source.curves));
const metrics = unique(curves.flatMap((own) => [...own.keys()])).sort();
const datasets = unique([null, ...sources.flatMap(({ accuracy }) => accuracy.map(({ dataset }) => dataset))]);

function showRuns() {
  const rows = sources.map((source, index) => {
    const latest = source.accuracy.findLast(({ dataset }) => dataset === null);
    const lastStep = Math.max(0, ...source.curves.map(([, points]) => points.at(-1)[0]));
    return [
      html("label", {}, ticked[index], swatch(index), html("bdi", {}, source.name)),
      source.is_run ? `training, ${counted(lastStep, "step")}` : `evaluation, ${counted(latest.count, "question")}`,
      percent(latest?.final),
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
  return points.map(([step, value], n) => {
    const recent = points.slice(Math.max(0, n + 1 - count), n + 1).filter(([, earlier]) => earlier !== null);
    return [step, value === null ? null : sum(recent.map(([, earlier]) => earlier)) / recent.length];
  });
}

function showCurves() {
  const metric = metrics[byId("metric").value];
  const series = sources.flatMap(({ name }, source) => {
    if (!ticked[source].checked || !curves[source].has(metric)) return [];
    return [{ name, source, points: smoothed(curves[source].get(metric), Number(byId("smoothing").value)) }];
  });
  const empty = "No ticked run has a value of this metric.";
  drawChart(byId("curves-chart"), series, { label: `${metric} by step`, xName: "step", format: figure, empty });
}

function showAccuracy() {
  const dataset = datasets[byId("dataset").value];
  const rows = sources.flatMap(({ name, is_run, accuracy }, source) =>
    accuracy
      .filter((row) => ticked[source].checked && row.dataset === dataset)
      .map((row) => ({ ...row, source, run: name, name: is_run ? `${name}, ${row.label}` : name })),
  );
  const series = rows.map(({ name, source, is_start, by_episode }) => {
    return { name, source, faint: is_start, points: by_episode.map((value, n) => [n + 1, value]) };
  });
  const empty = "No ticked run was evaluated on this. The reward_episode curves show training, episode by episode.";
  const format = (value) => `${figure(100 * value)}%`;
  drawChart(byId("accuracy-chart"), series, { label: "Accuracy by episode", xName: "episode", format, empty });

  const episodes = [...Array(Math.max(0, ...rows.map((row) => row.by_episode.length))).keys()];
  const headings = [
    "Name",
    "Measured",
    "Questions",
    ...episodes.map((n) => `Episode ${n + 1}`),
    "Final",
    "95% interval",
  ];
  const cells = rows.map((row) => [
    [swatch(row.source, row.is_start), html("bdi", {}, row.run)],
    row.label,
    whole(row.count),
    ...episodes.map((n) => percent(row.by_episode[n])),
    html("b", {}, percent(row.final)),
    row.interval.map(percent).join(" to ") || NOTHING,
  ]);
  byId("scores-table").replaceChildren(table("Held-out scores", "figures", headings, cells));
  byId("scores").hidden = !rows.length;
}

// Runs are compared with runs and evaluations with evaluations, since the two record different things.
function showSettings(kind, group) {
  if (!group.length) return;
  const settings = group.map((source) => new Map(source.settings));
  const rows = unique(settings.flatMap((own) => [...own.keys()]))
    .sort()
    .map((name) => [name, ...settings.map((own) => own.get(name) ?? "not recorded")]);
  const differs = ([, ...values]) => unique(values).length > 1;
  const [different, shared] = [rows.filter(differs), rows.filter((row) => !differs(row)).map((row) => row.slice(0, 2))];
  const place = byId("settings");
  if (different.length) {
    const label = `Where the ${kind}s differ`;
    const headings = ["Setting", ...group.map(({ name }) => name)];
    place.append(html("h3", {}, label), table(label, "settings different", headings, different));
  }
  if (!shared.length) return;
  const owner = group.length > 1 ? `that the ${kind}s share` : `of the ${kind}`;
  const label = `${counted(shared.length, "setting")} ${owner}`;
  place.append(html("details", {}, html("summary", {}, label), table(label, "settings", ["Setting", "Value"], shared)));
}

function showCharts() {
  showCurves();
  showAccuracy();
}

setOptions(byId("metric"), [...metrics.entries()]);
setOptions(
  byId("dataset"),
  datasets.map((name, index) => [index, name ?? "mean of all"]),
);
const telling = ["eval/em", "reward"].find((name) => curves.some((own) => own.get(name)?.length > 2));
byId("metric").value = Math.max(0, metrics.indexOf(telling ?? "reward"));
byId("curves").hidden = document.querySelector("nav a").hidden = !metrics.length;
showRuns();
showSettings(
  "run",
  sources.filter((source) => source.is_run),
);
showSettings(
  "evaluation",
  sources.filter((source) => !source.is_run),
);
showCharts();
for (const id of ["runs", "curves", "accuracy"]) byId(id).addEventListener("change", showCharts);
addEventListener("resize", showCharts);
