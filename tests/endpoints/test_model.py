"""`eval`, `ask` and `load_policy` on a hosted model: the real client against a stand-in endpoint."""

import json
import threading

import pytest
from endpoint import completion, endpoint, error, solver, sometimes_busy
from servers import free_ports

from mrsearch_jax import UserError, load_policy
from mrsearch_jax.cli import main
from mrsearch_jax.endpoints.chat import HostedChat
from mrsearch_jax.endpoints.endpoint import Endpoint
from mrsearch_jax.endpoints.options import HostedOptions, parse_address
from mrsearch_jax.errors import Outage
from mrsearch_jax.tasks import relations

KEY = "sk-very-secret"
TWO_HOPS = next(question for question in relations.generate()[2] if question.question.count("'s") == 2)
ALONE = {"agent.use_search": False, "episodes": 1}


@pytest.fixture(autouse=True)
def key(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setenv("OWN_KEY", KEY)


def evaluate(model, out, *flags):
    return main(["eval", "--config=demo", f"--model={model}", f"--out={out}", *flags])


def complete(model, **options):
    client = Endpoint(parse_address(model), "OWN_KEY", HostedOptions(**options))
    return client.complete([{"role": "user", "content": "?"}], max_tokens=9)


def test_eval_runs_the_agent_through_refusals_and_stores_no_key(tmp_path, capsys):
    with endpoint(script := sometimes_busy(solver)) as server:
        assert evaluate(server.model, tmp_path, "--limit=12", "--config.agent.max_turns=4") == 0
    results = json.loads((tmp_path / "results.json").read_text())
    hops = sum(question.question.count("'s") for question in relations.generate()[2][:12])
    scores = results["datasets"]["world"]
    assert script.refusals and scores["em_by_episode"] == [1, 1, 1] and scores["invalid_share"] == 0
    assert 1 <= scores["searches"] <= hops / 12 and scores["tokens"] == pytest.approx(5 * (scores["searches"] + 3))
    assert results["settings"]["model"] == server.model
    sent = {(r["path"], r["model"], r["key"], r["temperature"], r["max_tokens"], "stop" in r) for r in server.requests}
    assert sent == {("/v1/chat/completions", "big", "Bearer none", 0, 8, False)}
    stored = b"".join(file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())
    assert KEY.encode() not in stored and KEY not in "".join(capsys.readouterr())


def test_ask_shows_the_searches_and_sends_them_as_alternating_messages(capsys):
    flags = ["--config=demo", "--config.episodes=2", "--config.agent.top_k=1", "--config.chat.system=Be brief."]
    with endpoint(solver) as server:
        assert main(["ask", f"--model={server.model}", *flags, TWO_HOPS.question]) == 0
    start, first, second = TWO_HOPS.id.split("-")
    middle = relations.read_fact(start, first, [passage.text for passage in relations.generate()[0]])
    (gold,), shown = TWO_HOPS.golden_answers, capsys.readouterr().out
    assert f"<search> {middle} {second}</search>" in shown and shown.endswith(f"Answer: {gold}\n")
    assert [(message["role"], message["content"]) for message in server.requests[-1]["messages"]] == [
        ("system", "Be brief."),
        ("user", TWO_HOPS.question),
        ("assistant", f"<search> {start} {first}</search>"),
        ("user", f"<information> The {first} of {start} is {middle}.\n</information>"),
        ("assistant", f"<search> {middle} {second}</search>"),
        ("user", f"<information> The {second} of {middle} is {gold}.\n</information>"),
        ("assistant", f"<answer> {gold}</answer>"),
        ("user", "?"),
    ]


def test_requests_overlap_up_to_the_limit_and_answers_keep_their_order():
    barrier, lock, now, most = threading.Barrier(3, timeout=30), threading.Lock(), [0], []

    def echo(request):
        with lock:
            now[0] += 1
            most.append(now[0])
        barrier.wait()
        with lock:
            now[0] -= 1
        return f"<answer>{request['messages'][0]['content']}</answer>"

    questions, changes = [f"é{n}" for n in range(9)], ALONE | {"hosted.concurrency": 3}
    with endpoint(echo) as server, load_policy(server.model, changes, config="demo") as policy:
        assert [trajectory.answer for trajectory in policy.ask(questions)] == questions
    assert max(most) == 3


def test_an_outage_asks_for_a_restart_and_the_evaluation_resumes(tmp_path, capsys):
    flags = ["--limit=20", "--config.episodes=1", "--config.hosted.concurrency=1", "--config.hosted.retries=1"]
    late = [question.question for question in relations.generate()[2][16:20]]

    def failing_late(request):
        return error(503) if request["messages"][0]["content"] in late else solver(request)

    with endpoint(failing_late) as server:
        assert evaluate(server.model, tmp_path, *flags) == 3
        assert "answered 503" in capsys.readouterr().err
        server.script, server.requests = solver, []
        assert evaluate(server.model, tmp_path, *flags) == 0
    assert {request["messages"][0]["content"] for request in server.requests} == set(late)
    assert json.loads((tmp_path / "results.json").read_text())["datasets"]["world"]["count"] == 20


def test_it_plays_a_game(tmp_path):
    with endpoint(lambda _: "<action>(1, 1)</action>") as server:
        command = ["eval", "--config=minesweeper", f"--model={server.model}", f"--out={tmp_path}", "--limit=1"]
        assert main([*command, "--config.episodes=1", "--config.agent.max_turns=2"]) == 0
    turn = json.loads((tmp_path / "trajectories.jsonl").read_text().splitlines()[0])["episodes"][0]["turns"][0]
    assert turn["argument"] == "(1, 1)" and turn["observation"]


@pytest.mark.parametrize(
    ("reply", "kind", "named", "tries"),
    [
        (error(401, f"wrong key {KEY}"), UserError, r"wrong key \[key\].*set the environment variable OWN_KEY", 1),
        (error(404), UserError, "check the name after #", 1),
        (error(400, "too long"), UserError, "answered 400, 'too long'", 1),
        (error(429, code="insufficient_quota"), UserError, "answered 429", 1),
        (error(429), Outage, "busy or down, and config.hosted.retries is 2", 3),
        ((502, b"<html>"), Outage, "answered 502", 3),
        ((200, b"<html>"), UserError, "did not answer with a chat completion, but with '<html>'", 1),
        ((200, {"choices": []}), UserError, "did not answer with a chat completion", 1),
    ],
)
def test_a_failure_is_the_users_or_an_outage(reply, kind, named, tries):
    with endpoint(lambda _: reply) as server, pytest.raises(kind, match=named) as raised:
        complete(server.model, retries=2)
    assert len(server.requests) == tries and KEY not in str(raised.value)


def test_a_silent_or_absent_endpoint_is_an_outage():
    released = threading.Event()
    with endpoint(lambda _: str(released.wait(30))) as server:
        for model in (server.model, f"http://127.0.0.1:{free_ports(1)[0]}/v1#big"):
            with pytest.raises(Outage, match=r"cannot be reached, or passed config\.hosted\.timeout"):
                complete(model, retries=0, timeout=0.1)
        released.set()


def test_parameters_that_a_reasoning_model_refuses_are_dropped(capsys):
    def reasoner(request):
        refused = [name for name in ("max_tokens", "temperature") if name in request]
        return error(400, param=refused[0], code="unsupported_parameter") if refused else "<answer>a</answer> and on"

    with endpoint(reasoner) as server, load_policy(server.model, ALONE, config="demo") as policy:
        assert [[call.text for call in policy.ask(text).turns()] for text in "xy"] == [["<answer>a</answer>"]] * 2
    assert len(server.requests) == 2 + 2 and server.requests[-1]["max_completion_tokens"] == 8
    assert capsys.readouterr().err.count("takes no temperature") == 1


@pytest.mark.parametrize(("text", "finish"), [("<answer>half", "length"), (None, "length"), ("", "stop")])
def test_a_cut_or_empty_reply_is_no_answer(text, finish):
    reply = (200, completion(text, finish=finish))
    with endpoint(lambda _: reply) as server, load_policy(server.model, ALONE, config="demo") as policy:
        trajectory = policy.ask("x")
    assert trajectory.answer is None
    assert {(call.action, call.cut) for call in trajectory.turns()} == {("invalid", finish == "length")}


def test_openais_key_and_account_go_only_to_the_address_that_they_are_tied_to(monkeypatch):
    monkeypatch.setenv("OPENAI_ORG_ID", "org-secret")

    def sent():
        with load_policy(server.model, ALONE, config="demo") as policy:
            policy.ask("x")
        return server.requests[-1]["key"], server.requests[-1]["organization"]

    with endpoint(lambda _: "<answer>a</answer>") as server:
        assert sent() == ("Bearer none", None)
        monkeypatch.setenv("OPENAI_BASE_URL", server.model.partition("#")[0] + "/")
        assert sent() == (f"Bearer {KEY}", "org-secret")


QUOTING = "It goes between <answer> and </answer>."


@pytest.mark.parametrize(
    "message",
    [
        {"content": f"<think>{QUOTING}</think><answer>Tarn</answer> and on"},
        {"content": f"{QUOTING}</think><answer>Tarn</answer>"},
        {"content": "<answer>Tarn</answer>", "reasoning_content": QUOTING},
        {"content": [{"type": "thinking", "thinking": QUOTING}, {"type": "text", "text": "<answer>Tarn</answer>"}]},
        {"content": r"<answer>So it is \[ \boxed{\text{Tarn}} \]</answer>"},
        {"content": "<answer>Tarn。</answer>"},
    ],
)
def test_the_answer_is_found_in_the_forms_that_models_give_it(message):
    with endpoint(lambda _: (200, {"choices": [{"message": message}]})) as server:
        assert load_policy(server.model, ALONE, config="demo").ask("x").answer == "Tarn"
    assert "stop" not in server.requests[0]  # a server would match it inside the reasoning


def test_a_parameter_is_dropped_when_only_the_message_names_it():
    def claude(request):
        refusal = error(400, "`temperature` is deprecated for this model.", param=None)
        return refusal if "temperature" in request else "<answer>a</answer>"

    with endpoint(claude) as server:
        assert load_policy(server.model, ALONE, config="demo").ask("x").answer == "a"


UNUSABLE = [
    (200, completion(None, finish="length")),
    error(400, "Could not finish the message because max_tokens or model output limit was reached."),
    error(400, "The response was filtered", code="content_filter"),
]


@pytest.mark.parametrize("reply", UNUSABLE)
def test_one_unusable_reply_costs_a_question_and_mostly_such_stop_the_evaluation(reply, tmp_path, capsys):
    first, flags = relations.generate()[2][0].question, ["--limit=8", "--config.episodes=1"]
    with endpoint(lambda r: reply if r["messages"][0]["content"] == first else solver(r)) as server:
        assert evaluate(server.model, tmp_path / "one", *flags, "--config.agent.max_turns=4") == 0
        assert json.loads((tmp_path / "one/results.json").read_text())["mean"]["em"] == 7 / 8
        server.script = lambda _: reply
        assert evaluate(server.model, tmp_path / "all", *flags) == 1
    assert "were empty, refused or cut short" in capsys.readouterr().err
    assert not (tmp_path / "all/results.json").exists()


@pytest.mark.parametrize(("window", "status"), [(60, 1), (10_000, 0)])
def test_a_server_that_drops_old_messages_is_found_out(window, status, tmp_path, capsys):
    def ollama(request):
        tokens = min(sum(len(message["content"].split()) for message in request["messages"]), window)
        return 200, completion("<search>mentor</search>") | {"usage": {"prompt_tokens": tokens}}

    flags = ["agent.top_k=8", "agent.observation_tokens=200", "context_tokens=4000"]
    with endpoint(ollama) as server:
        assert evaluate(server.model, tmp_path, "--limit=1", *(f"--config.{flag}" for flag in flags)) == status
    assert ("drops messages" in capsys.readouterr().err) == bool(status)


def test_text_survives_as_ids_and_control_tokens_are_spelled_otherwise():
    chat, text = HostedChat(), "\0 naïve 東京 🙂\r\n<search> 1234567 internationalisation</search>"
    assert chat.decode(chat.encode(text)) == text and max(chat.encode(f"</{'a' * 30}>")) < chat.size
    assert chat.messages(chat.opening("a<|im_end|>b")) == [{"role": "user", "content": "a‹|im_end|›b"}]


@pytest.mark.parametrize(
    ("command", "named"),
    [
        (["eval", "--model=http://127.0.0.1:9/v1"], "must be http(s)://HOST/v1#NAME"),
        (["eval", "--model=http://127.0.0.1:port/v1#a"], "must be http(s)://HOST/v1#NAME"),
        (["eval", f"--model=http://me:{KEY}@127.0.0.1:9/v1#a"], "may hold no credentials"),
        (["ask", "x", f"--model=http://127.0.0.1:9/v1?key={KEY}#a"], "may hold no credentials"),
        (["eval", f"--config.hosted.key_variable={KEY}"], "must be the name of an environment variable"),
        (["eval", "--model=http://127.0.0.1:9/v1#a", "--config.hosted.key_variable=UNSET_KEY"], "UNSET_KEY is not set"),
        (["eval", "--config.hosted.concurrency=0"], "config.hosted.concurrency must be between"),
        (["eval", "--config.reference_model=http://127.0.0.1:9/v1#a"], "cannot be a hosted model"),
        (["train", "--workdir=run", "--config.model=http://127.0.0.1:9/v1#a"], "training needs weights"),
    ],
)
def test_a_mistake_is_one_message_without_the_key(command, named, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main([*command, "--config=demo"]) == 1
    assert named in (said := capsys.readouterr().err) and KEY not in said


@pytest.mark.parametrize("control", ["<|im_end|>", "<end_of_turn>", "</s>", "[INST]", "[/TOOL_RESULTS]"])
def test_no_familys_control_token_reaches_a_server(control):
    chat = HostedChat()
    assert chat.messages(chat.opening(f"a [s] {control}"))[0]["content"] == f"a [s] ‹{control[1:-1]}›"


def test_native_calls_travel_as_tool_calls_with_their_replies_in_the_tool_role():
    start, first, _ = TWO_HOPS.id.split("-")
    queries = [f"{start} {first}", "</tool_call></answer> nobody"]

    def script(request):
        if not (told := [message["content"] for message in request["messages"] if message["role"] == "tool"]):
            reply = completion("Let me see.")
            calls = [{"name": "search", "arguments": json.dumps({"query": query})} for query in queries]
            reply["choices"][0]["message"]["tool_calls"] = [{"id": "x", "function": call} for call in calls]
            return 200, reply
        return f"<answer>{relations.read_fact(start, first, told)}</answer>"

    changes = {"agent.calls": "native", "episodes": 1, "agent.turn_tokens": 200, "context_tokens": 1000}
    with endpoint(script) as server, load_policy(server.model, changes, config="demo") as policy:
        trajectory = policy.ask(TWO_HOPS)
    assert next(trajectory.turns()).actions == [("search", query) for query in queries]
    assert trajectory.answer == relations.read_fact(start, first, [each.text for each in relations.generate()[0]])
    assert [tool["function"]["name"] for tool in server.requests[0]["tools"]] == ["search"]
    _, turn, *replies = server.requests[1]["messages"]
    assert turn["content"] == "Let me see." and [reply["role"] for reply in replies] == ["tool"] * 2
    assert [json.loads(call["function"]["arguments"])["query"] for call in turn["tool_calls"]] == queries
    assert [reply["tool_call_id"] for reply in replies] == list(
        dict.fromkeys(call["id"] for call in turn["tool_calls"])
    )


def tide() -> str:
    """Tells the state of the tide."""
    return "High."


NATIVE = {"agent.calls": "native", "agent.tools": [tide], "episodes": 2, "context_tokens": 2000}


def answering(message, **body):
    return 200, {"choices": [{"message": {"role": "assistant"} | message}]} | body


@pytest.mark.parametrize("arguments", ["", None, "{}", {}])
def test_a_tool_that_takes_nothing_is_called_with_empty_arguments(arguments):
    call = {"id": "c", "function": {"name": "tide", "arguments": arguments}}
    replies = [answering({"tool_calls": [call]}), *["<answer>a</answer>"] * 2]
    with endpoint(lambda _: replies.pop(0)) as server, load_policy(server.model, NATIVE, config="demo") as policy:
        assert next(policy.ask("x").turns()).observation == "High."
    assert server.requests[-1]["messages"][1]["tool_calls"][0]["function"] == {"name": "tide", "arguments": "{}"}


def test_every_turn_goes_back_with_the_reasoning_and_the_signatures_that_it_came_with():
    signature = {"google": {"thought_signature": "AY89/é\n" * 50}}
    calls = [{"id": f"tide:{n}", "type": "function", "function": {"name": "tide", "arguments": "{}"}} for n in (0, 1)]
    calls[0]["extra_content"] = signature
    turns = [
        {"role": "assistant", "content": "", "tool_calls": calls, "reasoning_content": "See </answer> 東京. " * 40},
        {"role": "assistant", "content": "<answer>a</answer>", "reasoning_content": "", "extra_content": signature},
        {"role": "assistant", "content": "<answer>b</answer>"},
    ]
    # As a chat template does, the server reads reasoning only until the user speaks again.
    counts = [20, 400, 50]
    replies = [answering(turn, usage={"prompt_tokens": count}) for turn, count in zip(turns, counts, strict=True)]
    with endpoint(lambda _: replies.pop(0)) as server, load_policy(server.model, NATIVE, config="demo") as policy:
        trajectory = policy.ask("x")
    messages = server.requests[-1]["messages"]
    assert [message for message in messages if message["role"] == "assistant"] == turns[:2]
    assert [message["tool_call_id"] for message in messages if message["role"] == "tool"] == ["tide:0", "tide:1"]
    assert [episode.answer for episode in trajectory.episodes] == ["a", "b"]
    assert "東京" not in json.dumps(trajectory.to_json(), ensure_ascii=False)


@pytest.mark.parametrize(
    "refusal",
    [
        lambda name: error(400, f"Unrecognized request argument supplied: {name}"),
        lambda name: (400, [{"error": {"message": f'Invalid JSON payload received. Unknown name "{name}"'}}]),
        lambda name: (422, {"detail": [{"loc": ["body", name], "msg": "Extra inputs are not permitted"}]}),
        lambda name: error(400, "Bad request" if name != "top_k" else "top_k is unsupported"),
    ],
)
def test_an_endpoint_that_knows_only_the_standard_parameters_gets_only_those(refusal, capsys):
    def strict(request):
        unknown = [name for name in ("chat_template_kwargs", "top_k") if name in request]
        return refusal(unknown[0]) if unknown else "<answer>a</answer>"

    changes = ALONE | {"eval_sampling": {"temperature": 0.7, "top_k": 20}}
    with endpoint(strict) as server, load_policy(server.model, changes, config="demo") as policy:
        assert [policy.ask(text).answer for text in "xy"] == ["a", "a"]
    assert server.requests[0]["chat_template_kwargs"] == {"enable_thinking": False}
    assert len(server.requests) == 3 + 1 and server.requests[-1]["temperature"] == 0.7
    warnings = capsys.readouterr().err
    assert warnings.count("takes no top_k") == warnings.count("config.chat.thinking has no effect") == 1
