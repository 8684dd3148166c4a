"""`plan`, against the real engine on fake tensors and against other trainers' published speeds."""

import json
import math
import random
import shutil
from dataclasses import replace
from itertools import chain
from unittest import mock

import numpy as np
import pytest
import torch
from transformers import AutoConfig

import drivetrain
from drivetrain.checkpoints.architecture import source_spec
from drivetrain.checkpoints.locate import model_folder
from drivetrain.checkpoints.source import ModelSource
from drivetrain.config.hardware import known_gpu
from drivetrain.config.loading import load_config
from drivetrain.config.lora import LoraConfig
from drivetrain.config.model import ModelConfig
from drivetrain.config.sections import ParallelConfig
from drivetrain.data.example import Example, TokenSequence
from drivetrain.data.microbatches import plan_step
from drivetrain.engine.engine import Engine
from drivetrain.engine.hardware import ComputeSettings
from drivetrain.engine.kernel_selection import sizes_of
from drivetrain.engine.losses import CrossEntropyLoss
from drivetrain.engine.schedule import LrSchedule
from drivetrain.kernels.check import available_kernels
from drivetrain.model.canonical import canonical_shapes, parameter_count
from drivetrain.model.lora import is_adapter
from drivetrain.parallel.dims import ParallelDims, choose_dims
from drivetrain.planning import local
from drivetrain.planning.choice import with_parallel
from drivetrain.planning.stage_sizes import stage_sizes
from drivetrain.planning.workload import BatchStats, microbatches
from drivetrain.recipes.pretrain.config import PretrainConfig
from tests.support import tiny
from tests.support.fakes import fake_rank
from tests.support.marks import slow


def settings(preset, workers, length, batch, micro=None, recompute=False, **parallel):
    """With every size of the layout given."""
    sizes = {"workers": workers, "tp": 1, "pp": 1, "cp": 1, "ep": 1, "interleave": 1} | parallel
    return {
        "model.source": f"preset:{preset}",
        "data": {"train": "mock", "max_length": length},
        "train": {"batch_size": batch, "micro_tokens": micro or length, "recompute": recompute, "precision": "bf16"},
        "parallel": {"shards": workers // (sizes["tp"] * sizes["pp"])} | sizes,
    }


def only_layout(*layers, **machine):
    (layout,) = drivetrain.plan(
        "pretrain", *layers, devices=layers[0]["parallel"]["workers"], memory=1e4, **machine
    ).layouts
    return layout


def fake_peak(layers, rank):
    config = load_config(PretrainConfig, *layers)
    source, train = ModelSource(config.model), config.train
    rows = np.random.default_rng(0).integers(0, 999, (train.batch_size, config.data.max_length + 1))
    examples = [Example((TokenSequence.completing([], row.tolist()),)) for row in rows]
    with fake_rank(choose_dims(config.parallel, [source.spec]), rank) as (mesh, ledger):
        compute = ComputeSettings(mesh.device, train.precision, train.micro_tokens, train.recompute)
        compute = with_parallel(compute, config.parallel)
        kernels = tuple(available_kernels(sizes_of(source.spec), mesh.device, compute.dtype))
        with mock.patch(
            "drivetrain.engine.engine.with_checked_kernels", return_value=replace(compute, kernels=kernels)
        ):
            engine = Engine(source, compute, LrSchedule(config.optim, 10), mesh=mesh)  # a check would read values
        metrics = engine.forward_backward(examples, CrossEntropyLoss())
        assert metrics["loss"].shape == () and engine.step(metrics).lr >= 0
    return ledger.peak / 2**30


@pytest.mark.parametrize(
    ("given", "layers", "ranks"),
    [
        pytest.param(settings("70b", 512, 8192, 16, tp=8, pp=4), 80, [0], id="70b-512"),
        pytest.param(settings("8b", 16, 32768, 2, tp=2, cp=4), 2, [5], id="long"),
        slow(settings("70b", 512, 8192, 128, tp=8, pp=4), 80, [0, 511], id="70b-tp8-pp4"),
        slow(settings("70b", 512, 8192, 64, tp=8, pp=8, interleave=2, shards=1), 80, [0, 511], id="70b-interleaved"),
        slow(settings("70b", 512, 8192, 512, recompute=True), 80, [7], id="70b-sharded"),
        slow(settings("8b", 64, 131072, 4, cp=16), 32, [0], id="8b-131072"),
        slow(settings("8b", 8, 8192, 16), 32, [0], id="8b-sharded"),
        slow(settings("8b", 8, 4096, 8, 16384, True, tp=4, shards=1), 32, [0], id="8b-tp4"),
        slow(settings("1b", 1, 4096, 2), 16, [0], id="1b-alone"),
        slow(settings("moe-7b", 8, 4096, 8), 16, [0], id="moe-sharded"),
        slow(settings("moe-7b", 8, 4096, 32, 8192, ep=4, overlap_experts=True), 8, [0], id="moe-overlapped"),
        slow(settings("moe-7b", 8, 4096, 32, 16384, True, ep=8, overlap_experts=True), 8, [0], id="moe-recomputed"),
        slow(settings("8b", 8, 8192, 8, 32768, cp=4), 8, [0], id="8b-unexchanged"),
        slow(settings("8b", 8, 8192, 2, 32768, cp=4, context_groups="per_sample"), 8, [0], id="8b-idle-ranks"),
    ],
)
def test_the_memory_estimate_is_within_15_percent_of_a_step_on_fake_tensors(given, layers, ranks):
    """A fake device has no runtime and no allocator, so that kind is left out."""
    both = given, {"model.shape.num_hidden_layers": layers}
    layout, measured = only_layout(*both, hardware="cpu"), max(fake_peak(both, rank) for rank in ranks)
    print(f"estimated {(estimated := layout.peak - layout.memory['runtime']):.1f} GiB, counted {measured:.1f}")
    assert estimated == pytest.approx(measured, rel=0.15)


@pytest.mark.parametrize(
    ("family", "given", "layers", "ranks"),
    [
        slow("deepseek_v3", settings("", 2048, 4096, 2048, pp=2, ep=64), 5, [0, 1024], id="deepseek-short"),
        slow("deepseek_v3", settings("", 2048, 4096, 2048, pp=16, ep=64), 61, [0, 128, 2047], id="deepseek"),
        slow(
            "deepseek_v3",
            settings("", 2048, 4096, 1024, None, True, tp=2, pp=8, ep=32),
            61,
            [0, 256, 2047],
            id="deepseek-tp",
        ),
        slow("gpt_oss", settings("", 64, 2048, 64, ep=8), 36, [0], id="gpt-oss"),
        slow("glm4_moe", settings("", 64, 4096, 32, pp=2, ep=16), 46, [0], id="glm"),
        slow("qwen3_5_text", settings("", 8, 4096, 8), 32, [0], id="qwen3.5"),
        slow("gpt2", settings("", 2, 1024, 16, 8192), 12, [0], id="gpt2"),
    ],
)
def test_so_it_is_for_the_other_families_at_their_full_size(tmp_path, family, given, layers, ranks):
    """transformers' defaults are the shapes of DeepSeek-V3, gpt-oss-120b, GLM-4.5-Air, Qwen3.5-9B and GPT-2."""
    AutoConfig.for_model(
        family, num_hidden_layers=layers, **{"head_dim": 128} if family == "glm4_moe" else {}
    ).save_pretrained(tmp_path)
    both = given, {"model": {"source": tmp_path, "init": "random"}}
    layout, measured = only_layout(*both, hardware="cpu"), max(fake_peak(both, rank) for rank in ranks)
    print(f"estimated {(estimated := layout.peak - layout.memory['runtime']):.1f} GiB, counted {measured:.1f}")
    assert estimated == pytest.approx(measured, rel=0.15)


def megatron(layers, width, heads, workers, batch, micro, tflops, **parallel):
    """Table 1 of Narayanan et al. (2021), with the paper's count of FLOPs. A gated MLP this wide does GPT's work."""
    sizes = {
        "num_hidden_layers": layers,
        "hidden_size": width,
        "intermediate_size": 8 * width // 3,
        "vocab_size": 51200,
    }
    spec = {"model.shape": sizes | {"num_attention_heads": heads, "num_key_value_heads": heads}}
    flops = 96 * batch * 2048 * layers * width**2 * (1 + 2048 / 6 / width + 51200 / 16 / layers / width)
    given = settings("8b", workers, 2048, batch, micro * 2048, True, shards=1, **parallel)
    return [given, spec, {"train.compile": False}], {"hardware": "a100"}, flops / workers / tflops / 1e12


def titan(preset, workers, batch, rate, machine, recompute=False, compiled=False):
    """torchtitan's tokens a second on each GPU, with all weights sharded."""
    given = settings(preset, workers, 8192, batch * workers, batch * 8192, recompute)
    return [given, {"train.compile": compiled}], machine, batch * 8192 / rate


A100 = {"hardware": "a100"}
CAPPED_H100 = {"hardware": "h100", "figures": {"bandwidth": 2400}}
PUBLISHED = {
    "megatron-1.7b": megatron(24, 2304, 24, 32, 512, 16, 137),
    "megatron-18b": megatron(40, 6144, 48, 256, 1024, 8, 135, tp=8),
    "megatron-76b": megatron(60, 10240, 80, 1024, 1792, 2, 140, tp=8, pp=4, interleave=3),
    "megatron-146b": megatron(80, 12288, 96, 1536, 2304, 2, 148, tp=8, pp=8, interleave=2),
    "megatron-1t": megatron(128, 25600, 160, 3072, 3072, 1, 163, tp=8, pp=64),
    "titan-8b-a100": titan("8b", 64, 1, 2973, A100),
    "titan-70b-a100": titan("70b", 64, 1, 331, A100, recompute=True),
    "titan-8b-h100": titan("8b", 8, 2, 5762, CAPPED_H100),
    "titan-8b-h100-compiled": titan("8b", 128, 2, 6514, CAPPED_H100, compiled=True),
}


@pytest.mark.parametrize("name", PUBLISHED)
def test_the_time_estimate_is_near_a_published_one(name):
    layers, machine, seconds = PUBLISHED[name]
    print(f"estimated {(estimated := only_layout(*layers, **machine).seconds):.3g} s, published {seconds:.3g}")
    assert estimated == pytest.approx(seconds, rel=0.3)


@pytest.mark.parametrize("variant", tiny.VARIANTS)
def test_parameters_are_counted_as_the_model_has_them(model_of, variant):
    """Biases and the norms of heads are left out."""
    spec, lora = source_spec(ModelConfig(source=str(model_of(variant)))), LoraConfig(rank=3)
    (portion,) = stage_sizes(spec, ParallelDims(), lora)
    assert portion.whole == pytest.approx(parameter_count(spec), rel=0.02)
    adapters = sum(math.prod(size) for name, size in canonical_shapes(spec, lora).items() if is_adapter(name))
    assert portion.adapters == pytest.approx(adapters, rel=0.15 if spec.moe else 1e-9)


def test_microbatches_are_foreseen_as_the_engine_makes_them():
    rng = random.Random(0)
    for _ in range(200):
        count, size, budget, dp, pp = (rng.randint(1, most) for most in (90, 700, 3000, 5, 3))
        plan = plan_step([size] * count, [size] * count, dp, budget, 2 * pp if pp > 1 else 1)
        foreseen = microbatches(BatchStats(count, size, size, size), ParallelDims(dp * pp, pp=pp), budget)
        assert (foreseen.number, foreseen.most) == (len(plan[0]), size * max(map(len, chain(*plan))))


def test_every_layout_fits_is_legal_and_comes_in_order():
    rng = random.Random(0)
    for _ in range(6):
        preset, devices = rng.choice(["1b", "8b", "moe-7b"]), rng.choice([6, 8, 24, 64])
        given = {"model.source": f"preset:{preset}", "data.max_length": 2 ** rng.randint(9, 14)}
        plan = drivetrain.plan(rng.choice(["pretrain", "sft", "dpo", "online", "selfplay"]), given, devices=devices)
        assert bool(plan.layouts) != bool(plan.remedies)
        for layout, later in zip(plan.layouts, plan.layouts[1:], strict=False):
            sizes = {key.removeprefix("parallel."): v for key, v in layout.settings.items() if "parallel" in key}
            assert (
                choose_dims(ParallelConfig(**sizes), [source_spec(ModelConfig(source=f"preset:{preset}"))]).workers
                == devices
            )
            assert layout.peak < 80 and layout.seconds < 1.05 * later.seconds
            assert 0 < layout.mfu < 1 - layout.bubble - layout.communication


def test_each_remedy_makes_a_layout_fit(tmp_path):
    """A model's config is enough."""
    shutil.copy(model_folder(ModelConfig(source="preset:8b")) / "config.json", tmp_path)
    given = {"model.source": tmp_path, "data.max_length": 4096}
    plan = drivetrain.plan("sft", given, devices=2, memory=24)
    memory, devices, offload, lora = plan.remedies
    assert not plan.layouts
    assert drivetrain.plan("sft", given, devices=2, memory=int(memory.split()[0])).layouts
    assert not drivetrain.plan("sft", given, devices=2, memory=int(memory.split()[0]) - 1).layouts
    assert drivetrain.plan("sft", given, devices=int(devices.split()[0]), memory=24).layouts
    assert offload.startswith("--parallel.offload") and lora.startswith("--lora.rank 16, the least lossy")
    for change in ({"parallel.offload": True}, {"lora.rank": 16}):
        assert drivetrain.plan("sft", given, change, devices=2, memory=24).layouts


def test_the_printed_flags_start_the_run_and_plan_writes_nothing(config, cli):
    code, text, _ = cli("plan", "sft", config, {"devices": 1, "memory": 4})
    assert code == 0 and "Estimates, not measurements" in text and "the first 11 rows" in text
    assert not config["run.dir"].exists()
    assert cli("sft", config, *text.splitlines()[-1].split())[0] == 0
    (layout,) = json.loads(cli("plan", "sft", config, {"devices": 1, "memory": 4}, "--json")[1])["layouts"]
    recorded = json.loads((config["run.dir"] / "config.json").read_text())["train"]
    assert recorded["micro_tokens"] == layout["settings"]["train.micro_tokens"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"devices": 0}, "1 to 65,536 devices"),
        ({"devices": 8, "memory": 0}, "memory: input should be greater than 0"),
        ({"devices": 8, "memory": "nan"}, "memory: input should be a finite number"),
        ({"devices": 8, "node": 1.5}, "node: input should be a valid integer"),
        ({"devices": 8, "hardware": "h900"}, "no hardware preset h900; there are h100"),
        ({"devices": 8, "parallel.tp": 3}, "does not divide 8 workers"),
        ({"memory": 80}, "required: --devices"),
    ],
)
def test_bad_questions(cli, flags, message):
    code, _, messages = cli("plan", "pretrain", {"model.source": "preset:8b"}, flags)
    assert (code, message in messages) == (2, True), messages


def test_gpus_are_known_by_their_drivers_names():
    names = ["NVIDIA H100 80GB HBM3", "NVIDIA H100 PCIe", "NVIDIA A100-SXM4-40GB", "NVIDIA GeForce RTX 4090"]
    assert [known_gpu(name).name for name in names] == ["h100", "h100-pcie", "a100", "rtx-4090"]
    assert known_gpu("Tesla T4") is None


def test_a_run_takes_less_as_memory_shrinks_and_at_last_warns(config, cli, monkeypatch, tmp_path):
    long = [{"prompt": str(row), "completion": "cat " * 100} for row in range(12)]
    config |= {"data.train": tiny.write_jsonl(tmp_path / "long.jsonl", long), "train.batch_size": 12}

    def needs(**train):
        return drivetrain.plan("sft", config, {"train": train}, devices=1).layouts[0].peak * 2**30 / 0.95

    def run(name, memory, **changes):
        monkeypatch.setattr(local, "total_share", lambda mesh: memory)
        code, _, messages = cli("sft", config, {"run.dir": tmp_path / name}, changes)
        assert code == 0
        automatic = json.loads((tmp_path / name / "config.json").read_text())["automatic"]
        return automatic["micro_tokens"], automatic["recompute"], "is estimated to need" in messages

    assert run("ample", 2**33) == (1280, False, False)
    assert run("less", needs(micro_tokens=640) + 2**12) == (640, False, False)
    assert run("least", needs(micro_tokens=320) - 2**14)[1:] == (True, False)
    assert run("none", 2**20)[1:] == (True, True)
    first = run("resumed", 2**20, **{"train.steps": 2, "run.stop_at": 1})
    assert run("resumed", 2**33, **{"train.steps": 2}) == (*first[:2], False)
    weights = tiny.stored_weights(tmp_path / "ample/model")
    torch.testing.assert_close(tiny.stored_weights(tmp_path / "none/model"), weights, atol=1e-3, rtol=0)


def test_smaller_context_groups_and_overlap_shorten_the_wait_only_where_they_apply():
    def waiting(*arguments, **parallel):
        return only_layout(settings(*arguments, **parallel)).communication

    short, long = ("8b", 4, 8192, 16, 32768), ("8b", 4, 32768, 16, 32768)
    assert waiting(*short, cp=4) < waiting(*short, cp=4, context_groups="whole")
    assert waiting(*long, cp=4) == waiting(*long, cp=4, context_groups="whole")
    two, one = ("moe-7b", 8, 4096, 64, 8192), ("moe-7b", 8, 4096, 64, 4096)
    assert waiting(*two, ep=8, overlap_experts=True) < waiting(*two, ep=8)
    assert waiting(*one, ep=8, overlap_experts=True) > 0.95 * waiting(*one, ep=8)
