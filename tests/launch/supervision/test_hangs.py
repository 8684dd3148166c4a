"""A stalled job ends within its timeout, and says who waits where."""

import re
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import Future
from functools import partial
from pathlib import Path

import psutil
import pytest
import torch

import drivetrain
from drivetrain import RunError
from drivetrain.activity import SAVING_THREAD, current, phase
from drivetrain.checkpoints.sharded import Snapshot
from drivetrain.config.loading import load_config
from drivetrain.generation.inference_model import InferenceModel
from drivetrain.launch.start import launch
from drivetrain.launch.supervision.status import observed
from drivetrain.launch.supervision.watchdog import guarded
from drivetrain.recipes.sft.config import SftConfig
from drivetrain.training import start
from tests.support import tiny
from tests.support.marks import slow
from tests.support.paths import SCORERS
from tests.support.ranks import alive, command, listening, training, wait_until
from tests.support.rollouts import moe_case

pytestmark = pytest.mark.processes

TRAIN = start.train


def timed(job, model, **parallel):
    settings = {"model.source": model, "data.train": "unused", "train.device": "cpu", "parallel": parallel}
    return launch(job, load_config(SftConfig, settings, {"run.timeout": 5}))


def leaving_early(recipe, config, callback, mesh):
    """Without idle passes, a rank stops generating when its own replies have ended."""
    InferenceModel.serve_others = lambda self: None
    return TRAIN(recipe, config, callback, mesh)


def test_without_the_agreement_on_stopping_the_deadlock_is_diagnosed(online_config, tmp_path, monkeypatch):
    config = online_config | moe_case(tmp_path) | {"parallel": {"pp": 2, "ep": 2}, "run.timeout": 5}
    monkeypatch.setattr(start, "train", leaving_early)
    with pytest.raises(RunError, match="nothing has progressed for 5 s") as caught:
        drivetrain.online(config, {"run.max_restarts": 0})
    assert time.time() - (config["run.dir"] / "metrics.jsonl").stat().st_mtime < 5 + 10  # with the steps before it
    assert str(caught.value) in (config["run.dir"] / "diagnosis.txt").read_text()
    pattern = (
        r"ranks (\d, \d) on \S+: waiting for {}, in generation of step \d, at (\S+):(\d+) .*; ranks (\d, \d) never"
    )
    stayed = re.search(pattern.format(r"all_reduce among its ep_group"), str(caught.value))
    left = re.search(pattern.format("all_gather among all ranks"), str(caught.value))
    assert {stayed[1], left[1]} == {"0, 2", "1, 3"} and (stayed[4], left[4]) == (left[1], stayed[1])
    for found, call in ((stayed, ".all_reduce("), (left, "world.all_gather_object(own)")):
        lines = (Path(drivetrain.__file__).parents[1] / found[2]).read_text().splitlines()
        assert call in lines[int(found[3]) - 1]


def unanswered(mesh):
    if mesh.is_rank0:
        mesh.world.recv(torch.zeros(1), 1)


def test_a_rank_that_waits_for_a_message_is_placed_too(model):
    with pytest.raises(
        RunError, match=r"rank 1 finished\n  rank 0 .* waiting for a message .*test_hangs\.py:\d+.*; rank 1 never"
    ):
        timed(unanswered, model, workers=2)


def saving_alone(waits_for_it, mesh):
    """Rank 1 never joins the save. Rank 0 waits for that, or goes on to a collective that rank 1 misses too."""
    if mesh.is_rank0:
        saved = Future()
        threading.Thread(target=mesh.checkpoint_group.barrier, name=SAVING_THREAD, daemon=True).start()
        time.sleep(0.5)
        with phase("saving" if waits_for_it else "the update"):
            saved.result() if waits_for_it else mesh.world.all_gather_object(None)


@pytest.mark.parametrize(("waits_for_it", "operation"), [(True, "all_reduce"), slow(False, "all_gather")])
def test_a_save_s_collective_is_told_from_a_step_s(model, waits_for_it, operation):
    with pytest.raises(RunError, match=f"rank 0 .* waiting for {operation} among all ranks, .*; rank 1 never"):
        timed(partial(saving_alone, waits_for_it), model, workers=2)


def slow_but_moving(mesh):
    for _ in range(40 * mesh.is_rank0):
        time.sleep(0.1)
        time.sleep(0.11)
    mesh.world.barrier()
    return "done"


def test_waiting_for_a_rank_that_works_is_no_hang(model):
    assert timed(slow_but_moving, model, workers=2) == "done"


def test_waiting_for_a_save_that_works_is_no_hang(config, monkeypatch):
    save = Snapshot.save

    def save_slowly(*arguments):
        for _ in range(25):
            time.sleep(0.1)
            time.sleep(0.11)
        save(*arguments)

    monkeypatch.setattr(Snapshot, "save", save_slowly)
    assert drivetrain.sft(config, {"train.steps": 1, "run.timeout": 3, "run.max_restarts": 0}).model


def test_waiting_for_a_compiler_that_works_is_no_hang():
    busy = [sys.executable, "-c", "import time\nwhile time.process_time() < 2.5: pass"]
    with guarded(0, 1, 1.5, pytest.fail):
        code = compile("run(busy).returncode", "torch/_inductor/cpp_builder.py", "eval")
        assert eval(code, {"run": subprocess.run, "busy": busy}) == 0


@pytest.mark.parametrize(("function", "workers"), [("asleep", 1), slow("backtracking", 1), ("spinning", 2)])
def test_a_reward_function_that_never_returns_is_named(online_config, function, workers):
    settings = {"reward.function": f"{SCORERS}:{function}", "run.timeout": 3, "parallel.workers": workers}
    settings["run.max_restarts"] = int(function == "asleep")
    with pytest.raises(
        RunError, match=rf"rank 0 on \S+: stuck, in the reward function .* of step 1, at .*\({function}\)"
    ) as caught:
        drivetrain.online(online_config, settings)
    assert ("This came again after a restart" in str(caught.value)) == (function == "asleep")


@pytest.mark.parametrize("workers", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_the_command_exits_and_leaves_none_of_a_reward_s_processes(online_config, tmp_path, workers):
    tiny.write_jsonl(online_config["data.train"], [{"prompt": str(tmp_path / "pid")}])
    settings = {"reward.function": f"{SCORERS}:delegating", "run.timeout": 4, "parallel.workers": workers}
    settings["run.max_restarts"] = 0
    result = subprocess.run(command("online", online_config, settings), capture_output=True, text=True, timeout=120)
    assert (result.returncode, "stuck, in the reward function" in result.stderr) == (1, True), result.stderr
    pid = int((tmp_path / "pid").read_text())
    wait_until(lambda: not alive(process for process in psutil.process_iter() if process.pid == pid), 5)


def test_a_frozen_rank_ends_the_run_but_a_suspended_job_goes_on(online_config):
    config = online_config | {"reward.function": f"{SCORERS}:low_ids", "parallel.workers": 2, "run.timeout": 6}
    with training(config | {"run.max_restarts": 0}, "online") as (launcher, below):
        for action in (signal.SIGSTOP, signal.SIGCONT):
            for process in (launcher, *below):
                process.send_signal(action)
            time.sleep(8 if action == signal.SIGSTOP else 2)
        assert launcher.poll() is None
        max(listening(below), key=lambda process: process.pid).suspend()
        wait_until(lambda: not alive([launcher, *below]), 45)
        code, messages = launcher.wait(), launcher.stderr.read()
    assert (code, "Traceback" in messages) == (1, False)
    # The last heartbeat may have fallen between two phases.
    pattern = r"rank 1 on \S+: no answer, .* last seen in (.* of )?step \d+, at .*\n  rank 0 .* waiting for"
    assert re.search(pattern, messages), messages


def test_a_status_names_the_step_and_any_phase(monkeypatch):
    seen = []
    with observed(0, 0.1, lambda status: seen.append(status.doing)):
        wait_until(lambda: "set-up" in seen, 10)
        monkeypatch.setattr(current, "step", 9)
        wait_until(lambda: "step 9" in seen, 10)
        with phase("generation"):
            wait_until(lambda: "generation of step 9" in seen, 10)
    assert set(seen) == {"set-up", "step 9", "generation of step 9"}
