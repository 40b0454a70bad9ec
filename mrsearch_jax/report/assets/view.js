// Keeps the view in the URL's fragment, such as #curves&metric=loss&hide=run-2. The controls have autocomplete="off",
// or the browser would restore them by itself, and tell nobody.

const FILTERS = ["source", "part", "group", "outcome"];
const SELECTS = ["seeds", "metric", "smoothing", "dataset", "column", ...FILTERS, "shade"];
const defaults = new Map(SELECTS.map((id) => [id, byId(id).selectedIndex]));

const firstPlace = () => matching[0] && placeOf(matching[0]);
const fragment = () => location.hash.slice(1);
const sectionInUrl = () => [...document.querySelectorAll("section")].find(({ id }) => fragment().split("&")[0] === id);

function currentView() {
  const view = new URLSearchParams();
  for (const id of SELECTS) {
    // The default metric, like the first trajectory, may be another one in a newer report, so both are always named.
    const isNamed = byId(id).selectedIndex !== defaults.get(id) || (id === "metric" && metrics.length);
    if (isNamed) view.set(id, byId(id).selectedOptions[0].textContent);
  }
  for (const [source, { name }] of sources.entries()) {
    if (!ticked[source].checked) view.append("hide", name);
  }
  if (byId("text").value) view.set("text", byId("text").value);
  const open = matching.filter((_, index) => byId("list").children[index]?.open);
  for (const place of open.length ? open.map(placeOf) : [""]) view.append("open", place);
  if (open.includes(lastOpened)) view.set("at", placeOf(lastOpened));
  return view;
}

function saveView() {
  const url = new URL(location.href);
  url.hash = [sectionInUrl()?.id, String(currentView())].filter(Boolean).join("&");
  if (url.href !== location.href || !history.state) history.replaceState("saved", "", url);
}

// Shows the view that the URL names. Whatever the page does not have is left at its default.
function restoreView() {
  const view = new URLSearchParams(fragment());
  setOptions(byId("part"), [["", "all"], ...partNames.entries()]);
  setOptions(byId("group"), [["", "all"], ...groupNames.entries()]);
  for (const id of SELECTS) {
    const named = [...byId(id).options].findLast((option) => inUrl(option.textContent) === view.get(id));
    byId(id).selectedIndex = named?.index ?? defaults.get(id);
  }
  for (const [source, { name }] of sources.entries()) {
    ticked[source].checked = !view.getAll("hide").includes(inUrl(name));
  }
  byId("text").value = (view.get("text") ?? "").slice(0, byId("text").maxLength);
  showFigures();
  const open = view.getAll("open");
  applyFilters(open.length ? (trajectory) => open.includes(placeOf(trajectory)) : undefined);
  const at = view.get("at") ?? (sectionInUrl() ? null : open.findLast((place) => place !== firstPlace()));
  lastOpened = matching.find((trajectory) => placeOf(trajectory) === at) ?? null;
  const gone = open.filter((place) => place && !trajectories.some((trajectory) => placeOf(trajectory) === place));
  byId("gone").textContent = gone.length ? `The link names trajectories that this page lacks: ${gone.join(", ")}` : "";
  saveView();
}

function scrollToView() {
  (byId("list").children[matching.indexOf(lastOpened)] ?? sectionInUrl())?.scrollIntoView();
}

restoreView();
// After a reload or Back, the browser knows better where the reader was.
if (performance.getEntriesByType("navigation")[0]?.type === "navigate") scrollToView();
addEventListener("change", saveView);
byId("text").addEventListener("input", saveView);
byId("list").addEventListener("toggle", saveView, true);
addEventListener("hashchange", () => {
  const isNew = !history.state;
  if (isNew && sectionInUrl()?.id === fragment()) {
    lastOpened = null;
    return saveView(); // a link to a section keeps the view
  }
  restoreView();
  if (isNew) scrollToView();
});
