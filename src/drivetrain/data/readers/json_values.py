"""The values in JSON text, one at a time, each with its line."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from drivetrain.config import limits
from drivetrain.errors import InputError, first_line

Values = Iterator[tuple[str, Any]]

_ERRORS = (ValueError, RecursionError)
_SPACE = re.compile(r"[\s\ufeff]*")  # files joined with `cat` keep their marks
_STEP = 2**16  # characters that are read at once, at least
_MARGIN = 16  # more than any token but a string or number has, and than an error shows to either side
_DECODER = json.JSONDecoder()


def json_lines(lines: Iterable[str], name: object) -> Values:
    """The value on each line that is not blank."""
    for number, line in enumerate(lines, 1):
        if text := line.lstrip("\ufeff").strip():
            try:
                yield f"{name}:{number}", json.loads(text)
            except _ERRORS as error:
                hint = "; a JSON array belongs in a .json file" if text.startswith("[") else ""
                hint = "; an object of several lines belongs in a .json file" if text == "{" else hint
                raise InputError(f"{name}:{number}: {_problem(error)}{hint}") from None


def json_values(parts: Iterator[str], name: object) -> Values:
    """An array's items, or values one after another. The parts of the text may end anywhere."""
    buffer = _Buffer(parts, name)
    if not buffer.take("["):
        while buffer.peek():
            yield buffer.value()
        return
    while not buffer.take("]"):
        yield buffer.value()
        if buffer.take(","):
            if buffer.peek() == "]":
                raise buffer.unexpected("Expecting value")
        elif buffer.peek() != "]":
            raise buffer.unexpected("Expecting ',' or ']'")
    if buffer.peek():
        raise buffer.unexpected("Extra data")


class _Buffer:
    """The piece of a text that is being decoded."""

    def __init__(self, parts: Iterator[str], name: object) -> None:
        self.parts, self.name, self.text = parts, name, ""
        self.at, self.line = 0, 1  # the place in `text`, and its line in the file
        self.column = 0  # how much of the line comes before `text`

    def peek(self) -> str:
        """The next character but for white space, or nothing at the end."""
        while True:
            self._advance(_SPACE.match(self.text, self.at).end())  # type: ignore[union-attr]
            if self.at + _MARGIN < len(self.text) or not self._widen():
                return self.text[self.at : self.at + 1]

    def take(self, mark: str) -> bool:
        """Passes over the next character if it is `mark`, and says whether it was."""
        found = self.peek() == mark
        self.at += found
        return found

    def value(self) -> tuple[str, Any]:
        """Decodes the next value, reading on until it is whole, and gives it after its place."""
        self.peek()
        while True:
            try:
                value, end = _DECODER.raw_decode(self.text, self.at)
            except _ERRORS as error:
                if not (self._may_be_cut(error) and self._widen()):
                    raise self._invalid(error) from None
                continue
            self._check_size(end)
            if end + _MARGIN < len(self.text) or not self._widen():  # a number might go on
                place = f"{self.name}:{self.line}"
                self._advance(end)
                return place, value

    def unexpected(self, message: str) -> InputError:
        return self._invalid(json.JSONDecodeError(message, self.text, self.at))

    def _may_be_cut(self, error: Exception) -> bool:
        """Whether more text could cure this error."""
        if not isinstance(error, json.JSONDecodeError):
            return False
        return error.pos + _MARGIN >= len(self.text) or error.msg.startswith("Unterminated string")

    def _widen(self) -> bool:
        """Doubles what is left to decode, so that all the tries at a long value take only twice as long as the last."""
        self._check_size(len(self.text) - _MARGIN)
        left, more = len(self.text) - self.at, list[str]()
        wanted = max(min(left, limits.MAX_RECORD - left), _STEP)
        while wanted > 0 and (part := next(self.parts, "")):
            more.append(part)
            wanted -= len(part)
        if more:
            done = max(self.at - _MARGIN, 0)
            newline = self.text.rfind("\n", 0, done)
            self.column = self.column + done if newline < 0 else done - newline - 1
            self.text, self.at = "".join([self.text[done:], *more]), self.at - done
        return bool(more)

    def _advance(self, to: int) -> None:
        self.line, self.at = self.line + self.text.count("\n", self.at, to), to

    def _check_size(self, end: int) -> None:
        if end - self.at > limits.MAX_RECORD:
            raise InputError(
                f"{self.name}:{self.line}: a row may have at most {limits.MAX_RECORD:,} characters; "
                "an array of rows must not be inside an object"
            )

    def _invalid(self, error: Exception) -> InputError:
        line = self.line + self.text.count("\n", self.at, getattr(error, "pos", self.at))
        return InputError(f"{self.name}:{line}: {_problem(error, self.column)}")


def _problem(error: Exception, earlier: int = 0) -> str:
    """A decoding error in the user's terms. The decoded text began after `earlier` characters of a line."""
    if not isinstance(error, json.JSONDecodeError):
        return f"the JSON {limits.TOO_DEEP}" if isinstance(error, RecursionError) else first_line(error)
    before, after = error.doc[max(error.pos - 10, 0) : error.pos], error.doc[error.pos : error.pos + 10]
    column = error.colno + earlier * (error.lineno == 1)
    return f"not valid JSON at column {column}, near {before + after!r} ({error.msg}){_advice(before, after)}"


def _advice(before: str, after: str) -> str:
    """A hint for the usual mistakes, from the text on either side of an error."""
    if after.startswith("```"):
        return "; remove the Markdown fence"
    if after.startswith(("//", "/*", "#")):
        return "; JSON has no comments"
    if re.match(r",\s*([]}]|$)", after) or (before.rstrip().endswith(",") and after.startswith(("]", "}"))):
        return "; remove the last comma"
    return "; JSON needs straight double quotes" if after.startswith(("'", "\u201c", "\u201d")) else ""
