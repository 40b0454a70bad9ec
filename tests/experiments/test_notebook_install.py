"""The notebooks' install cell, with the real pip, in an environment whose session has imported an old library."""

import json
import os
import subprocess
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

NOTEBOOKS = sorted((Path(__file__).parents[2] / "notebooks").glob("*.ipynb"))
# Runs the cells that it is given, and prints each one's error.
SESSION = """
import json, sys
from IPython.core.interactiveshell import InteractiveShell

shell = InteractiveShell.instance()
errors = [shell.run_cell(cell).error_in_exec for cell in sys.argv[1:]]
print()
print(json.dumps([error and str(error) for error in errors]))
"""


def install_cell(notebook):
    [cell] = [cell for cell in json.loads(notebook.read_text())["cells"] if "%pip" in "".join(cell["source"])]
    return "".join(cell["source"])


def write_wheel(folder, name, version, files, requires=""):
    info = f"{name}-{version}.dist-info"
    files = files | {
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{requires}",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    path = folder / f"{name}-{version}-py3-none-any.whl"
    with zipfile.ZipFile(path, "w") as wheel:
        for file, text in files.items():
            wheel.writestr(file, text)
        wheel.writestr(f"{info}/RECORD", "".join(f"{file},,\n" for file in [*files, f"{info}/RECORD"]))
    return path


def test_every_notebook_has_the_same_install_cell():
    assert len(set(map(install_cell, NOTEBOOKS))) == 1


@pytest.mark.slow
@pytest.mark.parametrize("imported", ["arrays", "json"])
def test_it_asks_for_a_restart_if_and_only_if_it_replaced_something_imported(imported, tmp_path):
    """`arrays` stands for NumPy: a submodule of its new release fails beside its old `__init__`."""
    old = write_wheel(tmp_path, "arrays", "1", {"arrays/__init__.py": ""})
    write_wheel(tmp_path, "arrays", "2", {"arrays/__init__.py": "new = 1", "arrays/text.py": "from arrays import new"})
    package = {"mrsearch_jax/__init__.py": "import arrays.text"}
    source = write_wheel(tmp_path, "mrsearch_jax", "1", package, "Requires-Dist: arrays>=2\n")
    venv.create(tmp_path / "env")
    [packages] = tmp_path.glob("env/lib/python*/site-packages")
    for entry in Path(sysconfig.get_path("purelib")).iterdir():  # for IPython and pip
        if entry.suffix not in (".pth", ".dist-info") and entry.name != "mrsearch_jax":
            (packages / entry.name).symlink_to(entry)
    zipfile.ZipFile(old).extractall(packages)
    variables = {"PATH": os.environ["PATH"], "HOME": str(tmp_path), "PIP_CONFIG_FILE": os.devnull}
    variables |= {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(tmp_path)}

    def session(*cells):
        command = [tmp_path / "env/bin/python", "-c", SESSION, *cells]
        printed = subprocess.check_output(command, cwd=tmp_path, env=variables, timeout=300)
        return json.loads(printed.splitlines()[-1])

    install = f"SOURCE = {str(source)!r}\n{install_cell(NOTEBOOKS[0])}"
    mistyped = install.replace(source.name, "absent.whl")
    _, failed, first, second, importing = session(
        f"import {imported}", mistyped, install, install, "import mrsearch_jax"
    )
    assert "check SOURCE" in failed
    if imported == "json":
        assert first is second is importing is None
    else:
        assert "replaced arrays, which" in first and "Restart the session" in first and second == first
        assert "cannot import name 'new'" in importing  # which is what the message spares the user
        assert session("import arrays", install, "import mrsearch_jax") == [None] * 3
