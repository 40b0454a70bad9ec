"""The guessing game, and the three scores that docs/results.md derives for it."""

import itertools
import random
from fractions import Fraction

import pytest

from mrsearch_jax import load_config
from mrsearch_jax.envs import FIRST_HELD_OUT
from mrsearch_jax.envs.guess import Guess
from mrsearch_jax.pretrained.tiny import tiny_card

TRAINING = range(2100)
HELD_OUT = range(FIRST_HELD_OUT, FIRST_HELD_OUT + 700)


def candidates(task):
    lowest, highest = map(int, Guess().reset(task).split("-"))
    return range(lowest, highest + 1)


def reply(task, guess):
    game = Guess()
    game.reset(task)
    return game.step(str(guess))


def test_training_shows_no_held_out_number_and_the_range_moves():
    seen, held_out = ({number for task in tasks for number in candidates(task)} for tasks in (TRAINING, HELD_OUT))
    assert len(held_out) > 100 and not seen & held_out
    assert {candidates(task)[3] % 10 for task in HELD_OUT} == {3, 4, 5, 6}


def test_the_replies_point_to_one_secret_which_takes_each_place_equally_often():
    places = []
    for task in HELD_OUT[:70]:
        steps = [reply(task, guess) for guess in candidates(task)]
        places.append(place := [step.success for step in steps].index(True))
        assert [step.observation for step in steps] == [" higher"] * place + [" right"] + [" lower"] * (6 - place)
        assert [step.reward for step in steps] == [10 * (index == place) for index in range(7)]
        assert all(step.valid and (step.done or step.success) for step in steps)
    assert sorted(places) == sorted(list(range(7)) * 10)


@pytest.mark.parametrize("action", ["", "99", "1000", "four", "4" * 5000, "٤٣١"])
def test_what_is_not_in_the_range_is_invalid_and_ends_the_episode(action):
    step = reply(0, action)
    assert step.done and not step.valid and not step.success and step.reward == 0


def test_independent_tries_win_37_percent_and_bisection_always():
    wins = 0
    for task in HELD_OUT[:7]:
        right = [reply(task, guess).success for guess in candidates(task)]
        wins += sum(map(any, itertools.product(right, repeat=3)))
        guess = candidates(task)[3]
        for stride in (2, 1):
            guess += stride * {" higher": 1, " lower": -1, " right": 0}[reply(task, guess).observation]
        assert reply(task, guess).success
    assert round(100 * wins / 7**4, 1) == 37.0


def test_the_teacher_wins_as_often_as_a_uniform_choice_of_what_is_possible():
    def chance(possible, tries):
        """A guess wins, or leaves those below it or those above it."""
        if not (possible and tries):
            return 0
        later = sum(2 * below * chance(below, tries - 1) for below in range(possible))
        return Fraction(possible + later, possible**2)

    assert round(100 * float(chance(7, 3)), 1) == 67.8
    game, rng, wins = Guess(), random.Random(0), 0
    for task in TRAINING:
        game.reset(task)
        guesses = []
        for _ in range(3):
            guesses.append(game.teach(guesses, rng))
        wins += game.step(guesses[-1]).success
    assert wins / len(TRAINING) == pytest.approx(0.678, abs=0.03)


def test_the_shipped_config_has_room_for_the_teachers_three_guesses():
    config = load_config("guess")
    card = tiny_card(["<action>", "</action>", *Guess().vocabulary()])
    prompt = [{"role": "user", "content": "431-437 431 higher 437 lower"}]
    text = card.tokenizer.apply_chat_template(prompt, add_generation_prompt=True, tokenize=False)
    assert len(card.tokenizer.encode("<action>434</action>")) <= config.agent.turn_tokens
    assert len(card.tokenizer.encode(text)) + config.agent.turn_tokens <= config.context_tokens
