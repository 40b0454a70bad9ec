"""Running agents with a hosted model in the engine's place."""

from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from concurrent import futures
from typing import Any

from mrsearch_jax.endpoints.chat import HostedChat
from mrsearch_jax.endpoints.endpoint import Endpoint
from mrsearch_jax.endpoints.options import HostedOptions, parse_address
from mrsearch_jax.engine.requests import Agent, Call, Generate, UseTool, on_a_worker
from mrsearch_jax.runtime.threads import Workers, stop_requested

_MAX_STOPS = 4  # OpenAI's limit, which most others keep


class HostedModel:
    def __init__(self, model: str, options: HostedOptions, sampling: Mapping[str, float], system: str) -> None:
        self.endpoint = Endpoint(parse_address(model), options.key_variable, options)
        self.chat, self.concurrency = HostedChat(system), options.concurrency
        self._sampling: dict[str, Any] = {"temperature": sampling["temperature"]}
        self._sampling |= {"top_p": sampling["top_p"]} if sampling["top_p"] < 1 else {}
        self._sampling |= {"extra_body": {"top_k": sampling["top_k"]}} if sampling["top_k"] else {}

    def generate(self, request: Generate) -> Call:
        stops = list(request.stops[:_MAX_STOPS])
        parameters = self._sampling | {"max_tokens": request.max_tokens} | ({"stop": stops} if stops else {})
        reply = self.endpoint.complete(self.chat.messages(request.context), **parameters)
        text = until_stop(reply.text, request.stops, stripped=() if reply.cut else stops)
        call = Call.of(request, self.chat.sampled(text))
        call.tokens, call.cut = reply.tokens or call.tokens, reply.cut and not text.endswith(request.stops)
        return call

    def run(self, agents: Sequence[Agent[Any]], on_finish: Callable[[], None]) -> list[Any]:
        """The agents' results. As in the engine, agents take turns on one thread, and their tools get batches."""
        results: dict[int, Any] = {}
        unstarted, ready = deque(range(len(agents))), deque[tuple[int, Any]]()
        waiting: dict[futures.Future, list[int]] = {}
        workers = Workers(self.concurrency)
        try:
            while len(results) < len(agents):
                while unstarted and len(agents) - len(unstarted) - len(results) < self.concurrency:
                    ready.append((unstarted.popleft(), None))
                uses = defaultdict[Callable, dict[int, Any]](dict)
                while ready:
                    index, reply = ready.popleft()
                    try:
                        request = agents[index].send(reply)
                    except StopIteration as end:
                        results[index] = end.value
                        on_finish()
                    else:
                        use = request if isinstance(request, UseTool) else on_a_worker(self.generate, request)
                        uses[use.tool][index] = use.argument
                waiting |= {workers.submit(tool, [*batch.values()]): [*batch] for tool, batch in uses.items()}
                for future in futures.wait(waiting, 0.1, futures.FIRST_COMPLETED).done:
                    ready.extend(zip(waiting.pop(future), future.result(), strict=True))
                if stop_requested.is_set():
                    raise KeyboardInterrupt
        finally:
            workers.close()
        return [results[index] for index in range(len(agents))]


def until_stop(text: str, stops: Sequence[str], stripped: Sequence[str]) -> str:
    """Up to and with the first closing tag. An endpoint leaves out the one that it stopped at, one of `stripped`."""
    if ends := [text.index(stop) + len(stop) for stop in stops if stop in text]:
        return text[: min(ends)]
    start, stop = max(((text.rfind(stop.replace("/", "")), stop) for stop in stripped), default=(-1, ""))
    return text + stop if start > text.rfind("</think>") else text
