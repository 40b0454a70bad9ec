"""Cuts text and Markdown files into passages about as long as those of wiki-18."""

import itertools
import re
from collections.abc import Iterator
from pathlib import Path

from mrsearch_jax.data.fields import as_text
from mrsearch_jax.data.files import open_content, text_blocks
from mrsearch_jax.data.types import Passage

DOCUMENT_SUFFIXES = (".txt", ".md", ".markdown")
_PASSAGE_WORDS = 100
# Chinese and Japanese have no spaces, so a character counts as a word; so do 100 characters of any other run.
_UNSPACED = "\u3000-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"(?:[^\s{_UNSPACED}]{{1,100}}|\S)\s*")
_SENTENCE_END = re.compile(r"""(?:[.!?]["'”’)]*\s+|[。！？]\s*|\n\s*\n\s*)$""")
_FRONT_MATTER = re.compile(r"---\n(\w+:.*?\n)---\n", re.DOTALL)


def document_passages(path: Path, name: str) -> Iterator[Passage]:
    """Passages `NAME#0`, `NAME#1`, ..., titled by the document's heading or else by its file name."""
    name, title = as_text(name, "file name"), as_text(path.stem, "file name")
    with open_content(path) as (head, stream):
        blocks = text_blocks(path, head, stream)
        first = next(blocks, "")
        if path.suffix.lower() != ".txt":
            title, first = _markdown_title(first, title)
        for number, text in enumerate(_cut(itertools.chain([first], blocks))):
            yield Passage(f"{name}#{number}", title, " ".join(text.split()))


def _markdown_title(text: str, title: str) -> tuple[str, str]:
    """The title, and the text without its front matter and opening heading."""
    if front := _FRONT_MATTER.match(text):
        text = text[front.end() :]
        if declared := re.search(r"^title:(.+)", front[1], re.MULTILINE):
            title = declared[1].strip().strip("\"'")
    if heading := re.match(r"\s*# +(.+)", text):
        title, text = heading[1].strip(), text[heading.end() :].lstrip() or text
    return title, text


def _cut(blocks: Iterator[str]) -> Iterator[str]:
    """Ends each passage at the last end of a sentence in its second half, or else at the word limit."""
    words: list[str] = []
    for word in (match[0] for block in blocks for match in _WORD.finditer(block)):
        if len(words) == _PASSAGE_WORDS:
            ends = range(_PASSAGE_WORDS, _PASSAGE_WORDS // 2, -1)
            end = next((end for end in ends if _SENTENCE_END.search(words[end - 1][:200])), _PASSAGE_WORDS)
            yield "".join(words[:end])
            del words[:end]
        words.append(word)
    if words:
        yield "".join(words)
