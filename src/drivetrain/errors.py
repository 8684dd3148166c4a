"""The ways in which a command ends early on purpose. Any other exception is a bug."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

from drivetrain.activity import current


class DrivetrainError(Exception):
    """A failure whose message is all that the user needs."""

    exit_code = 1

    def __init__(self, *message: object, step: int | None = None) -> None:
        super().__init__(*message)
        self.step = current.step if step is None else step

    def saying(self, message: str) -> Self:
        return type(self)(message, step=self.step)


class InputError(DrivetrainError):
    """The config, the data or the model cannot be used."""

    exit_code = 2


class InputChanged(InputError):
    """The config or an input contradicts the run folder."""


class RunError(DrivetrainError):
    """The run started, and could not go on."""


class RecoverableError(RunError):
    """A call has failed alike on all ranks and changed nothing, so they can all go on."""


class RetryableError(RunError):
    """A failure that a restart may get past. If the next attempt meets the very same, it is taken to recur."""

    kind = "crash"


class Hang(RetryableError):
    """No rank has made progress. What was stuck may still be, in a thread that Python would wait for as it exits."""

    kind = "hang"


class OutOfMemory(RetryableError):
    """A rank has run out of memory, and has recorded settings with which the next attempt needs less."""

    kind = "memory"


class RankLost(RetryableError):
    """A process was ended from outside, so that even the very same again is chance."""


class RankUnresponsive(Hang, RankLost):
    """A process was stopped or cut off from outside."""


class SaveAndAbort(RunError):
    """A failure that all ranks raise together, between updates, so the run can save before it ends."""


class Diverged(SaveAndAbort):
    """Bad numbers that repeat. The weights may be to blame, so saving them deletes no earlier checkpoint."""


class LateInputError(SaveAndAbort, InputError):
    """Bad input that shows only once the run reaches it."""

    exit_code = 2


class CallbackFailed(Exception):
    """Carries a callback's exception, as its cause, past the code that would take it for a fault of the run."""


class StopRequested(Exception):
    """A signal or the time limit has come. All ranks raise it together, between updates."""

    def __init__(self, signal: int) -> None:
        super().__init__(signal)
        self.signal = signal  # 0 for the time limit


class Interrupted(KeyboardInterrupt):
    """Ctrl-C, passed on once the run has saved and said so."""


@contextmanager
def blame(place: object) -> Iterator[None]:
    """Puts a place, such as a file and line, in front of any `InputError` raised inside."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{place}: {error}") from error.__cause__


def first_line(error: BaseException) -> str:
    """The gist of a library's error, for use inside one of ours."""
    return next((line.strip() for line in str(error).splitlines() if line.strip()), type(error).__name__)
