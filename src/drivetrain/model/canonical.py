"""Canonical tensors: the decoder's parameters unfused and per expert, under Hugging Face's names.

Those of a transformers model, and of a tower, are the entries of its state dict.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache

import torch
from torch import Tensor

from drivetrain.config.lora import LoraConfig
from drivetrain.model.decoder import Decoder
from drivetrain.model.head import ScoreHead
from drivetrain.model.layers import Linear, VocabMatrix
from drivetrain.model.lora import TOKEN_ROWS, ReplicatedWeight, add_adapters, is_adapter
from drivetrain.model.names import EMBEDDING, HEAD, SCORE, VISION
from drivetrain.model.quantized_matrix import QuantizedMatrix
from drivetrain.model.roles import Role, role_of
from drivetrain.model.spec import ModelSpec
from drivetrain.model.transformers_backbone import build
from drivetrain.model.transformers_backbone.backbone import TransformersBackbone
from drivetrain.model.vision import Tower
from drivetrain.seeds import derive_seed

Weighted = Decoder | TransformersBackbone | Tower
"""A module whose parameters hold canonical tensors."""

Region = tuple[range, ...]
"""A block of a tensor, as a range of each dimension."""


@dataclass(frozen=True)
class TensorShard:
    """A view of the part of a canonical tensor that this process holds."""

    region: Region
    view: Tensor


def shards(model: Weighted, name: str, tensor: Tensor, held: Region | None = None) -> Iterator[tuple[str, TensorShard]]:
    """The canonical shards in a parameter or in a tensor like it, such as its gradient, with their names.

    `held` is the region of the parameter that the tensor covers, if FSDP has sharded it.
    """
    held = held or full_region(tensor.shape)
    for part, place, region in parts(model, name):
        if common := overlap(place, held):
            view, own = tensor.detach()[slices_in(common, held)], slices_in(common, place)
            if len(place) > len(region):  # the dimension of the experts
                view, own = view[0], own[1:]
            yield part, TensorShard(tuple(side[cut] for side, cut in zip(region, own, strict=True)), view)


def canonical(model: Decoder, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Views, by canonical name, of tensors that mirror a whole model's parameters."""
    return {part: shard.view for name, tensor in tensors.items() for part, shard in shards(model, name, tensor)}


def full_region(size: tuple[int, ...]) -> Region:
    """The region that covers a tensor of this size."""
    return tuple(map(range, size))


def overlap(one: Region, other: Region) -> Region | None:
    """The intersection of two regions, or None if it is empty."""
    common = tuple(range(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(one, other, strict=True))
    return common if all(common) else None


def slices_in(inner: Region, outer: Region | None = None) -> tuple[slice, ...]:
    """The slices that select a region from a tensor that holds the `outer` region, or from the full tensor."""
    starts = [side.start for side in outer] if outer else [0] * len(inner)
    return tuple(slice(side.start - start, side.stop - start) for side, start in zip(inner, starts, strict=True))


def canonical_shapes(spec: ModelSpec, lora: LoraConfig | None = None) -> dict[str, tuple[int, ...]]:
    """The shape of each of a model's canonical tensors, by name."""
    return dict(_canonical_shapes(spec, lora))


@lru_cache(8)  # a run asks many times, and each answer builds the model, which is slow with many experts
def _canonical_shapes(spec: ModelSpec, lora: LoraConfig | None) -> dict[str, tuple[int, ...]]:
    meta, tensors = torch.device("meta"), {}
    if spec.transformers is None:
        with meta:
            decoder = Decoder(spec)
            add_adapters(decoder, lora, meta)
        tensors = canonical(decoder, dict(decoder.named_parameters()) | decoder.expert_biases)
    elif lora and lora.rank:
        model = TransformersBackbone(spec, torch.float32, lora, meta)
        tensors = {model.canonical_name(name): parameter for name, parameter in model.named_parameters()}
    if spec.config:
        state = build.skeleton(build.current_config(spec)).state_dict()
        built = (each for each in transformers_names(spec).items() if spec.transformers or each[0].startswith(VISION))
        tensors |= {name: state[own[0]] for name, own in built if name not in tensors}
    return {name: tuple(tensor.shape) for name, tensor in tensors.items()}


def canonical_roles(spec: ModelSpec) -> dict[str, Role]:
    """The role of each canonical tensor of our decoder, without adapters."""
    with torch.device("meta"):
        decoder = Decoder(spec)
    names = (*dict(decoder.named_parameters()), *decoder.expert_biases)
    return {part: role_of(decoder, name) for name in names for part, _, _ in parts(decoder, name)}


def parameter_roles(model: Weighted) -> dict[str, Role]:
    """The role of each of a module's parameters.

    What transformers builds declares none. There the blocks' linear layers are hidden, and the rest goes by rank.
    """
    if isinstance(model, Decoder):
        return {name: role_of(model, name) for name in (*dict(model.named_parameters()), *model.expert_biases)}
    linear = build.linear_layers(model.causal_lm) if isinstance(model, TransformersBackbone) else ()
    hidden, roles = tuple(f"causal_lm.{path}." for path in linear), {}
    for name, parameter in model.named_parameters():
        is_vector = parameter.ndim < 2 or name.endswith(TOKEN_ROWS)
        roles[name] = Role.OFFSET if is_vector else Role.MATRIX if name.startswith(hidden) else Role.TABLE
    return roles


def transformers_names(spec: ModelSpec) -> dict[str, list[str]]:
    """For a model that transformers builds in whole or in part, each tensor's entries in its state dict.

    The keys are canonical names, or for our decoder those of its family's files, with the experts stacked.
    """
    names: dict[str, list[str]] = {}
    for name, own in build.canonical_names(build.skeleton(build.current_config(spec)), not spec.transformers).items():
        names.setdefault(own, []).append(name)
    return names


def is_trained(name: str, spec: ModelSpec, lora: LoraConfig | None) -> bool:
    """Whether training changes this canonical tensor. LoRA also trains a score head, and any tower that is."""
    beside_adapters = name == SCORE or name.startswith(VISION)
    return name not in spec.frozen and (not (lora and lora.rank) or is_adapter(name) or beside_adapters)


def trained_shapes(spec: ModelSpec, lora: LoraConfig | None) -> dict[str, tuple[int, ...]]:
    """The shapes of the canonical tensors that a checkpoint holds."""
    return {name: size for name, size in canonical_shapes(spec, lora).items() if is_trained(name, spec, lora)}


def parameter_count(spec: ModelSpec) -> int:
    with torch.device("meta"):
        model = build.skeleton(build.current_config(spec)) if spec.config else Decoder(spec)
    return sum(parameter.numel() for parameter in model.parameters())


def initial_value(name: str, size: tuple[int, ...], role: Role, std: float, seed: int) -> Tensor:
    """A random model's tensor, or a new adapter's as PEFT draws it. It depends on its name, and not on the device."""
    generator = torch.Generator().manual_seed(derive_seed(seed, name))
    if role in (Role.OFFSET, Role.EXPERT_BIAS) or name.endswith((".lora_B.weight", TOKEN_ROWS)):
        return torch.zeros(size)
    if name.endswith(".lora_A.weight"):
        return torch.empty(size).uniform_(-(size[1] ** -0.5), size[1] ** -0.5, generator=generator)
    if role is Role.DECAY_RATE:
        return torch.empty(size).uniform_(0.01, 16, generator=generator).log()
    return torch.ones(size) if role is Role.SCALE else torch.empty(size).normal_(0, std, generator=generator)


def parts(model: Weighted, name: str) -> Iterator[tuple[str, Region, Region]]:
    """The canonical tensors in a parameter: each one's name, its place in the parameter, and its region there."""
    path, _, kind = name.rpartition(".")
    module = model.get_submodule(path)
    if isinstance(module, QuantizedMatrix):  # those are never saved, so they have no canonical form
        return
    place = full_region(getattr(module, kind).shape)
    if not isinstance(model, Decoder):
        yield model.canonical_name(name), place, place
    elif isinstance(module, VocabMatrix):
        yield HEAD if name == HEAD and not model.spec.tied_embeddings else EMBEDDING, place, (module.ids, place[1])
    elif isinstance(module, ScoreHead):
        yield SCORE, place, place
    elif isinstance(module, ReplicatedWeight):
        yield module.name, place, place
    elif not isinstance(module, Linear):
        yield f"model.{name}", place, place
    else:
        matrix, _, factor = path.partition(".adapter")
        owner, _, own_name = matrix.rpartition(".")
        start = 0
        for part, out_range in module.out_ranges.items():
            suffix = f"{part or own_name}{factor}.{kind}"
            region = (out_range, module.in_range) if kind == "weight" else (out_range,)
            place = (range(start, start + len(out_range)), *(range(len(side)) for side in region[1:]))
            start += len(out_range)
            if not module.experts:
                yield f"model.{owner}.{suffix}", place, region
            for index, expert in enumerate(module.experts):
                yield f"model.{owner}.{expert}.{suffix}", (range(index, index + 1), *place), region
