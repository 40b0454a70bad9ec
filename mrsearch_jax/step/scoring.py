"""Answers to `Score` requests, between rounds of sampling. A program has this pass only if some part declares it."""

import functools
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from mrsearch_jax.engine.host import Host, as_bits
from mrsearch_jax.engine.packing import Row, Segment, blank_row, fill_row, pack, segments_of, spans
from mrsearch_jax.engine.requests import Call, Generate, Rollout
from mrsearch_jax.model.attention import whole_blocks
from mrsearch_jax.model.decoder import Decoder
from mrsearch_jax.rl.gradients import target_log_probs


class Scoring:
    def __init__(self, host: Host, models: Mapping[str, Decoder], context_tokens: int) -> None:
        self._host, self._models, self._length = host, models, whole_blocks(context_tokens)
        self._shares = {name: model.backend.shares_prefixes for name, model in models.items()}
        self._rows: defaultdict[int, dict[str, list[list[Segment]]]] = defaultdict(dict)  # by shard and model
        self._askers: dict[int, list[Rollout]] = {}  # by shard and record

    @jax.named_scope("score")
    def trace(self, fault: jax.Array) -> jax.Array:
        host, models, self._models = self._host, self._models, {}  # the callbacks must not keep tracers
        if not models:
            return fault
        counts, failed = host.call(self._pack, host.per_shard(fault), dict.fromkeys(models, 0))

        def score_row(name: str, index: jax.Array, fault: jax.Array) -> jax.Array:
            where = host.per_shard(index)
            row, failed = host.call(functools.partial(self._fetch, name), where, blank_row(self._length))
            scores = target_log_probs(models[name], row.tokens, row.positions, row.targets, row.records >= 0, 1.0)
            return fault | failed | host.call(functools.partial(self._answer, name), (where, as_bits(scores)), 0)[1]

        fault |= failed
        for name in models:
            fault = jax.lax.fori_loop(0, counts[name].max(), functools.partial(score_row, name), fault)
        return fault

    def _pack(self, shard: int, _: Any) -> dict[str, int]:
        scheduler = self._host.state.schedulers[shard]
        asked = scheduler.take_scores()
        self._askers[shard] = [rollout for rollout, _ in asked]
        for name, shares in self._shares.items():
            calls = {n: Call.of(Generate(r.context, 0), r.ids) for n, (_, r) in enumerate(asked) if r.model == name}
            segments = [segment for pair in calls.items() for segment in segments_of([pair])]
            self._rows[shard][name] = pack(segments, self._length, shares)
        scheduler.counts.update(scored_tokens=sum(len(request.ids) for _, request in asked))
        return {name: len(rows) for name, rows in self._rows[shard].items()}

    def _row(self, name: str, shard: int, index: np.ndarray) -> list[Segment]:
        rows = self._rows[shard][name]
        return rows[index] if index < len(rows) else []

    def _fetch(self, name: str, shard: int, index: np.ndarray) -> Row:
        return fill_row(self._row(name, shard, index), self._length)

    def _answer(self, name: str, shard: int, message: tuple[np.ndarray, np.ndarray]) -> int:
        index, bits = message
        for record, _, span in spans(self._row(name, shard, index)):
            self._host.state.schedulers[shard].answer(self._askers[shard][record], bits[span].view(np.float32))
        return 0
