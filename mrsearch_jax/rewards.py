"""Exact match and token F1, as Search-R1 and MR-Search compute them.

Their quirks are kept so that scores compare with published ones: punctuation is deleted ("3.5" matches "35"),
accents and curly quotes count, and yes/no answers get no special case.
"""

import re
import string
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence

__all__ = ["exact_match", "f1", "normalize_answer", "unicode_em", "unicode_f1"]

_DELETE_PUNCTUATION = str.maketrans("", "", string.punctuation)
_ARTICLES = re.compile(r"\b(?:a|an|the)\b")
# Scripts that are written without spaces: Thai and Lao, Myanmar, Khmer, kana, and Chinese characters.
_UNSPACED = re.compile("[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\U00020000-\U0003ffff]")

_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
_TEXT_COMMAND = re.compile(r"\\(?:text|textbf|textit|textrm|mathrm|mathbf)\s*\{([^{}]*)\}")
_SENTENCE_ENDS = "。．｡！？，；、।॥۔؟።։"
_QUOTES = ("「」", "『』", "｢｣", "《》", "〈〉", "【】", "（）", "＂＂", "“”", "‘’", "„“", "„”", "«»", "»«", "‹›")


def normalize_answer(text: str) -> str:
    """Returns `text` in lower case, without ASCII punctuation, English articles or repeated white space."""
    words = _ARTICLES.sub(" ", text.lower().translate(_DELETE_PUNCTUATION)).split()
    return " ".join(words)


def exact_match(prediction: str | None, golden_answers: str | Iterable[str]) -> float:
    """Returns 1 if the prediction equals a gold answer once both are normalised. No answer (`None`) scores 0."""
    if prediction is None:
        return 0.0
    return float(normalize_answer(prediction) in map(normalize_answer, _as_list(golden_answers)))


def f1(prediction: str | None, golden_answers: str | Iterable[str]) -> float:
    """Returns the best F1 between the words of the prediction and those of a gold answer. No answer scores 0."""
    predicted = Counter(normalize_answer(prediction or "").split())
    best = 0.0
    for answer in _as_list(golden_answers):
        golden = Counter(normalize_answer(answer).split())
        shared = (predicted & golden).total()
        if shared:
            best = max(best, 2 * shared / (predicted.total() + golden.total()))
    return best


def unicode_em(prediction: str | None, golden_answers: str | Iterable[str]) -> float:
    """Returns `exact_match` for any script: after NFKC and case folding, and without any punctuation."""
    return exact_match(prediction and _folded(prediction), map(_folded, _as_list(golden_answers)))


def unicode_f1(prediction: str | None, golden_answers: str | Iterable[str]) -> float:
    """Returns `f1` for any script. In one that is written without spaces, each character counts as a word."""
    return f1(prediction and _folded(prediction), map(_folded, _as_list(golden_answers)))


def needs_unicode_scorer(golden_answers: Sequence[str]) -> bool:
    """Returns whether `exact_match` and `f1` would misjudge these answers, for their script or their punctuation."""
    return bool(golden_answers) and all(
        not answer.isascii() and (_UNSPACED.search(answer) or any(map(_is_other_punctuation, answer)))
        for answer in golden_answers
    )


def plain_answer(answer: str, golden_answers: Iterable[str] = ()) -> str:
    """Returns the model's answer without wrapping that `exact_match` would count, such as a LaTeX box, 「」 or a "。".

    Quotes and final marks stay if a gold answer has them too, as the title of a book may.
    """
    golds = [gold.strip() for gold in golden_answers]
    answer = _unboxed(answer).strip()
    unwrappers = [unwrap for unwrap in (_without_final_marks, _unquoted) if all(unwrap(gold) == gold for gold in golds)]
    while True:
        inside = answer
        for unwrap in unwrappers:
            inside = unwrap(inside)
        if inside in ("", answer):
            return answer
        answer = inside


def _unboxed(answer: str) -> str:
    """Returns the content of the last \\boxed{...}, or else the whole answer."""
    boxes = list(_BOX.finditer(answer))
    if not boxes:
        return answer
    inside = answer[boxes[-1].end() :]
    depth = 1
    for brace in re.finditer("[{}]", inside):
        depth += 1 if brace[0] == "{" else -1
        if depth == 0:
            content = _TEXT_COMMAND.sub(r"\1", inside[: brace.start()])
            return content.replace("\\ ", " ").strip() or answer
    return answer


def _unquoted(answer: str) -> str:
    """Returns `answer` without one pair of non-ASCII quotes around it."""
    quoted = answer.removesuffix(".")
    quotes = quoted[:1] + quoted[-1:]
    inside = quoted[1:-1]
    if quotes not in _QUOTES or quotes[0] in inside:  # as in 「A」と「B」
        return answer
    return inside.strip()


def _without_final_marks(answer: str) -> str:
    return answer.rstrip(_SENTENCE_ENDS).strip()


def _folded(text: str) -> str:
    characters = unicodedata.normalize("NFKC", text).casefold()
    without_punctuation = "".join(character for character in characters if not _is_punctuation(character))
    return _UNSPACED.sub(r" \g<0> ", without_punctuation)


def _is_punctuation(character: str) -> bool:
    return unicodedata.category(character).startswith("P")


def _is_other_punctuation(character: str) -> bool:
    return not character.isascii() and _is_punctuation(character)


def _as_list(answers: str | Iterable[str]) -> list[str]:
    return [answers] if isinstance(answers, str) else list(answers)
