"""What the configs of all recipes, and of all commands that decode, have in common."""

from typing import Any, ClassVar, Self

from pydantic import NonNegativeFloat, NonNegativeInt, model_validator

from drivetrain.config.base import ConfigSection
from drivetrain.config.data import DataConfig
from drivetrain.config.lora import RATE_FACTOR, LoraConfig
from drivetrain.config.model import ModelConfig, ReferenceConfig
from drivetrain.config.objective import DistillConfig, MoeLossConfig
from drivetrain.config.roles import ROLES, RoleConfig
from drivetrain.config.rollouts import GreedySamplingConfig, RewardConfig, SavedEpisodeConfig
from drivetrain.config.run import RunConfig
from drivetrain.config.sections import Device, LaunchConfig, OptimConfig, ParallelConfig, Precision, TrainConfig
from drivetrain.config.vision import VisionConfig


class RecipeConfig(ConfigSection):
    """The sections that every training recipe has."""

    recipe: ClassVar[str]
    """The name of its recipe."""
    free_keys: ClassVar[tuple[str, ...]] = ()
    """Its own keys that change only how a step is computed, and so may differ when a run is resumed."""
    length_keys: ClassVar[tuple[str, ...]] = ("train.steps", "train.epochs")
    """The keys by which a finished run can be made longer."""
    samples_replies: ClassVar[bool] = False
    """Whether it trains on what the policy generates."""
    has_cold_start: ClassVar[bool] = False
    """Whether its policy starts from the result of another run, inside its own folder."""
    former_defaults: ClassVar[dict[str, Any]] = {}
    """For keys that an earlier release lacked, the values that give its behaviour. The runs that it began keep them."""
    plan_fallback: ClassVar[dict[str, str]] = {}
    """Values for the keys that a run needs, and its plan does not."""

    model: ModelConfig
    data: DataConfig
    train: TrainConfig = TrainConfig()
    optim: OptimConfig = OptimConfig()
    lora: LoraConfig = LoraConfig()
    vision: VisionConfig = VisionConfig()
    parallel: ParallelConfig = ParallelConfig()
    launch: LaunchConfig = LaunchConfig()
    run: RunConfig = RunConfig()

    @model_validator(mode="after")
    def _has_validation_data(self) -> Self:
        for key in ("eval_every", "keep_best", "patience"):
            if getattr(self.run, key) and not self.data.validates:
                raise ValueError(f'run.{key} needs validation data: set data.valid, or data.split to, say, "95,5"')
        return self

    @model_validator(mode="after")
    def _tower_stays_on_the_device(self) -> Self:
        if self.parallel.offload and self.vision.train != "none":
            raise ValueError("vision.train does not work with parallel.offload, as the tower stays on the device")
        return self

    @model_validator(mode="after")
    def _quantizes_what_it_can(self) -> Self:
        if self.model.quantize and not self.lora.rank:
            raise ValueError("model.quantize holds frozen weights, so set lora.rank too; train.qat trains them all")
        if self.model.quantize and self.train.precision == "fp8":
            raise ValueError('model.quantize does not work with train.precision = "fp8"')
        if self.train.qat and self.lora.rank:
            raise ValueError("train.qat does not work with lora; model.quantize trains adapters on a quantised model")
        if self.train.qat and not self.optim.master_weights:
            raise ValueError("train.qat needs optim.master_weights, in which updates add up between two levels")
        return self

    @model_validator(mode="after")
    def _rate_suits_the_method(self) -> Self:
        self._set_default_rate(type(self.optim).model_fields["lr"].default)
        return self

    def _set_default_rate(self, rate: float) -> None:
        """Raises it for LoRA. It still counts as not given, so that a resumed run can keep its own."""
        if "lr" not in self.optim.model_fields_set:
            factor = RATE_FACTOR if self.lora.rank and not self.model.pretrains else 1
            self.__dict__["optim"] = optim = self.optim.model_copy(update={"lr": round(factor * rate, 12)})
            optim.model_fields_set.remove("lr")

    @property
    def device(self) -> Device:
        return self.train.device

    @property
    def timeout(self) -> float:
        return self.run.timeout

    @property
    def frozen_sources(self) -> list[str]:
        """The names of other models that run under the same layout."""
        return []

    @property
    def reference_settings(self) -> ReferenceConfig | None:
        """The `reference` section, if it has one."""
        return getattr(self, "reference", None)

    @property
    def reference_is_base(self) -> bool:
        """Whether a reference is the policy with its adapters turned off, and so has no weights of its own."""
        given = self.reference_settings or ReferenceConfig()
        return bool(self.lora.rank) and self.vision.train == "none" and not (given.source or given.workers)

    @property
    def separate_roles(self) -> dict[str, RoleConfig]:
        """The sections of the roles that have workers of their own, by name."""
        sections = {name: getattr(self, name, None) for name in ROLES}
        return {name: each for name, each in sections.items() if isinstance(each, RoleConfig) and each.workers}

    @property
    def steps_per_round(self) -> int:
        """The optimizer steps in a round."""
        return 1

    @property
    def batches(self) -> int | None:
        """The number of batches, if the config says so in place of steps or epochs."""
        return None


class SupervisedRecipeConfig(RecipeConfig):
    """The config of a recipe that learns to predict its data."""

    moe: MoeLossConfig = MoeLossConfig()
    distill: DistillConfig = DistillConfig()

    @property
    def frozen_sources(self) -> list[str]:
        return [self.distill.teacher] if self.distill.teacher and not self.distill.cache else []


class RewardEvalRecipeConfig(RecipeConfig):
    """The config of a recipe on fixed data, whose evaluations can also sample replies and score them."""

    free_keys = ("online.saved_prompts", "online.tool_timeout")

    reward: RewardConfig = RewardConfig()
    sampling: GreedySamplingConfig = GreedySamplingConfig()
    online: SavedEpisodeConfig = SavedEpisodeConfig()

    @property
    def scores_replies(self) -> bool:
        return bool(self.reward.count or self.online.environment)

    @model_validator(mode="after")
    def _has_prompts_to_score(self) -> Self:
        if self.scores_replies and not (self.data.validates or self.data.shares[2]):
            raise ValueError(
                f"{self.recipe} uses a reward only to score replies to held-out prompts: set data.valid or data.split. "
                "To train on a reward, use `drivetrain online`"
            )
        for name in () if self.scores_replies else ("sampling", "online"):
            if getattr(self, name) != RewardEvalRecipeConfig.model_fields[name].default:
                raise ValueError(f"the {name} settings have no effect without reward.function or reward.model")
        return self


class PreferenceOptimConfig(OptimConfig):
    """The `optim` section with preference training's lower default rate."""

    lr: NonNegativeFloat = 1e-6
    """The peak learning rate. With LoRA, the default is ten times as high."""


class ReferenceRecipeConfig(RecipeConfig):
    """The config of a recipe that holds the policy to a reference."""

    optim: PreferenceOptimConfig = PreferenceOptimConfig()
    reference: ReferenceConfig = ReferenceConfig()

    @model_validator(mode="after")
    def _has_weights_to_offload(self) -> Self:
        if self.reference.offload and self.reference_is_base:
            raise ValueError("reference.offload has no effect: with lora, the reference is the policy's own weights")
        return self

    @property
    def frozen_sources(self) -> list[str]:
        return [self.reference.source] if self.reference.source and not self.reference.workers else []


class DecodingConfig(ConfigSection):
    """The config of a command that runs a finished model."""

    model: ModelConfig
    seed: NonNegativeInt = 0
    """Each prompt's seed follows from this and its place, unless its row has a `seed`."""
    precision: Precision = "auto"
    """`auto` is bf16 where the hardware is fast at it."""
    device: Device = "auto"
    """`auto` is torch's accelerator where there is one, other than `mps`."""
    raw: bool = False
    """Continues text prompts as they are, instead of putting them in the chat template."""
    timeout: NonNegativeFloat = 600
    """Seconds without progress on any worker that count as a hang; 0 waits forever."""
    vision: VisionConfig = VisionConfig()
    parallel: ParallelConfig = ParallelConfig()
    launch: LaunchConfig = LaunchConfig()


LaunchedConfig = RecipeConfig | DecodingConfig
