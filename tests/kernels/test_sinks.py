"""Attention sinks in each kernel, against a softmax that has one more column."""

import pytest
import torch

from drivetrain.kernels import attention
from drivetrain.kernels.attention import Segments
from drivetrain.kernels.dispatch import using

QUERIES, KEYS = [19, 1, 7], [19, 8, 30]


def scores(q, k, window):
    distance = torch.arange(len(k), device=q.device)[-len(q) :, None] - torch.arange(len(k), device=q.device)
    products = torch.einsum("qhd,khd->hqk", q, k.repeat_interleave(2, 1)) / q.shape[2] ** 0.5
    return products.masked_fill((distance < 0) | (distance >= (window or len(k))), -torch.inf)


def by_segment(q, k, v):
    return zip(q.split(QUERIES), k.split(KEYS), v.split(KEYS), strict=True)


def plain(q, k, v, sinks, window):
    outs = []
    for own, keys, values in by_segment(q, k, v):
        weights = torch.cat([scores(own, keys, window), sinks[:, None, None].expand(-1, len(own), 1)], 2).softmax(2)
        outs.append(torch.einsum("hqk,khd->qhd", weights[..., :-1], values.repeat_interleave(2, 1)))
    return torch.cat(outs)


def assert_sinks(kernels, window, device="cpu"):
    torch.manual_seed(0)
    sizes = (sum(QUERIES), 4, 16), (sum(KEYS), 2, 16), (sum(KEYS), 2, 16), (4,)
    q, k, v, sinks = inputs = [torch.randn(size, device=device, requires_grad=True) for size in sizes]
    with using(kernels):
        found = attention.attention(q, k, v, Segments(QUERIES, KEYS, torch.device(device)), window, sinks)
    expected, upstream = plain(*inputs, window), torch.randn_like(q)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(each, inputs, upstream) for each in (found, expected)))


@pytest.mark.parametrize("window", [None, 5])
@pytest.mark.parametrize("kernels", [(), ("cpp_attention",)])
def test_on_a_cpu(kernels, window, monkeypatch):
    monkeypatch.setattr(attention, "QUERY_TILE", 4)
    assert_sinks(kernels, window)


def test_in_triton(triton_device):
    assert_sinks(("triton",), 5, triton_device)


def test_around_flash_attention(monkeypatch):
    """The stand-ins check the real operators' signatures, and do as FlashAttention does with its log-sum-exps."""
    real = torch.ops.aten._flash_attention_forward, torch.ops.aten._flash_attention_backward

    def on_meta(operator, arguments, sides):
        return operator(*(x.detach().to("meta") if torch.is_tensor(x) else x for x in arguments), **sides)

    def forward(*arguments, **sides):
        _, like, *rest = on_meta(real[0], arguments, sides)
        each = [scores(q, k, sides["window_size_left"] + 1).logsumexp(2) for q, k, _ in by_segment(*arguments[:3])]
        logsumexp = torch.cat(each, 1)
        assert logsumexp.shape == like.shape
        return plain(*arguments[:3], torch.full([4], -torch.inf), 5), logsumexp, *rest

    def backward(*arguments, **sides):
        on_meta(real[1], arguments, sides)
        grad, *qkv, out, logsumexp = arguments[:6]
        qkv, total = [x.detach().requires_grad_() for x in qkv], 0
        rest = zip(grad.split(QUERIES), out.split(QUERIES), logsumexp.split(QUERIES, 1), strict=True)
        with torch.enable_grad():
            for (q, k, v), (upstream, own, normalizer) in zip(by_segment(*qkv), rest, strict=True):
                weights = (scores(q, k, 5) - normalizer[..., None]).exp()
                pulls = torch.einsum("qhd,khd->hqk", upstream, v.repeat_interleave(2, 1))
                total += (weights * (pulls - (upstream * own.detach()).sum(2).T[..., None])).sum()
        return torch.autograd.grad(total, qkv)

    monkeypatch.setattr(torch.ops.aten, "_flash_attention_forward", forward)
    monkeypatch.setattr(torch.ops.aten, "_flash_attention_backward", backward)
    assert_sinks(("flash",), 5)
