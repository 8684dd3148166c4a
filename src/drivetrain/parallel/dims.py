"""The parallel layout: each axis's degree, the ranks of its groups, and whether a model can be divided that way."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from itertools import product

import numpy as np

from drivetrain.config.roles import RoleConfig
from drivetrain.config.sections import ParallelConfig
from drivetrain.console import plural
from drivetrain.errors import InputError
from drivetrain.model.layer_specs import MixerSpec
from drivetrain.model.mixers.mixer import HeadShare, rows_of
from drivetrain.model.spec import ModelSpec

POLICY = "policy"
"""The role that runs the recipe."""


@dataclass(frozen=True)
class ParallelDims:
    """The world size and the degree of each kind of parallelism.

    Ranks are numbered in the order pp, dp, cp, tp, so that those that communicate most are neighbours. `interleave` is
    the number of virtual pipeline stages on a rank, and `shards` the FSDP degree. Below dp * cp, that gives HSDP.
    """

    workers: int = 1
    tp: int = 1
    pp: int = 1
    cp: int = 1
    ep: int = 1
    interleave: int = 1
    shards: int = 1
    roles: tuple[tuple[str, "ParallelDims"], ...] = ()
    """The roles that have processes of their own, with their layouts. Their ranks follow the policy's, in order."""

    @property
    def sizes(self) -> dict[str, int]:
        """The layout as the keys of `parallel`."""
        return {each.name: getattr(self, each.name) for each in fields(self) if each.name != "roles"}

    @property
    def processes(self) -> int:
        """The number of ranks of all roles."""
        return self.workers + sum(dims.workers for _, dims in self.roles)

    @property
    def role_ranks(self) -> dict[str, range]:
        """The ranks of each role but the policy."""
        found, start = {}, self.workers
        for name, dims in self.roles:
            found[name], start = range(start, start + dims.workers), start + dims.workers
        return found

    def role_of(self, rank: int) -> str:
        return next((name for name, ranks in self.role_ranks.items() if rank in ranks), POLICY)

    def rank_name(self, rank: int) -> str:
        """A rank as messages name it."""
        return f"rank {rank}" if rank < self.workers else f"rank {rank} ({self.role_of(rank)})"

    @property
    def dp(self) -> int:
        return self.workers // (self.tp * self.pp * self.cp)

    @property
    def decoding_replicas(self) -> int:
        """How many sets of ranks decode requests of their own. Context ranks do, as data ranks do."""
        return self.dp * self.cp

    @property
    def context_sizes(self) -> tuple[int, ...]:
        """The sizes that a microbatch's context group may have, from 1 to `cp`. Each divides the next."""
        sizes = [1]
        while sizes[-1] < self.cp:
            sizes.append(sizes[-1] * divisors(self.cp // sizes[-1])[1])
        return tuple(sizes)

    @property
    def stages(self) -> int:
        return self.pp * self.interleave

    @property
    def expert_shards(self) -> int:
        """The FSDP degree of the experts' weights.

        An expert lives on every ep-th data and context rank, and is sharded over as few of those as keep its share.
        """
        return self.shards // math.gcd(self.shards, self.ep)

    def groups(self) -> dict[str, list[list[int]]]:
        """For each kind of group, the ranks of every group of that kind."""
        ranks, expert_shards = np.arange(self.workers), self.expert_shards

        def along(size: int, stride: int) -> list[list[int]]:
            return ranks.reshape(-1, size, stride).swapaxes(1, 2).reshape(-1, size).tolist()

        data, pipelines = self.dp * self.cp, along(self.pp, self.workers // self.pp)
        return {
            "tp_group": along(self.tp, 1),
            "cp_group": along(self.cp, self.tp),
            **{f"cp_group of {size}": along(size, self.tp) for size in self.context_sizes[1:-1]},
            "ep_group": along(self.ep, self.tp),
            "shard_group": along(self.shards, self.tp),
            "replica_group": along(data // self.shards, self.tp * self.shards),
            "expert_shard_group": along(expert_shards, self.tp * self.ep),
            "expert_replica_group": along(data // (self.ep * expert_shards), self.tp * self.ep * expert_shards),
            "pp_group": pipelines,
            "embedding_group": [sorted({pipeline[0], pipeline[-1]}) for pipeline in pipelines],
        }

    def describe(self) -> str:
        sizes = {"data": self.dp, "tensor": self.tp, "pipeline": self.pp, "context": self.cp}
        parts = [" x ".join(f"{axis} {size}" for axis, size in sizes.items() if size > 1)]
        if self.interleave > 1:
            parts.append(f"{self.interleave} stages each")
        if self.ep > 1:
            parts.append(f"experts split over {self.ep}")
        if self.dp * self.cp > 1:
            parts.append(f"weights sharded over {self.shards}" if self.shards > 1 else "weights replicated")
        return ": ".join(filter(None, (plural(self.workers, "worker"), ", ".join(parts))))


def shard_range(total: int, parts: int, index: int) -> range:
    """The shard with this index, when `range(total)` is split into nearly equal contiguous parts."""
    return range(total * index // parts, total * (index + 1) // parts)


def head_share(mixer: MixerSpec, tp: int, rank: int) -> HeadShare:
    """A tensor-parallel rank's heads: whole key-value groups, or with more ranks than those, a part of one."""
    group, width = mixer.num_heads // mixer.num_kv_heads, mixer.head_dim
    if tp <= mixer.num_kv_heads:
        kv_heads = shard_range(mixer.num_kv_heads, tp, rank)
        return HeadShare(rows_of(kv_heads, group), kv_heads, rows_of(kv_heads, width), range(rank, rank + 1))
    head = next(head for head in range(mixer.num_kv_heads) if rank in shard_range(tp, mixer.num_kv_heads, head))
    kv_heads, sharers = range(head, head + 1), shard_range(tp, mixer.num_kv_heads, head)

    def own(total: int) -> range:
        part = shard_range(total, len(sharers), sharers.index(rank))
        return range(head * total + part.start, head * total + part.stop)

    return HeadShare(own(group), kv_heads, own(width), sharers)


def _fewest_heads(mixer: MixerSpec, tp: int) -> int:
    """The heads of the tensor-parallel rank that has the fewest."""
    group, kv_heads = mixer.num_heads // mixer.num_kv_heads, mixer.num_kv_heads
    return group * (kv_heads // tp) if tp <= kv_heads else group // math.ceil(tp / kv_heads)


def most_heads(spec: ModelSpec) -> int:
    """The most ranks that tensor and context parallelism together can give a head of every layer."""
    return min(layer.mixer.num_heads for layer in spec.layer_counts)


def stage_layers(spec: ModelSpec, stages: int) -> list[range]:
    """The layers of each pipeline stage. The last stage has fewer layers, to make up for the head."""
    head = spec.mtp_depth + (1 + spec.mtp_depth) * spec.head_size / spec.layer_macs
    last = round((spec.num_layers + head) / stages - head)
    rest = spec.num_layers - min(max(last, 1), spec.num_layers - stages + 1)
    return [*(shard_range(rest, stages - 1, stage) for stage in range(stages - 1)), range(rest, spec.num_layers)]


def divisors(number: int) -> list[int]:
    return [size for size in range(1, number + 1) if number % size == 0]


def choose_dims(
    settings: ParallelConfig,
    specs: list[ModelSpec],
    started: int | None = None,
    roles: tuple[tuple[str, ParallelDims], ...] = (),
) -> ParallelDims:
    """The layout that the settings ask for, which must suit all the models. An error suggests the nearest that do.

    `started` is the world size, if another launcher has started the ranks.
    """
    others = sum(dims.workers for _, dims in roles)
    if started and (started <= others or settings.workers not in (None, started - others)):
        asked = [f"parallel.workers is {settings.workers or 'at least 1'}"]
        asked += [f"{name}.workers is {dims.workers}" for name, dims in roles]
        raise InputError(f"{' and '.join(asked)}, but {started} processes were started")
    started = started and started - others
    sizes = settings.model_dump(include={"tp", "pp", "cp", "ep", "interleave"})
    requested = ParallelDims(shards=settings.shards or 1, **sizes)
    requested = replace(requested, workers=started or settings.workers or _fewest_workers(requested))
    if problem := next(problems(requested, specs), None):
        nearest = _nearest(requested, specs, fixed=bool(started))
        flags = "".join(f"\n  {_flags(dims, requested)}" for dims in nearest)
        raise InputError(f"this layout cannot work: {problem}. These changes give the nearest that can:{flags}")
    return replace(requested, shards=settings.shards or requested.dp * requested.cp, roles=roles)


def role_dims(name: str, settings: RoleConfig, specs: list[ModelSpec]) -> ParallelDims:
    """The layout of a role's own processes. Samplers need their weights whole, and the other roles shard theirs."""
    dims = ParallelDims(settings.workers, tp=settings.tp, pp=settings.pp, ep=settings.ep)
    if problem := next(problems(dims, specs, name), None):
        raise InputError(f"the layout of {name}.workers cannot work: {problem}")
    return dims if name == "sampling" else replace(dims, shards=dims.dp)


def _fewest_workers(dims: ParallelDims) -> int:
    return dims.tp * dims.pp * math.lcm(dims.cp, dims.ep, dims.shards)


def problems(dims: ParallelDims, specs: list[ModelSpec], section: str = "parallel") -> Iterator[str]:
    """The reasons why this layout cannot run these models. The first model is the one that is trained."""
    for spec in specs:
        if spec.transformers:
            why = (
                f"only data parallelism works on transformers' code, which runs this model: {spec.transformers.reason}"
            )
            for axis in ("tp", "pp", "cp", "ep") if spec is specs[0] else ("tp", "pp", "cp"):
                if getattr(dims, axis) > 1:
                    yield f"{section}.{axis} is {getattr(dims, axis)}, but {why}"
            continue
        if (
            spec.vision
            and 1 < dims.stages <= spec.num_layers
            and len(stage_layers(spec, dims.stages)[0]) < spec.vision.deepstack
        ):
            yield f"images enter {spec.vision.deepstack} layers, but the first of {dims.stages} stages has fewer"
        moe, narrowest = spec.moe, min(layer.mlp.intermediate_size for layer in spec.layer_counts)
        narrowest = min(narrowest, moe.shared_intermediate_size or narrowest) if moe else narrowest
        if dims.tp > most_heads(spec):
            yield f"{section}.tp is {dims.tp}, but the model has {plural(most_heads(spec), 'attention head')}"
        if dims.tp > narrowest:
            yield f"{section}.tp is {dims.tp}, but one of the model's MLPs is only {narrowest} wide"
        if dims.cp > (heads := min(_fewest_heads(layer.mixer, dims.tp) for layer in spec.layer_counts)):
            yield f"{section}.cp is {dims.cp}, but a rank has only {plural(heads, 'attention head')} to share out"
        if dims.stages > spec.num_layers:
            yield f"the pipeline has {dims.stages} stages, but the model has {plural(spec.num_layers, 'layer')}"
        # A dense reference may stand beside a policy with experts.
        if dims.ep > (moe.num_experts if moe else 1) and (moe or spec is specs[0]):
            yield f"{section}.ep is {dims.ep}, but the model has {moe.num_experts if moe else 'no'} experts"
    if dims.interleave > 1 and dims.pp == 1:
        yield "parallel.interleave needs a pipeline, and parallel.pp is 1"
    if dims.workers % (block := dims.tp * dims.pp * dims.cp):
        yield f"tp * pp * cp is {block}, which does not divide {plural(dims.workers, 'worker')}"
    for key in ("ep", "shards"):
        if dims.dp * dims.cp % getattr(dims, key):
            yield f"{section}.{key} must divide workers / (tp * pp), which is {dims.dp * dims.cp}"


def _nearest(requested: ParallelDims, specs: list[ModelSpec], fixed: bool) -> list[ParallelDims]:
    """Up to three valid layouts that are closest to the requested one. With `fixed`, the world size stays."""

    def distance(dims: ParallelDims) -> tuple[float, int]:
        """Of two that are equally near, the one that splits the model more is likelier to fit."""
        ratios = [size / getattr(requested, key) for key, size in dims.sizes.items()]
        return sum(abs(math.log(ratio)) + (ratio != 1) for ratio in ratios), dims.dp

    spec, unit, candidates = specs[0], _fewest_workers(requested), []
    if not fixed:
        candidates = [replace(requested, workers=unit * max(1, requested.workers // unit + up)) for up in (0, 1)]
    limits = most_heads(spec), spec.num_layers, most_heads(spec), spec.moe.num_experts if spec.moe else 1
    factors = divisors(requested.workers)
    for tp, pp, cp, ep in product(*([size for size in factors if size <= limit] for limit in limits)):
        interleave = min(requested.interleave, spec.num_layers // pp) if pp > 1 else 1
        shards = math.gcd(requested.shards, requested.workers // (tp * pp))
        candidates.append(ParallelDims(requested.workers, tp, pp, cp, ep, interleave, shards))
    return sorted((dims for dims in dict.fromkeys(candidates) if not any(problems(dims, specs))), key=distance)[:3]


def _flags(dims: ParallelDims, requested: ParallelDims) -> str:
    """The command-line flags that turn the requested layout into this one."""
    changes = {key: size for key, size in dims.sizes.items() if size != getattr(requested, key)}
    return " ".join(f"--parallel.{key} {size}" for key, size in ({"workers": dims.workers} | changes).items())
