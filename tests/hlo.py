"""Finds waste in the text of a program compiled for a TPU or a GPU."""

import math
import re
from typing import NamedTuple

_FREE = {"parameter", "get-tuple-element", "tuple", "bitcast", "while", "conditional", "opt-barrier"}


class Instruction(NamedTuple):
    operation: str
    shapes: list  # of its floating-point results, each with whether it is in main memory
    calls: list
    text: str


class Program:
    def __init__(self, text):
        self.computations = {}
        for name, body in re.findall(r"^(?:ENTRY )?(%\S+) [^\n]*\{\n(.*?)^\}(?!\})", text, re.M | re.S):
            lines = re.finditer(r"^ +(?:ROOT )?%\S+ = (.*?) ([a-z][a-z-]*)\(.*", body, re.M)
            self.computations[name] = [
                Instruction(
                    line[2], _shapes(line[1]), re.findall(r"(?:calls|body|condition)=(%[\w.-]+)", line[0]), line[0]
                )
                for line in lines
            ]
        self.everything = [each for body in self.computations.values() for each in body]

    def inside(self, instruction, fused=True):
        for name in instruction.calls if fused or instruction.operation != "fusion" else []:
            for each in self.computations[name]:
                yield each
                yield from self.inside(each, fused)

    def loop(self, scope, fused=True):
        """The instructions of the loops that talk to no host and are mostly of the named scope."""
        found = []
        for each in self.everything:
            text = "".join(inner.text for inner in self.inside(each)) if each.operation == "while" else ""
            if 2 * text.count(f"/{scope}/") > text.count('op_name="jit(') and " conditional(" not in text:
                found += self.inside(each, fused)
        assert found, f"there is no {scope} loop"
        return found

    def gathered_weights(self, scope, width):
        moves = ("all-gather", "all-to-all", "collective-permute")
        return [
            each.text
            for each in self.loop(scope)
            if each.operation.startswith(moves) and any(_is_weight(shape, width) for shape, _ in each.shapes)
        ]

    def copied_weights(self, scope, width):
        return [each.text for each, shape in self._written(scope) if _is_weight(shape, width)]

    def copied_caches(self, scope, elements):
        """A scatter writes in place."""
        return [
            each.text
            for each, shape in self._written(scope)
            if math.prod(shape) >= elements and all(inner.operation != "scatter" for inner in self.inside(each))
        ]

    def full_logits(self, tokens, vocabulary):
        """Even of one chip's share of the vocabulary, and however the tokens are folded."""
        return [s for s in self.shapes() if any(n % vocabulary == 0 and math.prod(s) // n >= tokens for n in s)]

    def full_scores(self, tokens):
        return [shape for shape in self.shapes() if sum(size >= tokens for size in shape) > 1]

    def shapes(self):
        return {shape for each in self.everything for shape, _ in each.shapes}

    def _written(self, scope):
        """To main memory. An asynchronous operation shows its result where it is done."""
        for each in self.loop(scope, fused=False):
            if each.operation not in _FREE and not each.operation.endswith("-start"):
                yield from ((each, shape) for shape, in_main_memory in each.shapes if in_main_memory)


def _shapes(result):
    found = re.findall(r"\b(?:f32|bf16)\[([\d,]+)\](\{[^}]*\})", result)
    return [(tuple(map(int, sizes.split(","))), "S(" not in layout) for sizes, layout in found]


def _is_weight(shape, width):
    """The smallest matrix is as wide as one head, which is more than the slots of the programs that are looked at."""
    return width in shape and math.prod(shape) >= width * 128


_BYTES = {"f32": 4, "s32": 4, "u32": 4, "bf16": 2, "pred": 1}  # s8 is cuBLAS's scratch space


def gpu_writes(program, scope):
    """Returns the bytes that each kernel of a sampling loop writes, with its result's type and its line.

    A scatter is left out, because it updates a pool in place.
    """
    [loop] = [
        e for e in program.everything if e.operation == "while" and f'/sample/while/body/{scope}/while"' in e.text
    ]
    writes = []
    for each in program.inside(loop, fused=False):
        is_scatter = any(inner.operation == "scatter" for inner in program.inside(each))
        if each.operation not in _FREE | {"constant"} and not is_scatter:
            result = each.text.partition(" = ")[2].partition(f" {each.operation}(")[0]
            arrays = re.findall(r"(\w+)\[([\d,]*)\]", result)
            size = sum(_BYTES.get(kind, 0) * math.prod(map(int, re.findall(r"\d+", axes))) for kind, axes in arrays)
            writes.append((size, result, each.text))
    return writes
