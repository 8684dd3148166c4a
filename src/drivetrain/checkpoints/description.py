"""What the log says of a model."""

from collections.abc import Iterator

from drivetrain.checkpoints.source import ModelSource
from drivetrain.console import plural
from drivetrain.model.canonical import parameter_count
from drivetrain.model.families import FAMILIES
from drivetrain.model.transformers_backbone import build
from drivetrain.model.transformers_backbone.declared import dropouts


def describe(source: ModelSource) -> str:
    """Its family, size and tokens, in a line."""
    weights = "random" if source.settings.init == "random" else "pretrained"
    size = f"{source.spec.num_layers} layers, {parameter_count(source.spec):,} {weights} parameters"
    added = f", {plural(source.added_tokens, 'token')} added" if source.added_tokens else ""
    added += f", merged into {source.base.source}" if source.base is not source.settings else ""
    return f"{source.family}, {size}{added}, stop tokens {source.stop_tokens}"


def notes(source: ModelSource) -> Iterator[str]:
    """What the log says of whose code runs it, and of what in its config has no effect."""
    if source.spec.transformers:
        yield f"It runs on transformers' {build.model_class(source.config).__name__}: {source.spec.transformers.reason}"
    else:
        yield f"It runs on our decoder{', behind its own tower' if source.spec.vision else ''}"
    if held := source.spec.quantize:
        yield f"Its layers' matrices are rounded to {held.scheme}, and held so while they are frozen"
    if tower := source.spec.vision:
        yield f"Of the tower's {tower.parameters:,} parameters, {tower.trained:,} are trained"
    if (keys := dropouts(source.config)) and not (source.spec.dropout or source.spec.attention_dropout):
        yield f"Dropout is off, whatever its config says in {', '.join(keys)}"
    if source.spec.config and "auto_map" in source.config:
        yield "Its own code (auto_map) is not run: transformers has a class of that name"
    if (source.spec.config or FAMILIES[source.spec.family].unused) and (spare := list(source.spare)):
        yield f"transformers does not load {len(spare):,} of its tensors, such as {spare[0]}; the export keeps them"


def cautions(source: ModelSource) -> list[str]:
    """What deserves a warning."""
    if source.spec.transformers and source.spec.transformers.has_experts and source.settings.pretrains:
        return ["nothing balances the load of a transformers model's experts, so pretraining may leave some unused"]
    return source.megatron.cautions(bool(source.settings.rope.factor)) if source.megatron else []
