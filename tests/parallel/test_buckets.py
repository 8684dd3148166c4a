"""Small gradients are summed in buckets, over every kind of group."""

import random
from collections import Counter
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from drivetrain.engine.losses import CrossEntropyLoss
from drivetrain.parallel import buckets
from drivetrain.parallel.buckets import BUCKET_BYTES, SMALL_BYTES, assign_buckets
from tests.support import tiny
from tests.support.marks import slow
from tests.support.ranks import on_ranks


def test_buckets_hold_each_tensor_once_and_are_full():
    rng = random.Random(0)
    for _ in range(200):
        tensors = [(rng.choice("ab"), int(2 ** rng.uniform(16, 23))) for _ in range(rng.randrange(200))]
        found = assign_buckets(tensors)
        assert sorted(index for members in found for index in members) == list(range(len(tensors)))
        assert [members[-1] for members in found] == sorted(max(members) for members in found)
        unfilled = Counter()
        for members in found:
            kinds, sizes = zip(*(tensors[index] for index in members), strict=True)
            if len(members) > 1 or sizes[0] <= SMALL_BYTES:
                assert len(set(kinds)) == 1 and max(sizes) <= SMALL_BYTES and sum(sizes) <= BUCKET_BYTES
                unfilled[kinds[0]] += sum(sizes) <= BUCKET_BYTES - SMALL_BYTES
        assert all(count <= 1 for count in unfilled.values())


def counted_step(folder, lora, limits, mesh=None):
    """The number of all_reduces that summed gradients, and the gradients after two calls."""
    with mock.patch.multiple(buckets, **limits), mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as calls:
        engine, examples = tiny.make_engine(folder, micro_tokens=60, mesh=mesh, lora=lora), tiny.random_examples(9)
        engine.forward_backward(examples[:4], CrossEntropyLoss())
        calls.reset_mock()
        engine.forward_backward(examples[4:], CrossEntropyLoss())
        gradients = engine.model.reduce_gradients()
        count = sum(call.args[0].dtype == torch.float32 for call in calls.call_args_list)  # the loss's is fp64
    return count, dict(engine.model.gather_to_rank0(gradients))


USUAL, TINY = {"SMALL_BYTES": SMALL_BYTES}, {"SMALL_BYTES": 300, "BUCKET_BYTES": 700}


def counted_steps(folder, mesh):
    return [counted_step(folder, *case, mesh) for case in (({"rank": 2}, USUAL), (None, USUAL), (None, TINY))]


@pytest.mark.parametrize(
    ("layout", "groups"),
    [
        ({"workers": 2, "shards": 1}, 1),
        slow({"tp": 2}, 1),
        slow({"workers": 4, "shards": 2}, 2),
        slow({"workers": 4, "shards": 1, "ep": 2}, 2),
        slow({"workers": 8, "shards": 1, "ep": 2, "tp": 2}, 3),
    ],
    ids=["ddp", "tp", "hsdp", "experts", "all"],
)
def test_a_small_model_has_one_all_reduce_for_each_group(model_of, layout, groups):
    folder = model_of("qwen2-moe")
    lora, whole, split = on_ranks(partial(counted_steps, folder), folder, **layout)
    assert lora[0] <= whole[0] == groups < split[0]
    tiny.assert_gradients_match(lora[1], counted_step(folder, {"rank": 2}, USUAL)[1])
    expected = counted_step(folder, None, USUAL)[1]
    for _, gradients in (whole, split):
        tiny.assert_gradients_match(gradients, expected)
