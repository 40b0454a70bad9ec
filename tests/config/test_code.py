"""The record of a user's code sees every edit and every bound value, and no change of place or layout."""

import argparse
import dataclasses
import functools
import importlib
import pickle
import re
import socket
import subprocess
import sys
import threading

import jax.numpy as jnp
import numpy as np
import optax
import pytest

from mrsearch_jax import Tool, load_config
from mrsearch_jax.config import pickling
from mrsearch_jax.config.code import Code, users_values
from mrsearch_jax.config.loading import changed
from mrsearch_jax.config.saving import as_json, from_json
from mrsearch_jax.tasks import make_task
from mrsearch_jax.workdir.identity import Identity

fingerprint = pickling.digest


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
    lambda value: functools.update_wrapper(functools.partial(reward, weights=value), reward),
    lambda value: closing_over(dict.fromkeys(sorted([1, 2], reverse=value > 0.3))),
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
    show = "from mrsearch_jax.config.pickling import digest\nprint(digest(part))"
    shown = set()
    for seed in "12":
        (file := tmp_path / f"{seed}.py").write_text("# A comment.\n" * int(seed) + code + show)
        shown.add(subprocess.check_output(["env", f"PYTHONHASHSEED={seed}", sys.executable, file]))
    assert len(shown) == 1


@pytest.mark.parametrize("make", MAKERS)
def test_a_copy_has_the_digest_of_its_original(make):
    if not hasattr(part := make(0.5), "cache_info"):  # which pickles by its name alone
        assert fingerprint(pickle.loads(pickling.snapshot(part))) == fingerprint(part)


SEEN = []


class Counting:
    calls = 0

    def __call__(self):
        SEEN.append(1)
        type(self).calls += 1
        return len(SEEN), self.calls


def test_copies_share_neither_globals_nor_classes():
    pickled = pickling.snapshot((Counting(), threading.Lock()))
    assert [pickle.loads(pickled)[0]() for _ in range(2)] == [(1, 1), (1, 1)]
    assert (SEEN, Counting.calls) == ([], 0) and Counting.__call__.__globals__ is globals()


HELPER = "def price(): return PRICE\n"
EDITS = {
    "a constant": ("def reward(p, g): return PRICE", ""),
    "an import inside the function": ("def reward(p, g):\n    from NAME import price\n    return price()", HELPER),
    "getattr of a module": ("import NAME\ndef reward(p, g): return getattr(NAME, 'price')()", HELPER),
    "a module kept on an object": (
        "import NAME\nclass R:\n    m = NAME\n    def __call__(self, p, g): return self.m.price()\nreward = R()",
        HELPER,
    ),
    "a type hint": ("from typing import Literal\ndef reward(p: Literal[PRICE], g): return 0", ""),
    "a jitted partial": (
        "import functools, jax\nk = jax.jit(functools.partial(abs, PRICE))\ndef reward(p, g): return float(k())",
        "",
    ),
    "beside a connection": ("import sqlite3\nC = sqlite3.connect(':memory:')\ndef reward(p, g): C; return PRICE", ""),
}


@pytest.mark.parametrize("case", EDITS)
def test_an_edit_is_named_without_importing_anything(tmp_path, case):
    main, helper = EDITS[case]
    name = f"helper_{list(EDITS).index(case)}"

    def code(price, comment=""):
        for file, text in {"idea.py": main, f"{name}.py": helper}.items():
            (tmp_path / file).write_text(comment + text.replace("NAME", name).replace("PRICE", price))
        sys.modules.pop(name, None)
        importlib.invalidate_caches()
        config = changed(load_config("demo", {"reward": f"{tmp_path}/idea.py:reward"}))
        values = users_values(config)
        return Code.of(config, values), values["reward"][0]

    before, reward = code("0.1")
    reward("", ())
    record = before.with_late_imports().record()
    assert code("0.1", "# A comment.\n")[0].differences(record) == []
    assert code("0.95")[0].differences(record) == [str(tmp_path / (f"{name}.py" if helper else "idea.py"))]


def test_an_edit_of_the_package_differs_and_a_newer_release_does_not():
    code = Code({}, {})
    edited = code.record() | {"software": code.record()["software"] | {"source": "another"}}
    assert code.differences(code.record()) == []
    assert code.differences(edited) == ["the source of mrsearch-jax itself"]
    assert code.differences(edited | {"software": edited["software"] | {"mrsearch-jax": "0.1.9"}}) == []


def test_a_record_cannot_name_a_copy_outside_the_workdir(tmp_path):
    (file := tmp_path / "private.py").write_text("KEY = 1")
    stored = {"code_files": {name: {"path": str(file)} for name in ("../../out.py", "/out.py", "key.pem")}}
    assert Code({}, {}).with_recorded_files(stored).files == {}


def test_what_cannot_be_looked_into_is_named_and_the_rest_still_counts():
    with socket.socket() as connection:
        first, second = (fingerprint(closing_over((connection, value))) for value in (1, 2))
    assert first.opaque == ("socket",) and first.value != second.value


def test_a_saved_config_finds_the_parts_that_its_file_wrote_inline(tmp_path):
    (file := tmp_path / "idea.py").write_text(
        "from mrsearch_jax import Tool, load_config\n"
        "def get_config():\n"
        "    tools = ['search', Tool('shout', '', lambda texts: [text.upper() for text in texts])]\n"
        "    return load_config('demo', {'agent.tools': tools, 'reward': lambda answer, golden: 0.25})\n"
    )
    config = changed(load_config(file))
    loaded = make_task(from_json(as_json(config))).parts()
    assert loaded["agent.tools: shout"].value.function(["a"]) == ["A"] and loaded["reward"].value("", ()) == 0.25
    stored = Identity(config, {}, Code.of(config, users_values(config))).record() | {"format": 5}
    again = changed(from_json(stored["config"]))
    Identity(again, {}, Code.of(again, users_values(again))).check(stored, "the run")
