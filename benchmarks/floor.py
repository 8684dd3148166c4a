"""The matmul floor: a workload's useful arithmetic over this machine's measured matmul rate."""

import statistics
import time

import torch

from drivetrain.checkpoints.source import ModelSource
from drivetrain.config.loading import load_config
from drivetrain.config.model import ModelConfig
from drivetrain.data.example import Example, TokenSequence
from drivetrain.data.packing import pack
from drivetrain.engine.hardware import choose_device
from drivetrain.model.spec import ModelSpec
from drivetrain.model.transformers_backbone.build import config_object
from drivetrain.recipes.kto.train import mismatched
from drivetrain.recipes.online.config import OnlineConfig
from drivetrain.recipes.registry import RECIPES
from drivetrain.training.start import first_examples
from job import GROUP, Job, calculator

# Backward is two forward passes' work, or one under LoRA. The reference and sampling are one each.
_PASSES = {"sft": 3, "reward": 3, "dpo": 4, "online": 5, "grpo": 4}


def matmul_rate(bf16: bool) -> float:
    """FLOP/s: the median over a second, for the best of a few large shapes."""
    device, dtype = choose_device("auto"), torch.bfloat16 if bf16 else torch.float32
    scale = 4 if device.type == "cuda" else 1
    rates = []
    for rows, inner, columns in ((2048, 2048, 2048), (1024, 1536, 576), (1024, 1024, 1024)):
        a = torch.randn(rows * scale, inner * scale, dtype=dtype, device=device)
        b = torch.randn(columns * scale, inner * scale, dtype=dtype, device=device)
        out, times = a @ b.T, []
        while sum(times) < 1:
            began = time.perf_counter()
            for _ in range(scale):
                torch.mm(a, b.T, out=out)
            out[0, 0].item()
            times.append(time.perf_counter() - began)
        rates.append(2 * rows * inner * columns * scale**4 / statistics.median(times))
    return max(rates)


def useful_flops(job: Job, result: dict) -> float:
    """Per timed step, or per generated token. Every prefix that a step's rows share counts once."""
    if job.length:
        sample = Example((TokenSequence.completing([], [0] * (job.length + 1)),))
        return (
            (3 - bool(job.lora)) * job.batch * _forward(ModelSource(ModelConfig(**job.model_settings)).spec, [sample])
        )
    settings = {"model": job.model_settings, "data": {"train": job.rows, "shuffle": False}}
    settings |= {"vision.max_pixels": job.side**2} if job.side else {}
    if job.tools:
        return _episodes(job, result)
    recipe = RECIPES[job.workload if job.workload in ("dpo", "reward", "kto") else "sft"]
    config = load_config(recipe.config, settings)
    spec, examples = ModelSource(config.model).spec, list(first_examples(recipe, config, len(job.read()))[1])
    prompts = [example.sequences[0].tokens[: example.sequences[0].target_positions[0] + 1] for example in examples]
    if job.workload in ("online", "grpo"):
        reply, samples = [0] * round(result["reply_length"]), GROUP if job.workload == "grpo" else 2
        examples = [Example((TokenSequence.completing(prompt.tolist(), reply),) * samples) for prompt in prompts]
    if job.workload != "generate":
        steps = [examples[at : at + job.batch] for at in range(job.batch, len(examples), job.batch)]
        if job.workload == "kto":
            return statistics.mean(_kto(spec, step) for step in steps)
        return statistics.mean(_PASSES[job.workload] * _forward(spec, step) + _tower(spec, step) for step in steps)
    prefill = _forward(spec, [Example((TokenSequence.completing(prompt.tolist(), [0]),)) for prompt in prompts])
    return prefill / result["tokens"] + _flops(spec, 1, 1, statistics.mean(map(len, prompts)))


def _kto(spec: ModelSpec, step: list[Example]) -> float:
    """The policy's passes over the rows and its one over the mismatched rows, and the reference's over both."""
    others = [mismatched(step[at], step[at - 1], spec.context_length) for at in range(len(step))]
    return 3 * _forward(spec, step) + _forward(spec, others) + _forward(spec, others + step)


def _episodes(job: Job, result: dict) -> float:
    """Decoding and training take each token once: a step's prompts and replies, with the tools' description once."""
    settings = {"model": job.model_settings, "data": {"train": job.rows, "shuffle": False}}
    config = load_config(OnlineConfig, settings, {"online.tools": [calculator()], "reward.function": "no_stop_penalty"})
    source, prompts = first_examples(RECIPES["online"], config, job.batch)
    examples = [Example((TokenSequence.completing(prompt.tokens, [0]),)) for prompt in prompts]
    tokens = result["tokens"] - sum(example.size for example in examples)
    sampled, context = result["reply_length"] * GROUP * job.batch, examples[0].size + result["reply_length"] / 2
    return _PASSES["grpo"] * (_forward(source.spec, examples) + _flops(source.spec, tokens, sampled, tokens * context))


def _forward(spec: ModelSpec, examples: list[Example]) -> float:
    batch = pack(examples, torch.device("cpu"))
    return _flops(spec, len(batch.tokens), len(batch.target_indices), int((batch.positions + 1).sum()))


def _tower(spec: ModelSpec, examples: list[Example]) -> float:
    """A frozen tower's one pass over each picture, whose patches all see each other."""
    if not spec.vision:
        return 0
    tower = config_object(spec.config).vision_config
    width, total = tower.hidden_size, 0
    for patches in (placed.values / 3 / tower.patch_size**2 for example in examples for placed in example.images):
        total += patches * tower.num_hidden_layers * width * (4 * width + 2 * tower.intermediate_size + 2 * patches)
    return 2 * total


def _flops(spec: ModelSpec, tokens: int, targets: int, attended: float) -> float:
    heads = spec.attention
    qkv = spec.hidden_size * (heads.num_heads + 2 * heads.num_kv_heads) * heads.head_dim
    rest = spec.layer_macs - qkv
    attention = 2 * attended * heads.num_heads * heads.head_dim
    body = spec.num_layers * (tokens * (qkv + rest) + attention) - (tokens - targets) * rest
    return 2 * (body + targets * spec.head_size)
