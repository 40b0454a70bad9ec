"""A world in which every further episode can help, by a known amount.

A question's answer is behind one of K doors, each as likely, and an episode has one search, which opens one door. So
N episodes find it with probability min(N, K) / K at best, by never opening a door twice. A lucky guess adds 1 / 64 of
the rest. The teacher starts anywhere, and after an empty door tries the next only with probability `MOVES_ON`.
"""

import random
from typing import Any

from mrsearch_jax.agents.play import Play
from mrsearch_jax.agents.teachers import actions_now, recall_last_action
from mrsearch_jax.data import Passage
from mrsearch_jax.tasks.lookups import make_questions, words
from mrsearch_jax.tasks.world import World

DOORS = ("red", "green", "blue", "white", "black", "grey")
MOVES_ON = 0.3


def make(options: Any) -> World:
    splits = make_questions(random.Random(0))
    passages = [
        Passage(
            f"{question.id} {door}", f"{question.id} {door}", answer if door == DOORS[place % len(DOORS)] else "empty"
        )
        for questions in splits
        for place, question in enumerate(questions)
        for answer in question.golden_answers
        for door in DOORS
    ]
    return World(passages, *splits, _teacher, words(*DOORS, "empty"))


def _teacher(play: Play, tags: tuple[str, ...], rng: random.Random) -> str:
    if "answer" not in tags:
        return recall_last_action(play, tags)
    searches = [call for call in play.trajectory.turns() if call.hits]
    if actions_now(play):
        return f"<answer> {searches[-1].hits[0].text if searches else 'empty'}</answer>"
    door = rng.randrange(len(DOORS))
    if searches:
        moves_on = searches[-1].hits[0].text == "empty" and rng.random() < MOVES_ON
        door = (DOORS.index(searches[-1].argument.split()[-1]) + moves_on) % len(DOORS)
    return f"<search> {play.question.id} {DOORS[door]}</search>"
