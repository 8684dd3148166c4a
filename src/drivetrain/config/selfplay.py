"""The sections that only `selfplay` has."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveInt, model_validator

from drivetrain.config.run import Run
from drivetrain.config.search import Codes
from drivetrain.config.sections import Encoding, Name, OneOrMore, Optim, Preference, Section

Paths = Annotated[tuple[Name, ...], OneOrMore]


class Texts(Section):
    """The `data` section of `selfplay`."""

    train: Annotated[Paths, Field(min_length=1)]
    """A folder with a text file, or a folder with `merged.txt`, for each language; or a list of folders."""
    valid: Paths = ()
    """Parallel text: a line-aligned folder, or rows with a `translation` column."""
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


class Cold(Section):
    """The `cold` section: the supervised training before self-play."""

    alternatives = ("steps", "epochs")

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
    optim: Optim = Optim()

    @model_validator(mode="after")
    def _has_data(self) -> Self:
        if not self.data and self != Cold.model_construct():
            raise ValueError("set cold.data too; without it there is no cold start")
        return self

    @property
    def trains(self) -> bool:
        return bool(self.data) and self.epochs != 0


class Selfplay(Section):
    """The `selfplay` section: the rounds, and what is trained on in each."""

    rounds: PositiveInt | None = None
    """Rounds, in place of `train.steps` or `train.epochs`. An epoch has a tree for each sentence."""
    sentences: PositiveInt = 512
    """Trees per round. `train.batch_size` of them make a step."""
    passes: PositiveInt = 1
    """Passes over each round's examples."""
    back_translation: NonNegativeFloat = 1.0
    """The weight of learning to give back each real sentence from its best translation."""
    replay: Annotated[float, Field(ge=0, le=100)] = 1.0
    """Examples of `cold.data`, if there is any, for each tree in a step, and also the weight of their loss."""
    reference: Literal["round", "start"] = "round"
    """The reference is the policy as each round starts, which needs no second model; or as the first round did."""


class SelfplayPreference(Preference):
    """The `preference` section of `selfplay`."""

    nll_weight: NonNegativeFloat = 1.0
    """Adds this much of the chosen replies' negative log-likelihood per token."""
    weight: NonNegativeFloat = 1.0
    """The weight of the pairwise loss. With 0, rejected replies are not computed."""


class SelfplayRun(Run):
    """The `run` section of `selfplay`."""

    keep_best: bool = True
    """Keeps the model with the highest mean chrF on `data.valid` in `best/`."""
