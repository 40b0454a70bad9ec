"""Questions and their golden answers. What one record leaves in doubt, the rest of its file may settle."""

import re
import string
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import PurePath

from mrsearch_jax.data.answers import NUMBERS, answers_in, labelled_options, written_list
from mrsearch_jax.data.fields import BadRecord, Doubts, Located, Record, as_text, lookup, with_field_names
from mrsearch_jax.data.layouts import QUESTIONS, Layout, Source, is_tfds, split_source
from mrsearch_jax.data.records import DATA_SUFFIX, SHARD_NUMBER, read_records
from mrsearch_jax.data.types import Question
from mrsearch_jax.errors import UserError
from mrsearch_jax.runtime.paths import bucket_errors

_NUMBERED = re.compile(r"(?:golden|gold|alt)?(?:answers?|alias(?:es)?)\d+")  # a list spread over columns: "Answer 2"
_ARTICLES, _NO_PUNCTUATION = {"a", "an", "the"}, str.maketrans("", "", string.punctuation)  # as in the scorer
_FROM_ZERO = "choices are taken to be numbered from 0: if they are not, add #numbering=1"
_SPLIT = re.compile(r"train|test|dev|val|valid|validation|data|\d*")


def read_questions(source: Source) -> list[Question]:
    """All questions of a file, a dataset folder or `tfds:NAME:SPLIT`. One without an id gets its position."""
    place, layout = QUESTIONS.of(source)
    with bucket_errors(place):
        questions = questions_from(read_records(place, layout), layout)
    if not questions:
        raise UserError(f"{place}: there are no questions in it")
    return questions


def questions_from(records: Iterable[Located], layout: Layout = QUESTIONS) -> list[Question]:
    rows, questions, doubts, place = [], list[Question](), Doubts(), ""
    try:
        for place, record in records:
            rows.append((place, _row(with_field_names(record), layout, partial(doubts.warn, place))))
        # What all prompts begin with is an instruction, and [2, 6] is a list only among lists.
        one_head = len(rows) > 1 and len({row["head"] for _, row in rows}) == 1
        all_lists = {text[:1] for _, row in rows if not NUMBERS.fullmatch(text := str(row["answer"]))} == {"["}
        if any(row["choices"] and str(row["answer"]).strip("[']") == "0" for _, row in rows):
            doubts.add(_FROM_ZERO)  # settled
        for place, row in rows:
            if one_head or re.search(r"(?:</\w+>|\btags)\W*Question: $", row["head"]):
                row["question"] = row["question"].removeprefix(row["head"]).strip()
            if isinstance(row["answer"], str) and NUMBERS.fullmatch(row["answer"]):
                doubts.warn(place, f"numbers in brackets are read as {'several answers' if all_lists else 'one'}")
                row["answer"] = written_list(row["answer"]) if all_lists else row["answer"]
            questions.append(_question(row, layout, len(questions), partial(doubts.warn, place)))
    except BadRecord as error:
        raise UserError(f"{place}: {error}") from None
    return questions


def _row(record: Record, layout: Layout, doubt: Callable[[str], None]) -> Record:
    """All that is needed of a record, which may also hold a hundred passages."""
    if isinstance(extra := record.get("extrainfo"), dict):  # verl and ASearcher keep the plain fields here
        record = with_field_names(extra) | {name: value for name, value in record.items() if value is not None}
    row = {role: layout.get(record, role) for role in ("id", "question", "answer", "choices")}
    chat = row["question"] if isinstance(row["question"], list) else []
    turns = [turn.get("content") for turn in chat if isinstance(turn, dict) and turn.get("role") == "user"]
    if not (text := as_text(turns[-1] if turns else row["question"], "question").strip()):
        raise layout.missing("question", record)
    more = [*layout.named.get("answer", [])[1:], *layout.names("aliases"), *filter(_NUMBERED.fullmatch, record)]
    row["more"] = [answer for name in more for answer in answers_in(lookup(record, name))]
    if not (answers := row["more"] + answers_in(row["answer"])):
        raise layout.missing("answer", record)
    for name in (name for name in record if name.endswith(("answer", "answers")) and not layout.named.get("answer")):
        if record[name] and record[name] not in (row["answer"], *answers) and not layout.is_among("aliases", [name]):
            doubt(f"the field {name} is not read: if it holds more answers, add #aliases={name}")
    row["choices"] = row["choices"] or {key: record[key] for key in "abcdef" if "b" in record and record.get(key)}
    row["data_source"] = str(record.get("datasource") or "").strip()
    return row | {"question": text, "head": "".join(re.findall(r"(?s)\A.*?Question: ", text)) if turns else ""}


def _question(row: Record, layout: Layout, position: int, doubt: Callable[[str], None]) -> Question:
    answers, numbering = answers_in(row["answer"]) + row["more"], layout.named.get("numbering", [""])[-1]
    for separator in layout.named.get("separator", []):
        answers = answers_in([answer.split(separator) for answer in answers]) or answers
    if "separator" not in layout.named and row["answer"] == answers[0] and (mark := re.search(r"\|+|;", answers[0])):
        doubt(f"an answer holds {mark[0]!r}: if that joins several, add #separator={mark[0]}")
    options, labels = labelled_options(row["choices"], numbering) if row["choices"] else ([], {})
    settled = numbering or re.fullmatch(r"\[?\d+(, \d+)*\]?", repr(row["answer"]))  # a number is an index
    for k, answer in enumerate(answers if options else []):
        answers[k] = meant = options[labels[answer.upper()]] if answer.upper() in labels else answer
        if (meant not in options and len(answer) < 3) or (meant != answer and answer in options and not settled):
            raise BadRecord(f"which choice is the answer {answer!r}? Add #numbering=0, 1, A, or none if it is the text")
        if meant != answer and answer.isdigit() and "0" in labels and not numbering:
            doubt(_FROM_ZERO)
    if any({*answer.lower().translate(_NO_PUNCTUATION).split()} <= _ARTICLES for answer in answers):
        doubt('an answer is only articles and punctuation, so a reply such as "?" scores as right')
    text = "\n- ".join([row["question"], *filter(None, options)])
    name = as_text(row["id"], "id").strip() or str(position)
    return Question(name, text, tuple(dict.fromkeys(answers)), row["data_source"])


def dataset_name(source: Source) -> str:
    """A short name for results: "nq" for test/nq.jsonl.gz, nq/test.jsonl and tfds:mrsearch_nq:test."""
    name, _ = split_source(source)
    if is_tfds(name):
        return name.split(":")[1].removeprefix("mrsearch_").replace("/", "_")
    path = PurePath(name)
    stem = re.sub(r"(?:\.(?:txt|tar|tgz|gz|bz2|xz|zst|zip))+$", "", DATA_SUFFIX.sub("", path.name))
    stem = SHARD_NUMBER.sub("", stem)
    # FlashRAG and the Hub name the file after the split, and the folder after the data set.
    folders = [part for part in reversed(path.parent.parts) if part not in ("/", "..")]
    return next((part for part in [stem, *folders[:2]] if not _SPLIT.fullmatch(part)), stem or "questions")
