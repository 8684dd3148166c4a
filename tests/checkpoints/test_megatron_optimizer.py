"""Taking over Adam's state from Megatron, against the moments that its live optimizer had."""

import re

import pytest
import torch
from safetensors.torch import load_file

import drivetrain
from drivetrain.checkpoints.megatron import buffers
from drivetrain.checkpoints.megatron.optimizer import MegatronOptimizer
from drivetrain.checkpoints.megatron.sharded_tensor import standard_name
from drivetrain.checkpoints.source import ModelSource
from drivetrain.config.model import PretrainModelConfig
from drivetrain.config.sections import OptimConfig
from drivetrain.engine.engine import Engine
from drivetrain.engine.hardware import ComputeSettings, choose_device
from drivetrain.engine.saved_state import state_of
from drivetrain.engine.schedule import LrSchedule
from drivetrain.errors import InputError
from tests.support import tiny

KNOWN = ["gpt_tp2", "llama_optim_full_tp2", "llama_optim_plain_pp2", "mixtral_ep2", "qwen2_tied_pp2"]


def opened(folder):
    source = ModelSource(PretrainModelConfig(source=str(folder)))
    return source, MegatronOptimizer(source.megatron, source.weights)


def live_moments(fixture, kind):
    """By standard name, for each layer and expert."""
    found = {}
    for key, tensor in load_file(fixture / "expected_optimizer.safetensors").items():
        each = {standard_name(key.removeprefix(f"{kind}.")): tensor} if key.startswith(f"{kind}.") else {}
        for axis in (r"(?<=^decoder\.layers\.)(?=\D)", r"(?<=\.experts\.)(?=\D)"):
            if any(re.search(axis, name) for name in each):
                each = {re.sub(axis, f"{at}.", name): x for name, xs in each.items() for at, x in enumerate(xs)}
        found |= each
    return found


@pytest.fixture
def onward(tmp_path):
    return {
        "data.train": "mock", "data.max_length": 32, "run.dir": tmp_path / "run", "train.steps": 13,
        "train.batch_size": 4, "train.seed": 5, "train.precision": "fp32", "train.device": "cpu",
        "optim.lr": 1e-3, "train.resume_source": True,
    }  # fmt: skip


@pytest.mark.parametrize("name", KNOWN)
def test_the_moments_are_exactly_megatrons(real, name):
    source, state = opened(real / name / "ckpt")
    assert state.steps == 10
    for kind in ("exp_avg", "exp_avg_sq"):
        live, count = live_moments(real / name, kind), 0
        for canonical in source.weights.parts:
            expected = source.weights.like(canonical, lambda at, rows, live=live: live[at][rows or slice(None)])
            assert torch.equal(state.read(kind, canonical), expected), canonical
            count += expected.numel()
        assert count == sum(map(torch.numel, live.values()))
    masters = {canonical: state.read("model", canonical) for canonical in source.weights.parts}
    assert all(torch.equal(master.bfloat16(), source.tensor(canonical)) for canonical, master in masters.items())
    assert any(not torch.equal(master, master.bfloat16().float()) for master in masters.values())


@pytest.mark.parametrize("name", ["llama_tp2_pp2", "llama_v015_tp2"])
def test_other_layouts_and_versions_map_onto_their_weights(real, name):
    source, state = opened(real / name / "ckpt")
    assert all(state.read("model", canonical) is not None for canonical in source.weights.parts)


def test_the_next_update_is_that_of_torchs_adam_with_that_state(real, onward, tmp_path, monkeypatch):
    onward |= {
        "model.source": real / "gpt_tp2/ckpt",
        "optim.schedule": "constant",
        "optim.clip": 0,
        "optim.weight_decay": 0,
    }
    seen, update = {}, Engine._update

    def recording(engine, gradients, *arguments):
        seen.update(
            {name: shard.view.clone() for name, shard in engine.model.shards(gradients).items() if name not in seen}
        )
        return update(engine, gradients, *arguments)

    monkeypatch.setattr(Engine, "_update", recording)
    betas = {"optim.betas": [0.9, 0.999], "optim.eps": 1e-8}
    drivetrain.pretrain(onward | betas | {"run.stop_at": 11})
    after, (_, state) = (
        tiny.stored_weights(drivetrain.convert(tmp_path / "run", tmp_path / "after")),
        opened(onward["model.source"]),
    )
    for name, gradient in seen.items():
        weight = torch.nn.Parameter(state.read("model", name))
        adam, weight.grad = torch.optim.Adam([weight], 1e-3), gradient
        adam.state[weight] = {"step": torch.tensor(10.0)} | {
            kind: state.read(kind, name) for kind in ("exp_avg", "exp_avg_sq")
        }
        adam.step()
        torch.testing.assert_close(after[name], weight.detach(), atol=1e-7, rtol=1e-6)

    resumed = drivetrain.pretrain(onward | betas)
    straight = drivetrain.pretrain(onward | betas | {"run.dir": tmp_path / "straight"})
    tiny.assert_identical(tiny.stored_weights(resumed.model), tiny.stored_weights(straight.model))


def test_the_state_reaches_the_device(real, device):
    source, state = opened(real / "gpt_tp2/ckpt")
    engine = Engine(source, ComputeSettings(choose_device(device), "fp32", 64), LrSchedule(OptimConfig(), 20))
    engine.take_over(state.read, state.steps)
    held = state_of(engine.model, engine.optimizer)
    for kind in ("model", "exp_avg", "exp_avg_sq"):
        for name in source.weights.parts:
            assert torch.equal(held[kind][name].view.cpu(), state.read(kind, name)), (kind, name)


@pytest.mark.slow
def test_any_layout_takes_the_same_state(real, onward, tmp_path):
    onward |= {"model.source": real / "mixtral_ep2/ckpt"}
    alone = drivetrain.pretrain(onward | {"run.dir": tmp_path / "alone"})
    split = drivetrain.pretrain(onward | {"parallel.workers": 2, "parallel.ep": 2})
    torch.testing.assert_close(tiny.stored_weights(split.model), tiny.stored_weights(alone.model), atol=1e-6, rtol=0)


def test_a_state_that_cannot_be_confirmed_is_refused_with_a_way_on(real, onward, cli, monkeypatch):
    onward |= {"model.source": real / "llama_v012_tp2/ckpt"}
    code, _, messages = cli("pretrain", onward)
    assert code == 2 and "fully_sharded_model_space" in messages and "set train.resume_optimizer to false" in messages
    code, _, messages = cli("pretrain", onward, {"train.resume_optimizer": False})
    assert code == 0 and "moments start anew" in messages

    monkeypatch.setattr(buffers, "_LOCAL", buffers._LOCAL[::-1])  # as a fork might order its modules
    with pytest.raises(InputError, match="no known order fits the weights"):
        opened(real / "gpt_tp2/ckpt")


def test_a_master_that_differs_anywhere_from_its_weight_is_refused(real, monkeypatch):
    _, state = opened(real / "qwen2_tied_pp2/ckpt")
    read = buffers.FlatState.read
    monkeypatch.setattr(buffers.FlatState, "read", lambda *a: read(*a).index_fill(0, torch.tensor(5), 9))
    with pytest.raises(InputError, match="does not round to that weight"):
        state.read("model", "model.layers.0.mlp.down_proj.weight")
