"""Names come from users' files and options, and stay text in every table."""

import csv
import io
import random

import pytest
from markdown_it import MarkdownIt

from mrsearch_jax.experiments.formats import Cell, as_csv, as_latex, as_markdown

PIECES = ["<script>", "<img src=x>", "[a](b)", "![", "&amp;", "<http://a.b>", "~~", "**", *"\\|`*_ \n\rab1±"]


def test_a_markdown_parser_finds_only_the_text():
    rng, parser = random.Random(0), MarkdownIt("commonmark").enable(["table", "strikethrough"])
    for name in [*PIECES, *("".join(rng.choices(PIECES, k=6)) for _ in range(300))]:
        tokens = parser.parse(as_markdown([["Method", name], [name, "1.0"]], f"On {name}"))
        texts = [token.children for token in tokens if token.type == "inline"]
        assert {piece.type for text in texts for piece in text} == {"text"}
        expected = [" ".join(text.split()) for text in (f"On {name}", "Method", name, name, "1.0")]
        assert ["".join(piece.content for piece in text) for text in texts] == expected


def test_ordinary_names_read_the_same_in_a_terminal():
    row = ["MR-Search, gamma = 0 (quoted)", "my_set@1", "-1.0 ± 0.5"]
    assert as_markdown([row], "").splitlines()[2] == f"| {' | '.join(row)} |"


@pytest.mark.parametrize(
    ("name", "stored"),
    [
        *((name, f"'{name}") for name in ("=1+1", "+1", "-1+1", "@SUM(A1)", "\t=1+1", " =1+1")),
        ("a\r=1+1", "a\n=1+1"),
        ('gamma = 0, "b"', 'gamma = 0, "b"'),
    ],
)
def test_no_csv_field_is_a_formula_and_numbers_stay_numbers(name, stored):
    _, row = csv.reader(io.StringIO(as_csv([Cell(name, name, "ours", name, [-1.5])]), newline=""))
    assert row == [stored, stored, "ours", stored, "-1.50", "", "1"]


@pytest.mark.parametrize(
    ("name", "written"),
    [
        ("k<3|n>2", r"k\textless{}3\textbar{}n\textgreater{}2"),
        ("[ours] a[0]", "{}[ours] a[0]"),
        ("*new", "{}*new"),
        ("--flag\n\n50% of x_1", r"-{}-flag 50\% of x\_1"),
    ],
)
def test_latex_prints_a_name_as_it_is(name, written):
    lines = as_latex([["Method", "EM"], [name, "1.0 ± 0.5"]], name).splitlines()
    assert rf"{written} & 1.0 $\pm$ 0.5 \\" in lines and rf"\caption{{{written}}}" in lines
