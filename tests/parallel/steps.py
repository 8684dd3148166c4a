"""Two steps with several features at once, on ranks and in one process, for the tests of how a step is divided."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest
import torch

from drivetrain.checkpoints.source import ModelSource
from drivetrain.config.lora import LoraConfig
from drivetrain.config.model import ModelConfig
from drivetrain.config.objective import MoeLossConfig, MtpConfig
from drivetrain.config.sections import OptimConfig, PreferenceConfig
from drivetrain.data.example import Example, TokenSequence, with_column
from drivetrain.engine.engine import Engine
from drivetrain.engine.hardware import ComputeSettings
from drivetrain.engine.losses import CrossEntropyLoss, PairwiseLoss
from drivetrain.engine.schedule import LrSchedule
from tests.support import tiny
from tests.support.ranks import on_ranks


@dataclass(frozen=True)
class Case:
    folder: object
    task: str = "sft"  # or "dpo", or "mtp" for multi-token prediction
    count: int = 12  # of short examples
    long: tuple[int, ...] = (70, 130)  # the lengths of further ones
    lora: bool = False
    dropout: bool = False


def of_length(length, replies=1):
    ids = np.random.default_rng(length).integers(0, tiny.VOCAB, (replies, length + 1)).tolist()
    prompt = ids[0][: length // 3]
    sequences = (TokenSequence.completing(prompt, each[length // 3 :]) for each in ids)
    return Example(tuple(TokenSequence(each.tokens, each.targets, reply) for reply, each in enumerate(sequences)))


def two_steps(case, mesh=None, micro_tokens=4096, precision="fp32", **compute):
    """The second step's metrics and gradients, and the examples' scores before it."""
    dropout = {"dropout": 0.2, "attention_dropout": 0.2} if case.dropout else {}
    source = ModelSource(ModelConfig(source=str(case.folder), **dropout))
    source.add_mtp_layers(2 * (case.task == "mtp"))
    lora = LoraConfig(rank=2, dropout=0.1 * case.dropout) if case.lora else None
    settings = ComputeSettings(torch.device("cpu"), precision, micro_tokens, **compute)
    engine = tiny.traced(Engine(source, settings, LrSchedule(OptimConfig(lr=1e-2, eps=1e-2), 10), mesh=mesh, lora=lora))

    replies = 1 + (case.task == "dpo")
    examples = tiny.random_examples(case.count, replies=replies) + [of_length(each, replies) for each in case.long]
    moe = source.spec.moe and MoeLossConfig(balance=0.1, z_loss=0.01)
    loss = CrossEntropyLoss(moe)
    if case.task == "dpo":
        examples = with_column(examples, "reference", engine.logprobs(examples))
        loss = PairwiseLoss(PreferenceConfig(nll_weight=0.5))
    elif case.task == "mtp":
        examples, loss = [example.unshared(0) for example in examples], CrossEntropyLoss(moe, mtp=MtpConfig(depth=2))
    engine.step(engine.forward_backward(examples, loss))
    scores = torch.cat(engine.logprobs(examples))
    metrics = {name: value.item() for name, value in engine.forward_backward(examples, loss).items()}
    assert not tiny.fell_back(engine)
    return metrics, tiny.gradients(engine), scores


def _all_steps(runs, mesh):
    return [two_steps(case, mesh, **compute) for case, compute in runs]


def assert_as_one_process(layout, *runs):
    """Each run is a case, and the compute settings that the ranks have for it."""
    found = on_ranks(partial(_all_steps, runs), runs[0][0].folder, **layout)
    for (case, compute), (metrics, gradients, scores) in zip(runs, found, strict=True):
        print(layout, case, compute)
        expected = two_steps(case)
        assert metrics == pytest.approx(expected[0], rel=1e-5, abs=1e-5)
        tiny.assert_gradients_match(gradients, expected[1])
        torch.testing.assert_close(scores, expected[2], rtol=1e-5, atol=1e-5)


def random_cases(rng, model_of):
    """One for each kind of mixer and each task."""
    tasks = {"qwen3.5-moe": ["sft", "dpo"], "gpt-oss": ["sft", "dpo"], "deepseek": ["dpo"], "qwen2-moe-mixed": ["mtp"]}
    for variant, choices in tasks.items():
        task = rng.choice(choices)
        lora = task != "mtp" and rng.random() < 0.5
        yield Case(model_of(variant), task, rng.choice([1, 3, 6]), lora=lora, dropout=rng.random() < 0.5)
