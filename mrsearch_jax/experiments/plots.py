"""Figures for notebooks."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import cycle
from typing import TYPE_CHECKING, Any

import numpy as np

from mrsearch_jax.agents.trajectory import Trajectory
from mrsearch_jax.experiments.arms import arms_of, default_metric, final_value, scale_of, title_of
from mrsearch_jax.experiments.results import Result
from mrsearch_jax.runtime.paths import as_path

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_COLUMNS = 90
_LABEL_ROOM = 32  # the characters that fit side by side under the bars
_DASHES: Any = ("-", "--", ":", "-.")
_HATCHES = ("", "//", "..", "xx")


def plot_sweep(results: Sequence[Result], field: str = "", by: str = "", metric: str = "") -> "Figure":
    """Draws `metric` while training and at the end, for each value of `field`, or else for each arm.

    `by` is a second factor. Lines are means over seeds, and bands span the lowest and the highest seed.
    """
    from matplotlib.figure import Figure
    from matplotlib.legend_handler import HandlerTuple
    from matplotlib.lines import Line2D
    from matplotlib.patches import Patch

    arms = arms_of(results, field, by)
    metric = metric or default_metric(results)
    firsts, seconds = (list(dict.fromkeys(labels)) for labels in zip(*arms, strict=True))
    figure = Figure(figsize=(10, 3.4), layout="constrained")
    during, after = figure.subplots(1, 2, sharey=True, width_ratios=(3, 2))
    width = 0.8 / len(seconds)
    for (first, second), seeds in arms.items():
        row = firsts.index(first)
        column = seconds.index(second)
        color = f"C{row}"
        _draw_curve(during, seeds, metric, color, _DASHES[column % len(_DASHES)])
        finals = [final_value(result, metric) for result in seeds]
        place = row + (column - (len(seconds) - 1) / 2) * width
        after.bar(place, np.mean(finals), 0.92 * width, color=color, alpha=0.5, hatch=_HATCHES[column % len(_HATCHES)])
        after.plot(place + width * np.linspace(-0.25, 0.25, len(finals) + 2)[1:-1], finals, "k.")
    during.set(xlabel="RL step", ylabel=_text(title_of(metric)), ylim=(0, 104) if scale_of(metric) == 100 else None)
    during.locator_params("x", integer=True)
    colors = [Line2D([], [], color=f"C{row}", label=_text(first)) for row, first in enumerate(firsts)]
    figure.legend(handles=colors, title=field or None, fontsize="small", loc="outside right upper")
    if by:
        styles: Any = [
            (Line2D([], [], color="0.3", linestyle=dashes), Patch(facecolor="0.85", edgecolor="0.3", hatch=hatch))
            for dashes, hatch, _ in zip(cycle(_DASHES), cycle(_HATCHES), seconds)
        ]
        options: Any = {"handler_map": {tuple: HandlerTuple(None)}, "handlelength": 5, "fontsize": "small"}
        figure.legend(styles, list(map(_text, seconds)), title=by, loc="outside right lower", **options)
    slant: Any = {"rotation": 30, "ha": "right"} if len(firsts) * max(map(len, firsts)) > _LABEL_ROOM else {}
    after.set_xticks(range(len(firsts)), map(_text, firsts), **slant)
    after.set_xlabel(field)
    after.set_title("at the end; a dot for each seed", fontsize="medium")
    for axes in (during, after):
        axes.grid(axis="y", alpha=0.3)
    return figure


def _draw_curve(axes: Any, seeds: Sequence[Result], metric: str, color: str, dashes: str) -> None:
    by_step = defaultdict(list)
    for row in (row for result in seeds for row in result.metrics if row.get(metric) is not None):
        by_step[row["step"]].append(scale_of(metric) * row[metric])
    steps = sorted(by_step)
    low, mean, high = ([summary(by_step[step]) for step in steps] for summary in (np.min, np.mean, np.max))
    axes.plot(steps, mean, color=color, linestyle=dashes, marker="." if len(steps) < 20 else "")
    axes.fill_between(steps, low, high, color=color, alpha=0.15, linewidth=0)


def _text(label: str) -> str:
    """Keeps Matplotlib from reading a label as a formula."""
    return label.replace("$", r"\$")


def plot_tokens(result: Result, rollout: Mapping[str, Any]) -> "Figure":
    """Draws one of `result.rollouts(step)`, with each sampled token coloured by its call's advantage."""
    from matplotlib.cm import ScalarMappable
    from matplotlib.colors import Normalize
    from matplotlib.figure import Figure
    from matplotlib.patches import Rectangle

    trajectory = Trajectory.from_json(rollout)
    placed = []
    row = -1
    for pieces, advantage in _lines(result, trajectory):
        row += 1
        column = 0
        for piece in pieces:
            if column and column + len(piece) > _COLUMNS:
                row += 1
                column = 0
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
