"""The files that a script names, and the few commands that only work out a path or a text."""

import os
from collections.abc import Mapping
from pathlib import Path

from drivetrain.commands.migrate.documents import MAX_TEXT
from drivetrain.commands.migrate.unknown import is_unknown, spelled
from drivetrain.config.text import read_text


def located(folder: str | None, name: str) -> str:
    """A name as a path from the script's current folder."""
    return os.path.normpath(name if name.startswith("~") else Path(folder or ".", name))


def find(name: str, folder: str | None, written: Mapping[str, str], others: list[Path]) -> tuple[str, str] | None:
    """The path and text of a file that the script wrote, or that is in its current folder or one of `others`."""
    if (path := located(folder, name)) in written:
        return spelled(path), written[path]
    for path in (located(str(start or "."), name) for start in (folder, *others)):
        if os.path.isfile(os.path.expanduser(path)):  # noqa: PTH111, PTH113 - these never raise
            return path, read_text(Path(path), limit=MAX_TEXT)
    return None


def printed_by(words: list[str], folder: str, document: str | None) -> str | None:
    """The output of the few commands that only compute."""
    match words:
        case ["echo", *rest]:
            text = " ".join(rest[1:] if rest[:1] in (["-n"], ["-e"]) else rest)
            return text if rest[:1] == ["-n"] else text + "\n"
        case ["cat"]:
            return document
        case ["pwd", *_]:
            return folder + "\n"
        case _ if is_unknown(words):
            return None
        case ["dirname", path] | ["dirname", "--", path]:
            return f"{Path(path).parent}\n"
        case ["basename", path] | ["basename", "--", path]:
            return Path(path).name + "\n"
        case ["realpath", path] | ["readlink", "-f", path]:
            return located(folder, path) + "\n"
    return None
