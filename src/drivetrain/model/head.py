"""Log-probabilities of given ids, one chunk of positions at a time, so that a batch's logits never exist at once."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from drivetrain.model.layers import Table


class Head(Table):
    def __init__(self, width: int, ids: range) -> None:
        super().__init__(width, ids)
        self.chunk_logits = 2**25  # logits per matmul
        self.block_logits = 2**20  # logits per pass of the softmax, whose temporaries are fp32
        self.normalizer, self.softmax_gradient = _normalizer, _softmax_gradient  # compiling replaces these

    def forward(self, hidden: Tensor, ids: Tensor) -> Tensor:
        """`ids` is [positions, K], and only a position's first may occur twice. The result has its shape, in fp32."""
        return _LogProbs.apply(hidden, self.weight, ids, self)

    @torch.no_grad()
    def top(self, hidden: Tensor, count: int, below: int) -> Tensor:
        """[positions, 2 * count] in fp32: the likeliest ids below a limit, and then their log-probabilities."""
        found = []
        for chunk in self.chunks(len(hidden)):
            logits = F.linear(hidden[chunk], self.weight)
            normalizer = torch.cat([self.normalizer(block) for (block,) in self.blocks(logits)])
            logits = logits[:, : max(0, below - self.ids.start)]
            scores, ids = F.pad(logits, (0, max(0, count - logits.shape[1])), value=-torch.inf).topk(count)
            found.append(torch.cat([normalizer, ids + self.ids.start, scores], 1))
        everyone = self.everyone(torch.cat(found))  # [ranks, positions, 1 + 2 * count]
        ids, scores = (part.transpose(0, 1).flatten(1) for part in everyone[..., 1:].chunk(2, -1))
        scores, places = scores.topk(count)
        return torch.cat([ids.gather(1, places), scores - everyone[..., :1].logsumexp(0)], 1)

    def logits(self, hidden: Tensor) -> Tensor:
        """For decoding, which needs every id's score for a few positions."""
        return F.linear(hidden, self.weight)

    # A head that holds only some of the vocabulary replaces these four.

    def pick(self, logits: Tensor, ids: Tensor) -> Tensor:
        return logits.gather(1, ids)

    def put(self, logits: Tensor, ids: Tensor, values: Tensor) -> None:
        """The values of a repeated id add up."""
        logits.scatter_(1, ids, 0).scatter_add_(1, ids, values)

    def everyone(self, x: Tensor) -> Tensor:
        return x.unsqueeze(0)

    def merge(self, normalizer: Tensor, picked: Tensor) -> tuple[Tensor, Tensor]:
        return normalizer, picked

    def chunks(self, positions: int) -> list[slice]:
        """The short chunk comes first, because the last is the one that backward need not compute again."""
        size = max(1, self.chunk_logits // len(self.ids))
        return [slice(max(0, end - size), end) for end in reversed(range(positions, 0, -size))] or [slice(0, 0)]

    def blocks(self, *tensors: Tensor) -> list[tuple[Tensor, ...]]:
        size = max(1, self.block_logits // len(self.ids))
        return list(zip(*(tensor.split(size) for tensor in tensors), strict=True))


def _normalizer(logits: Tensor) -> Tensor:
    return logits.float().logsumexp(-1, keepdim=True)


def _softmax_gradient(logits: Tensor, normalizer: Tensor, scale: Tensor) -> None:
    """Overwrites the logits with their probabilities times the scale."""
    logits.copy_((logits - normalizer).exp_().mul_(scale))


class _LogProbs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, ids: Tensor, head: Head) -> Tensor:
        normalizers, picked = [], []
        for chunk in head.chunks(len(hidden)):
            ctx.logits = None  # frees the previous chunk first
            ctx.logits = F.linear(hidden[chunk], weight)
            normalizers += [head.normalizer(block) for (block,) in head.blocks(ctx.logits)]
            picked.append(head.pick(ctx.logits, ids[chunk]))
        normalizer, scores = head.merge(torch.cat(normalizers), torch.cat(picked))
        logprobs = scores - normalizer
        ctx.save_for_backward(hidden, weight, ids, normalizer, logprobs)
        ctx.head = head
        return logprobs

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
        hidden, weight, ids, normalizer, logprobs = ctx.saved_tensors
        scale = -grad.sum(1, keepdim=True)
        at_ids = torch.addcmul(grad, logprobs.exp(), scale)  # these terms cancel, so add them in fp32
        if ids.shape[1] > 1:
            repeats = ids[:, 1:] == ids[:, :1]
            at_ids[:, 0] += (grad[:, 1:] * repeats).sum(1)
            at_ids[:, 1:].masked_fill_(repeats, 0)
        at_ids = at_ids.to(hidden.dtype)
        hidden_grad, weight_grad = torch.empty_like(hidden), None
        for chunk in reversed(ctx.head.chunks(len(hidden))):
            logits = F.linear(hidden[chunk], weight) if ctx.logits is None else ctx.logits
            ctx.logits = None
            for block in ctx.head.blocks(logits, normalizer[chunk], scale[chunk]):
                ctx.head.softmax_gradient(*block)
            ctx.head.put(logits, ids[chunk], at_ids[chunk])
            torch.mm(logits, weight, out=hidden_grad[chunk])
            if weight_grad is not None:
                weight_grad.addmm_(logits.T, hidden[chunk])
            elif ctx.needs_input_grad[1]:
                weight_grad = logits.T @ hidden[chunk]
            del logits, block
        return hidden_grad, weight_grad, None, None
