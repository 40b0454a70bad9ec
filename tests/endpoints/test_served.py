"""A trained demo model behind the `openai` client, and a small model that learns from a hosted one."""

import queue
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from endpoint import endpoint, error, judging, solver, sometimes_busy
from whole_runs import CONFIG, json_lines

from mrsearch_jax import Trainer, load_config, load_policy
from mrsearch_jax.agents.trajectory import Trajectory
from mrsearch_jax.cli import main
from mrsearch_jax.endpoints.server import AgentServer
from mrsearch_jax.errors import Outage
from mrsearch_jax.runtime.threads import in_background
from mrsearch_jax.tasks import relations


def test_a_served_demo_model_answers_the_openai_client(small_runs, monkeypatch):
    model, questions = small_runs / "finished", [question.question for question in relations.generate()[2][:6]]
    with load_policy(model) as policy:
        expected = policy.ask(questions)
    servers, answer_with = queue.Queue(), AgentServer.answer_with
    monkeypatch.setattr(AgentServer, "answer_with", lambda self, *rest: (servers.put(self), answer_with(self, *rest)))
    command = in_background(main, ["serve", f"--model={model}", "--port=0"])
    server = servers.get(timeout=120)
    try:
        assert server.server_address[0] == "127.0.0.1"
        client = openai.OpenAI(base_url=server.url, api_key="none", max_retries=0, timeout=120)

        def say(text):
            return client.chat.completions.create(model="finished", messages=[{"role": "user", "content": text}])

        with ThreadPoolExecutor(len(questions)) as pool:
            replies = list(pool.map(say, questions))
        with pytest.raises(openai.BadRequestError, match="too long"):
            say("Who is " * 300)
    finally:
        server.stop()
    assert command.result(60) == 0
    assert [reply.choices[0].message.content for reply in replies] == [t.answer for t in expected]
    assert [Trajectory.from_json(reply.trajectory) for reply in replies] == expected
    assert all(t.answer and len(t.episodes) == 2 and any(call.hits for call in t.turns()) for t in expected)


def test_a_small_model_learns_from_an_endpoints_traces_and_then_from_a_busy_judge(tmp_path, monkeypatch):
    def teacher(request):
        """Beyond one hop it guesses at once: the commoner habit, which the filter must keep from the student."""
        return solver(request) if request["messages"][0]["content"].count("'s") == 1 else "<answer> Nobody</answer>"

    def is_right(answer):
        return sum(map(ord, answer)) % 2  # so brief a warm start never gives the gold answer

    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    with endpoint(teacher) as server:
        command = ["eval", f"--config={CONFIG}", f"--model={server.model}", f"--out={tmp_path}", "--limit=120"]
        assert main(command) == 0
    traces = tmp_path / "trajectories.jsonl"
    assert 10 < sum(row["em"] for row in json_lines(traces)) < 40

    script = sometimes_busy(judging(lambda case: is_right(case["answer"])))
    with endpoint(script) as judge:
        changes = {"warm_start.teacher": str(traces), "reward": "judge", "judge.model": judge.model}
        with Trainer(load_config(CONFIG, changes | {"eval_reward": True}), tmp_path / "run") as trainer:
            played = [trajectory for group in trainer.rollout() for trajectory in group]
            rows = [trainer.step() for _ in range(2)]
            scores = trainer.evaluate()
            judge.script = lambda _: error(503)
            with pytest.raises(Outage, match="503"):
                trainer.step()
            assert trainer.steps_done == 2
    assert sum(next(t.turns()).action == "search" for t in played) >= 0.8 * len(played)
    episodes = [episode for trajectory in played for episode in trajectory.episodes]
    assert [episode.reward for episode in episodes] == [is_right(episode.answer or "") for episode in episodes]
    assert script.refusals and {episode.reward for episode in episodes} == {0, 1}
    assert [row["step"] for row in rows] == [1, 2]
    assert all(0 < row["signal/judge"] < 1 and row["zero_advantage_share"] < 1 and row["grad_norm"] for row in rows)
    assert scores["eval/judge"] == pytest.approx(sum(is_right(t.answer or "") for t in trainer.evaluated) / 10)
