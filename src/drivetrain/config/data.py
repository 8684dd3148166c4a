"""The `data` section of the recipes that read rows."""

import os
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, InstanceOf, NonNegativeFloat, PositiveInt, field_validator, model_validator

from drivetrain.config.base import ConfigSection, LocalPath, Name, OneOrMore
from drivetrain.config.rows import IN_MEMORY, Column, InMemoryRows

CACHE, CACHE_GIB = "~/.cache/drivetrain", 20


def _known_encoding(name: str) -> str:
    try:
        b"a".decode(name, "ignore")
    except (LookupError, ValueError):
        raise ValueError(f"there is no text encoding {name!r:.40}; try utf-8, utf-16 or cp1252") from None
    return name


Encoding = Annotated[str, AfterValidator(_known_encoding)]


class DataSource(ConfigSection):
    """One file, folder or hub dataset in a list of them, or rows from Python."""

    path: Name
    subset: Name | None = None
    split: Name | None = None
    revision: Name | None = None
    columns: dict[Column, str] = {}
    max_rows: PositiveInt | None = None
    rows: InstanceOf[InMemoryRows] | None = Field(None, exclude=True)
    """Rows that were given in the place of `path`, which then only names them."""

    @model_validator(mode="before")
    @classmethod
    def _name_rows(cls, given: Any) -> Any:
        table = {"path": given} if isinstance(given, str | InMemoryRows) else given
        if isinstance(table, dict) and "rows" in table:
            raise ValueError("unknown key rows (did you mean max_rows? Rows from Python go in path)")
        if isinstance(table, dict) and isinstance(rows := table.get("path"), InMemoryRows):
            if table.get("subset") or table.get("split"):
                raise ValueError("subset and split choose among the files of a dataset, and these are rows")
            if table.get("revision"):
                raise ValueError("revision is that of a hub dataset, and these are rows")
            return table | {"path": rows.name, "rows": rows}
        return table

    @property
    def in_memory(self) -> bool:
        """Whether it stands for rows from Python. One that was read from `config.json` no longer has them."""
        return self.path.endswith(IN_MEMORY)


Sources = Annotated[tuple[DataSource, ...], OneOrMore]


class BaseDataConfig(ConfigSection):
    """The keys that rows and corpora have in common."""

    train: Sources
    valid: Sources = ()
    """Validation data, given like `train`."""
    split: str | None = None
    columns: dict[Column, str] = {}
    """Which of your columns fills which role, as in `--data.columns.prompt question`."""
    encoding: Encoding = "utf-8"
    """That of text files, such as `cp1252` or `utf-16`."""
    max_rows: PositiveInt | None = None
    """Reads at most this many rows from each source."""
    hub_subset: Name | None = None
    """The subset of a hub dataset."""
    hub_split: Name = "train"
    """The split of a hub dataset to train on. In `valid`, a hub dataset's split is `validation` by default."""
    hub_revision: Name | None = None
    """The branch, tag or commit of a hub dataset. A run keeps to the commit that it began with."""
    shuffle: bool = True
    """Whether each epoch has its own seeded order."""
    cache: LocalPath = CACHE
    """The folder for tokenised data and sample indexes. It may be deleted between runs. The environment variable
    `DRIVETRAIN_CACHE` replaces the default."""

    @field_validator("split")
    @classmethod
    def _two_or_three_shares(cls, split: str | None) -> str | None:
        if split is not None and _shares(split)[0] == 1 and "," not in split and float(split) < 1:
            raise ValueError('give the training share first, such as "90,10"')
        return split

    @property
    def shares(self) -> tuple[float, float, float]:
        """The fractions for training, validation and test."""
        return _shares(self.split or "1")

    @property
    def cache_folder(self) -> Path:
        name = (os.environ.get("DRIVETRAIN_CACHE") or CACHE) if self.cache == CACHE else self.cache
        return Path(os.path.expanduser(name))  # noqa: PTH111 - this one does not raise for a user without a home

    @property
    def validates(self) -> bool:
        return bool(self.valid or self.shares[1])


class DataConfig(BaseDataConfig):
    """The `data` section of the recipes that read rows."""

    train: Annotated[Sources, Field(min_length=1)]
    """A file or a folder, by its path or URL; a hub dataset; or `mock`; or a list of them. An entry may be a table of
    `path` with its own `subset`, `split`, `revision`, `columns` and `max_rows`. From Python, also a list of rows, a
    `Dataset` or a DataFrame."""
    weights: tuple[NonNegativeFloat, ...] | None = None
    """Each training source's share of an epoch; by default every row is seen once."""
    split: str | None = None
    """Holds out seeded random shares of the training rows: `"95,5"` for validation, `"90,5,5"` for a test set too."""
    max_length: Annotated[int, Field(ge=2)] = 2048
    """Tokens per example, prompt included. The default is the model's context, if that is less."""
    ignore: Annotated[tuple[Name, ...], OneOrMore] = ()
    """Columns to keep from the model, such as a `context` or a `label` that means something else. Rewards get them."""
    overlong: Literal["cut", "drop"] = "cut"
    """Whether a longer example loses its end, or is dropped. One with no target left is always dropped."""
    train_on: Literal["assistant", "last", "all"] = "assistant"
    """The targets: every assistant turn, the last one only, or (`sft` only) the prompt too."""
    raw: bool = False
    """Joins string prompts and replies as they are, instead of putting them in the chat template."""
    cache_gib: NonNegativeFloat = CACHE_GIB
    """The most that tokenised rows keep of `cache`. Beyond it, the least recently used are deleted, but for those that
    were in use within the last hour."""

    @model_validator(mode="after")
    def _agree(self) -> Self:
        if self.weights is not None and (len(self.weights) != len(self.train) or not any(self.weights)):
            raise ValueError(f"weights needs one number for each of the {len(self.train)} sources, not all zero")
        if self.valid and self.shares[1]:
            raise ValueError("give valid or a validation share in split, not both")
        return self


def _shares(split: str) -> tuple[float, float, float]:
    """The three fractions of a split such as "95,5"."""
    parts = [part.strip() for part in split.split(",")]
    if len(parts) > 3 or not all(part.replace(".", "", 1).isdecimal() for part in parts) or not float(parts[0]):
        raise ValueError('expected up to three shares, the first above zero, such as "95,5"')
    train, valid, test = [*map(float, parts), 0.0, 0.0][:3]
    total = train + valid + test
    return train / total, valid / total, test / total
