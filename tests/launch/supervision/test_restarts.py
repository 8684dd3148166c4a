"""What is tried again and what is not, and stopping on a signal or at a time limit."""

import os
import signal
import sys
import threading
import time
from functools import partial

import psutil
import pytest

import drivetrain
from drivetrain import InputError, RunError
from drivetrain.activity import current
from drivetrain.engine.engine import Engine
from drivetrain.launch import process
from drivetrain.recipes.selfplay.translation.translator import TreeSearch
from drivetrain.training import start
from drivetrain.training.run import Run
from tests.support import saboteur, tiny
from tests.support.faults import assert_undisturbed, incidents
from tests.support.ranks import alive, losses, training, wait_until
from tests.support.saboteur import Mishap


def raising(error, recipe, config, callback, mesh):
    if mesh.world.rank == 1:
        raise error
    mesh.world.barrier()


@pytest.mark.parametrize(
    ("error", "message", "restarts"),
    [
        (RuntimeError("CUDA error: unspecified launch failure"), "launch failure\nThis came again after a restart", 1),
        (KeyError("a bug"), "KeyError: 'a bug'$", 0),
        (InputError("bad input"), "^bad input$", 0),
    ],
    ids=["device", "bug", "input"],
)
def test_an_error_that_would_only_recur_is_not_tried_again(config, cli, monkeypatch, error, message, restarts):
    monkeypatch.setattr(start, "train", partial(raising, error))
    monkeypatch.setattr("drivetrain.launch.supervision.supervisor._GRACE_SECONDS", 0.2)
    with pytest.raises(InputError if isinstance(error, InputError) else RunError, match=message):
        drivetrain.sft(config, {"parallel.workers": 2})
    assert cli("report", config["run.dir"])[0] == (0 if restarts else 2)
    assert len(incidents(config["run.dir"])) == 2 * restarts
    monkeypatch.undo()
    assert drivetrain.sft(config).model  # the incidents alone are no obstacle


def crashing(steps, recipe, config, callback, mesh):
    """In one of the steps on each attempt."""
    next_batch = Run._next_batch

    def fatal(run):
        batch = next_batch(run)
        if mesh.world.rank == 1 and [run.step] == steps[current.restarts :][:1]:
            os.kill(os.getpid(), signal.SIGBUS)
        return batch

    Run._next_batch = fatal
    return saboteur._TRAIN(recipe, config, callback, mesh)


def test_a_crash_counts_as_recurring_only_in_the_very_same_step(config, monkeypatch):
    monkeypatch.setattr(start, "train", partial(crashing, [2, 3, 3]))
    with pytest.raises(RunError, match="This came again after a restart"):
        drivetrain.sft(config, {"parallel.workers": 2})
    assert [line["step"] for line in tiny.metrics(config["run.dir"], "incidents.jsonl")] == [2, 3, 3]


def test_restarts_are_limited(config, tmp_path, monkeypatch):
    monkeypatch.setattr(start, "train", saboteur.plan(tmp_path / "plan", [Mishap("kill", 2, 1), Mishap("kill", 3)]))
    with pytest.raises(RunError, match=r"rank 0 was ended by SIGKILL.*\nThe restarts are used up"):
        drivetrain.sft(config, {"parallel.workers": 2, "run.max_restarts": 1, "train.steps": 9})
    assert "SIGKILL" in (config["run.dir"] / "report.html").read_text()


def test_a_kill_for_want_of_memory_says_what_would_help(config, tmp_path, monkeypatch):
    monkeypatch.setattr(start, "train", saboteur.plan(plan := tmp_path / "plan", [Mishap("kill", 2, 1)]))
    monkeypatch.setattr(process, "_kills_for_memory", lambda: saboteur.happened(plan))
    with pytest.raises(RunError, match="out of memory, so the system ended rank 1") as caught:
        drivetrain.sft(config, {"parallel.workers": 2, "train": {"steps": 9, "micro_tokens": 99, "recompute": True}})
    assert "lower train.micro_tokens from 99" in str(caught.value) and "recompute" not in str(caught.value)
    assert [kind for kind, *_ in incidents(config["run.dir"])] == ["failure"]


def test_a_reward_s_forks_can_be_ended_and_do_not_outlive_or_block_its_rank(online_config, tmp_path):
    tiny.write_jsonl(online_config["data.train"], [{"prompt": str(tmp_path / "pid")}])
    settings = {"reward.function": "tests.support.scorers:with_helpers", "parallel.workers": 2, "run.timeout": 20}
    assert [kind for kind, *_ in incidents(drivetrain.online(online_config, settings).folder)] == ["crash"]
    assert not alive(each for each in psutil.process_iter() if each.pid == int((tmp_path / "pid").read_text()))


@pytest.mark.slow
def test_a_sigterm_to_every_process_of_a_program_saves(config, tmp_path):
    script = "import sys; from drivetrain.cli.main import main; main(sys.argv[3:])"
    with training(config | {"parallel.workers": 2}, before=(sys.executable, "-c", script)) as (launcher, below):
        os.killpg(launcher.pid, signal.SIGTERM)
        wait_until(lambda: not alive([launcher, *below]), 30)
        assert f"Step {len(losses(config['run.dir']))} is saved" in launcher.stderr.read()
        assert launcher.wait() == 143


def signalling(monkeypatch, owner, name, call, *numbers):
    original, calls = getattr(owner, name), []

    def method(*arguments):
        calls.append(None)
        for place, number in enumerate(numbers if len(calls) == call else ()):
            time.sleep(0.6 * place)
            os.kill(os.getpid(), number)
        return original(*arguments)

    monkeypatch.setattr(owner, name, method)


@pytest.mark.parametrize(("number", "ending"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)])
def test_a_signal_saves_the_step_and_then_ends_the_program(config, tmp_path, monkeypatch, number, ending):
    whole, before = drivetrain.sft(config, {"run.dir": tmp_path / "whole"}), signal.getsignal(number)
    signalling(monkeypatch, Engine, "forward_backward", 2, number)
    with pytest.raises(ending):
        drivetrain.sft(config)
    assert [path.name for path in config["run.dir"].glob("checkpoints/*")] == ["step-000002"]
    assert signal.getsignal(number) == before
    assert_undisturbed(drivetrain.sft(config).folder, whole.folder)


@pytest.mark.parametrize(
    ("method", "count"), [("forward_backward", 2), ("weights_changed", 1)], ids=["twice", "set-up"]
)
def test_ctrl_c_quits_at_once_if_repeated_or_before_the_first_step(config, cli, monkeypatch, method, count):
    signalling(monkeypatch, Engine, method, count, *[signal.SIGINT] * count)
    assert cli("sft", config)[0] == 130
    assert not list(config["run.dir"].glob("checkpoints/*"))


@pytest.mark.slow
def test_self_play_stops_in_its_cold_start_and_within_a_search(config_of, tmp_path, cli, monkeypatch):
    config = config_of("selfplay", {}) | {"selfplay.rounds": 1}
    whole = drivetrain.selfplay(config, {"run.dir": tmp_path / "whole"})
    signalling(monkeypatch, Engine, "forward_backward", 3, signal.SIGINT)
    signalling(monkeypatch, TreeSearch, "__call__", 1, signal.SIGINT)
    code, _, messages = cli("selfplay", config)
    assert (code, "In the cold start: Step 3 is saved" in messages) == (130, True)
    # The first group is saved. Of search.trees = 5 it has 4, as the two trees of a sentence stay together.
    assert (cli("selfplay", config)[0], len(drivetrain.trees(config["run.dir"]))) == (130, 4)
    assert_undisturbed(drivetrain.selfplay(config).folder, whole.folder)


def test_a_time_limit_saves_and_exits_0(config, cli):
    began = time.monotonic()
    code, _, messages = cli("sft", config, {"train.steps": 10**6, "run.time_limit": 2})
    step = len(losses(config["run.dir"]))
    assert (code, f"has reached run.time_limit. Step {step} is saved" in messages) == (0, True)
    assert time.monotonic() - began < 10


def test_a_run_in_another_thread_needs_no_signals(config):
    (thread := threading.Thread(target=drivetrain.sft, args=(config,))).start()
    thread.join()
    assert [line["step"] for line in tiny.metrics(config["run.dir"])] == [1, 2, 3]
