"""What `mrsearch eval` scores and stores, with a stand-in for a hosted model."""

import json

import pyarrow.parquet
import pytest
from endpoint import endpoint

from mrsearch_jax import load_config
from mrsearch_jax.cli import main
from mrsearch_jax.evaluate import scoring
from mrsearch_jax.experiments import questions_frame
from mrsearch_jax.report.sources import read_sources
from mrsearch_jax.tasks import make_task


@pytest.fixture
def server():
    with endpoint(lambda _: "<answer>Tarn</answer>") as server:
        yield server


@pytest.fixture
def mixed(tmp_path):
    """Two benchmarks in one file, as Search-R1 has seven."""
    rows = [{"data_source": "nq", "question": f"Q{n}?", "answer": "Tarn"} for n in range(6)]
    rows += [{"data_source": "bamboogle", "question": f"R{n}?", "answer": "Isk"} for n in range(2)]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "test.parquet")
    return tmp_path / "test.parquet"


def evaluate(model, out, *flags):
    return main(
        ["eval", "--config=demo", f"--model={model}", f"--out={out}", "--config.agent.use_search=false", *flags]
    )


def test_each_benchmark_of_a_file_is_scored_apart_and_they_weigh_alike(server, mixed, tmp_path, capsys):
    assert evaluate(server.model, tmp_path / "out", f"--config.data.eval={mixed}", "--limit=4") == 0
    results = json.loads((tmp_path / "out/results.json").read_text())
    assert {name: (each["count"], each["em"]) for name, each in results["datasets"].items()} == {
        "nq": (4, 1),
        "bamboogle": (2, 0),
    }
    assert results["mean"]["em"] == 0.5
    assert capsys.readouterr().out.splitlines()[-1].split()[:3] == ["mean", "6", "50.0"]


def test_a_source_that_is_named_three_times_is_trained_on_three_times(mixed):
    assert len(make_task(load_config("demo", {"data.train": f"{mixed},{mixed},{mixed}"})).training_questions()) == 24


def test_a_signal_that_one_data_set_lacks_does_not_count_as_zero(monkeypatch):
    figures = iter([{"signal/hop": 1.0}, {}])
    monkeypatch.setattr(scoring, "_scores", lambda *_, **__: {"em": 0, "em_by_episode": []} | next(figures))

    class Sampler:
        def run(self, *_):
            return self

        def all_results(self):
            return []

    metrics, _ = scoring.held_out_metrics(None, Sampler(), make_task(load_config("demo")), {}, {"a": [], "b": []})
    assert metrics["eval/signal/hop"] == 1


def test_no_evaluation_is_overwritten(server, tmp_path, capsys):
    assert evaluate(server.model, tmp_path, "--limit=2") == 0
    paid_for, server.requests = (tmp_path / "trajectories.jsonl").read_bytes(), []
    assert evaluate(server.model + "-other", tmp_path, "--limit=2") == 1
    assert "the evaluation of another model" in capsys.readouterr().err and not server.requests
    assert evaluate(server.model, tmp_path, "--limit=1") == 0
    assert (
        (tmp_path / "earlier-1/trajectories.jsonl").read_bytes()
        == paid_for
        != (tmp_path / "trajectories.jsonl").read_bytes()
    )


@pytest.mark.parametrize("name", ["results.json", "trajectories.jsonl"])
def test_a_file_that_we_never_wrote_stays(server, tmp_path, name, capsys):
    (tmp_path / name).write_text('{"mine": 1}')
    assert evaluate(server.model, tmp_path, "--limit=1") == 1
    assert name in capsys.readouterr().err and (tmp_path / name).read_text() == '{"mine": 1}'


def test_scores_are_broken_down_by_a_column_in_the_table_the_frame_and_the_report(server, tmp_path, capsys):
    rows = [{"question": f"Q{n}?", "answer": "Tarn" if n < 3 else "Isk", "Hops": 1 + n // 2} for n in range(6)]
    (file := tmp_path / "quiz.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    assert evaluate(server.model, tmp_path / "out", f"--config.data.eval={file}", "--by=level") == 1
    assert "their metadata has: Hops" in capsys.readouterr().err and not server.requests
    assert evaluate(server.model, tmp_path / "out", f"--config.data.eval={file}", "--by=hops") == 0
    by_hops = json.loads((tmp_path / "out/results.json").read_text())["by"]["hops"]["quiz"]
    assert {value: each["em"] for value, each in by_hops.items()} == {"1": 1, "2": 0.5, "3": 0}
    assert capsys.readouterr().out.splitlines()[-2].split()[:4] == ["quiz,", "hops=2", "2", "50.0"]
    assert questions_frame(tmp_path / "out").groupby("metadata.Hops").em.mean().tolist() == [1, 0.5, 0]
    shown = {row["dataset"]: row["final"] for row in read_sources([tmp_path / "out"])[0].accuracy}
    assert shown == {"quiz": 0.5, None: 0.5, "quiz, hops=1": 1, "quiz, hops=2": 0.5, "quiz, hops=3": 0}
