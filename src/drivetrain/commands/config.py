"""The configs of the commands other than the recipes."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from drivetrain.config.base import ConfigSection, Name, OneOrMore
from drivetrain.config.corpus import Documents
from drivetrain.config.data import DataConfig, Sources
from drivetrain.config.model import PretrainModelConfig
from drivetrain.config.recipe import DecodingConfig, RecipeConfig
from drivetrain.config.rollouts import EpisodeConfig, GreedySamplingConfig, RewardConfig
from drivetrain.config.run import Dtype
from drivetrain.config.sections import OptimConfig, SamplingConfig
from drivetrain.recipes.selfplay.search_config import ScorerName, SearchCommandConfig


class ConvertModelConfig(PretrainModelConfig):
    """The `model` section of `convert`, which also takes a reward model."""

    head = "stored"


class ConvertConfig(ConfigSection):
    """The config of `convert`."""

    model: ConvertModelConfig
    destination: Name
    dtype: Dtype | None = None
    iteration: NonNegativeInt | None = None
    to: Literal["huggingface", "megatron"] = "huggingface"

    @model_validator(mode="after")
    def _has_weights(self) -> Self:
        if self.model.init == "random":
            raise ValueError("there is nothing to convert in a preset or in random weights")
        return self


class PrepareConfig(ConfigSection):
    """The settings of `prepare`."""

    files: Annotated[Sources, Field(min_length=1)]
    tokenizer: Name
    output: Name
    column: Name = "text"
    """The column of JSONL, CSV or Parquet rows that has the text."""
    documents: Documents = "file"
    """What a document is in a plain text file. Blank lines end a `paragraph`."""
    eod: NonNegativeInt | None = None
    """The id that is put after each document; by default the tokenizer's end token."""
    overwrite: bool = False
    """Replaces files that are already at the prefix."""

    @model_validator(mode="before")
    @classmethod
    def _names_a_file(cls, given: Any) -> Any:
        if (output := str(given.get("output"))).rpartition("/")[2] in ("", ".", ".."):
            raise ValueError(f"output is the start of two files' names, such as {output.rstrip('/')}/corpus")
        return given


class GenerateConfig(DecodingConfig):
    """The config of `generate`."""

    sampling: SamplingConfig = SamplingConfig()
    system: str | None = None
    """A system message for prompts that have none."""


class TranslateConfig(SearchCommandConfig, DecodingConfig):
    """The config of `translate`."""

    seed: NonNegativeInt = 0
    """That of a search, and of the bootstrap."""


class EvaluateConfig(TranslateConfig):
    """The config for scoring translations against references."""

    scorers: Annotated[tuple[ScorerName, ...], OneOrMore] = ()
    """More columns beside chrF and BLEU, each named as in `search.scorer`."""
    max_rows: PositiveInt | None = None
    """Scores at most this many lines."""


class TaskDataConfig(DataConfig):
    """The `data` section of `evaluate`, whose rows are in `train`."""

    max_length: Annotated[int, Field(ge=2)] = 2**30
    """Tokens in a prompt with its reply; by default the model's context."""


class TaskEvaluateConfig(DecodingConfig):
    """The config for scoring replies by rewards."""

    seed: NonNegativeInt = 0
    """That of the samples, and of the bootstrap."""
    data: TaskDataConfig
    reward: RewardConfig = RewardConfig()
    sampling: GreedySamplingConfig = GreedySamplingConfig()
    online: EpisodeConfig = EpisodeConfig()
    pass_threshold: float = 1.0
    """The reward from which a reply counts as a pass."""

    @model_validator(mode="before")
    @classmethod
    def _raw_is_the_datas(cls, given: Any) -> Any:
        data = given.get("data")
        return given | {"data": data | {"raw": given["raw"]}} if "raw" in given and isinstance(data, dict) else given

    @model_validator(mode="after")
    def _all_has_effect(self) -> Self:
        if not (self.reward.count or self.online.environment):
            raise ValueError("give --reward, reward.model or an environment")
        if unused := self.data.model_fields_set & {"valid", "split", "weights", "shuffle", "overlong", "train_on"}:
            raise ValueError(f"data.{min(unused)} is for training, and evaluate has no use for it")
        return self


class SessionDataConfig(DataConfig):
    """The `data` section of `load`, which gets its rows call by call."""

    train: Sources = ()


class SessionOptimConfig(OptimConfig):
    """The `optim` section of `load`. With no known length, the rate cannot decay."""

    schedule: Literal["constant"] = "constant"


class SessionConfig(RecipeConfig):
    """The config of `load`."""

    recipe = "load"

    data: SessionDataConfig = SessionDataConfig()
    optim: SessionOptimConfig = SessionOptimConfig()

    @model_validator(mode="after")
    def _all_has_effect(self) -> Self:
        used = {
            "data": {"max_length", "overlong", "train_on", "raw"},
            "train": self.train.model_fields_set - {"steps", "epochs", "batch_size", "attention"},
            "optim": self.optim.model_fields_set - {"warmup_ratio", "min_lr", "decay_steps"},
            "run": {"timeout", "export_dtype", "export_merged"},
            "launch": {"cpus"},
        }
        for section, keys in used.items():
            if unused := getattr(self, section).model_fields_set - keys:
                raise ValueError(f"{section}.{min(unused)} is for a recipe's run, and `load` has no use for it")
        self.run.check_export(self.model, self.lora)
        return self
