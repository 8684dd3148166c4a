"""The plan of a step: which examples a rank takes, and in which microbatches."""

from collections.abc import Sequence

import numpy as np

from drivetrain.data.example import Example
from drivetrain.data.microbatches import StepPlan, deal, plan_padded, plan_rows, plan_step
from drivetrain.data.sizes import Sizes, size_table
from drivetrain.data.step_batch import StepBatch
from drivetrain.errors import InputError
from drivetrain.model.spec import ModelSpec
from drivetrain.parallel.weights import ParallelModel


def own_microbatches(
    model: ParallelModel, examples: Sequence[Example], micro_tokens: int
) -> tuple[list[list[int]], list[list[Example]]]:
    """This rank's microbatches of a step, as the examples' indices and as the examples that the model can take."""
    limit = model.spec.shares_up_to
    planned = plan_of(model, examples, micro_tokens).microbatches
    indices = [[index for index in members if examples[index].sequences] for members in planned]
    own = [[examples[at] if limit is None else examples[at].unshared(limit) for at in members] for members in indices]
    return indices, own


def plan_of(model: ParallelModel, examples: Sequence[Example], micro_tokens: int) -> StepPlan:
    """This rank's part of the step's plan. A `StepBatch` is not read for it, and keeps it."""
    spec, mesh = model.spec, model.mesh
    if not isinstance(examples, StepBatch):
        limit = spec.shares_up_to
        table = size_table(examples if limit is None else (example.unshared(limit) for example in examples))
        return _plan(model, StepBatch(examples.__getitem__, table), micro_tokens, is_unshared=True)
    kind = spec.forward_macs(1, 1), spec.packs, spec.shares_up_to, spec.learned_positions, spec.context_length
    key = kind, mesh.dims, mesh.dp_rank, micro_tokens
    plan = examples.notes.plans.get(key)
    if plan is None or examples.placement not in (None, plan.placement):
        plan = examples.notes.plans[key] = _plan(model, examples, micro_tokens, is_unshared=False)
    return plan


def _plan(model: ParallelModel, batch: StepBatch, budget: int, is_unshared: bool) -> StepPlan:
    """Python's work here follows the number of examples for each rank. Only numpy goes through all of them."""
    dims, spec, sizes = model.mesh.dims, model.spec, Sizes(*batch.table.T)
    if spec.learned_positions and (longest := sizes.longest.max(initial=0)) > spec.context_length:
        raise InputError(f"an example has {longest:,} tokens, but the model has {spec.context_length:,} positions")
    if spec.shares_up_to is not None and not is_unshared:
        sizes = sizes._replace(size=np.where(sizes.longest > spec.shares_up_to, sizes.unshared, sizes.size))
    rows = batch.placement.rows if batch.placement else deal(lambda: _rough_costs(spec, sizes), len(batch), dims.dp)

    def largest(values: np.ndarray) -> list[int]:
        return np.append(values, 0)[rows].max(1).tolist()

    size, targets, values = map(largest, (sizes.size, sizes.targets, sizes.image_values))
    per_value = spec.tower_macs_per_value
    costs = [spec.forward_macs(*each) + per_value * images for *each, images in zip(size, targets, values, strict=True)]
    shapes = [] if spec.packs else list(zip(largest(sizes.sequences), largest(sizes.longest), strict=True))

    def divide(chosen: list[int], ranks: int) -> list[list[list[int]]]:
        own_costs = [costs[row] for row in chosen]
        if spec.packs:
            wanted = 2 * dims.pp if dims.pp > 1 else 1  # a pipeline idles while it fills and drains
            return plan_step([size[row] for row in chosen], own_costs, ranks, budget, wanted)
        return plan_padded([shapes[row] for row in chosen], own_costs, ranks, budget)

    return plan_rows(rows, batch.placement, divide, dims.dp, model.mesh.dp_rank)


def _rough_costs(spec: ModelSpec, sizes: Sizes) -> np.ndarray:
    """Each example's cost in tokens, without attention's. They only serve to sort the examples."""
    per_token = spec.forward_macs(1, 0)
    per_target, per_value = spec.forward_macs(0, 1) / per_token, spec.tower_macs_per_value / per_token
    return sizes.size + per_target * sizes.targets + per_value * sizes.image_values
