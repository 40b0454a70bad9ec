"""Sokoban, on levels that are known to be solvable.

It differs from LaMer's code in these ways:

- A turn's reward is the sum over its moves. There, it is that of the last move.
- Moves stop at a win, or at a position that cannot be won. There, they go on after a win.
- Every level takes 5 to 21 moves. There, those after a restart take 3 to 15, and any level is kept after ten tries.
- A move must be a whole word. There, it may be part of one.
"""

import math
import random
import re
from collections.abc import Sequence

from mrsearch_jax.envs.protocol import WIN, Step, check_whole
from mrsearch_jax.envs.sokoban_levels import MOVES, Level, State, make_level

MOVE_COST = 0.1


class Sokoban:
    _level: Level
    _state: State

    def __init__(
        self, size: int = 6, boxes: int = 2, min_moves: int = 5, max_moves: int = 21, moves_per_turn: int = 3
    ) -> None:
        check_whole("size", size, 5, 10)
        check_whole("boxes", boxes, 1, min(size - 2, 5))
        check_whole("min_moves", min_moves, 1, 100)
        check_whole("max_moves", max_moves, min_moves, 1000)
        check_whole("moves_per_turn", moves_per_turn, 1, 1000)
        self._shape, self._moves_per_turn = (size, boxes, min_moves, max_moves), moves_per_turn

    @property
    def rules(self) -> str:
        return (
            "You are playing Sokoban. Push every box onto a target to win. You push a box by walking into it, and "
            "only if the cell beyond it is free. You cannot pull, so a box in the wrong corner loses the game.\n"
            "# is a wall, _ is floor, O is a target, X is a box, √ is a box on a target, P is you, and S is you on a "
            "target. Each line is a row, after its number.\n"
            f"An action is a list of moves between commas, {self._moves_per_turn} at most. "
            "The moves are up, down, left and right."
        )

    def reset(self, task: int) -> str:
        self._level = make_level(task, *self._shape)
        self._state = self._level.start
        return self._board()

    def step(self, action: str) -> Step:
        moves = re.findall(r"\b(?:up|down|left|right|still)\b", action.lower())[: self._moves_per_turn]
        level, reward = self._level, 0.0
        for move in moves or ["still"]:
            placed = len(self._state[1] & level.targets)
            self._state = self._state if move == "still" else level.after(self._state, move)
            reward += len(self._state[1] & level.targets) - placed - MOVE_COST
            if self._state[1] == level.targets:
                return Step(self._board(), reward + WIN, done=True, success=True)
            if self._state not in level.distances:  # it can no longer be won
                return Step(self._board(), reward, done=True)
        return Step(self._board(), reward, valid=bool(moves))

    def teach(self, endings: Sequence[str], rng: random.Random) -> str:
        """The next moves of a shortest solution."""
        level, state = self._level, self._state
        moves: list[str] = []
        while len(moves) < self._moves_per_turn and level.distances[state]:
            left = {move: level.distances.get(level.after(state, move), math.inf) for move in MOVES}
            moves.append(min(left, key=left.__getitem__))
            state = level.after(state, moves[-1])
        return ", ".join(moves)

    def vocabulary(self) -> list[str]:
        rows = ["0:", *(f"\n{row}:" for row in range(1, self._shape[0]))]
        return [*rows, *(f" {symbol}" for symbol in "#_OX√PS"), *MOVES, ", "]

    def _board(self) -> str:
        level, (player, boxes) = self._level, self._state

        def symbol(cell: int) -> str:
            symbols = "PS" if cell == player else "X√" if cell in boxes else "_O" if cell in level.floor else "##"
            return symbols[cell in level.targets]

        span = range(level.size)
        return "\n".join(f"{row}: " + " ".join(symbol(row * level.size + column) for column in span) for row in span)
