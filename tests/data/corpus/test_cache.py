"""The cache's entries, when hosts do not see each other's locks."""

from contextlib import nullcontext

import pytest

from drivetrain.data.corpus import cache
from drivetrain.data.corpus.cache import Cache


def contents(folder):
    return {path.name: path.read_text() for path in folder.iterdir()}


@pytest.mark.parametrize("recreates", [False, True])
def test_hosts_that_build_at_once_use_one_whole_entry(tmp_path, monkeypatch, recreates):
    monkeypatch.setattr(cache, "FileLock", nullcontext)

    def quick(folder):
        (folder / "one").write_text("quick")
        (folder / "two").write_text("quick")

    def slow(folder):
        (folder / "one").write_text("slow")
        assert contents(Cache(tmp_path).folder("entry", 1, quick)) == {"one": "quick", "two": "quick"}
        if recreates:
            folder.mkdir(exist_ok=True)
        (folder / "two").write_text("slow")

    entry = Cache(tmp_path).folder("entry", 1, slow)
    assert contents(entry) == {"one": "quick", "two": "quick"}
    assert list(tmp_path.iterdir()) == [entry]


def test_a_host_that_fails_leaves_another_s_work_alone(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "FileLock", nullcontext)

    def steady(folder):
        (folder / "one").write_text("steady")
        with pytest.raises(ZeroDivisionError):
            Cache(tmp_path).folder("entry", 1, lambda folder: 1 / 0)
        (folder / "two").write_text("steady")

    assert contents(Cache(tmp_path).folder("entry", 1, steady)) == {"one": "steady", "two": "steady"}


def test_tokenised_text_is_kept_from_other_users_who_then_make_their_own(tmp_path, monkeypatch):
    modes = []

    def fill(folder):
        modes.append(folder.stat().st_mode & 0o777)

    earlier = Cache(tmp_path).folder("text", "released", lambda folder: None)
    assert Cache(tmp_path).private_folder("text", "released", fill) == earlier
    ours = Cache(tmp_path).private_folder("text", "new", fill)
    monkeypatch.setattr(cache.os, "access", lambda path, mode: path != ours)
    theirs = Cache(tmp_path).private_folder("text", "new", fill)
    assert theirs != ours and modes == [0o700] * 2
    assert {each.stat().st_mode & 0o777 for each in (earlier, ours, theirs)} == {0o700}
