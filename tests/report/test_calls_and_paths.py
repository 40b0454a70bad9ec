"""Several calls in a turn, breakdowns and branches, from the code that stores them through to the page."""

import json
from collections import Counter

import pytest
from endpoint import endpoint
from report.reading import cells, fits, texts
from report.sample_runs import embedded, write_evaluation, write_run

from mrsearch_jax import attempt, declare, load_config
from mrsearch_jax.agents.chat import Chat
from mrsearch_jax.agents.player import scripted
from mrsearch_jax.cli import main
from mrsearch_jax.data import Question
from mrsearch_jax.engine.requests import Call
from mrsearch_jax.pretrained.tiny import tiny_card
from mrsearch_jax.report import trajectories, write_report
from mrsearch_jax.search import Hit
from mrsearch_jax.tasks import make_task

CALLS = [
    ("add", {"a": 1, "b": 2}),
    ("find", {"place": "weir"}),
    ("add", {"a": 40, "b": 1}),
    ("find", {"place": "mill"}),
]
CALLS += [("add", {"a": 22, "b": 7})]
QUESTIONS = "question,answer,level\nOne?,yes,2\nTwo?,yes,2\nThree?,yes,10\nFour?,no,10\n"


def add(a: int, b: int) -> str:
    return str(a + b)


def find(place: str):
    return [Hit(place, place, "It stands on the Tarn. " * (99 if place == "mill" else 1), 1.0)]


def evaluate(folder, answer):
    def model(request):
        if request["messages"][-1]["role"] == "tool":
            return f"<answer>{answer}</answer>"
        calls = [{"id": "", "function": {"name": name, "arguments": json.dumps(each)}} for name, each in CALLS]
        return 200, {"choices": [{"message": {"content": "Let me see.", "tool_calls": calls}}]}

    (folder.parent / "q.csv").write_text(QUESTIONS)
    fields = [f"data.eval={folder.parent}/q.csv", f"agent.tools={__file__}:add,{__file__}:find", "agent.calls=native"]
    flags = [
        f"--config.{field}"
        for field in [*fields, "episodes=1", "context_tokens=2000", "prompts.passage={title}: {text}"]
    ]
    with endpoint(model) as server:
        assert main(["eval", "--config=demo", f"--model={server.model}", f"--out={folder}", "--by=level", *flags]) == 0
    return folder


@pytest.fixture(scope="module")
def evaluations(tmp_path_factory):
    folder = tmp_path_factory.mktemp("evaluations")
    return [evaluate(folder / answer, answer) for answer in ("yes", "no")]


def shown_calls(page):
    """For each call, its argument and then its reply or its passages' titles."""
    script = """() => [...document.querySelectorAll('.call')].map(
        call => [...call.querySelectorAll('.argument, .page, .passages b')].map(node => node.textContent))"""
    return page.evaluate(script)


EXPECTED = [
    [json.dumps(each), reply] for (_, each), reply in zip(CALLS, ["3", "weir", "41", "mill", "29"], strict=True)
]


def test_each_reply_stands_under_its_call_and_the_filter_finds_a_later_one(show, evaluations):
    page = show(evaluations[0], width=360)
    assert shown_calls(page) == EXPECTED and texts(page, ".page") == ["3", "41", "29"]
    assert texts(page, ".passages summary") == ["1 passage", "1 passage, 1 shortened"] and fits(page)
    page.fill("#text", '"a": 22')
    assert texts(page, "#count") == ["4 trajectories"] and texts(page, ".call .found") == ['"a": 22']


def test_so_they_do_in_a_file_that_has_the_sizes_of_the_replies_under_uses(show, evaluations, tmp_path):
    stored = json.loads((evaluations[0] / "trajectories.jsonl").read_text().splitlines()[0])
    turn = stored["episodes"][0]["turns"][0]
    turn["uses"] = [{key: each[key] for key in each if key != "cut_hits"} for each in turn.pop("replies")]
    (write_evaluation(tmp_path / "old", {"q": []}) / "trajectories.jsonl").write_text(json.dumps(stored))
    page = show(tmp_path / "old")
    assert shown_calls(page) == EXPECTED and texts(page, ".turn > .hint") == ["1 passage shortened"]


def test_a_breakdown_has_every_value_side_by_side_and_leads_to_its_trajectories(show, evaluations):
    page = show(*evaluations, width=360)
    assert cells(page, "#breakdown") == [["2", "100.0", "0.0"], ["10", "50.0", "50.0"]]
    last = page.locator("#breakdown td").last.bounding_box()
    assert last["x"] + last["width"] <= 360
    page.uncheck("#runs input >> nth=0")
    page.click("#breakdown a:has-text('10')")
    page.wait_for_url("**group=level%3D10*")
    for _ in range(2):
        page.wait_for_selector(".trajectory[open] .question:text('Three?')")
        assert texts(page, ".question") == ["Three?", "Four?"] * 2 and texts(page, "#count") == ["4 trajectories"]
        assert cells(page, "#breakdown") == [["2", "0.0"], ["10", "50.0"]]
        page.reload()


@declare(branches=3)
def nested(play):
    def last_episode():
        yield from attempt(play, play.opening())

    def second_episode():
        yield from attempt(play, play.opening())
        yield from play.branch(1 if len(play.paths) == 1 else 2, last_episode)

    yield from attempt(play, play.opening())
    yield from play.branch(2, second_episode)


def play(agent, turns, episodes):
    config = load_config("demo", {"agent.name": agent, "agent.tools": [add], "episodes": episodes})
    config.update(context_tokens=999)
    config.agent.update(turn_tokens=99, observation_tokens=99)
    spec, turns = make_task(config).rollout_spec(Chat(tiny_card([]).tokenizer), "training"), iter(turns)
    return scripted(
        spec, Question("q", "?", ("a",)), lambda _, request: Call.of(request, spec.chat.encode(next(turns)))
    )


@pytest.fixture(scope="module")
def branched():
    """Path 0 answers x, b, a. Path 1 answers x, c, d, and path 2 answers x, c, e."""
    return play(nested, [f"<answer>{letter}</answer>" for letter in "xbacde"], episodes=3)


def test_each_path_says_what_it_shares_and_where_it_parts(show, branched, tmp_path):
    page = show(write_run(tmp_path / "run", steps={1: [branched]}))
    marks = ".trajectory[open] :is(.sharing, .parting, .model)"
    assert texts(page, marks) == [
        *("Shared with paths 1, 2.", "<answer>x</answer>"),
        *("Here path 0 parts from path 1, path 2.", "<answer>b</answer>", "<answer>a</answer>"),
    ]
    page.select_option("#outcome", "fixed")
    page.click(".parting a:text('path 2')")
    page.wait_for_selector(".trajectory:nth-child(3)[open]")
    page.click(".trajectory > summary")
    page.wait_for_url(lambda url: url.count("open=") == 1)
    for _ in range(2):
        assert texts(page, marks) == [
            *("Shared with paths 0, 1.", "<answer>x</answer>"),
            *("Here path 2 parts from path 0.", "Shared with path 1.", "<answer>c</answer>"),
            *("Here path 2 parts from path 1.", "<answer>e</answer>"),
        ]
        page.reload()


def test_the_sample_keeps_a_rollouts_paths_together(branched, tmp_path, monkeypatch):
    monkeypatch.setattr(trajectories, "MAX_TRAJECTORIES", 20)
    write_report(write_run(tmp_path / "run", steps={1: [branched] * 30}), tmp_path / "page.html")
    (source,), shown = embedded(tmp_path / "page.html")
    assert list(Counter(path["line"] for path in shown).values()) == [3] * 6
    assert source["parts"][0]["counts"] == {"fixed": 30, "wrong": 60}


def checking(play):
    yield from play.respond((yield from play.generate(play.opening())))
    yield from play.use("add", '{"a": 40, "b": 1}')
    yield from play.finish("a")


def test_a_tool_that_the_agent_runs_has_its_own_reply(show, tmp_path):
    page = show(write_run(tmp_path / "run", steps={1: [play(checking, ['<add>{"a": 1, "b": 2}</add>'], episodes=1)]}))
    assert texts(page, ".page") == ["3", "41"] and shown_calls(page) == [['{"a": 40, "b": 1}', "41"]]
    assert texts(page, ".call .hint") == ["run by the agent"]
