"""SIGTERM and Ctrl-C ask a run to save and stop."""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from drivetrain.activity import current
from drivetrain.console import log
from drivetrain.errors import Interrupted

_ECHO_SECONDS = 0.5  # a wrapper such as `uv run` passes on the Ctrl-C that the terminal has sent here too
_forking = threading.local()


@contextmanager
def heeding() -> Iterator[None]:
    """Within this, SIGTERM and Ctrl-C ask the run to save and stop, and a second Ctrl-C quits.

    A program's own handlers are left alone, as is a signal that it ignores.
    """
    main, first = threading.current_thread() is threading.main_thread(), 0.0
    before = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM) if main}
    usual = signal.SIG_DFL, signal.default_int_handler
    taken = {n: old for n, old in before.items() if old in usual or getattr(old, "__module__", "").startswith("ray.")}

    def handle(number: int, frame: object) -> None:
        nonlocal first
        again = current.stop and number == signal.SIGINT and time.monotonic() > first + _ECHO_SECONDS
        if again or not current.stoppable:
            raise leaving(number)
        if not current.stop:
            current.stop, first = number, time.monotonic()
            with suppress(RuntimeError):  # the signal came in the middle of a message
                hint = " Ctrl-C again quits at once." if number == signal.SIGINT else ""
                log.info(f"Finishing the step, to save it.{hint}")

    for number in taken:
        signal.signal(number, handle)
    try:
        yield
    finally:
        for number, handler in taken.items():
            signal.signal(number, handler)


def leaving(number: int, saved: bool = False) -> BaseException:
    """The exception that ends the program as that signal would have."""
    if number != signal.SIGINT:
        return SystemExit(128 + number)
    return Interrupted() if saved else KeyboardInterrupt()


def _block_sigterm() -> None:
    """Blocks SIGTERM during a fork. One that reached the child before it had its handler would be lost."""
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])


def _restore_mask() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _reset_handlers() -> None:
    """Gives a fork the default handlers. A reward function may fork a helper, and expect SIGTERM to end it."""
    for number, usual in ((signal.SIGINT, signal.default_int_handler), (signal.SIGTERM, signal.SIG_DFL)):
        if getattr(signal.getsignal(number), "__module__", "").startswith("drivetrain."):
            signal.signal(number, usual)
    _restore_mask()


os.register_at_fork(before=_block_sigterm, after_in_parent=_restore_mask, after_in_child=_reset_handlers)
