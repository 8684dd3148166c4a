"""Accelerators other than CUDA, as far as they can be tried without one."""

import json
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from drivetrain import InputError
from drivetrain.engine import hardware
from tests.support import simulated_npu, tiny
from tests.support.corpora import text_file
from tests.support.marks import slow
from tests.support.paths import SCORERS
from tests.support.ranks import losses

ONLINE = {"reward.function": f"{SCORERS}:low_ids", "sampling.max_new_tokens": 6, "sampling.samples": 3}
RUNS = {
    "sft": ("sft", "llama", {"data.split": "9,2", "optim.clip": 0.1}),
    "online": ("online", "llama", ONLINE | {"sampling.top_p": 0.9}),
    "experts": ("sft", "qwen2-moe", {"moe.balance": 0.01, "moe.balance_over": "step"}),
    "delta rule": ("sft", "qwen3.5", {"train.recompute": True, "train.mlp_tile": 8}),
    "narrow state": ("sft", "gpt-oss", {"optim.state": "int8"}),
    "qlora": ("dpo", "llama", {"lora.rank": 2, "model.quantize": "nf4"}),
    "reward": ("reward", "llama", {}),
    "transformers": ("online", "llama", ONLINE | {"model.implementation": "transformers"}),
    "muon": ("pretrain", "llama", {"data.max_length": 16, "optim.name": "muon", "run.peak_tflops": 1}),
}


@pytest.mark.parametrize("names", [["sft", "online"], slow(list(RUNS)[2:])], ids=["quick", "others"])
@pytest.mark.processes
def test_a_device_without_float64_or_fused_operators_trains_as_a_cpu_does(config, model_of, tmp_path, cli, names):
    """It is found by `auto`. Each run stops once, so that its state goes through a checkpoint."""
    pairs = tiny.write_jsonl(tmp_path / "pairs.jsonl", tiny.pair_rows(11))
    data = {"dpo": pairs, "reward": pairs, "pretrain": text_file(tmp_path / "text.jsonl", 60)}
    commands = []
    for name in names:
        recipe, variant, own = RUNS[name]
        settings = config | own | {"model.source": model_of(variant), "train.steps": 3, "optim.lr": 1e-3}
        settings |= {"data.train": data.get(recipe, config["data.train"])}
        assert cli(recipe, settings, {"run.dir": tmp_path / "cpu" / name})[0] == 0
        settings |= {"train.device": "auto", "run.dir": tmp_path / "npu" / name}
        commands += [tiny.words(recipe, settings, {"run.stop_at": 2}), tiny.words(recipe, settings)]
    words = [sys.executable, simulated_npu.__file__, json.dumps(commands)]
    result = subprocess.run(words, capture_output=True, text=True, check=True)
    codes = json.loads(result.stdout.splitlines()[-1])
    assert not any(codes), "\n".join([result.stderr, *map(str, codes)])
    assert result.stderr.count("Simulated NPU; fp32 compute; SDPA per segment") == len(commands)
    for name in names:
        assert losses(tmp_path / "npu" / name) == pytest.approx(losses(tmp_path / "cpu" / name), rel=1e-4, abs=1e-6)


_ON_THE_DEVICE = """
import sys, torch
from drivetrain.engine.step_result import read_values
from tests.support import simulated_npu, tiny

kept = simulated_npu.install()
print(tiny.make_engine(sys.argv[1], "npu").model.spec.packs)
print(read_values({"device": torch.ones((), device="npu"), "host": torch.tensor(2), "plain": 3}))
"""


@pytest.mark.processes
def test_a_mask_that_looks_positions_up_and_metrics_from_two_devices(zoo_model):
    """GIT's mask indexes a tensor as long as the batch, and the start-up check asks it about the whole context."""
    result = subprocess.run([sys.executable, "-c", _ON_THE_DEVICE, zoo_model("git")], capture_output=True, text=True)
    assert result.stdout.splitlines() == ["False", "{'device': 1.0, 'host': 2.0, 'plain': 3}"], result.stderr


@pytest.fixture
def accelerator(monkeypatch):
    def pretend(kind):
        found = kind and SimpleNamespace(type=kind)
        monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda check_available=False: found)

    return pretend


@pytest.mark.parametrize(
    ("found", "chosen"), [(None, "cpu"), ("cuda",) * 2, ("xpu",) * 2, ("npu",) * 2, ("mps", "cpu")]
)
def test_auto_takes_any_accelerator_but_apple_s(accelerator, found, chosen):
    accelerator(found)
    assert (hardware.device_type("auto"), hardware.device_type("cpu")) == (chosen, "cpu")


@pytest.mark.parametrize(
    ("found", "flags", "message"),
    [
        (None, {"train.device": "xpu"}, "the device is set to xpu, but torch finds no XPU device"),
        ("cuda", {"train.device": "npu"}, "torch finds no NPU device; install torch_npu"),
        ("mps", {"train.device": "mps", "parallel.workers": 2}, "torch has no collectives for mps"),
        ("mps", {"train.device": "mps", "launch.ray": "127.0.0.1:9"}, "Ray does not place workers on mps"),
    ],
)
def test_what_a_device_cannot_do_is_refused_by_name(accelerator, config, cli, found, flags, message):
    accelerator(found)
    code, _, messages = cli("sft", config, flags)
    assert (code, message in messages, config["run.dir"].exists()) == (2, True, False), messages


def test_offloaded_activations_and_fp8_are_refused_where_they_cannot_run():
    with pytest.raises(InputError, match="offload_activations needs a second stream, which mps does not have"):
        hardware.ComputeSettings(torch.device("mps"), "fp32", 64, offload_activations=True)
    with pytest.raises(InputError, match="needs an Ada, Hopper or later GPU, and not Apple GPU"):
        hardware.check_fp8(torch.device("mps"))


def test_ranks_use_their_device_s_own_collectives():
    backends = [hardware.collective_backend(kind) for kind in ("cpu", "cuda", "xpu")]
    assert backends == ["gloo", "cpu:gloo,cuda:nccl", "cpu:gloo,xpu:xccl"]


@pytest.mark.parametrize(
    ("visible", "count", "assigned", "index"),
    [("5", 1, "5", 0), (None, 8, "5", 5), ("4,5,6,7", 4, "6", 2), ("GPU-a,GPU-b", 2, "GPU-b", 1)],
)
def test_a_rank_takes_the_device_that_ray_gave_it_whether_or_not_the_rest_are_hidden(
    monkeypatch, visible, count, assigned, index
):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible) if visible else monkeypatch.delenv(
        "CUDA_VISIBLE_DEVICES", False
    )
    monkeypatch.setattr(torch.cuda, "device_count", lambda: count)
    assert hardware.device_index("cuda", [assigned]) == index
