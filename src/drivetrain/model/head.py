"""The heads. The LM head takes a chunk of positions at a time, so that a batch's logits never exist at once."""

from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from drivetrain.kernels.devices import tuned_as
from drivetrain.kernels.softmax import logsumexp
from drivetrain.model.layers import VocabMatrix
from drivetrain.model.roles import Role

VOCAB_MULTIPLE = {"cpu": 1, "cuda": 8}
"""The LM head pads its matrix to this, since cuBLAS's fast kernels need rows of logits aligned to 16 bytes."""


class ScoreHead(nn.Module):
    """A classifier's head: a score for each label, in fp32."""

    roles: ClassVar = {"weight": Role.TABLE}

    def __init__(self, hidden_size: int, labels: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(labels, hidden_size))

    def forward(self, hidden: Tensor) -> Tensor:
        return F.linear(hidden.float(), self.weight.float())


class LMHead(VocabMatrix):
    """The output projection, fused with a chunked log-softmax."""

    def __init__(self, hidden_size: int, ids: range) -> None:
        super().__init__(hidden_size, ids)
        self.chunk_logits = 2**25  # logits per matmul
        self.max_shard_size = len(ids)  # the most ids that any rank holds, since all must take the same chunks

    def forward(self, hidden: Tensor, ids: Tensor, grad: float | None = None, temperature: float = 1) -> Tensor:
        """The logprobs of `ids`, as [positions, K] in fp32. Only a position's first id may occur twice.

        `grad` is the loss's gradient for every one of the results, where that is known beforehand.
        """
        trained, weight = torch.is_grad_enabled(), self.matrix()
        if filler := -len(weight) % VOCAB_MULTIPLE[tuned_as(weight.device)]:
            weight = F.pad(weight, (0, 0, 0, filler))
        hidden = hidden if temperature == 1 else hidden / temperature
        known = ids.shape[1] == 1 and (grad is not None or not weight.requires_grad)
        if trained and known and len(self.chunks(len(hidden))) > 1:
            return _OnePass.apply(hidden, weight, ids, self, grad)
        return _LogProbs.apply(hidden, weight, ids, self, trained)

    def matrix(self) -> Tensor:
        """The weight, with any adapter merged in."""
        return self.weight if self.adapter is None else self.adapter.added_to(self.weight, self.ids)

    @torch.no_grad()
    def topk(self, hidden: Tensor, count: int, below: int) -> Tensor:
        """The top-k ids below a limit and then their logprobs, as [positions, 2 * count] in fp32."""
        found = []
        for chunk in self.chunks(len(hidden)):
            logits = self.logits(hidden[chunk])
            normalizer = logsumexp(logits)
            logits = logits[:, : max(0, below - self.ids.start)]
            scores, ids = F.pad(logits, (0, max(0, count - logits.shape[1])), value=-torch.inf).topk(count)
            found.append(torch.cat([normalizer, ids + self.ids.start, scores], 1))
        gathered = self.all_gather(torch.cat(found))  # [ranks, positions, 1 + 2 * count]
        ids, scores = (part.transpose(0, 1).flatten(1) for part in gathered[..., 1:].chunk(2, -1))
        scores, places = scores.topk(count)
        return torch.cat([ids.gather(1, places), scores - gathered[..., :1].logsumexp(0)], 1)

    def logits(self, hidden: Tensor) -> Tensor:
        """The full logits, for decoding, which needs every id's score for a few positions."""
        return F.linear(hidden, self.matrix())

    # A vocab-parallel head overrides these four.

    def pick(self, logits: Tensor, ids: Tensor) -> Tensor:
        """The logits at the ids."""
        return logits.gather(1, ids)

    def put(self, logits: Tensor, ids: Tensor, values: Tensor) -> None:
        """Writes values into the logits at the ids.

        A repeated id has the same value each time. On a CPU, `scatter_` would copy all the logits to fp32.
        """
        logits[torch.arange(len(ids), device=ids.device).unsqueeze(1), ids] = values

    def all_gather(self, x: Tensor) -> Tensor:
        """All tensor-parallel ranks' values, stacked."""
        return x.unsqueeze(0)

    def merge(self, normalizer: Tensor, picked: Tensor) -> tuple[Tensor, Tensor]:
        """The logsumexp and the picked logits over the whole vocabulary, from those of this rank's shard."""
        return normalizer, picked

    def chunks(self, positions: int) -> list[slice]:
        """The positions of each chunk.

        The short chunk comes first, because the last is the one that backward need not compute again.
        """
        size = max(1, self.chunk_logits // self.max_shard_size)
        return [slice(max(0, end - size), end) for end in reversed(range(positions, 0, -size))] or [slice(0, 0)]


class _LogProbs(torch.autograd.Function):
    """Chunked logprobs, whose backward pass recomputes the logits of all chunks but the last.

    A row of the logits' gradient is their softmax times a scale, except at the ids. The scale is applied to the narrow
    side of each matmul, so the backward pass need not go over the logits.
    """

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, ids: Tensor, head: LMHead, trained: bool) -> Tensor:
        normalizers, picked = [], []
        for chunk in head.chunks(len(hidden)):
            ctx.kept = None  # frees the previous chunk first
            ctx.kept = _logits(hidden[chunk], weight, head)
            picked.append(head.pick(ctx.kept, ids[chunk]))
            normalizers.append(logsumexp(ctx.kept, overwrite=trained and chunk.stop == len(hidden)))
        local_normalizer = torch.cat(normalizers)
        normalizer, scores = head.merge(local_normalizer, torch.cat(picked))
        logprobs = scores - normalizer
        mass = (local_normalizer - normalizer).exp()  # the probability of this rank's vocabulary shard
        ctx.save_for_backward(hidden, weight, ids, mass, logprobs)
        ctx.head = head
        return logprobs

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None, None, None]:
        hidden, weight, ids, mass, logprobs = ctx.saved_tensors
        scale, at_ids = _coefficients(grad, ids, mass, logprobs)
        scaled, at_ids = (hidden * scale).to(hidden.dtype), at_ids.to(hidden.dtype)
        hidden_grad, weight_grad = torch.empty_like(hidden), None
        for chunk in reversed(ctx.head.chunks(len(hidden))):
            logits, ctx.kept = ctx.kept, None
            if logits is None:
                logits = _logits(hidden[chunk], weight, ctx.head)
                logsumexp(logits, overwrite=True)
            ctx.head.put(logits, ids[chunk], at_ids[chunk])
            torch.mm(logits, weight, out=hidden_grad[chunk])
            if weight_grad is not None:
                weight_grad.addmm_(logits.T, scaled[chunk])
            elif ctx.needs_input_grad[1]:
                weight_grad = logits.T @ scaled[chunk]
        return hidden_grad.mul_(scale), weight_grad, None, None, None


class _OnePass(torch.autograd.Function):
    """Chunked logprobs that compute each chunk's gradients in the forward pass, so that no logits are recomputed.

    A row of the states' gradient can be scaled afterwards. The weight's is a sum over rows, and so needs `grad` now.
    """

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, ids: Tensor, head: LMHead, grad: float | None) -> Tensor:
        hidden_grad, logprobs, scales, ctx.weight_grad = torch.empty_like(hidden), [], [], None
        for chunk in head.chunks(len(hidden)):
            logits = _logits(hidden[chunk], weight, head)
            picked = head.pick(logits, ids[chunk])
            own = logsumexp(logits, overwrite=True)
            normalizer, scores = head.merge(own, picked)
            logprobs.append(scores - normalizer)
            scale, at_ids = _coefficients(torch.ones_like(own), ids[chunk], (own - normalizer).exp(), logprobs[-1])
            scales.append(scale)
            head.put(logits, ids[chunk], at_ids.to(logits.dtype))
            torch.mm(logits, weight, out=hidden_grad[chunk])
            if grad is not None and ctx.needs_input_grad[1]:
                scaled = (hidden[chunk] * (grad * scale)).to(logits.dtype)
                total = ctx.weight_grad
                ctx.weight_grad = logits.T @ scaled if total is None else total.addmm_(logits.T, scaled)
            del logits  # before the next chunk's are made
        ctx.save_for_backward(hidden_grad, torch.cat(scales))
        return torch.cat(logprobs)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None, None, None]:
        hidden_grad, scale = ctx.saved_tensors
        weight_grad, ctx.weight_grad = ctx.weight_grad, None
        return hidden_grad.mul_(grad * scale), weight_grad, None, None, None


def _logits(hidden: Tensor, weight: Tensor, head: LMHead) -> Tensor:
    """A chunk's logits, with -inf for any rows that pad the weight."""
    logits = F.linear(hidden, weight)
    logits[:, len(head.ids) :].fill_(-torch.inf)
    return logits


def _coefficients(grad: Tensor, ids: Tensor, mass: Tensor, logprobs: Tensor) -> tuple[Tensor, Tensor]:
    """The logits' gradient in factors: a scale for each row's softmax, and its values at the ids in units of that."""
    total = -grad.sum(1, keepdim=True)
    at_ids = torch.addcmul(grad, logprobs.exp(), total)  # these terms cancel, so add them in fp32
    if ids.shape[1] > 1:
        repeats = ids[:, 1:] == ids[:, :1]
        at_ids[:, 0] += (grad[:, 1:] * repeats).sum(1)
        at_ids[:, 1:] = at_ids[:, :1].where(repeats, at_ids[:, 1:])
    # The scale can be zero where the values are not. One that is far below their rounding error serves as well.
    scale, least = total * mass, at_ids.abs().amax(1, keepdim=True) * 1e-12
    scale = least.where(scale.abs() < least, scale)
    return scale, (at_ids / scale).masked_fill_(scale == 0, 0)
