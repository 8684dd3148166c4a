"""A fast kernel that is wrong, or that does not build, is found at the start, and the run ends right without it."""

import pkgutil
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import pytest
import torch

from drivetrain.config.sections import SamplingConfig
from drivetrain.engine import kernel_selection
from drivetrain.engine.losses import CrossEntropyLoss
from drivetrain.kernels.cases import CASES, KernelSizes
from drivetrain.kernels.check import available_kernels, check
from tests.support import tiny
from tests.support.decoding import requests
from tests.support.marks import slow
from tests.support.oracles import plain_sft
from tests.support.ranks import losses, on_ranks

SIZES = KernelSizes(
    hidden_size=40, heads=6, kv_heads=2, head_dim=24, vocab_size=301, windowed=True, top_k=3, qk_norm=True
)
FUNCTIONS = [  # each kernel's forward and backward passes
    ("cpp_norm", "cpu.rows.norm"),
    ("cpp_norm", "cpu.rows.norm_backward"),
    ("cpp_rotate", "cpu.rows.rotate"),
    ("cpp_gelu", "cpu.rows.gelu"),
    ("cpp_swiglu", "cpu.rows.swiglu"),
    ("cpp_swiglu", "cpu.rows.swiglu_backward"),
    ("cpp_accumulate", "cpu.rows.accumulate"),
    ("cpp_softmax", "cpu.rows.softmax"),
    ("cpp_attention", "cpu.attention.attend"),
    ("cpp_decode", "cases.decode"),
    ("triton_heads", "gpu.heads.SplitHeads.forward"),
    ("triton_heads", "gpu.heads.SplitHeads.backward"),
    ("triton_swiglu", "gpu.swiglu.swiglu"),
    slow("triton", "gpu.attention.VarlenAttention.forward"),
    slow("triton", "gpu.attention.VarlenAttention.backward"),
    ("triton_softmax", "gpu.softmax.logsumexp"),
    ("triton_permute", "gpu.permute.scatter"),
    ("triton_permute", "gpu.permute.gather"),
    ("triton_sampler", "gpu.sampling.sample"),
    ("triton_paged_attention", "gpu.paged_attention.attend"),
]


@pytest.fixture(autouse=True)
def unchecked():
    check.cache_clear()
    yield
    check.cache_clear()


def planted(function, change=lambda x: x * 1.03 if x.is_floating_point() else x + 1):
    """Changes a function's first result."""
    module, _, name = f"drivetrain.kernels.{function}".rpartition(".")
    right = getattr(pkgutil.resolve_name(module), name)

    def wrong(*arguments):
        out = right(*arguments)
        return (change(out[0]), *out[1:]) if isinstance(out, tuple) else change(out)

    return mock.patch(f"{module}.{name}", wrong)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
def test_every_kernel_of_this_device_passes(triton_device, dtype):
    device = torch.device(triton_device)
    faults = {name: check(name, SIZES, device, dtype) for name in available_kernels(SIZES, device, dtype)}
    assert faults == dict.fromkeys(faults)
    assert {name for name in CASES if name.startswith("triton_")} <= faults.keys()


@pytest.mark.parametrize(("kernel", "function"), FUNCTIONS)
def test_an_error_of_three_percent_is_caught_even_in_bf16(triton_device, kernel, function):
    device = torch.device(triton_device)
    if kernel not in [*available_kernels(SIZES, device, torch.bfloat16), "triton"]:
        pytest.skip("this device does not have that kernel")
    with planted(function):
        assert "its reference" in check(kernel, SIZES, device, torch.bfloat16)


def last_is_nan(x):
    x.view(-1)[-1] = torch.nan
    return x


@pytest.mark.parametrize(
    ("change", "why"),
    [
        (lambda x: x + 0.01, "triton_softmax differs from its reference by 1.0"),
        pytest.param(last_is_nan, "triton_softmax differs from its reference by nan%", marks=pytest.mark.slow),
        pytest.param(
            mock.Mock(side_effect=OSError("no ptxas")),
            "triton_softmax failed with OSError: no ptxas",
            marks=pytest.mark.slow,
        ),
    ],
    ids=["wrong", "nan", "unbuilt"],
)
def test_the_run_says_why_and_ends_right(config, cli, tmp_path, triton_device, monkeypatch, change, why):
    def available(*arguments):  # interpreting the other Triton kernels would take half a minute
        return [name for name in available_kernels(*arguments) if name == "triton_softmax" or "triton" not in name]

    if triton_device == "cpu":
        monkeypatch.setattr(kernel_selection, "available_kernels", available)
    config |= {"train.device": triton_device, "train.steps": 2}
    assert (
        "compute; SDPA per segment; micro"
        in cli("sft", config, {"train.fast_kernels": False, "run.dir": tmp_path / "plain"})[2]
    )
    with planted("gpu.softmax.logsumexp", change):
        code, _, messages = cli("sft", config)
    assert (code, messages.count(why)) == (0, 1), messages
    assert losses(config["run.dir"]) == pytest.approx(losses(tmp_path / "plain"), rel=1e-5)


def test_a_wrong_sampler_never_draws_a_token(model, triton_device, caplog):
    def replies(**compute):
        groups = tiny.make_engine(model, triton_device, **compute).generate(
            requests(2), SamplingConfig(max_new_tokens=4)
        )
        return [reply.tokens for (reply,) in groups]

    with planted("gpu.sampling.sample"):
        assert replies(kernels=("triton_sampler",)) == replies(kernels=())
    assert "triton_sampler chose other tokens than its reference" in caplog.text


@dataclass
class WrongOnOneRank:
    folder: Path

    def __call__(self, mesh):
        with planted("cpu.rows.swiglu_backward", lambda x: x * (1 + mesh.world.rank)):
            engine = tiny.make_engine(self.folder, mesh=mesh)
            engine.forward_backward(tiny.random_examples(6), CrossEntropyLoss())
        return mesh.world.all_gather_object(engine.compute.kernels), {
            n: g.numpy() for n, g in tiny.gradients(engine).items()
        }


def test_all_ranks_do_without_a_kernel_that_is_wrong_on_one(model, capfd):
    (first, second), gradients = on_ranks(WrongOnOneRank(model), model, workers=2)
    assert first == second and "cpp_norm" in first and "cpp_swiglu" not in first
    expected = plain_sft(tiny.oracle(model), tiny.random_examples(6))[1]
    tiny.assert_gradients_match({name: torch.from_numpy(each) for name, each in gradients.items()}, expected)
