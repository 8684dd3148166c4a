"""Bash's integer arithmetic, in 64 bits."""

import operator
import re
from collections.abc import Callable

_TOKEN = re.compile(r"\w+(?:#\w+)?|\+\+|--|\*\*|&&|\|\||<<|>>|[-+*/%<>=!]=|\S")


def _divide(left: int, right: int) -> int:
    """Division that rounds towards zero, as C's does."""
    return abs(left) // abs(right) * (-1 if (left < 0) != (right < 0) else 1)


def _power(left: int, right: int) -> int:
    if right < 0:
        raise ValueError
    return pow(left, right, 2**64)


_LEVELS: list[dict[str, Callable[[int, int], int]]] = [
    {"||": lambda a, b: bool(a or b)},
    {"&&": lambda a, b: bool(a and b)},
    {"|": operator.or_},
    {"^": operator.xor},
    {"&": operator.and_},
    {"==": operator.eq, "!=": operator.ne},
    {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge},
    {"<<": lambda a, b: a << b % 64, ">>": lambda a, b: a >> b % 64},
    {"+": operator.add, "-": operator.sub},
    {"*": operator.mul, "/": _divide, "%": lambda a, b: a - b * _divide(a, b)},
    {"**": _power},
]
_BINARY = {sign: (level, apply) for level, signs in enumerate(_LEVELS) for sign, apply in signs.items()}
_UNARY: dict[str, Callable[[int], int]] = {"-": operator.neg, "+": operator.pos, "!": operator.not_, "~": operator.inv}


def calculate(text: str, read: Callable[[str], int], write: Callable[[str, int], None]) -> int:
    """Evaluates an expression, whose variables go through `read` and `write`.

    Raises `ValueError` or `ZeroDivisionError` where it has no answer.
    """
    tokens = ["", *reversed(_TOKEN.findall(text))]

    def take(*signs: str) -> str:
        return tokens.pop() if tokens[-1] in signs else ""

    def stored(name: str, value: int) -> int:
        write(name, _wrapped(value))
        return _wrapped(value)

    def expression() -> int:
        if tokens[-1].isidentifier() and tokens[-2] in ("=", "+=", "-=", "*=", "/=", "%="):
            name, sign, value = tokens.pop(), tokens.pop()[:-1], expression()
            return stored(name, _BINARY[sign][1](read(name), value) if sign else value)
        value = binary(0)
        if not take("?"):
            return value
        then = expression()
        if not take(":"):
            raise ValueError
        otherwise = expression()
        return then if value else otherwise

    def binary(lowest: int) -> int:
        value = operand()
        while tokens[-1] in _BINARY and _BINARY[tokens[-1]][0] >= lowest:
            sign = tokens.pop()
            level, apply = _BINARY[sign]
            value = _wrapped(apply(value, binary(level if sign == "**" else level + 1)))  # only ** groups to the right
        return value

    def operand() -> int:
        if sign := take(*_UNARY):
            return int(_UNARY[sign](operand()))
        if take("("):
            value = expression()
            if not take(")"):
                raise ValueError
            return value
        before = take("++", "--")
        if not (token := tokens.pop()).isidentifier():
            return _number(token)
        value = read(token)
        if sign := before or take("++", "--"):
            changed = stored(token, value + (1 if sign == "++" else -1))
            return changed if before else value
        return value

    result = expression() if tokens[-1] else 0
    if tokens != [""]:
        raise ValueError
    return result


def _number(token: str) -> int:
    base, _, digits = token.rpartition("#")
    return _wrapped(int(digits, int(base) if base else 16 if token[:2] == "0x" else 8 if token[:1] == "0" else 10))


def _wrapped(value: int) -> int:
    """A number as a signed 64-bit integer."""
    return (value + 2**63) % 2**64 - 2**63
