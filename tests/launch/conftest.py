"""A checkout, a PATH and a cloud in a temporary folder. The PATH has no real gcloud, curl or sudo."""

import json
import os
import py_compile
import runpy
import shlex
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest

HERE = Path(__file__).parent
PLACE = ["--zone=us-east5-a", "--project=my-project", "--poll=0.2"]
TOOLS = (
    "awk bash cat chmod cksum cp date dirname env find flock git grep gzip head id kill mkdir mktemp mv printenv ps rm "
    "openssl sed setsid sh sleep sort tail tar touch true wc xargs"
)
CURL = r"""#!/bin/sh
cat <<'INSTALLER'
mkdir -p "$UV_UNMANAGED_INSTALL"
cat >"$UV_UNMANAGED_INSTALL/uv" <<'UV'
#!/bin/sh
echo "$*" >>"$HOME/uv.log"
if [ -e "$HOME/no-packages" ]; then echo "No solution found" >&2; exit 1; fi
if [ "$1" = venv ]; then mkdir -p "$5" && cp -R venv-bin "$5/bin"; fi
UV
chmod +x "$UV_UNMANAGED_INSTALL/uv"
INSTALLER
"""
# It never runs anything, and knows only the one command that an installation needs.
SUDO = """#!/bin/sh
[ "$*" = "loginctl enable-linger $(id -un)" ] || { echo "REFUSED: sudo $*" >&2; exit 1; }
touch "$HOME/lingering"
"""


def write_program(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)


@pytest.fixture(scope="session")
def tools(tmp_path_factory):
    if sys.platform != "linux":
        pytest.skip("the stand-in's hosts are this machine, and must be Linux")
    folder = tmp_path_factory.mktemp("tools")
    for tool in TOOLS.split():
        (folder / tool).symlink_to(shutil.which(tool))
    compiled = py_compile.compile(str(HERE / "fake_gcloud.py"), str(folder / "gcloud.pyc"))
    write_program(folder / "gcloud", f'#!/bin/sh\nexec {shlex.join([sys.executable, "-IS", compiled])} "$@"\n')
    (folder / "python3").symlink_to(sys._base_executable)  # with none of our packages
    write_program(folder / "curl", CURL)
    write_program(folder / "sudo", SUDO)
    return folder


class Cloud:
    parse = staticmethod(runpy.run_path(str(HERE / "fake_gcloud.py"))["parse"])

    def __init__(self, folder, tools):
        self.folder, self.checkout, self.children = folder / "cloud", folder / "a checkout", []
        self.folder.mkdir()
        shutil.copytree(HERE.parents[1] / "launch", self.checkout / "launch")
        shutil.copytree(HERE.parents[1] / "mrsearch_jax/cloud", self.checkout / "mrsearch_jax/cloud")
        for name in ("__init__.py", "errors.py", "runtime/__init__.py", "runtime/signing.py"):
            (self.checkout / "mrsearch_jax" / name).parent.mkdir(exist_ok=True)
            shutil.copy(HERE.parents[1] / "mrsearch_jax" / name, self.checkout / "mrsearch_jax" / name)
        for name in ("pyproject.toml", "README.md", "requirements.txt", "requirements-dev.txt"):
            shutil.copy(HERE.parents[1] / name, self.checkout)
        self.provide("python", "")
        self.env = {"PATH": str(tools), "HOME": str(folder), "TMPDIR": str(folder), "CLOUD": str(self.folder)}
        subprocess.run(["git", "init", "-q", "--template="], cwd=self.checkout, env=self.env, check=True)
        (self.folder / "script.all.json").write_text('{"serial": 0}')
        (self.folder / "calls").touch()

    def provide(self, name, script):
        """A program that the stand-in for uv puts into the hosts' virtual environments."""
        write_program(self.checkout / "venv-bin" / name, f"#!/usr/bin/env bash\n{script}\n")

    def begin(self, script, *words, **env):
        command = [self.checkout / "launch" / script, *([] if script == "search_server.sh" else PLACE), *words]
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        process = subprocess.Popen(command, env=self.env | env, errors="replace", start_new_session=True, **pipes)
        self.children.append(process)
        return process

    def finish(self, process, code=0):
        out, error = process.communicate(timeout=60)
        assert process.returncode == code and "REFUSED" not in error, out + error
        return subprocess.CompletedProcess(process.args, code, out, error)

    def run(self, script, *words, code=0, **env):
        return self.finish(self.begin(script, *words, **env), code)

    def tpu(self, *words, **options):
        return self.run("tpu.sh", *words, **options)

    def change(self, resource, **fields):
        file = self.folder / f"{resource}.json"
        (self.folder / "new").write_text(json.dumps(json.loads(file.read_text()) | fields))
        (self.folder / "new").replace(file)

    def home(self, host, serial=1):
        return self.folder / f"host-{serial}-{host}"

    def calls(self, command):
        """The flags of each call of a command."""
        parsed = [self.parse(json.loads(line)) for line in (self.folder / "calls").read_text().splitlines()]
        return [flags for called, _, flags in parsed if called == command]

    def resources(self):
        return sorted(file.stem for file in self.folder.glob("*.json") if file.stem != "script.all")

    @staticmethod
    def until(condition):
        deadline = time.monotonic() + 60
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.02)

    def close(self):
        groups = [process.pid for process in self.children if process.poll() is None]
        for session in self.folder.glob("host-*/.mrsearch/session"):
            if not session.with_name("code").exists():
                groups += map(int, session.read_text().split())
        for group in groups:
            with suppress(ProcessLookupError):
                os.killpg(group, signal.SIGKILL)


@pytest.fixture
def cloud(tmp_path, tools):
    cloud = Cloud(tmp_path, tools)
    yield cloud
    cloud.close()
