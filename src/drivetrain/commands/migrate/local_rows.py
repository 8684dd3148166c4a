"""A look at the training data, for the rules that depend on its format."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from drivetrain.data.readers.files import read_rows
from drivetrain.data.readers.folders import data_files
from drivetrain.errors import InputError


def first_columns(source: Any) -> set[str] | None:
    """The columns of a source's first row, or None unless the data is on this machine."""
    with suppress(InputError, OSError, ValueError, RuntimeError):
        if isinstance(source, str) and (file := data_files(Path(source).expanduser())[0]).is_file():
            return next((set(row) for _, row in read_rows(file)), None)
    return None
