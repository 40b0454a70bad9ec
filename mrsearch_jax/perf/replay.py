"""How often the step's loops run: the real scheduler and packer, on rollouts of assumed lengths and a virtual clock."""

import math
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any

import numpy as np

from mrsearch_jax.config.fields import Config
from mrsearch_jax.engine.messages import TILE_TOKENS, Layout, Orders, Report, Slots
from mrsearch_jax.engine.packing import Row, fill_row, pack, segments_of
from mrsearch_jax.engine.requests import Agent, Generate, Lookup, Rollout, UseTool
from mrsearch_jax.engine.scheduler import Scheduler
from mrsearch_jax.model.attention import BLOCK_TOKENS
from mrsearch_jax.model.kernels import Backend
from mrsearch_jax.rl.gradients import HEAD_TOKENS
from mrsearch_jax.rl.update import assign_mini_batches
from mrsearch_jax.sizing.memory import row_tokens

PROMPT, TURN, PASSAGES, REFLECTION = 190, 150, 450, 80  # the assumed mean lengths, in tokens

Counts = Counter[Any]  # a loop's trips by its scope; a kernel's work in a loop by (scope, unit); and totals of tokens


class _Clock:
    """It stands in for the tools' threads too."""

    def __init__(self, search_seconds: float, search_rate: float) -> None:
        self.now, self._delay, self._rate = 0.0, search_seconds, search_rate
        self._busy_until = 0.0  # the retriever answers its queries one after another, at its rate
        self._searches: deque[tuple[float, Future, list]] = deque()

    def submit(self, _: Callable, arguments: list) -> Future:
        self._busy_until = max(self._busy_until, self.now) + len(arguments) / self._rate
        self._searches.append((max(self.now + self._delay, self._busy_until), future := Future[list](), arguments))
        return future

    def advance(self, seconds: float) -> None:
        self.now += seconds
        while self._searches and self._searches[0][0] <= self.now:
            _, future, replies = self._searches.popleft()
            future.set_result(replies)


class Replay:
    """Every episode takes all its turns, with a search after each but the last, and every rollout is trained on."""

    def __init__(self, config: Config, layout: Layout, shards: int, key_block: int = BLOCK_TOKENS) -> None:
        """`key_block` is how many keys the decoding kernel reads at once."""
        self._config, self._layout, self._key_block = config, layout, key_block
        rng, total = np.random.default_rng(0), config.questions_per_step * config.group_size
        shape = (total, config.episodes * config.agent.max_turns)
        spread = rng.lognormal(-0.06, 0.35, (total, 1)) * rng.lognormal(-0.18, 0.6, shape)  # both have a mean of 1
        self._turns = np.clip(TURN * spread, 4, 1024).astype(int)
        self._passages = np.minimum(rng.normal(PASSAGES, 40, shape).astype(int), config.agent.observation_tokens)
        self._shares = [
            [Rollout(index, index // config.group_size, self._agent(index)) for index in part.tolist()]
            for part in np.split(np.arange(total), shards)
        ]

    def _agent(self, index: int) -> Agent[None]:
        config, limit = self._config, self._layout.context_tokens
        context = (index // config.group_size,) * min(PROMPT, limit // 2)
        for turn, passages in enumerate(self._passages[index], 1):
            if len(context) >= limit:
                return
            context += (yield Generate(context, min(config.agent.turn_tokens, limit - len(context)))).ids
            if turn % config.agent.max_turns:
                context += yield UseTool(list, (index,) * passages)
                if self._layout.vector_width:
                    yield Lookup(np.zeros(self._layout.vector_width, np.float32))
            else:
                context += (1,) * REFLECTION

    def sample(
        self, seconds_of: Callable[[Counts], float], search_seconds: float, search_rate: float = math.inf
    ) -> Counts:
        """`seconds_of` prices one round, which decides when searches return."""
        clock: Any = _Clock(search_seconds, search_rate)
        schedulers = [Scheduler(self._layout, share, clock, deterministic=False) for share in self._shares]
        reports, total = [self._layout.blank_report()] * len(schedulers), Counts()
        while True:
            orders = [scheduler.exchange(report) for scheduler, report in zip(schedulers, reports, strict=True)]
            if not any(each.unfinished for each in orders):
                return total + Counts(prefilled=sum(each.counts["prefilled_tokens"] for each in schedulers))
            lengths = np.stack([self._turns[each.slots.rollout, each.slots.call] for each in orders])
            reports, counts = play_round(self._layout, orders, lengths, self._key_block)
            clock.advance(seconds_of(counts))
            total.update(counts)

    def update(self, backend: Backend, rows_per_shard: int) -> Counts:
        """After `sample`. A data shard runs `rows_per_shard` rows at once."""
        config, counts = self._config, Counts()
        tokens = np.zeros(self._turns.shape, int)
        for rollout in (rollout for share in self._shares for rollout in share):
            tokens[rollout.index, : len(rollout.calls)] = [call.tokens for call in rollout.calls]
        tokens_QGC: Any = tokens.reshape(config.questions_per_step, config.group_size, -1)
        assigned = assign_mini_batches(tokens_QGC, config.ppo.mini_batches, config.ppo.mini_batch_calls)
        mini_batch = np.reshape(assigned, tokens.shape)
        for number in range(mini_batch.max() + 1):
            counts.update(train=1)
            for rows in self._micro_batches(mini_batch == number, rows_per_shard):
                counts.update(_row_work("micro_batches", rows, backend))
                counts.update(
                    chunks=_chunks(rows),
                    trained=sum((row.records >= 0).sum() for row in rows),
                    in_rows=sum((row.positions > 0).sum() + (row.positions == 1).sum() for row in rows),
                    row_places=len(self._shares) * rows_per_shard * row_tokens(config),
                )
        counts = Counts({name: count * config.ppo.epochs for name, count in counts.items()})
        if config.credit.estimator == "gae":
            for rows in self._micro_batches(tokens > 0, rows_per_shard):
                counts.update(_row_work("score", rows, backend))
        for rows in self._micro_batches((mini_batch > 0) | (config.ppo.epochs > 1), rows_per_shard):
            counts.update(_row_work("rescore", rows, backend), rescored_chunks=_chunks(rows))  # if the step has that
        return counts

    def _micro_batches(self, needed: np.ndarray, rows_per_shard: int) -> Iterator[list[Row]]:
        length, packed = row_tokens(self._config), []
        for share in self._shares:
            calls = ([pair for pair in enumerate(r.calls) if needed[r.index, pair[0]]] for r in share)
            packed.append(pack([segment for each in calls for segment in segments_of(each)], length, share=False))
        for start in range(0, max(map(len, packed)), rows_per_shard):
            yield [fill_row(row, length) for rows in packed for row in rows[start : start + rows_per_shard]]


def play_round(
    layout: Layout, orders: Sequence[Orders], lengths_BS: np.ndarray, key_block: int = BLOCK_TOKENS
) -> tuple[list[Report], Counts]:
    """As engine/machine.py does, if the call in each slot has that length. The slowest shard sets each count."""
    slots = Slots(*np.stack([each.slots for each in orders], axis=1))
    left = np.minimum(slots.remaining, lengths_BS - slots.offset)
    left *= slots.remaining > 0
    first = np.stack([each.first_step for each in orders])
    enough, ends = sum(each.enough_stopped for each in orders), np.sort((first + left)[left > 0])
    steps = min(*(each.decode_steps for each in orders), ends[enough - 1]) if enough else 0
    passes = max(each.prefill_passes for each in orders)
    mixed = min(passes, steps) * layout.mixed
    scope, passes = ("mixed", mixed) if layout.mixed else ("prefill", passes)
    made_early, made = (np.minimum(np.maximum(upto - first, 0), left) for upto in (mixed, steps))

    tile_ends = np.stack([each.tile_positions[:passes].max(-1) + 1 for each in orders])
    tile_rounds = _whole(_whole(tile_ends, BLOCK_TOKENS).sum(-1), layout.tiles).max(0, initial=0).sum()
    counts: Counts = Counter(
        sample=1,
        lookup=any(each.lookups for each in orders),
        decode=steps - mixed,
        sampled=made.sum(),
        tile_places=passes * layout.tiles * TILE_TOKENS * len(orders),
        slot_places=steps * left.size,
    )
    counts[scope], counts[scope, "plain_tile_keys"] = passes, tile_rounds * layout.tiles * BLOCK_TOKENS
    counts[scope, "tile_keys"] = (_whole_blocks(tile_ends, key_block) * (tile_ends > 0)).sum(-1).max(0, initial=0).sum()
    keys = _whole_blocks(slots.position + 1, key_block)
    for name, tokens, trips in (("mixed", made_early, mixed), ("decode", made - made_early, steps - mixed)):
        counts[name, "slot_keys"] = (tokens * keys + (trips - tokens) * key_block).sum(1).max()
        counts[name, "live_slot_keys"] = (tokens * keys).sum(1).max()
    remaining = np.where(made == left, 0, slots.remaining - made)
    slots = slots._replace(position=slots.position + made, offset=slots.offset + made, remaining=remaining)
    blank = layout.blank_report()._replace(busy=steps + passes, mixed_passes=mixed)
    return [blank._replace(slots=Slots(*columns)) for columns in zip(*slots, strict=True)], counts


def _row_work(scope: str, rows: Sequence[Row], backend: Backend) -> Counts:
    """One trip, and for one head of the row that has most to do: its pairs of query and key, and its grid's steps."""
    length = len(rows[0].positions)
    size = math.gcd(length, backend.row_block)
    width = min(_whole(backend.longest_segment - 1, size) + 1, length // size)
    depths = np.stack([row.positions[::size] for row in rows])
    blocks = _whole(depths, size) + 1 if backend.skip_blocks else np.minimum(np.arange(length // size) + 1, width)[None]
    pairs = blocks.sum(1).max() * size**2
    return Counts({scope: 1, (scope, "row_pairs"): pairs, (scope, "row_steps"): width * length // size})


def _chunks(rows: Sequence[Row]) -> int:
    return max(_whole((row.records >= 0).sum(), HEAD_TOKENS) for row in rows)


def _whole_blocks(keys: np.ndarray, size: int) -> np.ndarray:
    """What a kernel reads for them. It reads one block even for padding."""
    return np.maximum(_whole(keys, size), 1) * size


def _whole(count: Any, size: int) -> Any:
    return -(-count // size)
