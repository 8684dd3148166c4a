"""Reads rows that were given from Python, as the equivalent JSONL or Parquet file would be read."""

import math
import os
from collections.abc import Iterator, Mapping
from datetime import date, time, timedelta
from decimal import Decimal
from typing import Any
from uuid import UUID

from drivetrain.config import limits
from drivetrain.config.rows import InMemoryRows, is_instance
from drivetrain.data.images.image import png_bytes
from drivetrain.errors import InputError, blame

_SCALARS = (str, int, float, bytes, date, time, timedelta, Decimal, UUID)  # those that a Parquet file can hold
_MISSING = ("NAType", "NaTType")  # pandas' own, beside NaN


def in_memory_rows(source: InMemoryRows) -> Iterator[tuple[str, Any]]:
    """Copies of the rows in plain Python values, each with its position, counted from 0."""
    rows = _frame_rows(source) if is_instance(source.rows, "pandas", "DataFrame") else source.rows
    for index, row in enumerate(rows):
        place = f"{source.name}, index {index}"
        if isinstance(row, Mapping):
            with blame(place):
                row = plain_row(row, source.is_table)
        yield place, row


def plain_row(row: Mapping[Any, Any], is_table: bool = False) -> dict[str, Any]:
    """A copy of a row in the values that a data file could hold."""
    return {str(column): _plain(cell, column, is_table) for column, cell in row.items()}


def _frame_rows(source: InMemoryRows) -> Iterator[dict[str, Any]]:
    columns = list(map(str, source.rows.columns))
    if len(set(columns)) < len(columns):
        raise InputError(f"{source.name}: some of the columns {', '.join(columns):.300} have the same name")
    return (dict(zip(columns, cells, strict=True)) for cells in source.rows.itertuples(index=False, name=None))


def _plain(value: Any, column: object, is_table: bool, depth: int = 1) -> Any:
    """A cell with lists for arrays and None for NaN. A table's structs lose their null fields, as Parquet's do."""
    if type(value) in (str, int):
        return value
    if depth > limits.MAX_DEPTH:
        raise InputError(f"the row {limits.TOO_DEEP}")
    if is_instance(value, "PIL.Image", "Image"):
        return png_bytes(value)
    if hasattr(value, "tolist"):  # numpy's arrays and scalars, and tensors
        value = value.tolist()
    if isinstance(value, list | tuple):
        return [_plain(item, column, is_table, depth + 1) for item in value]
    if isinstance(value, Mapping):
        fields = {str(name): _plain(item, column, is_table, depth + 1) for name, item in value.items()}
        return {name: item for name, item in fields.items() if item is not None or not is_table}
    if value is None or type(value).__name__ in _MISSING or (isinstance(value, float) and math.isnan(value)):
        return None
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if not isinstance(value, _SCALARS):  # its fingerprint would differ from one process to the next
        raise InputError(f"{column} holds a {type(value).__name__}, which no data file could; remove that column")
    return value
