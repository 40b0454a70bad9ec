"""A config as a run stores it, and as it is read back."""

import json
import re
from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from mrsearch_jax.agents.prompts import Prompts
from mrsearch_jax.config import resolver
from mrsearch_jax.config.fields import SPECS, AnyConfig, Config, flatten, is_own_retriever, is_traces, listed
from mrsearch_jax.config.loading import Overrides, changed, make_config
from mrsearch_jax.data.layouts import absolute_source
from mrsearch_jax.envs.options import EnvOptions
from mrsearch_jax.runtime.paths import expand_home
from mrsearch_jax.runtime.redaction import with_secrets
from mrsearch_jax.runtime.templates import escape_unknown

TINY = "tiny"


def with_absolute_paths(config: AnyConfig) -> Config:
    """Returns a checked and frozen copy, which means the same from any folder."""
    config = changed(config)
    values: dict[str, Any] = {}
    for name, spec in SPECS.items():
        if spec.file or spec.parts is not None:
            items = [_absolute(name, item) for item in (listed(config[name]) if spec.several else [config[name]])]
            if all(isinstance(item, str) for item in items):
                values[name] = ",".join(items)
            else:
                values[name] = items if spec.several else items[0]
    return config.with_values(values)


def is_code(name: str, value: Any) -> bool:
    """Returns whether `value`, in the field `name`, is a part of the user's, and not a built-in one or a file."""
    spec = SPECS[name]
    if spec.parts is None or (spec.file and is_traces(value)):
        return False
    return is_own_retriever(value) if name == "search" else not isinstance(value, str) or value not in spec.parts


def users_parts(config: AnyConfig) -> list[tuple[str, Any]]:
    """Returns the field, and the import path or the object, of each part of the user's that the config names."""
    values = ((name, listed(config[name]) if spec.several else [config[name]]) for name, spec in SPECS.items())
    return [(name, item) for name, items in values for item in items if is_code(name, item)]


def _absolute(name: str, value: Any) -> Any:
    if is_code(name, value):
        return resolver.absolute(value) if isinstance(value, str) else value
    if not SPECS[name].file or value in ("", TINY, *(SPECS[name].parts or ())) or value.startswith("world:"):
        return value
    if name.startswith("data."):
        return absolute_source(value)
    path = expand_home(value)
    is_index = name == "search" and "://" not in value  # it may be built only now
    is_best = path.parts[-2:] == ("checkpoints", "best") and path.parent.exists()
    return str(path.absolute()) if path.exists() or is_index or is_best else value


def is_plain(value: Any) -> bool:
    """Returns whether JSON can hold the value of an option."""
    if isinstance(value, list | tuple | Mapping):
        return all(map(is_plain, value.values() if isinstance(value, Mapping) else value))
    return isinstance(value, str | int | float | None)


def as_json(config: AnyConfig) -> dict[str, Any]:
    """Returns nested dicts. A part is replaced by its name, and an object among the options by that of its type."""

    def name_of(part: Any) -> str:
        return part if isinstance(part, str) else resolver.saved_name(part)

    def plain(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [plain(item) for item in value]
        if isinstance(value, Mapping):
            return {str(key): plain(item) for key, item in value.items()}
        return value if is_plain(value) else f"{resolver.OBJECT}:{type(value).__name__}"

    names = {
        name: ",".join(map(name_of, listed(config[name]) if spec.several else [config[name]]))
        for name, spec in SPECS.items()
        if spec.parts is not None
    }
    return plain(make_config(config.to_dict(), names).to_dict())


def lost_option(config: AnyConfig) -> str | None:
    """Returns the name of an option of which `as_json` could keep only the type, if there is one."""
    options = flatten(config.options.to_dict(), "options.")
    return next((name for name, value in options if f"'{resolver.OBJECT}:" in repr(value)), None)


def from_json(saved: Mapping[str, Any], overrides: Overrides = ()) -> ConfigDict:
    """Returns a stored config, after `overrides`. Fields that its release did not have get their defaults."""
    fields = dict(flatten(with_secrets(saved)))
    if fields.get("engine.cache_kernel") == "two_cores":  # format 2 could name this form of the paged kernel
        fields["engine.cache_kernel"] = "paged"
    for field, text in fields.items():
        section, _, name = field.partition(".")
        if section == "options" and "file" not in saved:  # up to format 4, a digest followed an object's type
            fields[field] = json.loads(re.sub(r'"(\w+) [0-9a-f]{16}"', rf'"{resolver.OBJECT}:\1"', json.dumps(text)))
        # In format 1 an unknown placeholder was plain text, and so it stays.
        if section == "prompts" or field.startswith("env.prompt_"):
            fields[field] = escape_unknown(str(text), (EnvOptions if section == "env" else Prompts).placeholders(name))
    return make_config(fields, overrides)
