"""Decoding in a transformers model's own cache, for layers whose state our KV caches cannot hold.

A batch starts together, and shrinks as its replies end.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from drivetrain.data.example import TokenSequence
from drivetrain.data.images.image import PlacedImage
from drivetrain.data.packing import to_device
from drivetrain.generation.inference_model import StaticDecoding
from drivetrain.generation.request import Reply, Request
from drivetrain.generation.scheduler import Scheduler
from drivetrain.kernels.devices import widest_float
from drivetrain.kernels.sampling import sample, uniforms
from drivetrain.model.backbone import ImageFeatures
from drivetrain.model.transformers_backbone.backbone import RowInputs, TransformersBackbone

_PREFILLS = 4  # microbatches' worth of tokens in a batch's prompts, as no activations are kept


@dataclass(frozen=True)
class _Row:
    """A prompt with its reply so far."""

    tokens: list[int]
    images: tuple[PlacedImage, ...]
    features: ImageFeatures | None
    shift: int  # from a new token's index to its position


class StaticBatch:
    """Rows that are decoded in step. Without left padding, the prompts must be equally long."""

    def __init__(
        self,
        model: TransformersBackbone,
        method: StaticDecoding,
        requests: Sequence[Request],
        encode: Callable[[Sequence[PlacedImage]], ImageFeatures | None],
        device: torch.device,
    ) -> None:
        self.model, self.method, self.device = model, method, device
        self.rows = [_Row(each.prompt, each.images, encode(each.images), each.shift) for each in requests]
        self._cache: Any = None

    def start(self) -> Tensor:
        """The logits after each row, from all of its tokens."""
        lengths = self._lengths()
        self._mask = np.arange(lengths.max()) >= (lengths.max() - lengths)[:, None]
        tokens, positions = np.zeros(self._mask.shape, np.int64), (self._mask.cumsum(1) - 1).clip(0)
        tokens[self._mask] = np.concatenate([row.tokens for row in self.rows])
        if any(placed.grid for row in self.rows for placed in row.images):
            sequences = (TokenSequence.completing(row.tokens, [], row.images) for row in self.rows)
            positions = positions[..., None].repeat(3, 2)
            positions[self._mask] = np.concatenate([sequence.mrope_positions() for sequence in sequences])
        starts = np.arange(1, len(lengths) + 1) * lengths.max() - lengths
        found = [(row.features, start) for row, start in zip(self.rows, starts.tolist(), strict=True) if row.features]
        images = None
        if found:
            images = ImageFeatures(
                torch.cat([f.indices + at for f, at in found]), torch.cat([f.values for f, _ in found])
            )
        self._cache = None
        return self._run(tokens, positions, images)

    def advance(self, kept: list[int], tokens: list[int]) -> Tensor:
        """The next logits of the rows that go on, each with a new token. A row may be kept more than once."""
        assert self.model.spec.transformers
        reordered = kept != list(range(len(self.rows)))
        rows = (self.rows[index] for index in kept)
        self.rows = [replace(row, tokens=[*row.tokens, token]) for row, token in zip(rows, tokens, strict=True)]
        lengths, switch = self._lengths(), self.model.spec.transformers.rope_switch
        if not self.method.cached or (switch and switch + 1 in lengths):  # there, the cached keys have the wrong rope
            return self.start()
        if reordered:
            self._cache.reorder_cache(to_device(np.array(kept), self.device))
        self._mask = np.pad(self._mask[kept], ((0, 0), (0, 1)), constant_values=True)
        positions = lengths - 1 + [row.shift for row in self.rows]
        return self._run(np.array(tokens)[:, None], positions[:, None], None)

    def _lengths(self) -> np.ndarray:
        return np.array([len(row.tokens) for row in self.rows])

    def _run(self, tokens: np.ndarray, positions: np.ndarray, images: ImageFeatures | None) -> Tensor:
        vision = self.model.spec.vision
        counted = self.method.left_padded or (vision is not None and vision.mrope)
        rows = RowInputs(
            tokens=to_device(tokens, self.device),
            mask=to_device(self._mask.astype(np.int64), self.device) if counted else None,
            positions=to_device(positions, self.device) if counted else None,
            lengths=np.broadcast_to(self._lengths()[:, None], tokens.shape),
            images=images,
        )
        logits, self._cache = self.model.decode(rows, self._cache, self.method.cached)
        return logits


class StaticScheduler(Scheduler):
    """Decodes requests in static batches of about one length."""

    @torch.inference_mode()
    def run(self, requests: list[Request]) -> Iterator[Reply]:
        """With turns, a reply's next one joins a later batch, which computes its earlier ones again."""
        waiting = [(request, self._new_replies(index, request)) for index, request in self.own_share(requests)]
        paused: dict[tuple[int, int], Reply] = {}
        while waiting or self.turns:
            stopped = []
            if waiting:
                count = self._batch_size(waiting[: self.limits.slots])
                yield from self._decode(waiting[:count])
                stopped = [reply for _, replies in waiting[:count] for reply in replies if reply.stopped]
                waiting = waiting[count:]
            if not self.turns:
                continue
            paused |= {reply.key: reply for reply in stopped}
            if (answers := self.turns.exchange(stopped, bool(waiting))) is None:
                return
            for reply, tokens in ((paused.pop(key), tokens) for key, tokens in answers.items() if key in paused):
                if tokens:
                    reply, request = reply.continued(tokens), requests[reply.request]
                    waiting.append((replace(request, prompt=request.prompt + reply.tokens), [reply]))
            waiting.sort(key=lambda item: -len(item[0].prompt))

    def _batch_size(self, waiting: list[tuple[Request, list[Reply]]]) -> int:
        """How many of the requests, the longest first, make the next batch."""
        requests = [request for request, _ in waiting]
        assert self.model.static
        longest, limits = len(requests[0].prompt), self.limits
        rows = min(limits.slots, limits.cache_tokens // (longest + max(map(self.limit, requests))))
        count = min(rows // max(len(replies) for _, replies in waiting), _PREFILLS * limits.prefill_tokens // longest)
        alike = len(requests) if self.model.static.left_padded else sum(len(r.prompt) == longest for r in requests)
        return max(1, min(count, alike))

    def _decode(self, taken: list[tuple[Request, list[Reply]]]) -> Iterator[Reply]:
        model, stage = self.model, self.model.stages[0]
        assert model.static and isinstance(stage, TransformersBackbone)
        replies = [(row, reply) for row, (_, own) in enumerate(taken) for reply in own]
        for first in range(0, len(replies), self.limits.slots):  # one prompt may have more samples than there are slots
            batch = StaticBatch(stage, model.static, [request for request, _ in taken], model.encode, model.device)
            rows, running = (list(each) for each in zip(*replies[first : first + self.limits.slots], strict=True))
            logits = batch.start()[rows]
            while running:
                draws = uniforms(np.array([r.seed for r in running]), np.array([len(r.tokens) for r in running]))
                chosen = sample(logits.contiguous(), model.place_draws(draws), self.settings)
                yield from self._extend(running, torch.stack([part.to(widest_float(model.device)) for part in chosen]))
                kept = [row for row, reply in zip(rows, running, strict=True) if not reply.done]
                running = [reply for reply in running if not reply.done]
                if running:
                    logits, rows = batch.advance(kept, [r.tokens[-1] for r in running]), list(range(len(running)))
