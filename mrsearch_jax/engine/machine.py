"""The device's half of the engine. In each round it takes orders from the host, prefills, and then decodes.

With mixed passes, chunked prefill runs within the passes that decode. So the weights are read once for both, and no
slot waits for another's prompt. A round may then end before all its passes have run, and the host reorders the rest.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from mrsearch_jax.engine.host import Host, as_bits, as_float
from mrsearch_jax.engine.lookup import DeviceIndex, best_rows
from mrsearch_jax.engine.messages import Layout, Orders, Report, Slots
from mrsearch_jax.engine.stops import STATE_SHIFT
from mrsearch_jax.model.cache import Cache, CachedDecoder, Tiles
from mrsearch_jax.model.decoder import Decoder

_BUCKET = 128


@dataclass(frozen=True)
class Sampling:
    """How tokens are drawn. `temperature` and `top_p` may be traced, and None leaves that stage out of the program."""

    temperature: ArrayLike | None  # None is greedy
    top_p: ArrayLike | None
    top_k: int  # 0 keeps all


class Totals(NamedTuple):
    """Sums over all that has been sampled."""

    tokens: jax.Array
    entropy: jax.Array
    log_prob: jax.Array
    decode_steps: jax.Array
    prefill_passes: jax.Array


class _Loop(NamedTuple):
    cache: Cache
    report: Report
    totals: Totals


def sample_rollouts(
    policy: Decoder,
    key: jax.Array,
    stop_table: jax.Array,
    index: DeviceIndex | None,
    *,
    host: Host,
    exchange: Callable[[int, Report], Orders],
    layout: Layout,
    sampling: Sampling,
    after_round: Callable[[jax.Array], jax.Array] = lambda fault: fault,
) -> tuple[Totals, jax.Array]:
    """Runs every rollout that the host has, and returns the totals and a fault flag. The tokens stay on the host.

    `after_round` does any other work that agents wait for, such as scoring. It takes the fault flag and returns it.
    """
    assert bool(layout.parked_states) == policy.backend.is_recurrent, "the layout is that of another model"
    model = CachedDecoder(policy)

    def tiles_of(number: jax.Array, orders: Orders) -> Tiles:
        """Returns the tiles of one prefill pass."""
        slots = orders.tile_slot[:, number, :, None]
        tables = jnp.take_along_axis(orders.page_table, slots, axis=1)
        return Tiles(orders.tile_tokens[:, number], orders.tile_positions[:, number], tables, slots)

    @jax.named_scope("prefill")
    def prefill(cache: Cache, orders: Orders) -> Cache:
        def one_pass(number: jax.Array, cache: Cache) -> Cache:
            return model.one_pass(cache, tiles_of(number, orders))[0]

        return jax.lax.fori_loop(0, orders.prefill_passes.max(), one_pass, cache)

    def draw_for_slot(slot: Slots, log_probs_V: jax.Array) -> jax.Array:
        slot_key = key
        for number in (slot.rollout, slot.call, slot.offset):
            slot_key = jax.random.fold_in(slot_key, number)
        return draw(slot_key, log_probs_V, sampling)

    def decode_step(step: jax.Array, loop: _Loop, orders: Orders, *prefilled: Tiles) -> _Loop:
        """Samples one token for each live slot. A mixed pass also prefills some tiles."""
        slots = loop.report.slots
        live = (slots.remaining > 0) & (step >= orders.first_step)
        positions = jnp.where(live, slots.position, -1)
        own = Tiles(slots.token[..., None], positions[..., None], orders.page_table)
        cache, hidden = model.one_pass(loop.cache, *prefilled, own)
        log_probs = model.head(hidden[:, :, 0], 1.0 if sampling.temperature is None else sampling.temperature)
        token = jax.vmap(jax.vmap(draw_for_slot))(slots, log_probs)
        log_prob = jnp.where(live, jnp.take_along_axis(log_probs, token[..., None], axis=-1)[..., 0], 0)
        entropy = jnp.where(live, -(jnp.exp(log_probs) * log_probs).sum(-1), 0)

        entry = stop_table[slots.stop_state, token]
        advanced = slots._replace(
            token=token,
            position=slots.position + 1,
            remaining=jnp.where(entry & slots.stop_bits, 0, slots.remaining - 1),
            stop_state=entry >> STATE_SHIFT,
            offset=slots.offset + 1,
        )
        report = loop.report._replace(
            slots=jax.tree.map(lambda new, old: jnp.where(live, new, old), advanced, slots),
            tokens=loop.report.tokens.at[..., step].set(token),
            log_probs=loop.report.log_probs.at[..., step].set(as_bits(log_prob)),
        )
        added = (live.sum(), entropy.sum(), log_prob.sum(), 1, 0)
        return _Loop(cache, report, Totals(*map(jnp.add, loop.totals, added)))

    @jax.named_scope("lookup")
    def look_up(index: DeviceIndex, orders: Orders, found: jax.Array) -> jax.Array:
        """Searches the index on the devices, if any shard has a query."""
        queries_QD = as_float(orders.queries).reshape(-1, layout.vector_width)
        trips = jnp.minimum(orders.lookups.max(), 1)
        return jax.lax.fori_loop(
            0, trips, lambda *_: best_rows(index, queries_QD, layout.candidates).reshape(found.shape), found
        )

    def one_round(state: tuple[_Loop, jax.Array, jax.Array]) -> tuple[_Loop, jax.Array, jax.Array]:
        loop, *_ = state
        orders, fault = host.call(exchange, loop.report, layout.blank_orders())
        live_at_start = (orders.slots.remaining > 0).sum()

        def keep_decoding(state: tuple[jax.Array, _Loop]) -> jax.Array:
            step, loop = state
            stopped = live_at_start - (loop.report.slots.remaining > 0).sum()
            return (step < orders.decode_steps.min()) & (stopped < orders.enough_stopped.sum())

        def keep_mixing(state: tuple[jax.Array, _Loop]) -> jax.Array:
            return keep_decoding(state) & (state[0] < orders.prefill_passes.max())

        def mixed_pass(state: tuple[jax.Array, _Loop]) -> tuple[jax.Array, _Loop]:
            step, loop = state
            return step + 1, decode_step(step, loop, orders, tiles_of(step, orders))

        def decode_pass(state: tuple[jax.Array, _Loop]) -> tuple[jax.Array, _Loop]:
            step, loop = state
            return step + 1, decode_step(step, loop, orders)

        steps = jnp.int32(0)
        loop = loop._replace(report=loop.report._replace(slots=orders.slots))
        if layout.parked_states:
            with jax.named_scope("swap"):
                loop = loop._replace(cache=loop.cache.with_states_swapped(orders.swapped, orders.swaps))
        if layout.mixed:
            with jax.named_scope("mixed"):
                steps, loop = jax.lax.while_loop(keep_mixing, mixed_pass, (steps, loop))
            passes = steps
            loop = loop._replace(report=loop.report._replace(mixed_passes=host.per_shard(passes)))
        else:
            passes = orders.prefill_passes.max()
            loop = loop._replace(cache=prefill(loop.cache, orders))
        loop = loop._replace(totals=loop.totals._replace(prefill_passes=loop.totals.prefill_passes + passes))
        with jax.named_scope("decode"):
            steps, loop = jax.lax.while_loop(keep_decoding, decode_pass, (steps, loop))
        report = loop.report._replace(busy=host.per_shard(steps + passes))
        if index is not None:
            report = report._replace(found=look_up(index, orders, report.found))
        return loop._replace(report=report), orders.unfinished.any(), after_round(fault)

    def has_work(state: tuple[_Loop, jax.Array, jax.Array]) -> jax.Array:
        _, unfinished, fault = state
        return unfinished & ~fault

    cache = model.empty_cache(layout.pages, layout.page_tokens, layout.slots, layout.parked_states)
    start = _Loop(cache, host.per_shard(layout.blank_report()), Totals(*jnp.zeros(len(Totals._fields))))
    with jax.named_scope("sample"):
        loop, _, fault = jax.lax.while_loop(has_work, one_round, (start, jnp.bool(True), jnp.bool(False)))
    return loop.totals, fault


def draw(key: jax.Array, log_probs_V: jax.Array, sampling: Sampling) -> jax.Array:
    """Returns a token, without a sort and without a random number for every token.

    `log_probs_V` are already at the sampling temperature. Top-k is applied first, and then top-p.
    Tokens that tie at a cut are all kept.
    """
    if sampling.temperature is None:
        return jnp.argmax(log_probs_V)
    probs_V = jnp.exp(log_probs_V)
    if 0 < sampling.top_k < probs_V.size:
        probs_V = _keep_likeliest(probs_V, jnp.ones_like(probs_V), sampling.top_k)
    if sampling.top_p is not None:
        probs_V = _keep_likeliest(probs_V, probs_V, sampling.top_p * probs_V.sum())
    # Draw a bucket by its total, and then a token within it. The distribution is the same, for fewer random numbers.
    buckets = jnp.pad(probs_V, (0, -probs_V.size % _BUCKET)).reshape(-1, _BUCKET)
    bucket_key, token_key = jax.random.split(key)
    bucket = jax.random.categorical(bucket_key, jnp.log(buckets.sum(axis=1)))
    return bucket * _BUCKET + jax.random.categorical(token_key, jnp.log(buckets[bucket]))


def _keep_likeliest(probs_V: jax.Array, sizes_V: jax.Array, wanted: ArrayLike) -> jax.Array:
    """Zeroes all but the fewest likeliest tokens whose sizes add up to `wanted`. It finds the threshold bit by bit."""
    bits_V = jax.lax.bitcast_convert_type(probs_V, jnp.int32)  # positive floats order as their bits do

    def try_bit(index: jax.Array, threshold: jax.Array) -> jax.Array:
        higher = threshold | (1 << 29 >> index)
        return jnp.where(jnp.where(bits_V >= higher, sizes_V, 0).sum() >= wanted, higher, threshold)

    return jnp.where(bits_V >= jax.lax.fori_loop(0, 30, try_bit, jnp.int32(0)), probs_V, 0)
