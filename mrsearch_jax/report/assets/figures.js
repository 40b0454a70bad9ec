// The sections above the trajectories: runs, curves, accuracy, breakdowns and settings.

const ticked = sources.map(() => html("input", { type: "checkbox", checked: "", autocomplete: "off" }));
const swatches = sources.map(() => html("span"));
const curves = sources.map((source) => new Map(source.curves));
const allScores = sources.flatMap(({ accuracy }) => accuracy);
const rewardDatasets = new Set(allScores.filter((row) => row.is_reward).map(({ dataset }) => dataset));
const onlyRewards = allScores.length > 0 && allScores.every((row) => row.is_reward);
const datasets = unique([...(onlyRewards ? [] : [null]), ...allScores.map(({ dataset }) => dataset)]);
const columnOf = ({ part, column, is_reward }) => `${part}, by ${column}${is_reward ? " (reward)" : ""}`;
const columns = unique(allScores.filter((row) => "column" in row).map(columnOf));

const tickedSources = () => [...sources.keys()].filter((source) => ticked[source].checked);

// Exact match is shown in percent, and a reward as it is.
const formatOf = (row) => (row?.is_reward ? decimal : percent);

// Returns a row's final score, or that of the episode `n`, with its interval below it.
function withInterval(row, n = null) {
  const format = formatOf(row);
  const interval = (n === null ? row?.interval : row.episode_intervals[n]) ?? [];
  const score = n === null ? row?.final : row.by_episode[n];
  return [format(score), interval.length > 0 && html("small", {}, interval.map(format).join(" to "))];
}

// Returns the mean and the standard deviation over seeds of the final score, or of that of the episode `n`.
function withSpread(rows, n = null) {
  const figures = overSeeds(rows.map((row) => (n === null ? row.final : row.by_episode[n])));
  return figures[0] === null ? NOTHING : figures.map(formatOf(rows[0])).join(PLUS_MINUS);
}

// Says which sources a chart leaves out, given pairs of a reason and the sources to which it applies.
function showAbsent(place, ...reasons) {
  const names = (absent) => absent.map((source, n) => [n > 0 && ", ", html("bdi", {}, sources[source].name)]);
  const lines = reasons.filter(([, absent]) => absent.length);
  place.replaceChildren(...lines.map(([reason, absent]) => html("span", {}, `${reason}: `, names(absent))));
}

function showRuns() {
  const rows = sources.map((source, index) => {
    const exactMatch = source.accuracy.findLast(({ dataset }) => dataset === null);
    const rewards = source.accuracy.filter((row) => row.is_reward && !row.is_start && !("column" in row));
    const latest = exactMatch ?? rewards[0];
    const meanReward = sum(rewards.map((row) => row.final)) / rewards.length;
    const ungraded = storedCount(source.parts, "ungraded");
    const hasGold = ungraded === 0 || ungraded < storedCount(source.parts);
    const lastStep = Math.max(0, ...source.curves.map(([, points]) => points.at(-1)[0]));
    return [
      html("label", {}, ticked[index], swatches[index], html("bdi", {}, source.name)),
      latest?.is_reward ? [NOTHING, html("small", {}, `reward ${decimal(meanReward)}`)] : withInterval(latest),
      whole(latest?.step ?? null),
      source.is_run ? `training, ${counted(lastStep, "step")}` : `evaluation, ${counted(source.questions, "question")}`,
      whole(storedCount(source.parts)),
      ...["fixed", "broken"].map((outcome) => whole(hasGold ? storedCount(source.parts, outcome) : null)),
      whole(trajectories.filter((trajectory) => trajectory.source === index).length),
    ];
  });
  const headings = ["Name", "Held-out score, %", "At step", "Kind", "Trajectories", "Fixed", "Broken", "On this page"];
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
  const isReward = rewardDatasets.has(dataset);
  const format = isReward ? figure : (value) => `${figure(100 * value)}%`;
  const label = isReward ? "Reward by episode" : "Accuracy by episode";
  byId("accuracy-title").textContent = label;
  byId("scores-title").textContent = isReward ? "Held-out rewards" : "Held-out scores, %";
  drawChart(byId("accuracy-chart"), series, { label, xName: "episode", format, empty });

  const rowsOf = (source) => rows.filter((row) => row.source === source);
  const undrawn = tickedSources().filter((source) => rowsOf(source).every((row) => !row.by_episode.length));
  showAbsent(
    byId("accuracy-absent"),
    [dataset === null ? "Not evaluated" : "Not evaluated on this", undrawn.filter((source) => !rowsOf(source).length)],
    ["With a final score only, in the table", undrawn.filter((source) => rowsOf(source).length)],
  );
  showScores(groups);
}

// Shows the table of scores, in which a method's mean comes before its seeds.
function showScores(groups) {
  const episodes = [...Array(Math.max(0, ...groups.flat().map((row) => row.by_episode.length))).keys()];
  const named = ({ source, is_start }, name) => [swatch(colourOf(source), is_start), html("bdi", {}, name)];
  const ofOne = (row) => [
    named(row, sources[row.source].name),
    withInterval(row),
    row.label,
    whole(row.count),
    ...episodes.map((n) => withInterval(row, n)),
  ];
  const ofMethod = (seeds) => [
    html("b", {}, named(seeds[0], `${methodOf(seeds)}, ${seeds.length} seeds`)),
    withSpread(seeds),
    seeds[0].label,
    "",
    ...episodes.map((n) => withSpread(seeds, n)),
  ];
  const cells = groups.flatMap((seeds) => [...(seeds.length > 1 ? [ofMethod(seeds)] : []), ...seeds.map(ofOne)]);
  const numbered = episodes.map((n) => `Episode ${n + 1}`);
  const headings = ["Name", "Final", "Measured", "Questions", ...numbered];
  byId("scores-table").replaceChildren(table("Held-out scores", "figures", headings, cells));
  byId("scores").hidden = !groups.length;
}

// Shows the scores of `eval --by`, with a row for each value of the chosen column, and a column for each method.
function showBreakdown() {
  const chosen = columns[byId("column").value];
  const isChosen = (row) => "column" in row && columnOf(row) === chosen;
  const evaluations = tickedSources()
    .map((source) => ({ source, rows: sources[source].accuracy.filter(isChosen) }))
    .filter(({ rows }) => rows.length);
  const groups = bySeeds(evaluations);
  byId("breakdown-title").textContent = allScores.find(isChosen)?.is_reward ? "Rewards by value" : "Scores by value, %";

  function heading(seeds) {
    const name = seeds.length > 1 ? `${methodOf(seeds)}, ${seeds.length} seeds` : sources[seeds[0].source].name;
    return [swatch(colourOf(seeds[0].source)), html("bdi", {}, name)];
  }
  function cell(seeds, value) {
    const rows = seeds.map((seed) => seed.rows.find((row) => row.value === value));
    if (rows.includes(undefined)) return NOTHING;
    const scores = rows.map((row) => row.final);
    const bar = html("span", { class: `bar colour-${colourOf(seeds[0].source) % COLOURS}` });
    bar.style.setProperty("--share", sum(scores) / scores.length);
    return [seeds.length > 1 ? withSpread(rows) : withInterval(rows[0]), !rows[0].is_reward && bar];
  }

  const allRows = evaluations.flatMap(({ rows }) => rows);
  const values = unique(allRows.map(({ value }) => value)).sort(new Intl.Collator("en", { numeric: true }).compare);
  const rows = values.map((value) => {
    const having = allRows.filter((row) => row.value === value);
    const { part, column } = having[0];
    const filters = { source: [], part: [part], group: [`${column}=${value}`], outcome: [], text: [], open: [], at: [] };
    const counts = unique(having.map(({ count }) => counted(count, "question"))).join(" or ");
    const label = [viewLink("browser", filters, html("bdi", {}, value)), html("small", {}, counts)];
    return [label, ...groups.map((seeds) => cell(seeds, value))];
  });
  const content = rows.length
    ? table("Scores by value", "figures", ["Value", ...groups.map(heading)], rows)
    : html("p", { class: "empty" }, "No ticked evaluation has these scores.");
  byId("breakdown-table").replaceChildren(content);
}

// Runs are compared with runs and evaluations with evaluations, since the two record different things.
function appendSettings(place, kind, group, isOpen) {
  if (!group.length) return;
  const settings = group.map((source) => new Map(source.settings));
  const rows = unique(settings.flatMap((own) => [...own.keys()]))
    .sort()
    .map((name) => [name, ...settings.map((own) => own.get(name) ?? "not recorded")]);
  const differs = ([, ...values]) => unique(values).length > 1;
  const different = rows.filter(differs);
  const shared = rows.filter((row) => !differs(row)).map((row) => row.slice(0, 2));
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
  showBreakdown();
  showSettings();
}

const metricNames = metrics.map(([name]) => name);
setOptions(byId("metric"), [...metricNames.entries()]);
setOptions(byId("dataset"), [...datasets.map((name) => name ?? "mean of all").entries()]);
setOptions(byId("column"), [...columns.entries()]);
const hasCurve = (name) => curves.some((own) => own.get(name)?.length > 2);
const defaultMetric = ["eval/em", "eval/reward", "reward"].find(hasCurve);
byId("metric").value = Math.max(0, metricNames.indexOf(defaultMetric ?? "reward"));
byId("curves").hidden = !metrics.length;
document.querySelector("nav a[href='#curves']").hidden = !metrics.length;
byId("breakdown").hidden = !columns.length;
byId("seed-controls").hidden = methods.length === sources.length;
showRuns();
for (const id of ["runs", "curves", "accuracy", "breakdown"]) byId(id).addEventListener("change", showFigures);
// A phone also resizes as its toolbar hides, which must not clear a reading.
let drawnWidth = innerWidth;
addEventListener("resize", () => {
  if (innerWidth !== drawnWidth) showFigures();
  drawnWidth = innerWidth;
});
