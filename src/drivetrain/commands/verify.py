"""`drivetrain verify`: runs a recipe's first steps under a layout and in one process, and compares them."""

import math
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import Any

from drivetrain.checkpoints.source import ModelSource
from drivetrain.config.lora import LoraConfig
from drivetrain.config.recipe import RecipeConfig
from drivetrain.console import log, plural
from drivetrain.data.example import Example
from drivetrain.engine.engine import Engine
from drivetrain.engine.hardware import ComputeSettings, free_memory
from drivetrain.engine.verifying import VerifyingEngine
from drivetrain.errors import RunError, blame
from drivetrain.model.canonical import parameter_count
from drivetrain.model.layer_specs import LayerSpec
from drivetrain.model.spec import ModelSpec
from drivetrain.model.transformers_backbone.build import current_config
from drivetrain.model.transformers_backbone.small import small_config
from drivetrain.parallel.dims import most_heads
from drivetrain.parallel.mesh import Mesh
from drivetrain.results import Verification
from drivetrain.training.folder import RunFolder
from drivetrain.training.monitoring.metrics import StepLog
from drivetrain.training.recipe import Recipe
from drivetrain.training.roles import RoleStart
from drivetrain.training.run import Run
from drivetrain.training.start import by_role, read_inputs, run_recipe

_BYTES_PER_PARAMETER = 80  # two policies and two references in fp32, and as much again for activations


def verify(recipe: Recipe, config: RecipeConfig, steps: int, mesh: Mesh) -> Verification:
    """Checks that many steps, and raises `RunError` at the first difference. Every rank runs it."""
    return by_role(partial(_verify, recipe, config, steps), recipe, config, mesh)


def _verify(recipe: Recipe, config: RecipeConfig, steps: int, mesh: Mesh) -> Verification:
    with tempfile.TemporaryDirectory() as unused:
        train, run = config.train.model_copy(update={"precision": "fp32"}), type(config.run)(dir=unused)
        trial = _Trial(recipe, config.model_copy(update={"train": train, "run": run}), steps, mesh)
    run_recipe(trial)
    if not (compared := trial.policy().updates):
        raise RunError("no step had anything to train on, so there is nothing to compare; verify from a trained model")
    log.info(f"This layout agrees with one process over {plural(compared, 'step')}, to within {trial.error:.1e}.")
    return Verification(compared, trial.error, trial.shrunk)


class _Trial(Run):
    """A run that writes nothing, and whose engines check themselves."""

    def __init__(self, recipe: Recipe, config: RecipeConfig, steps: int, mesh: Mesh) -> None:
        self.mesh, self.limit, self.error, self.shrunk = mesh, steps, 0.0, False
        self.stages = max(dims.stages for dims in (mesh.dims, *dict(mesh.dims.roles).values()))
        self.free_bytes = _free_bytes(mesh)
        self.engines: list[VerifyingEngine] = []
        folder = RunFolder(config)
        source, data = read_inputs(recipe, config, mesh.world.broadcast_object(folder.started))
        super().__init__(recipe, folder, self._fitting(source), data, mesh)
        self.samples, self.is_writer = StepLog(None), False

    def run_cold_start(self, *inner: Any) -> None:
        log.info("The cold start is left out: it is plain SFT.")

    def export_initial_model(self) -> None:
        pass

    def steps(self, *arguments: Any, **options: Any) -> Iterator[Sequence[Example]]:
        """Yields each step's examples until enough updates have been compared, and logs each one's error."""
        while self.policy().updates < self.limit and self.step < self.total_steps:
            values = (yield from self._attempt(self._next_batch(), False, math.inf)).values
            self.saver.complete(self.step, self._round)
            errors = [error for engine in self.engines for error in engine.errors.values()]
            if values["loss"] is None:  # there was nothing to learn from
                continue
            if not values["grad_norm"]:
                raise RunError(f"step {self.step} has a gradient of zero, so there is nothing to compare")
            self.error = max(self.error, *errors)
            figures = f"loss {values['loss']:.6f}, gradient norm {values['grad_norm']:.6f}"
            log.info(f"step {self.step}: {figures}; {len(errors):,} values agree to within {max(errors):.1e}")
        self.loop_finished = True

    def save_last_step(self, prune: bool = True) -> str:
        return "The layout was not checked to the end"

    def _engine(self, source: ModelSource, compute: ComputeSettings, trained: bool) -> Engine:
        schedule, lora = (self.schedule, self.lora) if trained else (None, None)
        source = source if source is self.source else self._fitting(source)
        self.engines.append(VerifyingEngine(source, compute, schedule, self.mesh, lora))
        return self.engines[-1]

    def _role_start(self) -> RoleStart:
        return replace(super()._role_start(), load=partial(_role_engine, self.shrunk, self.stages))

    def _fitting(self, source: ModelSource) -> ModelSource:
        """The source, or a stand-in if two copies of it would not fit in memory, or an earlier model's did not."""
        self.shrunk = self.shrunk or not _fits(source, self.free_bytes)
        return _stand_in(source, self.stages) if self.shrunk else source


def _role_engine(
    shrunk: bool, stages: int, source: ModelSource, compute: ComputeSettings, mesh: Mesh, lora: LoraConfig | None
) -> Engine:
    """A separate role's engine, which checks itself too. A sampler's model must be the policy's."""
    if shrunk or (mesh.role != "sampling" and not _fits(source, _free_bytes(mesh))):
        source = _stand_in(source, stages)
    return VerifyingEngine(source, compute, None, mesh, lora)


def _free_bytes(mesh: Mesh) -> int:
    copies = mesh.dims.dp if mesh.device.type == "cpu" else 1
    return mesh.world.broadcast_object(free_memory(mesh.device) // copies)


def _fits(source: ModelSource, free_bytes: int) -> bool:
    return parameter_count(source.spec) * _BYTES_PER_PARAMETER <= free_bytes


def _stand_in(source: ModelSource, stages: int) -> ModelSource:
    """A small random model of the source's kind, which a pipeline of so many stages can take."""
    if source.spec.config:
        with blame(f"{source.name} is too large to run twice here, and no small model of its kind could be made"):
            small = source.spec_of(small_config(current_config(source.spec), stages + 2))
        small = replace(small, trained_ids=source.spec.trained_ids)
    else:
        small = shrink(source.spec, stages)
    log.info(
        f"{source.name} is too large to run twice here, so a random model stands in. It has the same heads, "
        f"experts, vocabulary and kinds of layer, but {small.num_layers} layers of width {small.hidden_size}."
    )
    return source.with_random_weights(small)


def shrink(spec: ModelSpec, stages: int) -> ModelSpec:
    """A narrower and shallower model, with the same heads, experts, vocabulary and kinds of layer."""
    kinds = {spec.layers[index]: index for index in reversed(range(spec.num_layers))}
    kept = sorted({*kinds.values(), *range(min(stages + 2, spec.num_layers))})
    layers = tuple(_narrowed(spec.layers[index], max(96, 8 * most_heads(spec))) for index in kept)
    return replace(spec, hidden_size=min(spec.hidden_size, 64), layers=layers, init_std=0.1)


def _narrowed(layer: LayerSpec, inner: int) -> LayerSpec:
    """The layer with narrow heads, and MLPs of at most that size."""
    limits = dict.fromkeys(("head_dim", "value_dim", "nope_dim", "rotary_dim", "query_rank", "kv_rank"), 16)
    limits |= {"intermediate_size": inner, "shared_intermediate_size": inner}

    def narrowed(part: Any) -> Any:
        return replace(
            part, **{key: min(size, limits[key]) for key, size in asdict(part).items() if size and key in limits}
        )

    return LayerSpec(narrowed(layer.mixer), narrowed(layer.mlp))
