"""Each command's whole config."""

from typing import ClassVar, Self

from pydantic import NonNegativeFloat, NonNegativeInt, model_validator

from drivetrain.config.lora import Lora
from drivetrain.config.online import Online, OnlinePreference, Reward, Rollouts
from drivetrain.config.sections import (
    Data,
    Device,
    Launch,
    Model,
    Optim,
    Parallel,
    Precision,
    Preference,
    PreferenceOptim,
    Reference,
    Run,
    Sampling,
    Section,
    Train,
)


class TrainingConfig(Section):
    recipe: ClassVar[str]

    model: Model
    data: Data
    train: Train = Train()
    optim: Optim = Optim()
    lora: Lora = Lora()
    parallel: Parallel = Parallel()
    launch: Launch = Launch()
    run: Run = Run()

    @model_validator(mode="after")
    def _has_validation_data(self) -> Self:
        for key in ("eval_every", "keep_best"):
            if getattr(self.run, key) and not (self.data.valid or self.data.shares[1]):
                raise ValueError(f'run.{key} needs validation data: set data.valid, or data.split to, say, "95,5"')
        return self

    @model_validator(mode="after")
    def _adapts_something(self) -> Self:
        if self.lora.rank and self.model.init == "random":
            raise ValueError('lora needs a pretrained model, and model.init is "random"')
        return self

    @property
    def device(self) -> Device:
        return self.train.device

    @property
    def timeout(self) -> float:
        return self.run.timeout

    @property
    def steps_per_batch(self) -> int:
        return 1


class SftConfig(TrainingConfig):
    recipe = "sft"


class ReferencedConfig(TrainingConfig):
    """That of a recipe which holds the policy to a reference."""

    optim: PreferenceOptim = PreferenceOptim()
    reference: Reference = Reference()

    @model_validator(mode="after")
    def _has_weights_to_offload(self) -> Self:
        if self.lora.rank and self.reference.offload and not self.reference.source:
            raise ValueError("reference.offload has no effect: with lora, the reference is the policy's own weights")
        return self


class DpoConfig(ReferencedConfig):
    recipe = "dpo"

    preference: Preference = Preference()

    @model_validator(mode="after")
    def _replies_only(self) -> Self:
        if self.data.train_on == "all":
            raise ValueError('data.train_on = "all" has no meaning for pairs, which share their prompt')
        return self


class OnlineConfig(ReferencedConfig):
    recipe = "online"

    preference: OnlinePreference = OnlinePreference()
    sampling: Rollouts = Rollouts()
    reward: Reward
    online: Online = Online()

    @model_validator(mode="after")
    def _all_has_effect(self) -> Self:
        if self.data.train_on == "all":
            raise ValueError('data.train_on = "all" has no meaning for online, which trains on its own replies')
        if self.reference != Reference() and not self.preference.beta:
            raise ValueError("the reference settings have no effect while preference.beta is 0")
        return self

    @property
    def steps_per_batch(self) -> int:
        return self.online.updates


class GenerateConfig(Section):
    model: Model
    sampling: Sampling = Sampling()
    seed: NonNegativeInt = 0
    """Each prompt's seed follows from this and its place, unless its row has a `seed`."""
    precision: Precision = "auto"
    """`auto` is bf16 where the hardware is fast at it."""
    device: Device = "auto"
    """`auto` is CUDA where there is one."""
    system: str | None = None
    """A system message for prompts that have none."""
    raw: bool = False
    """Continues text prompts as they are, instead of putting them in the chat template."""
    timeout: NonNegativeFloat = 600
    """Seconds without progress on any worker that count as a hang; 0 waits forever."""
    parallel: Parallel = Parallel()
    launch: Launch = Launch()


LaunchedConfig = TrainingConfig | GenerateConfig

RECIPES: dict[str, type[TrainingConfig]] = {config.recipe: config for config in (SftConfig, DpoConfig, OnlineConfig)}
