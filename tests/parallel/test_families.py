"""The newer families under each axis and each pair of axes: one process's gradients, and its greedy text."""

import itertools
from functools import partial

import pytest
import torch

from drivetrain.config.objective import MoeLossConfig
from drivetrain.config.sections import OptimConfig, SamplingConfig
from drivetrain.engine.losses import CrossEntropyLoss
from tests.support import tiny
from tests.support.decoding import requests
from tests.support.layouts import AXES, layout_of
from tests.support.marks import slow
from tests.support.ranks import on_ranks

MOE = ["qwen3.5-moe", "deepseek", "glm", "gpt-oss"]
DROPOUT = {"dropout": 0.2, "attention_dropout": 0.2}
EXTRAS = {
    "plain": {},
    "lora": {"lora": {"rank": 2, "dropout": 0.1}, "model": DROPOUT},
    "muon": {"optim": OptimConfig(name="muon", lr=1e-2, eps=1e-2), "model": DROPOUT, "recompute": True},
}


def two_steps(folder, extra, mesh=None):
    """The gradients and greedy replies after an update, which any adapters and expert biases have had too."""
    settings = {"optim": OptimConfig(lr=1e-2, eps=1e-2)} | EXTRAS[extra]
    engine = tiny.make_engine(folder, micro_tokens=100 if mesh else 4096, mesh=mesh, **settings)
    moe, examples = engine.source.spec.moe, tiny.random_examples(5, replies=2)
    rate = 0.02 if moe and moe.sigmoid and extra != "lora" else 0
    loss = CrossEntropyLoss(moe and MoeLossConfig(balance=0.1, z_loss=0.01, bias_rate=rate))
    engine.step(engine.forward_backward(examples, loss))
    value, gradients = engine.forward_backward(examples, loss)["loss"].item(), tiny.gradients(engine)
    replies = engine.generate(requests(5), SamplingConfig(temperature=0, max_new_tokens=6))
    weights = engine.model.gather_to_rank0(engine.model.masters)
    biases = {name: tensor for name, tensor in weights if name.endswith("correction_bias")}
    return value, gradients, [reply.tokens for (reply,) in replies], biases


def all_cases(cases, mesh):
    return [two_steps(*case, mesh) for case in cases]


def check(cases, layout):
    for case, found in zip(cases, on_ranks(partial(all_cases, cases), cases[0][0], **layout), strict=True):
        loss, gradients, replies, biases = two_steps(*case)
        print(*case)
        assert found[0] == pytest.approx(loss, abs=1e-5)
        tiny.assert_gradients_match(found[1], gradients)
        assert found[2] == replies
        tiny.assert_identical(found[3], biases)


@pytest.mark.slow
@pytest.mark.parametrize("axes", [*zip(AXES), *itertools.combinations(AXES, 2)], ids="-".join)
def test_each_axis_and_each_pair_equal_one_process(model_of, axes):
    variants = MOE if "ep" in axes else [*tiny.FAMILIES, "deepseek-plain-queries"]
    check([(model_of(variant), extra) for variant in variants for extra in EXTRAS], layout_of(axes))


@pytest.mark.parametrize(
    ("layout", "variants"),
    [
        slow({"tp": 2, "cp": 2, "ep": 2}, MOE),
        ({"tp": 3}, ["qwen3.5", "qwen3", "gpt2", "gpt-oss"]),
        pytest.param({"pp": 3}, ["qwen3.5", "gpt2", "deepseek"], marks=pytest.mark.slow),
        pytest.param({"tp": 4, "workers": 8}, tiny.FAMILIES, marks=pytest.mark.slow),
        pytest.param({"cp": 3}, tiny.FAMILIES, marks=pytest.mark.slow),
        pytest.param({"cp": 4}, tiny.FAMILIES, marks=pytest.mark.slow),
    ],
    ids=["tp-cp-ep", "tp3", "pp3", "tp4-dp", "cp3", "cp4"],
)
def test_more_ranks_than_key_value_heads_and_other_awkward_layouts(model_of, layout, variants):
    """Most of these models have two key-value heads, and so has their DeltaNet."""
    check([(model_of(variant), extra) for variant, extra in zip(variants, itertools.cycle(EXTRAS))], layout)


def test_dropout_drops_its_share_and_only_in_training(model_of):
    examples, loss = tiny.random_examples(40), CrossEntropyLoss()
    plain, dropping = (tiny.make_engine(model_of("gpt2"), model=each) for each in ({}, {"dropout": 0.25}))
    seen = []
    block = dropping.model.stages[0].blocks[0]
    block.mlp_dropout.register_forward_hook(lambda module, inputs, out: seen.append((inputs[0], out)))
    assert dropping.evaluate(examples, loss)["loss"] == plain.evaluate(examples, loss)["loss"]
    for _ in range(2):
        dropping.step(dropping.forward_backward(examples, loss))
    (given, first), (_, second) = seen[1:]
    assert (first == 0).float().mean().item() == pytest.approx(0.25, abs=0.01)
    assert ((first == 0) & (second == 0)).float().mean().item() == pytest.approx(0.25**2, abs=0.01)
    torch.testing.assert_close(first[first != 0], given[first != 0] / 0.75)
