"""The KV cache for SDPA and the C++ kernel, in which a prompt is stored once for all of its samples."""

import math
import mmap
from functools import partial
from itertools import count

import numpy as np
import torch
from torch import Tensor

from drivetrain.config.sections import SamplingConfig
from drivetrain.generation.inference_model import InferenceModel
from drivetrain.generation.prefill import Paused, Prefilled
from drivetrain.generation.recurrent_states import RecurrentStates
from drivetrain.kernels.cpu.attention import decode
from drivetrain.kernels.dispatch import enabled
from drivetrain.kernels.sinks import add_sinks
from drivetrain.model.attention import NO_EXTRAS, AttentionExtras, AttentionFn

_MASKED = -1e30  # finite, because a sliding window can hide a whole prompt


class SharedPrefixCache:
    """A KV cache with one tensor for prompts and one for replies, whose used slots are always the first."""

    ahead = 0  # on a CPU, a step for a reply that has ended would only cost time

    def __init__(
        self, model: InferenceModel, settings: SamplingConfig, slots: int, prompt_len: int, reply_len: int, common: int
    ) -> None:
        """With `common` first tokens, those are the one stored prompt, and the rest of each goes before its reply."""
        self.model, self.settings, self.slots, self.common = model, settings, slots, common
        self.prompt_entries = _zeros(model, 1, common) if common else _zeros(model, slots, prompt_len)
        self.reply_entries = _zeros(model, slots, reply_len + (prompt_len - common if common else 0))
        self.prompts: list[tuple[int, int]] = []  # the request and the length of each stored prompt
        self.requests: list[int] = []  # by slot
        self.lengths: list[int] = []  # by slot, without the stored prompt
        self.tokens: list[int] = []  # by slot, the latest
        self.shifts: list[int] = []  # by slot, from a token's index to its position
        self.states = RecurrentStates(model, slots)
        self._joining: list[Prefilled] = []

    def has_room(self, prompt: Prefilled, limit: int) -> bool:
        return True

    def add(self, prompt: Prefilled, limit: int) -> None:
        self._joining.append(prompt)

    def step(self, draws: np.ndarray) -> Tensor:
        hidden = [self._advance()] if self.tokens else []
        for prompt in self._joining:
            self._store(prompt)
            hidden.append(prompt.hidden)
        chosen = self.model.sample_tokens(torch.cat(hidden), self.model.place_draws(draws), self.settings)
        self.tokens, self._joining = chosen[0].long().tolist(), []
        return chosen

    def take(self, slot: int, length: int) -> Paused:
        index, shared = next(
            (at, size) for at, (owner, size) in enumerate(self.prompts) if owner == self.requests[slot]
        )
        parts = self.prompt_entries[:, :, index, :, :shared], self.reply_entries[:, :, slot, :, : length - shared]
        return Paused(torch.cat([part.transpose(2, 3) for part in parts], 2), self.states.copy(slot))

    def remove(self, slot: int) -> None:
        request = self.requests[slot]
        _move_last(self.reply_entries, slot, len(self.lengths) - 1, self.lengths[-1])
        self.states.move(slot, len(self.lengths) - 1)
        for values in (self.requests, self.lengths, self.tokens, self.shifts):
            values[slot] = values[-1]
            values.pop()
        if request not in self.requests:
            index = [stored for stored, _ in self.prompts].index(request)
            _move_last(self.prompt_entries, index, len(self.prompts) - 1, self.prompts[-1][1])
            self.prompts[index] = self.prompts[-1]
            self.prompts.pop()

    def _store(self, prompt: Prefilled) -> None:
        """Gives a new reply the next slot, and stores its prompt unless another sample has."""
        request, shared = (0, self.common) if self.common else (prompt.request, len(prompt.rows) - prompt.own)
        if request not in self.requests:
            self.prompt_entries[:, :, len(self.prompts), :, :shared] = prompt.entries(slice(shared)).transpose(2, 3)
            self.prompts.append((request, shared))
        own = prompt.entries(slice(shared, None)).transpose(2, 3)
        self.reply_entries[:, :, len(self.requests), :, : own.shape[3]] = own
        self.states.store(len(self.requests), prompt.states)
        self.requests.append(request)
        self.lengths.append(own.shape[3])
        self.shifts.append(prompt.shift)

    def _advance(self) -> Tensor:
        """The hidden states after each slot's latest token."""
        places = {request: index for index, (request, _) in enumerate(self.prompts)}
        owners = [places[request] for request in self.requests]
        columns = [owners, [self.prompts[owner][1] for owner in owners], self.lengths, self.tokens, self.shifts]
        table = torch.tensor(columns, device=self.model.device)
        fused = enabled("cpp_decode") and self.model.fuses_attention
        attend = partial(self._fused, table) if fused else self._blended(*table[:3])
        self.lengths = [length + 1 for length in self.lengths]
        return self.model(table[3], table[1] + table[2] + table[4], attend, recur=self.states)

    def _fused(
        self, table: Tensor, layer: int, q: Tensor, k: Tensor, v: Tensor, extras: AttentionExtras = NO_EXTRAS
    ) -> Tensor:
        """Attention by the C++ kernel."""
        at, window = self.model.places[layer], self.model.spec.sliding_windows[layer]
        return decode(q, k, v, table, self.prompt_entries[at], self.reply_entries[at], window)

    def _blended(self, owner: Tensor, prompt_length: Tensor, length: Tensor) -> AttentionFn:
        """Attention by SDPA: over the prompt and over the reply separately, merged by their log-sum-exps."""
        spec, device = self.model.spec, self.model.device
        # Against the prompts, queries are laid out as [prompt, lane], with a lane for each of a prompt's replies.
        counters = {request: count() for request, _ in self.prompts}
        lanes = [next(counters[request]) for request in self.requests]
        lane, slot = torch.tensor(lanes, device=device), torch.arange(len(lanes), device=device)
        grid = slot.new_zeros(len(self.prompts), max(lanes) + 1).index_put_((owner, lane), slot)
        prompt_span, reply_span = max(size for _, size in self.prompts), max(self.lengths) + 1
        group, masks = self.model.heads // self.model.entry[1], {}
        for window in set(spec.sliding_windows):
            over_prompt = _mask(prompt_length + length, prompt_length, prompt_span, window, self.model.dtype)
            over_reply = _mask(length, length + 1, reply_span, window, self.model.dtype)
            masks[window] = over_prompt[grid].repeat_interleave(group, 1).unsqueeze(1), over_reply[:, None, None]

        # A step is mostly the overhead of small operators, so all that the layers have in common is worked out here.
        parts, heads, width = self.model.entry
        head = torch.arange(heads, device=device)
        written = ((slot[:, None] * heads + head) * self.reply_entries.shape[4] + length[:, None]).flatten()
        to_lanes = (grid[:, None] * heads + head[:, None]).flatten()  # by prompt, head and lane
        from_lanes = ((owner[:, None] * heads + head) * grid.shape[1] + lane[:, None]).flatten()
        rows = self.reply_entries.flatten(2, 4).flatten(0, 1).unbind()
        replies = self.reply_entries[:, :, : len(lanes), :, :reply_span].flatten(0, 1).unbind()
        prompts = self.prompt_entries[:, :, : len(grid), :, :prompt_span].flatten(0, 1).unbind()

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor, extras: AttentionExtras = NO_EXTRAS) -> Tensor:
            # A group's heads act as several queries of one key-value head, which is then read once.
            q, at = q.reshape(-1, group, width), parts * self.model.places[layer]
            last = at + parts - 1  # where the values are
            prompt_mask, reply_mask = masks[spec.sliding_windows[layer]]
            rows[at].index_copy_(0, written, k.reshape(-1, width))
            if parts > 1:
                rows[last].index_copy_(0, written, v.reshape(-1, width))
            own, own_weight = _attend(q.view(-1, heads, group, width), replies[at], replies[last], reply_mask)
            in_lanes = q.index_select(0, to_lanes).view(len(grid), heads, -1, width)
            shared, weight = _attend(in_lanes, prompts[at], prompts[last], prompt_mask)
            shared = shared.reshape(-1, group, width).index_select(0, from_lanes).view(own.shape)
            weight = weight.reshape(-1, group).index_select(0, from_lanes).view(own_weight.shape)
            out = own.lerp(shared, (weight - own_weight).sigmoid_().to(q.dtype).unsqueeze(-1)).flatten(1, 2)
            if extras.sinks is not None:
                add_sinks(out, torch.logaddexp(weight, own_weight).flatten(1), extras.sinks)
            return out

        return attend


def _zeros(model: InferenceModel, slots: int, tokens: int) -> Tensor:
    """A cache's tensor. It is zeros, because a masked value still meets a weight of zero, and so must not be NaN."""
    size = (len(model.places), model.entry[0], slots, model.entry[1], tokens, model.entry[2])
    if model.device.type != "cpu" or not model.places:
        return torch.zeros(size, dtype=model.dtype, device=model.device)
    pages = mmap.mmap(-1, math.prod(size) * model.dtype.itemsize, access=mmap.ACCESS_COPY)  # no memory until written
    return torch.frombuffer(pages, dtype=model.dtype).view(size)


def _move_last(entries: Tensor, slot: int, last: int, length: int) -> None:
    """Moves the last slot's entries into one that has been freed."""
    if slot != last:
        entries[:, :, slot, :, :length] = entries[:, :, last, :, :length]


def _mask(query: Tensor, keys: Tensor, span: int, window: int | None, dtype: torch.dtype) -> Tensor:
    """An additive mask, [slots, span]: a query sees the first so many keys, as far back as the window goes."""
    positions = torch.arange(span, device=query.device)
    masked = positions >= keys[:, None]
    if window:
        masked |= positions <= query[:, None] - window
    return masked.to(dtype) * _MASKED


def _attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """Attention, and the logarithm of its softmax's denominator."""
    if q.is_cpu:
        return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, attn_mask=mask)
    scores = (q @ k.mT).float() * q.shape[-1] ** -0.5 + mask
    return scores.softmax(-1).to(q.dtype) @ v, scores.logsumexp(-1)
