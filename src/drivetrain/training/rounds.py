"""A round of online training or self-play.

The weights that made its examples change with its first step, so a checkpoint within a round keeps them.
"""

import json
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import save
from torch import Tensor

from drivetrain.data.example import Example, TokenSequence
from drivetrain.storage import open_tensors

ROUND_FILE = "round.safetensors"


@dataclass(frozen=True)
class Round:
    """The examples that a policy's own samples gave, on which one or more steps train."""

    examples: list[Example]
    metrics: dict[str, float | None]  # those that describe its rollouts

    def write(self, path: Path) -> None:
        tensors: dict[str, Tensor] = {}
        for index, example in enumerate(self.examples):
            tensors |= {f"{index}.{name}": value.cpu().clone() for name, value in example.columns.items()}
            for number, sequence in enumerate(example.sequences):
                ids = torch.from_numpy(sequence.tokens), torch.from_numpy(sequence.targets)
                tensors[f"{index}.{number}"] = torch.stack(ids)
        outline = [(e.origin, [sequence.reply for sequence in e.sequences], list(e.columns)) for e in self.examples]
        path.write_bytes(save(tensors, {"round": json.dumps({"examples": outline, "metrics": self.metrics})}))

    @classmethod
    def read(cls, path: Path) -> "Round":
        with open_tensors(path) as file:
            outline, examples = json.loads(file.metadata()["round"]), []
            for index, (origin, replies, names) in enumerate(outline["examples"]):
                ids = [file.get_tensor(f"{index}.{number}").clone().numpy() for number in range(len(replies))]
                sequences = tuple(TokenSequence(x[0], x[1], reply) for x, reply in zip(ids, replies, strict=True))
                columns = {name: file.get_tensor(f"{index}.{name}").clone() for name in names}
                examples.append(Example(sequences, origin, columns))
        return cls(examples, outline["metrics"])
