"""An example as bytes: JSON, followed by the arrays and binary values that it refers to.

Reading a record builds only the types that are listed here, so it runs no code.
"""

import json
import pickle
import struct
from collections.abc import Callable
from dataclasses import fields
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from functools import cache
from pathlib import Path
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

import numpy as np
import torch

from drivetrain.data.example import Example, TokenSequence
from drivetrain.data.images.image import Image, PlacedImage
from drivetrain.data.readers.files import FileRow
from drivetrain.data.readers.row_formats import ChatRow, TextRow

_TAG = "$"
_LENGTH = struct.Struct("<Q")  # of the JSON
_PLAIN = (str, int, float, bool, type(None))
_CLOCK = ("hour", "minute", "second", "microsecond", "tzinfo")


class Unstorable(Exception):
    """A row holds a value that a record would not give back exactly. The message is its type."""


def _attributes(*names: str) -> Callable[[Any], list[Any]]:
    return lambda value: [getattr(value, name) for name in names]


# For each type, the arguments from which it is made again.
_ARGUMENTS: dict[type, Callable[[Any], list[Any]]] = {
    tuple: lambda value: [list(value)],
    dict: lambda value: [[list(item) for item in value.items()]],
    FileRow: lambda row: [dict(row.items()), row.written, row.folder],
    type(Path()): lambda path: [str(path)],
    Decimal: lambda value: [str(value)],
    UUID: lambda value: [str(value)],
    date: _attributes("year", "month", "day"),
    time: _attributes(*_CLOCK),
    datetime: _attributes("year", "month", "day", *_CLOCK),
    timedelta: _attributes("days", "seconds", "microseconds"),
    timezone: lambda zone: [zone.utcoffset(None)],
    ZoneInfo: _attributes("key"),
}
_CHECKED = (time, datetime, timezone)  # these can hold more than their arguments
_TYPES: dict[str, Any] = {kind.__name__: kind for kind in _ARGUMENTS}
_DATACLASSES = {kind.__name__: kind for kind in (Example, TokenSequence, Image, PlacedImage, ChatRow, TextRow)}


def _dataclass(name: str) -> Any:
    """The dataclass of that name which a record may hold, if any. The kinds of example are those that are imported."""
    return _DATACLASSES.get(name) or next((kind for kind in Example.__subclasses__() if kind.__name__ == name), None)


@cache
def _field_names(kind: Any) -> list[str]:
    return [each.name for each in fields(kind)]


def encode(example: Example, private: bool = False) -> bytes:
    """An example's record. Only one for a `private` file, which has no name, may hold other types as pickles."""
    binary = bytearray()

    def appended(content: bytes) -> list[int]:
        binary.extend(content)
        return [len(binary) - len(content), len(binary)]

    def tagged(value: Any) -> Any:
        kind: Any = type(value)
        if kind in _PLAIN:
            return value
        if kind is list:
            return list(map(tagged, value))
        if kind is dict and all(type(key) is str and key != _TAG for key in value):
            return {key: tagged(item) for key, item in value.items()}
        if kind is bytes:
            return {_TAG: ["bytes", *appended(value)]}
        if kind in (np.ndarray, torch.Tensor):
            array = np.asarray(value)
            return {_TAG: [kind.__name__, *appended(array.tobytes()), array.dtype.str, array.shape]}
        if kind in _ARGUMENTS:
            arguments = _ARGUMENTS[kind](value)
            if kind not in _CHECKED or repr(kind(*arguments)) == repr(value):
                return {_TAG: [kind.__name__, *map(tagged, arguments)]}
        elif _dataclass(kind.__name__) is kind:
            return {_TAG: [kind.__name__, *(tagged(getattr(value, name)) for name in _field_names(kind))]}
        if not private:
            raise Unstorable(kind.__name__)
        return {_TAG: ["pickle", *appended(pickle.dumps(value))]}

    text = json.dumps(tagged(example), ensure_ascii=False, separators=(",", ":")).encode("utf-8", "surrogatepass")
    return _LENGTH.pack(len(text)) + text + binary


def decode(record: bytes, private: bool = False) -> Example:
    """The example of a record."""
    end = _LENGTH.size + _LENGTH.unpack_from(record)[0]
    binary = memoryview(record)[end:]

    def built(content: dict[str, Any]) -> Any:
        if _TAG not in content:
            return content
        name, *arguments = content[_TAG]
        if name in _TYPES:
            return _TYPES[name](*arguments)
        if name in ("ndarray", "Tensor"):
            start, stop, dtype, shape = arguments
            array = np.frombuffer(binary[start:stop], dtype).reshape(shape).copy()
            return torch.from_numpy(array) if name == "Tensor" else array
        if name == "bytes":
            return bytes(binary[slice(*arguments)])
        if name == "pickle" and private:
            return pickle.loads(binary[slice(*arguments)])
        if kind := _dataclass(name):
            return kind(**dict(zip(_field_names(kind), arguments, strict=True)))
        raise ValueError(f"a record cannot hold a {name}")

    return json.loads(record[_LENGTH.size : end].decode("utf-8", "surrogatepass"), object_hook=built)
