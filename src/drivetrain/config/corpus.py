"""The sections on pretraining's corpora."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt, field_validator, model_validator

from drivetrain.config.base import ConfigSection, Name
from drivetrain.config.data import BaseDataConfig, Sources

Rate = Annotated[float, Field(ge=0, le=1)]
Documents = Literal["file", "paragraph", "line"]
BlendWeights = tuple[NonNegativeFloat, ...] | None


class CorpusConfig(BaseDataConfig):
    """The `data` section of `pretrain`."""

    train: Sources = ()
    """A `.bin/.idx` prefix, or text to tokenise: a file, a folder or a hub dataset; or `mock`; or a list of them.
    Any path may be a URL."""
    valid: Sources = ()
    """Validation data, given like `train`. Each entry is reported on its own, unless `valid_weights` blends them."""
    test: Sources = ()
    """Test data, given like `valid`, and scored after the last step."""
    weights: BlendWeights = None
    """Each training source's share of the samples; by default that follows from its size."""
    valid_weights: BlendWeights = None
    """Blends the validation sources into one set."""
    test_weights: BlendWeights = None
    """Blends the test sources into one set."""
    blend: Name | None = None
    """A file that lists the sources and weights, as for Megatron's `--data-args-path` or, if it is JSON, its
    `--per-split-data-args-path`."""
    split: str | None = None
    """Divides each training source, in its own order, for training, validation and the test, as in `"969,30,1"`."""
    eval_samples: PositiveInt | Literal["all"] | None = None
    """How many samples of each held-out set are scored, the same ones every time. By default all, or 1,024 if there
    are more."""
    documents: Documents = "file"
    """What a document is in a plain text file. Blank lines end a `paragraph`."""
    max_length: Annotated[int, Field(ge=2)] = 2048
    """The sequence length. The default is the model's context, if that is less."""
    eod: NonNegativeInt | None = None
    """The id that ends a document; by default the tokenizer's end token."""
    mask_eod: bool = False
    """Leaves out the loss where the input is `eod`, as Megatron's `--eod-mask-loss` does."""
    reset_positions: bool = False
    """Counts positions from 0 again after each `eod`."""
    isolate: bool = False
    """Keeps a token from seeing earlier documents, as Megatron's `--reset-attention-mask` does."""
    pack_documents: bool = False
    """Fills each sample with whole documents, and cuts only those that are longer than a sample."""

    @model_validator(mode="after")
    def _agree(self) -> Self:
        listed = [key for key in ("train", "weights") if getattr(self, key)]
        if bool(self.blend) == bool(listed) or not (self.blend or self.train):
            raise ValueError(f"give blend or {listed[0]}, not both" if self.blend else "train is required")
        for key, sources in (("weights", self.train), ("valid_weights", self.valid), ("test_weights", self.test)):
            if getattr(self, key) and self.blend and not sources:
                raise ValueError(f"{key} has no sources beside it; those in the file of blend take their weights there")
            if (weights := getattr(self, key)) is not None and (len(weights) != len(sources) or not any(weights)):
                raise ValueError(f"{key} needs one number for each of the {len(sources)} sources, not all zero")
        for key, share in zip(("valid", "test"), self.shares[1:], strict=True):
            if getattr(self, key) and share:
                raise ValueError(f"give {key} or its share in split, not both")
        return self

    @field_validator("eval_samples", mode="before")
    @classmethod
    def _a_count_or_all(cls, given: Any) -> Any:
        if given not in (None, "all") and not (isinstance(given, int) and given > 0):
            raise ValueError(f'expected a number above 0 or "all", not {given!r:.60}')
        return given

    @property
    def validates(self) -> bool:
        return bool(self.valid or self.shares[1] or self.blend)


class FimConfig(ConfigSection):
    """The `fim` section: fill-in-the-middle training."""

    enabled_by = "rate", "set fim.rate too; without it nothing is rearranged"

    rate: Rate = 0.0
    """The share of training documents that are rearranged to fill in the middle."""
    spm_rate: Rate = 0.5
    """The share of those that have the suffix first."""
    prefix: Name = "<fim_prefix>"
    """This and the next three tokens must be in the tokenizer, or in `model.add_tokens`."""
    middle: Name = "<fim_middle>"
    suffix: Name = "<fim_suffix>"
    pad: Name = "<fim_pad>"
    """It fills a sample that has become shorter."""
    split: Name | None = None
    """A token, such as a file separator, that divides a document into fragments which are rearranged apart."""
    fragment_rate: Rate = 0.5
    """The share of a chosen document's fragments that are rearranged."""
    no_prefix: Name | None = None
    """A document or fragment that starts with this text stays as it is."""
