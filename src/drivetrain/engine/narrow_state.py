"""AdamW's moments in bf16 or 8 bits, and weights without fp32 masters.

The update itself is the usual one in fp32, on a few rows at a time.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from drivetrain.checkpoints.moments import MOMENTS, decode_moment, encode_moment
from drivetrain.config.sections import OptimConfig
from drivetrain.kernels.devices import tuned_as
from drivetrain.kernels.quantization import BLOCK
from drivetrain.model.canonical import slices_in
from drivetrain.parallel.weights import ParallelModel
from drivetrain.seeds import derive_seed, random_bits

_CHUNK = {"cpu": 2**18, "cuda": 2**24}  # values: what stays in a core's cache, and what keeps a GPU busy


@dataclass(frozen=True)
class _Rows:
    """A master weight seen as rows. Each value of a vector is a row."""

    columns: range  # which of its canonical tensors' it holds
    row_seeds: Tensor  # [rows, 1]
    column_seeds: Tensor


class NarrowState:
    """This rank's moments, and the update that rounds them and the weights.

    In int8, vectors and narrow matrices keep fp32 moments: they are small, and a block would be mostly padding.
    """

    def __init__(self, weights: ParallelModel, settings: OptimConfig, seed: int) -> None:
        self.settings, self.seed = settings, seed
        self.moments: dict[str, dict[str, Tensor]] = {group: {} for group in MOMENTS}
        self.scales: dict[str, dict[str, Tensor]] = {group: {} for group in MOMENTS}
        """For 8-bit moments, a scale for each block that a row has a part in."""
        self._rows: dict[str, _Rows] = {}
        for name, master in weights.optimized.items():
            shape = next((weights.canonical_shapes[part] for part in weights.shards({name: master})), ())
            is_encoded = settings.state == "int8" and len(shape) > 1 and shape[-1] >= BLOCK
            dtype = torch.uint8 if is_encoded else torch.bfloat16 if settings.state == "bf16" else torch.float32
            if master.numel():
                self._rows[name] = _as_rows(weights, name, master, len(shape) > 1)
            for group in MOMENTS:
                self.moments[group][name] = torch.zeros_like(master, dtype=dtype, requires_grad=False)
                if is_encoded:
                    columns = self._rows[name].columns
                    blocks = math.ceil(columns.stop / BLOCK) - columns.start // BLOCK
                    self.scales[group][name] = master.new_zeros(*master.shape[:-1], blocks, dtype=torch.float32)

    def update(
        self, name: str, weight: Tensor, gradient: Tensor, adamw: Callable[..., None], step: int, finite: Tensor
    ) -> None:
        """Applies `adamw` to one master weight. Unless `finite`, that changes nothing, and the rounding does not."""
        rows = self._rows[name]
        width, start = len(rows.columns), rows.columns.start
        size = max(1, _CHUNK[tuned_as(weight.device)] // width)
        for chunk in (slice(first, first + size) for first in range(0, len(rows.row_seeds), size)):
            own = weight.view(-1, width)[chunk]
            moments = {group: self.moments[group][name].view(-1, width)[chunk] for group in MOMENTS}
            scales = {group: each[name].flatten(0, -2)[chunk] for group, each in self.scales.items() if name in each}
            wide = {
                group: decode_moment(group, moment, scales[group], start) if scales else moment.float()
                for group, moment in moments.items()
            }
            updated = own.float()
            adamw([updated], [gradient.view(-1, width)[chunk]], *([wide[group]] for group in MOMENTS))
            if not self.settings.master_weights:
                rounded = self._rounded(updated, rows, chunk, "model", step)
                own.copy_(rounded.where(finite, own) if own.dtype == torch.float32 else rounded)
            for group, moment in moments.items():
                if scales:
                    torch._foreach_copy_([moment, scales[group]], encode_moment(group, wide[group], start))
                elif moment.dtype == torch.bfloat16:  # to the nearest, a second moment could never decay by 0.1%
                    moment.copy_(self._rounded(wide[group], rows, chunk, group, step))

    def _rounded(self, x: Tensor, rows: _Rows, chunk: slice, group: str, step: int) -> Tensor:
        """Rounds fp32 to one of its two bf16 neighbours, so that the mean is kept.

        The draw follows from the seed, the step and the value's place in its canonical tensor. As for dropout, it is
        the high bits of a wrapping product of random odd numbers.
        """
        step_seed = derive_seed(self.seed, "rounding", group, step) % 2**31 | 1
        draws = (rows.row_seeds[chunk] * step_seed * rows.column_seeds).bitwise_right_shift_(16).bitwise_and_(0xFFFF)
        return draws.add_(x.view(torch.int32)).bitwise_and_(-0x10000).view(torch.float32)


def _as_rows(weights: ParallelModel, name: str, master: Tensor, is_matrix: bool) -> _Rows:
    def odd_seeds(key: str, places: np.ndarray) -> Tensor:
        bits = random_bits(derive_seed("rounding", key), places.reshape(-1)).astype(np.int32) | 1
        return torch.from_numpy(bits).view(places.shape).to(master.device)

    seeds = master.new_empty((*master.shape[:-1], 1) if is_matrix else master.shape, dtype=torch.int32)
    columns = range(1)
    for part, shard in weights.shards({name: seeds}).items():
        shape, region = weights.canonical_shapes[part], shard.region
        if is_matrix:
            shape, region, columns = shape[:-1], region[:-1], region[-1]
        places = np.asarray(np.arange(math.prod(shape)).reshape(shape)[slices_in(region)])
        shard.view.copy_(odd_seeds(part, places).view(shard.view.shape))
    return _Rows(columns, seeds.view(-1, 1), odd_seeds("columns", np.array(columns)))
