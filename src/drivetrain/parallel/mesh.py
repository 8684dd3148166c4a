"""The device mesh: this rank's device and process groups. A single process is a mesh of one."""

import resource
import socket
from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from drivetrain.errors import InputError
from drivetrain.parallel.dims import POLICY, ParallelDims
from drivetrain.parallel.group import Group

COLLECTIVE_TIMEOUT = timedelta(days=7)
"""torch's timeout for collectives. The watchdog ends a hang long before, and can tell one from a long export."""
CHECKPOINT_GROUP = "checkpoint_group"
"""Its description, by which the watchdog tells a save's collectives from a step's."""
_SINGLE_RANK = Group()
_OTHER_FILES = 128  # for the weights, the data and the libraries


@dataclass(frozen=True)
class Mesh:
    """This rank's device, and its group on each parallel axis."""

    device: torch.device
    dims: ParallelDims = field(default_factory=ParallelDims)
    world: Group = _SINGLE_RANK
    tp_group: Group = _SINGLE_RANK
    cp_group: Group = _SINGLE_RANK  # it has a subgroup for each of `dims.context_sizes`
    ep_group: Group = _SINGLE_RANK
    pp_group: Group = _SINGLE_RANK
    embedding_group: Group = _SINGLE_RANK  # the pipeline's first and last rank, which both hold a tied embedding
    shard_group: Group = _SINGLE_RANK  # FSDP: the ranks that shard one copy of the weights
    replica_group: Group = _SINGLE_RANK  # DDP and HSDP: the ranks that hold the same shard
    expert_shard_group: Group = _SINGLE_RANK
    expert_replica_group: Group = _SINGLE_RANK
    checkpoint_group: Group = _SINGLE_RANK  # the policy's ranks, for the threads that write checkpoints
    role: str = POLICY
    links: dict[str, Group] = field(default_factory=dict)
    """For calls between the first ranks of two roles: the policy's group with each other role, or a role's own."""

    @classmethod
    def of_process_group(cls, device: torch.device, dims: ParallelDims) -> "Mesh":
        """Creates the groups of every role's layout, and returns the mesh of this rank's role. All ranks must call it.

        A mesh's `world` is the ranks of its own role.
        """
        rank, firsts = dist.get_rank(), {POLICY: 0} | {name: ranks[0] for name, ranks in dims.role_ranks.items()}
        role, layouts = dims.role_of(rank), {POLICY: dims, **dict(dims.roles)}
        by_role = {name: _new_groups(layouts[name], first, device) for name, first in firsts.items()}
        links = {name: _new_group((0, firsts[name]), "link") for name, _ in dims.roles}
        saving = _new_group(tuple(range(dims.workers)), CHECKPOINT_GROUP)
        groups = by_role[role] | ({"checkpoint_group": replace(saving, background=True)} if role == POLICY else {})
        _warm(groups, device)
        smaller = (groups.pop(f"cp_group of {size}") for size in layouts[role].context_sizes[1:-1])
        groups["cp_group"] = replace(groups["cp_group"], subgroups=(Group((rank,)), *smaller))
        links = {name: link for name, link in links.items() if rank in link.ranks}
        return cls(device, layouts[role], **groups, role=role, links=links)

    @property
    def is_rank0(self) -> bool:
        """Whether this is the rank that prints, and writes the run's own files."""
        return self.world.rank == 0

    @property
    def dp_rank(self) -> int:
        """Which share of each step's examples this rank works on."""
        return self.world.rank // (self.dims.tp * self.dims.cp) % self.dims.dp

    @property
    def decoding_rank(self) -> int:
        """Which share of the requests this rank decodes."""
        return self.world.rank // self.dims.tp % self.dims.decoding_replicas


def allow_connections(dims: ParallelDims) -> None:
    """Lets this process open as many files as it may. gloo keeps a socket to every other member of each group."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    groups = {_sharing_key(kind, lists): len(lists[0]) for kind, lists in dims.groups().items()}
    needed = dims.processes + dims.workers * (1 + bool(dims.roles)) + sum(groups.values()) + _OTHER_FILES
    if hard != resource.RLIM_INFINITY and hard < needed:
        raise InputError(
            f"{dims.processes:,} ranks need about {needed:,} open files each, and {socket.gethostname()} allows "
            f"{hard:,}; raise the hard limit (ulimit -Hn)"
        )
    if soft != resource.RLIM_INFINITY and soft < 2 * needed:
        resource.setrlimit(resource.RLIMIT_NOFILE, (2 * needed if hard == resource.RLIM_INFINITY else hard, hard))


def _sharing_key(kind: str, lists: list[list[int]]) -> Hashable:
    """What kinds of group must have in common to share a process group.

    NCCL runs a group's collectives one at a time, so those of the weights and gradients are kept from the layers'.
    """
    return str(lists), kind.endswith(("shard_group", "replica_group"))


def _new_group(members: tuple[int, ...], kind: str) -> Group:
    """A group of these ranks. All ranks must call it, and only its members may use the result."""
    handle, rank = dist.new_group(members, COLLECTIVE_TIMEOUT, group_desc=kind), dist.get_rank()
    return Group(members, members.index(rank), handle) if rank in members else Group(members)


def _new_groups(dims: ParallelDims, first: int, device: torch.device) -> dict[str, Group]:
    """The groups of a role whose ranks start at `first`, by the mesh's field. All ranks must call it."""
    rank, ranks = dist.get_rank(), tuple(range(first, first + dims.workers))
    is_alone = len(ranks) == dist.get_world_size()
    groups = {"world": Group(ranks, rank, dist.group.WORLD) if is_alone else _new_group(ranks, "role")}
    handles: dict[Hashable, dist.ProcessGroup] = {}
    for kind, places in dims.groups().items():
        lists = [[first + place for place in members] for members in places]
        key = _sharing_key(kind, lists)
        # FSDP wants a process group even for one rank.
        if (len(lists[0]) > 1 or kind.endswith("shard_group")) and key not in handles:
            handles[key] = dist.new_subgroups_by_enumeration(lists, COLLECTIVE_TIMEOUT, group_desc=kind)[0]
        members = next((members for members in lists if rank in members), [rank])
        handle = handles.get(key)
        for_fsdp = DeviceMesh.from_group(handle, device.type) if handle and kind.endswith("shard_group") else None
        groups[kind] = Group(tuple(members), members.index(rank), handle, for_fsdp)
    return groups


def _warm(groups: dict[str, Group], device: torch.device) -> None:
    """Uses each group once, while the device is empty.

    NCCL allocates at first use, and outside torch's cache, which may by then hold all memory. It does so for each pair
    that exchanges tokens too. And its first call in a group must involve all of it, as a pipeline's messages do not.
    """
    for kind, group in groups.items():
        if group.size > 1 and not group.background:
            group.all_reduce(torch.ones(group.size, device=device))
            if kind.startswith(("tp_group", "cp_group", "ep_group", "pp_group")):
                group.connect_pairs(device)
