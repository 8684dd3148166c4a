"""The `torch_dist` format: an index of global tensors, whose shards are archives within the `.distcp` files."""

import re
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import torch

from drivetrain.checkpoints.megatron.pickles import LazyTensor, parsing, read_archive, read_pickle
from drivetrain.checkpoints.megatron.sharded_tensor import ShardedTensor, concatenated, standard_name
from drivetrain.errors import InputError
from drivetrain.model.canonical import Region

INDEX = ".metadata"

_NO_WEIGHT = re.compile(r"optimizer\.|chained_|rng_state|rerun_state|opt_param_scheduler|.*_extra_state")
_LAYERS, _EXPERTS = re.compile(r"(?<=^decoder\.layers\.)(?=\D)"), re.compile(r"(?<=\.mlp\.experts\.)(?=\D)")
_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}
_SAVED_APART = [("_w", "_v"), (".query", ".key", ".value")]  # a gated MLP's halves, and DeltaNet's convolution
_MOST_STACKED = 2**20


class TorchDistReader:
    """Reads the index of a `torch_dist` checkpoint."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        with parsing(folder / INDEX):
            index = read_pickle(folder / INDEX).fields
            self._entries = {key: entry.fields or {} for key, entry in index["state_dict_metadata"].items()}
            places = ((key.fields, place.fields) for key, place in index["storage_data"].items())
            self._places = {(key["fqn"], key.get("offset")): place for key, place in places}

    def common(self) -> Any:
        """The state that is not sharded, which holds the arguments."""
        if ("common_state/shard_0_1", None) in self._places:
            with parsing(self.folder / INDEX):
                return read_archive(*self._archive("common_state/shard_0_1", None))[0]
        return read_archive(path) if (path := self.folder / "common.pt").exists() else {}

    def objects(self, pattern: str) -> list[Any]:
        """The entries that are no tensors, and whose keys match."""
        keys = (key for key, offsets in self._places if offsets is None and re.fullmatch(pattern, key))
        return [read_archive(*self._archive(key, None)) for key in keys]

    def flat(self, pattern: str) -> dict[str, ShardedTensor]:
        """The tensors whose keys match, by those keys."""
        keys = (key for key in self._entries if re.fullmatch(pattern, key))
        return {key: tensor for key in keys for tensor in self._unstacked(key, key).values()}

    def tensors(self, prefix: str = "") -> dict[str, ShardedTensor]:
        """The model's tensors by standard name, one for each layer and expert; or those that follow a `prefix`."""
        tensors: dict[str, ShardedTensor] = {}
        with parsing(self.folder / INDEX):
            for key, entry in self._entries.items():
                start = re.match(prefix, key)
                if "chunks" in entry and start and not _NO_WEIGHT.match(key[start.end() :]):
                    for name, sharded in self._unstacked(key, standard_name(key[start.end() :])).items():
                        if tensors.setdefault(name, sharded) is not sharded:
                            raise InputError(f"it holds {name} twice, once as {key}")
            for first, *rest in _SAVED_APART:
                for stem in [name.removesuffix(first) for name in tensors if name.endswith(first)]:
                    if all(stem + suffix in tensors for suffix in rest) and "in_proj" not in stem:
                        tensors[stem] = concatenated([tensors.pop(stem + suffix) for suffix in (first, *rest)])
        return tensors

    def _unstacked(self, key: str, name: str) -> dict[str, ShardedTensor]:
        """The tensors that one entry holds.

        Where a name lacks the number of a layer or an expert, the tensor has an axis for it.
        """
        entry = self._entries[key]
        kind = entry["properties"]
        axes = [pattern for pattern in (_LAYERS, _EXPERTS) if pattern.search(name)]
        if (dtype := kind.fields[0].__name__) not in _DTYPES:
            raise InputError(f"{key} is stored as {dtype}; only bf16, fp16 and fp32 weights are read")
        size, found = entry["size"], dict[str, ShardedTensor]()
        if torch.Size(size[: len(axes)]).numel() > _MOST_STACKED:
            raise ValueError(f"{key} has the shape {list(size)}")
        for chunk in entry["chunks"]:
            offsets, sizes = chunk.fields["offsets"], chunk.fields["sizes"]
            region = tuple(range(at, min(at + n, side)) for at, n, side in zip(offsets, sizes, size, strict=True))
            if not all(region):
                continue
            archive = self._archive(key, offsets)
            for numbers in product(*region[: len(axes)]):
                own = tuple(range(number - at, number - at + 1) for number, at in zip(numbers, offsets, strict=False))
                numbered = name
                for pattern, number in zip(axes, numbers, strict=True):
                    numbered = pattern.sub(f"{number}.", numbered)
                sharded = found.setdefault(numbered, ShardedTensor(size[len(axes) :], _DTYPES[dtype]))
                sharded.places[region[len(axes) :]] = partial(_shard, *archive, sizes, own)
        return found

    def _archive(self, key: str, offsets: tuple[int, ...] | None) -> tuple[Path, int]:
        """The file that holds a shard, and the byte at which its archive ends."""
        place = self._places[key, offsets]
        file = place["relative_path"]
        if Path(file).name != file:
            raise ValueError(f"it names {file!r}, which is outside its folder")
        if place.get("transform_descriptors"):
            raise InputError(f"{file} is compressed or encoded, which Megatron never does")
        path, end = self.folder / file, place["offset"] + place["length"]
        with parsing(path):
            if (size := path.stat().st_size) < end:
                raise InputError(f"{path} is cut short: it has {size:,} bytes, and {key} ends at {end:,}")
        return path, end


def _shard(path: Path, end: int, sizes: tuple[int, ...], front: Region) -> LazyTensor:
    """The part of a saved shard that belongs to one layer and expert, which `front` selects."""
    stored = read_archive(path, end)
    if not isinstance(stored, LazyTensor) or stored.size != sizes:
        raise InputError(f"{path} does not hold the tensor that {INDEX} puts before byte {end:,}")
    return stored.part(*front, *map(range, sizes[len(front) :]))
