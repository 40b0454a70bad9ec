"""CSV, TSV and workbooks, as programs write them and as spreadsheets save them."""

import csv
import io
import itertools
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from mrsearch_jax.data.fields import Doubts, Located, as_text, field_name, warn
from mrsearch_jax.data.files import MAX_RECORD_CHARS, TOO_LONG
from mrsearch_jax.data.layouts import Layout
from mrsearch_jax.errors import UserError

_HEADER_WITHIN_LINES = 50
_MAX_HEADER_CHARS = 1 << 16


class _Header(NamedTuple):
    """A way to read the top of a table."""

    likelihood: float
    line: int  # from 1. With 0, the table has no header, and `names` are assumed
    delimiter: str
    names: list[str]


class NoHeader(UserError):
    """The text is not a table that we know."""


def sheet_as_csv(path: Path, stream: BinaryIO, layout: Layout) -> Iterator[str]:
    """Returns the lines of the sheet that is named, or else the only one that holds a table of this layout."""
    import python_calamine as calamine

    try:
        stream.seek(0)
        book = calamine.CalamineWorkbook.from_filelike(stream)
        shown = [sheet.name for sheet in book.sheets_metadata if sheet.visible == calamine.SheetVisibleEnum.Visible]
        sheets = {name: book.get_sheet_by_name(name).to_python(False) for name in layout.named.get("sheet", shown)}
    except calamine.CalamineError as error:
        raise UserError(f"{path}: cannot read it as a workbook ({error!r}): save the sheet as CSV") from None
    tops = {name: "".join(map(_as_csv, rows[:_HEADER_WITHIN_LINES])).split("\n") for name, rows in sheets.items()}
    names = [name for name in sheets if _headers(tops[name], layout)]
    names = names or [name for name in sheets if _partial_headers(tops[name], layout)]
    if len(names) > 1:
        raise UserError(f"{path}: name one of the sheets {', '.join(names)} with FILE#sheet=NAME")
    return map(_as_csv, sheets[names[0]] if names else next(filter(None, sheets.values()), []))


def _as_csv(row: list[Any]) -> str:
    return re.sub("\r\n?", "\n", ",".join('"' + as_text(cell, "cell").replace('"', '""') + '"' for cell in row)) + "\n"


def table_records(name: str, blocks: Iterator[str], layout: Layout) -> Iterator[Located]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARS))
    lines = itertools.chain.from_iterable(map(io.StringIO, blocks))
    top = list(itertools.islice(lines, _HEADER_WITHIN_LINES))
    found = _headers(top, layout) or _partial_headers(top, layout)
    if not found:
        roles = layout.sufficient or layout.required
        raise NoHeader(
            f"{name}, line 1: neither JSON nor a table whose header names {' and '.join(map(repr, roles))} "
            f"in its first {_HEADER_WITHIN_LINES} lines; it begins {''.join(top).strip()[:60]!r}. Write FILE"
            f"{''.join(f'#{role}=COLUMN' for role in layout.required)}, with headings or else with numbers from 1"
        )
    _, number, delimiter, header = max(found, key=lambda f: (f.likelihood, -f.line, len(f.names) if f.line else 0))
    if not (number or layout.named):
        warn(f"{name} has no header, so its columns are read as {' and '.join(header)}")
    for column in header:
        if header.count(column) > 1 and any(layout.is_among(role, [column]) for role in layout.known):
            raise UserError(f"{name}, line {number}: several columns are named {column!r}")
    width = max(index for index, column in enumerate(header) if column) + 1
    doubts = Doubts()
    for place, cells in _rows(name, itertools.chain(top[number:], lines), number, delimiter, width):
        if any(cell.strip() for cell in cells[width:]):
            raise UserError(f"{place}: {len(cells)} cells under {width} headings: quote cells that hold {delimiter!r}")
        is_header = len(cells) > 1 and len(cells[0]) < 200 and field_name(cells[0]) == header[0]  # files were joined
        if "".join(cells).strip() in ("", "```") or (is_header and list(map(field_name, cells)) == header):
            continue
        if len(cells) < width:  # programs drop empty last cells, but a split row looks the same
            doubts.warn(place, f"only {len(cells)} of {width} cells: the rest count as empty. Quote any line break")
        yield place, dict(zip(header, cells, strict=False))


def _rows(name: str, lines: Iterator[str], number: int, delimiter: str, width: int) -> Iterator[tuple[str, list[str]]]:
    lines, copy = itertools.tee(lines)
    reader = _reader(lines, delimiter)
    skipped = number
    doubts = Doubts()
    while True:
        place = f"{name}, line {number + 1}"
        fault = None
        cells: list[str] = []
        try:
            cells = next(reader, [])
        except csv.Error as error:
            fault = error
        if not (written := list(itertools.islice(copy, skipped + reader.line_num - number))):
            return
        if max(map(len, written)) >= MAX_RECORD_CHARS:
            raise UserError(f"{place}: {TOO_LONG}")
        # Programs often write TSV with no quoting at all. A quote that swallows whole rows or cells is then text.
        odd = delimiter == "\t" and (fault or 0 < len(cells) < width or (width > 1 and _begin_as_rows(written)))
        if odd and all(line.count("\t") == width - 1 for line in written if line != "\n"):
            doubts.warn(place, "a quote is read as text, since the tabs and lines after it make whole rows")
            yield from ((f"{name}, line {number + k}", row.split("\t")) for k, row in enumerate(written, 1))
        elif fault:
            raise UserError(f"{place}: a quote is unclosed or misplaced ({fault})")
        else:
            if delimiter == "\t" and any(line.count("\t") == width - 1 > 0 for line in written[1:]):
                doubts.warn(place, "a quoted cell holds lines that look like rows: if they are, a quote is stray")
            yield place, cells
        number += len(written)


def _begin_as_rows(lines: list[str]) -> bool:
    """Returns whether these look like rows, and not like one quoted cell. If the first has an id, all rows do."""
    starts = r'[^\s"]*\d\S*\t|\n' if re.match(r"\S*\d\S*\t", lines[0]) else r"[^\t]"
    return len(lines) > 1 and all(re.match(starts, line) and '""' not in line for line in lines)


def _reader(lines: Iterable[str], delimiter: str, strict: bool = True) -> Any:
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=delimiter != "\t", strict=strict)


def _partial_headers(lines: list[str], layout: Layout) -> list[_Header]:
    """Returns the rows that name only what suffices, such as a question. A title may too, so the fullest wins."""
    found = _headers(lines, replace(layout, required=layout.sufficient)) if layout.sufficient else []
    return [header._replace(likelihood=sum(map(bool, header.names))) for header in found]


def _headers(lines: list[str], layout: Layout) -> list[_Header]:
    """Returns every header that the table may have. Titles, notes and "sep=" lines may precede it."""
    delimiters = "".join(re.findall(r'(?im)^sep=([^\n"])', "".join(lines))) + "\t,;|"
    numbered = [int(n) for role in layout.known for n in layout.named.get(role, []) if re.fullmatch("[1-9][0-9]?", n)]
    found: list[_Header] = []
    for delimiter in delimiters:
        table = [next(_reader([line[:_MAX_HEADER_CHARS]], delimiter, strict=False)) for line in lines]
        for number, header in enumerate(([field_name(cell) for cell in cells] for cells in table), 1):
            roles = {role for role in layout.known if layout.is_among(role, header)}
            if not numbered and all(roles & set(group.split()) for group in layout.required):
                found.append(_Header(len(roles), number, delimiter, header))
        rows = [line.split("\t") for line in lines if line.strip()] if delimiter == "\t" else [*filter(any, table)]
        if not rows or any(other.delimiter == delimiter for other in found):
            continue
        first = "\t".join(rows[0])[:2000]
        width = len(rows[0])
        is_even = len(set(map(len, rows))) == 1
        fits = is_even and not layout.named and first.count("\t") + 1 == width == len(layout.unheaded)
        if numbered and width >= max(numbered):
            found.append(_Header(2 * is_even + (width > 1), 0, delimiter, [str(k + 1) for k in range(width)]))
        elif fits and re.match(layout.first_row, first):  # likelier than a header of one known word amid prose
            found.append(_Header(1.5, 0, delimiter, list(layout.unheaded)))
    return found
