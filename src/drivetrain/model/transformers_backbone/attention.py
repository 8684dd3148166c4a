"""Our packed attention, as a function that transformers' layers call.

transformers asks for a mask once in a forward pass, and hands it to each layer. Ours is no tensor: it carries the
batch's attention, so a layer that is recomputed finds it again, and a layer that would compute with it fails at once.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from drivetrain.kernels.dispatch import using
from drivetrain.model.attention import AttentionFn, PackedAttention
from drivetrain.model.spec import PACKED, ModelSpec

# These change nothing in what attention computes. The window is taken from the mask, as eager attention takes it.
_HARMLESS = {
    "position_ids", "use_cache", "cache", "sliding_window", "output_attentions", "output_hidden_states", "return_dict",
    "output_router_logits", "logits_to_keep",
}  # fmt: skip
_LONGEST_CHECKED = 2**20


class NotPackable(Exception):
    """A model asks of attention what ours does not do."""


class AttentionCall(NamedTuple):
    """What a layer has asked of attention."""

    sizes: tuple[int, int, int]  # heads, key-value heads, and their width
    window: int | None
    plain: bool  # it has no soft cap and no sinks


@dataclass
class AttentionPass:
    """The attention of one forward pass."""

    attend: AttentionFn
    spec: ModelSpec
    calls: list[AttentionCall] = field(default_factory=list)


@dataclass(frozen=True)
class _Mask:
    """What the layers of one kind get in the place of a mask."""

    owner: AttentionPass
    window: int | None

    def __getitem__(self, index: Any) -> "_Mask":
        """Gemma 4 cuts its masks to the positions whose logits are kept, which are all of them."""
        if not (isinstance(index, tuple) and all(part in (slice(None), slice(0, None)) for part in index)):
            raise NotPackable("it takes a part of its mask")
        return self


_current: ContextVar[AttentionPass] = ContextVar("attention")


@contextmanager
def attending(attend: AttentionFn, spec: ModelSpec) -> Iterator[AttentionPass]:
    """Within this, a model that is set to our attention uses this batch's."""
    token = _current.set(AttentionPass(attend, spec))
    try:
        yield _current.get()
    finally:
        _current.reset(token)


@functools.cache
def register() -> None:
    """Makes our attention known to transformers."""
    from transformers import AttentionInterface, AttentionMaskInterface

    AttentionInterface.register(PACKED, _attention)
    AttentionMaskInterface.register(PACKED, _mask)


def _mask(mask_function: Callable[..., Tensor], local_size: int | None = None, **_: Any) -> _Mask:
    owner = _current.get()
    assert owner.spec.transformers
    if not owner.spec.transformers.checked:
        _check_mask(mask_function, local_size, min(owner.spec.context_length, _LONGEST_CHECKED))
    return _Mask(owner, local_size)


class _OnHost(TorchFunctionMode):
    """Runs every operator on the host. There an index out of range raises, and on a GPU it would end the process."""

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        arguments, keywords = tree_map_only(Tensor, Tensor.cpu, (arguments, keywords or {}))
        return function(*arguments, **keywords)


def _check_mask(visible: Callable[..., Tensor], window: int | None, length: int) -> None:
    """Checks that a mask is causal within its window over the whole context, which no short probe could show."""
    queries = torch.arange(length)
    first, zero = (queries + 1 - (window or length)).clamp(min=0), torch.zeros_like(queries)
    for keys, expected in ((queries, True), (queries + 1, False), (first, True), (first - 1, False)):
        with _OnHost():  # some masks look each position up in a tensor as long as the batch
            seen = visible(zero, zero, queries, keys)
        if ((seen != expected) & (keys >= 0)).any():
            raise NotPackable("its mask is neither causal nor a sliding window")


def _attention(
    module: Any,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attention_mask: Any = None,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    dropout: float = 0,
    is_causal: bool | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """q, k and v are [1, heads, tokens, width], and the result is [1, tokens, heads, width]."""
    if unknown := [name for name, value in others.items() if value is not None and name not in _HARMLESS]:
        raise NotPackable(f"its attention takes {unknown[0]}")
    if not isinstance(attention_mask, _Mask) or dropout or is_causal is False:
        raise NotPackable("its attention has a mask of its own")
    owner, window, width = attention_mask.owner, attention_mask.window, v.shape[-1]
    q, k, v = (x.squeeze(0).transpose(0, 1) for x in (q, k, v))
    wanted = scaling or q.shape[-1] ** -0.5
    wide = max(q.shape[-1], width)  # our kernels take one width, as latent attention does not have
    q, k, v = (x.contiguous() if x.shape[-1] == wide else F.pad(x, (0, wide - x.shape[-1])) for x in (q, k, v))
    if abs(wanted * wide**0.5 - 1) > 1e-9:
        q = q * (wanted * wide**0.5)

    spec, sizes = owner.spec, (q.shape[1], k.shape[1], wide)
    owner.calls.append(AttentionCall(sizes, window, not softcap and s_aux is None))
    if not isinstance(owner.attend, PackedAttention):  # a KV cache has a place for each call
        out = owner.attend(len(owner.calls) - 1, q, k, v)
    elif sizes == (spec.attention.num_heads, spec.attention.num_kv_heads, spec.attention.head_dim):
        out = owner.attend.attend(q, k, v, window, softcap, s_aux)
    else:
        with using(()):  # the fast kernels were checked at the spec's sizes only
            out = owner.attend.attend(q, k, v, window, softcap, s_aux)
    return out[None, ..., :width].contiguous(), None
