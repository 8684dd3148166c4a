"""The master weights and the optimizer's state, to and from checkpoints."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from torch import Tensor

from drivetrain.checkpoints.digest import bit_sum, digest
from drivetrain.checkpoints.sharded import State, StepCounts, load_checkpoint, wide_shards
from drivetrain.engine.optimizer import Optimizer
from drivetrain.errors import RunError
from drivetrain.model.canonical import full_region, overlap, slices_in
from drivetrain.parallel.weights import ParallelModel

ReadState = Callable[[str, str], Tensor | None]
"""A function that gives a canonical tensor of `model`, `exp_avg` or `exp_avg_sq`, or None."""


def state_of(weights: ParallelModel, optimizer: Optimizer | None, owned: bool = False) -> State:
    """This rank's shards. With `owned`, a shard that several ranks hold is given by only one."""
    groups = {"model": weights.trainable(weights.masters), **(optimizer.state if optimizer else {})}
    return {group: weights.shards(weights.owned(tensors) if owned else tensors) for group, tensors in groups.items()}


def copy_to_host(state: State) -> None:
    """Replaces the shards by copies on the host, which the next update cannot change."""
    for shards in state.values():
        shards |= {name: replace(each, view=each.view.to("cpu", copy=True)) for name, each in shards.items()}


def load_state(weights: ParallelModel, optimizer: Optimizer | None, folder: Path) -> StepCounts:
    """Loads a checkpoint, which any layout may have written."""
    counts = load_checkpoint(folder, state_of(weights, optimizer), weights.trainable(weights.canonical_shapes))
    if optimizer:
        optimizer.steps, optimizer.skipped, optimizer.inherited = counts.step, counts.skipped, counts.inherited
    return counts


def overwrite_state(weights: ParallelModel, optimizer: Optimizer, read: ReadState) -> None:
    """Copies in the tensors that `read` gives. The rows of added tokens, which those lack, stay as they are."""
    for group, name, shard in wide_shards(state_of(weights, optimizer)):
        tensor = read(group, name)
        if tensor is not None and (common := overlap(shard.region, full_region(tensor.shape))):
            shard.view[slices_in(common, shard.region)] = tensor[slices_in(common)]


def weights_digest(weights: ParallelModel) -> str:
    """A short hash of the weights, the same under any layout and precision. Frozen ones count as bf16."""
    shards = weights.shards(weights.owned(weights.masters)).items()
    mine = bit_sum((name, part.view if weights.is_trainable(name) else part.view.bfloat16()) for name, part in shards)
    return digest(sum(weights.mesh.world.all_gather_object(mine)))


def check_finite(weights: ParallelModel) -> None:
    """Refuses to save weights that are not finite. Every rank must call it."""
    if not weights.norm(weights.trainable(weights.masters)).isfinite():
        raise RunError("the weights are no longer finite, so they were not saved; try a lower optim.lr")
