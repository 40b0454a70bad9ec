"""Chat messages, in OpenAI's layout or ShareGPT's."""

from typing import Any

from mrsearch_jax.data.fields import BadRecord, as_text

_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "developer": "system", "observation": "tool"}


def read_messages(messages: Any) -> list[tuple[str, str]]:
    """Each as (role, text). The roles are "system", "user", "assistant" and "tool"."""
    if not (isinstance(messages, list) and all(isinstance(message, dict) for message in messages)):
        raise BadRecord("the messages must be a list of objects, each with a role and content")
    pairs = []
    for message in messages:
        role = as_text(message.get("role", message.get("from")), "role").lower()
        if (role := _ROLES.get(role, role)) not in ("system", "user", "assistant", "tool"):
            raise BadRecord(f"a message's role must be system, user, assistant or tool, not {role!r:.50}")
        if message.get("tool_calls"):
            raise BadRecord("a message has tool_calls: write a call as text, such as <search>QUERY</search>")
        pairs.append((role, message_text(message.get("content", message.get("value")))))
    return pairs


def message_text(content: Any) -> str:
    if not isinstance(content, list):
        return as_text(content, "content of a message")
    if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
        raise BadRecord("every part of a message must be text")
    return "\n".join(as_text(part["text"], "text") for part in content)
