"""The code around flash attention, on a CPU, with a plain stand-in for the kernel. The `gpu` tests run the real one."""

from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch

import tiny
from drivetrain.generation import cache, flash_cache, view
from drivetrain.losses import Likelihood
from drivetrain.model import attention
from test_generation import decode, requests
from test_parity import plain_sft

KERNEL = torch.ops.aten._flash_attention_forward


def plain_kernel(*arguments, seqused_k=None, **window):
    on_meta = [x.detach().to("meta") if torch.is_tensor(x) else x for x in arguments]
    KERNEL(*on_meta, seqused_k=None if seqused_k is None else seqused_k.to("meta"), **window)  # checks the signature
    q, k, v, query_bounds, key_bounds, longest_q, longest_k, _, causal, _ = arguments
    indices = [x for x in (query_bounds, key_bounds, seqused_k) if x is not None]
    assert all(x.dtype == torch.int32 and x.is_contiguous() for x in indices)
    assert causal and q.stride(-1) == k.stride(-1) == v.stride(-1) == 1

    outputs, group = [], q.shape[1] // k.shape[1]
    for index, (queries, (start, end)) in enumerate(zip(pairwise(query_bounds), pairwise(key_bounds), strict=True)):
        end = end if seqused_k is None else start + seqused_k[index]
        own, (keys, values) = q[slice(*queries)], (x[start:end].repeat_interleave(group, 1) for x in (k, v))
        assert len(own) <= longest_q and len(keys) <= longest_k
        distance = torch.arange(len(keys) - len(own), len(keys))[:, None] - torch.arange(len(keys))
        hidden = (distance < 0) | (distance > window.get("window_size_left", len(keys)))
        scores = torch.einsum("qhd,khd->hqk", own, keys).masked_fill(hidden, -torch.inf) / q.shape[-1] ** 0.5
        outputs.append(torch.einsum("hqk,khd->qhd", scores.softmax(-1), values))
    return (torch.cat(outputs),)


def plain_capture(self, inputs):
    hidden = self._forward(inputs)
    return SimpleNamespace(replay=lambda: hidden.copy_(self._forward(inputs))), inputs, hidden


def use_flash(monkeypatch, graphs=False):
    calls = []
    monkeypatch.setattr(torch.ops.aten, KERNEL.__name__, lambda *a, **k: calls.append(1) or plain_kernel(*a, **k))
    for module in (attention, cache):
        monkeypatch.setattr(module, "has_varlen", lambda *arguments: True)
    monkeypatch.setattr(view.View, "_can_capture", lambda self: graphs)
    monkeypatch.setattr(flash_cache.FlashCache, "_capture", plain_capture)
    return calls


@pytest.mark.parametrize("variant", ["llama", "mistral", "qwen2-moe"])
def test_training(model_of, variant, monkeypatch):
    examples, engine = tiny.random_examples(6, replies=2), tiny.make_engine(model_of(variant))
    expected = plain_sft(tiny.oracle(model_of(variant)), examples)[1]
    calls = use_flash(monkeypatch)
    engine.forward_backward(examples, Likelihood())
    tiny.assert_gradients_match(tiny.gradients(engine), expected)
    assert len(calls) == engine.model.shape.layers


@pytest.mark.parametrize(("variant", "graphs"), [("llama", False), ("llama", True), ("qwen2", True)])
def test_decoding(model_of, variant, graphs, monkeypatch):
    engine = tiny.make_engine(model_of(variant))
    expected = decode(engine, requests(10), samples=3)
    calls = use_flash(monkeypatch, graphs)
    assert decode(engine, requests(10), slots=20, samples=3) == expected
    assert calls
