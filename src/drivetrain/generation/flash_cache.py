"""The KV cache for flash attention, whose shapes are fixed so that a step replays as a CUDA graph."""

import numpy as np
import torch
from torch import Tensor

from drivetrain.data.packing import to_device
from drivetrain.generation.prefill import Prefilled
from drivetrain.generation.view import View
from drivetrain.model.attention import varlen


class FlashCache:
    """Each slot holds a copy of its prompt, and then its reply. The kernel reads only the part in use."""

    def __init__(self, model: View, slots: int, capacity: int) -> None:
        self.model, self.slots, self.capacity = model, slots, capacity
        size = (len(model.places), 2, slots, capacity, model.kv_heads, model.shape.head_dim)
        self.entries = torch.zeros(size, dtype=model.dtype, device=model.device)
        self.lengths: list[int] = []
        self._graphs: dict[int, tuple[torch.cuda.CUDAGraph, Tensor, Tensor]] = {}

    def add(self, prompt: Prefilled) -> None:
        self.entries[:, :, len(self.lengths), : len(prompt.rows)] = prompt.entries()
        self.lengths.append(len(prompt.rows))

    def remove(self, slot: int) -> None:
        length = self.lengths.pop()
        if slot < len(self.lengths):
            self.entries[:, :, slot, :length] = self.entries[:, :, len(self.lengths), :length]
            self.lengths[slot] = length

    def advance(self, tokens: list[int]) -> Tensor:
        inputs = np.array([tokens, self.lengths], np.int64)
        self.lengths = [length + 1 for length in self.lengths]
        if not self.model.uses_graphs:
            return self._forward(to_device(inputs, self.model.device))
        # There are graphs for a few sizes. The spare rows write to the start of free slots, which does no harm.
        size = min(self.slots, next(16 * 4**power for power in range(16) if 16 * 4**power >= len(tokens)))
        padded = to_device(np.pad(inputs, ((0, 0), (0, size - len(tokens)))), self.model.device)
        if size not in self._graphs:
            self._graphs[size] = self._capture(padded)
        graph, graph_inputs, hidden = self._graphs[size]
        graph_inputs.copy_(padded)
        graph.replay()
        return hidden[: len(tokens)]

    def _forward(self, inputs: Tensor) -> Tensor:
        tokens, positions = inputs
        queries = torch.arange(len(tokens) + 1, dtype=torch.int32, device=tokens.device)
        keys = queries * self.capacity
        rows, lengths = keys[:-1] + positions, (positions + 1).int()

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            all_k, all_v = self.entries[self.model.places[layer]].flatten(1, 2)
            all_k.index_copy_(0, rows, k)
            all_v.index_copy_(0, rows, v)
            window = self.model.shape.windows[layer]
            return varlen(q, all_k, all_v, (queries, keys), (1, self.capacity), window, lengths)

        return self.model(tokens, positions, attend)

    def _capture(self, inputs: Tensor) -> tuple[torch.cuda.CUDAGraph, Tensor, Tensor]:
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            self._forward(inputs)  # kernels and workspaces are set up on first use
            graph.capture_begin()
            hidden = self._forward(inputs)
            graph.capture_end()
        torch.cuda.current_stream().wait_stream(stream)
        return graph, inputs, hidden
