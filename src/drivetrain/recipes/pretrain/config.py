"""The config of `pretrain`."""

from typing import Annotated, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from drivetrain.config.corpus import CorpusConfig, FimConfig
from drivetrain.config.model import PretrainModelConfig
from drivetrain.config.objective import MtpConfig
from drivetrain.config.recipe import SupervisedRecipeConfig
from drivetrain.config.run import RunConfig
from drivetrain.config.sections import OptimConfig, TrainConfig
from drivetrain.recipes.pretrain.batch_schedule import BatchSchedule


class PretrainTrainConfig(TrainConfig):
    """The `train` section of `pretrain`."""

    alternatives = ("steps", "epochs", "samples")

    samples: PositiveInt | None = None
    """The run's length in samples, in place of `steps` or `epochs`. As in Megatron, a last short batch is left out."""
    batch_size: PositiveInt = 16
    """Samples per optimizer step, after any ramp."""
    ramp: tuple[PositiveInt, PositiveInt, NonNegativeInt] | None = None
    """A first batch size, its increment, and the samples over which it grows to `batch_size`, as in Megatron's
    `--rampup-batch-size`."""
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    """The one seed. Megatron's default is 1234."""
    resume_source: bool = False
    """Goes on from the samples that a Megatron checkpoint in `model.source` has consumed, and from that place in the
    schedule. The run's length includes them."""
    resume_optimizer: bool = True
    """With `resume_source`, also takes over Adam's moments and the fp32 master weights, if the checkpoint has them."""

    @model_validator(mode="after")
    def _ramp_arrives(self) -> Self:
        if self.ramp and (self.ramp[0] > self.batch_size or (self.batch_size - self.ramp[0]) % self.ramp[1]):
            raise ValueError(f"a ramp from {self.ramp[0]} by {self.ramp[1]} misses batch_size ({self.batch_size})")
        if self.samples and self.samples < (self.ramp[0] if self.ramp and self.ramp[2] else self.batch_size):
            raise ValueError(f"samples ({self.samples}) do not fill one batch")
        return self


class PretrainOptimConfig(OptimConfig):
    """The `optim` section of `pretrain`."""

    lr: NonNegativeFloat = 3e-4
    """The peak learning rate."""


class PretrainRunConfig(RunConfig):
    """The `run` section of `pretrain`."""

    peak_tflops: PositiveFloat | None = None
    """A worker's peak, for `mfu`. By default it is known for common GPUs, and measured elsewhere."""


class PretrainConfig(SupervisedRecipeConfig):
    """The config of `pretrain`."""

    recipe = "pretrain"
    free_keys = ("data.cache",)
    length_keys = ("train.steps", "train.epochs", "train.samples")

    model: PretrainModelConfig
    data: CorpusConfig  # type: ignore[assignment]
    train: PretrainTrainConfig = PretrainTrainConfig()
    optim: PretrainOptimConfig = PretrainOptimConfig()
    run: PretrainRunConfig = PretrainRunConfig()
    fim: FimConfig = FimConfig()
    mtp: MtpConfig = MtpConfig()

    @model_validator(mode="after")
    def _all_can_learn(self) -> Self:
        if self.mtp.depth and self.lora.rank:
            raise ValueError("lora trains only adapters, so it cannot train the new layers of mtp.depth")
        if self.mtp.depth >= self.data.max_length:
            raise ValueError("mtp.depth must be below data.max_length")
        return self

    @property
    def batches(self) -> int | None:
        return self.train.samples and BatchSchedule(self.train, 0).steps
