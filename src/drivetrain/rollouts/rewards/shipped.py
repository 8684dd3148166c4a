"""The reward functions that `reward.function` takes by name alone."""

import math
import re
from collections.abc import Mapping
from decimal import Decimal
from fractions import Fraction
from typing import Any

ANSWER_COLUMNS = ("answer", "solution", "ground_truth", "completion", "output", "chosen", "messages", "conversations")

_NUMBER = r"(?:(?<![\w)])-)?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?=\.\d)(?<![\w.]))(?:\.\d+|/[1-9]\d*)?"
_MARKS = (
    r"(?<!#)####(?!#)[ \t]*([^#\s].*)",
    r"\\boxed\{((?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*)\}",
    r"<answer>((?s:(?!<answer>).)*?)</answer>",
)
_MARKED = re.compile("|".join(_MARKS))
_HEADING = re.compile(  # without a number, or as in `2. Add them up` and `Step 2`
    r"(?i)\D*$|[\s*_]*(\d+[.)]\s+[*_]*[^\W\d]|(step|part|example|method|approach|case|option|problem|question)\s*\d)"
)
_MOST_DIGITS = 100
_RESPELLED = {
    "\u2212": "-", r"^[\s*_`]+|[*_`]+(?=\.?\s*$)": "",
    r"\{,\}": ",", r"\\[,!;]|\\?\$|\\[()]": "", r"\\%": "%", r"\\text\w*\{([^{}]*)\}": r"\1",
    r"\\[dt]?frac\{(-?\d+)\}\{(\d+)\}": r"\1/\2",
}  # fmt: skip


def exact_answer(completions: list[Any], **columns: Any) -> list[float]:
    """1 for a reply whose final answer is the row's, and 0 for any other."""
    lists = {name: columns[name] for name in ANSWER_COLUMNS if name in columns}
    expected = [row_answer({name: each[index] for name, each in lists.items()}) for index in range(len(completions))]
    return [float(_same(_text(reply), answer)) for reply, answer in zip(completions, expected, strict=True)]


def no_stop_penalty(stopped: list[bool], **columns: Any) -> list[float]:
    """-1 for a reply that was cut off, and 0 for one that ended by itself."""
    return [0.0 if ended else -1.0 for ended in stopped]


SHIPPED: dict[str, Any] = {"exact_answer": exact_answer, "no_stop_penalty": no_stop_penalty}


def row_answer(row: Mapping[str, Any]) -> str:
    """A row's final answer, from the first of `ANSWER_COLUMNS` that has one. It is empty if none has."""
    return next((answer for name in ANSWER_COLUMNS if (answer := _final(_text(row.get(name))))), "")


def _text(value: Any) -> str:
    """A cell or a completion as text. For a list of messages that is the last one's, if the assistant speaks it."""
    if isinstance(value, list) and value and isinstance(value[-1], dict):
        last = value[-1]
        replied = last.get("role", last.get("from")) not in ("user", "human", "system")
        return _text(last.get("content", last.get("value"))) if replied else ""
    if isinstance(value, float):  # pandas writes a missing value as NaN
        return f"{Decimal(str(value)):f}" if math.isfinite(value) else ""
    return "" if value is None or isinstance(value, list | dict) else str(value)


def _marked(text: str) -> str | None:
    """The last marked answer. After `####` may also come a Markdown heading, which is words with more text below."""
    for found in reversed(list(_MARKED.finditer(text))):
        line = (found[1] or "").strip()
        if inner := _marked(line):  # as in `#### \\boxed{12}`
            return inner
        if not line or not text[found.end() :].strip() or not _HEADING.match(line):
            return "".join(group or "" for group in found.groups()).strip()
    return None


def _final(text: str) -> str:
    """The marked answer, or else the whole text."""
    return text.strip() if (marked := _marked(text)) is None else marked


def _same(reply: str, expected: str) -> bool:
    """Whether a reply's final answer is the expected one: as a number if that is one, and otherwise as text."""
    found, expected, marked = _plain(_final(reply)), _plain(expected), _marked(reply) is not None
    if not (re.fullmatch(rf"{_NUMBER}%?", expected) and len(expected) <= _MOST_DIGITS):
        first_lines = (_plain(each[1] or "") for each in _MARKED.finditer(reply))  # a word, and then more text
        return found == expected or (not marked and [line for line in first_lines if line][-1:] == [expected])
    if marked:
        found = re.split(r"(?<=[\w%])\s*\((?=\D*[a-z]|[^()]*[-+*/x])|[.;!]\s", found)[0].rpartition("=")[2]
    numbers = re.findall(_NUMBER, found)
    if marked and (len(numbers) > 1 or re.search(r"[\\^]", found)):  # an expression, or several tries
        return False
    return bool(numbers) and len(numbers[-1]) <= _MOST_DIGITS and _value(numbers[-1]) == _value(expected)


def _value(number: str) -> Fraction:
    return Fraction(number.replace(",", "").removesuffix("%"))


def _plain(text: str) -> str:
    """An answer without Markdown, LaTeX's wrappers, letter case or a final full stop."""
    for pattern, replacement in _RESPELLED.items():
        text = re.sub(pattern, replacement, text)
    return " ".join(text.casefold().split()).removesuffix(".")
