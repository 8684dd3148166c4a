"""FP8, overlap, recomputation, offloading, tiling and the head's chunk size, applied to a model from outside."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from drivetrain.engine.hardware import ComputeSettings, logit_bytes, total_memory
from drivetrain.engine.offload import ActivationOffload
from drivetrain.model.canonical import Weighted
from drivetrain.model.decoder import Decoder
from drivetrain.model.fp8 import use_fp8
from drivetrain.model.layers import Mlp
from drivetrain.model.moe import MixtureOfExperts
from drivetrain.model.spec import ModelSpec
from drivetrain.model.vision import Tower
from drivetrain.parallel.dims import ParallelDims
from drivetrain.parallel.expert_overlap import set_overlap
from drivetrain.parallel.mesh import Mesh


def set_up_model(model: Weighted, compute: ComputeSettings, mesh: Mesh) -> None:
    """Applies the compute settings to a stage or a tower, in the place of any earlier ones."""
    if not isinstance(model, Tower) and model.is_last_stage and not model.spec.num_labels:
        room = logit_bytes(compute.device.type, total_memory(compute.device))
        room = room if compute.device.type == "cpu" else min(mesh.tp_group.all_gather_object(room))  # GPUs may differ
        model.lm_head.chunk_logits = room // compute.dtype.itemsize
    if compute.precision == "fp8" and isinstance(model, Decoder):
        use_fp8(model, compute.device)
    for module in model.modules():
        # Ranks that exchange tokens with each other's experts would have unequally many tiles.
        if isinstance(module, Mlp) or (isinstance(module, MixtureOfExperts) and mesh.dims.ep == 1):
            module.tile = compute.mlp_tile
    for layer in model.blocks:
        vars(layer).pop("forward", None)
    if isinstance(model, Decoder):
        set_overlap(model, overlaps_experts(model.spec, compute, mesh.dims))
    _set_up_recomputation(model, compute)


def overlaps_experts(spec: ModelSpec, compute: ComputeSettings, dims: ParallelDims) -> bool:
    """Whether a model runs each microbatch as two halves, to overlap their expert exchanges."""
    return compute.overlap_experts and dims.ep > 1 and spec.moe is not None and not spec.transformers


def _set_up_recomputation(model: Weighted, compute: ComputeSettings) -> None:
    """The first layers are the ones to recompute: by their turn, the others' activations are gone."""
    layers: list[Any] = model.blocks
    count = len(layers) * compute.recompute if isinstance(model, Tower) else compute.recomputed(len(layers))
    offload = ActivationOffload(compute.device) if compute.offload_activations else None
    for index, layer in enumerate(layers[:count]):
        saving = partial(offload.hooks, index == 0) if offload else nullcontext
        layer.forward = partial(_recomputed, layer.forward, saving)


def _recomputed(
    forward: Callable[..., Any], saving: Callable[[], AbstractContextManager[Any]], *arguments: Any, **keywords: Any
) -> Any:
    if not torch.is_grad_enabled():
        return forward(*arguments, **keywords)
    with saving():
        return checkpoint(forward, *arguments, use_reentrant=False, preserve_rng_state=False, **keywords)
