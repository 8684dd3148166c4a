"""Our fused RMSNorm in the place of a transformers model's own, which saves a copy of its input for each operator."""

import functools
import inspect
from typing import Any

import torch
from torch import Tensor

from drivetrain.kernels.elementwise import rms_norm
from drivetrain.model.transformers_backbone import build
from drivetrain.model.transformers_backbone.hooks import PassState


def fuse_norms(model: build.Model, state: PassState) -> None:
    """Replaces the forward pass of each of the language model's norms that is shown to be a plain RMSNorm."""
    for module in build.language_model(model).modules():
        eps = getattr(module, "variance_epsilon", getattr(module, "eps", None))
        if "RMSNorm" in type(module).__name__ and type(eps) is float and (offset := _offset(module, eps)) is not None:
            kind: Any = type(module)
            module.__class__ = _fused(kind, eps, offset)
            vars(module)["pass_state"] = state


def _offset(norm: Any, eps: float) -> int | None:
    """What a norm adds to its weight, which is 1 in Gemma; or None if it computes anything else than RMSNorm."""
    shapes = {name: tensor.shape for name, tensor in (*norm.named_parameters(), *norm.named_buffers())}
    if list(shapes) != ["weight"] or len(shapes["weight"]) != 1 or len(inspect.signature(norm.forward).parameters) != 1:
        return None
    drawn = torch.randn(5, *shapes["weight"], generator=torch.Generator().manual_seed(0), device="cpu")
    weight, x = drawn[0], (drawn[1:] + 1) * torch.tensor([[eps**0.5], [1], [1e2], [1e4]], device="cpu")
    try:
        with build.swapped(norm, {"weight": weight}):
            own = norm.forward(x)
    except Exception:  # it takes another shape, for one
        return None
    fused = {offset: torch.rms_norm(x, weight.shape, weight + offset, eps) for offset in (0, 1)}
    return next((at for at, out in fused.items() if out.shape == own.shape and torch.allclose(own, out, 1e-5)), None)


@functools.cache
def _fused(kind: Any, eps: float, offset: int) -> Any:
    """A norm's class with our forward pass. A function bound to the module would make a reference cycle."""

    def forward(self: Any, x: Tensor) -> Tensor:
        if self.pass_state.plain or x.dtype != self.weight.dtype:
            return kind.forward(self, x)
        if offset:  # in bf16, adding it would round most of the weight away
            return rms_norm(x.float(), self.weight.float() + offset, eps).to(x.dtype)
        return rms_norm(x, self.weight, eps)

    return type(kind.__name__, (kind,), {"forward": forward})
