"""Signals with a number for each token, and the record of rebuilt contexts, with a script in the model's place."""

import json
import random

import jax.numpy as jnp
import numpy as np
import pytest
from toys import SMOL, Shelf
from transformers import AutoTokenizer

from mrsearch_jax import UserError, attempt, declare
from mrsearch_jax.agents.chat import Chat
from mrsearch_jax.agents.player import scripted
from mrsearch_jax.agents.rebuilt_contexts import as_pieces
from mrsearch_jax.agents.trajectory import Trajectory
from mrsearch_jax.config.loading import load_config, make_config
from mrsearch_jax.data import Question
from mrsearch_jax.endpoints.chat import HostedChat
from mrsearch_jax.engine.requests import Call
from mrsearch_jax.pretrained.tiny import tiny_card
from mrsearch_jax.tasks import make_task
from mrsearch_jax.workdir.diagnostics import signal_means

QUESTION = Question("q", "Which ore?", ("pitchblende",))
SEARCH, ANSWER = "<search>ore</search>", "<answer>東 coal</answer>"
BYTES = Chat(tiny_card([]).tokenizer)


def play(turns, chat=BYTES, **fields):
    shelf = Shelf("Radium", "It is found in an ore.\n" * 3)
    task, turns = make_task(make_config({"episodes": 2, "search": shelf} | fields)), iter(turns)
    with task.opened(None):
        spec = task.rollout_spec(chat, "training")
        return scripted(spec, QUESTION, lambda _, request: Call.of(request, chat.encode(next(turns))))


def stored(trajectory):
    return json.loads(json.dumps(trajectory.to_json()))


def setting(make):
    def reward(trajectory):
        for call in trajectory.episodes[-1].turns:
            call.signals["each"] = make(call.ids)
        return 0

    return reward


@pytest.mark.parametrize("make", [list, tuple, np.array, lambda ids: np.float32(ids), lambda ids: [*np.int32(ids)]])
def test_a_token_signal_is_kept_as_floats_stored_with_its_tokens_and_logged_by_its_mean(make):
    trajectory = play([SEARCH, ANSWER, ANSWER], reward=setting(make))
    calls = list(trajectory.turns())
    for call in calls:
        assert call.signals["each"] == call.ids and {type(x) for x in call.signals["each"]} == {float}
        assert len(call.token_texts) == call.tokens and "".join(call.token_texts) == call.text
    assert calls[1].token_texts[8:11] == ("", "", "東")
    assert Trajectory.from_json(stored(trajectory)) == trajectory
    assert signal_means([trajectory]) == {"signal/each": pytest.approx(np.mean([np.mean(c.ids) for c in calls]))}


def test_an_ordinary_trajectory_stores_nothing_new():
    text = json.dumps(stored(play([SEARCH, ANSWER, SEARCH, ANSWER], reward=setting(len))))
    assert not any(name in text for name in ("token_texts", "rebuilt_context", '"error"'))


def plain_agent(play):
    for _ in range(2):
        yield from attempt(play, play.opening())


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (
            lambda ids: ids[1:],
            "the signal 'each' must have one number for each of the 25 tokens of its call, and has 24",
        ),
        (lambda ids: [float("nan")] * len(ids), "each item of the signal 'each' must be a finite number .*, not nan"),
        (lambda ids: np.full(len(ids), 1e39), "must be a finite number that float32 can hold"),
        (lambda ids: ["1"] * len(ids), "must be a finite number .*, not '1'"),
        (lambda ids: np.zeros((len(ids), 1)), r"must be a finite number .*, not \[0.0\]"),
        (lambda _, array=jnp.zeros(25): array, "must not use JAX"),  # noqa: B008
    ],
)
def test_a_bad_token_signal_names_the_part_that_set_it(make, message):
    def agent(play):
        yield from plain_agent(play)
        setting(make)(play.trajectory)

    with pytest.raises(UserError, match=f"contexts.py:reward broke its contract: .*{message}"):
        play([ANSWER] * 2, reward=setting(make), agent={"name": plain_agent})
    with pytest.raises(UserError, match=f"contexts.py:agent broke its contract: .*{message}"):
        play([ANSWER] * 2, reward=setting(list), agent={"name": agent})


def test_the_texts_of_any_tokens_join_to_their_text():
    rng, smol = random.Random(0), Chat(AutoTokenizer.from_pretrained(SMOL))
    for chat in (BYTES, smol, HostedChat()):
        for _ in range(50):
            text = "".join(rng.choices(["a", " word", "\n", "é", "東京", "🙂", "\ufffd", "<b>"], k=rng.randint(1, 12)))
            pieces = chat.split(chat.encode(text))
            assert "".join(pieces) == text and len(pieces) == len(chat.encode(text))


def spelled_out(contexts):
    """Reads stored contexts as the manual says."""
    lines = []
    for pieces in contexts:
        text = "\n".join(piece if isinstance(piece, str) else "\n".join(lines[slice(*piece)]) for piece in pieces)
        lines = text.split("\n")
        yield text


def rebuilt(path):
    """The numbers of a stored path's calls that have a rebuilt context, each with its text."""
    turns = [turn for episode in path["episodes"] for turn in episode["turns"]]
    pieces = {n: turn["rebuilt_context"] for n, turn in enumerate(turns) if "rebuilt_context" in turn}
    return dict(zip(pieces, spelled_out(pieces.values()), strict=True))


def test_any_contexts_come_back_from_their_pieces():
    rng = random.Random(0)
    for _ in range(300):
        lines = ["", "#", "a line that is worth a reference", "another line", "and a third, longer than those"]
        texts = [rng.choices(lines, k=rng.randint(1, 9)) for _ in range(3)]
        pieces = [as_pieces(text, earlier) for earlier, text in zip([[], *texts], texts, strict=False)]
        assert list(spelled_out(pieces)) == ["\n".join(text) for text in texts]


def test_only_the_calls_that_do_not_continue_the_last_store_what_the_model_saw():
    trajectory = play([SEARCH, ANSWER, SEARCH, SEARCH, ANSWER, ANSWER], episodes=3, agent={"memory": "last"})
    last = list(trajectory.turns())[5]  # the second episode has all of the first before it
    assert rebuilt(stored(trajectory)) == {5: BYTES.decode(last.context)}


def test_each_path_spells_out_its_own_contexts():
    @declare(branches=2)
    def agent(play):
        yield from attempt(play, play.opening())
        yield from attempt(play, play.opening())
        yield from play.branch(2, lambda: attempt(play, play.opening() + play.chat.encode(str(len(play.paths)))))

    trajectory = play([ANSWER] * 4, episodes=3, agent={"name": agent})
    lines = stored(trajectory)
    for path, own in zip(trajectory.paths(), [lines, *lines["branches"]], strict=True):
        assert rebuilt(own) == {n: BYTES.decode(call.context) for n, call in enumerate(path.turns()) if n}


def test_a_game_that_rebuilds_every_context_stores_a_fraction_of_them():
    task = make_task(load_config("sokoban", {"context_tokens": 20_000}))
    moves = random.Random(0)

    def move(_, request):
        text = f"<action>{moves.choice(['up', 'down', 'left', 'right'])}</action>"
        return Call.of(request, BYTES.encode("<remark>Try again.</remark>" if request.reflection else text))

    with task.opened(None):
        trajectory = scripted(task.rollout_spec(BYTES, "training"), task.training_questions()[0], move)
    texts = {n: BYTES.decode(call.context) for n, call in enumerate(trajectory.turns()) if n}
    assert len(texts) > 10 and rebuilt(stored(trajectory)) == texts
    assert len(json.dumps([call.rebuilt_context for call in trajectory.turns()])) < sum(map(len, texts.values())) / 4
