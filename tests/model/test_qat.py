"""Quantisation-aware training, against transformers running its export."""

import json
import math
from functools import partial

import pytest
import torch
from transformers import AutoModelForCausalLM, CompressedTensorsConfig

import drivetrain
from drivetrain import InputError
from drivetrain.checkpoints.source import ModelSource
from drivetrain.config.model import ModelConfig
from drivetrain.config.sections import OptimConfig
from drivetrain.engine.engine import Engine
from drivetrain.engine.hardware import ComputeSettings, choose_device
from drivetrain.engine.losses import CrossEntropyLoss
from drivetrain.engine.schedule import LrSchedule
from tests.support import tiny
from tests.support.marks import slow
from tests.support.ranks import losses, on_ranks

SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
TOKENS = torch.randint(0, tiny.VOCAB, (1, 40), generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny.make_model(tmp_path_factory.mktemp("qat"), **SIZES)


def make_engine(folder, scheme, mesh=None, device="cpu"):
    source = ModelSource(ModelConfig(source=str(folder)))
    source.train_through(scheme)
    return Engine(
        source, ComputeSettings(choose_device(device), "fp32", 90), LrSchedule(OptimConfig(lr=1e-2), 9), mesh=mesh
    )


def loaded(folder, **settings):
    model, info = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True, **settings)
    assert not any(info.values()), info
    return model


@pytest.mark.parametrize(
    ("kind", "scheme"),
    [
        ("llama", "int4"), ("llama-biased", "int8"), ("qwen3", "fp8"), ("qwen2-moe-mixed", "int8"), ("phi3", "int4"),
        *(slow(kind, "int4") for kind in ("mixtral", "qwen3-moe", "deepseek", "glm", "qwen3.5", "gemma2", "lfm2")),
        slow("qwen3-moe", "fp8"), slow("qwen3.5", "int8"), slow("deepseek", "int8"),
    ],
)  # fmt: skip
def test_transformers_loads_the_export_and_gives_what_was_trained(tmp_path, zoo_model, device, kind, scheme):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "moe_intermediate_size": 32}
    folder = tiny.make_model(tmp_path / "base", kind, **sizes) if kind in tiny.VARIANTS else zoo_model(kind)
    engine, examples = make_engine(folder, scheme, device=device), tiny.random_examples(4)
    engine.step(engine.forward_backward(examples, CrossEntropyLoss()))
    engine.export(tmp_path / "model")
    exported, ours = loaded(tmp_path / "model"), torch.cat(engine.logprobs(examples)).cpu()
    with torch.no_grad():
        theirs = torch.cat([tiny.plain_logprobs(exported, example.sequences[0]) for example in examples])
    torch.testing.assert_close(ours, theirs, rtol=0, atol=3e-5)
    again = torch.cat(tiny.make_engine(tmp_path / "model", frozen=True).logprobs(examples))
    torch.testing.assert_close(again, theirs, rtol=0, atol=3e-5)
    before, after = ((each / "model.safetensors").stat().st_size for each in (folder, tmp_path / "model"))
    rounded = sum(math.prod(engine.model.canonical_shapes[name]) for name in engine.source.spec.qat.matrices)
    assert before - after > 0.9 * rounded * (4 - (0.625 if scheme == "int4" else 1.25)) > 0


def test_the_masters_get_the_gradient_of_the_rounded_model(model, tmp_path):
    engine, examples = make_engine(model, "int4"), tiny.random_examples(4)
    engine.export(tmp_path / "model")
    oracle = loaded(tmp_path / "model", quantization_config=CompressedTensorsConfig(dequantize=True))
    weight, stored = oracle.model.layers[0].mlp.up_proj.weight, tiny.stored_weights(model)
    assert max(len(group.unique()) for group in weight.view(-1, 32)) <= 16
    assert 0.03 < (weight - stored["model.layers.0.mlp.up_proj.weight"]).norm() / weight.norm() < 0.12
    oracle.requires_grad_()
    (-torch.cat([tiny.plain_logprobs(oracle, example.sequences[0]) for example in examples]).mean()).backward()
    engine.forward_backward(examples, CrossEntropyLoss())
    tiny.assert_gradients_match(tiny.gradients(engine), tiny.oracle_gradients(oracle))
    tiny.assert_identical(dict(engine.model.gather_to_rank0(engine.model.masters)), stored)


def gradients_on(folder, scheme, mesh=None):
    engine = make_engine(folder, scheme, mesh)
    engine.forward_backward(tiny.random_examples(6), CrossEntropyLoss())
    return {name: grad.numpy() for name, grad in tiny.gradients(engine).items()}


@pytest.mark.parametrize(
    ("scheme", "layout"),
    [
        ("int4", {"workers": 4, "tp": 2}),
        slow("fp8", {"workers": 4, "tp": 2, "pp": 2}),
        slow("int8", {"workers": 6, "tp": 2}),
    ],
)
def test_a_layout_that_cuts_through_groups_rounds_as_one_process_does(model, scheme, layout):
    found, expected = on_ranks(partial(gradients_on, model, scheme), model, **layout), gradients_on(model, scheme)
    tiny.assert_gradients_match(*({n: torch.from_numpy(x) for n, x in each.items()} for each in (found, expected)))


def test_a_run_learns_from_its_unrounded_self_and_resumes_bit_for_bit(config, model, tmp_path):
    config |= {
        "train.qat": "int4",
        "distill.teacher": model,
        "train.steps": 6,
        "train.batch_size": 11,
        "optim.lr": 3e-4,
    }
    whole = drivetrain.sft(config, {"run.dir": tmp_path / "whole"})
    drivetrain.sft(config, {"run.stop_at": 2})
    resumed = drivetrain.sft(config)
    assert (resumed.model / "model.safetensors").read_bytes() == (whole.model / "model.safetensors").read_bytes()
    assert losses(resumed.folder) == losses(whole.folder)
    first, *_, last = (line["distill"] for line in tiny.metrics(whole.folder))
    assert 0 < last < 0.8 * first
    assert drivetrain.sft(config).step == 6
    assert json.loads((whole.model / "config.json").read_text())["quantization_config"]["ignore"] == ["lm_head"]


def test_the_reference_is_rounded_too(pair_config):
    run = drivetrain.dpo(pair_config, {"train.qat": "int4", "train.steps": 1})
    assert losses(run.folder) == [pytest.approx(math.log(2), abs=1e-6)]


@pytest.mark.parametrize(
    ("variant", "settings", "message"),
    [
        ("llama", {"lora.rank": 2}, "train.qat does not work with lora"),
        ("llama", {"optim.master_weights": False}, "train.qat needs optim.master_weights"),
        ("qwen3-moe", {"train.qat": "int4"}, "its rows are no multiple of 32"),
        ("gpt2", {}, "train.qat cannot export .* transposed or stacked"),
        ("mixtral", {"model.implementation": "transformers"}, "train.qat cannot export .*experts"),
    ],
)
def test_what_cannot_be_exported_is_refused_before_loading(config, model_of, variant, settings, message):
    with pytest.raises(InputError, match=message):
        drivetrain.sft(config, {"train.qat": "int8", "model.source": model_of(variant)}, settings)
    assert not config["run.dir"].exists()
