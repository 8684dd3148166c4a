"""A rank's share of a step: which examples it takes, in which microbatches, and the sums over all shares."""

from collections.abc import Callable, Mapping, Sequence
from itertools import chain

import numpy as np
import torch

from drivetrain.data.example import Example
from drivetrain.data.microbatches import Plan, deal, plan_padded, plan_rows, plan_step
from drivetrain.data.sizes import Sizes, size_table
from drivetrain.data.step_batch import StepBatch, Totals
from drivetrain.errors import InputError, LateInputError
from drivetrain.model.spec import ModelSpec
from drivetrain.parallel.weights import ParallelModel

Measure = Callable[[list[Example]], Mapping[str, float]]
"""A function that gives sums over some examples, under the same names for any, and for none."""


def own_microbatches(
    model: ParallelModel, examples: Sequence[Example], micro_tokens: int
) -> tuple[list[list[int]], list[list[Example]]]:
    """This rank's microbatches of a step, as the examples' indices and as the examples that the model can take."""
    limit = model.spec.shares_up_to
    planned = plan_of(model, examples, micro_tokens).microbatches
    indices = [[index for index in members if examples[index].sequences] for members in planned]
    own = [[examples[at] if limit is None else examples[at].unshared(limit) for at in members] for members in indices]
    return indices, own


def own_indices(model: ParallelModel, examples: Sequence[Example], micro_tokens: int) -> list[int]:
    """Those of the examples that this rank works on, in order."""
    return sorted(chain(*plan_of(model, examples, micro_tokens).microbatches))


def plan_of(model: ParallelModel, examples: Sequence[Example], micro_tokens: int) -> Plan:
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


def _plan(model: ParallelModel, batch: StepBatch, budget: int, is_unshared: bool) -> Plan:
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


def sum_over_ranks(model: ParallelModel, batch: StepBatch, micro_tokens: int, measure: Measure) -> dict[str, float]:
    """Reads this rank's examples, and sums a measure of them over all ranks, in one all_reduce on the host.

    If any rank meets bad input, all raise the error of the first such example, so that the run can save.
    """
    mesh, own, failure = model.mesh, list[Example](), None
    for index in own_indices(model, batch, micro_tokens):
        try:
            own.append(batch[index])
        except InputError as error:
            failure = index, str(error)
            break
    sums = dict(measure([example for example in own if example.sequences]))
    failures = [failure]
    if mesh.world.size > 1:
        values = [value * counts_for_replica(model) for value in sums.values()]
        failed, *summed = mesh.world.all_reduce(torch.tensor([bool(failure), *values], dtype=torch.float64)).tolist()
        sums, failures = dict(zip(sums, summed, strict=True)), mesh.world.all_gather_object(failure) if failed else []
    if first := min(filter(None, failures), default=None):
        raise LateInputError(first[1])
    return sums


def counts_for_replica(model: ParallelModel) -> bool:
    """Whether this is the one rank that counts for all those which have the same examples."""
    mesh = model.mesh
    return mesh.tp_group.rank == mesh.cp_group.rank == mesh.pp_group.rank == 0


def step_counts(model: ParallelModel, examples: Sequence[Example], micro_tokens: int, count: Measure) -> dict[str, int]:
    """A loss's counts over a whole step. A `StepBatch` gets its totals from the same all_reduce."""
    if not isinstance(examples, StepBatch):
        return {name: int(value) for name, value in count(list(examples)).items()}

    def measure(own: list[Example]) -> dict[str, float]:
        return {f"total {name}": value for name, value in totals_of(model.spec, own)._asdict().items()} | {**count(own)}

    sums = sum_over_ranks(model, examples, micro_tokens, measure)
    tokens, targets, macs = (sums.pop(f"total {name}") for name in Totals._fields)
    if not targets and examples.if_no_targets:
        raise LateInputError(examples.if_no_targets)
    examples.notes.totals = Totals(int(tokens), int(targets), macs)
    return {name: int(value) for name, value in sums.items()}


def totals_of(spec: ModelSpec, examples: Sequence[Example]) -> Totals:
    sequences = (sequence for example in examples for sequence in example.sequences)
    macs = sum(spec.forward_macs(len(each.tokens), len(each.target_positions)) for each in sequences)
    return Totals(sum(each.size for each in examples), sum(each.target_count for each in examples), macs)
