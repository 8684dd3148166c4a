"""A seekable file over ranged reads."""

import io
from collections.abc import Callable
from functools import lru_cache
from typing import Any

BLOCK = 2**22  # bytes
_KEPT = 16  # blocks, since a Parquet reader takes turns among a file's columns


class BlockReader(io.RawIOBase):
    """A file of `size` bytes, which `read_range` fetches in aligned blocks. It holds no connection that could break."""

    def __init__(self, size: int, read_range: Callable[[int, int], bytes]) -> None:
        self._size, self._position = size, 0
        self._block = lru_cache(_KEPT)(lambda start: read_range(start, min(BLOCK, size - start)))

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if position < 0:
            raise ValueError("a position before the start of the file")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        if self._position >= self._size:
            return 0
        offset = self._position % BLOCK
        data = memoryview(self._block(self._position - offset))[offset : offset + len(buffer)]
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def close(self) -> None:
        self._block.cache_clear()
        super().close()
