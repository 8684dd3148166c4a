"""The parts of a user's code that its behaviour depends on, as text to be hashed. None of it is run."""

import ast
import hashlib
import importlib.util
import inspect
import re
import sysconfig
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import CodeType
from typing import Any


def code_parts(function: str | Callable[..., Any]) -> list[str]:
    """The code of a function, or of one that is named as `file.py:name` or `module:name`, with what it uses."""
    return _named(function) if isinstance(function, str) else list(_callable(function, set()))


def hash_parts(parts: list[str]) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()


def _named(name: str) -> list[str]:
    """The code behind a name. Loading the function says what is wrong with a name that leads nowhere."""
    place, _, attribute = name.rpartition(":")
    if place and not place.endswith(".py"):
        with suppress(Exception):  # finding a module imports its package
            place = importlib.util.find_spec(place).origin or ""  # type: ignore[union-attr]
    return [attribute, *(_file(Path(place).expanduser(), set()) if place else ())]


def _file(path: Path, seen: set[Path]) -> Iterator[str]:
    """A file's code without the comments, and that of the files beside it which it imports."""
    if path.absolute() in seen:
        return
    seen.add(path.absolute())
    try:
        tree = ast.parse(path.read_bytes())
    except (OSError, SyntaxError, ValueError):
        return
    yield ast.unparse(tree)
    for node in (node for node in ast.walk(tree) if isinstance(node, ast.Import | ast.ImportFrom)):
        package = getattr(node, "module", None) or ""
        for module in (package, *(f"{package}.{each.name}" for each in node.names)):
            if not (parts := [part for part in module.split(".") if part]):
                continue
            folders = path.absolute().parents
            roots = [folders[min(max(getattr(node, "level", 0) - 1, 0), len(folders) - 1)]]
            roots += [folder.parent for folder in folders if folder.name == parts[0]]  # it imports its own package
            for stem in (root.joinpath(*parts) for root in roots):
                yield from _file(Path(f"{stem}.py"), seen)
                yield from _file(stem / "__init__.py", seen)


def _callable(function: Any, seen: set[int]) -> Iterator[str]:
    """A function's source, with the constants and the user's own code that it uses."""
    if id(function) in seen:
        return
    seen.add(id(function))
    if isinstance(function, partial):
        yield from _callable(function.func, seen)
        yield re.sub(r" at 0x\w+", "", repr((function.args, function.keywords)))
        return
    if not inspect.isfunction(function := inspect.unwrap(function)):  # a method, or an object that can be called
        owner = getattr(function, "__self__", function)
        yield repr({name: value for name, value in getattr(owner, "__dict__", {}).items() if _is_constant(value)})
        function = getattr(function, "__func__", None) or getattr(type(owner), "forward", None) or type(owner).__call__
        if not inspect.isfunction(function):
            return
    codes = list(_codes(function.__code__))
    try:
        yield inspect.getsource(function)
    except OSError:  # it was typed at a prompt
        yield repr([(code.co_code, code.co_names, list(filter(_is_constant, code.co_consts))) for code in codes])
    used = [function.__globals__.get(name) for code in codes for name in code.co_names]
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # it has no value yet
            used.append(cell.cell_contents)
    for value in (*used, function.__defaults__, *(function.__kwdefaults__ or {}).values()):
        if not inspect.isfunction(value):  # such as a function under `drivetrain.loss`
            value = getattr(value, "__dict__", {}).get("__wrapped__", value)
        if _is_constant(value):
            yield repr(value)
        elif inspect.isfunction(value) and (value.__module__ == function.__module__ or _own_file(value)):
            yield from _callable(value, seen)
        elif inspect.ismodule(value) and (path := _own_file(value)):
            yield from _file(path, set())
        elif inspect.isclass(value) and _own_file(value):
            for member in filter(inspect.isroutine, vars(value).values()):
                yield from _callable(getattr(member, "__func__", member), seen)
    yield from _assignments(function, {name for code in codes for name in code.co_names})


def _own_file(value: Any) -> Path | None:
    """Where a function, class or module is written, unless that is in Python or an installed package."""
    try:
        path = Path(inspect.getfile(value))
    except (TypeError, OSError):
        return None
    installed = (Path(sysconfig.get_path("stdlib")), Path(__file__).parent)
    is_installed = {"site-packages", "dist-packages"} & set(path.parts) or any(map(path.is_relative_to, installed))
    return None if is_installed else path


def _assignments(function: Any, names: set[str]) -> Iterator[str]:
    """How its file sets the lists, sets and dicts among these names. Their values may have become state since."""
    names = {name for name in names if isinstance(function.__globals__.get(name), list | set | frozenset | dict)}
    with suppress(OSError, SyntaxError, ValueError):
        for node in ast.parse(Path(function.__code__.co_filename).read_bytes()).body if names else ():
            targets = getattr(node, "targets", [getattr(node, "target", None)])
            if any(isinstance(target, ast.Name) and target.id in names for target in targets):
                yield ast.unparse(node)


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _codes(inner)


def _is_constant(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_constant, value))
    return isinstance(value, str | bytes | int | float | re.Pattern)
