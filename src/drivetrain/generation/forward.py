"""The two forward passes of generation: a pack of prompts, and one more token for each reply."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from drivetrain.data.example import Example, Sequence
from drivetrain.data.packing import pack, to_device
from drivetrain.generation.cache import KvCache
from drivetrain.model.attention import PackedAttention, has_varlen
from drivetrain.model.decoder import Decoder


@dataclass(frozen=True)
class Prefilled:
    """What all samples of a prompt start from."""

    pack_entries: Tensor  # the whole pack's keys and values: [layers, 2, tokens, kv_heads, head_dim]
    rows: Tensor  # this prompt's tokens among them
    hidden: Tensor  # [1, width], after its last token


def prefill(model: Decoder, prompts: list[list[int]]) -> list[Prefilled]:
    """Runs as a training batch whose only targets follow the prompts, so a common system prompt is computed once."""
    batch, shape = pack([Example((Sequence.completing(prompt, [0]),)) for prompt in prompts], model.device), model.shape
    attention = PackedAttention(batch.layout, shape, model.device, model.dtype)
    size = (shape.layers, 2, len(batch.tokens), shape.kv_heads, shape.head_dim)
    entries = torch.empty(size, dtype=model.dtype, device=model.device)

    def recording(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        entries[layer, 0], entries[layer, 1] = k, v
        return attention(layer, q, k, v)

    hidden, visible = model(batch.tokens, batch.positions, recording, batch.rows).split(1), batch.layout.visible()
    rows = [to_device(visible[leaf], model.device) for leaf in batch.layout.leaves]
    return [Prefilled(entries, *prompt) for prompt in zip(rows, hidden, strict=True)]


def uses_graphs(model: Decoder) -> bool:
    """A captured step cannot read a tensor's value, and experts do unless Hopper's grouped kernel runs them."""
    mixture, varlen = model.shape.mixture, has_varlen(model.shape, model.device, model.dtype)
    if not varlen or mixture is None:
        return varlen
    return torch.cuda.get_device_capability(model.device)[0] == 9 and not (model.shape.width % 8 or mixture.width % 8)


class DecodeStep:
    """On a GPU, launching a step's kernels takes longer than running them, so steps are replayed as CUDA graphs."""

    def __init__(self, model: Decoder, cache: KvCache) -> None:
        self.model, self.cache = model, cache
        self.graphed = uses_graphs(model)
        self._graphs: dict[int, tuple[torch.cuda.CUDAGraph, Tensor, Tensor]] = {}

    def __call__(self, tokens: list[int], positions: list[int]) -> Tensor:
        """The hidden states after one more token in each of the first slots."""
        inputs = np.array([tokens, positions], np.int64)
        if not self.graphed:
            return self._forward(to_device(inputs, self.model.device), max(positions) + 1)
        # There are graphs for a few sizes. The spare rows write to the start of free slots, which does no harm.
        size = min(self.cache.slots, next(16 * 4**power for power in range(16) if 16 * 4**power >= len(tokens)))
        padded = to_device(np.pad(inputs, ((0, 0), (0, size - len(tokens)))), self.model.device)
        if size not in self._graphs:
            self._graphs[size] = self._capture(padded)
        graph, graph_inputs, hidden = self._graphs[size]
        graph_inputs.copy_(padded)
        graph.replay()
        return hidden[: len(tokens)]

    def _forward(self, inputs: Tensor, longest: int) -> Tensor:
        tokens, positions = inputs
        return self.model(tokens, positions, self.cache.attention(positions, longest))

    def _capture(self, inputs: Tensor) -> tuple[torch.cuda.CUDAGraph, Tensor, Tensor]:
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            self._forward(inputs, self.cache.capacity)  # kernels and workspaces are set up on first use
            graph.capture_begin()
            hidden = self._forward(inputs, self.cache.capacity)
            graph.capture_end()
        torch.cuda.current_stream().wait_stream(stream)
        return graph, inputs, hidden
