"""A checkpoint: safetensors files with pieces of the canonical tensors, and a JSON manifest that says which.

Each rank writes the pieces that it answers for, and reads whichever overlap its own. So any layout can load it.
"""

import math
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch

from drivetrain.errors import InputError
from drivetrain.formats import storage
from drivetrain.formats.round import ROUND_FILE, Round
from drivetrain.model.parts import Piece, overlap, within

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
    path = folder / "manifest.json"
    manifest = storage.read_versioned(path, FORMAT_VERSION)
    try:
        for file, expected in sorted(manifest["sha256"].items())[ranks.rank :: ranks.size]:
            if not (folder / file).is_file() or storage.checksum(folder / file) != expected:
                raise InputError(
                    f"{folder / file} is missing or damaged; delete {folder} to resume from an earlier step"
                )
        ranks.barrier()
        stored = {name: tuple(entry["shape"]) for name, entry in manifest["tensors"].items()}
        if differing := sorted(stored.items() ^ sizes.items()):
            name, size = differing[0]
            raise InputError(f"{folder} does not match the model: only one of them has {name} of shape {list(size)}")
        for group, pieces in state.items():
            for name, piece in pieces.items():
                _read_piece(folder, group, name, piece, manifest["tensors"][name]["pieces"])
        return Counts(int(manifest["step"]), int(manifest.get("skipped", 0)), manifest.get("expert_load"))
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise InputError(f"{path} is damaged ({error!r:.80}); delete {folder} to resume from an earlier step") from None


def _file(group: str, part: int) -> str:
    return f"{group}-{part:05}.safetensors"


def _write_part(folder: Path, state: State, part: int) -> dict[str, str]:
    folder.mkdir(parents=True, exist_ok=True)
    files = {_file(group, part): pieces for group, pieces in state.items() if pieces}
    for file, pieces in files.items():
        sizes = {name: tuple(piece.view.shape) for name, piece in pieces.items()}
        storage.write_tensors(folder / file, sizes, torch.float32, (piece.view for piece in pieces.values()))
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
