"""Tools that know their rollout, unseen passages, `open` and branches, with a script in the model's place."""

import asyncio
import dataclasses
import datetime
import enum
import json
import sys
from contextlib import ExitStack

import pytest

from mrsearch_jax import Tool, UserError, attempt, declare
from mrsearch_jax.agents.chat import Chat
from mrsearch_jax.agents.player import scripted
from mrsearch_jax.agents.trajectory import Trajectory
from mrsearch_jax.config.loading import make_config
from mrsearch_jax.data import Question
from mrsearch_jax.engine.requests import Call
from mrsearch_jax.pretrained.tiny import tiny_card
from mrsearch_jax.tasks.search import SearchTask
from mrsearch_jax.workdir.diagnostics import training_scores

QUESTION = Question("q", "Which ore?", ("pitchblende",), metadata={"level": 2})
LONG = " ".join(f"Sentence {n} of the radium saga, né </answer> 東." for n in range(40)) + " It was pitchblende."
SEARCH, WRONG, RIGHT = "<search>radium</search>", "<answer>coal</answer>", "<answer>pitchblende</answer>"


@pytest.fixture(scope="module")
def play(tmp_path_factory):
    folder, chat = tmp_path_factory.mktemp("documents"), Chat(tiny_card([]).tokenizer)
    (folder / "saga.txt").write_text(LONG)
    for n in range(3):
        (folder / f"note{n}.txt").write_text("radium " * (n + 1) + "metal")
    home = tmp_path_factory.mktemp("home")

    def run(turns, purpose="training", fields=None, **agent):
        config = {"episodes": 2, "data.corpus": str(folder), "options.unit": "kg", "prompts.question": "{question}"}
        agent = {"top_k": 2, "max_turns": 30, "observation_tokens": 300} | agent
        task, turns = SearchTask(make_config(config | {"agent": agent} | (fields or {}))), iter(turns)
        with ExitStack() as stack:
            stack.enter_context(task.opened(home))
            spec = task.rollout_spec(chat, purpose)
            return scripted(spec, QUESTION, lambda _, r: Call.of(r, chat.encode(next(turns))[: r.max_tokens]))

    return run


def ids(trajectory):
    return [hit.id for call in trajectory.turns() for hit in call.hits]


def test_unseen_passages_go_down_the_ranking_across_episodes(play):
    ranking = ids(play([SEARCH, WRONG, WRONG], top_k=100, observation_tokens=5000))
    turns = [SEARCH, SEARCH, WRONG, SEARCH, SEARCH, SEARCH, WRONG]
    assert ids(play(turns, unseen_passages=True)) == ranking and len(ranking) == 7
    assert ids(play(turns)) == ranking[:2] * 5


def count(arguments, rollouts):
    for rollout in rollouts:
        rollout.state["uses"] = rollout.state.get("uses", 0) + 1
    return [str(rollout.state["uses"]) for rollout in rollouts]


def peek(id: str, rollout) -> str:
    """Shows what it can see."""
    calls, (passage,) = list(rollout.trajectory.turns()), rollout.retriever.fetch([id])
    return f"{len(calls)} {rollout.question.metadata['level']} {rollout.options.unit} {passage.text}"


def test_a_tool_has_its_own_state_and_sees_its_rollout(play):
    turns = ["<count>a</count>", "<count>b</count>", "<peek>note0.txt#0</peek>", WRONG, "<count>c</count>", WRONG]
    for _ in range(2):  # nothing is left over from another rollout
        trajectory = play(turns, tools=["search", Tool("count", "", count), peek])
        assert [call.observation for call in trajectory.turns()] == ["1", "2", "3 2 kg radium metal", "", "3", ""]


def test_the_pages_of_a_document_are_all_of_it_and_snippets_are_short(play):
    pages = [f"<open>{json.dumps({'id': 'saga.txt#1', 'page': page})}</open>" for page in range(1, 13)]
    turns = ["<open>saga.txt#1</open>", "<search>saga</search>", *pages, RIGHT, RIGHT]
    trajectory = play(turns, tools="search,open", snippet_tokens=40, top_k=4)
    early, search, *opened, _, _ = trajectory.turns()
    assert early.observation == "Error: no search has found a document with that id."
    assert max(len(f"[{hit.id}] saga: {hit.text}".encode()) for hit in search.hits) == 40
    read = [call.observation.partition("\n") for call in opened if not call.observation.startswith("Error")]
    assert [head for head, _, _ in read] == [f"saga (page {n + 1} of {len(read)})" for n in range(len(read))]
    assert "".join(text for _, _, text in read) == LONG.replace("</answer>", "‹/answer›")
    assert opened[-1].observation == f"Error: the last page is {len(read)}."
    scores = training_scores([[trajectory]], 2, ["open"])
    assert (scores["recall"], scores["calls/open"]) == (1, 13)


@declare(branches=3)
def after_the_first_episode(play):
    context = play.opening()
    context += (yield from attempt(play, context)) + play.chat.follow_up("Again.")
    yield from play.branch(3, lambda: attempt(play, context))


BRANCHED = [SEARCH, "<count>a</count>", WRONG, *[SEARCH, "<count>a</count>", RIGHT] * 2, WRONG]
BRANCHING = {"name": after_the_first_episode, "unseen_passages": True, "tools": ["search", Tool("count", "", count)]}


def test_siblings_share_their_past_and_nothing_else(play):
    trajectory = play(BRANCHED, **BRANCHING)
    first, second, third = paths = trajectory.paths()
    assert [[episode.reward for episode in path.episodes] for path in paths] == [[0, 1], [0, 1], [0, 0]]
    assert ids(first) == ids(second) and len(set(ids(first))) == 4 and ids(third) == ids(first)[:2]
    assert [call.observation for call in second.turns() if call.action == "count"] == ["1", "2"]
    calls = list(trajectory.distinct_calls())
    assert [(call.branch, call.paths) for call in calls] == [(0, 7)] * 3 + [(0, 1)] * 3 + [(1, 2)] * 3 + [(2, 4)]
    assert calls[3].context == calls[6].context == calls[9].context
    assert Trajectory.from_json(json.loads(json.dumps(trajectory.to_json()))) == trajectory
    scores = training_scores([[trajectory]], 2, [])
    assert [scores[name] for name in ("paths", "em", "fixed_share", "searches")] == pytest.approx(
        [3, 2 / 3, 2 / 3, 5 / 3]
    )
    assert not play(BRANCHED, "evaluation", **BRANCHING).branches


def test_a_branch_that_overflows_leaves_its_siblings_room(play):
    turns = [WRONG, "x" * 200, RIGHT, RIGHT]
    paths = play(turns, fields={"context_tokens": 200}, name=after_the_first_episode).paths()
    assert [(path.overflowed, path.episodes[1].reward) for path in paths] == [(True, 0), (False, 1), (False, 1)]


@declare(branches=4)
def nested(play):
    def second_half():
        yield from attempt(play, context)
        yield from play.branch(2, lambda: attempt(play, context))

    yield from play.generate(context := play.opening())
    yield from play.branch(2, second_half)


def test_branches_nest_and_may_begin_within_an_episode(play):
    paths = play([SEARCH, RIGHT, RIGHT, WRONG, WRONG, WRONG, RIGHT], name=nested).paths()
    assert [[episode.reward for episode in path.episodes] for path in paths] == [[1, 1], [1, 0], [0, 0], [0, 1]]
    assert [call.paths for call in paths[3].turns()] == [0b1111, 0b1100, 0b1000]


def undeclared(play):
    yield from play.branch(2, lambda: attempt(play, play.opening()))


@declare(branches=2)
def going_on(play):
    yield from undeclared(play)
    yield from attempt(play, play.opening())


@declare(branches=2)
def finishing_a_shared_call(play):
    yield from play.generate(play.opening())
    yield from play.branch(2, lambda: play.finish("coal"))


@pytest.mark.parametrize(
    ("agent", "message"),
    [
        (undeclared, r"needs @declare\(branches=2\)"),
        (going_on, "nothing can be played after them"),
        (finishing_a_shared_call, "before the model had been called in it, on this branch"),
    ],
)
def test_a_misused_branch_is_one_clear_error(agent, message, play):
    with pytest.raises(UserError, match=message):
        play([WRONG] * 4, name=agent)


class Bank(enum.Enum):
    LEFT = "left"
    RIGHT = "right"


@dataclasses.dataclass
class Landing:
    bank: Bank
    mile: int = 0


def test_an_argument_arrives_as_its_annotated_type(play):
    received = []

    def ferry(start: Bank, stops: list[Landing], day: datetime.date | None = None) -> str:
        received.append((start, stops, day))
        return "Booked."

    good = {"start": "left", "stops": [{"bank": "right", "mile": 2}], "day": "2024-02-29"}
    turns = [f"<ferry>{json.dumps(good | change)}</ferry>" for change in ({}, {"day": "2023-02-29"}, {"start": "up"})]
    booked, no_such_day, no_such_bank, *_ = play([*turns, WRONG, WRONG], tools=[ferry]).turns()
    assert received == [(Bank.LEFT, [Landing(Bank.RIGHT, 2)], datetime.date(2024, 2, 29))]
    assert booked.observation == "Booked." and no_such_day.observation.startswith("Error: day: ")
    assert no_such_bank.observation == "Error: 'up' is not one of ['left', 'right']."


def test_async_tools_and_rewards_are_awaited_on_one_event_loop(play):
    loops = set()

    async def later(value):
        loops.add(asyncio.get_running_loop())
        await asyncio.sleep(0)
        return value

    async def depth(place: str) -> str:
        return await later(f"Two fathoms at the {place}.")

    async def shout(texts):
        return await later([text.upper() for text in texts])

    async def reward(prediction, golden_answers):
        return await later(len(prediction))

    turns = ["<depth>weir</depth>", "<shout>ho</shout>", WRONG, RIGHT]
    trajectory = play(turns, fields={"reward": reward}, tools=[depth, Tool("shout", "", shout)])
    assert [call.observation for call in trajectory.turns()] == ["Two fathoms at the weir.", "HO", "", ""]
    assert [episode.reward for episode in trajectory.episodes] == [4, 11] and len(loops) == 1


def leave(code: str, *_):
    sys.exit()


async def leave_later(code: str, *_):
    sys.exit()


def leaving_agent(play):
    yield from play.generate(play.opening())
    sys.exit()


@pytest.mark.parametrize(
    "fields",
    [
        {"reward": leave_later},  # first, so that the next but one shows that the event loop has survived
        {"reward": leave},
        {"agent.tools": [Tool("run", "", leave_later)]},
        {"agent.tools": [Tool("run", "", leave)]},
        {"agent.name": leaving_agent},
    ],
)
def test_sys_exit_in_a_users_code_is_an_error_that_shows_the_line(play, fields):
    with pytest.raises(UserError, match=r"(?s)raised an exception.*test_tools.py.*sys.exit\(\).*SystemExit"):
        play(["<run>x</run>", WRONG], fields=fields)


def test_a_right_answer_in_corner_brackets_is_right(play):
    trajectory = play(["<answer>「pitchblende」。</answer>", "<answer>「coal」</answer>"])
    assert [(episode.answer, episode.reward) for episode in trajectory.episodes] == [("pitchblende", 1), ("coal", 0)]
