"""A small test case for each fast kernel, at a model's own sizes and at odd lengths.

A case calls the operation that the kernel serves, and gives its results and gradients. It is run twice: with the kernel
enabled, and with none in fp32.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from drivetrain.config.sections import SamplingConfig
from drivetrain.kernels import elementwise
from drivetrain.kernels.attention import VARLEN, Segments, attention
from drivetrain.kernels.cpu.attention import decode
from drivetrain.kernels.delta_rule import Chunks, delta_rule
from drivetrain.kernels.dispatch import enabled
from drivetrain.kernels.paged_attention import PAGE, Pages, paged_attention
from drivetrain.kernels.permute import Permutation
from drivetrain.kernels.sampling import sample
from drivetrain.kernels.softmax import logsumexp


@dataclass(frozen=True)
class KernelSizes:
    """The dimensions of a model at which a kernel is checked."""

    hidden_size: int
    heads: int
    kv_heads: int
    head_dim: int
    vocab_size: int
    windowed: bool
    top_k: int  # experts per token, or 0
    qk_norm: bool = False
    sinks: bool = False
    deltanet: tuple[int, int, int] | None = None  # its heads, and the widths of their keys and values

    @property
    def windows(self) -> tuple[int | None, ...]:
        return (None, 21) if self.windowed else (None,)


class SeededInputs:
    """Seeded random tensors. They hold the same values in `dtype` as in the precision that is checked."""

    def __init__(self, device: torch.device, checked: torch.dtype, dtype: torch.dtype) -> None:
        self.device, self._checked, self._dtype = device, checked, dtype
        self.generator = torch.Generator().manual_seed(0)

    def normal(self, *size: int, std: float = 1) -> Tensor:
        values = torch.randn(size, generator=self.generator, dtype=torch.float32, device="cpu") * std
        return values.to(self._checked).to(self.device, self._dtype)

    def both_passes(self, operation: Callable[..., Tensor], *tensors: Tensor) -> list[Tensor]:
        """An operation's output, and its inputs' gradients under a random upstream gradient."""
        out = operation(*(tensor.requires_grad_() for tensor in tensors))
        return [out.detach(), *torch.autograd.grad(out, tensors, self.normal(*out.shape))]


def _norm(sizes: KernelSizes, inputs: SeededInputs) -> list[Tensor]:
    x, weight = inputs.normal(67, sizes.hidden_size), inputs.normal(sizes.hidden_size)
    return inputs.both_passes(partial(elementwise.rms_norm, eps=1e-5), x, weight)


def _rotate(sizes: KernelSizes, inputs: SeededInputs) -> list[Tensor]:
    cos, sin = inputs.normal(2, 7, 1, sizes.head_dim // 2)
    rotate = partial(elementwise.rotate, cos=cos.repeat(1, 1, 2), sin=sin)
    return inputs.both_passes(rotate, inputs.normal(7, sizes.heads, sizes.head_dim))


def _heads(sizes: KernelSizes, inputs: SeededInputs) -> list[Tensor]:
    cos, sin = inputs.normal(2, 11, 1, sizes.head_dim // 2)

    def split(qkv: Tensor, *weights: Tensor) -> Tensor:
        norms = (weights[0], weights[1]) if weights else None
        return torch.cat(elementwise.split_heads(qkv, sizes.kv_heads, cos.repeat(1, 1, 2), sin, norms, 1e-5), 1)

    weights = [inputs.normal(sizes.head_dim) for _ in range(2 * sizes.qk_norm)]
    return inputs.both_passes(split, inputs.normal(11, sizes.heads + 2 * sizes.kv_heads, sizes.head_dim), *weights)


def _gelu(sizes: KernelSizes, inputs: SeededInputs) -> list[Tensor]:
    return [elementwise.gelu_tanh(inputs.normal(7, sizes.hidden_size + 3, std=3))]


def _swiglu(sizes: KernelSizes, inputs: SeededInputs) -> list[Tensor]:
    return inputs.both_passes(elementwise.swiglu, inputs.normal(7, 2 * (sizes.hidden_size + 3)))


def _accumulate(sizes: KernelSizes, inputs: SeededInputs) -> list[Tensor]:
    size = 7, sizes.hidden_size + 3
    return [elementwise.accumulate(inputs.normal(*size).float(), inputs.normal(*size))]


def _softmax(sizes: KernelSizes, inputs: SeededInputs) -> list[Tensor]:
    logits = inputs.normal(3, sizes.vocab_size, std=2)
    return [logsumexp(logits).exp(), logsumexp(logits, overwrite=True).exp(), logits]


def _permute(sizes: KernelSizes, inputs: SeededInputs) -> list[Tensor]:
    experts, tokens = 2 * sizes.top_k + 1, 7
    chosen = torch.rand(tokens, experts, generator=inputs.generator).topk(sizes.top_k).indices
    permutation = Permutation(chosen.to(inputs.device), experts)
    rows = inputs.normal(tokens * sizes.top_k, sizes.hidden_size)
    weights = inputs.normal(tokens, sizes.top_k).float()
    there = inputs.both_passes(permutation.permute, inputs.normal(tokens, sizes.hidden_size))
    return there + inputs.both_passes(permutation.unpermute, rows, weights)


def _attention(queries: list[int], keys: list[int], sizes: KernelSizes, inputs: SeededInputs) -> list[Tensor]:
    results, segments = [], Segments(queries, keys, inputs.device)

    def attend(window: int | None, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None = None) -> Tensor:
        return attention(q, k, v, segments, window, sinks)

    for window in sizes.windows:
        q = inputs.normal(sum(queries), sizes.heads, sizes.head_dim)
        k, v = (inputs.normal(sum(keys), sizes.kv_heads, sizes.head_dim) for _ in range(2))
        results += inputs.both_passes(partial(attend, window), q, k, v, *[inputs.normal(sizes.heads)][: sizes.sinks])
    return results


def _delta_rule(sizes: KernelSizes, inputs: SeededInputs) -> list[Tensor]:
    """A case whose states start from others and decay slowly, with the gradient that comes through their ends."""
    heads, keys, values = sizes.deltanet or (2, 16, 16)
    chunks = Chunks([150, 64, 1], inputs.device)

    def rule(q: Tensor, k: Tensor, v: Tensor, forget: Tensor, write: Tensor, start: Tensor) -> Tensor:
        out, state = delta_rule(q, k, v, -0.02 * forget.float().sigmoid(), write.sigmoid(), start.float(), chunks)
        return torch.cat([out.flatten(), state.flatten().to(out.dtype) / keys**0.5])

    tokens = [inputs.normal(215, heads, *width) for width in ([keys], [keys], [values], [], [])]
    return inputs.both_passes(rule, *tokens, inputs.normal(3, heads, keys, values))


def _sampler(sizes: KernelSizes, inputs: SeededInputs) -> list[Tensor]:
    results: list[Tensor] = []
    draws = torch.tensor([0.13, 0.58, 0.99], dtype=torch.float64, device=inputs.device)
    for settings in (SamplingConfig(temperature=1.3), SamplingConfig(temperature=1.7, top_k=11, top_p=0.8)):
        tokens, logprobs = sample(inputs.normal(3, sizes.vocab_size, std=4), draws, settings)
        results += [tokens, logprobs.exp()]
    return results


def _new_tokens(sizes: KernelSizes, inputs: SeededInputs, replies: int) -> list[Tensor]:
    return [inputs.normal(replies, heads, sizes.head_dim) for heads in (sizes.heads, sizes.kv_heads, sizes.kv_heads)]


def _paged_attention(sizes: KernelSizes, inputs: SeededInputs) -> list[Tensor]:
    """A case with two samples of one prompt, and a reply without one. A wide table makes the kernel split the keys."""
    table = torch.zeros(3, 40, dtype=torch.int32)
    table[:, :7] = torch.tensor([[4, 1, 9, 2, 7, 11, 5], [3, 0, 0, 0, 0, 0, 0], [4, 1, 9, 8, 6, 0, 0]])
    columns = torch.tensor([[2, 0, 1], [37, 37, 0], [37, 99, 0]], device=inputs.device)
    results = []
    for window in sizes.windows:
        for width in (7, 40):
            cache = inputs.normal(2, 12 * PAGE, sizes.kv_heads, sizes.head_dim)
            pages = Pages(table[:, :width].contiguous().to(inputs.device), *columns)
            q, k, v = _new_tokens(sizes, inputs, 3)
            results += [paged_attention(q, k, v, cache, pages, window), cache]
    return results


def _shared_attention(sizes: KernelSizes, inputs: SeededInputs) -> list[Tensor]:
    """A case for decoding on a CPU. Its reference is plain attention over each reply's prompt and own entries."""
    table, results = torch.tensor([[1, 0, 1], [37, 5, 37], [0, 9, 18]]), []
    for window in sizes.windows:
        prompts, replies = (inputs.normal(2, 3, sizes.kv_heads, room, sizes.head_dim) for room in (40, 20))
        q, k, v = _new_tokens(sizes, inputs, 3)
        if enabled("cpp_decode"):
            results += [decode(q, k, v, table, prompts, replies, window), replies]
            continue
        seen = []
        for slot, (owner, shared, own) in enumerate(table.T.tolist()):
            replies[0, slot, :, own], replies[1, slot, :, own] = k[slot], v[slot]
            seen += [prompts[:, owner, :, :shared], replies[:, slot, :, : own + 1]]
        keys, values = torch.cat(seen, 2).transpose(1, 2)
        segments = Segments([1, 1, 1], (table[1] + table[2] + 1).tolist(), inputs.device)
        results += [attention(q, keys, values, segments, window), replies]
    return results


CASES: dict[str, Callable[[KernelSizes, SeededInputs], list[Tensor]]] = {
    "cpp_norm": _norm,
    "cpp_rotate": _rotate,
    "cpp_swiglu": _swiglu,
    "cpp_gelu": _gelu,
    "cpp_accumulate": _accumulate,
    "cpp_softmax": _softmax,
    "cpp_attention": partial(_attention, [45, 1, 19], [45, 8, 64]),
    "cpp_decode": _shared_attention,
    "triton_heads": _heads,
    "triton_swiglu": _swiglu,
    "triton_softmax": _softmax,
    "triton_permute": _permute,
    "triton_sampler": _sampler,
    "triton_paged_attention": _paged_attention,
    "fla": _delta_rule,
    "cudnn": partial(_attention, [200] * 3, [200] * 3),
    **dict.fromkeys(VARLEN, partial(_attention, [301, 1, 77, 130], [301, 8, 378, 130])),
}
