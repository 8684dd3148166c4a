"""What each rank of a pipeline holds of a model, counted without building it."""

import math
from dataclasses import dataclass
from functools import cached_property

from drivetrain.config.lora import IN_LAYERS, LoraConfig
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


def block_of(spec: ModelSpec, dims: ParallelDims, lora: LoraConfig | None) -> BlockSize:
    """The average block's sizes under a layout. Dense and MoE layers count by their shares of the depth."""
    if spec.transformers:
        return _declared_block(spec, spec.transformers.block, lora)
    hidden_size, moe = spec.hidden_size, spec.moe
    keys = math.ceil(spec.num_kv_heads / dims.tp) * spec.head_dim
    queries, sparse = keys * spec.num_heads // spec.num_kv_heads, len(moe.layers) / spec.num_layers if moe else 0
    dense, expert_size, held, visits, router = spec.intermediate_size * (1 - sparse) / dims.tp, 0.0, 0.0, 0.0, 0.0
    if moe:
        dense, expert_size = dense + sparse * moe.shared_intermediate_size / dims.tp, moe.intermediate_size / dims.tp
        held, visits = sparse * math.ceil(moe.num_experts / dims.ep), sparse * moe.top_k
        router = sparse * moe.num_experts
    common = hidden_size * (2 * queries + 2 * keys + 3 * dense + router + 2)

    def adapted(**sides: float) -> float:
        wanted = [side for name, side in sides.items() if side and lora and f"{name}_proj" in lora.targets]
        return sum(hidden_size + side for side in wanted) * ((lora and lora.rank) or 0)

    return BlockSize(
        queries=queries,
        keys=keys,
        inner=dense + visits * expert_size,
        visits=visits,
        common=common,
        experts=3 * hidden_size * held * expert_size,
        used=common + 3 * hidden_size * visits * expert_size,
        largest=2 * hidden_size * max(dense, held * expert_size),
        adapters=adapted(q=queries, k=keys, v=keys, o=queries, gate=dense, up=dense, down=dense),
        expert_adapters=held * adapted(gate=expert_size, up=expert_size, down=expert_size),
    )


def _declared_block(spec: ModelSpec, cost: BlockCost, lora: LoraConfig | None) -> BlockSize:
    """The block of a transformers model, which no axis but the data's divides."""
    queries, keys = spec.num_heads * spec.head_dim, spec.num_kv_heads * spec.head_dim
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
        ends = 1 if self.dims.stages == 1 and self.spec.tied_embeddings else max(self.first, embeds) + self.last
        others = self.spec.transformers.block.outside if self.spec.transformers else 0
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
    stages, block = stage_layers(spec, dims.stages), block_of(spec, dims, lora)
    sizes = []
    for rank in range(dims.pp):
        first, last = rank == 0, rank == dims.pp - 1
        layers = sum(map(len, stages[rank :: dims.pp])) + (spec.mtp_depth if last else 0)
        sizes.append(StageSize(spec, dims, block, layers, first, last, max_in_flight(dims.pp, dims.interleave, rank)))
    return sizes
