"""The field names of the common data sets, and the `SOURCE#ROLE=FIELD` by which users name any other."""

import os
import re
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Any
from urllib.parse import unquote

from mrsearch_jax.data.fields import BadRecord, Record, field_name, lookup
from mrsearch_jax.errors import UserError
from mrsearch_jax.runtime.paths import as_path, expand_home

Source = str | os.PathLike[str]
_SUFFIX = re.compile(r"(?:#\w+=[^#]+)+$")


@dataclass(frozen=True)
class Layout:
    known: dict[str, str]  # for each role, fields in order of preference. A dot leads into objects
    required: tuple[str, ...]  # a table's header is a row that names all of these roles
    wrappers: tuple[str, ...]  # keys under which a JSON document may hold the array of records
    sufficient: tuple[str, ...] = ()  # if no row does, these will do
    unheaded: tuple[str, ...] = ()  # the columns of a table with no header
    first_row: str = ""  # what such a table begins with, and a row of unknown headings does not
    settings: tuple[str, ...] = ("sheet",)
    named: dict[str, list[str]] = field(default_factory=dict)  # by the user

    def names(self, role: str) -> list[str]:
        return self.named[role] if role in self.named else self.known.get(role, "").split()

    def get(self, record: Record, role: str) -> Any:
        """Returns the first of the role's fields that has a value."""
        for name in self.names(role):
            if (value := lookup(record, name)) is not None:
                return value
        return None

    def within(self, fields: Collection[str]) -> "Layout":
        """Returns a layout that finds the same in a record with just these fields, without trying the others."""

        def present(role: str) -> list[str]:
            paths = ((name, {field_name(name), field_name(name.partition(".")[0])}) for name in self.names(role))
            return [name for name, spellings in paths if not spellings.isdisjoint(fields)]

        return replace(self, known={}, named={role: present(role) for role in self.known})

    def is_among(self, role: str, names: Record | list[str]) -> bool:
        return any(field_name(name) in names for name in self.names(role))

    def missing(self, role: str, record: Record) -> BadRecord:
        absent = f"no {role} among the fields ({', '.join(record)[:200]}): name it with SOURCE#{role}=FIELD"
        return BadRecord(f"the {role} is empty" if self.is_among(role, record) else absent)

    def of(self, source: Source) -> tuple[str, "Layout"]:
        """Returns the source without its suffix, and this layout as the suffix changes it."""
        place, suffix = split_source(source)
        named: dict[str, list[str]] = {}
        for role, name in re.findall(r"#(\w+)=([^#]+)", suffix):
            if role not in (allowed := (*self.known, *self.settings)):
                raise UserError(f"{place}: #{role}= is none of {', '.join(allowed)}")
            named.setdefault(role, []).append(unquote(name))
        return place, replace(self, named=named)


QUESTIONS = Layout(
    {
        "id": "id question_id qid query_id",
        "question": "question.stem question.text question questions question_text query prompt problem input",
        "answer": "golden_answers golden_answer gold_answers gold_answer answers possible_answers answer ground_truth "
        "reward_model.ground_truth reward_model target reward_spec.ground_truth final_answer correct_answer "
        "answer_key short_answers output.answer answer_1 answers_0 golden_answers_0 annotations.answer",
        "aliases": "answer_aliases aliases alt_answers alt_answer alternate_answers alternative_answers other_answers "
        "alternative_answer accepted_answers acceptable_answers annotations.qa_pairs.answer",  # all of these count
        "choices": "choices options question.choices",
        "records": "paragraphs.qas qas",
        "keep": "gold_docs.docid evidence_docs.docid",  # of BrowseComp-Plus, whose whole documents are too long
    },
    required=("question", "answer"),
    sufficient=("question",),
    wrappers=("data", "questions", "examples"),
    unheaded=("question", "answer"),
    first_row=r"(?:\S+ +){3}.+\t.+|.+[?？]\t.+|\D.*\t\[.+\]",
    settings=("sheet", "separator", "numbering", "weight"),
)
PASSAGES = Layout(
    {"id": "id doc_id pid passage_id", "title": "title wikipedia_title", "records": ""}
    | {"text": "text.paragraph text contents content passage paragraph_text body paragraphs"},
    required=("text",),
    wrappers=("data", "passages", "documents", "corpus"),
    unheaded=("id", "text"),
    first_row=r"\S+\t(?:\S+ +){2}.+|\S*\d\S*\t.+",
)


def split_source(source: Source) -> tuple[str, str]:
    name = os.fspath(source)
    suffix = _SUFFIX.search(name)
    return (name[: suffix.start()], suffix[0]) if suffix and not expand_home(name).exists() else (name, "")


def is_tfds(source: Source) -> bool:
    return os.fspath(source).startswith("tfds:")


def absolute_source(source: Source) -> str:
    """Returns a name that means the same source from any working directory."""
    place, suffix = split_source(source)
    return (place if is_tfds(place) else str(as_path(place))) + suffix
