"""Imports what a user names as `file.py:name` or `module:name`, and has what it takes to run it."""

import asyncio
import functools
import importlib
import os
import sys
import threading
import traceback
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle

from drivetrain.errors import InputError, first_line

_PACKAGE = str(Path(__file__).parent)
_STARTING = threading.Lock()


def run_file(path: Path) -> ModuleType:
    """Runs a file as a module of its own. As for a script, the files beside it can be imported."""
    module = ModuleType(f"_user_{path.stem}")
    sys.modules[module.__name__] = module
    module.__file__ = str(path)
    cloudpickle.register_pickle_by_value(module)  # workers cannot import it by that name
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    # From the source, since cached bytecode misses a quick edit that keeps the file's size.
    exec(compile(path.read_bytes(), path, "exec"), module.__dict__)
    return module


def import_user_object(name: str, run: Callable[[Path], Any] = run_file) -> Any:
    """The object, or None if its module has no such name."""
    place, _, attribute = name.rpartition(":")
    path = Path(place).expanduser().absolute()
    if place.endswith(".py") and not path.is_file():
        raise InputError(f"the file {place} does not exist")
    try:
        module = run(path) if place.endswith(".py") else importlib.import_module(place)
    except (Exception, SystemExit) as error:
        raise InputError(f"importing {place} raised {describe_error(error)}") from error
    return getattr(module, attribute, None)


@functools.cache
def _loop_of(process: int) -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


def event_loop() -> asyncio.AbstractEventLoop:
    """The loop for async functions. It has a thread of its own, because a notebook's thread runs one already."""
    with _STARTING:
        return _loop_of(os.getpid())  # a fork has no copy of that thread


def describe_error(error: BaseException) -> str:
    """An exception in one line, with the user's own line of code, which is the innermost that is no library's."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(_PACKAGE)]
    own = [frame for frame in frames if not frame.filename.startswith((sys.base_prefix, sys.prefix, "<"))]
    place = f" at {own[-1].filename}:{own[-1].lineno}" if own else ""
    return f"{type(error).__name__}{place} ({first_line(error):.300})"
