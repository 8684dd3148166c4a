"""What the public functions return."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal


@dataclass(frozen=True)
class RunResult:
    """Where a training run stands."""

    folder: Path
    step: int
    """The last step taken."""
    model: Path | None
    """The exported model, or the adapter if only that was exported. None if `run.stop_at` came before the end."""
    metrics: list[dict[str, Any]] = field(default_factory=list, repr=False, compare=False)
    """The lines of `metrics.jsonl`: one for each step, and one for each evaluation."""


@dataclass(frozen=True)
class Verification:
    """How closely a layout agreed with one process."""

    steps: int
    error: float
    """The largest relative error in a loss, a norm or a gradient."""
    shrunk: bool
    """Whether a smaller model of the same structure stood in for the source."""


@dataclass(frozen=True)
class Completion:
    """One generated reply."""

    text: str
    """The reply without its stop token."""
    tokens: list[int]
    """The sampled ids, with the stop token if there was one."""
    stopped: bool
    """False if the reply was cut off by the length limit."""


@dataclass(frozen=True)
class Evaluation:
    """How well a model translates."""

    weights: str
    """A digest of the weights that were scored."""
    scores: dict[str, dict[str, float]]
    """By direction, such as `deu_Latn-fra_Latn`, or by `en-x`, `x-en`, `x-x` or `all`; and then by `chrf`, `bleu`,
    each further scorer and `off_target`. All are out of 100."""
    signatures: dict[str, list[str]]
    """sacreBLEU's signatures, each with the directions that it holds for."""
    against: "Evaluation | None" = None
    """That of the second model."""
    intervals: dict[str, dict[str, tuple[float, float]]] | None = None
    """Keyed like `scores`: 95% bootstrap intervals of the lead over the second model."""


@dataclass(frozen=True)
class Estimate:
    """A mean over rows, with its 95% bootstrap interval."""

    mean: float
    low: float
    high: float


@dataclass(frozen=True)
class TaskEvaluation:
    """How well a model does on a task, by its rewards."""

    samples: int
    """Replies per row."""
    scores: dict[str, Estimate]
    """`reward`, and `pass@1`, `pass@2`, `pass@4` and so on up to `samples`."""
    metrics: dict[str, float]
    """Those that `online` logs of its rollouts, such as `reply_length` and each reward's own mean."""
    rows: list[dict[str, Any]] = field(repr=False)
    """Each row's `origin`, its columns under `row`, and its `completions`, each with `text` and `reward`."""
    against: "TaskEvaluation | None" = None
    """That of the second model."""
    leads: dict[str, Estimate] | None = None
    """Keyed like `scores`: the lead over the second model, row by row."""


@dataclass(frozen=True)
class Prepared:
    """Tokenised text, in Megatron's files."""

    prefix: Path
    """The files' name, without `.bin` and `.idx`."""
    documents: int
    tokens: int
    empty: int
    """The documents that had no text, and were left out."""


Outcome = Literal["carried", "unneeded", "unsupported", "unread"]


@dataclass(frozen=True)
class Setting:
    """What became of one of another trainer's settings."""

    name: str
    value: str
    outcome: Outcome
    """`unread` if only running the script would tell its value."""
    note: str
    """The keys that it went to, or why it went to none."""
    given: bool
    """False for a default of that trainer which differs from ours."""


@dataclass(frozen=True)
class Migration:
    """Another trainer's run, as a config of ours."""

    recipe: str
    toml: str
    """The config, with the report in its comments."""
    settings: list[Setting]
    actions: list[str]
    """What to fill in or check before training: missing values, contradictions and assumptions."""


@dataclass(frozen=True)
class Layout:
    """One way to divide a run over some devices. All its figures are estimates."""

    settings: dict[str, int | bool]
    """The config keys that choose it. A recipe's function takes this as one of its configs."""
    memory: dict[str, float]
    """GiB by kind, on the fullest device at its peak."""
    sent: dict[str, float]
    """GiB that a device sends in a step, by axis."""
    seconds: float
    """A step."""
    communication: float
    """The share of a step that is spent waiting for communication."""
    bubble: float
    """The share in which the pipeline fills and drains."""
    mfu: float
    """The model's useful arithmetic, as a share of the devices' peak."""

    @property
    def peak(self) -> float:
        """GiB of all kinds together."""
        return sum(self.memory.values())

    @property
    def flags(self) -> str:
        """Its settings for the command line."""
        return " ".join(f"--{key} {str(value).lower()}" for key, value in self.settings.items())


@dataclass(frozen=True)
class Plan:
    """How a run could use some devices."""

    assumptions: list[str]
    """What the estimates take the hardware, the model and the data to be."""
    layouts: list[Layout]
    """Those that are estimated to fit, best first."""
    remedies: list[str]
    """If none fits, the changes after which one would."""
