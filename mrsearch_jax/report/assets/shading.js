// The model's text, tinted by its advantage or by a signal of the reader's choice.

const turnsOf = (trajectory) => trajectory.episodes.flatMap((episode) => episode.turns);
const signalNames = unique(trajectories.flatMap(turnsOf).flatMap(({ signals }) => signals.map(([name]) => name))).sort();
const shadedSignal = () => signalNames[byId("shade").value] ?? null; // null stands for the advantage

// Returns what a turn is shaded by: a number, a number for each token, or null.
function shadeOf({ advantage, signals }, signal) {
  if (signal === null) return advantage;
  const [, value = null, byToken] = signals.find(([name]) => name === signal) ?? [];
  return byToken ?? value;
}

// Returns the largest size that a signal, or the advantage, has in each run on this page. Tints are relative to it.
const scales = new Map();
function scalesOf(signal) {
  if (!scales.has(signal)) {
    const largest = sources.map(() => 0);
    for (const trajectory of trajectories) {
      for (const value of turnsOf(trajectory).flatMap((turn) => shadeOf(turn, signal))) {
        largest[trajectory.source] = Math.max(largest[trajectory.source], Math.abs(value ?? 0));
      }
    }
    scales.set(signal, largest);
  }
  return scales.get(signal);
}

function tinted(node, value, scale) {
  if (value) {
    node.classList.add(value > 0 ? "up" : "down");
    node.style.setProperty("--strength", Math.sqrt(Math.abs(value) / scale));
  }
  return node;
}

// Returns a span for each token. Those that make up one character share a span, which has the largest of their tints.
function tokenSpans(texts, values, scale) {
  const spans = [];
  let own = [];
  texts.forEach((text, n) => {
    own.push(values[n]);
    if (!text && n < texts.length - 1) return;
    const largest = own.reduce((a, b) => (Math.abs(b) > Math.abs(a) ? b : a));
    // A line break has no width, and would show no tint.
    const shown = text.replace(/^(?=\n|$)/, "\u00a0");
    spans.push(tinted(html("span", { class: "token", title: own.map(figure).join(", ") }, shown), largest, scale));
    own = [];
  });
  return spans;
}

function modelText(turn, { source }) {
  const signal = shadedSignal();
  const value = shadeOf(turn, signal);
  const scale = scalesOf(signal)[source];
  if (Array.isArray(value)) return html("div", { class: "model text" }, tokenSpans(turn.token_texts, value, scale));
  const text = turn.text || html("i", { class: "hint" }, "no text");
  return tinted(html("div", { class: value ? "model text tint" : "model text" }, text), value, scale);
}

function showTintLegend() {
  const signal = shadedSignal();
  byId("tints").hidden = !scalesOf(signal).some(Boolean);
  byId("shaded").textContent = signal ?? "advantage";
}

setOptions(byId("shade"), [["", "advantage"], ...signalNames.map((name, n) => [n, `signal ${name}`])]);
byId("shade").parentNode.hidden = !signalNames.length;
