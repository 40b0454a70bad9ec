"""Sokoban's moves, and levels made by pulling boxes off their targets. A cell is row * size + column."""

import functools
import random
import threading
from collections import deque
from dataclasses import dataclass

from mrsearch_jax.envs.protocol import belongs
from mrsearch_jax.errors import UserError

State = tuple[int, frozenset[int]]  # the player and the boxes

MOVES = {"up": (-1, 0), "down": (1, 0), "left": (0, -1), "right": (0, 1)}
MAX_STATES = 100_000  # a room with more solvable positions is passed over
MAX_WORK = 3_000_000  # rooms and positions that the search for one level may visit
_ROOM_WORK, _PULL_DEPTH = 100, 100
_BRUSHES = (
    ((0, -1), (0, 1)),
    ((-1, 0), (1, 0)),
    ((0, -1), (1, 0)),
    ((0, -1), (1, 0), (1, -1)),
    ((0, 1), (1, 0)),
)
_drawing = threading.Lock()


@dataclass(frozen=True)
class Level:
    size: int
    floor: frozenset[int]
    targets: frozenset[int]
    start: State
    distances: dict[State, int]  # the fewest moves that win, for every position that can be won

    def after(self, state: State, move: str) -> State:
        (player, boxes), (down, right) = state, MOVES[move]
        ahead, beyond = (player + n * (down * self.size + right) for n in (1, 2))
        if ahead in boxes:
            return (ahead, boxes - {ahead} | {beyond}) if beyond in self.floor - boxes else state
        return (ahead, boxes) if ahead in self.floor else state


def make_level(task: int, size: int, boxes: int, min_moves: int, max_moves: int) -> Level:
    with _drawing:  # the rollouts of a group ask at once, and all but the first should find it in the cache
        return _make_level(task, size, boxes, min_moves, max_moves)


@functools.lru_cache(maxsize=32)
def _make_level(task: int, size: int, boxes: int, min_moves: int, max_moves: int) -> Level:
    rng, work = random.Random(task), 0
    while work < MAX_WORK:
        work += _ROOM_WORK
        if len(floor := _carve(size, rng)) < boxes + 2:
            continue
        player, *targets = rng.sample(sorted(floor), boxes + 1)
        if not belongs(repr((size, sorted(floor), sorted(targets))), task):
            continue
        start, visited = _pull_boxes(size, floor, player, tuple(targets), rng)
        work += visited
        if start is None:
            continue
        distances = _distances(size, floor, frozenset(targets))
        work += len(distances)
        if len(distances) <= MAX_STATES and min_moves <= distances[start] <= max_moves:
            return Level(size, floor, frozenset(targets), start, distances)
    raise UserError(
        f"found no Sokoban level of size {size} with {boxes} boxes that takes {min_moves} to {max_moves} moves, "
        f"for task {task}: choose fewer boxes, another size or a wider range of moves"
    )


def _carve(size: int, rng: random.Random) -> frozenset[int]:
    """A random walk with a broad brush."""
    directions, inside = list(MOVES.values()), range(1, size - 1)
    direction, place = rng.choice(directions), [rng.choice(inside), rng.choice(inside)]
    cells = set()
    for _ in range(int(1.7 * 2 * size)):
        if rng.random() < 0.35:
            direction = rng.choice(directions)
        place = [min(max(x + change, 1), size - 2) for x, change in zip(place, direction, strict=True)]
        cells |= {(place[0] + down, place[1] + right) for down, right in ((0, 0), *rng.choice(_BRUSHES))}
    return frozenset(row * size + column for row, column in cells if row in inside and column in inside)


def _pull_boxes(
    size: int, floor: frozenset[int], player: int, targets: tuple[int, ...], rng: random.Random
) -> tuple[State | None, int]:
    """A start that leaves every target bare, if there is one, and the number of positions that the search visited.

    Depth first, it keeps the position with the most (changes of the box being pulled) x (displacement of the boxes).
    """
    offsets = (-size, size, -1, 1)
    best, best_score, best_displacement = None, 0, 0
    seen: set[State] = set()
    stack = [(player, targets, -1, 0, 0)]
    while stack and len(seen) < MAX_STATES:
        player, boxes, last_pulled, changes, depth = stack.pop()
        if depth >= _PULL_DEPTH or (state := (player, frozenset(boxes))) in seen:
            continue
        seen.add(state)
        if player not in targets and state[1].isdisjoint(targets):
            pairs = zip(boxes, targets, strict=True)
            displacement = sum(abs(a // size - b // size) + abs(a % size - b % size) for a, b in pairs)
            if changes * displacement > best_score:
                best, best_score, best_displacement = state, changes * displacement, displacement
        for offset in reversed(offsets):
            if (ahead := player + offset) in floor and ahead not in boxes:
                if player - offset in boxes:
                    pulled = boxes.index(player - offset)
                    moved = (*boxes[:pulled], player, *boxes[pulled + 1 :])
                    stack.append((ahead, moved, pulled, changes + (pulled != last_pulled), depth + 1))
                else:
                    stack.append((ahead, boxes, last_pulled, changes, depth + 1))
    if best is None:
        return None, len(seen)
    path, chance = [best[0]], 0.8 if best_displacement == 1 else 0.5  # else the player would always touch a box
    while len(path) <= 3 and rng.random() < chance:
        free = [cell for offset in offsets if (cell := path[-1] + offset) in floor - best[1] and cell not in path]
        if not free:
            break
        path.append(rng.choice(free))
        chance = 0.5
    return (path[-1], best[1]), len(seen)


def _distances(size: int, floor: frozenset[int], targets: frozenset[int]) -> dict[State, int]:
    """Breadth first and backwards from the won positions. It gives up once it has more than `MAX_STATES`."""
    distances: dict[State, int] = {(player, targets): 0 for player in floor - targets}
    queue = deque(distances)
    while queue and len(distances) <= MAX_STATES:
        player, boxes = state = queue.popleft()
        for offset in (-size, size, -1, 1):
            if (came_from := player - offset) in floor and came_from not in boxes:
                unpushed = [boxes - {player + offset} | {player}] if player + offset in boxes else []
                for earlier in (boxes, *unpushed):
                    if (came_from, earlier) not in distances:
                        distances[came_from, earlier] = distances[state] + 1
                        queue.append((came_from, earlier))
    return distances
