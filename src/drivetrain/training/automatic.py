"""The settings that a run chooses for itself, and their record, from which a resumed run takes them again."""

from dataclasses import replace
from typing import Any

from drivetrain.config.recipe import RecipeConfig
from drivetrain.data.example import Example, TokenSequence
from drivetrain.engine.hardware import ComputeSettings, hardware_name
from drivetrain.engine.kernel_selection import fastest_attention, with_attention, with_checked_kernels
from drivetrain.kernels.attention import TIMED
from drivetrain.parallel.mesh import Mesh
from drivetrain.planning.choice import StepEstimate
from drivetrain.training.batch_source import BatchSource

_LATER_KEYS = {
    "recompute_layers": None,
    "offload_activations": False,
    "mlp_tile": 0,
}  # as a record without them had them
_KEYS = ("precision", "micro_tokens", "recompute", "compile", *_LATER_KEYS)


def choose_compute(
    config: RecipeConfig, estimate: StepEstimate, data: BatchSource, mesh: Mesh, record: dict[str, Any]
) -> ComputeSettings:
    """The run's compute settings, the same on all ranks. A record counts only for its own hardware and layout."""
    if record and not environment(config, mesh).items() <= record["automatic"].items():
        record = {}
    compute = _as_before(config, estimate.compute, record).broadcast(mesh)
    earlier = mesh.world.broadcast_object(record.get("automatic", {}).get("attention"))
    name, spec = config.train.attention, estimate.work.spec
    compute = with_checked_kernels(compute, spec, mesh)
    examples = _typical_examples(config, data) if compute.attention and name == "auto" else []
    # cuDNN plans anew for each shape, so it needs sequences of one length.
    lengths = {len(sequence.tokens) for example in examples for sequence in example.sequences}
    candidates = [each for each in TIMED if each == name or (lengths and (each != "cudnn" or len(lengths) == 1))]
    if candidates:
        compute = with_checked_kernels(replace(compute, kernels=(*(compute.kernels or ()), *candidates)), spec, mesh)
    if name == "auto" and earlier in (compute.kernels or ()):
        name = earlier
    return fastest_attention(compute, spec, examples, mesh) if name == "auto" else with_attention(compute, name)


def _as_before(config: RecipeConfig, compute: ComputeSettings, record: dict[str, Any]) -> ComputeSettings:
    """The estimate's settings, with the record's in the place of those that the config leaves open."""
    if not record:
        return compute
    automatic = {key: value for key, value in _LATER_KEYS.items() if key not in record["train"]} | record["automatic"]
    earlier, now = record["train"] | automatic, config.train
    # The choices depend on one another, so they are all made again if one is now given otherwise, or no longer given.
    given = [key for key in _KEYS if key not in _unset_keys(config)]
    freed = [key for key in _unset_keys(config) if key not in automatic]
    expected = {key: getattr(now, key) for key in given} | {key: getattr(compute, key) for key in freed}
    if any(earlier[key] != value for key, value in expected.items()):
        return compute
    return replace(compute, **{key: earlier[key] for key in _unset_keys(config)})


def _typical_examples(config: RecipeConfig, data: BatchSource) -> list[Example]:
    """Examples like those that the run trains on. Where it samples its own, prompts with replies of two lengths."""
    if not config.samples_replies:
        return data.sample() or data.batch(data.start_step + 1)
    reply = min(config.sampling.max_new_tokens, config.data.max_length)  # type: ignore[attr-defined]
    return [Example((TokenSequence.completing([first] * 64, [0] * (reply // first + 1)),)) for first in (1, 2)]


def recorded(config: RecipeConfig, compute: ComputeSettings, mesh: Mesh) -> dict[str, Any]:
    """The automatic choices, for `config.json`."""
    keys = _unset_keys(config)
    if config.train.attention == "auto" and compute.attention:
        keys.append("attention")
    return environment(config, mesh) | {key: getattr(compute, key) for key in keys}


def _unset_keys(config: RecipeConfig) -> list[str]:
    """The compute settings that the config leaves to the run."""
    return [key for key in _KEYS if getattr(config.train, key) in ("auto", None)]


def environment(config: RecipeConfig, mesh: Mesh) -> dict[str, Any]:
    """The hardware and layout that the choices hold for."""
    return {"hardware": hardware_name(mesh.device), "layout": mesh.dims.sizes | {"offload": config.parallel.offload}}
