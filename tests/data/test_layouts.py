"""Files laid out as public ones are, and the naming of fields that we do not know."""

import gzip
import io
import json
import random
import re
import zipfile

import pyarrow as pa
import pytest

from mrsearch_jax.cli import main
from mrsearch_jax.data import Passage, Question, dataset_name, read_corpus, read_questions
from mrsearch_jax.data.layouts import absolute_source
from mrsearch_jax.errors import UserError
from mrsearch_jax.rewards import exact_match


def lines(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def pairs(source):
    return [(question.question, *question.golden_answers) for question in read_questions(source)]


def verl(prompt, truth="x", key="reward_model"):
    return {"prompt": [{"role": "user", "content": prompt}], key: {"ground_truth": truth, "style": "rule"}}


QAS = [{"question": "Who?", "answers": [{"text": "Ana Voss", "answer_start": 0}, {"text": "Voss"}]}]
READINGS = [{"question": "First?", "answer": ["Ana Voss"]}, {"question": "Second?", "answer": ["Voss"]}]
LAYOUTS = {
    "marker": lines(verl("Who?", "Ana Voss<|answer_split|>Voss")),
    "marker in a list": lines({"question": "Who?", "answers": ["Ana Voss <sep> Voss"]}),
    "second column": "question,answer,Alt answers\nWho?,Ana Voss,Voss\n",
    "SimpleQA": "metadata,problem,answer\n\"{'a': 1}\",Who?,\"['Ana Voss', 'Voss']\"\n",
    "GAIA": lines({"task_id": "t", "Question": "Who?", "Final answer": ["Ana Voss", "Voss"]}),
    "SkyRL": lines(verl("Who?", {"target": ["Ana Voss", "Voss"]}, "reward_spec")),
    "SQuAD": json.dumps({"version": "1.1", "data": [{"title": "T", "paragraphs": [{"context": "c", "qas": QAS}]}]}),
    "KILT": lines({"input": "Who?", "output": [{"answer": "Ana Voss"}, {"provenance": []}, {"answer": "Voss"}]}),
    "AmbigQA, one reading": json.dumps([{"question": "Who?", "annotations": [{"answer": ["Ana Voss", "Voss"]}]}]),
    "AmbigQA, two": json.dumps([{"question": "Who?", "annotations": [{"qaPairs": READINGS}]}]),
    "no header": "Who?\t['Ana Voss', 'Voss']\n",
    "pasted JSON": "```json\n// mine\n" + lines(QAS[0]) + "```\n",
    "pasted table": "```\nquestion,answer 1,answer 2\nWho?,Ana Voss,Voss\n```\n",
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_question_layouts(write, layout):
    assert pairs(write("q", LAYOUTS[layout])) == [("Who?", "Ana Voss", "Voss")]


@pytest.mark.parametrize(
    ("written", "answers", "reading"),
    [
        (
            ["Voss", "[2, 6]", "[-1, 4)", "[[1, 0], [0, 1]]"],
            [["Voss"], ["[2, 6]"], ["[-1, 4)"], ["[[1, 0], [0, 1]]"]],
            "one",
        ),
        (["[0.5, 6]"], [["[0.5, 6]"]], "one"),
        (["['x', 'y']", "[1895, 1896]"], [["x", "y"], ["1895", "1896"]], "several answers"),
    ],
)
def test_numbers_in_brackets_are_a_list_only_among_lists(write, caplog, written, answers, reading):
    questions = read_questions(write("q", lines(*(verl("Q?", text) for text in written))))
    assert [list(question.golden_answers) for question in questions] == answers
    assert caplog.text.count(f"numbers in brackets are read as {reading}\n") == 1


def test_only_an_instruction_is_cut_from_a_prompt(write):
    def asked(*prompts):
        return [question for question, _ in pairs(write("q", lines(*map(verl, prompts))))]

    story = "It opened in 1871.\nQuestion: when?"
    for prompts in ([story], [story, "Who?"], [story, story.replace("1871", "1900")]):
        assert asked(*prompts) == prompts
    assert asked(f"Be brief. Question: {story}", "Be brief. Question: Who?") == [story, "Who?"]
    assert asked("Reply in <answer></answer>. Question: Who?", "Why?") == ["Who?", "Why?"]


@pytest.mark.parametrize(
    ("fields", "suffix"),
    [
        ({"choices": ["tin", "zinc"], "golden_answers": [1]}, ""),
        ({"choices": "['tin' 'zinc']", "answer": "1"}, ""),
        ({"options": ["tin", "zinc"], "answer": "B"}, ""),
        ({"options": ["tin", "zinc"], "answer": "zinc"}, ""),
        ({"options": {"A": "tin", "B": "zinc"}, "answer": "b"}, ""),
        ({"A": "tin", "B": "zinc", "answer": "B"}, ""),
        ({"choices": {"text": ["tin", "zinc"], "label": ["1", "2"]}, "answerKey": "2"}, ""),
        ({"choices": [{"text": "tin", "label": "A"}, {"text": "zinc", "label": "B"}], "answerKey": "B"}, ""),
        ({"choices": ["tin", "zinc"], "answer": 2}, "#numbering=1"),
    ],
)
def test_a_multiple_choice_shows_its_options_and_is_answered_by_their_text(write, fields, suffix):
    assert pairs(f"{write('q', lines({'question': 'Which?'} | fields))}{suffix}") == [("Which?\n- tin\n- zinc", "zinc")]


def test_a_doubtful_choice_is_said_to_be(write, caplog):
    def rows(choices, *answers):
        return write("q", lines(*({"question": "Q?", "choices": choices, "answer": answer} for answer in answers)))

    assert [pair[1] for pair in pairs(rows(["7", "0"], 1, 0))] == ["0", "7"] and not caplog.text
    assert pairs(rows(["x", "y"], 1))[0][1] == "y" and "numbered from 0" in caplog.text
    for choices, answer in ((["x", "y"], 2), (["7", "0"], "0"), (["B", "A"], "B")):
        with pytest.raises(UserError, match=r"line 1: which choice .* #numbering="):
            read_questions(rows(choices, answer))
    assert pairs(f"{rows(['7', '0'], '0')}#numbering=none")[0][1] == "0"


def test_what_may_be_more_answers_is_pointed_out_and_can_be_named(write, caplog):
    path = write("q", "question,answer,Spare answer\nWho?,Ana|Voss,AV\n")
    assert pairs(path) == [("Who?", "Ana|Voss")]
    suffix = "".join(re.findall(r"#\S+", caplog.text))
    assert pairs(f"{path}{suffix}") == [("Who?", "Ana", "Voss", "AV")]


def test_the_warning_of_an_answer_without_words_agrees_with_the_scorer(write, caplog):
    rng, warned = random.Random(0), set()
    for _ in range(150):
        answer = "".join(rng.choices(["A", "the", "n", " ", " ", ".", "-", "é", "’"], k=3)).strip() or "A"
        caplog.clear()
        read_questions(write("q", lines({"question": "Q?", "answers": [answer]})))
        assert ("line 1: an answer is only articles" in caplog.text) == exact_match("?", answer)
        warned.add(bool(caplog.text))
    assert warned == {True, False}


def test_fields_can_be_named(write):
    nested = {"items": [{"key": 7, "ask": {"en": "Who?"}, "gold": [{"name": "Ana"}], "also": "Voss, AV"}]}
    path = write("set.json", json.dumps(nested))
    with pytest.raises(UserError, match=r"no question among the fields \(items\).*#question=FIELD"):
        read_questions(path)
    source = f"{path}#records=items#id=key#question=ask.en#answer=gold.name#answer=also#separator=%2C"
    assert read_questions(source) == [Question("7", "Who?", ("Ana", "Voss", "AV"))]
    assert dataset_name(source) == "set"
    with pytest.raises(UserError, match="#text= is none of id, question"):
        read_questions(f"{path}#text=ask")
    assert pairs(write("odd#id=name", lines(QAS[0]))) == [("Who?", "Ana Voss", "Voss")]


def test_columns_can_be_named_or_numbered(write):
    path = write("c.txt", "Nr.;Name;Inhalt\n4;Isk;A town\n")
    assert list(read_corpus(f"{path}#id=Nr.#title=name#text=Inhalt")) == [Passage("4", "Isk", "A town")]
    path = write("c.tsv", "4\tA town, by the sea\tIsk\n")
    with pytest.raises(UserError, match="FILE#text=COLUMN"):
        list(read_corpus(path))
    assert list(read_corpus(f"{path}#id=1#text=2#title=3")) == [Passage("4", "Isk", "A town, by the sea")]


def test_a_source_made_absolute_keeps_its_suffix(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert absolute_source("a/../q.csv#separator=/../") == f"{tmp_path}/q.csv#separator=/../"
    for source in ("tfds:nq:test#answer=x", "gs://bucket/q.csv#answer=x"):
        assert absolute_source(source) == source


@pytest.mark.parametrize(
    ("content", "passage"),
    [
        (lines({"_id": 1, "wikipedia_title": "Isk", "text": ["One.\n", "Two.\n"]}), ("Isk", "One.\nTwo.")),
        (lines({"id": 1, "contents": "Only text.\n"}), ("", "Only text.")),
        (lines({"id": 1, "contents": '"Only a title"\n'}), ("Only a title", "")),
        ("1\tMaps, text, and more.\n", ("", "Maps, text, and more.")),
    ],
)
def test_corpus_layouts(write, content, passage):
    assert next(read_corpus(write("c", content))) == Passage("1", *passage)


@pytest.mark.parametrize("header", ["", "id\ttext\n"])
@pytest.mark.parametrize("third", ['He is 6 ft 2"', 'He said "no" twice', "No quote here"])
def test_a_stray_quote_swallows_no_rows(write, caplog, header, third):
    texts = ['"Hey Jude is a song', "Second row", third, "Last row"]
    path = write("c.tsv", header + "".join(f"{k}\t{text}\n" for k, text in enumerate(texts)))
    assert list(read_corpus(path)) == [Passage(str(k), "", text) for k, text in enumerate(texts)]
    assert "a quote is read as text" in caplog.text


def test_a_quoted_cell_may_hold_tabs_and_lines(write, caplog):
    texts = ["def f():\n\treturn 1", "Sizes:\nsmall\t3"]
    path = write("c.tsv", "id\ttext\n" + "".join(f'{k}\t"{text}"\n' for k, text in enumerate(texts)))
    assert [passage.text for passage in read_corpus(path)] == texts
    assert "line 2: a quoted cell holds lines that look like rows" in caplog.text


def zipped(files):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def workbook(**sheets):
    def cell(value):
        return f'<c t="inlineStr"><is><t>{value}</t></is></c>' if isinstance(value, str) else f"<c><v>{value}</v></c>"

    schema = "http://schemas.openxmlformats.org/officeDocument/2006/relationships"
    listed = "".join(f'<sheet name="{name}" sheetId="{k}" r:id="{name}"/>' for k, name in enumerate(sheets, 1))
    links = "".join(f'<Relationship Id="{n}" Type="{schema}/worksheet" Target="worksheets/{n}.xml"/>' for n in sheets)
    root = f'<Relationship Id="r" Type="{schema}/officeDocument" Target="xl/workbook.xml"/>'
    files = {
        "[Content_Types].xml": "<Types/>",
        "_rels/.rels": f"<Relationships>{root}</Relationships>",
        "xl/workbook.xml": f'<workbook xmlns:r="{schema}"><sheets>{listed}</sheets></workbook>',
        "xl/_rels/workbook.xml.rels": f"<Relationships>{links}</Relationships>",
    }
    for name, rows in sheets.items():
        cells = "".join(f"<row>{''.join(map(cell, row))}</row>" for row in rows)
        files[f"xl/worksheets/{name}.xml"] = f"<worksheet><sheetData>{cells}</sheetData></worksheet>"
    return zipped(files)


SHEET = [["My quiz"], ["Question", "Answer"], ['When, "exactly"?', 1988]]
TABLE = b'question,answer\n"When, ""exactly""?",1988\n'
PACKED = {
    "xlsx": workbook(empty=[], notes=[["Read\nme"]] * 5, quiz=SHEET),
    "gzipped xlsx": gzip.compress(workbook(quiz=SHEET)),
    "zip": zipped({"set/": "", "set/q.csv": TABLE, "__MACOSX/set/._q.csv": "x"}),
    "zst of two frames": b"".join(pa.compress(part, "zstd", asbytes=True) for part in (TABLE[:20], TABLE[20:])),
}


@pytest.mark.parametrize("kind", PACKED)
def test_packed_files_are_read_whole_or_not_at_all(write, kind):
    assert pairs(write("q", PACKED[kind])) == [('When, "exactly"?', "1988")]
    with pytest.raises(UserError, match="cut short"):
        read_questions(write("q", PACKED[kind][:-9]))


def test_of_several_sheets_or_files_none_is_guessed(write):
    path = write("q.xlsx", workbook(train=SHEET[:2], test=SHEET))
    with pytest.raises(UserError, match="train, test with FILE#sheet=NAME"):
        read_questions(path)
    assert pairs(f"{path}#sheet=test") == [('When, "exactly"?', "1988")]
    with pytest.raises(UserError, match="several files"):
        read_questions(write("q.zip", zipped({"train.csv": TABLE, "test.csv": TABLE})))


def test_the_command_points_out_what_cannot_be_seen(write, caplog, capsys):
    assert main(["data", "questions", str(write("q", lines({"question": "Who\xa0?", "answer": "Zoe\u0308"})))]) == 0
    said = caplog.text + capsys.readouterr().err
    assert "no-break spaces" in said and "not NFC" in said
