"""A sweep's progress: a bar in a terminal, and in a notebook a bar with curves that grow."""

import io
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import PurePath
from typing import Any

from mrsearch_jax.errors import UserError
from mrsearch_jax.runtime import progress
from mrsearch_jax.workdir.formats import read_metrics

_SECONDS = 5  # between two pictures
_LABELLED = 8  # the latest runs


@contextmanager
def showing(workdirs: Sequence[str], total: int) -> Iterator[Callable[[], None]]:
    """Yields the function to call after each of `total` jobs."""
    shell = "IPython" in sys.modules and sys.modules["IPython"].get_ipython()
    if not (total and hasattr(shell, "kernel")):
        with progress.bar("sweep", total) as advance:
            yield advance
        return
    from IPython.display import HTML, Image, display

    done, ended = list[None](), threading.Event()
    bar, picture = (display(HTML(""), display_id=True) for _ in range(2))

    def redraw() -> None:
        while not ended.wait(_SECONDS):
            bar.update(HTML(f'<progress value="{len(done)}" max="{total}"></progress> {len(done)} of {total} jobs'))
            with suppress(UserError, OSError):  # a run was in the middle of writing
                if figure := training_curves(workdirs):
                    figure.savefig(png := io.BytesIO(), format="png", dpi=80)
                    picture.update(Image(png.getvalue()))

    (thread := threading.Thread(target=redraw, daemon=True)).start()
    try:
        yield lambda: done.append(None)
    finally:
        ended.set()
        thread.join()
        for handle in (bar, picture):
            handle.update(HTML(""))


def training_curves(workdirs: Sequence[str]) -> Any:
    """None until some run has taken a step."""
    from matplotlib.figure import Figure

    runs = {name: [row for row in read_metrics(name)[0] if row.get("reward") is not None] for name in workdirs}
    if not (started := [name for name, rows in runs.items() if rows]):
        return None
    figure = Figure(figsize=(9, 3))
    axes = figure.add_axes((0.07, 0.16, 0.55, 0.8), xlabel="RL step", ylabel="training reward")
    for name in started:
        label = PurePath(name).name.rsplit("-", 2)[0][-44:]
        style: Any = {"label": label} if name in started[-_LABELLED:] else {"color": "0.85"}
        axes.plot(*([row[key] for row in runs[name]] for key in ("step", "reward")), **style)
    figure.legend(loc="center right", fontsize="small")
    return figure
