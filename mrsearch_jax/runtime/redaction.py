"""Keeps API keys and passwords that a user has put in a config out of what a run stores and shows."""

import os
import re
from collections.abc import Callable, Mapping
from typing import Any

HIDDEN = "<hidden>"

# These match a name's last words, once it is written in snake case.
_SECRET_NAME = re.compile(r"(?:api_?|access_|secret_|private_)(?:key|token)s?$|(?:passw(?:or)?d|secret|credential)s?$")
_HEADER_NAME = re.compile(r"(?:^|_)(?:auth|authorization|cookie)$")
_AMBIGUOUS_NAME = re.compile(r"(?:^|_)(?:key|token)s?$")  # hf_token, but also stop_token and answer_key
_RANDOM_TEXT = re.compile(r"(?=.*[A-Z\d])[\w.~+/=:-]{16,}", re.ASCII)

# Secrets that their own form gives away, under any name.
_WELL_KNOWN_KEY = re.compile(r"\b(?:(?:sk|tvly)-|(?:hf|ghp|gsk|jina)_|AIza|Bearer )(?=[\w.-]*[A-Z\d])[\w.-]{20,}")
_URL_CREDENTIALS = re.compile(r"(?<=://)[^/@\s]+(?=@)")
_ASSIGNMENT = re.compile(r"(?<![\w-])(?P<name>[\w-]+)\s*=\s*(?P<value>[^,;&#\s]+)")  # in a URL, or in env.options

_REFERENCE = re.compile(r"<secret from \$(\w+)>")
_SHORTEST_SECRET = 8  # in the environment. A shorter value may turn up in a config by chance


def redacted(value: Any) -> Any:
    """Returns a config or other JSON with HIDDEN in place of each secret, for showing to other people."""
    secrets = _secret_variables()
    return _map_text(value, lambda text, names: _redact_text(_referring_to(secrets, text), names))


def with_references(config: Any) -> Any:
    """Returns a config for saving. In its options, a secret from the environment is replaced by its variable's name."""
    secrets = _secret_variables()
    return _map_text(config, lambda text, names: _referring_to(secrets, text) if _is_option(names) else text)


def with_secrets(config: Any) -> Any:
    """Undoes `with_references`. A reference to a variable that is not set stays, for `missing_variable` to find."""
    secrets = _secret_variables()

    def restore(text: str, names: tuple[str, ...]) -> str:
        return _REFERENCE.sub(lambda found: secrets.get(found[1], found[0]), text) if _is_option(names) else text

    return _map_text(config, restore)


def missing_variable(config: Any) -> str | None:
    """Returns the name of an environment variable that `with_secrets` needed and did not find, if there is one."""
    found = _REFERENCE.search(repr(config))
    return found[1] if found else None


def _is_option(names: tuple[str, ...]) -> bool:
    return names[:1] == ("options",) or names == ("env", "options")


def _referring_to(secrets: Mapping[str, str], text: str) -> str:
    for variable in sorted(secrets, key=lambda name: (-len(secrets[name]), name)):  # one may be part of another
        text = text.replace(secrets[variable], f"<secret from ${variable}>")
    return text


def _is_secret(name: str, text: str) -> bool:
    """Returns whether `text`, as the value of a setting or a variable called `name`, is likely to be a secret."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|\W", "_", name).lower()
    if _SECRET_NAME.search(words) or _HEADER_NAME.search(words):
        return bool(text)
    return bool(_AMBIGUOUS_NAME.search(words) and _RANDOM_TEXT.fullmatch(text))


def _secret_variables() -> dict[str, str]:
    values = {name: value.strip() for name, value in os.environ.items()}
    return {name: value for name, value in values.items() if len(value) >= _SHORTEST_SECRET and _is_secret(name, value)}


def _redact_text(text: str, names: tuple[str, ...]) -> str:
    if any(_is_secret(name, text) for name in names):
        return HIDDEN

    def redact_assignment(found: re.Match[str]) -> str:
        return f"{found['name']}={HIDDEN}" if _is_secret(found["name"], found["value"].strip("'\"")) else found[0]

    for pattern in (_REFERENCE, _WELL_KNOWN_KEY, _URL_CREDENTIALS):
        text = pattern.sub(HIDDEN, text)
    return _ASSIGNMENT.sub(redact_assignment, text)


def _map_text(value: Any, change: Callable[[str, tuple[str, ...]], str], names: tuple[str, ...] = ()) -> Any:
    """Returns a copy with `change(text, names)` in place of each text, where `names` are the keys that lead to it."""
    if isinstance(value, Mapping):
        return {key: _map_text(item, change, (*names, str(key))) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_map_text(item, change, names) for item in value]
    return change(value, names) if isinstance(value, str) else value
