from endpoint import endpoint

from mrsearch_jax.cli import main

IDEA = """
from mrsearch_jax import load_config

def reward(prediction, golden_answers):
    try:
        exec(prediction)
    except Exception:
        return 0.0

def get_config():
    return load_config("demo", {"reward": reward, "eval_reward": True})
"""


def test_a_command_fails_if_a_reward_calls_sys_exit(tmp_path, capsys):
    (tmp_path / "idea.py").write_text(IDEA)
    with endpoint(lambda _: "<answer>import sys; sys.exit(0)</answer>") as server:
        assert main(["eval", f"--config={tmp_path}/idea.py", f"--model={server.model}", "--limit=1"]) == 1
    error = capsys.readouterr().err
    assert 'idea.py", line 6, in reward' in error and "SystemExit: 0" in error
