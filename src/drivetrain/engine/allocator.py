"""Sets glibc's allocator up for tensors, so that users need no environment variables."""

import ctypes
import functools
import platform

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from malloc.h


@functools.cache
def keep_freed_memory() -> None:
    """By default large blocks go back to the system, and every step pays page faults to get them again."""
    if platform.libc_ver()[0] != "glibc":
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, -1)
