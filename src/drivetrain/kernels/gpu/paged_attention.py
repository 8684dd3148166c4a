"""Attention of one new token for each reply, over the pages of a KV cache.

A program serves one reply's key-value head, with all the query heads that share it, so each key is read once. Where
there are too few of those to fill the GPU, the keys are split among several programs, whose results are then merged.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

_PROGRAMS = 512  # about what fills a large GPU
_SPLIT_KEYS = 256  # the fewest that are worth a program
_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cache: Tensor,
    table: Tensor,
    slots: Tensor,
    shared: Tensor,
    positions: Tensor,
    window: int | None,
    page: int,
) -> Tensor:
    (replies, heads, head_dim), kv_heads, capacity = q.shape, k.shape[1], table.shape[1] * page
    splits = max(1, min(_PROGRAMS // (replies * kv_heads), min(window or capacity, capacity) // _SPLIT_KEYS))
    out = q.new_empty(splits, *q.shape, dtype=q.dtype if splits == 1 else torch.float32)
    normalizers = q.new_empty(splits, replies, heads, 1, dtype=torch.float32)
    _attend[(replies, kv_heads, splits)](
        q.contiguous(),
        k.contiguous(),
        v.contiguous(),
        cache[0],
        cache[1],
        table,
        slots,
        shared,
        positions,
        out,
        normalizers,
        table.shape[1],
        window or capacity,
        head_dim**-0.5,
        GROUP=heads // kv_heads,
        HEAD_DIM=head_dim,
        PAGE=page,
        BLOCK_HEADS=max(16, triton.next_power_of_2(heads // kv_heads)),  # the least that `tl.dot` takes
        BLOCK_DIM=max(16, triton.next_power_of_2(head_dim)),
        BLOCK_KEYS=64 if head_dim * q.dtype.itemsize <= 256 else 32,
        num_stages=2,
    )
    return out[0] if splits == 1 else (out * normalizers.softmax(0)).sum(0).to(q.dtype)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, added: tl.tensor = None) -> tl.tensor:
    """`a @ b + added`, in fp32."""
    if _INTERPRETED:  # the interpreter would multiply bf16's bits as integers
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, added, input_precision="ieee")


@triton.jit
def _cache_rows(pages: tl.tensor, at: tl.tensor, shared: tl.tensor, PAGE: tl.constexpr) -> tl.tensor:
    """Where the entries of these positions lie."""
    place = tl.where(at < shared, at, at - shared + (shared + PAGE - 1) // PAGE * PAGE)
    return tl.load(pages + place // PAGE).to(tl.int64) * PAGE + place % PAGE


@triton.jit(
    do_not_specialize=["table_width", "window"], do_not_specialize_on_alignment=["slots", "shared", "positions"]
)
def _attend(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    table: tl.tensor,
    slots: tl.tensor,
    shared: tl.tensor,
    positions: tl.tensor,
    out: tl.tensor,
    normalizers: tl.tensor,
    table_width: tl.tensor,
    window: tl.tensor,
    scale: tl.tensor,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
) -> None:
    reply, kv_head, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    replies, kv_heads, splits = tl.num_programs(0), tl.num_programs(1), tl.num_programs(2)
    pages = table + tl.load(slots + reply) * table_width
    newest, prompt = tl.load(positions + reply).to(tl.int32), tl.load(shared + reply).to(tl.int32)
    dims, lanes = tl.arange(0, BLOCK_DIM), tl.arange(0, BLOCK_HEADS)
    heads = (reply * kv_heads + kv_head) * GROUP + lanes
    real = (lanes < GROUP)[:, None] & (dims < HEAD_DIM)[None, :]
    queries = tl.load(q + heads[:, None] * HEAD_DIM + dims[None, :], real, 0)

    # The new token comes from k and v, so no program reads what another stores. It counts in the first split.
    new = (reply * kv_heads + kv_head) * HEAD_DIM + dims
    new_key, new_value = tl.load(k + new, dims < HEAD_DIM, 0), tl.load(v + new, dims < HEAD_DIM, 0)
    stored = (_cache_rows(pages, newest, prompt, PAGE) * kv_heads + kv_head) * HEAD_DIM + dims
    tl.store(keys + stored, new_key, (dims < HEAD_DIM) & (split == 0))
    tl.store(values + stored, new_value, (dims < HEAD_DIM) & (split == 0))
    counted = tl.where(split == 0, 1.0, 0.0)
    best = tl.sum(queries.to(tl.float32) * new_key.to(tl.float32)[None, :], 1) * scale
    total = tl.zeros((BLOCK_HEADS,), tl.float32) + counted
    mixed = tl.zeros((BLOCK_HEADS, BLOCK_DIM), tl.float32) + counted * new_value.to(tl.float32)[None, :]

    for start in range(tl.maximum(newest + 1 - window, 0) + split * BLOCK_KEYS, newest, splits * BLOCK_KEYS):
        at = start + tl.arange(0, BLOCK_KEYS)
        rows = _cache_rows(pages, tl.minimum(at, newest), prompt, PAGE)
        entries = (rows * kv_heads + kv_head)[:, None] * HEAD_DIM + dims[None, :]
        inside = (at < newest)[:, None] & (dims < HEAD_DIM)[None, :]
        scores = dot(queries, tl.trans(tl.load(keys + entries, inside, 0))) * scale
        scores = tl.where((at < newest)[None, :], scores, -float("inf"))
        higher = tl.maximum(best, tl.max(scores, 1))
        weights, fade = tl.exp(scores - higher[:, None]), tl.exp(best - higher)
        block = tl.load(values + entries, inside, 0)
        mixed = mixed * fade[:, None] + dot(weights.to(block.dtype), block)
        total = total * fade + tl.sum(weights, 1)
        best = higher

    heads += split * replies * kv_heads * GROUP
    total = tl.maximum(total, 1e-30)  # a split may have no keys
    tl.store(out + heads[:, None] * HEAD_DIM + dims[None, :], mixed / total[:, None], real)
    tl.store(normalizers + heads, best + tl.log(total), lanes < GROUP)
