"""A restart goes on from the ranks' copies in memory, and ends bit for bit as an undisturbed run."""

import math
import os
import signal
from contextlib import nullcontext, suppress
from functools import partial
from unittest import mock

import pytest
import torch

import drivetrain
from drivetrain.activity import current
from drivetrain.checkpoints.sharded import Snapshot
from drivetrain.config.run import RunConfig
from drivetrain.engine import hardware
from drivetrain.errors import RunError
from drivetrain.parallel.mesh import Mesh
from drivetrain.training import memory_checkpoint, start
from drivetrain.training.checkpoints import Checkpoints, SaveCost
from drivetrain.training.memory_checkpoint import MemoryCheckpoint
from drivetrain.training.monitoring import clock
from drivetrain.training.monitoring.incidents import Incidents
from drivetrain.training.monitoring.metrics import StepLog
from drivetrain.training.run import Run
from tests.support.faults import assert_undisturbed
from tests.support.marks import slow

TRAIN, NEXT_BATCH, SAVE, PAIRS = start.train, Run._next_batch, Checkpoints.start, MemoryCheckpoint._pairs


def killed_in_step_9(taken, fault, recipe, config, callback, mesh):
    """With a copy after every step. `taken` gets the steps that the second attempt takes."""
    is_victim = mesh.world.rank == mesh.world.size - 1 and not current.restarts

    def next_batch(run):
        batch = NEXT_BATCH(run)
        mesh.world.barrier()
        if current.restarts and mesh.is_rank0:
            with taken.open("a") as file:
                file.write(f"{run.step} ")
        if is_victim and run.step == 9:
            if fault == "damage":
                (run.folder.checkpoint(5) / "manifest.json").unlink()
            os.kill(os.getpid(), signal.SIGKILL)
        return batch

    def save_at_once(checkpoints, policy, step, *arguments, **options):
        fails = fault == "unsaved" and step == 5
        with mock.patch.object(Snapshot, "save", fail_to_save) if fails else nullcontext(), suppress(RunError):
            SAVE(checkpoints, policy, step, *arguments, **options)
            checkpoints.finish()

    def fail_to_save(snapshot, *arguments):
        snapshot.released.set()
        raise RunError("the disk is full")

    def torn(copy, policy):
        for number, pair in enumerate(PAIRS(copy, policy)):
            if is_victim and (current.step, number) == (8, 3):
                os.kill(os.getpid(), signal.SIGKILL)
            yield pair

    Run._next_batch, Checkpoints.start = next_batch, save_at_once
    clock.copy_interval = lambda cost, age: 0 if math.isfinite(cost) else math.inf
    clock.save_interval = lambda *arguments: 0 if fault in ("damage", "unsaved") and current.step == 2 else math.inf
    if fault == "torn":
        MemoryCheckpoint._pairs = torn
    if fault == "no room" and mesh.is_rank0:
        memory_checkpoint.has_room_to_keep = lambda size: False
    return TRAIN(recipe, config, callback, mesh)


@pytest.mark.parametrize(
    ("recipe", "layout", "settings", "fault", "resumed"),
    [
        ("pretrain", {"ep": 2, "workers": 2}, {}, None, 8),
        ("sft", {"workers": 2}, {}, "torn", 5),
        slow("sft", {"workers": 2}, {}, "damage", 2),
        slow("sft", {"workers": 2}, {}, "unsaved", 8),  # the copies follow step 2, which is on disk
        slow("sft", {"workers": 2}, {}, "no room", 5),
        slow("sft", {"tp": 2, "workers": 4}, {"optim.state": "int8"}, None, 8),
        slow("dpo", {"workers": 2, "shards": 1}, {"lora.rank": 2}, None, 8),
        slow("online", {"pp": 2, "workers": 2}, {}, None, 6),  # its rounds have three steps
        slow("online", {"workers": 2}, {"online.updates": 1, "reference.workers": 1}, None, 8),
        slow("online", {"workers": 2}, {"online.updates": 1, "online.staleness": 1}, None, 5),
    ],
)
@pytest.mark.processes
def test_a_restart_repeats_only_the_steps_since_the_last_whole_copy(
    config_of, tmp_path, monkeypatch, recipe, layout, settings, fault, resumed
):
    config = config_of(recipe, layout) | settings | {"train.steps": 12, "run.save_every": 5, "run.timeout": 600}
    whole = getattr(drivetrain, recipe)(config, {"run.dir": tmp_path / "whole"}).folder
    monkeypatch.setattr(start, "train", partial(killed_in_step_9, tmp_path / "taken", fault))
    assert_undisturbed(getattr(drivetrain, recipe)(config).folder, whole)
    assert list(map(int, (tmp_path / "taken").read_text().split())) == list(range(resumed + 1, 13))
    assert not [link for link in os.scandir("/proc/self/fd") if "memfd:drivetrain" in os.path.realpath(link)]


@pytest.mark.parametrize(
    ("cost", "restarts", "seconds"), [(0.001, 0, 5), (0.1, 0, 20), (0.06, 2, 6), (math.inf, 2, math.inf)]
)
def test_copies_come_sooner_if_they_are_cheap_or_faults_are_common(monkeypatch, cost, restarts, seconds):
    monkeypatch.setattr(current, "restarts", restarts)
    assert clock.copy_interval(cost, 600) == pytest.approx(seconds)


def test_with_a_copy_in_memory_faults_bring_no_more_saves(monkeypatch):
    monkeypatch.setattr(current, "restarts", 2)
    intervals = [clock.save_interval(RunConfig(), SaveCost(1.5, 1.5), 600, has_copy) for has_copy in (False, True)]
    assert intervals == [30, 300]


def test_steps_that_are_only_in_memory_count_towards_the_next_save(tmp_path):
    log, settings = StepLog(tmp_path / "timings.jsonl"), RunConfig(save_seconds=1000)
    for step in range(1, 5):
        log.append({"step": step, "ended": step, "seconds": {"other": 400}, "waiting": 0})
    for saved, is_due in ((4, False), (2, False), (1, True)):
        timer = clock.Clock(settings, Mesh(torch.device("cpu")), log, 4, 0, Incidents(None), saved)
        assert timer.tick(5, SaveCost(1, 1)).save == is_due


def test_the_ranks_of_a_host_share_its_room(monkeypatch):
    room = 2**50
    monkeypatch.setattr(hardware, "_host_room", lambda: room)
    for ranks, fits in ((1, True), (8, False)):
        monkeypatch.setattr(current, "ranks_on_host", ranks)
        assert hardware.has_room_to_keep(2**47) == fits
        assert hardware.host_share() == room * 4 // 5 // ranks
