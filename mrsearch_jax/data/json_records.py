"""JSON lines, JSON arrays and `{"data": [...]}`, streamed, with the line on which each record starts."""

import json
import re
from collections.abc import Iterator
from typing import Any

from mrsearch_jax.data.fields import Located, Schema
from mrsearch_jax.data.files import MAX_RECORD_CHARS, TOO_LONG
from mrsearch_jax.errors import UserError

_SPACE = re.compile(r"[\s\ufeff]*")  # joined files carry byte-order marks between records
_STRING = r'"(?:[^"\\]|\\.)*+"'
_METADATA = rf'(?!"(?:question|text|contents)"){_STRING}\s*:\s*(?:{_STRING}|[\w.+-]+)\s*,\s*'


def json_records(name: str, blocks: Iterator[str], schema: Schema) -> Iterator[Located]:
    opening = re.compile(rf'\{{\s*(?:{_METADATA})*"(?:{"|".join(schema.wrappers)})"\s*:\s*(?=\[\s*[{{\]])', re.I)
    scanner = _Scanner(name, blocks)
    scanner.peek()
    if wrapper := opening.match(scanner.text, scanner.position):
        scanner.advance(wrapper.end())
        yield from scanner.array()
        # What follows the array is checked as the tail of an object whose head has been dropped.
        scanner.text, scanner.position = '{"":0 ' + scanner.text[scanner.position :], 0
        scanner.record()
        if scanner.peek():
            raise scanner.fault("more text follows the end of the JSON document")
    while start := scanner.peek():
        if start == "[":
            yield from scanner.array()
        else:
            yield scanner.record()


class _Scanner:
    """Hands `json` one record at a time from a sliding window of the text."""

    def __init__(self, name: str, blocks: Iterator[str]) -> None:
        self.name, self.blocks = name, blocks
        self.text, self.position, self.line = "", 0, 1
        self.decode = json.JSONDecoder().raw_decode

    def fault(self, message: str) -> UserError:
        return UserError(f"{self.name}, line {self.line}: {message}")

    def advance(self, position: int) -> None:
        self.line += self.text.count("\n", self.position, position)
        self.position = position

    def extend(self) -> bool:
        """Doubles the unread text, so that retrying a long record stays linear. False at the end of the file."""
        parts, added = [self.text[self.position :]], 0
        while added <= len(parts[0]) and (block := next(self.blocks, "")):
            parts.append(block)
            added += len(block)
        if added:
            self.text, self.position = "".join(parts), 0
        return added > 0

    def peek(self) -> str:
        """The next character that is not white space; empty at the end of the file."""
        while True:
            self.advance(_SPACE.match(self.text, self.position).end())  # type: ignore[union-attr]
            if self.position < len(self.text) or not self.extend():
                return self.text[self.position : self.position + 1]

    def array(self) -> Iterator[Located]:
        self.position += 1
        while (start := self.peek()) != "]":
            if not start:
                raise self.fault("the file ends inside a JSON array: it is cut short")
            yield self.record()
            if (separator := self.peek()) == ",":
                self.position += 1
            elif separator not in ("]", ""):
                raise self.fault("invalid JSON: expected ',' or ']'")
        self.position += 1

    def record(self) -> Located:
        if self.text[self.position] != "{":
            found = self.text[self.position : self.position + 30].partition("\n")[0]
            raise self.fault(f"expected a JSON object, found {found!r}")
        value, end = self._object()
        if end - self.position > MAX_RECORD_CHARS:
            raise self.fault(TOO_LONG)
        place = f"{self.name}, line {self.line}"
        self.advance(end)
        return place, value

    def _object(self) -> tuple[Any, int]:
        while True:
            try:
                return self.decode(self.text, self.position)
            except json.JSONDecodeError as error:
                at_window_end = error.pos > len(self.text) - 16 or error.msg.startswith("Unterminated")
                if at_window_end and len(self.text) - self.position > MAX_RECORD_CHARS:
                    raise self.fault(TOO_LONG) from None
                if not (at_window_end and self.extend()):
                    line = self.line + self.text.count("\n", self.position, error.pos)
                    where = f"column {error.colno}" if line == self.line else f"line {line}"
                    raise self.fault(f"invalid JSON: {error.msg.removesuffix(' at')} at {where}") from None
            except RecursionError:
                raise self.fault("the JSON is nested too deeply") from None
            except ValueError:  # Python's limit on the digits of an integer
                raise self.fault("a number is too long: put it in quotes") from None
