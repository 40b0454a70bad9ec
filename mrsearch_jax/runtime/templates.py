"""Prompts with placeholders, such as {question}. Other braces are plain text, and {{name}} stands for {name}."""

import re
from collections.abc import Collection

from mrsearch_jax.errors import UserError

_PLACEHOLDER = re.compile(r"\{(\{[^\W\d]\w*\})\}|\{([^\W\d]\w*)\}")


def fill(template: str, /, **values: object) -> str:
    """Braces in the values stay as they are."""
    check_placeholders(f"the prompt {template!r:.80}", template, values)
    return _PLACEHOLDER.sub(lambda match: match[1] or str(values[match[2]]), template)


def check_placeholders(place: str, template: str, known: Collection[str]) -> None:
    for _, name in _PLACEHOLDER.findall(template):
        if name and name not in known:
            listed = ", ".join(f"{{{each}}}" for each in known)
            raise UserError(
                f"{place} has the unknown placeholder {{{name}}}; it takes {listed}. "
                f"To keep the braces, write {{{{{name}}}}}"
            )


def escape_unknown(template: str, known: Collection[str]) -> str:
    return _PLACEHOLDER.sub(lambda match: match[0] if match[1] or match[2] in known else f"{{{match[0]}}}", template)
