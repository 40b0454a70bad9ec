"""Running a user's generator a step at a time, under its part's guard."""

from typing import Any

from mrsearch_jax.engine.requests import Agent, Request, on_a_worker
from mrsearch_jax.runtime.parts import Part


def relay(part: Part, generator: Agent[Any], on_workers: bool = False) -> Agent[Any]:
    def resume(reply: Any) -> tuple[bool, Any]:
        try:
            return False, generator.send(reply)
        except StopIteration as end:
            return True, end.value

    reply = None
    while True:
        ended, value = (yield on_a_worker(part.run, resume, reply)) if on_workers else part.run(resume, reply)
        if ended:
            return value
        part.require(
            isinstance(value, Request), "it must write `yield from play.METHOD(...)`, and yield nothing else", value
        )
        reply = yield value
