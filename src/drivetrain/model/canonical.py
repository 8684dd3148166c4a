"""Canonical tensors: the decoder's parameters unfused and per expert, under Hugging Face's names."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from drivetrain.config.lora import LoraConfig
from drivetrain.model.decoder import Decoder
from drivetrain.model.layers import Linear, VocabMatrix
from drivetrain.model.lora import TOKEN_ROWS, ReplicatedWeight, add_adapters
from drivetrain.model.spec import ModelSpec
from drivetrain.seeds import derive_seed

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"
MTP_PREFIX = "model.ahead."


Region = tuple[range, ...]
"""A block of a tensor, as a range of each dimension."""


@dataclass(frozen=True)
class TensorShard:
    """A view of the part of a canonical tensor that this process holds."""

    region: Region
    view: Tensor


def shards(model: Decoder, name: str, tensor: Tensor, held: Region | None = None) -> Iterator[tuple[str, TensorShard]]:
    """The canonical shards in a parameter or in a tensor like it, such as its gradient, with their names.

    `held` is the region of the parameter that the tensor covers, if FSDP has sharded it.
    """
    held = held or full_region(tensor.shape)
    for part, place, region in _parts(model, name):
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
    with torch.device("meta"):
        model = Decoder(spec)
        add_adapters(model, lora, torch.device("meta"))
    return {name: tuple(view.shape) for name, view in canonical(model, dict(model.named_parameters())).items()}


def parameter_count(spec: ModelSpec) -> int:
    with torch.device("meta"):
        return sum(parameter.numel() for parameter in Decoder(spec).parameters())


def initial_value(name: str, size: tuple[int, ...], std: float, seed: int) -> Tensor:
    """A random model's tensor, or a new adapter's as PEFT draws it. It depends on its name, and not on the device."""
    generator = torch.Generator().manual_seed(derive_seed(seed, name))
    if name.endswith((".bias", ".lora_B.weight", TOKEN_ROWS)):
        return torch.zeros(size)
    if name.endswith(".lora_A.weight"):
        return torch.empty(size).uniform_(-(size[1] ** -0.5), size[1] ** -0.5, generator=generator)
    return torch.ones(size) if len(size) == 1 else torch.empty(size).normal_(0, std, generator=generator)


def _parts(model: Decoder, name: str) -> Iterator[tuple[str, Region, Region]]:
    """The canonical tensors in a parameter: each one's name, its place in the parameter, and its region there."""
    path, _, kind = name.rpartition(".")
    module = model.get_submodule(path)
    place = full_region(getattr(module, kind).shape)
    if isinstance(module, VocabMatrix):
        yield HEAD if name == HEAD and not model.spec.tied_embeddings else EMBEDDING, place, (module.ids, place[1])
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
