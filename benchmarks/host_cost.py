"""The CPU seconds that one data shard of paper_7b on v5p-32 spends in callbacks, during which every chip waits.

python benchmarks/host_cost.py QUESTIONS.jsonl CORPUS.jsonl [--config.NAME=VALUE ...]

The scheduler, agents, tools and packer are the real ones, with SmolLM2's tokenizer. The device is a
script that writes passages as its thoughts, and it and the searches run on a virtual clock.
"""

import json
import random
import sys
import time
from collections import Counter, deque
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
from transformers import AutoTokenizer

from mrsearch_jax.agents.chat import Chat
from mrsearch_jax.config import load_config
from mrsearch_jax.data import read_corpus, read_questions
from mrsearch_jax.engine.host import _ravel, _unravel
from mrsearch_jax.engine.messages import Orders, Report, Slots
from mrsearch_jax.engine.requests import Rollout
from mrsearch_jax.engine.scheduler import Scheduler
from mrsearch_jax.model.attention.tpu import SplashAttention
from mrsearch_jax.model.kernels import Backend
from mrsearch_jax.perf.plan import architecture_of, sized_for
from mrsearch_jax.perf.replay import play_round
from mrsearch_jax.perf.slices import find_slice
from mrsearch_jax.search import Hit
from mrsearch_jax.sizing.memory import row_tokens
from mrsearch_jax.step.handle import Rows, _ShardCalls
from mrsearch_jax.step.rollouts import Rollouts
from mrsearch_jax.step.sampler import layout_of
from mrsearch_jax.tasks.search import SearchTask
from mrsearch_jax.train.batches import Batch

SEARCH_SECONDS, STEP_SECONDS, PREFILL_TOKEN_SECONDS = 0.05, 2.5e-3, 14e-6  # about as v5p-32 is priced
seconds: Counter[str] = Counter()


@contextmanager
def timing(name: str) -> Iterator[None]:
    start = time.thread_time()
    yield
    seconds[name] += time.thread_time() - start


class Tools:
    """In place of the worker threads: a tool runs between two callbacks, once its time has come."""

    def __init__(self) -> None:
        self.now, self.pending = 0.0, deque()

    def submit(self, tool, arguments) -> Future:
        self.pending.append((self.now + SEARCH_SECONDS, future := Future(), tool, arguments))
        return future

    def advance(self, elapsed: float) -> None:
        self.now += elapsed
        while self.pending and self.pending[0][0] <= self.now:
            _, future, tool, arguments = self.pending.popleft()
            with timing("tools"):
                future.set_result(tool(arguments))


def main(questions_file: str, corpus_file: str, *flags: str) -> None:
    whole, rng = load_config("paper_7b", flags), random.Random(0)
    config = sized_for(whole, architecture_of(whole), find_slice("v5p-32"))
    config = config.with_values({"questions_per_step": whole.questions_per_step // config.mesh.data})
    chat = Chat(AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct"))
    passages = [passage for passage in read_corpus(corpus_file) if len(passage.text) > 450]
    task = SearchTask(config)

    def search(queries: list[str], k: int, leave_out: object) -> list[list[Hit]]:
        return [[Hit(p.id, p.title, p.text, 1) for p in rng.sample(passages, k)] for _ in queries]

    task.retriever = SimpleNamespace(search=search)
    spec = task.rollout_spec(chat, "training")

    def turn(tag: str, passage) -> tuple[int, ...]:
        thought = " ".join(passage.text.replace("<", "").split()[: rng.randint(40, 160)])
        return chat.encode(f"<think>{thought}</think><{tag}>{passage.title}</{tag}>")

    turns = {tag: [turn(tag, passage) for passage in rng.sample(passages, 500)] for tag in ("search", "answer")}

    def device(orders: Orders) -> tuple[Report, float]:
        slots: Slots = orders.slots
        numbers = zip(slots.rollout.tolist(), slots.call.tolist(), strict=True)
        texts = [turns["answer" if call % 3 == 2 else "search"][(31 * r + 7 * call) % 500] for r, call in numbers]
        [report], work = play_round(layout, [orders], np.array([[*map(len, texts)]]))
        for slot, (first, start, end) in enumerate(
            zip(orders.first_step, slots.offset, report.slots.offset, strict=True)
        ):
            report.tokens[slot, first : first + end - start] = texts[slot][start:end]
        prefilled = (work.prefill_passes + work.mixed_passes) * layout.prefill_tokens
        busy = (work.mixed_passes + work.decode_passes) * STEP_SECONDS + prefilled * PREFILL_TOKEN_SECONDS
        return report, busy or SEARCH_SECONDS

    layout = layout_of(config, tuple(f"</{tag}>" for tag in spec.tags))
    batch = Batch(config, spec, [[each] for each in read_questions(questions_file)[: config.questions_per_step]])
    tools = Tools()
    pairs = [(group, agent) for group, agents in enumerate(batch.agents()) for agent in agents]
    rollouts = [Rollout(index, *pair) for index, pair in enumerate(pairs)]
    scheduler = Scheduler(layout, rollouts, tools, False, on_group=batch.on_group)
    report, blank, rounds = layout.blank_report(), layout.blank_report(), 0
    while True:
        flat, rounds = _ravel(report), rounds + 1
        with timing("exchanges"):
            _ravel(orders := scheduler.exchange(_unravel(flat, blank)))
        if not orders.unfinished:
            break
        report, elapsed = device(orders)
        tools.advance(elapsed)

    mesh = SimpleNamespace(shape={"data": 1, "model": config.mesh.model})
    host = SimpleNamespace(mesh=mesh, state=SimpleNamespace(rollouts=Rollouts({0: rollouts}), signals_seen=set()))
    shape = (config.questions_per_step, config.group_size, spec.max_calls)
    rows = Rows(host, row_tokens(config), Backend("tpu", SplashAttention(), split_rows=config.engine.split_rows))
    calls = _ShardCalls(host, shape)
    with timing("rows"):
        _ravel(calls.records((), "", 0, None))
        for mini_batch in range(config.ppo.mini_batches):
            needed = np.indices(shape)[0].ravel() % config.ppo.mini_batches == mini_batch
            for index in range(rows._pack(calls.segments, "trained", 0, needed)):
                _ravel(rows._fetch(0, index))
    seconds["callbacks"] = seconds["exchanges"] + seconds["rows"]
    sampled = sum(call.tokens for rollout in rollouts for call in rollout.calls)
    counts = {"rounds": rounds, "sampled_tokens": sampled, "prefilled_tokens": scheduler.counts["prefilled_tokens"]}
    print(json.dumps({name: round(value, 2) for name, value in seconds.items()} | counts))


if __name__ == "__main__":
    main(*sys.argv[1:])
