"""Prefix sharing: finds the prefixes that sequences have in common, so that each is computed once."""

from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

MIN_SHARED = 8  # a shorter prefix saves less than its own attention call costs


@dataclass(frozen=True, eq=False, slots=True)
class Segment:
    """A run of tokens that attends to its ancestors and to itself."""

    tokens: np.ndarray
    position: int  # of its first token
    parent: int | None  # an earlier segment


class Outline(NamedTuple):
    """What decides which part of a sequence can be shared."""

    tokens: np.ndarray
    shareable: int  # the tokens before its first target
    length: int  # up to its last target
    images: dict[int, str]  # each one's digest, by its first placeholder


def share_prefixes(sequences: list[Outline]) -> tuple[list[Segment], list[int]]:
    """Arranges sequences in a forest. Also returns each one's leaf.

    Only tokens before the first target are shared. So every target lies in its own sequence's leaf, which starts no
    later than the prompt's last token. Tokens after the last target affect nothing, and are left out.
    """
    numbers: dict[str, int] = {}
    prompts = [with_images(each.tokens, each.images, numbers)[: each.shareable] for each in sequences]
    order = sorted(range(len(prompts)), key=lambda index: prompts[index].tobytes())
    common = [common_length(prompts[left], prompts[right]) for left, right in pairwise(order)]

    segments: list[Segment] = []
    leaves = [0] * len(sequences)
    # Each entry is a range of `order`, the position up to which it is covered, and the segment that ends there.
    pending: list[tuple[int, int, int, int | None]] = [(0, len(order), 0, None)] if order else []
    while pending:
        low, high, position, parent = pending.pop()
        tokens, _, length, _ = sequences[order[low]]
        if high - low == 1:
            leaves[order[low]] = len(segments)
            segments.append(Segment(tokens[position:length], position, parent))
            continue
        shared = min(common[low : high - 1])
        if shared - position >= MIN_SHARED:
            segments.append(Segment(tokens[position:shared], position, parent))
            position, parent = shared, len(segments) - 1
        forks = [low, *(index + 1 for index in range(low, high - 1) if common[index] == shared), high]
        pending += [(start, end, position, parent) for start, end in pairwise(forks)]
    return segments, leaves


def with_images(tokens: np.ndarray, images: dict[int, str], numbers: dict[str, int]) -> np.ndarray:
    """Tokens for comparing, in which each image starts with a negative id of its own. `numbers` collects those."""
    tokens = tokens.copy() if images else tokens
    for start, digest in images.items():
        tokens[start] = numbers.setdefault(digest, -1 - len(numbers))
    return tokens


def common_length(left: np.ndarray, right: np.ndarray) -> int:
    """The length of two arrays' common prefix."""
    length = min(len(left), len(right))
    differences = (left[:length] != right[:length]).nonzero()[0]
    return int(differences[0]) if len(differences) else length
