"""Seeded faults over every recipe and several layouts. A disturbed run ends bit for bit as an undisturbed one."""

import os
import random
import re
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest

import drivetrain
import saboteur
import tiny
from drivetrain.training import start
from ranks import alive, wait_until
from saboteur import Mishap
from test_online import SCORERS
from test_pretrain import text_file
from test_selfplay import EXAMPLE, FOLDERS

STEPS, COLD = 24, 6
KINDS = ["kill"] * 4 + ["freeze"] * 3 + ["crash", "terminate", "nan"] + ["nan forward", "nan backward"] * 2
KINDS += ["full checkpoint"] * 2 + ["full log"] + ["damage"] * 3
LAYOUTS = {
    "sft": [{}, {"workers": 2}, {"tp": 2, "workers": 4}, {"pp": 2, "ep": 2, "workers": 4}],
    "dpo": [{}, {"workers": 3, "shards": 1}, {"cp": 2, "workers": 2}, {"pp": 2, "workers": 2}],
    "pretrain": [{}, {"workers": 2}, {"tp": 2, "workers": 2}, {"ep": 2, "workers": 2}],
    "online": [{}, {"workers": 2}, {"tp": 2, "workers": 2}, {"pp": 2, "ep": 2, "workers": 4}],
    "selfplay": [{}, {"workers": 2}, {"pp": 2, "workers": 2}, {"workers": 2, "shards": 1}],
}
RUNS = [(recipe, layout) for recipe, layouts in LAYOUTS.items() for layout in layouts]
EACH = len(KINDS) * 5 // len(RUNS)


@pytest.fixture(scope="session")
def translator(tmp_path_factory):
    return drivetrain.selfplay(*EXAMPLE, {"run.dir": tmp_path_factory.mktemp("cold"), "run.stop_at": 1}).folder / "cold"


@pytest.fixture
def config_of(request, config, model_of, tmp_path):
    def settings(recipe, layout):
        common = {"run.save_every": 2, "run.timeout": 10, "run.max_restarts": EACH, "optim.lr": 1e-3}
        common |= {f"parallel.{axis}": size for axis, size in layout.items()}
        model = {"model.source": model_of("mixtral" if "ep" in layout else "llama"), "train.steps": STEPS}
        held = {"data.split": "9,2", "run.eval_every": 5, "run.keep_best": True}
        if recipe == "selfplay":
            own = FOLDERS | {"model.source": request.getfixturevalue("translator"), "data.max_rows": 8}
            own |= {"cold.steps": COLD, "cold.max_rows": 8, "selfplay.rounds": STEPS // 3, "selfplay.sentences": 12}
            own |= {"search.scorer": "chrf", "search.trees": 5, "search.expansions": 2, "sampling.max_new_tokens": 16}
            return config | common | own | {"sampling.temperature": 1.0}
        if recipe == "pretrain":
            own = {"data.train": text_file(tmp_path / "text.jsonl", 60), "data.max_length": 16, "optim.name": "muon"}
            own |= {"data.cache": tmp_path / "cache", "run.peak_tflops": 1}
            return (
                config
                | common
                | model
                | own
                | ({"moe.balance": 0.01, "moe.balance_over": "step"} if "ep" in layout else {})
            )
        own = {"data.train": tiny.write_jsonl(tmp_path / "pairs.jsonl", tiny.pair_rows(11))} if recipe == "dpo" else {}
        if recipe == "online":
            own = {"reward.function": f"{SCORERS}:low_ids", "sampling.max_new_tokens": 8, "online.updates": 3}
        return config | common | model | held | own

    return settings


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


def assert_undisturbed(found, expected):
    for model in sorted(file.parent.name for file in expected.glob("*/model.safetensors")):
        tiny.assert_identical(tiny.stored_weights(found / model), tiny.stored_weights(expected / model))
    timed = re.compile("seconds|per_second|mfu")
    for file in (file.relative_to(expected) for file in expected.rglob("*.jsonl")):
        if file.name not in ("timings.jsonl", "incidents.jsonl"):
            lines = (tiny.metrics(folder, file) for folder in (found, expected))
            ours, theirs = ([{k: v for k, v in line.items() if not timed.search(k)} for line in each] for each in lines)
            assert ours == theirs, file
    steps = [line["step"] for line in tiny.metrics(found) if "loss" in line]
    assert steps == [line["step"] for line in tiny.metrics(found, "timings.jsonl")] == list(range(1, len(steps) + 1))


def assert_explained(folder, planned, steps):
    """Each fault has its incident, which names the rank."""
    incidents = tiny.metrics(folder, "incidents.jsonl")
    expected = {
        "kill": ("crash", "rank {} was ended by SIGKILL|lost rank {}"),
        "crash": ("crash", r"rank {} was ended by signal 11"),
        "freeze": ("hang", r"rank {} on \S+: no answer"),
        "terminate": ("stopped", "SIGTERM"),
        "nan forward": ("transient", r"a transient fault of rank {} on \S+; the good"),
        "nan backward": ("transient", r"a transient fault of rank {} on \S+; the good"),
        "full checkpoint": ("unsaved", "No space left"),
        "full log": ("failure", "cannot write"),
        "damage": ("damaged", "goes back to step"),
    }
    assert len(steps) == len(planned)
    for mishap in (each for each in planned if each.kind in expected):
        kind, pattern = expected[mishap.kind]
        pattern = pattern.replace("{}", str(mishap.rank))
        matching = [each for each in incidents if each["kind"] == kind and re.search(pattern, each["message"])]
        assert matching, (mishap, incidents)
        incidents.remove(matching[0])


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
        ("online", {"pp": 2, "workers": 2}, [("nan", 1, 1), ("nan forward", 2), ("kill", 5), ("nan forward", 7, 1)]),
    ],
)  # fmt: skip
def test_a_few_faults_change_nothing(config_of, tmp_path, monkeypatch, recipe, layout, planned):
    config, planned = config_of(recipe, layout) | {"train.steps": 12, "run.timeout": 600}, [Mishap(*m) for m in planned]
    whole = getattr(drivetrain, recipe)(config, {"run.dir": tmp_path / "whole"}).folder
    monkeypatch.setattr(start, "train", saboteur.plan(tmp_path / "plan", planned))
    assert_undisturbed(getattr(drivetrain, recipe)(config).folder, whole)
    assert_explained(config["run.dir"], planned, saboteur.happened(tmp_path / "plan"))


def test_the_command_outlives_its_only_rank(config_of, tmp_path):
    config, planned = config_of("sft", {}) | {"run.timeout": 3}, [Mishap("kill", 4), Mishap("freeze", 7)]
    whole = drivetrain.sft(config, {"run.dir": tmp_path / "whole", "run.timeout": 600}).folder
    saboteur.plan(plan := tmp_path / "plan", planned)
    code, messages = run_command(plan, "sft", config)
    assert (code, messages.count("Restarting"), "% to restarts" in messages) == (0, 2, True), messages
    assert_undisturbed(config["run.dir"], whole)
    assert_explained(config["run.dir"], planned, saboteur.happened(plan))
    assert "no answer, so it is frozen" in (config["run.dir"] / "diagnosis.txt").read_text()
