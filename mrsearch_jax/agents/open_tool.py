"""The built-in `open` tool, which reads a document that a search has found, one page at a time."""

import functools
import re
from contextlib import suppress
from typing import Any

from mrsearch_jax.agents.observations import BLANKS, Observer
from mrsearch_jax.agents.tools import JsonTool, RolloutView
from mrsearch_jax.runtime.templates import fill
from mrsearch_jax.search.base import Hit, Retriever, UnknownId

_DESCRIPTION = "Reads a page of a document that a search has found, given its id."
_PARAMETERS = {
    "type": "object",
    "properties": {"id": {"type": "string"}, "page": {"type": "integer", "minimum": 1, "default": 1}},
    "required": ["id"],
}
_MARGIN_TOKENS = 6  # a page may take a few more tokens on its own than it did within its document
_MAX_PASSAGES = 2000  # of one document


def open_tool(observer: Observer | None) -> JsonTool:
    """Returns the tool, whose pages each fit in one observation. Without an observer, it can only describe itself."""

    @functools.lru_cache(maxsize=256)  # the rollouts of a group open the same documents
    def pages_of(hit: Hit, retriever: Any) -> list[str]:
        assert observer
        return _paginate(observer, hit, _whole_document(hit, retriever))

    def read(id: str, page: int = 1, *, rollout: RolloutView) -> str:
        hit = rollout.found.get(id) or rollout.found.get(id.strip(" []"))
        if not hit:
            return "Error: no search has found a document with that id."
        retriever: Any = rollout.retriever
        pages = pages_of(Hit(hit.id, hit.title, hit.text, 0), retriever)  # the score would spoil the cache's key
        if page > len(pages):
            return f"Error: the last page is {len(pages)}."
        return pages[page - 1]

    return JsonTool("open", _DESCRIPTION, read, _PARAMETERS)


def _paginate(observer: Observer, hit: Hit, document: str) -> list[str]:
    """Returns the pages of a document, each filled into `prompts.page`."""
    chat = observer.chat
    title = chat.decode(chat.shorten(observer.inert(hit.title), observer.limit // 8))
    fill_page = functools.partial(fill, observer.prompts.page, **BLANKS, id=observer.inert(hit.id), title=title)
    empty_page = observer(fill_page(page=999, pages=999, text=""), BLANKS)
    room = observer.limit - len(empty_page.tokens) - _MARGIN_TOKENS
    texts = chat.pages(observer.inert(document), max(room, 1))
    return [fill_page(page=number, pages=len(texts), text=text) for number, text in enumerate(texts, 1)]


def _whole_document(hit: Hit, retriever: Retriever | None) -> str:
    """Returns the text of the document that a passage is from.

    A folder's files are indexed as the passages NAME#0, NAME#1 and so on. Any other passage is its own document.
    """
    numbered = re.fullmatch(r"(.+)#\d+", hit.id)
    texts = []
    if retriever and numbered:
        with suppress(UnknownId):
            for number in range(_MAX_PASSAGES):
                texts.append(retriever.fetch([f"{numbered[1]}#{number}"])[0].text)
    return " ".join(texts) if hit.text in texts else hit.text
