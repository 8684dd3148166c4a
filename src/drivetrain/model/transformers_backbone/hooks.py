"""What we add to a transformers model from outside: LoRA, images, and rope that follows each sequence's own length.

The hooks read the batch from a `PassState`. That stays set until the next forward pass, so recomputation finds it.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from drivetrain.config.lora import IN_LAYERS, LoraConfig
from drivetrain.data.packing import to_device
from drivetrain.errors import InputError
from drivetrain.model.backbone import ImageFeatures
from drivetrain.model.layers import Linear
from drivetrain.model.lora import LoraAdapter, vocab_adapters
from drivetrain.model.spec import ModelSpec
from drivetrain.model.transformers_backbone.build import Model, language_model, linear_layers, linear_sizes


@dataclass
class PassState:
    """What the hooks know of the batch, whose tokens are [rows, length]."""

    lengths: np.ndarray | None = None  # [rows, length]: that of the whole sequence that each token is in
    dropout_seeds: Tensor | None = None  # [rows, length]
    images: ImageFeatures | None = None  # with indices into the flattened tokens
    plain: bool = False  # whether all of the arithmetic must be the model's own


def lora_targets(model: Model, settings: LoraConfig) -> dict[str, nn.Module]:
    """The layers that get adapters, by path."""
    layers, wanted = linear_layers(model), set(settings.targets) - {"lm_head"}
    if wanted == set(IN_LAYERS):
        return layers
    known = dict.fromkeys(path.rpartition(".")[2] for path in layers)
    if unknown := sorted(wanted - known.keys()):
        raise InputError(f"lora.targets names {unknown[0]}, but this model has {', '.join([*known, 'lm_head'])}")
    return {path: layer for path, layer in layers.items() if path.rpartition(".")[2] in wanted}


def add_lora(model: Model, spec: ModelSpec, settings: LoraConfig, state: PassState, device: torch.device) -> None:
    """Attaches adapters to the targeted layers, and to the embedding and the head if they need any."""
    for path, layer in lora_targets(model, settings).items():
        layer.adapter = LoraAdapter(Linear(*linear_sizes(layer)), [""], settings, path, device)
        layer.register_forward_hook(partial(_adapted, state))
    tables = model.get_input_embeddings(), model.get_output_embeddings()
    widths = tables[0].weight.shape[1], getattr(tables[1], "weight", tables[0].weight).shape[1]
    for table, adapter in zip(tables, vocab_adapters(spec, settings, widths, device), strict=True):
        if adapter:
            table.adapter = adapter
            table.register_forward_pre_hook(_merge)
            table.register_forward_hook(_unmerge, always_call=True)


def _adapted(state: PassState, layer: Any, inputs: tuple[Tensor], out: Tensor) -> Tensor:
    x, seeds = inputs[0], state.dropout_seeds
    if seeds is not None:  # a layer that takes no row for each token has no dropout
        has_tokens = x.shape[:2] == seeds.shape or x.shape[:-1] == (seeds.numel(),)
        seeds = seeds.flatten().repeat_interleave(x[..., 0].numel() // seeds.numel()) if has_tokens else None
    flat = x.reshape(-1, x.shape[-1]), out.reshape(-1, out.shape[-1])
    return layer.adapter(*flat, seeds, layer.adapter.lora_B.out_ranges).view(out.shape)


def _merge(table: Any, inputs: Any) -> None:
    """Shadows a table's weight with one that has its adapter merged in, so that the table's own arithmetic applies."""
    vars(table)["weight"] = table.adapter.added_to(table.weight, range(len(table.weight)))


def _unmerge(table: Any, inputs: Any, out: Any) -> None:
    vars(table).pop("weight", None)


def add_input_hooks(model: Model, spec: ModelSpec, state: PassState) -> None:
    model.get_input_embeddings().register_forward_hook(_needing_gradient)
    if spec.vision:
        language_model(model).register_forward_pre_hook(partial(_with_images, state), with_kwargs=True)
    for module, switch in rope_switches(model).items():
        module.register_forward_hook(partial(_rope_by_length, state, switch), with_kwargs=True)


def _needing_gradient(table: nn.Module, inputs: Any, x: Tensor) -> Tensor:
    """Makes every block take part in the backward pass alike on all ranks, whatever is trained below it."""
    return x.requires_grad_().clone() if torch.is_grad_enabled() and not x.requires_grad else x


def _with_images(state: PassState, decoder: nn.Module, arguments: Any, keywords: dict[str, Any]) -> Any:
    """Puts the tower's features in the place of their tokens' embeddings.

    The model itself would look for the placeholder's id, which a sampled reply may hold too.
    """
    if not (images := state.images):
        return None
    x, (first, *deepstack) = keywords["inputs_embeds"], images.values.unbind(1)
    keywords = keywords | {"inputs_embeds": x.flatten(0, 1).index_copy(0, images.indices, first.to(x)).view_as(x)}
    if deepstack:
        is_image = x.new_zeros(x.shape[:2].numel(), dtype=torch.bool).index_fill(0, images.indices, True)
        keywords |= {"visual_pos_masks": is_image.view(x.shape[:2]), "deepstack_visual_embeds": deepstack}
    return arguments, keywords


def rope_switches(model: Model) -> dict[nn.Module, int]:
    """The rope modules whose frequencies depend on a sequence's length, each with the length from which they do."""
    switches = {}
    for module in language_model(model).modules():
        rope = (
            getattr(getattr(module, "config", None), "rope_parameters", None) if hasattr(module, "rope_type") else None
        )
        for each in [rope, *rope.values()] if rope else ():
            if isinstance(each, dict) and each.get("rope_type") == "longrope":
                switches[module] = each["original_max_position_embeddings"]
            elif isinstance(each, dict) and "dynamic" in str(each.get("rope_type")):
                switches[module] = module.config.max_position_embeddings  # type: ignore[union-attr]
    return switches


def _rope_by_length(state: PassState, switch: int, rope: Any, arguments: Any, keywords: dict[str, Any], _: Any) -> Any:
    """Rope as each sequence would get it alone. The module goes by a batch's highest position, and remembers it."""
    keywords, (x, *rest) = dict(keywords), arguments
    positions = keywords.pop("position_ids") if "position_ids" in keywords else rest.pop(0)

    def at_length(length: int) -> tuple[Tensor, ...]:
        last = torch.full_like(positions[..., :1], length - 1)
        rope.forward(x, torch.zeros_like(last), *rest, **keywords)  # this makes it forget
        found = rope.forward(x, torch.cat([positions.clamp(max=length - 1), last], -1), *rest, **keywords)
        return tuple(part[..., :-1, :] for part in found)

    if state.lengths is None:
        return at_length(max(switch, int(positions.max()) + 1))
    result = at_length(switch)
    for length in np.unique(state.lengths[state.lengths > switch]):
        chosen = to_device(state.lengths == length, positions.device).unsqueeze(-1)
        result = tuple(new.where(chosen, old) for new, old in zip(at_length(int(length)), result, strict=True))
    return result
