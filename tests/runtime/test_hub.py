"""The real hub client against a stand-in hub on loopback."""

import errno
import hashlib
import json
import os
import threading
import types
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants
from servers import free_ports

from mrsearch_jax.cli import main
from mrsearch_jax.data import read_questions
from mrsearch_jax.errors import Outage, UserError
from mrsearch_jax.pretrained.hugging_face import find_folder, read_shapes
from mrsearch_jax.runtime import hub, job

MODEL, COMMIT = "owner/model", "a" * 40
FILES = {"config.json": b"{}", "model.safetensors": b"weights"}
DATA = {"test.jsonl": b'{"question": "who?", "golden_answers": ["me"]}\n'}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path, status, headers = self.path.partition("?")[0], 200, {}
        if "/resolve/" in path:
            body = (FILES | DATA)[path.rpartition("/")[2]]
            headers = {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha256(body).hexdigest()}
        elif "/tree/" in path:
            body = json.dumps([{"type": "file", "path": n, "size": len(c), "oid": COMMIT} for n, c in FILES.items()])
        else:
            body = json.dumps({"id": MODEL, "sha": self.server.listed})
        if "/tree/" in path and COMMIT not in path:
            status = 404
        if (MODEL in path or "/datasets/" in path) and self.server.failing in path and self.server.failures:
            (status, headers), body = self.server.failures.pop(0), b""
        body = body.encode() if isinstance(body, str) else body
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


def point_at(monkeypatch, port):
    url = f"http://127.0.0.1:{port}"
    monkeypatch.setattr(constants, "ENDPOINT", url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")


@pytest.fixture
def server(tmp_path, monkeypatch):
    """It answers requests whose path contains `failing` with its `failures`, until those run out."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.failures, server.failing, server.waits, server.listed = [], "", [], COMMIT
        point_at(monkeypatch, server.server_port)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr("huggingface_hub.utils._http.time", types.SimpleNamespace(sleep=server.waits.append))
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("failing", "status", "headers", "named"),
    [
        (
            "/resolve/",
            401,
            {"X-Error-Code": "GatedRepo"},
            "is gated: ask for access at .*/owner/model, then set HF_TOKEN",
        ),
        ("/resolve/", 403, {"X-Error-Code": "GatedRepo"}, "is gated"),
        ("", 401, {}, "no such model: check the spelling. If it is private, .* set HF_TOKEN"),
        ("", 404, {"X-Error-Code": "RepoNotFound"}, "no such model"),
        ("", 401, {"X-Error-Message": "Invalid credentials in Authorization header"}, "your token has expired"),
        ("", 403, {}, "token may not be valid"),
    ],
)
def test_a_mistake_names_its_cause_and_cure_at_once(server, failing, status, headers, named):
    server.failing, server.failures = failing, [(status, headers)] * 100
    for read in (read_shapes, lambda model: find_folder(model, weights=True)):
        with pytest.raises(UserError, match=named):
            read(MODEL)
    assert not server.waits


def test_a_wrong_path_and_offline_mode_are_mistakes(server, tmp_path, monkeypatch):
    with pytest.raises(UserError, match="check the path"):
        find_folder(str(tmp_path / "absent"), weights=False)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(UserError, match="unset HF_HUB_OFFLINE"):
        find_folder(MODEL, weights=False)


@pytest.mark.parametrize("failing", ["", "/tree/", "model.safetensors"])
@pytest.mark.parametrize("status", [429, 503])
def test_a_busy_hub_is_tried_again(server, failing, status):
    server.failing, server.failures = failing, [(status, {})] * 5
    assert (find_folder(MODEL, weights=True) / "model.safetensors").read_bytes() == b"weights"
    assert server.waits


def test_a_rate_limit_is_waited_out(server):
    server.failures = [(429, {"RateLimit": '"resolvers";r=0;t=280'})] * 2
    assert (find_folder(MODEL, weights=True) / "model.safetensors").read_bytes() == b"weights"
    assert sum(server.waits) >= 280


def test_a_repository_needs_no_config_json_and_serves_from_the_cache(server, monkeypatch):
    """As an adapter's has none."""
    server.failing, server.failures = "config.json", [(404, {"X-Error-Code": "EntryNotFound"})] * 100
    folder = hub.download(MODEL, ["*.safetensors"])
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert hub.download(MODEL, ["*.safetensors"]) == folder and (folder / "model.safetensors").exists()


def test_a_mirror_that_lists_a_commit_which_it_lacks_still_serves(server):
    server.listed = "b" * 40
    assert (find_folder(MODEL, weights=True) / "model.safetensors").read_bytes() == b"weights"


def test_during_an_outage_the_cache_serves_only_what_it_has(server):
    folder = find_folder(MODEL, weights=False)
    server.failures = [(503, {})] * 1000
    assert find_folder(MODEL, weights=False) == folder
    with pytest.raises(Outage, match="503"):
        find_folder(MODEL, weights=True)


@pytest.mark.parametrize("status", [429, 503])
def test_a_lasting_outage_asks_for_a_restart(server, tmp_path, capsys, status):
    server.failures = [(status, {})] * 1000
    assert main(["eval", "--config=demo", f"--model={MODEL}", f"--out={tmp_path / 'out'}"]) == 3
    assert f"error: the hub answered {status} for model 'owner/model'" in capsys.readouterr().err
    with pytest.raises(Outage) as raised:
        read_shapes(MODEL)
    assert job._end_of(raised.value) == (3, str(raised.value), 0, "error")


def test_an_unreachable_hub_is_an_outage(server, monkeypatch):
    point_at(monkeypatch, *free_ports(1))
    with pytest.raises(Outage, match="cannot be reached"):
        find_folder(MODEL, weights=False)


@pytest.mark.parametrize("status", [429, 503])
def test_preparing_data_waits_for_a_busy_hub_and_then_calls_it_an_outage(server, tmp_path, monkeypatch, capsys, status):
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "tfds"))
    server.failures = [(status, {})] * 1000
    assert main(["data", "prepare", "nq"]) == 3
    assert f"error: the hub answered {status} for nq/test.jsonl" in capsys.readouterr().err
    server.failures, server.waits[:] = [(status, {})] * 5, []
    assert main(["data", "prepare", "nq"]) == 0
    assert server.waits and [question.question for question in read_questions("tfds:mrsearch_nq:test")] == ["who?"]


def test_a_data_file_that_the_hub_lacks_is_no_outage(server):
    server.failures = [(404, {"X-Error-Code": "EntryNotFound"})] * 100
    with pytest.raises(UserError, match=r"cannot download nq/test\.jsonl.*a copy with --from"):
        hub.download_data("owner/data", "nq/test.jsonl")
    assert not server.waits


@pytest.mark.parametrize(
    ("error", "kind"),
    [
        (RuntimeError("Data processing error: CAS service error"), Outage),
        (ConnectionError("Request failed after 5 retries"), Outage),
        (PermissionError("403 Forbidden"), UserError),
        (RuntimeError(f"IO error: {os.strerror(errno.ENOSPC)}"), UserError),
        (OSError(errno.EROFS, os.strerror(errno.EROFS)), UserError),
    ],
)
def test_a_failure_without_a_status_may_pass_unless_it_is_a_refusal(monkeypatch, error, kind):
    """The hub's Xet storage raises such errors."""

    def download(*_, **__):
        raise error

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    with pytest.raises(kind):
        hub.download_data("owner/data", "file")
