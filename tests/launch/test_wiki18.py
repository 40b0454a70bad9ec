"""Fetching wiki-18 to a host, with the real hub client and a stand-in hub. A gigabyte is scaled down to 100 kB."""

import hashlib
import os
import random
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
from huggingface_hub import constants

from mrsearch_jax.cloud import prepare, wiki18
from mrsearch_jax.errors import NoRoom

GB = 100_000
SIZES = {"wiki-18.jsonl.gz": 5.2, "part_aa": 21.6, "part_ab": 43.0}  # the split that is hardest to join
FILES = {name: random.Random(name).randbytes(int(size * GB)) for name, size in SIZES.items()}


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        name = self.path.rpartition("/")[2]
        self.send_response(200)
        self.send_header("X-Repo-Commit", "a" * 40)
        self.send_header("ETag", hashlib.sha256(FILES[name]).hexdigest())
        self.send_header("Content-Length", len(FILES[name]))
        self.end_headers()
        if self.command == "GET":
            self.server.sent.append(name)
            self.wfile.write(FILES[name])

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def host(tmp_path, monkeypatch):
    """Its `folder` stands for a /dev/shm of `size` bytes, and `prepare` runs what precedes the README's job."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        host = SimpleNamespace(folder=tmp_path / "wiki", size=96 * GB, downloaded=[], indexed=[], used=[])
        hub.sent = host.downloaded
        url = f"http://127.0.0.1:{hub.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        for name in ("CORPUS_BYTES", "VECTORS_BYTES", "PASSAGES_BYTES", "_BLOCK_BYTES"):
            monkeypatch.setattr(wiki18, name, int(getattr(wiki18, name) * GB / 1e9))

        def disk_usage(_):
            return SimpleNamespace(free=host.size - wiki18.bytes_used(host.folder))

        monkeypatch.setattr(wiki18.shutil, "disk_usage", disk_usage)
        monkeypatch.setattr(os, "fsync", lambda _: host.used.append(wiki18.bytes_used(host.folder)))
        monkeypatch.setattr(prepare, "_install_extras", lambda config: None)
        monkeypatch.setattr(prepare, "build_index", lambda *arguments: host.indexed.append(arguments[:2]))
        flags = [f"--search={host.folder}/e5_Flat.index", "--config.search_options.on_devices=true"]
        host.prepare = lambda: prepare.main(flags)
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        yield host
        hub.shutdown()


def assert_is_whole(folder):
    assert {file.name: file.read_bytes() for file in folder.iterdir()} == {
        "wiki-18.jsonl.gz": FILES["wiki-18.jsonl.gz"],
        "e5_Flat.index": FILES["part_aa"] + FILES["part_ab"],
    }


def test_it_fits_a_v5e_host_and_is_fetched_once(host):
    host.prepare()
    host.prepare()
    assert_is_whole(host.folder)
    assert host.downloaded == list(FILES) and max(host.used) < 72 * GB
    assert host.indexed[0] == (f"{host.folder}/wiki-18.jsonl.gz", f"{host.folder}/e5_Flat.index")


def test_too_little_room_is_refused_before_any_download(host):
    host.size = 80 * GB  # the downloads would fit, but not the passages' text
    with pytest.raises(NoRoom, match=f"wiki-18 needs .* in {host.folder}, which has .* GB free"):
        host.prepare()
    assert not host.downloaded


@pytest.mark.parametrize("blocks", [0, 1, 100])
def test_it_goes_on_after_a_kill_in_the_room_that_is_left(host, blocks, monkeypatch):
    def interrupt(_):
        host.used.append(0)
        if len(host.used) > blocks:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(os, "fsync", interrupt)
        host.prepare()
    assert not (host.folder / "e5_Flat.index").exists()
    abandoned = host.folder / "wiki-18.downloads/.cache/huggingface/download/abc.incomplete"
    abandoned.write_bytes(FILES["part_aa"])
    host.prepare()
    assert_is_whole(host.folder)
    assert host.downloaded == list(FILES)
