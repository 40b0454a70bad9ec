"""One chip's products and collectives, read from the text of a partitioned program and divided by published peaks.

Nothing overlaps, and a collective is a ring that runs one way. Fusion, layouts and copies are not seen.
"""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Collection
from typing import NamedTuple

from mrsearch_jax.perf.slices import Chip

Loop = tuple[str, ...]  # the scopes of the loops around a place whose trip counts depend on the data, outermost first
# A kernel's work depends on the data, so its calls are counted. Its stand-in is one atan2, in a scope that begins so.
KERNEL = "kernel."

_LAPS = {"all-reduce": 2, "all-gather": 1, "reduce-scatter": 1, "all-to-all": 1, "collective-permute": 1}


class _Instruction(NamedTuple):
    name: str
    shape: str
    operation: str
    rest: str

    def field(self, pattern: str) -> str:
        return found[1] if (found := re.search(pattern, self.rest)) else ""


def costs_per_trip(text: str, chip: Chip, counted: Collection[str]) -> dict[Loop, Counter[str]]:
    """Seconds by kind of operation, and calls by kernel, of one trip through each loop whose scope is `counted`.

    A loop of fixed length is part of the one around it, and a choice costs as much as its dearest branch.
    """
    computations, entry = {}, ""
    for is_entry, name, body in re.findall(r"^(ENTRY )?(%\S+) [^\n]*\{\n(.*?)^\}$", text, re.M | re.S):
        lines = re.findall(r"^ +(?:ROOT )?(%\S+) = (.*?) ([a-z][a-z2-]*)\((.*)", body, re.M)
        computations[name], entry = [_Instruction(*line) for line in lines], name if is_entry else entry

    def walk(name: str) -> dict[Loop, Counter[str]]:
        costs: dict[Loop, Counter[str]] = defaultdict(Counter)
        shapes = {each.name: each.shape for each in computations[name]}
        for each in computations[name]:
            scope: Loop = ()
            inner, times = {}, 1
            if each.operation == "call":
                inner = walk(each.field(r"to_apply=(%[\w.-]+)"))
            elif each.operation == "conditional":
                branches = re.findall(r"%[\w.-]+", each.rest.partition("_computation")[2])
                inner = max(map(walk, branches), key=lambda found: sum(cost.total() for cost in found.values()))
            elif each.operation == "while":
                inner = walk(each.field(r"body=(%[\w.-]+)"))
                if (label := each.field(r'op_name="[^"]*?(\w+)/while"')) in counted:
                    scope = (label,)
                elif any(inner.values()):
                    times = _fixed_trips(each, computations[each.field(r"condition=(%[\w.-]+)")])
            elif each.operation == "atan2" and (kernel := each.field(rf'op_name="[^"]*({KERNEL}\w+)')):
                costs[()][kernel] += 1
            else:
                costs[()].update(_seconds(each, shapes, chip))
            for loop, cost in inner.items():
                costs[scope + loop].update({kind: value * times for kind, value in cost.items()})
        return costs

    return walk(entry)


def _fixed_trips(loop: _Instruction, condition: list[_Instruction]) -> int:
    limits = [each.field(r"^(\d+)\)") for each in condition if each.operation == "constant"]
    if len(limits) != 1 or [each.operation for each in condition].count("compare") != 1:
        raise ValueError(f"the price has no trip count for the loop {loop.field('op_name=(.[^ ]*)')}")
    return int(limits[0])


def _seconds(each: _Instruction, shapes: dict[str, str], chip: Chip) -> dict[str, float]:
    if each.operation != "dot" and each.operation not in _LAPS:
        return {}
    operands = [  # newer XLA writes a tuple's element as %name#index
        re.findall(r"\w+\[[\d,]*\]", shapes[name])[int(index)] if index else shapes[name]
        for name, index in re.findall(r"(%[\w.-]+)(?:#(\d+))?", each.rest.partition(")")[0])
    ]
    read = sum(map(_bytes, operands))
    if each.operation == "dot":
        left, result = (_integers(shape.partition("[")[2].partition("]")[0]) for shape in (operands[0], each.shape))
        depth = math.prod(left[axis] for axis in _integers(each.field(r"lhs_contracting_dims=\{(.*?)\}")))
        arithmetic = 2 * math.prod(result) * depth / chip.operations
        return {"products": max(arithmetic, (read + _bytes(each.shape)) / chip.memory_bytes)}
    whole = _bytes(each.shape) if each.operation == "all-gather" else read
    share = 1 if each.operation == "collective-permute" else 1 - 1 / _ring_size(each)
    return {each.operation: _LAPS[each.operation] * whole * share / chip.link_bytes}


def _ring_size(each: _Instruction) -> int:
    """XLA writes groups out, or as the rows of a grid, or as axes (and parts of axes) of a mesh."""
    if members := each.field(r"replica_groups=\{\{([\d,]+)\}"):
        return len(_integers(members))
    if columns := each.field(r"replica_groups=\[\d+,(\d+)\]"):
        return int(columns)
    sizes = dict(re.findall(r"'(\w+)'=(\d+)", each.field(r"replica_groups=mesh\[(.*?)\]")))
    axes = re.findall(r"'(\w+)'(?::\(\d+\)(\d+))?", each.field(r"replica_groups=mesh\[.*?\].*?\{(.*?)\}"))
    if not axes:
        raise ValueError(f"the price cannot read the groups of {each.name}: {each.rest[:200]}")
    return math.prod(int(part or sizes[axis]) for axis, part in axes)


def _bytes(shape: str) -> float:
    arrays = re.findall(r"\b(?:pred|[a-z]+(\d+))\[([\d,]*)\]", shape)
    return sum(int(bits or 8) / 8 * math.prod(_integers(sizes)) for bits, sizes in arrays)


def _integers(text: str) -> list[int]:
    return [int(digits) for digits in re.findall(r"\d+", text)]
