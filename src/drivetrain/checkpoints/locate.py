"""The files that a model's, tokenizer's or chat template's name stands for."""

import os
from pathlib import Path

from drivetrain.checkpoints import quantized_base, tokenizer_files
from drivetrain.checkpoints.peft.names import ADAPTER_CONFIG
from drivetrain.checkpoints.peft.reading import read_settings
from drivetrain.checkpoints.peft.rope import ADAPTER_ROPE
from drivetrain.checkpoints.run_record import is_run, run_result, saved_checkpoints
from drivetrain.config.model import PRESET, ModelConfig
from drivetrain.config.text import read_text
from drivetrain.data.chat.tokenizer import Tokenizer, borrow_template, load_tokenizer
from drivetrain.data.images import processor
from drivetrain.data.readers import hub
from drivetrain.errors import InputError, blame
from drivetrain.storage import read_json

_SMALL_FILES = ["config.json", "generation_config.json", *tokenizer_files.FILES, ADAPTER_CONFIG, ADAPTER_ROPE]
_SMALL_FILES += [quantized_base.FILE, *processor.FILES]
WEIGHT_FILES = ["model*.safetensors", "model.safetensors.index.json"]
_PRESETS = Path(__file__).parents[1] / "presets"


def model_folder(settings: ModelConfig) -> Path:
    """The folder of `model.source`. Of a hub model, only the small files are downloaded yet."""
    name = settings.source
    if name.startswith(PRESET):
        presets = {PRESET + folder.name: folder for folder in sorted(_PRESETS.iterdir())}
        if name.lower() not in presets:
            raise InputError(f"there is no {name}; the presets are {', '.join(presets)}")
        return presets[name.lower()]
    return folder_with(name, _SMALL_FILES, settings.revision)


def base_of(settings: ModelConfig, folder: Path) -> tuple[ModelConfig, Path]:
    """The settings and folder of an adapter's base, or those of any other model itself."""
    if not (folder / ADAPTER_CONFIG).exists():
        return settings, folder
    with blame(f"the adapter {settings.source}"):
        recorded = read_settings(folder)
        if (folder / "config.json").exists() and any(any(folder.glob(pattern)) for pattern in WEIGHT_FILES):
            return settings, folder
        name, revision = recorded.get("base_model_name_or_path"), recorded.get("revision") or None
        if not (name and isinstance(name, str) and isinstance(revision, str | None)):
            raise InputError(f"{ADAPTER_CONFIG} names no model under base_model_name_or_path")
        with blame(f"base_model_name_or_path in {ADAPTER_CONFIG}"):
            base = ModelConfig(source=name, revision=revision)
            base_folder = model_folder(base)
            if (base_folder / ADAPTER_CONFIG).exists():
                raise InputError(f"{name} is an adapter too")
    return base, base_folder


def adapter_beside(model: Path) -> Path:
    """The folder for the adapter of an exported model."""
    return model.with_name("adapter" if model.name == "model" else f"{model.name}-adapter")


def with_files(name: str, folder: Path, patterns: list[str]) -> Path:
    """The folder, once a hub model's large files are in it."""
    return folder if Path(name).expanduser().exists() else hub.download(name, patterns, revision=folder.name)


def folder_with(name: str, patterns: list[str], revision: str | None = None) -> Path:
    """A local model's folder, or the cached one with those files of a hub model."""
    return local_folder(name) or hub.download(name, patterns, revision=hub.model_commit(name, revision))


def local_folder(name: str) -> Path | None:
    """The folder of a local model or finished run, or None for a name to look for on the hub."""
    path = Path(name).expanduser()
    if not os.path.exists(path):  # noqa: PTH110 - unlike Path.exists, it accepts names that are too long
        if not hub.could_be_hub_id(name):
            raise InputError(f"the model folder {name} does not exist")
        return None
    if not path.is_dir():
        raise InputError(f"{name} is a file; name the model's folder")
    if is_run(path):
        if not (result := run_result(path, read_json(path / "config.json"))):
            saved = "".join(f"; its last checkpoint is {each}" for each in list(saved_checkpoints(path).values())[-1:])
            raise InputError(f"the run in {name} is not finished, so it has no model yet{saved}")
        return result
    return path


def named_tokenizer(name: str) -> Tokenizer:
    return load_tokenizer(tokenizer_path(name), name)


def tokenizer_path(name: str) -> Path:
    """The file or folder of a named tokenizer, downloaded if it is on the hub."""
    path = Path(name).expanduser()
    if os.path.isfile(path):  # noqa: PTH113
        return path.parent if path.name in ("tokenizer.json", "tokenizer_config.json") else path
    if not os.path.exists(path) and (path.suffix in (".model", ".json") or not hub.could_be_hub_id(name)):  # noqa: PTH110
        raise InputError(f"the tokenizer {name} does not exist")
    return local_folder(name) or hub.download(name, _SMALL_FILES)


def use_template(tokenizer: Tokenizer, template: str) -> None:
    """Gives a tokenizer another chat template.

    `template` is Jinja text, a file of it, or the name of a model that has one.
    """
    path = Path(template).expanduser()
    if "{{" in template or "{%" in template:
        tokenizer.chat_template = template
    elif os.path.isfile(path) or path.suffix.lower() in (".jinja", ".j2"):  # noqa: PTH113
        tokenizer.chat_template = read_text(path, "the chat template")
    elif (donor := named_tokenizer(template)).chat_template:
        borrow_template(tokenizer, donor)
    else:
        raise InputError(f"{template} has no chat template to take")
