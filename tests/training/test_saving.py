"""Saving goes on beside training, and outlasts a full disk and a damaged checkpoint."""

import errno
import math
import threading
import time

import pytest
from safetensors.torch import load_file

import drivetrain
from drivetrain import InputError, RunError, storage
from drivetrain.activity import current
from drivetrain.config.loading import load_config
from drivetrain.config.run import RunConfig
from drivetrain.engine import hardware
from drivetrain.engine.engine import Engine
from drivetrain.recipes.sft.config import SftConfig
from drivetrain.training.checkpoints import Checkpoints, SaveCost
from drivetrain.training.folder import RunFolder
from drivetrain.training.monitoring.clock import save_interval
from tests.support import tiny
from tests.support.faults import assert_undisturbed, incidents


def saved(folder):
    return sorted(int(path.name[5:]) for path in folder.glob("checkpoints/step-*"))


@pytest.mark.parametrize("copied", [True, False])
def test_training_goes_on_while_a_checkpoint_of_the_earlier_step_is_written(config, tmp_path, monkeypatch, copied):
    """A state that is not copied is written beside the next step's passes, and only the update waits."""
    config |= {"train.steps": 4, "run.save_every": 2}
    expected = drivetrain.sft(config, {"run.dir": tmp_path / "stopped", "run.stop_at": 2}).folder
    write, forward_backward, passed = storage.write_tensors, Engine.forward_backward, threading.Event()

    def passing(engine, examples, loss):
        metrics = forward_backward(engine, examples, loss)
        if engine.updates == 2 + copied:
            passed.set()
        return metrics

    def slow(*arguments):
        assert passed.wait(60)
        time.sleep(0.05)
        write(*arguments)

    monkeypatch.setattr(hardware, "_SMALL_STATE", 2**30 * copied)
    monkeypatch.setattr(Engine, "forward_backward", passing)
    monkeypatch.setattr(storage, "write_tensors", slow)
    found = drivetrain.sft(config).folder
    files = list(expected.glob("checkpoints/step-000002/*.safetensors"))
    assert len(files) == 3
    for file in files:
        tiny.assert_identical(load_file(found / file.relative_to(expected)), load_file(file))


@pytest.mark.parametrize("failures", [2, 3])
def test_two_failed_saves_are_outlasted_but_not_three_in_a_row(config, monkeypatch, failures):
    config |= {"train.steps": 6, "run.save_every": 1, "run.keep": 1}
    write = storage.write_tensors

    def full(path, *arguments):
        if any(f"step-{2 + each:06}" in str(path) for each in range(failures)):
            raise OSError(errno.ENOSPC, "No space left on device")
        write(path, *arguments)

    monkeypatch.setattr(storage, "write_tensors", full)
    if failures == 2:
        assert saved(drivetrain.sft(config).folder) == [6]
    else:
        with pytest.raises(RunError, match="step-000004: No space left"):
            drivetrain.sft(config)
        assert [path.name for path in config["run.dir"].glob("checkpoints/*")] == ["step-000001"]
    assert [step for kind, step, _ in incidents(config["run.dir"]) if kind == "unsaved"] == [2, 3, 4][:failures]


@pytest.mark.parametrize("file", ["model-00000.safetensors", "exp_avg_sq-00000.safetensors", "manifest.json"])
def test_a_damaged_checkpoint_gives_way_to_the_one_before(config, tmp_path, cli, file):
    config |= {"train.steps": 5, "run.save_every": 1, "run.keep": 3}
    whole = drivetrain.sft(config, {"run.dir": tmp_path / "whole"}).folder
    folder = drivetrain.sft(config, {"run.stop_at": 4}).folder
    (path := folder / "checkpoints/step-000004" / file).write_bytes(path.read_bytes().replace(b"4", b"3", 1))
    (folder / "checkpoints/step-000003" / file).write_bytes(b"")
    code, _, messages = cli("sft", config)
    assert (code, messages.count("goes back to step 2"), f"step-000004/{file} is " in messages) == (0, 2, True)
    assert (folder / "checkpoints/damaged-step-000004" / file).exists()
    assert_undisturbed(folder, whole)


def test_saves_by_time_do_not_crowd_out_those_by_step_and_go_at_the_end(config, monkeypatch):
    close, seen = Checkpoints.close, []
    monkeypatch.setattr(Checkpoints, "close", lambda c: (c.finish(), seen.append(saved(c.folder.path)), close(c)))
    settings = {"train.steps": 11, "run.save_every": 4, "run.save_seconds": 1e-6, "run.keep": 4}
    assert (saved(drivetrain.sft(config, settings).folder), seen) == ([4, 8, 11], [[4, 8, 10, 11]])


@pytest.mark.parametrize(
    ("settings", "work", "restarts", "seconds"),
    [
        ({}, 0.01, 0, 60), ({}, 3, 0, 300), ({}, 90, 0, 1800), ({}, 1.5, 2, 30), ({}, 1.5, 600, 3),
        ({"save_every": 0}, 3, 2, math.inf), ({"save_seconds": 0}, 3, 2, math.inf), ({"save_seconds": 7}, 3, 2, 7),
    ],
)  # fmt: skip
def test_saves_come_sooner_if_they_are_cheap_or_faults_are_common(monkeypatch, settings, work, restarts, seconds):
    monkeypatch.setattr(current, "restarts", restarts)
    assert save_interval(RunConfig(**settings), SaveCost(work, work), 600) == seconds


def test_a_copy_of_a_gpu_s_state_must_fit_the_container(tmp_path, monkeypatch):
    monkeypatch.setattr(hardware, "_CGROUPS", tmp_path)
    (tmp_path / "memory.max").write_text("max\n")
    assert hardware._host_room() > 2**20
    (tmp_path / "memory.max").write_text("1048576\n")
    assert hardware._host_room() <= 2**20


def test_a_run_that_began_meanwhile_is_not_overwritten(config):
    late = RunFolder(load_config(SftConfig, config, {"optim.lr": 1}))
    drivetrain.sft(config, {"run.stop_at": 1})
    with pytest.raises(InputError, match="another process has run"):
        late.begin({})
    late.unlock()
