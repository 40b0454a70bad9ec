"""Reads questions and their gold answers. What one record leaves in doubt, the rest of its file may settle."""

import functools
import re
from collections.abc import Iterable
from pathlib import PurePath
from typing import Any

from mrsearch_jax.data.answers import NUMBERS, answers_in, written_list
from mrsearch_jax.data.fields import BadRecord, Doubts, Located, Record
from mrsearch_jax.data.layouts import QUESTIONS, Layout, Source, is_tfds, split_source
from mrsearch_jax.data.metadata import Metadata
from mrsearch_jax.data.question_rows import FROM_ZERO, NO_ANSWER, Columns, Row, make_question, read_row
from mrsearch_jax.data.records import DATA_SUFFIX, SHARD_NUMBER, read_records
from mrsearch_jax.data.types import Question
from mrsearch_jax.errors import UserError
from mrsearch_jax.runtime.paths import bucket_errors

_SPLIT = re.compile(r"train|test|dev|val|valid|validation|data|\d*")
_ARCHIVE_SUFFIXES = re.compile(r"(?:\.(?:txt|tar|tgz|gz|bz2|xz|zst|zip))+$")
_INSTRUCTION_ABOUT_TAGS = re.compile(r"(?:</\w+>|\btags)\W*Question: $")  # such as Search-R1's


def read_questions(source: Source) -> list[Question]:
    """Returns all questions of a file, a dataset folder or `tfds:NAME:SPLIT`.

    One without an id gets its position, and one without an answer has no `golden_answers`.
    """
    place, layout = QUESTIONS.of(source)
    with bucket_errors(place):
        questions = questions_from(read_records(place, layout), layout, place)
    if not questions:
        raise UserError(f"{place}: there are no questions in it")
    named = layout.named.get("answer", [NO_ANSWER])
    if named != [NO_ANSWER] and not any(question.golden_answers for question in questions):
        fields = ", ".join(questions[0].metadata)[:200]
        raise UserError(f"{place}: no question has an answer in {', '.join(named)}. The other fields are ({fields})")
    return questions


def questions_from(records: Iterable[Located], layout: Layout = QUESTIONS, source: str = "") -> list[Question]:
    reader = _Reader(layout)
    try:
        for place, record in records:
            reader.add(place, record)
        return reader.finish(source)
    except BadRecord as error:
        raise UserError(f"{reader.place}: {error}") from None


class _Reader:
    """Reads the records of one source. One that needs the rest of the source to be understood waits until the end."""

    def __init__(self, layout: Layout) -> None:
        self.place = ""  # of the record being read
        self._layout = layout
        self._columns_of = functools.lru_cache(maxsize=256)(lambda names: Columns(names, layout))
        self._metadata = Metadata(layout.names("keep"))
        self._doubts = Doubts()
        self._questions: list[Any] = []  # with None for each that is waiting
        self._waiting: dict[int, tuple[str, Row]] = {}  # by position

        # What the whole source tells.
        self._instructions: set[str] = set()  # two different ones are enough
        self._answers_are_lists: set[bool] = set()  # not counting lists of numbers, which are the doubtful ones
        self._choices_count_from_zero = False

    def add(self, place: str, record: Record) -> None:
        self.place = place
        position = len(self._questions)
        columns = self._columns_of(tuple(record))
        question = columns.plain_question(record, position, self._metadata)
        if question:
            self._instructions.add("")
            self._answers_are_lists.add(type(record[columns.plain["answer"]]) is list)
        else:
            row = read_row(record, self._columns_of, self._metadata, self._doubt)
            self._take_note(row)
            if row.instruction or row.choices or _is_numbers_in_brackets(row.written_answer):
                self._waiting[position] = place, row
            else:
                question = make_question(row, self._layout, position, self._doubt)
        self._questions.append(question)

    def _take_note(self, row: Row) -> None:
        answer = row.written_answer
        if len(self._instructions) < 2:
            self._instructions.add(row.instruction)
        if not NUMBERS.fullmatch(str(answer)):
            self._answers_are_lists.add(str(answer).startswith("["))
        if row.choices and str(answer).strip("[']") == "0":
            self._choices_count_from_zero = True

    def finish(self, source: str) -> list[Question]:
        if self._choices_count_from_zero:
            self._doubts.add(FROM_ZERO)  # as if it had been said, so that it is not
        for position, (place, row) in self._waiting.items():
            self.place = place
            self._settle(row)
            self._questions[position] = make_question(row, self._layout, position, self._doubt)
        self._metadata.settle(self._questions, source)
        return self._questions

    def _settle(self, row: Row) -> None:
        all_share_instruction = len(self._questions) > 1 and len(self._instructions) == 1
        if all_share_instruction or _INSTRUCTION_ABOUT_TAGS.search(row.instruction):
            row.question = row.question.removeprefix(row.instruction).strip()
        if _is_numbers_in_brackets(row.written_answer):  # [2, 6] is a list among lists, and otherwise an interval
            is_list = self._answers_are_lists == {True}
            self._doubt(f"numbers in brackets are read as {'several answers' if is_list else 'one'}")
            if is_list:
                row.written_answer = written_list(row.written_answer)
                row.answers = answers_in(row.written_answer)

    def _doubt(self, text: str) -> None:
        self._doubts.warn(self.place, text)


def _is_numbers_in_brackets(answer: Any) -> bool:
    return isinstance(answer, str) and bool(NUMBERS.fullmatch(answer))


def dataset_name(source: Source) -> str:
    """Returns a short name for results: "nq" for test/nq.jsonl.gz, nq/test.jsonl and tfds:mrsearch_nq:test."""
    name, _ = split_source(source)
    if is_tfds(name):
        return name.split(":")[1].removeprefix("mrsearch_").replace("/", "_")
    path = PurePath(name)
    stem = path.name
    for suffix in (DATA_SUFFIX, _ARCHIVE_SUFFIXES, SHARD_NUMBER):
        stem = suffix.sub("", stem)
    # FlashRAG and the Hub name the file after the split, and the folder after the data set.
    folders = [part for part in reversed(path.parent.parts) if part not in ("/", "..")]
    return next((part for part in [stem, *folders[:2]] if not _SPLIT.fullmatch(part)), stem or "questions")
