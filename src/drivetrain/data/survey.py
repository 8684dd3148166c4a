"""What a run must know about all of its examples before the first step, from one pass over them."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from drivetrain.data.example import Example


@dataclass(frozen=True)
class Survey:
    """Facts about a dataset, as JSON values."""

    fingerprint: str
    """A digest of all examples. It changes with any change to the rows, tokenizer or template that changes one."""
    trained_fingerprint: str  # likewise, without the held-out sets
    longest: int  # of the training sequences
    largest: list[int]  # the source and the index of the training example with the most tokens
    overlaps: dict[str, list[Any]]  # by held-out set: how many training examples it has too, and the first one's place


def survey(train: Sequence[Sequence[Example]], valid: Sequence[Example], test: Sequence[Example]) -> Survey:
    """Goes through the examples of each training source, and through the held-out ones."""
    held = {"validation": set(map(_identity, valid)), "test": set(map(_identity, test))}
    overlaps: dict[str, list[Any]] = {name: [0, ""] for name in held}
    digest, longest, most, largest = hashlib.sha256(), 0, -1, [0, 0]
    for source, examples in enumerate(train):
        digest.update(b"source")
        for index, example in enumerate(examples):
            digest.update(_content(example))
            lengths = [len(sequence.tokens) for sequence in example.sequences]
            longest = max(longest, *lengths)
            if sum(lengths) > most:
                most, largest = sum(lengths), [source, index]
            for name in (name for name, keys in held.items() if keys and _identity(example) in keys):
                overlaps[name] = [overlaps[name][0] + 1, overlaps[name][1] or example.origin]

    trained = digest.copy()
    for examples in (valid, test):
        trained.update(b"source")
        digest.update(b"source")
        for example in examples:
            digest.update(_content(example))
    found = {name: overlap for name, overlap in overlaps.items() if overlap[0]}
    return Survey(digest.hexdigest(), trained.hexdigest(), longest, largest, found)


def _content(example: Example) -> bytes:
    """What a fingerprint takes of an example. Run folders hold fingerprints, so this must never change."""
    parts = [example.extras().encode()]
    for sequence in example.sequences:
        parts.append(b"%d,%d" % (sequence.reply, len(sequence.tokens)))
        parts += (ids.astype("<i4", copy=False).tobytes() for ids in (sequence.tokens, sequence.targets))
        parts += (placed.image.digest.encode() for placed in sequence.images)
    return b"".join(parts)


def _identity(example: Example) -> int:
    tokens = (sequence.tokens.tobytes() for sequence in example.sequences)
    return hash((*tokens, *(placed.image for placed in example.images)))
