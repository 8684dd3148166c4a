"""Writes the example's rows: a few calls on bare sums, and word problems with their answers. All are made up."""

import json
import random
from pathlib import Path

from calculator import calculator

BARE = {"+": "{a} plus {b}", "-": "{a} minus {b}", "*": "{a} times {b}", "/": "{a} divided by {b}"}
STORIES = {
    "+": [
        "A shop has {a} {things} and gets {b} more. How many does it have now?",
        "One room holds {a} {things} and another holds {b}. How many are there in both?",
    ],
    "-": [
        "A shop has {a} {things} and sells {b}. How many are left?",
        "Of {a} {things}, {b} are broken. How many are not broken?",
    ],
    "*": [
        "A box holds {a} {things}. How many are in {b} boxes?",
        "A factory makes {a} {things} a day. How many does it make in {b} days?",
    ],
    "/": [
        "We share {a} {things} equally among {b} people. How many does each get?",
        "We pack {a} {things} in bags of {b}. How many bags do we fill?",
    ],
}
THINGS = ["cups", "pens", "toys", "lamps", "plates", "clocks", "bottles", "bricks"]


def draw(rng: random.Random) -> tuple[str, int, int]:
    """An operator and two numbers, whose result is whole and positive."""
    sign, a, b = rng.choice(list(BARE)), rng.randint(500, 999), rng.randint(12, 99)
    return sign, a * b if sign == "/" else a, rng.randint(100, 499) if sign in "+-" else b


def demonstration(rng: random.Random) -> dict:
    sign, a, b = draw(rng)
    call = {"type": "function", "function": {"name": "calculator", "arguments": {"expression": f"{a} {sign} {b}"}}}
    result = calculator(f"{a} {sign} {b}")
    turns = [
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "name": "calculator", "content": result},
        {"role": "assistant", "content": f"It is {result}."},
    ]
    return {"prompt": [{"role": "user", "content": f"What is {BARE[sign].format(a=a, b=b)}?"}], "completion": turns}


def problem(rng: random.Random) -> dict:
    sign, a, b = draw(rng)
    text = rng.choice(STORIES[sign]).format(a=a, b=b, things=rng.choice(THINGS))
    return {"prompt": text, "answer": calculator(f"{a} {sign} {b}")}


def write(folder: Path) -> None:
    from transformers.utils import get_json_schema

    rng, tools = random.Random(0), [get_json_schema(calculator)]
    problems = list({row["prompt"]: row for row in (problem(rng) for _ in range(500))}.values())
    files = {"calls": [demonstration(rng) | {"tools": tools} for _ in range(128)]}
    folder.mkdir(parents=True, exist_ok=True)
    for name, rows in (files | {"test": problems[:100], "train": problems[100:]}).items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
