"""A user's tools and environments, as TRL takes them, with the schemas that a prompt shows."""

import inspect
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from drivetrain import user_code
from drivetrain.config.rollouts import EpisodeConfig, Function, function_name
from drivetrain.data.readers.files import Row
from drivetrain.errors import InputError, blame, first_line
from drivetrain.rollouts.tools.call_format import Schema

Tool = Callable[..., Any]


class Toolbox:
    """The functions of `online.tools`, and the factories of `online.environment` by name."""

    def __init__(self, settings: EpisodeConfig, run_file: Callable[[Path], Any]) -> None:
        def load(key: str, given: Function) -> Any:
            with blame(f"online.{key} {function_name(given)}"):
                if callable(given):
                    return given
                if ":" not in given:
                    raise InputError("expected file.py:name or module:name")
                if (found := user_code.import_user_object(given, run_file)) is None:
                    raise InputError(f"{given.rpartition(':')[0]} has no {given.rpartition(':')[2]!r}")
                return found

        self.tools: list[Tool] = [load("tools", each) for each in settings.tools]
        given: Any = settings.environment or {}
        given = given if isinstance(given, dict) else load("environment", given)
        named = given.items() if isinstance(given, dict) else [(None, given)]
        self.factories: dict[str | None, Callable[[], Any]] = {name: load("environment", each) for name, each in named}
        if not all(map(callable, (*self.tools, *self.factories.values()))):
            raise InputError("online.tools takes functions, and online.environment a class or another factory")
        self._schemas: dict[Any, Schema] = {}

    def factory_of(self, row: Row) -> str | None:
        """The name of a row's factory. A lone one has none."""
        if not self.factories or None in self.factories:
            return None
        if not (isinstance(name := row.get("environment"), str) and name in self.factories):
            raise InputError(
                f"its environment is {name!r:.40}, but online.environment has {', '.join(map(str, self.factories))}"
            )
        return name

    def tools_with(self, environment: Any) -> dict[str, Tool]:
        """The tools of an episode by name: the plain ones, and the public methods of any environment."""
        kind = environment if inspect.isclass(environment) else type(environment)
        names = [name for name, _ in inspect.getmembers(kind, inspect.isfunction) if not name.startswith("_")]
        methods = {name: getattr(environment, name) for name in names if name not in ("reset", "get_reward")}
        tools = {getattr(tool, "__name__", ""): tool for tool in self.tools} | methods
        if len(tools) < len(self.tools) + len(methods):
            raise InputError("two tools have the same name, so a call could mean either")
        return tools

    def schemas(self, tools: Iterable[Tool]) -> list[Schema]:
        """What a prompt says of these tools, from their type hints and docstrings."""
        from transformers.utils import get_json_schema

        found = []
        for tool in tools:
            if (key := getattr(tool, "__func__", tool)) not in self._schemas:
                try:
                    self._schemas[key] = get_json_schema(tool)
                except Exception as error:  # it evaluates the user's annotations
                    raise InputError(
                        f"the tool {function_name(tool).rpartition(':')[2]} needs a type hint for each argument, and a "
                        f"docstring with an `Args:` section: {first_line(error)}"
                    ) from None
            found.append(self._schemas[key])
        return found
