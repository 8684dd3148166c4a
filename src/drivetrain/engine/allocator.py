"""Sets glibc's allocator and oneDNN's caches up for training, so that users need no environment variables."""

import ctypes
import functools
import os
import platform

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from malloc.h
_MATMULS = 32  # a microbatch has about 27 shapes


def limit_onednn_cache() -> None:
    """Shrinks oneDNN's primitive caches. Call it before the first matmul.

    By default they keep 1,024 shapes, which takes a GiB, and few of those come again.
    """
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):  # oneDNN's own, and torch's above it
        os.environ.setdefault(name, str(_MATMULS))


@functools.cache
def keep_freed_memory() -> None:
    """Has glibc keep freed memory in the process.

    By default large blocks go back to the system, and every step pays page faults to get them again.
    """
    if platform.libc_ver()[0] != "glibc":
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, -1)


def release_freed_memory() -> None:
    """Gives back what glibc has kept, before work that needs memory of another kind."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
