"""Seeded faults over every recipe and several layouts. A disturbed run ends bit for bit as an undisturbed one."""

import os
import random
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest

import drivetrain
from drivetrain.training import start
from tests.support import saboteur, tiny
from tests.support.faults import COLD, EACH, KINDS, RUNS, STEPS, assert_explained, assert_undisturbed
from tests.support.marks import slow
from tests.support.ranks import alive, wait_until
from tests.support.saboteur import Mishap

KINDS += ["full checkpoint"] * 2 + ["full log"] + ["damage"] * 3


def mishaps(number):
    """The runs share out five of each of `KINDS`."""
    (recipe, layout), kinds, rng = RUNS[number], KINDS * 5, random.Random(number)
    random.Random(0).shuffle(kinds)
    steps = sorted(rng.sample(range(2 - COLD if recipe == "selfplay" else 2, STEPS - 2 * EACH), EACH))
    ranks = {kind: 1 if kind in ("damage", "full log") else layout.get("workers", 1) for kind in KINDS}
    own = zip(kinds[number * EACH :], steps, strict=False)
    return [Mishap(kind, step, rng.randrange(ranks[kind]), number + step) for kind, step in own]


def in_session(leader):
    found = []
    for process in psutil.process_iter():
        with suppress(OSError):
            found += [process] * (os.getsid(process.pid) == leader)
    return alive(found)


def run_command(plan, recipe, config, before=(sys.executable,)):
    """The exit code and the messages, once no process is left."""
    words = [*before, saboteur.__file__, *tiny.words(plan, recipe, config)]
    with subprocess.Popen(words, stderr=subprocess.PIPE, text=True, start_new_session=True) as process:
        try:
            messages = process.communicate(timeout=900)[1]
            wait_until(lambda: not in_session(process.pid), 20)
        finally:
            for left in in_session(process.pid):
                left.kill()
    return process.returncode, messages


@pytest.mark.slow
@pytest.mark.parametrize(
    "number", range(len(RUNS)), ids=["-".join([r, *(f"{a}{n}" for a, n in x.items())]) for r, x in RUNS]
)
def test_five_faults_change_nothing(config_of, tmp_path, number):
    recipe, planned = RUNS[number][0], mishaps(number)
    config, plan = config_of(*RUNS[number]), tmp_path / "plan"
    whole = getattr(drivetrain, recipe)(config, {"run.dir": tmp_path / "whole", "run.timeout": 600}).folder
    saboteur.plan(plan, planned)
    # Only a signal or a disk that stays full ends the command. Then a user runs it again.
    for ending in [mishap.kind for mishap in planned if mishap.kind in ("terminate", "full log")] + [None]:
        code, messages = run_command(plan, recipe, config)
        assert (code, "Traceback" in messages) == ({"terminate": 143, "full log": 1, None: 0}[ending], False), messages
    print(f"\n{', '.join(f'{m.kind} on rank {m.rank}' for m in planned)}, in steps {saboteur.happened(plan)}")
    assert_undisturbed(config["run.dir"], whole)
    assert_explained(config["run.dir"], planned, saboteur.happened(plan))


@pytest.mark.parametrize(
    ("recipe", "layout", "planned"),
    [
        ("dpo", {"workers": 2}, [("nan backward", 2, 1), ("kill", 4, 1), ("full checkpoint", 5, 1), ("damage", 9, 0)]),
        slow("online", {"pp": 2, "workers": 2},
             [("nan", 1, 1), ("nan forward", 2), ("kill", 5), ("nan forward", 7, 1)]),
    ],
)  # fmt: skip
@pytest.mark.processes
def test_a_few_faults_change_nothing(config_of, tmp_path, monkeypatch, recipe, layout, planned):
    config, planned = config_of(recipe, layout) | {"train.steps": 12, "run.timeout": 600}, [Mishap(*m) for m in planned]
    whole = getattr(drivetrain, recipe)(config, {"run.dir": tmp_path / "whole"}).folder
    monkeypatch.setattr(start, "train", saboteur.plan(tmp_path / "plan", planned))
    assert_undisturbed(getattr(drivetrain, recipe)(config).folder, whole)
    assert_explained(config["run.dir"], planned, saboteur.happened(tmp_path / "plan"))


@pytest.mark.processes
def test_the_command_outlives_its_only_rank(config_of, tmp_path):
    config, planned = config_of("sft", {}) | {"run.timeout": 3}, [Mishap("kill", 4), Mishap("freeze", 7)]
    whole = drivetrain.sft(config, {"run.dir": tmp_path / "whole", "run.timeout": 600}).folder
    saboteur.plan(plan := tmp_path / "plan", planned)
    code, messages = run_command(plan, "sft", config)
    assert (code, messages.count("Restarting"), "% to restarts" in messages) == (0, 2, True), messages
    assert_undisturbed(config["run.dir"], whole)
    assert_explained(config["run.dir"], planned, saboteur.happened(plan))
    assert "no answer, so it is frozen" in (config["run.dir"] / "diagnosis.txt").read_text()
