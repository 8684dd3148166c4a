"""Partial recomputation, offloaded inputs and tiled MLPs, which change nothing but the memory."""

from functools import partial

import pytest
import torch

from drivetrain.engine import offload
from drivetrain.engine.losses import CrossEntropyLoss
from tests.support import tiny
from tests.support.ranks import on_ranks

ALL = {"recompute": True, "offload_activations": True, "mlp_tile": 17}
LORA = {"rank": 3, "dropout": 0.3}


def step(folder, settings, mesh=None, device="cpu"):
    """The gradients of the second step, at which no adapter's is zero."""
    engine = tiny.make_engine(folder, device, 120, mesh=mesh, **settings)
    if engine.model.lora:
        with torch.no_grad():
            for name, shard in engine.model.shards(engine.model.optimized).items():
                shard.view.add_(0.05 * name.endswith("lora_B.weight"))
    engine.forward_backward(tiny.random_examples(6, replies=2), CrossEntropyLoss())
    assert not tiny.fell_back(engine)
    return {name: grad.numpy() for name, grad in tiny.gradients(engine).items()}


def assert_same(found, expected):
    tiny.assert_gradients_match(*({n: torch.from_numpy(x) for n, x in each.items()} for each in (found, expected)))


@pytest.mark.parametrize(
    ("variant", "lora", "settings"),
    [
        ("llama", None, {"recompute": True, "recompute_layers": 2, "offload_activations": True}),
        ("qwen2-moe-mixed", None, {"mlp_tile": 17}),
        ("qwen2-moe-mixed", LORA, ALL),
        pytest.param("qwen3", LORA, ALL | {"compile": True}, marks=pytest.mark.slow),
    ],
)
def test_the_gradients_are_the_plain_ones(model_of, device, monkeypatch, variant, lora, settings):
    monkeypatch.setattr(offload, "_PIECE", 1000)
    folder = model_of(variant)
    assert_same(step(folder, settings | {"lora": lora}, device=device), step(folder, {"lora": lora}, device=device))


def test_so_they_are_for_a_transformers_model(zoo_model, monkeypatch):
    copies = []
    monkeypatch.setattr(offload, "host_like", lambda x: copies.append(x.shape) or torch.empty_like(x))
    folder = zoo_model("gemma2")
    assert_same(step(folder, {"recompute": True, "offload_activations": True}), step(folder, {}))
    assert copies


@pytest.mark.parametrize(
    "layout",
    [{"workers": 4, "pp": 2, "ep": 2}, pytest.param({"workers": 4, "tp": 2, "cp": 2}, marks=pytest.mark.slow)],
)
def test_and_under_a_layout(model_of, layout):
    folder = model_of("qwen2-moe-mixed")
    assert_same(on_ranks(partial(step, folder, ALL), folder, **layout), step(folder, {}))


def test_only_the_first_layers_run_twice(model):
    engine, calls = tiny.make_engine(model, recompute=True, recompute_layers=2), []
    for index, block in enumerate(engine.model.stages[0].blocks):
        block.mixer.register_forward_pre_hook(lambda *_, index=index: calls.append(index))
    engine.forward_backward(tiny.random_examples(2), CrossEntropyLoss())
    assert calls == [0, 1, 2, 1, 0]


def test_an_input_is_fetched_while_the_next_layer_runs_backward(model, monkeypatch):
    engine, events = tiny.make_engine(model, recompute=True, offload_activations=True), []
    copy = offload._Offloaded._copy

    def recorded(saved, destinations, sources):
        events.append("out" if destinations is saved._host else "in")
        copy(saved, destinations, sources)

    monkeypatch.setattr(offload._Offloaded, "_copy", recorded)
    for index, block in enumerate(engine.model.stages[0].blocks):
        block.mixer.register_forward_pre_hook(lambda *_, index=index: events.append(index))
    engine.forward_backward(tiny.random_examples(2), CrossEntropyLoss())
    assert events == ["out", 0, "out", 1, "out", 2, "in", 2, "in", 1, 0]
