"""Varlen causal attention: within each of a batch's segments, with the mask aligned at the bottom right."""

import importlib
from collections.abc import Callable, Iterator
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from drivetrain.data.packing import to_device
from drivetrain.kernels.cpu import attention as cpp
from drivetrain.kernels.dispatch import enabled
from drivetrain.kernels.sinks import add_sinks, sinks_gradient

QUERY_TILE = 512  # queries per masked call, which keeps masks and wasted scores linear in length
FLASH_PACKAGES = {"fa4": "flash_attn.cute", "fa3": "flash_attn_interface"}
VARLEN = (*FLASH_PACKAGES, "triton", "flash")
"""The GPU kernels that take any batch. Where several are enabled, the first serves."""

TIMED = ("triton", "cudnn")
"""Those that serve only in training, if they win its timing. They take seconds to build."""

_HAS_AMX = torch.cpu._is_amx_tile_supported()  # its bf16 matmuls are many times as fast as fp32's


class Segments:
    """The lengths of one batch's segments, and what the kernels need to know of them in every layer."""

    def __init__(self, queries: list[int], keys: list[int], device: torch.device) -> None:
        self.queries, self.keys, self.device = queries, keys, device
        self.longest = max(queries), max(keys)
        self.dense = queries == keys and min(keys) == max(keys) > 1  # cuDNN refuses a single token, as a filler is
        """Whether they are a plain batch of equally long sequences."""
        self.bounds = to_device(np.array([[0, *accumulate(queries)], [0, *accumulate(keys)]], np.int32), device)
        self._masks: dict[int | None, Tensor] = {}
        self._tiles: dict[tuple[int, int], Tensor] = {}

    def split(self, q: Tensor, k: Tensor, v: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Each segment's queries, keys and values."""
        return zip(q.split(self.queries), k.split(self.keys), v.split(self.keys), strict=True)

    def tiles(self, size: int, group: int) -> Tensor:
        """The Triton kernel's tiles, as [tiles, 5]: first query, queries, first key, keys, and start in the segment.

        The tiles cover `group` rows for each query or, if that is 0, the keys. In a segment, the costliest come first.
        """
        if (size, group) not in self._tiles:
            queries, keys = np.array(self.queries), np.array(self.keys)
            counts = -(-(queries * group if group else keys) // size)
            segments = np.stack([queries.cumsum() - queries, queries, keys.cumsum() - keys, keys], 1).repeat(counts, 0)
            starts = (np.arange(counts.sum()) - (counts.cumsum() - counts).repeat(counts)) * size
            table = np.column_stack([segments, starts])[:: -1 if group else 1]
            self._tiles[size, group] = to_device(table.astype(np.int32), self.device)
        return self._tiles[size, group]

    def mask(self, window: int | None, dtype: torch.dtype) -> Tensor:
        """The additive causal mask for SDPA. Every tile's mask is its bottom right corner."""
        if window not in self._masks:
            queries, keys = min(QUERY_TILE, self.longest[0]), self.longest[1]
            positions = torch.arange(keys, device=self.device)
            distance = positions[-queries:, None] - positions
            hidden = (distance < 0) | (distance >= (window or keys))
            self._masks[window] = torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -torch.inf)
        return self._masks[window]


def attention(
    q: Tensor, k: Tensor, v: Tensor, segments: Segments, window: int | None, sinks: Tensor | None = None
) -> Tensor:
    """Attention by the first enabled kernel that takes this batch, or else by SDPA for each segment.

    q and the result are [queries, heads, head_dim]; k and v are [keys, kv_heads, head_dim].
    """
    plain = sinks is None
    if enabled("cudnn") and plain and segments.dense and segments.longest[1] <= (window or segments.longest[1]):
        return _cudnn(q, k, v, len(segments.keys))
    for kernel, package in FLASH_PACKAGES.items():
        if enabled(kernel) and plain:
            return _flash_package(package, q, k, v, segments, window)
    if enabled("triton"):
        from drivetrain.kernels.gpu.attention import VarlenAttention

        return VarlenAttention.apply(q, k, v, segments.tiles, window, sinks)
    if enabled("flash"):
        return _flash(q, k, v, segments, window) if plain else _FlashWithSinks.apply(q, k, v, sinks, segments, window)
    if enabled("cpp_attention") and segments.longest[1] <= cpp.MOST_KEYS:
        return cpp.attend(q, k, v, segments.bounds, segments.longest[1], window, sinks)
    each = segments.split(q, k, v)
    if not plain:
        return torch.cat([explicit_attention(*segment, window=window, sinks=sinks) for segment in each])
    return torch.cat([out for segment in each for out in _segment(*segment, segments, window)])


def explicit_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    window: int | None,
    cap: float | None = None,
    sinks: Tensor | None = None,
    causal: bool = True,
    kept: Callable[[slice, slice], Tensor] | None = None,
) -> Tensor:
    """One segment's attention from its scores, with any soft cap and sinks.

    `kept` gives dropout's factors for some queries and keys. A long segment's scores are made a tile at a time, and
    again in the backward pass.
    """
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1).transpose(0, 1) for x in (k, v))
    positions, before = torch.arange(k.shape[1], device=q.device), k.shape[1] - len(q)

    def tile(start: int, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> Tensor:
        first, end = before + start, before + start + len(q)
        own, seen = (
            positions[first:end, None],
            slice(max(0, first + 1 - window) if window else 0, end if causal else None),
        )
        scores = q.transpose(0, 1) @ k[:, seen].mT * q.shape[2] ** -0.5  # [heads, queries, keys]
        if cap:
            scores = (scores / cap).tanh() * cap
        if causal:
            scores = scores.masked_fill(positions[seen] > own, -torch.inf)
        if window:
            scores = scores.masked_fill(positions[seen] <= own - window, -torch.inf)
        if sinks is None:
            weights = F.softmax(scores, -1, dtype=torch.float32)
        else:
            scores = torch.cat([scores, sinks.to(scores.dtype).view(-1, 1, 1).expand(-1, len(q), 1)], -1)
            weights = F.softmax(scores, -1, dtype=torch.float32)[..., :-1]
        if kept:
            weights = weights * kept(slice(start, start + len(q)), seen)
        return (weights.to(q.dtype) @ v[:, seen]).transpose(0, 1)

    run: Callable[..., Tensor] = tile
    if torch.is_grad_enabled() and k.shape[1] > QUERY_TILE:
        run = partial(checkpoint, tile, use_reentrant=False, preserve_rng_state=False)
    return torch.cat([run(at * QUERY_TILE, own, k, v, sinks) for at, own in enumerate(q.split(QUERY_TILE))])


def _cudnn(q: Tensor, k: Tensor, v: Tensor, sequences: int) -> Tensor:
    """cuDNN's attention. It plans anew for each shape, so it suits only a run whose sequences all have one length."""
    q, k, v = (x.unflatten(0, (sequences, -1)).transpose(1, 2) for x in (q, k, v))
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True).transpose(1, 2).flatten(0, 1)


def _flash(q: Tensor, k: Tensor, v: Tensor, segments: Segments, window: int | None) -> Tensor:
    """torch's FlashAttention 2. This is the operator behind `varlen_attn`, whose 2.11 release lacks grouped heads."""
    layout = *segments.bounds.unbind(), *segments.longest
    return torch.ops.aten._flash_attention_forward(q, k, v, *layout, 0.0, True, False, **_flash_window(window))[0]


def _flash_window(window: int | None) -> dict[str, int]:
    return {} if window is None else {"window_size_left": window - 1, "window_size_right": 0}


class _FlashWithSinks(torch.autograd.Function):
    """torch's FlashAttention 2, with sinks. Its log-sum-exps are [heads, tokens]."""

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor, segments: Segments, window: int | None
    ) -> Tensor:
        ctx.layout, ctx.sides = (*segments.bounds.unbind(), *segments.longest, 0.0, True), _flash_window(window)
        out, logsumexp, *state, _ = torch.ops.aten._flash_attention_forward(q, k, v, *ctx.layout, False, **ctx.sides)
        ctx.save_for_backward(q, k, v, out, add_sinks(out, logsumexp.T, sinks).T.contiguous(), sinks, *state)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, logsumexp, sinks, *state = ctx.saved_tensors
        kernel = torch.ops.aten._flash_attention_backward
        grads = kernel(grad.contiguous(), q, k, v, out, logsumexp, *ctx.layout, *state, **ctx.sides)
        return *grads, sinks_gradient(grad, out, logsumexp.T, sinks), None, None


def _flash_package(package: str, q: Tensor, k: Tensor, v: Tensor, segments: Segments, window: int | None) -> Tensor:
    """FlashAttention 3 or 4, from its own package."""
    out = importlib.import_module(package).flash_attn_varlen_func(
        q,
        k,
        v,
        cu_seqlens_q=segments.bounds[0],
        cu_seqlens_k=segments.bounds[1],
        max_seqlen_q=segments.longest[0],
        max_seqlen_k=segments.longest[1],
        causal=True,
        **({} if window is None else {"window_size": (window - 1, 0)}),
    )
    return out[0] if isinstance(out, tuple) else out  # FlashAttention 4 also gives the logsumexp


def _segment(q: Tensor, k: Tensor, v: Tensor, segments: Segments, window: int | None) -> Iterator[Tensor]:
    """One segment's attention by SDPA, in tiles of queries if it needs an explicit mask."""
    if len(q) == len(k) <= (window or len(k)):
        yield _sdpa(q, k, v, None)
        return
    end = len(k) - len(q)
    for tile in q.split(QUERY_TILE):
        start = max(0, end + 1 - window) if window else 0
        end += len(tile)
        keys, values = (k, v) if end - start == len(k) else (k[start:end], v[start:end])
        yield _sdpa(tile, keys, values, segments.mask(window, q.dtype)[-len(tile) :, -len(keys) :])


def widens_backward(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether SDPA's backward pass runs on fp32 copies of a segment's tensors."""
    return device.type == "cpu" and dtype == torch.bfloat16 and not _HAS_AMX


def _sdpa(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
    q, k, v = (x.unsqueeze(0).transpose(1, 2) for x in (q, k, v))
    if not q.is_cpu:  # CUDA's fp32 kernel has no grouped heads, and needs an aligned mask
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
        mask = None if mask is None else mask.clone(memory_format=torch.contiguous_format)
    if widens_backward(q.device, q.dtype) and torch.is_grad_enabled():
        out = _Fp32Backward.apply(q, k, v, mask)
    else:
        out = F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, enable_gqa=q.is_cpu)
    return out.transpose(1, 2).squeeze(0)


class _Fp32Backward(torch.autograd.Function):
    """CPU flash attention that saves bf16 tensors, and runs its backward in fp32: two to three times as fast."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
        kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
        out, normalizer = kernel(q, k, v, 0.0, mask is None, attn_mask=mask)
        ctx.save_for_backward(q, k, v, out, normalizer, mask)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        *tensors, mask = (None if tensor is None else tensor.float() for tensor in (grad, *ctx.saved_tensors))
        kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
        return *(wide.to(grad.dtype) for wide in kernel(*tensors, 0.0, mask is None, attn_mask=mask)), None
