"""The config of `online`."""

from collections.abc import Callable
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PlainSerializer, PositiveInt, PrivateAttr, model_validator

from drivetrain.code_fingerprint import code_parts
from drivetrain.config.base import ConfigSection, Name, OneOrMore
from drivetrain.config.model import ReferenceConfig
from drivetrain.config.recipe import ReferenceRecipeConfig
from drivetrain.config.sections import PreferenceConfig, SamplingConfig

_GRPO_BETA = 0.04


def function_name(function: str | Callable[..., Any]) -> str:
    """How a reward function is recorded and spoken of."""
    if isinstance(function, str):
        return function
    function = getattr(function, "func", function)  # that of a partial
    return f"{function.__module__}:{getattr(function, '__name__', type(function).__name__)}"


RewardFunctionSetting = Annotated[Name | Callable[..., Any], PlainSerializer(function_name)]


class RolloutConfig(SamplingConfig):
    """The `sampling` section of `online`."""

    samples: Annotated[int, Field(ge=2)] = 4
    """Replies per prompt. A pairwise loss trains on the best and the worst of them, and `grpo` on all."""
    temperature: Annotated[float, Field(ge=0.01)] = 1.0
    """It cannot be 0, or a prompt's replies would all be the same."""

    @model_validator(mode="after")
    def _varies(self) -> Self:
        if self.top_k == 1:
            raise ValueError("with top_k = 1 a prompt's replies are all the same, so none can rank above another")
        return self


class RewardConfig(ConfigSection):
    """The `reward` section: the functions and models that score replies."""

    function: Annotated[tuple[RewardFunctionSetting, ...], OneOrMore] = ()
    """`file.py:name`, `module:name`, `exact_answer` or `no_stop_penalty`, or a list of them."""
    model: Annotated[tuple[Name, ...], OneOrMore] = ()
    """A sequence classifier's hub id or folder, or a list of them."""
    label: Name | None = None
    """For a classifier with several labels, the one whose log-odds are the reward; of two, by default the second."""
    weights: Annotated[tuple[float, ...], OneOrMore] = ()
    """A factor for each function and then for each model; 1 by default."""

    _code: dict[int, list[str]] = PrivateAttr(default_factory=dict)

    def model_post_init(self, context: Any) -> None:
        """Reads the code of the functions that are given as objects now, since a worker's copies have no source."""
        self._code = {place: code_parts(each) for place, each in enumerate(self.function) if callable(each)}

    def code(self) -> list[str]:
        """The code of all the functions, for a fingerprint."""
        return [part for place, each in enumerate(self.function) for part in self._code.get(place) or code_parts(each)]

    @model_validator(mode="after")
    def _agree(self) -> Self:
        if not (count := len(self.function) + len(self.model)):
            raise ValueError("give reward.function or reward.model")
        if self.weights and (len(self.weights) != count or not any(self.weights)):
            raise ValueError(f"weights needs one number for each of the {count} functions and models, not all zero")
        if self.label and not self.model:
            raise ValueError("label has no effect without reward.model")
        return self


class OnlinePreferenceConfig(PreferenceConfig):
    """The `preference` section of `online`, which adds GRPO to the pairwise losses."""

    loss: Literal["sigmoid", "ipo", "sppo", "sppo_hard", "grpo"] = "sigmoid"  # type: ignore[assignment]
    """The loss. `sppo` takes the sigmoid of a pair's gap in reward as its win rate."""
    beta: NonNegativeFloat = 0.1
    """For `grpo` it is the weight of the KL term, 0.04 by default; with 0 there is no reference, and no `kl` metric."""
    clip: Annotated[float, Field(gt=0)] = 0.2
    """`grpo`: how far a token's probability may move, as a share of its sampled one, before it gets no gradient."""

    @model_validator(mode="before")
    @classmethod
    def _own_default(cls, given: Any) -> Any:
        return {"beta": _GRPO_BETA} | given if isinstance(given, dict) and given.get("loss") == "grpo" else given

    @model_validator(mode="after")
    def _suits_the_loss(self) -> Self:
        if self.loss == "grpo" and self.nll_weight:
            raise ValueError("nll_weight has no effect on grpo")
        if self.loss != "grpo" and not self.beta:
            raise ValueError(f"beta must be above 0 for {self.loss}")
        if self.loss != "grpo" and self.clip != type(self).model_fields["clip"].default:
            raise ValueError(f"clip has no effect on {self.loss}")
        return self


class OnlineRoundConfig(ConfigSection):
    """The `online` section: what is done with each round of rollouts."""

    updates: PositiveInt = 1
    """Optimizer steps on each round's rollouts. Each of them counts in `train.steps`."""
    patience: PositiveInt = 50
    """The run fails if the rewards have tied for every prompt of this many rounds from its start."""
    saved_prompts: NonNegativeInt = 2
    """How many prompts of each round and evaluation go to `samples.jsonl`, with their replies and rewards."""


class OnlineConfig(ReferenceRecipeConfig):
    """The config of `online`."""

    recipe = "online"
    free_keys = ("online.patience", "online.saved_prompts")
    samples_replies = True
    plan_fallback: ClassVar = {"reward.function": "exact_answer"}

    preference: OnlinePreferenceConfig = OnlinePreferenceConfig()
    sampling: RolloutConfig = RolloutConfig()
    reward: RewardConfig
    online: OnlineRoundConfig = OnlineRoundConfig()

    @model_validator(mode="after")
    def _all_has_effect(self) -> Self:
        if self.data.train_on == "all":
            raise ValueError('data.train_on = "all" has no meaning for online, which trains on its own replies')
        if self.reference != ReferenceConfig() and not self.preference.beta:
            raise ValueError("the reference settings have no effect while preference.beta is 0")
        return self

    @property
    def steps_per_round(self) -> int:
        return self.online.updates
