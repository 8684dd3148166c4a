"""A client of torchrun's store that gives up when the store's host is lost."""

import math
import threading
from concurrent.futures import Future
from typing import Any

import torch.distributed as dist

from drivetrain.errors import first_line

_SLICE_SECONDS = 0.5


class StoreLost(Exception):
    """The store does not answer, or has closed its connection."""


def silence_limit(timeout: float) -> float:
    """The seconds after which a silent host counts as lost. It need not work to answer, so a minute is plenty."""
    return min(max(timeout, 15), 60) if timeout else math.inf


class TimedStore:
    """A store whose calls raise `StoreLost` after `patience` seconds.

    A `TCPStore` has no timeout for a reply, so it waits for a lost host until TCP gives up: a quarter of an hour.
    """

    def __init__(self, store: dist.Store, host: str, patience: float) -> None:
        self.store, self.host, self.patience = store, host, patience
        self._caller: threading.Thread | None = None

    def under(self, prefix: str) -> "TimedStore":
        return TimedStore(dist.PrefixStore(prefix, self.store), self.host, self.patience)

    def set(self, key: str, value: str) -> None:
        self._call("set", key, value)

    def set_once(self, key: str, value: str) -> str:
        """Sets a key unless it has a value, and returns the value that it then has."""
        return self._call("compare_set", key, "", value).decode()

    def append(self, key: str, value: str) -> None:
        self._call("append", key, value)

    def add(self, key: str, amount: int) -> int:
        """Adds to a counter, which starts at 0, and returns its value."""
        return self._call("add", key, amount)

    def get(self, key: str) -> str:
        """A key's value, which is empty if it has none yet."""
        return self._call("get", key).decode() if self._call("check", [key]) else ""

    def get_all(self, keys: list[str]) -> list[str]:
        """The values of those keys that have one."""
        present = keys if self._call("check", keys) else [key for key in keys if self._call("check", [key])]
        return [value.decode() for value in self._call("multi_get", present)] if present else []

    def _call(self, method: str, *arguments: Any) -> Any:
        """Calls the store in a thread, which has ended by the time this returns, so the process can still fork."""
        outcome = Future[Any]()

        def call() -> None:
            try:
                outcome.set_result(getattr(self.store, method)(*arguments))
            except Exception as error:
                outcome.set_exception(error)

        if not (self._caller and self._caller.is_alive()):  # otherwise an earlier call still holds the connection
            self._caller, waited = threading.Thread(target=call, daemon=True), 0.0
            self._caller.start()
            while self._caller.is_alive() and waited < self.patience:  # in slices, so that a suspension counts as one
                self._caller.join(_SLICE_SECONDS)
                waited += _SLICE_SECONDS
        if not outcome.done():
            raise StoreLost(
                f"{self.host}, which has torchrun's store, has not answered for {self.patience:g} s, "
                "so it is down or the network is cut"
            )
        try:
            return outcome.result()
        except dist.DistError as error:
            cause = first_line(error).partition(". ")[0]
            raise StoreLost(f"torchrun's store on {self.host} has gone ({cause})") from None
