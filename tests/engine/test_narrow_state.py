"""Moments in bf16 and 8 bits, and weights without fp32 masters: against fp32 AdamW, resumed, and in other layouts."""

from functools import partial

import pytest
import torch

import drivetrain
from drivetrain.checkpoints.moments import MOMENTS, decode_moment, encode_moment
from drivetrain.checkpoints.sharded import load_checkpoint
from drivetrain.config.sections import OptimConfig
from drivetrain.engine.losses import CrossEntropyLoss
from drivetrain.model.canonical import TensorShard, full_region
from tests.support import tiny
from tests.support.ranks import losses, on_ranks

MODES = {
    "bf16": {"state": "bf16"},
    "int8": {"state": "int8"},
    "no-masters": {"master_weights": False},
    "all": {"state": "int8", "master_weights": False},
}
WIDE = {"hidden_size": 96, "intermediate_size": 200, "num_hidden_layers": 2}  # rows of more than a block, and not whole


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return tiny.make_model(tmp_path_factory.mktemp("wide"), "qwen2-moe-mixed", **WIDE)


def weights_of(engine):
    return {name: x.clone() for name, x in engine.model.gather_to_rank0(engine.model.masters)}


def stepped(folder, mode, steps, mesh=None, lr=1e-3, **settings):
    """The weights before and after some steps with gradients that are drawn for each canonical tensor."""
    engine = tiny.make_engine(folder, mesh=mesh, optim=OptimConfig(lr=lr, schedule="constant", **mode), **settings)
    before, weights = weights_of(engine), engine.model
    for step in range(steps):
        gradients = {name: torch.zeros_like(x, dtype=torch.float32) for name, x in weights.optimized.items()}
        for name, shard in weights.shards(gradients).items():
            size = weights.canonical_shapes[name]
            drawn = torch.randn(size, generator=torch.Generator().manual_seed(step + len(name))) + 1
            shard.view.copy_(1e-4 * drawn[tuple(slice(side.start, side.stop) for side in shard.region)])
        engine._update(gradients)
    return before, weights_of(engine)


def flat(tensors):
    return torch.cat([x.flatten() for x in tensors.values()])


@pytest.mark.parametrize(("state", "tolerance"), [("bf16", 0.005), ("int8", 0.03)])
def test_narrow_moments_move_the_weights_as_fp32_ones_do(wide, device, state, tolerance):
    start, expected = map(flat, stepped(wide, {}, 8, device=device))
    found = flat(stepped(wide, {"state": state}, 8, device=device)[1])
    assert 0 < (found - expected).norm() < tolerance * (expected - start).norm()


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_updates_far_below_bf16_s_spacing_are_kept_on_average(wide, device, precision):
    """Rounded to the nearest, no weight above 0.01 would move at all."""
    settings = {"lr": 2e-5, "device": device, "precision": precision}
    start, expected = map(flat, stepped(wide, {}, 6, **settings))
    own_start, found = map(flat, stepped(wide, {"master_weights": False}, 6, **settings))
    assert torch.equal(found, found.bfloat16().float())
    large = start.abs() > 0.02
    assert (found - own_start)[large].mean() == pytest.approx((expected - start)[large].mean().item(), rel=0.02)


@pytest.mark.parametrize("group", MOMENTS)
@pytest.mark.parametrize("start", [0, 37])
def test_encoding_what_was_decoded_changes_nothing(device, group, start):
    """Exact resuming rests on this, and so does a step that is left out."""
    generator = torch.Generator().manual_seed(0)
    values = torch.randn(500, 150, generator=generator) * torch.randn(500, 150, generator=generator).mul(4).exp()
    values[:3] = 0
    values = (values if group == "exp_avg" else values.square()).to(device)
    once = decode_moment(group, *encode_moment(group, values, start), start)
    assert torch.equal(decode_moment(group, *encode_moment(group, once, start), start), once)
    assert (once - values).norm() < 0.01 * values.norm() and not once[:3].any()
    assert group == "exp_avg" or once[3:].min() > 0


@pytest.mark.parametrize("mode", [{"state": "bf16", "master_weights": False}, MODES["all"]], ids=["bf16", "int8"])
def test_a_step_that_is_left_out_changes_no_weight_and_no_later_step(wide, mode):
    def trained(spoilt):
        engine = tiny.make_engine(wide, optim=OptimConfig(lr=1e-3, **mode))
        for step in range(2):
            examples = tiny.random_examples(3, step)
            if spoilt:
                engine.rewind_step(engine.step(engine.forward_backward(examples, CrossEntropyLoss()), max_loss=0))
            engine.step(engine.forward_backward(examples, CrossEntropyLoss()))
        return weights_of(engine)

    tiny.assert_identical(trained(True), trained(False))


def stepped_on_ranks(folder, mode, mesh):
    return {name: x.numpy() for name, x in stepped(folder, mode, 3, mesh, precision="bf16")[1].items()}


@pytest.mark.parametrize(
    "layout",
    [{"workers": 4, "tp": 2, "ep": 2}, pytest.param({"workers": 4, "pp": 2, "shards": 1}, marks=pytest.mark.slow)],
)
def test_the_rounding_is_the_same_under_any_layout(wide, layout):
    mode = {"state": "bf16", "master_weights": False, "clip": 0}
    found = on_ranks(partial(stepped_on_ranks, wide, mode), wide, **layout)
    found, expected = (
        flat({n: torch.from_numpy(x) for n, x in found.items()}),
        stepped(wide, mode, 3, precision="bf16")[1],
    )
    assert (found != flat(expected)).float().mean() < 1e-4  # AdamW's vectorised and scalar code round differently


def stored(checkpoint, sizes):
    """A checkpoint's moments in fp32."""
    state = {
        g: {name: TensorShard(full_region(size), torch.empty(size)) for name, size in sizes.items()} for g in MOMENTS
    }
    load_checkpoint(checkpoint, state, sizes)
    return {group: flat({name: shard.view for name, shard in shards.items()}) for group, shards in state.items()}


@pytest.mark.parametrize(
    ("mode", "precision"),
    [
        ("bf16", "fp32"),
        ("all", "bf16"),
        *(pytest.param(mode, "fp32", marks=pytest.mark.slow) for mode in ("int8", "no-masters")),
    ],
)
def test_a_run_resumes_bit_for_bit(config, wide, tmp_path, mode, precision):
    config |= {"model.source": wide, "optim": MODES[mode], "train.steps": 4, "train.precision": precision}
    whole = drivetrain.sft(config, {"run.dir": tmp_path / "whole"})
    drivetrain.sft(config, {"run.stop_at": 2})
    resumed = drivetrain.sft(config)
    tiny.assert_identical(tiny.stored_weights(resumed.model), tiny.stored_weights(whole.model))
    assert losses(resumed.folder) == losses(whole.folder)


def test_8_bit_moments_load_under_another_layout(config, wide, tmp_path):
    """Tensor parallelism cuts through blocks here, and FSDP holds the weights in bf16."""
    config |= {"model.source": wide, "optim": MODES["all"], "train.steps": 3, "optim.lr": 1e-3, "run.keep": 3}
    config |= {"train.precision": "bf16", "run.save_every": 1}
    whole = drivetrain.sft(config, {"run.dir": tmp_path / "whole"})
    drivetrain.sft(config, {"run.stop_at": 1})
    drivetrain.sft(config, {"run.stop_at": 2, "parallel.tp": 2, "parallel.workers": 4, "train.micro_tokens": 20})
    moved = drivetrain.sft(config)
    assert losses(moved.folder) == pytest.approx(losses(whole.folder), rel=3e-3)
    sizes = tiny.make_engine(wide).model.canonical_shapes
    found, expected = (stored(run.folder / "checkpoints/step-000003", sizes) for run in (moved, whole))
    for group in MOMENTS:
        assert (found[group] - expected[group]).norm() < 0.1 * expected[group].norm()


def test_they_take_the_memory_that_is_documented(tmp_path):
    folder = tiny.make_model(tmp_path, hidden_size=128, intermediate_size=256, num_hidden_layers=1)
    engine = tiny.make_engine(folder, precision="bf16", optim=OptimConfig(**MODES["all"]))
    engine.forward_backward(tiny.random_examples(2), CrossEntropyLoss())
    masters, state = engine.model.masters.values(), engine.optimizer.state.values()
    tensors = [*masters, *engine.model.stages[0].parameters(), *(x.grad for x in masters)]
    tensors += [x for group in state for x in group.values()]
    size = sum({x.data_ptr(): x.nbytes for x in tensors}.values())
    assert size / sum(x.numel() for x in masters) == pytest.approx(2 + 4 + 2.125, rel=0.01)
