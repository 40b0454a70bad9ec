"""What the model is shown of the results of a real MCP server, through examples/mcp_tools.py."""

import json
import threading
import time
from pathlib import Path

import uvicorn
from mcp.server import MCPServer
from mcp.types import CallToolResult, EmbeddedResource, TextContent, TextResourceContents
from servers import free_ports

from mrsearch_jax import load_config
from mrsearch_jax.agents.chat import Chat
from mrsearch_jax.agents.player import scripted
from mrsearch_jax.data import Question
from mrsearch_jax.engine.requests import Call
from mrsearch_jax.pretrained.tiny import tiny_card
from mrsearch_jax.tasks import make_task

EXAMPLE = Path(__file__).parents[2] / "examples" / "mcp_tools.py"
ROWS = {"rows": [{"town": "Kelmouth", "river": "Tarn"}]}


def ledger():
    server = MCPServer("ledger")

    @server.tool(name="ledger.summary")
    def summary() -> CallToolResult:
        return CallToolResult(content=[TextContent(type="text", text="One row.")], structured_content=ROWS)

    @server.tool()
    def towns() -> list[str]:
        return ["Kelmouth", "Iskham"]

    @server.tool()
    def page() -> CallToolResult:
        resource = TextResourceContents(uri="ledger://1", text="Page one.")
        return CallToolResult(content=[EmbeddedResource(type="resource", resource=resource)])

    return server


def test_structured_content_is_shown_once_and_a_name_may_have_a_dot(monkeypatch):
    (port,) = free_ports(1)
    server = uvicorn.Server(uvicorn.Config(ledger().streamable_http_app(), "127.0.0.1", port, log_level="error"))
    threading.Thread(target=server.run, daemon=True).start()
    while not server.started:
        time.sleep(0.02)
    monkeypatch.setenv("MCP_URL", f"http://127.0.0.1:{port}/mcp")
    try:
        spec = make_task(load_config(EXAMPLE, {"episodes": 1})).rollout_spec(Chat(tiny_card([]).tokenizer), "training")
        turns = [*(f'<tool_call>{{"name": "{name}"}}</tool_call>' for name in spec.tools), "<answer>Tarn</answer>"]
        played = scripted(spec, Question("q", "?", ()), lambda _, asked: Call.of(asked, spec.chat.encode(turns.pop(0))))
    finally:
        server.should_exit = True
    assert {call.action: call.observation for call in played.turns()} == {
        "ledger_summary": f"One row.\n{json.dumps(ROWS)}",
        "towns": "Kelmouth\nIskham",
        "page": "Page one.",
        "answer": "",
    }
