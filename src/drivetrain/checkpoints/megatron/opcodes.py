"""Looks over a pickle before it is loaded. One damaged byte could make Python's loader fill tens of gigabytes."""

import io
import pickle
import pickletools
import re

_SLOTS = ("PUT", "LONG_BINPUT")


def _harmless(size: int) -> bytes:
    """A pattern for the opcodes with an argument of that many bytes."""
    chosen = (op for op in pickletools.opcodes if (op.arg.n if op.arg else 0) == size)
    codes = "".join(op.code for op in chosen if op.name not in (*_SLOTS, "STOP"))
    return b"[%s].{%d}" % (re.escape(codes.encode("latin-1")), size)


# They are nearly all of a large index, on which `pickletools.genops` would take minutes.
_HARMLESS = re.compile(b"(?:%s)*+" % b"|".join(map(_harmless, (0, 1, 2, 4, 8))), re.DOTALL)


def check_opcodes(content: bytes) -> None:
    """Refuses a pickle that claims more than it holds.

    The loader makes room for as many bytes as a string claims, and as many objects as a slot's number suggests.
    """
    stream = io.BytesIO(content)
    while stream.seek(_HARMLESS.match(content, stream.tell()).end()) < len(content):  # type: ignore[union-attr]
        op, argument, _ = next(pickletools.genops(stream))
        if op.name == "STOP":
            return
        if op.name in _SLOTS and int(argument or 0) > len(content):
            raise pickle.UnpicklingError("it numbers more objects than it has bytes")
