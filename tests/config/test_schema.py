"""What follows from the one declaration of each field."""

from pathlib import Path
from unittest import mock

import jax
import pytest

from mrsearch_jax import UserError, load_config
from mrsearch_jax.config.fields import SPECS, Config
from mrsearch_jax.config.manual import fields_page
from mrsearch_jax.experiments import naming
from mrsearch_jax.model.sharding import make_mesh
from mrsearch_jax.schema import RESULTS
from mrsearch_jax.step.programs import shared_program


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


def another_value(name, spec):
    if spec.choices or (spec.parts and len(spec.parts) > 1):
        return next(value for value in spec.choices or spec.parts if value != spec.default)
    if isinstance(spec.default, str):
        texts = {"env.options": "a=1", "env.harder": "a=1", "judge.model": "http://127.0.0.1/v1#other"}
        return texts.get(name, f"{spec.default}OTHER")
    return (
        not spec.default
        if isinstance(spec.default, bool | None)
        else type(spec.default)(spec.default / 2 + 0.25 + (spec.default < 4) * 3)
    )


@pytest.mark.parametrize("name", [name for name, spec in SPECS.items() if spec.parts is None or len(spec.parts) > 1])
def test_every_field_names_a_run_exactly_if_it_affects_results(name):
    spec, base = SPECS[name], Config()
    other = base.with_values({name: another_value(name, spec)})
    naming_it = bool(spec.affects & RESULTS) or name in ("search_name", "search_options.shards")
    with mock.patch("mrsearch_jax.config.loading.check_values"):
        assert (naming.identity(other) != naming.identity(base)) == naming_it


def test_every_field_reaches_traced_code_and_decides_whether_its_program_is_reused():
    mesh, base, seen = make_mesh(1, 1), Config(), {}

    def program(name, config):
        def read(host, config):
            seen[name] = config[name]
            return 0

        return shared_program(("a test of", name), read, mesh, config, ())

    for name, spec in SPECS.items():
        first = program(name, base)
        is_number = isinstance(seen[name], jax.Array)
        assert is_number or seen[name] is base[name]
        assert is_number == ((spec.traced or isinstance(spec.default, float)) and spec.default != spec.off)
        other = "other" if spec.parts is not None else another_value(name, spec)
        assert (program(name, base.with_values({name: other})) is first) == is_number
        assert program(name, base.with_values({"wandb_project" if name == "model" else "model": "x"})) is first
