"""An even sample of a stream too large to keep, taken in one pass and within fixed limits."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise


@dataclass
class _Group:
    """A node of the tree of strata. Its members are groups or, at the bottom, single items."""

    rank: int  # among its siblings; the highest is the first to go
    count: int = 0  # of the items held below it
    members: dict[Hashable, "_Group"] = field(default_factory=dict)
    holding: dict[int, "_Group"] = field(default_factory=dict)  # by rank, the members whose count is not 0
    offered: int = 0
    cutoff: int = 2**64  # the lowest rank of an item that it has given up
    item: tuple[tuple, str] = ((), "")


class EvenSample:
    """At each level of the strata, groups get equal shares, and a small one leaves what it does not need to the rest.

    Within a group, the items kept are spread over the order in which they came.
    """

    def __init__(self, max_count: int, max_length: int, max_item_length: int) -> None:
        self._max_count, self._max_length, self._max_item_length = max_count, max_length, max_item_length
        self._root, self._length = _Group(0), 0

    def offer(self, strata: Sequence[Hashable], order: tuple, make_text: Callable[[], str]) -> None:
        """`make_text` is called only if the item has a chance of staying."""
        path = [self._root]
        for name in strata:
            members = path[-1].members
            path.append(members.setdefault(name, _Group(_spread(len(members)))))
        rank = _spread(path[-1].offered)
        path[-1].offered += 1
        if rank > path[-1].cutoff or len(text := make_text()) > self._max_item_length:
            return
        self._change([*path, _Group(rank, item=(order, text))], +1)
        while self._root.count > self._max_count or self._length > self._max_length:
            self._drop_one()

    def kept(self) -> list[str]:
        """Sorted by their `order`."""
        return [text for _, text in sorted(_items(self._root))]

    def _drop_one(self) -> None:
        path = [self._root]
        while path[-1].holding:
            path.append(max(path[-1].holding.values(), key=lambda group: (group.count, group.rank)))
        path[-2].cutoff = path[-1].rank
        self._change(path, -1)

    def _change(self, path: Sequence[_Group], by: int) -> None:
        self._length += by * len(path[-1].item[1])
        self._root.count += by
        for parent, group in pairwise(path):
            group.count += by
            if group.count:
                parent.holding[group.rank] = group
            else:
                del parent.holding[group.rank]


def _items(group: _Group) -> Iterator[tuple[tuple, str]]:
    for member in group.holding.values():
        yield from _items(member) if member.holding else [member.item]


def _spread(index: int) -> int:
    """Its bits reversed. For any n and k, the k lowest of the first n lie about evenly among them."""
    return int(f"{index:064b}"[::-1], 2)
