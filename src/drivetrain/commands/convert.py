"""Writes a Megatron checkpoint, or one of a run's, as a Hugging Face model; or any model for Megatron."""

import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from torch import Tensor

from drivetrain.checkpoints.description import cautions, describe
from drivetrain.checkpoints.export import ExportSettings, export_adapted, export_model
from drivetrain.checkpoints.export_plan import outline
from drivetrain.checkpoints.locate import adapter_beside
from drivetrain.checkpoints.megatron.checkpoint import find_iteration
from drivetrain.checkpoints.model_card import Training
from drivetrain.checkpoints.run_checkpoint import RunCheckpoint
from drivetrain.checkpoints.run_record import find_step, recorded_sections
from drivetrain.checkpoints.source import ModelSource
from drivetrain.checkpoints.untrained_tokens import record_untrained_tokens
from drivetrain.commands.config import ConvertConfig
from drivetrain.commands.convert_to_megatron import FLAGS, MegatronExport
from drivetrain.config.loading import load_config
from drivetrain.config.recipe import ReferenceRecipeConfig
from drivetrain.console import log, plural
from drivetrain.errors import InputError
from drivetrain.recipes.registry import RECIPES
from drivetrain.storage import nearest_existing, read_json
from drivetrain.training.monitoring.progress import display

_LONGEST_NAME = 220  # it is written under a longer one first


def convert(config: ConvertConfig) -> Path:
    """Writes the model, and gives its folder."""
    folder, destination = Path(config.model.source).expanduser(), Path(config.destination).expanduser()
    _check_free(destination)
    is_local = os.path.isdir(folder)  # noqa: PTH112 - unlike Path.is_dir, it accepts names that are too long
    if is_local and (checkpoint := find_step(folder, config.iteration)):
        _convert_step(config, checkpoint, destination)
    else:
        iteration = find_iteration(folder, config.iteration) if is_local else None
        if config.iteration is not None and not iteration:
            raise InputError(f"{folder} is neither a Megatron checkpoint nor a run, so it has no iterations")
        source = ModelSource(config.model.model_copy(update={"source": str(iteration or config.model.source)}))
        source.open()
        _settle_tokens(source)
        dtype = config.dtype or ("float32" if source.adapters else None)
        _announce(source, source.name)
        _write(destination, source, config.to, dtype)
    log.info(f"The model is in {destination}")
    return destination


def _settle_tokens(source: ModelSource) -> None:
    """Chooses the end token, and records which tokens are untrained.

    A new template brings its end of a turn, and an adapter the end token that it was trained with.
    """
    end = None
    if source.settings.chat_template:
        source.renderer.has_turns, end = True, source.renderer.end_of_turn
    elif source.adapters and source.has_tokenizer and source.tokenizer.eos_token_id in source.stop_tokens:
        end = source.tokenizer.eos_token_id
    record_untrained_tokens(source)
    if end is not None:
        source.end_with(end)


def _convert_step(config: ConvertConfig, checkpoint: Path, destination: Path) -> None:
    """Converts one of a run's checkpoints. That of a LoRA run gives its adapter too."""
    if config.model != type(config.model)(source=config.model.source):
        raise InputError("a run's checkpoint keeps the run's own tokenizer and model settings")
    source, dtype = ModelSource(config.model.model_copy(update={"source": str(checkpoint)})), config.dtype or "float32"
    assert source.saved and source.origin
    _announce(source.origin, str(checkpoint))
    training = _training(source.saved)
    if (lora := source.saved.lora) and config.to != "megatron":
        _check_free(adapter := adapter_beside(destination.resolve()))
        source.origin.open()
        trained, settings = source.saved.trained(source.origin.spec), ExportSettings(dtype, training=training)
        export_adapted(destination.resolve(), source.origin, lora, trained, settings)
        if adapter.exists():
            log.info(f"The adapter is in {adapter}")
    else:
        _write(destination, source, config.to, dtype, training)


def _training(saved: RunCheckpoint) -> Training | None:
    """How a checkpoint was trained, for the card. None if this release cannot read the whole of its config."""
    name = saved.record["recipe"]
    kind = RECIPES[name].config if name in RECIPES else ReferenceRecipeConfig  # that of a user's own recipe
    try:
        config = load_config(kind, recorded_sections(saved.record, kind.model_fields))
    except InputError:
        return None
    return Training(config, name, read_json(saved.checkpoint / "manifest.json")["step"])


def _check_free(destination: Path) -> None:
    """Refuses a destination that is not a new or empty folder which can be replaced."""
    try:
        if len(os.fsencode(destination.resolve().name)) > _LONGEST_NAME:
            raise InputError(f"the destination's name may have up to {_LONGEST_NAME} bytes")
        if not (nearest := nearest_existing(destination)).is_dir():
            raise InputError(f"cannot write to {destination}: {nearest} is not a folder")
        if nearest == destination and (held := min(destination.iterdir(), default=None)):
            raise InputError(f"{destination} holds other files, such as {held.name}; name a new or empty folder")
    except OSError as error:
        raise InputError(f"cannot write to {destination}: {error.strerror}") from None
    if nearest == destination and (destination.resolve().is_mount() or destination.samefile(Path.cwd())):
        raise InputError(f"{destination} is in use as a mount point or the current folder; name a new folder inside it")


def _write(
    destination: Path, source: ModelSource, to: str, dtype: str | None, training: Training | None = None
) -> None:
    """Exports the tensors with a progress bar, if the disk has room."""
    megatron = MegatronExport(source, dtype) if to == "megatron" else None
    planned, destination = megatron.writer.planned if megatron else outline(source, dtype), destination.resolve()
    needed = sum(tensor.nbytes for tensor in planned.values())
    if needed > (free := shutil.disk_usage(nearest_existing(destination.parent)).free):
        raise InputError(f"the model needs {needed / 2**30:.1f} GiB, and {destination} has room for {free / 2**30:.1f}")
    kinds = dict.fromkeys(str(tensor.dtype).removeprefix("torch.") for tensor in planned.values())
    log.info(f"Writing {plural(len(planned), 'tensor')} in {' and '.join(kinds)}, {needed / 2**20:,.1f} MiB")

    if megatron:
        megatron.write(destination)
        log.info(f"pretrain_gpt.py loads it with the flags in {destination / FLAGS}")
        return
    with display.get()("tensor", 0, len(planned), True) as progress:

        def counted() -> Iterator[tuple[str, Tensor]]:
            for number, named in enumerate(source.tensors()):
                progress.update(min(number, len(planned)), 0)
                yield named

        export_model(destination, source, counted(), dtype, training)


def _announce(source: ModelSource, name: str) -> None:
    """Logs the architecture that was read."""
    spec, moe, megatron = source.spec, source.spec.moe, source.megatron if source.name == name else None
    heads, dense = spec.attention, next((layer.mlp for layer in spec.layers if layer.mlp != moe), None)
    parts = [
        f"width {spec.hidden_size:,}",
        f"{heads.num_heads} heads of {heads.head_dim} in {plural(heads.num_kv_heads, 'key-value group')}",
        f"MLP {dense.intermediate_size:,}" if dense else "",
        f"{moe.top_k} of {moe.num_experts} experts of {moe.intermediate_size:,}" if moe else "",
        "tied" if spec.tied_embeddings else "untied",
        f"{spec.rope['rope_type']} rope with base {spec.rope['rope_theta']:,.0f}" if "rope_theta" in spec.rope else "",
        f"{spec.context_length:,} positions",
    ]
    log.info(f"{name}: {megatron.describe()}" if megatron else name)
    log.info(f"{describe(source).replace(' random ', ' ')}\n{', '.join(filter(None, parts))}")
    if megatron:
        _announce_vocabulary(source, megatron.config["vocab_size"], megatron.unpadded_vocab_size)
        for caution in cautions(source):
            log.warning(caution)


def _announce_vocabulary(source: ModelSource, padded: int, unpadded: int) -> None:
    """Logs what becomes of the padding in Megatron's vocabulary."""
    size, name = source.spec.vocab_size, source.settings.tokenizer or source.own_tokenizer_path
    if source.remote_code_tokenizer:
        log.warning(f"the tokenizer {name} has its own code, which is copied and was not run")
    if not (source.has_tokenizer or source.remote_code_tokenizer):
        log.warning(f"there is no tokenizer, so the vocabulary keeps its padding, at {size:,} rows; add --tokenizer")
    elif size == padded:
        log.info(f"The tokenizer is {name}, and the vocabulary keeps all of its {padded:,} rows, with any padding")
    else:
        log.info(f"The tokenizer is {name}, so the vocabulary goes from {padded:,} rows to {size:,}")
    if size < unpadded:
        log.warning(f"more than padding is cut, as the checkpoint has {unpadded:,} ids or more; is this its tokenizer?")
