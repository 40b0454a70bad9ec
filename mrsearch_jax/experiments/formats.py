"""Writes a table as Markdown, CSV or LaTeX. Names come from users, so they stay plain text in each."""

import csv
import html
import io
import re
import statistics
from collections.abc import Callable, Sequence
from typing import NamedTuple

Grid = list[list[str]]  # its first row is the header

_LATEX_CHARACTERS = str.maketrans(
    {
        **{character: "\\" + character for character in "&%$#_{}"},
        "±": r"$\pm$",
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "`": r"\textasciigrave{}",
        # LaTeX's default fonts have other glyphs in the places of these.
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
    }
)


class Cell(NamedTuple):
    model: str
    method: str
    source: str  # "ours", "published" or "quoted"
    column: str
    values: list[float]  # one for each seed

    def summary(self, digits: int) -> list[str]:
        """Returns the mean as text and, if there are several seeds, their standard deviation."""
        figures = [statistics.fmean(self.values)]
        if len(self.values) > 1:
            figures.append(statistics.stdev(self.values))
        return [f"{figure:.{digits}f}" for figure in figures]


def pivot(
    cells: Sequence[Cell], names: Sequence[str], row: Callable[[Cell], tuple[str, ...]], column: Callable[[Cell], str]
) -> Grid:
    """Returns a grid with each cell in its `row` and `column`. The columns of our own results come first.

    `names` are the headings of the labels that `row` returns.
    """
    texts = {(row(cell), column(cell)): " ± ".join(cell.summary(1)) for cell in cells}
    ours_first = sorted(cells, key=lambda cell: cell.source != "ours")
    headings = list(dict.fromkeys(map(column, ours_first)))
    grid = [[*names, *headings]]
    for labels in dict.fromkeys(map(row, cells)):
        grid.append([*labels, *(texts.get((labels, heading), "") for heading in headings)])
    return grid


def as_markdown(grid: Grid, caption: str) -> str:
    header, *rows = ("| " + " | ".join(map(_markdown_text, row)) + " |" for row in grid)
    rule = "|---" * len(grid[0]) + "|"
    return "\n".join([_markdown_text(caption), "", header, rule, *rows, ""])


def as_csv(cells: Sequence[Cell]) -> str:
    """Returns a line for each figure, so that programs need not parse a cell."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(["model", "method", "source", "column", "mean", "standard_deviation", "seeds"])
    for cell in cells:
        labels = map(_spreadsheet_text, (cell.model, cell.method, cell.source, cell.column))
        mean, *deviation = cell.summary(2)
        seeds = len(cell.values) if cell.source == "ours" else ""
        writer.writerow([*labels, mean, "".join(deviation), seeds])
    return text.getvalue()


def as_latex(grid: Grid, caption: str) -> str:
    """Returns a `table` environment, which needs the booktabs package."""
    header, *rows = (" & ".join(map(_latex_text, row)) + r" \\" for row in grid)
    lines = [
        r"\begin{table}",
        r"\centering",
        r"\caption{" + _latex_text(caption) + "}",
        r"\begin{tabular}{" + "l" * len(grid[0]) + "}",
        r"\toprule",
        header,
        r"\midrule",
        *rows,
        r"\bottomrule",
        r"\end{tabular}",
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"


def _markdown_text(text: str) -> str:
    """Returns `text` on one line, with no tag, link, emphasis or formula. An underscore inside a word is harmless."""
    escaped = re.sub(r"[\\`*\[\]|~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split()))
    return html.escape(escaped, quote=False)


def _spreadsheet_text(text: str) -> str:
    """Returns `text` in a form that a spreadsheet neither runs as a formula nor splits at a carriage return."""
    text = re.sub(r"\r\n?", "\n", text)
    return "'" + text if text.lstrip().startswith(("=", "+", "-", "@")) else text


def _latex_text(text: str) -> str:
    """Returns `text` on one line, in a form that LaTeX prints as it is."""
    escaped = " ".join(text.split()).translate(_LATEX_CHARACTERS)
    escaped = re.sub("-(?=-)", "-{}", escaped)  # two hyphens would become a dash
    # The \\ or the rule that ends the line before would take these as its own arguments.
    return "{}" + escaped if escaped.startswith(("[", "*")) else escaped
