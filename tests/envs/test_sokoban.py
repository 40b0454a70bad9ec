"""Against rules and a solver of the test's own, which know only the text of the board."""

import random
from collections import deque

import pytest

from mrsearch_jax.envs import FIRST_HELD_OUT, sokoban_levels
from mrsearch_jax.envs.sokoban import Sokoban
from mrsearch_jax.errors import UserError

DIRECTIONS = {"up": -1j, "down": 1j, "left": -1, "right": 1}


def read(board):
    cells = {x + y * 1j: s for y, line in enumerate(board.splitlines()) for x, s in enumerate(line.split()[1:])}
    walls, targets, boxes, (player,) = (
        frozenset(cell for cell, symbol in cells.items() if symbol in symbols) for symbols in ("#", "O√S", "X√", "PS")
    )
    return walls, targets, (player, boxes)


def move(walls, state, name):
    (player, boxes), way = state, DIRECTIONS[name]
    if player + way in walls or (player + way in boxes and player + 2 * way in walls | boxes):
        return state
    return player + way, frozenset(box + way if box == player + way else box for box in boxes)


def solve(walls, targets, start):
    paths, queue = {start: []}, deque([start])
    while queue:
        if (state := queue.popleft())[1] == targets:
            return paths[state]
        for name in DIRECTIONS:
            if (after := move(walls, state, name)) not in paths:
                paths[after] = [*paths[state], name]
                queue.append(after)
    return None


@pytest.mark.parametrize(("boxes", "tasks"), [(2, 20), (3, 3)])
def test_a_solver_wins_every_level_in_seven_turns_and_it_restarts_exactly(boxes, tasks):
    game = Sokoban(boxes=boxes)
    for task in [*range(tasks), *range(FIRST_HELD_OUT, FIRST_HELD_OUT + tasks)]:
        walls, targets, state = read(start := game.reset(task))
        moves = solve(walls, targets, state)
        assert 5 <= len(moves) <= 21 and len(targets) == len(state[1] - targets) == boxes
        padded = [*moves, "up", "left"]  # moves after the win must not be played
        steps = [game.step(", ".join(padded[first : first + 3]).title()) for first in range(0, len(moves), 3)]
        assert [(step.done, step.success) for step in steps] == [(False, False)] * (len(steps) - 1) + [(True, True)]
        assert sum(step.reward for step in steps) == pytest.approx(10 + boxes - 0.1 * len(moves))
        sokoban_levels._make_level.cache_clear()
        assert game.reset(task) == start
        assert [game.step(game.teach([], random.Random(0))).success for _ in steps][-1]


def test_random_play_follows_the_rules_and_ends_just_when_no_win_is_left():
    game, rng, lost = Sokoban(), random.Random(0), 0
    for task in range(20):
        walls, targets, state = read(start := game.reset(task))
        for _ in range(25):
            before, state = state, move(walls, state, name := rng.choice(list(DIRECTIONS)))
            step, solution = game.step(name), solve(walls, targets, state)
            assert read(step.observation) == (walls, targets, state)
            assert (step.done, step.success) == (not solution, solution == [])
            gained = len(state[1] & targets) - len(before[1] & targets)
            assert step.reward == pytest.approx(gained - 0.1 + 10 * step.success)
            if step.done:
                lost += not step.success
                break
        assert game.reset(task) == start
    assert lost > 5


@pytest.mark.parametrize(
    ("action", "cost", "valid"), [("", 0.1, False), ("setup", 0.1, False), ("still, x, " * 9, 0.3, True)]
)
def test_only_the_first_three_whole_move_words_count(action, cost, valid):
    game = Sokoban()
    start, step = game.reset(0), game.step(action)
    assert (step.observation, step.reward, step.valid) == (start, pytest.approx(-cost), valid)


def test_held_out_rooms_are_never_trained_on():
    game = Sokoban(size=5, boxes=1, min_moves=1)
    training, held_out = ({read(game.reset(first + n))[:2] for n in range(100)} for first in (0, FIRST_HELD_OUT))
    assert len(held_out) > 2 and training.isdisjoint(held_out)


def test_an_impossible_level_is_refused(monkeypatch):
    monkeypatch.setattr(sokoban_levels, "MAX_WORK", 10_000)
    with pytest.raises(UserError, match="found no Sokoban level of size 5 with 1 boxes that takes 90 to 99 moves"):
        Sokoban(size=5, boxes=1, min_moves=90, max_moves=99).reset(0)
