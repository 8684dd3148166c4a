"""A stand-in for the Hugging Face hub, on loopback."""

import hashlib
import json
import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlparse

import huggingface_hub
import pytest

COMMIT = "a" * 40


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        if "org/gated" in self.path:
            self.send_response(401)
            self.send_header("X-Error-Code", "GatedRepo")
            return self.end_headers()
        parts = [
            part for part in unquote(urlparse(self.path).path).split("/") if part not in ("", "datasets", "models")
        ]
        api = parts[0] == "api"
        commit = COMMIT if COMMIT in parts else self.server.main
        repo = "/".join(parts[api : api + 2])
        files, body = self.server.repos.get(repo if commit == COMMIT else f"{repo}@{commit}"), None
        if files is not None and api and "tree" in parts:
            listing = [
                {"type": "file", "path": n, "size": len(b), "oid": hashlib.sha1(b).hexdigest()}
                for n, b in files.items()
            ]
            body = json.dumps(listing).encode()
        elif files is not None and api:
            body = json.dumps(
                {"id": "x/y", "sha": commit, "siblings": [{"rfilename": name} for name in files]}
            ).encode()
        elif files is not None:
            body = files.get(name := "/".join(parts[4:]))
            self.server.fetched.add(name)
        self.send_response(404 if body is None else 200)
        if body is None and files is not None:
            self.send_header("X-Error-Code", "EntryNotFound")
        body = body or b""
        for header in {
            "X-Repo-Commit": commit,
            "ETag": hashlib.sha1(body).hexdigest(),
            "Content-Length": len(body),
        }.items():
            self.send_header(*header)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.repos, server.fetched, server.main = {}, set(), COMMIT
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        local = {"endpoint": f"http://127.0.0.1:{server.server_port}", "cache_dir": tmp_path / "cache", "token": False}
        for client in ("snapshot_download", "hf_hub_download"):
            monkeypatch.setattr(huggingface_hub, client, partial(getattr(huggingface_hub, client), **local))
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        yield server
        server.shutdown()
