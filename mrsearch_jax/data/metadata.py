"""A question's metadata: the columns of its record other than the question, its id and its answers."""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from mrsearch_jax.data.fields import Record, lookup, warn, with_field_names
from mrsearch_jax.data.types import Question, metadata_as_json
from mrsearch_jax.errors import UserError

# Some data sets keep a hundred passages beside each question, which would fill the memory. So a column is left out
# once its values add up to more than MAX_EXCESS, not counting the first FREE_CHARACTERS of each.
FREE_CHARACTERS = 2000
MAX_EXCESS = 20_000_000
MAX_GROUPS = 100  # the most values of a column by which scores are broken down

_FLAGS = {"true": True, "false": False}
_NUMBER = re.compile(r"-?\d{1,100}(?:\.(?P<decimals>\d+))?(?:e[+-]\d+)?", re.ASCII)


class TableRow(dict[str, Any]):
    """A record from a CSV file, a TSV file or a workbook, in which every value has been read as text."""


class Metadata:
    """Collects the metadata of one source."""

    def __init__(self, wanted: Sequence[str]) -> None:
        """The columns in `wanted` are kept at any size. A dot in a name leads into objects."""
        self._wanted = wanted
        self._excess: Counter[str] = Counter()  # by column
        self._too_large: set[str] = set()
        self._is_table = False

    def of(self, record: Record, columns: Iterable[str]) -> dict[str, Any]:
        """Returns these columns of `record`, without those that have proved too large."""
        self._is_table = isinstance(record, TableRow)
        kept = {name: record[name] for name in columns}
        if type(kept.get("metadata")) is dict:  # as in FlashRAG's data sets
            kept = kept.pop("metadata") | kept
        for name, value in list(kept.items()):
            if name in self._too_large or not self._has_room(name, value):
                self._too_large.add(name)
                del kept[name]
        return kept

    def _has_room(self, name: str, value: Any) -> bool:
        excess = len(value if type(value) is str else repr(value)) - FREE_CHARACTERS
        if excess <= 0:
            return True
        self._excess[name] += excess
        return self._excess[name] <= MAX_EXCESS

    def wanted(self, record: Record) -> dict[str, Any]:
        """Returns the wanted columns of a record that has been through `with_field_names`."""
        nested = with_field_names(record["metadata"]) if type(record.get("metadata")) is dict else {}
        found = {name: lookup(nested | record, name) for name in self._wanted}
        return {name: value for name, value in found.items() if value is not None}

    def settle(self, questions: Sequence[Question], source: str) -> None:
        """Applies what only the whole source can tell: which columns are too large, and the types of a table's."""
        rows: list[Any] = [question.metadata for question in questions]
        for name in sorted(self._too_large - set(self._wanted)):
            for row in rows:
                row.pop(name, None)
            if not any(path.startswith(f"{name}.") for path in self._wanted):  # the part that matters is kept
                warn(f"{source}: the column {name} is too large to keep as metadata: if you need it, add #keep={name}")
        if self._is_table:
            for name in {name for row in rows for name in row}:
                having = [row for row in rows if name in row]
                for row, value in zip(having, typed_column([row[name] for row in having]), strict=True):
                    row[name] = value


def typed_column(cells: Sequence[str]) -> Sequence[Any]:
    """Returns a table's column as flags or as numbers, with None for an empty cell, if that loses nothing.

    Otherwise it stays text, as does one that holds 007, or both 1.1 and 1.10.
    """
    texts = {cell: cell.strip().lower() for cell in set(cells) if cell.strip()}
    if not texts:
        return cells
    values: dict[str, Any]
    if all(text in _FLAGS for text in texts.values()):
        values = {cell: _FLAGS[text] for cell, text in texts.items()}
    elif _are_plain_numbers(list(texts.values())):
        values = {cell: _number(text) for cell, text in texts.items()}
    else:
        return cells
    return [values.get(cell) for cell in cells]


def _are_plain_numbers(texts: Sequence[str]) -> bool:
    """Returns whether each text can be had back from its number: in its shortest form, or all with fixed decimals."""
    matches = [_NUMBER.fullmatch(text) for text in texts]
    if not (matches[0] and all(matches)):
        return False
    decimals = len(matches[0]["decimals"] or "")
    are_shortest = all(repr(_number(text)) == text for text in texts)
    return are_shortest or (decimals > 0 and all(f"{_number(text):.{decimals}f}" == text for text in texts))


def _number(text: str) -> int | float:
    return int(text) if text.removeprefix("-").isdigit() else float(text)


def value_as_text(question: Question, column: str) -> str:
    """Returns the name of the group that `question` falls into, when scores are broken down by `column`."""
    value = lookup(with_field_names(metadata_as_json(question.metadata)), column)
    if value is None:
        return "none"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def grouping(column: str, questions: Sequence[Question]) -> Callable[[Question], str]:
    """Returns a function that gives a question's value of `column` as text. Raises if scores cannot be split by it."""
    values = {value_as_text(question, column) for question in questions}
    if values == {"none"}:
        known = ", ".join(dict.fromkeys(name for question in questions for name in question.metadata))[:200]
        raise UserError(f"no question has a value in the column {column!r}; their metadata has: {known or 'nothing'}")
    if len(values) > MAX_GROUPS:
        raise UserError(f"the column {column!r} has {len(values)} values, and scores can be split by {MAX_GROUPS}")
    return lambda question: value_as_text(question, column)
