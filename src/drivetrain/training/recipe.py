"""The record by which everything else knows a recipe. Importing it, or any recipe's record, needs no torch."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from drivetrain.config.recipe import RecipeConfig

if TYPE_CHECKING:
    from drivetrain.checkpoints.source import ModelSource
    from drivetrain.data.example import Example
    from drivetrain.planning.workload import Workload
    from drivetrain.training.batch_source import BatchSource
    from drivetrain.training.run import Run


@dataclass(frozen=True)
class Recipe:
    """A way of training: its settings, how it reads its data, and its loop. Each function takes the config first."""

    config: type[RecipeConfig]
    summary: str
    read: Callable[[Any, ModelSource], BatchSource]
    train: Callable[[Any, Run], None]
    workload: Callable[[Any, Workload, list[Example]], Workload] | None = None
    """Corrects the estimates' view of a step, given a sample of the data. By default it is one pass over its rows."""
    fingerprints: Callable[[Any, ModelSource, BatchSource], dict[str, str]] | None = None
    """Those of its inputs besides the models and the data. A run is not resumed if one of them has changed."""
    example: str = ""
    """The flags of a typical command, for `--help`."""
    main_settings: str = ""
    """The keys that `--help` shows, with spaces between them."""

    @property
    def name(self) -> str:
        return self.config.recipe


@dataclass(frozen=True)
class Lazy:
    """A function named as `module:name`. Its module, and with it torch, is imported only when it is called."""

    name: str

    def __call__(self, *arguments: Any) -> Any:
        return resolve_name(self.name)(*arguments)
