"""Canonical tensors: the unfused, per-expert pieces of the decoder's parameters, under Hugging Face's names."""

from collections.abc import Iterator, Mapping
from itertools import accumulate

import torch
from torch import Tensor

from drivetrain.model.decoder import Decoder
from drivetrain.model.layers import Linear
from drivetrain.model.shape import Shape
from drivetrain.seeds import derive_seed

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"


def canonical(model: Decoder, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Views, by canonical name, of tensors that mirror the parameters: weights, gradients or optimizer moments."""
    views = {}
    for name, tensor in tensors.items():
        path, _, kind = name.rpartition(".")
        for part, index in _parts(path, model.get_submodule(path)):
            views[f"{part}.{kind}" if name == HEAD else f"model.{part}.{kind}"] = tensor.detach()[index]
    return views


def canonical_shapes(shape: Shape) -> dict[str, tuple[int, ...]]:
    with torch.device("meta"):
        model = Decoder(shape)
    return {name: tuple(view.shape) for name, view in canonical(model, dict(model.named_parameters())).items()}


def parameter_count(shape: Shape) -> int:
    with torch.device("meta"):
        return sum(parameter.numel() for parameter in Decoder(shape).parameters())


def initial_value(name: str, size: tuple[int, ...], std: float, seed: int) -> Tensor:
    """A random model's tensor. It depends on its name, not on the device or on what was drawn before."""
    if len(size) == 1:
        return torch.zeros(size) if name.endswith(".bias") else torch.ones(size)
    return torch.empty(size).normal_(0, std, generator=torch.Generator().manual_seed(derive_seed(seed, name)))


def _parts(path: str, module: torch.nn.Module) -> Iterator[tuple[str, tuple[int | slice, ...]]]:
    if not isinstance(module, Linear):
        yield path, ()
        return
    owner, _, own_name = path.rpartition(".")
    parts = module.parts or {own_name: module.weight.shape[-2]}
    for (part, rows), end in zip(parts.items(), accumulate(parts.values()), strict=True):
        if not module.experts:
            yield f"{owner}.{part}", (slice(end - rows, end),)
        for expert in range(module.experts):
            yield f"{owner}.{expert}.{part}", (expert, slice(end - rows, end))
