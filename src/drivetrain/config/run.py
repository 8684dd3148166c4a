"""The settings of the run folder, and of what guards a run."""

from typing import Literal

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, field_validator

from drivetrain.config.base import ConfigSection, Name
from drivetrain.config.lora import LoraConfig
from drivetrain.config.model import ModelConfig
from drivetrain.errors import InputError
from drivetrain.remote.urls import is_url

Dtype = Literal["float32", "bfloat16"]


class RunConfig(ConfigSection):
    """The `run` section: the run folder, saving, evaluation and the handling of faults."""

    dir: Name | None = None
    """The run folder; `runs/RECIPE` by default."""
    mirror: Name | None = None
    """A URL such as `s3://bucket/name`, or a path, to which the checkpoints, logs and exports are copied while training
    goes on. The same command resumes from there if the run folder is empty or behind."""
    on_change: Literal["refuse", "new"] = "refuse"
    """What to do if the config or an input differs from the folder's. `new` renames the folder to `NAME-1`, `NAME-2`
    and so on, and starts anew."""
    save_every: NonNegativeInt = 500
    """Steps between checkpoints. The last step is always saved; 0 saves no other."""
    save_seconds: NonNegativeFloat | None = None
    """Also saves once this long has passed since the last checkpoint; 0 never does. By default the interval follows
    from what a save costs and how often the run has failed, unless `save_every` is 0."""
    keep: PositiveInt = 2
    """How many checkpoints stay."""
    eval_every: NonNegativeInt = 0
    """Steps between evaluations. The start and the last step are always evaluated. With 0 no other is, unless
    `keep_best` or `patience` needs some to compare: then every tenth of the run is."""
    keep_best: bool = False
    """Also keeps the model with the highest validation reward, or without one the lowest loss, in `best/`."""
    patience: PositiveInt | None = None
    """Ends the run, and exports its model, once this many evaluations in a row have not improved on that score."""
    stop_at: PositiveInt | None = None
    """Saves and exits after this step, leaving the schedule as it is."""
    time_limit: PositiveFloat | None = None
    """Saves and exits after the last step that is expected to end within this many seconds of the command's start."""
    timeout: NonNegativeFloat = 600
    """Seconds without progress on any worker that count as a hang, which is diagnosed; 0 waits forever. One call of a
    reward function must end within it."""
    max_restarts: NonNegativeInt = 3
    """How often one command goes back to the last checkpoint after a crash or a hang."""
    on_nonfinite: Literal["stop", "skip"] = "stop"
    """What to do with a step whose loss or gradient is not finite, in its replay too."""
    spike: NonNegativeFloat = 5
    """A loss is a spike if it is above the highest of the last 50 by this many of their standard deviations, taken as
    at least 0.05; 0 looks for none."""
    on_spike: Literal["train", "skip", "stop"] = "train"
    """What to do with a step whose loss is a spike, in its replay too."""
    max_skips: NonNegativeInt = 10
    """How many steps of the whole run may be skipped. It stops at the next bad one."""
    trace_collectives: bool = False
    """Takes the norm of what each rank sends, so that a transient fault can be traced to its rank. It comes on by
    itself after a run's first such fault."""
    export_dtype: Dtype = "float32"
    """The type of the exported weights. bfloat16 halves the files, and rounds small updates away."""
    export_merged: bool = True
    """With LoRA, also exports the model with the adapter merged in. If false, there is only `adapter/`."""
    tensorboard: bool = False
    """Also writes the metrics to `tensorboard/` in the run folder."""
    wandb: Name | None = None
    """Also sends the metrics to this Weights & Biases project."""

    @field_validator("dir")
    @classmethod
    def _is_local(cls, name: str | None) -> str | None:
        if name and is_url(name):
            raise ValueError("the run folder is a local path; give the URL as run.mirror")
        return name

    def check_export(self, model: ModelConfig, lora: LoraConfig) -> None:
        """Refuses to leave out the merged model where there is no adapter to export in its place."""
        if not self.export_merged and not lora.rank:
            raise InputError("run.export_merged = false needs lora.rank; without it there is no adapter to export")
        if not self.export_merged and model.init == "random":
            raise InputError("run.export_merged = false needs pretrained weights; an adapter cannot name random ones")
