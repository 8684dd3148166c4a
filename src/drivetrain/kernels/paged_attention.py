"""Paged attention: one decoding step over a paged KV cache."""

from typing import NamedTuple

import torch
from torch import Tensor

from drivetrain.kernels.dispatch import enabled

PAGE = 16  # tokens


class Pages(NamedTuple):
    """Where each reply of a step finds its keys and values. All but the table have an entry for each reply.

    A slot's row of the table has the pages that it shares with other samples of its prompt, and then its own. Its
    own entries start on a new page, so a shared page is never written to.
    """

    table: Tensor  # [slots, pages], in int32
    slots: Tensor
    shared: Tensor  # the tokens in its shared pages
    positions: Tensor  # of its new token


def paged_attention(q: Tensor, k: Tensor, v: Tensor, cache: Tensor, pages: Pages, window: int | None) -> Tensor:
    """Stores the new tokens' k and v, and attends. `cache` is [2, pages * PAGE, kv_heads, head_dim]."""
    if enabled("triton_paged_attention"):
        from drivetrain.kernels.gpu import paged_attention

        return paged_attention.attend(q, k, v, cache, *pages, window, PAGE)
    newest, shared = pages.positions.unsqueeze(1), pages.shared.unsqueeze(1)
    positions = torch.arange(int(newest.max()) + 1, device=q.device)
    seen = (positions <= newest) & (positions > newest - (window or len(positions)))
    places = positions.minimum(newest)
    places = places + (places >= shared) * (-shared % PAGE)
    rows = pages.table[pages.slots].gather(1, places // PAGE) * PAGE + places % PAGE  # [replies, positions]
    cache[0, rows[:, -1]], cache[1, rows[:, -1]] = k, v
    keys, values = cache[:, rows].transpose(2, 3)
    grouped = q.unflatten(1, (k.shape[1], -1))
    return torch.nn.functional.scaled_dot_product_attention(grouped, keys, values, seen[:, None, None]).flatten(1, 2)
