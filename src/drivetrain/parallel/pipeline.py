"""Pipeline parallelism, with an interleaved 1F1B schedule.

All ranks derive the same schedule, so each knows what to receive and when, whatever the microbatches' shapes.
"""

import functools
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from drivetrain.parallel.comm_stats import comm_stats
from drivetrain.parallel.group import Group


class Pass(NamedTuple):
    """The forward or backward pass of one microbatch through one stage."""

    microbatch: int
    stage: int  # it runs on the rank `stage % ranks`
    backward: bool

    def following(self, stages: int) -> "Pass | None":
        """The pass that needs this one's result."""
        if self.backward:
            return self._replace(stage=self.stage - 1) if self.stage else None
        return self._replace(stage=self.stage + 1) if self.stage < stages - 1 else self._replace(backward=True)


def max_in_flight(ranks: int, interleave: int, rank: int) -> int:
    """The most forward passes in flight on a rank: as many as keep the pipeline full."""
    return ranks * interleave - rank + (ranks - 1 - rank) * (interleave > 1)


@functools.cache
def schedule_1f1b(ranks: int, interleave: int, microbatches: int, backward: bool) -> list[list[Pass]]:
    """The interleaved 1F1B schedule, as the passes of each tick, with at most one for a rank.

    A rank runs forward passes until it holds enough; from then on it alternates.
    """
    stages = ranks * interleave

    def queue(rank: int, backward: bool) -> deque[Pass]:
        passes = [Pass(index, stage, backward) for index in range(microbatches) for stage in range(rank, stages, ranks)]
        return deque(sorted(passes, key=lambda p: (p.microbatch // ranks, -p.stage if backward else p.stage)))

    queues = [(queue(rank, False), queue(rank, True) if backward else deque()) for rank in range(ranks)]
    ready: set[Pass | None] = {Pass(index, 0, False) for index in range(microbatches)}
    ticks = []
    while any(any(pair) for pair in queues):
        tick = []
        for rank, (forwards, backwards) in enumerate(queues):
            in_flight = len(backwards) - len(forwards)
            if forwards and forwards[0] in ready and in_flight < max_in_flight(ranks, interleave, rank):
                tick.append(forwards.popleft())
            elif backwards and backwards[0] in ready:
                tick.append(backwards.popleft())
        assert tick, "the pipeline's timetable is stuck"
        ready.update(done.following(stages) for done in tick)
        ticks.append(tick)
    return ticks


def run_pipeline(
    group: Group,
    interleave: int,
    microbatches: int,
    forward: Callable[[int, int, Tensor | None], Tensor | None],
    buffer: Callable[[int], Tensor],
) -> None:
    """Runs every microbatch forward and, with grad enabled, backward.

    `forward` takes a microbatch, the index of one of this rank's stages, and the states from the stage before. It gives
    the states for the next, or the loss. `buffer` gives an empty tensor for a microbatch's states.
    """
    stages, training = group.size * interleave, torch.is_grad_enabled()
    arrived: dict[Pass, Tensor] = {}
    held: dict[Pass, tuple[Tensor | None, Tensor | None]] = {}

    def run(task: Pass) -> Tensor | None:
        given = arrived.pop(task, None)
        if not task.backward:
            x = None if given is None else given.requires_grad_(training)
            out = forward(task.microbatch, task.stage // group.size, x)
            if training:
                held[task._replace(backward=True)] = x, out
            return out
        x, out = held.pop(task)
        assert out is not None
        out.backward(given)
        return None if x is None else x.grad

    pending: list[dist.Work] = []
    messages: dict[Pass, dist.P2POp] = {}  # by the pass that each is for

    def message(call: Callable[..., Any], tensor: Tensor, peer: int) -> dist.P2POp:
        sends, ends = call is dist.isend, (group.ranks[group.rank], group.ranks[peer])
        comm_stats.note(("message", *(ends if sends else ends[::-1])), tensor if sends else None)
        return dist.P2POp(call, tensor, group.ranks[peer], group.process_group)

    def wait_for_messages() -> None:
        while pending:
            with comm_stats.waiting(tuple(sorted({each.peer for each in messages.values()}))):
                pending.pop().wait()

    for tick in schedule_1f1b(group.size, interleave, microbatches, training):
        mine = next((task for task in tick if task.stage % group.size == group.rank), None)
        if mine in messages:  # otherwise the last tick's messages travel while this pass runs
            wait_for_messages()
        result = run(mine) if mine else None
        wait_for_messages()
        messages = {}
        for task in tick:
            if (following := task.following(stages)) and following.stage != task.stage:
                sender, receiver = task.stage % group.size, following.stage % group.size
                if task == mine and result is not None:
                    messages[following] = message(dist.isend, result.detach().contiguous(), receiver)
                elif receiver == group.rank:
                    arrived[following] = buffer(task.microbatch)
                    messages[following] = message(dist.irecv, arrived[following], sender)
        if messages:  # as one batch, or two ranks that send to each other would both wait
            pending += dist.batch_isend_irecv(list(messages.values()))
    wait_for_messages()
