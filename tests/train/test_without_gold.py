"""Whole runs on questions that have no gold answer."""

import json
import re

import numpy as np
import pytest
from endpoint import endpoint, grading
from report.sample_runs import embedded
from whole_runs import json_lines

from mrsearch_jax import Trainer, UserError
from mrsearch_jax.cli import main
from mrsearch_jax.cli.display import print_conclusion
from mrsearch_jax.report import write_report
from mrsearch_jax.tasks import relations
from mrsearch_jax.train import opening

OF_GOLD = re.compile(r"\b(em|f1|recall|(fixed|broken|all_right|all_wrong)_share)(\b|_)")
RUBRIC = [{"criterion": "a", "weight": 3}, {"criterion": "u", "weight": 1}]  # the letters that a good answer has


def write(folder, rubric=RUBRIC, gold_every=0):
    """Returns the config's fields for these files."""
    for name, questions in (("train", relations.generate()[1][:40]), ("eval", relations.generate()[2][:6])):
        rows = [{"question": question.question, "rubric": rubric} for question in questions]
        for row, question in list(zip(rows, questions, strict=True))[::gold_every] if gold_every else ():
            row["answer"] = question.golden_answers
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return {f"data.{name}": folder / f"{name}.jsonl" for name in ("train", "eval")}


def expected_grade(answer):
    return (3 * ("a" in (answer or "")) + ("u" in (answer or ""))) / 4


def test_a_file_of_questions_and_rubrics_trains_and_evaluates(warm_config, tmp_path, capsys):
    run = tmp_path / "run"
    with endpoint(grading(lambda letter, case: 10 * (letter in case["answer"]))) as judge:
        changes = {"reward": "judge", "judge": {"model": judge.model, "rubric": "rubric", "show_trajectory": True}}
        changes |= {"steps": 2, "eval_every": 1, "keep_best": "eval/reward", "silence_may_pay": True}
        config = warm_config(changes | write(tmp_path))
        with Trainer(config, run) as trainer:
            rows, evaluated = trainer.train(), trainer.evaluated
            asked = len(judge.requests)
            assert trainer.train() == rows and len(judge.requests) == asked and trainer.evaluated is evaluated
        assert main(["eval", f"--model={run}", f"--out={run}/eval"]) == 0
    assert any("passages" in request["messages"][1]["content"] for request in judge.requests)
    assert rows[1]["grad_norm"] > 0 and not [name for row in rows for name in row if OF_GOLD.search(name)]
    episodes = [episode for line in json_lines(run / "trajectories/000001.jsonl") for episode in line["episodes"]]
    assert [e["reward"] for e in episodes] == [expected_grade(e["answer"]) for e in episodes]
    assert len({episode["reward"] for episode in episodes}) > 1
    assert rows[2]["eval/judge"] == pytest.approx(np.mean([expected_grade(each.answer) for each in evaluated]))
    assert json.loads((run / "eval/results.json").read_text())["mean"]["reward"] == rows[2]["eval/reward"]

    print_conclusion(str(run), rows, evaluated)
    shown = capsys.readouterr().out
    assert "judge %" in shown and "held-out reward" in shown and "EM" not in shown
    assert main(["export", f"{run}/checkpoints/best", str(tmp_path / "model")]) == 0
    scores = (tmp_path / "model/README.md").read_text().partition("## Scores")[2].partition("## Config")[0]
    assert "`reward`" in scores and not OF_GOLD.search(scores)
    write_report([run], tmp_path / "report.html")
    sources, trajectories = embedded(tmp_path / "report.html")
    assert [row["final"] for row in sources[0]["accuracy"]] == pytest.approx([rows[n]["eval/reward"] for n in (0, 2)])
    assert {trajectory["outcome"] for trajectory in trajectories} == {"ungraded"}

    write(tmp_path, RUBRIC[:1])
    with pytest.raises(UserError, match="holds another run: training questions"):
        Trainer(config, run)


def test_a_reward_that_needs_gold_answers_is_refused_before_a_model_is_loaded(
    warm_config, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(opening, "Model", None)
    files = write(tmp_path)
    for field in files:
        with pytest.raises(UserError, match=r"questions have no gold answer.*The reward em needs one"):
            Trainer(warm_config({"reward": "em", field: files[field]}))
    with pytest.raises(UserError, match="keep_best is eval/em, but no held-out question has a gold answer"):
        Trainer(warm_config(files | {"reward": "none", "keep_best": "eval/em"}))
    assert main(["eval", "--config=demo", "--model=/absent", f"--config.data.eval={files['data.eval']}"]) == 1
    assert "6 of the 6 questions have no gold answer" in capsys.readouterr().err


def test_where_only_some_have_one_exact_match_covers_those_and_a_curriculum_hears_of_all(warm_config, tmp_path):
    histories = []

    def first_ones(questions, count, history):
        histories.append(history)
        return range(count)

    def reward(question, trajectory):
        return 0.5

    changes = {"reward": reward, "data.curriculum": first_ones, "silence_may_pay": True}
    with Trainer(warm_config(changes | write(tmp_path, gold_every=2))) as trainer:
        groups = trainer.rollout()
        for trajectory in groups[0]:
            trajectory.episodes[-1].answer = trajectory.question.golden_answers[0]
        for trajectory in groups[2]:
            trajectory.episodes[-1].answer = "nobody"
        assert trainer.update(groups)["em"] == 0.5  # and not 0.25
        trainer.rollout()
        scores = trainer.evaluate()
    assert histories[-1].successes[[1, 3]].tolist() == [2.5, 2.5]
    assert (scores["eval/eval/gold_count"], scores["eval/eval/reward"], "eval/em" in scores) == (3, 0.5, True)


def test_a_run_that_earns_nothing_stops_but_one_that_earns_all_goes_on(warm_config, tmp_path):
    changes = write(tmp_path) | {"ppo.entropy_weight": 0.0, "max_futile_steps": 1}
    with Trainer(warm_config(changes | {"reward": lambda trajectory: 1})) as trainer:
        assert trainer.step()["grad_norm"] == 0
        with pytest.raises(UserError, match="no episode was rewarded"):
            trainer.fork({"reward": "none"}).step()
