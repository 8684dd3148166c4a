"""Imports what a user names as `file.py:name` or `module:name`."""

import importlib
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle

from drivetrain.errors import InputError, first_line


def import_user_object(name: str) -> Any:
    """The object, or None if its module has no such name."""
    place, _, attribute = name.rpartition(":")
    path = Path(place).expanduser().absolute()
    if place.endswith(".py") and not path.is_file():
        raise InputError(f"the file {place} does not exist")
    try:
        module = run_file(path) if place.endswith(".py") else importlib.import_module(place)
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        raise InputError(f"importing {place} raised {type(error).__name__}: {first_line(error)}") from error
    return getattr(module, attribute, None)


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
