"""Log-probabilities of given ids, one chunk of positions at a time, so that a batch's logits never exist at once."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from drivetrain.kernels.softmax import logsumexp
from drivetrain.model.layers import VocabMatrix


class LMHead(VocabMatrix):
    def __init__(self, width: int, ids: range) -> None:
        super().__init__(width, ids)
        self.chunk_logits = 2**25  # logits per matmul
        self.widest = len(ids)  # the most ids that any rank holds, since all must take the same chunks

    def forward(self, hidden: Tensor, ids: Tensor, grad: float | None = None) -> Tensor:
        """`ids` is [positions, K], and only a position's first may occur twice. The result has its shape, in fp32.

        `grad` is the loss's gradient for every one of the results, where that is known beforehand.
        """
        trained, weight = torch.is_grad_enabled(), self.matrix()
        known = ids.shape[1] == 1 and (grad is not None or not weight.requires_grad)
        if trained and known and len(self.chunks(len(hidden))) > 1:
            return _OnePass.apply(hidden, weight, ids, self, grad)
        return _LogProbs.apply(hidden, weight, ids, self, trained)

    def matrix(self) -> Tensor:
        return self.weight if self.adapter is None else self.adapter.added_to(self.weight, self.ids)

    @torch.no_grad()
    def top(self, hidden: Tensor, count: int, below: int) -> Tensor:
        """[positions, 2 * count] in fp32: the likeliest ids below a limit, and then their log-probabilities."""
        found, weight = [], self.matrix()
        for chunk in self.chunks(len(hidden)):
            logits = F.linear(hidden[chunk], weight)
            normalizer = logsumexp(logits)
            logits = logits[:, : max(0, below - self.ids.start)]
            scores, ids = F.pad(logits, (0, max(0, count - logits.shape[1])), value=-torch.inf).topk(count)
            found.append(torch.cat([normalizer, ids + self.ids.start, scores], 1))
        everyone = self.everyone(torch.cat(found))  # [ranks, positions, 1 + 2 * count]
        ids, scores = (part.transpose(0, 1).flatten(1) for part in everyone[..., 1:].chunk(2, -1))
        scores, places = scores.topk(count)
        return torch.cat([ids.gather(1, places), scores - everyone[..., :1].logsumexp(0)], 1)

    def logits(self, hidden: Tensor) -> Tensor:
        """For decoding, which needs every id's score for a few positions."""
        return F.linear(hidden, self.matrix())

    # A head that holds only some of the vocabulary replaces these four.

    def pick(self, logits: Tensor, ids: Tensor) -> Tensor:
        return logits.gather(1, ids)

    def put(self, logits: Tensor, ids: Tensor, values: Tensor) -> None:
        """A repeated id has the same value each time. On a CPU, `scatter_` would copy all the logits to fp32."""
        logits[torch.arange(len(ids), device=ids.device).unsqueeze(1), ids] = values

    def everyone(self, x: Tensor) -> Tensor:
        return x.unsqueeze(0)

    def merge(self, normalizer: Tensor, picked: Tensor) -> tuple[Tensor, Tensor]:
        return normalizer, picked

    def chunks(self, positions: int) -> list[slice]:
        """The short chunk comes first, because the last is the one that backward need not compute again."""
        size = max(1, self.chunk_logits // self.widest)
        return [slice(max(0, end - size), end) for end in reversed(range(positions, 0, -size))] or [slice(0, 0)]


class _LogProbs(torch.autograd.Function):
    """A row of the logits' gradient is their softmax times a scale, except at the ids. The scale is applied to the
    narrow side of each matmul, so the backward pass need not go over the logits."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, ids: Tensor, head: LMHead, trained: bool) -> Tensor:
        normalizers, picked = [], []
        for chunk in head.chunks(len(hidden)):
            ctx.kept = None  # frees the previous chunk first
            ctx.kept = F.linear(hidden[chunk], weight)
            picked.append(head.pick(ctx.kept, ids[chunk]))
            normalizers.append(logsumexp(ctx.kept, overwrite=trained and chunk.stop == len(hidden)))
        normalizer, scores = head.merge(own := torch.cat(normalizers), torch.cat(picked))
        logprobs, mass = scores - normalizer, (own - normalizer).exp()  # the probability of this head's ids together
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
            rows, ctx.kept = ctx.kept, None
            if rows is None:
                logsumexp(rows := F.linear(hidden[chunk], weight), overwrite=True)
            ctx.head.put(rows, ids[chunk], at_ids[chunk])
            torch.mm(rows, weight, out=hidden_grad[chunk])
            if weight_grad is not None:
                weight_grad.addmm_(rows.T, scaled[chunk])
            elif ctx.needs_input_grad[1]:
                weight_grad = rows.T @ scaled[chunk]
        return hidden_grad.mul_(scale), weight_grad, None, None, None


class _OnePass(torch.autograd.Function):
    """Makes each chunk's gradients while its logits exist, so that none is computed twice.

    A row of the states' gradient can be scaled afterwards. The weight's is a sum over rows, and so needs `grad` now.
    """

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, ids: Tensor, head: LMHead, grad: float | None) -> Tensor:
        hidden_grad, logprobs, scales, ctx.weight_grad = torch.empty_like(hidden), [], [], None
        for chunk in head.chunks(len(hidden)):
            rows = F.linear(hidden[chunk], weight)
            picked = head.pick(rows, ids[chunk])
            normalizer, scores = head.merge(own := logsumexp(rows, overwrite=True), picked)
            logprobs.append(scores - normalizer)
            scale, at_ids = _coefficients(torch.ones_like(own), ids[chunk], (own - normalizer).exp(), logprobs[-1])
            scales.append(scale)
            head.put(rows, ids[chunk], at_ids.to(rows.dtype))
            torch.mm(rows, weight, out=hidden_grad[chunk])
            if grad is not None and ctx.needs_input_grad[1]:
                scaled = (hidden[chunk] * (grad * scale)).to(rows.dtype)
                ctx.weight_grad = rows.T @ scaled if ctx.weight_grad is None else ctx.weight_grad.addmm_(rows.T, scaled)
            del rows  # before the next chunk's are made
        ctx.save_for_backward(hidden_grad, torch.cat(scales))
        return torch.cat(logprobs)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None, None, None]:
        hidden_grad, scale = ctx.saved_tensors
        weight_grad, ctx.weight_grad = ctx.weight_grad, None
        return hidden_grad.mul_(grad * scale), weight_grad, None, None, None


def _coefficients(grad: Tensor, ids: Tensor, mass: Tensor, logprobs: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's scale, and its values at the ids in units of that."""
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
