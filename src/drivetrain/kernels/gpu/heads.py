"""From the fused projection to attention's inputs in one pass: the split into heads, their norms, and the rotation.

A program serves a block of one token's heads, as two tiles: the halves of a head that are rotated into one another.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

_TOKENS = 8  # that a program of the backward pass takes in turn, to add up the gradients of the norms' weights


class SplitHeads(torch.autograd.Function):
    """`elementwise.split_heads` as one kernel each way."""

    @staticmethod
    def forward(
        ctx: Any, qkv: Tensor, q_weight: Any, k_weight: Any, cos: Tensor, sin: Tensor, kv_heads: int, eps: float
    ) -> tuple[Tensor, Tensor, Tensor]:
        (tokens, heads, head_dim), qkv, cos, sin = qkv.shape, qkv.contiguous(), cos.contiguous(), sin.contiguous()
        q, k, v = (qkv.new_empty(tokens, count, head_dim) for count in (heads - 2 * kv_heads, kv_heads, kv_heads))
        half = triton.next_power_of_2(head_dim // 2)
        block = min(triton.next_power_of_2(heads), max(1, 1024 // half))
        ctx.sizes, ctx.blocks = (eps, q.shape[1], kv_heads, head_dim // 2, block, half), triton.cdiv(heads, block)
        _split[(tokens * ctx.blocks,)](qkv, q_weight, k_weight, cos, sin, q, k, v, *ctx.sizes)
        ctx.save_for_backward(None if q_weight is None else qkv, q_weight, k_weight, cos, sin)
        return q, k, v

    @staticmethod
    def backward(ctx: Any, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor | None, ...]:
        (tokens, heads, head_dim), grads = q.shape, (q.contiguous(), k.contiguous(), v.contiguous())
        out = q.new_empty(tokens, heads + 2 * k.shape[1], head_dim)
        programs, learns = triton.cdiv(tokens, _TOKENS) * ctx.blocks, any(ctx.needs_input_grad[1:3])
        parts = q.new_empty(programs, 2, head_dim, dtype=torch.float32) if learns else None
        _join[(programs,)](*ctx.saved_tensors, *grads, out, parts, tokens, *ctx.sizes, _TOKENS)
        weight_grads = (None, None) if parts is None else parts.sum(0).to(q.dtype).unbind()
        return out, *weight_grads, None, None, None, None


@triton.jit
def _halves(x: tl.tensor, real: tl.tensor, HALF: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    return tl.load(x, real, 0).to(tl.float32), tl.load(x + HALF, real, 0).to(tl.float32)


@triton.jit
def _store(x: tl.tensor, low: tl.tensor, high: tl.tensor, real: tl.tensor, HALF: tl.constexpr) -> None:
    tl.store(x, low, real)
    tl.store(x + HALF, high, real)


@triton.jit
def _weights(
    q_weight: tl.tensor, k_weight: tl.tensor, is_query: tl.tensor, dims: tl.tensor, HALF: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    q_low, q_high = _halves(q_weight + dims, dims < HALF, HALF)
    k_low, k_high = _halves(k_weight + dims, dims < HALF, HALF)
    return tl.where(is_query, q_low, k_low), tl.where(is_query, q_high, k_high)


@triton.jit
def _mean(low: tl.tensor, high: tl.tensor, HALF: tl.constexpr) -> tl.tensor:
    return tl.sum(low + high, 1, keep_dims=True) * (0.5 / HALF)


@triton.jit
def _split(
    qkv: tl.tensor,
    q_weight: tl.tensor,
    k_weight: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    eps: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
) -> None:
    ALL: tl.constexpr = HEADS + 2 * KV_HEADS
    BLOCKS: tl.constexpr = (ALL + BLOCK_HEADS - 1) // BLOCK_HEADS
    token, dims = (tl.program_id(0) // BLOCKS).to(tl.int64), tl.arange(0, BLOCK_HALF)[None, :]
    heads = tl.program_id(0) % BLOCKS * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    real, is_query, is_value = (heads < ALL) & (dims < HALF), heads < HEADS, heads >= HEADS + KV_HEADS
    low, high = _halves(qkv + (token * ALL + heads) * 2 * HALF + dims, real, HALF)
    c = tl.load(cos + token * 2 * HALF + dims, dims < HALF, 0).to(tl.float32)
    s = tl.load(sin + token * HALF + dims, dims < HALF, 0).to(tl.float32)
    _store(v + (token * KV_HEADS + heads - HEADS - KV_HEADS) * 2 * HALF + dims, low, high, real & is_value, HALF)
    if q_weight is not None:
        scale = tl.rsqrt(_mean(low * low, high * high, HALF) + eps)
        weight_low, weight_high = _weights(q_weight, k_weight, is_query, dims, HALF)
        low, high = low * scale * weight_low, high * scale * weight_high
    low, high = low * c - high * s, high * c + low * s
    _store(q + (token * HEADS + heads) * 2 * HALF + dims, low, high, real & is_query, HALF)
    _store(k + (token * KV_HEADS + heads - HEADS) * 2 * HALF + dims, low, high, real & ~(is_query | is_value), HALF)


@triton.jit(do_not_specialize=["tokens"])
def _join(
    qkv: tl.tensor,
    q_weight: tl.tensor,
    k_weight: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    out: tl.tensor,
    parts: tl.tensor,
    tokens: tl.tensor,
    eps: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    """The gradient of `_split`. Here q, k and v are their gradients."""
    ALL: tl.constexpr = HEADS + 2 * KV_HEADS
    BLOCKS: tl.constexpr = (ALL + BLOCK_HEADS - 1) // BLOCK_HEADS
    first, dims = tl.program_id(0) // BLOCKS * TOKENS, tl.arange(0, BLOCK_HALF)[None, :]
    heads = tl.program_id(0) % BLOCKS * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    real, is_query, is_value = (heads < ALL) & (dims < HALF), heads < HEADS, heads >= HEADS + KV_HEADS
    is_key = ~(is_query | is_value)
    sum_low = tl.zeros((BLOCK_HEADS, BLOCK_HALF), tl.float32)
    sum_high = tl.zeros((BLOCK_HEADS, BLOCK_HALF), tl.float32)
    if q_weight is not None:
        weight_low, weight_high = _weights(q_weight, k_weight, is_query, dims, HALF)
    for number in range(first, tl.minimum(first + TOKENS, tokens)):
        token = tl.cast(number, tl.int64)
        at = (token * ALL + heads) * 2 * HALF + dims
        given = tl.where(is_key, k + (token * KV_HEADS - HEADS) * 2 * HALF, q + token * HEADS * 2 * HALF)
        given = tl.where(is_value, v + (token * KV_HEADS - HEADS - KV_HEADS) * 2 * HALF, given)
        given_low, given_high = _halves(given + heads * 2 * HALF + dims, real, HALF)
        c = tl.load(cos + token * 2 * HALF + dims, dims < HALF, 0).to(tl.float32)
        s = tl.load(sin + token * HALF + dims, dims < HALF, 0).to(tl.float32)
        low, high = given_low * c + given_high * s, given_high * c - given_low * s
        if q_weight is not None:
            x_low, x_high = _halves(qkv + at, real & ~is_value, HALF)
            scale = tl.rsqrt(_mean(x_low * x_low, x_high * x_high, HALF) + eps)
            x_low, x_high = x_low * scale, x_high * scale
            sum_low, sum_high = sum_low + low * x_low, sum_high + high * x_high
            low, high = low * weight_low, high * weight_high
            along = _mean(low * x_low, high * x_high, HALF)
            low, high = (low - x_low * along) * scale, (high - x_high * along) * scale
        _store(out + at, tl.where(is_value, given_low, low), tl.where(is_value, given_high, high), real, HALF)
    if parts is not None:
        for kind in tl.static_range(2):
            counted = is_key if kind else is_query
            total_low = tl.sum(tl.where(counted, sum_low, 0), 0, keep_dims=True)
            total_high = tl.sum(tl.where(counted, sum_high, 0), 0, keep_dims=True)
            _store(parts + (tl.program_id(0) * 2 + kind) * 2 * HALF + dims, total_low, total_high, dims < HALF, HALF)
