"""What the model wrote: a few of the first and the latest replies or translations, and of the latest search trees."""

import json
import re
from collections.abc import Iterator
from itertools import groupby, islice
from pathlib import Path
from typing import NamedTuple

from drivetrain.training.reporting.logs import LogLine, from_end, numbers, step_of
from drivetrain.training.reporting.text import direction

PROMPTS = 4
_REPLIES = 8
TRANSLATIONS = 30
_TREES = 6
_NODES = 40
_PAIRS = 4
_BASE64 = re.compile(r"[A-Za-z0-9+/]{1,100000}={0,2}")
_ROUND = re.compile(r"round-(\d+)\.jsonl")


class ShownReply(NamedTuple):
    """A sampled reply, as the page shows it."""

    text: str
    reward: float | None
    stopped: bool


class ShownPrompt(NamedTuple):
    """A prompt with its best and worst replies, and the count of those left out."""

    step: int
    evaluation: bool
    origin: str
    text: str
    replies: list[ShownReply]
    omitted: int
    thumbnails: list[str]  # JPEG files, in nothing but base64's characters, which the page takes as they are


class ShownTranslation(NamedTuple):
    """One sentence's translation at some step."""

    step: int
    direction: str
    source: str
    text: str


class ShownNode(NamedTuple):
    """A candidate of a search tree. `branch` is the line art before it."""

    branch: str
    text: str
    how: str
    fault: str
    reward: float
    utility: float
    visits: int


class ShownTree(NamedTuple):
    """A search tree with its pairs, cut to size."""

    direction: str
    text: str
    best: str | None
    nodes: list[ShownNode]
    pairs: list[tuple[str, str, float]]
    omitted_nodes: int
    omitted_pairs: int


def samples(
    path: Path, notes: list[str]
) -> tuple[list[list[ShownPrompt]], list[tuple[ShownTranslation | None, ShownTranslation]]]:
    """The prompts of the latest step and of the first; and the latest translations, each after its sentence's first."""
    first, latest = _samples_of_one_step(path, False, notes), _samples_of_one_step(path, True, notes)[::-1]
    if first and latest and first[0].step == latest[0].step:
        first = []
    ends = [[each for each in end if isinstance(each, ShownPrompt)] for end in (latest, first)]
    prompts = [sorted(end, key=lambda prompt: not prompt.evaluation)[:PROMPTS] for end in ends if end]
    earlier = {(each.direction, each.source): each for each in first if isinstance(each, ShownTranslation)}
    translations = [each for each in latest if isinstance(each, ShownTranslation)][:TRANSLATIONS]
    return prompts, [(earlier.get((each.direction, each.source)), each) for each in translations]


def round_files(folder: Path) -> dict[int, Path]:
    """A self-play run's files of trees, by round."""
    return {int(name[1]): path for path in folder.glob("trees/*") if (name := _ROUND.fullmatch(path.name))}


def trees(folder: Path, notes: list[str]) -> tuple[int, list[ShownTree]]:
    """The number of the latest round that has any trees, and its first ones."""
    for number, path in sorted(round_files(folder).items(), reverse=True):
        if found := list(islice(from_end(path, False, _tree, notes), _TREES)):
            return number, found
    return 0, []


def _samples_of_one_step(path: Path, last: bool, notes: list[str]) -> list[ShownPrompt | ShownTranslation]:
    """The samples of the file's first step, or backwards those of its last."""
    for _, same in groupby(from_end(path, last, _sample, notes), lambda sample: sample.step):
        return list(same)
    return []


def _sample(line: LogLine) -> ShownPrompt | ShownTranslation:
    """Reads a line of `samples.jsonl`."""
    if "translation" in line:
        texts = str(line["text"]), str(line["translation"])
        return ShownTranslation(step_of(line), direction(line["direction"]), *texts)
    text = _conversation(line["prompt"])
    replies = [ShownReply(_whole_reply(r), numbers(r).get("reward"), bool(r["stopped"])) for r in line["completions"]]
    replies.sort(key=lambda reply: (reply.reward is None, -(reply.reward or 0)))
    omitted = max(len(replies) - _REPLIES, 0)
    del replies[_REPLIES // 2 : _REPLIES // 2 + omitted]  # the best and the worst are what is learned from
    images = [each for each in line.get("thumbnails", ()) if _BASE64.fullmatch(each)]
    return ShownPrompt(step_of(line), bool(line.get("evaluation")), str(line["row"]), text, replies, omitted, images)


def _whole_reply(reply: LogLine) -> str:
    """A reply's text, or all of an episode: any prompt of its own, its turns, their calls and the results."""
    if "messages" not in reply:
        return str(reply["text"])
    lines = [_conversation(reply["prompt"])] if "prompt" in reply else []
    for message in reply["messages"]:
        functions = (call["function"] for call in message.get("tool_calls", ()))
        calls = [f"{each['name']}({json.dumps(each['arguments'], ensure_ascii=False)})" for each in functions]
        lines += [f"{message['role']}: {message['content']}"] * bool(message["content"] or not calls)
        lines += [f"assistant calls {call}" for call in calls]
    return "\n".join(lines)


def _conversation(given: str | list[LogLine]) -> str:
    return given if isinstance(given, str) else "\n".join(f"{turn['role']}: {turn['content']}" for turn in given)


def _tree(line: LogLine) -> ShownTree:
    """Reads a line of a round's file."""
    nodes = list(islice(tree_nodes(line["nodes"]), _NODES))
    pairs = [(str(pair["chosen"]), str(pair["rejected"]), float(pair["win_rate"])) for pair in line["pairs"][:_PAIRS]]
    omitted = len(line["nodes"]) - len(nodes), len(line["pairs"]) - len(pairs)
    return ShownTree(f"{line['source']} → {line['target']}", str(line["text"]), line["best"], nodes, pairs, *omitted)


def tree_nodes(nodes: list[LogLine], parent: int | None = None, indent: str = "") -> Iterator[ShownNode]:
    """A saved tree's nodes below `parent`, depth first."""
    children = [(place, node) for place, node in enumerate(nodes) if node["parent"] == parent]
    for place, node in children:
        branch, below = ("└─ ", "   ") if place == children[-1][0] else ("├─ ", "│  ")
        figures = float(node["reward"]), float(node["utility"]), int(node["visits"])
        yield ShownNode(indent + branch, str(node["text"]), str(node["how"]), str(node["fault"] or ""), *figures)
        yield from tree_nodes(nodes, place, indent + below)
