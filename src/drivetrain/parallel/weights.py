"""A rank's part of a model with every kind of parallelism applied, and which ranks replicate each weight."""

from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor, nn

from drivetrain.config.lora import LoraConfig
from drivetrain.data.example import Example
from drivetrain.kernels.devices import widest_float
from drivetrain.model.canonical import (
    TensorShard,
    Weighted,
    canonical_shapes,
    is_trained,
    parameter_roles,
    shards,
    slices_in,
)
from drivetrain.model.decoder import Decoder
from drivetrain.model.dropout import Dropout
from drivetrain.model.image_encoder import ImageEncoder
from drivetrain.model.lora import add_adapters
from drivetrain.model.names import VISION
from drivetrain.model.quantize import QuantizedParts, ReadFactors, ReadMatrix, quantize_stage
from drivetrain.model.roles import Role
from drivetrain.model.spec import ModelSpec
from drivetrain.model.transformers_backbone import build
from drivetrain.model.transformers_backbone.backbone import TransformersBackbone
from drivetrain.model.vision import Tower
from drivetrain.parallel.comm_stats import comm_stats
from drivetrain.parallel.context import apply_cp
from drivetrain.parallel.data import ParameterStore, Replicated, Sharded
from drivetrain.parallel.dims import head_share, stage_layers
from drivetrain.parallel.exchange import fill_together, gather_tensors
from drivetrain.parallel.expert_biases import ExpertBiases
from drivetrain.parallel.experts import apply_ep
from drivetrain.parallel.group import Value
from drivetrain.parallel.mesh import Mesh
from drivetrain.parallel.qat import qat_rounding
from drivetrain.parallel.replicas import OverlappedGradReducer
from drivetrain.parallel.tensor import apply_tp

# The groups whose members may hold the same weights.
_REPLICA_GROUPS = ("replica_group", "expert_replica_group", "shard_group", "tp_group", "embedding_group")

Stage = Decoder | TransformersBackbone


class ParallelModel:
    """This rank's pipeline stages and their master weights, with gradient reduction and access by canonical name."""

    def __init__(
        self,
        spec: ModelSpec,
        mesh: Mesh,
        dtype: torch.dtype,
        trained: bool,
        offload: bool,
        lora: LoraConfig | None,
        master_weights: bool = True,
    ) -> None:
        """With `lora`, only the adapters are trained."""
        self.spec, self.mesh, self.lora, self.canonical_shapes = spec, mesh, lora, canonical_shapes(spec, lora)
        self.requires_grad, self.dtype = trained, dtype
        self.stages: list[Stage] = []
        self.tower: Tower | None = None
        """Each rank of the first stage has all of it. So it needs no collective, and a rank may have no image."""
        self.encoder: ImageEncoder | None = None
        self._trained = {name for name in self.canonical_shapes if trained and is_trained(name, spec, lora)}
        self._stores: list[tuple[Weighted, ParameterStore]] = []  # those of the stages come first
        self.roles: dict[str, Role] = {}
        """Each master weight's, by parameter name."""
        self._quantize = spec.quantize if lora or not trained else None
        self._quantized: list[list[QuantizedParts]] = []  # for each stage
        self._rounded_once: dict[str, Callable[[Tensor], Tensor]] = {}
        self.grad_reducer = OverlappedGradReducer()
        self._replicated_in: dict[str, set[str]] = {}  # for each parameter, the groups in which it is the same
        # The last stage has a copy of the embedding if the head is tied to it, or for multi-token prediction.
        on_both_ends = ("embed_tokens", "lm_head") if spec.tied_embeddings else ("embed_tokens",)
        has_copy = spec.tied_embeddings or spec.mtp_depth > 0
        for stage, split in self._empty_stages(decoding=False):
            self.stages.append(stage)
            if isinstance(stage, Decoder) and mesh.cp_group.size > 1:
                apply_cp(stage, mesh.cp_group, mesh.device)
            self.roles |= parameter_roles(stage)
            self._quantized.append(self._quantize_stage(stage))
            rounding = qat_rounding(stage, self.canonical_shapes, mesh.tp_group)
            if not trained:
                self._rounded_once, rounding = self._rounded_once | rounding, {}
            for name in self._mark_trained(stage):
                self._replicated_in[name] = groups = {_replica_group(name)}
                if name not in split:
                    groups.add("tp_group")
                if has_copy and name.startswith(on_both_ends) and ".lora_" not in name:
                    groups.add("embedding_group")
            if mesh.shard_group.size > 1 or offload:
                self._stores.append((stage, Sharded(stage, mesh, dtype, offload, master_weights, rounding)))
            else:
                store = Replicated(stage, mesh.device, dtype, master_weights, rounding)
                self._stores.append((stage, store))
                # In another model than ours, a pass may leave out other parameters on each rank.
                for name, master in self.trainable(store.masters).items() if isinstance(stage, Decoder) else ():
                    if (group := getattr(mesh, _replica_group(name))).size > 1:
                        self.grad_reducer.watch(name, store.full(name), master, group)
        if spec.vision and self.stages[0].is_first_stage:
            self.tower = Tower(spec, dtype)
            self.roles |= parameter_roles(self.tower)
            for name in self._mark_trained(self.tower):
                self._replicated_in[name] = {"replica_group", "shard_group", "tp_group"}
            self._stores.append((self.tower, Replicated(self.tower, mesh.device, dtype, master_weights, {})))
        for stage in (stage for stage in self.stages if isinstance(stage, Decoder) and stage.expert_biases):
            self._stores.append((stage, ExpertBiases(stage, mesh.device)))
            for name in stage.expert_biases:
                self._replicated_in[name] = {"replica_group", "shard_group", "tp_group"}
                self._trained.update([name] if f"model.{name}" in self._trained else [])

    def _mark_trained(self, module: Weighted) -> list[str]:
        """Sets which of a module's parameters need gradients, and returns the names of all."""
        for name, parameter in module.named_parameters():
            own = name if isinstance(module, Decoder) else module.canonical_name(name)
            parameter.requires_grad_(self.requires_grad and is_trained(own, self.spec, self.lora))
            self._trained.update([name] * parameter.requires_grad)
        return [name for name, _ in module.named_parameters()]

    def _quantize_stage(self, stage: Stage) -> list[QuantizedParts]:
        return quantize_stage(stage, self._quantize, self.canonical_shapes) if self._quantize else []

    @property
    def modules(self) -> list[Weighted]:
        """Its stages, and any tower."""
        return [*self.stages, *filter(None, [self.tower])]

    def configure(self, spec: ModelSpec) -> None:
        """Takes the spec that a check has made of a transformers model's own."""
        self.spec = spec
        for stage in self.stages:
            if isinstance(stage, TransformersBackbone):
                stage.configure(spec)

    def full(self, name: str) -> Tensor:
        """One of the first stage's parameters, with its data and context shards gathered, and dequantised."""
        store = self._stores[0][1]
        if not (found := next((each for each in self._quantized[0] if each.replaced == name), None)):
            return store.full(name)
        matrix: Any = self.stages[0].get_submodule(found.path)
        return matrix.dequantize(**{key: store.full(f"{found.path}.{key}") for key in found.sizes})

    @property
    def masters(self) -> dict[str, Tensor]:
        """This rank's master weights, by parameter name."""
        return {name: master for _, store in self._stores for name, master in store.masters.items()}

    @property
    def optimized(self) -> dict[str, Tensor]:
        """Those that the optimizer updates: all that are trained but the expert biases."""
        return {name: x for name, x in self.trainable(self.masters).items() if self.roles[name] is not Role.EXPERT_BIAS}

    def add_to_expert_biases(self, changes: dict[int, Tensor]) -> None:
        """Adds a change to each MoE layer's expert bias."""
        for store in (store for _, store in self._stores if isinstance(store, ExpertBiases)):
            store.add(changes)

    def is_trainable(self, name: str) -> bool:
        """Whether the parameter or canonical tensor of this name is trained."""
        return name in self._trained

    def trainable(self, named: Mapping[str, Value]) -> dict[str, Value]:
        """The entries whose names are those of trained tensors."""
        return {name: value for name, value in named.items() if self.is_trainable(name)}

    def forward_macs(self, examples: list[Example]) -> float:
        """About this rank's part of the multiply-adds in their forward pass."""
        spec, dims = self.spec, self.mesh.dims
        layers = spec.num_layers if spec.transformers else sum(len(stage.blocks) for stage in self.stages)
        body = sum(spec.forward_macs(example.size, 0) for example in examples)
        head = spec.forward_macs(0, sum(example.target_count for example in examples)) * self.stages[-1].is_last_stage
        mixer = spec.layers[0].mixer
        part = max(len(head_share(mixer, dims.tp, self.mesh.tp_group.rank).heads) / mixer.num_heads, 1 / dims.tp)
        tower = sum(map(spec.tower_macs, examples)) if self.tower else 0
        return (body * layers / (spec.num_layers + spec.mtp_depth) + head + tower) * part / dims.cp

    def sync_working_weights(self) -> None:
        """Updates the working copies. Call it after the master weights change."""
        for _, store in self._stores:
            store.refresh()

    def decoding_stages(self) -> list[Stage]:
        """The stages with their data and context shards gathered. They are valid until the masters change."""
        stages = [stage for stage, _ in self._empty_stages(decoding=True)]
        for stage, (original, store) in zip(stages, self._stores, strict=False):
            self._quantize_stage(stage)
            stage.adopt({name: nn.Parameter(store.full(name).detach(), False) for name in store.regions})
            if isinstance(stage, TransformersBackbone):
                build.set_buffers(stage, dict(self.stages[0].named_buffers(remove_duplicate=False)), self.mesh.device)
                stage.merge_tables()
                continue
            assert isinstance(original, Decoder)
            stage.adopt(original.expert_biases)
            for block in stage.blocks:
                block.mixer.prepare_decoding()
            if stage.is_last_stage and stage.lm_head.adapter:  # or it would be added at every token
                stage.lm_head.weight, stage.lm_head.adapter = nn.Parameter(stage.lm_head.matrix(), False), None
        return stages

    def load_weights(
        self,
        read: Callable[[str, tuple[int, ...]], Tensor],
        threads: int = 1,
        trained: bool = True,
        drawn: bool = False,
    ) -> None:
        """Loads the master weights, or only those that are not `trained`, and any buffers.

        `read` gives a whole canonical tensor, from its name and size. Each thread holds one at a time. If they are
        `drawn`, the ranks that share a copy of the weights share that work too, and every rank must call it.
        """

        def fill_one(name: str, shard: TensorShard) -> None:
            shard.view.copy_(read(name, self.canonical_shapes[name])[slices_in(shard.region)])

        shards = {
            name: each for name, each in self.shards(self.masters).items() if trained or not self.is_trainable(name)
        }
        if drawn and len(team := self._ranks_of_copy()) > 1:
            fill_together(self.mesh.world, team, shards, self.canonical_shapes, read, threads)
        else:
            with ThreadPoolExecutor(threads) as pool:
                list((pool.map if threads > 1 else map)(fill_one, shards, shards.values()))
        for name, master in self.masters.items():
            if name in self._rounded_once:
                master.copy_(self._rounded_once[name](master))
        if self.spec.config:
            self._load_buffers(read)

    def _ranks_of_copy(self) -> list[int]:
        """The ranks that hold one copy of this rank's stages among them."""
        world, place = self.mesh.world, (self.mesh.pp_group.rank, self.mesh.replica_group.rank)
        return sorted({rank for rank, theirs in world.all_gather_object((world.rank, place)) if theirs == place})

    def load_quantized(self, read: ReadMatrix, factors: ReadFactors) -> None:
        """Fills the quantised matrices, one at a time, from the stored ones and any earlier adapters' factors."""
        for (_, store), matrices in zip(self._stores, self._quantized, strict=False):
            masters = store.masters
            for matrix in matrices:
                assert self._quantize
                held = store.regions[f"{matrix.path}.codes"]
                found = matrix.values(self._quantize, self.canonical_shapes, read, factors, held, self.mesh.device)
                for name, values in ((f"{matrix.path}.{key}", values) for key, values in found.items()):
                    masters[name].copy_(values[slices_in(store.regions[name])])

    def _load_buffers(self, read: Callable[[str, tuple[int, ...]], Tensor]) -> None:
        """Sets the buffers of what transformers has built: the stored ones from the files, and the others anew."""
        config = build.current_config(self.spec)
        buffers, names = (
            build.initial_buffers(config, self.dtype),
            build.canonical_names(build.skeleton(config), not self.spec.transformers),
        )
        for name in buffers.keys() & names.keys():
            stored = read(names[name], tuple(buffers[name].shape))
            buffers[name] = stored.to(build.fixed_dtype(build.skeleton(config), name) or buffers[name].dtype)
        for module in self.modules:
            if not isinstance(module, Decoder):
                build.set_buffers(
                    module.vision if isinstance(module, Tower) else module.causal_lm, buffers, self.mesh.device
                )

    def reduce_gradients(self) -> dict[str, Tensor]:
        """Takes the masters' gradients, summed over all ranks. The next backward pass starts from none."""
        masters = self.masters
        with comm_stats.passes(self.mesh.device):
            summed = {(name, _replica_group(name)) for name in self.grad_reducer.finish()}
        taken = (item for _, store in self._stores for item in self.trainable(store.take_gradients()).items())
        gradients = {
            name: torch.zeros_like(masters[name], dtype=torch.float32) if grad is None else grad for name, grad in taken
        }
        for kind in _REPLICA_GROUPS:
            names = (name for name in gradients if kind in self._replicated_in[name] and (name, kind) not in summed)
            shared = (gradients[name] for name in names if gradients[name].numel())
            with comm_stats.passes(self.mesh.device):
                getattr(self.mesh, kind).all_reduce_each(shared)
        return gradients

    def discard_gradients(self) -> None:
        """Forgets this rank's gradients, with no collective."""
        for _, store in self._stores:
            store.take_gradients()

    def owned(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The tensors that this rank owns, so that replicated ones count once. Replicas take turns by layer."""

        def owns(name: str) -> bool:
            turn = int(name.split(".")[1]) if name.startswith("layers.") else 0
            groups = (getattr(self.mesh, kind) for kind in self._replicated_in[name])
            return all(turn % group.size == group.rank for group in groups)

        return {name: tensor for name, tensor in tensors.items() if owns(name)}

    def norm(self, tensors: Mapping[str, Tensor]) -> Tensor:
        """The L2 norm over the whole model, of tensors that are sharded as the master weights are."""
        squares = square_sum([next(iter(self.masters.values())).new_zeros(1).float(), *self.owned(tensors).values()])
        return self.mesh.world.all_reduce(squares).sqrt().float()

    def shards(self, tensors: Mapping[str, Tensor]) -> dict[str, TensorShard]:
        """This rank's shards by canonical name, of tensors that are laid out as the master weights are."""
        return {
            part: shard
            for stage, store in self._stores
            for name, held in store.regions.items()
            if name in tensors
            for part, shard in shards(stage, name, tensors[name], held)
        }

    def gather_to_rank0(self, tensors: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
        """Yields each full canonical tensor in turn, on rank 0 only. Every rank must run it to its end."""
        world, mine = self.mesh.world, self.shards(self.owned(tensors))
        held = set[str]().union(*world.all_gather_object(set(mine)))
        names = [name for name in self.canonical_shapes if name in held]
        wanted = [names if rank == 0 else [] for rank in range(world.size)]
        return gather_tensors(world, mine, wanted, self.canonical_shapes, dict.fromkeys(names, torch.float32))

    def _empty_stages(self, decoding: bool) -> Iterator[tuple[Stage, set[str]]]:
        """This rank's stages on the meta device, each with the names of its tensor-parallel parameters."""
        mesh = self.mesh
        if self.spec.transformers:
            yield TransformersBackbone(self.spec, self.dtype, self.lora, mesh.device), set()
            return
        for layers in stage_layers(self.spec, mesh.dims.stages)[mesh.pp_group.rank :: mesh.pp_group.size]:
            with torch.device("meta"):
                stage = Decoder(self.spec, layers)
                if mesh.ep_group.size > 1:
                    apply_ep(stage, mesh.ep_group)
                add_adapters(stage, self.lora, mesh.device)
                split = apply_tp(stage, mesh.tp_group, decoding) if mesh.tp_group.size > 1 else set()
            for dropout in (module for module in stage.modules() if isinstance(module, Dropout)):
                dropout.feature_seeds = dropout.feature_seeds.to(mesh.device)
            yield stage, split


def _replica_group(name: str) -> str:
    """The name of the mesh's data-parallel replica group for a parameter."""
    return "expert_replica_group" if ".experts." in name and not name.startswith(VISION) else "replica_group"


def square_sum(tensors: list[Tensor]) -> Tensor:
    """The sum of squares, in the widest type. It goes by rows, as a large tensor's CPU norm loses its third digit."""
    rows = [torch.linalg.vector_norm(tensor.detach(), dim=-1).flatten().to(tensors[0].device) for tensor in tensors]
    return torch.linalg.vector_norm(torch.cat(rows), dtype=widest_float(rows[0].device)).square()
