"""Every random choice takes its seed from the user's seed and from what is being chosen."""

import hashlib


def derive_seed(*keys: int | str) -> int:
    """A 63-bit seed that is the same in every process and release."""
    return int.from_bytes(hashlib.blake2b(repr(keys).encode(), digest_size=8).digest(), "little") >> 1
