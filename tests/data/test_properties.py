"""Seeded random data through every spelling. Blocks are tiny, so records keep straddling their ends."""

import csv
import gzip
import io
import json
import random

import pytest

from mrsearch_jax.data import Passage, Question, files, read_corpus, read_questions
from mrsearch_jax.errors import UserError

PIECES = [*"abcXYZ019 ,;|\t\n\"'\\[]{}:#=", "é", "字", "😀", "\u2028", "\xa0", "null", "sep=", '","']
pytestmark = pytest.mark.parametrize("seed", range(4))


@pytest.fixture
def rng(seed, monkeypatch):
    monkeypatch.setattr(files, "_BLOCK", 16)
    return random.Random(seed)


def random_text(rng):
    return "".join(rng.choices(PIECES, k=rng.randrange(1, 15))).strip() or "x"


def random_questions(rng):
    answers = (dict.fromkeys(random_text(rng) for _ in range(rng.randint(1, 3))) for _ in range(rng.randint(1, 6)))
    return [Question(str(rng.randrange(999)), random_text(rng), tuple(golden)) for golden in answers]


def spelled(rng, rows):
    form = rng.choice(["lines", "array", "wrapped", ",", ";", "\t"])
    if form == "lines":
        text = "\n\n".join(json.dumps(row, ensure_ascii=False) for row in rows)
    elif form in ("array", "wrapped"):
        text = json.dumps(rows if form == "array" else {"data": rows}, indent=rng.choice([None, 2]))
    else:
        buffer, spell = io.StringIO(), rng.choice([repr, json.dumps])
        quoting = rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
        writer = csv.writer(buffer, delimiter=form, lineterminator="\n", quoting=quoting)
        writer.writerows([["My export"], []] * rng.randrange(2))
        writer.writerow(rng.choice([str.upper, str.title, str])(name) for name in rows[0])
        writer.writerows([spell(list(v)) if isinstance(v, tuple) else v for v in row.values()] for row in rows)
        text = buffer.getvalue()
    content = text.replace("\n", rng.choice(["\n", "\r\n"])).encode(rng.choice(["utf-8", "utf-8-sig", "utf-16"]))
    return gzip.compress(content, mtime=0) if rng.random() < 0.3 else content


def test_questions_survive_any_spelling(rng, write):
    for _ in range(100):
        questions = random_questions(rng)
        assert read_questions(write("data", spelled(rng, [vars(question) for question in questions]))) == questions


def test_passages_survive_any_spelling_in_order(rng, write):
    for _ in range(100):
        passages = [Passage(q.id, "T" + q.golden_answers[0], q.question) for q in random_questions(rng)]
        assert list(read_corpus(write("data", spelled(rng, [vars(passage) for passage in passages])))) == passages


def test_damage_gives_valid_questions_or_an_error_that_names_the_file(rng, write):
    for _ in range(200):
        content = bytearray(spelled(rng, [vars(question) for question in random_questions(rng)]))
        start = rng.randrange(len(content))
        content[start : start + rng.choice([0, 1, 5, 9999])] = rng.randbytes(rng.randrange(3))
        path = write("data", bytes(content))
        try:
            questions = read_questions(path)
        except UserError as error:
            assert str(error).startswith(str(path))
        else:
            assert all(q.question.encode() and all(q.golden_answers) for q in questions)


def test_a_bad_record_is_reported_on_its_own_line(rng, write):
    for _ in range(50):
        records = [json.dumps(vars(q), indent=rng.choice([None, 1])) for q in random_questions(rng)]
        before = "".join(record + "\n" * rng.randint(1, 3) for record in records)
        bad = rng.choice(['{"answer": "a"}', '{"question": "q', "{]", "oops"])
        line = before.count("\n") + 1
        with pytest.raises(UserError, match=f", line {line}: "):
            read_questions(write("data", f"{before}{bad}\n{before}"))


def test_cutting_a_document_keeps_every_word_once(rng, write):
    for _ in range(20):
        words = [f"w{k}" + rng.choice(["", "", "", "."]) for k in range(rng.randint(1, 600))]
        text = "".join(word + rng.choice([" ", " ", "\n", "\n\n"]) for word in words)
        passages = [passage.text.split() for passage in read_corpus(write("notes.txt", text))]
        assert [word for passage in passages for word in passage] == words
        assert max(map(len, passages)) <= 100
        assert all(len(passage) > 50 for passage in passages[:-1])
