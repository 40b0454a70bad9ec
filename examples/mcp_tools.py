"""The tools of an MCP server, through the official client: pip install mcp.

MCP_URL=http://127.0.0.1:8000/mcp mrsearch train --config=examples/mcp_tools.py --workdir=runs/mcp \
    --config.data.train=questions.jsonl
"""

import asyncio
import functools
import json
import os
import re
from concurrent.futures import ThreadPoolExecutor

from mcp import Client

from mrsearch_jax import JsonTool
from mrsearch_jax.config import default_config


def connect():
    return Client(os.environ["MCP_URL"])  # read here, so that no run stores a token in the URL


async def call(name, /, **arguments):
    """Returns a tool's result as text. An error that the server reports is text too, so the model sees it."""
    async with connect() as client:
        result = await client.call_tool(name, arguments)
    parts = [getattr(part, "resource", part) for part in result.content]
    lines = [getattr(part, "text", None) or str(getattr(part, "uri", "")) for part in parts]
    text = "\n".join(filter(None, lines))
    if not repeats(text, result.structured_content):
        text += "\n" + json.dumps(result.structured_content, ensure_ascii=False)
    return text.strip()


def repeats(text, content):
    """Returns whether `text` has every value of a structured result, as it does from most servers."""
    if isinstance(content, dict | list):
        return all(repeats(text, item) for item in (content.values() if isinstance(content, dict) else content))
    spellings = [str(content), json.dumps(content), json.dumps(content, ensure_ascii=False)]
    return content is None or any(re.search(rf"(?<!\w){re.escape(each)}(?!\w)", text) for each in spellings)


async def list_tools():
    async with connect() as client:
        page = await client.list_tools()
        tools = list(page.tools)
        while page.next_cursor:
            page = await client.list_tools(cursor=page.next_cursor)
            tools += page.tools
    return tools


def as_json_tool(tool):
    name = re.sub(r"[^A-Za-z0-9_-]", "_", tool.name)[:64]  # MCP allows dots and longer names, but hosted models do not
    return JsonTool(name, tool.description or "", functools.partial(call, tool.name), tool.input_schema)


def get_config():
    config = default_config()
    config.model = "Qwen/Qwen2.5-3B-Instruct"
    config.agent.update(calls="native", max_turns=6)
    with ThreadPoolExecutor(1) as thread:  # in a notebook, this thread runs an event loop already
        tools = thread.submit(asyncio.run, list_tools()).result()
    config.agent.tools = [as_json_tool(tool) for tool in tools]
    return config
