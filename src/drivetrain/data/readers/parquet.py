"""The rows of a Parquet or Arrow file, a few at a time."""

from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO

from drivetrain.config import limits
from drivetrain.errors import InputError, first_line

_BATCH = 16  # rows; the file does not say how large they are once its dictionaries are expanded
_BUFFER = 2**16  # bytes for each column; without one, a row group is read whole


def table_rows(file: BinaryIO, name: object, is_stream: bool) -> Iterator[tuple[str, dict[str, Any]]]:
    """The rows of a Parquet file, or of Arrow's stream format, as `datasets` saves it."""
    import pyarrow.parquet

    try:
        with file:
            if is_stream:
                stream = pyarrow.ipc.open_stream(file)
                batches = (batch.slice(at, _BATCH) for batch in stream for at in range(0, len(batch), _BATCH))
            else:
                table = pyarrow.parquet.ParquetFile(file, buffer_size=_BUFFER, pre_buffer=False)
                _check_footer(table, name)
                batches = table.iter_batches(_BATCH, use_threads=False)
            yield from _rows(batches, name)
    except (pyarrow.ArrowException, ValueError, OverflowError) as error:  # Python's dates have a smaller range
        kind = "Arrow stream" if is_stream else "Parquet file"
        raise InputError(f"{name} is not a readable {kind}: {first_line(error)}") from None


def _rows(batches: Iterable[Any], name: object) -> Iterator[tuple[str, dict[str, Any]]]:
    """The rows of Arrow's batches, each with its place."""
    number = 0
    for batch in batches:
        for at in range(len(batch)) if batch.nbytes > limits.MAX_RECORD else ():
            if batch.slice(at, 1).nbytes > limits.MAX_RECORD:
                raise _too_large(f"{name}, row {number + at + 1}")
        for row in batch.to_pylist():
            number += 1
            place = f"{name}, row {number}"
            limits.check_depth(row, place)
            yield place, {column: _without_null_fields(value) for column, value in row.items()}


def _check_footer(table: Any, name: object) -> None:
    """Refuses a file for what its footer shows, before anything is decompressed."""
    footer, done = table.metadata, 0
    if footer.num_columns > limits.MAX_COLUMNS:
        raise InputError(f"{name} may have at most {limits.MAX_COLUMNS:,} columns")
    if len(set(names := table.schema_arrow.names)) < len(names):
        raise InputError(f"{name}: some of the columns {', '.join(names):.300} have the same name")
    for group in map(footer.row_group, range(footer.num_row_groups)):
        if group.num_rows and group.total_byte_size > group.num_rows * limits.MAX_RECORD:
            raise _too_large(f"{name}, from row {done + 1}")
        done += group.num_rows


def _too_large(place: str) -> InputError:
    return InputError(f"{place}: a row may have at most {limits.MAX_RECORD:,} bytes")


def _without_null_fields(value: Any) -> Any:
    """A value without its structs' null fields.

    Parquet gives each struct every field that any row has. Those that a row never had are null.
    """
    if isinstance(value, dict):
        return {name: _without_null_fields(item) for name, item in value.items() if item is not None}
    return [_without_null_fields(item) for item in value] if isinstance(value, list) else value
