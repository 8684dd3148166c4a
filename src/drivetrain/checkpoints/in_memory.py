"""Writes a transformers model that is loaded in the caller's process as a folder, so that every rank can load it."""

import copy
import hashlib
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from drivetrain.config.rows import is_instance
from drivetrain.errors import InputError


def is_loaded_model(value: object) -> bool:
    """Whether it is a torch module, and so no name of a model. Nothing is imported."""
    return is_instance(value, "torch.nn", "Module")


def is_loaded_tokenizer(value: object) -> bool:
    """Whether it is one of transformers' tokenizers. Nothing is imported."""
    return is_instance(value, "transformers.tokenization_utils_base", "PreTrainedTokenizerBase")


def save_loaded_model(model: Any, tokenizer: Any, parent: Path) -> Path:
    """Writes a model and its tokenizer to a folder in `parent` that is named by their digest, unless it is there.

    Without a tokenizer, it takes any that is at the model's `name_or_path`. Neither object is changed.
    """
    import torch

    from drivetrain.storage import publish_once, writing

    model = _saveable(model)
    if not (tokenizer is None or is_loaded_tokenizer(tokenizer)):
        raise InputError(f"expected one of transformers' tokenizers, not a {type(tokenizer).__name__}")
    with writing(parent):
        parent.mkdir(parents=True, exist_ok=True)
        # Each caller has a folder of its own to fill, as all the ranks of a torchrun job come here at once.
        with tempfile.TemporaryDirectory(prefix=".", suffix=".partial", dir=parent) as scratch:
            described = Path(scratch, "model")
            model.config.save_pretrained(described)
            _save_tokenizer(model, tokenizer, described)

            digest = hashlib.sha256(repr(getattr(model, "generation_config", None)).encode())
            for file in sorted(filter(Path.is_file, described.rglob("*"))):
                digest.update(f"{file.relative_to(described)} {file.stat().st_size}".encode() + file.read_bytes())
            for name, tensor in model.state_dict().items():
                digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
                digest.update(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
            folder = parent / digest.hexdigest()[:16]

            if not folder.is_dir():
                _save_weights(model, described)
                with publish_once(folder) as partial:  # another process may be first, with the same content
                    described.rename(partial)
    return folder


def _saveable(model: Any) -> Any:
    """A shallow copy with configs of its own, since saving edits those. It refuses all but plain, whole weights."""
    import torch
    from transformers import PreTrainedModel

    model = getattr(model, "_orig_mod", model)  # under torch.compile
    kind = type(model).__name__
    if is_loaded_model(model) and any(type(module).__module__.startswith("peft.") for module in model.modules()):
        raise InputError(
            f"this {kind} has PEFT's adapters; give model.merge_and_unload(), or the folder that its save_pretrained "
            "writes. lora.rank trains new adapters"
        )
    if not isinstance(model, PreTrainedModel):
        raise InputError(f"a loaded model must be one of transformers' own, not a {kind}")
    if getattr(model.config, "quantization_config", None):
        raise InputError(f"this {kind} is quantised; load it without a quantization_config, or give its name")
    for name, tensor in model.state_dict().items():
        if tensor.is_meta:
            raise InputError(f"{name} of this {kind} is offloaded or on the meta device; give the model's name instead")
        if type(tensor) is not torch.Tensor:
            raise InputError(f"{name} of this {kind} is quantised or sharded ({type(tensor).__name__}); give it whole")

    clone = copy.copy(model)
    clone.should_save_on_this_rank = lambda is_main_process: True  # in a process group, only rank 0 would write
    clone.config = copy.deepcopy(model.config)
    clone.config.architectures, clone.config.dtype = [kind], model.dtype
    if hasattr(model, "generation_config"):
        clone.generation_config = copy.deepcopy(model.generation_config)
    return clone


def _save_weights(model: Any, folder: Path) -> None:
    """`save_pretrained`, without its progress bar, and without its refusal of unused sampling settings."""
    from safetensors import SafetensorError
    from transformers.utils import logging

    generation, had_bar = getattr(model, "generation_config", None), logging.is_progress_bar_enabled()
    if generation is not None:
        model.generation_config = type(generation)()
    logging.disable_progress_bar()
    try:
        model.save_pretrained(folder)
    except SafetensorError as error:  # as on a full disk
        raise OSError(str(error)) from error
    finally:
        if had_bar:
            logging.enable_progress_bar()
    if generation is not None:
        generation.to_json_file(folder / "generation_config.json")


def _save_tokenizer(model: Any, tokenizer: Any, folder: Path) -> None:
    """The given one, or else the files of any that the model was loaded with; and those of any processor."""
    from drivetrain.checkpoints.locate import local_folder
    from drivetrain.checkpoints.tokenizer_files import FILES, copy_files
    from drivetrain.data.images import processor
    from drivetrain.data.readers import hub

    name, commit = str(model.name_or_path or ""), getattr(model.config, "_commit_hash", None)
    if tokenizer is not None:
        tokenizer = copy.deepcopy(tokenizer)
        if tokenizer.is_fast:  # it remembers those of its last call, and would save them
            tokenizer.backend_tokenizer.no_padding()
            tokenizer.backend_tokenizer.no_truncation()
        tokenizer.save_pretrained(folder)
    elif name:
        with suppress(InputError):  # a recipe that needs a tokenizer says so
            original = local_folder(name) or hub.download(name, FILES, revision=commit)
            copy_files(original, folder)
    if name and hasattr(model.config, "vision_config"):
        with suppress(InputError):  # a row with an image says that there is no processor
            original = local_folder(name) or hub.download(name, processor.FILES, revision=commit)
            for file in (file for file in processor.FILES if (original / file).is_file()):
                shutil.copyfile(original / file, folder / file)
