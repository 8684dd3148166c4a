"""What rules a text out as a translation, whatever a scorer makes of it."""

import re
import unicodedata
from collections.abc import Callable

from drivetrain.recipes.selfplay.scorers.lexical import chrf
from drivetrain.recipes.selfplay.translation.languages import ENGLISH, Direction
from drivetrain.recipes.selfplay.translation.prompts import Draft

Detect = Callable[[str], str | None]
WRONG_LANGUAGE = "wrong language"

_LENGTH_RATIO, _LENGTH_SLACK = 2.0, 20
_COPY_CHRF = 0.9
_LABEL = re.compile(r"[^:\d.,]{1,50}:(?!//)")
_QUOTES = re.compile(r'["“”„«»「]')
_REMARK = re.compile(r"[(\[](note|translat|literally)|\b(explanation|note):", re.IGNORECASE)
# Models talk about their work in English, whatever the target.
_CHATTER = re.compile(
    r"^\W*(sure|certainly|of course)[!,]|\b(the|my|your|a) (\w+ )?translation\b"
    r"|\btranslates (to|as)\b|\bhope this helps\b",
    re.IGNORECASE,
)


def off_target(text: str, source: str, direction: Direction, detect: Detect) -> bool:
    """Whether a text is in the wrong language. Where the source shows none, as a number does, it may show none too."""
    found = detect(text)
    return found != direction.target.iso and (found is not None or detect(source) is not None)


def fault(draft: Draft, source: str, direction: Direction, detect: Detect) -> str | None:
    """Why a draft is ruled out (empty, cut off, chatty, copied or in the wrong language), or None."""
    text, length, expected = draft.text, _length(draft.text), _length(source)
    if not text:
        return "empty" if draft.stopped else "cut off"
    if not draft.stopped or _LENGTH_RATIO * length + _LENGTH_SLACK < expected:
        return "cut off"
    if length > _LENGTH_RATIO * expected + _LENGTH_SLACK or _chats(text, source, direction):
        return "chatty"
    if chrf(text.casefold(), source.casefold()) >= _COPY_CHRF:
        return "copied"
    return WRONG_LANGUAGE if off_target(text, source, direction, detect) else None


def _chats(text: str, source: str, direction: Direction) -> bool:
    """Whether it has more lines than the source, or a label, note or remark that the source does not account for."""
    text, source = (unicodedata.normalize("NFKC", each) for each in (text, source))
    if len(text.splitlines()) > len(source.splitlines()):
        return True
    if ":" not in source and not _QUOTES.search(source) and _LABEL.match(text):  # reported speech can gain a colon
        return True
    if sum(map(text.count, ":([")) > sum(map(source.count, ":([")) and _REMARK.search(text):
        return True
    # In English those words can be the translation itself, unless they stand apart from it.
    apart = direction.target != ENGLISH or any(text.count(mark) > source.count(mark) for mark in ':"!')
    return apart and bool(_CHATTER.search(text))


def _length(text: str) -> float:
    """A text's length in Latin letters. A Chinese, Japanese or Korean character says as much as several."""
    return len(text) + 1.5 * list(map(unicodedata.east_asian_width, text)).count("W")
