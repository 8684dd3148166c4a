"""What rules a text out as a translation, whatever a scorer makes of it."""

import re
import unicodedata
from collections.abc import Callable

from drivetrain.scorers.lexical import chrf
from drivetrain.translation.languages import Direction
from drivetrain.translation.prompts import Draft

Detect = Callable[[str], str | None]
WRONG_LANGUAGE = "wrong language"

_LENGTH_RATIO, _LENGTH_SLACK = 2.0, 20
_COPY_CHRF = 0.9
_PREAMBLE = re.compile(r"^[^:：]{0,100}?(translat|here is|here's|sure\b)[^:：]{0,100}[:：]", re.IGNORECASE)  # noqa: RUF001
_REMARK = re.compile(r"[(\[](note|translat|literally)\b|\b(explanation|note):", re.IGNORECASE)


def off_target(text: str, source: str, direction: Direction, detect: Detect) -> bool:
    """A source that shows no language, such as a number, may have a translation that shows none."""
    found = detect(text)
    return found != direction.target.iso and (found is not None or detect(source) is not None)


def fault(draft: Draft, source: str, direction: Direction, detect: Detect) -> str | None:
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
    """Whether it has more lines than the source, or a preamble, label or remark that the source has no room for."""
    if len(text.splitlines()) > len(source.splitlines()):
        return True
    if _marks(text) <= _marks(source):
        return False
    labelled = any(f"{side.name}:" in text for side in direction)
    return labelled or bool(_PREAMBLE.search(text) or _REMARK.search(text))


def _marks(text: str) -> int:
    return sum(map(unicodedata.normalize("NFKC", text).count, ":(["))


def _length(text: str) -> float:
    """In Latin letters. A Chinese, Japanese or Korean character says as much as several."""
    return len(text) + 1.5 * list(map(unicodedata.east_asian_width, text)).count("W")
