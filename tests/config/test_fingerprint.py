"""A fingerprint follows every value that a part can reach, and nothing else."""

import argparse
import dataclasses
import functools
import re
import socket
import subprocess
import sys
import threading

import jax.numpy as jnp
import numpy as np
import optax
import pytest

from mrsearch_jax import Tool
from mrsearch_jax.config.fingerprint import fingerprint, ignoring_own_changes


def reward(prediction, golden_answers, weights):
    return weights["call"]


def closing_over(value):
    return lambda: value


def of_a_class(value):
    @dataclasses.dataclass
    class Priced:
        price: float = value

        @property
        def twice(self):
            return 2 * self.price

    return Priced


def reading_a_global(value):
    exec("def part(): return [args.price for _ in 'a']", scope := {"args": argparse.Namespace(price=value)})
    return scope["part"]


MAKERS = [
    lambda value: functools.partial(reward, weights={"call": value}),
    lambda value: optax.piecewise_constant_schedule(3e-4, {1: value}),
    optax.sgd,
    closing_over,
    lambda value: closing_over({"a", value}),
    lambda value: closing_over(np.full(3, value)),
    lambda value: closing_over(jnp.full(3, value)),
    lambda value: closing_over((threading.Lock(), re.compile(str(value)))),
    lambda value: functools.cache(closing_over([value])),
    lambda value: Tool("tool", "", closing_over(value)),
    lambda value: eval(f"lambda: {value}"),
    of_a_class,
    lambda value: of_a_class(0)(value),
    reading_a_global,
]


@pytest.mark.parametrize("make", MAKERS)
def test_equal_parts_agree_and_any_other_value_shows(make):
    assert fingerprint(make(0.5)) == fingerprint(make(0.5)) != fingerprint(make(0.25))
    assert not fingerprint(make(0.5)).opaque


def test_it_is_the_same_in_another_process_and_place(tmp_path):
    code = "NAMES = {'a', 'b', 'c'}\ndef part(x):\n    return part(x) if x in {'d', 'e', 'f'} else NAMES\n"
    show = "from mrsearch_jax.config.fingerprint import fingerprint\nprint(fingerprint(part))"
    shown = set()
    for seed in "12":
        (file := tmp_path / f"{seed}.py").write_text("# A comment.\n" * int(seed) + code + show)
        shown.add(subprocess.check_output(["env", f"PYTHONHASHSEED={seed}", sys.executable, file]))
    assert len(shown) == 1


def test_what_a_part_changes_in_itself_does_not_count_but_what_the_user_changes_does():
    part = closing_over(calls := [])
    fresh = fingerprint(part)
    for _ in range(2):
        with ignoring_own_changes([part]):
            calls.append("a call")
        assert fingerprint(part) == fresh
    calls.append("an edit")
    assert fingerprint(part) != fresh


def test_what_cannot_be_looked_into_is_named_and_the_rest_still_counts():
    with socket.socket() as connection:
        first, second = (fingerprint(closing_over((connection, value))) for value in (1, 2))
    assert first.opaque == ("socket",) and first.digest != second.digest
