import dataclasses
import json
import random
import re
from contextlib import contextmanager

import pytest
from shop import choices, product, write_catalogue

from mrsearch_jax.config import load_config
from mrsearch_jax.envs.webshop_catalogue import Catalogue
from mrsearch_jax.envs.webshop_score import purchase_score
from mrsearch_jax.errors import UserError
from mrsearch_jax.tasks.games import GameTask

SHIRT, LAMP, MUG = "B000000000", "B000000001", "B000000002"


def all_goals(catalogue):
    return catalogue.training_goals + catalogue.held_out_goals


@contextmanager
def open_shop(file, home, *flags):
    """Yields each goal with a new game of it."""
    task = GameTask(load_config("webshop", [f"--config.env.catalogue={file}", "--config.env.eval_tasks=9999", *flags]))
    questions = task.training_questions() + task.held_out(0)["webshop"]
    with task.opened(home):
        yield list(zip(all_goals(Catalogue(str(file))), map(task.new_game, questions), strict=True))


@pytest.fixture(scope="module")
def made_up(tmp_path_factory):
    return write_catalogue(tmp_path_factory.mktemp("shop"))


@pytest.fixture(scope="module")
def games(made_up):
    with open_shop(made_up, made_up.parent) as games:
        yield games


@pytest.fixture(scope="module")
def real_file(real_data):
    return real_data / "webshop" / "documents_1000.jsonl"


def shirt_game(games):
    return next(pair for pair in games if pair[0].options == (("color", "navy [new]"), ("size", "x-large")))


def play(game, *actions):
    game.restart()
    return [game.step(action) for action in actions][-1]


def test_a_raw_catalogue_gives_products_and_goals(made_up):
    catalogue = Catalogue(str(made_up))
    shirt, lamp, mug = (catalogue.products[asin] for asin in (SHIRT, LAMP, MUG))
    assert len(catalogue.products) == 25 and len(all_goals(catalogue)) == 4 + 23
    assert shirt.options == {"size": ("large", "x-large"), "color": ("red | white", "navy [new]")}
    assert 21 < shirt.price < 28 and (lamp.price, lamp.bullets, mug.price, mug.query) == (
        1299,
        ("Bright.",),
        100,
        "mugs",
    )
    pattern = r"Find me a shirt with color: red \| white, and size: large, and price lower than [456]0\.00 dollars"
    assert sum(bool(re.fullmatch(pattern, goal.text)) for goal in all_goals(catalogue)) == 1
    assert all_goals(catalogue) == all_goals(Catalogue(str(made_up)))


def test_scores_match_the_formula_worked_by_hand(made_up, games):
    goal, products = shirt_game(games)[0], Catalogue(str(made_up)).products
    right = dict(goal.options)

    def score(chosen=right, exact=False, **changes):
        return purchase_score(goal, dataclasses.replace(goal.product, **changes), chosen, exact)

    assert score() == score(exact=True) == 1
    assert score({}) == 3 / 5  # two attributes and the price, but neither option
    assert score(price=61) == score(description="") == score(attributes=()) == 4 / 5
    assert (score(right | {"size": "large"}), score(right | {"size": "large"}, exact=True)) == (1, 4 / 5)
    assert score(query="other", categories=frozenset(), title="Shirt") == 1  # a third of the title is shared
    assert purchase_score(goal, products[LAMP], right) == 0
    for words, type_match in ((5, 0.5), (11, 0.1)):
        target = dataclasses.replace(
            goal.product, title="shirt " + "word " * (words - 1), query="", categories=frozenset()
        )
        assert purchase_score(dataclasses.replace(goal, product=target), goal.product, right) == type_match


def test_options_stay_chosen_on_the_item_and_are_lost_on_leaving_it(games):
    _, game = shirt_game(games)
    choose = ["Search[linen shirts]", f"click[{SHIRT}]", "click[red | white]", "click[navy [new]]", "click[X-Large]"]
    assert play(game, *choose).observation == play(game, *choose[:2]).observation
    assert "Machine wash it." in play(game, *choose, "click[description]").observation
    won = play(game, *choose, "click[features]", "click[buy now]", "click[< prev]", "click[Buy Now]")
    lost = play(game, *choose, "click[< prev]", f"click[{SHIRT}]", "click[buy now]")
    assert [(step.reward, step.success, step.done) for step in (won, lost)] == [(10, True, True), (0, False, True)]
    assert play(game, *choose, "click[buy now]").success  # a purchase has not changed the goal
    assert play(game, *choose, "click[back to search]").anchor == game.restart()


def test_results_come_ten_to_a_page(games):
    game = games[0][1]
    pages = [play(game, "search[mug]", *["click[next >]"] * n).observation for n in range(4)]
    assert [len(re.findall(r"\[B\d+\]", page)) for page in pages] == [10, 10, 3, 3] and pages[2] == pages[3]
    assert len(set(re.findall(r"\[B\d+\]", "".join(pages)))) == 23
    assert play(game, "search[mug]", "click[next >]", "click[< prev]").observation == pages[0]
    assert "0 results" in play(game, 'search[title:* AND "zebra]').observation


def test_random_clicks_change_nothing_unless_they_are_on_the_page_and_replay_exactly(games):
    rng, bought = random.Random(0), 0
    labels = ["buy now", "< prev", "next >", "back to search", "reviews", "large", SHIRT, MUG]
    actions = ["search[mug]", "search[shirt]", "dance", "", *(f"click[{label}]" for label in labels)]
    for _, game in games * 3:
        page, record = game.restart(), []
        while len(record) < 60 and not (record and record[-1][1].done):
            step = game.step(action := rng.choice(actions))
            assert step.valid == ("[" in action)
            on_page = action.startswith("click") and action.removeprefix("click") in page
            assert step.done == (on_page and action == "click[buy now]")
            assert step.observation == page or on_page or action.startswith("search")
            record.append((action, step))
            page, bought = step.observation, bought + step.done
        game.restart()
        assert [(action, game.step(action)) for action, _ in record] == record
    assert bought > 10


def test_the_teacher_buys_a_mug(games):
    game = next(game for goal, game in games if goal.product.asin == MUG)
    game.restart()
    assert [game.step(game.teach([], random.Random(0))).success for _ in range(3)] == [False, False, True]


@pytest.mark.parametrize(
    ("products", "notes", "message"),
    [
        ([{"asin": "A"}], {}, "items.json, line 1: not a WebShop product: it has no 'name'"),
        ([product(0, "A", pricing="12,50 €")], {}, "line 1: the pricing must be like"),
        ([product(0, "A", customization_options={"size": ["s"]})], {}, "line 1: customization_options must be"),
        ([product(0, "A")], {}, "there are no goals"),
        ([product(0, "A")], [], "items_ins_v2.json: an attribute file is one JSON object"),
        ([product(0, "A")], {SHIRT: [{"instruction": "x"}]}, f"entry {SHIRT}: .*human instructions"),
        ([product(0, "A")], {SHIRT: {"instruction": "x"}}, "no instruction_attributes"),
        ([product(0, "A")], None, "--config.env.attributes=FILE"),
        (
            [product(0, "A", customization_options=dict.fromkeys("abcdefg", choices(*range(10))))],
            {SHIRT: {"instruction": "x", "instruction_attributes": ["y"]}},
            "10,000,000 goals, and the limit is",
        ),
    ],
)
def test_a_bad_catalogue_is_refused_with_its_place(tmp_path, products, notes, message):
    (tmp_path / "items.json").write_text(json.dumps(products))
    if notes is not None:
        (tmp_path / "items_ins_v2.json").write_text(json.dumps(notes))
    with pytest.raises(UserError, match=message):
        Catalogue(str(tmp_path / "items.json"))


def test_the_real_catalogue_reads_as_webshop_processed_it(real_file):
    catalogue = Catalogue(str(real_file))
    for theirs in map(json.loads, real_file.open()):
        ours, fields = catalogue.products[theirs["id"]], theirs["product"]
        assert (ours.contents, list(ours.prices)) == (theirs["contents"], fields["pricing"])
        assert {name: list(values) for name, values in ours.options.items()} == fields["options"]
    training, held_out = (
        {g.product.asin for g in goals} for goals in (catalogue.training_goals, catalogue.held_out_goals)
    )
    assert training.isdisjoint(held_out) and len(training | held_out) == 415 and len(held_out) > 60


def test_on_the_real_catalogue_the_target_scores_one_and_a_wrong_purchase_does_not(real_file):
    catalogue, rng = Catalogue(str(real_file)), random.Random(0)
    goals, products = all_goals(catalogue), list(catalogue.products.values())
    right = sum(purchase_score(goal, goal.product, dict(goal.options)) == 1 for goal in goals)
    assert (right, len(goals)) == (6452, 6910)  # what WebShop's own code gives: 93.4%
    assert all(purchase_score(goal, goal.product, dict(goal.options), exact_options=True) == 1 for goal in goals)
    for goal in goals[::5]:
        other = rng.choice([product for product in products[::20] if product.query != goal.product.query])
        assert purchase_score(goal, other, {name: values[0] for name, values in other.options.items()}) < 1
        assert not goal.options or purchase_score(goal, goal.product, {}) < 1


def test_real_targets_can_be_found_and_bought_through_the_pages(real_file, tmp_path):
    with open_shop(real_file, tmp_path, "--config.env.options=exact_options=true") as games:
        for goal, game in games[::70]:
            clicks = [f"click[{label}]" for label in (goal.product.asin, *dict(goal.options).values(), "buy now")]
            assert play(game, f"search[{goal.product.title}]", *clicks).success, goal.text
