"""The ranks that train together. A lone process is a mesh of one, on which collectives do nothing."""

from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor


@dataclass(frozen=True)
class Mesh:
    device: torch.device
    rank: int = 0
    size: int = 1

    @classmethod
    def of_process_group(cls, device: torch.device) -> "Mesh":
        return cls(device, dist.get_rank(), dist.get_world_size())

    def sum(self, tensor: Tensor) -> Tensor:
        """In place. The tensor must be contiguous: gloo silently corrupts any other."""
        assert tensor.is_contiguous()
        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor
