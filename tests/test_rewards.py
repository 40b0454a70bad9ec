import json
from pathlib import Path

import pytest

from mrsearch_jax.rewards import exact_match, f1, needs_unicode_scorer, normalize_answer, unicode_em, unicode_f1

CASES = json.loads((Path(__file__).parent / "golden" / "scores.json").read_text(encoding="utf-8"))["cases"]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["category"])
def test_scores_equal_those_of_the_released_code(case):
    prediction, answers = case["prediction"], case["golden_answers"]
    assert exact_match(prediction, answers) == case["em"]
    assert f1(prediction, answers) == pytest.approx(case["f1"], abs=1e-12)
    if prediction is not None:
        assert normalize_answer(prediction) == case["normalized_prediction"]


def test_no_answer_scores_zero_even_if_the_gold_normalises_to_nothing():
    assert exact_match("", ("The",)) == 1.0
    assert exact_match(None, ("The",)) == f1(None, ("The",)) == 0.0


def test_the_scorers_for_other_scripts():
    assert unicode_em("《白鹭河》。", ["白鹭河"]) == unicode_em("ＳＴＲＡＳＳＥ", ["«Straße»"]) == 1
    assert unicode_em("白河", ["白鹭河"]) == unicode_em(None, [""]) == 0
    assert unicode_f1("白河", ["白鹭河"]) == pytest.approx(2 * 2 / (2 + 3))


@pytest.mark.parametrize(
    ("answers", "needs"),
    [
        (["白鹭河"], True),
        (["«Тарн»"], True),
        (["Тарн"], False),
        (["Björk"], False),
        (["東京", "Tokyo"], False),
        ([], False),
    ],
)
def test_which_answers_the_papers_scorer_does_not_suit(answers, needs):
    assert needs_unicode_scorer(answers) == needs
