"""Golden answers, however a data set nests, joins or numbers them."""

import ast
import json
import re
import string
import warnings
from contextlib import suppress
from typing import Any

from mrsearch_jax.data.fields import BadRecord, as_text, with_field_names

_PARTS = ("groundtruth", "target", "value", "aliases", "text")  # verl, TriviaQA and SQuAD nest their answers
_MAX_NESTING = 8
_MARKER = re.compile(r"<\|\w+\|>|<sep>|\[sep\]|<or>", re.IGNORECASE)
_LITERAL = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|-?(?:0|[1-9]\d*+)(?:\.\d++)?"""
_PRINTED_LIST = re.compile(rf"""(?:\[|\((?=["']))(?:\s*+(?:{_LITERAL})(?:\s*+,|\s++|(?=[\])]$)))*+\s*[\])]""")
NUMBERS = re.compile(r"\[[\s\[]*-?\d[\d.eE+-]*[\s,][\d\s.,eE+\[\]-]*[\])]")  # a list, or else an interval or a vector


def answers_in(value: Any, depth: int = 0, in_list: bool = False) -> list[str]:
    if depth > _MAX_NESTING:
        raise BadRecord(f"the answers are nested more than {_MAX_NESTING} deep")
    if isinstance(value, str | bytes) and not in_list:
        value = text if NUMBERS.fullmatch(text := as_text(value, "answer").strip()) else written_list(text)
    if isinstance(value, list):
        return [answer for item in value for answer in answers_in(item, depth + 1, in_list=True)]
    if isinstance(value, dict):
        if not (parts := with_field_names(value)).keys() & _PARTS:
            raise BadRecord(f"no answer among ({', '.join(parts)[:200]}): name it with SOURCE#answer=FIELD.PART")
        return [answer for name in _PARTS for answer in answers_in(parts.get(name), depth + 1)]
    return [answer.strip() for answer in _MARKER.split(as_text(value, "answer")) if answer.strip()]


def written_list(text: str) -> Any:
    """The list that a string spells as JSON, Python or NumPy print one. Other text, like "[sic]", is itself."""
    if not text.startswith(("[", "{", "(", "array([")):
        return text
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    if _PRINTED_LIST.fullmatch(text):  # Python would read NumPy's ['a' 'b'] as ['ab'], so items are taken one at a time
        with suppress(ValueError, SyntaxError), warnings.catch_warnings(action="ignore"):  # about unknown escapes
            return [ast.literal_eval(item) for item in re.findall(_LITERAL, text)]
    if not re.match(r"""\[\s*["'“‘\[{]|\{\s*["']|array\(\[""", text):
        return text
    raise BadRecord(f'the answers {text[:60]!r} look like a list but are not one: write ["first", "second"]')


def labelled_options(choices: Any, numbering: str) -> tuple[list[str], dict[str, int]]:
    """The texts of a multiple choice, and which of them each letter or number means."""
    choices, labels = written_list(choices.strip()) if isinstance(choices, str) else choices, None
    if isinstance(choices, list) and all(isinstance(choice, dict) for choice in choices):
        choices = {part: [choice.get(part) for choice in choices] for part in ("text", "label")}
    if isinstance(choices, dict):  # as in ARC, or {"A": ..., "B": ...}
        choices, labels = choices.get("text", [*choices.values()]), choices.get("label", choices)
    if not isinstance(choices, list) or any(isinstance(choice, list | dict) for choice in choices):
        return [], {}
    texts = [as_text(choice, "choice").strip() for choice in choices]
    schemes = {"A": string.ascii_uppercase, "0": range(len(texts)), "1": range(1, len(texts) + 1), "none": ()}
    if numbering not in ("", *schemes):
        raise BadRecord(f"#numbering= must be one of {', '.join(schemes)}, not {numbering!r}")
    labels = [labels] if labels and None not in labels else [schemes["A"], schemes["0"]]
    used = [schemes[numbering]] if numbering else labels
    return texts, {str(label).upper(): k for scheme in used for k, label in enumerate(scheme) if k < len(texts)}
