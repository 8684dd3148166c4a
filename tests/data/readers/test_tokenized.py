"""Rows of token ids, against the text that they come from and against transformers' own loss."""

import json

import datasets
import pandas as pd
import pytest
import torch

import drivetrain
from drivetrain import InputError
from tests.support import tiny


def shown(config, *rows, **settings):
    data = {"train": list(rows), "shuffle": False} | settings
    return drivetrain.inspect("sft", config, {"data": data}, count=99)


def test_the_loss_is_that_of_transformers_on_a_padded_batch(config, model):
    torch.manual_seed(0)
    ids = torch.randint(3, tiny.VOCAB, (4, 12))
    seen = torch.arange(12) < torch.tensor([[12], [5], [9], [7]])
    ids[~seen] = 0
    labels = ids.masked_fill(~seen | (torch.arange(12) < 3) | (torch.arange(12) == 6), -100)
    batch = {"input_ids": ids, "attention_mask": seen.long(), "labels": labels}
    rows = datasets.Dataset.from_dict(batch).with_format("torch")
    result = drivetrain.sft(config, {"data.train": rows, "train.steps": 1})
    assert tiny.metrics(result.folder)[0]["loss"] == pytest.approx(tiny.oracle(model)(**batch).loss.item(), rel=1e-5)


@pytest.mark.parametrize("kind", ["jsonl", "parquet", "csv"])
def test_ids_in_a_file_give_the_examples_of_their_text(config, kind, tmp_path):
    config |= {"data.shuffle": False}
    expected = drivetrain.inspect("sft", config, count=11)
    rows = [
        {"input_ids": each["tokens"], "labels": [-100 if id is None else id for id in [None, *each["targets"][:-1]]]}
        for each in expected
    ]
    file = tiny.write_jsonl(tmp_path / f"ids.{kind}", rows)
    if kind != "jsonl":
        getattr(pd.DataFrame(rows), f"to_{kind}")(file, index=False)
    assert drivetrain.inspect("sft", config, {"data.train": file}, count=11) == expected


@pytest.mark.parametrize(
    ("columns", "tokens", "targets"),
    [
        ({}, [5, 6, 7, 8], [6, 7, 8, None]),
        ({"labels": [-100, -100, 7, 9]}, [5, 6, 7, 8], [None, 7, 9, None]),
        ({"attention_mask": [0, 1, 1, 0], "labels": [5, 6, 7, 8]}, [6, 7], [7, None]),
        ({"completion_mask": [0, 0, 1, 1]}, [5, 6, 7, 8], [None, 7, 8, None]),
        ({"completion_mask": [0, 0, 1, 1], "assistant_masks": [0, 1, 1, 0]}, [5, 6, 7, 8], [None, 7, None, None]),
        ({"position_ids": [0, 1, 2, 3], "seq_lengths": [4], "prompt": "a"}, [5, 6, 7, 8], [6, 7, 8, None]),
        ({"input_ids": [5, 0, 0, 0], "labels": [5, 0, -100, -100]}, [5, 0, 0, 0], [0, None, None, None]),
    ],
)
def test_labels_and_masks_decide_the_targets(config, columns, tokens, targets):
    assert shown(config, {"input_ids": [5, 6, 7, 8]} | columns) == [{"tokens": tokens, "targets": targets}]


def test_long_rows_are_cut_or_dropped_and_those_without_a_target_dropped(config):
    rows = [{"input_ids": ids} for ids in ([5, 6, 7, 8], [9, 8], [4], [])]
    rows += [{"input_ids": [5, 6, 7, 8], "labels": labels} for labels in ([-100] * 4, [-100, -100, -100, 8])]
    short = {"tokens": [9, 8], "targets": [8, None]}
    assert shown(config, *rows, max_length=3) == [{"tokens": [5, 6, 7], "targets": [6, 7, None]}, short]
    assert shown(config, *rows, max_length=3, overlong="drop") == [short]


def test_text_beside_ids_is_still_what_is_read(config, cli, tmp_path):
    both = {"text": "the cat", "input_ids": [5, 6]}
    assert shown(config, both) == shown(config, {"text": "the cat"})
    assert shown(config, both, ignore="text")[0]["tokens"] == [5, 6]
    file = tiny.write_jsonl(tmp_path / "both.jsonl", [both])
    assert "both text and input_ids" in cli("inspect", "sft", config | {"data.train": file})[2]


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"input_ids": [5, tiny.VOCAB]}, "input_ids has the id 400, but the model's ids are 0 to 399"),
        ({"input_ids": [5, -100]}, "input_ids has the id -100"),
        ({"input_ids": [[5, 6]]}, "input_ids must be a list of whole numbers"),
        ({"input_ids": [5, 6.5]}, "input_ids must be a list of whole numbers"),
        ({"input_ids": [5, 10**30]}, "input_ids must be a list of whole numbers"),
        ({"input_ids": [5, 6, 0, 0]}, "input_ids looks padded with the id 0"),
        ({"input_ids": [0, 0, 5, 6], "labels": [0, 0, 5, 6]}, "input_ids looks padded"),
        ({"labels": [5, 6, 7]}, "labels has 3 entries, but input_ids has 4"),
        ({"labels": [5, 6, -1, 8]}, "labels has the id -1"),
        ({"labels": [6, 7, 8, -100]}, "labels are shifted"),
        ({"labels": 1}, "labels must be a list"),
        ({"attention_mask": [1, 0, 1, 1]}, "attention_mask has a 0 between"),
        ({"attention_mask": [1, 1, 2, 2]}, "attention_mask may hold only 0 and 1"),
        ({"loss_mask": [0, 1, 1, 1]}, "loss_mask is not supported"),
        ({"position_ids": [0, 1, 0, 1]}, "position_ids shows that the row packs"),
        ({"seq_lengths": [2, 2]}, "seq_lengths shows that the row packs"),
    ],
    ids=lambda value: json.dumps(value)[:30],
)
def test_bad_rows_are_named(config, columns, message):
    with pytest.raises(InputError, match=f"index 1: {message}"):
        shown(config, {"input_ids": [5, 6]}, {"input_ids": [5, 6, 7, 8]} | columns)


@pytest.mark.parametrize("recipe", ["dpo", "online", "pretrain"])
def test_other_recipes_refuse_them(config, online_config, recipe, tmp_path):
    own = {"online": online_config, "pretrain": config | {"data.cache": tmp_path}}.get(recipe, config)
    with pytest.raises(InputError, match="index 0: the row has input_ids, but only sft"):
        drivetrain.inspect(recipe, own, {"data.train": [{"input_ids": [5, 6]}]})
