"""Where the time goes, and which rank is slow."""

import time

import numpy as np
import pytest

import drivetrain
from drivetrain.model.layers import RMSNorm
from drivetrain.training import start
from drivetrain.training.monitoring import stragglers
from tests.support import tiny
from tests.support.faults import incidents

TRAIN = start.train


def dragging(recipe, config, callback, mesh):
    stragglers._SECONDS = 0
    if mesh.world.rank == 1:
        forward = RMSNorm.forward
        RMSNorm.forward = lambda norm, x: time.sleep(0.03) or forward(norm, x)
    return TRAIN(recipe, config, callback, mesh)


@pytest.mark.parametrize("layout", [{"workers": 2}, pytest.param({"pp": 2, "tp": 2}, marks=pytest.mark.slow)])
def test_a_slow_rank_is_named_once_and_the_time_is_accounted_for(config, cli, monkeypatch, layout):
    monkeypatch.setattr(start, "train", dragging)
    began = time.time()
    flags = {f"parallel.{axis}": size for axis, size in layout.items()}
    code, _, messages = cli("sft", config, flags, {"train.steps": 10})
    ((kind, _, message),) = incidents(config["run.dir"])
    assert (code, kind, message[:10], "% to waiting for other ranks" in messages) == (
        0,
        "straggler",
        "rank 1 on ",
        True,
    )
    lines = tiny.metrics(config["run.dir"], "timings.jsonl")
    assert sum(sum(line["seconds"].values()) for line in lines) == pytest.approx(lines[-1]["ended"] - began, abs=0.5)
    assert min(line["waiting"] for line in lines) > 0.03


def test_a_run_alone_waits_for_nobody(config):
    lines = tiny.metrics(drivetrain.sft(config, {"data.split": "9,2"}).folder, "timings.jsonl")
    assert [line["waiting"] for line in lines] == [0, 0, 0]
    assert lines[-1]["seconds"].keys() == {"the forward and backward passes", "the update", "evaluation", "other"}


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("slowness", [1, 1.6])
def test_uneven_work_noise_and_hiccups_make_no_straggler_but_slowness_does(seed, slowness):
    rng = np.random.default_rng(seed)
    size = rng.integers(2, 9)
    slow, watch, said = rng.integers(size), stragglers.Stragglers([f"node{n}" for n in range(size)]), []
    shares = rng.uniform(0.5, 1, size)
    shares[slow] = 1
    for step in range(60):
        work = shares * rng.uniform(0.95, 1.05, size)
        seconds = (0.05 + work) * rng.uniform(0.95, 1.05, size)
        seconds[slow] *= slowness
        seconds[rng.integers(size)] += 9 * (step % 7 == 0)
        said += watch.note((work * 1e9).tolist(), seconds.tolist())
    assert [text.partition(" is slow")[0] for text in said] == [f"rank {slow} on node{slow}"] * (slowness > 1)
