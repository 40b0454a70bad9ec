"""The tuner of `check`: it times a config's real shapes on each candidate path, to find the fastest on these devices.

A few layers with random weights stand in for the model. One field is varied at a time. A value is kept if it is faster,
and if all that it computes agrees with the config's own path.
"""

import dataclasses
import math
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import PartitionSpec as P

from mrsearch_jax.config.fields import Config
from mrsearch_jax.engine.messages import TILE_TOKENS
from mrsearch_jax.errors import Outage
from mrsearch_jax.model.architecture import Architecture
from mrsearch_jax.model.attention.plain import PlainAttention
from mrsearch_jax.model.cache import Cache, CachedDecoder, Tiles
from mrsearch_jax.model.decoder import Decoder, abstract_decoder
from mrsearch_jax.model.sharding import make_mesh, shardings_of
from mrsearch_jax.perf.profiling import least_seconds
from mrsearch_jax.perf.steps import engine_layout
from mrsearch_jax.runtime import multihost
from mrsearch_jax.sizing.memory import Lengths, row_tokens

_LAYERS = 2  # of the stand-in, unless a period has more
_VOCABULARY = 512
_PASSES = 16  # that are timed in one call, as passes share one call in a step
_WORTH_IT = 0.97  # a candidate must take at most this share of the time
_TOLERANCE = 0.05  # of an array's norm, by which it may differ from that of the config's own path
_FULL = 0.85  # the share of slots, and of a row, that real tokens fill


class Timing(NamedTuple):
    seconds: float  # projected, for that phase of a whole step
    values: Sequence[np.ndarray]  # what it computed; every path must give the same


def sensitive_weights(like: Decoder) -> Decoder:
    """Returns random weights under which it matters which keys attention reads. `like` gives their shapes."""

    def make() -> Decoder:
        model = Decoder(like.architecture, like.dtype, nnx.Rngs(0), like.backend)
        for block, _ in model.period:
            if hasattr(block, "query_norm"):
                block.query_norm[...] += 1
            elif hasattr(block, "query"):
                block.query[...] *= 8
        return model

    return jax.jit(make, out_shardings=shardings_of(like))()


class Tuner:
    def __init__(self, config: Config, architecture: Architecture, fixed: Collection[str] = ()) -> None:
        """`config` has all its sizes. The `fixed` fields, such as "engine.kernels", are left as they are."""
        self.config = config
        self.changes: dict[str, Any] = {}
        self._fixed = fixed
        self._mesh = make_mesh(**config.mesh)
        self._real = architecture
        layers = max(min(architecture.layers, _LAYERS), len(architecture.period))
        self._stand_in = dataclasses.replace(
            architecture, layers=layers, vocabulary=_VOCABULARY, known_tokens=_VOCABULARY
        )
        lengths = Lengths()
        self._rollout_tokens = lengths.final_context(config)
        self._shard_tokens = config.questions_per_step * config.group_size * self._rollout_tokens / config.mesh.data
        self._sampled_share = lengths.sampled(config) / (lengths.sampled(config) + lengths.given(config))

    @property
    def flags(self) -> list[str]:
        return [f"--config.{field}={value}" for field, value in self.changes.items()]

    def first_trial_operations(self) -> float:
        """Returns one device's FLOPs in the first trial, which tell beforehand whether it is too slow to tune."""
        return 3 * 4 * self._stand_in.forward_operations[0] * row_tokens(self.config)

    def run(self, seconds: float) -> str:
        """Tries candidates for about that long. Fills `changes`, and returns a summary."""
        start = time.monotonic()
        phases: dict[str, Callable[[Config], Timing]] = {"sampling": self._sampling, "updating": self._updating}
        own = {name: measure(self.config) for name, measure in phases.items()}
        best = dict(own)
        longest_trial = time.monotonic() - start
        tried = 1
        left_out = 0
        refused = []
        for field, value, affected in self._candidates():
            # Every host must come to the same decision, so the slowest one's clock counts.
            if max(multihost.gather(time.monotonic() - start + longest_trial)) > seconds:
                left_out += 1
                continue
            began = time.monotonic()
            candidate = self.config.with_values(self.changes | {field: value})
            found = {name: _attempt(phases[name], candidate, own[name]) for name in affected}
            if _total(found) == math.inf:
                refused.append(f"{field}={value}")
            elif _total(found) < _WORTH_IT * _total({name: best[name] for name in affected}):
                best |= found
                self.changes[field] = value
            longest_trial = max(longest_trial, time.monotonic() - began)
            tried += 1

        parts = ", ".join(f"{name} {timing.seconds:.1f}" for name, timing in best.items())
        summary = f"a step is projected at {_total(best):.1f} s ({parts}), the fastest of {tried} settings"
        if left_out:
            summary += f"; {left_out} more did not fit in --limit"
        if refused:
            summary += f"; {' and '.join(refused)} failed or computed other values"
        if self.changes:
            summary += f". With {' '.join(self.flags)}; without, {_total(own):.1f} s"
        return summary

    def _candidates(self) -> Iterator[tuple[str, Any, tuple[str, ...]]]:
        """Yields a field, a value and the phases that it affects. Those that may gain most come first.

        None needs more memory than the config's own path.
        """
        engine = self.config.engine
        backend = self._abstract(self.config).backend
        has_kernels = type(backend.attention) is not PlainAttention
        options: list[tuple[str, Collection[Any], tuple[str, ...]]] = []
        if has_kernels and backend.platform == "tpu":
            options += [
                ("cache_kernel", ("ragged", "paged"), ("sampling",)),
                ("cache_block", (2048, 1024, 512), ("sampling",)),
                ("row_block", (1024, 512, 2048), ("updating",)),
                ("skip_blocks", (True, False), ("updating",)),
            ]
        options.append(("mixed_passes", (True, False), ("sampling",)))
        if self.config.mesh.model > 1:
            options.append(("split_rows", (False,), ("updating",)))
        if has_kernels:
            options.append(("kernels", (False,), ("sampling", "updating")))
        for name, values, affected in options:
            if f"engine.{name}" not in self._fixed:
                yield from ((f"engine.{name}", value, affected) for value in values if value != engine[name])

    def _abstract(self, config: Config) -> Decoder:
        return abstract_decoder(self._stand_in, self._mesh, config)

    def _measure(
        self, config: Config, function: Callable[..., Any], checked: tuple, timed: Sequence[tuple]
    ) -> tuple[list[np.ndarray], list[float]]:
        """Returns the arrays from `function(model, *checked)`, and its seconds for each of the `timed` arguments.

        It is compiled once. The seconds are scaled up to all the model's layers.
        """
        like = self._abstract(config)
        with jax.set_mesh(self._mesh), like.precision():
            model = sensitive_weights(like)
            run = jax.jit(function, out_shardings=P(), compiler_options=like.backend.compiler_options)
            values = [np.asarray(array, np.float32) for array in run(model, *checked)]
            seconds = [max(multihost.gather(least_seconds(run, model, *each, tries=3))) for each in timed]
        return values, [each * self._real.layers / self._stand_in.layers for each in seconds]

    def _sampling(self, config: Config) -> Timing:
        """Prefills some slots' contexts, in mixed passes if the config has them, and then decodes."""
        layout = engine_layout(config, self._stand_in)
        rng = np.random.default_rng(0)
        # The slots stand anywhere in a rollout, at the end of a tile. Each tile of a pass belongs to one of the first.
        ends = rng.integers(1, max((self._rollout_tokens - 1) // TILE_TOKENS, 1) + 1, layout.slots) * TILE_TOKENS
        ends = ends.clip(max=config.context_tokens - 1)
        owners = np.arange(layout.tiles) % layout.slots
        pages = layout.slots * layout.pages_per_slot
        tables = rng.permutation(pages).reshape(layout.slots, -1)

        def tiles_at(positions: Any, slots: np.ndarray) -> Tiles:
            tokens = (positions + 7 * slots[:, None]) % _VOCABULARY
            columns = (tokens, jnp.maximum(positions, -1), tables[slots], slots[:, None])
            return Tiles(*(jnp.broadcast_to(jnp.int32(x), (config.mesh.data, *x.shape)) for x in columns))

        def passes(model: Decoder, prefills: jax.Array, decodes: jax.Array) -> list[jax.Array]:
            """Returns the hidden states of the first token that the slots decode, and of the last."""
            cached = CachedDecoder(model)

            def decode(cache: Cache, is_live: Any, *prefilled: Tiles) -> tuple[Cache, jax.Array]:
                own = tiles_at(jnp.where(is_live, ends[:, None], -1), np.arange(layout.slots))._replace(slots=None)
                cache, hidden = cached.one_pass(cache, *prefilled, own)
                return cache, hidden[0, owners, 0].astype(jnp.float32)

            def prefill_pass(number: jax.Array, carry: tuple[Cache, jax.Array]) -> tuple[Cache, jax.Array]:
                cache, hidden = carry
                starts = ends[owners, None] - (prefills - number) * TILE_TOKENS
                tiles = tiles_at(starts + np.arange(TILE_TOKENS), owners)
                if not layout.mixed:
                    return cached.one_pass(cache, tiles)[0], hidden
                # Decoding changes a recurrent state. So if the values are to be compared, it waits for the last tile.
                return decode(cache, (number == prefills - 1) | (decodes == 0), tiles)

            def decode_pass(number: jax.Array, carry: tuple[Cache, jax.Array, jax.Array]) -> tuple:
                cache, first, _ = carry
                cache, hidden = decode(cache, True)
                return cache, first if layout.mixed else jnp.where(number == 0, hidden, first), hidden

            cache = cached.empty_cache(pages, layout.page_tokens, layout.slots)
            zeros = jnp.zeros((len(owners), self._stand_in.width))
            cache, first = jax.lax.fori_loop(0, prefills, prefill_pass, (cache, zeros))
            return list(jax.lax.fori_loop(0, decodes, decode_pass, (cache, first, zeros))[1:])

        whole_contexts = -(-int(ends[owners].max()) // TILE_TOKENS)
        checked = (whole_contexts, 1 if layout.mixed else 2)  # either way, each slot decodes twice
        values, seconds = self._measure(config, passes, checked, [(_PASSES, 0), (0, _PASSES)])
        prefills = self._shard_tokens * (1 - self._sampled_share) / (layout.tiles * TILE_TOKENS) / _FULL
        decodes = self._shard_tokens * self._sampled_share / layout.slots / _FULL
        if layout.mixed:
            decodes = max(decodes - prefills, 0)
        return Timing((prefills * seconds[0] + decodes * seconds[1]) / _PASSES, values)

    def _updating(self, config: Config) -> Timing:
        """Runs a micro-batch forward and backward. Its rows are filled with copies of one rollout."""
        length = row_tokens(config)
        rows = self._abstract(config).backend.rows_per_shard(self._mesh)
        size = min(self._rollout_tokens, length)
        positions = np.arange(length, dtype=np.int32) % size
        # Only the last whole copy in the first row has a gradient, so that paths with other rows give the same.
        last = slice((length // size - 1) * size, length // size * size)
        d_last = np.random.default_rng(0).normal(size=(size, 1)).astype(np.float32)

        def micro_batch(model: Decoder) -> list[jax.Array]:
            positions_BT = jnp.broadcast_to(positions, (rows * config.mesh.data, length))
            states, backward = jax.vjp(
                lambda weights: weights(positions_BT % _VOCABULARY, positions_BT, bool(config.engine.remat)), model
            )
            own = states[0, last]
            (grads,) = backward(jnp.zeros_like(states).at[0, last].set((own * d_last).astype(states.dtype)))
            # Each matrix's gradient is summed over its rows, so that all of it must be computed, and little fetched.
            return [own, *(grad.sum(axis=1) for grad in jax.tree.leaves(grads.layers) if grad.ndim == 3)]

        values, [seconds] = self._measure(config, micro_batch, (), [()])
        layers, head = self._real.forward_operations  # the head is counted at the layers' rate
        micro_batches = config.ppo.epochs * self._shard_tokens / (rows * length) / _FULL
        return Timing(seconds * micro_batches * (1 + self._sampled_share * head / layers), values)


def _attempt(measure: Callable[[Config], Timing], config: Config, own: Timing) -> Timing:
    """Returns a candidate's timing. One that does not compile, or computes other values, is infinitely slow."""
    try:
        found = measure(config)
    except Outage:
        raise
    except Exception:  # the compiler raises many kinds
        return own._replace(seconds=math.inf)
    pairs = zip(found.values, own.values, strict=True)
    if all(np.linalg.norm(theirs - ours) <= _TOLERANCE * np.linalg.norm(ours) for theirs, ours in pairs):
        return found
    return own._replace(seconds=math.inf)


def _total(timings: dict[str, Timing]) -> float:
    return sum(timing.seconds for timing in timings.values())
