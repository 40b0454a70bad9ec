"""An even sample of a stream that is too large to keep, taken in one pass and within fixed limits."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise


@dataclass
class _Node:
    """A node of the tree of strata. A leaf is one item."""

    rank: int  # among its siblings; the highest is the first to be dropped
    count: int = 0  # the total weight of the items that are kept below it
    children: dict[Hashable, "_Node"] = field(default_factory=dict)  # by the name of their stratum
    nonempty: dict[int, "_Node"] = field(default_factory=dict)  # by rank, the children whose count is not 0
    offered: int = 0  # how many items have been offered to it
    cutoff: int = 2**64  # the lowest rank of an item that it has dropped
    item: tuple[tuple, str] = ((), "")  # a leaf's place in the order, and its text


class EvenSample:
    """At each level of the strata, groups get equal shares, and a small one leaves what it does not need to the rest.

    Within a group, the items that are kept are spread evenly over the order in which they came.
    """

    def __init__(self, max_count: int, max_length: int, max_item_length: int) -> None:
        self._max_count = max_count
        self._max_length = max_length
        self._max_item_length = max_item_length
        self._root = _Node(0)
        self._length = 0

    def offer(self, strata: Sequence[Hashable], order: tuple, make_text: Callable[[], str], weight: int = 1) -> None:
        """Offers an item that counts as `weight` items. `make_text` is called only if it has a chance of staying."""
        path = [self._root]
        for name in strata:
            children = path[-1].children
            path.append(children.setdefault(name, _Node(_spread(len(children)))))
        group = path[-1]
        rank = _spread(group.offered)
        group.offered += 1
        if rank > group.cutoff:
            return
        text = make_text()
        if len(text) > weight * self._max_item_length:
            return
        self._length += len(text)
        self._add_weight([*path, _Node(rank, item=(order, text))], weight)
        while self._root.count > self._max_count or self._length > self._max_length:
            self._drop_one()

    def kept(self) -> list[str]:
        """Returns the texts of the sample, sorted by their `order`."""
        return [text for _, text in sorted(_items(self._root))]

    def _drop_one(self) -> None:
        """Drops an item from the largest group at each level."""
        path = [self._root]
        while path[-1].nonempty:
            path.append(max(path[-1].nonempty.values(), key=lambda node: (node.count, node.rank)))
        group, leaf = path[-2:]
        group.cutoff = leaf.rank
        self._length -= len(leaf.item[1])
        self._add_weight(path, -leaf.count)

    def _add_weight(self, path: Sequence[_Node], weight: int) -> None:
        self._root.count += weight
        for parent, child in pairwise(path):
            child.count += weight
            if child.count:
                parent.nonempty[child.rank] = child
            else:
                del parent.nonempty[child.rank]


def _items(node: _Node) -> Iterator[tuple[tuple, str]]:
    for child in node.nonempty.values():
        yield from _items(child) if child.nonempty else [child.item]


def _spread(index: int) -> int:
    """Returns `index` with its bits reversed. Of the first n, the k with the lowest results are about evenly spaced."""
    return int(f"{index:064b}"[::-1], 2)
