"""Replies that wait for their tools, and the forward pass over what those answer, after the keys and values so far."""

from collections.abc import Callable
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from drivetrain.data.packing import to_device
from drivetrain.generation.inference_model import InferenceModel
from drivetrain.generation.prefill import Paused, Prefilled
from drivetrain.generation.recurrent_states import RecurrentStates
from drivetrain.generation.request import Reply, Request, Turns
from drivetrain.kernels.attention import Segments, attention, explicit_attention
from drivetrain.model.attention import NO_EXTRAS, AttentionExtras


class PausedReplies:
    """This rank's replies that have stopped, until each is known to be over or goes on."""

    def __init__(self, model: InferenceModel, requests: list[Request], turns: Turns | None) -> None:
        self.model, self.requests, self.turns = model, requests, turns
        self.tokens = 0
        """How many tokens' keys and values they hold."""
        self._paused: dict[tuple[int, int], tuple[Reply, Paused]] = {}
        self._unsent: list[Reply] = []

    def __len__(self) -> int:
        return len(self._paused)

    def add(self, reply: Reply, take: Callable[[int], Paused]) -> None:
        """`take` copies that many tokens out of the cache. The stop token is not among them, as no step has had it."""
        length = len(self.requests[reply.request].prompt) + len(reply.tokens) - 1
        self._paused[reply.key] = reply, take(length)
        self._unsent.append(reply)
        self.tokens += length

    def exchange(self, busy: bool, budget: int) -> list[tuple[Reply, Prefilled]]:
        """Meets the other ranks, and returns the replies that go on. A pass takes about `budget` new tokens."""
        assert self.turns
        self.model.serve_others()  # or a rank that waits for this one's experts would never come
        answers, self._unsent = self.turns.exchange(self._unsent, busy) or {}, []
        packs: list[list[tuple[Reply, Paused]]] = []
        room = 0
        for key in sorted(answers.keys() & self._paused.keys()):
            reply, held = self._paused.pop(key)
            self.tokens -= held.entries.shape[2]
            if not answers[key]:
                continue
            if (room := room - len(answers[key])) < 0:
                packs.append([])
                room = budget - len(answers[key])
            packs[-1].append((reply.continued(answers[key]), held))
        return [each for pack in packs for each in _resumed(self.model, self.requests, pack)]


def _resumed(
    model: InferenceModel, requests: list[Request], pack: list[tuple[Reply, Paused]]
) -> list[tuple[Reply, Prefilled]]:
    """Computes each reply's last stop token and the tokens that were inserted after it."""
    pack = sorted(pack, key=lambda each: -len(each[0].inserted[-1]))
    device, spec = model.device, model.spec
    new = [reply.tokens[reply.inserted[-1].start - 1 :] for reply, _ in pack]
    before, added = [held.entries.shape[2] for _, held in pack], [len(tokens) for tokens in new]
    lengths = [old + more for old, more in zip(before, added, strict=True)]
    offsets, starts = [0, *accumulate(lengths)], np.array([0, *accumulate(added)])
    entries = pack[0][1].entries.new_empty(len(model.places), model.entry[0], offsets[-1], *model.entry[1:])
    for (_, held), offset, old in zip(pack, offsets, before, strict=False):
        entries[:, :, offset : offset + old] = held.entries
    indices = [np.arange(old, length) for old, length in zip(before, lengths, strict=True)]
    rows = to_device(np.concatenate([own + offset for own, offset in zip(indices, offsets, strict=False)]), device)
    shifts = [requests[reply.request].shift for reply, _ in pack]
    positions = np.concatenate([own + shift for own, shift in zip(indices, shifts, strict=True)])
    segments, states = Segments(added, lengths, device), RecurrentStates(model, len(pack))
    for slot, (_, held) in enumerate(pack):
        states.store(slot, held.states)

    def attend(layer: int, q: Tensor, k: Tensor, v: Tensor, extras: AttentionExtras = NO_EXTRAS) -> Tensor:
        stored, window = entries[model.places[layer]], spec.sliding_windows[layer]
        stored.index_copy_(1, rows, torch.stack((k, v)[: len(stored)]))
        if len(stored) == 1:  # a latent vector is wider than any kernel's heads
            return torch.cat([explicit_attention(*each, window) for each in segments.split(q, stored[0], stored[0])])
        return attention(q, stored[0], stored[1], segments, window, extras.sinks)

    def recur(layer: int, qkv: Tensor, filters: Tensor, log_decay: Tensor, beta: Tensor) -> Tensor:
        """A step at a time. The longest come first, so those that take a step are in the first slots."""
        steps = [starts[:-1][np.array(added) > step] + step for step in range(added[0])]
        order = to_device(np.concatenate(steps), device)
        parts = [states(layer, qkv[at], filters, log_decay[at], beta[at]) for at in order.split(list(map(len, steps)))]
        return torch.cat(parts)[order.argsort()]

    hidden = model(to_device(np.concatenate(new), device), to_device(positions, device), attend, recur=recur)
    resumed = []
    for slot, (reply, _) in enumerate(pack):
        own, last = torch.arange(offsets[slot], offsets[slot + 1], device=device), hidden[starts[slot + 1] - 1, None]
        state = reply.tokens[-1], last, shifts[slot], states.copy(slot)
        resumed.append((reply, Prefilled(reply.request, entries, own, *state, own=len(reply.tokens))))
    return resumed
