"""The `torch` format: an archive for each rank, with its own share of each tensor and its own numbering."""

import re
from collections import defaultdict
from dataclasses import replace
from functools import cached_property, partial
from itertools import product
from pathlib import Path
from typing import Any

import torch

from drivetrain.checkpoints.megatron.arguments import Arguments, read_arguments
from drivetrain.checkpoints.megatron.pickles import LazyTensor, parsing, read_archive
from drivetrain.checkpoints.megatron.sharded_tensor import ShardedTensor, concatenated, standard_name
from drivetrain.errors import InputError
from drivetrain.model.canonical import full_region

RANKS = "mp_rank_*"

_FILE = "model_optim_rng.pt"
_LAYER, _EXPERT = re.compile(r"(?<=^decoder\.layers\.)\d+"), re.compile(r"(?<=\.mlp\.experts\.)\d+")
_ROW_PARALLEL = ("linear_proj.weight", "linear_fc2.weight")
_COLUMN_PARALLEL: tuple[str, ...] = (
    "linear_qkv.weight",
    "linear_qkv.bias",
    "word_embeddings.weight",
    "output_layer.weight",
)
_COLUMN_PARALLEL += ("_up_proj.weight", "linear_q_proj.weight", "softmax_offset")
_FIRST = ("linear_fc1.weight", "linear_fc1.bias")


class LegacyReader:
    """Reads the per-rank files of a legacy checkpoint."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def common(self) -> Any:
        """The first rank's state, which holds the arguments."""
        return read_archive(min(self.folder.glob(RANKS)) / _FILE)

    @cached_property
    def _args(self) -> Arguments:
        return read_arguments(self.common(), self.folder)

    def tensors(self) -> dict[str, ShardedTensor]:
        """The model's tensors by standard name, with the layers numbered through all stages."""
        chunks = defaultdict[tuple[int, int], dict[str, dict[int, LazyTensor]]](dict)
        for folder, (tensor, stage, expert) in self._ranks().items():
            with parsing(path := self.folder / folder / _FILE):
                for key, model in read_archive(path).items():
                    if match := re.fullmatch(r"model(\d*)", key):  # there are several if the pipeline is interleaved
                        for name, stored in self._own(model, expert).items():
                            chunks[int(match[1] or 0), stage].setdefault(name, {}).setdefault(tensor, stored)

        tensors: dict[str, ShardedTensor] = {}
        first, gated = 0, self._args.swiglu or self._args.quick_geglu
        for _, chunk in sorted(chunks.items()):
            for name, shares in chunk.items():
                tensors.setdefault(_renumbered(_LAYER, name, first), _joined(name, list(shares.values()), gated))
            first += len({match[0] for name in chunk if (match := _LAYER.search(name))})
        return tensors

    def _ranks(self) -> dict[str, tuple[int, int, int]]:
        """The tensor, pipeline and expert rank of each folder.

        Only one copy of each expert is saved, with whatever else its rank holds.
        """
        args = self._args
        tp, pp, ep = args.tensor_model_parallel_size, args.pipeline_model_parallel_size, args.expert_model_parallel_size
        ranks = list(product(range(tp), range(pp), range(ep)))
        if args.num_experts and (own := args.expert_tensor_parallel_size) not in (None, tp):
            if own != 1 or ep % tp:
                layout = f"TP {tp}, EP {ep} and expert TP {own}"
                raise InputError(f"the legacy format is not read at {layout}; use torch_dist")
            ranks = [(tensor, stage, expert) for tensor, stage, expert in ranks if tensor == expert % tp]
        pattern = "mp_rank_{tensor:02}" + ("_{stage:03}" if pp > 1 else "") + ("_{expert:03}" if ep > 1 else "")
        named = {pattern.format(tensor=t, stage=p, expert=e): (t, p, e) for t, p, e in ranks}
        if spare := sorted({path.parent.name for path in self.folder.glob(f"{RANKS}/{_FILE}")} - named.keys()):
            raise InputError(f"it holds {spare[0]}, which is no rank at TP {tp}, PP {pp} and EP {ep}")
        return named

    def _own(self, model: dict[str, Any], expert_rank: int) -> dict[str, LazyTensor]:
        """A rank's tensors, with the experts' numbers in the whole model."""
        if "language_model" in model:
            raise InputError("it is a model from before Megatron-core (--use-legacy-models), which is not read")
        count, own = (self._args.num_experts or 0) // self._args.expert_model_parallel_size, {}
        for key, stored in model.items():
            if "_extra_state" in key or stored is None:
                continue
            if not isinstance(stored, LazyTensor):
                raise InputError(f"{key} is not a plain tensor; only bf16, fp16 and fp32 weights are read")
            for name, part in _ungrouped(standard_name(key), stored, count, self._args.hidden_size).items():
                own[_renumbered(_EXPERT, name, expert_rank * count)] = part
        return own


def _renumbered(number: re.Pattern[str], name: str, by: int) -> str:
    return number.sub(lambda match: str(int(match[0]) + by), name)


def _ungrouped(name: str, stored: LazyTensor, experts: int, width: int) -> dict[str, LazyTensor]:
    """A tensor under its name, or each expert's part of it.

    The old grouped experts share two buffers, which hold each one's transposed matrix in turn.
    """
    if not (match := re.fullmatch(r"(.*\.experts)\.weight([12])", name)):
        return {name: stored}
    each = torch.Size(stored.size).numel() // experts
    rows, columns = (each // width, width) if match[2] == "1" else (width, each // width)
    first = replace(stored, size=(rows, columns), stride=(1, rows))
    matrices = (replace(first, offset=first.offset + expert * each) for expert in range(experts))
    return {f"{match[1]}.{expert}.linear_fc{match[2]}.weight": matrix for expert, matrix in enumerate(matrices)}


def _joined(name: str, shares: list[LazyTensor], gated: bool) -> ShardedTensor:
    """The whole tensor, from what each tensor-parallel rank holds."""
    if name.endswith(_FIRST) and gated:
        halves = [(share, share.size[0] // 2) for share in shares]
        shares = [s.part(range(at * n, at * n + n), *full_region(s.size[1:])) for at in (0, 1) for s, n in halves]
    elif not name.endswith(_ROW_PARALLEL + _COLUMN_PARALLEL + _FIRST):
        shares = shares[:1]
    regions = [(share, full_region(share.size)) for share in shares]
    parts = [ShardedTensor(s.size, s.record.dtype, {whole: partial(s.part, *whole)}) for s, whole in regions]
    return concatenated(parts, int(name.endswith(_ROW_PARALLEL))) if parts[1:] else parts[0]
