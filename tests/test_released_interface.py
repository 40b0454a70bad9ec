"""What the first release offered still works. tests/stored/interface-1.json was written by that release."""

import functools
import importlib
import inspect
import json
import re
from pathlib import Path

import pytest

from mrsearch_jax.cli import main
from mrsearch_jax.config import default_config

RELEASED = json.loads((Path(__file__).parent / "stored/interface-1.json").read_text())


def test_every_name_takes_the_arguments_that_it_took():
    """In the record, * marks a keyword-only parameter, and = one with a default."""
    for path, before in RELEASED["names"].items():
        package, *names = path.split(".")
        module = importlib.import_module(f"mrsearch_jax.{package}")
        assert names[0] in module.__all__
        value = functools.reduce(getattr, names, module)
        if before:
            signature, keywords = inspect.signature(value), {name.strip("*="): None for name in before}
            signature.bind(**keywords)
            signature.bind(**{name.strip("*"): None for name in before if not name.endswith("=")})
            positional = [name.strip("=") for name in before if not name.startswith("*")]
            assert list(signature.bind_partial(*positional).arguments) == positional, path


@pytest.mark.parametrize("command", RELEASED["flags"])
def test_every_command_keeps_its_flags(command, capsys):
    with pytest.raises(SystemExit) as ending:
        main([*command.split(), "--help"])
    assert ending.value.code == 0
    assert set(RELEASED["flags"][command]) <= set(re.findall(r"--[\w-]+", capsys.readouterr().out))


def test_every_field_keeps_its_default():
    config = default_config()
    assert {name: config[name] for name in RELEASED["fields"]} == RELEASED["fields"]
