"""A stalled job ends within its timeout, and says who waits where."""

import re
import signal
import subprocess
import time
from functools import partial

import psutil
import pytest
import torch

import drivetrain
import tiny
from drivetrain import RunError
from drivetrain.config.commands import SftConfig
from drivetrain.config.loading import load_config
from drivetrain.config.sections import Sampling
from drivetrain.generation.view import View
from drivetrain.launch.start import launch
from ranks import alive, command, listening, training, wait_until
from test_generation import requests
from test_online import SCORERS


def timed(job, model, **parallel):
    settings = {"model.source": model, "data.train": "unused", "train.device": "cpu", "parallel": parallel}
    return launch(job, load_config(SftConfig, settings, {"run.timeout": 5}))


def leaving_early(folder, mesh):
    """The fault that idle passes prevent."""
    View.serve_others = lambda self: None
    tiny.make_engine(folder, mesh=mesh).generate(requests(1), Sampling())


def test_ranks_that_wait_for_each_other_are_each_placed(model_of):
    with pytest.raises(RunError, match="nothing has progressed for 5 s") as caught:
        timed(partial(leaving_early, model_of("mixtral")), model_of("mixtral"), pp=2, ep=2)
    assert re.search(r"ranks 0, 2 on \S+: waiting for all_reduce among its \w+ group, in generation", str(caught.value))
    assert re.search(
        r"ranks 1, 3 on \S+: waiting for all_gather among all ranks, .* drivetrain/engine", str(caught.value)
    )


def unanswered(mesh):
    if mesh.leads:
        mesh.world.receive(torch.zeros(1), 1)


def test_a_rank_that_waits_for_a_message_is_placed_too(model):
    with pytest.raises(RunError, match=r"rank 1 finished\n  rank 0 .* waiting for a message .*test_hangs\.py:\d+"):
        timed(unanswered, model, workers=2)


def slow_but_moving(mesh):
    for _ in range(40 * mesh.leads):
        time.sleep(0.1)
        time.sleep(0.11)
    mesh.world.barrier()
    return "done"


def test_waiting_for_a_rank_that_works_is_no_hang(model):
    assert timed(slow_but_moving, model, workers=2) == "done"


@pytest.mark.parametrize(("function", "workers"), [("asleep", 1), ("backtracking", 1), ("spinning", 2)])
def test_a_reward_function_that_never_returns_is_named(online_config, function, workers):
    settings = {"reward.function": f"{SCORERS}:{function}", "run.timeout": 5, "parallel.workers": workers}
    with pytest.raises(
        RunError, match=rf"rank 0 on \S+: stuck, in the reward function .* of step 1, at .*\({function}\)"
    ):
        drivetrain.online(online_config, settings)


@pytest.mark.parametrize("workers", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_the_command_exits_and_leaves_none_of_a_reward_s_processes(online_config, tmp_path, workers):
    tiny.write_jsonl(online_config["data.train"], [{"prompt": str(tmp_path / "pid")}])
    settings = {"reward.function": f"{SCORERS}:delegating", "run.timeout": 6, "parallel.workers": workers}
    result = subprocess.run(command("online", online_config, settings), capture_output=True, text=True, timeout=120)
    assert (result.returncode, "stuck, in the reward function" in result.stderr) == (1, True), result.stderr
    pid = int((tmp_path / "pid").read_text())
    wait_until(lambda: not alive(process for process in psutil.process_iter() if process.pid == pid), 5)


def test_a_frozen_rank_ends_the_run_but_a_suspended_job_goes_on(online_config):
    config = online_config | {"reward.function": f"{SCORERS}:low_ids", "parallel.workers": 2, "run.timeout": 6}
    with training(config, "online") as (launcher, below):
        for action in (signal.SIGSTOP, signal.SIGCONT):
            for process in (launcher, *below):
                process.send_signal(action)
            time.sleep(8 if action == signal.SIGSTOP else 2)
        assert launcher.poll() is None
        max(listening(below), key=lambda process: process.pid).suspend()
        wait_until(lambda: not alive([launcher, *below]), 45)
        code, messages = launcher.wait(), launcher.stderr.read()
    assert (code, "Traceback" in messages) == (1, False)
    assert re.search(
        r"rank 1 on \S+: no answer, .* last seen in .* of step \d+, at .*\n  rank 0 .* waiting for", messages
    )
