"""The trees that a round saves as it searches, and reading them back."""

import json
from collections.abc import Iterator
from pathlib import Path

from drivetrain.data.readers.files import read_rows
from drivetrain.errors import InputError
from drivetrain.recipes.selfplay.translation.pairs import TreeRecord
from drivetrain.storage import publish, sync, writing
from drivetrain.training.reporting.samples import round_files


def as_lines(records: list[TreeRecord]) -> str:
    """Records as JSON lines."""
    return "".join(json.dumps(each, ensure_ascii=False) + "\n" for each in records)


class TreeFile:
    """A round's file of trees, from which its search resumes.

    With no path, as on all ranks but one, it holds nothing.
    """

    def __init__(self, path: Path | None) -> None:
        self.path = path

    def resume(self, weights: str, ends: list[int]) -> list[TreeRecord]:
        """Cuts the file to the whole groups of trees, by their `ends`, that these weights grew, and returns those."""
        if not self.path:
            return []
        trees: list[TreeRecord] = []
        for line in self.path.read_bytes().split(b"\n")[:-1] if self.path.exists() else ():
            try:
                tree = json.loads(line)
                if tree["weights"] != weights:
                    break
            except (ValueError, KeyError, TypeError):  # a crash can tear a line, and the tree can be grown again
                break
            trees.append(tree)
        trees = trees[: max((end for end in ends if end <= len(trees)), default=0)]
        with publish(self.path) as path:
            path.write_text(as_lines(trees), "utf-8")
        return trees

    def extend(self, trees: list[TreeRecord]) -> None:
        """Appends trees, durably."""
        if self.path:
            with writing(self.path):
                with self.path.open("a", encoding="utf-8") as file:
                    file.write(as_lines(trees))
                sync(self.path)


def read_trees(name: str, number: int | None) -> Iterator[tuple[str, TreeRecord]]:
    """The trees of a file or of a run's round, by default its last, each after its file and line."""
    path = Path(name).expanduser()
    if path.is_dir():
        saved = {at: file for at, file in round_files(path).items() if file.stat().st_size}
        if not saved:
            raise InputError(f"{path} is no self-play run with saved trees")
        if number is not None and number not in saved:
            raise InputError(f"{path} has the trees of rounds {min(saved)} to {max(saved)}, not of round {number}")
        path = saved[max(saved) if number is None else number]
    elif number is not None:
        raise InputError(f"{path} is no run folder, so it has no rounds")
    for place, row in read_rows(path):
        if not row.keys() >= {"text", "nodes", "pairs"}:
            raise InputError(f"{place}: this is not a saved tree")
        yield place, dict(row)
