"""A transformers model's head, applied to the targets alone and a chunk at a time."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from drivetrain.model.head import LMHead, ScoreHead
from drivetrain.model.spec import LogitTransform


class FusedHead(LMHead):
    """Our fused head on the model's own matrix, for a head that is no more than that matrix and a scale."""

    def __init__(self, module: Any, transform: LogitTransform | None, vocab_size: int) -> None:
        with torch.device("meta"):
            super().__init__(0, range(vocab_size))
        del self.weight
        vars(self)["module"] = module  # it belongs to the model, and is no child of this
        self.transform = transform

    def forward(self, hidden: Tensor, ids: Tensor, grad: float | None = None, temperature: float = 1) -> Tensor:
        assert self.transform
        return super().forward(hidden, ids, grad, temperature / self.transform.scale)

    def matrix(self) -> Tensor:
        module: Any = self.module
        weight = vars(module).pop("forked_weight", module.weight)
        return module.adapter.added_to(weight, self.ids) if hasattr(module, "adapter") else weight

    def logits(self, hidden: Tensor) -> Tensor:
        """The model's logits. Without a known transform, the backbone gives those in the place of hidden states."""
        module: Any = self.module
        return transformed(module(hidden), self.transform) if self.transform else hidden


class RecomputedHead(FusedHead):
    """Any other head, such as one with a bias or a soft cap. The backward pass computes each chunk's logits again."""

    def forward(self, hidden: Tensor, ids: Tensor, grad: float | None = None, temperature: float = 1) -> Tensor:
        def logprobs(hidden: Tensor, ids: Tensor) -> Tensor:
            return (self.logits(hidden).float() / temperature).log_softmax(-1).gather(1, ids)

        size = max(1, self.chunk_logits // 8 // len(self.ids))  # it holds several copies of a chunk, in fp32
        chunks = zip(hidden.split(size), ids.split(size), strict=True)
        if len(hidden) <= size or not torch.is_grad_enabled():
            return torch.cat([logprobs(*chunk) for chunk in chunks])
        return torch.cat([checkpoint(logprobs, *c, use_reentrant=False, preserve_rng_state=False) for c in chunks])


class OwnScoreHead(ScoreHead):
    """Our score head on a classifier's own matrix."""

    def __init__(self, module: nn.Module) -> None:
        nn.Module.__init__(self)
        vars(self)["module"] = module  # it belongs to the model, and is no child of this

    def forward(self, hidden: Tensor) -> Tensor:
        module: Any = self.module
        return nn.functional.linear(hidden.float(), module.weight.float())


def head_of(module: Any, transform: LogitTransform | None, vocab_size: int) -> LMHead:
    """The fastest head that gives the model's logprobs."""
    is_matrix = type(module) is nn.Linear and module.bias is None and len(module.weight) == vocab_size
    return (FusedHead if is_matrix and transform and not transform.cap else RecomputedHead)(
        module, transform, vocab_size
    )


def tie_gradients(embedding: Any, head: nn.Module) -> None:
    """Has a tied embedding add its few rows of gradient into the head's, and make no whole table of its own."""

    def fork(table: Any, inputs: Any) -> None:
        vars(head).pop("forked_weight", None)
        if torch.is_grad_enabled() and table.weight.requires_grad:
            vars(table)["weight"], vars(head)["forked_weight"] = _Fork.apply(table.weight)

    def restore(table: Any, inputs: Any, out: Any) -> None:
        vars(table).pop("weight", None)

    embedding.sparse = True
    embedding.register_forward_pre_hook(fork)
    embedding.register_forward_hook(restore, always_call=True)


class _Fork(torch.autograd.Function):
    """A weight for the embedding and for the head. Autograd would sum their gradients in a third table."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor) -> tuple[Tensor, Tensor]:
        return weight.view_as(weight), weight.view_as(weight)

    @staticmethod
    def backward(ctx: Any, from_embedding: Tensor, from_head: Tensor) -> Tensor:
        return from_head.add_(from_embedding)


def transformed(logits: Tensor, transform: LogitTransform) -> Tensor:
    if transform.cap:
        return (logits * (transform.scale / transform.cap)).tanh() * transform.cap
    return logits if transform.scale == 1 else logits * transform.scale
