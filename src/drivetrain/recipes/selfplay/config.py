"""The config of `selfplay`."""

import math
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt, model_validator

from drivetrain.config.base import ConfigSection, LocalPath, Name, OneOrMore
from drivetrain.config.data import CACHE, CACHE_GIB, DataConfig, Encoding
from drivetrain.config.model import ReferenceConfig
from drivetrain.config.recipe import PreferenceOptimConfig, ReferenceRecipeConfig
from drivetrain.config.run import RunConfig
from drivetrain.config.sections import OptimConfig, PreferenceConfig
from drivetrain.recipes.selfplay.search_config import Codes, SearchCommandConfig, TreeSearchConfig
from drivetrain.recipes.sft.config import SftConfig

Paths = Annotated[tuple[Name, ...], OneOrMore]


class SelfplayDataConfig(ConfigSection):
    """The `data` section of `selfplay`."""

    train: Annotated[Paths, Field(min_length=1)]
    """A folder with a text file, or a folder with `merged.txt`, for each language; or a list of folders."""
    valid: Paths = ()
    """Parallel text: a line-aligned folder, or rows with a `translation` column."""
    held_out: NonNegativeInt = 300
    """Sentences of `train`, over all languages, that are scored by their consistency and never trained on. It is at
    most a tenth of a language's."""
    encoding: Encoding = "utf-8"
    """That of text files, such as `cp1252` or `utf-16`."""
    max_rows: PositiveInt | None = None
    """Reads at most this many lines of each file."""
    max_length: Annotated[int, Field(ge=2)] = 2048
    """Tokens per example, prompt included."""
    raw: bool = False
    """Joins string prompts and replies as they are, instead of putting them in the chat template."""
    shuffle: bool = True
    """Whether each epoch has its own seeded order."""
    cache: LocalPath = CACHE
    """The folder for the cold start's tokenised rows."""
    cache_gib: NonNegativeFloat = CACHE_GIB
    """The most that tokenised rows keep of it."""


class ColdStartConfig(ConfigSection):
    """The `cold` section: the supervised training before self-play."""

    alternatives = ("steps", "epochs")
    enabled_by = "data", "set cold.data too; without it there is no cold start"

    data: Paths = ()
    """Parallel text for SFT before the first round, and for replay: line-aligned folders, or rows with a `translation`
    column or in any format of `sft`."""
    directions: Codes = ()
    """Those to take from it, written as in `translation.directions`; by default all."""
    max_rows: PositiveInt | None = None
    """Reads at most this many lines or rows of each source."""
    steps: PositiveInt | None = None
    """The cold start's optimizer steps."""
    epochs: NonNegativeFloat | None = None
    """Its passes over the data, in place of `steps`; one by default. With 0 the data is only replayed."""
    batch_size: PositiveInt = 16
    """Its examples per step."""
    dropout: Annotated[float, Field(ge=0, lt=1)] | None = None
    """Its dropout, in place of `model.dropout`."""
    optim: OptimConfig = OptimConfig()

    @property
    def trains(self) -> bool:
        return bool(self.data) and self.epochs != 0


class SelfplayRoundConfig(ConfigSection):
    """The `selfplay` section: the rounds, and what is trained on in each."""

    rounds: PositiveInt | None = None
    """Rounds, in place of `train.steps` or `train.epochs`. An epoch takes each sentence once."""
    sentences: PositiveInt = 512
    """Sentences per round. `train.batch_size` of them make a step."""
    targets: Literal["all", "one"] = "all"
    """Whether a sentence is translated into all other languages, or into one. Each translation has its own tree."""
    pivot: Name | None = None
    """The language that new directions go through; by default the one in most directions of `cold.data`, or English."""
    search: bool = False
    """Whether a tree has several candidates, and gives pairs. A setting that only a search reads turns it on."""
    passes: PositiveInt = 1
    """Passes over each round's examples."""
    back_translation: NonNegativeFloat = 1.0
    """The weight of learning to give back each real sentence from its best translation."""
    replay: Annotated[float, Field(ge=0, le=100)] = 1.0
    """Examples of `cold.data`, if there is any, for each tree in a step, and also the weight of their loss."""
    reference: Literal["round", "start"] = "round"
    """The reference is the policy as each round starts, which needs no second model; or as the first round did."""


class SelfplayPreferenceConfig(PreferenceConfig):
    """The `preference` section of `selfplay`."""

    nll_weight: NonNegativeFloat = 1.0
    """The weight of the negative log-likelihood per token of the best translations, with or without a search."""
    weight: NonNegativeFloat = 1.0
    """The weight of the pairwise loss. With 0, rejected replies are not computed."""


class SelfplayOptimConfig(PreferenceOptimConfig):
    """The `optim` section of `selfplay`."""

    lr: NonNegativeFloat = 1e-6
    """The peak learning rate. This default is for a search's pairs; without them it is that of `sft`. With LoRA,
    either is ten times as high."""


class SelfplayRunConfig(RunConfig):
    """The `run` section of `selfplay`."""

    keep_best: bool = True
    """Keeps the model with the highest mean chrF on `data.valid` in `best/`; without that, the highest `round_trip`."""


_OUTER_RUN = {
    "dir", "eval_every", "keep_best", "patience", "stop_at", "export_dtype", "export_merged", "tensorboard", "wandb",
}  # fmt: skip
"""The keys of `run` that self-play's cold start does not share."""
_SEARCH_KEYS = [
    *(f"search.{name}" for name in TreeSearchConfig.model_fields if name != "trees"),
    *(f"preference.{name}" for name in SelfplayPreferenceConfig.model_fields if name != "nll_weight"),
    "sampling.samples", "sampling.temperature", "selfplay.reference",
]  # fmt: skip
"""The keys that only a search reads."""


class SelfplayConfig(SearchCommandConfig, ReferenceRecipeConfig):
    """The config of `selfplay`."""

    recipe = "selfplay"
    free_keys = ("search.trees",)
    samples_replies = has_cold_start = True
    alternatives = length_keys = ("selfplay.rounds", "train.steps", "train.epochs")
    former_defaults: ClassVar[dict[str, Any]] = {"selfplay.search": True, "selfplay.targets": "one", "data.held_out": 0}

    data: SelfplayDataConfig  # type: ignore[assignment]
    optim: SelfplayOptimConfig = SelfplayOptimConfig()
    preference: SelfplayPreferenceConfig = SelfplayPreferenceConfig()
    selfplay: SelfplayRoundConfig = SelfplayRoundConfig()
    cold: ColdStartConfig = ColdStartConfig()
    run: SelfplayRunConfig = SelfplayRunConfig()

    @model_validator(mode="after")
    def _has_validation_data(self) -> Self:
        if self.run.eval_every and not (self.data.valid or self.data.held_out):
            raise ValueError("run.eval_every needs validation data: set data.valid or data.held_out")
        return self

    @model_validator(mode="after")
    def _searches_if_asked(self) -> Self:
        """Turns the search on if a setting needs it. Where it was turned off, such settings must be the defaults."""
        places = {key: (getattr(self, key.split(".")[0]), key.split(".")[1]) for key in _SEARCH_KEYS}
        if "search" not in self.selfplay.model_fields_set:
            only_pairs = not (self.preference.nll_weight or self.selfplay.back_translation)
            if only_pairs or any(name in section.model_fields_set for section, name in places.values()):
                self.__dict__["selfplay"] = self.selfplay.model_copy(update={"search": True})
        elif not self.selfplay.search:
            for key, (section, name) in places.items():
                if getattr(section, name) != type(section).model_fields[name].default:
                    raise ValueError(f"{key} has no effect with selfplay.search = false")
        return self

    @model_validator(mode="after")
    def _all_has_effect(self) -> Self:
        if not (self.trains_pairs or self.preference.nll_weight or self.selfplay.back_translation):
            raise ValueError("preference.nll_weight and selfplay.back_translation are 0, and no pair is trained")
        if self.reference != ReferenceConfig() and not self.has_fixed_reference:
            raise ValueError('the reference settings need selfplay.reference = "start", and a preference.weight')
        if not (self.run.export_merged or self.cold.trains):  # after one, the adapter's base cold/ has them
            raise ValueError(
                "run.export_merged = false needs a cold start: an adapter does not record the instructions and "
                "languages that `translate` reads"
            )
        return self

    @model_validator(mode="after")
    def _rate_suits_the_loss(self) -> Self:
        """Without pairs the loss is that of `sft`, and so is the default rate."""
        if not self.trains_pairs:
            self._set_default_rate(OptimConfig().lr)
        return self

    @property
    def trains_pairs(self) -> bool:
        return self.selfplay.search and bool(self.preference.weight)

    @property
    def has_fixed_reference(self) -> bool:
        return self.selfplay.reference == "start" and bool(self.preference.weight)

    @property
    def steps_per_round(self) -> int:
        return self.selfplay.passes * math.ceil(self.selfplay.sentences / self.train.batch_size)

    @property
    def batches(self) -> int | None:
        return self.selfplay.rounds

    def sft(self) -> SftConfig:
        """That of the cold start. It is exported in fp32, because self-play goes on from those files."""
        keys = {"max_length", "raw", "shuffle", "cache", "cache_gib"}
        cold, shared = self.cold, self.data.model_dump(include=keys, exclude_unset=True)
        length = {"steps": cold.steps, "epochs": cold.epochs or None, "batch_size": cold.batch_size}
        return SftConfig(
            model=self.model if cold.dropout is None else self.model.model_copy(update={"dropout": cold.dropout}),
            data=DataConfig.model_validate({"train": cold.data or self.data.train, "overlong": "drop", **shared}),
            train=self.train.model_copy(update=length),
            optim=cold.optim,
            lora=self.lora,
            parallel=self.parallel,
            launch=self.launch,
            run=RunConfig(**self.run.model_dump(exclude=_OUTER_RUN)),
        )
