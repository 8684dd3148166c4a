"""What to change after a pass has run out of memory. None of it changes the result, but for rounding."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from drivetrain.data.example import Example
from drivetrain.data.sizes import Sizes
from drivetrain.data.step_batch import table_of
from drivetrain.engine.hardware import ComputeSettings, host_share
from drivetrain.kernels.devices import has_streams, tuned_as
from drivetrain.model.spec import ModelSpec
from drivetrain.parallel.dims import ParallelDims

_TILES = {"cpu": 512, "cuda": 4096}  # tokens, at which the matmuls are still at full speed


def mlp_tile(spec: ModelSpec, longest: int, device: torch.device) -> int:
    """The tile for MLPs that need one, or 0 if none would help."""
    tile = _TILES[tuned_as(device)]
    return tile if longest > tile and not spec.transformers else 0


def with_less_memory(
    compute: ComputeSettings, spec: ModelSpec, dims: ParallelDims, examples: Sequence[Example]
) -> ComputeSettings | None:
    """The settings for the next try at these examples, or None if nothing is left to try.

    The microbatch is halved until it is one example. A pass with gradients then recomputes, offloads and tiles.
    """
    sizes = Sizes(*table_of(examples).T).size.tolist()
    longest, largest = max(sizes), min(compute.micro_tokens, sum(sizes) // dims.dp)
    if largest > longest:
        return replace(compute, micro_tokens=max(largest // 2, longest))
    if torch.is_grad_enabled():
        if not compute.recompute or compute.recompute_layers:
            return replace(compute, recompute=True, recompute_layers=None)
        inputs = spec.num_layers * longest * spec.hidden_size * compute.dtype.itemsize / (dims.tp * dims.cp)
        if has_streams(compute.device) and not compute.offload_activations and inputs < host_share():
            return replace(compute, offload_activations=True)
    tile = 0 if compute.mlp_tile else mlp_tile(spec, longest, compute.device)
    return replace(compute, mlp_tile=tile) if tile else None


def changes(before: ComputeSettings, after: ComputeSettings) -> str:
    """The settings that differ, as the `train` section has them."""
    differing = {key: value for key, value in vars(after).items() if value != getattr(before, key)}
    return ", ".join(
        f"train.{key} = {str('all' if value is None else value).lower()}" for key, value in differing.items()
    )
