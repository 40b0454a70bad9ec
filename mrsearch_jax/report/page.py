"""Joins the data, the style and the scripts into one file."""

import base64
import hashlib
import os
from collections.abc import Iterable, Sequence
from importlib import resources
from string import Template
from typing import Any

from mrsearch_jax.errors import UserError
from mrsearch_jax.report import trajectories
from mrsearch_jax.report.glossary import explain
from mrsearch_jax.report.seeds import Method, find_methods
from mrsearch_jax.report.sources import Source, read_sources, real_path
from mrsearch_jax.runtime.paths import PathLike, is_remote, reachable, write_atomically

MAX_CURVE_POINTS = 1000
MAX_POINTS = 400_000  # of all curves together
MAX_PAGE_BYTES = 40_000_000

_SCRIPTS = ("elements.js", "chart.js", "seeds.js", "figures.js", "shading.js", "trajectory.js", "browser.js", "view.js")
_OPENING = b"<!doctype html>"


def write_report(folders: PathLike | Iterable[PathLike], out: PathLike = "report.html") -> None:
    """Writes one HTML page about the workdirs and evaluations in `folders`. Any path may begin with gs://."""
    sources = read_sources([folders] if isinstance(folders, str | os.PathLike) else list(folders))
    _check_out(out, sources)
    parts, sample = trajectories.survey(sources)
    points = max(2, min(MAX_CURVE_POINTS, MAX_POINTS // (sum(len(source.curves) for source in sources) or 1)))
    methods = find_methods(sources)
    for method in methods:
        _thin(method.sources, points)
    report = {
        "sources": [_describe(source, methods) | {"parts": own} for source, own in zip(sources, parts, strict=True)],
        "methods": [method.name for method in methods],
        "metrics": [(name, explain(name)) for name in sorted({name for source in sources for name in source.curves})],
        "limits": {
            "count": trajectories.MAX_TRAJECTORIES,
            "bytes": trajectories.MAX_BYTES,
            "bytes_each": trajectories.MAX_BYTES_EACH,
        },
    }
    style = _asset("style.css")
    script = "".join(map(_asset, _SCRIPTS))
    page = Template(_asset("page.html")).substitute(
        style=style,
        style_hash=_hash(style),
        script=script,
        script_hash=_hash(script),
        report=trajectories.script_json(report),
        trajectories=f"[{','.join(sample)}]",
    )
    if len(page) > MAX_PAGE_BYTES:
        raise UserError(
            f"the page would take {len(page):,} bytes, and the limit is {MAX_PAGE_BYTES:,}: name fewer runs"
        )
    write_atomically(out, page)


def _check_out(out: PathLike, sources: Sequence[Source]) -> None:
    """Raises unless `out` may be written. Only a web page, or an empty file, is ever replaced."""
    path = reachable(out)
    if path.is_dir() or (not is_remote(out) and path.exists() and not os.path.isfile(path)):  # noqa: PTH113
        raise UserError(f"{out} is not a file: name one, such as report.html")
    if path.suffix.lower() in (".html", ".htm"):
        return
    for source in sources:
        if real_path(out).startswith(real_path(source.folder) + "/"):
            raise UserError(f"{out} could overwrite an input in {source.folder}: name a file that ends in .html")
    if path.exists():
        with path.open("rb") as file:
            if file.read(len(_OPENING)) not in (b"", _OPENING):
                raise UserError(f"{out} exists and is not a report: name a file that ends in .html")


def _thin(seeds: Sequence[Source], points: int) -> None:
    """Thins long curves, but keeps their ends. A method's seeds keep the same steps, so that they can be averaged."""
    for metric in {metric for source in seeds for metric, curve in source.curves.items() if len(curve) > points}:
        having = [source for source in seeds if metric in source.curves]
        steps = sorted({step for source in having for step, _ in source.curves[metric]})
        kept = {steps[n * (len(steps) - 1) // (points - 1)] for n in range(points)}
        kept |= {source.curves[metric][end][0] for source in having for end in (0, -1)}
        for source in having:
            source.curves[metric] = [point for point in source.curves[metric] if point[0] in kept]
            if (note := f"Curves of more than {points:,} points are thinned evenly.") not in source.notes:
                source.notes.append(note)


def _describe(source: Source, methods: Sequence[Method]) -> dict[str, Any]:
    return {
        "name": source.name,
        "method": next(n for n, method in enumerate(methods) if any(seed is source for seed in method.sources)),
        "is_run": source.is_run,
        "questions": source.questions,
        "settings": list(source.settings.items()),
        "curves": list(source.curves.items()),
        "accuracy": source.accuracy,
        "notes": source.notes,
    }


def _asset(name: str) -> str:
    """Returns a file of the page. It is ASCII, like the data, so that no hash depends on the locale's encoding."""
    return (resources.files("mrsearch_jax.report") / "assets" / name).read_text(encoding="ascii")


def _hash(text: str) -> str:
    return "sha256-" + base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()
