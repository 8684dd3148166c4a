"""The model card of an export: its `README.md`, with the hub's metadata, the base, method, data and settings."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

from huggingface_hub import ModelCardData

from drivetrain.checkpoints.public_names import HIDDEN, hub_id, public_function, public_name, public_word
from drivetrain.checkpoints.run_record import is_free_key
from drivetrain.checkpoints.source import ModelSource
from drivetrain.config.loading import keys
from drivetrain.config.recipe import RecipeConfig, SupervisedRecipeConfig
from drivetrain.console import plural

CARD = "README.md"

_ALWAYS_LISTED = ("train.batch_size", "train.seed", "optim.name", "optim.lr", "optim.schedule", "preference.beta")
_DATA = {
    "data.train": "Training data",
    "data.blend": "Data blend",
    "cold.data": "Cold start data",
    "data.valid": "Validation data",
    "data.test": "Test data",
}
_NOT_LISTED = (*_DATA, "model.source", "data.cache", "distill.cache")

# A key's text is shown only if it is one of the key's fixed choices, or if the key is here. So a new key cannot leak.
_MODELS = ("model.tokenizer", "model.chat_template", "reference.source", "distill.teacher", "reward.model")
_FUNCTIONS = ("reward.function", "online.tools", "online.environment")
_WORDS = (
    "model.revision", "model.shape.model_type", "data.split", "data.encoding", "data.hub_subset", "data.hub_split",
    "lora.targets", "reward.label", "translation.languages", "translation.directions", "cold.directions",
)  # fmt: skip


@dataclass(frozen=True)
class Training:
    """How a model was trained, for its card."""

    config: RecipeConfig
    recipe: str | None
    """The recipe's name, or None for a model that was trained call by call."""
    steps: int


def write_card(folder: Path, source: ModelSource, training: Training | None, is_adapter: bool = False) -> None:
    """Writes the card of the model in `folder`, or of an adapter for the base of `source`."""
    base = _base(source, training, is_adapter)
    lines = [_origin(source, training, base, is_adapter)]
    if training:
        lines += [*_quantization(source, is_adapter), "", *_method(training), *_data(training.config)]
        lines += ["", "## Settings", "", "The others had Drivetrain's defaults.", ""]
        lines += ["```toml", *_settings(training), "```"]
    metadata = _metadata(source, training, base, is_adapter)
    (folder / CARD).write_text("\n".join(["---", metadata.to_yaml(), "---", "", *lines, ""]), "utf-8")


def _base(source: ModelSource, training: Training | None, is_adapter: bool) -> str:
    """The name of the model that an adapter belongs on, or that a model started from."""
    if is_adapter or hub_id(source.base.source, "model"):
        return source.base.source
    return training.config.model.source if training else source.name


def _is_random(source: ModelSource, training: Training | None) -> bool:
    return (training.config.model if training else source.settings).init == "random"


def _metadata(source: ModelSource, training: Training | None, base: str, is_adapter: bool) -> ModelCardData:
    base_id = None if _is_random(source, training) else hub_id(base, "model")
    relation = "adapter" if is_adapter else "finetune" if training or source.adapters else None
    task = "image-text-to-text" if source.spec.vision else "text-generation"
    tags, datasets = ["drivetrain"], []
    if training:
        tags += [training.recipe] if training.recipe and training.recipe.isidentifier() else []
        tags += ["lora"] if training.config.lora.rank else []
        values = training.config.model_dump(mode="json")
        names = [entry["path"] for key in ("data.train", "cold.data") for entry in _sources(values, key)]
        datasets = [name for name in dict.fromkeys(names) if hub_id(name, "dataset")]
    return ModelCardData(
        base_model=base_id,
        base_model_relation=relation if base_id else None,
        datasets=datasets or None,
        library_name="peft" if is_adapter else "transformers",
        pipeline_tag="text-classification" if source.spec.num_labels else task,
        tags=tags,
    )


def _origin(source: ModelSource, training: Training | None, base: str, is_adapter: bool) -> str:
    """The card's first sentence: what this is, and what it came from."""
    name = _code(public_name(base))
    if _is_random(source, training) and not is_adapter:
        made = "trained with Drivetrain from random weights" if training else "with random weights"
        return f"A model in the shape of {name}, {made}."
    name = name if hub_id(base, "model") else f"the local model {name}"
    if is_adapter:
        return f"A LoRA adapter for {name}, trained with Drivetrain."
    if training:
        return f"A fine-tune of {name}, trained with Drivetrain."
    if source.adapters and base != source.name:
        return f"The adapter {_code(public_name(source.name))}, merged into {name} by Drivetrain."
    return f"An export of {name}, written by Drivetrain."


def _quantization(source: ModelSource, is_adapter: bool) -> list[str]:
    if qat := source.spec.qat:
        return [f"Its layers were trained in {qat.scheme}, and are stored so, in compressed-tensors' format."]
    if not source.spec.quantize:
        return []
    kind = source.spec.quantize.scheme
    if is_adapter:
        return [f"It was trained on the quantised base, so it belongs on the base as bitsandbytes loads it in {kind}."]
    return [f"The base was held in {kind}, and these weights are the adapter merged into the dequantised base."]


def _method(training: Training) -> list[str]:
    config = training.config
    if not training.recipe:
        lines = ["- Recipe: none; it was trained call by call from Python, which chose the data, losses and rates"]
    else:
        lines = [f"- Recipe: {_code(public_word(training.recipe))}", f"- Loss: {_loss(config)}"]
    weights = f"LoRA of rank {config.lora.rank}" if config.lora.rank else "full training"
    return [*lines, f"- Method: {weights}, for {plural(training.steps, 'step')}"]


def _loss(config: RecipeConfig) -> str:
    """The name of the loss: that of `preference.loss`, or the recipe's own."""
    if chosen := getattr(getattr(config, "preference", None), "loss", None):
        return _code(chosen)
    if isinstance(config, SupervisedRecipeConfig):
        return "distillation" if config.distill.wanted else "cross-entropy"
    return "Bradley-Terry" if config.model.head == "score" else "the recipe's own"


def _data(config: RecipeConfig) -> list[str]:
    values = config.model_dump(mode="json")
    listed = {title: ", ".join(map(_source_name, _sources(values, key))) for key, title in _DATA.items()}
    return [f"- {title}: {names}" for title, names in listed.items() if names]


def _sources(values: dict[str, Any], key: str) -> list[dict[str, Any]]:
    """A data key's entries, each as a table with a `path`."""
    section, name = key.split(".")
    given = values.get(section, {}).get(name) or []
    entries = given if isinstance(given, list) else [given]
    return [entry if isinstance(entry, dict) else {"path": entry} for entry in entries]


def _source_name(entry: dict[str, Any]) -> str:
    details = [f"{key} {_code(public_word(entry[key]))}" for key in ("subset", "split") if entry.get(key)]
    details += [f"up to {plural(entry['max_rows'], 'row')}"] if entry.get("max_rows") else []
    name = _code(public_name(entry["path"], "dataset"))
    return f"{name} ({', '.join(details)})" if details else name


def _settings(training: Training) -> list[str]:
    """A line of TOML for each main setting, and for each other that bears on the result and is not at its default."""
    config, lines = training.config, []
    values = config.model_dump(mode="json")
    for key, field in keys(type(config)):
        if key in _NOT_LISTED or (is_free_key(config, key) and key != "train.precision"):
            continue
        value: Any = config
        dumped: Any = values
        for name in key.split("."):
            value, dumped = getattr(value, name, None), dumped.get(name) if dumped else None
        is_main = training.recipe and key in _ALWAYS_LISTED
        if dumped is None or (value == field.default and not is_main):
            continue
        if key == "model.template_args":  # its switches say how to prompt the model, and the rest may be anything
            switches = {name: on for name, on in dumped.items() if isinstance(on, bool) and name.isidentifier()}
            lines += [f"{key}.{name} = {json.dumps(on)}" for name, on in switches.items() if public_word(name) == name]
        elif re.fullmatch(r"[\w.]+", key):
            lines.append(f"{key} = {json.dumps(_shown(key, dumped, _choices(field.annotation)), ensure_ascii=False)}")
    return lines


def _shown(key: str, value: Any, choices: set[str]) -> Any:
    """A setting's value as it may be published."""
    if isinstance(value, list):
        return [_shown(key, item, choices) for item in value]
    if isinstance(value, bool | int | float):
        return value
    if not isinstance(value, str):  # a table
        return HIDDEN
    if value in choices:
        return value
    if key == "search.scorer":
        kind, colon, model = value.partition(":")
        return kind + colon + public_name(model) if model else kind
    if key in _MODELS:
        return public_name(value)
    if key in _FUNCTIONS:
        return public_function(value)
    return public_word(value) if key in _WORDS else HIDDEN


def _choices(annotation: Any) -> set[str]:
    """The strings of every `Literal` in a type."""
    if isinstance(annotation, str):
        return {annotation}
    return {choice for part in get_args(annotation) for choice in _choices(part)}


def _code(text: str) -> str:
    """One line of text as a Markdown code span, within which nothing is markup."""
    if "`" not in text:
        return f"`{text}`"
    fence = "`" * (max(map(len, re.findall("`+", text))) + 1)
    return f"{fence} {text} {fence}"
