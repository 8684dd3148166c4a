"""Every random choice takes its seed from the user's seed and from what is being chosen."""

import hashlib

import numpy as np


def derive_seed(*keys: int | str) -> int:
    """A 63-bit seed that is the same in every process and release."""
    return int.from_bytes(hashlib.blake2b(repr(keys).encode(), digest_size=8).digest(), "little") >> 1


def random_bits(seeds: np.ndarray | int, places: np.ndarray) -> np.ndarray:
    """64 bits for each seed and place: SplitMix64, which can jump to any place in its stream."""
    state = np.asarray(seeds).astype(np.uint64) + (places.astype(np.uint64) + 1) * np.uint64(0x9E3779B97F4A7C15)
    for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        state = (state ^ (state >> np.uint64(shift))) * np.uint64(multiplier)
    return state
