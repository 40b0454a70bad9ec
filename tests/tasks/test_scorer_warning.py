import pytest

from mrsearch_jax import load_config
from mrsearch_jax.tasks import make_task


@pytest.mark.parametrize(
    ("answer", "reward", "warns"), [("白鷺川", "f1", 1), ("白鷺川", "unicode_f1", 0), ("Björk", "f1", 0)]
)
def test_a_scorer_that_does_not_suit_the_answers_is_named(tmp_path, capsys, answer, reward, warns):
    (tmp_path / "q.csv").write_text(f"question,answer\nWhich river?,{answer}\n", encoding="utf-8")
    make_task(load_config("demo", {"data.eval": str(tmp_path / "q.csv"), "reward": reward})).held_out(0)
    assert capsys.readouterr().err.count("--config.reward=unicode_f1") == warns
