"""Fill-in-the-middle: a document's middle moves to its end, behind tokens that mark the parts."""

from collections.abc import Callable
from functools import partial

import numpy as np

from drivetrain.config.corpus import FimConfig
from drivetrain.data.chat.tokenizer import Tokenizer
from drivetrain.errors import InputError

Ids = list[int]


class FimTransform:
    """Rearranges a sample's documents for fill-in-the-middle.

    It draws from its generator in the order that Megatron does.
    """

    def __init__(self, settings: FimConfig, tokenizer: Tokenizer, eod: int) -> None:
        self.settings, self.tokenizer, self.eod = settings, tokenizer, eod
        names = {key: getattr(settings, key) for key in ("prefix", "middle", "suffix", "pad", "split")}
        vocabulary = tokenizer.get_vocab()
        if missing := [token for token in names.values() if token and token not in vocabulary]:
            raise InputError(f"the tokenizer lacks {', '.join(missing)} for fim; add them with model.add_tokens")
        self.marks = {key: vocabulary[token] for key, token in names.items() if token}

    def __call__(self, tokens: np.ndarray, generator: np.random.RandomState, length: int, ragged: bool) -> np.ndarray:
        """The rearranged tokens, cut to the length and, unless samples are `ragged`, padded to it."""
        ids, ended = tokens.tolist(), bool(ragged and tokens[-1] == self.eod)  # then no document follows
        changed = _each(ids[: len(ids) - ended], self.eod, partial(self._document, generator)) + [self.eod] * ended
        padding = 0 if ragged else length - len(changed)
        return np.array(changed[:length] + [self.marks["pad"]] * padding, np.int32)

    def _document(self, generator: np.random.RandomState, ids: Ids) -> Ids:
        """Perhaps rearranges a document, whole or fragment by fragment."""
        if self.marks.get("split") not in ids:
            return self._rearranged(generator, self.settings.rate, ids)
        if not generator.binomial(1, self.settings.rate):
            return ids
        return _each(ids, self.marks["split"], partial(self._rearranged, generator, self.settings.fragment_rate))

    def _rearranged(self, generator: np.random.RandomState, rate: float, ids: Ids) -> Ids:
        """With the probability `rate`, the ids in PSM or SPM order, cut at two random characters."""
        if not generator.binomial(1, rate):
            return ids
        text, marks = self.tokenizer.decode(ids, clean_up_tokenization_spaces=False), self.marks
        if self.settings.no_prefix and text.startswith(self.settings.no_prefix):
            return ids
        low, high = sorted(generator.randint(0, len(text) + 1, 2))
        parts = (text[:low], text[low:high], text[high:])
        before, middle, after = (self.tokenizer.encode(part, add_special_tokens=False) for part in parts)
        if generator.binomial(1, self.settings.spm_rate):
            return [marks["prefix"], marks["suffix"], *after, marks["middle"], *before, *middle]
        return [marks["prefix"], *before, marks["suffix"], *after, marks["middle"], *middle]


def _each(ids: Ids, separator: int, change: Callable[[Ids], Ids]) -> Ids:
    """Applies `change` to each piece between separators.

    An empty piece goes, with its separator. The last is changed even if it is empty.
    """
    changed, start = [], 0
    for end in (place for place, token in enumerate(ids) if token == separator):
        if end > start:
            changed += [*change(ids[start:end]), separator]
        start = end + 1
    return changed + change(ids[start:])
