"""A URL's credentials stay out of its text."""

import copy
import pickle
from urllib.parse import quote

import pytest
from hypothesis import given
from hypothesis import strategies as st

from drivetrain import InputError
from drivetrain.config.loading import load_config
from drivetrain.recipes.sft.config import SftConfig
from drivetrain.remote.path import RemotePath
from drivetrain.remote.urls import Url, UrlParts

BASE = {"model.source": "model", "data.train": "rows.jsonl"}


@pytest.mark.parametrize(
    ("given", "public"),
    [
        ("s3://bucket/a@b/c.bin", "s3://bucket/a@b/c.bin"),
        ("s3://KEY:123/se+cr?et@bucket/key", "s3://bucket/key"),
        ("s3://bucket/key?secret=hidden&anon=false", "s3://bucket/key"),
        ("https://me:p@ss@host:8080/a.csv?sig=x@y", "https://host:8080/a.csv"),
        ("https://me:pa/ss#1@host/a.csv#token=hidden", "https://host/a.csv"),
        ("https://token@host/a.csv", "https://host/a.csv"),
        ("https://host:8080/a@b", "https://host:8080/a@b"),
        ("http://[::1]:80/a@b", "http://[::1]:80/a@b"),
        ("hf://datasets/me/rows@main/a.csv", "hf://datasets/me/rows@main/a.csv"),
        ("abfs://box@account.example/a?sas_token=hidden", "abfs://box@account.example/a"),
        ("zip://a.csv::s3://KEY:secret@bucket/b.zip", "zip://a.csv::s3://bucket/b.zip"),
        ("simplecache::s3://KEY:secret@bucket/b", "simplecache::s3://bucket/b"),
    ],
)
def test_a_url_reads_as_if_it_had_no_credentials(given, public):
    url = Url(given)
    for same in (url, pickle.loads(pickle.dumps(url)), copy.deepcopy(url), Url(url)):
        assert (same, repr(same), same.with_credentials) == (public, repr(public), given)


@given(st.text("abc/+=?#%:&!", max_size=8), st.sampled_from(["s3", "https", "sftp"]))
def test_no_spelling_of_a_secret_survives_in_a_library_s_message(tail, scheme):
    secret = f"hidden{tail}"
    for url in (f"{scheme}://me:{secret}@host/file", f"{scheme}://host/file?token={quote(secret, safe='')}"):
        parts = UrlParts.of(url)
        assert str(parts) == f"{scheme}://host/file" and "hidden" not in repr(RemotePath.of(url))
        assert "hidden" not in parts.scrub(f"failed: url='{url}', {secret} or {quote(secret)} is wrong")


def test_a_config_keeps_credentials_for_use_and_never_shows_them():
    def config(secret):
        urls = {"data.train": [{"path": f"https://host/a.csv?sig={secret}"}], "run.mirror": f"s3://K:{secret}@b/run"}
        return load_config(SftConfig, BASE, urls)

    first = config("sesame")
    assert first == config("rotated")
    assert "sesame" not in f"{first!r} {first.model_dump()} {first.model_dump(mode='json')} {first.model_dump_json()}"
    for same in (pickle.loads(pickle.dumps(first)), load_config(SftConfig, first.model_dump(exclude_unset=True))):
        assert same.run.mirror.with_credentials == "s3://K:sesame@b/run"
        assert same.data.train[0].path.with_credentials.endswith("sesame")


def test_a_config_s_errors_show_no_credentials(tmp_path):
    url = f"s3://KEY:{'hidden' * 20}@bucket/run"
    (file := tmp_path / "bad.toml").write_text(f"run.mirror = {url}\n")
    for layer in (file, {"run.mirror": [url]}, {"run": url}, {"run.keep": url}, {"run.dir": url}):
        with pytest.raises(InputError) as refusal:
            load_config(SftConfig, BASE, layer)
        assert "hidden" not in str(refusal.value)
