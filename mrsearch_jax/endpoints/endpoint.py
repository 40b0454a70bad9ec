"""One model behind a chat-completions route. The `openai` client does the time-outs and the retries."""

import os
import threading
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from mrsearch_jax.endpoints.options import DEFAULT_KEY, Address, HostedOptions
from mrsearch_jax.errors import Outage, UserError
from mrsearch_jax.runtime import progress

Message = Mapping[str, str]

_DISPENSABLE = ("stop", "temperature", "top_p", "max_tokens")  # reasoning models refuse these


class Reply(NamedTuple):
    text: str
    cut: bool  # by the limit of tokens
    tokens: int  # 0 if the endpoint does not say


class Endpoint:
    def __init__(self, address: Address, key_variable: str, options: HostedOptions) -> None:
        import openai  # slow, and most runs have no need of it

        self.label, self._name, self._variable = "#".join(address), address.name, key_variable
        self._key = key = os.environ.get(key_variable, "").strip()
        if not key and key_variable != DEFAULT_KEY:
            raise UserError(f"the environment variable {key_variable} is not set: it must hold the key to {self.label}")
        if not (key.isascii() and key.isprintable()):
            raise UserError(f"the key in {key_variable} has a line break or a character outside ASCII: copy it again")
        self._client = openai.OpenAI(
            base_url=address.url, api_key=key or "none", timeout=options.timeout, max_retries=options.retries
        )
        self._turns, self._refused = threading.Semaphore(options.concurrency), set[str]()

    def complete(self, messages: Sequence[Message], **parameters: Any) -> Reply:
        """Any thread may call this."""
        import openai

        sent = {name: value for name, value in parameters.items() if name not in self._refused}
        if "max_tokens" not in sent:
            sent["max_completion_tokens"] = parameters["max_tokens"]
        try:
            with self._turns:
                create: Any = self._client.chat.completions.with_raw_response.create
                response = create(model=self._name, messages=messages, **sent)
        except openai.APIError as error:
            if error.param not in sent or error.param not in _DISPENSABLE or "unsupported" not in str(error.code):
                raise self._explained(error) from None  # the cause may quote the key
            if error.param in ("temperature", "top_p") and error.param not in self._refused:
                progress.warn(f"{self.label} takes no {error.param}, and samples in its own way")
            self._refused.add(error.param)
            return self.complete(messages, **parameters)
        try:
            body = response.http_response.json()
            choice, usage = body["choices"][0], body.get("usage") or {}
            text = (choice["message"].get("content") or "").encode(errors="replace").decode()
            return Reply(text, choice.get("finish_reason") == "length", int(usage.get("completion_tokens") or 0))
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            found = self._quoted(response.http_response.text)
            raise UserError(f"{self.label} did not answer with a chat completion, but with {found}") from None

    def _explained(self, error: Any) -> Exception:
        status, tries = getattr(error, "status_code", 0), f"config.hosted.retries is {self._client.max_retries}"
        if not status:
            cause = self._quoted(str(error.__cause__ or error))
            return Outage(f"{self.label} cannot be reached, or passed config.hosted.timeout ({cause}); {tries}")
        said = error.body.get("message", error.body) if isinstance(error.body, Mapping) else error.body
        answered = f"{self.label} answered {status}, {self._quoted(str(said))}"
        if (status in (408, 409, 429) or status >= 500) and error.code != "insufficient_quota":
            return Outage(f"{answered}: it is busy or down, and {tries}. Try later, or lower config.hosted.concurrency")
        if status in (401, 403):
            return UserError(f"{answered}: set the environment variable {self._variable} to a key that it accepts")
        hint = ": check the name after #, and the URL, which mostly ends in /v1" if status in (404, 405) else ""
        return UserError(answered + hint)

    def _quoted(self, text: str) -> str:
        return repr((text.replace(self._key, "[key]") if self._key else text)[:300])
