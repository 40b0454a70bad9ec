import json
import re

import pytest

from mrsearch_jax import JsonTool, load_config
from mrsearch_jax.agents.chat import Chat
from mrsearch_jax.config.saving import as_json
from mrsearch_jax.export.model_card import readme
from mrsearch_jax.pretrained.tiny import tiny_card
from mrsearch_jax.tasks import make_task

IDEA = """
from mrsearch_jax import JsonTool, load_config

def get_config():
    def web(query: str, api_key: str = "MADE-UP-KEY-123") -> str:
        "Searches the web."

    parameters = {"type": "object", "properties": {"month": {"type": "integer"}}}
    config = load_config("demo", {"agent.observation_tokens": 200, "options": {"api_key": "MADE-UP-KEY-123"}})
    config.agent.tools = ["search", JsonTool("days", "Counts a month's days.", lambda month: "30", parameters), web]
    config.reward = lambda prediction, golden_answers: 0.0
    return config
"""


@pytest.fixture(params=["tags", "native"])
def config(request, tmp_path):
    (tmp_path / "idea.py").write_text(IDEA)
    return load_config(tmp_path / "idea.py", {"agent.calls": request.param})


def test_the_card_has_each_tools_name_and_schema_and_no_key(config):
    schemas = make_task(config).rollout_spec(Chat(tiny_card([]).tokenizer), "training").tool_schemas
    card = readme(as_json(config), 0, [], [], [], "", "", schemas)
    _, tools, *_, published = map(json.loads, re.findall(r"^```json\n(.*?)^```$", card, re.M | re.S))
    own = {tool["function"]["name"]: tool["function"] for tool in tools}
    assert list(own) == ["search", "days", "web"][config.agent.calls == "tags" :]
    assert JsonTool(function=None, **own["days"]).parameters["properties"] == {"month": {"type": "integer"}}
    assert own["days"]["description"] == "Counts a month's days."
    assert (published["agent"]["tools"], published["reward"]) == ("search,days,web", "custom")
    assert "get_config" not in card and "MADE-UP" not in card


def test_the_card_of_a_run_that_recorded_no_schemas_invents_no_name(config):
    assert '"tools": "search,custom,custom"' in readme(as_json(config), 0, [], [], [], "", "")
