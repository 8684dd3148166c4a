"""The chunked delta rule against the rule itself, token by token in fp64."""

import random
import sys
from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch

from drivetrain.engine.losses import CrossEntropyLoss
from drivetrain.kernels.delta_rule import Chunks, delta_rule, delta_step
from drivetrain.kernels.dispatch import using
from tests.support import tiny


def token_by_token(q, k, v, log_decay, beta, start, bounds):
    q, k, v, log_decay, beta = (x.double() for x in (q, k, v, log_decay, beta))
    q, k = (x / (x.square().sum(2, keepdim=True) + 1e-6).sqrt() for x in (q, k))
    outs, ends = [], []
    for sequence, (first, last) in enumerate(pairwise(bounds)):
        state = q.new_zeros(*k.shape[1:], v.shape[2]) if start is None else start[sequence].double()
        for at in range(first, last):
            state = state * log_decay[at].exp()[:, None, None]
            missing = v[at] - torch.einsum("hk,hkv->hv", k[at], state)
            state = state + torch.einsum("hk,hv,h->hkv", k[at], missing, beta[at])
            outs.append(torch.einsum("hk,hkv->hv", q[at], state) / k.shape[2] ** 0.5)
        ends.append(state)
    return torch.stack(outs).float(), torch.stack(ends).float()


@pytest.mark.parametrize("seed", range(8))
def test_outputs_states_and_gradients_at_any_lengths_and_rates_of_decay(seed):
    rng, _ = random.Random(seed), torch.manual_seed(seed)
    lengths = sorted((rng.choice([1, 5, 63, 64, 65, 128, 150]) for _ in range(rng.randint(1, 4))), reverse=True)
    tokens, chunks, rates = sum(lengths), Chunks(lengths, torch.device("cpu")), torch.tensor([1e-3, 0.1, 30])
    inputs = [
        *(torch.randn(tokens, 3, width) for width in (6, 6, 5)),
        -rates * torch.rand(tokens, 3),
        torch.rand(tokens, 3),
    ]
    inputs = [x.requires_grad_() for x in (*inputs, torch.randn(len(lengths), 3, 6, 5))]
    found, expected = delta_rule(*inputs, chunks), token_by_token(*inputs, chunks.bounds.tolist())
    torch.testing.assert_close(found, expected)
    upstream = [torch.randn_like(x) for x in found]
    grads = (torch.autograd.grad(each, inputs, upstream) for each in (found, expected))
    torch.testing.assert_close(*grads, atol=2e-5, rtol=1e-5)


def test_a_decoding_step_is_one_more_token():
    inputs, states = (
        [*(torch.randn(4, 3, width) for width in (6, 6, 5)), -torch.rand(4, 3), torch.rand(4, 3)],
        torch.randn(4, 3, 6, 5),
    )
    expected = token_by_token(*inputs, states, range(5))
    torch.testing.assert_close((delta_step(*inputs, states), states), expected)


def test_fla_is_given_a_packed_batch_in_its_own_terms(model_of, monkeypatch):
    """Its stand-in takes the keywords and layouts that fla-core 0.6 documents."""
    calls = []

    def rule(q, k, v, g, beta, *, initial_state, output_final_state, use_qk_l2norm_in_kernel, cu_seqlens):
        assert output_final_state and use_qk_l2norm_in_kernel and len(q) == 1 and g.dtype == torch.float32
        calls.append(initial_state is not None)
        out, states = token_by_token(q[0], k[0], v[0], g[0], beta[0], initial_state, cu_seqlens.tolist())
        return out[None], states

    monkeypatch.setitem(sys.modules, "fla.ops.gated_delta_rule", SimpleNamespace(chunk_gated_delta_rule=rule))
    examples, (plain, engine) = (
        tiny.random_examples(3, replies=2),
        (tiny.make_engine(model_of("qwen3.5")) for _ in range(2)),
    )
    monkeypatch.setattr(engine, "_using_fast_kernels", lambda kind: using(["fla"]))
    for each in (plain, engine):
        each.forward_backward(examples, CrossEntropyLoss())
    assert {True, False} == set(calls)
    tiny.assert_gradients_match(tiny.gradients(engine), tiny.gradients(plain))
