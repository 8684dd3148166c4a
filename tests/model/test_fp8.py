"""FP8 training. A CPU rounds the operands to FP8 as a GPU does, and multiplies them in fp32."""

import copy
import sys

import pytest
import torch
from safetensors.torch import load_file
from torch._dynamo.utils import counters

from drivetrain.engine.losses import CrossEntropyLoss
from drivetrain.model.fp8 import Fp8Linear
from tests.support import tiny
from tests.support.compiling import uneven_steps
from tests.support.ranks import losses

float8 = pytest.importorskip("torchao.float8")


@pytest.fixture
def device(device):
    if device == "cuda" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this GPU has no FP8")
    return device


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "head_dim": 16}
    return tiny.make_model(tmp_path_factory.mktemp("aligned"), "qwen3", **sizes)


def test_a_matrix_equals_torchao_s_own_module(device):
    torch.manual_seed(0)
    plain, linear = torch.nn.Linear(32, 48, device=device).bfloat16(), Fp8Linear(torch.device(device))
    theirs = float8.convert_to_float8_training(copy.deepcopy(plain), config=linear.config)
    x, grad = (torch.randn(32, width, device=device).bfloat16() for width in (32, 48))
    x[21:], grad[21:] = 0, 0  # theirs takes only a multiple of 16 tokens
    found, expected = linear(x.requires_grad_()[:21], plain.weight, plain.bias), theirs(x)[:21]
    each = (
        [out, *torch.autograd.grad(out, [x, m.weight], grad[:21])] for out, m in ((found, plain), (expected, theirs))
    )
    torch.testing.assert_close(*each, rtol=0, atol=0)
    assert 0.01 < (found - plain(x[:21])).norm() / found.norm() < 0.06


def test_the_size_of_the_microbatches_changes_far_less_than_fp8_does(model, device):
    def logprobs(precision, micro_tokens):
        return torch.cat(tiny.make_engine(model, device, micro_tokens, precision).logprobs(tiny.random_examples(9)))

    whole = logprobs("fp8", 4096)
    assert (logprobs("fp8", 50) - whole).abs().median() < (logprobs("bf16", 4096) - whole).abs().median() / 5


def test_it_compiles_once(model, device):
    torch.compiler.reset()
    counters.clear()
    assert uneven_steps(tiny.make_engine(model, device, 120, "fp8", compile=True), 20) == (2, 2, 0)


def test_lora_learns_through_fp8_matrices(model, device):
    found = []
    for precision in ("fp8", "fp32"):
        engine = tiny.make_engine(model, device, precision=precision, lora={"rank": 4}, recompute=True)
        engine.forward_backward(tiny.random_examples(9), CrossEntropyLoss())
        found.append(torch.cat([grad.flatten() for grad in tiny.gradients(engine).values()]))
    assert torch.cosine_similarity(*found, 0) > 0.9


@pytest.mark.parametrize("layout", [{}, {"parallel.workers": 2, "parallel.tp": 2}], ids=["alone", "tp"])
def test_a_run_follows_bf16_s_losses_and_keeps_fp32_masters(config, cli, tmp_path, layout):
    config |= {"train.epochs": 2, "optim.lr": 1e-3, "run.export_dtype": "float32"}
    code, _, messages = cli("sft", config, layout, {"train.precision": "fp8"})
    assert (code, "only emulates fp8" in messages, "fp8 compute" in messages) == (0, True, True), messages
    cli("sft", config, {"train.precision": "bf16", "run.dir": tmp_path / "bf16"})
    assert losses(config["run.dir"]) != losses(tmp_path / "bf16")
    assert losses(config["run.dir"]) == pytest.approx(losses(tmp_path / "bf16"), rel=0.01)
    weight = load_file(config["run.dir"] / "model/model.safetensors")["model.layers.0.mlp.up_proj.weight"]
    assert not torch.equal(weight, weight.bfloat16().float())


def test_without_torchao_it_says_what_to_install(config, cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "torchao", None)
    code, _, messages = cli("sft", config, {"train.precision": "fp8"})
    assert (code, "drivetrain[fp8]" in messages, config["run.dir"].exists()) == (2, True, False)
