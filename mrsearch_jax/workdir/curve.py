"""A run's learning curve, as a picture."""

import io
import re
from collections.abc import Mapping, Sequence

from mrsearch_jax.runtime.paths import PathLike, write_atomically


def is_game(rows: Sequence[Mapping[str, float]]) -> bool:
    return any("success" in row for row in rows)


def plot_curve(rows: Sequence[Mapping[str, float]], path: PathLike) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.4), layout="constrained")
    held_out = "Held-out episodes won" if is_game(rows) else "Held-out exact match"
    panels = (("Training reward", "reward_episode_", ""), (held_out, "eval/em_episode_", "o"))
    numbers = (re.fullmatch(r"(?:reward|eval/em)_episode_(\d+)", name) for row in rows for name in row)
    episodes = max((int(found[1]) for found in numbers if found), default=1)
    for axes, (title, prefix, marker) in zip(figure.subplots(1, 2), panels, strict=True):
        low, high = 0.0, 1.0  # the range of a score; a game's rewards, or a user's, widen it
        for n in range(1, episodes + 1):
            points = [row for row in rows if row.get(f"{prefix}{n}") is not None]
            steps, values = ([row[key] for row in points] for key in ("step", f"{prefix}{n}"))
            low, high = min([low, *values]), max([high, *values])
            width = 1 + 2 * (episodes - n) / episodes  # earlier ones wider, so that equal curves all show
            axes.plot(steps, values, marker=marker, markersize=3 * width, linewidth=width, label=f"episode {n}")
        margin = 0.02 * (high - low)
        axes.set(title=title, xlabel="RL step", ylim=(low - margin, high + margin))
        axes.locator_params("x", integer=True)
        axes.grid(alpha=0.3)
    figure.legend(handles=axes.lines, loc="outside right center")
    figure.savefig(picture := io.BytesIO(), format="png", dpi=120)
    write_atomically(path, picture.getvalue())
