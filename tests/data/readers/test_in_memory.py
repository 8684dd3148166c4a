"""Rows from Python, against the same rows in a file."""

import json
import random
import subprocess
import sys

import datasets
import numpy as np
import pandas as pd
import pytest

import drivetrain
from drivetrain import InputError
from tests.support import tiny

KINDS = {"list": list, "dataset": datasets.Dataset.from_list, "frame": pd.DataFrame}
CHAT = [{"role": "user", "content": "what is red"}, {"role": "assistant", "content": "a bird"}]


def texts(count):
    return [{"text": tiny.sentence(random.Random(index), 10, 30)} for index in range(count)]


def losses(result):
    return [(line.get("loss"), line.get("grad_norm")) for line in tiny.metrics(result.folder)]


@pytest.fixture
def recipes(config, online_config, tmp_path):
    """Each recipe's config and rows."""
    short = {"train.steps": 2}
    return {
        "sft": (config | short, tiny.chat_rows(11)),
        "dpo": (config | short, tiny.pair_rows(11)),
        "online": (online_config | short, tiny.chat_rows(11)),
        "pretrain": (config | short | {"data.max_length": 16, "data.cache": tmp_path / "cache"}, texts(11)),
    }


@pytest.mark.parametrize(
    ("recipe", "kind"), [("sft", "list"), ("dpo", "dataset"), ("online", "frame"), ("pretrain", "list")]
)
def test_a_resumed_run_on_rows_is_the_run_on_their_file(recipes, recipe, kind, tmp_path):
    (config, rows), train, make = recipes[recipe], getattr(drivetrain, recipe), KINDS[kind]
    files = {"data.train": tiny.write_jsonl(tmp_path / "a.jsonl", rows[:8]), "run.dir": tmp_path / "file"}
    expected = train(config, files, {"data.valid": tiny.write_jsonl(tmp_path / "b.jsonl", rows[8:])})

    config |= {"data.train": make(rows[:8]), "data.valid": make(rows[8:])}
    train(config, {"run.stop_at": 1})
    with pytest.raises(InputError, match="the data, the tokenizer or the chat template changed"):
        train(config, {"data.train": make([rows[9], *rows[1:8]])})
    result = train(config, {"data.train": make(json.loads(json.dumps(rows[:8])))})
    assert losses(result) == losses(expected)
    tiny.assert_identical(tiny.stored_weights(result.model), tiny.stored_weights(expected.model))

    recorded = (result.folder / "config.json").read_text()
    assert "data.train (in memory)" in recorded and next(iter(rows[0].values())) not in recorded
    assert drivetrain.report(result.folder).exists()
    for source in (result.folder, max(result.folder.glob("checkpoints/*"))):
        assert drivetrain.generate(source, ["the cat"], max_new_tokens=1, precision="fp32")


def test_rows_travel_to_the_workers(config, tmp_path):
    rows, config = tiny.chat_rows(11), config | {"parallel.workers": 2, "train.steps": 2}
    parts = [rows[:4], rows[4:8], rows[8:]]
    files = [tiny.write_jsonl(tmp_path / f"{index}.jsonl", part) for index, part in enumerate(parts)]
    expected = drivetrain.sft(config, {"data.train": files, "run.dir": tmp_path / "file"})
    given = [make(part) for make, part in zip(KINDS.values(), parts, strict=True)]
    assert losses(drivetrain.sft(config, {"data.train": given})) == losses(expected)
    drivetrain.verify("sft", config, {"data.train": rows}, steps=1)
    with pytest.raises(InputError, match=r"cannot be sent to the workers|holds a function"):
        drivetrain.sft(config, {"data.train": [rows[0] | {"x": lambda: 0}], "run.dir": tmp_path / "other"})


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("recipe", ["sft", "dpo", "online", "pretrain"])
def test_inspect_shows_the_same(recipes, recipe, kind, tmp_path):
    config, rows = recipes[recipe]
    file = tiny.write_jsonl(tmp_path / "rows.jsonl", rows)
    expected = drivetrain.inspect(recipe, config, {"data.train": file}, count=8)
    assert drivetrain.inspect(recipe, config, {"data": {"train": KINDS[kind](rows)}}, count=8) == expected


def test_the_plan_measures_the_rows(config):
    plans = [drivetrain.plan("sft", config, given, devices=1) for given in ({}, {"data.train": tiny.chat_rows(11)})]
    assert plans[0].layouts == plans[1].layouts


def test_rows_are_sources_among_others(config, tmp_path):
    rows = [{"a.b": row["prompt"], "completion": row["completion"], "path": "x"} for row in tiny.chat_rows(5, 1)]
    file, own = tiny.write_jsonl(tmp_path / "own.jsonl", rows), {"columns": {"prompt": "a.b"}, "max_rows": 3}

    def examples(source):
        sources = {"data.train": [config["data.train"], {"path": source} | own], "data.weights": [1, 2]}
        return drivetrain.inspect("sft", config, sources, count=12)

    assert examples(rows) == examples(pd.DataFrame(rows)) == examples(file)
    named = config | {"data.columns.prompt": "a.b"}
    assert drivetrain.inspect("sft", named, {"data.train": rows}) == drivetrain.inspect(
        "sft", named, {"data.train": file}
    )


def test_validation_rows_go_with_a_blend(recipes, tmp_path):
    config, rows = recipes["pretrain"]
    (tmp_path / "blend").write_text(str(tiny.write_jsonl(tmp_path / "a.jsonl", rows)))
    assert drivetrain.inspect("pretrain", config, {"data": {"train": [], "blend": tmp_path / "blend", "valid": rows}})


def test_missing_cells_and_arrays_are_those_of_parquet(config, tmp_path):
    calls = [{"function": {"name": "f", "arguments": {key: "1"}}} for key in "ab"]
    rows = [{"messages": [CHAT[0], CHAT[1] | {"tool_calls": [call]}]} for call in calls]
    rows += [{"messages": CHAT}, {"prompt": "why", "completion": "no", "system": "the dog"}, {"text": "a cat"}, {}]
    frame, file = pd.DataFrame(rows), tmp_path / "rows.parquet"
    frame.to_parquet(file)
    expected = drivetrain.inspect("sft", config, {"data.train": file}, count=9)
    read, table = pd.read_parquet(file), datasets.Dataset.from_pandas(frame)
    assert isinstance(read["messages"][0], np.ndarray) and len(expected) == 5
    formatted = [table.with_format("pandas"), table.with_transform(lambda batch: batch)]
    for given in (frame, read, frame.convert_dtypes(), frame.to_dict("records"), table, *formatted):
        assert drivetrain.inspect("sft", config, {"data.train": given}, count=9) == expected


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ([{"text": "a"}, {"txet": "b"}], r"^data.train \(in memory\), index 1: the row has txet"),
        ([[{"text": "a"}], [{"text": "a"}, "b"]], r"^data.train\[1\] \(in memory\), index 1: expected an object"),
        ([{"text": "a", "tags": {1}}], "index 0: tags holds a set"),
        (pd.DataFrame([["a", "b"]], columns=["text", "text"]), "have the same name"),
        (pd.DataFrame({"text": []}), "it has no rows"),
        (datasets.DatasetDict(train=datasets.Dataset.from_list(texts(1))), r"DatasetDict; give one of its splits"),
        (datasets.Dataset.from_list(texts(1)).to_iterable_dataset(), "is an IterableDataset"),
        (iter(texts(1)), "cannot be a list_iterator"),
        ({"path": texts(1), "split": "test"}, "these are rows"),
        ([{"path": "a.jsonl", "max_row": 1}], "did you mean data.train.0.max_rows"),
        ("data.train (in memory)", "give them again"),
    ],
    ids=lambda value: value[-20:] if isinstance(value, str) else "",
)
def test_what_cannot_be_read_gets_one_message(config, given, message):
    with pytest.raises(InputError, match=message):
        drivetrain.inspect("sft", config, {"data.train": given})


def test_selfplay_takes_no_rows(config):
    with pytest.raises(InputError, match=r"^data.train takes only files and folders"):
        drivetrain.selfplay({"model.source": config["model.source"], "data.train": texts(2)})


def test_neither_library_is_imported():
    code = (
        "import sys; from drivetrain.config.loading import load_config;"
        "from drivetrain.recipes.sft.config import SftConfig; from drivetrain.data.readers.files import read_rows;"
        "config = load_config(SftConfig, {'model.source': 'm', 'data.train': [{'text': 'a'}]});"
        "assert list(read_rows(config.data.train[0].rows)) and not {'pandas', 'datasets'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_dataset_is_read_in_its_own_order_and_with_the_columns_of_its_format(config):
    table = datasets.Dataset.from_list([row | {"weight": 0} for row in tiny.chat_rows(9)]).shuffle(0).select(range(5))
    expected = drivetrain.inspect("sft", config, {"data.train": table.remove_columns("weight").to_list()}, count=9)
    formatted = table.with_format("numpy", columns=["prompt", "completion"])
    assert drivetrain.inspect("sft", config, {"data.train": formatted}, count=9) == expected
    assert formatted.format["type"] == "numpy"
