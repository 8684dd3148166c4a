"""Hands each rank the trained weights for its share of the export."""

from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
from torch import Tensor

from drivetrain.checkpoints.export import ExportSettings, export_adapted, export_together
from drivetrain.checkpoints.source import ModelSource
from drivetrain.engine.allocator import release_freed_memory
from drivetrain.model.names import MTP_PREFIX
from drivetrain.parallel.exchange import all_gather_tensors, gather_tensors
from drivetrain.parallel.weights import ParallelModel


def export_weights(weights: ParallelModel, source: ModelSource, destination: Path, settings: ExportSettings) -> None:
    """Writes a Hugging Face folder. With LoRA, the adapter goes beside the merged model. Every rank must call it."""
    world, frozen = weights.mesh.world, source.spec.frozen
    sizes = {name: size for name, size in weights.canonical_shapes.items() if not name.startswith(MTP_PREFIX)}
    owned = weights.shards(weights.owned(weights.trainable(weights.masters)))
    mine = {name: shard for name, shard in owned.items() if name in sizes}
    release_freed_memory()
    if weights.lora:
        adapter = all_gather_tensors(world, mine, weights.trainable(sizes))
        export_adapted(destination, source, weights.lora, adapter, settings, world)
        return

    def fetch(wanted: list[list[str]], dtypes: Mapping[str, torch.dtype]) -> Iterator[tuple[str, Tensor]]:
        """The frozen tensors are read again, as training may have rounded its copies."""
        trained = [[name for name in names if name not in frozen] for names in wanted]
        gathered = gather_tensors(world, mine, trained, sizes, dtypes)
        for name in wanted[world.rank]:
            yield (name, source.tensor(name)) if name in frozen else next(gathered)
        yield from gathered  # which has no more, but goes on sending to the ranks that have

    export_together(destination, source, fetch, settings.dtype, settings.training, world)
