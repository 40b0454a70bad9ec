// The filters, and the list of the trajectories that pass them.

const PAGE = 25;
const partNames = unique(sources.flatMap(({ parts }) => parts.map(({ name }) => name)));
const texts = new Map();
let matching = [];

function textOf(trajectory) {
  if (!texts.has(trajectory)) {
    const ofTurn = ({ text, argument, observation, hits }) => [text, argument, observation, hits.map(Object.values)];
    const pieces = [trajectory.id, trajectory.question, trajectory.golden, turnsOf(trajectory).map(ofTurn)];
    texts.set(trajectory, pieces.flat(Infinity).join("\n").toLowerCase());
  }
  return texts.get(trajectory);
}

function showMore() {
  const shown = byId("list").children.length;
  const rows = matching.slice(shown, shown + PAGE).map((trajectory, n) => trajectoryRow(trajectory, shown + n === 0));
  byId("list").append(...rows);
  byId("more").hidden = shown + PAGE >= matching.length;
  return rows;
}

function applyFilters() {
  const fromSource = (index) => ["", String(index)].includes(byId("source").value);
  const parts = sources.filter((_, index) => fromSource(index)).flatMap((source) => source.parts);
  const offered = new Set(parts.map(({ name }) => name));
  setOptions(byId("part"), [["", "all"], ...[...partNames.entries()].filter(([, name]) => offered.has(name))]);
  const inPart = (name) => byId("part").value === "" || partNames[byId("part").value] === name;

  const [outcome, text] = [byId("outcome").value, byId("text").value.trim().toLowerCase()];
  const kept = trajectories.filter((t) => fromSource(t.source) && inPart(t.part) && ["", t.outcome].includes(outcome));
  matching = text ? kept.filter((trajectory) => textOf(trajectory).includes(text)) : kept;

  const leftOut =
    storedCount(
      parts.filter(({ name }) => inPart(name)),
      outcome,
    ) - kept.length;
  const rest = text
    ? `; ${whole(leftOut)} left out of this page were not searched`
    : `; ${whole(leftOut)} more left out`;
  byId("count").textContent = counted(matching.length, "trajectory", "trajectories") + (leftOut ? rest : "");
  byId("list").replaceChildren();
  showMore();
}

function showWhatIsLeftOut() {
  const stored = storedCount(sources.flatMap(({ parts }) => parts));
  byId("left-out").hidden = stored === trajectories.length;
  byId("left-out").textContent =
    `This page has ${whole(trajectories.length)} of the ${whole(stored)} stored trajectories: it holds at most ` +
    `${whole(limits.count)}, in ${limits.bytes / 1e6} MB, and none over ${limits.bytes_each / 1e6} MB. ` +
    "Runs get equal shares, as do the four outcomes and then the steps or data sets, so rare outcomes are " +
    "over-represented in this list. The counts and scores above cover everything.";
}

setOptions(byId("source"), [["", "all"], ...sources.map(({ name }, index) => [index, name])]);
setOptions(byId("outcome"), [["", "all"], ...Object.entries(OUTCOMES)]);
byId("tints").hidden = !largestAdvantage.some(Boolean);
showWhatIsLeftOut();
applyFilters();
for (const id of ["source", "part", "outcome"]) byId(id).addEventListener("change", applyFilters);
byId("text").addEventListener("input", applyFilters);
byId("more").addEventListener("click", () => showMore()[0].firstChild.focus());
