"""A generated world: facts, questions and a teacher that need no download."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from mrsearch_jax.data import Passage, Question

CORPUS, TRAIN, TEST = "world:corpus", "world:train", "world:test"  # how a config names the parts of its world


@dataclass(frozen=True)
class World:
    passages: Sequence[Passage]
    train: Sequence[Question]
    test: Sequence[Question]
    teacher: Callable[[Any, tuple[str, ...], random.Random], str] | None = None  # None takes the one for any questions
    words: Sequence[str] = ()  # pieces of text that the tiny model's tokenizer keeps whole
