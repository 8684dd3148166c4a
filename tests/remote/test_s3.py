"""Corpora and mirrors on a real S3 server, which also goes down and comes back."""

import subprocess
import sys
import time
from urllib.parse import quote

import pyarrow.parquet
import pytest

import drivetrain
from drivetrain import InputError
from drivetrain.remote.path import RemotePath
from tests.data.corpus.test_samples import GOLDEN
from tests.remote.test_corpora import assert_golden
from tests.support import corpora, tiny
from tests.support.faults import incidents
from tests.support.ranks import wait_until
from tests.support.stores import KEY, ROTATED, SECRET, put, s3_server

pytestmark = [pytest.mark.cluster, pytest.mark.slow]

TIMEOUT = 15


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with s3_server(tmp_path_factory.mktemp("s3")) as running:
        yield running


@pytest.fixture(scope="module")
def bucket(server):
    return server.bucket()


@pytest.mark.parametrize("name", GOLDEN)
def test_a_corpus_on_s3_has_megatrons_own_samples(base, megatron, server, bucket, name):
    assert_golden(base, megatron, put(megatron, f"{bucket}/{name}", **server.options), name)


def test_a_folder_of_parquet_files_is_read_as_on_a_disk(config, server, bucket, tmp_path):
    (folder := tmp_path / "rows" / "data").mkdir(parents=True)
    for seed, name in enumerate(("train-00000-of-00002", "train-00001-of-00002", "test-00000-of-00001")):
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(tiny.chat_rows(5, seed)), folder / f"{name}.parquet")
    url = put(folder.parent, f"{bucket}/rows", **server.options)
    local, remote = (drivetrain.inspect("sft", config, {"data.train": each}, count=10) for each in (folder.parent, url))
    assert remote == local


def test_a_large_file_goes_up_in_parts_and_comes_back(bucket, tmp_path):
    (file := tmp_path / "large").write_bytes(content := bytes(range(251)) * 2**19)
    (remote := RemotePath.of(f"{bucket}/large")).upload(file)
    remote.download(tmp_path / "back")
    assert (tmp_path / "back").read_bytes() == content == remote.read_bytes()


def test_lasting_errors_have_one_message(config, bucket):
    name = bucket.removeprefix("s3://")
    refusals = [
        ({"data.train": f"s3://{KEY}:wrong-secret@{name}/ready.jsonl"}, "check the credentials"),
        ({"data.train": f"{bucket}/absent.jsonl"}, "absent.jsonl does not exist"),
        ({"run.mirror": f"s3://{KEY}:wrong-secret@{name}/run"}, "run.mirror: cannot read .*check the credentials"),
        ({"run.mirror": bucket}, "run.mirror holds other files"),
    ]
    for settings, message in refusals:
        with pytest.raises(InputError, match=message) as refusal:
            drivetrain.sft(config, settings)
        assert KEY not in str(refusal.value) and "wrong-secret" not in str(refusal.value)
    assert not config["run.dir"].exists()


def test_a_run_survives_the_server_s_restart_and_resumes_on_an_empty_disk(base, server, bucket, tmp_path):
    (folder := tmp_path / "corpus").mkdir()
    corpora.write(folder / "web", corpora.documents(300))
    name = put(folder, f"{bucket}/corpus", **server.options).removeprefix("s3://").removesuffix("/corpus")
    config = base | {"train.steps": 24, "train.batch_size": 4, "parallel.workers": 2, "train.precision": "fp32"}
    config |= {"run.save_every": 3, "run.timeout": TIMEOUT, "run.max_restarts": 0, "train.device": "cpu"}
    whole = drivetrain.pretrain(config, {"data.train": folder / "web", "run.dir": tmp_path / "whole", "run.timeout": 0})

    def start(host, user, more):
        own = {"run.dir": tmp_path / host / "run", "data.cache": tmp_path / host / "cache"}
        urls = {"data.train": f"s3://{user}@{name}/corpus/web", "run.mirror": f"s3://{user}@{name}/mirror"}
        words = tiny.words("pretrain", config | own | urls | more)
        with (tmp_path / f"{host}.log").open("w") as log:
            return subprocess.Popen([sys.executable, "-m", "drivetrain", *words], stdout=log, stderr=log)

    first = start("first", f"{KEY}:{SECRET}", {"run.stop_at": 20})
    try:
        wait_until((tmp_path / "first" / "run" / "checkpoints" / "step-000003").exists)
        server.kill()
        time.sleep(2 * TIMEOUT)
        assert first.poll() is None
        server.start()
        assert first.wait(400) == 0
    finally:
        first.kill()
    assert start("second", ":".join(ROTATED), {}).wait(400) == 0

    said, run = "".join((tmp_path / f"{host}.log").read_text() for host in ("first", "second")), tmp_path / "second/run"
    assert "Trying again" in said and "resuming after step 20" in said and not incidents(run)
    tiny.assert_identical(tiny.stored_weights(run / "model"), tiny.stored_weights(whole.model))
    mirror = RemotePath.of(f"{bucket}/mirror")
    kept = [each.name for each in (mirror / "checkpoints").iterdir() if list(each.iterdir())]
    assert sorted(kept) == ["step-000021", "step-000024"]
    assert (mirror / "model/model.safetensors").read_bytes() == (run / "model/model.safetensors").read_bytes()
    written = said.encode() + b"".join(file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())
    assert not [secret for secret in (KEY, SECRET, quote(SECRET), *ROTATED) if secret.encode() in written]
