"""Where a command's results go."""

import os
import sys
from pathlib import Path

from drivetrain.console import printable
from drivetrain.errors import InputError
from drivetrain.formats.storage import writing


def shown(text: str) -> str:
    return printable(text) if sys.stdout.isatty() else text


def writable(flag: str, destination: str, source: str | None) -> Path:
    """Checked before the work, which a mistyped name would otherwise waste."""
    path = Path(destination).expanduser()
    if source and path.exists() and path.samefile(Path(source).expanduser()):
        raise InputError(f"{flag} {path} would overwrite the input")
    if path.is_dir() or not path.parent.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise InputError(f"cannot write {flag} {path}: it must be a file in a writable folder")
    return path


def write(path: Path, text: str) -> None:
    with writing(path):
        path.write_text(text, "utf-8")
