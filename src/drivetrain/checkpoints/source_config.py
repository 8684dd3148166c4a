"""What is known of a model before any weight is read: where it is, its config and its tokenizer."""

import hashlib
import json
from abc import ABC, abstractmethod
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any, Self, cast

import torch

from drivetrain.checkpoints import locate, remote_code_tokenizer
from drivetrain.checkpoints.architecture import own_tokenizer, read_architecture
from drivetrain.checkpoints.megatron.checkpoint import MegatronCheckpoint
from drivetrain.checkpoints.peft.names import ADAPTER_CONFIG
from drivetrain.checkpoints.peft.reading import read_settings
from drivetrain.checkpoints.peft.rope import ADAPTER_ROPE
from drivetrain.checkpoints.quantized_base import recorded_scheme
from drivetrain.checkpoints.run_checkpoint import RunCheckpoint
from drivetrain.checkpoints.run_record import is_checkpoint
from drivetrain.config.model import PRESET, ModelConfig, RopeConfig
from drivetrain.config.vision import VisionConfig
from drivetrain.data.chat.render import Renderer
from drivetrain.data.chat.tokenizer import (
    Tokenizer,
    has_tokenizer,
    load_tokenizer,
    pin_end_token,
    use_chatml,
    use_distinct_pad,
)
from drivetrain.data.images.loader import ImageLoader
from drivetrain.data.images.processor import ImageProcessor, has_processor
from drivetrain.errors import InputError, blame
from drivetrain.kernels.quantization import require
from drivetrain.model.classifier import as_classifier, label_count
from drivetrain.model.families.qwen2_moe import UNGATED_KEY
from drivetrain.model.image_encoder import FeatureCache
from drivetrain.model.implementation import read_spec, standard_config
from drivetrain.model.spec import ModelSpec, Quantization
from drivetrain.model.transformers_backbone import build
from drivetrain.storage import checksum, read_json

UNTRAINED = "untrained_token_ids"  # in the config of a model to which `convert` has given tokens or a template


class SourceConfig(ABC):
    """A `ModelSource` without its weights: its folders, and its config and tokenizer as the settings change them."""

    def __init__(
        self, settings: ModelConfig, seed: int = 0, now: datetime | None = None, vision: VisionConfig | None = None
    ) -> None:
        """The seed is for random weights, and the time for templates that print the date."""
        self.settings, self.seed, self.name, self._now = settings, seed, settings.source, now
        self.vision, self.implementation = vision or VisionConfig(), settings.implementation
        self.image_features = FeatureCache()
        """Those of its tower as it is stored, for all the engines that have it so."""
        self.device = torch.device("cpu")
        """Where its matrices are quantised."""
        self._own_folder = locate.model_folder(settings)
        beside = locate.adapter_beside(self._own_folder.absolute())
        self._skips_merged = (
            bool(settings.quantize) and settings.init == "pretrained" and (beside / ADAPTER_CONFIG).exists()
        )
        if self._skips_merged:  # quantising a merged model would round away most of what its adapter has learned
            self._own_folder = beside
        self.saved = RunCheckpoint(self._own_folder) if is_checkpoint(self._own_folder) else None
        self.origin = cast(Self | None, self._started_from(self.saved) if self.saved else None)
        """For a run's checkpoint, the model that the run started from."""
        self.end_token: int | None = None
        """The token that training ends its texts with, if it is to be the export's EOS token."""
        if self.origin:
            self._follow(self.origin)
        else:
            self.base, self.folder = locate.base_of(settings, self._own_folder)
            """The model that holds the config and the weights. It is this one, unless this is an adapter."""
            with self._blaming_base():
                found = read_architecture(self.folder, settings, self.base.source, self._own_folder, self.vision)
            self.processor_folder: Path = self._own_folder if has_processor(self._own_folder) else self.folder
            self.megatron, self.config, self._stored_spec = found
            inside = [self.megatron.folder / "tokenizer"] if self.megatron else []
            paths = (folder / "generation_config.json" for folder in (self._own_folder, self.folder, *inside))
            self.generation = next((read_json(path) for path in paths if path.exists()), {})
            self.own_tokenizer_path, self._merges = own_tokenizer(self._own_folder, self.folder, self.megatron)
        self._choose_head()
        self.has_tokenizer = bool(settings.tokenizer) or has_tokenizer(self.own_tokenizer_path)
        self.remote_code_tokenizer: Path | None = None
        """The folder of a Megatron checkpoint's tokenizer that has its own code. It is copied, and never loaded."""
        self.known_tokens = self.added_tokens = 0
        """How many tokens the stored model has rows for, and how many the settings add after those."""
        self.own_template, self._pinned_end, self._has_processor_template = "", False, False
        self.listed_untrained = self.config.pop(UNTRAINED, None) or []
        if not (isinstance(self.listed_untrained, list) and all(type(token) is int for token in self.listed_untrained)):
            raise InputError(f"{self.name}: {UNTRAINED} in config.json must be a list of ids")
        needed = not settings.pretrains or settings.chat_template or settings.add_tokens
        if self.origin:
            self.remote_code_tokenizer = self.origin.remote_code_tokenizer
            self.has_tokenizer = self.origin.has_tokenizer
        elif (
            self.megatron
            and not self.megatron.is_ours
            and (self.has_tokenizer or remote_code_tokenizer.has_own_code(self.own_tokenizer_path))
        ):
            self._trim_vocabulary(self.megatron, bool(needed))
        if self.has_tokenizer or needed:
            self._fit_tokenizer()
        self.spec: ModelSpec = self.spec_of(self.config)
        self.quantize = settings.quantize or recorded_scheme(self._own_folder)
        """The `model.quantize` that the settings give, or that its adapter was trained with."""
        inherited = self._stored_spec.quantize if not self.saved or self.saved.lora else None
        if self.origin and inherited:
            self.quantize = self.quantize or self.origin.quantize
        if scheme := self.quantize or (inherited and inherited.scheme):
            require("bitsandbytes", "model.quantize" if settings.quantize else self.name)
            self.spec = replace(self.spec, quantize=Quantization(scheme))
        self.set_dropout(settings.dropout, settings.attention_dropout)
        if self.spec.transformers:  # the gate is then trained as any other
            self.config.pop(UNGATED_KEY, None)
        if self.vision.frozen != self.vision and not self.spec.vision:
            raise InputError(f"vision.train has no effect: {self.name} has no vision tower with a processor")

    @abstractmethod
    def _started_from(self, saved: RunCheckpoint) -> Self:
        """The model that a checkpoint's run started from, with the architecture and tokenizer that the run gave it."""

    def _choose_head(self) -> None:
        """Makes the config a classifier's if one is wanted, and refuses a classifier where a language model is."""
        is_adapter = self.base is not self.settings and not self.origin
        has_score = is_adapter and read_settings(self._own_folder).get("task_type") == "SEQ_CLS"
        if self.settings.head == "lm" and (has_score or label_count(self.config)):
            raise InputError(f"{self.name} is a sequence classifier, which predicts no text; reward.model takes one")
        if self.settings.head == "score" or (has_score and not label_count(self.config)):
            with blame(self.name):
                self.config = as_classifier(self.config)

    def spec_of(self, config: dict[str, Any]) -> ModelSpec:
        """The spec of its config, or of one that is made from that."""
        return read_spec(config, self.implementation, self.vision if has_processor(self.processor_folder) else None)

    @property
    def text_config(self) -> dict[str, Any]:
        """The language model's part of the config, which is all of it unless there is a tower."""
        return build.text_config(self.config)

    def special_ids(self, key: str) -> Any:
        """The config's value for a key such as `eos_token_id`, at whichever level it has one."""
        return self.text_config.get(key) if self.config.get(key) is None else self.config[key]

    def _follow(self, origin: Self) -> None:
        """For a run's checkpoint, takes the config and tokenizer from the model that the run started from."""
        assert self.saved
        if self.settings.tokenizer:
            raise InputError("a run's checkpoint keeps the run's own tokenizer")
        self.base, self.folder = (origin.base, origin.folder) if self.saved.lora else (self.settings, self._own_folder)
        self.config, self._stored_spec = standard_config(origin.config, self.settings), origin.spec
        if self.implementation != "auto" and (self.implementation == "native") == bool(origin.spec.transformers):
            raise InputError(
                "a run's checkpoint keeps the run's own model.implementation; `drivetrain convert` it first"
            )
        self.implementation, self.processor_folder = origin.implementation, origin.processor_folder
        if not self.vision.max_pixels:
            self.vision = self.vision.model_copy(update={"max_pixels": origin.vision.max_pixels})
        self.megatron, self._merges = None, None
        self.own_tokenizer_path, self.end_token = origin.tokenizer_files, origin.end_token
        self.generation = origin.generation | {"eos_token_id": origin.stop_tokens}

    def _blaming_base(self) -> AbstractContextManager[None]:
        return blame(f"the base of the adapter {self.name}") if self.base is not self.settings else nullcontext()

    @cached_property
    def tokenizer(self) -> Tokenizer:
        if self.origin:
            return self.origin.tokenizer
        name, own = self.settings.tokenizer, self.own_tokenizer_path
        return locate.named_tokenizer(name) if name else load_tokenizer(own, self.name, self._merges)

    @property
    def tokenizer_files(self) -> Path:
        return locate.tokenizer_path(self.settings.tokenizer) if self.settings.tokenizer else self.own_tokenizer_path

    @property
    def has_own_rope(self) -> bool:
        """Whether it is an adapter whose rope is not its base's."""
        run_changed_it = self.saved is not None and self.saved.config.model.rope != RopeConfig()
        return run_changed_it or (self._own_folder / ADAPTER_ROPE).exists()

    @property
    def has_new_template(self) -> bool:
        changed = self.settings.chat_template or self._pinned_end or self._has_processor_template
        return bool(changed or (self.origin and self.origin.has_new_template))

    def _trim_vocabulary(self, megatron: MegatronCheckpoint, loaded: bool) -> None:
        """Takes a Megatron checkpoint's vocabulary size and special ids from its tokenizer.

        Megatron pads the embedding with rows that are not zero, and does not record the special ids.
        """
        name = self.settings.tokenizer
        if not loaded and remote_code_tokenizer.has_own_code(path := self.tokenizer_files):
            self.remote_code_tokenizer = locate.with_files(name or str(path), path, remote_code_tokenizer.FILES)
            self.has_tokenizer = False
        remote = self.remote_code_tokenizer
        tokenizer = remote_code_tokenizer.plain_part(remote) if remote else self.tokenizer
        if tokenizer is None:
            return
        size = max(tokenizer.get_vocab().values()) + 1
        if self.settings.init == "pretrained":
            megatron.check_vocabulary(size, f"the tokenizer {name or self.own_tokenizer_path}", self.name)
        self.config |= {"vocab_size": size} | {key: getattr(tokenizer, key) for key in ("bos_token_id", "eos_token_id")}
        self._stored_spec = replace(self._stored_spec, vocab_size=size)

    @cached_property
    def renderer(self) -> Renderer:
        return Renderer(self.tokenizer, self.spec.vocab_size, self.settings.template_args, self._now, self.processor)

    @cached_property
    def processor(self) -> ImageProcessor | None:
        """What prepares its images, if it takes any."""
        if not (tower := self.spec.vision):
            return None
        folder = self.processor_folder
        return ImageProcessor(folder, self.family, self.tokenizer, tower.placeholder, tower.mrope, self.vision)

    @cached_property
    def image_loader(self) -> ImageLoader:
        assert self.processor
        return ImageLoader(self.processor, torch.get_num_threads())

    def _fit_tokenizer(self) -> None:
        """Gives the tokenizer its template and added tokens, and the config their ids and number."""
        settings, known, text = self.settings, len(self.tokenizer), self.text_config
        is_preset = self.name.startswith(PRESET)
        if settings.tokenizer and not self.megatron and not self._shares_ids():
            # A padding id would keep its row of the embedding from learning, and it often ends documents too.
            special = {"pad_token_id": None if settings.pretrains else self.tokenizer.pad_token_id}
            special |= {key: getattr(self.tokenizer, key) for key in ("bos_token_id", "eos_token_id")}
            self.text_config.update(special)
            self.config |= {key: value for key, value in special.items() if key in self.config}
            self.generation = self.generation | special
        legacy = self.tokenizer_files / "chat_template.json"  # a processor's, which the tokenizer does not read
        if self._stored_spec.vision and not self.origin and legacy.is_file():
            self.tokenizer.chat_template = read_json(legacy).get("chat_template") or self.tokenizer.chat_template
            self._has_processor_template = True
        self.own_template = str(self.tokenizer.chat_template or "")
        if self.base is not settings:  # an adapter brings the rows of its own added tokens
            text["vocab_size"] = max(text["vocab_size"], known)
        if settings.chat_template == "chatml":
            use_chatml(self.tokenizer)
        elif settings.chat_template:
            locate.use_template(self.tokenizer, settings.chat_template)
        vocabulary = self.tokenizer.get_vocab() if settings.add_tokens else {}
        self.tokenizer.add_tokens([token for token in settings.add_tokens if token not in vocabulary])
        if settings.head == "score":
            text["pad_token_id"] = use_distinct_pad(self.tokenizer)

        # New tokens take a padded vocabulary's spare rows before the matrices grow.
        self.known_tokens, self.added_tokens = min(known, text["vocab_size"]), len(self.tokenizer) - known
        if self.added_tokens or settings.init == "random":
            rows = 0 if is_preset and not settings.shape.vocab_size else text["vocab_size"]
            text["vocab_size"] = max(rows, len(self.tokenizer))

    @property
    def base_folder(self) -> Path:
        """The folder of the base weights. For a Megatron checkpoint, that is the iteration's."""
        if self.origin and self.base is not self.settings:
            return self.origin.base_folder
        return self.megatron.folder if self.megatron else self.folder

    @property
    def family(self) -> str:
        return self.config["model_type"]

    @cached_property
    def stop_tokens(self) -> list[int]:
        """The ids that end a reply: the generation config's, and those that training ends one with."""
        listed: Any = self.generation.get("eos_token_id", self.special_ids("eos_token_id"))
        tokens = listed if isinstance(listed, list) else [listed]
        tokens = [*tokens, self.renderer.end_of_turn] if self.has_tokenizer else tokens
        return list(dict.fromkeys(token for token in tokens if token is not None))

    def trained_up_to(self, length: int) -> None:
        """Raises the exported context length to the training length, unless the user has set it.

        A transformers model keeps its own, on which its rope may depend. Without rope, it takes no more.
        """
        if length > (context := self.spec.context_length) and not self.spec.rope:
            raise InputError(
                f"an example has {length:,} tokens, but {self.name} has {context:,} positions; lower data.max_length"
            )
        if length > context and not (self.settings.context_length or self.spec.transformers):
            self.text_config["max_position_embeddings"] = length

    def set_dropout(self, rate: float, attention_rate: float) -> None:
        if (rate or attention_rate) and self.spec.transformers:
            raise InputError(f"dropout works only with our decoder, and here {self.spec.transformers.reason}")
        self.spec = replace(self.spec, dropout=rate, attention_dropout=attention_rate)

    def untie(self) -> None:
        self.config["tie_word_embeddings"] = self.text_config["tie_word_embeddings"] = False
        self.spec = replace(self.spec, tied_embeddings=False)

    def train_tokens(self, ids: list[int]) -> None:
        """Has LoRA train these tokens' rows of the embedding and head too."""
        self.spec = replace(self.spec, trained_ids=tuple(ids))

    def _shares_ids(self) -> bool:
        """Whether the ids in the source's configs mean the same to the tokenizer that replaces its own."""
        if not has_tokenizer(self.own_tokenizer_path):
            return self.settings.init == "pretrained"
        own = load_tokenizer(self.own_tokenizer_path, self.name)
        return own.get_vocab().items() <= self.tokenizer.get_vocab().items()

    def end_with(self, token: int) -> None:
        """Makes the token that training ends its texts with the export's EOS token."""
        self.end_token = token
        self.stop_tokens = self.stop_tokens if token in self.stop_tokens else [token, *self.stop_tokens]
        if self.has_tokenizer and token != self.tokenizer.eos_token_id and not self._pinned_end:
            self._pinned_end = pin_end_token(self.tokenizer)

    def add_stop_tokens(self, tokens: set[int]) -> None:
        """Adds tokens that end some of the training replies, such as tool calls."""
        self.stop_tokens = [*self.stop_tokens, *sorted(tokens - set(self.stop_tokens))]

    def add_mtp_layers(self, depth: int) -> None:
        """Adds new layers for multi-token prediction. They are trained and saved, but not exported."""
        if depth and self.spec.config:
            raise InputError(
                f"mtp.depth works only with our decoder alone, and transformers builds {self.name} or its tower"
            )
        self.spec = replace(self.spec, mtp_depth=depth)

    def config_fingerprint(self) -> str:
        if self.origin:
            return self.origin.config_fingerprint()
        if self.megatron:
            return hashlib.sha256(json.dumps(self.megatron.config, sort_keys=True).encode()).hexdigest()
        return checksum(self.folder / "config.json")
