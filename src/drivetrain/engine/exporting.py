"""Gathers the trained weights on rank 0, which writes the export."""

from collections.abc import Iterator
from pathlib import Path

from torch import Tensor

from drivetrain.checkpoints.export import ExportSettings, export_adapted, export_model
from drivetrain.checkpoints.source import ModelSource
from drivetrain.engine.allocator import release_freed_memory
from drivetrain.errors import RunError
from drivetrain.model.names import MTP_PREFIX
from drivetrain.parallel.weights import ParallelModel


def export_weights(weights: ParallelModel, source: ModelSource, destination: Path, settings: ExportSettings) -> None:
    """Writes a Hugging Face folder. With LoRA, the adapter goes beside the merged model. Every rank must call it."""
    trained, mesh = weights.trainable(weights.masters).items(), weights.mesh
    tensors = weights.gather_to_rank0({name: master for name, master in trained if not name.startswith("ahead.")})
    failure = None
    release_freed_memory()
    try:
        if mesh.is_rank0 and weights.lora:
            export_adapted(destination, source, weights.lora, dict(tensors), settings)
        elif mesh.is_rank0:
            export_model(destination, source, _with_frozen(weights, source, tensors), settings.dtype, settings.training)
    except RunError as error:
        failure = error
    for _ in tensors:  # here the other ranks send theirs, even if they cannot be written
        pass
    if failure := mesh.world.broadcast_object(failure):
        raise failure


def _with_frozen(
    weights: ParallelModel, source: ModelSource, trained: Iterator[tuple[str, Tensor]]
) -> Iterator[tuple[str, Tensor]]:
    """All canonical tensors. The frozen ones are read again, as training may have rounded its copies."""
    for name in (name for name in weights.canonical_shapes if not name.startswith(MTP_PREFIX)):
        yield (name, source.tensor(name)) if name in source.spec.frozen else next(trained)
