"""Rows and text at a URL are read as those on a disk are."""

import gzip

import PIL.Image
import pyarrow.parquet
import pytest

import drivetrain
from drivetrain import InputError
from drivetrain.data.images.image import read_image
from drivetrain.remote.path import RemotePath
from tests.support import corpora, tiny
from tests.support.stores import put


@pytest.fixture
def rows(web):
    """A dataset's folder, with a card, files of three kinds, a held-out split and a run folder."""
    folder, rows = web.folder, tiny.chat_rows(12)
    (folder / "part" / "run").mkdir(parents=True)
    (folder / "README.md").write_text("---\nlicense: mit\n---\n")
    (folder / "part" / "run" / "config.json").write_text('{"format_version": 1}')
    tiny.write_jsonl(folder / "train.jsonl", rows[:3])
    tiny.write_jsonl(folder / "test.jsonl", rows[3:6])
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows[6:9]), folder / "part" / "train-0.parquet", 2)
    packed = tiny.write_jsonl(folder / "part-train.jsonl.gz", rows[9:])
    packed.write_bytes(gzip.compress(packed.read_bytes()))
    return folder


def examples(config, source, recipe="sft"):
    return drivetrain.inspect(recipe, config, {"data.train": source, "data.shuffle": False}, count=9)


def test_a_folder_gives_the_same_examples_in_the_same_order(config, rows, memory):
    expected = examples(config, rows)
    assert len({str(each) for each in expected}) == 9
    assert examples(config, put(rows, memory) + "/") == examples(config, rows.as_uri()) == expected


@pytest.mark.parametrize("name", ["part/train-0.parquet", "part-train.jsonl.gz"])
def test_a_file_on_the_web_is_read_with_its_credentials(config, rows, web, name):
    web.allows = lambda authorization, query: authorization == "Basic bWU6aGlkZGVu" and query == "sig=1"
    assert examples(config, f"http://me:hidden@{web.host}/{name}?sig=1") == examples(config, rows / name)


def test_remote_text_is_tokenised_once(config, web, tmp_path):
    file = corpora.text_file(web.folder / "text.jsonl", 30)
    config |= {"data.cache": tmp_path / "cache", "data.max_length": 8}
    assert examples(config, f"{web.url}/text.jsonl", "pretrain") == examples(config, file, "pretrain")
    web.requests.clear()
    examples(config, f"{web.url}/text.jsonl", "pretrain")
    assert {method for method, *_ in web.requests} == {"HEAD"}


def test_bad_remote_rows_are_named_without_credentials(config, web):
    (web.folder / "bad.jsonl").write_text("{")
    for name, message in (("bad.jsonl", r"http://127\S+/bad.jsonl:1"), ("absent.jsonl", "does not exist")):
        with pytest.raises(InputError, match=message) as refusal:
            examples(config, f"http://me:hidden@{web.host}/{name}?sig=hidden")
        assert "hidden" not in str(refusal.value)


def test_a_remote_row_s_image_is_beside_it_and_never_a_local_file(tmp_path, memory):
    PIL.Image.new("RGB", (3, 2), "red").save(local := tmp_path / "red.png")
    folder = RemotePath.of(put(tmp_path, f"{memory}/images")).parent
    assert read_image("images/red.png", folder, False) == read_image(str(local), tmp_path, False)
    with pytest.raises(InputError, match="does not exist"):
        read_image(str(local), folder, False)
