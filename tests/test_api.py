"""What the recipes' Python functions take and give besides files: callbacks, metrics and a notebook's progress bar."""

import sys
from types import SimpleNamespace
from unittest.mock import Mock, patch

import pytest
from transformers import AutoTokenizer

import drivetrain
from drivetrain.console import console
from drivetrain.engine.engine import Engine
from tests.support import tiny
from tests.support.ranks import losses

LAYOUTS = pytest.mark.parametrize("layout", [{}, {"parallel.workers": 2}], ids=["alone", "workers"])


@LAYOUTS
def test_callbacks_get_every_line_in_the_caller_s_process(config, layout):
    seen, config = [], config | layout | {"data.split": "9,2"}
    result = drivetrain.sft(config, callbacks=[seen.append])
    assert seen == result.metrics == tiny.metrics(result.folder) and len(seen) == 5
    assert drivetrain.sft(config, callbacks=[seen.append]).metrics == seen == result.metrics


@LAYOUTS
def test_a_callback_ends_the_run_with_its_model_exported(config, layout, tmp_path):
    config |= layout | {"train.steps": 6, "data.split": "7,2,2"}
    ended = drivetrain.sft(config, callbacks=[lambda line: line["step"] == 2])
    stopped = drivetrain.sft(config, {"run.stop_at": 2, "run.dir": tmp_path / "stopped"})
    assert (ended.step, losses(ended.folder)) == (2, losses(stopped.folder))
    assert [(line["step"], line["split"]) for line in ended.metrics[-2:]] == [(2, "valid"), (2, "test")]
    converted = drivetrain.convert(stopped.folder, tmp_path / "converted")
    tiny.assert_identical(tiny.oracle(ended.model).state_dict(), tiny.oracle(converted).state_dict())
    assert drivetrain.sft(config) == ended
    assert drivetrain.sft(config, {"train.steps": 7}).step == 7 and (ended.folder / "model-2").is_dir()


@LAYOUTS
def test_a_callback_s_exception_reaches_the_caller(config, layout):
    with pytest.raises(ZeroDivisionError):
        drivetrain.sft(config, layout, callbacks=[lambda line: 1 / 0])


def test_workers_get_a_reward_function_that_no_file_has(online_config, tmp_path):
    config = online_config | {"reward.function": lambda completions, **_: list(map(len, completions)), "train.steps": 2}
    split = drivetrain.online(config, {"parallel.workers": 2, "run.dir": tmp_path / "split"})
    assert losses(split.folder) == pytest.approx(losses(drivetrain.online(config).folder), rel=1e-4)
    assert drivetrain.online(config, {"parallel.workers": 2, "run.dir": tmp_path / "split"}) == split


@LAYOUTS
def test_in_a_notebook_one_bar_is_updated_in_place(config, layout, monkeypatch):
    shown = []
    handle = SimpleNamespace(display=lambda *_, raw: shown.append("new"), update=lambda data, raw: shown.append(data))
    monkeypatch.setitem(sys.modules, "IPython.display", SimpleNamespace(DisplayHandle=lambda: handle, display=print))
    monkeypatch.setattr(console, "is_jupyter", True)
    drivetrain.sft(config, layout)
    assert shown.count("new") == 1 and '<progress value="3" max="3">' in shown[-1]["text/html"]


@LAYOUTS
def test_a_loaded_model_trains_and_resumes_as_its_folder_does(config, layout, tmp_path):
    loaded, tokenizer = tiny.oracle(config["model.source"]), AutoTokenizer.from_pretrained(config["model.source"])
    loaded.model.norm.weight.data.mul_(1.5)
    loaded.save_pretrained(tmp_path / "edited")
    tokenizer.save_pretrained(tmp_path / "edited")
    config |= layout | {"lora.rank": 2}
    expected = drivetrain.sft(config, {"model.source": tmp_path / "edited", "run.dir": tmp_path / "from-folder"})
    given = {"model": {"source": loaded, "tokenizer": tokenizer}}
    drivetrain.sft(config, given, {"run.stop_at": 1})
    assert losses(drivetrain.sft(config, given).folder) == losses(expected.folder)
    greedy = {"prompts": ["the cat"], "temperature": 0, "max_new_tokens": 5}
    assert drivetrain.generate(tmp_path / "run/adapter", **greedy) == drivetrain.generate(expected.model, **greedy)
    assert drivetrain.generate(loaded, **greedy) == drivetrain.generate(tmp_path / "edited", **greedy)
    loaded.model.norm.weight.data.mul_(2)
    with pytest.raises(drivetrain.InputError, match=r"model\.source was"):
        drivetrain.sft(config, given)


def test_a_callback_s_error_is_no_reason_to_restart(config):
    with pytest.raises(ConnectionError):
        drivetrain.sft(config, callbacks=[Mock(side_effect=ConnectionError)])
    assert not (config["run.dir"] / "incidents.jsonl").exists()


def test_a_run_that_a_callback_has_ended_stays_ended_if_its_export_fails(config):
    with patch.object(Engine, "export", side_effect=drivetrain.RunError("no room")), pytest.raises(drivetrain.RunError):
        drivetrain.sft(config, callbacks=[lambda line: line["step"] == 2])
    assert [(result.step, len(result.metrics)) for result in map(drivetrain.sft, [config] * 2)] == [(2, 2)] * 2


def test_a_callback_can_end_a_run_before_its_first_step(config):
    config |= {"data.split": "9,2"}
    assert drivetrain.sft(config, callbacks=[lambda line: True]).step == drivetrain.sft(config).step == 0
