"""How a hosted model is named, and the config's `hosted` and `judge` sections."""

import re
from dataclasses import dataclass
from typing import NamedTuple
from urllib.parse import urlsplit

from mrsearch_jax.errors import UserError
from mrsearch_jax.schema import EVALUATION, SPEED, TRAINING, Section, field

DEFAULT_KEY = "OPENAI_API_KEY"


@dataclass(frozen=True)
class HostedOptions(Section):
    """How a hosted policy and the judge are reached. None of these changes a result."""

    key_variable: str = field(
        DEFAULT_KEY,
        "The variable that holds a hosted model's key. The default goes only to OpenAI, or to `OPENAI_BASE_URL`.",
        sensitive=True,
        affects=SPEED,
    )
    judge_key_variable: str = field(
        DEFAULT_KEY, "The environment variable that holds the judge's key.", sensitive=True, affects=SPEED
    )
    concurrency: int = field(16, "The most requests in flight to each endpoint.", ge=1, le=1000, affects=SPEED)
    timeout: float = field(120.0, "The seconds that one try may take.", ge=0.001, affects=SPEED)
    retries: int = field(
        12, "How often a request is tried again. The default waits about a minute in all.", affects=SPEED
    )

    def __post_init__(self) -> None:
        for name in ("key_variable", "judge_key_variable"):
            if not re.fullmatch("[A-Z_][A-Z0-9_]*", getattr(self, name)):  # not shown: it may be the key itself
                raise UserError(f"config.hosted.{name} must be the name of an environment variable, in capitals")


@dataclass(frozen=True)
class JudgeOptions(Section):
    """The hosted model that grades answers when the reward is `judge`."""

    model: str = field(
        "",
        "The judge, as http(s)://HOST/v1#NAME. Only NAME identifies it, so its address may change.",
        sensitive=True,
        affects=TRAINING | EVALUATION,
    )
    prompt: str = field(
        "You grade answers to questions. An answer is correct if it means the same as one of the gold answers, "
        "whatever its spelling or wording. It is incorrect if it is vaguer, or offers several candidates.",
        "What counts as correct. The judge is also told the form of its input and of its verdict.",
        affects=TRAINING | EVALUATION,
    )
    rubric: str = field(
        "",
        "The column of the questions that holds a rubric. A question without one is judged by its gold answers.",
        affects=TRAINING | EVALUATION,
    )
    rubric_prompt: str = field(
        "You grade answers to questions by a rubric. For each criterion, decide how far it holds of the answer, "
        "whether it describes a merit or a fault. Go by what the answer says, and not by its length or its confidence.",
        "How to apply a rubric. The judge is also told the criteria, and the form of its input and of its verdict.",
        affects=TRAINING | EVALUATION,
    )
    show_trajectory: bool = field(
        False, "Also show the judge the rollout's actions so far, with their replies.", affects=TRAINING | EVALUATION
    )
    max_tokens: int = field(1024, "The longest reply, any reasoning included.", ge=16, affects=SPEED)

    def __post_init__(self) -> None:
        if self.model:
            parse_address(self.model, "config.judge.model")


class Address(NamedTuple):
    url: str
    name: str


def is_hosted(model: str) -> bool:
    return model.lstrip().lower().startswith(("http://", "https://"))


def parse_address(model: str, place: str = "the model") -> Address:
    """Returns the URL and the name in `model`. No error repeats that text, which may hold a secret."""
    url, _, name = model.strip().partition("#")
    malformed = UserError(f"{place} must be http(s)://HOST/v1#NAME, where NAME is what that endpoint calls the model")
    if "@" in url or "?" in url:
        raise UserError(
            f"the URL of {place} may hold no credentials and no query, since it is saved with the results: "
            "put the key in an environment variable, and name that in config.hosted.key_variable"
        )
    try:
        parts = urlsplit(url)
        if not (is_hosted(url) and parts.hostname and parts.port != 0 and name and url.isprintable()):
            raise malformed
    except ValueError:
        raise malformed from None
    return Address(url.rstrip("/").removesuffix("/chat/completions"), name)
