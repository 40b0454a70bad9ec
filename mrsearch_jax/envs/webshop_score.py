"""How well a purchase meets a goal, by WebShop's formula (Yao et al. 2022). webshop.py lists the differences."""

import re
from collections.abc import Mapping

from rapidfuzz import fuzz, utils

from mrsearch_jax.envs.webshop_catalogue import Goal, Product

# WebShop's list. Scores depend on its exact words and their order.
_COLOURS = re.findall(
    r"\w+",
    """alabaster apricot aqua ash asphalt azure banana beige black blue blush bordeaux bronze brown burgundy camel camo
    caramel champagne charcoal cheetah chestnut chocolate christmas coffee cognac copper coral cranberry cream crystal
    dark denim eggplant elephant espresso fuchsia gold granite grape graphite grass gray green grey heather indigo
    ivory ivy khaki lavender lemon leopard light lilac lime magenta maroon mauve merlot midnight mint mocha multicolor
    mushroom mustard natural navy nude olive orange peach pewter pink plum purple rainbow red rose royal rust sand
    sapphire seashell silver skull slate steel stone stonewash sunflower tan taupe teal tiger turquoise violet walnut
    wheat white wine yellow""",
)
_FUNCTION_WORDS = {"an", "and", "as", "at", "by", "for", "from", "in", "of", "on", "or", "the", "to", "up", "with"}
_LATIN_1 = dict.fromkeys(range(128, 256))  # thefuzz, which WebShop uses, drops these characters


def purchase_score(goal: Goal, product: Product, chosen: Mapping[str, str], exact_options: bool = False) -> float:
    """type match * (matched attributes + matched options + [price within the cap]) / (the most that this sum can be)"""
    texts = (product.title.lower(), " ".join(product.bullets).lower(), product.description.lower())
    matches = [
        any(_alike(wanted, attribute) for attribute in product.attributes) or any(wanted in text for text in texts)
        for wanted in goal.product.wanted_attributes
    ]
    for option in goal.options:
        if exact_options:
            matches.append(chosen.get(option[0]) == option[1])
        else:
            # WebShop looks for a colour among a goal's (name, value), but inside a chosen value.
            wanted = next((colour for colour in _COLOURS if colour in option), " ".join(option))
            values = (next((colour for colour in _COLOURS if colour in value), value) for value in chosen.values())
            matches.append(any(_alike(wanted, value) for value in values))
    matches.append(product.price <= goal.cap)
    return _type_match(goal.product, product) * sum(matches) / len(matches)


def _alike(first: str, second: str) -> bool:
    return (
        round(fuzz.token_set_ratio(first, second, processor=lambda s: utils.default_process(s.translate(_LATIN_1))))
        > 85
    )


def _type_match(target: Product, bought: Product) -> float:
    wanted = _content_words(target.title)
    overlap = len(set(wanted) & set(_content_words(bought.title))) / len(wanted) if wanted else 0.2
    if overlap < 0.1:
        return 0.1 if overlap else 0.0
    related = target.query == bought.query or len(target.categories & bought.categories) >= 2
    return 1.0 if related or overlap > 0.2 else 0.5


def _content_words(title: str) -> list[str]:
    """These stand in for the nouns that WebShop finds with a part-of-speech tagger."""
    return [word for word in re.findall(r"[^\W\d_]{2,}", title.lower()) if word not in _FUNCTION_WORDS]
