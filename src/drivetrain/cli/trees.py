"""Saved search trees, drawn as text."""

from collections.abc import Iterator
from itertools import islice

from drivetrain.console import output, printable
from drivetrain.errors import InputError
from drivetrain.recipes.selfplay.translation.pairs import TreeRecord
from drivetrain.recipes.selfplay.tree_file import read_trees


def show_trees(name: str, number: int | None, first: int, count: int) -> None:
    if not (trees := list(islice(read_trees(name, number), min(first - 1, 2**60), min(first - 1 + count, 2**60)))):
        raise InputError(f"{name} has no tree {first:,}")
    for place, tree in trees:
        try:
            lines = [f"── {place}: {tree['source']} → {tree['target']}", *_drawn(tree), ""]
        except (KeyError, TypeError, ValueError, RecursionError):
            raise InputError(f"{place}: this tree is damaged") from None
        output.print("\n".join(printable(line).replace("\n", "\\n") for line in lines))


def _drawn(tree: TreeRecord) -> Iterator[str]:
    yield f"utility reward visits  {tree['text']}"
    yield from _branches(tree, None, "")
    for pair in tree["pairs"]:
        yield f"chosen   ({pair['win_rate']:.2f})        {pair['chosen']}"
        yield f"rejected               {pair['rejected']}"
    if not tree["pairs"]:
        yield "no pairs"


def _branches(tree: TreeRecord, parent: int | None, indent: str) -> Iterator[str]:
    children = [(place, node) for place, node in enumerate(tree["nodes"]) if node["parent"] == parent]
    for place, node in children:
        last = place == children[-1][0]
        notes = ", ".join(filter(None, [node["how"], node["fault"], "best" * (node["text"] == tree["best"])]))
        numbers = f"{node['utility']:7.3f} {node['reward']:6.3f} {node['visits']:6}"
        yield f"{numbers}  {indent}{'└─' if last else '├─'} [{notes}] {node['text']}"
        yield from _branches(tree, place, indent + ("   " if last else "│  "))
