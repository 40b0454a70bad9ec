"""A world in which the right gamma can be derived. It has two episodes, with one search each.

The rumour about a question is right with probability P. Its file holds no answer, only the key to a record, which is
always right. So the first episode chooses between two returns,

    rumour, then rumour:  P + gamma P        file, then record:  0 + gamma

and exploring pays exactly when gamma > P / (1 - P). The teacher takes each road half the time.
"""

import random
from typing import Any

from mrsearch_jax.agents.play import Play
from mrsearch_jax.agents.teachers import actions_now, recall_last_action
from mrsearch_jax.data import Passage
from mrsearch_jax.errors import UserError
from mrsearch_jax.tasks.lookups import ANSWERS, KEYS, PEOPLE, TOPICS, make_questions, words
from mrsearch_jax.tasks.world import World


def make(options: Any) -> World:
    """P is `options.rumour`. It is the exact share, up to rounding, of the training and of the test questions."""
    if not isinstance(share := options.get("rumour", 1 / 3), int | float) or not 0 <= share <= 1:
        raise UserError(f"config.options.rumour must be a probability, not {share!r}")
    rng, passages = random.Random(0), []
    splits = make_questions(rng)
    keys = {topic: dict(zip(PEOPLE, rng.sample(KEYS, len(KEYS)), strict=True)) for topic in TOPICS}
    for questions in splits:
        for place, question in enumerate(questions):
            (person, topic), (answer,) = question.id.split(), question.golden_answers
            wrong, key = rng.choice([name for name in ANSWERS if name != answer]), keys[topic][person]
            rumour = answer if round((place + 1) * share) > round(place * share) else wrong
            for about, kind, says in ((person, "rumour", rumour), (person, "file", key), (key, "record", answer)):
                passages.append(Passage(f"{about}-{topic}-{kind}", f"{about} {topic} {kind}", f"{kind} {says}"))
    return World(passages, *splits, _teacher, words(*KEYS, "rumour", "file", "record"))


def _teacher(play: Play, tags: tuple[str, ...], rng: random.Random) -> str:
    if "answer" not in tags:
        return recall_last_action(play, tags)
    seen = [call.hits[0].text.split() for call in play.trajectory.turns() if call.hits]
    if actions_now(play):
        return f"<answer> {seen[-1][-1] if seen else 'none'}</answer>"
    if not seen:
        return f"<search> {play.question.id} {rng.choice(['rumour', 'file'])}</search>"
    if seen[0][0] == "file":
        return f"<search> {seen[0][1]} {play.question.id.split()[1]} record</search>"
    return f"<search> {play.question.id} rumour</search>"
