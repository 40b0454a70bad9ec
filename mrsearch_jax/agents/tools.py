"""Tools, as their authors write them."""

import functools
import inspect
import json
import typing
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from mrsearch_jax.agents.trajectory import Trajectory
from mrsearch_jax.data.types import Question
from mrsearch_jax.search.base import Hit, Retriever

Reply = str | Sequence[Hit]


@dataclass(frozen=True)
class Tool:
    """A tool that takes one string, which the model writes as <name>argument</name>.

    `function` takes a list of such strings, and returns a reply to each: text, or a list of `Hit`s. If it has a
    parameter named `rollouts`, it also gets a `RolloutView` for each.
    """

    name: str
    description: str
    function: Callable[..., Any]


@dataclass(frozen=True)
class JsonTool(Tool):
    """A tool whose arguments have names. `function` takes those of one call as keywords, and returns its reply.

    If it has a parameter named `rollout`, it also gets a `RolloutView`.
    """

    parameters: Mapping[str, Any]  # a JSON schema

    @staticmethod
    def of(function: Callable[..., Reply]) -> "JsonTool":
        """Returns a tool with the function's name and docstring, and a schema that is made from its signature."""
        schema = _arguments_model(function).model_json_schema()
        for part in (schema, *schema["properties"].values()):
            part.pop("title", None)  # it would only repeat the name, in every prompt
        return _TypedTool(function.__name__, inspect.getdoc(function) or "", function, schema)

    def keywords(self, argument: str) -> dict[str, Any] | str:
        """Returns the JSON object in `argument` if it fits the schema, and otherwise an error for the model to read."""
        import jsonschema

        properties = self.parameters.get("properties", {})
        given = self.parse(argument)
        unknown = [name for name in given if name not in properties]
        if unknown:
            return f"Error: {self.name} has no argument {unknown[0]!r:.50}."
        error = jsonschema.exceptions.best_match(self._errors(given))
        if error:
            return f"Error: {error.message[:200]}."
        integers = [name for name in given if properties[name].get("type") == "integer"]
        return given | {name: int(given[name]) for name in integers}  # the schema accepts 2.0 as an integer

    def allows(self, name: str, value: Any) -> bool:
        """Returns whether the schema allows this value for one argument."""
        from referencing.exceptions import Unresolvable

        try:
            return not any(error.path for error in self._errors({name: value}))
        except Unresolvable:  # `keywords` reports that, as a failure of the tool
            return False

    def _errors(self, given: Mapping[str, Any]) -> Iterator[Any]:
        import jsonschema
        import referencing

        # With an empty registry, a schema's references are never fetched.
        return jsonschema.Draft202012Validator(self.parameters, registry=referencing.Registry()).iter_errors(given)

    def parse(self, argument: str) -> dict[str, Any]:
        """Returns the JSON object in `argument`. Anything else is taken as the value of the tool's first parameter."""
        try:
            value = json.loads(argument)
        except (ValueError, RecursionError):
            value = argument
        if isinstance(value, dict):
            return value
        properties = self.parameters.get("properties", {})
        first = next(iter(self.parameters.get("required") or properties), None)
        if not first:
            return {}
        takes_text = properties.get(first, {}).get("type") == "string"
        return {first: argument if takes_text else value}

    def call(self, keywords: Mapping[str, Any], extras: Mapping[str, Any]) -> Any:
        """Calls the function with the model's `keywords`, and with `extras` that the model does not choose."""
        return self.function(**{**keywords, **extras})


class _TypedTool(JsonTool):
    """A tool made from a signature. Each argument arrives as its annotated type, such as an enum or a dataclass."""

    def call(self, keywords: Mapping[str, Any], extras: Mapping[str, Any]) -> Any:
        import pydantic

        try:
            typed = _arguments_model(self.function).model_validate(keywords)
        except pydantic.ValidationError as error:  # a schema cannot say everything, such as which dates exist
            first = error.errors()[0]
            return f"Error: {first['loc'][0]}: {first['msg'][:200]}."
        return super().call({name: getattr(typed, name) for name in typed.model_fields_set}, extras)


@functools.lru_cache(maxsize=256)
def _arguments_model(function: Callable[..., Any]) -> Any:
    """Returns a pydantic model of the function's parameters. One without an annotation is a string."""
    import pydantic

    hints = typing.get_type_hints(function, include_extras=True)
    fields: dict[str, Any] = {}
    for name, parameter in inspect.signature(function).parameters.items():
        if name != "rollout" and parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            default = ... if parameter.default is parameter.empty else parameter.default
            fields[name] = (hints.get(name, str), default)
    return pydantic.create_model("Arguments", **fields)


@dataclass(frozen=True)
class RolloutView:
    """What a tool may see of the rollout that called it. The question has the gold answers: do not show them."""

    question: Question
    trajectory: Trajectory  # as far as it has been played
    state: dict[str, Any]  # belongs to this tool and this rollout. Each branch gets a copy
    options: Any  # `config.options`
    retriever: Retriever | None
    found: Mapping[str, Hit]  # by id, the passages that the rollout has been shown, at their full length


def schema_of(tool: Tool) -> dict[str, Any]:
    """Returns the tool's description in the form that chat templates and hosted models take."""
    if isinstance(tool, JsonTool):
        parameters = dict(tool.parameters)
    else:
        name = "query" if tool.name == "search" else "input"
        parameters = {"type": "object", "properties": {name: {"type": "string"}}, "required": [name]}
    function = {"name": tool.name, "description": tool.description, "parameters": parameters}
    return {"type": "function", "function": function}


def usage_of(tool: Tool) -> str:
    """Returns the tool's line in the prompt of a model that calls it by its tag."""
    if not isinstance(tool, JsonTool):
        return tool.description
    properties = tool.parameters.get("properties", {})
    example = ", ".join(f'"{name}": {schema.get("type", "...")}' for name, schema in properties.items())
    return f"{tool.description} Write <{tool.name}>{{{example}}}</{tool.name}>."
