"""Puts a `QuantizedMatrix` in the place of a stage's frozen matrices, for either backbone, and fills it."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from drivetrain.kernels.quantization import quantize
from drivetrain.model.canonical import Region, canonical_roles, canonical_shapes, overlap, parts, slices_in
from drivetrain.model.decoder import Decoder
from drivetrain.model.quantized_matrix import QuantizedMatrix
from drivetrain.model.spec import ModelSpec, Quantization
from drivetrain.model.transformers_backbone import build
from drivetrain.model.transformers_backbone.backbone import TransformersBackbone

ReadMatrix = Callable[[str, tuple[int, ...]], Tensor]
ReadFactors = Callable[[str], list[tuple[Tensor, Tensor]]]


def layer_matrices(spec: ModelSpec) -> dict[str, tuple[int, ...]]:
    """The shapes of the canonical tensors that can be quantised: the layers' and experts' matrices, but no router."""
    shapes = canonical_shapes(spec)
    if not spec.transformers:
        return {name: shapes[name] for name, role in canonical_roles(spec).items() if role.is_hidden}
    model = build.skeleton(build.current_config(spec))
    names = [f"{path}.weight" for path, layer in build.linear_layers(model).items() if isinstance(layer, nn.Linear)]
    for prefix, block in build.find_blocks(model, build.language_model(model)).items():
        for path, module in block.named_modules(prefix=prefix):
            if path.endswith(".experts"):
                names += [name for name, each in module.named_parameters(path, recurse=False) if each.ndim == 3]
            elif ".experts." in path and type(module) is nn.Linear:
                names.append(f"{path}.weight")
    return {name: shapes[name] for name in names if name in shapes}


@dataclass(frozen=True)
class QuantizedParts:
    """The canonical tensors that one `QuantizedMatrix` of a stage is made of."""

    replaced: str  # the name of the parameter whose place it has
    path: str  # of the module
    parts: list[tuple[str, Region, Region]]  # as `canonical.parts` gives them
    sizes: dict[str, torch.Size]  # of its parameters, before FSDP shards them
    columns: tuple[slice, ...]  # which it holds of a whole matrix, of its codes and of its scales

    def values(
        self,
        spec: Quantization,
        shapes: dict[str, tuple[int, ...]],
        read: ReadMatrix,
        factors: ReadFactors,
        held: Region,
        device: torch.device,
    ) -> dict[str, Tensor]:
        """Its parameters' values, with codes and scales for at least the `held` rows.

        Each canonical tensor is quantised whole and on its own, so no layout changes a code.
        """
        kind = torch.uint8 if spec.scheme == "nf4" else torch.int8
        found = {
            name: torch.zeros(size, dtype=kind if name == "codes" else torch.float32, device=device)
            for name, size in self.sizes.items()
        }
        starts = sorted({place[-2].start for _, place, _ in self.parts})
        for name, place, region in self.parts:
            where, rows = slices_in(place[:-1]), slices_in(region[:-1])
            if overlap(place[:-1], held[:-1]):
                codes, scales = quantize(read(name, shapes[name]).to(device), spec.scheme)
                found["codes"][where] = codes[*rows, self.columns[1]]
                found["scales"][where] = scales[*rows, self.columns[2]]
            first = starts.index(place[-2].start) * spec.adapter_rank
            for a, b in factors(name):
                ranks, first = slice(first, first + len(a)), first + len(a)
                found["left"][*where, ranks] = b[rows].to(device)
                found["right"][*where[:-1], ranks] = a[:, self.columns[0]].to(device)
        return found


def quantize_stage(
    stage: Decoder | TransformersBackbone, spec: Quantization, shapes: dict[str, tuple[int, ...]]
) -> list[QuantizedParts]:
    """Changes a stage that is on the meta device. A fused matrix stays as it is unless all its parts are named."""
    changed = []
    for name, parameter in list(stage.named_parameters()):
        own = list(parts(stage, name))
        if not own or any(part not in spec.matrices for part, _, _ in own):
            continue
        (path, _, attribute), (first, _, region) = name.rpartition("."), own[0]
        fused = len({place[-2].start for _, place, _ in own})
        matrix = QuantizedMatrix(parameter.shape[:-1], region[-1], shapes[first][-1], fused, spec)
        owner, child = stage.get_submodule(path), "quantized" if attribute == "weight" else f"quantized_{attribute}"
        delattr(owner, attribute)
        setattr(owner, child, matrix)
        if isinstance(stage, TransformersBackbone) and not isinstance(owner, _Dequantizing):
            kind: type = type(owner)
            owner.__class__ = _dequantizing(kind)
        sizes = {key: each.shape for key, each in matrix.named_parameters()}
        columns = slices_in((matrix.in_range, matrix.code_range, matrix.scale_range))
        changed.append(QuantizedParts(name, f"{path}.{child}", own, sizes, columns))
    return changed


class _Dequantizing(nn.Module):
    """A module of transformers' with quantised matrices. Code that asks for one by its name gets its values."""

    def __getattr__(self, name: str) -> Any:
        matrix: Any = self._modules.get("quantized" if name == "weight" else f"quantized_{name}")
        return super().__getattr__(name) if matrix is None else matrix.dequantize()

    def forward(self, *arguments: Any, **keywords: Any) -> Any:
        if isinstance(self, nn.Linear):
            return self.quantized(*arguments, self.bias)
        if not torch.is_grad_enabled():
            return self._widened_forward(*arguments, **keywords)
        return checkpoint(self._widened_forward, *arguments, use_reentrant=False, preserve_rng_state=False, **keywords)

    def _widened_forward(self, *arguments: Any, **keywords: Any) -> Any:
        """The experts' own forward pass, with each stack widened once, and not once for each expert."""
        names = [name.removeprefix("quantized_") for name in self._modules if name.startswith("quantized_")]
        vars(self).update({name: getattr(self, name) for name in names})
        try:
            return super().forward(*arguments, **keywords)
        finally:
            for name in names:
                del vars(self)[name]


@functools.cache
def _dequantizing(kind: type) -> type:
    return type(kind.__name__, (_Dequantizing, kind), {})
