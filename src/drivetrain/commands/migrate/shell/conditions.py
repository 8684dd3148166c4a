"""`test`, `[` and `[[`. The answer is None where reading cannot tell, as for any question about a file."""

import operator
from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase

from drivetrain.commands.migrate.unknown import is_unknown

_NUMERIC = {f"-{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}


def evaluate_test(words: list[str], patterns: list[str] | None, is_empty: Callable[[str], bool | None]) -> bool | None:
    """The answer of a test. `patterns` are the same words with their quoted wildcards escaped, for `[[`."""

    def between(start: int, stop: int) -> bool | None:
        part = words[start:stop]
        if part[1:] in (["=", ""], ["==", ""], ["!=", ""]):
            part = ["-n" if part[1] == "!=" else "-z", part[0]]
        if len(part) == 3 and part[1] in ("=", "==", "!=", "<", ">", *_NUMERIC):
            return _compared(part[0], part[1], part[2], patterns[start + 2] if patterns else None)
        for signs, decisive in ((("||", "-o"), True), (("&&", "-a"), False)):
            depth = 0
            for at in range(start, stop):
                depth += {"(": 1, ")": -1}.get(words[at], 0)
                if not depth and at > start and words[at] in signs:
                    left = between(start, at)
                    return left if left is decisive else _any_or_all([left, between(at + 1, stop)], decisive)
        match part:
            case []:
                return False
            case [word] | ["-n", word]:
                return negated(is_empty(word))
            case ["-z", word]:
                return is_empty(word)
            case ["!", *_]:
                return negated(between(start + 1, stop))
            case ["(", *_, ")"]:
                return between(start + 1, stop - 1)
        return None

    return between(0, len(words))


def negated(answer: bool | None) -> bool | None:
    return None if answer is None else not answer


def matches(text: str, patterns: Iterable[str]) -> bool | None:
    """Whether a text matches any pattern of a `case` arm."""

    def one(pattern: str) -> bool | None:
        return pattern == "*" or (None if is_unknown(text + pattern) else fnmatchcase(text, pattern))

    return _any_or_all(list(map(one, patterns)), True)


def _any_or_all(answers: list[bool | None], decisive: bool) -> bool | None:
    """`any` if `decisive` is true and otherwise `all`, in three-valued logic."""
    return decisive if decisive in answers else None if None in answers else not decisive


def _compared(left: str, sign: str, right: str, pattern: str | None) -> bool | None:
    """Compares two texts or numbers. Inside `[[`, the right one is a pattern."""
    if is_unknown(left + right):
        return None
    if sign in ("<", ">"):
        return left < right if sign == "<" else left > right
    if sign not in _NUMERIC:
        return (left == right if pattern is None else fnmatchcase(left, pattern)) != (sign == "!=")
    try:
        return _NUMERIC[sign](int(left), int(right))
    except ValueError:
        return None
