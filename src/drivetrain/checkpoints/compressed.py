"""The export of quantisation-aware training, in compressed-tensors' format, which transformers and vLLM load."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from drivetrain.checkpoints.transformers_weights import state_places
from drivetrain.errors import InputError
from drivetrain.model.canonical import canonical_shapes, transformers_names
from drivetrain.model.families import FAMILIES
from drivetrain.model.places import places_of
from drivetrain.model.qat import INT4_GROUP, encode, scheme_arguments
from drivetrain.model.quantize import layer_matrices
from drivetrain.model.spec import ModelSpec
from drivetrain.model.transformers_backbone import build

NamedTensors = Iterable[tuple[str, Tensor]]


def qat_matrices(spec: ModelSpec, scheme: str) -> frozenset[str]:
    """The canonical tensors that `train.qat` rounds. With int4, one whose rows are not whole groups stays as it is."""
    matrices = layer_matrices(spec)
    places = {} if spec.transformers else places_of(matrices, FAMILIES[spec.family])
    names = frozenset(name for name, size in matrices.items() if scheme != "int4" or size[-1] % INT4_GROUP == 0)
    for name in matrices:
        is_expert, place = ".experts." in name, places.get(name)
        if (is_expert and spec.config) or (place and (place.transposed or place.expert is not None)):
            raise InputError(f"train.qat cannot export {name}, as this model stores it transposed or stacked")
        if is_expert and name not in names:  # transformers loads all of the experts' matrices quantised, or none
            raise InputError(f"train.qat cannot export {name} in int4, as its rows are no multiple of {INT4_GROUP}")
    if not names:
        raise InputError(f"train.qat finds no linear layer that it can round to {scheme} in this model's blocks")
    return names


def quantization_config(spec: ModelSpec, config: dict[str, Any]) -> dict[str, Any]:
    """The entry for the export's `config.json`, which names the linear layers that are not quantised."""
    assert spec.qat
    if spec.config:
        entries = transformers_names(spec)
        rounded = {entries[place.stored][0] for name, place in state_places(spec).items() if name in spec.qat.matrices}
    else:
        places = places_of(canonical_shapes(spec), FAMILIES[spec.family])
        rounded = {places[name].stored for name in spec.qat.matrices}
    linear = [path for path, module in build.skeleton(config).named_modules() if isinstance(module, nn.Linear)]
    form = "float-quantized" if spec.qat.scheme == "fp8" else "pack-quantized"
    keys = {"num_bits", "type", "symmetric", "strategy", "group_size", "dynamic"}
    weights = scheme_arguments(spec.qat.scheme).model_dump(mode="json", include=keys)
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": form,
        "config_groups": {"group_0": {"targets": ["Linear"], "format": form, "weights": weights}},
        "ignore": [path for path in linear if f"{path}.weight" not in rounded],
    }


def rounded_keys(spec: ModelSpec, store: Callable[[NamedTensors], NamedTensors]) -> set[str]:
    """The rounded matrices' names in the files. They are found by giving them a type of their own for `store`."""
    assert spec.qat
    marked = (
        (name, torch.empty(size, dtype=torch.float64 if name in spec.qat.matrices else torch.float32, device="meta"))
        for name, size in canonical_shapes(replace(spec, mtp_depth=0)).items()
    )
    return {key for key, tensor in store(marked) if tensor.dtype == torch.float64}


def compressed(tensors: NamedTensors, keys: set[str], scheme: str) -> Iterator[tuple[str, Tensor]]:
    """Stored tensors, with codes and scales in the place of those that `keys` names. They may be on the meta device."""
    from compressed_tensors.compressors import pack_to_int32

    for key, tensor in tensors:
        if key not in keys:
            yield key, tensor
            continue
        codes, scales = encode(tensor, scheme)
        if scheme == "fp8":
            yield key, codes
        else:
            bits = scheme_arguments(scheme).num_bits
            words = torch.empty(len(codes), -(-codes.shape[1] * bits // 32), dtype=torch.int32, device="meta")
            yield f"{key}_packed", words if codes.is_meta else pack_to_int32(codes, bits)
            yield f"{key}_shape", torch.tensor(tensor.shape, device=tensor.device)
        yield f"{key}_scale", scales.to(tensor.dtype)
