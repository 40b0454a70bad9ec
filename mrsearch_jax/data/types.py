"""What the readers produce."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Question:
    id: str
    question: str
    golden_answers: tuple[str, ...]


@dataclass(frozen=True)
class Passage:
    id: str
    title: str
    text: str
