"""FP8, recomputation and the head's chunk size, applied to a model from outside."""

from functools import partial
from typing import Any

from torch.utils.checkpoint import checkpoint

from drivetrain.engine.hardware import ComputeSettings, logit_bytes, total_memory
from drivetrain.model.canonical import Weighted
from drivetrain.model.decoder import Decoder
from drivetrain.model.fp8 import use_fp8
from drivetrain.model.vision import Tower
from drivetrain.parallel.group import Group


def set_up_model(model: Weighted, compute: ComputeSettings, tensor: Group) -> None:
    """Applies the compute settings to a stage or a tower. `tensor` is its tensor-parallel group."""
    if not isinstance(model, Tower) and model.is_last_stage and not model.spec.num_labels:
        room = logit_bytes(compute.device.type, total_memory(compute.device))
        room = room if compute.device.type == "cpu" else min(tensor.all_gather_object(room))  # GPUs may differ
        model.lm_head.chunk_logits = room // compute.dtype.itemsize
    if compute.precision == "fp8" and isinstance(model, Decoder):
        use_fp8(model, compute.device)
    if compute.recompute:
        layers: list[Any] = model.blocks
        for layer in layers:
            layer.forward = partial(checkpoint, layer.forward, use_reentrant=False, preserve_rng_state=False)
