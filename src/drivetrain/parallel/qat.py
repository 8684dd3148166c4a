"""Quantisation-aware training on a rank's parts of the matrices, with the scales that the whole ones have."""

from collections.abc import Callable
from functools import partial

from torch import Tensor

from drivetrain.model.canonical import parts
from drivetrain.model.decoder import Decoder
from drivetrain.model.qat import fake_quantize
from drivetrain.model.transformers_backbone.backbone import TransformersBackbone
from drivetrain.parallel.group import Group


def qat_rounding(
    stage: Decoder | TransformersBackbone, shapes: dict[str, tuple[int, ...]], tensor: Group
) -> dict[str, Callable[[Tensor], Tensor]]:
    """The function that rounds each of a stage's parameters that `train.qat` is for. `tensor` is its group."""
    if not (qat := stage.spec.qat):
        return {}

    def all_max(own: Tensor) -> Tensor:
        return tensor.all_gather(own.unsqueeze(0)).amax(0)

    found: dict[str, Callable[[Tensor], Tensor]] = {}
    for name, _ in stage.named_parameters():
        part, _, region = next(parts(stage, name), ("", (), ()))
        if part in qat.matrices:
            whole = shapes[part][-1]
            found[name] = partial(fake_quantize, scheme=qat.scheme, columns=region[-1], inputs=whole, all_max=all_max)
    return found
