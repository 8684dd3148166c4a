"""The sections that say how replies are scored, and which tools a model may call on the way."""

from collections.abc import Callable
from typing import Annotated, Any, Self

from pydantic import (
    NonNegativeFloat,
    NonNegativeInt,
    PlainSerializer,
    PositiveFloat,
    PositiveInt,
    PrivateAttr,
    model_validator,
)

from drivetrain.code_fingerprint import code_parts
from drivetrain.config.base import ConfigSection, Name, OneOrMore
from drivetrain.config.sections import SamplingConfig


def function_name(function: str | Callable[..., Any]) -> str:
    """How a user's function is recorded and spoken of."""
    if isinstance(function, str):
        return function
    function = getattr(function, "func", function)  # that of a partial
    return f"{function.__module__}:{getattr(function, '__name__', type(function).__name__)}"


Function = Annotated[Name | Callable[..., Any], PlainSerializer(function_name)]


class _WithCode(ConfigSection):
    """A section that names a user's functions, or holds them."""

    _code: dict[int, list[str]] = PrivateAttr(default_factory=dict)

    @property
    def functions(self) -> tuple[Function, ...]:
        return ()

    def model_post_init(self, context: Any) -> None:
        """Reads the code of the functions that are given as objects now, since a worker's copies have no source."""
        self._code = {place: code_parts(each) for place, each in enumerate(self.functions) if callable(each)}

    def code(self) -> list[str]:
        """The code of all the functions, for a fingerprint."""
        return [part for place, each in enumerate(self.functions) for part in self._code.get(place) or code_parts(each)]


class RewardConfig(_WithCode):
    """The `reward` section: the functions and models that score replies."""

    function: Annotated[tuple[Function, ...], OneOrMore] = ()
    """`file.py:name`, `module:name`, `exact_answer` or `no_stop_penalty`, or a list of them."""
    model: Annotated[tuple[Name, ...], OneOrMore] = ()
    """A sequence classifier's hub id or folder, or the folder of a `reward` run, or a list of them."""
    label: Name | None = None
    """For a classifier with several labels, the one whose log-odds are the reward; of two, by default the second."""
    weights: Annotated[tuple[float, ...], OneOrMore] = ()
    """A factor for each function and then for each model; 1 by default."""

    @property
    def functions(self) -> tuple[Function, ...]:
        return self.function

    @property
    def count(self) -> int:
        """The number of functions and models."""
        return len(self.function) + len(self.model)

    @model_validator(mode="after")
    def _agree(self) -> Self:
        if self.weights and (len(self.weights) != self.count or not any(self.weights)):
            raise ValueError(
                f"weights needs one number for each of the {self.count} functions and models, not all zero"
            )
        if self.label and not self.model:
            raise ValueError("label has no effect without reward.model")
        return self


class EpisodeConfig(_WithCode):
    """The `online` section's keys for episodes, in which the model calls tools and reads their results."""

    tools: Annotated[tuple[Function, ...], OneOrMore] = ()
    """Functions that the model may call, each as `file.py:name` or `module:name`. They need type hints and a docstring,
    as TRL's `tools` do."""
    environment: Function | dict[Name, Function] | None = None
    """A class or another factory of environments, as TRL's `environment_factory`. With a table of several, each row's
    `environment` column chooses."""
    max_turns: PositiveInt | None = None
    """The most turns that the model takes in an episode. By default only `sampling.max_new_tokens` ends one."""
    tool_timeout: PositiveFloat = 60
    """Seconds after which a tool's call is given up, and the model is told so."""

    @property
    def functions(self) -> tuple[Function, ...]:
        factories = self.environment if isinstance(self.environment, dict) else {"": self.environment}
        return (*self.tools, *filter(None, factories.values()))

    @model_validator(mode="after")
    def _has_tools(self) -> Self:
        for key in ("max_turns", "tool_timeout") if not self.functions else ():
            if getattr(self, key) != EpisodeConfig.model_fields[key].default:
                raise ValueError(f"{key} has no effect without online.tools or online.environment")
        return self


class SavedEpisodeConfig(EpisodeConfig):
    """The `online` section of a run, which keeps some of its rollouts."""

    saved_prompts: NonNegativeInt = 2
    """How many prompts of each round and evaluation go to `samples.jsonl`, with their replies and rewards."""


class GreedySamplingConfig(SamplingConfig):
    """The `sampling` section of an evaluation."""

    temperature: NonNegativeFloat = 0.0
    """0 is greedy. With several samples the default is 1."""

    @model_validator(mode="before")
    @classmethod
    def _samples_differ(cls, given: Any) -> Any:
        return {"temperature": 1.0} | given if isinstance(given, dict) and given.get("samples", 1) != 1 else given
