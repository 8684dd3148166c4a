"""The settings that save memory at some cost to the result. A run never takes one by itself, and only names it."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from drivetrain.config.recipe import RecipeConfig
from drivetrain.data.example import Example
from drivetrain.model.spec import ModelSpec, Quantization
from drivetrain.planning.workload import Workload
from drivetrain.training.recipe import Recipe
from drivetrain.training.workload import workload_of


def can_add_lora(config: RecipeConfig) -> bool:
    return config.model.init == "pretrained" and not (config.lora.rank or config.train.qat)


def least_lossy(
    recipe: Recipe, config: RecipeConfig, spec: ModelSpec, sample: list[Example], fits: Callable[[Workload], bool]
) -> str | None:
    """The flags of the first choice whose workload fits, if any does."""
    for choice in _choices(config, spec):
        changed, scheme = config, choice.get("model.quantize")
        for section, key, value in ((*name.split("."), value) for name, value in choice.items()):
            changed = changed.model_copy(update={section: getattr(changed, section).model_copy(update={key: value})})
        if fits(workload_of(recipe, changed, replace(spec, quantize=Quantization(scheme)) if scheme else spec, sample)):
            return " ".join(f"--{name} {str(value).lower()}" for name, value in choice.items())
    return None


def _choices(config: RecipeConfig, spec: ModelSpec) -> Iterator[dict[str, Any]]:
    """Each that goes beyond the config's own, least lossy first: narrow moments, no masters, LoRA, and QLoRA."""
    optim, states = config.optim, ["fp32", "bf16", "int8"]
    narrower: list[dict[str, Any]] = [{"optim.state": state} for state in states[states.index(optim.state) + 1 :]]
    if optim.name == "adamw":
        yield from narrower
        if optim.master_weights and not config.train.qat:
            yield from (state | {"optim.master_weights": False} for state in narrower or [{}])
    lora = {"lora.rank": 16} if can_add_lora(config) else {}
    yield from [lora] if lora else []
    if (lora or config.lora.rank) and config.train.precision != "fp8":
        schemes = ["int8", "nf4"] if not spec.quantize else ["nf4"] * (spec.quantize.scheme == "int8")
        yield from (lora | {"model.quantize": scheme} for scheme in schemes)
