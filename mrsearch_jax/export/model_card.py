"""An export's model card: what somebody without the run needs in order to use the model as it was trained."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from mrsearch_jax.agents.prompts import Prompts
from mrsearch_jax.config.fields import SPECS, flatten, listed
from mrsearch_jax.config.resolver import is_inline
from mrsearch_jax.config.saving import is_code
from mrsearch_jax.schema import RESULTS
from mrsearch_jax.workdir.formats import Row, is_evaluated

_SEARCH = """\
1. Send `question` as the first user message, with the question in place of `{{question}}`.
2. Let the model write up to {turn_tokens} tokens, until a stop string. Keep the stop string in the text.
3. After `<search>QUERY</search>`, write each of the best {top_k} passages as `passage` and a newline. Put them into
   `observation`, shortened so that it has at most {observation_tokens} tokens. Add that **to the assistant's own
   message**, and let the model go on. After a turn with neither a search nor an answer, add `invalid` there.
4. `<answer>ANSWER</answer>` ends the episode, and so does the end of turn {max_turns}.
5. Send `reflection` as a user message to begin the next episode. Training had {episodes} for each question, and the
   last answer counts.

The `agent` section of the config below says what a later episode sees, and whether `review`, `right` and `wrong`
are used."""
_NATIVE = """\
1. Send `question` as the first user message, with the question in place of `{{question}}`, and the schemas of the
   tools ({tools}) as `tools`.
2. Let the model write up to {turn_tokens} tokens. Answer each of its `tool_calls` with a message in the tool role,
   of at most {observation_tokens} tokens. For `search`, that is each of the best {top_k} passages as `passage`, one
   to a line. After a turn with neither a call nor an answer, send `invalid` as a user message.
3. `<answer>ANSWER</answer>` ends the episode, and so does the end of turn {max_turns}.
4. Send `reflection` as a user message to begin the next episode. Training had {episodes} for each question, and the
   last answer counts."""
_SEARCH_RULES = {  # by the field of `agent` that turns each on
    "unseen_passages": "A search leaves out the passages that it has shown for this question, and takes the next best.",
    "snippet_tokens": "A search shortens each passage to {snippet_tokens} tokens.",
}
_TOOLS_IN_TAGS = """\
The model calls a tool by writing `<NAME>ARGUMENT</NAME>`, and the reply goes into `observation`, as a search's does.
The default `question` comes after a line for each tool but `search`: its description and, if its arguments have names,
`Write <NAME>{"ARGUMENT": TYPE}</NAME>.`"""
_GAME = """\
Every call is a new conversation of one user message: `prompt_play` for an action, which comes between `<action>` and
`</action>`, or `prompt_reflect` for a note after an episode. The other prompts are their parts. Training had up to
{episodes} episodes of {max_turns} turns, and {turn_tokens} tokens a turn."""
_VLLM = """\
vLLM ignores `do_sample` in `generation_config.json`, so send the sampling below with each request: a temperature of 0
is greedy. It also narrows float32 weights to 16 bits, which rounds small updates away, unless it is started with
`--dtype float32`."""
_UNNAMED = "custom"  # a part that the config's file makes, and that so has no name of its own


def readme(
    config: Mapping[str, Any],
    step: int,
    rows: Sequence[Row],
    stops: Sequence[str] | None,
    end_tokens: Sequence[str],
    hub_id: str,
    adapter_base: str,
    tool_schemas: Sequence[Mapping[str, Any]] | None = None,
) -> str:
    """Returns the card as Markdown. `stops` and `tool_schemas` are None if the run did not record them."""
    is_game = bool(config["env"]["name"])
    if tool_schemas is None:
        tool_names = [_part_name(tool) for tool in listed(config["agent"]["tools"])]
    else:
        tool_names = [schema["function"]["name"] for schema in tool_schemas]
    sampling = config["eval_sampling"]

    parts = [
        _front_matter(hub_id, is_adapter=bool(adapter_base)),
        f"# A {'game-playing' if is_game else 'search'} agent",
        f"This is {_code(hub_id) if hub_id else 'a model'} after step {step} of RL with mrsearch-jax.",
    ]
    if adapter_base:
        parts.append(f"It is a LoRA adapter, to be added to {_code(adapter_base)}.")
    parts += [
        "## Prompts",
        "Use the tokenizer's chat template, which writes the system prompt if there is one.",
        _instructions(config, tool_names),
        _json(_prompts(config)),
        *_tools_section(config, tool_schemas or []),
        "## Stop strings",
        "Pass `stop` with each request. The end tokens are already in `generation_config.json`.",
        _json({"stop": _built_in_stops(config) if stops is None else stops, "end_tokens": end_tokens}),
        "## Serving with vLLM",
        _VLLM,
        _json({"temperature": sampling["temperature"], "top_p": sampling["top_p"], "top_k": sampling["top_k"] or -1}),
        "## Scores",
        _scores(rows, step),
        "## Config",
        _json(_published(config, tool_names)),
    ]
    return "\n\n".join(parts) + "\n"


def _front_matter(hub_id: str, is_adapter: bool) -> str:
    fields = {"library_name": "peft" if is_adapter else "transformers", "pipeline_tag": "text-generation"}
    if hub_id:
        fields["base_model"] = hub_id
    lines = [f"{name}: {json.dumps(value)}" for name, value in fields.items()]
    return "\n".join(["---", *lines, "---"])


def _is_native(config: Mapping[str, Any]) -> bool:
    return config["agent"].get("calls") == "native"


def _instructions(config: Mapping[str, Any], tool_names: Sequence[str]) -> str:
    """Returns the steps by which the agent uses its prompts."""
    template = _GAME if config["env"]["name"] else _NATIVE if _is_native(config) else _SEARCH
    values = config["agent"] | {"episodes": config["episodes"], "tools": ", ".join(map(_code, tool_names))}
    paragraphs = [template.format(**values)]
    if not config["env"]["name"]:
        paragraphs += [rule.format(**values) for field, rule in _SEARCH_RULES.items() if config["agent"].get(field)]
    return "\n\n".join(paragraphs)


def _prompts(config: Mapping[str, Any]) -> dict[str, str]:
    if config["env"]["name"]:
        return {name: text for name, text in config["env"].items() if name.startswith("prompt_")}
    can_open = "open" in listed(config["agent"]["tools"])
    return Prompts().with_values(config["prompts"]).suited_to(_is_native(config), can_open).to_dict()


def _tools_section(config: Mapping[str, Any], schemas: Sequence[Mapping[str, Any]]) -> list[str]:
    """Returns the paragraphs on tools. There are none if the prompts say all that is needed."""
    if _is_native(config):
        explanation = []
    else:
        explanation = [_TOOLS_IN_TAGS]
        schemas = [schema for schema in schemas if schema["function"]["name"] != "search"]
    return ["## Tools", *explanation, _json(schemas)] if schemas else []


def _built_in_stops(config: Mapping[str, Any]) -> list[str]:
    """Returns the stop strings of a run that did not record them. Such a run has a built-in agent."""
    if config["env"]["name"]:
        return ["</action>", "</remark>"]
    return ["</search>", "</answer>", *(["</remark>"] if config["agent"]["separate_reflection"] else [])]


def _part_name(part: str) -> str:
    """Returns the name of a reward, a tool or the like, without the path of its file."""
    name = part.rpartition(":")[2]
    return _UNNAMED if is_inline(part) and "." in name else name


def _published(config: Mapping[str, Any], tool_names: Sequence[str]) -> dict[str, Any]:
    """Returns the settings that shaped the model, without any path, address, secret or option of the user's."""
    has_own_environment = is_code("env.name", config["env"]["name"])
    published: dict[str, Any] = {}
    for name, value in flatten(config):
        spec = SPECS.get(name)
        if not spec or not spec.affects & RESULTS or spec.file or spec.sensitive:
            continue
        if has_own_environment and name.startswith("env.") and isinstance(value, str):
            continue
        if name == "agent.tools":
            value = ",".join(tool_names)
        elif spec.parts is not None:
            value = ",".join(map(_part_name, listed(value)))
        section, _, field = name.rpartition(".")
        fields = published.setdefault(section, {}) if section else published
        fields[field] = value
    return published


def _scores(rows: Sequence[Row], step: int) -> str:
    """Returns a table of the first evaluation, and of the last one up to `step`."""
    evaluated = [row for row in rows if row["step"] <= step and is_evaluated(row)]
    if not evaluated:
        return "The run made no evaluation up to this step."
    first = evaluated[0]
    last = evaluated[-1]
    shown = [first] if first is last else [first, last]

    lines = [["Score", *(f"Step {row['step']}" for row in shown)], ["---"] * (len(shown) + 1)]
    for metric in last:
        if metric.startswith("eval/"):
            name = "/".join(metric.split("/")[1:][-2:])  # a data set may be named by its whole path
            figures = [f"{row[metric]:.3f}" if isinstance(row.get(metric), int | float) else "" for row in shown]
            lines.append([_code(name).replace("|", r"\|"), *figures])
    table = "\n".join(f"| {' | '.join(line)} |" for line in lines)
    note = "" if last["step"] == step else f" Step {step} itself was not evaluated."
    meaning = " `em` is exact match, or in a game the share won." if "eval/em" in last else ""
    return f"From the run's own evaluations.{meaning}{note}\n\n{table}"


def _json(value: Any) -> str:
    """Returns a code block. No line of JSON starts with a backtick, so no text can close it."""
    return f"```json\n{json.dumps(value, indent=2, ensure_ascii=False)}\n```"


def _code(text: str) -> str:
    """Returns `text` as inline code, between more backticks than it has in a row."""
    longest_run = max(map(len, re.findall("`+", text)), default=0)
    fence = "`" * (longest_run + 1)
    space = " " if longest_run else ""
    return fence + space + " ".join(text.splitlines()) + space + fence
