"""Turns one record into a question and its answers. questions.py reads whole files."""

import re
import string
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from mrsearch_jax.data.answers import answers_in, labelled_options
from mrsearch_jax.data.fields import BadRecord, Record, as_text, field_name, lookup, with_field_names
from mrsearch_jax.data.layouts import Layout
from mrsearch_jax.data.metadata import Metadata
from mrsearch_jax.data.types import Question

NO_ANSWER = "none"  # as in SOURCE#answer=none
FROM_ZERO = "choices are taken to be numbered from 0: if they are not, add #numbering=1"

Doubt = Callable[[str], None]  # warns that the record being read could be meant in another way

_NUMBERED = re.compile(r"(?:golden|gold|alt)?(?:answers?|alias(?:es)?)\d+")  # a list spread over columns: "Answer 2"
# It has a letter or digit that no article has, no mark of a list, of joined answers or of a worked solution, and no
# space around it.
_PLAIN_ANSWER = re.compile(r"(?=.*?[^\W_aehntAEHNT])\w[^<\[|;\n\ud800-\udfff]*+(?<!\s)")
_END_OF_SOLUTION = re.compile(r"\n#### *(-?\d[\d,.]*)\s*\Z")  # as in GSM8K
_ENCRYPTED = re.compile(r"[A-Za-z0-9+/]{40,}={0,2}")
_DELETE_PUNCTUATION = str.maketrans("", "", string.punctuation)


@dataclass
class Row:
    """All that is needed of a record, which may also hold a hundred passages."""

    id: Any
    question: str
    instruction: str  # in a chat prompt, the start of `question`, up to the end of "Question: "
    written_answer: Any  # as the file has it
    answers: list[str]
    aliases: list[str]  # further answers, from other columns
    choices: Any
    data_source: str
    metadata: dict[str, Any]


class Columns:
    """What follows from a record's column names alone. It is worked out once, since every row repeats them."""

    def __init__(self, names: tuple[str, ...], layout: Layout) -> None:
        fields = list(dict.fromkeys(map(field_name, names)))
        self.whole_layout = layout
        self.layout = layout.within(fields)

        named_answers = layout.named.get("answer", [])
        self.aliases = [*named_answers[1:], *self.layout.names("aliases"), *filter(_NUMBERED.fullmatch, fields)]
        self.answer_like = [
            name
            for name in fields
            if name.endswith(("answer", "answers")) and not named_answers and not layout.is_among("aliases", [name])
        ]
        self.choice_letters = [letter for letter in "abcdef" if letter in fields] if "b" in fields else []

        used = [*self.aliases, *self.choice_letters]
        for role in ("id", "question", "answer", "choices"):
            used += [name for name in self.layout.names(role) if field_name(name) in fields][:1]
        used_fields = set(map(field_name, used))
        self.metadata = [name for name in names if field_name(name) not in used_fields]

        # For `plain_question`: by role, the column that is tried first, as the file spells it.
        spellings = {field_name(name): name for name in names}
        self.plain = {
            role: spellings.get(field_name(self.layout.names(role)[0].partition(".")[0]), "")
            for role in ("id", "question", "answer")
            if self.layout.names(role)
        }
        self._is_plain = len(fields) == len(names) and self._needs_only_plain_columns(fields)

    def _needs_only_plain_columns(self, fields: list[str]) -> bool:
        layout = self.whole_layout
        if not self.plain.keys() >= {"question", "answer"}:
            return False
        if not all(name and self.layout.is_among(role, [field_name(name)]) for role, name in self.plain.items()):
            return False
        has_choices = self.choice_letters or self.layout.is_among("choices", fields)
        has_more_answers = self.aliases or set(self.answer_like) - {field_name(self.plain["answer"])}
        has_instructions = self.layout.names("keep") or layout.named.keys() - {"weight"}
        is_verl = "extrainfo" in fields or "datasource" in fields
        return not (has_choices or has_more_answers or has_instructions or is_verl)

    def plain_question(self, record: Record, position: int, metadata: Metadata) -> Question | None:
        """Returns the record's question if it and its answers are plain text, five times faster than `read_row`."""
        if not self._is_plain:
            return None
        text = record[self.plain["question"]]
        name = record[self.plain["id"]] if "id" in self.plain else position
        answers = record[self.plain["answer"]]
        if type(answers) is not list:
            answers = [answers]
        if not (type(text) is str and type(name) in (str, int) and answers):
            return None
        for answer in answers:
            if type(answer) is not str or not _PLAIN_ANSWER.fullmatch(answer):
                return None
        text = as_text(text, "question").strip()
        name = as_text(str(name), "id").strip()
        if not (text and name):
            return None
        kept = metadata.of(record, self.metadata) if self.metadata else {}
        return Question(name, text, tuple(dict.fromkeys(answers)), "", kept)


def read_row(given: Record, columns_of: Callable[[tuple[str, ...]], Columns], metadata: Metadata, doubt: Doubt) -> Row:
    record = with_field_names(given)
    columns = columns_of(tuple(given))
    kept = metadata.of(given, columns.metadata) if columns.metadata else {}
    if isinstance(record.get("extrainfo"), dict):
        record = _with_extra_info(record, columns.layout)
        columns = columns_of(tuple(record))
    layout = columns.layout

    question, instruction = _read_question(record, columns)
    written_answer = _without_worked_solution(layout.get(record, "answer"))
    answers = answers_in(written_answer)
    aliases = [alias for name in columns.aliases for alias in answers_in(lookup(record, name))]
    if not (answers or aliases):
        _doubt_missing_answer(record, columns, doubt)
    for name in columns.answer_like:
        value = _without_worked_solution(record[name])
        if value and value is not written_answer and value not in (written_answer, *answers, *aliases):
            doubt(f"the field {name} is not read: if it holds more answers, add #aliases={name}")

    choices = layout.get(record, "choices")
    if columns.choice_letters and not choices:
        choices = {letter: record[letter] for letter in columns.choice_letters if record[letter]}
    if "keep" in columns.whole_layout.named or layout.names("keep"):
        kept |= metadata.wanted(record)
    name = layout.get(record, "id")
    data_source = str(record.get("datasource") or "").strip()
    return Row(name, question, instruction, written_answer, answers, aliases, choices, data_source, kept)


def _doubt_missing_answer(record: Record, columns: Columns, doubt: Doubt) -> None:
    """Warns of a question without a gold answer, unless the source is plainly meant to have none."""
    layout = columns.whole_layout
    is_meant = layout.named.get("answer") == [NO_ANSWER] or any("rubric" in name and record[name] for name in record)
    if is_meant:
        return
    if layout.is_among("answer", record):
        doubt("the answer is empty, so the question has no gold answer")
    elif columns.metadata:
        doubt(
            f"no field is read as a gold answer: if one holds it, add #answer=FIELD, and if none, #answer={NO_ANSWER}"
        )


def _with_extra_info(record: Record, layout: Layout) -> Record:
    """Returns the record with the fields of its `extra_info`, where verl and ASearcher keep the plain question."""
    extra = with_field_names(record["extrainfo"])
    if layout.get(record, "answer") is not None:
        extra.pop("answer", None)  # beside a `ground_truth`, by which verl scores, this is often a worked solution
    return extra | {name: value for name, value in record.items() if value is not None}


def _read_question(record: Record, columns: Columns) -> tuple[str, str]:
    """Returns the question's text, and the instruction that it begins with, if it is a chat prompt."""
    value = columns.layout.get(record, "question")
    messages = value if isinstance(value, list) else []
    user_turns = [turn.get("content") for turn in messages if isinstance(turn, dict) and turn.get("role") == "user"]
    text = as_text(user_turns[-1] if user_turns else value, "question").strip()
    if not text:
        raise columns.whole_layout.missing("question", record)
    if "golddocs" in record and _ENCRYPTED.fullmatch(text):
        raise BadRecord("this is BrowseComp-Plus as the hub has it, encrypted: decrypt it with its authors' script")
    instruction = re.match(r".*?Question: ", text, re.DOTALL) if user_turns else None
    return text, instruction[0] if instruction else ""


def _without_worked_solution(answer: Any) -> Any:
    end = _END_OF_SOLUTION.search(answer) if isinstance(answer, str) else None
    return end[1] if end else answer


def make_question(row: Row, layout: Layout, position: int, doubt: Doubt) -> Question:
    answers = row.answers + row.aliases
    for separator in layout.named.get("separator", []):
        answers = answers_in([answer.split(separator) for answer in answers]) or answers
    if "separator" not in layout.named and answers and row.written_answer == answers[0]:
        mark = re.search(r"\|+|;", answers[0])
        if mark:
            doubt(f"an answer holds {mark[0]!r}: if that joins several, add #separator={mark[0]}")

    text = row.question
    if row.choices:
        numbering = layout.named.get("numbering", [""])[-1]
        options, answers = _resolve_choices(row, answers, numbering, doubt)
        text = "\n- ".join([text, *filter(None, options)])
    if any(map(_is_empty_once_scored, answers)):
        doubt('an answer is only articles and punctuation, so a reply such as "?" scores as right')
    name = as_text(row.id, "id").strip() or str(position)
    return Question(name, text, tuple(dict.fromkeys(answers)), row.data_source, row.metadata)


def _resolve_choices(row: Row, answers: list[str], numbering: str, doubt: Doubt) -> tuple[list[str], list[str]]:
    """Returns the options of a multiple choice, and the answers with an option's text in place of its label."""
    options, index_of_label = labelled_options(row.choices, numbering)
    if not options:
        return [], answers
    is_surely_a_label = numbering or re.fullmatch(r"\[?\d+(, \d+)*\]?", repr(row.written_answer))
    resolved = []
    for answer in answers:
        meant = options[index_of_label[answer.upper()]] if answer.upper() in index_of_label else answer
        is_unknown_label = meant not in options and len(answer) < 3
        is_label_and_option = meant != answer and answer in options
        if is_unknown_label or (is_label_and_option and not is_surely_a_label):
            raise BadRecord(f"which choice is the answer {answer!r}? Add #numbering=0, 1, A, or none if it is the text")
        if meant != answer and answer.isdigit() and "0" in index_of_label and not numbering:
            doubt(FROM_ZERO)
        resolved.append(meant)
    return options, resolved


def _is_empty_once_scored(answer: str) -> bool:
    return set(answer.lower().translate(_DELETE_PUNCTUATION).split()) <= {"a", "an", "the"}
