"""Metadata, the short cut for plain records, and the mixing of sources."""

import base64
import datetime
import json
import random
from collections import Counter
from fractions import Fraction

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from mrsearch_jax import UserError
from mrsearch_jax.data import metadata, read_corpus, read_questions
from mrsearch_jax.data.mixture import Mixture, weight_of
from mrsearch_jax.data.question_rows import Columns
from mrsearch_jax.data.questions import questions_from
from mrsearch_jax.data.types import metadata_as_json


@pytest.fixture
def write(tmp_path):
    def write(*rows):
        (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        return str(tmp_path / "rows.jsonl")

    return write


def test_one_long_value_costs_no_question_its_column(write, caplog):
    rubrics = ["be brief"] * 700 + ["y" * 1_000_000] + ["z" * 3000] * 299
    questions = read_questions(write(*({"question": "Who?", "answer": "Ann", "rubric": each} for each in rubrics)))
    assert [question.metadata["rubric"] for question in questions] == rubrics and not caplog.messages


def test_a_column_that_would_fill_the_memory_is_named_and_kept_only_on_request(write, caplog, monkeypatch):
    monkeypatch.setattr(metadata, "MAX_EXCESS", 1500)
    row = {"ID": 1, "Question": "Who?", "answer": "Ann", "Level": 2, "metadata": {"type": "bridge"}}
    file = write(*(row | {"pages": ["a" * length]} for length in (1, 3000, 3000)))
    assert [question.metadata for question in read_questions(file)] == [{"Level": 2, "type": "bridge"}] * 3
    assert [len(question.metadata["pages"][0]) for question in read_questions(f"{file}#keep=pages")] == [1, 3000, 3000]
    (warning,) = caplog.messages
    assert warning.startswith(file) and warning.endswith("add #keep=pages")


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["FALSE", "TRUE", "true", ""], [False, True, True, None]),
        (["0", "2", "-3", "12345678901234567890"], [0, 2, -3, 12345678901234567890]),
        (["0.0", "2.5", "1", "1E-05"], [0.0, 2.5, 1, 1e-5]),
        (["0.00", "1.50"], [0.0, 1.5]),
        *((cells, cells) for cells in (["007", "8"], ["1.1", "1.10"], ["1", "TRUE"], ["1", "nan"], ["+1", "2"])),
        *((cells, cells) for cells in (["1_0", "2"], ["1", "١"], ["0.1234567890123456789"], ["1e+999"], ["", ""])),
    ],
)
def test_a_tables_column_gets_its_type_if_nothing_is_lost(tmp_path, cells, values):
    (tmp_path / "q.csv").write_text("question,answer,hard\n" + "".join(f"Who?,Ann,{cell}\n" for cell in cells))
    for suffix in ("", "#keep=hard"):
        found = [question.metadata["hard"] for question in read_questions(f"{tmp_path}/q.csv{suffix}")]
        assert repr(found) == repr(values)


def test_text_in_json_stays_text(write):
    assert read_questions(write({"question": "Who?", "answer": "Ann", "level": "0"}))[0].metadata == {"level": "0"}


def test_the_gold_answer_of_gsm8k_is_not_its_worked_solution(write, caplog):
    question, solution = "Three barges carry 4 bales each. How many bales?", "3 * 4 = 12 bales.\n#### 12"
    verl = {"prompt": [{"role": "user", "content": f"{question} Think."}], "reward_model": {"ground_truth": "12"}}
    rows = [
        verl | {"extra_info": {"question": question, "answer": solution}},
        verl | {"extra_info": {"question": question, "answer": "Three times four is twelve."}},
        {"question": question, "answer": solution},
        {"extra_info": {"question": question, "answer": "12"}},
    ]
    assert {(each.question, each.golden_answers) for each in read_questions(write(*rows))} == {(question, ("12",))}
    assert not caplog.messages
    assert read_questions(write(rows[1]) + "#answer=answer")[0].golden_answers == ("Three times four is twelve.",)


def test_dates_and_gaps_can_be_stored(tmp_path):
    columns = {"question": ["Who?"], "answer": ["Ann"], "asked": [datetime.date(2020, 1, 2)], "score": [float("nan")]}
    pq.write_table(pa.table(columns), tmp_path / "rows.parquet")
    assert metadata_as_json(read_questions(tmp_path / "rows.parquet")[0].metadata) == {
        "asked": "2020-01-02",
        "score": None,
    }


def test_browsecomp_plus(write, monkeypatch):
    monkeypatch.setattr(metadata, "MAX_EXCESS", 0)  # as its 830 questions would pass the real limit
    document = {"docid": "5412", "text": "---\ntitle: Ore\n---\n" + "Text. " * 900, "url": "https://example.org/ore"}
    row = {"query_id": "769", "query": "Which ore is it?", "answer": "Pitchblende"}
    row |= {name: [document] for name in ("gold_docs", "evidence_docs", "negative_docs")}
    (question,) = read_questions(write(row))
    assert (question.id, question.question, question.golden_answers) == ("769", "Which ore is it?", ("Pitchblende",))
    assert question.metadata == {"gold_docs.docid": ["5412"], "evidence_docs.docid": ["5412"]}
    assert [(passage.id, passage.text) for passage in read_corpus(write(document))] == [
        ("5412", document["text"].strip())
    ]
    with pytest.raises(UserError, match=r"line 1: this is BrowseComp-Plus .* encrypted"):
        read_questions(write(row | {"query": base64.b64encode(random.Random(0).randbytes(90)).decode()}))


def test_the_short_cut_reads_what_the_long_way_does(monkeypatch, caplog):
    rng = random.Random(0)
    values = [
        "Ann",
        " Bo ",
        "the",
        "a|b",
        "[1, 2]",
        "['x']",
        "x<sep>y",
        "é\ud800",
        "",
        None,
        7,
        1.0,
        True,
        "(a)",
        "b\n",
    ]
    values += [["Ann", "Ann"], ["Bo", 3], [], ["?"], {"text": "Cy"}, *["Di"] * 20]
    names = [["id", "qid", ""], ["question", "Query"], ["answer", "golden_answers"], ["x", "aliases", "target", ""]]
    files = [[rng.choice(each) for each in names] for _ in range(400)]
    files = [[(str(n), {name: rng.choice(values) for name in file if name}) for n in range(2)] for file in files]

    def read(records):
        caplog.clear()
        try:
            return list(map(vars, questions_from(records))), caplog.messages
        except UserError as error:
            return str(error)

    quick = list(map(read, files))
    monkeypatch.setattr(Columns, "plain_question", lambda *_: None)
    assert quick == list(map(read, files)) and sum(not isinstance(each, str) for each in quick) > 100


@pytest.mark.parametrize("weights", [(1, 3, None), (Fraction("0.1"), 7, Fraction("2.5"))])
def test_sources_mix_by_weight_in_whole_epochs_wherever_a_run_resumes(weights):
    mixture = Mixture([range(5), range(5, 8), range(8, 108)], weights)
    shares = np.array([float(weight or 1) for weight in weights]) / float(sum(weight or 1 for weight in weights))
    drawn = [place for step in range(1, 101) for place in mixture.batch(7, 0, step)]
    in_order = [place for step in range(1, 701) for place in mixture.batch(1, 0, step)]  # a larger batch is shuffled
    assert np.array_equal(*(np.sort(np.reshape(each, (100, 7))) for each in (drawn, in_order)))
    assert sorted(drawn) == sorted(mixture.batch(700, 0, 1)) and drawn[:7] != mixture.batch(7, 1, 1)
    sources = np.searchsorted([5, 8], in_order, side="right")
    assert np.abs(np.eye(3)[sources].cumsum(axis=0) - np.arange(1, 701)[:, None] * shares).max() < 1.5
    second = [place for place in in_order if 5 <= place < 8]
    assert all(sorted(second[start : start + 3]) == [5, 6, 7] for start in range(0, len(second) - 2, 3))
    sampled = Counter(np.searchsorted([5, 8], mixture.sample(random.Random(0), 2000), side="right"))
    np.testing.assert_allclose([sampled[source] / 2000 for source in range(3)], shares, atol=0.04)


def test_without_weights_the_order_is_that_of_one_shuffled_pool():
    expected = np.concatenate([np.random.default_rng([3, epoch]).permutation(8) for epoch in range(2)])
    assert Mixture([range(5), range(5, 8)], [None, None]).batch(6, 3, 2) == expected[6:12].tolist()


@pytest.mark.parametrize("text", ["0", "-1", "heavy", "nan", "1e999"])
def test_a_bad_weight_is_refused(text):
    with pytest.raises(UserError, match=r"a\.jsonl: #weight= must be a number"):
        weight_of(f"a.jsonl#weight={text}")
