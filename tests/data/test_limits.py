"""Input at a limit is read, and input beyond it is refused before it takes much time or memory."""

import gzip
import json
import pickle
import struct
import time
import tracemalloc
from contextlib import contextmanager

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import drivetrain
from drivetrain import InputError
from drivetrain.checkpoints.megatron.pickles import read_pickle
from drivetrain.config import limits
from drivetrain.config.corpus import CorpusConfig
from drivetrain.config.loading import flag_value, load_config
from drivetrain.data.corpus.cache import Cache
from drivetrain.data.corpus.documents import read_chunks
from drivetrain.data.corpus.indexed import IndexedDataset
from drivetrain.data.corpus.listing import with_listed
from drivetrain.data.readers import files
from drivetrain.recipes.sft.config import SftConfig
from drivetrain.storage import open_tensors, read_json
from tests.support import corpora, tiny

RECORD = 2**18  # in place of the real limit, for speed
BASE = {"model.source": "m", "data.train": "d"}


@pytest.fixture
def small_records(monkeypatch):
    monkeypatch.setattr(limits, "MAX_RECORD", RECORD)
    monkeypatch.setattr(files, "_PART", RECORD // 64)


@contextmanager
def refused(message, mib=8):
    began = time.process_time()
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match=message) as caught:
            yield
        assert tracemalloc.get_traced_memory()[1] < mib * 2**20
    finally:
        tracemalloc.stop()
    assert time.process_time() - began < 3 and len(str(caught.value)) < 2000


def nested(depth):
    return "[" * depth + "]" * depth


@pytest.mark.parametrize(
    ("name", "start", "filler", "message"),
    [
        ("a.jsonl", '{"a": 1}\n{"a": "', "x", r"gz:2: a line may have at most 262,144"),
        ("a.json", '[{"a": 1},\n{"a": "', "x", r"gz:2: a row may have at most 262,144"),
        ("a.json", '{"data": [', '{"a": "the cat sat on the mat"},\n', "must not be inside an object"),
        ("a.json", '[{"a": 1} {"a": 2}', " ", "gz:1: not valid JSON at column 11"),
        ("a.csv", 'a,b\n1,"', "an open quote\n", r"gz:2: a row may have at most 262,144 characters"),
        ("a.csv", "a,b\n", '"one cell\nof many",', r"gz:2: a row may have at most 262,144 characters"),
        ("a.tsv", "a\tb\n", "\t" * 200_000 + "\n", r"gz:2: a row may have at most 65,536 cells"),
        ("a.txt", "", "ACGTACGTACGTACGTACGT\n", "without a space after a word"),
    ],
    ids=lambda value: value[:12],
)
def test_a_small_file_that_expands_without_end(tmp_path, small_records, name, start, filler, message):
    member = gzip.compress((filler * (2**20 // len(filler))).encode())
    (path := tmp_path / f"{name}.gz").write_bytes(gzip.compress(start.encode()) + member * 1024)
    with refused(message):
        list(read_chunks(path, "", "paragraph") if name == "a.txt" else files.read_rows(path))


def test_the_limit_is_for_a_row_and_not_for_the_file(tmp_path, small_records):
    rows = [{"a": "x" * (RECORD - len('{"a": ""}'))}] * 3
    (tmp_path / "a.json").write_text(json.dumps(rows))
    assert [row for _, row in files.read_rows(tmp_path / "a.json")] == rows
    (tmp_path / "a.json").write_text(json.dumps([*rows, {"ab": rows[0]["a"]}]))
    with refused("a row may have at most"):
        list(files.read_rows(tmp_path / "a.json"))


def test_a_line_of_stray_returns(tmp_path, small_records):
    (tmp_path / "a.txt").write_bytes(b"one\n" + b"the cat sat on the mat\r" * RECORD)
    with refused(r"a\.txt:2: a line may have at most"):
        list(files.read_lines(tmp_path / "a.txt"))


def test_a_long_paragraph_comes_in_pieces(tmp_path, small_records):
    (tmp_path / "a.txt").write_text((long := "the cat sat on the mat\n" * 50_000) + "\nend\n")
    *parts, last = read_chunks(tmp_path / "a.txt", "", "paragraph")
    assert ("".join(part.text for part in parts), last.text) == (long[:-1], "end")
    assert max(len(part.text) for part in parts) < RECORD


@pytest.mark.parametrize(("others", "place"), [(0, "from row 1"), (20, "row 21")])
def test_a_parquet_row(tmp_path, small_records, others, place):
    pq.write_table(pa.table({"a": ["x"] * others + ["x" * 2 * RECORD]}), tmp_path / "a.parquet")
    with refused(f"parquet, {place}: a row may have at most 262,144 bytes"):
        list(files.read_rows(tmp_path / "a.parquet"))


def test_a_header(tmp_path):
    (path := tmp_path / "a.csv").write_text("a" + "," * (2**16 - 1) + "\n1\n")
    assert [row for _, row in files.read_rows(path)] == [{"a": "1"}]
    for header, message in (("a" + "," * 2**16, "65,536 cells"), ("a" * (2**20 + 1), "header may have at most")):
        path.write_text(header)
        with refused(message):
            list(files.read_rows(path))


def test_an_example_s_text(config, monkeypatch):
    monkeypatch.setattr(limits, "MAX_TOKENISED", 1000)
    tiny.write_jsonl(config["data.train"], [{"text": "a" * 1000}, {"text": "a" * 1001}])
    with pytest.raises(InputError, match="jsonl:2: the text has 1,001 characters, and the limit is 1,000"):
        drivetrain.inspect("sft", config)


@pytest.mark.parametrize("depth", [64, 600, 100_000])
@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv"])
def test_a_row_s_depth(config, tmp_path, name, depth):
    row = f'{{"prompt": "a", "completion": "b", "tools": {nested(depth)}}}'
    (tmp_path / name).write_text(f"prompt,completion,tools\na,b,{nested(depth + 1)}" if name == "a.csv" else row)
    with pytest.raises(InputError, match=r"nested too deeply; the limit is 64"):
        drivetrain.inspect("sft", config, {"data.train": tmp_path / name})


def test_the_deepest_row_reaches_a_reward_function(online_config):
    def reward(completions, deep):
        seen.extend(deep)
        return list(range(len(completions)))

    seen, deep = [], json.loads(nested(63))
    tiny.write_jsonl(online_config["data.train"], [{"prompt": "the cat", "tools": [{"a": deep[0][0]}], "deep": deep}])
    drivetrain.online(online_config, {"reward.function": reward, "model.chat_template": "chatml"})
    assert seen == [deep] * 3


@pytest.mark.parametrize(
    "line",
    [f"a = {nested(70)}", f"a = {nested(100_000)}", "a" + ".a" * 100_000 + " = 1", "[a" + ' . "a"' * 100_000 + "]"],
    ids=["arrays", "more arrays", "key", "table"],
)
def test_a_config_s_depth(tmp_path, line):
    (tmp_path / "a.toml").write_text(f"[model.template_args]\n{line}")
    with refused(r"a\.toml: a setting is nested too deeply", mib=24):
        load_config(SftConfig, BASE, tmp_path / "a.toml")


def test_a_flag_s_depth():
    def load(key, text):
        return load_config(SftConfig, BASE, {key: flag_value(SftConfig, key, text)})

    assert load("model.template_args.a", nested(60)).model.template_args == {"a": json.loads(nested(60))}
    for key, text in (("model.template_args.a", nested(200)), ("model.template_args" + ".a" * 5000, "1")):
        with refused("nested too deeply"):
            load(key, text)
    for text in (nested(50_000), "{a" + ".a" * 50_000 + " = 1}"):
        with refused("optim.lr: input should be a valid number"):
            load("optim.lr", text)


def test_only_the_first_problems_are_explained():
    with refused("and 980 more"):
        load_config(SftConfig, BASE, {f"key{number}": 1 for number in range(1000)})


def test_files_that_are_read_whole(model, tmp_path):
    with (path := tmp_path / "a.json").open("wb") as file:
        file.write(b" " * (limits.MAX_CONFIG + 2**16))
        file.truncate(2**30)
    with refused("more than 134,217,728 bytes"):
        read_json(path)
    with refused("more than 8,388,608 characters", mib=32):
        load_config(SftConfig, path)
    with refused("more than 8,388,608 characters", mib=32):
        with_listed(CorpusConfig(blend=str(path)))
    path.write_text(f'{{"a": {nested(64)}}}')
    with refused("nested too deeply"):
        read_json(path)


def test_a_manifest_may_be_larger_than_a_config(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_JSON", 2)
    (tmp_path / "manifest.json").write_text('{"step": 1}')
    assert read_json(tmp_path / "manifest.json") == {"step": 1}


def test_binary_headers_are_not_believed(tmp_path):
    with (path := tmp_path / "a.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", 100_000_001) + b"{")
        file.truncate(2**28)
    with refused("header too large"), open_tensors(path):
        pass
    prefix = corpora.write(tmp_path / "c", [[1]])
    (tmp_path / "c.idx").write_bytes(b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8, 2**60, 2**60))
    with refused("its header promises"):
        IndexedDataset(prefix, Cache(tmp_path))
    for claim in (
        pickle.NONE + pickle.LONG_BINPUT + struct.pack("<I", 2**24),
        pickle.BYTEARRAY8 + struct.pack("<Q", 2**28),
    ):
        path.write_bytes(claim + pickle.STOP)
        with refused("damaged"):
            read_pickle(path)
