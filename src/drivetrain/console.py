"""Messages for the person at the terminal. They go to standard error; results go to standard output."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console

console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)
output = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Spells out control characters, so that data cannot move the cursor, retitle the terminal or reorder a line.

    It does the same for lone surrogates, which no encoding can write.
    """
    return _CONTROL.sub(lambda match: repr(match.group())[1:-1], text)


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


class _Handler(logging.Handler):
    """Prints through the console, which keeps messages above a live progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        console.print(prefix + record.getMessage())


def _spell_out(record: logging.LogRecord) -> bool:
    """On the logger, so that a handler which the caller adds gets safe text too."""
    record.msg, record.args = printable(record.getMessage()), None
    return True


log = logging.getLogger("drivetrain")
log.addFilter(_spell_out)
log.addHandler(_Handler())
log.propagate = False
if log.level == logging.NOTSET:
    log.setLevel(logging.INFO)


@contextmanager
def quiet() -> Iterator[None]:
    """Within this, only errors are logged."""
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        yield
    finally:
        log.setLevel(level)
