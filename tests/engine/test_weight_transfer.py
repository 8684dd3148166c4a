"""The plan by which weights go from one layout to another."""

import itertools
import random

import pytest
import torch

from drivetrain.engine import weight_transfer
from drivetrain.model.canonical import slices_in
from drivetrain.parallel.dims import shard_range


def holdings(rng, shapes, ranks):
    """Each tensor is cut along one dimension among some of the ranks."""
    held = {rank: {} for rank in ranks}
    for name, shape in shapes.items():
        holders, dim = rng.sample(ranks, rng.randint(1, len(ranks))), rng.randrange(len(shape))
        dtype = rng.choice([torch.float32, torch.bfloat16])
        for at, rank in enumerate(holders):
            region = [range(size) for size in shape]
            region[dim] = shard_range(shape[dim], len(holders), at)
            if region[dim]:
                held[rank][name] = tuple(region), dtype
    return held


@pytest.mark.parametrize("seed", range(20))
def test_every_value_arrives_once_and_both_ends_list_the_same_messages_in_the_same_order(seed, monkeypatch):
    monkeypatch.setattr(weight_transfer, "_BUCKET", 40)
    rng = random.Random(seed)
    shapes = {f"w{at}": tuple(rng.randint(1, 6) for _ in range(rng.randint(1, 3))) for at in range(12)}
    trained = {name: shape for name, shape in shapes.items() if rng.random() < 0.8}
    senders = holdings(rng, trained, list(range(rng.randint(1, 4))))
    receivers = holdings(rng, shapes, [5, 6]) | holdings(rng, shapes, [7, 8, 9])
    plans = {
        rank: list(itertools.chain(*weight_transfer.plan_messages(shapes, senders, receivers, rank)))
        for rank in senders | receivers
    }
    for sender, receiver in itertools.product(senders, receivers):
        sent = [message[1:] for message in plans[sender] if message[0] == receiver]
        assert sent == [message[1:] for message in plans[receiver] if message[0] == sender]
    for rank, held in receivers.items():
        counts = {name: torch.zeros(list(map(len, region))) for name, (region, _) in held.items()}
        for _, dtype, pieces in plans[rank]:
            for name, region in pieces:
                assert dtype == held[name][1]
                counts[name][slices_in(region, held[name][0])] += 1
        assert all((count == (name in trained)).all() for name, count in counts.items())

    # If every message blocked both its ends, some pair could still always go on.
    while any(plans.values()):
        sender = next(rank for rank in senders if plans[rank] and plans[plans[rank][0][0]][0][0] == rank)
        plans[plans[sender].pop(0)[0]].pop(0)
