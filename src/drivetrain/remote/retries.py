"""Requests to remote storage: which failures pass, how long they are waited out, and what the others say."""

import errno
import socket
import ssl
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple, TypeVar

from drivetrain.activity import current
from drivetrain.console import log
from drivetrain.errors import DrivetrainError, InputError, first_line
from drivetrain.remote.urls import UrlParts

PATIENCE = 600
"""The seconds for which a request is tried again."""
FIRST_PATIENCE = 60
"""The same for a server that has never answered this process, and whose address may just be wrong."""
STOPPING_PATIENCE = 10
"""The same once a signal has asked the run to stop."""
MIRRORING = "mirroring"
"""The name of the threads that upload while training goes on, and of the phase in which a run waits for them."""

_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 5
_REQUEST_SECONDS = 300  # longer than any library's own timeouts
_SLOWEST = 1e5  # bytes a second
_WARNING_SECONDS = 60
_PASSING_STATUS = (408, 429, 500, 502, 503, 504)
_PASSING_ERRNO = (errno.ENETDOWN, errno.ENETUNREACH, errno.EHOSTDOWN, errno.EHOSTUNREACH, errno.ESTALE)
_PASSING_TYPES = (ConnectionError, TimeoutError, EOFError, socket.gaierror, ssl.SSLEOFError)
# The back ends share no base class for these.
_PASSING_NAMES = ("Connection", "Timeout", "Payload", "IncompleteRead", "Streaming", "HTTPClientError", "error_temp")

Result = TypeVar("Result")


class RemoteError(InputError):
    """A request has failed for good. Its message has no credentials."""


class AccessDenied(RemoteError):
    """The server has refused the credentials. To those who may not list, S3 also says so of a file that is missing."""


class _Wait(NamedTuple):
    deadline: float
    in_background: bool


_waits: dict[object, _Wait] = {}
_answered: set[tuple[str, str]] = set()
_warned: dict[tuple[str, str], float] = {}


def is_awaited() -> bool:
    """Whether training waits for a request that will end by itself. The watchdog takes that for progress."""
    now, waits = time.monotonic(), list(_waits.values())
    return any(now < wait.deadline and (current.phase == MIRRORING or not wait.in_background) for wait in waits)


def attempt(url: UrlParts, verb: str, request: Callable[[], Result], size: int = 0) -> Result:
    """Makes a request that moves about `size` bytes, and makes it again for as long as its failure may pass.

    It raises `FileNotFoundError` or a `RemoteError`. Neither is chained to the library's, which may hold credentials.
    """
    server, pause, failing_since = (url.scheme, url.host), _FIRST_PAUSE, None
    while True:
        try:
            with _waiting(_REQUEST_SECONDS + size / _SLOWEST):
                result = request()
            _answered.add(server)
            return result
        except DrivetrainError:
            raise
        except Exception as error:
            chain = _chain(error)
            passes, reason = _may_pass(chain), url.scrub(_reason(chain))[:300]
        if not passes:
            _answered.add(server)
            raise _lasting(url, verb, chain, reason)
        failing_since = failing_since or time.monotonic()
        patience = STOPPING_PATIENCE if current.stop else PATIENCE if server in _answered else FIRST_PATIENCE
        if time.monotonic() - failing_since >= patience:
            raise RemoteError(f"cannot {verb} {url}, after trying for {patience:g} s: {reason}")
        if pause > _FIRST_PAUSE and time.monotonic() >= _warned.get(server, 0):
            _warned[server] = time.monotonic() + _WARNING_SECONDS
            log.warning(f"cannot {verb} {url}: {reason}. Trying again for up to {patience:g} s")
        with _waiting(_REQUEST_SECONDS):
            time.sleep(pause)
        pause = min(2 * pause, _LONGEST_PAUSE)


@contextmanager
def _waiting(seconds: float) -> Iterator[None]:
    key, in_background = object(), threading.current_thread().name.startswith(MIRRORING)
    _waits[key] = _Wait(time.monotonic() + seconds, in_background)
    try:
        yield
    finally:
        del _waits[key]


def _chain(error: BaseException) -> list[BaseException]:
    """An error and its causes. fsspec reports a web server that is down as a file that is missing."""
    chain = [error]
    while (cause := chain[-1].__cause__) and cause not in chain:
        chain.append(cause)
    return chain


def _status(chain: list[BaseException]) -> int | None:
    """The HTTP status, wherever aiohttp, botocore, Google's or Azure's client or httpx has put it."""
    for error in chain:
        response = getattr(error, "response", None)
        found = [getattr(error, name, None) for name in ("status", "status_code")] if not response else []
        if isinstance(response, dict):
            found.append(response.get("ResponseMetadata", {}).get("HTTPStatusCode"))
        found += [getattr(response, "status_code", None), vars(error).get("code")]
        if status := next((each for each in found if isinstance(each, int) and 400 <= each < 600), None):
            return status
    return None


def _may_pass(chain: list[BaseException]) -> bool:
    if status := _status(chain):
        return status in _PASSING_STATUS or any("RequestTimeout" in str(error) for error in chain)  # S3's is a 400
    if any("CERTIFICATE_VERIFY_FAILED" in str(error) for error in chain):
        return False
    return any(
        isinstance(error, _PASSING_TYPES)
        or getattr(error, "errno", None) in _PASSING_ERRNO
        or any(word in kind.__name__ for kind in type(error).__mro__ for word in _PASSING_NAMES)
        for error in chain
    )


def _reason(chain: list[BaseException]) -> str:
    error = chain[1] if isinstance(chain[0], FileNotFoundError) and chain[1:] else chain[0]
    return getattr(error, "strerror", None) or first_line(error)


def _lasting(url: UrlParts, verb: str, chain: list[BaseException], reason: str) -> Exception:
    status, is_missing = _status(chain), all(isinstance(error, FileNotFoundError) for error in chain)
    if (status == 404 or is_missing) and verb != "write":
        return FileNotFoundError(errno.ENOENT, "No such file or directory", str(url))
    if status in (401, 403) or any("Credentials" in type(error).__name__ for error in chain):
        return AccessDenied(f"cannot {verb} {url}: {reason}; check the credentials, and what they allow")
    return RemoteError(f"cannot {verb} {url}: {reason}")
