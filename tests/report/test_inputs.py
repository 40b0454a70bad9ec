"""What the command accepts, leaves out and refuses. test_browser.py looks at the page itself."""

import json
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
from report.sample_runs import embedded, searching, write_evaluation, write_run

from mrsearch_jax.cli import main
from mrsearch_jax.errors import UserError
from mrsearch_jax.report import page, sources, trajectories, write_report
from mrsearch_jax.report.glossary import explain

STORED = Path(__file__).parents[1] / "stored" / "format-1" / "run"


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = write_run(tmp_path / "run", [{"step": 1, "reward": 0.5}], {1: [searching("fixed")]})
    write_evaluation(folder / "test", {"nq": [searching("right")]})
    return folder


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_stored_run_opens_without_jax_in_any_locale(tmp_path):
    code = "import sys; from mrsearch_jax.cli import main; assert not main(sys.argv[1:]) and 'jax' not in sys.modules"
    ascii_only = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    subprocess.run([sys.executable, "-c", code, "report", STORED], cwd=tmp_path, env=ascii_only, check=True)
    (source,), (trajectory,) = embedded(tmp_path / "report.html")
    assert dict(source["curves"])["tokens"] == [[1, 7.75]]
    assert trajectory["question"] == "Who mentors Barak?"


def test_every_folder_is_found_once_under_a_name_of_its_own(run, tmp_path):
    write_run(tmp_path / "other" / "run")
    write_evaluation(tmp_path / "other" / "run", {"nq": []})
    (run / "begun" / "unfinished-0").mkdir(parents=True)
    (run / "trajectories" / "000002.jsonl.partial").write_text("{")
    write_report(["run", "other/run/", "run/test", run])
    names = [source["name"] for source in embedded(tmp_path / "report.html")[0]]
    assert names == [f"{tmp_path.name}/run", f"{tmp_path.name}/run/test", "other/run", "other/run (evaluation)"]


def test_a_run_under_way_opens(run):
    (run / "metrics.jsonl").write_text('{"step": 1, "a": null}\n\n{"step": 2, "a": NaN}\n{"step": 3, "a": 2}\n{"ste')
    (run / "test" / "trajectories.jsonl").unlink()
    write_report(run, run / "report.html")
    (training, evaluation), _ = embedded(run / "report.html")
    assert training["curves"] == [["a", [[1, None], [2, None], [3, 2]]]]
    assert "unfinished" in training["notes"][0] and "no trajectories.jsonl" in evaluation["notes"][0]


def test_a_bucket_is_read_and_written(run, bucket):
    for path, content in files(run).items():
        bucket.pipe(f"gs://b/{path.relative_to(run.parent)}", content)
    write_report("gs://b/run/", "gs://b/report.html")
    write_report(run)
    assert bucket.cat("gs://b/report.html") == Path("report.html").read_bytes()
    with pytest.raises(UserError, match="could overwrite an input"):
        write_report("gs://b/run", "gs://b/run/run.json")


def test_rare_outcomes_and_small_data_sets_survive_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(trajectories, "MAX_TRAJECTORIES", 40)
    outcomes = ["wrong"] * 201 + ["broken"] + ["right"] * 200 + ["fixed"] * 2
    write_evaluation(tmp_path / "eval", {"large": [*map(searching, outcomes)], "small": [searching("wrong")] * 2})
    write_run(tmp_path / "run", steps={step: [searching("wrong")] * 2 for step in range(1, 61)})
    write_report([tmp_path / "eval", tmp_path / "run"], tmp_path / "page.html")

    (evaluation, _), shown = embedded(tmp_path / "page.html")
    assert evaluation["parts"][0]["counts"] == Counter(outcomes)
    held = Counter((t["part"], t["outcome"]) for t in shown if t["source"] == 0)
    assert (held.total(), held["large", "broken"], held["large", "fixed"], held["small", "wrong"]) == (20, 1, 2, 2)
    steps = [int(t["part"].split()[1]) for t in shown if t["source"] == 1]
    assert len(set(steps)) == 20 and steps[0] == 60 and steps[-1] <= 4


def test_long_curves_are_thinned_but_keep_their_ends(tmp_path):
    write_report(write_run(tmp_path, [{"step": n, "a": -n} for n in range(2500)]), tmp_path / "page.html")
    (source,), _ = embedded(tmp_path / "page.html")
    points = source["curves"][0][1]
    assert (len(points), points[0], points[-1]) == (1000, [0, 0], [2499, -2499])
    assert "thinned" in source["notes"][0]


def trajectory_with(**fields):
    stored = {"question": {"id": "", "question": "", "golden_answers": ["a"]}, "overflowed": False}
    return json.dumps(stored | fields)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("run.json", '{"format": 99}', "has format 99, and this release reads"),
        ("test/results.json", '{"format": 2}', "has format 2, and this release reads 1"),
        ("run.json", '{"format": 1, "config": {}, "inputs": {}, "held_out": {"a": 1}}', "cannot read"),
        ("run.json", "[]", "cannot read"),
        ("run.json", '{"format": 1, "config": 3}', "cannot read"),
        ("test/results.json", '{"format": 1, "datasets": {}, "settings": {}}', "cannot read the scores"),
        ("test/results.json", '{"format": 1, "datasets": {"a": 1}, "settings": {}}', "cannot read the scores"),
        ("metrics.jsonl", '{"step": 1}\n{"ste\n{"step": 3}\n', "line 2"),
        ("metrics.jsonl", '{"step": "one"}\n', "line 1"),
        ("trajectories/000001.jsonl", "{}", "line 1: this is not a trajectory"),
        ("trajectories/000001.jsonl", trajectory_with(episodes=[]), "line 1: this is not a trajectory"),
        ("test/trajectories.jsonl", trajectory_with(episodes=[{"turns": [], "answer": 1}]), "line 1"),
    ],
)
def test_a_bad_file_is_refused_by_name(run, capsys, name, content, message):
    (run / name).write_text(content)
    assert main(["report", "run"]) == 1
    (error,) = capsys.readouterr().err.splitlines()
    assert str(run / name) in error and message in error
    assert not Path("report.html").exists()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["."], "has no run.json or results.json"),
        (["absent"], "is not a folder"),
        (["run/run.json"], "is not a folder"),
        (["run", "--out=run/run.json"], "could overwrite an input"),
        (["run", "--out=link/test/../metrics.jsonl"], "could overwrite an input"),
        (["link", "--out=run/trajectories/000009.jsonl"], "could overwrite an input"),
        (["run/test", "--out=run/test/results.json"], "could overwrite an input"),
        (["run/test", "--out=run/run.json"], "exists and is not a report"),
        (["run", "--out=run"], "is not a file"),
        (["run", "--out=pipe.html"], "is not a file"),
    ],
)
def test_a_mistaken_command_changes_nothing(run, tmp_path, capsys, words, message):
    Path("link").symlink_to(run)
    os.mkfifo("pipe.html")
    before = files(tmp_path)
    assert main(["report", *words]) == 1
    (error,) = capsys.readouterr().err.splitlines()
    assert message in error
    assert files(tmp_path) == before


@pytest.mark.parametrize("out", ["new/page.html", "page"])
def test_an_earlier_report_is_replaced(run, out):
    write_report("run", out)
    write_report("run/test", out)
    assert [source["name"] for source in embedded(Path(out))[0]] == ["test"]


@pytest.mark.parametrize(("module", "limit"), [(sources, "MAX_SOURCES"), (page, "MAX_PAGE_BYTES")])
def test_limits_that_sampling_cannot_meet_are_refused(run, monkeypatch, module, limit):
    monkeypatch.setattr(module, limit, 1)
    with pytest.raises(UserError, match=r"covers 1 runs|the limit is 1:"):
        write_report(run)


def test_every_metric_of_a_stored_run_is_explained():
    names = {name for line in (STORED / "metrics.jsonl").read_text().splitlines() for name in json.loads(line)}
    assert [name for name in names if not explain(name)] == ["step"]


def test_no_key_among_the_options_reaches_the_page(tmp_path):
    def secrets(n):
        return {"options": {"serper_api_key": f"MADE-UP-{n}", "price": n}, "env": {"options": f"password=MADE-UP-{n}"}}

    runs = [write_run(tmp_path / str(n), **secrets(n)) for n in range(2)]
    write_evaluation(runs[0] / "eval", {"nq": []}, training={"options.serper_api_key": "MADE-UP-0"}, **secrets(0))
    write_report(runs, page := tmp_path / "page.html")
    settings = dict(embedded(page)[0][0]["settings"])
    assert (settings["options.serper_api_key"], settings["options.price"]) == ('"<hidden>"', "0")
    assert "MADE-UP" not in page.read_text()


def methods_of(*folders):
    write_report(folders, folders[0] / "page.html")
    return [source["method"] for source in embedded(folders[0] / "page.html")[0]]


@pytest.mark.parametrize(
    ("configs", "methods"),
    [
        ([{"seed": 0}, {"seed": 0, "gamma": 0}, {"seed": 1}], [0, 1, 0]),
        ([{"seed": 0, "model": "a"}, {"seed": 1, "model": "b"}], [0, 1]),
        ([{"seed": 0, "model": "no-warm-starts/a"}, {"seed": 1, "model": "no-warm-starts/b"}], [0, 1]),
        ([{"seed": 0, "model": "gs://b/warm-starts/a"}, {"seed": 1, "model": "warm-starts/b/checkpoints/0"}], [0, 0]),
        ([{"seed": 0}, {"seed": 1}, {"seed": 0}], [0, 1, 2]),
    ],
)
def test_only_seeds_are_averaged(tmp_path, configs, methods):
    assert methods_of(*(write_run(tmp_path / f"run{n}", **own) for n, own in enumerate(configs))) == methods
    assert (
        methods_of(*(write_evaluation(tmp_path / f"{n}", {"a": []}, **own) for n, own in enumerate(configs))) == methods
    )


def test_runs_of_edited_code_are_not_averaged(tmp_path):
    codes = [{"code": {"reward": digest}} for digest in "aba"]
    assert methods_of(*(write_run(tmp_path / str(n), recorded=own, seed=n) for n, own in enumerate(codes))) == [0, 1, 0]


def test_warm_starts_of_other_lengths_are_other_methods(tmp_path):
    folders = []
    for n, (steps, seed) in enumerate([(10, 0), (20, 1), (20, 0), (10, 1)]):
        warm = write_run(
            tmp_path / "warm-starts" / str(n), seed=seed, model="tiny", gamma=n, warm_start={"steps": steps}
        )
        folders.append(write_run(tmp_path / str(n), seed=seed, model=str(warm), warm_start={"steps": 0}))
    assert methods_of(*folders) == [0, 1, 1, 0]


def test_seeds_are_thinned_at_the_same_steps(tmp_path):
    lengths = {0: 2500, 1: 1777}
    methods_of(
        *(write_run(tmp_path / str(s), [{"step": n, "a": n} for n in range(lengths[s])], seed=s) for s in lengths)
    )
    long, short = (source["curves"][0][1] for source in embedded(tmp_path / "0" / "page.html")[0])
    assert short == long[: len(short)] and short[-1] == [1776, 1776] and len(long) <= 1001
