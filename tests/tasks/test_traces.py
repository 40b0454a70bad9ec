"""Files of traces become the very contexts and targets that RL would have had."""

import dataclasses
import gzip
import json

import pytest

from mrsearch_jax import UserError, load_config
from mrsearch_jax.agents.chat import Chat
from mrsearch_jax.agents.player import scripted
from mrsearch_jax.config.loading import changed
from mrsearch_jax.config.saving import as_json
from mrsearch_jax.engine.requests import Call
from mrsearch_jax.pretrained.tiny import tiny_card
from mrsearch_jax.runtime.parts import Part
from mrsearch_jax.tasks import make_task, relations
from mrsearch_jax.tasks.traces import read_traces
from mrsearch_jax.workdir.formats import json_lines
from mrsearch_jax.workdir.identity import Identity

QUESTION = next(question for question in relations.generate()[1] if question.question.count("'s") == 1)
SEARCH, ANSWER = f"<search> {QUESTION.id.replace('-', ' ')}</search>", f"<answer> {QUESTION.golden_answers[0]}</answer>"


@pytest.fixture(scope="module")
def spec(tmp_path_factory):
    task = make_task(load_config("demo", {"episodes": 2, "agent.top_k": 1, "prompts.passage": "{text}"}))
    card = tiny_card(task.vocabulary())
    with task.opened(tmp_path_factory.mktemp("index")):
        yield task.rollout_spec(Chat(card.tokenizer, card.end_tokens), "warm start")


@pytest.fixture
def read(spec, tmp_path):
    def read(*rows, min_reward=1.0):
        lines = (row if isinstance(row, str) else json.dumps(row) + "\n" for row in rows)
        (path := tmp_path / "traces.jsonl.gz").write_bytes(gzip.compress("".join(lines).encode()))
        return [tokens(calls) for calls in read_traces(str(path), spec, min_reward)]

    return read


def play(spec, *texts):
    script = iter(texts)
    return scripted(spec, QUESTION, lambda _, request: Call.of(request, spec.chat.encode(next(script))))


def tokens(calls):
    return [(call.context, call.ids) for call in calls]


def test_trajectories_are_filtered_by_their_last_reward_and_replayed_without_searching(spec, read, monkeypatch):
    fixed = play(spec, SEARCH, "<answer> Barak</answer>", ANSWER)
    broken = play(spec, ANSWER, "<answer> Barak</answer>")
    monkeypatch.setattr(type(spec.tools["search"].part.value.function.__self__.retriever), "search", None)
    assert read(json_lines([broken, fixed])) == [tokens(fixed.turns())]
    assert read(json_lines([broken, fixed]), min_reward=0) == [tokens(broken.turns()), tokens(fixed.turns())]


def test_an_invalid_turn_is_seen_but_not_learnt(spec, read):
    trajectory = play(spec, "hm", ANSWER, ANSWER)
    assert read(json_lines([trajectory])) == [tokens(trajectory.turns())[1:]]


def test_a_trace_ends_where_a_turn_does_not_fit(spec, read):
    trajectory = play(spec, SEARCH, ANSWER, "a long preamble " + ANSWER)
    assert read(json_lines([trajectory])) == [tokens(trajectory.turns())[:2]]


@pytest.mark.parametrize("layout", ["user", "tool", "inline", "sharegpt"])
def test_chat_messages_give_the_same_tokens(spec, read, layout):
    trajectory = play(spec, SEARCH, ANSWER, ANSWER)
    found = next(trajectory.turns()).hits[0].text
    wrapped = f"<information>{found}</information>"
    middle = {
        "user": [("assistant", SEARCH), ("user", wrapped), ("assistant", ANSWER)],
        "inline": [("assistant", f"{SEARCH}\n{wrapped}\n{ANSWER}")],
    }.get(layout, [("assistant", SEARCH), ("tool", found), ("assistant", ANSWER)])
    pairs = [("user", QUESTION.question), *middle, ("user", "?"), ("assistant", ANSWER)]
    row = {"messages": [{"role": role, "content": text} for role, text in pairs]}
    if layout == "sharegpt":
        names = {"user": "human", "assistant": "gpt", "tool": "observation"}
        row = {"conversations": [{"from": names[role], "value": text} for role, text in pairs]}
    assert read(row, row | {"reward": 0}) == [tokens(trajectory.turns())]


def test_plain_text_is_a_lesson_only_for_an_agent_of_the_users_and_ends_with_the_end_token(spec, read, tmp_path):
    with pytest.raises(UserError, match="has a valid call"):
        read(chat("Hello", "Hi"))
    own = dataclasses.replace(spec, agent=Part(spec.agent.value, "mine", built_in=False))
    [(context, ids)] = tokens(*read_traces(str(tmp_path / "traces.jsonl.gz"), own, 1))
    assert context == spec.chat.opening("Hello") and ids[:-1] == spec.chat.encode("Hi")
    assert ids[-1] in spec.chat.end_tokens


@pytest.mark.parametrize(
    ("row", "named"),
    [
        ({"question": "a"}, "line 1: a trace needs `episodes` or `messages`"),
        ({"episodes": 3}, "line 1: this is neither a trajectory nor chat messages"),
        ({"messages": [{"role": "pilot", "content": "a"}]}, "line 1: a message's role must be"),
        ({"messages": [{"role": "assistant", "tool_calls": [{}]}]}, "line 1: each of a message's tool_calls"),
        ({"messages": [{"role": "assistant", "content": "a"}], "reward": 0.5}, "none of the 1 traces .* reaches"),
        ({"messages": [{"role": "assistant", "content": "a" * 300}]}, "no trace .* fits config.context_tokens"),
        ("", "no traces in it"),
    ],
)
def test_a_bad_file_is_one_message(read, row, named):
    with pytest.raises(UserError, match=named):
        read(row)


def test_a_run_resumes_after_its_traces_have_moved(tmp_path):
    def config(path):
        return changed(load_config("demo", {"warm_start.teacher": str(tmp_path / path)}))

    stored = {"format": 3, "config": as_json(config("old/traces.jsonl")), "inputs": {}}
    Identity(config("new/traces.jsonl"), {}).check(stored, "there")
    with pytest.raises(UserError, match=r"holds another run: warm_start\.teacher"):
        Identity(config("old/other.jsonl"), {}).check(stored, "there")


def chat(*turns, **fields):
    turns = [turn if isinstance(turn, dict) else {"content": turn} for turn in turns]
    return {"messages": [{"role": ("user", "assistant")[n % 2]} | turn for n, turn in enumerate(turns)]} | fields


FOREIGN = '<tool_call>{"name": "search"}</tool_call>'


@pytest.mark.parametrize(
    ("trace", "learnt"),
    [
        (chat("Q", f"{SEARCH}<result>Found.</result>{ANSWER}"), [SEARCH, ANSWER]),
        (chat("Q", f"{SEARCH}\nObservation: found.\n{ANSWER}"), [SEARCH, ANSWER]),
        (chat("Q", FOREIGN, "<tool_response>Found.</tool_response>", ANSWER), [ANSWER]),
        (chat("Q", f"{FOREIGN}<tool_response>Found.</tool_response>{ANSWER}", "Again.", ANSWER), [ANSWER]),
        (chat("Q", {"content": "<answer>No</answer>", "weight": 0}, "Again.", ANSWER), [ANSWER]),
        (chat("Q", {"content": [{"type": "text", "value": ANSWER}]}), [ANSWER]),
        (chat("Q", {"content": ANSWER, "reasoning_content": "Hm."}), [f"<think>Hm.</think>{ANSWER}"]),
    ],
)
def test_only_what_the_model_should_say_is_learnt(spec, read, trace, learnt):
    (lesson,) = read(trace)
    assert [spec.chat.decode(ids) for _, ids in lesson] == learnt


def test_a_system_field_is_a_system_message(read):
    as_message = {"messages": [{"role": "system", "content": "Be brief."}, *chat("Q", ANSWER)["messages"]]}
    assert read(chat("Q", ANSWER, system="Be brief.")) == read(as_message) != read(chat("Q", ANSWER))


def test_a_null_passage_is_named_with_its_line(spec, read):
    trace = json.loads(json_lines([play(spec, SEARCH, ANSWER, ANSWER)]))
    trace["episodes"][0]["turns"][0]["hits"][0]["text"] = None
    with pytest.raises(UserError, match=r"line 1: .* a passage's title and text must be text"):
        read(trace)
