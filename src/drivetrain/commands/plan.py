"""`drivetrain plan`: layouts for devices that are not at hand. It reads only a model's config and a few rows."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from drivetrain.checkpoints.architecture import source_spec
from drivetrain.checkpoints.source import ModelSource
from drivetrain.config.data import DataConfig
from drivetrain.config.hardware import Hardware
from drivetrain.config.lora import LoraConfig
from drivetrain.config.recipe import RecipeConfig
from drivetrain.config.sections import ParallelConfig, TrainConfig
from drivetrain.console import plural, quiet
from drivetrain.data.example import Example
from drivetrain.data.readers.files import local_path
from drivetrain.engine.hardware import ComputeSettings, fast_at_bf16
from drivetrain.model.spec import ModelSpec
from drivetrain.parallel.dims import ParallelDims, choose_dims
from drivetrain.planning.choice import StepEstimate
from drivetrain.planning.search import LayoutSearch
from drivetrain.planning.stage_sizes import stage_sizes
from drivetrain.results import Layout, Plan
from drivetrain.training.lossy import can_add_lora, least_lossy
from drivetrain.training.recipe import Recipe
from drivetrain.training.workload import workload_of

_SAMPLE = 512  # rows
_MOST_DEVICES = 2**16


def plan(recipe: Recipe, config: RecipeConfig, devices: int, hardware: Hardware) -> Plan:
    """The layouts that fit on these devices, fastest first; or, if there are none, what would make one fit."""
    sample = _sample(recipe, config)
    work = workload_of(recipe, config, _spec(config), sample)
    device, settings = torch.device(hardware.device), config.train
    slow = device.type == "cpu" and not fast_at_bf16(device)
    precision = settings.precision if settings.precision != "auto" else "fp32" if slow else "bf16"
    compiles = hardware.device != "cpu" and settings.fast_kernels if settings.compile is None else settings.compile
    compiles = compiles and not work.spec.transformers
    compute = ComputeSettings(device, precision, 0, False, compiles, config.parallel.offload)
    search = LayoutSearch(work, devices, config.parallel, compute, settings, hardware)
    if not any(search.candidates()):  # this says why
        choose_dims(config.parallel.model_copy(update={"workers": devices}), [work.spec, work.scorer or work.spec])
    fitting = search.fitting()
    layouts, assumptions = [_layout(each) for each in fitting], list(_assumptions(search, config, len(sample)))
    if host := max((each.host_gib for each in fitting[:1]), default=0):
        assumptions.append(f"The best layout also offloads {host:,.1f} GiB of each device's activations to CPU memory.")
    remedies = [] if layouts else list(_remedies(search, recipe, config, sample))
    return Plan(assumptions, layouts, remedies)


def _spec(config: RecipeConfig) -> ModelSpec:
    """The model's sizes. A tokenizer takes seconds to load, so that is done only if it decides the vocabulary."""
    if config.model.init == "random" and config.model.tokenizer:
        return ModelSource(config.model, vision=config.vision).spec
    return source_spec(config.model, config.vision)


def _sample(recipe: Recipe, config: RecipeConfig) -> list[Example]:
    """The first rows, if they are on this machine and their lengths matter."""
    sources = config.data.train
    if not (isinstance(config.data, DataConfig) and all(s.rows or local_path(s.path).exists() for s in sources)):
        return []
    from drivetrain.training.start import first_examples

    rows = max(1, _SAMPLE // len(sources))
    limits = (min(rows, source.max_rows or config.data.max_rows or rows) for source in sources)
    few = tuple(source.model_copy(update={"max_rows": limit}) for source, limit in zip(sources, limits, strict=True))
    data = config.data.model_copy(update={"train": few, "valid": (), "split": None})
    with quiet():  # what it would say holds for these rows only
        return list(first_examples(recipe, config.model_copy(update={"data": data}), _SAMPLE)[1])


def _layout(estimate: StepEstimate) -> Layout:
    """An estimate as the plan reports it."""
    dims, compute, timing, work = estimate.dims, estimate.compute, estimate.timing, estimate.work
    settings: dict[str, Any] = {f"parallel.{key}": size for key, size in dims.sizes.items()}
    settings |= {"train.micro_tokens": compute.micro_tokens, "train.recompute": compute.recompute}
    further = ("recompute_layers", "offload_activations", "mlp_tile")
    settings |= {f"train.{key}": value for key in further if (value := getattr(compute, key))}
    tokens, length = work.examples.count * work.examples.size, round(work.examples.sequence)
    passes, macs = 2 if work.lora else 3, work.spec.forward_macs(length, round(length * work.examples.targets))
    flops = 2 * passes * tokens / length * macs
    tflops = estimate.hardware.fp32_tflops if compute.precision == "fp32" else estimate.hardware.tflops
    return Layout(
        settings=settings,
        memory={kind: size / 2**30 for kind, size in estimate.memory.items() if size},
        sent={axis: size / 2**30 for axis, size in timing.sent.items() if size},
        seconds=timing.seconds,
        communication=timing.waiting / timing.seconds,
        bubble=timing.bubble / timing.seconds,
        mfu=flops / timing.seconds / dims.workers / tflops / 1e12,
    )


def _assumptions(search: LayoutSearch, config: RecipeConfig, rows: int) -> Iterator[str]:
    """The sentences that say what the estimates rest on."""
    work, hardware, examples = search.work, search.hardware, search.work.examples
    precision = "fp32" if search.compute.precision == "fp32" else "bf16"
    tflops = hardware.fp32_tflops if precision == "fp32" else hardware.tflops
    links = f"{hardware.link:g} GB/s within a node of {hardware.node}, {hardware.network:g} GB/s between nodes"
    devices = f"{search.devices:,} x {hardware.name} with {hardware.memory:g} GiB"
    yield f"{devices}: {tflops:g} TFLOP/s in {precision}, {links}"
    yield f"{config.model.source}: {work.spec.num_layers} layers, {_parameters(work.spec)} parameters"
    step = f"A step has {plural(config.train.batch_size, 'example')} (train.batch_size)"
    step += f" and {examples.count * examples.size:,.0f} tokens"
    if rows:
        longest = f"The longest has {examples.longest:,}; a later one may be longer."
        yield f"{step}, going by the first {plural(rows, 'row')}. {longest}"
    else:
        yield f"{step}, if each is as long as data.max_length allows."
    if search.compute.offload and hardware.device == "cuda":
        yield f"Offloading also takes {_host_gib(search):,.0f} GiB of CPU memory, over all nodes."
    if work.note:
        yield work.note
    if work.spec.transformers:
        yield f"Only data parallelism is open, as transformers runs the model: {work.spec.transformers.reason}."
    if work.spec.vision and not work.examples.image_values:
        yield "The examples have no images."
    if work.spec.moe:
        yield "The experts get equally many tokens."


def _remedies(search: LayoutSearch, recipe: Recipe, config: RecipeConfig, sample: list[Example]) -> Iterator[str]:
    """What would make the run fit. Each is enough by itself."""
    if least := search.smallest():
        yield f"{math.ceil(least.needs):,} GiB on each device"
    devices = search.devices
    while (devices := devices * 2) <= _MOST_DEVICES and devices <= 64 * search.devices * config.train.batch_size:
        if replace(search, devices=devices).any_fits():
            yield f"{devices:,} devices"
            break
    free = ParallelConfig(offload=config.parallel.offload)
    opened = replace(search, settings=free, train=TrainConfig())
    if opened.any_fits():
        yield "leaving the parallel sizes, train.micro_tokens and train.recompute unset"
    offloaded = replace(search, compute=replace(search.compute, offload=True))
    if search.hardware.device == "cuda" and offloaded.any_fits():
        yield f"--parallel.offload, with {_host_gib(search):,.0f} GiB of CPU memory over all nodes"

    def fits(**sections: Any) -> bool:
        changed = workload_of(recipe, config.model_copy(update=sections), search.work.spec, sample)
        return replace(search, work=changed).any_fits()

    flags = least_lossy(recipe, config, search.work.spec, sample, lambda work: replace(search, work=work).any_fits())
    if flags:
        yield f"{flags}, the least lossy of the choices that change the result"
    if can_add_lora(config) and "lora" not in (flags or "") and fits(lora=LoraConfig(rank=16)):
        yield "--lora.rank 16"
    length = config.data.max_length
    while not sample and (length := length // 2) >= 128:
        if fits(data=config.data.model_copy(update={"max_length": length})):
            yield f"--data.max_length {length}"
            break


def _host_gib(search: LayoutSearch) -> float:
    """The CPU memory that offloading takes, over all nodes.

    Weights and gradients are pinned. torch rounds such a block up to a power of two: by 1 / ln 2 for arbitrary sizes.
    """
    pinned, moments = (2, 0) if search.work.lora else (8, 8)  # bytes a parameter
    return stage_sizes(search.work.spec, ParallelDims())[0].whole * (1.44 * pinned + moments) / 2**30


def _parameters(spec: ModelSpec) -> str:
    count = stage_sizes(spec, ParallelDims())[0].whole
    return f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.3g}M"
