"""Copies the trained weights from the policy's ranks to the samplers', each piece straight to where it is held."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from drivetrain.activity import phase
from drivetrain.engine.engine import Engine
from drivetrain.engine.hardware import synchronize
from drivetrain.model.canonical import Region, TensorShard, overlap, slices_in
from drivetrain.parallel.comm_stats import comm_stats
from drivetrain.parallel.weights import ParallelModel

_BUCKET = 2**27  # values of the whole model that are under way at once

Holdings = dict[int, dict[str, tuple[Region, torch.dtype]]]
"""By rank, its region of each canonical tensor, and the type that it holds that in."""
Message = tuple[int, torch.dtype, tuple[tuple[str, Region], ...]]
"""The other rank, and the pieces that go between the two as one flat tensor of that type."""


def holdings(engine: Engine) -> Holdings:
    """What the ranks of a trained engine can send, or those of a frozen one take. It is a collective."""
    world, shards = engine.mesh.world, _shards(engine.model)
    own = {name: (shard.region, shard.view.dtype) for name, shard in shards.items()}
    return dict(zip(world.ranks, world.all_gather_object(own), strict=True))


class WeightTransfer:
    """This rank's part in the transfer, on either side. Both sides' ranks all make one, and `run` it together."""

    def __init__(self, engine: Engine, senders: Holdings, receivers: Holdings) -> None:
        self.engine, self.sends = engine, engine.model.requires_grad
        self.buckets = plan_messages(engine.model.canonical_shapes, senders, receivers, dist.get_rank())

    @torch.no_grad()
    @phase("the transfer of the weights")
    def run(self) -> None:
        shards = _shards(self.engine.model)
        for messages in self.buckets:
            (self._send if self.sends else self._receive)(messages, shards)
        if not self.sends:
            if self.engine.source.vision.train != "none":
                self.engine.source.image_features.clear()
            self.engine.weights_changed()

    def _send(self, messages: list[Message], shards: dict[str, TensorShard]) -> None:
        flat: dict[object, Tensor] = {}  # replicas take the same pieces
        for _, dtype, pieces in messages:
            if (dtype, pieces) not in flat:
                views = (_view(shards[name], region) for name, region in pieces)
                flat[dtype, pieces] = torch.cat([view.to(self.engine.mesh.device, dtype).flatten() for view in views])
        peers = tuple(peer for peer, _, _ in messages)
        self._exchange(dist.isend, [flat[dtype, pieces] for _, dtype, pieces in messages], peers)

    def _receive(self, messages: list[Message], shards: dict[str, TensorShard]) -> None:
        sizes = [[math.prod(map(len, region)) for _, region in pieces] for _, _, pieces in messages]
        device, peers = self.engine.mesh.device, tuple(peer for peer, _, _ in messages)
        flat = [torch.empty(sum(own), dtype=each[1], device=device) for each, own in zip(messages, sizes, strict=True)]
        self._exchange(dist.irecv, flat, peers)
        for (_, _, pieces), values, own in zip(messages, flat, sizes, strict=True):
            for (name, region), part in zip(pieces, values.split(own), strict=True):
                _view(shards[name], region).copy_(part.view([len(side) for side in region]))

    def _exchange(self, call: Callable[..., Any], tensors: list[Tensor], peers: tuple[int, ...]) -> None:
        """Sends or receives a bucket. NCCL's `wait` does not hold the host, which would go on to fill all buckets."""
        with comm_stats.waiting(peers):
            for work in list(map(call, tensors, peers)):
                work.wait()
            synchronize(self.engine.mesh.device)


def plan_messages(
    shapes: Mapping[str, tuple[int, ...]], senders: Holdings, receivers: Holdings, rank: int
) -> list[list[Message]]:
    """A rank's messages, by bucket. Each goes in the receiver's type.

    All ranks list theirs by bucket, sender and receiver. So none waits for another in a circle, even where a pair's
    first message blocks, as NCCL's does.
    """
    if rank in senders:
        pairs = [(peer, senders[rank], receivers[peer]) for peer in sorted(receivers)]
    else:
        pairs = [(peer, senders[peer], receivers[rank]) for peer in sorted(senders)]
    sent, bucket_of, values = {name for held in senders.values() for name in held}, {}, 0
    for name in (name for name in shapes if name in sent):
        bucket_of[name], values = values // _BUCKET, values + math.prod(shapes[name])
    buckets = {bucket: defaultdict[tuple[int, torch.dtype], list](list) for bucket in bucket_of.values()}
    for peer, given, taken in pairs:
        for name in sorted(given.keys() & taken.keys()):
            if (common := overlap(given[name][0], taken[name][0])) is not None:
                buckets[bucket_of[name]][peer, taken[name][1]].append((name, common))
    return [[(*key, tuple(pieces)) for key, pieces in bucket.items()] for bucket in buckets.values() if bucket]


def _shards(weights: ParallelModel) -> dict[str, TensorShard]:
    """A frozen model's shards, or those of a trained one that this rank owns."""
    if not weights.requires_grad:
        return weights.shards(weights.masters)
    return weights.shards(weights.owned(weights.trainable(weights.masters | _rounded(weights))))


def _rounded(weights: ParallelModel) -> dict[str, Tensor]:
    """With `train.qat`, this rank's working weights, which are not just its masters in another type."""
    if not weights.spec.qat:
        return {}
    weights.sync_working_weights()  # FSDP may have left some gathered
    named = (each for stage in weights.stages for each in stage.named_parameters())
    return {name: working.to_local() if hasattr(working, "to_local") else working for name, working in named}


def _view(shard: TensorShard, region: Region) -> Tensor:
    return shard.view[slices_in(region, shard.region)]
