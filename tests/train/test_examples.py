"""Each file in examples/, against values worked out another way."""

import ast
import calendar
import functools
import importlib
import itertools
import json
import re
import runpy
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from endpoint import endpoint
from servers import free_ports
from toys import torch_model
from train.test_python import QUESTIONS
from whole_runs import CONFIG, json_lines, metrics

from mrsearch_jax import Trainer, declare, load_config
from mrsearch_jax.agents.chat import Chat
from mrsearch_jax.agents.player import scripted
from mrsearch_jax.cli import main
from mrsearch_jax.engine.requests import Call
from mrsearch_jax.pretrained.tiny import tiny_card
from mrsearch_jax.tasks import make_task, relations
from mrsearch_jax.train.batches import History

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture(scope="module")
def example(warm_config):
    return lambda name, changes=None: Trainer(warm_config(changes, EXAMPLES / f"{name}.py"))


@pytest.fixture(scope="module")
def in_torch(small_runs, tmp_path_factory):
    """The small run's policy before RL and after it, and a function that scores tokens with either."""
    folder, models = tmp_path_factory.mktemp("exports"), []
    for step in (0, 5):
        assert main(["export", f"{small_runs}/finished/checkpoints/{step}", str(folder / str(step))]) == 0
        models.append(torch_model(folder / str(step)))
    return models


def log_probs(model, context, ids, known):
    logits = model(torch.tensor([context + ids])).logits[0, -len(ids) - 1 : -1, :known]
    return logits.log_softmax(-1)[range(len(ids)), ids]


def flat(groups):
    return [trajectory for group in groups for trajectory in group]


@pytest.mark.parametrize("file", sorted(EXAMPLES.glob("*.py")), ids=lambda file: file.stem)
def test_it_uses_public_names_only(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("mrsearch_jax"):
            assert {alias.name for alias in node.names} <= set(importlib.import_module(node.module).__all__)
        assert not (isinstance(node, ast.Attribute) and node.attr.startswith("_") and node.attr != "__init__")


@pytest.mark.slow
def test_calculator():
    changes = {"warm_start.steps": 250, "warm_start.batch_size": 4, "questions_per_step": 4, "mesh.data": 1}
    changes |= {
        "warm_start.learning_rate": 4e-3,
        "engine": {"slots": 8, "prefill_tokens": 64, "micro_batch_tokens": 256},
    }
    with Trainer(load_config(EXAMPLES / "calculator.py", changes)) as trainer:
        trajectories, row = flat(trainer.rollout()), trainer.step()
    calls = [call for trajectory in trajectories for call in trajectory.turns()]
    sums = [call for call in calls if call.action == "calculate" and call.observation != " error"]
    assert sums and all(int(call.observation) == sum(map(int, call.argument.split("+"))) for call in sums)
    for tool in ("calculate", "search"):
        assert row[f"calls/{tool}"] == sum(call.action == tool for call in calls) / 20 > 0
    replies = trainer.config.agent.tools[1].function(["7 / 2", "-3*4", "1/0", "__import__('os')"])
    assert replies == [" 3.5", " -12", " error", " error"]


@pytest.mark.slow
def test_repeated_queries(example):
    trainer = example("repeated_queries", {"ppo.entropy_weight": 0.01})
    spec, (answer,) = trainer._run.spec, QUESTIONS[0].golden_answers
    queries = iter(["<search>a b</search>", "<search>The A, b!</search>", f"<answer>{answer}</answer>"] * 2)
    trajectory = scripted(spec, QUESTIONS[0], lambda _, request: Call.of(request, spec.chat.encode(next(queries))))
    assert [episode.reward for episode in trajectory.episodes] == [0.75, 0.5]
    assert trajectory.episodes[1].turns[-1].signals == {"right": 1, "repeats": -0.5}
    row = trainer.step()
    assert row["signal/repeats"] == pytest.approx(-0.25 * row["repeated_share"] * row["searches"] / 2)


@pytest.mark.slow
def test_summary_agent(example):
    trainer = example("summary_agent", {"warm_start": {"steps": 60, "batch_size": 4}, "model": "tiny"})
    chat, trajectories, row = trainer._run.model.chat, flat(trainer.rollout()), trainer.step()
    for first, (summary, after, *_) in ((t.episodes[0].turns, t.episodes[1].turns) for t in trajectories):
        assert summary.context[: len(first[-1].context)] == first[-1].context  # it is written from the transcript
        assert after.context == first[0].context + chat.written(summary.ids) + chat.follow_up("?")  # and replaces it
    summaries = [trajectory.episodes[1].turns[0] for trajectory in trajectories]
    assert row["signal/summary_tokens"] == np.mean([len(call.ids) for call in summaries])
    assert any(call.action == "summary" for call in summaries)


def test_full_context_answers_where_the_built_in_agent_overflows(tmp_path):
    question = next(each for each in relations.generate()[2] if each.question.count("'s") == 3)

    def played(changes):
        task = make_task(load_config(EXAMPLES / "full_context.py", changes))
        with task.opened(tmp_path):
            spec = task.rollout_spec(Chat(tiny_card(task.vocabulary()).tokenizer), "training")
            never_hasty = SimpleNamespace(random=lambda: 0)

            def write(play, request):
                text = task.teacher.value(play, request.actions, never_hasty)
                return Call.of(request, spec.chat.encode(text)[: request.max_tokens])

            return scripted(spec, question, write)

    ours, built_in = played({}), played({"agent.name": ""})
    assert built_in.overflowed and not ours.overflowed and ours.answer == question.golden_answers[0]
    assert [call.action for call in ours.turns()] == ["search", "summary"] * 3 + ["answer"]
    assert [bool(call.rebuilt_context) for call in ours.turns()] == [False, False] + [True, False] * 2 + [True]
    assert "summary" not in [call.action for call in played({"context_tokens": 256}).turns()]


@pytest.mark.slow
def test_full_context_trains():
    changes = {"warm_start": {"steps": 100, "batch_size": 4, "learning_rate": 1e-2}, "questions_per_step": 4}
    changes |= {"mesh.data": 1, "engine": {"slots": 8, "prefill_tokens": 64, "micro_batch_tokens": 256}}
    config = load_config(EXAMPLES / "full_context.py", changes | {"reward": f"{CONFIG}:reward"})
    with Trainer(config) as trainer:
        calls, row = [call for each in flat(trainer.rollout()) for call in each.turns()], trainer.step()
    assert any(call.action == "summary" and call.advantage for call in calls)
    assert row["overflow_share"] == 0 and row["grad_norm"] > 0


def test_ranking_judge(example, monkeypatch):
    def alphabetically(request):
        answers = [attempt["answer"] or "~" for attempt in json.loads(request["messages"][1]["content"])["attempts"]]
        return f"Not [1, 1, 1, 1, 1], but\n```json\n{[1 + sorted(answers).index(each) for each in answers]}\n```"

    with endpoint(alphabetically) as server:
        monkeypatch.setenv("OPENAI_BASE_URL", server.model.partition("#")[0])
        monkeypatch.setenv("OPENAI_API_KEY", "none")
        changes = {"options.judge": "big", "silence_may_pay": True, "ppo.entropy_weight": 0.01}
        trainer = example("ranking_judge", changes)
        groups = trainer.rollout()
        assert len(server.requests) == len(groups) == 4
        server.script = lambda _: "They are all fine."
        row = trainer.step()
    for group in groups:
        answers = [trajectory.answer or "~" for trajectory in group]
        wins = [sum((own < other) + (own == other) / 2 for other in answers) - 0.5 for own in answers]
        assert [[episode.reward for episode in each.episodes] for each in group] == [[0, won / 4] for won in wins]
    assert (row["signal/ranked"], row["zero_advantage_share"]) == (0, 1)
    assert trainer.fork({"options.judge": ""}).step()["signal/ranked"] == 1


def test_best_of_rest(example, warm_config):
    for group in example("best_of_rest", {"reward": warm_config().reward}).rollout():
        returns = [
            [max(e.reward for e in t.episodes[n:]) - 0.001 * sum(c.tokens for c in t.episodes[n].turns) for n in (0, 1)]
            for t in group
        ]
        for g, n in itertools.product(range(5), range(2)):
            expected = returns[g][n] - np.mean([other[n] for other in returns[:g] + returns[g + 1 :]])
            assert group[g].episodes[n].turns[0].advantage == pytest.approx(expected, abs=1e-5)


@pytest.mark.slow
def test_hypercorrection(example, warm_config):
    def centred(x_GN):
        return x_GN - (x_GN.sum(axis=0) - x_GN) / 4

    bonuses = []
    for group in example("hypercorrection", {"reward": warm_config().reward, "options.boost": 30.0}).rollout():
        rewards = np.array([[episode.reward for episode in t.episodes] for t in group])
        anchors = np.array([t.episodes[1].turns[0].signals.get("anchor", 0) for t in group])
        bonuses.append(30 * centred(anchors * (rewards[:, 1] - rewards[:, 0])))
        expected = np.transpose([centred(rewards).sum(axis=1), centred(rewards)[:, 1] + bonuses[-1]])
        np.testing.assert_allclose([[e.turns[-1].advantage for e in t.episodes] for t in group], expected, atol=1e-5)
    assert np.abs(bonuses).max() > 0.01


def gspo(log_prob, old, advantage):
    ratio = (log_prob - old).mean().exp()
    return -torch.minimum(ratio * advantage, ratio.clamp(0.97, 1.04) * advantage).expand(len(old))


def cispo(log_prob, old, advantage):
    return -(log_prob - old).exp().clamp(max=1.04).detach() * advantage * log_prob


@pytest.mark.slow
@pytest.mark.parametrize("naive", [gspo, cispo])
def test_losses(example, warm_config, in_torch, naive):
    """The second mini-batch comes after an update, so its ratios are not 1."""
    changes = {"reward": warm_config().reward, "ppo.loss": f"{EXAMPLES}/losses.py:{naive.__name__}"}
    trainer = example("losses", changes | {"optimizer.learning_rate": 2e-3})
    groups, row, known = trainer.rollout(), trainer.step(), trainer._run.model.chat.size
    model = torch_model(in_torch[0].name_or_path)
    optimizer, figures = torch.optim.AdamW(model.parameters(), 2e-3, weight_decay=0.01), []
    for mini_batch in (flat(groups[0::2]), flat(groups[1::2])):
        by_rollout = [
            torch.cat(
                [
                    naive(log_probs(model, c.context, c.ids, known), torch.tensor(c.log_probs), c.advantage)
                    for c in t.turns()
                ]
            ).mean()
            for t in mini_batch
        ]
        optimizer.zero_grad()
        (loss := torch.stack(by_rollout).mean()).backward()
        figures.append([loss.item(), torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item()])
        optimizer.step()
    assert [row["loss"], row["grad_norm"]] == pytest.approx(np.mean(figures, axis=0), rel=5e-3, abs=1e-5)
    assert row["clip_share"] > 0.01


@pytest.mark.slow
def test_information_gain(example, in_torch):
    trainer = example("information_gain")
    chat, gains = trainer._run.model.chat, []
    for trajectory in flat(trainer.rollout()):
        question, gold = trajectory.question, chat.encode(f" {trajectory.question.golden_answers[0]}")
        for episode in trajectory.episodes:
            texts = ["".join(f" {hit.text}" for call in episode.turns for hit in call.hits), ""]
            contexts = [
                chat.opening(question.question) + chat.encode(f"<information>{t}</information><answer>") for t in texts
            ]
            informed, blind = (log_probs(in_torch[0], context, gold, chat.size).sum().item() for context in contexts)
            gains.append(episode.turns[-1].signals["nats"])
            assert gains[-1] == pytest.approx(informed - blind, abs=1e-4)
            assert episode.turns[-1].signals["gain"] == pytest.approx(0.05 * gains[-1])
    assert max(map(abs, gains)) > 0.01


@pytest.mark.slow
def test_distillation_and_scoring_with_the_frozen_model(example, in_torch, small_runs):
    @declare(scores=["reference"])
    def teachers_view(play, trajectory):
        for call in trajectory.episodes[-1].turns:
            call.signals["teacher"] = sum((yield from play.score(call.context, call.ids, "reference")))
        return 0

    changes = {"reference_model": small_runs / "finished", "ppo.mini_batches": 1, "reward": teachers_view}
    trainer = example("distillation", changes | {"optimizer.learning_rate": 1e-4})
    calls, known = [call for t in flat(trainer.rollout()) for call in t.turns()], trainer._run.model.chat.size
    student, teacher = ([log_probs(model, call.context, call.ids, known) for call in calls] for model in in_torch)
    assert [call.signals["teacher"] for call in calls] == pytest.approx([t.sum().item() for t in teacher], abs=1e-3)
    excess = (torch.cat(student) - torch.cat(teacher)).detach()
    in_torch[0].zero_grad()
    (excess * torch.cat(student)).mean().backward()
    row = trainer.step()
    assert row["loss/reverse_kl"] == pytest.approx(excess.mean().item(), abs=1e-5)
    assert row["grad_norm"] == pytest.approx(
        torch.nn.utils.clip_grad_norm_(in_torch[0].parameters(), 1e9).item(), rel=1e-3
    )
    assert row["zero_advantage_share"] == 1  # it learns from no reward


def test_the_whole_method_on_one_page_is_the_built_in_one(example, warm_config):
    changes = {"reward": warm_config().reward, "gamma": 0.5, "ppo.entropy_weight": 0.0}
    ours, built_in = example("whole_method", changes).step(), Trainer(warm_config(changes)).step()
    assert ours["grad_norm"] == pytest.approx(built_in["grad_norm"], rel=1e-4) and ours["grad_norm"] > 0
    assert (ours["reward"], ours["loss"]) == pytest.approx((built_in["reward"], built_in["loss"]), abs=1e-6)


def test_branches(example):
    with example("branches", {"reward": f"{CONFIG}:reward", "gamma": 0.5}) as trainer:
        groups, row = trainer.rollout(), trainer.step()
    for group in groups:
        first = np.array([trajectory.episodes[0].reward for trajectory in group])
        second = np.array([[path.episodes[1].reward for path in trajectory.paths()] for trajectory in group])
        paid, shared = second + 0.5 * np.maximum(second - first[:, None], 0), first + 0.5 * second.mean(axis=1)
        for i, trajectory in enumerate(group):
            for b, path in enumerate(trajectory.paths()):
                expected = shared[i] - np.delete(shared, i).mean(), (paid[i, b] - np.delete(paid[i], b).mean()) / 3
                assert [episode.turns[0].advantage for episode in path.episodes] == pytest.approx(expected, abs=1e-6)
                assert len(ids := [hit.id for call in path.turns() for hit in call.hits]) == len(set(ids))
    calls = [call for trajectory in flat(groups) for call in trajectory.distinct_calls()]
    assert any(call.advantage for call in calls if call.branch) and row["paths"] == 3
    # Shared tokens are sampled once, so they count once in the sampler's own mean.
    assert row["log_prob"] == pytest.approx(np.mean([x for call in calls for x in call.log_probs]), abs=1e-5)


def test_curriculum_and_its_exact_resume(warm_config, tmp_path):
    def config(steps):
        changes = {"steps": steps, "options.easy_steps": 1, "logged_trajectories": 20, "data.eval": ""}
        return warm_config(changes, EXAMPLES / "curriculum.py")

    with Trainer(config(3), tmp_path / "whole") as trainer:
        lengths = sorted(len(question.question) for question in relations.generate()[1])
        assert all(len(group[0].question.question) <= lengths[len(lengths) // 4] for group in trainer.rollout())
        trainer.train()
    for steps in (1, 3):
        with Trainer(config(steps), tmp_path / "resumed") as trainer:
            trainer.train()
    assert metrics(tmp_path / "whole") == metrics(tmp_path / "resumed")

    seen = {}

    def spy(questions, count, history):
        seen.update(
            {questions[n].id: (history.rollouts[n], history.successes[n]) for n in history.rollouts.nonzero()[0]}
        )
        return range(count)

    with Trainer(config(3), tmp_path / "resumed") as trainer, trainer.fork({"data.curriculum": spy}) as fork:
        fork.rollout()
    logged = [line for file in (tmp_path / "whole/trajectories").iterdir() for line in json_lines(file)]
    scores = {name: [line["em"] for line in logged if line["question"]["id"] == name] for name in seen}
    assert seen == {name: (len(each), sum(each)) for name, each in scores.items()}
    assert sum(map(len, scores.values())) == len(logged) == 60

    history = History(np.array([0, 98, 98.0]), np.array([0, 49, 98.0]), np.zeros(3))
    choose = functools.partial(config(1).data.curriculum, QUESTIONS[:3], 1, history, np.random.default_rng(0), 2)
    counts = np.bincount([choose(SimpleNamespace(easy_steps=1))[0] for _ in range(2000)])
    np.testing.assert_allclose(counts / 2000, np.array([0.25, 0.25, 0.0099]) / 0.5099, atol=0.03)


@pytest.mark.long
def test_a_tiny_model_learns_to_search_and_open_through_native_calls(optimised):
    with Trainer(load_config(EXAMPLES / "deep_research.py", {"mesh.data": 1, "eval_sampling.temperature": 1.0})) as run:
        rows = run.train()
        right = [trajectory for trajectory in run.evaluated if trajectory.episodes[0].reward]
    assert rows[0]["eval/em"] < 0.7 and rows[-1]["eval/em"] > 0.85 and rows[-1]["calls/open"] > 0.85
    search, opened, _ = right[0].turns()
    assert json.loads(opened.text[len("<tool_call>") : -len("</tool_call>")]) == {
        "name": "open",
        "arguments": {"id": search.hits[0].id},
    }
    assert right[0].answer not in search.hits[0].text and opened.observation.endswith(right[0].answer)


def test_mcp_tools(monkeypatch):
    import uvicorn
    from mcp.server import MCPServer

    tools = MCPServer("almanac")

    @tools.tool(name="days-in")
    def days_in(month: int, year: int = 2024) -> str:
        """The days of a month."""
        return str(calendar.monthrange(year, month)[1])

    (port,) = free_ports(1)
    server = uvicorn.Server(uvicorn.Config(tools.streamable_http_app(), "127.0.0.1", port, log_level="error"))
    threading.Thread(target=server.run, daemon=True).start()
    while not server.started:
        time.sleep(0.02)
    monkeypatch.setenv("MCP_URL", f"http://127.0.0.1:{port}/mcp")
    try:
        task = make_task(load_config(EXAMPLES / "mcp_tools.py", {"episodes": 1}))
        spec = task.rollout_spec(Chat(tiny_card([]).tokenizer), "evaluation")
        calls = [
            {"name": "days-in", "arguments": each} for each in ({"month": 2}, {"month": 2, "year": 2023}, {"month": 13})
        ]
        turns = iter([*(f"<tool_call>{json.dumps(call)}</tool_call>" for call in calls), "<answer>29</answer>"])
        played = scripted(spec, QUESTIONS[0], lambda _, request: Call.of(request, spec.chat.encode(next(turns))))
    finally:
        server.should_exit = True
    leap, common, wrong, _ = (call.observation for call in played.turns())
    assert (leap, common) == ("29", "28") and "Error" in wrong
    assert spec.tools["days-in"].part.value.description == "The days of a month."


def test_a_teachers_value_for_each_token_is_that_of_transformers(example, small_runs, in_torch):
    @declare(scores=["reference"])
    def teachers_view(play):
        for call in play.trajectory.episodes[-1].turns:
            call.signals["teacher"] = yield from play.score(call.context, call.ids, "reference")
        return 0

    @declare(reference=True, token_signals=["teacher"])
    def loss(batch, log_probs, config):
        return -log_probs, {"gap": abs(batch.signals["teacher"] - batch.reference_log_probs)}

    changes = {"reference_model": small_runs / "finished", "reward": teachers_view, "ppo.loss": loss}
    trainer = example("distillation", changes)
    for call in (call for trajectory in flat(trainer.rollout()) for call in trajectory.turns()):
        expected = log_probs(in_torch[1], call.context, call.ids, trainer._run.model.chat.size)
        assert call.signals["teacher"] == pytest.approx(expected.tolist(), abs=1e-4)
    assert trainer.step()["loss/gap"] < 1e-5


def test_hindsight(example, in_torch):
    trainer = example("hindsight", {"ppo.mini_batches": 1})
    chat, signals = trainer._run.model.chat, []
    for trajectory in flat(trainer.rollout()):
        question, opening = trajectory.question, next(trajectory.turns()).context
        hint = chat.opening(f"{question.golden_answers[0]} {question.question}")
        for call in trajectory.turns():
            contexts = hint + call.context[len(opening) :], call.context
            knowing, plain = (log_probs(in_torch[0], context, call.ids, chat.size) for context in contexts)
            assert call.signals["hindsight"] == pytest.approx((knowing - plain).tolist(), abs=1e-4)
            signals += call.signals["hindsight"]
    row = trainer.step()
    assert row["loss/hindsight"] == pytest.approx(np.clip(signals, -1, 1).mean(), abs=1e-5) and row["grad_norm"] > 0


def test_replay(warm_config, capsys):
    def rare(question, trajectory):  # so that some groups teach nothing
        return len(question.question) % 2 and len(set(trajectory.answer or "")) % 2

    with Trainer(warm_config({"reward": rare})) as trainer:
        runpy.run_path(str(EXAMPLES / "replay.py"))["train"](trainer, 3)
    assert trainer.steps_done == 3 and re.search("and [1-3] old", capsys.readouterr().out)
