"""Shows examples as the model gets them."""

from collections.abc import Iterator
from itertools import groupby
from typing import Any

from rich.text import Text

from drivetrain.checkpoints.source import ModelSource
from drivetrain.console import plural, printable
from drivetrain.data.corpus.sample import Sample
from drivetrain.data.example import NO_TARGET, Example, TokenSequence

_SIDES = ("chosen", "rejected")


def records(example: Example) -> Iterator[dict[str, Any]]:
    """An example's ids and targets, as `--json` prints them.

    It gives one record, unless the template rewrites earlier turns: then each reply has its own context, and record.
    """
    if isinstance(example, Sample):
        yield _record(example.whole)
        return
    replies = [[_record(s) for s in example.sequences if s.reply == reply] for reply in range(len(example.reply_sizes))]
    if len(replies) == 1:
        label = {"label": bool(example.columns["desirable"])} if "desirable" in example.columns else {}
        yield from (record | label for record in replies[0])
        return
    for index in range(max(map(len, replies))):
        sides = zip(_SIDES, replies, strict=True)
        yield {name: side[index] if index < len(side) else {"tokens": [], "targets": []} for name, side in sides}


def marked(example: Example, source: ModelSource) -> Text:
    """The example's text, with its targets between ⟦ and ⟧, and its images marked. Without a tokenizer, its ids."""
    text, decode = Text(), source.renderer.decode_after if source.has_tokenizer else _ids
    for sequence in example.sequences:
        side = f", {_SIDES[sequence.reply]}" if len(example.reply_sizes) > 1 else ""
        if "desirable" in example.columns and not side:
            side = ", good" if example.columns["desirable"] else ", bad"
        counts = f"{plural(len(sequence.tokens), 'token')}, {plural(len(sequence.target_positions), 'target')}"
        text.append(printable(f"── {example.origin}{side}: {counts}\n"), "bold")
        tokens, start = sequence.tokens.tolist(), 0
        for is_target, run in groupby([False, *(sequence.targets[:-1] != NO_TARGET)]):
            end, piece = start + len(list(run)), ""
            for placed in (placed for placed in sequence.images if start <= placed.span.start < end):
                piece += decode(tokens[:start], tokens[start : placed.span.start])
                piece += f"\u27e8image: {placed.image.describe()}, {plural(len(placed.span), 'token')}\u27e9"
                start = placed.span.stop
            piece = printable(piece + decode(tokens[:start], tokens[start:end]))
            text.append(f"⟦{piece}⟧" if is_target else piece, "green" if is_target else None)
            start = end
        text.append("\n")
    return text


def _ids(before: list[int], tokens: list[int]) -> str:
    """Stands in for decoding where there is no tokenizer."""
    return "".join(f" {token}" for token in tokens)


def _record(sequence: TokenSequence) -> dict[str, Any]:
    targets = [None if target == NO_TARGET else target for target in sequence.targets.tolist()]
    images = [{"size": each.image.size, "start": each.span.start, "end": each.span.stop} for each in sequence.images]
    return {"tokens": sequence.tokens.tolist(), "targets": targets} | ({"images": images} if images else {})
