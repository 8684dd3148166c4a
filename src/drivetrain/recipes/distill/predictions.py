"""A folder of a teacher's top-k logprobs: a manifest, and a safetensors file for each step of a run."""

import hashlib
from dataclasses import asdict, dataclass, fields
from pathlib import Path

import torch
from safetensors.torch import save
from torch import Tensor

from drivetrain.data.example import Example
from drivetrain.errors import InputError
from drivetrain.storage import open_tensors, publish, read_versioned, write_json

FORMAT_VERSION = 1

Top = list[tuple[Tensor, Tensor]]
"""For each example, ids and their log-probabilities, as [targets, K]."""


@dataclass(frozen=True)
class Manifest:
    """What a cache was written for. All fields but `top_k` are fingerprints."""

    teacher: str
    vocabulary: str
    data: str
    top_k: int


class Predictions:
    """Reads and writes the folder that `distill.cache` names."""

    def __init__(self, folder: str) -> None:
        self.folder = Path(folder).expanduser()
        self._manifest = self.folder / "teacher.json"

    def manifest(self) -> Manifest | None:
        if not self._manifest.exists():
            return None
        content = read_versioned(self._manifest, FORMAT_VERSION)
        if not all(isinstance(content.get(field.name), field.type) for field in fields(Manifest)):  # type: ignore[arg-type]
            raise InputError(f"{self._manifest} is damaged")
        return Manifest(**{field.name: content[field.name] for field in fields(Manifest)})

    def begin(self, manifest: Manifest) -> None:
        with publish(self._manifest) as file:
            write_json(file, {"format_version": FORMAT_VERSION} | asdict(manifest))

    def file(self, step: int) -> Path:
        return self.folder / f"step-{step:06}.safetensors"

    def missing(self, done: int, steps: int) -> list[int]:
        """The steps after `done`, up to `steps`, that have no file."""
        present = set(self.folder.glob("step-*"))
        return [step for step in range(done + 1, steps + 1) if self.file(step) not in present]

    def write(self, step: int, examples: list[Example], top: Top) -> None:
        ids, logprobs = (torch.cat(side).cpu() for side in zip(*top, strict=True))
        with publish(self.file(step)) as file:
            file.write_bytes(save({"ids": ids, "logprobs": logprobs}, {"examples": _digest(examples)}))

    def read(self, step: int, examples: list[Example], count: int) -> Top | None:
        """A step's top `count` ids and logprobs, or None if its file is for other examples."""
        with open_tensors(self.file(step)) as file:
            if (file.metadata() or {}).get("examples") != _digest(examples):
                return None
            sizes = [example.target_count for example in examples]
            ids, logprobs = (file.get_tensor(name)[:, :count].split(sizes) for name in ("ids", "logprobs"))
        return list(zip(ids, logprobs, strict=True))


def _digest(examples: list[Example]) -> str:
    """A hash of the examples' tokens, targets and positions."""
    digest = hashlib.sha256()
    for sequence in (sequence for example in examples for sequence in example.sequences):
        for array in (sequence.tokens, sequence.targets, sequence.positions):
            digest.update(b"|" if array is None else array.astype("<i4").tobytes() + b"|")
    return digest.hexdigest()
