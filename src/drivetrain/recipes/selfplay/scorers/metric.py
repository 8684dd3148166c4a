"""What every translation metric takes and gives."""

from typing import NamedTuple, Protocol


class Triple(NamedTuple):
    """A translation with its source and its reference."""

    source: str
    translation: str
    reference: str
    language: str = ""  # the ISO 639-3 code of the translation's, where the metric needs it


class Metric(Protocol):
    """A function that scores a batch of translations."""

    def __call__(self, triples: list[Triple]) -> list[float]:
        """A score for each, in order; higher is better. Texts may be empty, and of any length."""
