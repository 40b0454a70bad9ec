"""The demo's world: people, who is whose mentor or rival, and questions that chain up to three facts."""

import functools
import itertools
import random
import re
from collections.abc import Iterable
from typing import Any

from mrsearch_jax.agents.play import Play
from mrsearch_jax.agents.teachers import actions_now, recall_last_action
from mrsearch_jax.data import Passage, Question
from mrsearch_jax.tasks.world import World

RELATIONS = ("mentor", "rival", "neighbour", "doctor", "tailor", "landlord")
# Every name ends in k, so that no stemmer merges two of them.
PEOPLE = tuple(f"{a}{b}{c}k" for a in "BDFGLMNP" for b in "aeio" for c in ("ra", "lu", "no", "vi"))
_TEST_SIZES = {1: 100, 2: 200, 3: 200}  # by number of hops
HASTE = 0.6  # above one half, so that the greedy warm-started policy is hasty too and RL has something to fix


def make(options: Any) -> World:
    words = ["Who is", "'s", " The", " of", " is", *(f" {word}" for word in RELATIONS + PEOPLE)]
    return World(*generate(), hasty_teacher, words)


@functools.cache
def generate(seed: int = 0) -> tuple[list[Passage], list[Question], list[Question]]:
    """The corpus, the training questions and the held-out ones. No question is in both sets."""
    rng = random.Random(seed)
    facts: dict[tuple[str, str], str] = {}
    for relation in RELATIONS:
        ring = rng.sample(PEOPLE, len(PEOPLE))  # nobody is their own mentor, and every name is as likely an answer
        facts |= {(person, relation): ring[index - 1] for index, person in enumerate(ring)}
    corpus = [
        Passage(f"{person}-{relation}", person, f"The {relation} of {person} is {other}.")
        for (person, relation), other in sorted(facts.items())
    ]
    train, test = [], []
    for hops, held_out in _TEST_SIZES.items():
        questions = []
        for person, chain in itertools.product(PEOPLE, itertools.permutations(RELATIONS, hops)):
            answer = person
            for relation in chain:
                answer = facts[answer, relation]
            text = f"Who is {person}" + "".join(f"'s {relation}" for relation in chain) + "?"
            questions.append(Question("-".join((person, *chain)), text, (answer,)))
        rng.shuffle(questions)
        test += questions[:held_out]
        train += questions[held_out : held_out + 2000]
    rng.shuffle(test)
    return corpus, train, test


def parse_question(text: str) -> tuple[str, list[str]]:
    """The person to start from, and the relations to follow."""
    person, *relations = text.removeprefix("Who is ").removesuffix("?").split("'s ")
    return person, relations


def read_fact(person: str, relation: str, passages: Iterable[str]) -> str | None:
    match = re.search(rf"The {relation} of {person} is (\w+)", " ".join(passages))
    return match[1] if match else None


def hasty_teacher(play: Play, tags: tuple[str, ...], rng: random.Random) -> str:
    """It follows the chain one search at a time, but usually answers before the end."""
    if "answer" not in tags:
        return recall_last_action(play, tags)
    person, relations = parse_question(play.question.question)
    searches = [call for call in play.trajectory.turns() if call.action == "search"]
    for relation, call in zip(relations, searches, strict=False):
        person = read_fact(person, relation, [hit.text for hit in call.hits]) or person
    may_search = len(searches) < len(relations) and len(actions_now(play)) < play.settings.max_turns - 1
    if may_search and (not searches or rng.random() > HASTE):
        return f"<search> {person} {relations[len(searches)]}</search>"
    return f"<answer> {person}</answer>"
