// The filters, and the list of the trajectories that pass them.

const PAGE = 25;
const EXCERPT = 60; // characters on each side of a match
const partNames = unique(sources.flatMap(({ parts }) => parts.map(({ name }) => name)));
const groupsIn = (parts) => unique(parts.flatMap(({ groups }) => groups.map(([name]) => name))).sort();
const groupNames = groupsIn(sources.flatMap(({ parts }) => parts));
const texts = new Map();
let matching = [];
let lastOpened = null; // the trajectory to which a link leads
let sought = null; // the pattern of the text filter, as one group

// Returns all the text of a trajectory that the filter searches.
function textOf(trajectory) {
  if (!texts.has(trajectory)) {
    const ofCall = ({ action, argument, observation, hits }) => [action, argument, observation, hits.map(Object.values)];
    const ofTurn = ({ text, calls }) => [text, calls.map(ofCall)];
    const ofEpisode = ({ turns, answer }) => [turns.map(ofTurn), answer ?? ""];
    const signals = turnsOf(trajectory).map((turn) => turn.signals.map(([name]) => name));
    const pieces = [trajectory.question, trajectory.episodes.map(ofEpisode), trajectory.golden, trajectory.id, signals];
    texts.set(trajectory, pieces.flat(Infinity).filter(Boolean).join(DOT));
  }
  return texts.get(trajectory);
}

const withSought = (text) =>
  text.split(sought).map((piece, n) => (n % 2 ? html("mark", { class: "found" }, piece) : piece));

// Marks the text that was searched for, also where it runs across other marks, and unfolds what hides it.
function markSought(body) {
  for (const block of body.querySelectorAll(".text, .board")) {
    const matches = [...block.textContent.matchAll(new RegExp(sought, "giu"))];
    if (!matches.length) continue;
    block.closest(".folded")?.setAttribute("open", "");
    const walker = document.createTreeWalker(block, NodeFilter.SHOW_TEXT);
    const nodes = [];
    while (walker.nextNode()) nodes.push(walker.currentNode);
    let start = 0; // of the node, within the block
    for (const node of nodes) {
      const ends = matches.flatMap(({ index, 0: found }) => [index - start, index + found.length - start]);
      const cuts = [0, ...ends.map((end) => Math.max(end, 0)), node.length];
      const pieces = cuts.slice(1).map((end, n) => node.data.slice(cuts[n], end));
      const marked = pieces.map((piece, n) => (n % 2 && piece ? html("mark", { class: "found" }, piece) : piece));
      start += node.length;
      node.replaceWith(html("span", {}, marked.filter(Boolean)));
    }
  }
}

// Typed quotes and hyphens also find the typographic ones, and the reverse.
const ALIKE = ["['\u2018\u2019\u02bc]", '["\u201c\u201d]', "[\\-\u2010\u2011\u2013\u2014]"];
const loosely = (word) => ALIKE.reduce((pattern, set) => pattern.replace(new RegExp(set, "gu"), set), asPattern(word));

function excerpt(trajectory) {
  const { index, input, 0: found } = sought.exec(textOf(trajectory));
  const text = input.slice(Math.max(0, index - EXCERPT), index + found.length + EXCERPT);
  return html("span", { class: "excerpt" }, index > EXCERPT && "\u2026", withSought(text), "\u2026");
}

// A body is built when its row first opens.
function addBody(row, trajectory) {
  if (row.children.length > 1) return;
  row.append(trajectoryBody(trajectory));
  if (sought) markSought(row.lastChild);
}

function showMore() {
  const shown = byId("list").children.length;
  const rows = matching.slice(shown, shown + PAGE).map((trajectory) => {
    const row = trajectoryRow(trajectory);
    if (sought) row.firstChild.append(excerpt(trajectory));
    row.firstChild.addEventListener("click", () => {
      addBody(row, trajectory);
      lastOpened = row.open ? null : trajectory;
    });
    return row;
  });
  byId("list").append(...rows);
  byId("more").hidden = shown + PAGE >= matching.length;
  return rows;
}

function openRow(index) {
  while (byId("list").children.length <= index) showMore();
  const row = byId("list").children[index];
  addBody(row, matching[index]);
  row.open = true;
}

// Narrows a menu of `names` to those that are `offered`. Returns the chosen name, or null for all.
function narrowMenu(id, names, offered) {
  const isOffered = new Set(offered);
  setOptions(byId(id), [["", "all"], ...[...names.entries()].filter(([, name]) => isOffered.has(name))]);
  return names[byId(id).value] ?? null;
}

// Lists the trajectories that pass the filters, and opens those for which `isOpen` holds; by default, the first.
function applyFilters(isOpen = (_, index) => index === 0) {
  const fromSource = (index) => ["", String(index)].includes(byId("source").value);
  const offeredParts = sources.filter((_, index) => fromSource(index)).flatMap((source) => source.parts);
  const offeredNames = offeredParts.map(({ name }) => name);
  const part = narrowMenu("part", partNames, offeredNames);
  const parts = offeredParts.filter(({ name }) => part === null || name === part);
  const group = narrowMenu("group", groupNames, groupsIn(parts));
  const outcome = byId("outcome").value;
  const text = byId("text").value.trim();

  const passesMenus = (trajectory) =>
    fromSource(trajectory.source) &&
    (part === null || trajectory.part === part) &&
    (group === null || trajectory.groups.includes(group)) &&
    (outcome === "" || trajectory.outcome === outcome);
  const kept = trajectories.filter(passesMenus);
  sought = text ? new RegExp(`(${text.split(/\s+/).map(loosely).join("\\s+")})`, "iu") : null;
  matching = text ? kept.filter((trajectory) => sought.test(textOf(trajectory))) : kept;

  const leftOut = storedCount(parts, outcome, group) - kept.length;
  const rest = text
    ? `; ${whole(leftOut)} left out of this page were not searched`
    : `; ${whole(leftOut)} more left out`;
  byId("count").textContent = counted(matching.length, "trajectory", "trajectories") + (leftOut ? rest : "");
  showTintLegend();
  byId("list").replaceChildren();
  showMore();
  matching.forEach((trajectory, index) => isOpen(trajectory, index) && openRow(index));
}

function showWhatIsLeftOut() {
  const stored = storedCount(sources.flatMap(({ parts }) => parts));
  byId("left-out").hidden = stored === trajectories.length;
  byId("left-out").textContent =
    `This page has ${whole(trajectories.length)} of the ${whole(stored)} stored trajectories: it holds at most ` +
    `${whole(limits.count)}, in ${limits.bytes / 1e6} MB, and none over ${limits.bytes_each / 1e6} MB. ` +
    "Runs get equal shares, as do the outcomes and then the steps or data sets, so rare outcomes are " +
    "over-represented in this list. The counts and scores above cover everything.";
}

setOptions(byId("source"), [["", "all"], ...sources.map(({ name }, index) => [index, name])]);
setOptions(byId("part"), [["", "all"]]);
setOptions(byId("group"), [["", "all"]]);
byId("group").parentNode.hidden = !groupNames.length;
const isOnOffer = ([outcome]) => outcome !== "ungraded" || sources.some(({ parts }) => storedCount(parts, outcome));
setOptions(byId("outcome"), [["", "all"], ...Object.entries(OUTCOMES).filter(isOnOffer)]);
showWhatIsLeftOut();
for (const id of ["source", "part", "group", "outcome"]) byId(id).addEventListener("change", () => applyFilters());
byId("shade").addEventListener("change", () => {
  const open = matching.filter((_, index) => byId("list").children[index]?.open);
  applyFilters((trajectory) => open.includes(trajectory));
});
byId("text").addEventListener("input", () => applyFilters());
byId("more").addEventListener("click", () => showMore()[0].firstChild.focus());
