"""Scripted policies whose meta-episodes are the warm start's demonstrations.

A teacher writes the text of the next call, given the rollout so far and the tags that may end the call.
"""

import itertools
import random
import re

from mrsearch_jax.agents.play import Play
from mrsearch_jax.agents.player import scripted
from mrsearch_jax.agents.spec import RolloutSpec
from mrsearch_jax.data.types import Question
from mrsearch_jax.engine.requests import Call, Generate
from mrsearch_jax.rewards import f1
from mrsearch_jax.runtime.parts import Part
from mrsearch_jax.search.base import Retriever

_NAME_OR_NUMBER = re.compile(r"(?<=[a-z,] )[A-Z\d]\w+(?: [A-Z\d]\w*){0,3}")  # not a sentence's first word
_CAPITALISED = r"[A-ZÀ-ÖØ-Þ](?:\.|[\w-]*\w)"  # a word, or an initial
_NAME = re.compile(rf"(?<!\w){_CAPITALISED}(?: (?:(?:of|the|de|von|van|bin) )?{_CAPITALISED}){{0,4}}")
_SLIPS = 1 / 3  # the share of its earlier episodes in which `second_look` misreads a passage that shows the answer


class Mistake(str):
    """A teacher's text that later calls see in their context, but that the model does not learn to write."""


def demonstrate(spec: RolloutSpec, teacher: Part, question: Question, rng: random.Random) -> list[Call]:
    """Returns the calls to learn from. There are none after a final mistake, too long a turn or a failed tool."""
    is_lesson: list[bool] = []

    def write(play: Play, request: Generate) -> Call | None:
        if play.trajectory.has_failed_tool:  # the teacher does not expect such a reply
            is_lesson.clear()
            return None
        text = teacher.run(teacher.value, play, request.actions, rng)
        teacher.require(isinstance(text, str) and text, "a teacher must return the text of the next call", text)
        ids = spec.calls.taught(spec.calls.write(text))
        if len(ids) <= request.max_tokens:
            is_lesson.append(not isinstance(text, Mistake))
            return Call.of(request, ids)
        # A turn that is cut would teach the model to leave its tag open. If the context is full, what came before
        # still holds. If the turn is too long in itself, the model could not follow this demonstration.
        if len(request.context) + request.max_tokens < spec.settings.context_tokens:
            is_lesson.clear()
        return None

    calls = list(itertools.compress(scripted(spec, question, write).turns(), is_lesson))
    return calls if calls and is_lesson[-1] else []


def actions_now(play: Play) -> list[Call]:
    """Returns the calls of the episode under way, without its reflection."""
    return [call for call in play.current_episode().turns if call.action != "reflect"]


def recall_last_action(play: Play, tags: tuple[str, ...]) -> str:
    """Returns the text of a call that asks for no action, such as a reflection: the last call's argument."""
    last = [call.argument for call in play.trajectory.turns()][-1:]
    text = f" {''.join(last) or 'none'}"
    return f"<{tags[0]}>{text}</{tags[0]}>" if tags else text


def reading_teacher(play: Play, tags: tuple[str, ...], rng: random.Random, search_again: bool = True) -> str:
    """Teaches on any questions. It searches, and gives a gold answer only if the passages show it.

    Otherwise it guesses a name or number that it has read, at random: a small model would learn a fixed guess, such
    as the title, in place of reading. Without a search engine there is nothing to read, and it gives the gold answer.
    Without `search_again`, a later episode guesses anew from the same passages, which keeps contexts short.
    """
    if "answer" not in tags:
        return recall_last_action(play, tags)
    if "search" not in play.tools:
        gold = play.question.golden_answers
        return f"<answer>{rng.choice(gold)}</answer>" if gold else Mistake("<answer>unknown</answer>")
    turns = [call for call in play.trajectory.turns() if call.action != "reflect"]
    if shown := _gold_answer_shown(play):
        return f"<answer>{shown}</answer>"
    if not actions_now(play) and play.settings.max_turns > 1 and (search_again or not turns):
        words = play.question.question.rstrip("?").split()
        if turns:  # try again with fewer words
            words = [word for word in words if len(word) > 3 and rng.random() < 0.8] or words
        return f"<search>{' '.join(words)}</search>"
    if search_again and (earlier := [call.argument for call in turns if call.action == "answer"]):
        return f"<answer>{earlier[-1]}</answer>"
    read = _passages_read(play)
    return f"<answer>{rng.choice(_NAME_OR_NUMBER.findall(read) or read.split() or ['unknown'])}</answer>"


def second_look(play: Play, tags: tuple[str, ...], rng: random.Random) -> str:
    """Searches for the question in every turn but an episode's last, and answers. It suits `agent.unseen_passages`.

    Only a gold answer that a passage shows is a lesson. Before the last episode it sometimes misreads on purpose,
    because a model that has only seen right first answers learns to copy its own.
    """
    if "answer" not in tags or "search" not in play.tools:
        return reading_teacher(play, tags, rng)
    if len(actions_now(play)) < play.settings.max_turns - 1:
        return f"<search>{play.question.question.rstrip('?')}</search>"
    slips = play.episode + 1 < play.settings.episodes and rng.random() < _SLIPS
    if (shown := _gold_answer_shown(play)) and not slips:
        return f"<answer>{shown}</answer>"
    return Mistake(f"<answer>{_likely_mistake(play, rng)}</answer>")


def follow_up(retriever: Retriever | None, play: Play, tags: tuple[str, ...], rng: random.Random) -> str:
    """Teaches as `second_look` does, but a later search asks for the name in the passages that leads to the answer."""
    text = second_look(play, tags, rng)
    if not retriever or not text.startswith("<search>") or _gold_answer_shown(play):
        return text
    bridge = _bridge(retriever, play)
    return f"<search>{bridge}</search>" if bridge else text


def _bridge(retriever: Retriever, play: Play) -> str | None:
    """Returns a name from the passages whose search would show a gold answer, and would find a page of that name."""
    asked = play.question.question.lower()
    names = [name for name in dict.fromkeys(_NAME.findall(_passages_read(play))) if name.lower() not in asked]
    seen = {hit.id for call in play.trajectory.turns() for hit in call.hits}
    results = retriever.search(names, 1, [seen] * len(names)) if names else []
    likeness = {
        name: f1(name, [hit.title])
        for name, hits in zip(names, results, strict=True)
        for hit in hits
        if _find_gold_answer(play.question, f"{hit.title} {hit.text}")
    }
    best = max(likeness, key=likeness.__getitem__, default=None)
    return best if best and likeness[best] > 0 else None


def _passages_read(play: Play) -> str:
    return "\n".join(hit.text for call in play.trajectory.turns() for hit in call.hits)


def _gold_answer_shown(play: Play) -> str | None:
    """Returns it as the passages so far spell it."""
    titled = "{title}" in play.prompts.passage
    seen = " ".join(f"{hit.title * titled} {hit.text}" for call in play.trajectory.turns() for hit in call.hits)
    return _find_gold_answer(play.question, seen)


def _find_gold_answer(question: Question, text: str) -> str | None:
    for answer in question.golden_answers:
        if found := re.search(rf"(?<!\w){re.escape(answer)}(?!\w)", text, re.IGNORECASE):
            return found[0]
    return None


def _likely_mistake(play: Play, rng: random.Random) -> str:
    """Returns a wrong name or number from the passages that looks like the answer, so that only reading exposes it."""
    question = play.question
    gold = next(iter(question.golden_answers), "")
    wrong = [each for each in _NAME_OR_NUMBER.findall(_passages_read(play)) if not f1(each, question.golden_answers)]

    def unlikeness(guess: str) -> tuple[bool, bool, int, float]:
        other_kind = any(map(str.isdigit, guess)) != any(map(str.isdigit, gold))
        is_given = guess.lower() in question.question.lower()
        return other_kind, is_given, abs(len(guess.split()) - len(gold.split())), rng.random()

    return min(wrong, key=unlikeness, default="unknown")


def game_teacher(memory: str, play: Play, tags: tuple[str, ...], rng: random.Random) -> str:
    """The environment's teacher acts, and each reflection names the action on which its episode ended."""
    assert play.game
    endings = [episode.turns[-1].argument for episode in play.trajectory.episodes[: play.episode]]
    if tags == ("remark",):
        return f"<remark>{endings[-1]}</remark>"
    reminded = memory in ("history", "both") or (memory == "reflections" and play.settings.separate_reflection)
    return f"<action>{play.game.teach(endings if reminded else [], rng)}</action>"
