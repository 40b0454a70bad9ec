"""Exact match and token F1, as Search-R1 and MR-Search compute them.

Their quirks are kept so that scores compare with published ones: punctuation is deleted ("3.5" matches "35"),
accents and curly quotes count, and yes/no answers get no special case.
"""

import re
import string
import unicodedata
from collections import Counter
from collections.abc import Iterable

__all__ = ["exact_match", "f1", "normalize_answer", "unicode_em", "unicode_f1"]

_DELETE_PUNCTUATION = str.maketrans("", "", string.punctuation)
_ARTICLES = re.compile(r"\b(?:a|an|the)\b")
# Thai and Lao, Myanmar, Khmer, kana, and Chinese characters.
_UNSPACED = re.compile("[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\U00020000-\U0003ffff]")


def normalize_answer(text: str) -> str:
    """Lower case, without ASCII punctuation, English articles or repeated white space."""
    return " ".join(_ARTICLES.sub(" ", text.lower().translate(_DELETE_PUNCTUATION)).split())


def exact_match(prediction: str | None, golden_answers: str | Iterable[str]) -> float:
    """1 if the prediction equals any golden answer once normalised. No answer (`None`) scores 0."""
    return float(prediction is not None and normalize_answer(prediction) in _normalized(golden_answers))


def f1(prediction: str | None, golden_answers: str | Iterable[str]) -> float:
    """The best F1 between the words of the prediction and those of a golden answer. No answer scores 0."""
    predicted = Counter(normalize_answer(prediction or "").split())
    best = 0.0
    for answer in _normalized(golden_answers):
        golden = Counter(answer.split())
        if shared := (predicted & golden).total():
            best = max(best, 2 * shared / (predicted.total() + golden.total()))
    return best


def unicode_em(prediction: str | None, golden_answers: str | Iterable[str]) -> float:
    """`exact_match` for any script: after NFKC and case folding, and without any punctuation."""
    return exact_match(prediction and _folded(prediction), _all_folded(golden_answers))


def unicode_f1(prediction: str | None, golden_answers: str | Iterable[str]) -> float:
    """`f1` for any script. In one that is written without spaces, each character counts as a word."""
    return f1(prediction and _folded(prediction), _all_folded(golden_answers))


def _folded(text: str) -> str:
    characters = unicodedata.normalize("NFKC", text).casefold()
    return _UNSPACED.sub(r" \g<0> ", "".join(c for c in characters if not unicodedata.category(c).startswith("P")))


def _all_folded(answers: str | Iterable[str]) -> list[str]:
    return list(map(_folded, [answers] if isinstance(answers, str) else answers))


def _normalized(answers: str | Iterable[str]) -> list[str]:
    return [normalize_answer(answer) for answer in ([answers] if isinstance(answers, str) else answers)]
