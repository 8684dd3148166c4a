"""A vision-language model's tower, which transformers runs. Its features go to either backbone."""

import inspect
import re
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from drivetrain.config.vision import VisionConfig
from drivetrain.errors import InputError
from drivetrain.kernels.elementwise import gelu_tanh
from drivetrain.model.names import VISION
from drivetrain.model.spec import ModelSpec, VisionSpec
from drivetrain.model.transformers_backbone import build

_PROJECTOR = re.compile(r"projector|connector|merger|embed_vision|image_newline")
_SOUND = re.compile(r"audio|speech")


class Tower(nn.Module):
    """All of a model but its language model and head. Its parameters' names are the canonical ones."""

    def __init__(self, spec: ModelSpec, dtype: torch.dtype) -> None:
        super().__init__()
        self.vision = build.build(build.current_config(spec), dtype)
        language, others = build.split_parts(self.vision)
        build.unregister(self.vision, language + [path for path in others if _SOUND.search(path)])
        self.blocks = list(build.find_blocks(self.vision, self.vision).values())
        for block in self.blocks:
            block.register_forward_pre_hook(_contiguous)
        for module in self.vision.modules():
            if type(module).__name__ == "GELUTanh":
                vars(module)["act"] = gelu_tanh

    def adopt(self, parameters: dict[str, nn.Parameter]) -> None:
        build.adopt(self, parameters)

    def canonical_name(self, name: str) -> str:
        return name

    def forward(self, tensors: dict[str, Tensor]) -> Tensor:
        return image_features(self.vision, tensors)


def _contiguous(block: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    """A convolution's patches come transposed. Every residual sum would keep them so, and every norm copy them."""
    return (inputs[0].contiguous(), *inputs[1:]) if inputs and torch.is_tensor(inputs[0]) else inputs


def image_features(model: build.Model, tensors: dict[str, Tensor]) -> Tensor:
    """One image's features, from its processor's tensors, as [placeholders, 1 + deepstack, hidden_size]."""
    like, encode = next(p for p in model.parameters() if not p.is_meta), model.base_model.get_image_features
    inputs = {name: x for name, x in tensors.items() if name in inspect.signature(encode).parameters}
    inputs = {name: x.to(like.device, like.dtype if x.is_floating_point() else None) for name, x in inputs.items()}
    out = encode(**inputs, return_dict=True)

    def flat(features: Any) -> Tensor:
        return torch.cat([x.reshape(-1, x.shape[-1]) for x in ([features] if torch.is_tensor(features) else features)])

    return torch.stack([flat(each) for each in (out.pooler_output, *(out.get("deepstack_features") or ()))], 1)


def with_tower(spec: ModelSpec, settings: VisionConfig) -> ModelSpec:
    """The spec with its tower, if the model has one whose features take the place of tokens."""
    assert spec.config
    model = build.skeleton(spec.config)
    names, placeholder = build.canonical_names(model), getattr(model.config, "image_token_id", None)
    own = {names[name]: p for name, p in model.named_parameters() if names[name].startswith(VISION)}
    own = {name: parameter for name, parameter in own.items() if not _SOUND.search(name)}
    if not (own and type(placeholder) is int and hasattr(model.base_model, "get_image_features")):
        return spec
    projector = {name for name in own if _PROJECTOR.search(name)}
    trained = {"none": set(), "projector": projector, "all": set(own)}[settings.train]
    if settings.train == "projector" and not projector:
        raise InputError(f'{type(model).__name__} has no part that is known as a projector; set vision.train to "all"')
    tower, parameters = getattr(model.config, "vision_config", None), sum(p.numel() for p in own.values())
    patch = side if type(side := getattr(tower, "patch_size", None)) is int else 14
    per_patch = 3 * patch**2 * (getattr(tower, "temporal_patch_size", None) or 1)
    outputs = sum(len(parameter) for parameter in own.values() if parameter.ndim == 2)
    vision = VisionSpec(
        settings=settings,
        placeholder=placeholder,
        parameters=parameters,
        trained=sum(own[name].numel() for name in trained),
        macs_per_value=parameters / per_patch,
        activations_per_value=2 * outputs / per_patch,
        mrope=hasattr(model.base_model, "get_rope_index"),
        deepstack=len(getattr(tower, "deepstack_visual_indexes", None) or ()),
    )
    return replace(spec, vision=vision, frozen=spec.frozen - {name for name in trained if own[name].requires_grad})
