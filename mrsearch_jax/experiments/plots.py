"""Figures for notebooks."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from mrsearch_jax.agents.trajectory import Trajectory
from mrsearch_jax.experiments.results import Result, Run
from mrsearch_jax.runtime.paths import as_path

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_COLUMNS = 90


def plot_sweep(results: Sequence[Result], field: str = "") -> "Figure":
    """Held-out EM while training and at the end, for each value of `field`, or else for each arm.

    Runs are one arm if they have the same label, or else if they differ only in their seeds.

    Lines are means over seeds, and bands span the lowest and highest seed.
    """
    from matplotlib.figure import Figure

    groups: defaultdict[str, list[Result]] = defaultdict(list)
    for result in results:
        groups[_arm(result.run, [other.run for other in results], field)].append(result)
    figure = Figure(figsize=(9, 3.2), layout="constrained")
    during, after = figure.subplots(1, 2, sharey=True, width_ratios=(3, 2))
    for place, (label, members) in enumerate(groups.items()):
        by_step = defaultdict(list)
        for row in (row for member in members for row in member.metrics if "eval/em" in row):
            by_step[row["step"]].append(100 * row["eval/em"])
        steps, color = sorted(by_step), f"C{place}"
        low, mean, high = ([summary(by_step[step]) for step in steps] for summary in (np.min, np.mean, np.max))
        during.plot(steps, mean, color=color, marker=".", label=label)
        during.fill_between(steps, low, high, color=color, alpha=0.15, linewidth=0)
        finals = [100 * member.score() for member in members]
        after.bar(place, np.mean(finals), color=color, alpha=0.5)
        after.plot(place + np.linspace(-0.2, 0.2, len(finals) + 2)[1:-1], finals, "k.")
    during.set(xlabel="RL step", ylabel="held-out EM %", ylim=(0, 104))
    during.locator_params("x", integer=True)
    during.legend(title=field or None, fontsize="small")
    after.set_xticks(range(len(groups)), groups, **{} if field else {"rotation": 20, "ha": "right"})
    after.set(xlabel=field, title="final evaluation; a dot for each seed")
    after.title.set_fontsize("medium")
    for axes in (during, after):
        axes.grid(axis="y", alpha=0.3)
    return figure


def _arm(run: Run, runs: Sequence[Run], field: str) -> str:
    """Names all that sets `run` apart among `runs`, except its seed."""
    if run.label and not field:
        return run.label
    peers = [{**other.changes, **other.eval_changes} for other in runs if other.config == run.config]
    own = {**run.changes, **run.eval_changes}
    varied = [name for name in own if name not in ("seed", field) and any(p.get(name) != own[name] for p in peers)]
    several_configs = len({other.config for other in runs}) > 1
    words = [str(own[field])] if field else []
    words += [run.config.rpartition(":")[2]] if several_configs or not field else []
    return ", ".join([*words, *([run.label] if run.label else [f"{name}={own[name]}" for name in varied])])


def plot_tokens(result: Result, rollout: Mapping[str, Any]) -> "Figure":
    """One of `result.rollouts(step)`. Each sampled token is coloured by its call's advantage; other text is grey."""
    from matplotlib.cm import ScalarMappable
    from matplotlib.colors import Normalize
    from matplotlib.figure import Figure
    from matplotlib.patches import Rectangle

    trajectory, placed, row = Trajectory.from_json(rollout), [], -1
    for pieces, advantage in _lines(result, trajectory):
        row, column = row + 1, 0
        for piece in pieces:
            if column and column + len(piece) > _COLUMNS:
                row, column = row + 1, 0
            placed.append((column, row, piece, advantage))
            column += len(piece)
    largest = max((abs(turn.advantage or 0) for turn in trajectory.turns()), default=0) or 1
    colors = ScalarMappable(Normalize(-largest, largest), "RdBu")
    figure = Figure(figsize=(9, max(0.26 * (row + 1), 2)))
    axes = figure.add_axes((0.01, 0.01, _COLUMNS * 0.602 * 10 / 72 / 9, 0.98), xlim=(0, _COLUMNS), ylim=(row + 1, 0))
    axes.set_axis_off()
    for column, row, piece, advantage in placed:
        if advantage is not None:
            color = colors.cmap(0.5 + advantage / largest / 2, alpha=0.5)
            axes.add_patch(Rectangle((column, row + 0.1), len(piece), 0.8, facecolor=color, edgecolor="white"))
        style = {"family": "DejaVu Sans Mono", "size": 10, "color": "0.45" if advantage is None else "black"}
        axes.text(column, row + 0.5, piece, style, va="center", parse_math=False)
    figure.colorbar(colors, figure.add_axes((0.88, 0.1, 0.02, 0.8)), label="advantage", alpha=0.5)
    return figure


def _lines(result: Result, trajectory: Trajectory) -> Iterator[tuple[list[str], float | None]]:
    """Logs hold text, so the run's tokenizer cuts it into tokens again."""
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_str((as_path(result.workdir) / "model" / "tokenizer.json").read_text())

    def plain(text: str) -> Iterator[tuple[list[str], None]]:
        return (([word + " " for word in line.split(" ")], None) for line in text.splitlines())

    yield from plain(trajectory.question.question)
    for number, episode in enumerate(trajectory.episodes, 1):
        yield from plain(f"\nEpisode {number}, reward {episode.reward:g}")
        for turn in episode.turns:
            tokens = tokenizer.encode(turn.text, add_special_tokens=False).ids
            yield [tokenizer.decode([token], False).replace("\n", "↵") for token in tokens], turn.advantage
            yield from plain("".join(f"    {hit.text[:200]}\n" for hit in turn.hits) + turn.observation)
