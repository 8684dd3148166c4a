"""The model as one of a run's checkpoints has it."""

from datetime import datetime
from pathlib import Path
from typing import Any

from drivetrain.config.commands import RECIPES, PretrainConfig, TrainingConfig
from drivetrain.config.loading import load_config
from drivetrain.errors import InputError, blame
from drivetrain.formats.source import Source
from drivetrain.formats.storage import read_json, read_versioned
from drivetrain.run.folder import FORMAT_VERSION, saved_checkpoints


def find_step(folder: Path, step: int | None) -> Path | None:
    """The checkpoint of that step, or the last. None if this is neither a checkpoint nor a run that has one."""
    if (folder / "manifest.json").exists() and "format_version" in read_json(folder / "manifest.json"):
        if step not in (None, read_json(folder / "manifest.json").get("step")):
            raise InputError(f"{folder} is one step's checkpoint; to choose another, name the run's folder")
        return folder
    if not ((folder / "config.json").exists() and "recipe" in read_json(folder / "config.json")):
        return None
    saved = saved_checkpoints(folder)
    if step is not None and step not in saved:
        raise InputError(f"{folder} has no checkpoint of step {step}; it has {', '.join(map(str, saved)) or 'none'}")
    return saved.get(max(saved, default=0) if step is None else step)


def started_from(checkpoint: Path) -> tuple[TrainingConfig, Source]:
    """The config of the checkpoint's run, and a source with its architecture and tokenizer."""
    folder = checkpoint.resolve().parent.parent
    with blame(f"{checkpoint} needs the run folder around it"):
        record = read_versioned(folder / "config.json", FORMAT_VERSION)
        if not (kind := RECIPES.get(str(record.get("recipe")))):
            raise InputError("its config.json names no recipe")
        config = load_config(kind, {name: record[name] for name in kind.model_fields if name in record})
    source = _source(config, folder, record)
    if isinstance(config, PretrainConfig):
        source.predict_ahead(config.mtp.depth)
        if config.data.eod is not None:
            source.also_stop_at(config.data.eod)
    return config, source


def _source(config: TrainingConfig, folder: Path, record: dict[str, Any]) -> Source:
    """A model that the run has exported says it all, wherever its source has gone. Adapters need their own base."""
    trained_cold = (folder / "cold-start").exists()
    exported = ["cold"] * trained_cold if config.lora.rank else ["model", "best", "cold"]
    started = datetime.fromisoformat(record["started"])
    for name in (name for name in exported if (folder / name).is_dir()):
        settings = type(config.model)(source=str(folder / name), template_args=config.model.template_args)
        return Source(settings, config.train.seed, started)
    with blame(f"the run in {folder} takes its config and tokenizer from its model.source"):
        source, known = Source(config.model, config.train.seed, started), record.get("fingerprints", {})
        changed = known.get("config") != source.config_fingerprint()
        if changed or (config.lora.rank and known.get("base") != source.fingerprint()):
            raise InputError(f"{source.name} has changed since the run began")
    return source
