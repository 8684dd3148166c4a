"""The KV cache for a GPU. A prompt's pages serve all of its samples, and a whole step replays as one CUDA graph."""

from collections import Counter
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from drivetrain.config.sections import SamplingConfig
from drivetrain.data.packing import to_device
from drivetrain.generation.inference_model import InferenceModel
from drivetrain.generation.prefill import Paused, Prefilled
from drivetrain.kernels.gpu.graphs import Graphs
from drivetrain.kernels.paged_attention import PAGE, Pages, paged_attention
from drivetrain.model.attention import NO_EXTRAS, AttentionExtras


@dataclass
class _Running:
    """A reply in progress, with its pages."""

    request: int
    slot: int  # its row of the page table, which it keeps to its end
    pages: list[int]  # its own
    shared: int  # the tokens in its prompt's pages
    position: int  # of the token that the next step takes
    given: int  # that token, or -1 once it is one that the device has drawn
    shift: int  # from `position` to that of rope


class PagedCache:
    """A paged KV cache. A reply gets all the pages that it may need as it starts, so none is ever evicted.

    Its first step takes the prompt's last token again, and later steps take their tokens from the device. So every
    token is drawn inside the graph, and the host can queue a step before it has read the one before.
    """

    ahead = 1

    def __init__(
        self, model: InferenceModel, settings: SamplingConfig, slots: int, sizes: list[tuple[int, int]], room: int
    ) -> None:
        """`sizes` has each request's prompt length and reply limit. It takes `room` tokens, or what one reply needs."""
        self.model, self.settings, self.slots = model, settings, slots
        prompts, replies = [_pages(prompt - 1) for prompt, _ in sizes], [_pages(limit) for _, limit in sizes]
        widest = max(prompt + reply for prompt, reply in zip(prompts, replies, strict=True))
        wanted = sum(sorted(prompts)[-slots:]) + slots * max(replies)
        pages = max(min(wanted, room // PAGE), widest)
        # Page 0 and slot 0 are for the rows that fill a step up to a graph's size.
        size = (len(model.places), 2, (1 + pages) * PAGE, *model.entry[1:])
        self.entries = torch.empty(size, dtype=model.dtype, device=model.device)
        self.table = torch.zeros(1 + slots, widest, dtype=torch.int32, device=model.device)
        self.latest = torch.zeros(1 + slots, dtype=torch.int64, device=model.device)  # each slot's last token
        self._free_pages, self._free_slots = list(range(1, 1 + pages)), list(range(1, 1 + slots))
        self._prompts: dict[int, list[int]] = {}  # the pages of each request that has replies here
        self._users = Counter[int]()
        self._running: list[_Running] = []
        self._new_rows: dict[int, list[int]] = {}  # of the table, by slot
        self._graphs = Graphs() if model.uses_graphs else None

    def has_room(self, prompt: Prefilled, limit: int) -> bool:
        shared = 0 if prompt.request in self._prompts else _pages(len(prompt.rows) - prompt.own - 1)
        return shared + _pages(limit) <= len(self._free_pages)

    def add(self, prompt: Prefilled, limit: int) -> None:
        position = len(prompt.rows) - 1
        shared = position - prompt.own
        if prompt.request not in self._prompts:
            self._prompts[prompt.request] = pages = self._take(_pages(shared))
            self.entries.index_copy_(2, self._rows(pages, shared), prompt.entries(slice(shared)))
        self._users[prompt.request] += 1
        slot, pages = self._free_slots.pop(), self._take(_pages(limit))
        if prompt.own:
            self.entries.index_copy_(2, self._rows(pages, prompt.own), prompt.entries(slice(shared, position)))
        reply = _Running(prompt.request, slot, pages, shared, position, prompt.last, prompt.shift)
        self._new_rows[reply.slot] = self._prompts[prompt.request] + reply.pages
        self._running.append(reply)

    def take(self, index: int, length: int) -> Paused:
        reply = self._running[index]
        rows = self._rows(self._prompts[reply.request], reply.shared), self._rows(reply.pages, length - reply.shared)
        return Paused(self.entries.index_select(2, torch.cat(rows)), {})

    def remove(self, index: int) -> None:
        """Frees a reply's pages. A queued step may still write to them, but does so before their next owner."""
        reply, self._running[index] = self._running[index], self._running[-1]
        self._running.pop()
        self._free_slots.append(reply.slot)
        self._free_pages += reply.pages
        self._users[reply.request] -= 1
        if not self._users[reply.request]:
            self._free_pages += self._prompts.pop(reply.request)

    def step(self, draws: np.ndarray) -> Tensor:
        self._write_table()
        count = size = len(self._running)
        if self._graphs:  # there are graphs for a few sizes
            size = min(self.slots, next(16 * 4**power for power in range(16) if 16 * 4**power >= count))
        columns = np.zeros((6, size), np.int64)
        columns[:5, :count] = np.array([(r.slot, r.shared, r.position, r.given, r.shift) for r in self._running]).T
        columns[5, :count] = draws.view(np.int64)
        inputs = to_device(columns, self.model.device)
        chosen = (self._graphs.run(self._forward, inputs) if self._graphs else self._forward(inputs))[:, :count]
        self.latest.index_copy_(0, inputs[0, :count], chosen[0].long())
        for reply in self._running:
            reply.position, reply.given = reply.position + 1, -1
        return chosen

    def _forward(self, inputs: Tensor) -> Tensor:
        """One decoding step with its sampling, which is what a graph captures."""
        slots, shared, positions, given, shifts, draws = inputs
        tokens = given.where(given >= 0, self.latest[slots].clamp(min=0))  # the host has yet to see a failed draw
        pages, model = Pages(self.table, slots, shared, positions), self.model

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor, extras: AttentionExtras = NO_EXTRAS) -> Tensor:
            return paged_attention(q, k, v, self.entries[model.places[layer]], pages, model.spec.sliding_windows[layer])

        return model.sample_tokens(model(tokens, positions + shifts, attend), draws.view(torch.float64), self.settings)

    def _write_table(self) -> None:
        """Copies the new replies' rows of the page table to the device."""
        if self._new_rows:
            rows = np.zeros((len(self._new_rows), self.table.shape[1]), np.int32)
            for row, pages in zip(rows, self._new_rows.values(), strict=True):
                row[: len(pages)] = pages
            slots = np.array(list(self._new_rows), np.int64)
            self.table.index_copy_(0, to_device(slots, self.model.device), to_device(rows, self.model.device))
            self._new_rows = {}

    def _rows(self, pages: list[int], count: int) -> Tensor:
        """The first so many entries of these pages."""
        rows = np.array(pages, np.int64)[:, None] * PAGE + np.arange(PAGE)
        return to_device(rows.flatten()[:count], self.model.device)

    def _take(self, count: int) -> list[int]:
        return [self._free_pages.pop() for _ in range(count)]


def _pages(tokens: int) -> int:
    return -(-tokens // PAGE)
