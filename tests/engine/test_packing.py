import random

import numpy as np
import pytest

from mrsearch_jax.config.loading import make_config
from mrsearch_jax.engine.packing import fill_row, pack, segments_of
from mrsearch_jax.engine.requests import Call, Generate
from mrsearch_jax.step.train_step import row_lengths


@pytest.mark.parametrize("share", [False, True])
@pytest.mark.parametrize("seed", range(30))
def test_each_sampled_token_is_trained_once_after_its_own_context(seed, share):
    rng, calls, segments = random.Random(seed), {}, []

    def some_tokens(least):
        return tuple(rng.choices(range(3), k=rng.randint(least, 6)))  # 0, the padding, is an ordinary token too

    for _ in range(8):
        context, kept = some_tokens(1), []
        for _ in range(rng.randint(1, 6)):
            tokens = some_tokens(1)
            if rng.random() < 0.8:
                kept.append(
                    (len(calls), Call.of(Generate(context, 6), tokens, tuple(-rng.randint(1, 99) for _ in tokens)))
                )
                calls.update(kept)
            context = rng.choice([context + tokens, context + tokens[:-1], context[:2]]) + some_tokens(0)
        segments += segments_of(kept)

    found = {record: [] for record in calls}
    packed = pack(segments, 80, share)
    for row in (fill_row(row, 80) for row in packed):
        seen = ()
        for token, position, target, bits, record in zip(*row[:4], row.records, strict=True):
            assert position <= len(seen) and (share or position in (0, len(seen)))
            seen = (*seen[:position], token)
            if record >= 0:
                found[record].append((seen, target, bits.view(np.float32)))
    assert len(packed) <= len(pack(segments, 80, share=False))
    for record, call in calls.items():
        contexts = [call.request.context + call.ids[:index] for index in range(len(call.ids))]
        assert found[record] == list(zip(contexts, call.ids, call.log_probs, strict=True))


def test_a_groups_prompt_is_in_a_row_once():
    prompts = [(7, 7, 1, 2, 3), (7, 7, 4, 5, 6)]
    calls = [Call.of(Generate(prompt, 9), (first, 0), (0, 0)) for first in (8, 9) for prompt in prompts]
    (segments,) = pack([segment for call in calls for segment in segments_of([(0, call)])], 14, share=True)
    row = fill_row(segments, 14)
    assert row.tokens.tolist() == [7, 7, 1, 2, 3, 8, 3, 9, 4, 5, 6, 8, 6, 9]
    assert row.positions.tolist() == [0, 1, 2, 3, 4, 5, 4, 5, 2, 3, 4, 5, 4, 5]


def test_the_results_of_a_search_that_several_rollouts_made_are_in_a_row_once():
    prompt, query, results = (1, 2), (3, 4), tuple(range(10, 20))
    search = Call.of(Generate(prompt, 9), query, (0, 0))
    answers = [Call.of(Generate(prompt + query + results, 9), (first, 0), (0, 0)) for first in (7, 8)]
    rollouts = [segments_of([(2 * n, search), (2 * n + 1, answer)])[0] for n, answer in enumerate(answers)]
    (segments,) = pack(rollouts, 19, share=True)
    row = fill_row(segments, 19)
    assert row.tokens.tolist() == [1, 2, 3, 2, 3, 4, *results, 7, 19, 8]
    assert row.records.tolist() == [-1, 0, 0, 2, 2, *[-1] * 10, 1, 1, 3, 3]


def test_appended_turns_share_a_segment_that_ends_with_the_last_one_given():
    first, second = Call.of(Generate((1, 2), 9), (3, 4)), Call.of(Generate((1, 2, 3, 4, 5), 9), (6, 7))
    assert [segment.tokens for segment in segments_of(enumerate([first, second]))] == [(1, 2, 3, 4, 5, 6)]
    assert [segment.tokens for segment in segments_of(enumerate([first]))] == [(1, 2, 3)]


def test_a_large_mini_batch_has_shorter_rows_on_a_cpu_only():
    config = make_config({"questions_per_step": 64, "context_tokens": 2048})
    assert row_lengths(config, 1, "cpu") == row_lengths(config, 8, "tpu") == [2048, 1792, 1536]
    assert row_lengths(config, 1, "tpu") == [2048]
