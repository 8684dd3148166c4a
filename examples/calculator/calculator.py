"""A tool, written as for TRL: a function with type hints and a docstring."""

import operator
import re
from fractions import Fraction

OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}


def calculator(expression: str) -> str:
    """Does arithmetic.

    Args:
        expression: Two numbers with +, -, * or / between them.
    """
    if not (found := re.fullmatch(r"\s*(\d{1,12})\s*([-+*/])\s*(\d{1,12})\s*", expression)):
        raise ValueError("give two whole numbers with +, -, * or / between them")
    result = OPERATORS[found[2]](Fraction(found[1]), Fraction(found[3]))
    return str(result) if result.denominator == 1 else f"{float(result):.2f}"
