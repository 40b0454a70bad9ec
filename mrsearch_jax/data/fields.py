"""Field names and values, whichever format they came from."""

import datetime
import decimal
import functools
import logging
import re
from contextlib import suppress
from typing import Any

Record = dict[str, Any]
Located = tuple[str, Record]  # "FILE, line 3" and what stands there
warn = logging.getLogger(__package__).warning


class BadRecord(Exception):
    """A fault in one record. The reader that knows the place turns it into a `UserError`."""


class Doubts(set[str]):
    def warn(self, place: str, doubt: str) -> None:
        """Only at the first place."""
        if doubt not in self:
            self.add(doubt)
            warn(f"{place}: {doubt}")


@functools.lru_cache(maxsize=1024)
def field_name(name: str) -> str:
    """One spelling for "Golden Answers", "golden-answers" and "goldenAnswers"."""
    return re.sub(r"[\W_]+", "", name.casefold())


def with_field_names(record: Record) -> Record:
    named = {field_name(key): value for key, value in record.items()}
    if len(named) < len(record):  # say "id" and "_id": the plain spelling wins
        named.update((key, value) for key, value in record.items() if key in named and value is not None)
    return named


def lookup(value: Any, path: str) -> Any:
    """What stands at a field, or at a path such as "output.answer", of a record; None if that is empty."""
    if isinstance(value, list):
        found = (lookup(with_field_names(item), path) for item in value if isinstance(item, dict))
        return [part for one in found if one is not None for part in (one if type(one) is list else [one])] or None
    head, dot, rest = path.partition(".")
    if dot and field_name(path) not in value:
        inner = value.get(field_name(head))
        return lookup(with_field_names(inner) if type(inner) is dict else inner if type(inner) is list else [], rest)
    return None if (inner := value.get(field_name(path))) in ("", []) else inner


def as_text(value: Any, what: str) -> str:
    """A single value as valid Unicode; empty if it is missing."""
    if isinstance(value, str):
        # JSON can spell half an emoji, which tokenizers and indexes refuse.
        return value if value.isascii() else re.sub("[\ud800-\udfff]", "\ufffd", value)
    if value is None or value != value:  # NaN
        return ""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):  # data frames turn 1999 into 1999.0, which would be scored as "19990"
        return format(decimal.Decimal(repr(value)), "f").removesuffix(".0")
    if isinstance(value, int | decimal.Decimal | datetime.date | datetime.time | datetime.timedelta):
        return str(value)
    if isinstance(value, bytes):
        with suppress(UnicodeDecodeError):
            return value.decode()
    raise BadRecord(f"the {what} must be text (in UTF-8) or a number, not {type(value).__name__}")
