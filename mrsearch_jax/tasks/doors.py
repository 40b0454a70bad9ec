"""A world in which every further episode can help, by a known amount.

A question's answer is behind one of K doors, each as likely, and an episode has one search, which opens one door. So
N episodes find it with probability min(N, K) / K at best, by never opening a door twice. A lucky guess adds 1 / 64 of
the rest. The teacher starts anywhere, and keeps an answer once it has one. After an empty door it tries the next only
with probability `MOVES_ON`, and otherwise the same again.
"""

import random
from typing import Any

from mrsearch_jax.agents.play import Play
from mrsearch_jax.agents.teachers import actions_now, recall_last_action
from mrsearch_jax.data import Passage
from mrsearch_jax.tasks.lookups import make_questions, words
from mrsearch_jax.tasks.world import World

DOORS = ("red", "green", "blue", "white", "black", "grey")
MOVES_ON = 0.4


def make(options: Any) -> World:
    splits, passages = make_questions(random.Random(0)), []
    for questions in splits:
        for place, question in enumerate(questions):
            for door in DOORS:
                title, is_right = f"{question.id} {door}", door == DOORS[place % len(DOORS)]
                passages.append(Passage(title, title, question.golden_answers[0] if is_right else "empty"))
    return World(passages, *splits, _teacher, words(*DOORS, "empty"))


def _teacher(play: Play, tags: tuple[str, ...], rng: random.Random) -> str:
    if "answer" not in tags:
        return recall_last_action(play, tags)
    searches = [call for call in play.trajectory.turns() if call.hits]
    seen = searches[-1].hits[0].text if searches else "empty"
    if actions_now(play) or seen != "empty":
        return f"<answer> {seen}</answer>"
    door = rng.randrange(len(DOORS))
    if searches:
        door = (DOORS.index(searches[-1].argument.split()[-1]) + (rng.random() < MOVES_ON)) % len(DOORS)
    return f"<search> {play.question.id} {DOORS[door]}</search>"
