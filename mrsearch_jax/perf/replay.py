"""A step's work, counted by replaying it: the real scheduler and packer, on rollouts of assumed lengths."""

import math
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

import numpy as np

from mrsearch_jax.config.fields import Config
from mrsearch_jax.engine.messages import Layout, Orders, Report, Slots
from mrsearch_jax.engine.packing import Segment, pack, segments_of
from mrsearch_jax.engine.requests import Agent, Call, Generate, Lookup, Rollout, UseTool
from mrsearch_jax.engine.scheduler import Scheduler
from mrsearch_jax.sizing.memory import Lengths, row_tokens

_MOST_SHARDS = 4  # that are replayed. The others would do much the same


class Round(NamedTuple):
    """What the devices do between two exchanges. The shards run in step, so each count is that of the busiest one."""

    prefill_passes: int
    mixed_passes: int
    decode_passes: int
    tile_keys: int  # the cached keys that the prefilled tiles read, summed over the tiles
    slot_keys: int  # the same for the sampled tokens
    tiles: int  # that hold any token
    lookups: int  # 1 if the index on the devices is scanned


class RowWork(NamedTuple):
    """The work in a micro-batch. Each count is that of the row which has most."""

    pairs: int  # of a query and a key that it sees
    trained: int  # tokens


class _VirtualSearch:
    """Stands in for the tools' threads. It answers on a virtual clock, one query after another, at a given rate."""

    def __init__(self, latency: float, rate: float) -> None:
        self.now = 0.0
        self._latency = latency
        self._rate = rate
        self._busy_until = 0.0
        self._pending: deque[tuple[float, Future, list]] = deque()  # when each batch is answered, and its replies

    def submit(self, _: Callable, replies: list) -> Future:
        self._busy_until = max(self._busy_until, self.now) + len(replies) / self._rate
        future: Future[list] = Future()
        self._pending.append((max(self.now + self._latency, self._busy_until), future, replies))
        return future

    def until_next_reply(self) -> float:
        return self._pending[0][0] - self.now if self._pending else 0

    def advance(self, seconds: float) -> None:
        self.now += seconds
        while self._pending and self._pending[0][0] <= self.now:
            _, future, replies = self._pending.popleft()
            future.set_result(replies)


class _VirtualScheduler(Scheduler):
    def _wait_for_a_reply(self, seconds: float) -> None:
        """Does nothing, since no reply can come while the virtual clock stands still."""


class Replay:
    """Every episode takes all its turns, with a search after each but the last, and every rollout is trained on."""

    def __init__(self, config: Config, layout: Layout, lengths: Lengths) -> None:
        """`config` must have all its sizes."""
        self.prefilled_tokens = 0
        self._config = config
        self._layout = layout
        self._lengths = lengths
        rng = np.random.default_rng(0)
        rollouts = config.questions_per_step * config.group_size
        shape = (rollouts, config.episodes * config.agent.max_turns)
        # Some rollouts are wordier than others, and so are some turns. Both factors have a mean of 1.
        spread = rng.lognormal(-0.06, 0.35, (rollouts, 1)) * rng.lognormal(-0.18, 0.6, shape)
        self._turns = np.maximum(lengths.turn * spread, 1).astype(int)
        passages = lengths.passages * rng.normal(1, 0.09, shape)
        self._passages = passages.clip(0, config.agent.observation_tokens).astype(int)
        self._shards = [
            [Rollout(index, index // config.group_size, self._agent(index)) for index in indices.tolist()]
            for indices in np.split(np.arange(rollouts), config.mesh.data)[:_MOST_SHARDS]
        ]

    def _agent(self, index: int) -> Agent[None]:
        """Plays one rollout. Its tokens are numbered so that it shares only its prompt, and only with its group."""
        config = self._config
        limit = config.context_tokens
        context = (index // config.group_size,) * min(self._lengths.prompt, limit // 2)
        for turn, passages in enumerate(self._passages[index], 1):
            if len(context) >= limit:
                return
            call = yield Generate(context, min(config.agent.turn_tokens, limit - len(context)))
            context += call.ids
            if turn % config.agent.max_turns:
                context += yield UseTool(list, (index,) * passages)
                if self._layout.vector_width:
                    yield Lookup(np.zeros(self._layout.vector_width, np.float32))
            else:
                context += (index,) * self._lengths.reflection

    def sample(
        self, seconds_of: Callable[[Round], Counter[str]], search_seconds: float, search_rate: float = math.inf
    ) -> Counter[str]:
        """Returns the seconds of sampling, by kind of work. `seconds_of` prices one round, and so moves the clock."""
        own_rate = search_rate * len(self._shards) / self._config.mesh.data  # the other shards search too
        search: Any = _VirtualSearch(search_seconds, own_rate)
        schedulers = [_VirtualScheduler(self._layout, rollouts, search, False) for rollouts in self._shards]
        reports = [self._layout.blank_report()] * len(schedulers)
        total: Counter[str] = Counter()
        while True:
            orders = [scheduler.exchange(report) for scheduler, report in zip(schedulers, reports, strict=True)]
            if not any(each.unfinished for each in orders):
                self.prefilled_tokens = sum(scheduler.counts["prefilled_tokens"] for scheduler in schedulers)
                return total
            call_lengths = np.stack([self._turns[each.slots.rollout, each.slots.call] for each in orders])
            reports, work = play_round(self._layout, orders, call_lengths)
            seconds = seconds_of(work)
            if not any(work):
                seconds["search"] += search.until_next_reply()  # type: ignore[assignment]
            search.advance(seconds.total())
            total.update(seconds)

    def mini_batches(self, rows_per_shard: int, share_prefixes: bool) -> list[list[RowWork]]:
        """Returns the micro-batches of each update of one epoch. Call it after `sample`."""
        config = self._config
        ppo = config.ppo
        was_made = np.zeros(self._turns.shape, bool)
        for rollouts in self._shards:
            for rollout in rollouts:
                was_made[rollout.index, : len(rollout.calls)] = True
        # Whole groups are dealt out to the mini-batches, or else single calls.
        if ppo.mini_batch_calls:
            count = math.ceil(was_made.sum() * config.mesh.data / len(self._shards) / ppo.mini_batch_calls)
            dealt = was_made.cumsum().reshape(was_made.shape) - 1
        else:
            count = min(ppo.mini_batches, config.questions_per_step)
            dealt = np.indices(was_made.shape)[0] // config.group_size
        return [[*self._micro_batches(dealt % count == n, rows_per_shard, share_prefixes)] for n in range(count)]

    def _micro_batches(self, is_member: np.ndarray, rows_per_shard: int, share_prefixes: bool) -> Iterator[RowWork]:
        rows_by_shard = []
        for rollouts in self._shards:
            segments = []
            for rollout in rollouts:
                segments += segments_of(
                    (n, call) for n, call in enumerate(rollout.calls) if is_member[rollout.index, n]
                )
            rows_by_shard.append(pack([*map(_as_one_call, segments)], row_tokens(self._config), share_prefixes))
        for start in range(0, max(map(len, rows_by_shard)), rows_per_shard):
            rows = [row for rows in rows_by_shard for row in rows[start : start + rows_per_shard]]
            yield RowWork(max(map(_visible_pairs, rows)), max(map(_trained_tokens, rows)))


def _as_one_call(segment: Segment) -> Segment:
    """Returns the segment with its calls joined, which spares the packer a slow attempt to share them one by one."""
    record, first = segment.calls[0]
    joined = Call.of(first.request, (*segment.tokens[len(first.context) :], 0))
    joined.tokens = sum(call.tokens for _, call in segment.calls)
    return Segment(segment.tokens, [(record, joined)])


def _visible_pairs(row: Sequence[Segment]) -> int:
    return sum(len(segment.tokens) ** 2 - segment.shared**2 for segment in row) // 2


def _trained_tokens(row: Sequence[Segment]) -> int:
    return sum(call.tokens for segment in row for _, call in segment.calls)


def play_round(layout: Layout, orders: Sequence[Orders], lengths_BS: np.ndarray) -> tuple[list[Report], Round]:
    """Returns the reports that engine/machine.py would give, and its work, if each slot's call has that length.

    Every token that a rollout samples is that rollout's index.
    """
    slots = Slots(*np.stack([each.slots for each in orders], axis=1))
    left = np.where(slots.remaining > 0, np.minimum(slots.remaining, lengths_BS - slots.offset), 0)
    first_step = np.stack([each.first_step for each in orders])
    enough_stopped = sum(each.enough_stopped for each in orders)
    steps = 0
    if enough_stopped:
        stops = np.sort((first_step + left)[left > 0])
        steps = min(*(each.decode_steps for each in orders), stops[enough_stopped - 1])
    passes = max(each.prefill_passes for each in orders)
    if layout.mixed:
        passes = min(passes, steps)
    mixed_passes = passes if layout.mixed else 0
    sampled = np.clip(steps - first_step, 0, left)

    work = Round(
        prefill_passes=passes - mixed_passes,
        mixed_passes=mixed_passes,
        decode_passes=steps - mixed_passes,
        tile_keys=max((each.tile_positions[:passes].max(-1) + 1).sum() for each in orders),
        slot_keys=(sampled * (2 * slots.position + sampled + 1) // 2).sum(axis=1).max(),
        tiles=max((each.tile_positions[:passes, :, 0] >= 0).sum() for each in orders),
        lookups=any(each.lookups for each in orders),
    )
    slots = slots._replace(
        position=slots.position + sampled,
        offset=slots.offset + sampled,
        remaining=np.where(sampled == left, 0, slots.remaining - sampled),
    )
    blank = layout.blank_report()._replace(busy=steps + passes, mixed_passes=mixed_passes)
    reports = []
    for columns in zip(*slots, strict=True):
        own = Slots(*columns)
        reports.append(blank._replace(slots=own, tokens=blank.tokens + own.rollout[:, None]))
    return reports, work
