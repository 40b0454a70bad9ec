"""What the fork and doors worlds share: questions of one fact each, whose answers can only be looked up."""

import itertools
import random

from mrsearch_jax.data import Question

# The last letters keep the three kinds apart, and keep a stemmer from merging any two names.
PEOPLE, KEYS, ANSWERS = ([a + b + c + end for a in "BDFGLMNP" for b in "aeio" for c in ("ra", "lu")] for end in "kxm")
TOPICS = [
    *("mentor", "rival", "neighbour", "doctor", "tailor", "landlord"),
    *("baker", "cousin", "lawyer", "barber", "pilot", "coach"),
]
_HELD_OUT = 192


def make_questions(rng: random.Random) -> tuple[list[Question], list[Question]]:
    """For training and for testing. An id is the question's subject, as a query names it."""
    questions = [
        Question(f"{person} {topic}", f"Who is {person}'s {topic}?", (rng.choice(ANSWERS),))
        for person, topic in itertools.product(PEOPLE, TOPICS)
    ]
    rng.shuffle(questions)
    return questions[_HELD_OUT:], questions[:_HELD_OUT]


def words(*own: str) -> list[str]:
    return ["Who is", "'s", *(f" {word}" for word in (*PEOPLE, *ANSWERS, *TOPICS, *own))]
