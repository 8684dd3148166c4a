"""A rank's share of a batch: reading it ahead, and summing over all ranks' shares."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, pairwise
from typing import cast

import torch
from torch import Tensor

from drivetrain.data.example import Example
from drivetrain.data.lazy import LazyExamples
from drivetrain.data.sizes import Sizes
from drivetrain.data.step_batch import StepBatch, Totals
from drivetrain.engine.step_plan import own_microbatches, plan_of
from drivetrain.errors import InputError, LateInputError
from drivetrain.generation.scheduler import own_share
from drivetrain.kernels.devices import widest_float
from drivetrain.parallel.weights import ParallelModel

PART_TOKENS = 2**20
"""The tokens of a held-out set that a data-parallel rank takes at once."""

Measure = Callable[[list[Example]], Mapping[str, float]]
"""A function that gives sums over some examples, under the same names for any, and for none."""


@dataclass(frozen=True)
class RankShare:
    """The examples that a step's plan gives this rank, for one model and microbatch size. Its sums are collectives."""

    model: ParallelModel
    micro_tokens: int

    def indices(self, examples: Sequence[Example]) -> list[int]:
        """Those of the examples that this rank works on, in order."""
        return sorted(chain(*plan_of(self.model, examples, self.micro_tokens).microbatches))

    def placed(self, examples: Sequence[Example]) -> StepBatch:
        """The examples, bound to the ranks on which this model takes them. Other models on its mesh keep to that."""
        batch = StepBatch.of(examples)
        batch.placement = plan_of(self.model, batch, self.micro_tokens).placement
        return batch

    def prefetch(self, batches: Iterable[Sequence[Example]]) -> None:
        """Starts reading this rank's examples or prompts of the next batches, and decoding their images."""
        batches, mesh = list(batches), self.model.mesh
        for batch in batches:
            if isinstance(batch, StepBatch):
                batch.read_ahead(self.indices(batch))
        if not (encoder := self.model.encoder) or not encoder.loader.processor.used:
            return
        own: list[Example] = []
        for batch in batches:
            if isinstance(batch, StepBatch) or batch[0].target_count:
                own += chain(*own_microbatches(self.model, batch, self.micro_tokens)[1])
            else:
                own += (batch[at] for at in own_share([len(each.sequences[0].tokens) for each in batch], mesh))
        encoder.expect((placed for example in own for placed in example.images), later=True)

    def parts(self, examples: Sequence[Example]) -> Iterator[Sequence[Example]]:
        """A held-out set in parts whose share fits in a rank's memory. Each is read while the one before is used."""
        if not isinstance(examples, LazyExamples):
            yield examples
            return
        tokens, ranks = int(Sizes(*examples.table.T).size[examples.number_array].sum()), self.model.mesh.dims.dp
        size = max(ranks, len(examples) * PART_TOKENS * ranks // max(tokens, 1))
        parts = (StepBatch.of(examples[start : start + size]) for start in range(0, len(examples), size))
        for part, following in pairwise(chain(parts, [None])):
            self.prefetch(filter(None, (part, following)))
            yield cast(StepBatch, part)

    def sum_over(self, examples: Sequence[Example], measure: Measure) -> dict[str, float]:
        """Reads this rank's examples, and sums a measure of them over all ranks, in one all_reduce on the host.

        If any rank meets bad input, all raise the error of the first such example, so that the run can save.
        """
        world, batch, own, failure = self.model.mesh.world, StepBatch.of(examples), list[Example](), None
        for index in self.indices(batch):
            try:
                own.append(batch[index])
            except InputError as error:
                failure = index, str(error)
                break
        sums = dict(measure([example for example in own if example.sequences]))
        failures = [failure]
        if world.size > 1:
            values = [bool(failure), *(value * self._counts_for_replica for value in sums.values())]
            failed, *summed = world.all_reduce(torch.tensor(values, dtype=torch.float64)).tolist()
            sums, failures = dict(zip(sums, summed, strict=True)), world.all_gather_object(failure) if failed else []
        if first := min(filter(None, failures), default=None):
            raise LateInputError(first[1])
        return sums

    def sum_values(self, batch: StepBatch, values: Mapping[int, Tensor]) -> Tensor:
        """The sum of all examples' values, of which each rank gives at least those of its own, by index."""
        mesh, counted = self.model.mesh, self.indices(batch) if self._counts_for_replica else []
        none = torch.zeros(0, device=mesh.device)
        own = torch.cat([none, *(values[at].to(none) for at in counted)])
        return mesh.world.all_reduce(own.to(widest_float(own.device)).sum())

    def counts(self, examples: Sequence[Example], count: Measure) -> dict[str, int]:
        """A loss's counts over a whole step. A `StepBatch` gets its totals from the same all_reduce."""
        if not isinstance(examples, StepBatch):
            return {name: int(value) for name, value in count(list(examples)).items()}

        def measure(own: list[Example]) -> dict[str, float]:
            return {f"total {name}": value for name, value in self.totals(own)._asdict().items()} | {**count(own)}

        sums = self.sum_over(examples, measure)
        tokens, targets, macs = (sums.pop(f"total {name}") for name in Totals._fields)
        if not targets and examples.if_no_targets:
            raise LateInputError(examples.if_no_targets)
        examples.notes.totals = Totals(int(tokens), int(targets), macs)
        return {name: int(value) for name, value in sums.items()}

    def totals(self, examples: Sequence[Example]) -> Totals:
        """The tokens, targets and work of all the examples. A `StepBatch` has them from its forward pass."""
        if isinstance(examples, StepBatch) and examples.notes.totals:
            return examples.notes.totals
        sequences = (sequence for example in examples for sequence in example.sequences)
        macs = sum(self.model.spec.forward_macs(len(each.tokens), len(each.target_positions)) for each in sequences)
        return Totals(sum(each.size for each in examples), sum(each.target_count for each in examples), macs)

    @property
    def _counts_for_replica(self) -> bool:
        """Whether this is the one rank that counts for all those which have the same examples."""
        mesh = self.model.mesh
        return mesh.tp_group.rank == mesh.cp_group.rank == mesh.pp_group.rank == 0
