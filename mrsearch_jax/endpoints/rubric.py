"""A question's rubric: the criteria by which the judge grades an answer, and how their scores add up."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from mrsearch_jax.data.answers import written_list
from mrsearch_jax.data.fields import BadRecord, lookup, with_field_names
from mrsearch_jax.data.types import Question
from mrsearch_jax.errors import UserError

MAX_CRITERIA = 100
FULL_SCORE = 10  # of one criterion

_TEXT_FIELDS = ("criterion", "text", "description")
_WEIGHT_FIELDS = ("weight", "points")


class Criterion(NamedTuple):
    text: str
    weight: float = 1.0  # below 0, it describes a fault


def rubric_of(question: Question, column: str) -> tuple[Criterion, ...]:
    """Returns the criteria in this column of the question's metadata. There are none if it is absent or empty."""
    value = lookup(with_field_names(dict(question.metadata)), column) if column else None
    try:
        return _criteria(value)
    except BadRecord as error:
        raise UserError(f"the {column} of the question {question.id!r}, {question.question!r:.80}, {error}") from None


def _criteria(value: Any) -> tuple[Criterion, ...]:
    if isinstance(value, str):
        try:
            value = written_list(value.strip())  # a table's cell holds a list as text
        except BadRecord:
            raise BadRecord("looks like a list but is not one: write it as JSON") from None
    if value is None or value in ("", []) or value != value:  # a data frame writes NaN for an empty cell
        return ()
    items = value if isinstance(value, list | tuple) else [value]
    if len(items) > MAX_CRITERIA:
        raise BadRecord(f"has {len(items)} criteria, and the limit is {MAX_CRITERIA}")
    criteria = tuple(map(_criterion, items))
    if not any(criterion.weight > 0 for criterion in criteria):
        raise BadRecord("has no criterion with a weight above 0")
    return criteria


def _criterion(item: Any) -> Criterion:
    fields = with_field_names(item) if isinstance(item, dict) else {"text": item}
    text = next((fields[name] for name in _TEXT_FIELDS if fields.get(name)), None)
    weight = next((fields[name] for name in _WEIGHT_FIELDS if fields.get(name) is not None), 1.0)
    if not (isinstance(text, str) and text.strip()):
        raise BadRecord(f"has a criterion that is neither text nor an object with a `criterion`: {item!r:.100}")
    if not (isinstance(weight, int | float) and abs(weight) < 1e30):
        raise BadRecord(f"has a weight that is not a finite number: {weight!r:.100}")
    return Criterion(text.strip(), float(weight))


def grade(criteria: Sequence[Criterion], scores: Sequence[float]) -> float:
    """Returns the share of the attainable weight that these scores earn. Faults cannot take it below 0."""
    earned = math.fsum(criterion.weight * score for criterion, score in zip(criteria, scores, strict=True))
    attainable = FULL_SCORE * math.fsum(criterion.weight for criterion in criteria if criterion.weight > 0)
    return min(max(earned / attainable, 0.0), 1.0)
