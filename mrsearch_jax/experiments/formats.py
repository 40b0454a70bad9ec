"""A table as Markdown, CSV and LaTeX."""

import csv
import html
import io
import re
import statistics
from collections.abc import Callable, Sequence
from typing import NamedTuple

Grid = list[list[str]]  # its first row is the header


class Cell(NamedTuple):
    model: str
    method: str
    source: str  # "ours", "published" or "quoted"
    column: str
    values: list[float]  # one for each seed

    def summary(self, digits: int) -> list[str]:
        """The mean and, of several seeds, their standard deviation."""
        spread = [statistics.stdev(self.values)] if len(self.values) > 1 else []
        return [f"{value:.{digits}f}" for value in (statistics.fmean(self.values), *spread)]


def pivot(
    cells: Sequence[Cell], names: Sequence[str], row: Callable[[Cell], tuple[str, ...]], column: Callable[[Cell], str]
) -> Grid:
    """Our columns come first."""
    texts = {(row(cell), column(cell)): " ± ".join(cell.summary(1)) for cell in cells}
    columns = list(dict.fromkeys(map(column, sorted(cells, key=lambda cell: cell.source != "ours"))))
    rows = [[*key, *(texts.get((key, name), "") for name in columns)] for key in dict.fromkeys(map(row, cells))]
    return [[*names, *columns], *rows]


def as_markdown(grid: Grid, caption: str) -> str:
    lines = ["| " + " | ".join(map(_markdown_text, row)) + " |" for row in grid]
    return "\n".join([_markdown_text(caption), "", lines[0], "|---" * len(grid[0]) + "|", *lines[1:], ""])


def as_csv(cells: Sequence[Cell]) -> str:
    """A line for each figure, so that programs need not parse a cell."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(["model", "method", "source", "column", "mean", "standard_deviation", "seeds"])
    for cell in cells:
        seeds = len(cell.values) if cell.source == "ours" else ""
        writer.writerow([*map(_spreadsheet_text, cell[:4]), *[*cell.summary(2), ""][:2], seeds])
    return text.getvalue()


def as_latex(grid: Grid, caption: str) -> str:
    """It needs the booktabs package."""
    header, *rows = (" & ".join(map(_escaped, row)) + r" \\" for row in grid)
    lines = [r"\begin{table}", r"\centering", rf"\caption{{{_escaped(caption)}}}"]
    lines += [rf"\begin{{tabular}}{{{'l' * len(grid[0])}}}", r"\toprule", header, r"\midrule", *rows, r"\bottomrule"]
    return "\n".join([*lines, r"\end{tabular}", r"\end{table}", ""])


def _markdown_text(text: str) -> str:
    """On one line, with no tag, link, emphasis or formula. An underscore inside a word is none of these."""
    escaped = re.sub(r"[\\`*\[\]|~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split()))
    return html.escape(escaped, quote=False)


def _spreadsheet_text(text: str) -> str:
    """After an apostrophe, a spreadsheet runs no formula. A bare carriage return would start a new row."""
    text = re.sub(r"\r\n?", "\n", text)
    return "'" + text if text.lstrip().startswith(("=", "+", "-", "@")) else text


def _escaped(text: str) -> str:
    spelled = {"±": r"$\pm$", "\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    return re.sub(r"[&%$#_{}±\\~^]", lambda match: spelled.get(match[0], "\\" + match[0]), text)
