"""What each rank of a pipeline holds of a model, counted without building it."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cached_property

from drivetrain.config.lora import IN_LAYERS, LoraConfig
from drivetrain.model.layer_specs import LayerSpec, Matrix, MoeSpec, size_of
from drivetrain.model.lora import adapted_matrices
from drivetrain.model.spec import BlockCost, ModelSpec
from drivetrain.parallel.dims import ParallelDims, stage_layers
from drivetrain.parallel.pipeline import max_in_flight


@dataclass(frozen=True)
class BlockSize:
    """The sizes of an average transformer block, on the tensor and expert rank that has the most of it."""

    queries: float
    keys: float
    inner: float  # the MLP's intermediate size, over all the experts that a token visits
    visits: float  # how many experts that is
    common: float  # parameters that are not in experts
    experts: float
    used: float  # parameters that a token meets
    largest: float  # parameters in one matrix
    adapters: float
    expert_adapters: float
    cached: float  # values that decoding keeps of a token
    state: float = 0  # and in fp32 of a reply
    saved: float = 0  # what its mixer saves of a token for the backward pass, beyond what plain attention does


def block_of(spec: ModelSpec, layers: Sequence[LayerSpec], dims: ParallelDims, lora: LoraConfig | None) -> BlockSize:
    """The sizes of the average of some layers, under a layout."""
    if spec.transformers:
        return _declared_block(spec, spec.transformers.block, lora)
    targets = adapted_matrices(spec, lora) if lora and lora.rank else set()
    blocks = [(_block(layer, spec, dims, targets), count / len(layers)) for layer, count in Counter(layers).items()]
    means = {each.name: sum(getattr(block, each.name) * share for block, share in blocks) for each in fields(BlockSize)}
    rank = (lora and lora.rank) or 0
    means |= {name: means[name] * rank for name in ("adapters", "expert_adapters")}
    return BlockSize(**means | {"largest": max(block.largest for block, _ in blocks)})


def _block(layer: LayerSpec, spec: ModelSpec, dims: ParallelDims, targets: set[str]) -> BlockSize:
    """One kind of block's sizes, with adapters of rank one."""
    width, mlp = spec.hidden_size, layer.mlp
    mixer, dense, expert = (
        layer.mixer.cost(width, dims.tp),
        mlp.matrices(width, dims.tp),
        layer.expert_matrices(width, dims.tp),
    )
    experts, visits = (mlp.num_experts, mlp.top_k) if isinstance(mlp, MoeSpec) else (0, 0)
    held, common = math.ceil(experts / dims.ep), size_of(mixer.matrices | dense) + width * (experts + 2)

    biases = sum(each.outputs for each in expert.values()) if mlp.bias else 0

    def adapted(matrices: dict[str, Matrix]) -> float:
        return sum(sum(sides) for name, sides in matrices.items() if name.rpartition(".")[2] in targets)

    return BlockSize(
        queries=mixer.queries,
        keys=mixer.keys,
        inner=(size_of(dense) + visits * size_of(expert)) / 3 / width,
        visits=visits,
        common=common,
        experts=held * (size_of(expert) + biases),
        used=common + visits * size_of(expert),
        largest=2 / 3 * max(size_of(dense), held * size_of(expert)),
        adapters=adapted(mixer.matrices | dense),
        expert_adapters=held * adapted(expert),
        cached=mixer.cached,
        state=mixer.state,
        saved=mixer.saved,
    )


def _declared_block(spec: ModelSpec, cost: BlockCost, lora: LoraConfig | None) -> BlockSize:
    """The block of a transformers model, which no axis but the data's divides."""
    queries, keys = (
        heads * spec.attention.head_dim for heads in (spec.attention.num_heads, spec.attention.num_kv_heads)
    )
    wanted = set(lora.targets) - {"lm_head"} if lora else set()
    sides = sum(size for name, size in cost.adaptable.items() if name in wanted or wanted == set(IN_LAYERS))
    return BlockSize(
        queries=queries,
        keys=keys,
        inner=max(0, cost.active / spec.hidden_size - 2 * (queries + keys)) / 3,
        visits=0,
        common=cost.parameters,
        experts=0,
        used=cost.active,
        largest=cost.largest,
        adapters=sides * ((lora and lora.rank) or 0),
        expert_adapters=0,
        cached=2 * keys,
    )


@dataclass(frozen=True)
class StageSize:
    """What one pipeline rank holds, over all its virtual stages."""

    spec: ModelSpec
    dims: ParallelDims
    block: BlockSize
    layers: int
    first: bool
    last: bool
    held: int  # forward passes that may wait for their backward pass

    @property
    def table(self) -> float:
        """Parameters in the embedding, or in the head."""
        return math.ceil(self.spec.vocab_size / self.dims.tp) * self.spec.hidden_size

    @cached_property
    def tables(self) -> float:
        """Its parameters outside the blocks: the embedding, the head and the MTP projections."""
        embeds = self.last and self.spec.mtp_depth > 0 and not self.spec.tied_embeddings
        has_head = self.last and not self.spec.num_labels
        ends = 1 if self.dims.stages == 1 and self.spec.tied_embeddings else max(self.first, embeds) + has_head
        others = self.spec.transformers.block.outside if self.spec.transformers else 0
        others += self.first * self.spec.learned_positions * self.spec.context_length * self.spec.hidden_size
        return ends * self.table + others + self.last * self.spec.mtp_depth * 2 * self.spec.hidden_size**2

    @property
    def whole(self) -> float:
        """Its parameters before they are sharded."""
        return self.tables + self.layers * (self.block.common + self.block.experts)

    @cached_property
    def sharded(self) -> float:
        """Its parameters after FSDP has sharded them."""
        return self._sharded(self.tables + self.layers * self.block.common, self.layers * self.block.experts)

    @cached_property
    def adapters(self) -> float:
        """Its LoRA parameters after FSDP has sharded them."""
        return self._sharded(self.layers * self.block.adapters, self.layers * self.block.expert_adapters)

    def _sharded(self, common: float, experts: float) -> float:
        return common / self.dims.shards + experts / self.dims.expert_shards


def stage_sizes(spec: ModelSpec, dims: ParallelDims, lora: LoraConfig | None = None) -> list[StageSize]:
    """The sizes for each rank of a pipeline, in order."""
    stages, sizes = stage_layers(spec, dims.stages), []
    blocks: dict[tuple[LayerSpec, ...], BlockSize] = {}
    for rank in range(dims.pp):
        first, last, held = rank == 0, rank == dims.pp - 1, max_in_flight(dims.pp, dims.interleave, rank)
        layers = tuple(spec.layers[index] for stage in stages[rank :: dims.pp] for index in stage)
        layers += spec.layers[-1:] * (spec.mtp_depth if last else 0)
        kinds = layers if len(spec.layer_counts) > 1 else layers[:1]
        if kinds not in blocks:
            blocks[kinds] = block_of(spec, kinds, dims, lora)
        sizes.append(StageSize(spec, dims, blocks[kinds], len(layers), first, last, held))
    return sizes
