"""The client of one model behind a chat-completions route."""

import os
import re
import threading
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import tenacity

from mrsearch_jax.endpoints.options import DEFAULT_KEY, Address, HostedOptions
from mrsearch_jax.errors import Outage, UserError
from mrsearch_jax.runtime import progress

if TYPE_CHECKING:
    import httpx

Message = Mapping[str, Any]

_OPENAI = "https://api.openai.com/v1"
_ACCOUNT_HEADERS = {"OpenAI-Organization": "OPENAI_ORG_ID", "OpenAI-Project": "OPENAI_PROJECT_ID"}
_BACKOFF = tenacity.wait_exponential(0.5, max=8) + tenacity.wait_random(0, 0.25)
_LONGEST_WAIT_SECONDS = 60

# What endpoints say when they answer 400.
_OUT_OF_TOKENS = re.compile(r"limit was reached|context[ _](length|window|size)|prompt is too long", re.IGNORECASE)
_FILTERED = re.compile(r"content[ _](filter|policy|management)|invalid_prompt|data_inspection", re.IGNORECASE)
_UNSUPPORTED = re.compile(
    r"unsupported|not support|deprecated|not allowed|not permitted|unrecognized|unknown|cannot both|only \S+ is",
    re.IGNORECASE,
)
_TEMPLATE_SETTINGS = "chat_template_kwargs"
_DISPENSABLE = (_TEMPLATE_SETTINGS, "top_k", "top_p", "temperature", "max_tokens")  # the least standard come first

# Providers such as DeepSeek, Kimi, Gemini and OpenRouter refuse a conversation whose turns come back without these.
_HIDDEN_IN_MESSAGE = ("reasoning_content", "reasoning", "reasoning_details", "extra_content")
_HIDDEN_IN_CALL = ("id", "extra_content")


class Reply(NamedTuple):
    text: str  # without any reasoning that the endpoint gives apart; empty after a refusal
    cut: bool  # it reached a limit of tokens
    tokens: int = 0  # this and `prompt_tokens` are 0 if the endpoint does not say
    prompt_tokens: int = 0
    calls: Sequence[Mapping[str, Any]] = ()  # the functions that it calls, each with its name and arguments
    hidden: Mapping[str, Any] | None = None  # the message's hidden fields, and under "tool_calls" those of each call


class _Busy(Outage):
    """A failure that may pass."""

    retry_after = ""


class Endpoint:
    def __init__(self, address: Address, key_variable: str, options: HostedOptions) -> None:
        import httpx  # it is slow to import, and most runs have no need of it

        self.label = "#".join(address)
        self._name = address.name
        self._retries = options.retries
        self._concurrency = threading.Semaphore(options.concurrency)
        self._refused: set[str] = set()  # the parameters that this endpoint does not take
        self._takes_template_settings = False

        # OpenAI's key goes only to OpenAI, or to the address that the user has set beside it.
        is_openai = address.url == (os.environ.get("OPENAI_BASE_URL") or _OPENAI).rstrip("/")
        self._key_variable = key_variable if is_openai or key_variable != DEFAULT_KEY else ""
        self._key = os.environ.get(self._key_variable, "").strip()
        if not self._key and key_variable != DEFAULT_KEY:
            raise UserError(f"the environment variable {key_variable} is not set: it must hold the key to {self.label}")
        if not (self._key.isascii() and self._key.isprintable()):
            raise UserError(f"the key in {key_variable} has a line break or a character outside ASCII: copy it again")

        headers = {"Authorization": f"Bearer {self._key or 'none'}"}
        for header, variable in _ACCOUNT_HEADERS.items():
            if is_openai and variable in os.environ:
                headers[header] = os.environ[variable]
        limits = httpx.Limits(max_connections=None)
        self._client = httpx.Client(base_url=address.url, headers=headers, timeout=options.timeout, limits=limits)

    def complete(self, messages: Sequence[Message], **parameters: Any) -> Reply:
        """Returns the model's next message, leaving out any parameter that it refuses. Any thread may call this."""
        left_out = set(self._refused)
        while True:
            sent = {name: value for name, value in parameters.items() if name not in left_out}
            if "max_tokens" in left_out:
                sent["max_completion_tokens"] = parameters["max_tokens"]
            response = self._post_with_retries({"model": self._name, "messages": messages, **sent})
            if response.is_success:
                self._takes_template_settings |= _TEMPLATE_SETTINGS in sent
                self._remember_refused(left_out)
                return self._read(response)
            if response.status_code not in (400, 422):
                break
            is_cut = bool(_OUT_OF_TOKENS.search(response.text))
            if is_cut or _FILTERED.search(response.text):  # these concern this request alone
                return Reply("", is_cut)
            refused = self._refused_parameter(response.text, sent)
            if not refused:
                break
            left_out.add(refused)
        raise UserError(self._describe(response) + self._hint(response.status_code))

    def _refused_parameter(self, complaint: str, sent: Mapping[str, Any]) -> str | None:
        """Returns the parameter to leave out after this complaint, if there is one."""
        named = [name for name in _DISPENSABLE if name in sent and name in complaint]
        if named and _UNSUPPORTED.search(complaint):
            return named[0]
        # Many endpoints do not know this one, which every request has, and they say so in any words.
        return _TEMPLATE_SETTINGS if _TEMPLATE_SETTINGS in sent and not self._takes_template_settings else None

    def _remember_refused(self, names: set[str]) -> None:
        new = names - self._refused
        self._refused |= new
        for name in sorted(new - {"max_tokens"}):
            effect = "config.chat.thinking has no effect" if name == _TEMPLATE_SETTINGS else "it samples in its own way"
            progress.warn(f"{self.label} takes no {name}, so {effect}")

    def _post_with_retries(self, request: dict[str, Any]) -> "httpx.Response":
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(_Busy),
            stop=tenacity.stop_after_attempt(self._retries + 1),
            wait=_seconds_to_wait,
            reraise=True,
        )
        with self._concurrency:
            return retrying(self._post, request)

    def _post(self, request: dict[str, Any]) -> "httpx.Response":
        import httpx

        tries = f"config.hosted.retries is {self._retries}"
        try:
            response = self._client.post("chat/completions", json=request)
        except httpx.RequestError as error:
            cause = self._quoted(str(error) or type(error).__name__)
            raise _Busy(f"{self.label} cannot be reached, or passed config.hosted.timeout ({cause}); {tries}") from None
        may_pass = response.status_code in (408, 409, 429) or response.status_code >= 500
        if may_pass and "insufficient_quota" not in response.text:
            advice = "Try later, or lower config.hosted.concurrency"
            busy = _Busy(f"{self._describe(response)}: it is busy or down, and {tries}. {advice}")
            busy.retry_after = response.headers.get("Retry-After", "")
            raise busy
        return response

    def _read(self, response: "httpx.Response") -> Reply:
        try:
            return _parse_completion(response.json())
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            found = self._quoted(response.text)
            raise UserError(f"{self.label} did not answer with a chat completion, but with {found}") from None

    def _describe(self, response: "httpx.Response") -> str:
        """Returns the start of an error message, with what the endpoint said."""
        try:
            said = str(response.json()["error"]["message"])
        except (ValueError, LookupError, TypeError, RecursionError):
            said = response.text
        return f"{self.label} answered {response.status_code}, {self._quoted(said)}"

    def _hint(self, status: int) -> str:
        if status in (401, 403) and self._key_variable:
            return f": set the environment variable {self._key_variable} to a key that it accepts"
        if status in (401, 403):
            return (
                f": {DEFAULT_KEY} goes only to OpenAI, or to the address in OPENAI_BASE_URL. Set that, or name another "
                "variable in config.hosted.key_variable (for a judge, judge_key_variable)"
            )
        if status in (404, 405):
            return ": check the name after #, and the URL, which mostly ends in /v1"
        return ""

    def _quoted(self, text: str) -> str:
        """Returns the start of `text` for an error message, without the key, which some endpoints repeat."""
        if self._key:
            text = text.replace(self._key, "[key]")
        return repr(text[:300])


def _parse_completion(body: Any) -> Reply:
    choice = body["choices"][0]
    message = choice["message"]
    usage = body.get("usage") or {}
    content = message.get("content") or ""
    if isinstance(content, list):
        content = "".join(part["text"] for part in content if part.get("type", "text") == "text")
    calls = message.get("tool_calls") or ()
    hidden = _fields_of(message, _HIDDEN_IN_MESSAGE)
    if calls:
        hidden["tool_calls"] = [_fields_of(call, _HIDDEN_IN_CALL) for call in calls]
    return Reply(
        text=content.encode(errors="replace").decode(),
        cut=choice.get("finish_reason") == "length",
        tokens=int(usage.get("completion_tokens") or 0),
        prompt_tokens=int(usage.get("prompt_tokens") or 0),
        calls=[dict(call["function"]) for call in calls],
        hidden=hidden,
    )


def _fields_of(found: Mapping[str, Any], names: Sequence[str]) -> dict[str, Any]:
    return {name: found[name] for name in names if found.get(name) is not None}


def _seconds_to_wait(state: Any) -> float:
    asked = state.outcome.exception().retry_after
    if re.fullmatch(r"\d+(\.\d+)?", asked):
        return min(float(asked), _LONGEST_WAIT_SECONDS)
    return _BACKOFF(state)
