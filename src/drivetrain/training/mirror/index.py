"""`mirror.json`, which says whose a mirror is and what in it is whole. Nothing that it does not list is ever read."""

import re
import tempfile
from pathlib import Path
from typing import Annotated, Self

from pydantic import BaseModel, Field, NonNegativeInt, ValidationError

from drivetrain.errors import InputError
from drivetrain.remote.path import RemotePath
from drivetrain.storage import read_versioned

FORMAT_VERSION = 1
INDEX = "mirror.json"
COLD_START = "cold-start/"
RESULTS = ("adapter", "model")
"""The exports that make a run finished, in the order in which it writes them."""
ALTERNATE = ".new"

# Every name is matched by one of these before it is used, so that none leads out of the run folder or the mirror.
_PART = r"[^./\\\x00-\x1f][^/\\\x00-\x1f]*"
_PATH = rf"{_PART}(/{_PART})*"
EXPORT = re.compile(r"adapter|(model|best|cold)(-[0-9]+)?(-adapter)?")
CHECKPOINT = re.compile(rf"({COLD_START}|)checkpoints/step-([0-9]{{1,18}})")
RECORD = re.compile(
    rf"({COLD_START})?(config\.json|(metrics|timings|samples|incidents)\.jsonl|report\.html|diagnosis\.txt"
    rf"|(trees|pairs|tensorboard|out-of-memory)/{_PATH})"
)
FILE = re.compile(_PATH)


class StoredFile(BaseModel):
    """A file as it was when it was uploaded. In a checkpoint only the manifest has a checksum: it holds the rest."""

    size: NonNegativeInt
    mtime_ns: Annotated[int, Field(ge=-(2**63), lt=2**63)]
    sha256: str | None = None


class StoredFolder(BaseModel):
    """A checkpoint or an export, all of whose files have been uploaded."""

    files: dict[Annotated[str, Field(pattern=f"^{FILE.pattern}$")], StoredFile]
    is_alternate: bool = False
    """It was uploaded beside its earlier version, which had to stay whole meanwhile."""

    def place(self, name: str) -> str:
        return name + ALTERNATE if self.is_alternate else name


class MirrorIndex(BaseModel):
    """The content of `mirror.json`."""

    format_version: int = FORMAT_VERSION
    run: str
    """The time at which the run first started, as its `config.json` has it."""
    writer: str
    """A random name of the last process to take the mirror over. Any other stops writing."""
    records: list[Annotated[str, Field(pattern=f"^(?:{RECORD.pattern})$")]] = []
    """The config and the logs. Each is replaced in place, and is at least as new as the checkpoints."""
    folders: dict[Annotated[str, Field(pattern=f"^(?:{EXPORT.pattern}|{CHECKPOINT.pattern})$")], StoredFolder] = {}

    @classmethod
    def read(cls, root: RemotePath) -> Self | None:
        """The index of the mirror at `root`, or None if nothing is there."""
        if (root / INDEX).is_file():
            try:
                return cls.model_validate(read_versioned(root / INDEX, FORMAT_VERSION))
            except ValidationError as error:
                where = ".".join(map(str, error.errors()[0]["loc"]))
                raise InputError(f"{root / INDEX} is damaged, at {where:.200}; choose another run.mirror") from None
        if root.is_file() or (root.is_dir() and not all(each.name.startswith(".") for each in root.iterdir())):
            raise InputError(f"run.mirror holds other files: {root} is neither empty nor a run's mirror")
        return None

    def write(self, root: RemotePath) -> None:
        with tempfile.TemporaryDirectory() as folder:
            (file := Path(folder, INDEX)).write_text(self.model_dump_json(exclude_none=True), "utf-8")
            (root / INDEX).upload(file)

    @property
    def has_saved_work(self) -> bool:
        """Whether it has anything to resume from, or a result. Only a mirror without is given to another run."""
        return any(CHECKPOINT.fullmatch(name) or name in RESULTS for name in self.folders)


def checkpoints_of(names: list[str], run: str) -> dict[int, str]:
    """Those of the names that are checkpoints, by step and in order. `run` is `COLD_START`, or empty."""
    found = filter(None, map(CHECKPOINT.fullmatch, names))
    return dict(sorted((int(each[2]), each[0]) for each in found if each[1] == run))
