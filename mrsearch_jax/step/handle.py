"""How traced code reaches the host's `Rollouts`: it is sent a record of each call, and packed rows on request.

Each public method is traced, and has a callback for one data shard beside it. Floats travel as their bits.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from mrsearch_jax.engine.host import Host, as_bits, as_float
from mrsearch_jax.engine.packing import Row, Segment, blank_row, fill_row, pack, segments_of, spans
from mrsearch_jax.engine.requests import Call, Rollout
from mrsearch_jax.errors import UserError
from mrsearch_jax.model.kernels import Backend
from mrsearch_jax.model.sharding import OWN_ROWS
from mrsearch_jax.rl.credit import Records
from mrsearch_jax.step.rollouts import Rollouts

# These run on the host, for one data shard. A record is the number under which a call is packed.
Select = Callable[[int, np.ndarray], list[Segment]]  # (shard, a message from the device) -> what to pack
Receive = Callable[[int, int, Call, np.ndarray], None]  # (shard, record, call, a number for each of its tokens)


class Rows:
    """Packs sequences into rows on the host, and fetches them one micro-batch at a time."""

    def __init__(self, host: Host, length: int, backend: Backend) -> None:
        self._host = host
        self._length = length
        self._backend = backend
        self._per_shard = backend.rows_per_shard(host.mesh)

    def pack(self, select: Select, message: jax.Array, counter: str = "") -> tuple[jax.Array, jax.Array]:
        """Returns the most micro-batches that any shard has, and a fault flag. `counter` names them in the metrics."""
        counts, fault = self._host.call(functools.partial(self._pack, select, counter), message, 0)
        return counts.max(), fault

    def _pack(self, select: Select, counter: str, shard: int, message: np.ndarray) -> int:
        rollouts = self._host.state.rollouts
        rows = pack(select(shard, message), self._length, self._backend.shares_prefixes)
        rollouts.packed[shard] = rows
        if counter:
            rollouts.counts[f"{counter}_rows"] += len(rows)
            rollouts.counts[f"{counter}_row_tokens"] += sum(segment.size for row in rows for segment in row)
        return -(-len(rows) // self._per_shard)

    def fetch(self, index: jax.Array, signals: Sequence[str] = ()) -> tuple[Row, jax.Array]:
        """Returns the rows of one micro-batch, [B, T], with these token signals, and a fault flag."""
        like = blank_row(self._per_shard, self._length, signals=signals)
        rows, fault = self._host.call(functools.partial(self._fetch, signals), self._host.per_shard(index), like)
        rows = jax.tree.map(all_shards, rows)
        if self._backend.split_rows:
            rows = jax.lax.with_sharding_constraint(rows, OWN_ROWS)
        return rows, fault

    def _fetch(self, signals: Sequence[str], shard: int, index: np.ndarray) -> Row:
        rows = [fill_row(segments, self._length, signals) for segments in self._micro_batch(shard, index)]
        return jax.tree.map(lambda *columns: np.stack(columns), *rows)

    def score(
        self, select: Select, message: jax.Array, of_row: Callable[[Row], jax.Array], receive: Receive
    ) -> jax.Array:
        """Runs a forward pass, `of_row`, over what `select` packs, for the host to `receive`. Returns a fault flag."""
        host = self._host
        count, fault = self.pack(select, message)

        def score_micro_batch(index: jax.Array, fault: jax.Array) -> jax.Array:
            row, fetch_failed = self.fetch(index)
            bits = as_bits(of_row(row)).reshape(-1, self._per_shard, self._length)
            _, failed = host.call(functools.partial(self._deliver, receive), (host.per_shard(index), bits), 0)
            return fault | fetch_failed | failed

        return jax.lax.fori_loop(0, count, score_micro_batch, fault)

    def _deliver(self, receive: Receive, shard: int, message: tuple[np.ndarray, np.ndarray]) -> int:
        index, bits = message
        for segments, numbers in zip(self._micro_batch(shard, index), bits.view(np.float32), strict=True):
            for record, call, span in spans(segments):
                receive(shard, record, call, numbers[span])
        return 0

    def _micro_batch(self, shard: int, index: np.ndarray) -> list[list[Segment]]:
        """Returns the segments of this shard's rows. They are empty if it has run out while others have not."""
        start = int(index) * self._per_shard
        rows = self._host.state.rollouts.packed[shard][start : start + self._per_shard]
        return rows + [[]] * (self._per_shard - len(rows))


class _Past(NamedTuple):
    """What the calls of rollouts that were played earlier bring along, each [Q, G, C]."""

    advantage: Any
    has_advantage: Any  # it stands, whatever the estimator finds
    is_stale: Any  # other weights sampled it


class RolloutsHandle:
    """Stands for the host's `Rollouts` in traced code. `records` describes every call, and `rows` has their tokens."""

    records: Records

    def __init__(self, host: Host, shape_QGC: tuple[int, int, int], rows: Rows, fault: jax.Array) -> None:
        self.host = host
        self.rows = rows
        self.fault = fault  # a callback has failed, so nothing may be learnt
        self.shard_shape = (shape_QGC[0] // host.mesh.shape["data"], *shape_QGC[1:])
        self._calls = _ShardCalls(host, self.shard_shape)  # callbacks outlive the trace, so they hold no tracers

    def load_records(self, signals: Sequence[str] = (), reader: str = "") -> None:
        """Fetches `records` and `past`, with the `signals` that the estimator named `reader` reads."""
        callback = functools.partial(self._calls.records, signals, reader)
        # Sending the flag orders this callback after those that made the flag.
        reply, failed = self.host.call(callback, self.host.per_shard(self.fault), self._calls.blank_records(signals))
        records, past = jax.tree.map(all_shards, reply)
        self.records = records._replace(
            reward=as_float(records.reward), signals=jax.tree.map(as_float, records.signals)
        )
        self.past = _Past(as_float(past.advantage), past.has_advantage > 0, past.is_stale > 0)
        self.fault |= failed

    def pack(self, needed_QGC: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Packs the needed calls for training. Returns the number of micro-batches, and a fault flag."""
        return self.rows.pack(self._calls.segments, self._by_shard(needed_QGC), counter="trained")

    def score(self, needed_QGC: jax.Array, of_row: Callable[[Row], jax.Array], keep_as: str) -> None:
        """Gives each needed call a number for each of its tokens, as its attribute `keep_as`."""

        def keep(shard: int, record: int, call: Call, numbers: np.ndarray) -> None:
            setattr(call, keep_as, numbers.tolist())

        self.fault |= self.rows.score(self._calls.segments, self._by_shard(needed_QGC), of_row, keep)

    def on_host(self, function: Callable[..., Any], message: Any, like: Any) -> Any:
        """Returns `function(places and rollouts of a shard, message)` for all shards. `like` is one shard's reply."""
        calls = self._calls
        message = self.host.per_shard((message, self.fault))
        reply, failed = self.host.call(lambda shard, sent: function(calls.placed(shard), sent[0]), message, like)
        self.fault |= failed
        return all_shards(reply)

    def _by_shard(self, x_QGC: jax.Array) -> jax.Array:
        return x_QGC.reshape(self.host.mesh.shape["data"], -1)


class _ShardCalls:
    """The callbacks of a `RolloutsHandle`."""

    def __init__(self, host: Host, shape: tuple[int, int, int]) -> None:
        self._host = host
        self._shape = shape

    def placed(self, shard: int) -> Iterator[tuple[tuple[int, int], Rollout]]:
        """Yields each rollout of the shard after its place there: its question, and its number in the group."""
        questions, group_size, _ = self._shape
        rollouts: Rollouts = self._host.state.rollouts
        for rollout in rollouts.by_shard[shard]:
            yield divmod(rollout.index % (questions * group_size), group_size), rollout

    def blank_records(self, signals: Sequence[str]) -> tuple[Any, _Past]:
        def zeros() -> Any:
            return np.zeros(self._shape, np.int32)

        columns: Any = {name: zeros() for name in Records._fields} | {"signals": {name: zeros() for name in signals}}
        return Records(**columns), _Past(zeros(), zeros(), zeros())

    def records(self, signals: Sequence[str], reader: str, shard: int, _: Any) -> tuple[Records, _Past]:
        self._check_signals(signals, reader)
        records, past = self.blank_records(signals)
        anchors: list[dict[object, int]] = [{} for _ in range(self._shape[0])]  # numbered within each group
        for (question, member), rollout in self.placed(shard):
            past.is_stale[question, member] = rollout.index in self._host.state.rollouts.stale
            for number, call in enumerate(rollout.calls):
                place = (question, member, number)
                anchor = None if call.request.reflection else call.anchor
                records.episode[place] = call.request.episode
                records.tokens[place] = call.tokens
                records.reward.view(np.float32)[place] = call.reward
                records.invalid[place] = call.invalid
                records.solved[place] = call.solved
                records.reflection[place] = call.request.reflection
                records.anchor[place] = anchors[question].setdefault(anchor, len(anchors[question]))
                records.branch[place] = call.branch
                records.paths[place] = call.paths
                for name in signals:
                    records.signals[name].view(np.float32)[place] = (
                        call.mean_signal(name) if name in call.signals else 0
                    )
                if call.advantage is not None:
                    past.has_advantage[place] = True
                    past.advantage.view(np.float32)[place] = call.advantage
        return records, past

    def _check_signals(self, signals: Sequence[str], reader: str) -> None:
        """Raises for a signal that no call has ever had. A mistyped name would otherwise be zeros for ever."""
        rollouts = self._host.state.rollouts
        seen = self._host.state.signals_seen
        if seen.issuperset(signals):
            return
        seen.update([name for rollout in rollouts for call in rollout.calls for name in call.signals])
        if missing := set(signals) - seen:
            raise UserError(
                f"{reader} reads the signal {min(missing)!r}, which no call has had; they have had "
                f"{sorted(seen) or 'none'}. If it is rare, set it to 0 on some other call"
            )

    def segments(self, shard: int, needed: np.ndarray) -> list[Segment]:
        """Returns the sequences that hold the needed calls. `needed` has a flag for each record."""
        _, group_size, max_calls = self._shape
        segments = []
        for (question, member), rollout in self.placed(shard):
            calls = enumerate(rollout.calls, (question * group_size + member) * max_calls)
            segments += segments_of((record, call) for record, call in calls if needed[record] and call.ids)
        return segments


def all_shards(x: jax.Array) -> jax.Array:
    """Joins the leading axis, of data shards, with the next."""
    return x.reshape(-1, *x.shape[2:])
