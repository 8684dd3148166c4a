"""Rows that are tokenised already: `input_ids`, with transformers' `labels` and `attention_mask`, and TRL's masks."""

from collections.abc import Collection

import numpy as np

from drivetrain.data.chat.messages import decoded
from drivetrain.data.example import NO_TARGET, TokenSequence
from drivetrain.data.readers.files import Row
from drivetrain.errors import InputError

IGNORE_INDEX = -100

_TARGET_MASKS = ("completion_mask", "assistant_masks")
_KNOWN_MASKS = ("attention_mask", "special_tokens_mask", *_TARGET_MASKS)
# These, and any other mask, change what another trainer would compute.
_UNSUPPORTED = ("label", "label_ids", "shift_labels", "decoder_input_ids", "pixel_values", "input_features")


def token_sequence(row: Row, vocab_size: int, pad_ids: Collection[int | None]) -> TokenSequence:
    """The row's tokens without their padding. A token is a target unless its label or one of the masks says no.

    `pad_ids` are those that the tokenizer may have padded with.
    """
    ids = _integers(row, "input_ids")
    assert ids is not None
    _check_columns(row, len(ids))
    kept = _unpadded(_mask(row, "attention_mask", len(ids)))
    labels = _integers(row, "labels", len(ids))
    labels = ids if labels is None else labels
    for name in _TARGET_MASKS:
        if (mask := _mask(row, name, len(ids))) is not None:
            labels = np.where(mask, labels, IGNORE_INDEX)
    ids, labels = ids[kept], labels[kept]
    is_target = labels != IGNORE_INDEX

    for name, values in (("input_ids", ids), ("labels", labels[is_target])):
        if len(outside := values[(values < 0) | (values >= vocab_size)]):
            raise InputError(f"{name} has the id {outside[0]}, but the model's ids are 0 to {vocab_size - 1}")
    _check_unshifted(ids, labels)
    if row.get("attention_mask") in (None, ""):
        _check_no_padding(ids, is_target, pad_ids)
    targets = np.full(len(ids), NO_TARGET, np.int32)
    targets[:-1] = np.where(is_target, labels, NO_TARGET)[1:]
    return TokenSequence(ids.astype(np.int32), targets)


def _integers(row: Row, name: str, length: int | None = None) -> np.ndarray | None:
    """A column's list of whole numbers, or None if the row has none. A CSV cell holds it as JSON."""
    if row.get(name) in (None, ""):
        return None
    values = decoded(row[name], name)
    if not isinstance(values, list):
        raise InputError(f"{name} must be a list of whole numbers, not {values!r:.60}")
    for value in values:
        if not (isinstance(value, int | float) and abs(value) < 2**63 and value == int(value)):
            raise InputError(f"{name} must be a list of whole numbers, but it holds {value!r:.60}")
    if length not in (None, len(values)):
        raise InputError(f"{name} has {len(values):,} entries, but input_ids has {length:,}")
    return np.array(values, np.int64)


def _mask(row: Row, name: str, length: int) -> np.ndarray | None:
    values = _integers(row, name, length)
    if values is not None and len(others := values[(values != 0) & (values != 1)]):
        raise InputError(f"{name} may hold only 0 and 1, not {others[0]}")
    return values


def _unpadded(attention_mask: np.ndarray | None) -> slice:
    """The tokens between any left and right padding."""
    if attention_mask is None:
        return slice(None)
    if not len(seen := attention_mask.nonzero()[0]):
        return slice(0)
    if seen[-1] - seen[0] >= len(seen):
        raise InputError("attention_mask has a 0 between two 1s, but only padding at the ends can be left out")
    return slice(seen[0], seen[-1] + 1)


def _check_columns(row: Row, length: int) -> None:
    """Refuses what would make this row mean something else to the trainer that it was written for."""
    for name, value in row.items():
        is_mask = name.endswith(("mask", "masks")) and name not in _KNOWN_MASKS
        if (is_mask or name in _UNSUPPORTED) and str(value).startswith("["):
            raise InputError(
                f"{name} is not supported beside input_ids; labels, attention_mask, {' and '.join(_TARGET_MASKS)} "
                f"are. Use those, or set data.ignore to {name}"
            )
    lengths, positions = _integers(row, "seq_lengths"), _integers(row, "position_ids", length)
    kept = _unpadded(_mask(row, "attention_mask", length))
    restarts = positions is not None and (np.diff(positions[kept]) != 1).any()
    if restarts or (lengths is not None and len(lengths) > 1):
        raise InputError(
            f"{'position_ids' if restarts else 'seq_lengths'} shows that the row packs several examples; give each "
            "its own row, as they are packed here anyway"
        )


def _check_unshifted(ids: np.ndarray, labels: np.ndarray) -> None:
    """Refuses labels that are each the next token, since they would be shifted twice."""
    at = (labels[:-1] != IGNORE_INDEX).nonzero()[0]
    if len(at) > 1 and (labels[at] == ids[at + 1]).all() and (labels[at] != ids[at]).any():
        raise InputError("labels are shifted by one; as in transformers, labels[i] belongs to input_ids[i]")


def _check_no_padding(ids: np.ndarray, is_target: np.ndarray, pad_ids: Collection[int | None]) -> None:
    """Refuses a run of pad tokens at either end as targets. A single one may be the text's own end token."""
    for end in (slice(2), slice(-2, None)) if len(ids) > 2 else ():
        first, second = ids[end].tolist()
        if first == second and first in pad_ids and is_target[end].all():
            raise InputError(
                f"input_ids looks padded with the id {first}, which would be trained on; add an attention_mask, "
                f"or labels with {IGNORE_INDEX} there"
            )
