import json

import pytest
from toys import save_random_model

from mrsearch_jax.cli import main


def workload(folder, generate):
    turns = [{"episode": 0, "generate": generate, "append": 7}, {"episode": 1, "generate": 3, "append": 0}]
    rollouts = [{"rewards": [0, reward], "turns": turns} for reward in (0, 1)]
    groups = [{"prompt": 33, "rollouts": rollouts}] * 2
    model = save_random_model(folder / "model", num_hidden_layers=1)
    (folder / "workload.json").write_text(json.dumps({"model": model, "dtype": "float32", "groups": groups}))
    return str(folder / "workload.json")


@pytest.mark.slow
def test_bench_counts_its_work_and_writes_a_trace_with_named_scopes(tmp_path, capsys):
    flags = [
        f"--profile={tmp_path}/trace",
        "--config.engine.slots=8",
        "--config.deterministic=True",
        "--config.mesh.data=1",
    ]
    assert main(["bench", workload(tmp_path, 80), *flags]) == 0
    figures = json.loads(capsys.readouterr().out.splitlines()[-1])
    assert (figures["sampled_tokens"], figures["decode_steps"], figures["decode_useful"]) == (4 * 83, 83, 0.5)
    assert figures["prefilled_tokens"] == 2 * 32 + 4 * 7
    assert figures["trained_row_tokens"] == 2 * 32 + 4 * 90  # each prompt once
    assert figures["update_useful"] == round((2 * 32 + 4 * 90) / (2 * 256), 2)
    assert {"prefill", "decode", "host"} < figures.keys()
    assert 0 < figures["log_prob_gap"] < 1e-5
    (trace,) = (tmp_path / "trace").rglob("*.xplane.pb")
    for scope in ("prefill", "decode", "train", "optimizer", "attention", "mlp", "head"):
        assert f"/{scope}/".encode() in trace.read_bytes()


def test_a_profile_folder_that_cannot_be_written_is_refused_before_any_work(tmp_path, capsys):
    path = workload(tmp_path, 1)
    assert main(["bench", path, f"--profile={path}/trace"]) != 0
    assert f"cannot write to the --profile folder {path}/trace" in capsys.readouterr().err
    with pytest.raises(SystemExit):
        main(["bench", path, "--profile=gs://bucket/trace"])
    assert "is not a local folder" in capsys.readouterr().err
