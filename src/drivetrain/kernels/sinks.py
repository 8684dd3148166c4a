"""Attention sinks for a flash kernel that knows nothing of them.

A sink is one more logit in the softmax, with a value of zero. So it scales the output, and raises the log-sum-exp.
Given those two, the kernel's own backward pass is right for the queries, keys and values.
"""

import torch
from torch import Tensor


def add_sinks(out: Tensor, logsumexp: Tensor, sinks: Tensor) -> Tensor:
    """Corrects `out`, [tokens, heads, head_dim], in place, and returns the new [tokens, heads] log-sum-exps."""
    total = torch.logaddexp(logsumexp, sinks.float())
    out.mul_((logsumexp - total).exp().unsqueeze(2))
    return total


def sinks_gradient(grad: Tensor, out: Tensor, logsumexp: Tensor, sinks: Tensor) -> Tensor:
    """The sinks' gradient, from the corrected output and log-sum-exps."""
    return -((sinks.float() - logsumexp).exp() * (grad.float() * out).sum(2)).sum(0).to(sinks.dtype)
