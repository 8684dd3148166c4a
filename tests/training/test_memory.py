"""Runs that have too little memory: what they change by themselves, and what they only name."""

import json
import re

import pytest
import torch

import drivetrain
from drivetrain import RunError
from drivetrain.checkpoints.locate import model_folder
from drivetrain.config.model import ModelConfig
from drivetrain.engine import engine
from drivetrain.engine.engine import Engine
from drivetrain.engine.losses import CrossEntropyLoss
from drivetrain.planning import local
from tests.support import tiny
from tests.support.marks import slow
from tests.support.ranks import losses


def limited(monkeypatch, fits):
    """A pass fails unless `fits(engine)`, and only after it has added gradients."""
    run = Engine._run_passes

    def failing(self, *arguments):
        run(self, *arguments)
        if not fits(self):
            raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(Engine, "_run_passes", failing)


def incidents(run):
    return [line for line in tiny.metrics(run.folder, "incidents.jsonl") if line["kind"] == "memory"]


@pytest.mark.parametrize("precision", ["fp32", slow("bf16")])
def test_a_step_is_tried_again_with_less_and_a_resumed_run_starts_there(config, tmp_path, monkeypatch, precision):
    config |= {"train.steps": 4, "train.precision": precision, "optim.lr": 1e-3, "data.split": "80,20"}
    plain = drivetrain.sft(config, {"run.dir": tmp_path / "plain"})
    limited(monkeypatch, lambda engine: not torch.is_grad_enabled() or engine.compute.recompute)
    whole = drivetrain.sft(config, {"run.dir": tmp_path / "whole"})
    assert losses(whole.folder) == pytest.approx(losses(plain.folder), rel=1e-5 if precision == "fp32" else 1e-2)
    norms = ([line["grad_norm"] for line in run.metrics if "loss" in line] for run in (whole, plain))
    assert next(norms) == pytest.approx(next(norms), rel=1e-4 if precision == "fp32" else 3e-2)
    *halved, last = (line["message"] for line in incidents(whole))
    assert halved and all("train.micro_tokens" in each for each in halved) and last.endswith("train.recompute = true")

    drivetrain.sft(config, {"run.stop_at": 2})
    resumed = drivetrain.sft(config)
    assert len(incidents(resumed)) == len(incidents(whole))
    tiny.assert_identical(tiny.stored_weights(resumed.model), tiny.stored_weights(whole.model))


def test_so_is_the_reference_s_pass(pair_config, monkeypatch):
    limited(monkeypatch, lambda engine: engine.optimizer or engine.compute.micro_tokens < 150)
    assert incidents(drivetrain.dpo(pair_config, {"train.steps": 1}))


def short_of_memory_on_rank_1(config, run):
    passes = engine.run_passes

    def failing(model, examples, compute, *rest):
        if model.mesh.world.rank == 1 and compute.micro_tokens > 80:
            raise torch.OutOfMemoryError("CUDA out of memory")
        passes(model, examples, compute, *rest)

    engine.run_passes = failing
    for batch in run.steps():
        run.update(batch, CrossEntropyLoss())


def test_with_several_ranks_the_run_restarts_with_less(config, tmp_path):
    config |= {"train.steps": 2, "train.batch_size": 8, "optim.lr": 1e-3}
    plain = drivetrain.sft(config, {"run.dir": tmp_path / "plain"})
    run = drivetrain.train(
        drivetrain.recipe(data="conversations")(short_of_memory_on_rank_1), config, {"parallel.workers": 2}
    )
    assert losses(run.folder) == pytest.approx(losses(plain.folder), rel=1e-5)
    assert json.loads((run.folder / "out-of-memory/rank-1.json").read_text())["micro_tokens"] <= 80 and incidents(run)


def test_gradients_of_an_earlier_call_are_not_dropped_for_a_retry(model, monkeypatch):
    trained = tiny.make_engine(model)
    trained.forward_backward(tiny.random_examples(4), CrossEntropyLoss())
    limited(monkeypatch, lambda engine: engine.compute.micro_tokens < 4096)
    with pytest.raises(torch.OutOfMemoryError):
        trained.forward_backward(tiny.random_examples(4), CrossEntropyLoss())


def test_when_nothing_is_left_the_error_names_the_least_lossy_change(config, monkeypatch):
    """The shape's weights and moments are most of its estimate."""
    shape = {"model.init": "random", "model.shape": {"hidden_size": 1024, "intermediate_size": 4096}}
    monkeypatch.setattr(engine, "run_passes", lambda *_: torch.empty(2**50))
    with pytest.raises(RunError, match=r"(?s)out of memory; these would help.*least lossy .*: --optim.state bf16$"):
        drivetrain.sft(config, shape)


def test_a_run_recomputes_only_as_many_layers_as_it_must(config, monkeypatch):
    config |= {"model": {"init": "random", "shape": {"num_hidden_layers": 12}}, "train.steps": 1}
    sizes = [
        drivetrain.plan(
            "sft", config, {"train.micro_tokens": 256, "train.recompute_layers": n}, devices=1, memory=9
        ).layouts[0]
        for n in (4, 5)
    ]
    monkeypatch.setattr(local, "total_share", lambda mesh: (sizes[0].peak + sizes[1].peak) / 2 / 0.95 * 2**30)
    run = drivetrain.sft(config, {"train.micro_tokens": 256})
    assert json.loads((run.folder / "config.json").read_text())["automatic"]["recompute_layers"] == 5


@pytest.mark.parametrize(
    ("memory", "settings", "flags"),
    [
        (130, {}, "--optim.state bf16"),
        (112, {}, "--optim.state int8"),
        (80, {}, "--optim.state int8 --optim.master_weights false"),
        (24, {}, "--lora.rank 16"),
        (16, {}, "--lora.rank 16 --model.quantize int8"),
        (10, {"lora.rank": 16}, "--model.quantize nf4"),
    ],
)
def test_plan_names_the_least_lossy_change_and_it_fits(tmp_path, memory, settings, flags):
    (tmp_path / "config.json").write_bytes((model_folder(ModelConfig(source="preset:8b")) / "config.json").read_bytes())
    given = {"model.source": tmp_path, "data.max_length": 2048} | settings
    plan = drivetrain.plan("sft", given, devices=1, memory=memory, hardware="h100")
    assert not plan.layouts and f"{flags}, the least lossy of the choices that change the result" in plan.remedies
    taken = {
        key: json.loads(value) if value in ("16", "false") else value
        for key, value in re.findall(r"--(\S+) (\S+)", flags)
    }
    assert drivetrain.plan("sft", given, taken, devices=1, memory=memory, hardware="h100").layouts
