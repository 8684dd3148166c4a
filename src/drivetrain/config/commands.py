"""Each command's whole config."""

import math
from typing import Annotated, Any, ClassVar, Self

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveInt, model_validator

from drivetrain.config.batches import Batches
from drivetrain.config.lora import RATE_FACTOR, Lora
from drivetrain.config.objective import Distill, Moe
from drivetrain.config.online import Online, OnlinePreference, Reward, Rollouts
from drivetrain.config.presets import with_preset
from drivetrain.config.pretrain import Corpora, Fim, Mtp, PretrainModel, PretrainOptim, PretrainRun, PretrainTrain
from drivetrain.config.run import Run
from drivetrain.config.search import Drafts, ScorerName, Search, Translation
from drivetrain.config.sections import (
    Data,
    Device,
    Launch,
    Model,
    OneOrMore,
    Optim,
    Parallel,
    Precision,
    Preference,
    PreferenceOptim,
    Reference,
    Sampling,
    Section,
    Train,
)
from drivetrain.config.selfplay import Cold, Selfplay, SelfplayPreference, SelfplayRun, Texts

_OUTER_RUN = {"dir", "eval_every", "keep_best", "stop_at", "export_dtype", "tensorboard", "wandb"}
"""The keys of `run` that self-play's cold start does not share."""


class TrainingConfig(Section):
    """The sections that every training recipe has."""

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
            if getattr(self.run, key) and not self.data.validates:
                raise ValueError(f'run.{key} needs validation data: set data.valid, or data.split to, say, "95,5"')
        return self

    @model_validator(mode="after")
    def _rate_suits_the_method(self) -> Self:
        """The rate still counts as not given, so that a resumed run can keep its own."""
        if self.lora.rank and self.recipe != "pretrain" and "lr" not in self.optim.model_fields_set:
            rate = round(RATE_FACTOR * type(self.optim).model_fields["lr"].default, 12)
            self.__dict__["optim"] = optim = self.optim.model_copy(update={"lr": rate})
            optim.model_fields_set.remove("lr")
        return self

    @property
    def device(self) -> Device:
        return self.train.device

    @property
    def timeout(self) -> float:
        return self.run.timeout

    @property
    def counterpart(self) -> str | None:
        """The name of another model that runs under the same layout."""
        return None

    @property
    def steps_per_batch(self) -> int:
        return 1

    @property
    def batches(self) -> int | None:
        """How many there are, if the config says so in place of steps or epochs."""
        return None


class LikelihoodConfig(TrainingConfig):
    """The config of a recipe that learns to predict its data."""

    moe: Moe = Moe()
    distill: Distill = Distill()

    @property
    def counterpart(self) -> str | None:
        return None if self.distill.cache else self.distill.teacher


class PretrainConfig(LikelihoodConfig):
    """The config of `pretrain`."""

    recipe = "pretrain"

    model: PretrainModel
    data: Corpora  # type: ignore[assignment]
    train: PretrainTrain = PretrainTrain()
    optim: PretrainOptim = PretrainOptim()
    run: PretrainRun = PretrainRun()
    fim: Fim = Fim()
    mtp: Mtp = Mtp()

    @model_validator(mode="after")
    def _all_can_learn(self) -> Self:
        if self.mtp.depth and self.lora.rank:
            raise ValueError("lora trains only adapters, so it cannot train the new layers of mtp.depth")
        if self.mtp.depth >= self.data.max_length:
            raise ValueError("mtp.depth must be below data.max_length")
        return self

    @property
    def batches(self) -> int | None:
        return self.train.samples and Batches(self.train, 0).steps


class SftConfig(LikelihoodConfig):
    """The config of `sft`."""

    recipe = "sft"


class ReferencedConfig(TrainingConfig):
    """The config of a recipe that holds the policy to a reference."""

    optim: PreferenceOptim = PreferenceOptim()
    reference: Reference = Reference()

    @model_validator(mode="after")
    def _has_weights_to_offload(self) -> Self:
        if self.lora.rank and self.reference.offload and not self.reference.source:
            raise ValueError("reference.offload has no effect: with lora, the reference is the policy's own weights")
        return self

    @property
    def counterpart(self) -> str | None:
        return self.reference.source


class DpoConfig(ReferencedConfig):
    """The config of `dpo`."""

    recipe = "dpo"

    preference: Preference = Preference()

    @model_validator(mode="after")
    def _replies_only(self) -> Self:
        if self.data.train_on == "all":
            raise ValueError('data.train_on = "all" has no meaning for pairs, which share their prompt')
        return self


class OnlineConfig(ReferencedConfig):
    """The config of `online`."""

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


class SearchConfig(Section):
    """The config of a command that can search for translations."""

    translation: Translation = Translation()
    search: Search = Search()
    sampling: Drafts = Drafts()

    @model_validator(mode="before")
    @classmethod
    def _preset(cls, given: Any) -> Any:
        return with_preset(given, cls.model_fields)

    @model_validator(mode="after")
    def _has_first_nodes(self) -> Self:
        if not (self.search.greedy or self.search.bridged or self.sampling.samples):
            raise ValueError("a tree needs a first node: set search.greedy, search.bridged or sampling.samples")
        return self


class SelfplayConfig(SearchConfig, ReferencedConfig):
    """The config of `selfplay`."""

    recipe = "selfplay"
    alternatives = ("selfplay.rounds", "train.steps", "train.epochs")

    data: Texts  # type: ignore[assignment]
    preference: SelfplayPreference = SelfplayPreference()
    selfplay: Selfplay = Selfplay()
    cold: Cold = Cold()
    run: SelfplayRun = SelfplayRun()

    @model_validator(mode="after")
    def _has_validation_data(self) -> Self:
        if self.run.eval_every and not self.data.valid:
            raise ValueError("run.eval_every needs validation data: set data.valid")
        return self

    @model_validator(mode="after")
    def _all_has_effect(self) -> Self:
        if not (self.preference.weight or self.preference.nll_weight or self.selfplay.back_translation):
            raise ValueError("preference.weight, preference.nll_weight and selfplay.back_translation are all 0")
        if self.reference != Reference() and not self.has_fixed_reference:
            raise ValueError('the reference settings need selfplay.reference = "start", and a preference.weight')
        return self

    @property
    def has_fixed_reference(self) -> bool:
        return self.selfplay.reference == "start" and bool(self.preference.weight)

    @property
    def steps_per_batch(self) -> int:
        return self.selfplay.passes * math.ceil(self.selfplay.sentences / self.train.batch_size)

    @property
    def batches(self) -> int | None:
        return self.selfplay.rounds

    def sft(self) -> SftConfig:
        """That of the cold start. It is exported in fp32, because self-play goes on from those files."""
        cold, shared = self.cold, self.data.model_dump(include={"max_length", "raw", "shuffle"}, exclude_unset=True)
        length = {"steps": cold.steps, "epochs": cold.epochs or None, "batch_size": cold.batch_size}
        return SftConfig(
            model=self.model,
            data=Data.model_validate({"train": cold.data or self.data.train, "overlong": "drop", **shared}),
            train=self.train.model_copy(update=length),
            optim=cold.optim,
            lora=self.lora,
            parallel=self.parallel,
            launch=self.launch,
            run=Run(**self.run.model_dump(exclude=_OUTER_RUN)),
        )


class DecodingConfig(Section):
    """The config of a command that runs a finished model."""

    model: Model
    seed: NonNegativeInt = 0
    """Each prompt's seed follows from this and its place, unless its row has a `seed`."""
    precision: Precision = "auto"
    """`auto` is bf16 where the hardware is fast at it."""
    device: Device = "auto"
    """`auto` is CUDA where there is one."""
    raw: bool = False
    """Continues text prompts as they are, instead of putting them in the chat template."""
    timeout: NonNegativeFloat = 600
    """Seconds without progress on any worker that count as a hang; 0 waits forever."""
    parallel: Parallel = Parallel()
    launch: Launch = Launch()


class GenerateConfig(DecodingConfig):
    """The config of `generate`."""

    sampling: Sampling = Sampling()
    system: str | None = None
    """A system message for prompts that have none."""


class TranslateConfig(SearchConfig, DecodingConfig):
    """The config of `translate`."""

    seed: NonNegativeInt = 0
    """That of a search, and of the bootstrap."""


class EvaluateConfig(TranslateConfig):
    """The config for scoring translations against references."""

    scorers: Annotated[tuple[ScorerName, ...], OneOrMore] = ()
    """More columns beside chrF and BLEU, each named as in `search.scorer`."""
    max_rows: PositiveInt | None = None
    """Scores at most this many lines."""


LaunchedConfig = TrainingConfig | DecodingConfig

RECIPES: dict[str, type[TrainingConfig]] = {
    config.recipe: config for config in (SftConfig, DpoConfig, OnlineConfig, SelfplayConfig, PretrainConfig)
}
