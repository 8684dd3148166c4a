"""Runs with planted faults, and what must hold after them."""

import re

import pytest

import drivetrain
from tests.support import tiny
from tests.support.corpora import text_file
from tests.support.paths import EXAMPLE, FOLDERS, SCORERS


def incidents(folder):
    lines = tiny.metrics(folder, "incidents.jsonl") if (folder / "incidents.jsonl").exists() else []
    return [(line["kind"], line["step"], line["message"]) for line in lines]


STEPS, COLD = 24, 6
KINDS = ["kill"] * 4 + ["freeze"] * 3 + ["crash", "terminate", "nan"] + ["nan forward", "nan backward"] * 2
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
        common |= {"run.trace_collectives": True}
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
