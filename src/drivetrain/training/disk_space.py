"""Whether the disk can hold what a run has yet to write."""

import math
import shutil

from drivetrain.errors import InputError
from drivetrain.model.canonical import canonical_shapes, is_trained
from drivetrain.model.lora import is_adapter
from drivetrain.model.spec import ModelSpec
from drivetrain.storage import nearest_existing
from drivetrain.training.folder import RunFolder


def check_disk_space(folder: RunFolder, spec: ModelSpec, step: int, total: int) -> None:
    """Raises unless the disk has room for the run's remaining checkpoints and exports.

    A checkpoint is written before an older one is deleted, and one more stays while it goes up to a mirror. Those
    saved only as time passes are left out.
    """
    config, settings = folder.config, folder.config.run
    sizes = {name: math.prod(size) for name, size in canonical_shapes(spec, config.lora).items()}
    adapters = sum(size for name, size in sizes.items() if is_adapter(name))
    trained = sum(size for name, size in sizes.items() if is_trained(name, spec, config.lora))
    weights, last = sum(sizes.values()) - adapters, min(settings.stop_at or total, total)
    checkpoint = (4 + (4 if config.optim.name == "muon" else config.optim.state_bytes)) * trained
    every = settings.save_every or total
    saves, held = math.ceil(last / every) - step // every if last > step else 0, len(folder.saved_steps())
    count = max(min(held + saves, settings.keep + 1 + bool(folder.mirror)) - held, min(saves, 1))
    merged = weights * (4 if settings.export_dtype == "float32" else 2) if settings.export_merged else 0
    model = merged + 4 * adapters
    has_best = folder.best.exists() if settings.export_merged else folder.best_export is not None
    models = (last == total) + (settings.keep_best and not has_best)
    free = shutil.disk_usage(nearest_existing(folder.path)).free
    if (needed := count * checkpoint + models * model) > free:
        advice = ", and run.export_merged = false exports only the adapter" if adapters and merged else ""
        raise InputError(
            f"the disk of {folder.path} has {free / 2**30:,.2f} GiB free, and this run needs {needed / 2**30:,.2f}: "
            f"{count} x {checkpoint / 2**30:,.2f} for checkpoints and {models} x {model / 2**30:,.2f} for the model. "
            "Make room or choose another run.dir; "
            f"run.keep, run.save_every and run.export_dtype also decide this{advice}"
        )
