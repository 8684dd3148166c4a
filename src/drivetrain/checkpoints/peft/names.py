"""The names in a PEFT folder, and how its tensors lie against the canonical ones."""

from dataclasses import replace

import torch
from torch import Tensor

from drivetrain.checkpoints.hf import StoredWeights
from drivetrain.checkpoints.transformers_weights import state_places
from drivetrain.model.canonical import canonical_shapes, transformers_names
from drivetrain.model.families import FAMILIES
from drivetrain.model.names import EMBEDDING, HEAD, SCORE
from drivetrain.model.places import Place, places_of
from drivetrain.model.spec import ModelSpec
from drivetrain.model.transformers_backbone import build

ADAPTER_CONFIG, ADAPTER_TENSORS = "adapter_config.json", "adapter_model.safetensors"
TABLES = (EMBEDDING, HEAD)
PREFIX = "base_model.model."
ROWS = ".token_adapter.trainable_tokens_delta"  # despite its name, it holds the rows' new values

Factors = dict[str, tuple[Tensor, Tensor]]
"""For a matrix's canonical name, A and B in fp32, such that B @ A is added to it."""


def peft_places(base: StoredWeights, stacked: bool = False) -> dict[str, Place]:
    """Each canonical tensor's place among those that PEFT names, and the head's even if it is tied.

    Experts are `stacked` if that is asked for, or if the family has no other form.
    """
    spec, shapes = base.spec, canonical_shapes(base.spec)
    head = Place(HEAD, shapes[EMBEDDING])
    if not spec.config:
        return {HEAD: head} | places_of(shapes, FAMILIES[spec.family], stacked)
    names = transformers_names(spec)
    places = {name: replace(place, stored=names[place.stored][0]) for name, place in state_places(spec).items()}
    return {HEAD: replace(head, stored=names[EMBEDDING][-1])} | places


def peft_names(base: StoredWeights) -> dict[str, str]:
    """PEFT's name for the tensor that holds each canonical one."""
    return {name: place.stored for name, place in peft_places(base).items()} | {SCORE: SCORE}


def module_kind(name: str) -> str:
    """The module's own name in a tensor's, such as `q_proj`."""
    return name.split(".")[-2]


def transposed_matrices(spec: ModelSpec) -> set[str]:
    if not spec.transformers:
        return set()
    layers = build.linear_layers(build.skeleton(build.current_config(spec)))
    return {f"{path}.weight" for path, layer in layers.items() if not isinstance(layer, torch.nn.Linear)}


def turned_factors(factors: Factors, spec: ModelSpec) -> Factors:
    """The factors, transposed for the layers that hold their matrix so, as GPT-2's do. It is its own inverse."""
    turned = transposed_matrices(spec)
    return {name: (b.T, a.T) if name in turned else (a, b) for name, (a, b) in factors.items()}
