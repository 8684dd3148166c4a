"""From a window of tokens to an example, with the document masks. As in Megatron, they look at the inputs."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from drivetrain.config.corpus import CorpusConfig
from drivetrain.data.example import NO_TARGET, Example, TokenSequence


@dataclass(frozen=True, eq=False, kw_only=True)
class Sample(Example):
    """One pretraining sample. Its sequences are the parts of `whole` that see each other and have a target."""

    whole: TokenSequence


def sample_of(window: np.ndarray, origin: str, settings: CorpusConfig, eod: int | None) -> Sample:
    """The example whose inputs are all of a window's tokens but the last."""
    tokens, targets = window[:-1].astype(np.int32), window[1:].astype(np.int32)
    if settings.mask_eod:
        targets[tokens == eod] = NO_TARGET
    bounds, places = [0, *(np.flatnonzero(tokens[:-1] == eod) + 1).tolist(), len(tokens)], np.arange(len(tokens))
    # Rope sees only distances, so an isolated document's positions could start anywhere.
    if settings.reset_positions or settings.isolate:
        places -= np.repeat(bounds[:-1], np.diff(bounds))
    spans = [slice(*ends) for ends in pairwise(bounds)] if settings.isolate else [slice(None)]
    parts = (TokenSequence(tokens[span], targets[span], positions=places[span]) for span in spans)
    kept = tuple(part for part in parts if len(part.target_positions))
    return Sample(kept, origin, whole=TokenSequence(tokens, targets, positions=places))
