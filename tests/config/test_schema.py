"""What follows from the one declaration of each field."""

from pathlib import Path

import pytest

from mrsearch_jax import UserError, load_config
from mrsearch_jax.config.manual import fields_page


def test_the_manuals_page_of_fields_is_current():
    page = Path(__file__).parents[2] / "docs/config.md"
    assert page.read_text() == fields_page(), "run: python -m mrsearch_jax.config.manual > docs/config.md"


def test_a_flag_for_an_option_that_is_not_defined_is_refused_with_the_nearest_name():
    with pytest.raises(UserError, match=r"no option 'options.rumuor'; did you mean 'options.rumour'"):
        load_config("fork", ["--config.options.rumuor=0"])
    flags = ['--config.options={"limit": Infinity, "name": "1", "none": null}', "--config.options.name=2"]
    assert load_config("demo", flags).options.to_dict() == {"limit": float("inf"), "name": "2", "none": None}


@pytest.mark.parametrize("mistake", ["config.gama = 1", "config.steps = 'many'", "config.steps = = 1", "1 / 0"])
def test_a_mistake_in_a_config_file_gives_its_line(tmp_path, mistake):
    head = "from mrsearch_jax import load_config\ndef get_config():\n    config = load_config('demo')\n"
    (file := tmp_path / "mine.py").write_text(f"{head}    {mistake}\n    return config\n")
    with pytest.raises(UserError, match=r'mine\.py", line 4'):
        load_config(file)
