"""How a config is found and overridden."""

import contextlib
import difflib
import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from mrsearch_jax.config.fields import SEAMS, check_values, default_config, flatten
from mrsearch_jax.config.resolver import run_file
from mrsearch_jax.config.variants import apply_variant
from mrsearch_jax.errors import UserError
from mrsearch_jax.runtime.paths import expand_home

Overrides = Sequence[str] | Mapping[str, Any]  # flags such as "--config.gamma=0.5", or {"gamma": 0.5}


def load_config(name_or_path: str | os.PathLike[str], overrides: Overrides = ()) -> ConfigDict:
    """A shipped config or a Python file with `get_config()`, after `overrides`.

    Either may be followed by a variant, as in "demo:search_r1". Overrides come after that.
    """
    name_or_path = os.fspath(name_or_path)
    if found := re.fullmatch(r"(.+):(\w+)", name_or_path):
        config = load_config(found[1])
        apply_variant(config, found[2])
        return make_config(config.to_dict(), overrides)
    here = Path(__file__).parents[1]
    shipped = here / "configs" if (here / "configs").is_dir() else here.parent / "configs"  # installed, or a checkout
    names = sorted(file.stem for file in shipped.glob("*.py"))
    path = shipped / f"{name_or_path}.py" if name_or_path in names else expand_home(name_or_path)
    if not path.is_file():
        raise UserError(f"config {name_or_path!r} is neither a file nor one of: {', '.join(names)}")
    try:
        fields = run_file(path).get_config().to_dict()
    except Exception as error:
        raise UserError(
            f"{path} must be Python that defines get_config(), returning a ConfigDict: {type(error).__name__}: {error}"
        ) from error
    return make_config(fields, overrides)


def make_config(fields: Mapping[str, Any], overrides: Overrides = ()) -> ConfigDict:
    """The defaults, then `fields`, then overrides. Fields that an older release did not save get their defaults."""
    config = default_config()
    defaults, are_flags = dict(flatten(config.to_dict())), not isinstance(overrides, Mapping)
    changes = flatten(overrides) if isinstance(overrides, Mapping) else parse_flags(overrides)
    for (name, value), is_flag in [*((pair, False) for pair in flatten(fields)), *((p, are_flags) for p in changes)]:
        if name.startswith("options."):
            _set_option(config, name, value, is_flag)
        elif name not in defaults:
            close = difflib.get_close_matches(name, defaults, n=1)
            raise UserError(f"there is no config field {name!r}" + (f"; did you mean {close[0]!r}?" if close else ""))
        else:
            is_part = name in SEAMS and not isinstance(value, os.PathLike | int | float | None)
            config.update_from_flattened_dict({name: value if is_part else _convert(name, value, type(defaults[name]))})
    check_values(config)
    return config


def _set_option(config: ConfigDict, name: str, value: Any, is_flag: bool) -> None:
    """A flag takes the type that the option has. A new one's is JSON if it can be, and else text."""
    *path, last = name.split(".")
    for section in path:
        if section not in config:
            config[section] = {}
        if not isinstance(config := config[section], ConfigDict):
            raise UserError(f"cannot set config.{name}: {section} is a value, and holds no others")
    kind = type(config.get(last))
    if (is_flag and kind in (bool, str, float)) or (kind is float and type(value) is int):
        value = _convert(name, value, kind)
    elif is_flag:
        with contextlib.suppress(ValueError, RecursionError):
            value = json.loads(value.lower() if value in ("True", "False") else value)
    with config.ignore_type():
        config[last] = value.item() if isinstance(value, np.generic) else value


def parse_flags(flags: Sequence[str]) -> Iterator[tuple[str, str]]:
    for flag in flags:
        name, equals, value = flag.partition("=")
        if not name.startswith("--config.") or not equals:
            raise UserError(f"cannot read the argument {name!r}: config fields are set as --config.NAME=VALUE")
        yield name.removeprefix("--config."), value


def _convert(name: str, value: Any, kind: type) -> Any:
    try:
        if kind is bool:
            return {"true": True, "1": True, "false": False, "0": False}[str(value).lower()]
        return kind(str(value))
    except (KeyError, ValueError):
        wanted = {bool: "true or false", int: "a whole number", float: "a number"}[kind]
        raise UserError(f"config.{name} must be {wanted}, not {value!r}") from None
