"""A run as the estimates see it: its models, and the sizes of a step's examples."""

import math
import statistics
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from drivetrain.config.lora import LoraConfig
from drivetrain.config.recipe import RecipeConfig, ReferenceRecipeConfig
from drivetrain.config.sections import OptimConfig
from drivetrain.data.example import Example
from drivetrain.data.prefixes import share_prefixes
from drivetrain.engine.hardware import ComputeSettings
from drivetrain.model.spec import ModelSpec, Quantization
from drivetrain.parallel.dims import ParallelDims


@dataclass(frozen=True)
class BatchStats:
    """The sizes of a step's examples."""

    count: int  # in a step
    size: float  # the mean, in tokens
    longest: int
    sequence: float  # the length of the sequence that a token is in, on average
    targets: float = 1  # the share of the tokens that have one
    spread: float = 0  # the standard deviation of the size
    distinct: float = 1  # the share of the tokens that remain once neighbours have shared their starts
    image_values: float = 0  # the mean size of an example's input to the tower


@dataclass(frozen=True)
class RolloutStats:
    """The sizes of a round's sampling."""

    prompts: int
    samples: int
    prompt: float  # tokens
    reply: int
    slots: int | None
    cache_gib: float | None


@dataclass(frozen=True, eq=False)
class Workload:
    """The work of a step: its models, and its examples."""

    spec: ModelSpec
    examples: BatchStats
    lora: LoraConfig | None = None
    trained: bool = True
    optim: OptimConfig = field(default_factory=OptimConfig)
    scorer: ModelSpec | None = None  # that of a reference or a teacher, which runs over each step's examples
    resident: bool = False  # whether the scorer has weights of its own on the device
    rollouts: RolloutStats | None = None
    note: str = ""  # what the estimates leave out


class Microbatches(NamedTuple):
    """How a step is divided."""

    number: int  # on each data rank
    tokens: float  # on average, on the busiest rank
    most: float  # in the largest


def microbatches(examples: BatchStats, dims: ParallelDims, budget: int) -> Microbatches:
    """An estimate of how `plan_step` will divide a step."""
    each = math.ceil(examples.count / dims.dp)
    room = budget / examples.size if examples.spread else budget // examples.size
    count = min(each, max(math.ceil(each / max(room, 1)), 2 * dims.pp if dims.pp > 1 else 1))
    heavy = each / count * (examples.size + examples.spread / math.sqrt(examples.count))
    most = min(heavy, budget) if examples.spread else math.ceil(each / count) * examples.size
    tokens = each * examples.size / count
    return Microbatches(count, tokens * examples.distinct, max(most * examples.distinct, examples.longest))


def microbatches_under(examples: BatchStats, dims: ParallelDims, compute: ComputeSettings) -> Microbatches:
    """`microbatches`, with the largest as its fullest context rank sees it: as if all of them had as many tokens.

    With groups sized for each sample, one rank may hold a whole example. `auto` allows that only if the others have
    about as much work.
    """
    micro = microbatches(examples, dims, compute.micro_tokens)
    if dims.cp == 1 or compute.context_groups == "whole":
        return micro
    alone: float = min(examples.longest * dims.cp, compute.micro_tokens)
    if compute.context_groups == "auto":
        alone = min(alone, math.ceil(examples.count / dims.dp) * examples.size)
    return micro._replace(most=max(micro.most, alone))


def context_size(examples: BatchStats, dims: ParallelDims, compute: ComputeSettings) -> int:
    """An estimate of the size of the context group that a token is in.

    Under `auto`, that is a smaller one only where a microbatch has examples for all of its groups.
    """
    if compute.context_groups == "whole":
        return dims.cp
    length = examples.size + examples.spread**2 / examples.size  # of the example that a token is in
    room: float = compute.micro_tokens
    if compute.context_groups == "auto":
        room = min(room, microbatches(examples, dims, compute.micro_tokens).tokens / examples.distinct)
    return next((size for size in dims.context_sizes if length <= room * size / dims.cp), dims.cp)


def plain_workload(config: RecipeConfig, spec: ModelSpec, frozen: ModelSpec | None, sample: list[Example]) -> Workload:
    """A workload of one pass over each example, and one by any `frozen` model.

    Without a sample, each example is taken to be as long as it may be.
    """
    count, length = config.train.batch_size, config.data.max_length
    examples = _measured(count, sample) if sample else BatchStats(count, length, length, length)
    lora = config.lora if config.lora.rank else None
    if config.train.qat and not spec.qat:
        spec = replace(spec, qat=Quantization(config.train.qat))
    return Workload(spec, examples, lora, optim=config.optim, scorer=frozen, resident=frozen is not None)


def with_reference_pass(config: ReferenceRecipeConfig, work: Workload) -> Workload:
    """The workload with a reference's pass. With LoRA, the default reference has no weights of its own."""
    if config.reference.workers:  # it runs on other devices
        return replace(work, scorer=None, resident=False)
    resident = not (config.reference.offload or config.reference_is_base)
    return replace(work, scorer=work.scorer or work.spec, resident=resident)


def on_pairs(config: RecipeConfig, work: Workload, sample: list[Example]) -> Workload:
    """The workload of pairs. Without a sample, both sides are taken to be as long as they may be."""
    length = 2 * config.data.max_length
    return work if sample else replace(work, examples=replace(work.examples, size=length, longest=length))


def on_pairs_with_reference(config: ReferenceRecipeConfig, work: Workload, sample: list[Example]) -> Workload:
    return with_reference_pass(config, on_pairs(config, work, sample))


def _measured(count: int, sample: list[Example]) -> BatchStats:
    """The statistics of a step of `count` examples, from a sample."""
    lengths = [len(sequence.tokens) for example in sample for sequence in example.sequences]
    images = statistics.fmean(sum(placed.values for placed in example.images) for example in sample)
    if not sample[0].target_count:  # these are only prompts
        spread = statistics.pstdev(lengths)
        return BatchStats(count, statistics.fmean(lengths), max(lengths), 0, spread=spread, image_values=images)
    sizes, few = [example.size for example in sample], sample[: min(count, 8)]
    segments, _ = share_prefixes([sequence.outline for example in few for sequence in example.sequences])
    distinct = sum(len(segment.tokens) for segment in segments) / sum(sizes[: len(few)])
    return BatchStats(
        count=count,
        size=statistics.fmean(sizes),
        longest=max(sizes),
        sequence=statistics.fmean(lengths, lengths),
        targets=min(1, sum(example.target_count for example in sample) / sum(sizes) / distinct),
        spread=statistics.pstdev(sizes),
        distinct=distinct,
        image_values=images,
    )
