"""Pickles and `torch.save` archives. Nothing that they name is imported, and a tensor is read only when needed."""

import io
import os
import pickle
import struct
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from drivetrain.checkpoints.megatron.opcodes import check_opcodes
from drivetrain.errors import InputError, first_line

_STORAGES = {
    "BFloat16Storage": torch.bfloat16, "HalfStorage": torch.float16, "FloatStorage": torch.float32,
    "LongStorage": torch.int64,
}  # fmt: skip


class Stub:
    """Stands for any class or function. It keeps the state that it is given, and does nothing."""

    fields: Any = None

    def __init__(self, *arguments: Any, **named: Any) -> None:
        pass

    def __setstate__(self, fields: Any) -> None:
        self.fields = fields

    def __call__(self, *arguments: Any) -> "Stub":
        return Stub()

    def __repr__(self) -> str:
        return type(self).__name__

    def _ignore(self, *items: Any) -> None:
        pass

    __setitem__ = append = extend = add = _ignore


@dataclass(frozen=True)
class _Record:
    """A file in an archive."""

    path: Path
    header: int  # its place in `path`
    length: int
    crc: int
    dtype: torch.dtype


@dataclass(frozen=True)
class LazyTensor:
    """A tensor on disk. Its record may hold many others, as when they were views of one buffer."""

    record: _Record
    offset: int
    size: tuple[int, ...]
    stride: tuple[int, ...]

    def part(self, *region: range) -> "LazyTensor":
        """A region of it, still on disk."""
        offset = self.offset + sum(side.start * step for side, step in zip(region, self.stride, strict=True))
        return replace(self, offset=offset, size=tuple(map(len, region)))

    def read(self) -> Tensor:
        tensor = torch.empty(self.size, dtype=self.record.dtype)
        self.read_into(tensor)
        return tensor

    def read_into(self, target: Tensor) -> None:
        """Reads its values into `target`, with no copy where the layouts and types agree."""
        record, width = self.record, self.record.dtype.itemsize
        with parsing(record.path), record.path.open("rb") as file:
            span = 1 + sum((side - 1) * step for side, step in zip(self.size, self.stride, strict=True))
            if not 0 <= self.offset <= record.length // width - span:
                raise ValueError("a tensor lies outside its storage")
            layout = torch.empty(0).new_empty_strided(self.size, self.stride, device="meta")
            direct = layout.is_contiguous() and target.is_contiguous() and target.dtype == record.dtype
            flat = target.view(-1) if direct else torch.empty(span, dtype=record.dtype)
            file.seek(record.header)
            file.seek(sum(struct.unpack("<26xHH", file.read(30))) + self.offset * width, os.SEEK_CUR)
            raw = flat.view(torch.uint8).numpy().data
            if file.readinto(raw) < len(raw):
                raise EOFError("it ends within a tensor")
            if record.crc and len(raw) == record.length and zlib.crc32(raw) != record.crc:
                raise ValueError("a tensor's checksum is wrong")
        if not direct:
            target.copy_(flat.as_strided(self.size, self.stride))


@contextmanager
def parsing(path: Path) -> Iterator[None]:
    """Reports any exception as a fault of this file.

    A damaged pickle can make its reader, or the code that looks up its fields, raise any exception.
    """
    try:
        yield
    except InputError:
        raise
    except FileNotFoundError:
        raise InputError(f"{path} is missing") from None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or first_line(error)}") from None
    except Exception as error:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else first_line(error)
        raise InputError(f"{path} is cut short or damaged: {reason:.120}") from None


def read_pickle(path: Path) -> Any:
    with parsing(path):
        return _Unpickler(path.read_bytes(), Stub).load()


def read_archive(path: Path, end: int | None = None) -> Any:
    """What `torch.save` wrote, up to that byte of the file. A tensor of a usual type becomes a `LazyTensor`."""
    with parsing(path), _TruncatedFile(path, end) as file, zipfile.ZipFile(file) as archive:
        records = {info.filename.partition("/")[2]: info for info in archive.infolist()}
        if any(info.compress_type for info in records.values()):
            raise ValueError("it is compressed, which torch.save never does")
        if any(info.file_size != info.compress_size for info in records.values()):
            raise ValueError("its directory gives a record two sizes")  # the checksum would be passed over

        def record(key: tuple[Any, ...]) -> _Record | None:
            info, dtype = records[f"data/{key[2]}"], _STORAGES.get(key[1].__name__)
            return _Record(path, info.header_offset, info.file_size, info.CRC, dtype) if dtype else None

        return _Unpickler(archive.read(records["data.pkl"]), record).load()


class _TruncatedFile(io.FileIO):
    """A file that seems to end early. An archive is found from its end, whatever comes before it."""

    def __init__(self, path: Path, end: int | None) -> None:
        super().__init__(path)
        self.end = path.stat().st_size if end is None else end

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        return super().seek(self.end + offset) if whence == os.SEEK_END else super().seek(offset, whence)

    def read(self, size: int | None = -1, /) -> bytes:
        left = max(0, self.end - self.tell())
        return super().read(left if size is None or size < 0 else min(size, left))


class _Unpickler(pickle.Unpickler):
    """An unpickler that builds only containers, lazy tensors and stubs."""

    def __init__(self, content: bytes, record: Callable[[Any], Any]) -> None:
        check_opcodes(content)
        super().__init__(io.BufferedReader(io.BytesIO(content)))
        self._record = record

    def persistent_load(self, key: Any) -> Any:
        return self._record(key)

    def find_class(self, module: str, name: str) -> Any:
        """A harmless stand-in for a class or function.

        Each answer is a new object, because a pickle can also set the attributes of what it gets.
        """
        match module, name:
            case "collections", "OrderedDict":
                return type(name, (dict,), {})
            case "torch", "Size":
                return lambda sides: tuple(sides)
            case "torch._utils", "_rebuild_tensor_v2":
                return lambda record, *layout: LazyTensor(record, *layout[:3]) if record else Stub()
            case "torch._utils", "_rebuild_parameter" | "_rebuild_parameter_with_state":
                return lambda tensor, *_: tensor
            case "torch._tensor", "_rebuild_from_type_v2":
                return lambda rebuild, kind, arguments, state: rebuild(*arguments)
        return type(name, (Stub,), {})
