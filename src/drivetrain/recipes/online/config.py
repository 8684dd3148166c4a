"""The config of `online`."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from drivetrain.config.model import ReferenceConfig
from drivetrain.config.objective import TeacherConfig
from drivetrain.config.recipe import ReferenceRecipeConfig
from drivetrain.config.roles import RoleConfig
from drivetrain.config.rollouts import RewardConfig, SavedEpisodeConfig
from drivetrain.config.sections import PreferenceConfig, SamplingConfig

PRESETS: dict[str, dict[str, Any]] = {
    "grpo": {"beta": 0.04},
    "dr_grpo": {"beta": 0.0, "normalizer": "constant", "scale_rewards": "none"},
    "dapo": {"beta": 0.0, "clip_high": 0.28, "mask_truncated": True},
    "gspo": {"beta": 0.0, "ratio": "sequence", "normalizer": "sequence", "clip": 3e-4, "clip_high": 4e-4},
    "cispo": {"beta": 0.0, "clip_high": 4.0},
    "rloo": {
        "beta": 0.05, "ratio": "product", "normalizer": "sequence", "scale_rewards": "none",
        "baseline": "leave_one_out",
    },
}  # fmt: skip
"""The policy-gradient losses, each with the defaults that it changes."""
SWITCHES = ("clip", "clip_high", "ratio", "normalizer", "baseline", "scale_rewards", "mask_truncated")

_Loss = Literal["sigmoid", "ipo", "sppo", "sppo_hard", "grpo", "dr_grpo", "dapo", "gspo", "cispo", "rloo", "distill"]


class OnlineRewardConfig(RoleConfig, RewardConfig):
    """The `reward` section of `online`."""


class RolloutConfig(RoleConfig, SamplingConfig):
    """The `sampling` section of `online`."""

    samples: PositiveInt = 4
    """Replies per prompt; at least 2, unless the loss is `distill`. A pairwise loss trains on the best and the worst of
    them, and the others on all."""
    temperature: Annotated[float, Field(ge=0.01)] = 1.0
    """It cannot be 0, or a prompt's replies would all be the same."""

    @model_validator(mode="after")
    def _varies(self) -> Self:
        if self.top_k == 1:
            raise ValueError("with top_k = 1 a prompt's replies are all the same, so none can rank above another")
        return self


class OnlinePreferenceConfig(PreferenceConfig):
    """The `preference` section of `online`, which adds GRPO's variants and distillation to the pairwise losses."""

    loss: _Loss = "sigmoid"  # type: ignore[assignment]
    """The loss. `grpo` and the five after it are presets, each with its own defaults for the keys below. With
    `distill.teacher`, the default is `distill`, or beside a reward `grpo`."""
    beta: NonNegativeFloat = 0.1
    """For a preset it is the weight of the KL term: by default 0.04 for `grpo`, 0.05 for `rloo`, and otherwise 0, with
    which there is no reference."""
    clip: PositiveFloat = 0.2
    """How far the ratio to the sampled probability may fall below 1 before it gets no gradient."""
    clip_high: PositiveFloat | None = None
    """How far it may rise above 1; by default as far."""
    ratio: Literal["token", "sequence", "product"] = "token"
    """Whether that ratio is each token's own, or the geometric mean or the product of its reply's."""
    normalizer: Literal["token", "sequence", "constant"] = "token"
    """Averages the loss over the step's tokens; or over each reply's and then over the replies; or divides its sum by
    the replies times `sampling.max_new_tokens`."""
    baseline: Literal["mean", "leave_one_out"] = "mean"
    """What is subtracted from a reward: its group's mean, or the mean of the others in its group."""
    scale_rewards: Literal["group", "batch", "none"] = "group"
    """Whose standard deviation the advantages are divided by."""
    mask_truncated: bool = False
    """Leaves replies that were cut off out of the loss. Their rewards still count in their groups."""

    @model_validator(mode="before")
    @classmethod
    def _preset(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return (PRESETS | {"distill": {"beta": 0.0}}).get(str(given.get("loss")), {}) | given

    @model_validator(mode="after")
    def _suits_the_loss(self) -> Self:
        if self.is_pairwise and not self.beta:
            raise ValueError(f"beta must be above 0 for {self.loss}")
        unused = ["nll_weight"] if self.loss in PRESETS else list(SWITCHES)
        unused += {"cispo": ["clip"], "distill": ["nll_weight"]}.get(self.loss, [])
        changed = [key for key in unused if getattr(self, key) != type(self).model_fields[key].default]
        if changed or (self.loss == "distill" and self.beta):
            raise ValueError(f"{changed[0] if changed else 'beta'} has no effect on {self.loss}")
        return self

    @property
    def is_pairwise(self) -> bool:
        return self.loss not in (*PRESETS, "distill")


class OnlineDistillConfig(TeacherConfig):
    """The `distill` section of `online`."""

    enabled_by = "teacher", "set distill.teacher too"

    weight: PositiveFloat = 1.0
    """The weight of the reverse KL divergence from the teacher."""


class OnlineRoundConfig(SavedEpisodeConfig):
    """The `online` section: the tools, and what is done with each round of rollouts."""

    updates: PositiveInt = 1
    """Optimizer steps on each round's rollouts. Each of them counts in `train.steps`."""
    staleness: Annotated[int, Field(ge=0, le=64)] = 0
    """By how many rounds sampling runs ahead of training. With `sampling.workers` or `reward.workers`, those then work
    while the policy trains."""
    importance_cap: Annotated[float, Field(ge=1)] = 2.0
    """With `staleness`, GRPO and its variants weigh each token by how much likelier it has become since it was sampled,
    up to this factor."""
    patience: PositiveInt = 50
    """The run fails if the rewards have tied for every prompt of this many rounds from its start."""


class OnlineConfig(ReferenceRecipeConfig):
    """The config of `online`."""

    recipe = "online"
    free_keys = ("online.patience", "online.saved_prompts", "online.tool_timeout")
    samples_replies = True
    plan_fallback: ClassVar = {"reward.function": "exact_answer"}

    preference: OnlinePreferenceConfig = OnlinePreferenceConfig()
    sampling: RolloutConfig = RolloutConfig()
    reward: OnlineRewardConfig = OnlineRewardConfig()
    distill: OnlineDistillConfig = OnlineDistillConfig()
    online: OnlineRoundConfig = OnlineRoundConfig()

    @model_validator(mode="before")
    @classmethod
    def _loss_suits_a_teacher(cls, given: Any) -> Any:
        sections = [given.get(name, {}) for name in ("distill", "preference", "reward", "online")]
        if not (all(isinstance(section, dict) for section in sections) and sections[0].get("teacher")):
            return given
        _, preference, reward, online = sections
        has_reward = reward.get("function") or reward.get("model") or online.get("environment")
        return given | {"preference": {"loss": "grpo" if has_reward else "distill"} | preference}

    @model_validator(mode="after")
    def _all_has_effect(self) -> Self:
        loss = self.preference.loss
        if self.data.train_on == "all":
            raise ValueError('data.train_on = "all" has no meaning for online, which trains on its own replies')
        if self.reference != ReferenceConfig() and not self.preference.beta:
            teacher = "; the teacher is distill.teacher" if loss == "distill" else ""
            raise ValueError(f"the reference settings have no effect while preference.beta is 0{teacher}")
        if self.reward.workers and not self.reward.count:
            raise ValueError("reward.workers has no effect without reward.function or reward.model")
        if self.online.importance_cap != OnlineRoundConfig().importance_cap and not (
            self.online.staleness and loss in PRESETS
        ):
            raise ValueError("online.importance_cap has no effect without online.staleness and grpo or a variant")
        if loss == "distill" and not self.distill.teacher:
            raise ValueError("the loss distill needs distill.teacher")
        if self.distill.teacher and self.preference.is_pairwise:
            raise ValueError(f"a teacher goes with the loss distill, or beside grpo or a variant, and not with {loss}")
        if loss != "distill" and not (self.reward.count or self.online.environment):
            raise ValueError("give reward.function or reward.model, an online.environment, or distill.teacher")
        if loss != "distill" and self.sampling.samples < 2:
            raise ValueError(f"sampling.samples must be at least 2 for {loss}, which compares a prompt's replies")
        return self

    @property
    def steps_per_round(self) -> int:
        return self.online.updates

    @property
    def frozen_sources(self) -> list[str]:
        return list(filter(None, (self.distill.teacher, *super().frozen_sources)))
