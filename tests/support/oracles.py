"""Plain formulas that the fast code is compared with."""

import torch
import torch.nn.functional as F

from tests.support import tiny


def plain_sft(model, examples):
    loss = -torch.cat([tiny.plain_logprobs(model, s) for example in examples for s in example.sequences]).mean()
    loss.backward()
    return loss.item(), tiny.oracle_gradients(model)


def plain_attention(q, k, v, window):
    distance = torch.arange(len(k))[-len(q) :, None] - torch.arange(len(k))
    seen = (distance >= 0) & (distance < (window or len(k)))
    return F.scaled_dot_product_attention(*(x.transpose(0, 1) for x in (q, k, v)), seen, enable_gqa=True).transpose(
        0, 1
    )
