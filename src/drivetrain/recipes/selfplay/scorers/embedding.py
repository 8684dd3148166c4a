"""The cosine between the sentence embeddings of a translation and its reference.

It reads the folders of sentence-transformers without that package, which imports whatever names in `torch` or in itself
a folder gives, and goes on with random weights or default modules where a folder lacks some.
"""

import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from drivetrain.checkpoints.locate import folder_with
from drivetrain.errors import InputError, blame
from drivetrain.recipes.selfplay.scorers import encoder, stored
from drivetrain.recipes.selfplay.scorers.metric import Triple
from drivetrain.recipes.selfplay.scorers.stored import choice, reading
from drivetrain.storage import read_json

_ACTIVATIONS = {f"{k.__module__}.{k.__name__}": k for k in (nn.Tanh, nn.Identity, nn.ReLU, nn.GELU, nn.Sigmoid)}
_GENERAL = "config_sentence_transformers.json"
_POOLING_FLAGS = {"pooling_mode_mean_tokens": "mean", "pooling_mode_cls_token": "cls"}


class EmbeddingMetric:
    """A sentence-transformers model as a metric: a Transformer, its Pooling, then any Dense and Normalize modules."""

    def __init__(self, name: str, device: torch.device, dtype: torch.dtype) -> None:
        with blame(name):
            files = ["config*.json", "[0-9]*/config.json", "sentence_bert_config.json", "modules.json"]
            folder = folder_with(name, files + encoder.TOKENIZER_FILES)
            (_, body), (_, pooling), *rest = _modules(folder)
            self.pooling = _pooling(folder / pooling / "config.json")
            self.model = _transformer(name, folder, body, dtype).to(device)
            self.tokenizer, self.max_length, self.lower_case = _tokenizer(folder / body, self.model)
            general = stored.optional_json(folder / _GENERAL)
            choice("truncate_dim", general.get("truncate_dim"), [None])
            self.prompt = _prompt(general, folder / pooling)
            self.head = _head(name, folder, rest, self.model.config.hidden_size).to(device)
        self._vectors: dict[str, np.ndarray] = {}

    def __call__(self, triples: list[Triple]) -> list[float]:
        vectors, texts = self._vectors, (text for each in triples for text in (each.translation, each.reference))
        if new := [text for text in dict.fromkeys(texts) if text not in vectors]:
            inputs = [(self.prompt + text).lower() if self.lower_case else self.prompt + text for text in new]
            rows = encoder.token_ids(self.tokenizer, inputs, self.max_length)
            vectors.update(zip(new, encoder.in_batches(self._embed, rows, self.model).cpu().numpy(), strict=True))
        # A text's cosine with itself would be 1 only to within rounding, which would break ties.
        return [1.0 if text == other else float(vectors[text] @ vectors[other]) for _, text, other, _ in triples]

    def forget(self) -> None:
        """Frees the vectors, which are otherwise kept for every text seen."""
        self._vectors.clear()

    def _embed(self, ids: Tensor, mask: Tensor) -> Tensor:
        """A batch's sentence embeddings, of unit length."""
        states = self.model(ids, attention_mask=mask.long()).last_hidden_state
        pooled = states[:, 0].float() if self.pooling == "cls" else encoder.mean_of_tokens(states, mask)
        return nn.functional.normalize(self.head(pooled))


class _Normalize(nn.Module):
    """The Normalize module of sentence-transformers."""

    def forward(self, vectors: Tensor) -> Tensor:
        return nn.functional.normalize(vectors)


def _modules(folder: Path) -> list[tuple[str, str]]:
    """Each module's class and subfolder."""
    path = folder / "modules.json"
    if not path.exists():
        raise InputError("it has no modules.json, so it is not a sentence-transformers model")
    with reading(path):
        listed = [(module["type"], Path(module["path"])) for module in json.loads(path.read_bytes())]
        # The classes have moved between subpackages.
        kinds = [kind.rpartition(".")[2] if kind.startswith("sentence_transformers.") else kind for kind, _ in listed]
    if kinds[:2] != ["Transformer", "Pooling"] or not set(kinds[2:]) <= {"Dense", "Normalize"}:
        raise InputError(f"its modules are {', '.join(kinds)}; supported: Transformer, Pooling, then Dense, Normalize")
    return [(kind, part.as_posix()) for kind, (_, part) in zip(kinds, listed, strict=True)]


def _pooling(path: Path) -> str:
    """The pooling mode, `mean` or `cls`, from either form of its settings."""
    settings = read_json(path)
    flags = [_POOLING_FLAGS.get(key, key) for key, on in settings.items() if key.startswith("pooling_mode_") and on]
    return choice("pooling_mode", settings.get("pooling_mode") or " with ".join(flags) or "mean", ("mean", "cls"))


def _transformer(name: str, folder: Path, part: str, dtype: torch.dtype) -> Any:
    """The encoder, built only from transformers' own classes."""
    from transformers import CONFIG_MAPPING, MODEL_MAPPING

    path = folder / part / "config.json"
    settings = read_json(path)
    with reading(path):
        if "auto_map" in settings or settings["model_type"] not in CONFIG_MAPPING:
            raise InputError(f"its model type {settings['model_type']} needs code that is not in transformers")
        config = CONFIG_MAPPING[settings["model_type"]].from_dict(settings)
        if config.is_encoder_decoder:
            raise InputError(f"its model type {config.model_type} is an encoder-decoder, which is not supported")
        config.use_cache, kind = False, MODEL_MAPPING[type(config)]
    return encoder.build(kind, config, stored.read_weights(name, folder, part), dtype, unused="pooler")


def _tokenizer(folder: Path, model: Any) -> tuple[Any, int, bool]:
    """The tokenizer, the most tokens that a text may have, and whether to put it in lower case."""
    tokenizer = encoder.read_tokenizer(folder, model.config)
    path = folder / "sentence_bert_config.json"
    settings = stored.optional_json(path)
    choice("transformer_task", settings.get("transformer_task", "feature-extraction"), ["feature-extraction"])
    for key in settings:
        if key.endswith(("_args", "_kwargs")):  # they would change how transformers loads or tokenizes
            choice(key, settings[key] or None, [None])
    # RoBERTa's positions start after its padding id.
    skipped = getattr(getattr(model, "embeddings", None), "padding_idx", None)
    positions = getattr(model.config, "max_position_embeddings", 2**30) - (0 if skipped is None else skipped + 1)
    with reading(path):
        longest = min(int(settings.get("max_seq_length") or tokenizer.model_max_length), positions)
    return tokenizer, longest, bool(settings.get("do_lower_case"))


def _prompt(settings: dict[str, Any], pooling: Path) -> str:
    """The default prompt, which the model puts before every text."""
    with reading(_GENERAL):
        prompt = str(settings["prompts"][name] or "") if (name := settings.get("default_prompt_name")) else ""
    if prompt:
        choice("include_prompt", read_json(pooling / "config.json").get("include_prompt", True), [True])
    return prompt


def _head(name: str, folder: Path, modules: list[tuple[str, str]], width: int) -> nn.Sequential:
    """The modules after the pooling. They stay in fp32, as they are a small part of the work."""
    head = nn.Sequential()
    for kind, part in modules:
        if kind == "Normalize":
            head.append(_Normalize())
            continue
        path = folder / part / "config.json"
        settings, weights = read_json(path), stored.read_weights(name, folder, part)
        with reading(path), blame(part):
            for key in ("module_input_name", "module_output_name"):
                choice(key, settings.get(key) or "sentence_embedding", ["sentence_embedding"])
            activation = settings.get("activation_function", "torch.nn.modules.activation.Tanh")
            inputs, width = width, settings["out_features"]
            head.append(stored.take_linear(weights, "linear", inputs, width, settings.get("bias", True)))
            head.append(_ACTIVATIONS[choice("activation_function", activation, list(_ACTIVATIONS))]())
            stored.refuse_unexpected(weights)
    return head
