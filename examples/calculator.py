"""A calculator beside search, in a world that needs both: "Add Barak and Beluk?" asks for the sum of their ages."""

import itertools
import operator
import random
import re

from mrsearch_jax import Tool, World, load_config
from mrsearch_jax.data import Passage, Question

OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}
NAMES = [a + b + c for a in "BDFG" for b in "aeio" for c in ("rak", "luk")]


def calculate(expression):
    found = re.fullmatch(r"(-?\d{1,15}(?:\.\d+)?) *([-+*/]) *(-?\d{1,15}(?:\.\d+)?)", expression)  # never eval
    if not found or (found[2] == "/" and not float(found[3])):
        return " error"
    return f" {OPERATORS[found[2]](float(found[1]), float(found[3])):.15g}"


calculator = Tool(
    name="calculate",
    description="To work out a sum, a difference, a product or a quotient, write <calculate>3 * 4</calculate>.",
    function=lambda expressions: [calculate(expression) for expression in expressions],
)


def teacher(play, tags, rng):
    calls, names = play.trajectory.episodes[-1].turns, play.question.id.split()
    if len(calls) < 2:
        return f"<search> {names[len(calls)]}</search>"
    if len(calls) == 2:
        first, second = (call.hits[0].text for call in calls)
        return f"<calculate> {first} + {second}</calculate>" if rng.random() < 0.4 else f"<answer> {second}</answer>"
    return f"<answer>{calls[-1].observation}</answer>"


def ages(options):
    rng = random.Random(0)
    age = dict(zip(NAMES, rng.sample(range(10, 50), len(NAMES)), strict=True))
    pairs = rng.sample(list(itertools.permutations(NAMES, 2)), 900)
    questions = [Question(f"{a} {b}", f"Add {a} and {b}?", (str(age[a] + age[b]),)) for a, b in pairs]
    words = ["Add", " and", " +", *(f" {word}" for word in [*NAMES, *range(10, 100)])]
    passages = [Passage(name, name, str(age[name])) for name in NAMES]
    return World(passages, questions[100:], questions[:100], teacher, words)


def get_config():
    config = load_config("demo", {"episodes": 1, "steps": 10, "warm_start.steps": 400, "context_tokens": 64})
    config.agent.update(tools=["search", calculator], max_turns=4, top_k=1)
    config.world = ages
    return config
