"""Sets glibc's allocator up for tensors, so that users need no environment variables."""

import ctypes
import functools
import mmap
import platform

import psutil

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from malloc.h
_MADV_HUGEPAGE = 14


@functools.cache
def keep_freed_memory() -> None:
    """By default large blocks go back to the system, and every step pays page faults to get them again."""
    if platform.libc_ver()[0] != "glibc":
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, -1)

    # Extend the heap once, and ask for huge pages there. Only the part that gets used takes memory.
    size, libc.malloc.restype = psutil.virtual_memory().available // 2, ctypes.c_void_p
    if block := libc.malloc(ctypes.c_size_t(size)):
        libc.madvise(ctypes.c_void_p(block - block % mmap.PAGESIZE), ctypes.c_size_t(size), _MADV_HUGEPAGE)
        libc.free(ctypes.c_void_p(block))
