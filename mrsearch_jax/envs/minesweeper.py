"""MineSweeper, without flags."""

import random
import re
from collections.abc import Sequence

from mrsearch_jax.envs.protocol import WIN, Step, belongs, check_switch, check_whole
from mrsearch_jax.errors import UserError

Cell = tuple[int, int]  # row and column, from 1

CARE = 0.5  # how often the teacher weighs the risks; else it picks blindly, so that RL has something to fix
_DRAWS = 1000


class MineSweeper:
    def __init__(self, size: int = 6, mines: int = 3, labelled: bool = False) -> None:
        """A `labelled` board names every cell, as in "(1, 2)=?", for a model too small to count rows and columns."""
        check_whole("size", size, 3, 30)
        check_whole("mines", mines, 1, size * size - 2)
        check_switch("labelled", labelled)
        self._size, self._count, self._labelled = size, mines, labelled
        self._cells = [(row, column) for row in range(1, size + 1) for column in range(1, size + 1)]
        self._mines: set[Cell] = set()
        self._shown: dict[Cell, str] = {}

    @property
    def rules(self) -> str:
        return (
            f"You are playing MineSweeper on a board of {self._size} rows and {self._size} columns, which hides "
            f"{self._count} mines. Open every cell that has no mine to win; open a mine and you lose.\n"
            "? is a closed cell. A digit is an open cell, and counts the mines among the eight cells around it. "
            ". is an open cell with no mine around it, and its neighbours open by themselves. * is a mine that "
            "you opened.\n"
            "An action opens one closed cell. Write it as (row, column), counting from 1 at the top left: (2, 3)."
        )

    def reset(self, task: int) -> str:
        rng = random.Random(task)
        for _ in range(_DRAWS):
            first, *mines = rng.sample(self._cells, self._count + 1)
            self._mines, self._shown = set(mines), {}
            self._open(first)
            # By what is open and not by `first`, since many first cells open the same region.
            if not self._won() and belongs(repr((sorted(mines), sorted(self._shown))), task):
                return self._board()
        raise UserError(f"found no MineSweeper board of size {self._size} with {self._count} mines for task {task}")

    def step(self, action: str) -> Step:
        cell = _read_cell(action)
        if cell is None or cell in self._shown or cell not in self._cells:
            return Step(self._board(), -1.0, valid=cell is not None)
        if cell in self._mines:
            self._shown[cell] = "*"
            return Step(self._board(), -0.1, done=True)
        opened = self._open(cell)
        if self._won():
            return Step(self._board(), WIN, done=True, success=True)
        return Step(self._board(), 2.0 if opened > 1 else 0.5)

    def teach(self, endings: Sequence[str], rng: random.Random) -> str:
        """From the visible board alone. It shuns the cells on which earlier episodes ended."""
        closed = [cell for cell in self._cells if cell not in self._shown]

        def risk(cell: Cell) -> float:
            digits = [other for other in self._around(cell) if other in self._shown]
            shares = (int(self._shown[digit]) / sum(c in closed for c in self._around(digit)) for digit in digits)
            return max(shares, default=self._count / len(closed))

        choices = [cell for cell in closed if cell not in map(_read_cell, endings)] or closed
        if rng.random() < CARE:
            least = min(risks := [risk(cell) for cell in choices])
            choices = [cell for cell, its_risk in zip(choices, risks, strict=True) if its_risk == least]
        return str(rng.choice(choices))

    def vocabulary(self) -> list[str]:
        symbols = "?.*12345678"[: 3 + self._count]
        pieces = (self._piece(cell, symbol) for cell in self._cells for symbol in symbols)
        return [*dict.fromkeys(pieces), *map(str, self._cells)]

    def _around(self, cell: Cell) -> list[Cell]:
        rows, columns = (range(max(x - 1, 1), min(x + 1, self._size) + 1) for x in cell)
        return [(row, column) for row in rows for column in columns if (row, column) != cell]

    def _open(self, first: Cell) -> int:
        """Returns the number of cells that it opened."""
        before, waiting = len(self._shown), [first]
        while waiting:
            if (cell := waiting.pop()) not in self._shown:
                count = len(self._mines.intersection(around := self._around(cell)))
                self._shown[cell] = str(count or ".")
                waiting += [] if count else around
        return len(self._shown) - before

    def _won(self) -> bool:
        return len(self._shown) + self._count == len(self._cells)

    def _board(self) -> str:
        return "".join(self._piece(cell, self._shown.get(cell, "?")) for cell in self._cells)

    def _piece(self, cell: Cell, symbol: str) -> str:
        """A cell's text, with what separates it from the one before."""
        row, column = cell
        gap = " " if column > 1 else "\n" if row > 1 else ""
        if self._labelled:
            return f"{gap}{cell}={symbol}"
        return gap + (symbol if column > 1 else f"Row {row}: {symbol}")


def _read_cell(action: str) -> Cell | None:
    found = re.search(r"\(\s*(-?\d{1,9})\s*,\s*(-?\d{1,9})\s*\)", action)
    return (int(found[1]), int(found[2])) if found else None
