"""The scheduler against a stand-in device whose cache holds token ids, so that any misplaced page shows."""

import random
import threading
import zlib
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from toys import echo

from mrsearch_jax.engine.messages import Layout, Slots
from mrsearch_jax.engine.requests import Generate, Rollout, UseTool
from mrsearch_jax.engine.scheduler import Scheduler


def next_token(context, rollout):
    return zlib.crc32(np.array([*context, rollout % 2], np.int32).tobytes()) % 5  # so siblings often agree


def read(states, slot, token, position):
    """A slot's recurrent state is the tokens that it has read since position 0."""
    states[slot] = (*states[slot], token) if position else (token,)


def prefill(cache, states, orders, index, layout):
    columns = (orders.tile_slot[index], orders.tile_tokens[index], orders.tile_positions[index])
    for slot, tokens, positions in zip(*columns, strict=True):
        page, offset = np.divmod(positions[positions >= 0], layout.page_tokens)
        cache[orders.page_table[slot, page], offset] = tokens[positions >= 0]
        if layout.parked_states:
            for token, position in zip(tokens.tolist(), positions[positions >= 0].tolist(), strict=False):
                read(states, slot, token, position)


def run_on_fake_device(scheduler, layout, between=lambda: None):
    cache, report = np.full((layout.pages, layout.page_tokens), -1), layout.blank_report()
    states, parked = [()] * layout.slots, [()] * layout.parked_states
    for _ in range(100_000):
        orders = scheduler.exchange(report)
        if not orders.unfinished:
            return
        for slot, row in orders.swapped[: orders.swaps] if parked else ():
            states[slot], parked[row] = parked[row], states[slot]
        passes = min(orders.prefill_passes, orders.decode_steps, 3) if layout.mixed else orders.prefill_passes
        for index in range(0 if layout.mixed else passes):
            prefill(cache, states, orders, index, layout)
        slots, report = Slots(*np.array(orders.slots)), layout.blank_report()
        for step in range(min(orders.decode_steps, 3)):
            if layout.mixed and step < passes:
                prefill(cache, states, orders, step, layout)
            for slot in np.flatnonzero(slots.remaining * (step >= orders.first_step)):
                table, position = orders.page_table[slot], slots.position[slot]
                cache[table[position // layout.page_tokens], position % layout.page_tokens] = slots.token[slot]
                context = cache[table].ravel()[: position + 1]
                if parked:
                    read(states, slot, int(slots.token[slot]), position)
                    assert states[slot] == tuple(context.tolist())
                token = next_token(context, slots.rollout[slot])
                report.tokens[slot, step] = slots.token[slot] = token
                slots.position[slot] += 1
                slots.offset[slot] += 1
                slots.remaining[slot] = slots.remaining[slot] - 1 if token else 0
        report = report._replace(slots=slots, busy=1, mixed_passes=passes * layout.mixed)
        between()
    pytest.fail("the scheduler never finished")


def wandering_agent(prompt, limit, rng):
    """Appends, cuts its context anywhere, or starts again."""
    context = prompt
    for _ in range(rng.randint(0, 6)):
        context = context[: limit - 1]
        call = yield Generate(context, rng.randint(1, limit - len(context)))
        context = rng.choice([context + call.ids] * 3 + [context[: rng.randint(1, len(context))], prompt])
        if rng.random() < 0.7:
            context += yield UseTool(echo, tuple(rng.choices(range(2), k=rng.randint(0, 30))))
    return "done"


class LateWorkers:
    """Finishes tools in a random order, many exchanges later."""

    def __init__(self, rng):
        self.rng, self.pending = rng, []

    def submit(self, tool, arguments):
        self.pending.append((future := Future(), tool(arguments)))
        return future

    def sometimes_finish(self):
        if self.pending and self.rng.random() < 0.4:
            future, result = self.pending.pop(self.rng.randrange(len(self.pending)))
            future.set_result(result)


@pytest.mark.parametrize("seed", range(140))
def test_every_call_reads_exactly_its_context(seed):
    rng = random.Random(seed)
    layout = Layout(rng.randint(1, 4), rng.choice([45, 64, 700]), rng.choice([4, 16]), 16, ())
    if seed >= 40:  # with pools from one context up
        layout = replace(layout, mixed=seed % 8 < 6, cache_tokens=rng.choice([0, 1, 100, 1000, 10_000]))
    if seed >= 80:
        layout = replace(layout, parked_states=rng.choice([1, 2, 20]))
    prompts = [tuple(rng.choices(range(2), k=rng.randint(1, layout.context_tokens))) for _ in range(4)]
    agents = [wandering_agent(prompts[i // 4], layout.context_tokens, random.Random(seed + i)) for i in range(16)]
    rollouts = [Rollout(i, i // 4, agent) for i, agent in enumerate(agents)]
    late = LateWorkers(rng)
    with ThreadPoolExecutor(1) as prompt_workers:
        scheduler = Scheduler(layout, rollouts, prompt_workers if seed % 2 else late, bool(seed % 2))
        run_on_fake_device(scheduler, layout, late.sometimes_finish)
    for rollout in rollouts:
        assert rollout.result == "done"
        for call in rollout.calls:
            assert call.ids[-1] == 0 or len(call.ids) == call.request.max_tokens
            for index, token in enumerate(call.ids):
                assert token == next_token(call.request.context + call.ids[:index], rollout.index)


@pytest.mark.parametrize("slots", [1, 5])
def test_a_prompt_is_prefilled_once_and_a_turn_never_again(slots):
    def agent(number):
        context = tuple(range(65))
        for _ in range(3):
            context += (yield Generate(context, 4)).ids + (100 + number,) * 10

    layout = Layout(slots, 128, 16, 32, ())
    scheduler = Scheduler(layout, [Rollout(i, 0, agent(i)) for i in range(5)], None, True)
    run_on_fake_device(scheduler, layout)
    assert scheduler.counts["prefilled_tokens"] == 64 + 5 * 2 * 10


def test_a_larger_pool_keeps_the_pages_of_rollouts_that_wait():
    def agent(number):
        context = (number,) * 33
        for _ in range(3):
            context += (yield Generate(context, 1)).ids + (yield UseTool(echo, (9,)))

    def prefilled(cache_tokens):
        layout, late = Layout(2, 48, 4, 64, (), True, cache_tokens), LateWorkers(random.Random(0))
        scheduler = Scheduler(layout, [Rollout(i, i, agent(i)) for i in range(8)], late, False)
        run_on_fake_device(scheduler, layout, late.sometimes_finish)
        return scheduler.counts["prefilled_tokens"]

    assert prefilled(0) > prefilled(8 * 48) == 8 * (32 + 2)


@pytest.mark.parametrize("mixed", [False, True])
@pytest.mark.parametrize("parked", [1, 6])
def test_a_rollout_keeps_its_recurrent_state_while_it_waits(mixed, parked):
    """The pages would hold all eight, so it is for want of states that some must start later."""

    def agent(number):
        context = (number,) * 33
        for _ in range(3):
            context += (yield Generate(context, 1)).ids + (yield UseTool(echo, (9, 9)))

    layout, late = Layout(2, 48, 4, 64, (), mixed, 8 * 48, parked), LateWorkers(random.Random(0))
    scheduler = Scheduler(layout, [Rollout(i, i, agent(i)) for i in range(8)], late, False)
    run_on_fake_device(scheduler, layout, late.sometimes_finish)
    assert scheduler.counts["prefilled_tokens"] == 8 * (32 + 2 + 2)


def test_a_rollout_that_waits_gives_up_its_slot():
    """The only slot's first rollout gets its reply only once all the others have finished."""
    others_finished, order = threading.Event(), []

    def slow(arguments):
        assert others_finished.wait(30)
        return arguments

    def agent(number):
        yield Generate((1, 2, 3), 2)
        yield UseTool(echo if number else slow, None)
        yield Generate((1, 2, 3, 4), 2)
        order.append(number)
        if len(order) == 3:
            others_finished.set()

    layout = Layout(1, 64, 4, 16, ())
    with ThreadPoolExecutor(2) as workers:
        rollouts = [Rollout(i, i, agent(i)) for i in range(4)]
        run_on_fake_device(Scheduler(layout, rollouts, workers, False), layout)
    assert order[-1] == 0


def test_a_request_past_the_context_is_refused():
    def agent():
        yield Generate((1,) * 60, 5)

    layout = Layout(1, 64, 4, 16, ())
    with pytest.raises(ValueError, match="5 tokens after 60"):
        Scheduler(layout, [Rollout(0, 0, agent())], None, True).exchange(layout.blank_report())


def test_a_finished_group_is_found_without_looking_through_all_rollouts():
    class Counted(list):
        passes = 0

        def __iter__(self):
            self.passes += 1
            return super().__iter__()

    def agent():
        yield from ()

    rollouts = Counted(Rollout(i, i // 2, agent()) for i in range(200))
    groups = []
    layout = Layout(4, 64, 4, 16, ())
    Scheduler(layout, rollouts, None, True, on_group=groups.append).exchange(layout.blank_report())
    assert rollouts.passes < 10
    assert groups == [rollouts[i : i + 2] for i in range(0, 200, 2)]
