"""Reading at a URL, from servers that fail in different ways."""

import random
import threading
import traceback

import fsspec
import pytest

from drivetrain import InputError
from drivetrain.activity import phase
from drivetrain.remote import blocks, path, retries
from drivetrain.remote.path import RemotePath
from drivetrain.remote.retries import MIRRORING, AccessDenied, RemoteError, attempt, is_awaited

CONTENT = random.Random(0).randbytes(1000)


@pytest.fixture
def file(web, monkeypatch):
    for module in (blocks, path):
        monkeypatch.setattr(module, "BLOCK", 256)
    (web.folder / "file").write_bytes(CONTENT)
    return RemotePath.of(f"{web.url}/file")


@pytest.mark.parametrize("ranges", [True, False])
def test_seeks_and_reads_give_the_file_s_bytes(web, file, ranges):
    web.ranges, rng = ranges, random.Random(1)
    assert file.serves_ranges() == ranges
    with file.open("rb") as opened:
        for start, length in ((rng.randrange(1100), rng.randrange(600)) for _ in range(30)):
            opened.seek(start)
            assert opened.read(length) == CONTENT[start : start + length]


@pytest.mark.parametrize("seed", range(3))
def test_failures_that_pass_change_nothing(web, file, seed):
    web.failures = random.Random(seed).choices([None, None, None, 500, 503, 429, "drop", "cut"], k=25)
    assert file.read_bytes() == CONTENT


def test_a_server_that_stays_down_is_given_up_and_is_no_missing_file(web, file, monkeypatch):
    monkeypatch.setattr(retries, "FIRST_PATIENCE", 0.02)
    web.failures = [503] * 1000
    with pytest.raises(RemoteError, match=r"cannot read http://127\S+/file, after trying for 0.02 s: 503"):
        file.exists()


def test_a_lasting_failure_is_not_tried_again_and_shows_no_credentials(web, file):
    assert not (file.parent / "absent").exists()
    web.allows, web.requests = lambda authorization, query: False, []
    secret = "".join(["hid", "den"])
    with pytest.raises(AccessDenied, match="check the credentials") as refusal:
        RemotePath.of(f"http://me:{secret}@{web.host}/file?sig={secret}2").read_bytes()
    assert [method for method, *_ in web.requests] == ["HEAD", "GET"]
    assert secret not in "".join(traceback.format_exception(refusal.value)) and not refusal.value.__context__


def test_a_file_that_is_replaced_while_it_is_read_is_refused(web, file):
    with file.open("rb") as opened, pytest.raises(RemoteError, match="has changed while it was being read"):
        (web.folder / "file").write_bytes(CONTENT[::-1])
        opened.read()


@pytest.mark.parametrize("versions", [True, False])
def test_a_stamp_changes_with_the_content_and_not_with_the_password(web, file, versions):
    web.versions = versions
    before = file.stamp()
    assert RemotePath.of(f"http://me:hidden@{web.host}/file").stamp() == before
    (web.folder / "file").write_bytes(CONTENT[::-1])
    assert file.stamp() != before


def test_names_that_look_like_patterns_are_only_names(memory):
    fsspec.filesystem("memory").pipe({f"{memory}/{name}/file": b"x" for name in ("a*", "ab")})
    (RemotePath.of(memory) / "a*").remove_tree()
    assert [each.name for each in RemotePath.of(memory).iterdir()] == ["ab"]


@pytest.mark.parametrize(
    ("url", "message"),
    [("nosuch://a/b", "fsspec knows no protocol nosuch"), ("zip://a::memory://b.zip", "it is a chain of URLs")],
)
def test_a_url_that_cannot_be_used_says_why(url, message):
    with pytest.raises(InputError, match=message):
        RemotePath.of(url).exists()


def test_only_a_request_that_training_waits_for_excuses_it_from_the_watchdog(memory):
    url, seen = RemotePath.of(memory).url, []

    def upload():
        thread = threading.Thread(target=lambda: seen.append(attempt(url, "write", is_awaited)), name=MIRRORING)
        thread.start()
        thread.join()

    upload()
    with phase(MIRRORING):
        upload()
    assert seen == [False, True] and attempt(url, "read", is_awaited) and not is_awaited()
