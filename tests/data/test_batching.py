"""Properties of packing, of the step's plan and of the data order."""

from collections import Counter

import torch
from hypothesis import given
from hypothesis import strategies as st

from drivetrain.data.example import Example, TokenSequence
from drivetrain.data.microbatches import plan_step
from drivetrain.data.packing import pack
from drivetrain.data.sampler import BatchSampler, apportion, permutation
from tests.support import tiny

# Prompts made of a few blocks share starts of every depth.
blocks = st.sampled_from([[1], [2, 2, 2], [256] * 9, [1] * 8, [3] * 20])
prompts = st.lists(blocks, min_size=1, max_size=4).map(lambda parts: [token for part in parts for token in part])
sequences = st.builds(TokenSequence.completing, prompts, st.lists(st.integers(1, 3), min_size=1, max_size=4))


@given(st.lists(sequences, min_size=1, max_size=10))
def test_every_target_sees_exactly_its_own_context(given_sequences):
    batch = pack([Example((sequence,)) for sequence in given_sequences], torch.device("cpu"))
    visible = batch.layout.visible()
    for index, (sequence, leaf) in enumerate(zip(given_sequences, batch.layout.leaves, strict=True)):
        assert batch.tokens[visible[leaf]].tolist() == sequence.tokens[:-1].tolist()
        assert batch.positions[visible[leaf]].tolist() == list(range(len(sequence.tokens) - 1))
        assert (
            batch.target_indices[batch.replies == index].tolist() == visible[leaf][sequence.target_positions].tolist()
        )
        assert batch.labels[batch.replies == index].tolist() == sequence.tokens[sequence.target_positions + 1].tolist()


def test_a_system_prompt_and_each_pair_s_prompt_are_computed_once():
    system = [9] * 30
    pairs = [Example(tuple(TokenSequence.completing(system + [n] * 11, [r] * 5) for r in (1, 2))) for n in (3, 4, 5)]
    assert [pair.size for pair in pairs] == [30 + 10 + 2 * 5] * 3
    assert len(pack(pairs, torch.device("cpu")).tokens) == 30 + 3 * (10 + 2 * 5)


@given(st.lists(st.integers(1, 300), max_size=40), st.integers(1, 5), st.integers(1, 600), st.integers(1, 6))
def test_a_plan_is_complete_even_and_within_the_budget(sizes, ranks, budget, wanted):
    costs = [size + size**2 for size in sizes]
    plan = plan_step(sizes, costs, ranks, budget, wanted)
    assert len(plan[0]) >= min(wanted, len(sizes) / ranks)
    microbatches = [members for rank in plan for members in rank]
    assert sorted(index for members in microbatches for index in members) == list(range(len(sizes)))
    assert len(plan) == ranks
    assert len({len(rank) for rank in plan}) == 1
    assert all(len(members) == 1 or sum(sizes[index] for index in members) <= budget for members in microbatches)
    loads = [sum(costs[index] for members in rank for index in members) for rank in plan]
    assert max(loads) - min(loads) <= max(costs, default=0)


def test_a_long_example_counts_for_its_attention_too(model):
    spec, sizes = tiny.make_engine(model).source.spec, [4000, *[100] * 80]
    plan = plan_step(sizes, [spec.forward_macs(size, size) for size in sizes], 2, 10_000)
    assert plan == [[[0]], [list(range(1, 81))]]


@given(st.lists(st.integers(1, 9), min_size=1, max_size=3), st.integers(1, 7), st.none() | st.integers(0, 9))
def test_an_epoch_has_each_example_once_whatever_step_it_is_asked_from(lengths, batch_size, seed):
    sources = [[(source, row) for row in range(length)] for source, length in enumerate(lengths)]
    order, everything = BatchSampler(sources, None, batch_size, seed), [row for source in sources for row in source]
    batches = [order.batch(step + 1) for step in range(3 * order.steps_per_epoch)]
    for epoch in range(3):
        seen = [row for batch in batches[epoch * order.steps_per_epoch :][: order.steps_per_epoch] for row in batch]
        assert (seen if seed is None else sorted(seen)) == everything
    assert batches == [BatchSampler(sources, None, batch_size, seed).batch(step + 1) for step in range(len(batches))]


def test_the_order_is_fixed_by_the_seed_and_the_epoch():
    def epoch(seed, number):
        return BatchSampler([list(range(8))], None, 8, seed).batch(number)

    assert len({tuple(epoch(seed, number)) for seed in range(3) for number in (1, 2, 3)}) == 9
    # Saved runs resume into this order, so it must never change.
    assert (permutation(8, 0, "split", 0).tolist(), epoch(0, 1)) == ([1, 4, 7, 6, 0, 3, 5, 2], [7, 0, 6, 5, 1, 4, 2, 3])


@given(st.none() | st.integers(0, 9))
def test_weights_share_an_epoch_and_repeat_rows_evenly(seed):
    order = BatchSampler([list("ab"), list("ABCDEFGHIJ"), list("xyz")], (2, 1, 0), 12, seed)
    seen = Counter(row for step in range(1, 6) for row in order.batch(step))
    assert seen == dict.fromkeys("ab", 20) | dict.fromkeys("ABCDEFGHIJ", 2)


@given(st.integers(1, 2**40), st.lists(st.floats(1e-300, 1e300), min_size=1, max_size=5))
def test_extreme_weights_give_valid_counts(total, weights):
    counts = apportion(total, tuple(weights))
    assert sum(counts) == total
    assert all(abs(n - total * (weight / sum(weights))) <= 1 for n, weight in zip(counts, weights, strict=True))
