"""Runs agents with a hosted model in the engine's place."""

from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from concurrent import futures
from typing import Any

from mrsearch_jax.agents.call_formats import until_stop
from mrsearch_jax.endpoints.chat import HostedChat, as_text
from mrsearch_jax.endpoints.endpoint import Endpoint, Message
from mrsearch_jax.endpoints.options import HostedOptions, parse_address
from mrsearch_jax.engine.requests import Agent, Call, Generate, UseTool, on_a_worker
from mrsearch_jax.errors import UserError
from mrsearch_jax.runtime.threads import Workers, stop_requested

_ENOUGH_REPLIES = 32  # after so many, an evaluation stops early if most of them were unusable


class HostedModel:
    def __init__(
        self, model: str, options: HostedOptions, sampling: Mapping[str, float], system: str, thinking: bool = False
    ) -> None:
        self.endpoint = Endpoint(parse_address(model), options.key_variable, options)
        self.chat = HostedChat(system)
        self.concurrency = options.concurrency
        self.questions = 0  # how many an evaluation has. Only an evaluation stops if most replies are unusable
        self._was_usable: list[bool] = []  # for each reply
        self._prompt_tokens: dict[int, int] = {}  # by the hash of a request's messages, as the endpoint counted them

        self._parameters: dict[str, Any] = {
            "temperature": sampling["temperature"],
            "chat_template_kwargs": {"enable_thinking": thinking},  # as vLLM, SGLang and llama.cpp take it
        }
        if sampling["top_p"] < 1:
            self._parameters["top_p"] = sampling["top_p"]
        if sampling["top_k"]:
            self._parameters["top_k"] = sampling["top_k"]

    def generate(self, request: Generate) -> Call:
        """Asks the endpoint for the model's next turn."""
        messages = self.chat.messages(request.context)
        tools = {"tools": self.chat.tools} if self.chat.tools else {}
        reply = self.endpoint.complete(messages, **self._parameters, **tools, max_tokens=request.max_tokens)
        self._check_all_was_read(messages, reply.prompt_tokens)

        # The stop strings are applied here, because an endpoint would match them inside the model's reasoning too.
        text = until_stop(reply.text + "".join(map(as_text, reply.calls)), request.stops)
        # Providers need the hidden fields only in a conversation with tools, and some refuse them in any other.
        call = Call.of(request, self.chat.sampled(text, reply.hidden if tools else None))
        call.tokens = reply.tokens or len(self.chat.sampled(text))
        call.cut = reply.cut and not text.endswith(request.stops)
        self._was_usable.append(bool(text.strip()) and not call.cut)
        return call

    def _check_all_was_read(self, messages: Sequence[Message], tokens: int) -> None:
        """Raises if the server has silently dropped old messages. It then counts fewer tokens than we added words."""
        tokens_before = self._prompt_tokens.get(hash(repr(messages[:-2])), 0)
        self._prompt_tokens[hash(repr(messages))] = tokens
        # A template may drop earlier reasoning, and then a longer conversation rightly has fewer tokens.
        if any(name.startswith("reasoning") for message in messages for name in message):
            tokens_before = 0
        added = messages[-1:] if tokens_before else [message for message in messages if message["role"] != "assistant"]
        added_words = sum(len(message["content"].split()) for message in added)
        if not tokens or tokens - tokens_before >= added_words / 2 - 10:
            return
        counts_are_real = len(set(self._prompt_tokens.copy().values()) - {0}) > 1  # and not one constant
        if counts_are_real:
            raise UserError(
                f"{self.endpoint.label} read only {tokens} tokens of a longer conversation, so it drops messages: "
                "raise its context length (in Ollama, OLLAMA_CONTEXT_LENGTH), or lower config.context_tokens"
            )

    def _check_replies(self, enough: int) -> None:
        """Raises if an evaluation has had `enough` replies, and most of them were unusable."""
        total = len(self._was_usable)
        unusable = self._was_usable.count(False)
        if self.questions and total >= enough and unusable > total / 2:
            raise UserError(
                f"{unusable} of the {total} replies of {self.endpoint.label} were empty, refused or cut "
                "short, so a score would mean nothing. A model that reasons first needs a higher "
                "config.agent.turn_tokens; config.context_tokens must be within the model's window"
            )

    def run(self, agents: Sequence[Agent[Any]], on_finish: Callable[[], None]) -> list[Any]:
        """Returns the agents' results. As in the engine, agents take turns on one thread, and tools get batches."""
        results: dict[int, Any] = {}
        started = 0
        ready: deque[tuple[int, Any]] = deque()  # agents, by index, with the reply that each is to get
        waiting: dict[futures.Future, list[int]] = {}
        workers = Workers(self.concurrency)
        self._prompt_tokens = {}
        try:
            while len(results) < len(agents):
                while started < len(agents) and started - len(results) < self.concurrency:
                    ready.append((started, None))
                    started += 1

                batches: dict[Callable, dict[int, Any]] = defaultdict(dict)  # by tool, each agent's argument
                while ready:
                    index, reply = ready.popleft()
                    try:
                        request = agents[index].send(reply)
                    except StopIteration as end:
                        results[index] = end.value
                        on_finish()
                    else:
                        use = request if isinstance(request, UseTool) else on_a_worker(self.generate, request)
                        batches[use.tool][index] = use.argument
                for tool, batch in batches.items():
                    waiting[workers.submit(tool, list(batch.values()))] = list(batch)

                for future in futures.wait(waiting, 0.1, futures.FIRST_COMPLETED).done:
                    ready.extend(zip(waiting.pop(future), future.result(), strict=True))
                self._check_replies(_ENOUGH_REPLIES)
                if stop_requested.is_set():
                    raise KeyboardInterrupt
        finally:
            workers.close()
        self._check_replies(min(_ENOUGH_REPLIES, self.questions))
        return [results[index] for index in range(len(agents))]
