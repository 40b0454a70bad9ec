"""A stand-in for Google Cloud Storage on loopback: the part of its JSON API that gcsfs and TensorStore use.

TensorStore's checkpoints and the lease need conditional writes, which gcp-storage-emulator lacks.
"""

import itertools
import json
import os
import re
import threading
from contextlib import contextmanager
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlencode, urlsplit

NAME = "runs"  # the one bucket that exists; "private" answers 401


class Bucket(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.address = f"127.0.0.1:{self.server_port}"
        self.objects = {}  # name: (bytes, metadata)
        self.token = None  # if there is one, any other caller gets 401
        self.after_upload = lambda name: None
        self.before_request = lambda method, path: None  # it may wait, or return a status to answer with
        self.lock, self._generations = threading.Lock(), itertools.count(1000)

    def put(self, name, data):
        now = datetime.now(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
        metadata = {"kind": "storage#object", "bucket": NAME, "name": name, "size": str(len(data))}
        metadata |= {"generation": str(next(self._generations)), "timeCreated": now, "updated": now}
        self.objects[name] = data, metadata
        return metadata

    def upload(self, folder, prefix):
        for file in filter(os.path.isfile, folder.rglob("*")):
            self.put(f"{prefix}/{file.relative_to(folder)}", file.read_bytes())

    def download(self, prefix, folder):
        for name, (data, _) in list(self.objects.items()):
            if name.startswith(f"{prefix}/"):
                path = folder / name.removeprefix(f"{prefix}/")
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(data)
        return folder

    def environment(self, home):
        """For a new process: every storage client comes here, finds no credentials, and asks no metadata server."""
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(("GOOGLE_", "GCS"))}
        return inherited | {
            **dict.fromkeys(("STORAGE_EMULATOR_HOST", "TENSORSTORE_GCS_HTTP_URL"), f"http://{self.address}"),
            **dict.fromkeys(("GCE_METADATA_HOST", "GCE_METADATA_ROOT", "GCE_METADATA_IP"), self.address),
            **dict.fromkeys(("HOME", "CLOUDSDK_CONFIG", "XDG_CACHE_HOME"), str(home)),
            **dict.fromkeys(("no_proxy", "NO_PROXY"), "127.0.0.1"),
            "NO_GCE_CHECK": "true",
            "GOOGLE_AUTH_TOKEN_FOR_TESTING": "none",
            "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",  # it asks for the bucket's kind over gRPC
            "TENSORSTORE_GCS_HTTP_VERSION": "1.1",
            "EPATH_USE_TF": "false",
        }

    def handle_error(self, request, client_address):
        """Tests kill clients."""


@contextmanager
def running_bucket():
    with Bucket() as bucket:
        threading.Thread(target=bucket.serve_forever, daemon=True).start()
        yield bucket
        bucket.shutdown()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        body, url = self.rfile.read(int(self.headers.get("Content-Length", 0))), urlsplit(self.path)
        self.query = dict(parse_qsl(url.query))
        found = re.fullmatch(r"(?:/upload|/download)?/storage/v1/b/([^/]+)(/o)?/?(.*)", url.path)
        refusal = self.server.before_request(self.command, unquote(self.path))
        if self.server.token and self.headers["Authorization"] != f"Bearer {self.server.token}":
            refusal = 401
        with self.server.lock:
            if refusal:
                status, content, headers = refusal, None, {}
            elif not found or found[1] != NAME:
                status, content, headers = (401 if found and found[1] == "private" else 404), None, {}
            elif self.command == "POST" and "/moveTo/o/" in found[3]:
                status, content, headers = self._move(*map(unquote, found[3].split("/moveTo/o/")))
            elif self.command == "POST":
                status, content, headers = self._upload(body)
            elif found[3]:
                status, content, headers = self._object(unquote(found[3]))
            else:
                status, content, headers = 200, self._list() if found[2] else {"name": NAME}, {}
        if status >= 400:
            content = {"error": {"code": status, "message": self.responses[status][0]}}
        data = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in ({"Content-Length": len(data)} | headers).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(data)

    do_POST = do_DELETE = do_GET

    def _generation(self, name):
        return self.server.objects[name][1]["generation"] if name in self.server.objects else "0"

    def _is_refused(self, name):
        return self.query.get("ifGenerationMatch", self._generation(name)) != self._generation(name)

    def _upload(self, body):
        name, kind = self.query["name"], self.query["uploadType"]
        if kind == "resumable" and "upload_id" not in self.query:
            session = urlencode(self.query | {"upload_id": 1})
            return 200, b"", {"Location": f"http://{self.server.address}/upload/storage/v1/b/{NAME}/o?{session}"}
        assert kind == "media" or re.fullmatch(r"bytes (0-\d+|\*)/\d+", self.headers["Content-Range"]), "one piece only"
        if self._is_refused(name):
            return 412, None, {}
        metadata = self.server.put(name, body)
        self.server.after_upload(name)
        return 200, metadata, {}

    def _move(self, name, new_name):
        if name not in self.server.objects:
            return 404, None, {}
        return 200, self.server.put(new_name, self.server.objects.pop(name)[0]), {}

    def _object(self, name):
        if name not in self.server.objects:
            return 404, None, {}
        if self._is_refused(name):
            return 412, None, {}
        if self.command == "DELETE":
            del self.server.objects[name]
            return 204, b"", {}
        if self.query.get("ifGenerationNotMatch") == self._generation(name):
            return 304, b"", {}
        data, metadata = self.server.objects[name]
        headers = {"x-goog-generation": metadata["generation"]}
        if self.query.get("alt") != "media":
            return 200, metadata, headers
        if not (wanted := re.fullmatch(r"bytes=(\d*)-(\d*)", self.headers.get("Range", ""))):
            return 200, data, headers
        start = int(wanted[1]) if wanted[1] else max(len(data) - int(wanted[2]), 0)
        part = data[start : int(wanted[2]) + 1 if wanted[1] and wanted[2] else None]
        headers["Content-Range"] = f"bytes {start}-{start + len(part) - 1}/{len(data)}"
        return (206, part, headers) if part else (416, None, {})

    def _list(self):
        prefix, start, end = (self.query.get(key, "") for key in ("prefix", "startOffset", "endOffset"))
        items, folders = [], set()
        for name, (_, metadata) in sorted(self.server.objects.items()):
            if name.startswith(prefix) and name >= start and not (end and name >= end):
                head, slash, _ = name.removeprefix(prefix).partition("/")
                if slash and self.query.get("delimiter"):
                    folders.add(f"{prefix}{head}/")
                else:
                    items.append(metadata)
        return {"kind": "storage#objects", "items": items, "prefixes": sorted(folders)}

    def log_message(self, *_):
        pass
