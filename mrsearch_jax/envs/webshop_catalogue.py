"""WebShop's products and synthetic goals, from its product file (raw or processed) and its attribute file."""

import itertools
import json
import math
import random
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mrsearch_jax.data.fields import BadRecord, Record, as_text
from mrsearch_jax.data.files import open_content, text_blocks
from mrsearch_jax.data.layouts import Layout
from mrsearch_jax.data.records import read_records
from mrsearch_jax.envs.protocol import FIRST_HELD_OUT, belongs
from mrsearch_jax.errors import UserError
from mrsearch_jax.runtime.paths import bucket_errors, source_path

MAX_PRODUCTS, MAX_GOALS = 200_000, 2_000_000  # all are held in memory
NO_PRICE, NO_CAP = 100.0, 1_000_000.0
_LAYOUT = Layout({"asin": "asin", "name": "name"}, required=("asin", "name"), wrappers=("data", "products"))


@dataclass(frozen=True)
class Product:
    asin: str
    title: str
    description: str
    bullets: tuple[str, ...]
    prices: tuple[float, ...]  # as shown: one, or the ends of a range
    price: float  # as paid
    query: str
    categories: frozenset[str]
    options: dict[str, tuple[str, ...]]
    attributes: tuple[str, ...]
    instruction: str  # empty if the product is no goal's target
    wanted_attributes: tuple[str, ...]

    @property
    def contents(self) -> str:
        """What search sees."""
        options = ", and ".join(f"{name}: {', '.join(values)}" for name, values in self.options.items())
        return " ".join([self.title, self.description, *(self.bullets[:1] or [""]), options]).lower()


@dataclass(frozen=True, slots=True)
class Goal:
    product: Product
    options: tuple[tuple[str, str], ...]
    cap: float

    @property
    def text(self) -> str:
        options = ", and ".join(f"{name}: {value}" for name, value in self.options)
        cap = f", and price lower than {self.cap:.2f} dollars" if self.cap < NO_CAP else ""
        return self.product.instruction + (f" with {options}" if options else "") + cap


class Catalogue:
    """Prices, caps and the split depend on a product's asin alone, so they are the same in every run."""

    def __init__(self, products: str, attributes: str = "") -> None:
        if not products:
            raise UserError("WebShop needs its product file: set --config.env.catalogue=FILE")
        with bucket_errors(products):
            if not (path := source_path(products)).exists() or path.is_dir():
                raise UserError(f"{path}: no such file; config.env.catalogue names WebShop's product file")
            notes_path = source_path(attributes) if attributes else _beside(path)
            self.products = _read_products(path, notes_path)
        targets = [product for _, product in sorted(self.products.items()) if product.instruction]
        if (count := sum(math.prod(map(len, product.options.values())) for product in targets)) > MAX_GOALS:
            raise UserError(f"{path} gives {count:,} goals, and the limit is {MAX_GOALS:,}")
        self.training_goals, self.held_out_goals = (
            [goal for product in targets if belongs(product.asin, task) for goal in _goals(product)]
            for task in (0, FIRST_HELD_OUT)
        )
        if not count:
            raise UserError(f"there are no goals: {notes_path} has an instruction for none of the products in {path}")
        for goals in (self.training_goals, self.held_out_goals):
            random.Random(0).shuffle(goals)

    def goal(self, task: int) -> Goal:
        return self.training_goals[task] if task < FIRST_HELD_OUT else self.held_out_goals[task - FIRST_HELD_OUT]


def _goals(product: Product) -> Iterator[Goal]:
    caps = [float(cap) for cap in range(10, 1000, 10) if cap > product.price][:4]
    cap = max(random.Random(f"cap {product.asin}").sample(caps, 2)) if len(caps) > 1 else NO_CAP
    choices = ([(name, value) for value in product.options[name]] for name in sorted(product.options))
    return (Goal(product, options, cap) for options in itertools.product(*choices))


def _beside(products: Path) -> Path:
    if len(found := list(products.parent.glob("items_ins_v2*"))) != 1:
        raise UserError(
            f"{products.parent} has {len(found)} files named items_ins_v2*: "
            "name WebShop's attribute file with --config.env.attributes=FILE"
        )
    return found[0]


def _read_notes(path: Path) -> dict[str, Any]:
    with open_content(path) as (head, stream):
        text = "".join(text_blocks(path, head, stream))
    try:
        notes = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path}: invalid JSON: {error}") from None
    if not isinstance(notes, dict):
        raise UserError(f"{path}: an attribute file is one JSON object, with an entry for each asin")
    return notes


def _read_products(path: Path, notes_path: Path) -> dict[str, Product]:
    notes = _read_notes(notes_path)
    products: dict[str, Product] = {}
    for place, record in read_records(path, _LAYOUT):
        if isinstance(record.get("product"), Mapping):  # a processed file keeps the raw fields in here
            record = record["product"]
        try:
            if absent := [name for name in ("asin", "name", "query", "product_category") if name not in record]:
                raise BadRecord(f"not a WebShop product: it has no {absent[0]!r}")
            asin = as_text(record["asin"], "asin").strip()
            if asin not in products and asin not in ("", "nan") and len(asin) <= 10:
                products[asin] = _product(asin, record, *_note(notes.get(asin, {}), f"{notes_path}, entry {asin}"))
        except BadRecord as error:
            raise UserError(f"{place}: {error}") from None
        if len(products) > MAX_PRODUCTS:
            raise UserError(f"{path} has more products than the limit of {MAX_PRODUCTS:,}")
    return products


def _note(note: Any, place: str) -> tuple[tuple[str, ...], str, tuple[str, ...]]:
    """A product's attributes, its instruction, and the attributes that the instruction asks for."""
    try:
        if not isinstance(note, Mapping):
            raise BadRecord("expected an object with `attributes`; files of human instructions are not supported")
        instruction = as_text(note.get("instruction"), "instruction").strip()
        has, wanted = (tuple(filter(None, _texts(note, name))) for name in ("attributes", "instruction_attributes"))
        if instruction and not wanted:
            raise BadRecord("it has an instruction but no instruction_attributes")
    except BadRecord as error:
        raise UserError(f"{place}: {error}") from None
    return has, instruction, wanted


def _product(asin: str, record: Record, has: tuple[str, ...], instruction: str, wanted: tuple[str, ...]) -> Product:
    prices = _prices(record.get("pricing"))
    return Product(
        asin,
        title=as_text(record["name"], "name"),
        description=as_text(record.get("full_description"), "full_description"),
        bullets=_texts(record, "small_description"),
        prices=prices,
        price=random.Random(f"price {asin}").uniform(prices[0], prices[-1]),
        query=as_text(record["query"], "query").lower().strip(),
        categories=frozenset(map(str.strip, as_text(record["product_category"], "product_category").split("›"))),
        options=_options(record.get("customization_options") or {}),
        attributes=has,
        instruction=instruction,
        wanted_attributes=wanted,
    )


def _texts(record: Mapping[str, Any], name: str) -> tuple[str, ...]:
    value = record.get(name)
    return tuple(as_text(item, name) for item in (value if isinstance(value, list) else [value]))


def _prices(pricing: Any) -> tuple[float, ...]:
    """From "$1,299.00", "$5.99 - $8.99" or a list of numbers."""
    text = "$".join(_texts({"pricing": pricing}, "pricing"))
    amounts = [part for part in (part.strip().rstrip("-– ").removesuffix(" to") for part in text.split("$")) if part]
    if not all(re.fullmatch(r"(\d{1,9}|\d{1,3}(,\d{3}){1,2})(\.\d+)?", amount) for amount in amounts):
        raise BadRecord(f"the pricing must be like $1,299.00 or $5.99 - $8.99, not {pricing!r:.100}")
    return tuple(float(amount.replace(",", "")) for amount in amounts[:2]) or (NO_PRICE,)


def _options(listed: Any) -> dict[str, tuple[str, ...]]:
    try:
        options = {
            name.lower(): tuple(as_text(c["value"], "option").strip().replace("/", " | ").lower() for c in choices)
            for name, choices in listed.items()
            if choices
        }
    except (AttributeError, KeyError, TypeError):
        raise BadRecord('customization_options must be like {"Color": [{"value": "red"}]}') from None
    return options
