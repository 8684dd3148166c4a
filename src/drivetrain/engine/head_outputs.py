"""What the last stage reads from the head: some columns, with a row for each of a microbatch's targets."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from drivetrain.data.packing import Batch
from drivetrain.model.head import LMHead
from drivetrain.parallel.context import ContextShard

Reading = Callable[[Batch, list[ContextShard], LMHead, list[Tensor]], Tensor]
"""There are a span and final states for the targets, and for each depth of multi-token prediction."""


def read_targets(
    temperature: float,
    grads: list[float] | None,
    batch: Batch,
    spans: list[ContextShard],
    head: LMHead,
    states: list[Tensor],
) -> Tensor:
    """The log-probabilities of the label, of any ids of a teacher's, and of the label at each depth.

    `grads` has the loss's gradient for each depth's, where that is known beforehand.
    """
    labels = batch.labels.unsqueeze(1)
    first = torch.cat([labels, batch.columns["teacher_ids"]], 1) if "teacher_ids" in batch.columns else labels
    columns = []
    for depth, (span, x) in enumerate(zip(spans, states, strict=True)):
        ids, grad = span.local_values(labels if depth else first), grads[depth] if grads else None
        columns.append(span.all_values(head(x if temperature == 1 else x / temperature, ids, grad)))
    return torch.cat(columns, 1) if len(columns) > 1 else columns[0]


def unpacked(scores: Tensor, batch: Batch, ahead: int) -> tuple[Tensor, Batch]:
    """Those columns as a loss takes them."""
    own, student, deeper = scores.split([1, scores.shape[1] - 1 - ahead, ahead], 1)
    return own.squeeze(1), replace(batch, columns=batch.columns | {"student": student, "ahead": deeper})


def read_top(
    count: int, below: int, batch: Batch, spans: list[ContextShard], head: LMHead, states: list[Tensor]
) -> Tensor:
    return spans[0].all_values(head.top(states[0], count, below))
