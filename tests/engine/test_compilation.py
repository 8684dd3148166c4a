"""Compiled layers: how often they compile, what they give, and what happens where they fail."""

import gc
import json
import subprocess
import weakref
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import pytest
import torch
from torch._dynamo.utils import counters

from drivetrain.config.hardware import HARDWARE
from drivetrain.config.sections import TrainConfig
from drivetrain.engine import compilation
from drivetrain.engine.hardware import ComputeSettings
from drivetrain.engine.losses import CrossEntropyLoss
from drivetrain.parallel.dims import ParallelDims
from drivetrain.planning.choice import choose, repays_compiling
from drivetrain.planning.workload import BatchStats, Workload
from tests.support import tiny
from tests.support.compiling import uneven_steps
from tests.support.decoding import decode, requests
from tests.support.marks import slow
from tests.support.oracles import plain_sft
from tests.support.ranks import command, losses, on_ranks

LORA = {"rank": 4, "dropout": 0.1}


@pytest.fixture(autouse=True)
def nothing_compiled():
    torch.compiler.reset()
    counters.clear()


@pytest.mark.parametrize(
    ("variant", "tuning", "graphs"),
    [
        ("qwen3", {}, 2),
        ("llama", {"lora": LORA, "recompute": True, "precision": "bf16"}, 2),
        ("qwen3-moe", {"recompute": True}, 5),
    ],
    ids=["dense", "lora", "experts"],
)
def test_fifty_uneven_batches_compile_once_without_a_graph_break(model_of, variant, tuning, graphs, device):
    engine = tiny.make_engine(model_of(variant), device, 120, compile=True, **tuning)
    assert uneven_steps(engine, 50) == (graphs, graphs, 0)


@dataclass
class OnRanks:
    folder: Path

    def __call__(self, mesh):
        engine = tiny.make_engine(self.folder, micro_tokens=120, mesh=mesh, compile=True, lora=LORA, recompute=True)
        return mesh.world.all_gather_object(uneven_steps(engine, 8))


@pytest.mark.parametrize(
    "layout",
    [{"workers": 2, "tp": 2}, slow({"workers": 4, "tp": 2, "ep": 2}), slow({"workers": 4, "cp": 2, "pp": 2})],
    ids=str,
)
def test_the_axes_bring_no_graph_break_and_no_recompilation(model_of, layout):
    for first, graphs, breaks in on_ranks(OnRanks(model_of("qwen2-moe")), model_of("qwen2-moe"), **layout):
        assert (first, breaks) == (graphs, 0) and graphs > 0


@pytest.mark.parametrize(("variant", "recompute"), [("qwen3", False), ("qwen2-moe", True)])
def test_gradients_equal_transformers(model_of, variant, recompute, device):
    examples = tiny.random_examples(7)
    engine = tiny.make_engine(model_of(variant), device, 90, compile=True, recompute=recompute)
    engine.forward_backward(examples, CrossEntropyLoss())
    tiny.assert_gradients_match(tiny.gradients(engine), plain_sft(tiny.oracle(model_of(variant)), examples)[1])
    assert not tiny.fell_back(engine)


def switch_adapters(model, mesh):
    examples = tiny.random_examples(3)
    engine = tiny.make_engine(model, mesh=mesh, compile=True, lora={"rank": 4}, offload=True)
    before = torch.cat(engine.logprobs(examples))
    engine.forward_backward(examples, CrossEntropyLoss())
    engine.step()
    with engine.as_base():
        assert torch.allclose(torch.cat(engine.logprobs(examples)), before, atol=1e-5)
    assert not torch.allclose(torch.cat(engine.logprobs(examples)), before, atol=1e-3)
    assert not tiny.fell_back(engine)


def test_adapters_switch_off_in_compiled_layers_that_fsdp_holds(model):
    on_ranks(partial(switch_adapters, model), model, offload=True)


def test_compiled_decoding_draws_the_same_and_lets_go_of_its_weights(model, device, monkeypatch):
    monkeypatch.setattr("drivetrain.generation.inference_model.packs_weights", lambda *arguments: False)
    engine = tiny.make_engine(model, device, compile=True)
    assert decode(engine, requests(5), samples=2) == decode(tiny.make_engine(model, device), requests(5), samples=2)
    assert counters["stats"]["unique_graphs"] == 2 and not tiny.fell_back(engine)
    gc.disable()
    try:
        layer = weakref.ref(engine._new_inference_model().stages[0].blocks[0])
        assert layer() is None
    finally:
        gc.enable()


def wrong_backend(graph, inputs):
    """Right in the forward pass only."""
    return lambda *inputs: [x + 0.1 * (x - x.detach()) for x in graph(*inputs)]


def missing_backend(graph, inputs):
    raise FileNotFoundError("no compiler")


@pytest.mark.parametrize(
    ("backend", "why"),
    [(wrong_backend, "differs from its reference by 10.00%"), (missing_backend, "FileNotFoundError: no compiler")],
)
def test_a_graph_that_fails_is_done_without(config, cli, tmp_path, monkeypatch, backend, why):
    compile = compilation._compile
    monkeypatch.setattr(compilation, "_compile", lambda method, _: compile(method, backend))
    code, _, messages = cli("sft", config, {"train.compile": True, "train.recompute": True})
    assert (code, messages.count(why)) == (0, 1), messages
    cli("sft", config, {"run.dir": tmp_path / "eager"})
    assert losses(config["run.dir"]) == losses(tmp_path / "eager")
    assert json.loads((tmp_path / "eager/config.json").read_text())["automatic"]["compile"] is False


def test_only_a_gpu_run_that_is_long_enough_compiles():
    spec = tiny.llama_spec(151_936, 1024, 3072, (16, 8, 128), 28)
    work, compute = Workload(spec, BatchStats(128, 190, 400, 200)), ComputeSettings(torch.device("cuda"), "bf16", 0)
    estimate = choose(work, ParallelDims(), compute, TrainConfig(), HARDWARE["h100"])
    assert [repays_compiling(estimate, steps) for steps in (20, 2000)] == [False, True]
    assert not repays_compiling(replace(estimate, hardware=HARDWARE["cpu"]), 10**6)


@pytest.mark.hub
@pytest.mark.slow
def test_smollm2_learns_gsm8k_through_the_fast_path_as_through_the_references(gsm8k, tmp_path, triton_device):
    """On a CPU the command runs Inductor's code and the interpreted kernels. A batch takes two chunks of the head."""
    settings = {"model.source": tiny.SMOLLM, "data.train": gsm8k / "sft.jsonl", "data.max_rows": 64, "optim.lr": 1e-4}
    settings |= {"train.steps": 4, "train.batch_size": 16, "train.micro_tokens": 4096, "train.precision": "fp32"}
    said = {}
    for name, flags in (("fast", {"train.compile": True}), ("plain", {"train.fast_kernels": False})):
        flags |= {"train.device": triton_device, "run.dir": tmp_path / name}
        said[name] = subprocess.run(command("sft", settings, flags), capture_output=True, text=True, check=True).stderr
    print(said["fast"], losses(tmp_path / "fast"), losses(tmp_path / "plain"), sep="\n")
    assert "Triton kernels, compiled layers" in said["fast"] and "reference instead" not in said["fast"]
    assert losses(tmp_path / "fast") == pytest.approx(losses(tmp_path / "plain"), rel=1e-4)
