"""What the readers produce."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Question:
    id: str
    question: str
    golden_answers: tuple[str, ...]
    data_source: str = field(default="", compare=False)  # its benchmark, in a file that holds several


@dataclass(frozen=True)
class Passage:
    id: str
    title: str
    text: str
