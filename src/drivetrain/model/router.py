"""The router of a mixture of experts. Whatever needs to know where tokens went takes that from its result."""

from typing import ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from drivetrain.model.layer_specs import MoeSpec
from drivetrain.model.roles import Role

EXPERT_BIAS = "e_score_correction_bias"


class Routing(NamedTuple):
    """A router's decisions for some tokens."""

    logits: Tensor  # [tokens, experts]
    scores: Tensor  # [tokens, experts] in fp32: the softmax or the sigmoids, without any expert bias
    chosen: Tensor  # [tokens, top_k]
    weights: Tensor  # [tokens, top_k] in fp32


class Router(nn.Module):
    """A top-k router, by softmax or by sigmoids with an expert bias and groups."""

    roles: ClassVar = {"weight": Role.GATE, "bias": Role.OFFSET, EXPERT_BIAS: Role.EXPERT_BIAS}

    def __init__(self, hidden_size: int, spec: MoeSpec) -> None:
        super().__init__()
        self.spec = spec
        self.weight = nn.Parameter(torch.empty(spec.num_experts, hidden_size))
        self.bias = nn.Parameter(torch.empty(spec.num_experts)) if spec.bias else None
        # Neither a parameter nor a buffer: it stays whole and in fp32, whatever becomes of the weights.
        self.e_score_correction_bias = torch.empty(spec.num_experts) if spec.sigmoid else None

    def forward(self, x: Tensor) -> Routing:
        spec = self.spec
        if self.e_score_correction_bias is None:
            logits = F.linear(x, self.weight, self.bias)
            scores = logits.softmax(-1, dtype=torch.float32)
            weights, chosen = scores.topk(spec.top_k)
        else:
            logits = F.linear(x.float(), self.weight.float())
            scores = logits.sigmoid()
            chosen = self._in_best_groups(scores.detach() + self.e_score_correction_bias).topk(spec.top_k).indices
            weights = scores.gather(1, chosen)
        if spec.renormalize:
            total = weights.sum(-1, keepdim=True)
            weights = weights / (total + 1e-20 if spec.sigmoid else total)
        return Routing(logits, scores, chosen, weights if spec.scale == 1 else weights * spec.scale)

    def _in_best_groups(self, scores: Tensor) -> Tensor:
        """The scores, with minus infinity outside each token's best groups."""
        spec = self.spec
        if spec.top_groups == spec.groups:
            return scores
        grouped = scores.unflatten(1, (spec.groups, -1))
        best = grouped.topk(2).values.sum(-1).topk(spec.top_groups).indices
        left_out = torch.ones_like(grouped[..., 0], dtype=torch.bool).scatter_(1, best, False)
        return grouped.masked_fill(left_out.unsqueeze(2), -torch.inf).flatten(1)
