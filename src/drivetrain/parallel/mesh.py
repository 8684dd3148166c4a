"""This rank's device, and its groups. A lone process is a mesh of one."""

from dataclasses import dataclass, field
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from drivetrain.parallel.dims import ParallelDims
from drivetrain.parallel.group import Group

COLLECTIVE_TIMEOUT = timedelta(days=7)
"""That of torch, with any collective. The watchdog ends a hang long before, and can tell it from a long export."""
_ALONE = Group()


@dataclass(frozen=True)
class Mesh:
    device: torch.device
    dims: ParallelDims = field(default_factory=ParallelDims)
    world: Group = _ALONE
    tp_group: Group = _ALONE
    cp_group: Group = _ALONE
    ep_group: Group = _ALONE
    pp_group: Group = _ALONE
    embedding_group: Group = _ALONE  # the pipeline's first and last rank, which both hold a tied embedding
    shard_group: Group = _ALONE  # those that share one copy of the weights
    replica_group: Group = _ALONE  # those that hold the same shard
    expert_shard_group: Group = _ALONE
    expert_replica_group: Group = _ALONE
    checkpoint_group: Group = _ALONE  # all ranks, for the threads that write checkpoints

    @classmethod
    def of_process_group(cls, device: torch.device, dims: ParallelDims) -> "Mesh":
        rank, groups = dist.get_rank(), {}
        handles: dict[str, dist.ProcessGroup] = {}  # kinds with the same members share a connection
        for kind, lists in dims.groups().items():
            # FSDP wants a process group even for one rank.
            if (len(lists[0]) > 1 or kind.endswith("shard_group")) and str(lists) not in handles:
                handles[str(lists)] = dist.new_subgroups_by_enumeration(lists, COLLECTIVE_TIMEOUT, group_desc=kind)[0]
            members = next((members for members in lists if rank in members), [rank])
            handle = handles.get(str(lists))
            for_fsdp = DeviceMesh.from_group(handle, device.type) if handle and kind.endswith("shard_group") else None
            groups[kind] = Group(tuple(members), members.index(rank), handle, for_fsdp)
        # NCCL's first call in a group must involve all of it, and a pipeline's messages do not.
        groups["pp_group"].all_reduce(torch.zeros(1, device=device))
        everyone, saving = (
            tuple(range(dims.workers)),
            dist.new_group(timeout=COLLECTIVE_TIMEOUT, group_desc="checkpoint_group"),
        )
        groups["checkpoint_group"] = Group(everyone, rank, saving, background=True)
        return cls(device, dims, Group(everyone, rank, dist.group.WORLD), **groups)

    @property
    def is_rank0(self) -> bool:
        """One rank prints, and writes the run's own files."""
        return self.world.rank == 0

    @property
    def dp_rank(self) -> int:
        """Which share of each step's examples this rank works on."""
        return self.world.rank // (self.dims.tp * self.dims.cp) % self.dims.dp

    @property
    def decoding_rank(self) -> int:
        """Which share of the requests this rank decodes."""
        return self.world.rank // self.dims.tp % self.dims.decoding_replicas

    @property
    def owns_results(self) -> bool:
        """Of the ranks that end up with a microbatch's results, one counts them."""
        return self.tp_group.rank == self.cp_group.rank == 0
