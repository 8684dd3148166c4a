"""A distributed checkpoint: safetensors files with shards of the canonical tensors, and a JSON manifest of them.

Each rank writes the shards that it owns, and reads whichever overlap its own. So any layout can load it.
"""

import json
import math
import threading
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from drivetrain import storage
from drivetrain.checkpoints.moments import SCALES, decode_moment, encode_moment
from drivetrain.checkpoints.ranks import on_all_ranks
from drivetrain.data.ranks import Ranks
from drivetrain.errors import InputError, RunError
from drivetrain.model.canonical import Region, TensorShard, full_region, overlap, slices_in

FORMAT_VERSION = 3
"""That of a checkpoint with 8-bit moments. Any other is written as version 2."""
_CHECKSUM_KEY = "manifest_crc32"

State = dict[str, dict[str, TensorShard]]
"""Groups such as `model` and `exp_avg`, each with all or some of the same shards, by canonical name.

A shard of scales has the region of the codes that they are for.
"""
TensorSizes = dict[str, tuple[int, ...]]


class StepCounts(NamedTuple):
    """What a checkpoint holds besides its tensors."""

    step: int
    skipped: int  # the steps among them that made no update
    expert_load: list[list[int]] | None = None  # the last step's tokens by layer and expert, if they are needed
    inherited: int = 0  # Adam's updates before the run, if it took over the moments


@dataclass(frozen=True)
class Snapshot:
    """This rank's part of a checkpoint."""

    counts: StepCounts
    state: State
    sizes: TensorSizes
    extras: dict[str, Callable[[Path], None]]
    """Further files by name, each with the function that writes it. Rank 0 writes them."""
    released: threading.Event
    """Until it is set, the state must not change."""

    def save(self, destination: Path, ranks: Ranks, log: Path) -> None:
        """Writes the checkpoint atomically, after syncing the `log` of its steps. If any rank fails, all raise."""
        is_rank0, folder = ranks.rank == 0, storage.partial_path(destination)
        shards = self.state["model"]
        regions = {name: [[side.start, side.stop] for side in shard.region] for name, shard in shards.items()}
        together = partial(on_all_ranks, ranks, destination)
        with ExitStack() as publishing:
            publishing.callback(self.released.set)
            together(lambda: is_rank0 and publishing.enter_context(storage.publish(destination)))
            parts = together(lambda: (self._write(folder, ranks.rank), regions))

            def commit() -> None:
                with publishing.pop_all():
                    if is_rank0:
                        storage.sync(log)
                        storage.write_json(folder / "manifest.json", self._manifest(parts), indent=None)

            together(commit)

    def _write(self, folder: Path, part: int) -> dict[str, str]:
        """Writes this rank's files, and returns their checksums by name."""
        folder.mkdir(parents=True, exist_ok=True)
        files = {_file(group, part): shards for group, shards in self.state.items() if shards}
        for file, shards in files.items():
            storage.write_tensors(folder / file, {name: shard.view for name, shard in shards.items()})
        if not all(shard.view.sum().isfinite() for shard in self.state["model"].values()):
            raise RunError("the weights were spoilt while they were being written")
        self.released.set()
        names = list(files)
        for name, write in self.extras.items() if part == 0 else ():
            write(folder / name)
            names.append(name)
        for name in names:
            storage.sync(folder / name)
        return {name: _crc32(folder / name) for name in names}

    def _manifest(self, parts: list[Any]) -> dict[str, Any]:
        """The manifest, from each rank's checksums and regions."""
        tensors: dict[str, Any] = {name: {"shape": size, "pieces": []} for name, size in self.sizes.items()}
        checksums: dict[str, str] = {}
        for part, (files, regions) in enumerate(parts):
            checksums |= files
            for name, region in regions.items():
                tensors[name]["pieces"].append({"part": part, "box": region})
        contents = {"groups": list(self.state), "crc32": checksums, "tensors": tensors}
        version = FORMAT_VERSION if any(group.endswith(SCALES) for group in self.state) else 2
        manifest = {"format_version": version, **self.counts._asdict(), **contents}
        return manifest | {_CHECKSUM_KEY: _manifest_checksum(manifest)}


def find_damage(folder: Path, ranks: Ranks) -> str | None:
    """What is wrong with the checkpoint, if anything. The ranks share the work of checking its files."""
    try:
        found = _damage(folder, storage.read_json(folder / "manifest.json"), lambda own: own[ranks.rank :: ranks.size])
    except InputError as error:
        found = str(error)
    return next(filter(None, ranks.all_gather_object(found)), None)


def load_checkpoint(folder: Path, state: State, sizes: TensorSizes) -> StepCounts:
    """Fills the state's shards from a checkpoint, which `find_damage` has passed."""
    with _opened(folder, sizes, f"delete {folder} to resume from an earlier step") as manifest:
        for group, name, shard in wide_shards(state):
            _read_shard(folder, group, name, shard, manifest["tensors"][name]["pieces"])
        skipped, inherited = int(manifest.get("skipped", 0)), int(manifest.get("inherited", 0))
        return StepCounts(int(manifest["step"]), skipped, manifest.get("expert_load"), inherited)


def wide_shards(state: State) -> Iterator[tuple[str, str, TensorShard]]:
    """Yields each shard to be filled, with its group and name. An 8-bit one comes as fp32, and is then encoded."""
    for group, shards in state.items():
        for name, shard in shards.items() if not group.endswith(SCALES) else ():
            if not (scales := state.get(group + SCALES, {}).get(name)):
                yield group, name, shard
                continue
            wide = TensorShard(shard.region, torch.zeros_like(shard.view, dtype=torch.float32))
            yield group, name, wide
            torch._foreach_copy_([shard.view, scales.view], encode_moment(group, wide.view, shard.region[-1].start))


def checkpoint_reader(folder: Path, sizes: TensorSizes) -> Callable[[str], Tensor]:
    """A function that gives a trained tensor by its name. The optimizer's files need not be there."""
    with _opened(folder, sizes, "choose another step") as manifest:
        if found := _damage(folder, manifest, lambda files: [file for file in files if file.startswith("model-")]):
            raise InputError(f"{found}; choose another step")

    def read(name: str) -> Tensor:
        shard = TensorShard(full_region(sizes[name]), torch.empty(sizes[name]))
        try:
            _read_shard(folder, "model", name, shard, manifest["tensors"][name]["pieces"])
        except (LookupError, TypeError, ValueError) as error:
            raise InputError(f"{folder / 'manifest.json'} is damaged ({error!r:.80}); choose another step") from None
        return shard.view

    return read


def _crc32(path: Path) -> str:
    value = 0
    with path.open("rb") as file:
        while block := file.read(2**18):
            value = zlib.crc32(block, value)
    return f"{value:08x}"


def _manifest_checksum(manifest: dict[str, Any]) -> str:
    contents = {key: value for key, value in manifest.items() if key != _CHECKSUM_KEY}
    return f"{zlib.crc32(json.dumps(contents).encode()):08x}"


def _damage(folder: Path, manifest: dict[str, Any], choose: Callable[[list[str]], list[str]]) -> str | None:
    """What is wrong with the manifest, or with the files that `choose` selects from its list."""
    if isinstance(version := manifest.get("format_version"), int) and version > FORMAT_VERSION:
        return None  # loading it says what to do
    files = manifest.get("crc32")
    if not isinstance(files, dict) or manifest.get(_CHECKSUM_KEY) != _manifest_checksum(manifest):
        return f"{folder / 'manifest.json'} is damaged"
    for file in choose(sorted(files)):
        try:
            if _crc32(folder / file) != files[file]:
                return f"{folder / file} is missing or damaged: its checksum is not the recorded one"
        except (OSError, ValueError) as error:
            return f"{folder / file} is missing or damaged: {getattr(error, 'strerror', error)}"
    return None


@contextmanager
def _opened(folder: Path, sizes: TensorSizes, advice: str) -> Iterator[dict[str, Any]]:
    """Yields the manifest, once its shapes match the model's. A malformed entry becomes an `InputError`."""
    path = folder / "manifest.json"
    manifest = storage.read_versioned(path, FORMAT_VERSION)
    try:
        stored = {name: tuple(entry["shape"]) for name, entry in manifest["tensors"].items()}
        if differing := sorted(stored.items() ^ sizes.items()):
            name, size = differing[0]
            raise InputError(f"{folder} does not match the model: only one of them has {name} of shape {list(size)}")
        yield manifest
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise InputError(f"{path} is damaged ({error!r:.80}); {advice}") from None


def _file(group: str, part: int) -> str:
    return f"{group}-{part:05}.safetensors"


def _read_shard(folder: Path, group: str, name: str, shard: TensorShard, stored: list[dict[str, Any]]) -> None:
    """Fills a shard from the stored shards that overlap it."""
    missing = shard.view.numel()
    for entry in stored:
        region = tuple(range(start, stop) for start, stop in entry["box"])
        if common := overlap(region, shard.region):
            with storage.open_tensors(folder / _file(group, entry["part"])) as file:
                values = file.get_slice(name)[slices_in(common, region)]
                if values.dtype == torch.uint8 and shard.view.is_floating_point():
                    values = _decoded(folder, group, name, entry["part"], region, common)
            if values.shape != tuple(map(len, common)):
                raise ValueError(f"a piece of {name} has another shape")
            shard.view[slices_in(common, shard.region)] = values
            missing -= math.prod(values.shape)
    if missing:
        raise ValueError(f"the pieces of {name} do not add up")


def _decoded(folder: Path, group: str, name: str, part: int, region: Region, wanted: Region) -> Tensor:
    """Some of a stored shard of 8-bit moments, in fp32."""
    *rows, columns = slices_in(wanted, region)
    stored = []
    for each in (group, group + SCALES):
        with storage.open_tensors(folder / _file(each, part)) as file:
            stored.append(file.get_slice(name)[tuple(rows)])
    return decode_moment(group, stored[0], stored[1], region[-1].start)[..., columns]
