import bz2
import gzip
import json
import lzma
import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from mrsearch_jax.data import Question, dataset_name, read_questions
from mrsearch_jax.data.files import MAX_RECORD_CHARS
from mrsearch_jax.errors import UserError

EXPECTED = [Question("a", "Who found X-rays, first?", ("Röntgen",)), Question("b", "When?", ("1895", "late 1895"))]
ROWS = [{name: value for name, value in vars(question).items() if name != "metadata"} for question in EXPECTED]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
CSV = 'id,question,answer\na,"Who found X-rays, first?",Röntgen\nb,When?,"[1895, ""late 1895""]"\n'
SEMICOLONS = "ID;Question;Golden Answers\na;Who found X-rays, first?;Röntgen\nb;When?;['1895', 'late 1895']\n"
GOOD = '{"question": "q", "answer": "a"}\n'

SPELLINGS = {
    "joined files": ("\ufeff" + LINES.replace("\n", "\r\n\r\n\ufeff", 1)),
    "array": json.dumps(ROWS, indent=2),
    "wrapped array": json.dumps({"version": 1.1, "Data": ROWS, "split": {"name": "dev"}}),
    "indented objects": "\n".join(json.dumps(row, indent=1) for row in ROWS),
    "passages first": "\n".join(json.dumps({"passages": [{"text": "t"}]} | row) for row in ROWS),
    "gzip": gzip.compress(CSV.encode()),
    "bzip2": bz2.compress(LINES.encode()),
    "xz": lzma.compress(LINES.encode()),
    "sep line": "sep=:\n" + SEMICOLONS.replace(";", ":"),
    "titles and blank rows": "[draft] Quiz;;\n;;\n" + SEMICOLONS.replace("\nb", "\n;;\n\nb") + ";;\n",
    "repeated header": CSV.replace("\nb", "\nid,question,answer\nb"),
    "carriage returns": CSV.replace("\n", "\r"),
    "answer columns": "id|question|Answer 1|Answer 2\na|Who found X-rays, first?|Röntgen|\nb|When?|1895|late 1895",
    **{
        encoding: SEMICOLONS.replace(";", "\t").replace("\n", "\r\n").encode(encoding)
        for encoding in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
    },
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_content_decides_the_format(write, spelling):
    assert read_questions(write("questions", SPELLINGS[spelling])) == EXPECTED


@pytest.mark.parametrize(
    ("name", "count", "question", "answer"),
    [
        ("2wiki_official.json", 2, "When did Lothair", "20 March 851"),
        ("flashrag_nq_test.jsonl", 17, "who got the first", "Wilhelm Conrad Röntgen"),
        ("hotpotqa_official.json", 30, "If Gallu", "a spirit"),
        ("musique_ans.jsonl", 20, "Who was the first", "Stanley Hall"),
        ("nq_dpr_ctxs.jsonl", 20, "who got the first", "Wilhelm Conrad Röntgen"),
        ("nq_open_dev.jsonl", 50, "when was the last", "December 1972"),
        ("popqa.tsv", 1, "What is George", "political figure"),
        ("popqa_selfrag_longtail.jsonl", 50, "What is Henry", "politician"),
        ("searchr1_nq_test.parquet", 100, "who got the first", "Wilhelm Conrad Röntgen"),
        ("triviaqa_official_sample.json", 1, "Which Lloyd Webber", "Sunset Blvd"),
        ("triviaqa_wikipedia_train.json", 4, "Where in England", "York"),
        ("verl_bamboogle_test.parquet", 125, "Who was president", "james madison"),
    ],
)
def test_published_formats(real_data, name, count, question, answer):
    questions = read_questions(real_data / "formats" / name)
    assert len(questions) == len({question.id for question in questions}) == count
    assert questions[0].question.startswith(question)
    assert answer in questions[0].golden_answers


@pytest.mark.parametrize(
    ("written", "answers"),
    [
        (1999.0, ["1999"]),
        ([0, 2.5, 1e20], ["0", "2.5", "100000000000000000000"]),
        (False, ["false"]),
        ("007", ["007"]),
        ("""['a' "b's"\n 'c']""", ["a", "b's", "c"]),
        ("('a', 'b')", ["a", "b"]),
        ("[sic]", ["[sic]"]),
        ("[1,000]", ["[1,000]"]),
        ("(1914)", ["(1914)"]),
        ("Paris, France", ["Paris, France"]),
        (['["x"]', "", None, "y", "y"], ['["x"]', "y"]),
        ({"text": ["a"], "answer_start": [3]}, ["a"]),
        ("half \ud83d", ["half \ufffd"]),
    ],
)
def test_answers(write, written, answers):
    path = write("q.jsonl", json.dumps({"question": "q", "answer": written}))
    assert read_questions(path) == [Question("0", "q", tuple(answers))]


def test_the_instruction_is_cut_from_a_bare_verl_prompt(write):
    prompt = [{"role": "system", "content": "Help."}, {"role": "user", "content": "Use tags. Question: Why?\n"}]
    row = {"prompt": prompt, "reward_model": {"style": "rule", "ground_truth": {"target": ["so"]}}}
    assert read_questions(write("q.jsonl", json.dumps(row))) == [Question("0", "Why?", ("so",))]


def test_tsv_without_quoting_may_open_a_cell_with_a_quotation(write):
    path = write("q.tsv", 'question\tanswer\n"Hello" is by whom?\tAdele\n"two\nlines"\tyes\n')
    assert [question.question for question in read_questions(path)] == ['"Hello" is by whom?', "two\nlines"]


def test_short_rows_are_read_and_the_first_is_named(write, caplog):
    header = "question,Answer 1,Answer 2\n"
    read_questions(write("whole.csv", header + "q,x,\n\n,\n"))
    assert not caplog.messages
    path = write("short.csv", header + "q,x,b\nq,c\nq,d\n")
    assert [question.golden_answers for question in read_questions(path)] == [("x", "b"), ("c",), ("d",)]
    (warning,) = caplog.messages
    assert warning.startswith(f"{path}, line 3: only 2 of 3 cells")


@pytest.mark.parametrize(
    ("text", "suffix", "warning"),
    [
        ('{"question": "Why, then?", "rubric": "r"}', "", ""),
        ('{"question": "Why, then?"}', "", ""),
        ('Questions\n\nQuestion;Rubrics\nWhy, then?;"a; b"\n', "", ""),
        ("question\nWhy, then?\n", "", ""),
        ('question,answer\n"Why, then?",x\n', "#answer=none", ""),
        ('{"question": "Why, then?", "golden_answers": []}', "", "line 1: the answer is empty"),
        ('{"question": "Why, then?", "answer": NaN}', "", "line 1: the answer is empty"),
        ('Question\nquestion,solution\n"Why, then?",x\n', "", "line 3: no field is read as a gold answer"),
    ],
)
def test_a_question_may_have_no_answer_and_draws_a_warning_if_that_could_be_a_mistake(
    write, caplog, text, suffix, warning
):
    (question,) = read_questions(f"{write('q', text)}{suffix}")
    assert (question.question, question.golden_answers) == ("Why, then?", ())
    assert [warning in message for message in caplog.messages] == [True] * bool(warning)


def test_an_answer_field_that_is_named_must_exist(write):
    with pytest.raises(UserError, match=r"no question has an answer in soluton. The other fields are \(solution\)"):
        read_questions(f"""{write("q", '{"question": "q", "solution": "a"}')}#answer=soluton""")


FAULTS = {
    "line 2: no question among the fields (text, answer)": GOOD + '{"text": "q", "answer": "a"}',
    "line 2: invalid JSON": GOOD + GOOD.replace("}", "") + GOOD,
    "line 2: expected a JSON object": GOOD + "42\n",
    "line 3: the file ends inside a JSON array": "[\n" + GOOD,
    "line 2: more text follows": '{"data": []}\n' + GOOD,
    "line 1: the JSON is nested too deeply": '{"a":' * 200_000,
    "line 1: the answers are nested more than 8": GOOD.replace('"a"', "[" * 20 + "]" * 20),
    "line 1: a number is too long": GOOD.replace('"a"', "1" * 5000),
    "line 1: the question must be text": GOOD.replace('"q"', "{}"),
    "line 4: 3 cells under 2 headings": 'question,answer\n"two\nlines",a\nq,Paris, France\n',
    "line 2: a quote is unclosed": 'question,answer\n"q,a\nq,a\n',
    "line 2: the answers \"['a', 'b\" look like a list": "question\tanswer\nq\t['a', 'b\n",
    "line 1: several columns are named 'answer'": "question,answer,Answer\nq,a,b\n",
    "line 1: neither JSON nor a table": "who,what\nq,a\n",
    "line 3: the text is in a mixed or unknown encoding": "question,answer\nq,é\n".encode() + b"q,\xe9\n",
    "line 2: a NUL byte": GOOD + "\0\0\0",
    "not valid utf-16": GOOD.encode("utf-16")[:-1],
    "cut short or damaged": gzip.compress(LINES.encode())[:-12],
    "row 1: the file is cut short": b"PAR1" + bytes(100),
    "save the sheet as CSV": b"\xd0\xcf\x11\xe0" + bytes(600),
    "not a zip file": b"PK\x03\x04",
    "git lfs pull": "version https://git-lfs.github.com/spec/v1\n",
    "there are no questions": "question,answer\n",
}


@pytest.mark.parametrize("message", FAULTS)
def test_faults_name_the_file_place_and_cause(write, message):
    path = write("bad", FAULTS[message])
    with pytest.raises(UserError, match=f"^{re.escape(str(path))}.*{re.escape(message)}"):
        read_questions(path)


@pytest.mark.parametrize("start", ['\n{"question": "', "question,answer\n"])
def test_an_endless_record_is_refused(write, start):
    with pytest.raises(UserError, match="line 2: the record is longer than the limit"):
        read_questions(write("long", start + "x" * (MAX_RECORD_CHARS + 1)))


def test_endless_compression_is_refused(write):
    content = GOOD.encode()
    for _ in range(5):
        content = gzip.compress(content)
    with pytest.raises(UserError, match="more than 4 layers"):
        read_questions(write("deep", content))


def arrow_bytes(rows, new_writer):
    table, sink = pa.Table.from_pylist(rows), pa.BufferOutputStream()
    with new_writer(sink, table.schema) as writer:
        writer.write_table(table)
    return sink.getvalue().to_pybytes()


@pytest.mark.parametrize("new_writer", [pq.ParquetWriter, pa.ipc.new_stream, pa.ipc.new_file])
def test_hugging_face_files(write, bucket, new_writer):
    content = arrow_bytes(ROWS, new_writer)
    bucket.pipe("gs://bucket/plain", content)
    for source in (write("plain", content), write("packed", gzip.compress(content)), "gs://bucket/plain"):
        assert read_questions(source) == EXPECTED
    with pytest.raises(UserError, match="row 3: the question is empty"):
        read_questions(write("bad", arrow_bytes([*ROWS, {"question": ""}], new_writer)))


def test_save_to_disk_folders(write, tmp_path):
    write("set/dataset_dict.json", "{}")
    write("set/test/state.json", json.dumps({"_data_files": [{"filename": "z.arrow"}, {"filename": "a.arrow"}]}))
    for name, row in zip("za", ROWS, strict=True):
        write(f"set/test/{name}.arrow", arrow_bytes([row], pa.ipc.new_stream))
    assert read_questions(tmp_path / "set") == EXPECTED
    (tmp_path / "set/train").mkdir()
    with pytest.raises(UserError, match="one split: test, train"):
        read_questions(tmp_path / "set")


def test_shards_are_joined_only_if_complete_and_of_one_split(write, tmp_path):
    write("data/test-00000-of-00002.jsonl", json.dumps(ROWS[0]))
    with pytest.raises(UserError, match="only 1 of 2 shards"):
        read_questions(tmp_path)
    write("data/test-00001-of-00002.jsonl", json.dumps(ROWS[1]))
    assert read_questions(tmp_path) == EXPECTED
    write("data/train-00000-of-00001.jsonl", GOOD)
    with pytest.raises(UserError, match="name one of its data sets"):
        read_questions(tmp_path)


def test_unreachable_sources(bucket, tmp_path, monkeypatch):
    from gcsfs.retry import HttpError

    for source in (tmp_path / "absent.jsonl", "gs://bucket/absent.jsonl"):
        with pytest.raises(UserError, match=r"absent\.jsonl: no such file"):
            read_questions(source)
    with pytest.raises(UserError, match="download it first"):
        read_questions("http://127.0.0.1/q.jsonl")

    def deny(path):
        raise HttpError({"code": 401, "message": "Anonymous caller"})

    monkeypatch.setattr(bucket, "isdir", deny)
    with pytest.raises(UserError, match="gs://bucket/q: Anonymous caller"):
        read_questions("gs://bucket/q")


@pytest.mark.parametrize(
    "source",
    [
        "test/nq.jsonl",
        "nq.jsonl.gz",
        "gs://bucket/nq/dev.jsonl",
        "nq/data/test-00000-of-00001.parquet",
        "sets/nq/test/",
        "tfds:mrsearch_nq:test[:10%]",
        "tfds:nq:1.0.0:test",
    ],
)
def test_dataset_name(source):
    assert dataset_name(source) == "nq"


@pytest.mark.parametrize(
    ("encoding", "question"),
    [
        ("shift_jis", "日本の首都はどこですか"),
        ("euc_kr", "한국의 수도는 어디입니까"),
        ("gbk", "中国的首都是哪里"),
        ("cp1250", "Jaké je hlavní město České republiky?"),
        ("cp1251", "Какая столица России?"),
        ("cp1254", "Türkiye'nin başkenti neresidir?"),
    ],
)
def test_a_spreadsheets_local_encoding_is_read(tmp_path, encoding, question):
    (file := tmp_path / "questions.csv").write_bytes(f"question,answer\n{question},x\n".encode(encoding))
    assert [each.question for each in read_questions(file)] == [question]
