"""A run as the estimates see it: its models, and the sizes of a step's examples."""

import math
import statistics
from dataclasses import dataclass, replace
from typing import NamedTuple

from drivetrain.config.lora import LoraConfig
from drivetrain.config.recipe import RecipeConfig, ReferenceRecipeConfig, SupervisedRecipeConfig
from drivetrain.data.example import Example
from drivetrain.data.prefixes import share_prefixes
from drivetrain.model.spec import ModelSpec
from drivetrain.parallel.dims import ParallelDims
from drivetrain.recipes.dpo.config import DpoConfig
from drivetrain.recipes.online.config import OnlineConfig
from drivetrain.recipes.selfplay.config import SelfplayConfig


@dataclass(frozen=True)
class BatchStats:
    count: int  # in a step
    size: float  # the mean, in tokens
    longest: int
    sequence: float  # the length of the sequence that a token is in, on average
    targets: float = 1  # the share of the tokens that have one
    spread: float = 0  # the standard deviation of the size
    distinct: float = 1  # the share of the tokens that remain once neighbours have shared their starts


@dataclass(frozen=True)
class RolloutStats:
    prompts: int
    samples: int
    prompt: float  # tokens
    reply: int
    slots: int | None
    cache_gib: float | None


@dataclass(frozen=True, eq=False)
class Workload:
    spec: ModelSpec
    examples: BatchStats
    lora: LoraConfig | None = None
    trained: bool = True
    muon: bool = False
    scorer: ModelSpec | None = None  # that of a reference or a teacher, which runs over each step's examples
    resident: bool = False  # whether the scorer has weights of its own on the device
    rollouts: RolloutStats | None = None


class Microbatches(NamedTuple):
    number: int  # on each data rank
    tokens: float  # on average, on the busiest rank
    most: float  # in the largest


def microbatches(examples: BatchStats, dims: ParallelDims, budget: int) -> Microbatches:
    """As `plan_step` will divide a step."""
    each = math.ceil(examples.count / dims.dp)
    room = budget / examples.size if examples.spread else budget // examples.size
    count = min(each, max(math.ceil(each / max(room, 1)), 2 * dims.pp if dims.pp > 1 else 1))
    heavy = each / count * (examples.size + examples.spread / math.sqrt(examples.count))
    most = min(heavy, budget) if examples.spread else math.ceil(each / count) * examples.size
    tokens = each * examples.size / count
    return Microbatches(count, tokens * examples.distinct, max(most * examples.distinct, examples.longest))


def workload_of(config: RecipeConfig, spec: ModelSpec, other: ModelSpec | None, sample: list[Example]) -> Workload:
    """`other` is the counterpart's shape. Without a sample of the data, every example is as long as it may be."""
    lora = config.lora if config.lora.rank else None
    workload = Workload(spec, _examples(config, sample), lora, muon=config.optim.name == "muon")
    if isinstance(config, SupervisedRecipeConfig):
        return replace(workload, scorer=other, resident=bool(other))
    assert isinstance(config, ReferenceRecipeConfig)
    held = not config.reference.offload and (bool(other) or not lora)
    if isinstance(config, SelfplayConfig):
        return replace(workload, scorer=other or spec, resident=held and config.has_fixed_reference)
    if isinstance(config, OnlineConfig):
        workload = _sampled(workload, config, bool(sample))
        if not config.preference.beta:
            return workload
    return replace(workload, scorer=other or spec, resident=held)


def _examples(config: RecipeConfig, sample: list[Example]) -> BatchStats:
    count, length = config.train.batch_size, config.data.max_length
    if isinstance(config, SelfplayConfig):
        length = min(length, 2 * config.sampling.max_new_tokens)  # a sentence and its translation
        return BatchStats(count, 2 * length, 2 * length, length)
    if not sample:
        sides = 2 if isinstance(config, DpoConfig) else 1
        return BatchStats(count, sides * length, sides * length, length)
    lengths = [len(sequence.tokens) for example in sample for sequence in example.sequences]
    if isinstance(config, OnlineConfig):  # these are only prompts
        return BatchStats(count, statistics.fmean(lengths), max(lengths), 0, spread=statistics.pstdev(lengths))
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
    )


def _sampled(workload: Workload, config: OnlineConfig, measured: bool) -> Workload:
    """Every reply runs to its limit. GRPO may divide a prompt's replies among microbatches."""
    prompts, sampling, grouped = workload.examples, config.sampling, config.preference.loss == "grpo"
    reply = min(sampling.max_new_tokens, config.data.max_length - (round(prompts.size) if measured else 1))
    prompt, longest = (prompts.size, prompts.longest) if measured else (config.data.max_length - reply,) * 2
    replies = sampling.samples if grouped else 2
    size, count = prompt + replies * reply, prompts.count
    examples = BatchStats(count, size, longest + 2 * reply, prompt + reply, replies * reply / size, prompts.spread)
    if grouped:
        examples = replace(examples, count=count * replies, size=size / replies, longest=longest + reply)
    rollouts = RolloutStats(count, sampling.samples, prompt, reply, sampling.batch_size, sampling.cache_gib)
    return replace(workload, examples=examples, rollouts=rollouts)
