// Means over the seeds of a method.

const isAveraging = () => byId("seeds").value === "mean";
const colourOf = (source) => (isAveraging() ? sources[source].method : source);

// Returns the mean and the standard deviation. One seed without a value leaves the method without one.
function overSeeds(values) {
  if (values.some((value) => typeof value !== "number")) return [null, null];
  const mean = sum(values) / values.length;
  const deviation = Math.sqrt(sum(values.map((value) => (value - mean) ** 2)) / (values.length - 1));
  const isRounding = deviation <= 1e-12 * Math.abs(mean); // the values are equal
  return [mean, isRounding ? 0 : deviation];
}

// Gathers the items whose sources are one method's seeds, and that agree in `kind`.
function bySeeds(items, kind = () => "") {
  const groups = new Map();
  for (const item of items) {
    const key = `${colourOf(item.source)} ${kind(item)}`;
    groups.set(key, [...(groups.get(key) ?? []), item]);
  }
  return [...groups.values()];
}

// Returns the name of the method of `seeds`. One that has none is named after these seeds, and no others.
function methodOf(seeds) {
  const names = seeds.map(({ source }) => sources[source].name);
  const listed = names.length <= 3 ? names : [names[0], "...", names.at(-1)];
  return methods[sources[seeds[0].source].method] ?? listed.join(" + ");
}

// Returns the mean of the lines of `seeds`, at each x that all of them have.
function meanLine(seeds, name = methodOf(seeds)) {
  const first = { ...seeds[0], colour: colourOf(seeds[0].source) };
  if (seeds.length === 1) return first;
  const values = seeds.map(({ points }) => new Map(points));
  const shared = first.points.map(([at]) => at).filter((at) => values.every((own) => own.has(at)));
  const points = shared.map((at) => [at, ...overSeeds(values.map((own) => own.get(at)))]);
  const seedValues = seeds.flatMap((seed) => seed.points.filter(isKnown).map(([, value]) => value));
  return { ...first, name: `${name}, ${seeds.length} seeds`, points, seedValues };
}

// Returns the sources among `seeds` that lack a value at some x where another has one.
function seedsWithGaps(seeds) {
  const known = seeds.map(({ points }) => points.filter(isKnown).map(([at]) => at));
  const count = unique(known.flat()).length;
  return seeds.filter((_, n) => unique(known[n]).length < count).map(({ source }) => source);
}
