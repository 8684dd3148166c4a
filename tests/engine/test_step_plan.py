"""A step's plan for any number of ranks, and what a rank reads for it."""

import pickle
import sys
import threading
from dataclasses import replace
from itertools import chain
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from drivetrain.data.microbatches import plan_step
from drivetrain.data.sizes import Sizes
from drivetrain.data.step_batch import StepBatch
from drivetrain.engine.step_plan import own_microbatches, plan_of
from drivetrain.parallel.dims import ParallelDims
from tests.support import tiny

SPEC = tiny.llama_spec(400, 32, 64, (4, 2, 8), 2)
OTHER = tiny.llama_spec(40_000, 16, 32, (2, 2, 8), 1)


def rank_of(ranks, rank, spec=SPEC):
    return SimpleNamespace(spec=spec, mesh=SimpleNamespace(dims=ParallelDims(workers=ranks), dp_rank=rank))


def batch_of(sizes, read=None):
    sizes = np.array(sizes, np.int32)
    return StepBatch(read, np.stack(Sizes(sizes, (sizes + 1) // 2, sizes, sizes, sizes * 0 + 1, sizes * 0), 1))


def checked_shares(batch, ranks, budget, spec=SPEC):
    """Each rank's examples, from plans that are complete, equally long and within the budget."""
    plans = [plan_of(rank_of(ranks, rank, spec), batch, budget).microbatches for rank in range(ranks)]
    shares, sizes = [sorted(chain(*plan)) for plan in plans], Sizes(*batch.table.T).size
    assert sorted(chain(*shares)) == list(range(len(batch)))
    assert len(set(map(len, plans))) == 1
    assert all(len(members) == 1 or sizes[members].sum() <= budget for members in chain(*plans))
    return shares


@settings(max_examples=40)
@given(st.integers(1, 150), st.sampled_from([1, 3, 11, 16, 18, 32]), st.integers(1, 900), st.randoms())
def test_all_ranks_agree_on_a_plan_and_another_model_or_a_slice_keeps_to_it(count, ranks, budget, rng):
    batch = batch_of(np.random.default_rng(rng.getrandbits(32)).integers(1, 300, count))
    shares = checked_shares(batch, ranks, budget)
    costs = np.array([SPEC.forward_macs(*each) for each in batch.table[:, :2].tolist()])
    loads = [costs[share].sum() for share in shares]
    assert max(loads) - min(loads) <= 2 * costs.max()

    batch.placement = plan_of(rank_of(ranks, 0), batch, budget).placement
    assert checked_shares(batch, ranks, budget // 2 + 1, OTHER) == shares
    start = rng.randrange(count)
    assert checked_shares(batch[start:], ranks, budget) == [[at - start for at in own if at >= start] for own in shares]


@pytest.mark.parametrize("hidden", [32, 4096])
def test_a_thousand_ranks_are_about_as_even_as_if_all_were_planned_together(hidden):
    spec = tiny.llama_spec(32_000, hidden, 4 * hidden, (4, 4, hidden // 4), 16)
    batch = batch_of(np.random.default_rng(0).lognormal(5.5, 0.7, 16 * 1024).clip(1, 2048))
    costs = np.array([spec.forward_macs(*each) for each in batch.table[:, :2].tolist()])
    placement = plan_of(rank_of(1024, 0, spec), batch, 4096).placement
    slowest = max(costs[placement.rows[share]].sum(0).max() for share in placement.shares)
    together = plan_step(batch.table[:, 0].tolist(), costs.tolist(), 1024, 4096)
    assert slowest < 1.05 * max(costs[list(chain(*plan))].sum() for plan in together)


def test_a_rank_s_reads_and_python_calls_do_not_grow_with_the_ranks():
    (example,) = tiny.random_examples(1)

    def work(ranks):
        read, calls = [], []
        batch = batch_of(np.random.default_rng(0).integers(20, 100, 8 * ranks), lambda at: read.append(at) or example)
        sys.setprofile(lambda *event: calls.append(None))
        try:
            indices, _ = own_microbatches(rank_of(ranks, 5), batch, 300)
        finally:
            sys.setprofile(None)
        assert sorted(read) == sorted(chain(*indices))
        return np.array([len(read), len(calls)])

    assert (work(1024) < 1.3 * work(8)).all()


def test_examples_are_read_ahead_once_and_an_error_waits_for_its_turn():
    examples, readers, reached = tiny.random_examples(3), [], threading.Event()

    def read(index):
        readers.append((index, threading.current_thread().name))
        if index == 2:
            reached.set()
            raise OSError("gone")
        return examples[index]

    batch = batch_of([5, 5, 5], read)
    batch.read_ahead([1, 2])
    assert reached.wait(60) and batch[1] is examples[1]
    with pytest.raises(OSError, match="gone"):
        batch[2]
    assert readers == [(1, "reading ahead"), (2, "reading ahead"), (2, threading.current_thread().name)]


def test_a_batch_pickles_as_its_examples():
    examples = [replace(example, origin=str(at)) for at, example in enumerate(tiny.random_examples(3))]
    assert [each.origin for each in pickle.loads(pickle.dumps(StepBatch.of(examples)[1:]))] == ["1", "2"]
