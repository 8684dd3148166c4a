"""Places for remote files: fsspec's memory, a web server in a thread, and a real S3 server."""

import http.server
import json
import re
import shutil
import subprocess
import threading
import uuid
from contextlib import contextmanager, suppress

import fsspec
import pytest

from drivetrain.remote import retries
from tests.support.ranks import wait_until

KEY, SECRET = "AKIATESTKEY", "very/secret+value"
ROTATED = "AKIAOTHERKEY", "another-secret"


@pytest.fixture
def memory():
    """The URL of an empty folder in this process's memory."""
    yield (url := f"memory://{uuid.uuid4().hex}")
    with suppress(FileNotFoundError):
        fsspec.filesystem("memory").rm(url, recursive=True)


@pytest.fixture
def short_pauses(monkeypatch):
    monkeypatch.setattr(retries, "_FIRST_PAUSE", 0.001)
    monkeypatch.setattr(retries, "_warned", {})


def put(folder, url, **options):
    """Copies a folder's files to a URL."""
    system, root = fsspec.url_to_fs(url, **options)
    for file in filter(lambda path: path.is_file(), folder.rglob("*")):
        system.pipe_file(f"{root}/{file.relative_to(folder).as_posix()}", file.read_bytes())
    return url


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        server, (name, _, query) = self.server, self.path.partition("?")
        server.requests.append((self.command, name, self.headers.get("Range")))
        failure = server.failures.pop(0) if server.failures else None
        if failure == "drop":
            return self.connection.close()
        if isinstance(failure, int) or not server.allows(self.headers.get("Authorization"), query):
            return self.send_error(failure or 403)
        if not (file := server.folder / name[1:]).is_file():
            return self.send_error(404)
        content, wanted = file.read_bytes(), re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        is_partial = wanted and server.ranges
        content = content[int(wanted[1]) : int(wanted[2]) + 1] if is_partial else content
        self.send_response(206 if is_partial else 200)
        self.send_header("Content-Length", len(content))
        if server.versions:
            self.send_header("ETag", file.stat().st_mtime_ns)
        self.end_headers()
        if self.command == "GET":
            with suppress(ConnectionError):
                self.wfile.write(content[: len(content) // 2] if failure == "cut" else content)

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


@pytest.fixture
def web(tmp_path, monkeypatch, short_pauses):
    """A server of the files in its `folder`. Each of its `failures` spoils a request: a status, `drop` or `cut`."""
    pytest.importorskip("aiohttp")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.folder, server.requests, server.failures = tmp_path / "served", [], []
        server.ranges, server.versions, server.allows = True, True, lambda authorization, query: True
        server.host = f"127.0.0.1:{server.server_port}"
        server.url = f"http://{server.host}"
        server.folder.mkdir()
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


class S3Server:
    """SeaweedFS. It takes a dozen ports, so its tests are marked `cluster`."""

    endpoint = "http://127.0.0.1:8333"

    def __init__(self, folder):
        self.folder, self.process = folder, None
        credentials = [{"accessKey": key, "secretKey": secret} for key, secret in ((KEY, SECRET), ROTATED)]
        user = {"name": "test", "credentials": credentials, "actions": ["Admin", "Read", "Write", "List"]}
        (folder / "s3.json").write_text(json.dumps({"identities": [user]}))
        self.options = {"key": KEY, "secret": SECRET, "endpoint_url": self.endpoint, "use_listings_cache": False}

    def start(self):
        flags = ["-ip=127.0.0.1", "-master.telemetry=false", "-master.volumeSizeLimitMB=64", "-volume.max=100"]
        flags += ["-volume.minFreeSpace=0", "-s3", f"-s3.config={self.folder / 's3.json'}", f"-dir={self.folder}"]
        with (self.folder / "log").open("a") as log:
            self.process = subprocess.Popen(["weed", "server", *flags], stdout=log, stderr=log, cwd=self.folder)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def bucket(self):
        """The URL of a new bucket, once the server can store a file in it."""
        system, name = fsspec.filesystem("s3", **self.options), f"bucket-{uuid.uuid4().hex[:8]}"

        def is_ready():
            with suppress(Exception):
                system.makedirs(name, exist_ok=True)
                system.pipe_file(f"{name}/ready", b"ready")
                return True

        wait_until(is_ready)
        return f"s3://{name}"


@contextmanager
def s3_server(folder):
    pytest.importorskip("s3fs")
    if not shutil.which("weed"):
        pytest.skip("SeaweedFS's weed is not on PATH; conda-forge has it as seaweedfs")
    server = S3Server(folder)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("AWS_ENDPOINT_URL", server.endpoint)
        patch.setenv("AWS_ACCESS_KEY_ID", KEY)
        patch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
        patch.setenv("no_proxy", "127.0.0.1")
        server.start()
        try:
            yield server
        finally:
            server.kill()
