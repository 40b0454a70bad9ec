"""Scripted policies whose meta-episodes are the warm start's demonstrations.

A teacher writes the text of the next turn, given the turns so far in each episode, without reflections.
"""

import random
import re
from collections.abc import Callable
from typing import Any

from mrsearch_jax.agents.mr_search import MRSearch
from mrsearch_jax.agents.trajectory import Turn
from mrsearch_jax.data import Question, world
from mrsearch_jax.engine.requests import Call, Generate

Teacher = Callable[[Any, Question, list[list[Turn]], random.Random], str]  # its first argument is the agent

HASTE = 0.6  # above one half, so that the greedy warm-started policy is hasty too and RL has something to fix


def recall_last_action(agent: Any, question: Question, episodes: list[list[Turn]], rng: random.Random) -> str:
    return f"<remark> {episodes[-2][-1].argument or 'none'}</remark>"


def demonstrate(
    agent: Any, teacher: Teacher, question: Question, rng: random.Random, reflect: Teacher = recall_last_action
) -> list[Call]:
    """Runs the real agent with the teacher in the model's place, so that contexts are exactly those of RL."""
    calls: list[Call] = []
    episodes: list[list[Turn]] = [[] for _ in range(agent.episodes)]

    def remember(n: int, turn: Turn) -> None:
        if turn.action != "reflect":
            episodes[n].append(turn)

    rollout = agent(question, watch=remember)
    reply = None
    while True:
        try:
            request = rollout.send(reply)
        except StopIteration:
            return calls
        if isinstance(request, Generate):
            text = (reflect if request.reflection else teacher)(agent, question, episodes[: request.episode + 1], rng)
            tokens = agent.chat.encode(text)[: request.max_tokens]
            calls.append(reply := Call(request, tokens, (0.0,) * len(tokens)))
        else:
            reply = request.tool([request.argument])[0]


def reading_teacher(agent: MRSearch, question: Question, episodes: list[list[Turn]], rng: random.Random) -> str:
    """For any questions. It searches, and gives a gold answer only if the passages show it; else it guesses a title."""
    turns = [turn for episode in episodes for turn in episode]
    hits = [hit for turn in turns for hit in turn.hits]
    seen = " ".join(agent.chat.decode(agent.observe(turn.hits)) for turn in turns if turn.hits)
    passages = " ".join(f"{hit.title} {hit.text}" for hit in hits)
    for answer in question.golden_answers:
        # In a passage, and not only in the text around it; and in the part that shortening left.
        pattern = re.compile(rf"(?<!\w){re.escape(answer)}(?!\w)", re.IGNORECASE)
        if pattern.search(passages) and (found := pattern.search(seen)):
            return f"<answer>{found[0]}</answer>"
    if not episodes[-1] and agent.max_turns > 1:
        words = question.question.rstrip("?").split()
        if turns:  # try again with fewer words
            words = [word for word in words if len(word) > 3 and rng.random() < 0.8] or words
        return f"<search>{' '.join(words)}</search>"
    return f"<answer>{(hits and hits[0].title) or rng.choice(question.golden_answers)}</answer>"


def hasty_teacher(agent: MRSearch, question: Question, episodes: list[list[Turn]], rng: random.Random) -> str:
    """For the generated world. It follows the chain one search at a time, but usually answers before the end."""
    person, relations = world.parse_question(question.question)
    searches = [turn for episode in episodes for turn in episode if turn.action == "search"]
    for relation, turn in zip(relations, searches, strict=False):
        person = world.read_fact(person, relation, [hit.text for hit in turn.hits]) or person
    may_search = len(searches) < len(relations) and len(episodes[-1]) < agent.max_turns - 1
    if may_search and (not searches or rng.random() > HASTE):
        return f"<search> {person} {relations[len(searches)]}</search>"
    return f"<answer> {person}</answer>"
