"""Adam's state in a Megatron checkpoint: the fp32 master weights and both moments, as canonical tensors."""

import re
from functools import partial
from typing import Any

import torch
from torch import Tensor

from drivetrain.checkpoints.megatron import buffers
from drivetrain.checkpoints.megatron.checkpoint import MegatronCheckpoint
from drivetrain.checkpoints.megatron.distributed import TorchDistReader
from drivetrain.checkpoints.megatron.pickles import LazyTensor, parsing
from drivetrain.checkpoints.megatron.weights import MegatronWeights
from drivetrain.errors import InputError

_NAMED = {"param": "(fp32_)?param", "exp_avg": "exp_avg", "exp_avg_sq": "exp_avg_sq"}
_RESAVE = "Megatron can save it again with --dist-ckpt-optim-fully-reshardable"


def has_optimizer(checkpoint: MegatronCheckpoint) -> bool:
    """Whether an optimizer's state was saved, in any layout."""
    return bool(checkpoint.common.get("optimizer"))


class MegatronOptimizer:
    """A checkpoint's optimizer state. Each master weight is compared with the model's as it is read."""

    def __init__(self, checkpoint: MegatronCheckpoint, weights: MegatronWeights) -> None:
        self.folder, self.weights, reader, args = checkpoint.folder, weights, checkpoint.reader, checkpoint.args
        if not isinstance(reader, TorchDistReader):
            raise self._refusal("it is in the legacy format")
        if args.optimizer != "adam":
            raise self._refusal(f"it is that of {args.optimizer}, not Adam's")
        with parsing(self.folder):
            layouts = _found(checkpoint.common["optimizer"], "param_state_sharding_type")
            if other := next((each for each in layouts if each not in ("dp_reshardable", "fully_reshardable")), None):
                raise self._refusal(f"its layout is {other!s:.40}, which is not read. {_RESAVE}")
            groups = [checkpoint.common["optimizer"], *reader.objects(r".*dp_group_idx_0\.optimizer/.*")]
            steps = [*_found(groups, "step"), *_found(groups, "common_step")]
            counts = {int(step.read() if isinstance(step, LazyTensor) else step) for step in steps}
            if len(counts) != 1:
                raise self._refusal("it does not record one number of Adam's steps")
            self.steps = counts.pop()
            """The updates that Adam has made."""
            self._flat, self._named = None, {}
            if "dp_reshardable" in layouts:
                self._flat = buffers.mapped(reader.flat(buffers.BUCKET.pattern), weights.tensors, args)
                if self._flat is None:
                    raise self._refusal(f"its buffers have no names, and no known order fits the weights. {_RESAVE}")
            else:
                prefix = r"(chained_\d+\.)?optimizer\.state\.{}\."
                self._named = {kind: reader.tensors(prefix.format(name)) for kind, name in _NAMED.items()}
                self._check_named()

    def read(self, group: str, name: str) -> Tensor | None:
        """A canonical tensor of `model`, `exp_avg` or `exp_avg_sq`. None if Adam had no such tensor."""
        part = self.weights.parts.get(name)
        if not part or part.stored not in (self._flat or self._named["exp_avg"]):
            return None
        if group != "model":
            return self.weights.like(name, partial(self._stored, group))
        return self.weights.like(name, self._master).float() + part.offset

    def _stored(self, kind: str, place: str, rows: range | None) -> Tensor:
        return self._flat[place].read(kind, rows) if self._flat else self._named[kind][place].read(rows)

    def _master(self, place: str, rows: range | None) -> Tensor:
        weight = self.weights.tensors[place].read(rows)
        if not self._flat and place not in self._named["param"]:  # weights in fp32 are their own masters
            return weight
        if not torch.equal((master := self._stored("param", place, rows)).to(weight.dtype), weight):
            raise self._refusal(f"its master of {place} does not round to that weight")
        return master

    def _check_named(self) -> None:
        for place, weight in self.weights.tensors.items():
            is_optional = re.search(r"^mtp\.|expert_bias$|inv_freq$|local_tokens_per_expert$|^output_layer", place)
            if not is_optional or place in self._named["exp_avg"]:
                for kind in list(_NAMED)[weight.dtype == torch.float32 :]:
                    if place not in self._named[kind] or self._named[kind][place].size != weight.size:
                        raise self._refusal(f"it has no {kind} in the shape of {place}")
                    self._named[kind][place].check(f"{kind} of {place}")

    def _refusal(self, why: str) -> InputError:
        return InputError(
            f"cannot take over the optimizer's state in {self.folder}: {why}. "
            "To go on from the weights alone, with new moments, set train.resume_optimizer to false"
        )


def _found(state: Any, key: str) -> list[Any]:
    """The values under a key, at any depth of some dicts and lists."""
    if isinstance(state, dict):
        return [*([state[key]] if key in state else []), *_found(list(state.values()), key)]
    return [value for each in state for value in _found(each, key)] if isinstance(state, list | tuple) else []
