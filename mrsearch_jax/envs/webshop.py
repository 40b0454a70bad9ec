"""WebShop's pages as text. Whatever can be clicked stands in square brackets.

It differs from the original, as LaMer uses it, in these ways:

- The score compares the words of two titles, less function words. There, it compares their nouns, as spaCy tags them.
  So a product other than the target may score differently.
- Goals are split by product. There, validation goals share products with training.
- Prices and price caps are fixed for each product. There, they are drawn at every load.
- After a purchase, the goal stays. There, a retry is scored against another goal.
- The page after a purchase shows only what was bought. There, it shows the score.
- Our retriever ranks the same text as Lucene's BM25 does there, so rankings can differ.
- Pages are lines, and show no rating. There, they are fields between `[SEP]`, followed by the legal actions.
- Older pages are cut to 600 characters, and a reflection sees them whole. There, they are cut to 15 or 6 fields.
- A value that two options offer sets one that is still unset. There, it always sets the same option.
"""

import random
import re
from collections.abc import Sequence

from mrsearch_jax.envs.protocol import WIN, Step, check_switch
from mrsearch_jax.envs.webshop_catalogue import Catalogue, Goal, Product
from mrsearch_jax.envs.webshop_score import purchase_score
from mrsearch_jax.errors import UserError
from mrsearch_jax.search import Retriever

RESULTS, PER_PAGE = 50, 10
HOME, PREVIOUS, NEXT, BUY = "back to search", "< prev", "next >", "buy now"
SECTIONS = ("description", "features", "reviews")


class WebShop:
    rules = (
        "You are shopping in an online store. Find a product that meets every part of the instruction, choose the "
        "options that it asks for, and buy it. You can buy only once.\n"
        "There are two kinds of action. search[some words] looks for products. click[label] presses a button, and "
        "the buttons of a page are the labels in square brackets. An option that you click stays chosen until you "
        "leave the product, although the page does not show it."
    )
    _goal: Goal

    def __init__(self, catalogue: Catalogue, retriever: Retriever, /, exact_options: bool = False) -> None:
        check_switch("exact_options", exact_options)
        self._catalogue, self._retriever, self._exact_options = catalogue, retriever, exact_options
        self._show_results(None)

    def reset(self, task: int) -> str:
        self._goal = self._catalogue.goal(task)
        self._show_results(None)
        return self._text()

    def step(self, action: str) -> Step:
        if not (found := re.fullmatch(r"(search|click) ?\[(.+)\]", _label(action))):
            return Step(self._text(), valid=False)
        kind, argument = found[1], found[2].strip()
        if kind == "search":
            self._show_results(self._search(argument))
        elif argument in self._buttons():
            if argument == BUY and self._item:
                won = purchase_score(self._goal, self._item, self._chosen, self._exact_options) == 1
                return Step(self._receipt(self._item), WIN * won, done=True, success=won)
            self._click(argument)
        return Step(self._text())

    def teach(self, endings: Sequence[str], rng: random.Random) -> str:
        """It searches for the instruction, takes one more result down the list in each episode, and buys."""
        if not self._results:
            return f"search[{self._goal.product.instruction}]"
        if not self._item:
            return f"click[{self._listed()[len(endings) % len(self._listed())].asin}]"
        for name, value in self._goal.options:  # the instruction spells these out
            if name not in self._chosen and value in self._item.options.get(name, ()):
                return f"click[{value}]"
        return f"click[{BUY}]"

    def _search(self, query: str) -> list[Product]:
        hits = self._retriever.search([query], RESULTS)[0]
        if unknown := [hit.id for hit in hits if hit.id not in self._catalogue.products]:
            raise UserError(f"config.search is not an index of this catalogue: it found {unknown[0]!r:.50}, no asin")
        return [self._catalogue.products[hit.id] for hit in hits]

    def _show_results(self, results: list[Product] | None, page: int = 0) -> None:
        """None is the start page."""
        self._results, self._page, self._section = results, page, ""
        self._item: Product | None = None
        self._chosen: dict[str, str] = {}

    def _listed(self) -> list[Product]:
        return (self._results or [])[self._page * PER_PAGE :][:PER_PAGE]

    def _click(self, button: str) -> None:
        if button == HOME:
            self._show_results(None)
        elif self._section:
            self._section = ""
        elif not self._item:
            self._page += (button == NEXT) - (button == PREVIOUS)
            self._item = next((product for product in self._listed() if _label(product.asin) == button), None)
        elif button == PREVIOUS:
            self._show_results(self._results, self._page)
        elif button in SECTIONS:
            self._section = button
        else:
            # Two options may offer the same value; it goes to one that is still open.
            offers = [(name, v) for name, values in self._item.options.items() for v in values if _label(v) == button]
            name, value = min(offers, key=lambda offer: offer[0] in self._chosen)
            self._chosen[name] = value

    def _navigation(self) -> list[str]:
        if self._results is None:
            return []
        if self._item:
            return [HOME, PREVIOUS]
        return [HOME, *[PREVIOUS] * (self._page > 0), *[NEXT] * ((self._page + 1) * PER_PAGE < len(self._results))]

    def _buttons(self) -> list[str]:
        if self._section:
            return self._navigation()
        if not self._item:
            return self._navigation() + [_label(product.asin) for product in self._listed()]
        values = [_label(value) for values in self._item.options.values() for value in values]
        return [*self._navigation(), *values, *SECTIONS, BUY]

    def _text(self) -> str:
        if self._results is None:
            return f"Instruction: {self._goal.text}\nYou are on the search page."
        lines = [_row(self._navigation())]
        if not (item := self._item):
            lines.append(f"Page {self._page + 1} of the {len(self._results)} results")
            lines += [f"[{product.asin}] {_heading(product)}" for product in self._listed()]
        elif self._section:
            text = {"description": item.description, "features": "\n".join(item.bullets)}.get(self._section, "")
            lines.append(text.strip() or f"No {self._section}.")
        else:
            lines.append(_heading(item))
            lines += [f"{name}: {_row(values)}" for name, values in item.options.items()]
            lines.append(_row([*SECTIONS, BUY]))
        return "\n".join(lines)

    def _receipt(self, item: Product) -> str:
        """It does not give the score away."""
        chosen = ", ".join(f"{name}: {value}" for name, value in sorted(self._chosen.items()))
        return f"You bought {item.asin}, with {chosen or 'no options chosen'}."


def _label(text: str) -> str:
    return " ".join(text.lower().split())


def _row(buttons: Sequence[str]) -> str:
    return " ".join(f"[{_label(button)}]" for button in buttons)


def _heading(product: Product) -> str:
    return f"{' '.join(product.title.split())} | {' to '.join(f'${price:.2f}' for price in product.prices)}"
