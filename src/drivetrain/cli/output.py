"""A command's typed input, and where its results go."""

import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from drivetrain.console import log, printable
from drivetrain.errors import InputError
from drivetrain.remote.urls import is_url
from drivetrain.storage import publish, writing


def shown(text: str) -> str:
    """Text for standard output: on a terminal, with its control characters spelled out."""
    return printable(text) if sys.stdout.isatty() else text


def typed_lines(prompt: str, greeting: str) -> Iterator[str]:
    """The lines of standard input as they come, until its end or Ctrl-C. A terminal gets the greeting first."""
    if sys.stdin.isatty():
        import readline  # noqa: F401 - importing it gives `input` line editing

        log.info(greeting)
    with suppress(EOFError, KeyboardInterrupt):
        while True:
            yield input(prompt)


def writable(flag: str, destination: str, source: str | None) -> Path:
    """The path of an output flag, checked before the work, which a mistyped name would otherwise waste."""
    try:
        path = Path(destination).expanduser()
        exists = path.exists()
    except (OSError, RuntimeError) as error:  # also the ~ of an unknown user
        raise InputError(f"cannot write {flag} {destination}: {getattr(error, 'strerror', error)}") from None
    with suppress(OSError, RuntimeError):  # the source may be no file, such as a hub dataset
        if source and not is_url(source) and path.samefile(Path(source).expanduser()):
            raise InputError(f"{flag} {path} would overwrite the input")
    needed = [path] if exists else []
    if path.is_file() or not exists:  # it is written beside its place, and then renamed
        needed.append(path.resolve().parent)
    if path.is_dir() or not path.parent.is_dir() or not all(os.access(each, os.W_OK) for each in needed):
        raise InputError(f"cannot write {flag} {path}: it must be a file in a writable folder")
    return path


def write(path: Path, text: str) -> None:
    """Writes an output. A file is replaced atomically; a pipe or a device cannot be, and is written to."""
    with written_in_parts(path) as file, writing(path):
        file.write_text(text, "utf-8")


@contextmanager
def written_in_parts(path: Path | None) -> Iterator[Path]:
    """Yields a file to append an output to. Once that is whole, it goes to the path, or else to standard output."""
    if path and (path.is_file() or not path.exists()):
        real = path.resolve()
        with publish(real) as partial:
            partial.touch()
            if real.exists():
                shutil.copymode(real, partial)
            yield partial
        return
    with tempfile.NamedTemporaryFile("r", encoding="utf-8", newline="") as file:
        yield Path(file.name)
        if path:
            with writing(path), path.open("w", encoding="utf-8") as destination:
                shutil.copyfileobj(file, destination)
        else:
            shutil.copyfileobj(file, sys.stdout)
            sys.stdout.flush()
