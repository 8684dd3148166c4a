"""Data waits on disk, so the memory that a run needs hardly depends on how much there is."""

import gc
import hashlib
import json
import resource
import tempfile
import tracemalloc
from datetime import UTC, datetime
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import drivetrain
from drivetrain.checkpoints.source import ModelSource
from drivetrain.config.loading import load_config
from drivetrain.data import spool
from drivetrain.data.readers import files
from drivetrain.recipes.online import train as online
from drivetrain.recipes.registry import RECIPES
from drivetrain.recipes.selfplay import train as selfplay
from drivetrain.recipes.selfplay.translation.prompts import TranslationRequest
from drivetrain.recipes.sft import train as sft
from tests.support import tiny


@pytest.fixture(autouse=True)
def always_on_disk(monkeypatch):
    monkeypatch.setattr(spool, "IN_MEMORY", 1)


def write_texts(folder, lines):
    folder.mkdir(exist_ok=True)
    for code in ("de", "en", "fr"):
        (folder / f"{code}.txt").write_text("\n".join(lines), "utf-8")
    return folder


@pytest.mark.parametrize("recipe", [sft, online, selfplay], ids=lambda module: module.__name__)
def test_more_rows_take_only_a_few_bytes_each(recipe, model, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_PART", 2**12)
    row = {"prompt": "the cat", "completion": "runs", "note": "x" * 1000}
    kind, sources = RECIPES[recipe.__name__.split(".")[2]].config, []

    def memory(count):
        settings = {"model.source": model, "data.raw": True, "data.train": tmp_path / "a.json", "data.split": "8,1,1"}
        (tmp_path / "a.json").write_text(json.dumps([row] * count))
        if recipe is selfplay:
            folder = write_texts(tmp_path / "texts", ["the red cat runs"] * (count // 3))
            settings = {"model.source": model, "data.raw": True, "data.train": folder, "cold.data": folder}
            settings |= {"cold.directions": "de-en", "selfplay.sentences": 2}
        config = load_config(kind, settings, {"reward.function": "exact_answer"} if recipe is online else {})
        sources[:] = sources or [ModelSource(config.model)]
        tracemalloc.start()
        try:
            feed = recipe.read(config, sources[0])
            assert feed.batch(1) and feed.fingerprint()
            gc.collect()  # it also empties the lists of freed objects, which count as memory in use
            return tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()

    memory(30)
    (kept, _), (more, peak) = memory(300), memory(900)
    assert more - kept < 600 * 100
    assert peak < (tmp_path / "a.json").stat().st_size  # nor was the file ever held whole


def test_the_fingerprint_of_sentences_is_that_of_saved_runs(model, tmp_path):
    lines = ["it's", 'a "b"', "é\\🙂"]
    config = load_config(
        RECIPES["selfplay"].config, {"model.source": model, "data.train": write_texts(tmp_path, lines)}
    )
    feed = selfplay.read(config, source := ModelSource(config.model))
    first = source.renderer.prompt(feed.wording.start(TranslationRequest("?", feed.directions[0])))
    parts = dict.fromkeys(("deu_Latn", "eng_Latn", "fra_Latn"), lines), [], first, feed.wording.instructions, None
    assert feed.fingerprint() == hashlib.sha256(ascii(parts).encode()).hexdigest()


def test_a_prompt_keeps_the_types_of_its_columns(online_config, tmp_path):
    row = {"prompt": "the cat", "when": datetime(2020, 1, 2, tzinfo=UTC), "price": Decimal("1.10"), "image": b"\0\xff"}
    pq.write_table(pa.Table.from_pylist([row]), tmp_path / "a.parquet")
    config = load_config(
        RECIPES["online"].config, online_config, {"data.train": tmp_path / "a.parquet", "data.ignore": "image"}
    )
    (prompt,), ((_, read),) = online.read(config, ModelSource(config.model)), files.read_rows(tmp_path / "a.parquet")
    assert prompt.row == row and prompt.extras() == repr(read)


def test_a_run_trains_alike_without_the_cache_and_leaves_no_file(config, tmp_path, monkeypatch):
    (folder := tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    without = drivetrain.sft(config, {"data.split": "8,3", "data.cache": config["data.train"] / "unusable"})
    assert not [path for path in folder.rglob("*") if path.is_file()]
    cached = drivetrain.sft(config, {"data.split": "8,3", "run.dir": tmp_path / "other"})
    tiny.assert_identical(tiny.stored_weights(without.model), tiny.stored_weights(cached.model))


@pytest.mark.parametrize("count", [11, 300], ids=["at the last flush", "on the way"])
def test_a_full_disk_is_named_with_its_remedy(config, count):
    tiny.write_jsonl(config["data.train"], tiny.chat_rows(count))
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2000, before[1]))
    try:
        with pytest.raises(drivetrain.RunError, match=f"cannot keep the data in {tempfile.gettempdir()}.* Set TMPDIR"):
            drivetrain.inspect("sft", config)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
