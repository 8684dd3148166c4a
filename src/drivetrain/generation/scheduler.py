"""Continuous batching: a reply takes a slot of the cache as soon as another leaves it."""

from collections import deque
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from drivetrain.config.sections import SamplingConfig
from drivetrain.data.prefixes import MIN_SHARED, common_length, with_images
from drivetrain.errors import RetryableError
from drivetrain.generation.cache import KvCache
from drivetrain.generation.inference_model import InferenceModel
from drivetrain.generation.paged_cache import PagedCache
from drivetrain.generation.paused import PausedReplies
from drivetrain.generation.prefill import Prefilled, prefill
from drivetrain.generation.request import Reply, Request, Turns
from drivetrain.generation.shared_cache import SharedPrefixCache
from drivetrain.kernels.gpu.graphs import read_later
from drivetrain.kernels.sampling import uniforms
from drivetrain.parallel.mesh import Mesh
from drivetrain.seeds import derive_seed

_STEPS_PER_EXCHANGE = 4  # between two meetings of all ranks, where replies have turns


@dataclass(frozen=True)
class SchedulerLimits:
    """The most replies at once, tokens in the cache, and tokens in a prefill. All ranks must have the same."""

    slots: int
    cache_tokens: int
    prefill_tokens: int


class Scheduler:
    """Decodes requests by continuous batching, in whichever KV cache suits the model's kernels."""

    def __init__(
        self,
        model: InferenceModel,
        settings: SamplingConfig,
        stop_tokens: Collection[int],
        limits: SchedulerLimits,
        turns: Turns | None = None,
    ) -> None:
        self.model, self.settings, self.stop_tokens, self.limits = model, settings, frozenset(stop_tokens), limits
        self.turns = turns

    @torch.inference_mode()
    def run(self, requests: list[Request]) -> Iterator[Reply]:
        """Yields each reply of this rank's share each time that it has grown by a token.

        Every rank must run this to its end, with the same requests.
        """
        waiting = self.own_share(requests)
        while waiting:
            count, cache = self._paged_cache(waiting) if self.model.paged else self._shared_cache(waiting)
            alike = sorted(waiting[:count], key=lambda item: item[1].prompt)  # neighbours then share their starts
            yield from self._serve(deque(alike), cache, PausedReplies(self.model, requests, self.turns))
            waiting = waiting[count:]
            del cache  # before the next is made
        self.model.serve_others()
        while self.turns and self.turns.exchange([], busy=False) is not None:
            self.model.serve_others()

    def own_share(self, requests: list[Request]) -> list[tuple[int, Request]]:
        """The requests that this rank decodes, with their indices, the longest first. Their images start to load."""
        share = [
            (index, requests[index]) for index in own_share([len(each.prompt) for each in requests], self.model.mesh)
        ]
        if self.model.encoder:
            self.model.encoder.expect(placed for _, request in share for placed in request.images)
        return share

    def limit(self, request: Request) -> int:
        """The most tokens that a reply to the request may have."""
        room = self.model.spec.context_length - len(request.prompt)
        return min(self.settings.max_new_tokens, room, request.limit or room)

    def _paged_cache(self, waiting: list[tuple[int, Request]]) -> tuple[int, KvCache]:
        """A paged cache, after the count of the requests that it is for: all of them."""
        slots = min(self.limits.slots, len(waiting) * self.settings.samples)
        sizes = [(len(request.prompt), self.limit(request)) for _, request in waiting]
        return len(waiting), PagedCache(self.model, self.settings, slots, sizes, self.limits.cache_tokens)

    def _shared_cache(self, waiting: list[tuple[int, Request]]) -> tuple[int, KvCache]:
        """A cache with slots of one size, after the count of the requests that it is for. The longest come first."""
        longest, reply = len(waiting[0][1].prompt), max(self.limit(request) for _, request in waiting)
        wanted = min(self.limits.slots, len(waiting) * self.settings.samples)
        slots = min(wanted, self.limits.cache_tokens // (longest + reply))
        # Where long prompts leave room for few slots, much shorter ones wait for a cache with more.
        count = sum(slots == wanted or 2 * len(request.prompt) + reply > longest for _, request in waiting)
        if not slots:  # the longest prompt and the longest reply do not fit together
            slots, count, reply = 1, 1, self.limit(waiting[0][1])
        alike = sorted((request for _, request in waiting[:count]), key=lambda request: request.prompt)
        others = alike[1:] if any(request.images for request in alike) else alike[-1:]
        common = (
            min(_shared_prefix(alike[0], each) for each in others) if self.settings.samples == 1 and count > 1 else 0
        )
        return count, SharedPrefixCache(self.model, self.settings, slots, longest, reply, common)

    def _serve(self, waiting: deque[tuple[int, Request]], cache: KvCache, paused: PausedReplies) -> Iterator[Reply]:
        """The decoding loop: fills free slots, runs a step, reads its tokens, and frees the slots of ended replies.

        A paused reply keeps its claim to a slot, and goes on before any new one starts.
        """
        ready: deque[tuple[Reply, Prefilled]] = deque()
        running: list[Reply] = []  # in the cache's order
        queued: deque[tuple[list[Reply], Callable[[], Tensor]]] = deque()  # steps whose tokens are yet to be read
        steps = 0

        def has_next() -> bool:
            fits = len(running) + len(paused) < cache.slots and paused.tokens <= self.limits.cache_tokens
            return bool(ready or waiting) and (fits or bool(ready and ready[0][1].own))

        while running or ready or waiting or queued or paused:
            if self.turns and (steps >= _STEPS_PER_EXCHANGE or not (running or queued or has_next())):
                resumed = paused.exchange(bool(running or queued or has_next()), self.limits.prefill_tokens)
                ready.extendleft(reversed(resumed))
                steps = 0
            while len(running) < cache.slots and has_next():
                if not ready:
                    ready.extend(self._prefill(waiting))
                reply, prompt = ready[0]
                if not cache.has_room(prompt, reply.limit):
                    break
                cache.add(prompt, reply.limit)
                running.append(ready.popleft()[0])

            if running:
                draws = uniforms(np.array([r.seed for r in running]), np.array([r.drawn for r in running]))
                queued.append((running.copy(), read_later(cache.step(draws))))
                for reply in running:
                    reply.drawn += 1
            steps += 1
            if len(queued) > cache.ahead or (queued and not running):
                replies, read = queued.popleft()
                yield from self._extend(replies, read())
            for index in reversed(range(len(running))):
                if self.turns and running[index].stopped:
                    paused.add(running[index], partial(cache.take, index))
                if running[index].stopped or running[index].drawn == running[index].limit:
                    cache.remove(index)
                    running[index] = running[-1]
                    running.pop()

    def _prefill(self, waiting: deque[tuple[int, Request]]) -> Iterator[tuple[Reply, Prefilled]]:
        """Prefills a full pack of prompts, even if their samples must then wait: one prompt alone is slow."""
        taken = dict([waiting.popleft()])
        room = self.limits.prefill_tokens - len(next(iter(taken.values())).prompt)
        while waiting:
            size, shared = len(waiting[0][1].prompt), _shared_prefix(next(reversed(taken.values())), waiting[0][1])
            room -= max(size - shared, size // 2)  # shared tokens are still gathered as keys
            if room < 0 or (self.model.spec.deltanet and len(taken) >= self.limits.slots):  # each leaves a state
                break
            taken.update([waiting.popleft()])
        for prompt in prefill(self.model, taken):
            yield from ((reply, prompt) for reply in self._new_replies(prompt.request, taken[prompt.request]))

    def _new_replies(self, index: int, request: Request) -> list[Reply]:
        """A request's samples, with no token yet."""
        numbers = range(self.settings.samples)
        return [Reply(index, number, derive_seed(request.seed, number), self.limit(request)) for number in numbers]

    def _extend(self, replies: list[Reply], chosen: Tensor) -> list[Reply]:
        """Appends a step's tokens, and returns the replies that grew.

        A step that was queued before a reply's stop token was read drew one too many.
        """
        grown = []
        for reply, token, logprob in zip(replies, chosen[0].long().tolist(), chosen[1].tolist(), strict=True):
            if reply.stopped:
                continue
            if token < 0:
                why = "its weights are damaged, or its training diverged"
                raise RetryableError(f"the model's scores are not finite; {why}")
            reply.tokens.append(token)
            reply.logprobs.append(logprob)
            reply.stopped = token in self.stop_tokens
            grown.append(reply)
        return grown


def own_share(lengths: list[int], mesh: Mesh) -> list[int]:
    """Which of the prompts with these lengths this rank decodes, the longest first."""
    return sorted(range(len(lengths)), key=lambda index: -lengths[index])[
        mesh.decoding_rank :: mesh.dims.decoding_replicas
    ]


def _shared_prefix(one: Request, other: Request) -> int:
    """The length of two prompts' common prefix, or 0 if it is too short to be worth sharing."""
    numbers: dict[str, int] = {}
    images = ({placed.span.start: placed.image.digest for placed in each.images} for each in (one, other))
    length = common_length(
        *(with_images(np.array(r.prompt), own, numbers) for r, own in zip((one, other), images, strict=True))
    )
    return length if length >= MIN_SHARED else 0
