"""What the model wrote: a few of the first and the latest replies or translations, and of the latest search trees."""

import re
from collections.abc import Iterator
from itertools import groupby, islice
from pathlib import Path
from typing import NamedTuple

from drivetrain.training.reporting.logs import Line, from_end, numbers, step_of
from drivetrain.training.reporting.text import direction

PROMPTS = 4
_REPLIES = 8
TRANSLATIONS = 30
_TREES = 6
_NODES = 40
_PAIRS = 4
_ROUND = re.compile(r"round-(\d+)\.jsonl")


class Reply(NamedTuple):
    text: str
    reward: float | None
    stopped: bool


class Prompt(NamedTuple):
    step: int
    evaluation: bool
    origin: str
    text: str
    replies: list[Reply]
    omitted: int


class Translation(NamedTuple):
    step: int
    direction: str
    source: str
    text: str


class Node(NamedTuple):
    branch: str
    text: str
    how: str
    fault: str
    reward: float
    utility: float
    visits: int


class Tree(NamedTuple):
    direction: str
    text: str
    best: str | None
    nodes: list[Node]
    pairs: list[tuple[str, str, float]]
    omitted_nodes: int
    omitted_pairs: int


def samples(path: Path, notes: list[str]) -> tuple[list[list[Prompt]], list[tuple[Translation | None, Translation]]]:
    """The prompts of the latest step and of the first; and the latest translations, each after its sentence's first."""
    first, latest = _of_one_step(path, False, notes), _of_one_step(path, True, notes)[::-1]
    if first and latest and first[0].step == latest[0].step:
        first = []
    ends = [[each for each in end if isinstance(each, Prompt)] for end in (latest, first)]
    prompts = [sorted(end, key=lambda prompt: not prompt.evaluation)[:PROMPTS] for end in ends if end]
    earlier = {(each.direction, each.source): each for each in first if isinstance(each, Translation)}
    translations = [each for each in latest if isinstance(each, Translation)][:TRANSLATIONS]
    return prompts, [(earlier.get((each.direction, each.source)), each) for each in translations]


def trees(folder: Path, notes: list[str]) -> tuple[int, list[Tree]]:
    """The latest round that has any, and its first ones."""
    named = ((_ROUND.fullmatch(path.name), path) for path in folder.glob("trees/*"))
    for number, path in sorted(((int(name[1]), path) for name, path in named if name), reverse=True):
        if found := list(islice(from_end(path, False, _tree, notes), _TREES)):
            return number, found
    return 0, []


def _of_one_step(path: Path, last: bool, notes: list[str]) -> list[Prompt | Translation]:
    for _, same in groupby(from_end(path, last, _sample, notes), lambda sample: sample.step):
        return list(same)
    return []


def _sample(line: Line) -> Prompt | Translation:
    if "translation" in line:
        return Translation(step_of(line), direction(line["direction"]), str(line["text"]), str(line["translation"]))
    given = line["prompt"]
    text = given if isinstance(given, str) else "\n".join(f"{turn['role']}: {turn['content']}" for turn in given)
    replies = [Reply(str(r["text"]), numbers(r).get("reward"), bool(r["stopped"])) for r in line["completions"]]
    replies.sort(key=lambda reply: (reply.reward is None, -(reply.reward or 0)))
    omitted = max(len(replies) - _REPLIES, 0)
    del replies[_REPLIES // 2 : _REPLIES // 2 + omitted]  # the best and the worst are what is learned from
    return Prompt(step_of(line), bool(line.get("evaluation")), str(line["row"]), text, replies, omitted)


def _tree(line: Line) -> Tree:
    nodes = list(islice(_below(line["nodes"], None, ""), _NODES))
    pairs = [(str(pair["chosen"]), str(pair["rejected"]), float(pair["win_rate"])) for pair in line["pairs"][:_PAIRS]]
    omitted = len(line["nodes"]) - len(nodes), len(line["pairs"]) - len(pairs)
    return Tree(f"{line['source']} → {line['target']}", str(line["text"]), line["best"], nodes, pairs, *omitted)


def _below(nodes: list[Line], parent: int | None, indent: str) -> Iterator[Node]:
    children = [(place, node) for place, node in enumerate(nodes) if node["parent"] == parent]
    for place, node in children:
        branch, onward = ("└─ ", "   ") if place == children[-1][0] else ("├─ ", "│  ")
        figures = float(node["reward"]), float(node["utility"]), int(node["visits"])
        yield Node(indent + branch, str(node["text"]), str(node["how"]), str(node["fault"] or ""), *figures)
        yield from _below(nodes, place, indent + onward)
