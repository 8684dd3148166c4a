"""The thread in which one episode's environment and tools run."""

import asyncio
import ctypes
import inspect
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from drivetrain.user_code import event_loop


class ToolWorker:
    """Runs jobs in order, so an environment always meets the same thread. A coroutine goes on in the event loop.

    Unlike an executor's, its thread does not keep Python from exiting if a job never ends.
    """

    def __init__(self) -> None:
        self.environment: Any = None
        self._jobs = queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None]()
        self._is_busy = False
        self._coroutines: list[Future[Any]] = []
        self._thread = threading.Thread(target=self._serve, daemon=True)

    def submit(self, job: Callable[[], Any]) -> Future[Any]:
        if self._thread.ident is None:
            self._thread.start()
        self._jobs.put((job, future := Future[Any]()))
        return future

    def close(self) -> None:
        """Cancels its coroutines, and lets the thread end once it has done its jobs."""
        for running in list(self._coroutines):
            running.cancel()
        self._jobs.put(None)

    def interrupt(self) -> None:
        """Raises `SystemExit` in a job that is running Python code. A loop would otherwise slow all later steps."""
        if self._is_busy and self._thread.ident:
            ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(self._thread.ident), ctypes.py_object(SystemExit))

    def _serve(self) -> None:
        while taken := self._jobs.get():
            job, future = taken
            if not future.set_running_or_notify_cancel():
                continue
            try:
                self._is_busy = True
                result = job()
            except BaseException as error:  # a tool may even call `exit`
                future.set_exception(error)
                continue
            finally:
                self._is_busy = False
            if inspect.iscoroutine(result):
                running = asyncio.run_coroutine_threadsafe(_settle(future, result), event_loop())
                self._coroutines = [each for each in self._coroutines if not each.done()] + [running]
            else:
                future.set_result(result)


async def _settle(future: Future[Any], coroutine: Any) -> None:
    """Gives a future a coroutine's result."""
    try:
        future.set_result(await coroutine)
    except BaseException as error:  # an `exit` would otherwise stop the loop
        future.set_exception(error)
