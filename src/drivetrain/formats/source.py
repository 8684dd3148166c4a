"""A model as the user named it: its config and tokenizer at once, and its weights only when they are asked for."""

import copy
import os
from collections.abc import Callable
from datetime import datetime
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from drivetrain.config.sections import Model
from drivetrain.console import plural
from drivetrain.data import hub
from drivetrain.data.render import Renderer
from drivetrain.data.tokenizer import Tokenizer, borrow_template, has_tokenizer, load_tokenizer, use_chatml
from drivetrain.errors import InputError, blame
from drivetrain.formats.families import read_shape, standard_config
from drivetrain.formats.storage import read_json
from drivetrain.formats.weights import FolderWeights
from drivetrain.model.parts import EMBEDDING, HEAD, initial_value, parameter_count
from drivetrain.model.shape import Shape

_SMALL_FILES = [
    "config.json", "generation_config.json", "tokenizer*.json", "special_tokens_map.json", "added_tokens.json",
    "vocab.json", "merges.txt", "tokenizer.model", "*.jinja",
]  # fmt: skip
_WEIGHT_FILES = ["model*.safetensors", "model.safetensors.index.json"]


class Source:
    def __init__(self, settings: Model, seed: int = 0, now: datetime | None = None) -> None:
        """The seed is for random weights, and the time for templates that print the date."""
        self.settings, self.seed, self.name = settings, seed, settings.source
        self.folder = _model_folder(settings)
        self.config, self._stored_shape = _architecture(self.folder, settings)
        generation = self.folder / "generation_config.json"
        self.generation = read_json(generation) if generation.exists() else {}

        self.tokenizer = (
            _tokenizer(settings.tokenizer) if settings.tokenizer else load_tokenizer(self.folder, self.name)
        )
        if settings.tokenizer and not self._shares_ids():
            special = {key: getattr(self.tokenizer, key) for key in ("bos_token_id", "eos_token_id", "pad_token_id")}
            self.config, self.generation = self.config | special, self.generation | special
        known = len(self.tokenizer)
        if settings.chat_template == "chatml":
            use_chatml(self.tokenizer)
        elif settings.chat_template:
            _use_template(self.tokenizer, settings.chat_template)
        vocabulary = self.tokenizer.get_vocab() if settings.add_tokens else {}
        self.tokenizer.add_tokens([token for token in settings.add_tokens if token not in vocabulary])

        # New tokens take a padded vocabulary's spare rows before the matrices grow.
        self._known, self._new = min(known, self._stored_shape.vocab_size), len(self.tokenizer) - known
        if self._new or settings.init == "random":
            self.config["vocab_size"] = max(self.config["vocab_size"], len(self.tokenizer))
        self.shape = read_shape(self.config)
        self.renderer = Renderer(self.tokenizer, self.shape.vocab_size, settings.template_args, now)

    @property
    def family(self) -> str:
        return self.config["model_type"]

    @cached_property
    def stop_tokens(self) -> list[int]:
        """Those of the generation config, and those that training ends a reply with."""
        listed: Any = self.generation.get("eos_token_id", self.config.get("eos_token_id"))
        tokens = [*(listed if isinstance(listed, list) else [listed]), self.renderer.end_of_turn]
        return list(dict.fromkeys(token for token in tokens if token is not None))

    @cached_property
    def weights(self) -> FolderWeights | None:
        if self.settings.init == "random":
            return None
        local = Path(self.name).expanduser().exists()
        folder = self.folder if local else hub.download(self.name, _WEIGHT_FILES, revision=self.folder.name)
        with blame(self.name):
            return FolderWeights(folder, self.family, self._stored_shape)

    def reader(self) -> Callable[[str, tuple[int, ...]], Tensor]:
        """A function from a canonical tensor's name and size to its value as training starts."""
        if self.weights is None:
            return partial(initial_value, std=self.shape.init_std, seed=self.seed)
        return partial(self._read, self.weights)

    def _shares_ids(self) -> bool:
        """Whether the ids in the source's configs mean the same to the tokenizer that replaces its own."""
        if not has_tokenizer(self.folder):
            return self.settings.init == "pretrained"
        return load_tokenizer(self.folder, self.name).get_vocab().items() <= self.tokenizer.get_vocab().items()

    def _read(self, weights: FolderWeights, name: str, size: tuple[int, ...]) -> Tensor:
        tensor = weights.read(name)
        if not self._new or name not in (EMBEDDING, HEAD):
            return tensor
        grown = torch.empty(size)
        grown[: len(tensor)] = tensor
        grown[self._known : len(self.tokenizer)] = grown[: self._known].mean(0)
        return grown

    def counterpart(self, name: str | None, every_id: bool = False) -> "Source":
        """Another model that scores this one's token ids; with no name, this one."""
        if name is None:
            return self
        settings = self.settings
        # A folder without a tokenizer is taken to share this one's.
        tokenizer = None if has_tokenizer(_model_folder(Model(source=name))) else settings.tokenizer or str(self.folder)
        shared = settings.model_dump(include={"add_tokens", "chat_template"})
        other = Source(Model(source=name, tokenizer=tokenizer, **shared))
        fits = other.shape.vocab_size >= min(self.shape.vocab_size, len(self.tokenizer))
        if not fits or other.tokenizer.get_vocab() != self.tokenizer.get_vocab():
            raise InputError(f"{name} has another vocabulary than {self.name}, so it cannot score its tokens")
        if every_id and other.shape.vocab_size < self.shape.vocab_size:
            raise InputError(
                f"{name} has {other.shape.vocab_size:,} rows of vocabulary, and {self.name} can sample any of "
                f"{self.shape.vocab_size:,}, so it cannot score all replies"
            )
        return other

    def stand_in(self, shape: Shape) -> "Source":
        """A random model of another shape, with this one's tokenizer. It cannot be exported."""
        other = copy.copy(self)
        other.settings, other.shape, other.weights = self.settings.model_copy(update={"init": "random"}), shape, None
        return other

    def describe(self) -> str:
        weights = "random" if self.settings.init == "random" else "pretrained"
        size = f"{self.shape.layers} layers, {parameter_count(self.shape):,} {weights} parameters"
        added = f", {plural(self._new, 'token')} added" if self._new else ""
        return f"{self.family}, {size}{added}, stop tokens {self.stop_tokens}"

    def fingerprint(self) -> str:
        return f"random {self.seed}" if self.weights is None else self.weights.fingerprint()


def source_shape(settings: Model) -> Shape:
    """Quicker than a `Source`, because it loads no tokenizer. So the vocabulary lacks any added tokens."""
    return _architecture(_model_folder(settings), settings)[1]


def _architecture(folder: Path, settings: Model) -> tuple[dict[str, Any], Shape]:
    with blame(settings.source):
        config = standard_config(read_json(folder / "config.json"), settings)
        return config, read_shape(config)


def _model_folder(settings: Model) -> Path:
    name = settings.source
    return local_folder(name) or hub.download(name, _SMALL_FILES, revision=hub.model_commit(name, settings.revision))


def local_folder(name: str) -> Path | None:
    """None for a name to look for on the hub."""
    path = Path(name).expanduser()
    if not os.path.exists(path):  # noqa: PTH110 - unlike Path.exists, it accepts names that are too long
        if not hub.could_be_hub_id(name):
            raise InputError(f"the model folder {name} does not exist")
        return None
    if not path.is_dir():
        raise InputError(f"{name} is a file; name the model's folder")
    if (path / "config.json").exists() and "recipe" in read_json(path / "config.json"):
        if not (path / "model").is_dir():
            raise InputError(f"the run in {name} is not finished, so it has no model yet")
        return path / "model"
    return path


def _tokenizer(name: str) -> Tokenizer:
    return load_tokenizer(local_folder(name) or hub.download(name, _SMALL_FILES), name)


def _use_template(tokenizer: Tokenizer, template: str) -> None:
    path = Path(template).expanduser()
    if "{{" in template or "{%" in template:
        tokenizer.chat_template = template
    elif os.path.isfile(path) or path.suffix.lower() in (".jinja", ".j2"):  # noqa: PTH113
        try:
            tokenizer.chat_template = path.read_text("utf-8-sig")
        except (OSError, UnicodeDecodeError) as error:
            raise InputError(f"cannot read the chat template {path}: {error}") from None
    elif (donor := _tokenizer(template)).chat_template:
        borrow_template(tokenizer, donor)
    else:
        raise InputError(f"{template} has no chat template to take")
