"""A run's memory: the estimate before it starts, the advice if that is short, and what it learns by running out."""

import json
from contextlib import suppress
from dataclasses import replace
from typing import Any

from drivetrain.activity import current
from drivetrain.config.memory import memory_advice
from drivetrain.console import log
from drivetrain.data.example import Example
from drivetrain.engine.hardware import ComputeSettings
from drivetrain.errors import InputError, OutOfMemory, RunError
from drivetrain.model.spec import ModelSpec
from drivetrain.parallel.mesh import Mesh
from drivetrain.planning.local import estimate_locally
from drivetrain.planning.workload import Workload
from drivetrain.seeds import derive_seed
from drivetrain.storage import publish, read_versioned, write_json
from drivetrain.training.automatic import environment
from drivetrain.training.folder import RunFolder
from drivetrain.training.lossy import least_lossy
from drivetrain.training.monitoring.incidents import Incidents
from drivetrain.training.recipe import Recipe
from drivetrain.training.workload import workload_of

_FOLDER, _VERSION = "out-of-memory", 1
_KEYS = ("micro_tokens", "recompute", "recompute_layers", "offload_activations", "mlp_tile")
_CLEARLY_LESS = 0.9  # than the estimate for a run that has failed


class RunMemory:
    """The estimate for a run on this machine, and the settings that its ranks have had to fall back on."""

    def __init__(
        self, recipe: Recipe, folder: RunFolder, spec: ModelSpec, sample: list[Example], steps: int, mesh: Mesh
    ) -> None:
        """It warns of a run that is estimated not to fit, and lets it try."""
        self.recipe, self.folder, self.spec, self.sample, self.mesh = recipe, folder, spec, sample, mesh
        self.config = config = folder.config
        work = workload_of(recipe, config, spec, sample)
        self.estimate = estimate_locally(config.train, work, mesh, config.parallel, steps)
        self._lowest: ComputeSettings | None = None  # of this rank's engines
        # What was learned holds for this hardware, this layout and these settings.
        sections = config.model_dump(mode="json", exclude={"run", "launch"})
        self._situation = derive_seed(json.dumps([environment(config, mesh), sections], sort_keys=True))
        if self.estimate.gib > (memory := self.estimate.hardware.memory):
            need = f"this run is estimated to need {self.estimate.gib:,.1f} GiB on a worker that has {memory:,.1f}"
            log.warning(f"{need}. `drivetrain plan` lists what fits, and {self.advice()}")

    def advice(self) -> str:
        """What would help, and the least lossy change that is estimated to be enough."""
        estimate, config, compute = self.estimate, self.config, self._lowest or self.estimate.compute
        room = min(estimate.hardware.memory, _CLEARLY_LESS * estimate.smallest(config.train).needs)

        def fits(work: Workload) -> bool:
            return estimate.smallest(config.train, work).needs <= room

        advice = memory_advice(config, compute.micro_tokens, compute.recompute)
        if flags := least_lossy(self.recipe, config, self.spec, self.sample, fits):
            advice += f"\n  the least lossy change of the result that is estimated to fit: {flags}"
        return advice

    def lowered(self, compute: ComputeSettings) -> ComputeSettings:
        """The settings, with all that any rank has fallen back on before."""
        for file in sorted(self.folder.path.glob(f"{_FOLDER}/rank-*.json")) if self.mesh.is_rank0 else ():
            with suppress(InputError, KeyError, TypeError):  # the run would only learn it again
                found = read_versioned(file, _VERSION)
                compute = _lowest(compute, found) if found["situation"] == self._situation else compute
        return compute.broadcast(self.mesh)

    def on_out_of_memory(self, compute: ComputeSettings, message: str, can_retry: bool) -> None:
        """Records an engine's settings for its next try. If it cannot make that by itself, the run restarts."""
        lowest = self._lowest = _lowest(self._lowest or compute, vars(compute))
        facts = {"format_version": _VERSION, "situation": self._situation} | {
            key: getattr(lowest, key) for key in _KEYS
        }
        with suppress(RunError), publish(self.folder.path / _FOLDER / f"rank-{self.mesh.world.rank}.json") as file:
            write_json(file, facts)
        if not can_retry:
            raise OutOfMemory(message)
        Incidents(self.folder.outer).warn("memory", current.step, f"step {current.step}: {message}")


def _lowest(compute: ComputeSettings, other: dict[str, Any]) -> ComputeSettings:
    """For each setting, whichever of the two needs less memory."""
    counts = [each["recompute_layers"] for each in (vars(compute), other) if each["recompute"]]
    return replace(
        compute,
        micro_tokens=min(compute.micro_tokens, other["micro_tokens"]),
        recompute=bool(counts),
        recompute_layers=max(counts) if counts and all(counts) else None,
        offload_activations=compute.offload_activations or other["offload_activations"],
        mlp_tile=compute.mlp_tile or other["mlp_tile"],
    )
