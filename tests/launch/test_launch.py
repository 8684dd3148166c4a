"""Whole runs on local ranks: resuming under another layout, what is printed, and how they end."""

import json
import os
import pty
import re
import signal
import subprocess
import sys
from contextlib import suppress
from functools import partial

import pytest
import torch

import drivetrain
from drivetrain import InputError, RunError, storage
from drivetrain.activity import current
from drivetrain.config.loading import load_config
from drivetrain.launch import local
from drivetrain.launch.start import launch
from drivetrain.recipes.registry import RECIPES
from drivetrain.recipes.sft.config import SftConfig
from drivetrain.training import folder as run_folder
from drivetrain.training import start
from tests.support import tiny
from tests.support.marks import slow
from tests.support.ranks import alive, command, listening, losses, on_ranks, training, wait_until

LONG = {"train.steps": 8, "train.batch_size": 5, "optim.lr": 3e-3, "optim.eps": 1e-6, "optim.weight_decay": 0.1}


@pytest.mark.parametrize(
    ("recipe", "variant", "layouts"),
    [
        ("sft", "llama", [{"tp": 2, "pp": 2}, {"workers": 3}, {"workers": 3}]),
        slow("dpo", "qwen2-moe", [{"workers": 4, "ep": 2}, {}, {"cp": 2, "pp": 3, "shards": 1}]),
    ],
)
def test_a_run_resumes_under_other_layouts(config, pair_config, model_of, tmp_path, recipe, variant, layouts):
    config = (config if recipe == "sft" else pair_config) | LONG | {"model.source": model_of(variant)}
    config |= {"data.split": "9,2", "run.eval_every": 2, "run.keep_best": True, "run.keep": 1}
    train = getattr(drivetrain, recipe)
    whole = train(config, {"run.dir": tmp_path / "whole"})
    for layout, stop in zip(layouts, (3, 5, 8), strict=True):
        result = train(config, {"parallel": layout, "run.stop_at": stop})
    assert result == drivetrain.RunResult(tmp_path / "run", 8, tmp_path / "run" / "model")

    for found, expected in zip(tiny.metrics(result.folder), tiny.metrics(whole.folder), strict=True):
        assert found.keys() == expected.keys()
        found, expected = (line.get("eval", line | {"seconds": 0}) for line in (found, expected))
        assert found == pytest.approx(expected, rel=1e-4, abs=1e-5)
    for name in ("model", "best"):
        found, expected = (tiny.oracle(run.folder / name).state_dict() for run in (result, whole))
        torch.testing.assert_close(found, expected, rtol=0, atol=1e-4)
    assert [path.name for path in (result.folder / "checkpoints").iterdir()] == ["step-000008"]


@pytest.mark.parametrize(
    "layout", [pytest.param({"tp": 2, "workers": 4}, marks=pytest.mark.slow), {"pp": 2, "workers": 4, "shards": 1}]
)
def test_resuming_under_the_same_layout_changes_no_bit(config, tmp_path, layout):
    config |= {"parallel": layout}
    whole = drivetrain.sft(config, {"run.dir": tmp_path / "whole"})
    checkpoint = drivetrain.sft(config, {"run.stop_at": 1}).folder / "checkpoints" / "step-000001"
    tiny.assert_identical(tiny.stored_weights(drivetrain.sft(config).model), tiny.stored_weights(whole.model))
    # Every rank but one that holds only copies has written a part, and no value is stored twice.
    assert len(list(checkpoint.glob("model-*.safetensors"))) >= 3
    for entry in json.loads((checkpoint / "manifest.json").read_text())["tensors"].values():
        stored = sum(torch.Size(stop - start for start, stop in piece["box"]).numel() for piece in entry["pieces"])
        assert stored == torch.Size(entry["shape"]).numel()


def test_a_damaged_part_is_found_whichever_rank_checks_it(config):
    config |= {"parallel.workers": 2}
    checkpoint = drivetrain.sft(config, {"run.stop_at": 1}).folder / "checkpoints" / "step-000001"
    (part := checkpoint / "exp_avg-00001.safetensors").write_bytes(part.read_bytes()[:-4] + b"oops")
    with pytest.raises(InputError, match=r"exp_avg-00001\.safetensors is missing or damaged"):
        drivetrain.sft(config)


@pytest.mark.slow
def test_eight_ranks_give_one_bar_and_each_message_once(config):
    terminal, other_end = pty.openpty()
    flags = {"parallel.workers": 8, "optim.lr": 0, "data.max_length": 30}
    process = subprocess.Popen(command("sft", config | flags), stderr=other_end, env=os.environ | {"TERM": "xterm"})
    os.close(other_end)
    text = b""
    with suppress(OSError):
        while chunk := os.read(terminal, 4096):
            text += chunk
    os.close(terminal)
    assert process.wait() == 0, text
    assert text.count(b"\x1b[?25l") == 1  # a bar hides the cursor
    lines = [re.sub(r"\x1b\[[\d;?]*\w", "", line.split("\r")[-1]) for line in text.decode().split("\r\n")]
    for message in ("optim.lr is 0", "rows read", "8 workers: data 8", "step 3/3", "The model is in"):
        assert sum(message in line for line in lines) == 1, lines
    assert len([line for line in lines if line]) == len({line for line in lines if line}) <= 11, lines


@pytest.mark.parametrize("ending", ["ctrl-c", pytest.param("launcher killed", marks=pytest.mark.slow), "rank killed"])
@pytest.mark.processes
def test_no_process_is_left_behind(config, ending):
    with training(config | {"parallel.workers": 3, "run.max_restarts": 0}) as (launcher, below):
        ranks = listening([launcher, *below])
        assert (len(ranks), set().union(*ranks.values())) == (3, {"127.0.0.1"})
        if ending == "ctrl-c":
            os.killpg(launcher.pid, signal.SIGINT)
        else:
            (launcher if ending == "launcher killed" else list(ranks)[1]).kill()
        wait_until(lambda: not alive([launcher, *below]), 30)
        code, messages = launcher.wait(), launcher.stderr.read()
    assert "Traceback" not in messages
    if ending == "ctrl-c":
        assert (code, messages.count("interrupted")) == (130, 1)
        assert (config["run.dir"] / "checkpoints" / f"step-{len(losses(config['run.dir'])):06}").is_dir()
    if ending == "rank killed":
        assert (code, messages.count("error"), "error: rank 1 was ended by SIGKILL" in messages) == (1, 1, True)


def failing(error, mesh):
    if mesh.world.rank == 2:
        raise error
    mesh.world.barrier()


def test_a_failing_rank_s_own_error_is_the_one_shown(model):
    with pytest.raises(RunError, match=r"^rank 2 on \S+ failed:\nTraceback[\s\S]*KeyError: 'planted'$"):
        on_ranks(partial(failing, KeyError("planted")), model, workers=4)
    with pytest.raises(RunError, match=r"^rank 2 on \S+: out of memory$"):
        on_ranks(partial(failing, RunError("out of memory")), model, workers=4)


def on_another_node(config, fault, mesh):
    if mesh.world.rank == 1:
        run_folder._VISIBLE_SECONDS = 0
        if fault == "full disk":
            storage.write_tensors = lambda *arguments: os.write(os.open("/dev/full", os.O_WRONLY), b"x")
        else:
            config = load_config(SftConfig, config.model_dump(mode="json"), fault)
    return start.train(RECIPES["sft"], config, None, mesh)


def test_nodes_that_differ_are_named(config, tmp_path):
    checked = load_config(SftConfig, config, {"parallel.workers": 2, "train.steps": 4, "run.stop_at": 3})
    for fault, message in [
        ({"data.max_rows": 10}, "the data, the tokenizer or the chat template differs between rank 0 and rank 1"),
        ({"optim.lr": 1}, "the config differs"),
        ({"run.dir": tmp_path / "elsewhere"}, "a file system that all nodes share"),
        ("full disk", "rank 1 on .*: cannot write .*step-000003: No space left"),
    ]:
        with pytest.raises(drivetrain.DrivetrainError, match=message):
            launch(partial(on_another_node, checked, fault), checked)
    assert not list(tmp_path.glob("run/checkpoints/step-*"))


def test_bad_input_on_every_rank_gives_one_message(config, cli):
    with config["data.train"].open("a") as file:
        file.write("{oops\n")
    code, _, messages = cli("sft", config, {"parallel.workers": 4})
    assert (code, len(messages.splitlines()), "train.jsonl:12" in messages) == (2, 1, True)
    assert not config["run.dir"].exists()


@pytest.mark.parametrize(
    ("flags", "environment", "message"),
    [
        ({"parallel.tp": 5}, {}, "--parallel.workers 5 --parallel.tp 1"),
        ({"parallel.workers": 5000}, {}, "one machine takes at most"),
        ({}, {"WORLD_SIZE": "2"}, "RANK is not set"),
    ],
)
def test_what_cannot_work_starts_no_process(config, cli, monkeypatch, flags, environment, message):
    monkeypatch.setattr(local, "_attempt", lambda *arguments: pytest.fail("it started processes"))
    monkeypatch.setattr(os, "environ", os.environ | environment)
    code, _, messages = cli("sft", config, flags)
    assert (code, message in messages) == (2, True)


@pytest.mark.processes
def test_a_script_needs_no_main_guard(config, tmp_path):
    settings = {key: str(value) for key, value in config.items()} | {"parallel.workers": 2}
    (tmp_path / "script.py").write_text(f"import drivetrain\nprint('top')\nprint(drivetrain.sft({settings}).step)\n")
    process = subprocess.run([sys.executable, tmp_path / "script.py"], capture_output=True, text=True)
    assert (process.returncode, process.stdout) == (0, "top\n3\n"), process.stderr
    assert len(losses(config["run.dir"])) == 3


def neighbours(mesh):
    return current.ranks_on_host


def test_a_rank_counts_the_ranks_on_its_host(model):
    assert on_ranks(neighbours, model, workers=3) == 3
