"""Questions and their golden answers, under the field names of the common data sets."""

import ast
import json
import os
import re
import warnings
from collections.abc import Iterable
from pathlib import PurePath
from typing import Any

from mrsearch_jax.data.fields import (
    BadRecord,
    Located,
    Record,
    Schema,
    as_text,
    first_present,
    missing,
    with_field_names,
)
from mrsearch_jax.data.files import storage_errors
from mrsearch_jax.data.records import DATA_SUFFIX, SHARD_NUMBER, Source, is_tfds, read_records
from mrsearch_jax.data.types import Question
from mrsearch_jax.errors import UserError

# Names as `field_name` spells them, in order of preference.
_ID = ("id", "questionid", "qid")
_QUESTION = ("question", "questions", "questiontext", "query", "prompt")
_ANSWERS = (
    *("goldenanswers", "goldenanswer", "goldanswers", "goldanswer", "answers", "possibleanswers", "answer"),
    *("groundtruth", "rewardmodel", "target"),
)
_NUMBERED = re.compile(r"(?:golden|gold)?answers?\d+")  # a list spread over columns: "Answer 1", "answers/0"
_ANSWER_HEADINGS = ("answer", *_ANSWERS, "answer1", "answers0", "goldenanswers0")
_SCHEMA = Schema((_QUESTION, _ANSWER_HEADINGS), _ID, wrappers=("data", "questions", "examples"))
_ANSWER_PARTS = ("groundtruth", "target", "value", "aliases", "text")  # verl, TriviaQA and SQuAD nest their answers
_MAX_ANSWER_NESTING = 8
_LITERAL = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|-?(?:0|[1-9]\d*+)(?:\.\d++)?"""
_PRINTED_LIST = re.compile(rf"""(?:\[|\((?=["']))(?:\s*+(?:{_LITERAL})(?:\s*+,|\s++|(?=[\])]$)))*+\s*[\])]""")
_SPLIT = re.compile(r"train|test|dev|val|valid|validation|data|\d*")


def read_questions(source: Source) -> list[Question]:
    """All questions of a file, a dataset folder or `tfds:NAME:SPLIT`. One without an id gets its position."""
    with storage_errors(source):
        questions = questions_from(read_records(source, _SCHEMA))
    if not questions:
        raise UserError(f"{os.fspath(source)}: there are no questions in it")
    return questions


def questions_from(records: Iterable[Located]) -> list[Question]:
    questions: list[Question] = []
    for place, record in records:
        try:
            questions.append(_question(with_field_names(record), len(questions)))
        except BadRecord as error:
            raise UserError(f"{place}: {error}") from None
    return questions


def dataset_name(source: Source) -> str:
    """A short name for results: "nq" for test/nq.jsonl.gz, nq/test.jsonl and tfds:mrsearch_nq:test."""
    name = os.fspath(source)
    if is_tfds(name):
        return name.split(":")[1].removeprefix("mrsearch_").replace("/", "_")
    path = PurePath(name)
    stem = re.sub(r"(?:\.(?:txt|tar|tgz|gz|bz2|xz))+$", "", DATA_SUFFIX.sub("", path.name))
    stem = SHARD_NUMBER.sub("", stem)
    # FlashRAG and the Hub name the file after the split, and the folder after the data set.
    folders = [part for part in reversed(path.parent.parts) if part not in ("/", "..")]
    return next((part for part in [stem, *folders[:2]] if not _SPLIT.fullmatch(part)), stem or "questions")


def _question(record: Record, position: int) -> Question:
    if isinstance(extra := record.get("extrainfo"), dict):  # verl and ASearcher keep the plain fields here
        record = with_field_names(extra) | {name: value for name, value in record.items() if value is not None}
    text = first_present(record, _QUESTION)
    text = as_text(_from_chat(text) if isinstance(text, list) else text, "question").strip()
    if not text:
        raise missing("question", _QUESTION, record)

    found = [first_present(record, _ANSWERS), record.get("answeraliases"), record.get("aliases")]
    found += [value for name, value in record.items() if _NUMBERED.fullmatch(name)]
    answers = tuple(answer for value in found for answer in _answers(value) if answer)
    if not answers:
        raise missing("answer", _ANSWERS, record)
    identifier = as_text(first_present(record, _ID), "id").strip() or str(position)
    return Question(identifier, text, tuple(dict.fromkeys(answers)))


def _from_chat(messages: list[Any]) -> Any:
    """The last user turn, less the instruction that Search-R1 puts before "Question:"."""
    turns = [turn.get("content") for turn in messages if isinstance(turn, dict) and turn.get("role") == "user"]
    return as_text(turns[-1], "prompt").split("Question: ", 1)[-1] if turns else messages


def _answers(value: Any, depth: int = 0, in_list: bool = False) -> list[str]:
    if depth > _MAX_ANSWER_NESTING:
        raise BadRecord(f"the answers are nested more than {_MAX_ANSWER_NESTING} deep")
    if isinstance(value, bytes):
        value = as_text(value, "answer")
    if isinstance(value, str) and not in_list:
        value = _written_list(value.strip())
    if isinstance(value, list):
        return [answer for item in value for answer in _answers(item, depth + 1, in_list=True)]
    if isinstance(value, dict):
        parts = with_field_names(value)
        if not any(name in parts for name in _ANSWER_PARTS):
            raise missing("answer", _ANSWER_PARTS, parts)
        return [answer for name in _ANSWER_PARTS for answer in _answers(parts.get(name), depth + 1)]
    return [as_text(value, "answer").strip()]


def _written_list(text: str) -> Any:
    """The list that a string spells as JSON, Python or NumPy print one. Other text, like "[sic]", is itself."""
    if not text.startswith(("[", "{", "(", "array([")):
        return text
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        pass
    # Python would read NumPy's ['a' 'b'] as ['ab'], so the items are taken one at a time.
    if _PRINTED_LIST.fullmatch(text):
        try:
            with warnings.catch_warnings(action="ignore"):  # about unknown backslash escapes
                return [ast.literal_eval(item) for item in re.findall(_LITERAL, text)]
        except (ValueError, SyntaxError):
            pass
    if not re.match(r"""\[\s*["'“‘\[{]|\{\s*["']|array\(\[""", text):
        return text
    raise BadRecord(f'the answers {text[:60]!r} look like a list but are not one: write ["first", "second"]')
