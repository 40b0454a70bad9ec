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
    panels = [("Training reward", "reward_episode_", "")]
    if any("eval/em_episode_1" in row for row in rows):
        panels.append(("Held-out episodes won" if is_game(rows) else "Held-out exact match", "eval/em_episode_", "o"))
    elif any("eval/reward_episode_1" in row for row in rows):
        panels.append(("Held-out reward", "eval/reward_episode_", "o"))
    numbers = (re.fullmatch(r"(?:eval/)?(?:reward|em)_episode_(\d+)", name) for row in rows for name in row)
    episodes = max((int(found[1]) for found in numbers if found), default=1)
    for axes, (title, prefix, marker) in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels, strict=True):
        shown = [0.0, 1.0]  # the range of a score; a game's rewards, or a user's, widen it
        for n in range(1, episodes + 1):
            points = [row for row in rows if row.get(f"{prefix}{n}") is not None]
            steps = [row["step"] for row in points]
            values = [row[f"{prefix}{n}"] for row in points]
            shown += values
            width = 1 + 2 * (episodes - n) / episodes  # earlier ones wider, so that equal curves all show
            axes.plot(steps, values, marker=marker, markersize=3 * width, linewidth=width, label=f"episode {n}")
        margin = 0.02 * (max(shown) - min(shown))
        axes.set(title=title, xlabel="RL step", ylim=(min(shown) - margin, max(shown) + margin))
        axes.locator_params("x", integer=True)
        axes.grid(alpha=0.3)
    figure.legend(handles=axes.lines, loc="outside right center")
    figure.savefig(picture := io.BytesIO(), format="png", dpi=120)
    write_atomically(path, picture.getvalue())
