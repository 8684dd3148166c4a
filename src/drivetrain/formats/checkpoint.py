"""A checkpoint: safetensors files with pieces of the canonical tensors, and a JSON manifest that says which.

Each rank writes the pieces that it answers for, and reads whichever overlap its own. So any layout can load it.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from drivetrain.errors import InputError
from drivetrain.formats import storage
from drivetrain.formats.round import ROUND_FILE, Round
from drivetrain.model.parts import Piece, overlap, whole, within

FORMAT_VERSION = 1

State = dict[str, dict[str, Piece]]
"""Groups such as `model` and `exp_avg`, each with all or some of the same pieces, by canonical name."""
Sizes = dict[str, tuple[int, ...]]


class Counts(NamedTuple):
    step: int
    skipped: int  # the steps among them that made no update
    expert_load: list[list[int]] | None = None  # the last step's tokens by layer and expert, if they are needed


class Ranks(Protocol):
    """The processes that save or load together."""

    @property
    def rank(self) -> int: ...

    @property
    def size(self) -> int: ...

    def barrier(self) -> None: ...

    def collect(self, value: Any) -> list[Any]: ...


def save_checkpoint(
    destination: Path, counts: Counts, state: State, sizes: Sizes, ranks: Ranks, unfinished: Round | None = None
) -> None:
    leads = ranks.rank == 0
    with storage.publish(destination) if leads else nullcontext(storage.partial_path(destination)) as folder:
        ranks.barrier()  # by now the leftovers of an earlier attempt are gone
        with storage.writing(destination):
            checksums = _write_part(folder, state, ranks.rank)
            if leads and unfinished:
                unfinished.write(folder / ROUND_FILE)
                checksums[ROUND_FILE] = storage.checksum(folder / ROUND_FILE)
        boxes = {name: [[side.start, side.stop] for side in piece.box] for name, piece in state["model"].items()}
        parts = ranks.collect((checksums, boxes))
        if leads:
            storage.write_json(folder / "manifest.json", _manifest(counts, list(state), sizes, parts), indent=None)
    ranks.barrier()


def load_checkpoint(folder: Path, state: State, sizes: Sizes, ranks: Ranks) -> Counts:
    """Fills the state's pieces. The ranks share the work of checking the files."""
    with _opened(folder, sizes, f"delete {folder} to resume from an earlier step") as (manifest, check):
        check(sorted(manifest["sha256"])[ranks.rank :: ranks.size])
        ranks.barrier()
        for group, pieces in state.items():
            for name, piece in pieces.items():
                _read_piece(folder, group, name, piece, manifest["tensors"][name]["pieces"])
        return Counts(int(manifest["step"]), int(manifest.get("skipped", 0)), manifest.get("expert_load"))


def checkpoint_weights(folder: Path, sizes: Sizes) -> Iterator[tuple[str, Tensor]]:
    """Each trained tensor in turn. The optimizer's files need not be there."""
    with _opened(folder, sizes, "choose another step") as (manifest, check):
        check([file for file in manifest["sha256"] if file.startswith("model-")])
        for name, size in sizes.items():
            piece = Piece(whole(size), torch.empty(size))
            _read_piece(folder, "model", name, piece, manifest["tensors"][name]["pieces"])
            yield name, piece.view


@contextmanager
def _opened(folder: Path, sizes: Sizes, advice: str) -> Iterator[tuple[dict[str, Any], Callable[[list[str]], None]]]:
    """The manifest, and a function that checks files against it."""
    manifest = storage.read_versioned(path := folder / "manifest.json", FORMAT_VERSION)

    def check(files: list[str]) -> None:
        for file in files:
            if not (folder / file).is_file() or storage.checksum(folder / file) != manifest["sha256"][file]:
                raise InputError(f"{folder / file} is missing or damaged; {advice}")

    try:
        stored = {name: tuple(entry["shape"]) for name, entry in manifest["tensors"].items()}
        if differing := sorted(stored.items() ^ sizes.items()):
            name, size = differing[0]
            raise InputError(f"{folder} does not match the model: only one of them has {name} of shape {list(size)}")
        yield manifest, check
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise InputError(f"{path} is damaged ({error!r:.80}); {advice}") from None


def _file(group: str, part: int) -> str:
    return f"{group}-{part:05}.safetensors"


def _write_part(folder: Path, state: State, part: int) -> dict[str, str]:
    folder.mkdir(parents=True, exist_ok=True)
    files = {_file(group, part): pieces for group, pieces in state.items() if pieces}
    for file, pieces in files.items():
        storage.write_tensors(folder / file, {name: piece.view for name, piece in pieces.items()})
    return {file: storage.checksum(folder / file) for file in files}


def _manifest(counts: Counts, groups: list[str], sizes: Sizes, parts: list[Any]) -> dict[str, Any]:
    tensors: dict[str, Any] = {name: {"shape": size, "pieces": []} for name, size in sizes.items()}
    checksums: dict[str, str] = {}
    for part, (files, boxes) in enumerate(parts):
        checksums |= files
        for name, box in boxes.items():
            tensors[name]["pieces"].append({"part": part, "box": box})
    contents = {"groups": groups, "sha256": checksums, "tensors": tensors}
    return {"format_version": FORMAT_VERSION, **counts._asdict(), **contents}


def _read_piece(folder: Path, group: str, name: str, piece: Piece, stored: list[dict[str, Any]]) -> None:
    missing = piece.view.numel()
    for entry in stored:
        box = tuple(range(start, stop) for start, stop in entry["box"])
        if common := overlap(box, piece.box):
            with storage.open_tensors(folder / _file(group, entry["part"])) as file:
                values = file.get_slice(name)[within(common, box)]
            if values.shape != tuple(map(len, common)):
                raise ValueError(f"a piece of {name} has another shape")
            piece.view[within(common, piece.box)] = values
            missing -= math.prod(values.shape)
    if missing:
        raise ValueError(f"the pieces of {name} do not add up")
