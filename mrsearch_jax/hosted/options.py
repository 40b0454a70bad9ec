"""How a hosted model is named, and the config's `hosted` and `judge` sections."""

import re
from dataclasses import dataclass
from typing import NamedTuple
from urllib.parse import urlsplit

from mrsearch_jax.errors import UserError

DEFAULT_KEY = "OPENAI_API_KEY"


@dataclass(frozen=True)
class HostedOptions:
    """For a hosted policy and for the judge. None of these changes a result."""

    key_variable: str = DEFAULT_KEY  # the environment variable that holds the key
    judge_key_variable: str = DEFAULT_KEY
    concurrency: int = 16  # requests at once, to each endpoint
    timeout: float = 120.0  # seconds for one try
    retries: int = 12  # the client's waits then add up to about a minute, over which most rate limits count

    def __post_init__(self) -> None:
        for name in ("key_variable", "judge_key_variable"):
            if not re.fullmatch("[A-Z_][A-Z0-9_]*", getattr(self, name)):  # not shown: it may be the key itself
                raise UserError(f"config.hosted.{name} must be the name of an environment variable, in capitals")
        if not 1 <= self.concurrency <= 1000:
            raise UserError(f"config.hosted.concurrency must be between 1 and 1000, not {self.concurrency}")
        if self.timeout <= 0:
            raise UserError(f"config.hosted.timeout must be above 0, not {self.timeout}")


@dataclass(frozen=True)
class JudgeOptions:
    model: str = ""  # http(s)://HOST/v1#NAME
    prompt: str = (  # what counts as right; the judge is told the form of its input and of its verdict besides
        "You grade answers to questions. An answer is correct if it means the same as one of the gold answers, "
        "whatever its spelling or wording. It is incorrect if it is vaguer, or offers several candidates."
    )
    max_tokens: int = 1024  # of a reply, any reasoning included

    def __post_init__(self) -> None:
        if self.model:
            parse_address(self.model, "config.judge.model")
        if self.max_tokens < 16:
            raise UserError(f"config.judge.max_tokens must be at least 16, not {self.max_tokens}")


class Address(NamedTuple):
    url: str
    name: str


def is_hosted(model: str) -> bool:
    return model.lstrip().lower().startswith(("http://", "https://"))


def parse_address(model: str, place: str = "the model") -> Address:
    """No error repeats `model`, which may hold a secret."""
    url, _, name = model.strip().partition("#")
    malformed = UserError(f"{place} must be http(s)://HOST/v1#NAME, where NAME is what that endpoint calls the model")
    if "@" in url or "?" in url:
        raise UserError(
            f"the URL of {place} may hold no credentials and no query, since it is saved with the results: "
            f"put the key in the environment variable {DEFAULT_KEY}"
        )
    try:
        parts = urlsplit(url)
        if not (is_hosted(url) and parts.hostname and parts.port != 0 and name and url.isprintable()):
            raise malformed
    except ValueError:
        raise malformed from None
    return Address(url.rstrip("/").removesuffix("/chat/completions"), name)
