import random

import numpy as np
import pytest

from mrsearch_jax.envs import FIRST_HELD_OUT
from mrsearch_jax.envs.minesweeper import MineSweeper
from mrsearch_jax.errors import UserError


def grid(board):
    return np.array([line.split(": ")[1].split() for line in board.splitlines()])


def find_mines(game, task):
    """Through the text interface alone: each cell is opened in an episode of its own."""
    mines = np.zeros(grid(game.reset(task)).shape, bool)
    for row, column in np.ndindex(mines.shape):
        game.reset(task)
        mines[row, column] = "*" in game.step(f"({row + 1}, {column + 1})").observation
    return mines


def around(mask):
    padded, size = np.pad(mask.astype(int), 1), len(mask)
    return sum(padded[row : row + size, column : column + size] for row, column in np.ndindex(3, 3))


def opened_from(shown, counts):
    while ((grown := shown | (around(shown & (counts == 0)) > 0)) != shown).any():
        shown = grown
    return shown


@pytest.mark.parametrize(("size", "count"), [(6, 3), (4, 2), (3, 7), (7, 9)])
def test_random_play_follows_the_rules_and_restarts_exactly(size, count):
    game, rng, rewards = MineSweeper(size, count), random.Random(0), set()
    for task in [*range(6), *range(FIRST_HELD_OUT, FIRST_HELD_OUT + 6)]:
        mines, start = find_mines(game, task), MineSweeper(size, count).reset(task)
        counts = around(mines)
        assert mines.sum() == count
        for careful in (False, True):
            assert game.reset(task) == start  # after a terminal step, both times
            shown, done = grid(start) != "?", False
            assert shown.any() and not (shown & mines).any() and not (shown | mines).all()
            while not done:
                cell = rng.randrange(size), rng.randrange(size)
                if careful and mines[cell]:
                    continue
                step, before = game.step(f"({cell[0] + 1},{cell[1] + 1})"), shown.sum()
                expected = np.where(counts > 0, counts.astype(str), ".")
                shown[cell], expected[mines] = True, "*"
                shown = opened_from(shown, counts)
                won = not mines[cell] and bool((shown | mines).all())
                reward = -0.1 if mines[cell] else 10 if won else {0: -1, 1: 0.5}.get(shown.sum() - before, 2)
                np.testing.assert_array_equal(grid(step.observation), np.where(shown, expected, "?"))
                assert (step.reward, step.success, step.done, step.valid) == (reward, won, won or mines[cell], True)
                done = step.done
                rewards.add(reward)
            assert step.success or not careful
    assert {10, -0.1, -1} <= rewards


@pytest.mark.parametrize(
    ("action", "valid"),
    [("(0, 1)", True), ("(7, 7)", True), ("(-1, 2)", True), ("", False), (f"({'9' * 5000}, 1)", False)],
)
def test_a_useless_action_costs_one_and_is_invalid_only_if_unreadable(action, valid):
    game = MineSweeper()
    start, step = game.reset(0), game.step(action)
    assert (step.observation, step.reward, step.done, step.valid) == (start, -1, False, valid)


def test_held_out_boards_are_never_trained_on_even_where_boards_are_few():
    game = MineSweeper(3, 1)
    training, held_out = (
        {(game.reset(task), find_mines(game, task).tobytes()) for task in range(first, first + 60)}
        for first in (0, FIRST_HELD_OUT)
    )
    assert len(held_out) > 2 and training.isdisjoint(held_out)


def test_a_labelled_board_says_the_same():
    plain, labelled = grid(MineSweeper(4, 2).reset(3)), MineSweeper(4, 2, labelled=True).reset(3)
    rows = [[f"({r + 1}, {c + 1})={plain[r, c]}" for c in range(4)] for r in range(4)]
    assert labelled == "\n".join(map(" ".join, rows))


def test_the_teacher_cannot_see_mines_and_shuns_those_that_it_is_told_of():
    game, advice = MineSweeper(4, 2), {}
    for task in range(100):
        board, action = game.reset(task), game.teach([], random.Random(1))
        assert advice.setdefault(board, action) == action != game.teach([action], random.Random(1))
    assert len(advice) < 80  # many boards looked alike over different mines


@pytest.mark.parametrize("options", [{"size": 2}, {"size": "six"}, {"mines": 35}, {"mines": True}, {"labelled": "no"}])
def test_bad_options_are_named(options):
    with pytest.raises(UserError, match=f"option {next(iter(options))} must be"):
        MineSweeper(**options)
