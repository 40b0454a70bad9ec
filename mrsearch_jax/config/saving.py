"""A config as a run stores it, and as it is read back."""

from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from mrsearch_jax.agents.prompts import Prompts
from mrsearch_jax.config import resolver
from mrsearch_jax.config.fields import SEAMS, flatten, is_own_retriever, is_traces, listed
from mrsearch_jax.config.fingerprint import code_digest
from mrsearch_jax.config.loading import Overrides, make_config
from mrsearch_jax.data.layouts import absolute_source
from mrsearch_jax.envs.options import EnvOptions
from mrsearch_jax.runtime.paths import expand_home
from mrsearch_jax.runtime.templates import escape_unknown

TINY = "tiny"
_FILES = (
    *("model", "reference_model", "env.catalogue", "env.attributes"),
    *("search_options.ca_file", "search_options.encoder"),
)


def with_absolute_paths(config: ConfigDict) -> ConfigDict:
    """A checked copy, which means the same from any folder."""

    def absolute(name: str) -> str:
        path = expand_home(name)
        exists = path.exists() or (path.parts[-2:] == ("checkpoints", "best") and path.parent.exists())
        return str(path.absolute()) if name and name != TINY and exists else name

    def source(name: str) -> str:
        return absolute_source(name) if name and not name.startswith("world:") else name

    def part(spec: Any) -> Any:
        return resolver.absolute(spec) if isinstance(spec, str) else spec

    changes = {field: absolute(config[field]) for field in _FILES} | {field: part(config[field]) for field in SEAMS}
    for field in ("data.train", "data.eval"):
        changes[field] = ",".join(map(source, listed(config[field])))
    changes["data.corpus"] = source(config.data.corpus)
    if is_traces(config.warm_start.teacher):
        changes["warm_start.teacher"] = absolute(config.warm_start.teacher)
    tools = [part(spec) for spec in listed(config.agent.tools)]
    changes["agent.tools"] = ",".join(tools) if all(isinstance(spec, str) for spec in tools) else tools
    if not is_own_retriever(config.search) and config.search and "://" not in config.search:
        changes["search"] = str(expand_home(config.search).absolute())
    return make_config(config.to_dict(), changes)


def as_json(config: ConfigDict) -> dict[str, Any]:
    """Nested. Objects are replaced by their names."""

    def name(spec: Any) -> str:
        return spec if isinstance(spec, str) else resolver.saved_name(spec)

    def plain(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [plain(item) for item in value]
        if isinstance(value, Mapping):
            return {str(key): plain(item) for key, item in value.items()}
        simple = isinstance(value, str | int | float | None)
        return value if simple else f"{type(value).__name__} {code_digest(value, contents=True)}"

    names = {field: name(config[field]) for field in SEAMS if field != "agent.tools"}
    names["agent.tools"] = ",".join(map(name, listed(config.agent.tools)))
    return plain(make_config(config.to_dict(), names).to_dict())


def from_json(saved: Mapping[str, Any], overrides: Overrides = ()) -> ConfigDict:
    """In a run from before placeholders were checked, an unknown one was plain text, and so it stays."""
    fields = dict(flatten(saved))
    for field, text in fields.items():
        section, _, name = field.partition(".")
        if section == "prompts" or field.startswith("env.prompt_"):
            fields[field] = escape_unknown(str(text), (EnvOptions if section == "env" else Prompts).placeholders(name))
    return make_config(fields, overrides)
