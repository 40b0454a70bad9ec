"""The gated delta rule (Yang et al. 2024, "Gated Delta Networks"), over packed rows and over the sampler's states.

Each head has a state S, a float32 matrix of keys by values. For each token,

    S <- decay * S;    S <- S + k (strength * (v - k S));    out = q S.

Training and prefill take a chunk of tokens at once. Each token's correction, `strength * (v - k S)`, depends linearly
on those before it, so one triangular system gives them all. Only the state is passed from chunk to chunk.

Before that, a short causal convolution runs over the queries, the keys and the values. Both it and the state start
afresh at position 0, so nothing passes from one segment of a row to the next, or from one user of a slot to the next.

Here N counts chunks, C a chunk's tokens, H value heads, K and V the channels of a key and a value, W the tokens of the
convolution, and X all the channels that it runs over.
"""

import functools
import itertools
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental.layout import Layout, with_layout_constraint
from jax.sharding import PartitionSpec as P
from jax.typing import ArrayLike, DTypeLike

from mrsearch_jax.model.attention import only_row, set_rows
from mrsearch_jax.model.layers import matmul
from mrsearch_jax.model.sharding import HEADS, OWN_ROWS, is_on_one_device

MOST_CONVOLVED = 16  # the convolution must reach no further back than one tile of prefill

_CHUNK_TOKENS = 64
_SHORTEST_CHUNK = 16
_BY_CHANNEL = P(None, "model")

Owners = tuple[jax.Array, jax.Array | None]  # the `positions` and the `slots` of `cache.Tiles`


class DeltaInputs(NamedTuple):
    """What a layer has computed from each token."""

    # [B, T, X]. For each key head in turn: its query, its key, and the values that share them. So an equal part of the
    # channels has whole heads, and tensor parallelism moves none of them.
    query_key_value: jax.Array
    log_decay: jax.Array  # [B, T, H] in float32
    strength: jax.Array  # [B, T, H] in float32; the paper's beta


class _Memory(NamedTuple):
    """What L layers remember of some sequences, with a row for each."""

    matrices: jax.Array  # [L, row, H, K, V] in float32
    tails: jax.Array  # [L, row, W - 1, X] the last inputs of the convolution


class States(NamedTuple):
    """The sampler's recurrent states. The slots have arrays of their own, so that decoding updates them in place."""

    of_slots: _Memory
    parked: _Memory  # those of rollouts that have given up their slots


class _Tokens(NamedTuple):
    """The operands of the delta rule, for each token and value head."""

    q: jax.Array  # [..., H, K]
    k: jax.Array  # [..., H, K]
    v: jax.Array  # [..., H, V]
    log_decay: jax.Array  # [..., H]
    strength: jax.Array  # [..., H]


@dataclass(frozen=True)
class DeltaNet:
    """The shape of a recurrent layer, and its operations. Like `Attention`, it holds no arrays."""

    key_heads: int
    value_heads: int
    key_width: int
    value_width: int
    convolved: int  # the tokens that the convolution spans

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_width + self.value_heads * self.value_width

    @property
    def state_numbers(self) -> int:
        return self.value_heads * self.key_width * self.value_width

    @property
    def chunk_tokens(self) -> int:
        """The tokens of a chunk in training. If it were longer than a head is wide, its system would cost most."""
        return max(math.gcd(self.key_width, _CHUNK_TOKENS), _SHORTEST_CHUNK)

    def over_rows(self, positions_BT: jax.Array, inputs: DeltaInputs, kernel_WX: jax.Array) -> jax.Array:
        """Returns the outputs for packed rows that share no prefixes, [B, T, H, V]. Each device must get one row."""

        def on_each_device(positions_BT: jax.Array, inputs: DeltaInputs, kernel_WX: jax.Array) -> jax.Array:
            return self._over_row(only_row(positions_BT), only_row(inputs), kernel_WX)[None]

        if not is_on_one_device():
            specs = (P("data"), HEADS, _BY_CHANNEL)
            on_each_device = jax.shard_map(on_each_device, in_specs=specs, out_specs=HEADS, check_vma=False)
        return on_each_device(positions_BT, inputs, kernel_WX)

    def empty_states(self, layers: int, slots: int, parked: int, dtype: DTypeLike) -> States:
        """Returns so many states for each layer on each data shard."""
        devices = jax.sharding.get_abstract_mesh().shape["model"]

        def zeros(rows: int) -> _Memory:
            return _Memory(
                matrices=jnp.zeros((layers, rows, self.value_heads // devices, self.key_width, self.value_width)),
                tails=jnp.zeros((layers, rows, self.convolved - 1, self.channels // devices), dtype),
            )

        @jax.shard_map(in_specs=(), out_specs=OWN_ROWS, check_vma=False)
        def on_each_device() -> States:
            return States(zeros(slots), zeros(parked))

        return on_each_device()

    @jax.jit(static_argnames="self")  # so that unrolled layers are traced once
    def over_states(
        self, groups: list[Owners], states: States, layer: ArrayLike, inputs: DeltaInputs, kernel_WX: jax.Array
    ) -> tuple[jax.Array, States]:
        """Continues the states of one layer. Returns the outputs, [B, T, H, V], and the new states.

        The T tokens are those of all the groups of tiles, one group after another. Padding changes no state.
        """
        specs = (P("data"), OWN_ROWS, P(), HEADS, _BY_CHANNEL)

        @jax.shard_map(in_specs=specs, out_specs=(HEADS, OWN_ROWS), check_vma=False)
        def on_each_device(
            groups: list[Owners], memory: _Memory, layer: ArrayLike, inputs: DeltaInputs, kernel_WX: jax.Array
        ) -> tuple[jax.Array, _Memory]:
            groups = only_row(groups)
            bounds = itertools.accumulate((positions_ST.size for positions_ST, _ in groups), initial=0)
            outputs = []
            for (positions_ST, slots_S1), (start, end) in zip(groups, itertools.pairwise(bounds), strict=True):
                own = DeltaInputs(*(x[0, start:end].reshape(*positions_ST.shape, -1) for x in inputs))
                if slots_S1 is None:
                    out, memory = self._decode(positions_ST, memory, layer, own, kernel_WX)
                else:
                    out, memory = self._prefill(positions_ST, slots_S1[:, 0], memory, layer, own, kernel_WX)
                outputs.append(out)
            # Otherwise XLA gives each loop a layout of its own, and transposes all the states between them.
            matrices = with_layout_constraint(memory.matrices, Layout(tuple(range(memory.matrices.ndim))))
            return jnp.concatenate(outputs)[None], memory._replace(matrices=matrices)

        out_BTHV, of_slots = on_each_device(groups, states.of_slots, layer, inputs, kernel_WX)
        return out_BTHV, states._replace(of_slots=of_slots)

    # The rest sees one device's arrays, without the leading axis.

    def _tokens(self, positions: jax.Array, inputs: DeltaInputs, window: jax.Array, kernel_WX: jax.Array) -> _Tokens:
        """Returns the operands of T tokens. `window` is the `query_key_value` of these and the W - 1 before."""
        T = positions.shape[-1]
        mixed: Any = 0
        for tap, weights_X in enumerate(kernel_WX.astype(jnp.float32)):
            is_same_sequence = positions[..., None] >= self.convolved - 1 - tap
            mixed += jnp.where(is_same_sequence, window[..., tap : tap + T, :], 0) * weights_X
        mixed = jax.nn.silu(mixed).astype(window.dtype)

        by_key_head = mixed.reshape(*positions.shape, -1, self.channels // self.key_heads)
        q, k, v = jnp.split(by_key_head, [self.key_width, 2 * self.key_width], axis=-1)

        def of_length(x: jax.Array, length: float) -> jax.Array:
            wide = x.astype(jnp.float32)
            scaled = length * wide * jax.lax.rsqrt(jnp.square(wide).sum(-1, keepdims=True) + 1e-6)
            return jnp.repeat(scaled.astype(x.dtype), self.value_heads // self.key_heads, axis=-2)

        is_token = positions[..., None] >= 0
        return _Tokens(
            q=of_length(q, self.key_width**-0.5),
            k=of_length(k, 1),
            v=v.reshape(*positions.shape, -1, self.value_width),
            log_decay=jnp.where(is_token, inputs.log_decay, 0),
            strength=jnp.where(is_token, inputs.strength, 0),
        )

    def _over_row(self, positions_T: jax.Array, inputs: DeltaInputs, kernel_WX: jax.Array) -> jax.Array:
        window = jnp.pad(inputs.query_key_value, ((self.convolved - 1, 0), (0, 0)))
        tokens = self._tokens(positions_T, inputs, window, kernel_WX)
        size = math.gcd(len(positions_T), self.chunk_tokens)
        chunks, scores = _solve(tokens, positions_T, jnp.cumsum(positions_T == 0), size, tile=size)
        zeros = jnp.zeros((1, tokens.v.shape[1], self.key_width, self.value_width))
        _, results = jax.lax.scan(_advance, zeros, chunks)
        return _outputs(scores, *results)

    def _prefill(
        self,
        positions_ST: jax.Array,
        slots_S: jax.Array,
        memory: _Memory,
        layer: ArrayLike,
        inputs: DeltaInputs,
        kernel_WX: jax.Array,
    ) -> tuple[jax.Array, _Memory]:
        """Takes several tiles as one chunk, whether or not they belong to one slot, so that the loop is short."""
        S, T = positions_ST.shape
        per_chunk = min(max(_CHUNK_TOKENS // T, 1), S)

        def in_whole_chunks(x: jax.Array, padding: int = 0) -> jax.Array:
            return jnp.pad(x, [(0, -S % per_chunk)] + [(0, 0)] * (x.ndim - 1), constant_values=padding)

        positions_ST = in_whole_chunks(positions_ST, -1)
        inputs = jax.tree.map(in_whole_chunks, inputs)
        is_padding_S = positions_ST[:, 0] < 0
        slots_S = jnp.where(is_padding_S, -1, in_whole_chunks(slots_S))
        goes_on_S = jnp.append(slots_S[1:] == slots_S[:-1], False)  # the next tile continues this one
        rows_S = layer * memory.matrices.shape[1] + jnp.maximum(slots_S, 0)
        matrices, tails = (x.reshape(-1, *x.shape[2:]) for x in memory)

        new_STX = inputs.query_key_value
        kept = self.convolved - 1
        of_tile_before = jnp.roll(new_STX[:, -kept:], 1, axis=0)
        before = jnp.where(jnp.roll(goes_on_S, 1)[:, None, None], of_tile_before, tails[rows_S])
        window = jnp.concatenate([before, new_STX], axis=1)
        last_places = (positions_ST >= 0).sum(axis=1, keepdims=True) + jnp.arange(kept)
        new_tails = jnp.take_along_axis(window, last_places[..., None], axis=1)
        tails = set_rows(tails, rows_S, is_padding_S | goes_on_S, new_tails)

        tokens = _Tokens(*(x.reshape(-1, *x.shape[2:]) for x in self._tokens(positions_ST, inputs, window, kernel_WX)))
        chunks, scores = _solve(tokens, positions_ST.ravel(), jnp.repeat(slots_S, T), per_chunk * T, tile=T)
        # Of a slot's tiles in one chunk, only the last stores its state.
        is_superseded = goes_on_S.reshape(-1, per_chunk).at[:, -1].set(False) | is_padding_S.reshape(-1, per_chunk)

        def run_chunk(matrices: jax.Array, each: tuple[_Chunk, jax.Array, jax.Array]) -> tuple[jax.Array, tuple]:
            chunk, rows, is_superseded = each
            after, results = _advance(matrices[rows], chunk)
            return set_rows(matrices, rows, is_superseded, after), results

        matrices, results = jax.lax.scan(run_chunk, matrices, (chunks, rows_S.reshape(-1, per_chunk), is_superseded))
        memory = _Memory(matrices.reshape(memory.matrices.shape), tails.reshape(memory.tails.shape))
        return _outputs(scores, *results)[: S * T], memory

    def _decode(
        self, positions_S1: jax.Array, memory: _Memory, layer: ArrayLike, inputs: DeltaInputs, kernel_WX: jax.Array
    ) -> tuple[jax.Array, _Memory]:
        """Takes one token for each slot. Most of its cost is to read the states twice, and to write them."""
        positions_S11 = positions_S1[..., None]
        matrices_SHKV, tails = (jax.lax.dynamic_index_in_dim(x, layer, keepdims=False) for x in memory)
        window = jnp.concatenate([tails, inputs.query_key_value], axis=1)
        tokens = self._tokens(positions_S1, inputs, window, kernel_WX)
        q, k, v, log_decay, strength = (x[:, 0].astype(jnp.float32) for x in tokens)
        decay_SH1 = jnp.where(positions_S11 == 0, 0, jnp.exp(log_decay)[..., None])

        # Both read the old state, so that one pass over it serves them.
        at_key, at_query = (decay_SH1 * (x[..., None] * matrices_SHKV).sum(axis=2) for x in (k, q))
        correction_SHV = strength[..., None] * (v - at_key)
        out_SHV = at_query + (q * k).sum(-1, keepdims=True) * correction_SHV
        new = _Memory(
            matrices=decay_SH1[..., None] * matrices_SHKV + k[..., None] * correction_SHV[:, :, None],
            tails=jnp.where(positions_S11 < 0, tails, window[:, 1:]),
        )
        memory = jax.tree.map(lambda old, new: jax.lax.dynamic_update_index_in_dim(old, new, layer, 0), memory, new)
        return out_SHV.astype(window.dtype), memory


def swap_states(layers: list[States], pairs_BS2: jax.Array, counts_B: jax.Array) -> list[States]:
    """Returns the states after each data shard has made so many swaps, in order. A pair is a slot and a parked row."""

    @jax.shard_map(in_specs=(OWN_ROWS, P("data"), P("data")), out_specs=OWN_ROWS, check_vma=False)
    def on_each_device(layers: list[States], pairs_BS2: jax.Array, counts_B: jax.Array) -> list[States]:
        def swap_in_all(number: jax.Array, layers: list[States]) -> list[States]:
            slot, row = pairs_BS2[0, number]
            return [_swapped(states, slot, row) for states in layers]

        return jax.lax.fori_loop(0, counts_B[0], swap_in_all, layers)

    return on_each_device(layers, pairs_BS2, counts_B)


def _swapped(states: States, slot: jax.Array, row: jax.Array) -> States:
    def take(memory: _Memory, index: jax.Array) -> _Memory:
        return jax.tree.map(lambda x: jax.lax.dynamic_index_in_dim(x, index, 1), memory)

    def put(memory: _Memory, index: jax.Array, new: _Memory) -> _Memory:
        return jax.tree.map(lambda x, y: jax.lax.dynamic_update_index_in_dim(x, y, index, 1), memory, new)

    # Without the barrier, XLA may copy a whole array, to read it while it writes.
    leaving, coming = jax.lax.optimization_barrier((take(states.of_slots, slot), take(states.parked, row)))
    return States(put(states.of_slots, slot, coming), put(states.parked, row, leaving))


class _Chunk(NamedTuple):
    """All of a chunk that does not depend on the states before it. It has S tiles of T tokens.

    Each tile reads the state that its sequence had before the chunk, and gives the state after its own last token.
    """

    corrections: jax.Array  # [H, S, T, V] as they would be if the states were 0
    keys: jax.Array  # [H, S, T, K] what these read from the state is subtracted from the corrections
    queries: jax.Array  # [H, S, T, K] times the decay since the chunk began
    written_keys: jax.Array  # [H, S, C, K] times the decay until the tile's end; 0 for tokens that it does not see
    state_decay: jax.Array  # [H, S] until the tile's end


def _solve(
    tokens: _Tokens, positions_T: jax.Array, sequences_T: jax.Array, size: int, tile: int
) -> tuple[_Chunk, jax.Array]:
    """Returns the chunks of that `size`, and the weights with which each query reads its chunk's corrections.

    `sequences_T` is equal for the tokens of one sequence, which lie together.
    """
    q, k, v, log_decay_NHC, strength_NHC = (x.reshape(-1, size, *x.shape[1:]).swapaxes(1, 2) for x in tokens)
    sequences_N1C = sequences_T.reshape(-1, 1, size)
    sees_N1CC = (sequences_N1C[..., None] == sequences_N1C[..., None, :]) & jnp.tri(size, dtype=bool)

    # In bfloat16, a TPU would otherwise round these float32 operands too.
    precision = None if k.dtype == jnp.float32 else jax.lax.Precision.HIGH

    # The decay between two tokens is summed from its own terms. A difference of running sums would lose digits.
    seen_decay_NHCC = jnp.where(sees_N1CC, log_decay_NHC[..., None, :], 0)
    between_NHCC = jnp.matmul(seen_decay_NHCC, jnp.tri(size, k=-1), precision=precision)
    decay_NHCC = jnp.where(sees_N1CC, jnp.exp(between_NHCC), 0)
    began_here_N1C = (sees_N1CC & (positions_T.reshape(-1, 1, 1, size) == 0)).any(-1)
    state_decay_NHC = jnp.where(began_here_N1C, 0, jnp.exp(seen_decay_NHCC.sum(-1)))

    overlaps_NHCC = strength_NHC[..., None] * decay_NHCC * matmul("nhik,nhjk->nhij", k, k)
    solution_NHCC = _inverse(overlaps_NHCC, precision) * strength_NHC[..., None, :]
    ends = slice(tile - 1, None, tile)

    def by_tile(x: jax.Array) -> jax.Array:
        return x.reshape(*x.shape[:2], -1, tile, x.shape[-1])

    chunks = _Chunk(
        corrections=by_tile(matmul("nhij,nhjv->nhiv", solution_NHCC, v)),
        keys=by_tile(matmul("nhij,nhjk->nhik", solution_NHCC * state_decay_NHC[..., None, :], k)).astype(k.dtype),
        queries=by_tile(q * state_decay_NHC[..., None]).astype(k.dtype),
        written_keys=(decay_NHCC[:, :, ends, :, None] * k[:, :, None]).astype(k.dtype),
        state_decay=state_decay_NHC[:, :, ends],
    )
    return chunks, (decay_NHCC * matmul("nhik,nhjk->nhij", q, k)).astype(k.dtype)


def _advance(states_SHKV: jax.Array, chunk: _Chunk) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
    """Returns the state after each tile, and for each token its correction and what it reads from the old state."""
    H, _, _, V = chunk.corrections.shape
    dtype = chunk.keys.dtype
    rounded = states_SHKV.astype(dtype)
    corrections_HCV = (chunk.corrections - matmul("hstk,shkv->hstv", chunk.keys, rounded)).reshape(H, -1, V)
    corrections_HCV = corrections_HCV.astype(dtype)
    from_state_HCV = matmul("hstk,shkv->hstv", chunk.queries, rounded).reshape(H, -1, V)
    written_SHKV = matmul("hsck,hcv->hskv", chunk.written_keys, corrections_HCV).swapaxes(0, 1)
    return chunk.state_decay.T[..., None, None] * states_SHKV + written_SHKV, (corrections_HCV, from_state_HCV)


def _outputs(scores_NHCC: jax.Array, corrections_NHCV: jax.Array, from_state_NHCV: jax.Array) -> jax.Array:
    """Returns each token's output, [T, H, V]."""
    _, H, _, V = corrections_NHCV.shape
    out_NHCV = from_state_NHCV + matmul("nhij,nhjv->nhiv", scores_NHCC, corrections_NHCV)
    return out_NHCV.astype(corrections_NHCV.dtype).swapaxes(1, 2).reshape(-1, H, V)


@functools.partial(jax.custom_vjp, nondiff_argnums=(1,))
def _inverse(a_NHCC: jax.Array, precision: jax.lax.Precision | None) -> jax.Array:
    """Returns the inverse of the identity plus the part of `a` below its diagonal, by matmuls alone.

    Each level joins the inverses of neighbouring blocks on the diagonal into that of a block twice the size. A power
    series would take as many matmuls, but its terms overflow if the keys repeat.
    """
    size = a_NHCC.shape[-1]
    index = jnp.arange(size)

    def between_pairs(level: ArrayLike) -> jax.Array:
        block = index >> level
        return jnp.where((block[:, None] == block + 1) & (block % 2 == 0), a_NHCC, 0)

    def join(level: jax.Array, inverse: jax.Array) -> jax.Array:
        return inverse - _product(inverse, between_pairs(level), inverse, precision)

    return jax.lax.fori_loop(1, (size - 1).bit_length(), join, jnp.eye(size) - between_pairs(0))


def _product(a: jax.Array, b: jax.Array, c: jax.Array, precision: jax.lax.Precision | None) -> jax.Array:
    return jnp.matmul(jnp.matmul(a, b, precision=precision), c, precision=precision)


def _inverse_forward(a_NHCC: jax.Array, precision: jax.lax.Precision | None) -> tuple[jax.Array, jax.Array]:
    inverse = _inverse(a_NHCC, precision)
    return inverse, inverse


def _inverse_backward(precision: jax.lax.Precision | None, inverse: jax.Array, grad: jax.Array) -> tuple[jax.Array]:
    return (-jnp.tril(_product(inverse.mT, grad, inverse.mT, precision), -1),)


_inverse.defvjp(_inverse_forward, _inverse_backward)
