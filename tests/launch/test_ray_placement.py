"""Where Ray's workers go and what they are given, without a cluster."""

import os
import random
from itertools import groupby

import pytest

from drivetrain import InputError
from drivetrain.launch.ray_cluster import bundle_order, bundle_sizes
from drivetrain.launch.ray_worker import forwarded_environment
from drivetrain.parallel.dims import ParallelDims


@pytest.mark.parametrize("seed", range(20))
def test_neighbouring_ranks_share_a_node_in_whatever_order_ray_placed_the_bundles(seed):
    rng = random.Random(seed)
    sizes = [4] * rng.randint(1, 8) + [1] * rng.randint(0, 8)
    nodes = [rng.choice("abcd") for _ in sizes]
    order = bundle_order(sizes, nodes)
    runs = [(bundle, len(list(ranks))) for bundle, ranks in groupby(order)]
    assert [count for _, count in runs] == sizes and sorted(runs) == list(enumerate(sizes))
    for size in (4, 1):
        visited = [node for node, _ in groupby(nodes[bundle] for bundle in order if sizes[bundle] == size)]
        assert len(visited) == len(set(visited))


@pytest.mark.parametrize(("gpus", "sizes"), [([4, 4], [4, 2, 1, 1]), ([5, 1, 1, 1], [4, 1, 1, 1, 1])])
def test_each_role_keeps_its_groups_on_a_node_in_the_room_that_is_left(gpus, sizes):
    roles = ("reference", ParallelDims(2, tp=2)), ("reward", ParallelDims(2))
    nodes = [{"CPU": 64, "GPU": count} for count in gpus]
    assert bundle_sizes(ParallelDims(4, tp=2, ep=2, roles=roles), {"CPU": 1, "GPU": 1}, nodes) == sizes


def test_only_the_libraries_variables_and_those_named_are_forwarded(monkeypatch):
    wanted = {"HF_TOKEN": "a", "WANDB_API_KEY": "b", "NCCL_DEBUG": "INFO", "AWS_PROFILE": "c", "JUDGE_KEY": "d"}
    monkeypatch.setattr(os, "environ", wanted | {"CUDA_VISIBLE_DEVICES": "", "PATH": "/bin", "GITHUB_TOKEN": "e"})
    assert forwarded_environment(["JUDGE_KEY"]) == wanted
    with pytest.raises(InputError, match=r"launch\.env names JUDGE_URL, which is not set"):
        forwarded_environment(["JUDGE_URL"])
