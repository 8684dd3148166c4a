"""Makes a `Session`'s calls on every rank, from the user's own process."""

import atexit
import pickle
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from queue import SimpleQueue
from typing import Any

import cloudpickle

from drivetrain.commands.client_session import Session
from drivetrain.commands.config import SessionConfig
from drivetrain.engine.hardware import choose_device
from drivetrain.errors import InputError, RecoverableError, RunError, first_line
from drivetrain.launch import torchrun
from drivetrain.launch.process import ask_launcher
from drivetrain.launch.start import launch, runs_here
from drivetrain.parallel.mesh import Mesh


@contextmanager
def open_session(config: SessionConfig) -> Iterator[Callable[..., Any]]:
    """Yields a function that takes a method's name and arguments, and gives its result."""
    if torchrun.world_size():
        raise InputError("`load` starts its own workers, so run it without torchrun, and set parallel.workers")
    if runs_here(config):
        yield Session(config, Mesh(choose_device(config.device))).call
        return
    workers = _Workers(config)
    try:
        workers.receive()  # they have loaded the model
        atexit.register(workers.close)  # before multiprocessing's own hook, which would wait for them forever
        yield workers.call
    finally:
        atexit.unregister(workers.close)
        workers.close()


class _Workers:
    """Local ranks, supervised by a thread of this process. Rank 0 sends it each result, and gets the next call."""

    def __init__(self, config: SessionConfig) -> None:
        self._calls, self._results = SimpleQueue[Any](), SimpleQueue[Any]()
        self._busy = True  # a result is yet to be received
        self._thread = threading.Thread(target=self._supervise, args=(config,), daemon=True)
        self._thread.start()

    def call(self, *call: Any) -> Any:
        if self._busy:  # the caller was interrupted while it waited for the last call
            self.receive()
        if not self._thread.is_alive():
            raise RunError("the workers have ended after an error; load the model again")
        try:
            pickled = cloudpickle.dumps(call)
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            raise InputError(f"the arguments cannot be sent to the workers: {first_line(error)}") from None
        self._busy = True
        self._calls.put(pickled)
        return self.receive()

    def receive(self) -> Any:
        result, is_last = self._results.get()
        self._busy = False
        if is_last:
            self._thread.join()
        if isinstance(result, BaseException):
            raise result
        return result

    def close(self) -> None:
        self._calls.put(None)
        self._thread.join()

    def _supervise(self, config: SessionConfig) -> None:
        try:
            launch(partial(_serve, config), config, rpc_handler=self._answer)
        except BaseException as error:
            self._results.put((error, True))

    def _answer(self, result: Any) -> Any:
        self._results.put((result, False))
        return self._calls.get()


def _serve(config: SessionConfig, mesh: Mesh) -> None:
    """What each rank runs. Bad input that all ranks refuse alike goes back to the caller, and they go on."""
    session, result = Session(config, mesh), None
    while pickled := mesh.world.broadcast_object(ask_launcher(result) if mesh.is_rank0 else None):
        try:
            result = session.call(*pickle.loads(pickled))
        except (InputError, RecoverableError) as error:
            if session.in_step:  # other ranks may be waiting in its collectives
                raise
            result = error
