"""The config of a sequence classifier, which has a score head in the place of the LM head."""

from typing import Any

from drivetrain.errors import InputError

Config = dict[str, Any]

SCORED_AT_EOS = "scored_at_eos"
"""In the config of a reward model that was trained on plain text with the end token after it."""


def classifier_name(model_type: object) -> str | None:
    """The name of transformers' sequence classifier for a type of model, if it has one."""
    from transformers.models.auto.modeling_auto import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES as names

    return names.get(model_type) if isinstance(model_type, str) else None


def label_count(config: Config) -> int:
    """The outputs of the score head, or 0 if this is not the config of transformers' sequence classifier."""
    listed = config.get("architectures")
    if "SequenceClassification" not in str(listed) or listed != [classifier_name(config.get("model_type"))]:
        return 0
    labels = config.get("id2label")
    count = len(labels) if isinstance(labels, dict) else config.get("num_labels", 2)
    if type(count) is not int or count < 1:
        raise InputError("config.json gives the classifier no labels")
    return count


def as_classifier(config: Config) -> Config:
    """The config of a classifier with one output, and this model's layers."""
    if (count := label_count(config)) > 1:
        raise InputError(f"it is a classifier with {count} labels, and a reward model has one output")
    if "text_config" in config:
        raise InputError("it has a vision tower, and only a model for text alone can be trained as a reward model")
    if not (name := classifier_name(config["model_type"])):
        raise InputError(f"transformers has no sequence classifier for a {config['model_type']} model to be loaded as")
    labels = {"id2label": {"0": "LABEL_0"}, "label2id": {"LABEL_0": 0}} if not count else {}
    return (
        {key: value for key, value in config.items() if count or key != "num_labels"}
        | labels
        | {"architectures": [name]}
    )
