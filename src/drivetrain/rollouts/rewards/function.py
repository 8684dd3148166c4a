"""A user's reward function, called as TRL calls it."""

import asyncio
import copy
import inspect
import math
import statistics
from collections.abc import Callable, Iterable, Mapping
from itertools import groupby
from numbers import Real
from pathlib import Path
from typing import Any

from drivetrain import user_code
from drivetrain.activity import phase
from drivetrain.config.rollouts import function_name
from drivetrain.data.prompt import Prompt
from drivetrain.errors import InputError, SaveAndAbort, blame
from drivetrain.rollouts.groups import Rollout
from drivetrain.rollouts.rewards.shipped import ANSWER_COLUMNS, SHIPPED, exact_answer, row_answer
from drivetrain.user_code import describe_error, event_loop

_STANDARD = ("prompts", "completions", "completion_ids", "stopped", "trainer_state", "log_metric", "log_extra")


class _RewardError(Exception):
    """A reward function raised, or returned something unusable. The message says what it did."""

    def __init__(self, message: str, index: int | None = None) -> None:
        super().__init__(message)
        self.index = index  # of the reply, if that is known


class RewardFunction:
    """A loaded reward function, with the names of the arguments that it takes."""

    def __init__(
        self,
        given: str | Callable[..., Any],
        prompts: Iterable[Prompt],
        run_file: Callable[[Path], Any],
        has_environments: bool = False,
    ) -> None:
        """Refuses a function that needs a column which no row has."""
        self.name, self._logged = function_name(given), dict[str, list[float]]()
        with blame(f"reward.function {self.name}"):
            self.function = _load(given, run_file) if isinstance(given, str) else given
            self.has_environments, columns = has_environments, {name: None for prompt in prompts for name in prompt.row}
            self.arguments = _arguments(self.function, columns | ({"environments": None} if has_environments else {}))
            for prompt in prompts if self.function is exact_answer else ():
                if not row_answer(prompt.row):
                    raise InputError(f"{prompt.origin} has no answer in any of {', '.join(ANSWER_COLUMNS)}")

    @property
    def metrics(self) -> dict[str, float]:
        """The means of what it passed to `log_metric` in its last call."""
        return {f"reward/{name}": statistics.fmean(values) for name, values in self._logged.items()}

    def __call__(self, rollouts: list[Rollout], state: Any) -> list[float | None]:
        """Each rollout's score. None says that the function does not apply to a reply."""
        self._logged = {}
        try:
            return self._scores(rollouts, state)
        except _RewardError as failure:
            what = self._located(failure, rollouts, state)
            raise SaveAndAbort(f"the reward function {self.name} {what}") from failure.__cause__

    def _located(self, failure: _RewardError, rollouts: list[Rollout], state: Any) -> str:
        """A failure's message with the row to blame. Each row is tried alone, until one fails too."""
        if failure.index is not None:
            return f"{failure} for a reply to {rollouts[failure.index].prompt.origin}"
        repeatable = [] if self.has_environments else rollouts  # it may call an environment's tools
        for prompt, group in groupby(repeatable, lambda rollout: rollout.prompt):
            try:
                self._scores(list(group), state)
            except _RewardError as again:
                return f"{again if again.__cause__ else failure}, on {prompt.origin}"
        return f"{failure}, on the batch that starts at {rollouts[0].prompt.origin}"

    def _scores(self, rollouts: list[Rollout], state: Any) -> list[float | None]:
        """Calls the function once, and checks its result."""
        arguments = self._keywords(rollouts, state)
        try:
            with phase(f"the reward function {self.name}", foreign=True):
                result = self.function(**arguments)
                if inspect.iscoroutine(result):
                    result = asyncio.run_coroutine_threadsafe(result, event_loop()).result()
                listed = isinstance(result, Iterable) and not isinstance(result, str | bytes | Mapping | set)
                scores = list(result) if listed else None
        except (Exception, SystemExit) as error:
            raise _RewardError(f"raised {describe_error(error)}") from error
        if scores is None or len(scores) != len(rollouts):
            found = f"{result!r:.60}" if scores is None else f"a list of {len(scores)}"
            raise _RewardError(f"returned {found} instead of a reward for each of {len(rollouts)} replies")
        return [_number(score, index) for index, score in enumerate(scores)]

    def _keywords(self, rollouts: list[Rollout], state: Any) -> dict[str, Any]:
        """The keyword arguments of a call."""

        def log_metric(name: str, value: float) -> None:
            if math.isfinite(value):
                self._logged.setdefault(name, []).append(float(value))

        def log_extra(name: str, values: list[Any]) -> None:
            for rollout, value in zip(rollouts, values, strict=True):
                plain = isinstance(value, str | int | None) or (isinstance(value, float) and math.isfinite(value))
                rollout.notes[str(name)] = value if plain else str(value)

        prompts = [rollout.prompt.as_given for rollout in rollouts]
        completions = [
            rollout.text if isinstance(prompt, str) and not rollout.transcript else copy.deepcopy(rollout.messages)
            for rollout, prompt in zip(rollouts, prompts, strict=True)
        ]
        ids, stopped = [list(r.reply.tokens) for r in rollouts], [r.reply.stopped for r in rollouts]
        own = dict(zip(_STANDARD, (prompts, completions, ids, stopped, state, log_metric, log_extra), strict=True))
        own |= {"environments": [r.environment for r in rollouts]} if self.has_environments else {}
        columns = {name: [r.prompt.row.get(name) for r in rollouts] for name in self.arguments if name not in own}
        # Copies, because a function that edits its arguments would otherwise change the data for later epochs.
        columns = {name: list(map(copy.deepcopy, values)) for name, values in (columns | {"prompts": prompts}).items()}
        return {name: (own | columns)[name] for name in self.arguments}


def environment_scores(returned: list[Any], rollouts: list[Rollout]) -> list[float | None]:
    """What each rollout's `get_reward` returned, checked as a function's scores are."""
    try:
        return [_number(score, index) for index, score in enumerate(returned)]
    except _RewardError as failure:
        origin = rollouts[failure.index or 0].prompt.origin
        raise SaveAndAbort(f"the environment's get_reward {failure} for a reply to {origin}") from None


def _load(name: str, run_file: Callable[[Path], Any]) -> Callable[..., Any]:
    """The function that a shipped name, `file.py:name` or `module:name` stands for."""
    if name in SHIPPED:
        return SHIPPED[name]
    place, _, attribute = name.rpartition(":")
    if not place:
        raise InputError(f"expected file.py:name, module:name, {' or '.join(SHIPPED)}")
    function = user_code.import_user_object(name, run_file)
    if not callable(function) or inspect.isclass(function):
        raise InputError(f"{place} has no function {attribute!r}")
    return function


def _arguments(function: Callable[..., Any], columns: Mapping[str, Any]) -> list[str]:
    """The names to call a function with: all that there are if it takes any keyword, and otherwise its own."""
    offered = [*_STANDARD, *(name for name in columns if name not in _STANDARD and name != "prompt")]
    parameters = inspect.signature(getattr(function, "forward", function)).parameters.values()
    named = [p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
    for parameter in named:
        if parameter.name not in offered and parameter.default is parameter.empty:
            raise InputError(f"it takes {parameter.name!r}, but is called with {', '.join(offered):.400}")
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        return offered
    return [parameter.name for parameter in named if parameter.name in offered]


def _number(score: Any, index: int) -> float | None:
    """One returned score as a float, or None if the function does not apply."""
    if hasattr(score, "item") and math.prod(getattr(score, "shape", ())) == 1:  # numpy's and torch's
        score = score.item()
    if score is None or (isinstance(score, float) and math.isnan(score)):  # as in TRL
        return None
    if not (isinstance(score, Real) and -1e30 < score < 1e30):  # type: ignore[operator]
        raise _RewardError(f"returned {score!r:.60}", index)
    return float(score)
