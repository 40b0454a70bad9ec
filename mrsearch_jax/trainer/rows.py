"""The host's half of the update. Tokens stay here, and the device asks for records and packed rows as it needs them.

Each method is a callback for one data shard. Floats travel as their bits.
"""

from typing import Any

import numpy as np
from ml_collections import ConfigDict

from mrsearch_jax.engine.packing import Row, Segment, fill_row, pack, segments_of, spans
from mrsearch_jax.errors import UserError
from mrsearch_jax.model.attention import BLOCK_TOKENS
from mrsearch_jax.rl.credit import Records
from mrsearch_jax.rl.gae import generalized_advantages
from mrsearch_jax.trainer.sampler import Sampler

_FEW_SEQUENCES = 64
_SHORTEST_ROW = 1024


def row_tokens(config: ConfigDict) -> int:
    return _whole_blocks(config.engine.micro_batch_tokens or config.context_tokens)


def row_lengths(config: ConfigDict, shards: int) -> list[int]:
    """The lengths at which a row can run, longest first. Each is compiled, which pays only in a small mini-batch.

    There, packing leaves many rows a little short of full, and at most one below half.
    """
    full = row_tokens(config)
    sequences = config.ppo.mini_batch_calls or config.questions_per_step * config.group_size / config.ppo.mini_batches
    shorter = {_whole_blocks(full * eighths // 8) for eighths in (7, 6, 3) if sequences / shards <= _FEW_SEQUENCES}
    return [full, *sorted((length for length in shorter if _SHORTEST_ROW <= length < full), reverse=True)]


def _whole_blocks(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS) * BLOCK_TOKENS


class Rows:
    def __init__(self, config: ConfigDict, sampler: Sampler, max_calls: int, share: bool) -> None:
        shards = sampler.mesh.shape["data"]
        if config.questions_per_step % shards:
            raise UserError(f"config.questions_per_step must be a multiple of the {shards} data shards")
        self._config, self._sampler, self._share = config, sampler, share
        self._shape = (config.questions_per_step // shards, config.group_size, max_calls)
        self._packed: dict[int, list[list[Segment]]] = {}  # by shard

    def blank_records(self) -> Records:
        return Records(*np.zeros((len(Records._fields), *self._shape), np.int32))  # type: ignore[arg-type]

    def blank_moments(self) -> np.ndarray:
        return np.zeros((*self._shape, 2), np.int32)

    def records(self, shard: int, _: Any) -> Records:
        records: Any = self.blank_records()
        anchors: list[dict[object, int]] = [{} for _ in range(self._shape[0])]
        for index, rollout in enumerate(self._sampler.schedulers[shard].rollouts):
            question, member = divmod(index, self._config.group_size)
            for number, call in enumerate(rollout.calls):
                request, seen = call.request, anchors[question]
                entry = (
                    *(request.episode, len(call.tokens), np.float32(call.reward).view(np.int32)),
                    *(call.invalid, call.solved, request.reflection),
                    seen.setdefault(None if request.reflection else call.anchor, len(seen)),
                )
                for column, value in zip(records, entry, strict=True):
                    column[question, member, number] = value
        return records

    def pack(self, shard: int, needed: np.ndarray, training: bool) -> np.int32:
        """Packs the calls that are needed, and returns the number of rows."""
        segments = []
        for index, rollout in enumerate(self._sampler.schedulers[shard].rollouts):
            calls = enumerate(rollout.calls, index * self._shape[-1])
            segments += segments_of((record, call) for record, call in calls if needed[record])
        self._packed[shard] = rows = pack(segments, row_tokens(self._config), self._share)
        if training:
            trained = sum(segment.size for row in rows for segment in row)
            self._sampler.schedulers[shard].counts.update(trained_rows=len(rows), trained_row_tokens=trained)
        return np.int32(len(rows))

    def fetch(self, shard: int, index: np.ndarray) -> Row:
        return fill_row(self._row(shard, index), row_tokens(self._config))

    def keep_values(self, shard: int, message: tuple[np.ndarray, np.ndarray]) -> np.int32:
        """Takes the critic's values of one packed row."""
        index, bits = message
        for _, call, span in spans(self._row(shard, index)):
            call.values = bits[span].view(np.float32).tolist()
        return np.int32(0)

    def estimate_advantages(self, shard: int, _: Any) -> np.ndarray:
        """GAE over sampled tokens. Returns the sum of each call's advantages, and of their squares.

        A call's reward falls on its last token. Nothing is discounted but the step to the next episode, by gamma.
        """
        credit, moments = self._config.credit, self.blank_moments().view(np.float32)
        for index, rollout in enumerate(self._sampler.schedulers[shard].rollouts):
            if not (calls := rollout.calls):
                continue
            ends = np.cumsum([len(call.tokens) for call in calls])
            rewards, discounts = np.zeros(ends[-1]), np.ones(ends[-1])
            rewards[ends - 1] = [call.reward - credit.invalid_penalty * call.invalid for call in calls]
            discounts[ends[:-1] - 1] = self._config.gamma ** np.diff([call.request.episode for call in calls])
            values = np.concatenate([call.values for call in calls])
            advantages = generalized_advantages(rewards, values, discounts, credit.gae_lambda)
            for number, (call, part) in enumerate(zip(calls, np.split(advantages, ends[:-1]), strict=True)):
                call.token_advantages = part.tolist()
                moments[(*divmod(index, self._config.group_size), number)] = part.sum(), np.square(part).sum()
        return moments.view(np.int32)

    def _row(self, shard: int, index: np.ndarray) -> list[Segment]:
        """Empty once this shard has run out, while others have not."""
        rows = self._packed[shard]
        return rows[index] if index < len(rows) else []
