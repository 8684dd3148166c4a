"""Continuous batching: a reply takes a slot of the cache as soon as another leaves it."""

from collections import deque
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from drivetrain.config.sections import Sampling
from drivetrain.data.packing import to_device
from drivetrain.errors import RunError
from drivetrain.generation.cache import KvCache, bytes_per_token
from drivetrain.generation.forward import DecodeStep, Prefilled, prefill
from drivetrain.generation.sampler import sample, uniforms
from drivetrain.model.decoder import Decoder
from drivetrain.seeds import derive_seed


@dataclass(frozen=True)
class Request:
    prompt: list[int]  # shorter than the model's context
    seed: int


@dataclass
class Reply:
    request: int
    sample: int
    seed: int
    start: int  # the position of its first token
    limit: int
    tokens: list[int] = field(default_factory=list)
    stopped: bool = False

    @property
    def done(self) -> bool:
        return self.stopped or len(self.tokens) == self.limit

    @property
    def position(self) -> int:
        """Of its latest token, which is not in the cache yet."""
        return self.start + len(self.tokens) - 1


@dataclass(frozen=True)
class Limits:
    slots: int
    cache_bytes: int
    prefill_tokens: int


class Scheduler:
    def __init__(self, model: Decoder, settings: Sampling, stop_tokens: Collection[int], limits: Limits) -> None:
        self.model, self.settings, self.stop_tokens, self.limits = model, settings, frozenset(stop_tokens), limits

    @torch.inference_mode()
    def run(self, requests: list[Request]) -> Iterator[Reply]:
        """Yields a reply each time that it has grown by a token."""
        waiting = sorted(enumerate(requests), key=lambda item: -len(item[1].prompt))
        while waiting:
            capacity = self._length(waiting[0][1])
            wanted = min(self.limits.slots, len(waiting) * self.settings.samples)
            slots = max(1, min(wanted, self.limits.cache_bytes // (capacity * bytes_per_token(self.model))))
            # Where long prompts leave room for few slots, much shorter ones wait for a cache with more.
            count = sum(slots == wanted or 2 * self._length(request) > capacity for _, request in waiting)
            yield from self._serve(deque(waiting[:count]), KvCache(self.model, slots, capacity))
            waiting = waiting[count:]

    def _length(self, request: Request) -> int:
        return min(len(request.prompt) + self.settings.max_new_tokens, self.model.shape.context_length)

    def _serve(self, waiting: deque[tuple[int, Request]], cache: KvCache) -> Iterator[Reply]:
        step = DecodeStep(self.model, cache)
        ready: deque[tuple[Reply, Prefilled]] = deque()
        running: list[Reply] = []  # by slot
        while running or ready or waiting:
            hidden = [step([r.tokens[-1] for r in running], [r.position for r in running])] if running else []
            while len(running) < cache.slots and (ready or waiting):
                if not ready:
                    ready.extend(self._prefill(waiting))
                reply, prompt = ready.popleft()
                cache.fill(len(running), prompt.pack_entries.index_select(2, prompt.rows))
                hidden.append(prompt.hidden)
                running.append(reply)

            self._extend(running, torch.cat(hidden))
            yield from running
            for slot in reversed(range(len(running))):
                if running[slot].done:
                    last = running.pop()
                    if slot < len(running):
                        cache.move(len(running), slot, last.position)
                        running[slot] = last

    def _prefill(self, waiting: deque[tuple[int, Request]]) -> Iterator[tuple[Reply, Prefilled]]:
        """Takes a full pack of prompts, even if their samples must then wait: one prompt alone is slow."""
        taken = [waiting.popleft()]
        room = self.limits.prefill_tokens - len(taken[0][1].prompt)
        while waiting and (room := room - len(waiting[0][1].prompt)) >= 0:
            taken.append(waiting.popleft())
        prompts = prefill(self.model, [request.prompt for _, request in taken])
        for (index, request), prompt in zip(taken, prompts, strict=True):
            start = len(request.prompt)
            for number in range(self.settings.samples):
                yield (
                    Reply(index, number, derive_seed(request.seed, number), start, self._length(request) - start),
                    prompt,
                )

    def _extend(self, running: list[Reply], hidden: Tensor) -> None:
        draws = uniforms(np.array([r.seed for r in running]), np.array([len(r.tokens) for r in running]))
        tokens = sample(self.model.lm_head.logits(hidden), to_device(draws, hidden.device), self.settings).tolist()
        if min(tokens) < 0:
            raise RunError("the model's scores are not finite; its weights are damaged, or its training diverged")
        for reply, token in zip(running, tokens, strict=True):
            reply.tokens.append(token)
            reply.stopped = token in self.stop_tokens
