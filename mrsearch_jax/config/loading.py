"""How a config is found and overridden."""

import contextlib
import difflib
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from mrsearch_jax.config.checks import check_values
from mrsearch_jax.config.fields import SPECS, AnyConfig, Config, default_config, flatten, freeze
from mrsearch_jax.config.resolver import remember_inline, run_file
from mrsearch_jax.config.variants import apply_variant
from mrsearch_jax.errors import UserError
from mrsearch_jax.runtime.paths import expand_home
from mrsearch_jax.runtime.user_code import users_code

Overrides = Sequence[str] | Mapping[str, Any]  # flags such as "--config.gamma=0.5", or {"gamma": 0.5}


def load_config(name_or_path: str | os.PathLike[str], overrides: Overrides = ()) -> ConfigDict:
    """Returns a shipped config, or that of a Python file with `get_config()`, after `overrides`.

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
    rule = f"{path} must be Python that defines get_config(), returning a ConfigDict"
    with users_code(f"{rule}, but it"):
        config = getattr(run_file(path), "get_config", lambda: None)()
    if not isinstance(config, ConfigDict):
        raise UserError(rule)
    remember_inline(path, config)
    own_file = {} if name_or_path in names else {"file": str(path.absolute())}
    return make_config(config.to_dict() | own_file, overrides)


def make_config(fields: Mapping[str, Any], overrides: Overrides = ()) -> ConfigDict:
    """Returns the defaults, changed by `fields` and then by `overrides`, once every value has passed its checks."""
    config = default_config()
    for name, value in [*flatten(fields), *(flatten(overrides) if isinstance(overrides, Mapping) else ())]:
        _set(config, name, value)
    for name, text in () if isinstance(overrides, Mapping) else parse_flags(overrides):
        if name == "options":
            for option, value in flatten(_json_object(text), "options."):
                _set(config, option, value)
        else:
            _set(config, name, _option_from_flag(config, name, text) if name.startswith("options.") else text)
    check_values(freeze(config))
    return config


def changed(config: AnyConfig, overrides: Overrides = ()) -> Config:
    """Returns a checked and frozen copy of `config`, after `overrides`."""
    return freeze(make_config(config.to_dict(), overrides))


def _set(config: ConfigDict, name: str, value: Any) -> None:
    if name.startswith("options."):
        return _set_option(config, name, value)
    if name not in SPECS:
        raise UserError(f"there is no config field {name!r}{_nearest(name, SPECS)}")
    is_part = SPECS[name].parts is not None and not isinstance(value, os.PathLike | int | float | None)
    config.update_from_flattened_dict({name: value if is_part else _convert(name, value, type(SPECS[name].default))})


def _set_option(config: ConfigDict, name: str, value: Any) -> None:
    *path, last = name.split(".")
    for section in path:
        if section not in config:
            config[section] = {}
        if not isinstance(config := config[section], ConfigDict):
            raise UserError(f"cannot set config.{name}: {section} is a value, and holds no others")
    if type(config.get(last)) is float and type(value) is int:
        value = float(value)
    with config.ignore_type():
        config[last] = value.item() if isinstance(value, np.generic) else value


def _option_from_flag(config: ConfigDict, name: str, text: str) -> Any:
    """The text takes the type that the option has. A mistyped name would train the wrong ablation, so it is refused."""
    defined = dict(flatten(config.options.to_dict(), "options."))
    if name not in defined:
        raise UserError(
            f"the config defines no option {name!r}{_nearest(name, defined) or '.'} "
            """To define one, set it in the config's file, or pass --config.options='{"NAME": VALUE}'"""
        )
    if (kind := type(defined[name])) in (bool, str, float):
        return _convert(name, text, kind)
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
    return text


def _json_object(text: str) -> dict[str, Any]:
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(options := json.loads(text), dict):
            return options
    raise UserError(f"""--config.options must be a JSON object, such as '{{"bonus": 0.1}}', not {text!r:.100}""")


def _nearest(name: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(name, list(known), n=1)
    return f"; did you mean {close[0]!r}?" if close else ""


def parse_flags(flags: Sequence[str]) -> Iterator[tuple[str, str]]:
    for flag in flags:
        name, equals, value = flag.partition("=")
        if not name.startswith("--config.") or not equals:
            raise UserError(f"cannot read the argument {name!r}: config fields are set as --config.NAME=VALUE")
        yield name.removeprefix("--config."), value


def _convert(name: str, value: Any, kind: type) -> Any:
    if kind is type(None):  # a flag that may be left open
        return None if str(value).lower() in ("auto", "none") else _convert(name, value, bool)
    try:
        if kind is bool:
            return {"true": True, "1": True, "false": False, "0": False}[str(value).lower()]
        return kind(str(value))
    except (KeyError, ValueError):
        wanted = {bool: "true or false", int: "a whole number", float: "a number"}[kind]
        raise UserError(f"config.{name} must be {wanted}, not {value!r}") from None
