"""CSV and TSV, as programs write them and as spreadsheets save them."""

import csv
import io
import itertools
import logging
from collections.abc import Iterator

from mrsearch_jax.data.fields import Located, Schema, field_name
from mrsearch_jax.data.files import MAX_RECORD_CHARS, TOO_LONG
from mrsearch_jax.errors import UserError

_HEADER_WITHIN_LINES = 50
_MAX_HEADER_CHARS = 1 << 16
_SHORT_ROW = (
    "%s: only %d of %d cells. Here and in later rows, missing ones count as empty; quote cells that hold a line break"
)


class NoHeader(UserError):
    """The text is not a table that we know."""


def table_records(name: str, blocks: Iterator[str], schema: Schema) -> Iterator[Located]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARS))
    lines = _lines(name, blocks)
    top = list(itertools.islice(lines, _HEADER_WITHIN_LINES))
    number, delimiter, header = _find_header(name, top, schema)
    lines = itertools.chain(top[number:], lines)
    for column in header:
        if schema.uses(column) and header.count(column) > 1:
            raise UserError(f"{name}, line {number}: several columns are named {column!r}")
    width = max(index for index, column in enumerate(header) if column) + 1

    row_lines: list[str] = []

    def remembered() -> Iterator[str]:
        for line in lines:
            row_lines.append(line)
            yield line

    rows, warned = _reader(remembered(), delimiter), False
    while True:
        number += len(row_lines)
        row_lines.clear()
        place = f"{name}, line {number + 1}"
        try:
            cells = next(rows, None)
        except csv.Error as error:
            # Programs often write TSV with no quoting at all, so a cell may simply begin with a quotation.
            cells = row_lines[0].rstrip("\n").split(delimiter)
            if delimiter != "\t" or len(row_lines) > 1 or len(cells) != width or "expected after" not in str(error):
                raise UserError(f"{place}: a quote is unclosed or misplaced ({error})") from None
        if cells is None:
            return
        if any(cell.strip() for cell in cells[width:]):
            raise UserError(f"{place}: {len(cells)} cells under {width} headings: quote cells that hold {delimiter!r}")
        if any(cell.strip() for cell in cells) and not _repeats(header, cells):
            if len(cells) < width and not warned:  # programs drop empty last cells, but a split row looks the same
                logging.getLogger(__name__).warning(_SHORT_ROW, place, len(cells), width)
                warned = True
            yield place, dict(zip(header, cells, strict=False))


def _lines(name: str, blocks: Iterator[str]) -> Iterator[str]:
    lines = itertools.chain.from_iterable(map(io.StringIO, blocks))
    for number, line in enumerate(lines, 1):
        if len(line) >= MAX_RECORD_CHARS:
            raise UserError(f"{name}, line {number}: {TOO_LONG}")
        yield line


def _reader(lines: Iterator[str], delimiter: str) -> Iterator[list[str]]:
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=delimiter != "\t", strict=True)


def _find_header(name: str, lines: list[str], schema: Schema) -> tuple[int, str, list[str]]:
    """The line and delimiter that reveal the most known names. That passes over titles, notes and "sep=" lines."""
    delimiters, headers = "\t,;|", []
    for number, line in enumerate(lines, 1):
        if line.lower().startswith("sep=") and line[4:5] not in ("", "\n", '"'):
            delimiters = line[4] + delimiters
        for delimiter in delimiters if len(line) <= _MAX_HEADER_CHARS else "":
            try:
                header = [field_name(cell) for cell in next(_reader(iter([line]), delimiter))]
            except csv.Error:
                continue
            if schema.is_header(header):
                headers.append((number, delimiter, header))
    if headers:
        return max(headers, key=lambda found: (sum(map(schema.uses, set(found[2]))), -found[0], len(found[2])))
    first = next(filter(None, map(str.strip, lines)), "")
    expected = " and ".join(repr(group[0]) for group in schema.required)
    raise NoHeader(
        f"{name}, line 1: neither JSON nor a table whose header names {expected} in its first "
        f"{_HEADER_WITHIN_LINES} lines; it begins {first[:60]!r}"
    )


def _repeats(header: list[str], cells: list[str]) -> bool:
    """Whether a row is the header again, as in files that were joined."""
    return len(header) == len(cells) > 1 and all(
        len(cell) < 200 and field_name(cell) == column for column, cell in zip(header, cells, strict=True)
    )
