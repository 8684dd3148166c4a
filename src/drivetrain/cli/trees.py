"""Saved search trees, drawn as text."""

from collections.abc import Iterator
from itertools import islice

from drivetrain.console import output, printable
from drivetrain.errors import InputError
from drivetrain.recipes.selfplay.translation.pairs import TreeRecord
from drivetrain.recipes.selfplay.tree_file import read_trees
from drivetrain.training.reporting.samples import tree_nodes

_MAX_INDEX = 2**60  # islice refuses much more


def show_trees(name: str, number: int | None, first: int, count: int) -> None:
    """Prints `count` trees of a round or file, from the `first`."""
    start = min(first - 1, _MAX_INDEX)
    trees = list(islice(read_trees(name, number), start, start + min(count, _MAX_INDEX)))
    if not trees:
        raise InputError(f"{name} has no tree {first:,}")
    for place, tree in trees:
        try:
            lines = [f"── {place}: {tree['source']} → {tree['target']}", *_drawn(tree), ""]
        except (KeyError, TypeError, ValueError, OverflowError, RecursionError):
            raise InputError(f"{place}: this tree is damaged") from None
        output.print("\n".join(printable(line).replace("\n", "\\n") for line in lines))


def _drawn(tree: TreeRecord) -> Iterator[str]:
    """The lines of one tree: its source, its candidates and its pairs."""
    yield f"utility reward visits  {tree['text']}"
    for node in tree_nodes(tree["nodes"]):
        notes = ", ".join(filter(None, [node.how, node.fault, "best" if node.text == tree["best"] else ""]))
        yield f"{node.utility:7.3f} {node.reward:6.3f} {node.visits:6}  {node.branch}[{notes}] {node.text}"
    for pair in tree["pairs"]:
        yield f"chosen   ({pair['win_rate']:.2f})        {pair['chosen']}"
        yield f"rejected               {pair['rejected']}"
    if not tree["pairs"]:
        yield "no pairs"
