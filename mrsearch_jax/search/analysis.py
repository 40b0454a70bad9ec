"""How BM25 turns text into terms. A change here needs a new index format, since queries must be cut as passages were.

Format 1 splits at spaces and punctuation, drops English stop words, and stems. Format 2 also drops accents, and cuts
scripts that are written without spaces into overlapping pairs of characters.
"""

import re
import unicodedata
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import tantivy

_ACCENTS = r"[\u0300-\u036f]"
_SOUTH_EAST_ASIAN = r"\u0e01-\u0e4e\u0e81-\u0ecd\u1000-\u103f\u1780-\u17d3"  # Thai, Lao, Burmese and Khmer
_EAST_ASIAN = r"\u3005\u3041-\u30fa\u30fc-\u30ff\u3400-\u9fff\uac00-\ud7a3\uff66-\uff9f\U00020000-\U0003ffff"
_UNSPACED = re.compile(f"[{_SOUTH_EAST_ASIAN}{_EAST_ASIAN}]+")


def embedded_analyzer(index_format: int) -> "tantivy.TextAnalyzer":
    """Close to Elasticsearch's `english` analyzer. It takes what `prepared` gives."""
    from tantivy import Filter, TextAnalyzerBuilder, Tokenizer

    builder = TextAnalyzerBuilder(Tokenizer.simple()).filter(Filter.remove_long(255))
    if index_format > 1:
        builder = builder.filter(Filter.ascii_fold())  # letters such as Ł and ø, which have no accent to take off
    return (
        builder.filter(Filter.lowercase()).filter(Filter.stopword("english")).filter(Filter.stemmer("english")).build()
    )


def prepared(text: str, index_format: int, *, is_query: bool) -> str:
    """The steps for which tantivy has no filter."""
    if index_format == 1 or text.isascii():
        return text

    def pairs(match: re.Match[str]) -> str:
        run = match[0]
        # A passage has its single characters too, so that a query of one character finds it.
        singles = run if len(run) == 1 or not is_query else ""
        return " ".join(["", *singles, *(run[k : k + 2] for k in range(len(run) - 1)), ""])

    return _UNSPACED.sub(pairs, unicodedata.normalize("NFC", re.sub(_ACCENTS, "", unicodedata.normalize("NFD", text))))


def cluster_analysis() -> dict[str, Any]:
    """The same from parts that Elasticsearch and OpenSearch have built in. The index keeps it, so it never changes."""
    letter = f"([{_SOUTH_EAST_ASIAN}])"  # `cjk_bigram` leaves these scripts whole

    def analyzer(pairs: str) -> dict[str, Any]:
        steps = ["cjk_width", "asciifolding", "possessive", "lowercase", pairs, "stop", "porter_stem"]
        return {"tokenizer": "standard", "char_filter": ["accents", "pairs"], "filter": steps}

    return {
        "char_filter": {
            "accents": {"type": "pattern_replace", "pattern": _ACCENTS, "replacement": ""},
            "pairs": {"type": "pattern_replace", "pattern": f"{letter}(?={letter})", "replacement": " $1$2 "},
        },
        "filter": {
            "possessive": {"type": "stemmer", "language": "possessive_english"},
            "singles_and_pairs": {"type": "cjk_bigram", "output_unigrams": True},
        },
        "analyzer": {"passage": analyzer("singles_and_pairs"), "query": analyzer("cjk_bigram")},
    }
