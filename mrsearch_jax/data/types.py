"""What the readers produce."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Question:
    id: str
    question: str
    golden_answers: tuple[str, ...]
    data_source: str = field(default="", compare=False)  # its benchmark, in a file that holds several
    metadata: Mapping[str, Any] = field(default_factory=dict, compare=False, repr=False)  # its record's other columns


@dataclass(frozen=True)
class Passage:
    id: str
    title: str
    text: str


def metadata_as_json(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the metadata with text in place of dates and the like, and None in place of NaN."""
    return json.loads(json.dumps(dict(metadata), default=str, skipkeys=True), parse_constant=lambda _: None)
