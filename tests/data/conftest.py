import socket

import pytest


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    """No reader may go online. Attempts are recorded too, since TFDS swallows the errors of its look-ups."""
    attempts = []

    def refuse(*address, **_):
        attempts.append(address)
        raise OSError("tests of the readers are offline")

    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setattr(socket.socket, "connect", refuse)
    yield
    assert not attempts


@pytest.fixture
def write(tmp_path):
    def write(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write


@pytest.fixture
def bucket(monkeypatch):
    """An in-memory file system that stands behind gs:// paths."""
    from etils.epath import backend
    from fsspec.implementations.memory import MemoryFileSystem

    class Bucket(MemoryFileSystem):
        cachable = False

        def __init__(self):
            super().__init__()
            self.store, self.pseudo_dirs = {}, [""]

        @classmethod
        def _strip_protocol(cls, path):
            return super()._strip_protocol(str(path).removeprefix("gs://"))

    files, original = Bucket(), backend.fsspec_backend.fs
    monkeypatch.setattr(backend.fsspec_backend, "fs", lambda path: files if "://" in str(path) else original(path))
    return files
