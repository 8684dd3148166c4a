"""Causal attention within segments of any lengths, by FlashAttention 2's algorithm, on Hopper's matrix instructions.

The query heads that share a key-value head lie side by side in a tile's rows, so short segments fill their tiles and
no gradient is summed over heads afterwards. The backward pass has one kernel for the queries and one for the keys and
values. Neither uses atomics, so the gradients come out the same in every run.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from drivetrain.kernels.gpu.paged_attention import dot
from drivetrain.kernels.sinks import add_sinks, sinks_gradient

Tiles = Callable[[int, int], Tensor]
"""`Segments.tiles`."""

_LOG2_E = tl.constexpr(1.4426950408889634)


class Launch(NamedTuple):
    """A kernel's tile, and how it is run."""

    ROWS: int
    KEYS: int
    num_warps: int
    num_stages: int
    BRANCH: bool = False


def launches(row_bytes: int) -> tuple[Launch, Launch, Launch]:
    """For the forward pass, the queries' gradient, and the keys' and values'."""
    if row_bytes > 256:
        return Launch(64, 32, 4, 1), Launch(32, 32, 4, 1), Launch(32, 32, 4, 1)
    return Launch(64, 64, 4, 2), Launch(64, 32, 4, 2), Launch(32, 64, 4, 2)


class VarlenAttention(torch.autograd.Function):
    """Varlen causal attention, with its backward pass."""

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, tiles: Tiles, window: int | None, sinks: Tensor | None
    ) -> Tensor:
        q, k, v = q.contiguous(), k.contiguous(), v.contiguous()
        out, normalizers = torch.empty_like(q), q.new_empty(q.shape[:2], dtype=torch.float32)
        _launch(_forward, 0, tiles, window, q, k, v, out, normalizers)
        if sinks is not None:
            total = add_sinks(out, _by_token(normalizers, k.shape[1]), sinks) / math.log(2)
            normalizers = total.unflatten(1, (k.shape[1], -1)).transpose(0, 1).reshape(normalizers.shape).contiguous()
        ctx.save_for_backward(q, k, v, out, normalizers, sinks)
        ctx.tiles, ctx.window = tiles, window
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, normalizers, sinks = ctx.saved_tensors
        grad, deltas = grad.contiguous(), torch.empty_like(normalizers)
        q_grad, k_grad, v_grad = torch.empty_like(q), torch.empty_like(k), torch.empty_like(v)
        _launch(_query_grad, 1, ctx.tiles, ctx.window, q, k, v, out, grad, normalizers, deltas, q_grad)
        _launch(_key_value_grad, 2, ctx.tiles, ctx.window, q, k, v, grad, normalizers, deltas, k_grad, v_grad)
        if sinks is not None:
            sinks = sinks_gradient(grad, out, _by_token(normalizers, k.shape[1]), sinks)
        return q_grad, k_grad, v_grad, None, None, sinks


def _by_token(normalizers: Tensor, kv_heads: int) -> Tensor:
    """The kernel's log-sum-exps, which are [kv_heads, tokens, group] to the base 2, as natural ones by token."""
    return normalizers.view(kv_heads, len(normalizers), -1).transpose(0, 1).flatten(1) * math.log(2)


def _launch(kernel: Any, which: int, tiles: Tiles, window: int | None, q: Tensor, k: Tensor, *others: Tensor) -> None:
    (tokens, heads, head_dim), kv_heads = q.shape, k.shape[1]
    group, block = heads // kv_heads, max(16, triton.next_power_of_2(head_dim))
    launch = launches(block * q.dtype.itemsize)[which]
    table = tiles(launch.KEYS, 0) if kernel is _key_value_grad else tiles(launch.ROWS, group)
    sizes = {"KV_HEADS": kv_heads, "GROUP": group, "HEAD_DIM": head_dim, "DIMS": block, "WINDOW": window or 0}
    kernel[(len(table) * kv_heads,)](q, k, *others, table, tokens, head_dim**-0.5, **sizes, **launch._asdict())


@triton.jit
def _tile(table: tl.tensor, KV_HEADS: tl.constexpr) -> tuple[tl.tensor, ...]:
    """This program's key-value head, and its row of the table."""
    row = table + tl.program_id(0) // KV_HEADS * 5
    first_query, first_key = tl.load(row).to(tl.int64), tl.load(row + 2).to(tl.int64)
    return tl.program_id(0) % KV_HEADS, first_query, tl.load(row + 1), first_key, tl.load(row + 3), tl.load(row + 4)


@triton.jit
def _load(x: tl.tensor, rows: tl.tensor, real: tl.tensor, HEAD_DIM: tl.constexpr, DIMS: tl.constexpr) -> tl.tensor:
    dims = tl.arange(0, DIMS)[None, :]
    return tl.load(x + rows[:, None].to(tl.int64) * HEAD_DIM + dims, real[:, None] & (dims < HEAD_DIM), 0)


@triton.jit
def _store(x: tl.tensor, rows: tl.tensor, real: tl.tensor, values: tl.tensor, HEAD_DIM: tl.constexpr) -> None:
    dims = tl.arange(0, values.shape[1])[None, :]
    tl.store(x + rows[:, None].to(tl.int64) * HEAD_DIM + dims, values, real[:, None] & (dims < HEAD_DIM))


@triton.jit
def _masked(scores: tl.tensor, query: tl.tensor, key: tl.tensor, WINDOW: tl.constexpr) -> tl.tensor:
    seen = key <= query
    if WINDOW:
        seen &= key > query - WINDOW
    return tl.where(seen, scores, -float("inf"))


@triton.jit(do_not_specialize=["tokens"])
def _forward(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    out: tl.tensor,
    normalizers: tl.tensor,
    table: tl.tensor,
    tokens: tl.tensor,
    scale: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    DIMS: tl.constexpr,
    WINDOW: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    BRANCH: tl.constexpr,
) -> None:
    head, first_query, queries, first_key, keys, start = _tile(table, KV_HEADS)
    lanes = start + tl.arange(0, ROWS)
    real, positions = lanes < queries * GROUP, lanes // GROUP + keys - queries
    rows = lanes // GROUP * KV_HEADS * GROUP + lanes % GROUP
    own, theirs = (first_query * KV_HEADS + head) * GROUP * HEAD_DIM, (first_key * KV_HEADS + head) * HEAD_DIM
    query = _load(q + own, rows, real, HEAD_DIM, DIMS)
    best, total = tl.full((ROWS,), -1e30, tl.float32), tl.zeros((ROWS,), tl.float32)
    mixed, earliest = tl.zeros((ROWS, DIMS), tl.float32), start // GROUP + keys - queries
    end = tl.minimum((start + ROWS - 1) // GROUP + 1, queries) + keys - queries
    for low in range(tl.maximum(earliest + 1 - WINDOW, 0) if WINDOW else 0, end, KEYS):
        at = low + tl.arange(0, KEYS)
        scores = dot(query, tl.trans(_load(k + theirs, at * KV_HEADS, at < end, HEAD_DIM, DIMS)))
        if WINDOW or not BRANCH or low + KEYS > earliest:
            scores = _masked(scores, positions[:, None], at[None, :], WINDOW)
        higher = tl.maximum(best, tl.max(scores, 1) * (scale * _LOG2_E))
        weights, fade = tl.exp2(scores * (scale * _LOG2_E) - higher[:, None]), tl.exp2(best - higher)
        value = _load(v + theirs, at * KV_HEADS, at < end, HEAD_DIM, DIMS)
        mixed = dot(weights.to(value.dtype), value, mixed * fade[:, None])
        total = total * fade + tl.sum(weights, 1)
        best = higher
    _store(out + own, rows, real, mixed * (1 / total)[:, None], HEAD_DIM)
    tl.store(normalizers + (head * tokens + first_query) * GROUP + lanes, best + tl.log2(total), real)


@triton.jit(do_not_specialize=["tokens"])
def _query_grad(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    out: tl.tensor,
    grad: tl.tensor,
    normalizers: tl.tensor,
    deltas: tl.tensor,
    q_grad: tl.tensor,
    table: tl.tensor,
    tokens: tl.tensor,
    scale: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    DIMS: tl.constexpr,
    WINDOW: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    BRANCH: tl.constexpr,
) -> None:
    """It also leaves each row's dot product of the output with its gradient in `deltas`."""
    head, first_query, queries, first_key, keys, start = _tile(table, KV_HEADS)
    lanes = start + tl.arange(0, ROWS)
    real, positions = lanes < queries * GROUP, lanes // GROUP + keys - queries
    rows = lanes // GROUP * KV_HEADS * GROUP + lanes % GROUP
    own, theirs = (first_query * KV_HEADS + head) * GROUP * HEAD_DIM, (first_key * KV_HEADS + head) * HEAD_DIM
    query, upstream = _load(q + own, rows, real, HEAD_DIM, DIMS), _load(grad + own, rows, real, HEAD_DIM, DIMS)
    delta = tl.sum(upstream.to(tl.float32) * _load(out + own, rows, real, HEAD_DIM, DIMS).to(tl.float32), 1)
    places = (head * tokens + first_query) * GROUP + lanes
    tl.store(deltas + places, delta, real)
    normalizer = tl.load(normalizers + places, real, 0)
    total, earliest = tl.zeros((ROWS, DIMS), tl.float32), start // GROUP + keys - queries
    end = tl.minimum((start + ROWS - 1) // GROUP + 1, queries) + keys - queries
    for low in range(tl.maximum(earliest + 1 - WINDOW, 0) if WINDOW else 0, end, KEYS):
        at = low + tl.arange(0, KEYS)
        key = _load(k + theirs, at * KV_HEADS, at < end, HEAD_DIM, DIMS)
        value = _load(v + theirs, at * KV_HEADS, at < end, HEAD_DIM, DIMS)
        scores, weight_grads = dot(query, tl.trans(key)), dot(upstream, tl.trans(value))
        if WINDOW or not BRANCH or low + KEYS > earliest:
            scores = _masked(scores, positions[:, None], at[None, :], WINDOW)
        weights = tl.exp2(scores * (scale * _LOG2_E) - normalizer[:, None])
        total = dot((weights * (weight_grads - delta[:, None])).to(key.dtype), key, total)
    _store(q_grad + own, rows, real, total * scale, HEAD_DIM)


@triton.jit(do_not_specialize=["tokens"])
def _key_value_grad(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    grad: tl.tensor,
    normalizers: tl.tensor,
    deltas: tl.tensor,
    k_grad: tl.tensor,
    v_grad: tl.tensor,
    table: tl.tensor,
    tokens: tl.tensor,
    scale: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    DIMS: tl.constexpr,
    WINDOW: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    BRANCH: tl.constexpr,
) -> None:
    """Its scores have a row for each key, so that they need no transposing."""
    head, first_query, queries, first_key, keys, start = _tile(table, KV_HEADS)
    at, before = start + tl.arange(0, KEYS), keys - queries
    own, theirs = (first_query * KV_HEADS + head) * GROUP * HEAD_DIM, (first_key * KV_HEADS + head) * HEAD_DIM
    key = _load(k + theirs, at * KV_HEADS, at < keys, HEAD_DIM, DIMS)
    value = _load(v + theirs, at * KV_HEADS, at < keys, HEAD_DIM, DIMS)
    key_total, value_total = tl.zeros((KEYS, DIMS), tl.float32), tl.zeros((KEYS, DIMS), tl.float32)
    places = (head * tokens + first_query) * GROUP
    end = (tl.minimum(start + KEYS - 1 + WINDOW - before, queries) if WINDOW else queries) * GROUP
    for low in range(tl.maximum(start - before, 0) * GROUP, end, ROWS):
        lanes = low + tl.arange(0, ROWS)
        rows, real = lanes // GROUP * KV_HEADS * GROUP + lanes % GROUP, lanes < end
        query, upstream = _load(q + own, rows, real, HEAD_DIM, DIMS), _load(grad + own, rows, real, HEAD_DIM, DIMS)
        normalizer, delta = tl.load(normalizers + places + lanes, real, 0), tl.load(deltas + places + lanes, real, 0)
        scores, weight_grads = dot(key, tl.trans(query)), dot(value, tl.trans(upstream))
        if WINDOW or not BRANCH or low // GROUP + before < start + KEYS:
            scores = _masked(scores, (lanes // GROUP + before)[None, :], at[:, None], WINDOW)
        weights = tl.exp2(scores * (scale * _LOG2_E) - normalizer[None, :])
        value_total = dot(weights.to(upstream.dtype), upstream, value_total)
        key_total = dot((weights * (weight_grads - delta[None, :])).to(query.dtype), query, key_total)
    _store(k_grad + theirs, at * KV_HEADS, at < keys, key_total * scale, HEAD_DIM)
    _store(v_grad + theirs, at * KV_HEADS, at < keys, value_total, HEAD_DIM)
