"""KL(student ‖ teacher) over the whole vocabulary, from both models' final states, a chunk of positions at a time."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from drivetrain.checkpoints.source import ModelSource
from drivetrain.errors import InputError
from drivetrain.model.canonical import canonical_shapes, transformers_names
from drivetrain.model.head import LMHead
from drivetrain.model.names import EMBEDDING, HEAD
from drivetrain.model.spec import LogitTransform
from drivetrain.model.transformers_backbone import build
from drivetrain.model.transformers_backbone.head import transformed

_COPIES = 8  # of a chunk's logits that exist at once, in units of the compute type


class TeacherHead:
    """A teacher's LM head. Only the ranks that have the student's head load it, and only the same rows."""

    def __init__(self, source: ModelSource) -> None:
        """A transformers model's source must have been loaded in an engine, which finds what it does to its logits."""
        spec, self.source = source.spec, source
        self._weight = EMBEDDING if spec.tied_embeddings else HEAD
        self._bias: str | None = None
        self._transform: LogitTransform | None = LogitTransform()
        self._rows: dict[range, list[Tensor]] = {}
        if spec.transformers:
            head = build.skeleton(build.current_config(spec)).get_output_embeddings()
            self._transform = spec.transformers.logits
            if not (self._transform and type(head) is torch.nn.Linear and head.in_features == spec.hidden_size):
                raise InputError(f"{source.name} cannot teach online: its logits are more than a linear head's")
            if head.bias is not None:
                bias = transformers_names(spec)[self._weight][-1].replace(".weight", ".bias")
                self._bias = next(name for name in canonical_shapes(spec) if name == bias)

    def logits(self, states: Tensor, ids: range) -> Tensor:
        """The logits of these ids."""
        assert self._transform
        if ids not in self._rows:
            tensors = (self.source.tensor(name) for name in (self._weight, self._bias) if name)
            self._rows[ids] = [tensor[ids.start : ids.stop].to(states, copy=True) for tensor in tensors]
        return transformed(F.linear(states, *self._rows[ids]), self._transform)


def reverse_kl(head: LMHead, hidden: Tensor, teacher: TeacherHead, states: Tensor, temperature: float) -> Tensor:
    """The divergence at each position. The backward pass computes each chunk's logits again."""

    def chunk_kl(hidden: Tensor, states: Tensor) -> Tensor:
        theirs = teacher.logits(states.to(hidden.dtype), head.ids).float() / temperature
        return _ReverseKl.apply(head.logits(hidden).float() / temperature, theirs, head)

    size = max(1, head.chunk_logits // _COPIES // head.max_shard_size)
    chunks = zip(hidden.split(size), states.split(size), strict=True)
    if len(hidden) <= size or not torch.is_grad_enabled():
        return torch.cat([chunk_kl(*chunk) for chunk in chunks])
    return torch.cat([checkpoint(chunk_kl, *each, use_reentrant=False, preserve_rng_state=False) for each in chunks])


class _ReverseKl(torch.autograd.Function):
    """The divergence between two rows of logits, of which this rank may have only a shard."""

    @staticmethod
    def forward(ctx: Any, student: Tensor, teacher: Tensor, head: LMHead) -> Tensor:
        own = torch.stack([student.logsumexp(1), teacher.logsumexp(1)], 1)
        ours, theirs = head.all_gather(own).logsumexp(0).split(1, 1)
        logprobs = student - ours
        gaps = (logprobs - teacher).add_(theirs)
        probabilities = logprobs.exp_()
        divergence = head.all_gather(torch.linalg.vecdot(probabilities, gaps)).sum(0)
        ctx.save_for_backward(gaps.sub_(divergence.unsqueeze(1)).mul_(probabilities))
        return divergence

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.saved_tensors[0] * grad.unsqueeze(1), None, None
