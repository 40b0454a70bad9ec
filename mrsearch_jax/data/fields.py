"""Field names and values, whichever format they came from."""

import datetime
import decimal
import functools
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

Record = dict[str, Any]
Located = tuple[str, Record]  # "FILE, line 3" and what stands there


class BadRecord(Exception):
    """A fault in one record. The reader that knows the place turns it into a `UserError`."""


@dataclass(frozen=True)
class Schema:
    """Groups of alternative field names. A table's header is the first row with one name of each group."""

    required: tuple[tuple[str, ...], ...]
    optional: tuple[str, ...]
    wrappers: tuple[str, ...]  # keys under which a JSON document may hold the array of records

    def is_header(self, names: list[str]) -> bool:
        return all(any(name in group for name in names) for group in self.required)

    def uses(self, name: str) -> bool:
        return name in self.optional or any(name in group for group in self.required)


@functools.lru_cache(maxsize=1024)
def field_name(name: str) -> str:
    """One spelling for "Golden Answers", "golden-answers" and "goldenAnswers"."""
    return re.sub(r"[\W_]+", "", name.casefold())


def with_field_names(record: Mapping[str, Any]) -> Record:
    named = {field_name(key): value for key, value in record.items()}
    if len(named) < len(record):  # say "id" and "_id": the plain spelling wins
        named.update((key, value) for key, value in record.items() if key in named and value is not None)
    return named


def first_present(record: Record, names: tuple[str, ...]) -> Any:
    """The first of these fields that has a value."""
    for name in names:
        value = record.get(name)
        if value is not None and value != "" and value != []:
            return value
    return None


def as_text(value: Any, what: str) -> str:
    """A single value as valid Unicode; empty if it is missing."""
    if isinstance(value, str):
        if not value.isascii():
            try:
                value.encode()
            except UnicodeEncodeError:  # JSON can spell half an emoji, which tokenizers and indexes refuse
                return re.sub("[\ud800-\udfff]", "\ufffd", value)
        return value
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):  # data frames turn 1999 into 1999.0, which would be scored as "19990"
        return format(decimal.Decimal(repr(value)), "f").removesuffix(".0")
    if isinstance(value, int | decimal.Decimal | datetime.date):
        return str(value)
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            raise BadRecord(f"the {what} is not UTF-8") from None
    raise BadRecord(f"the {what} must be text or a number, not {type(value).__name__}")


def missing(what: str, names: tuple[str, ...], record: Record) -> BadRecord:
    if any(name in record for name in names):
        return BadRecord(f"the {what} is empty")
    return BadRecord(f"no {what} among the fields ({', '.join(record)[:200]})")
