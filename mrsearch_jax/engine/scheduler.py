"""The host's half of the engine: it runs one data shard's agents, and schedules their calls by continuous batching.

A rollout holds a slot only while it generates. While it waits for a tool it keeps its pages and any recurrent state,
unless another rollout needs them. The pool may be too small for a full context in every slot, so rollouts are admitted
as it has room.
"""

import itertools
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from typing import Any

import numpy as np

from mrsearch_jax.engine.messages import BURST_TOKENS, LOOKUPS, Layout, Orders, Report, Slots
from mrsearch_jax.engine.pages import BlockTable, PagePool, RecurrentPool, TileQueue, as_array
from mrsearch_jax.engine.requests import Agent, Call, Generate, Lookup, Rollout, Score, UseTool
from mrsearch_jax.engine.stops import reasoning_state, stop_bits
from mrsearch_jax.errors import UserError
from mrsearch_jax.runtime.threads import Workers, stop_requested

# Sees each group once it has finished. If it returns agents, they take the group's place.
OnGroup = Callable[[Sequence[Rollout]], Sequence[Agent] | None]


class Scheduler:
    """Answers each report of the device with new orders, until all its rollouts have finished."""

    def __init__(
        self,
        layout: Layout,
        rollouts: Sequence[Rollout],
        workers: Workers,
        deterministic: bool,
        on_finish: Callable[[], None] = lambda: None,
        on_group: OnGroup = lambda _: None,
    ) -> None:
        self.rollouts = rollouts
        self.counts: Counter[str] = Counter()
        self._layout = layout
        self._workers = workers
        self._deterministic = deterministic
        self._on_finish = on_finish
        self._on_group = on_group

        # The time with slots idle. Each moment is weighted by the share of rollouts that wait for a tool.
        self.seconds_waited = 0.0
        self._waiting_share = 0.0
        self._counted_until = time.monotonic()

        self._members: defaultdict[int, list[Rollout]] = defaultdict(list)  # by group
        for rollout in rollouts:
            self._members[rollout.group].append(rollout)
        self._unfinished = Counter(rollout.group for rollout in rollouts)
        self._finished = 0  # the number of rollouts, and the tokens that they had in the cache
        self._finished_tokens = 0

        # An unfinished rollout is in exactly one of these, or is being scored.
        self._unstarted = deque(rollouts)
        self._ready: deque[Rollout] = deque()  # these wait for a slot
        self._running: dict[int, Rollout] = {}  # by slot
        self._tool_uses: defaultdict[Callable, list[tuple[Rollout, Any]]] = defaultdict(list)  # not yet submitted
        self._waiting: dict[futures.Future, list[Rollout]] = {}  # for a tool's replies
        self._to_score: list[tuple[Rollout, Score]] = []
        self._to_look_up: deque[tuple[Rollout, Lookup]] = deque()
        self._looking_up: list[Rollout] = []  # in the round under way

        sizes = (layout.pages, layout.page_tokens)
        self._pool = (
            RecurrentPool(*sizes, layout.slots, layout.parked_states) if layout.parked_states else PagePool(*sizes)
        )
        self._tables: dict[Rollout, BlockTable] = {}
        self._group_tables: defaultdict[int, dict[Rollout, BlockTable]] = defaultdict(dict)  # the same, by group
        self._last_finished = BlockTable()  # kept for its prompt, which the next rollout to start may share
        self._tiles = TileQueue()

        # These have a row for each slot.
        self._slots = layout.blank_report().slots
        self._page_table = layout.blank_orders().page_table
        self._ids = np.zeros((layout.slots, layout.context_tokens), np.int32)  # what its call has sampled so far
        self._log_probs = np.zeros(self._ids.shape, np.float32)
        self._awaited_tiles = np.zeros(layout.slots, np.int32)  # so many must be prefilled before it may decode
        self._reserved_pages = np.zeros(layout.slots, np.int32)  # counted as if none were shared

    def exchange(self, report: Report) -> Orders:
        """Takes in what the device has done since the last exchange, and returns what it must do next."""
        self._stop_if_asked()
        self._count_waiting()
        self._take_samples(report)
        for place, rollout in enumerate(self._looking_up):
            self._advance(rollout, [row for row in report.found[place].tolist() if row >= 0])
        self._looking_up = []
        self._drop_tiles(int(report.mixed_passes) * self._layout.tiles)
        if self._deterministic:
            self._fill_slots_in_order()
        else:
            self._fill_slots_without_blocking(is_idle=not report.busy)
        waiting = sum(map(len, self._waiting.values()))
        running = len(self._running)
        self._waiting_share = waiting / (waiting + running) if waiting and running < self._layout.slots else 0
        return self._orders()

    def take_scores(self) -> list[tuple[Rollout, Score]]:
        """Returns the queued `Score` requests, once there are enough to fill rows. Reply to each through `answer`."""
        if len(self._to_score) < len(self._running):
            return []
        taken = self._to_score
        self._to_score = []
        return taken

    def answer(self, rollout: Rollout, log_probs: np.ndarray) -> None:
        """Replies to a rollout's `Score` request."""
        self._advance(rollout, tuple(log_probs.tolist()))

    def _count_waiting(self) -> None:
        now = time.monotonic()
        self.seconds_waited += (now - self._counted_until) * self._waiting_share
        self._counted_until = now

    def _stop_if_asked(self) -> None:
        if stop_requested.is_set():
            raise KeyboardInterrupt

    def _take_samples(self, report: Report) -> None:
        """Stores the newly sampled tokens, and hands each call that has ended back to its agent."""
        log_probs = report.log_probs.view(np.float32)
        if not np.isfinite(log_probs).all():
            raise UserError("the model's log-probabilities are not finite: its weights are damaged or have diverged")
        counts = report.slots.offset - self._slots.offset
        slots, nth = np.nonzero(np.arange(counts.max()) < counts[:, None])
        steps = self._first_steps()[slots] + nth
        places = self._slots.offset[slots] + nth
        self._ids[slots, places] = report.tokens[slots, steps]
        self._log_probs[slots, places] = log_probs[slots, steps]
        self._slots = Slots(*np.array(report.slots))
        for slot in np.flatnonzero((counts > 0) & (report.slots.remaining == 0)).tolist():
            self._end_call(slot)

    def _end_call(self, slot: int) -> None:
        rollout = self._running.pop(slot)
        self._reserved_pages[slot] = 0
        call = rollout.calls[-1]
        call.tokens = int(self._slots.offset[slot])
        ids = self._ids[slot, : call.tokens]
        call.ids = tuple(ids.tolist())
        call.log_probs = tuple(self._log_probs[slot, : call.tokens].tolist())
        # The last token was sampled but never read, so it is not in the cache.
        table = self._tables[rollout]
        table.tokens = np.concatenate([table.tokens, call.request.context[-1:], ids[:-1]], dtype=np.int32)
        self._advance(rollout, call)

    def _first_steps(self) -> np.ndarray:
        """Returns, for each slot, the mixed pass that prefills the last tile which it waits for."""
        return np.maximum(self._awaited_tiles - 1, 0) // self._layout.tiles

    def _drop_tiles(self, count: int) -> None:
        self._tiles.drop(count)
        self._awaited_tiles = np.maximum(self._awaited_tiles - count, 0)

    def _advance(self, rollout: Rollout, reply: Any) -> None:
        """Sends a reply to a rollout's agent, and queues the agent's next request."""
        try:
            request = rollout.agent.send(reply)
        except StopIteration as end:
            rollout.result = end.value
            self._finish(rollout)
            return
        if isinstance(request, UseTool):
            self._tool_uses[request.tool].append((rollout, request.argument))
        elif isinstance(request, Score):
            self._to_score.append((rollout, request))
        elif isinstance(request, Lookup):
            self._to_look_up.append((rollout, request))
        else:
            self._check(request)
            rollout.calls.append(Call.of(request))
            self._ready.append(rollout)

    def _check(self, request: Generate) -> None:
        length = len(request.context)
        limit = self._layout.context_tokens
        if length < 1 or not 1 <= request.max_tokens <= limit - length:
            raise ValueError(
                f"an agent asked for {request.max_tokens} tokens after {length}; the context holds {limit}"
            )

    def _finish(self, rollout: Rollout) -> None:
        self._pool.release(self._last_finished)
        self._last_finished = self._tables.pop(rollout, BlockTable())
        self._group_tables[rollout.group].pop(rollout, None)
        self._finished += 1
        self._finished_tokens += len(self._last_finished.tokens)
        if self._layout.parked_states:  # then it has nothing to share
            self._pool.release(self._last_finished)
        self._on_finish()
        self._unfinished[rollout.group] -= 1
        if self._unfinished[rollout.group]:
            return
        members = self._members[rollout.group]
        for member, agent in zip(members, self._on_group(members) or (), strict=False):
            member.discarded_calls += len(member.calls)
            member.agent = agent
            member.calls = []
            self._unfinished[rollout.group] += 1
            self._unstarted.append(member)

    def _fill_slots_in_order(self) -> None:
        """Waits for every tool, so that no timing can change the schedule."""
        while True:
            self._submit_tools()
            if self._waiting:
                start = time.monotonic()
                while futures.wait(self._waiting, 0.1).not_done:
                    self._stop_if_asked()
                self.seconds_waited += time.monotonic() - start
                self._deliver_replies(list(self._waiting))
            elif not self._fill_one_slot():
                return

    def _fill_slots_without_blocking(self, is_idle: bool) -> None:
        """Takes the replies that have come, and fills slots. `is_idle` says that no shard has just computed."""
        self._submit_tools()
        if self._waiting and len(self._running) + len(self._ready) < self._layout.slots:
            # A fast tool gets a moment to reply. Waiting longer would hold up every shard, unless none has work.
            is_stuck = is_idle and not (self._running or self._ready or self._to_look_up)
            self._wait_for_a_reply(0.05 if is_stuck else 0.001)
        self._deliver_replies([future for future in self._waiting if future.done()])
        while self._fill_one_slot():
            pass
        self._submit_tools()

    def _wait_for_a_reply(self, seconds: float) -> None:
        futures.wait(self._waiting, seconds, futures.FIRST_COMPLETED)

    def _submit_tools(self) -> None:
        for tool, uses in self._tool_uses.items():
            future = self._workers.submit(tool, [argument for _, argument in uses])
            self._waiting[future] = [rollout for rollout, _ in uses]
        self._tool_uses.clear()

    def _deliver_replies(self, done: list[futures.Future]) -> None:
        for future in done:
            for rollout, reply in zip(self._waiting.pop(future), future.result(), strict=True):
                self._advance(rollout, reply)

    def _fill_one_slot(self) -> bool:
        """Gives a ready rollout a slot, or else starts a new rollout. Returns whether it could do either."""
        if len(self._running) == self._layout.slots:
            return False
        if self._ready and not self._starts_early():
            rollout = next(filter(self._may_take_pages, self._ready), None)
            if not rollout or self._reserved_pages.sum() + self._pages_needed(rollout) > self._layout.pages:
                return False
            self._ready.remove(rollout)
            self._assign_slot(rollout, int(self._reserved_pages.argmin()))  # only a free slot has none
            return True
        if self._unstarted and (self._has_room_for_one_more() or self._starts_early()):
            self._advance(self._unstarted.popleft(), None)
            return True
        return False

    def _may_take_pages(self, rollout: Rollout) -> bool:
        """Returns whether a ready rollout may have a slot. One that has been evicted must wait for free pages.

        If it could evict in its turn, a full pool would thrash, and every call would prefill its whole context.
        """
        was_evicted = rollout in self._tables and not self._tables[rollout].pages
        if not (was_evicted and self._running):
            return True
        return self._pool.has_room(self._pages_needed(rollout) - len(self._last_finished.pages))

    def _has_room_for_one_more(self) -> bool:
        """Returns whether all started rollouts and one more can grow to their expected size.

        One too many would evict those that wait for a tool, which would then be prefilled again.
        """
        if not (self._waiting or self._to_score or self._to_look_up):
            return True
        return self._layout.holds(len(self._tables) + 1, self._expected_tokens())

    def _expected_tokens(self) -> float:
        """Returns a rollout's expected final size. Short ones finish first, so it starts at half a context."""
        prior = self._layout.slots
        return (self._finished_tokens + prior * self._layout.context_tokens / 2) / (self._finished + prior)

    def _starts_early(self) -> bool:
        """Returns whether the last rollouts should start at once and share the slots, so that few run on alone."""
        layout = self._layout
        if not (layout.mixed and self._finished and 0 < len(self._unstarted) <= layout.slots):
            return False
        return layout.holds(self._unfinished.total(), self._finished_tokens / self._finished)

    def _pages_needed(self, rollout: Rollout) -> int:
        request = rollout.calls[-1].request
        return -(-(len(request.context) - 1 + request.max_tokens) // self._layout.page_tokens)

    def _assign_slot(self, rollout: Rollout, slot: int) -> None:
        """Starts a call: it reuses the longest cached prefix, reserves pages, and queues the rest for prefill."""
        request = rollout.calls[-1].request
        prefix = as_array(request.context)[:-1]  # the last token is the first input of decoding
        siblings = self._group_tables[rollout.group]
        last_started = itertools.islice(reversed(self._tables.values()), 1)
        donors = [*siblings.values(), self._last_finished, *last_started]
        table = siblings.setdefault(rollout, BlockTable())
        self._tables[rollout] = table
        self._pool.keep_prefix(table, prefix, donors)
        if isinstance(self._pool, RecurrentPool):
            slot = self._pool.seat(table, slot, self._evictable())
        self._running[slot] = rollout
        self._pool.grow(table, len(prefix) + request.max_tokens, self._evictable())
        self._tiles.add(slot, prefix, len(table.tokens))
        self.counts["prefilled_tokens"] += len(prefix) - len(table.tokens)
        self.counts["reused_tokens"] += len(table.tokens)
        table.tokens = prefix

        # It waits for all queued tiles, because the pages that it shares may be among them.
        self._awaited_tiles[slot] = len(self._tiles) if self._layout.mixed else 0
        self._reserved_pages[slot] = len(table.pages)
        self._page_table[slot, : len(table.pages)] = table.pages
        state = Slots(
            token=request.context[-1],
            position=len(prefix),
            remaining=request.max_tokens,
            stop_bits=stop_bits(self._layout.stops, request.stops),
            stop_state=reasoning_state(self._layout.stops) if request.in_thought else 0,
            rollout=rollout.index,
            call=rollout.discarded_calls + len(rollout.calls) - 1,
            offset=0,
        )
        for column, value in zip(self._slots, state, strict=True):
            column[slot] = value

    def _evictable(self) -> Iterator[BlockTable]:
        """Yields the tables of rollouts that have no slot, the youngest first.

        The running rollouts have reserved no more than the pool has, so evicting all of these is always enough.
        """
        yield self._last_finished
        running = set(self._running.values())
        yield from (table for rollout, table in reversed(self._tables.items()) if rollout not in running)

    def _orders(self) -> Orders:
        layout = self._layout
        orders = layout.blank_orders()
        if isinstance(self._pool, RecurrentPool):
            orders = self._pool.with_swaps(orders)
        tiles = self._tiles.write(orders)
        if not layout.mixed:  # then all of them are sure to run
            self._drop_tiles(tiles)
        while self._to_look_up and len(self._looking_up) < LOOKUPS:
            rollout, lookup = self._to_look_up.popleft()
            orders.queries[len(self._looking_up)] = lookup.vector.view(np.int32)
            self._looking_up.append(rollout)
        if self._tiles and not layout.mixed:
            decode_steps = 0  # a slot may need pages that are still queued
        elif (self._waiting or self._looking_up) and len(self._running) < layout.slots:
            decode_steps = 2  # come back soon, because a tool's reply could fill a slot
        else:
            decode_steps = BURST_TOKENS
        return orders._replace(
            unfinished=bool(self._running or self._waiting or self._to_score or self._looking_up),
            lookups=len(self._looking_up) if layout.vector_width else None,
            prefill_passes=-(-tiles // layout.tiles),
            decode_steps=decode_steps,
            enough_stopped=-(-len(self._running) // 8),
            slots=self._slots,
            first_step=self._first_steps(),
            page_table=self._page_table,
        )
