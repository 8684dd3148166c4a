"""The way by which a reader warns of something in a file, so that a cache of its rows can repeat the warning."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from drivetrain.console import log

_listener: ContextVar[Callable[[str], None]] = ContextVar("listener", default=log.warning)


def warn(message: str) -> None:
    _listener.get()(message)


@contextmanager
def collected_warnings() -> Iterator[list[str]]:
    """Within this, the readers' warnings go into the list, and not to the log."""
    messages: list[str] = []
    previous = _listener.set(messages.append)
    try:
        yield messages
    finally:
        _listener.reset(previous)
