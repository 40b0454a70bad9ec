"""How a config is found and overridden."""

import difflib
import re
import runpy
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from mrsearch_jax.config.fields import check_values, default_config, flatten
from mrsearch_jax.config.variants import apply_variant
from mrsearch_jax.errors import UserError
from mrsearch_jax.paths import expand_home


def load_config(name_or_path: str, overrides: Sequence[str] = ()) -> ConfigDict:
    """A shipped config or a Python file with `get_config()`, after flags like `--config.gamma=0.5`.

    Either may be followed by a variant, as in "demo:search_r1". Flags come after that.
    """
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
        fields = runpy.run_path(str(path))["get_config"]().to_dict()
    except Exception as error:
        raise UserError(
            f"{path} must be Python that defines get_config(), returning a ConfigDict: {type(error).__name__}: {error}"
        ) from error
    return make_config(fields, overrides)


def make_config(fields: Mapping[str, Any], overrides: Sequence[str] = ()) -> ConfigDict:
    """The defaults, then `fields`, then flags. Fields that an older release did not save thus get their defaults."""
    config = default_config()
    defaults = dict(flatten(config.to_dict()))
    for name, value in [*flatten(fields), *parse_flags(overrides)]:
        if name not in defaults:
            close = difflib.get_close_matches(name, defaults, n=1)
            raise UserError(f"there is no config field {name!r}" + (f"; did you mean {close[0]!r}?" if close else ""))
        config.update_from_flattened_dict({name: _convert(name, value, type(defaults[name]))})
    check_values(config)
    return config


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
