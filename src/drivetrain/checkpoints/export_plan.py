"""The weights of an export: which tensors go into which file, and which rank writes it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, groupby
from pathlib import Path

import torch
from torch import Tensor

from drivetrain.checkpoints.compressed import NamedTensors, compressed, rounded_keys
from drivetrain.checkpoints.hf import stored_tensors
from drivetrain.checkpoints.source import ModelSource
from drivetrain.checkpoints.tensor_files import INDEX
from drivetrain.model.canonical import canonical_roles, canonical_shapes, transformers_names
from drivetrain.model.families import FAMILIES
from drivetrain.model.names import EMBEDDING, HEAD, SCORE
from drivetrain.model.places import places_of
from drivetrain.model.roles import Role
from drivetrain.model.spec import ModelSpec
from drivetrain.model.transformers_backbone import build
from drivetrain.storage import sync, write_json, write_tensors

SHARD_BYTES = 2**30


@dataclass
class Share:
    """Some consecutive files by their numbers, and the canonical tensors that they are made of."""

    files: list[int] = field(default_factory=list)
    names: list[str] = field(default_factory=list)


class ExportPlan:
    """An export's files of weights, as transformers names them. They are the same however many ranks write them."""

    def __init__(self, source: ModelSource, dtype: str | None) -> None:
        """With no dtype, each tensor keeps the one that it has in the source."""
        self.source, qat = source, source.spec.qat
        canonical = _canonical_outline(source, dtype)
        self.dtypes = {
            name: torch.float32 if qat and name in qat.matrices else x.dtype for name, x in canonical.items()
        }
        """The narrowest type of each canonical tensor that still gives the same files."""
        self._rounded = set[str]()
        if qat:
            self._rounded = rounded_keys(source.spec, partial(_stored, source, spare=source.spare.__getitem__))
        self.files: list[dict[str, Tensor]] = []
        """Each file's tensors, on the meta device."""
        self._jobs: list[Share] = []  # the least that a rank can write on its own
        room = 0
        for names, tensors in self._units(canonical):
            if not self._jobs or sum(tensor.nbytes for tensor in tensors.values()) > max(room, 0):
                self._jobs.append(Share())
            self._jobs[-1].names += names
            for key, tensor in tensors.items():
                if not self._jobs[-1].files or tensor.nbytes > max(room, 0):
                    self._jobs[-1].files.append(len(self.files))
                    self.files.append({})
                    room = SHARD_BYTES
                self.files[-1][key], room = tensor, room - tensor.nbytes

    def shares(self, writers: int) -> list[Share]:
        """About equal shares, in the order of the layers, so that a pipeline's stage mostly writes its own."""
        sizes = [sum(x.nbytes for file in job.files for x in self.files[file].values()) for job in self._jobs]
        shares, before, total = [Share() for _ in range(writers)], 0, sum(sizes) + 1
        for job, size in zip(self._jobs, sizes, strict=True):
            share = shares[(before + size // 2) * writers // total]
            share.files += job.files
            share.names += job.names
            before += size
        return shares

    def write(self, folder: Path, share: Share, tensors: NamedTensors) -> None:
        """Writes a share's files to the disk, from its canonical tensors in their order."""
        own, spare = {key for file in share.files for key in self.files[file]}, self.source.spare

        def read_spare(key: str) -> Tensor:
            return self.source.spare_tensor(key) if key in own else spare[key]

        values = (x for key, x in self._compressed(_stored(self.source, tensors, read_spare)) if key in own)
        for file in share.files:
            write_tensors(folder / self._file_name(file), self.files[file], values)
            sync(folder / self._file_name(file))

    def write_index(self, folder: Path) -> None:
        if len(self.files) > 1:
            files = {key: self._file_name(number) for number, file in enumerate(self.files) for key in file}
            total = sum(tensor.nbytes for file in self.files for tensor in file.values())
            write_json(folder / INDEX, {"metadata": {"total_size": total}, "weight_map": files})

    def _file_name(self, number: int) -> str:
        count = len(self.files)
        return f"model-{number + 1:05}-of-{count:05}.safetensors" if count > 1 else "model.safetensors"

    def _compressed(self, stored: NamedTensors) -> NamedTensors:
        qat = self.source.spec.qat
        return compressed(stored, self._rounded, qat.scheme) if qat else stored

    def _units(self, canonical: dict[str, Tensor]) -> Iterator[tuple[list[str], dict[str, Tensor]]]:
        """The shortest runs of canonical tensors that can be converted alone, each with its stored tensors.

        Those that are made of none, such as the source's spare ones, come last and one by one.
        """
        runs, reading = _independent_runs(self.source, list(canonical)), 0

        def followed() -> Iterator[tuple[str, Tensor]]:
            nonlocal reading
            for names in runs:
                yield from ((name, canonical[name]) for name in names)
                reading += 1

        stored = self._compressed(_stored_outline(self.source, followed(), canonical[EMBEDDING].dtype))
        for number, tensors in groupby(stored, lambda _: reading):
            if number < len(runs):
                yield runs[number], dict(tensors)
            else:
                yield from (([], {key: tensor}) for key, tensor in tensors)


def outline(source: ModelSource, dtype: str | None) -> dict[str, Tensor]:
    """The tensors that an export will hold, without their values."""
    canonical = _canonical_outline(source, dtype)
    return dict(_stored_outline(source, canonical.items(), canonical[EMBEDDING].dtype))


def _canonical_outline(source: ModelSource, dtype: str | None) -> dict[str, Tensor]:
    """The canonical tensors that are exported, on the meta device and in their final types."""

    def empty(name: str, size: tuple[int, ...]) -> Tensor:
        name = EMBEDDING if name == HEAD and source.weights and source.weights.spec.tied_embeddings else name
        name = EMBEDDING if name == SCORE and source.weights and not source.weights.spec.num_labels else name
        kind = source.weights.dtype(name) if source.weights and not dtype else getattr(torch, dtype or "float32")
        return torch.empty(size, dtype=fixed.get(name, kind), device="meta")

    fixed = _fixed_dtypes(source.spec)
    return {name: empty(name, size) for name, size in canonical_shapes(replace(source.spec, mtp_depth=0)).items()}


def _stored_outline(source: ModelSource, canonical: NamedTensors, usual: torch.dtype) -> NamedTensors:
    """`_stored` on the meta device. A tensor that it makes up has the `usual` type."""
    stored = _stored(source, canonical, source.spare.__getitem__)
    return ((key, tensor if tensor.is_meta else tensor.to("meta", usual)) for key, tensor in stored)


def _independent_runs(source: ModelSource, names: list[str]) -> list[list[str]]:
    """The names in runs, cut wherever no stored tensor has parts on both sides."""
    spec = replace(source.spec, mtp_depth=0)
    if spec.config:
        groups = source.stored_layout.groups_of(spec)
    else:
        groups = {name: [at.stored] for name, at in places_of(canonical_shapes(spec), FAMILIES[spec.family]).items()}
    last = {group: index for index, name in enumerate(names) for group in groups[name]}
    runs: list[list[str]] = []
    end = -1
    for index, name in enumerate(names):
        if index > end:
            runs.append([])
        runs[-1].append(name)
        end = max(end, *(last[group] for group in groups[name]))
    return runs


def _stored(source: ModelSource, tensors: NamedTensors, spare: Callable[[str], Tensor]) -> NamedTensors:
    """Canonical tensors as the files hold them. `spare` reads those that transformers does not load, which follow."""
    spec = replace(source.spec, mtp_depth=0)
    stored = source.stored_layout.stored(tensors, spec) if spec.config else stored_tensors(tensors, spec)
    return chain(stored, ((key, spare(key)) for key in source.spare))


def _fixed_dtypes(spec: ModelSpec) -> dict[str, torch.dtype]:
    """The canonical tensors that transformers never narrows, with their types."""
    if not spec.config:
        return {name: torch.float32 for name, role in canonical_roles(spec).items() if role is Role.EXPERT_BIAS}
    model = build.skeleton(build.current_config(spec))
    return {name: kind for name, own in transformers_names(spec).items() if (kind := build.fixed_dtype(model, own[0]))}
