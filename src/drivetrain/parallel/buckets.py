"""Gradient buckets: small tensors are all-reduced together, as one collective costs as much as sending megabytes."""

from collections.abc import Hashable, Iterable, Sequence

import torch
from torch import Tensor

BUCKET_BYTES = 25 * 2**20  # as in DDP
SMALL_BYTES = 4 * 2**20  # a larger tensor is not worth copying


def assign_buckets(tensors: Iterable[tuple[Hashable, int]]) -> list[list[int]]:
    """The indices of each bucket's tensors, given each one's kind and bytes. Only those of one kind share a bucket.

    A large tensor is alone in its bucket. Buckets are in the order of their last tensors.
    """
    buckets: list[list[int]] = []
    filling: dict[Hashable, tuple[list[int], int]] = {}  # for each kind, a bucket and its bytes
    for index, (kind, size) in enumerate(tensors):
        if size > SMALL_BYTES:
            buckets.append([index])
            continue
        if kind not in filling or filling[kind][1] + size > BUCKET_BYTES:
            buckets.append([])
            filling[kind] = buckets[-1], 0
        members, used = filling[kind]
        members.append(index)
        filling[kind] = members, used + size
    return sorted(buckets, key=lambda members: members[-1])


def flatten(tensors: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
    """The tensors end to end in one, and a view of each there. A single tensor is not copied."""
    if len(tensors) == 1:
        return tensors[0], [tensors[0]]
    flat = torch.cat([tensor.flatten() for tensor in tensors])
    parts = flat.split([tensor.numel() for tensor in tensors])
    return flat, [part.view(tensor.shape) for part, tensor in zip(parts, tensors, strict=True)]
