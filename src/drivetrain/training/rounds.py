"""A round of online training or self-play.

The weights that made its examples change with its first step, so a checkpoint within a round keeps them.
"""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import save
from torch import Tensor

from drivetrain.data.example import Example, TokenSequence
from drivetrain.data.images.image import Image, PlacedImage
from drivetrain.storage import open_tensors

ROUND_FILE = "round.safetensors"


@dataclass(frozen=True)
class Round:
    """The examples that a policy's own samples gave, on which one or more steps train."""

    examples: list[Example]
    metrics: dict[str, float | None]  # those that describe its rollouts

    def write(self, path: Path) -> None:
        tensors: dict[str, Tensor] = {}
        images: dict[str, list[Any]] = {}  # by sequence
        for index, example in enumerate(self.examples):
            tensors |= {f"{index}.{name}": value.cpu().clone() for name, value in example.columns.items()}
            for number, sequence in enumerate(example.sequences):
                ids = torch.from_numpy(sequence.tokens), torch.from_numpy(sequence.targets)
                tensors[f"{index}.{number}"] = torch.stack(ids)
                for placed in sequence.images:
                    image, key = placed.image, f"{index}.{number}"
                    path_name = str(image.content) if isinstance(image.content, Path) else None
                    if isinstance(image.content, bytes):
                        tensors[image.digest] = torch.frombuffer(bytearray(image.content), dtype=torch.uint8)
                    record = path_name, image.digest, image.size, placed.at.tolist(), placed.values, placed.grid
                    images.setdefault(key, []).append(record)
        outline = [(e.origin, [sequence.reply for sequence in e.sequences], list(e.columns)) for e in self.examples]
        content = {"examples": outline, "metrics": self.metrics} | ({"images": images} if images else {})
        path.write_bytes(save(tensors, {"round": json.dumps(content)}))

    @classmethod
    def read(cls, path: Path) -> "Round":
        with open_tensors(path) as file:
            outline, examples = json.loads(file.metadata()["round"]), []
            for index, (origin, replies, names) in enumerate(outline["examples"]):
                sequences = []
                for key, reply in ((f"{index}.{number}", reply) for number, reply in enumerate(replies)):
                    tokens, targets = file.get_tensor(key).clone().numpy()
                    images = tuple(_placed(file, *record) for record in outline.get("images", {}).get(key, ()))
                    sequences.append(TokenSequence(tokens, targets, reply, images=images))
                columns = {name: file.get_tensor(f"{index}.{name}").clone() for name in names}
                examples.append(Example(tuple(sequences), origin, columns))
        return cls(examples, outline["metrics"])


def _placed(file: Any, path: str | None, digest: str, size: Any, at: list[int], values: int, grid: Any) -> PlacedImage:
    """An image from its record. One that has no file of its own is in the round's."""
    content = Path(path) if path else file.get_tensor(digest).numpy().tobytes()
    return PlacedImage(Image(content, digest, tuple(size)), np.array(at), values, grid and tuple(grid))
