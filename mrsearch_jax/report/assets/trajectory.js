// One trajectory: a row of the list, and what it opens to.

const OUTCOMES = {
  fixed: "fixed by reflection",
  broken: "broken by reflection",
  right: "right first and last",
  wrong: "wrong first and last",
  ungraded: "without a gold answer",
};
const ACTIONS = new Map([
  ["act", "action"],
  ["reflect", "reflection"],
]);
const FOLD_CHARACTERS = 600;
const FOLD_LINES = 12;
const CARD_CHARACTERS = 160; // of model text below a board
const CONTEXT_CHARACTERS = 5e6; // pieces that refer to pieces could spell out a text of any length

const signalFact = ([name, value, byToken]) =>
  html("span", { class: "signal" }, html("bdi", {}, name), ` ${figure(value)}`, byToken ? " on average" : null);

function turnFacts({ tokens, reward, advantage, signals, cut }, { has_rewards }) {
  const facts = [
    ...signals.map(signalFact),
    has_rewards && `reward ${figure(reward)}`,
    advantage !== null && `advantage ${advantage > 0 ? "+" : ""}${figure(advantage)}`,
    counted(tokens, "token") + (cut ? ", cut at the limit" : ""),
  ];
  const elements = facts.filter(Boolean).map((fact) => html("span", {}, fact));
  return html("span", { class: "facts" }, elements);
}

function turnHeading({ action, argument = "" }, facts = null) {
  const classes = action === "invalid" ? "action invalid" : "action";
  const kind = html("span", { class: classes }, ACTIONS.get(action) ?? action);
  const content = ["reflect", "start"].includes(action) ? null : html("b", { class: "argument text" }, argument);
  return html("div", { class: "heading" }, kind, content, facts);
}

// Marks the gold answers that stand in the text as whole words.
function withGold(text, golden) {
  const answers = golden.filter((answer) => answer.trim() && answer.length < 200).slice(0, 100);
  if (!answers.length) return text;
  const choices = answers.map(asPattern).join("|");
  const pieces = text.split(new RegExp(`(?<![\\p{L}\\p{N}])(${choices})(?![\\p{L}\\p{N}])`, "iu"));
  return pieces.map((piece, n) => (n % 2 ? html("mark", { title: "a gold answer" }, piece) : piece));
}

function passages({ hits, cut_hits }, golden) {
  const passage = ({ id, title, text }) => {
    const heading = html("b", { class: "text", title: `passage ${id}` }, withGold(title, golden));
    return html("li", {}, heading, " ", html("span", { class: "passage text" }, withGold(text, golden)));
  };
  const summary = html("summary", {}, counted(hits.length, "passage"), cut_hits > 0 && `, ${cut_hits} shortened`);
  return html("details", { class: "passages", open: "" }, summary, html("ol", {}, hits.map(passage)));
}

// Rows that begin with a number, such as "Row 9:" and "Row 10:", are padded so that their cells line up.
function boardRows(text) {
  const lines = text.split("\n");
  const labels = lines.map((line) => /^\D{0,8}\d+:/.exec(line)?.[0].length);
  const widest = labels.reduce((a, b) => Math.max(a, b));
  return lines.map((line, row) => [...(labels.every(Boolean) ? " ".repeat(widest - labels[row]) + line : line)]);
}

// A board has short rows, which must not wrap, and most of them are equally long.
function isBoard(text) {
  const lengths = boardRows(text).map((row) => row.length);
  if (lengths.length < 2 || lengths.length > 48 || lengths.some((length) => length > 120)) return false;
  return lengths.some((length) => length && 2 * lengths.filter((other) => other === length).length > lengths.length);
}

// Marks the cells that differ from the board before, if that has the same shape.
function withChanges(board, before) {
  const rows = boardRows(board);
  const earlier = boardRows(before);
  return rows.map((cells, row) => {
    const comparable = rows.length === earlier.length && cells.length === earlier[row].length;
    const marked = cells.map((cell, n) => (comparable && cell !== earlier[row][n] ? html("mark", {}, cell) : cell));
    return html("span", {}, marked, row < rows.length - 1 && "\n");
  });
}

function observation(text, before = "") {
  return isBoard(text) ? html("pre", { class: "board" }, withChanges(text, before)) : reply(text, []);
}

function reply(text, golden) {
  const page = html("pre", { class: "page text" }, withGold(text, golden));
  if (text.length <= FOLD_CHARACTERS && text.split("\n").length <= FOLD_LINES) return page;
  const opening = html("span", { class: "opening" }, [...text.slice(0, 200)].slice(0, 100).join(""), "\u2026 ");
  return html("details", { class: "folded" }, html("summary", {}, opening, counted(text.length, "character")), page);
}

// Returns what came back from one call of a tool or a game. `text` is its observation, as it is to be shown.
function results(call, { golden }, text = call.observation && reply(call.observation, golden)) {
  if (call.error) return [html("p", { class: "hint failed" }, "The tool failed. The model was told:"), text];
  const hasPassages = call.hits.length > 0 || call.cut_hits > 0;
  if (hasPassages || text) return [text, hasPassages && passages(call, golden)];
  return [call.action === "search" && html("p", { class: "hint" }, "No passages were found.")];
}

// Returns what came back in a turn. Where there were several calls, each is shown with its own reply.
function turnResults(turn, trajectory) {
  const own = turn.calls.filter(({ by_agent }) => !by_agent);
  const listed = own.length > 1 ? turn.calls : turn.calls.slice(1);
  const callSection = (call) => {
    const origin = call.by_agent ? html("span", { class: "hint" }, "run by the agent") : null;
    return html("div", { class: "call" }, turnHeading(call, origin), results(call, trajectory));
  };
  // Earlier releases counted the shortened passages only for a whole turn.
  const unplaced = turn.cut_hits - sum(turn.calls.map(({ cut_hits }) => cut_hits));
  const shortened = unplaced > 0 && html("p", { class: "hint" }, `${counted(unplaced, "passage")} shortened`);
  return [own.length === 1 && results(own[0], trajectory), listed.map(callSection), shortened].flat();
}

// Returns the text of a turn's rebuilt context. A pair in it stands for those lines of the rebuilt context before.
function contextText(turn, trajectory) {
  let lines = [];
  for (const each of turnsOf(trajectory).filter(({ context }) => context)) {
    const earlier = lines;
    let room = CONTEXT_CHARACTERS;
    lines = [];
    for (const piece of each.context) {
      if (room < 0) break;
      for (const line of typeof piece === "string" ? piece.split("\n") : earlier.slice(...piece)) {
        room -= line.length + 1;
        if (room >= 0) lines.push(line);
      }
    }
    if (each === turn) return lines.join("\n") + (room < 0 ? "\n(The rest is too long to show.)" : "");
  }
}

// Returns a fold with all that the model saw, if that was not the turns above. Its text is made when it first opens.
function rebuiltContext(turn, trajectory) {
  if (!turn.context) return null;
  const fold = html("details", { class: "context" }, html("summary", {}, "What the model saw here"));
  const addText = () => fold.append(html("pre", { class: "text" }, contextText(turn, trajectory)));
  fold.addEventListener("toggle", addText, { once: true });
  return fold;
}

function turnSection(turn, trajectory, result = turnResults(turn, trajectory)) {
  const callCount = turn.calls.filter(({ by_agent }) => !by_agent).length;
  const heading = turnHeading(callCount > 1 ? { action: `${callCount} calls` } : turn, turnFacts(turn, trajectory));
  const others = pathsSharing(turn, trajectory);
  const sharing = others.length > 0 && html("p", { class: "hint sharing" }, `Shared with ${pathNames(others)}.`);
  const classes = others.length ? "turn shared" : "turn";
  const context = rebuiltContext(turn, trajectory);
  return html("div", { class: classes }, context, heading, sharing, modelText(turn, trajectory), result);
}

function reflection(turn, trajectory) {
  const remark = html("blockquote", { class: "text" }, turn.argument || html("i", {}, "It left no remark."));
  return turnSection(turn, trajectory, [remark, turnResults(turn, trajectory)]);
}

function anyTurn(turn, trajectory) {
  const section = turn.action === "reflect" ? reflection(turn, trajectory) : turnSection(turn, trajectory);
  return [partingBefore(turn, trajectory), section];
}

// Returns the other paths of the trajectory's rollout. The page has all of them or none.
function siblingsOf(trajectory) {
  if (trajectory.branch === null) return [];
  const { source, part, line } = trajectory;
  const isOfRollout = (other) => other.source === source && other.part === part && other.line === line;
  return trajectories.filter((other) => other !== trajectory && isOfRollout(other));
}

// Returns the other paths that have this turn too: in the same place, and first played on the same path.
function pathsSharing(turn, trajectory) {
  const index = turnsOf(trajectory).indexOf(turn);
  return siblingsOf(trajectory).filter((other) => turnsOf(other)[index]?.branch === turn.branch);
}

const pathNames = (paths) => `${paths.length > 1 ? "paths" : "path"} ${paths.map(({ branch }) => branch).join(", ")}`;

// Returns a mark, with links to the paths that have shared everything up to this turn, but not the turn itself.
function partingBefore(turn, trajectory) {
  const turns = turnsOf(trajectory);
  const previous = turns[turns.indexOf(turn) - 1];
  const before = previous ? pathsSharing(previous, trajectory) : siblingsOf(trajectory);
  const after = pathsSharing(turn, trajectory);
  const leaving = before.filter((other) => !after.includes(other));
  if (!leaving.length) return null;
  const links = leaving.flatMap((other, n) => {
    const view = { outcome: [], text: [], open: [trajectory, other].map(placeOf), at: [placeOf(other)] };
    return [n > 0 && ", ", viewLink("browser", view, `path ${other.branch}`)];
  });
  return html("p", { class: "parting" }, `Here path ${trajectory.branch} parts from `, links, ".");
}

// Boards follow the one on which every episode starts: side by side, or each beside its text if the model wrote much.
function gameTurns(turns, trajectory) {
  const { question: start } = trajectory;
  const observations = turns.map(({ calls }) => calls[0].observation);
  const replies = observations.map((text, n) => {
    const before = observations.slice(0, n).findLast(isBoard) ?? start;
    return results(turns[n].calls[0], trajectory, text && observation(text, before));
  });
  if (!isBoard(start) || !turns.length) return turns.map((turn, n) => turnSection(turn, trajectory, replies[n]));
  const isWordy = turns.some(({ text }) => text.length > CARD_CHARACTERS);
  const card = (turn, n) => {
    const below = [modelText(turn, trajectory), turnFacts(turn, trajectory), rebuiltContext(turn, trajectory)];
    return html("div", { class: "turn" }, turnHeading(turn), replies[n], below);
  };
  return html(
    "div",
    { class: isWordy ? "moves wordy" : "moves cards" },
    html("div", { class: "turn" }, turnHeading({ action: "start" }), observation(start)),
    turns.map((turn, n) => (isWordy ? turnSection(turn, trajectory, replies[n]) : card(turn, n))),
  );
}

function verdict({ right, answer, turns }, { is_game }) {
  if (!turns.length) return "not played";
  if (is_game) return right ? "won" : "not won";
  if (answer === null) return "no answer";
  return right === null ? "answered" : right ? "right" : "wrong";
}

function episodeSection(episode, n, trajectory) {
  const heading = html(
    "h3",
    {},
    `Episode ${n + 1}`,
    html("span", { class: `badge ${episode.right ? "right" : "wrong"}` }, verdict(episode, trajectory)),
    episode.answer !== null && html("span", { class: "answer text" }, episode.answer),
    trajectory.has_rewards && html("span", { class: "facts" }, `reward ${figure(episode.reward)}`),
  );
  const firstMove = trajectory.is_game ? episode.turns.findIndex(({ action }) => action !== "reflect") : -1;
  const listed = firstMove < 0 ? episode.turns : episode.turns.slice(0, firstMove);
  return html(
    "div",
    { class: "episode" },
    heading,
    listed.map((turn) => anyTurn(turn, trajectory)),
    firstMove >= 0 && gameTurns(episode.turns.slice(firstMove), trajectory),
  );
}

function trajectoryBody(trajectory) {
  const { is_game, question, golden, overflowed, has_rewards, has_failed_tool, episodes } = trajectory;
  const withoutRewards = "The run's own reward was not computed. To see it, evaluate with eval_reward=true.";
  const answers = golden.map((answer, n) => [n > 0 && DOT, html("b", { class: "text" }, answer)]);
  return html(
    "div",
    { class: "body" },
    is_game && !isBoard(question) && observation(question),
    !is_game && golden.length > 0 && html("p", { class: "golden" }, "Gold answers: ", answers),
    has_failed_tool && html("p", { class: "notice" }, "A tool failed in this rollout."),
    !has_rewards && html("p", { class: "hint" }, withoutRewards),
    overflowed && html("p", { class: "notice" }, "The context overflowed, which ended this rollout."),
    episodes.map((episode, n) => episodeSection(episode, n, trajectory)),
  );
}

// Returns a closed row, which has no body yet.
function trajectoryRow(trajectory) {
  const { source, part, groups, line, branch, outcome, episodes, is_game, id, question } = trajectory;
  const verdicts = episodes.map((episode) => verdict(episode, trajectory)).join(", ");
  const marks = episodes.map(({ right }) =>
    html("span", { class: right ? "right" : "wrong" }, right === null ? NOTHING : right ? "\u25cf" : "\u25cb"),
  );
  const title = is_game ? `Task ${id}${isBoard(question) ? "" : DOT + question.split("\n", 1)[0]}` : question;
  const names = [sources[source].name, part, ...groups].map((name) => [html("bdi", {}, name), DOT]);
  const summary = html(
    "summary",
    {},
    html("span", { class: `badge ${outcome}`, title: OUTCOMES[outcome] }, outcome === "ungraded" ? "no gold" : outcome),
    html("span", { class: "marks", role: "img", title: verdicts, "aria-label": `Episodes: ${verdicts}` }, marks),
    html("span", { class: "question text" }, title),
    html("span", { class: "place" }, names, `line ${line}`, branch !== null && `, path ${branch}`),
  );
  return html("details", { class: "trajectory" }, summary);
}
