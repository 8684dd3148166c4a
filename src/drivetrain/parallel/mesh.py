"""The device mesh: this rank's device and process groups. A single process is a mesh of one."""

from dataclasses import dataclass, field
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from drivetrain.parallel.dims import ParallelDims
from drivetrain.parallel.group import Group

COLLECTIVE_TIMEOUT = timedelta(days=7)
"""torch's timeout for collectives. The watchdog ends a hang long before, and can tell one from a long export."""
CHECKPOINT_GROUP = "checkpoint_group"
"""Its description, by which the watchdog tells a save's collectives from a step's."""
_SINGLE_RANK = Group()


@dataclass(frozen=True)
class Mesh:
    """This rank's device, and its group on each parallel axis."""

    device: torch.device
    dims: ParallelDims = field(default_factory=ParallelDims)
    world: Group = _SINGLE_RANK
    tp_group: Group = _SINGLE_RANK
    cp_group: Group = _SINGLE_RANK
    ep_group: Group = _SINGLE_RANK
    pp_group: Group = _SINGLE_RANK
    embedding_group: Group = _SINGLE_RANK  # the pipeline's first and last rank, which both hold a tied embedding
    shard_group: Group = _SINGLE_RANK  # FSDP: the ranks that shard one copy of the weights
    replica_group: Group = _SINGLE_RANK  # DDP and HSDP: the ranks that hold the same shard
    expert_shard_group: Group = _SINGLE_RANK
    expert_replica_group: Group = _SINGLE_RANK
    checkpoint_group: Group = _SINGLE_RANK  # all ranks, for the threads that write checkpoints

    @classmethod
    def of_process_group(cls, device: torch.device, dims: ParallelDims) -> "Mesh":
        """Creates the groups of a layout within the default process group. All ranks must call it."""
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
        all_ranks = tuple(range(dims.workers))
        saving = dist.new_group(timeout=COLLECTIVE_TIMEOUT, group_desc=CHECKPOINT_GROUP)
        groups["checkpoint_group"] = Group(all_ranks, rank, saving, background=True)
        return cls(device, dims, Group(all_ranks, rank, dist.group.WORLD), **groups)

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

    @property
    def owns_results(self) -> bool:
        """Whether this rank counts a microbatch's results, which its tensor and context groups all have."""
        return self.tp_group.rank == self.cp_group.rank == 0
