"""Reads the small text files that go with a config, and turns the failures of any reader into `InputError`."""

from collections.abc import Iterator
from contextlib import contextmanager

from drivetrain.config import limits
from drivetrain.errors import InputError, first_line
from drivetrain.remote.path import DataPath

NOT_UTF8 = "is not UTF-8 text, or has a NUL byte, as UTF-16 from Windows has; save the file as UTF-8"


@contextmanager
def reading(name: object) -> Iterator[None]:
    """Reports an `OSError` as bad input, under the name of the file that it is about, or else under `name`."""
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot read {error.filename or name}: {error.strerror or first_line(error)}") from None


@contextmanager
def library_errors(message: str) -> Iterator[None]:
    """Reports any exception as bad input, after `message`. Tokenizers, Jinja and YAML raise all kinds."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else first_line(error)
        raise InputError(f"{message}: {reason}") from error


def read_text(path: DataPath, what: str = "", limit: int | None = None) -> str:
    """A whole UTF-8 file of at most `limit` characters. `what` says in messages which kind of file it is."""
    name, limit = f"{what} {path}" if what else path, limit or limits.MAX_CONFIG
    try:
        with path.expanduser().open(encoding="utf-8-sig") as file:
            text = file.read(limit + 1)
    except UnicodeDecodeError:
        raise InputError(f"{path} {NOT_UTF8}") from None
    except (OSError, ValueError, RuntimeError) as error:  # also a NUL in the name, or the ~ of an unknown user
        raise InputError(f"cannot read {name}: {getattr(error, 'strerror', None) or first_line(error)}") from None
    if "\0" in text:
        raise InputError(f"{path} {NOT_UTF8}")
    if len(text) > limit:
        raise InputError(f"{name} has more than {limit:,} characters, which is the limit")
    return text
