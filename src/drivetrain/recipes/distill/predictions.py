"""A folder of a teacher's top-k logprobs: a manifest, and a safetensors file for each step of a run."""

import hashlib
from collections.abc import Sequence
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

    def write(self, step: int, examples: Sequence[Example], top: Top) -> None:
        """With `starts` and `digests`, a rank can read and check its own examples' part alone."""
        ids, logprobs = (torch.cat(side).cpu() for side in zip(*top, strict=True))
        starts = torch.tensor([0, *(len(own) for own, _ in top)]).cumsum(0)
        digests = torch.tensor(list(map(_short_digest, examples)))
        tensors = {"ids": ids, "logprobs": logprobs, "starts": starts, "digests": digests}
        with publish(self.file(step)) as file:
            file.write_bytes(save(tensors, {"examples": _digest(examples)}))

    def read_one(self, step: int, examples: Sequence[Example], index: int, count: int) -> tuple[Tensor, Tensor] | None:
        """`read` for one of the examples. It is also None for a file that has no `digests`, as the first ones had."""
        with open_tensors(self.file(step)) as file:
            if "digests" not in file.keys() or file.get_slice("digests").get_shape() != [len(examples)]:  # noqa: SIM118
                return None
            if file.get_slice("digests")[index : index + 1].item() != _short_digest(examples[index]):
                return None
            start, stop = file.get_slice("starts")[index : index + 2].tolist()
            ids, logprobs = (file.get_slice(name) for name in ("ids", "logprobs"))
            if start == stop:
                return ids[:1, :count][:0], logprobs[:1, :count][:0]
            return ids[start:stop, :count].clone(), logprobs[start:stop, :count].clone()

    def read(self, step: int, examples: Sequence[Example], count: int) -> Top | None:
        """A step's top `count` ids and logprobs, or None if its file is for other examples."""
        with open_tensors(self.file(step)) as file:
            if (file.metadata() or {}).get("examples") != _digest(examples):
                return None
            sizes = [example.target_count for example in examples]
            ids, logprobs = (file.get_tensor(name)[:, :count].split(sizes) for name in ("ids", "logprobs"))
        return list(zip(ids, logprobs, strict=True))


def _digest(examples: Sequence[Example]) -> str:
    """A hash of the examples' tokens, targets and positions."""
    digest = hashlib.sha256()
    for sequence in (sequence for example in examples for sequence in example.sequences):
        for array in (sequence.tokens, sequence.targets, sequence.positions):
            digest.update(b"|" if array is None else array.astype("<i4").tobytes() + b"|")
    return digest.hexdigest()


def _short_digest(example: Example) -> int:
    return int(_digest([example])[:15], 16)
