"""Calls from the policy's ranks to those of another role, which answer them in order.

Only the two first ranks exchange messages, and each shares what it gets with its own role's ranks. The policy's first
rank does so in threads, so that it can train while a call is under way.
"""

import logging
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import torch.distributed as dist

from drivetrain.activity import IDLE, current, phase
from drivetrain.console import log
from drivetrain.errors import SaveAndAbort
from drivetrain.parallel.comm_stats import comm_stats
from drivetrain.parallel.group import Group
from drivetrain.parallel.mesh import Mesh

Value = TypeVar("Value")


@dataclass(frozen=True)
class _Call:
    """A function for a role to call with its worker and the arguments."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    step: int
    opens: bool  # the result is the worker for later calls, and stays with the role


@dataclass(frozen=True)
class _Dismissal:
    """The last message that a role gets."""

    result: Any


@dataclass
class _Answer:
    """How a call has ended."""

    value: Any = None
    error: SaveAndAbort | None = None
    messages: list[tuple[int, str]] = field(default_factory=list)  # for the log, with their levels
    signal: int = 0  # one that has asked the role's first rank to stop


class Pending(Generic[Value]):
    """The result of a call, which may still be under way. It can be an argument of a further call."""

    def __init__(self, role: "RemoteRole | None" = None) -> None:
        self._role, self._answer = role, Future[_Answer]()
        self._shared: _Answer | None = None

    @classmethod
    def of(cls, value: Value) -> "Pending[Value]":
        """A result that every rank has already."""
        pending = cls()
        pending._shared = _Answer(value)
        pending._answer.set_result(pending._shared)
        return pending

    def result(self) -> Value:
        """Waits for the value, or raises the call's error. All of the policy's ranks must call it."""
        if self._shared is None:
            assert self._role
            self._shared = self._role.share(self._answer)
        return _value(self._shared)

    def on_rank0(self) -> Value:
        """`result` for any thread of the policy's first rank alone."""
        return _value(self._answer.result())


class RemoteRole:
    """Another role's ranks, as the policy's see them. All of those make the same calls."""

    def __init__(self, name: str, mesh: Mesh) -> None:
        self.name, self._world, self._link = name, mesh.world, mesh.links.get(name)
        self._last: Pending[Any] = Pending.of(None)

    def open(self, make: Callable[..., Any], *arguments: Any) -> None:
        """Has the role replace its worker by `make(worker, *arguments)`."""
        self._start(_Call(make, arguments, current.step, opens=True))

    def call(self, method: Callable[..., Value], *arguments: Any) -> Pending[Value]:
        """Has the role run a method of its worker, after all earlier calls. The result is its first rank's."""
        return self._start(_Call(method, arguments, current.step, opens=False))

    def wait(self) -> None:
        """Waits until the role has answered every call, be it with an error."""
        self.share(self._last._answer)

    def share(self, answer: Future[_Answer]) -> _Answer:
        """Waits for an answer, and gives it to all of the policy's ranks."""
        found = _Answer()
        with phase(f"a call to {self.name}.workers"):
            if self._link:
                with comm_stats.waiting(self._link.ranks[1:]):
                    found = answer.result()
            return self._world.broadcast_object(found)

    def _start(self, call: _Call) -> Pending[Any]:
        before, self._last = self._last, Pending(self)
        if self._link:
            threading.Thread(target=self._relay, args=(call, before, self._last._answer), daemon=True).start()
        return self._last

    def _relay(self, call: _Call, before: Pending[Any], outcome: Future[_Answer]) -> None:
        """Sends a call once the one before it is answered and its arguments are there, and waits for its answer."""
        assert self._link
        try:
            wait([before._answer])
            arguments = tuple(each.on_rank0() if isinstance(each, Pending) else each for each in call.arguments)
            _send(self._link, _Call(call.function, arguments, call.step, call.opens))
            answer = _receive(self._link)
        except SaveAndAbort as error:  # an argument's
            answer = _Answer(error=error)
        except BaseException as error:
            outcome.set_exception(error)
            return
        for level, message in answer.messages:
            log.log(level, message)
        current.stop = current.stop or answer.signal
        outcome.set_result(answer)


def serve(mesh: Mesh, worker: Any) -> Any:
    """What a rank of another role than the policy runs. It answers calls, and returns what `dismiss` was given.

    A `SaveAndAbort` is an answer, since all ranks raise one together. Any other error ends the rank, and so the job.
    """
    link, current.stoppable = mesh.links.get(mesh.role), True
    while True:
        message = None
        with phase(IDLE):
            if link:
                with comm_stats.waiting(link.ranks[:1]):
                    message = _receive(link)
            message = mesh.world.broadcast_object(message)
        if isinstance(message, _Dismissal):
            return message.result
        assert isinstance(message, _Call)
        current.step, answer = message.step, _Answer()
        current.stepped()
        try:
            with _logging_to(answer.messages):
                value = message.function(worker, *message.arguments)
            worker, answer.value = (value, None) if message.opens else (worker, value)
        except SaveAndAbort as error:
            if message.opens:
                raise
            answer.error = error
        answer.signal = max(mesh.world.all_gather_object(current.stop))
        if link:
            _send(link, answer)


def dismiss(mesh: Mesh, result: Any) -> None:
    """Ends every other role's `serve`. No call may be under way."""
    for link in mesh.links.values():
        _send(link, _Dismissal(result))


def _value(answer: _Answer) -> Any:
    if answer.error:
        raise answer.error
    return answer.value


def _send(link: Group, message: Any) -> None:
    dist.send_object_list([message], link.ranks[1 - link.rank], link.process_group)


def _receive(link: Group) -> Any:
    box = [None]
    dist.recv_object_list(box, link.ranks[1 - link.rank], link.process_group)
    return box[0]


class _Collector(logging.Handler):
    """Adds each record to a list, as its level and its message."""

    def __init__(self, messages: list[tuple[int, str]]) -> None:
        super().__init__()
        self.messages = messages

    def emit(self, record: logging.LogRecord) -> None:
        self.messages.append((record.levelno, record.getMessage()))


@contextmanager
def _logging_to(messages: list[tuple[int, str]]) -> Iterator[None]:
    """Collects what is logged, which on any rank but the job's first would be dropped."""
    handlers, log.handlers, disabled = log.handlers, [_Collector(messages)], logging.root.manager.disable
    logging.disable(logging.NOTSET)
    try:
        yield
    finally:
        log.handlers = handlers
        logging.disable(disabled)
