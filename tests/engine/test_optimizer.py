import pytest
import torch
import transformers

import drivetrain
from drivetrain import InputError
from drivetrain.config.sections import OptimConfig
from drivetrain.engine.losses import CrossEntropyLoss
from drivetrain.engine.schedule import LrSchedule
from drivetrain.model.canonical import canonical
from drivetrain.parallel.weights import square_sum
from tests.support import tiny


@pytest.mark.parametrize("clip", [0, 0.3, 100])
def test_updates_equal_torch_adamw_with_clipping(model, clip, device):
    settings = OptimConfig(lr=1e-2, schedule="constant", weight_decay=0.5, clip=clip, betas=(0.8, 0.9), eps=1e-3)
    engine, plain = tiny.make_engine(model, device, 90, optim=settings), tiny.oracle(model)
    groups = [
        {"params": [p for p in plain.parameters() if p.ndim > 1], "weight_decay": 0.5},
        {"params": [p for p in plain.parameters() if p.ndim == 1], "weight_decay": 0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=1e-2, betas=(0.8, 0.9), eps=1e-3)
    for step in range(4):
        examples = tiny.random_examples(5, seed=step)
        (-torch.cat([tiny.plain_logprobs(plain, example.sequences[0]) for example in examples]).mean()).backward()
        norm = torch.nn.utils.clip_grad_norm_(plain.parameters(), clip or torch.inf)
        optimizer.step()
        optimizer.zero_grad()
        engine.forward_backward(examples, CrossEntropyLoss())
        assert engine.step().metrics["grad_norm"] == pytest.approx(norm.item(), rel=1e-5)
    for name, weight in canonical(engine.model.stages[0], engine.model.masters).items():
        torch.testing.assert_close(weight.cpu(), plain.get_parameter(name), rtol=0, atol=1e-5)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_non_finite_gradient_touches_nothing(model, bad, device):
    engine = tiny.make_engine(model, device, optim=OptimConfig(lr=1e-2, weight_decay=0.1))
    before = {name: weight.clone() for name, weight in engine.model.masters.items()}
    engine.forward_backward(tiny.random_examples(3), CrossEntropyLoss())
    engine.model.masters["norm.weight"].grad[0] = bad
    assert not engine.step().applied
    tiny.assert_identical(engine.model.masters, before)
    assert not any(moment.any() for moments in engine.optimizer.moments.values() for moment in moments.values())


def test_the_norm_of_a_large_tensor_is_exact():
    assert square_sum([torch.full((40_000, 500), 0.1)]).sqrt().item() == pytest.approx(0.1 * 2e7**0.5, rel=1e-6)


@pytest.mark.parametrize(
    ("settings", "name", "arguments"),
    [
        ({"schedule": "constant"}, "constant_with_warmup", {}),
        ({"schedule": "linear"}, "linear", {}),
        ({"schedule": "cosine"}, "cosine", {}),
        ({"schedule": "cosine", "min_lr": 0.25}, "cosine_with_min_lr", {"min_lr": 0.25}),
        (
            {"schedule": "wsd", "decay_steps": 7, "min_lr": 0},
            "warmup_stable_decay",
            {"num_decay_steps": 7, "decay_type": "linear"},
        ),
    ],
)
@pytest.mark.parametrize(("warmup", "steps"), [({}, 0), ({"warmup_steps": 4}, 4), ({"warmup_ratio": 0.11}, 3)])
def test_schedules_equal_transformers(settings, name, arguments, warmup, steps):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    theirs = transformers.get_scheduler(name, optimizer, steps, 20, arguments).lr_lambdas[0]
    ours = LrSchedule(OptimConfig(lr=1.0, **settings, **warmup), 20)
    assert [ours(step + 1) for step in range(20)] == pytest.approx([theirs(step) for step in range(20)])


def test_a_decay_that_ends_early_stays_at_the_floor():
    schedule = LrSchedule(OptimConfig(lr=1.0, min_lr=0.2, warmup_steps=2, decay_steps=6), 9)
    assert [schedule(step) for step in range(1, 10)] == pytest.approx([0, 0.5, 1, 0.8, 0.6, 0.4, 0.2, 0.2, 0.2])


@pytest.mark.parametrize(
    ("settings", "steps"),
    [
        ({"warmup_steps": 5, "decay_steps": 5}, 10),
        ({"schedule": "wsd", "warmup_steps": 5, "decay_steps": 6}, 10),
        ({"schedule": "constant", "decay_steps": 5}, 10),
        ({"warmup_ratio": 0.1}, 1),
    ],
)
def test_schedules_that_contradict_themselves_are_refused(settings, steps):
    with pytest.raises(InputError):
        LrSchedule(OptimConfig(**settings), steps)


def test_min_lr_is_held_against_the_default_rate_that_lora_raises(config):
    config = {key: value for key, value in config.items() if key != "optim.lr"} | {"optim.min_lr": 5e-5}
    with pytest.raises(InputError, match=r"optim.min_lr \(5e-05\) is above optim.lr \(2e-05\)"):
        drivetrain.sft(config)
    rates = [line["lr"] for line in drivetrain.sft(config, {"lora.rank": 2, "train.steps": 2}).metrics]
    assert rates == pytest.approx([2e-4, 1.25e-4])
