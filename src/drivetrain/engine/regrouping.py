"""A rank's microbatches: its replica's, regrouped for context groups of different sizes, or halved for overlap."""

from itertools import chain
from typing import NamedTuple

import numpy as np
import torch

from drivetrain.data.example import Example
from drivetrain.data.prefixes import share_prefixes
from drivetrain.engine.hardware import ComputeSettings
from drivetrain.model.layer_specs import MoeSpec, size_of
from drivetrain.model.spec import ModelSpec
from drivetrain.parallel.context_plan import IMBALANCE, Assignment, ContextPlanner, ContextRound, assignment_of
from drivetrain.parallel.group import Group
from drivetrain.parallel.weights import ParallelModel


class Microbatch(NamedTuple):
    """Some examples that are packed together, and the context ranks that share their tokens."""

    indices: list[int]  # their places in the step
    examples: list[Example]
    cp_group: Group

    def halves(self, spec: ModelSpec) -> list["Microbatch"]:
        """Two microbatches of about equal cost. With a single example, one is empty."""
        costs, loads = _costs(spec, self.examples), np.zeros(2)
        halves = [Microbatch([], [], self.cp_group) for _ in loads]
        for at in np.argsort(-costs, kind="stable"):
            lighter = loads.argmin()
            halves[lighter].indices.append(self.indices[at])
            halves[lighter].examples.append(self.examples[at])
            loads[lighter] += costs[at]
        return halves


def with_context_groups(
    model: ParallelModel, compute: ComputeSettings, plan: list[list[int]], microbatches: list[list[Example]]
) -> list[Microbatch]:
    """This rank's microbatches, given its replica's as indices and as examples. All ranks get equally many."""
    mesh, cp = model.mesh, model.mesh.dims.cp
    as_given = [Microbatch(*each, mesh.cp_group) for each in zip(plan, microbatches, strict=True)]
    if cp == 1 or compute.context_groups == "whole":
        return as_given

    indices, examples = list(chain(*plan)), list(chain(*microbatches))
    tokens = np.array([example.size for example in examples], np.int64)
    planner = ContextPlanner(tokens, _costs(model.spec, examples), mesh.dims.context_sizes, compute.micro_tokens)
    is_auto = compute.context_groups == "auto"
    groups = planner.balanced_groups(len(plan)) if is_auto else planner.least_groups()
    rounds = planner.plan(groups, len(plan))
    if (count := int(_largest_of_replicas(model, np.array([len(rounds)]))[0])) > len(rounds):
        spread = planner.plan(groups, count)
        idle = [Assignment(1, [])] * cp
        rounds = spread if len(spread) == count else rounds + [idle] * (count - len(rounds))

    if is_auto:
        places = np.split(np.arange(len(examples)), np.cumsum([len(members) for members in plan])[:-1])
        whole = [[Assignment(cp, members.tolist())] for members in places]
        if not _is_better(model, compute, examples, rounds, whole):
            return as_given
    own = (assignment_of(each, mesh.cp_group.rank) for each in rounds)
    return [
        Microbatch([indices[at] for at in members], [examples[at] for at in members], mesh.cp_group.subgroup(size))
        for size, members in own
    ]


def _costs(spec: ModelSpec, examples: list[Example]) -> np.ndarray:
    return np.array([spec.forward_macs(each.size, each.target_count) + spec.tower_macs(each) for each in examples])


def _is_better(
    model: ParallelModel,
    compute: ComputeSettings,
    examples: list[Example],
    rounds: list[ContextRound],
    whole: list[ContextRound],
) -> bool:
    """Whether these rounds send less than those of whole groups, and compute for about as long. All ranks agree."""
    dims, costs = model.mesh.dims, _costs(model.spec, examples)
    exchanged, gathered = _values_sent(model, compute)

    def work_and_values(group: Assignment) -> tuple[float, float]:
        """For each of a group's ranks. A prefix is shared only within a microbatch."""
        members = [examples[at] for at in group.members]
        segments, _ = share_prefixes([sequence.outline for example in members for sequence in example.sequences])
        tokens = sum(len(segment.tokens) for segment in segments) / group.size
        work = costs[group.members].sum() * tokens / max(1, sum(example.size for example in members))
        return work, gathered + tokens * exchanged * (1 - 1 / group.size)

    def totals(by_round: np.ndarray) -> tuple[float, float]:
        work, values = by_round.T
        return work.sum() + work.max() * (dims.pp - 1) / dims.interleave, values.sum()  # with a pipeline's bubble

    busiest = np.array([np.max([work_and_values(group) for group in each], 0) for each in (*rounds, *whole)])
    (work, values), (whole_work, whole_values) = map(
        totals, np.split(_largest_of_replicas(model, busiest), [len(rounds)])
    )
    return bool(work <= IMBALANCE * whole_work and values < whole_values)


def _values_sent(model: ParallelModel, compute: ComputeSettings) -> tuple[float, float]:
    """About how many values a pass sends: for a token that is exchanged, and for a microbatch's weights."""
    spec, dims = model.spec, model.mesh.dims

    def share_sent(shards: int) -> float:
        return 1 if compute.offload else 1 - 1 / shards

    exchanged, gathered = 0.0, 2 * spec.head_size / dims.tp * share_sent(dims.shards)
    for layer, count in spec.layer_counts.items():
        mixer = layer.mixer.cost(spec.hidden_size, dims.tp)
        exchanged += count * 2 * (mixer.queries + mixer.keys)
        common = size_of(mixer.matrices | layer.mlp.matrices(spec.hidden_size, dims.tp))
        gathered += count * common * share_sent(dims.shards)
        if isinstance(layer.mlp, MoeSpec):
            experts = layer.mlp.num_experts / dims.ep * size_of(layer.expert_matrices(spec.hidden_size, dims.tp))
            gathered += count * experts * share_sent(dims.expert_shards)
    sums_gradients = torch.is_grad_enabled() and not model.lora
    return exchanged, gathered * (2 if sums_gradients else 1)


def _largest_of_replicas(model: ParallelModel, values: np.ndarray) -> np.ndarray:
    """The elementwise maximum over the data-parallel replicas."""
    return model.mesh.world.host_max(values) if model.mesh.dims.dp > 1 else values
