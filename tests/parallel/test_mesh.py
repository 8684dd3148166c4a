"""The groups of a job's roles, and what their connections need."""

import resource

import pytest
import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from drivetrain.errors import InputError
from drivetrain.parallel import mesh as meshes
from drivetrain.parallel.comm_stats import comm_stats
from drivetrain.parallel.dims import ParallelDims
from drivetrain.parallel.group import Group
from drivetrain.parallel.mesh import Mesh, allow_connections

ROLES = ("reference", ParallelDims(2, tp=2)), ("sampling", ParallelDims(4, pp=2, ep=2))
JOB = ParallelDims(4, pp=2, ep=2, shards=2, roles=ROLES)


def mesh_of(rank):
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=JOB.processes)
    try:
        return Mesh.of_process_group(torch.device("cpu"), JOB)
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize(
    ("rank", "role", "world", "pipeline", "links"),
    [
        (0, "policy", (0, 1, 2, 3), (0, 2), {"reference": (0, 4), "sampling": (0, 6)}),
        (3, "policy", (0, 1, 2, 3), (1, 3), {}),
        (4, "reference", (4, 5), (4,), {"reference": (0, 4)}),
        (9, "sampling", (6, 7, 8, 9), (7, 9), {}),
    ],
)
def test_a_mesh_covers_its_own_role(rank, role, world, pipeline, links):
    mesh = mesh_of(rank)
    assert (mesh.role, mesh.world.ranks, mesh.pp_group.ranks) == (role, world, pipeline)
    assert mesh.is_rank0 == (rank == world[0])
    assert {name: link.ranks for name, link in mesh.links.items()} == links


def test_every_group_is_used_before_a_model_is_loaded(monkeypatch):
    used = []
    monkeypatch.setattr(comm_stats, "note", lambda ranks, given: used.append(ranks))
    mesh = mesh_of(1)
    groups = [each for each in vars(mesh).values() if isinstance(each, Group) and each.size > 1]
    assert set(used) == {group.ranks for group in groups}


def test_the_layers_collectives_do_not_queue_behind_those_of_the_weights():
    mesh = mesh_of(1)
    assert mesh.ep_group.ranks == mesh.shard_group.ranks
    assert mesh.ep_group.process_group is not mesh.shard_group.process_group
    assert mesh.pp_group.process_group is mesh.embedding_group.process_group


def test_a_large_job_raises_the_limit_on_open_files_or_says_that_it_cannot(monkeypatch):
    limits = [(1024, 524_288)]
    monkeypatch.setattr(meshes.resource, "getrlimit", lambda kind: limits[-1])
    monkeypatch.setattr(meshes.resource, "setrlimit", lambda kind, new: limits.append(new))
    allow_connections(ParallelDims(8, shards=8))
    assert len(limits) == 1
    allow_connections(ParallelDims(512, shards=512))
    assert limits[-1] == (524_288, 524_288)
    limits.append((1024, resource.RLIM_INFINITY))
    allow_connections(ParallelDims(512, shards=512))
    assert limits[-1][0] > 3 * 512
    limits.append((1024, 1024))
    with pytest.raises(InputError, match=r"512 ranks need about 1,6\d\d open files each, .* allows 1,024"):
        allow_connections(ParallelDims(512, shards=512))
