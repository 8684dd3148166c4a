"""Writes any model of our families as a checkpoint that Megatron loads."""

from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from drivetrain.checkpoints.export import write_tokenizer_files
from drivetrain.checkpoints.megatron.flags import arguments_of, flags_of
from drivetrain.checkpoints.megatron.writer import RELEASE, TorchDistWriter
from drivetrain.checkpoints.source import ModelSource
from drivetrain.console import log
from drivetrain.errors import InputError, blame
from drivetrain.model.canonical import canonical_shapes
from drivetrain.model.layer_specs import MlpSpec
from drivetrain.model.names import EMBEDDING
from drivetrain.model.spec import ModelSpec
from drivetrain.storage import publish
from drivetrain.training.monitoring.progress import display

FLAGS = "flags.txt"


class MegatronExport:
    """A source's language model in Megatron's terms. It is checked and planned before anything is written."""

    def __init__(self, source: ModelSource, dtype: str | None) -> None:
        if running := source.spec.transformers:
            raise InputError(f"only our decoder's families are written for Megatron, and {running.reason}")
        if source.spec.num_labels:
            raise InputError(f"{source.name} is a sequence classifier, and Megatron's GPT model has no score head")
        source.open()
        spec = replace(source.spec, mtp_depth=0, config=None, vision=None)
        self.source, self._own = source, canonical_shapes(spec)
        with blame(source.name):
            self.given, back = arguments_of(spec, self._needs_biases(spec))
        self._shapes = canonical_shapes(back)

        def dtype_of(name: str) -> torch.dtype:
            assert source.weights
            stored = name if name in canonical else EMBEDDING
            return getattr(torch, dtype) if dtype else source.weights.dtype(stored)

        canonical = canonical_shapes(source.weights.spec) if source.weights else {}
        self.writer = TorchDistWriter(back, self.given, dtype_of)

    def write(self, destination: Path) -> None:
        """Writes the checkpoint with its tokenizer, and the flags that load it."""
        source, flags = self.source, {"load": str(destination), "finetune": True, "ckpt_format": "torch_dist"}
        if source.has_tokenizer:
            flags |= {
                "tokenizer_type": "HuggingFaceTokenizer",
                "tokenizer_model": str(destination / RELEASE / "tokenizer"),
            }
        if source.spec.config or source.spare:
            log.warning("only the language model is written, without any tower or layers of multi-token prediction")
        special = {key: source.special_ids(key) for key in ("bos_token_id", "eos_token_id", "pad_token_id")}
        text = " \\\n".join(flags_of(self.given | flags)) + "\n"
        with publish(destination) as root, display.get()("tensor", 0, len(self.writer.planned), True) as progress:
            (tokenizer := root / RELEASE / "tokenizer").mkdir(parents=True)
            write_tokenizer_files(tokenizer, source)
            self.writer.write(root, self._read, {"special_ids": special}, lambda number: progress.update(number, 0))
            (root / FLAGS).write_text(text, "utf-8")

    def _read(self, name: str) -> Tensor:
        return self.source.tensor(name) if name in self._own else torch.zeros(self._shapes[name])

    def _needs_biases(self, spec: ModelSpec) -> bool:
        """Whether any linear layer but those of queries, keys and values has a bias that is not zero."""
        if (spec.moe and spec.moe.bias) or any(isinstance(each.mlp, MlpSpec) and each.mlp.bias for each in spec.layers):
            return True
        others = (
            name
            for name in self._own
            if name.endswith(".bias") and name.split(".")[-2] not in ("q_proj", "k_proj", "v_proj")
        )
        return any(self.source.tensor(name).any() for name in others)
