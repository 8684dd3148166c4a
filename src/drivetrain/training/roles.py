"""A run's separate roles: what their ranks are told at the start, and the reference as one of them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path

import torch
from torch import Tensor

from drivetrain.checkpoints.compatible import compatible_source
from drivetrain.checkpoints.source import ModelSource
from drivetrain.config.lora import LoraConfig
from drivetrain.config.recipe import RecipeConfig
from drivetrain.console import quiet
from drivetrain.data.example import Example
from drivetrain.engine.engine import Engine
from drivetrain.engine.hardware import ComputeSettings
from drivetrain.errors import InputError
from drivetrain.parallel.mesh import Mesh
from drivetrain.parallel.roles import RemoteRole
from drivetrain.training.batch_source import BatchSource
from drivetrain.training.cold_start import cold_source

LoadEngine = Callable[[ModelSource, ComputeSettings, Mesh, LoraConfig | None], Engine]
"""A function that puts a model on a role's ranks, frozen."""


def frozen_engine(source: ModelSource, compute: ComputeSettings, mesh: Mesh, lora: LoraConfig | None) -> Engine:
    return Engine(source, compute, mesh=mesh, lora=lora)


@dataclass(frozen=True)
class RoleStart:
    """What the policy has found out or chosen, and another role needs."""

    started: datetime
    commits: dict[str, str]  # of the hub's datasets
    fingerprints: dict[str, str]
    trained_ids: list[int]
    cold: Path | None  # the model that a cold start has left
    compute: ComputeSettings
    load: LoadEngine = frozen_engine


class RoleRun:
    """A run, as the ranks of another role than the policy see it. They read its inputs, and never its folder."""

    def __init__(self, config: RecipeConfig, mesh: Mesh, read: Callable[..., tuple[ModelSource, BatchSource]]) -> None:
        """`read` is `read_inputs`, for this run and these ranks."""
        self.config, self.mesh, self._read = config, mesh, read

    def start(self, start: RoleStart) -> "RoleRun":
        with quiet():  # the policy has said it all
            self.source, self.data = self._read(start.started, commits=start.commits)
        found = {"config": self.source.config_fingerprint(), "data": self.data.fingerprint()}
        if any(start.fingerprints[key] != value for key, value in found.items()):
            raise InputError(
                f"the model's config, its tokenizer or the data differs between rank 0 and {self.mesh.role}.workers; "
                "all nodes need the same"
            )
        self.source.train_tokens(start.trained_ids)
        if start.cold:
            self.source = cold_source(self.config, self.source, start.cold, start.started)
        self.compute, self._load = replace(start.compute, device=self.mesh.device), start.load
        return self

    def frozen(self, source: ModelSource, lora: LoraConfig | None = None, offload: bool = False) -> Engine:
        """A model under this role's layout."""
        return self._load(source, replace(self.compute, offload=offload), self.mesh, lora)


class Roles:
    """A run's separate roles, as the policy's ranks see them."""

    def __init__(self, config: RecipeConfig, mesh: Mesh, start: Callable[[], RoleStart]) -> None:
        self._names, self._mesh, self._start = config.separate_roles, mesh, start
        self._started: dict[str, RemoteRole] = {}
        self._reference: RemoteReference | None = None

    def get(self, name: str) -> RemoteRole | None:
        """The ranks of a role that has its own. They start to read the run's inputs when they are first asked for."""
        if name in self._names and name not in self._started:
            self._started[name] = RemoteRole(name, self._mesh)
            self._started[name].open(RoleRun.start, self._start())
        return self._started.get(name)

    def reference(self, sampled: bool) -> "RemoteReference | None":
        """The reference, if it has ranks of its own."""
        if not self._reference and (role := self.get("reference")):
            self._reference = RemoteReference(role, sampled, self._mesh.device)
        return self._reference

    def wait(self) -> None:
        """Waits until the roles have done all that they were asked to."""
        for role in self._started.values():
            role.wait()


class RemoteReference:
    """The reference, on `reference.workers`."""

    def __init__(self, role: RemoteRole, sampled: bool, device: torch.device) -> None:
        self._role, self._device = role, device
        role.open(_ReferenceWorker, sampled)

    def logprobs(self, examples: list[Example], temperature: float = 1) -> list[Tensor]:
        """For each example, the log-probability of each of its targets."""
        if not examples:
            return []
        bare = [Example(example.sequences, example.origin) for example in examples]
        flat = self._role.call(_ReferenceWorker.logprobs, bare, temperature).result()
        return list(flat.to(self._device).split([example.target_count for example in examples]))


class _ReferenceWorker:
    """The other end of `RemoteReference`."""

    def __init__(self, run: RoleRun, sampled: bool) -> None:
        settings = run.config.reference_settings
        assert settings
        self.engine = run.frozen(compatible_source(run.source, settings.source, sampled), offload=settings.offload)

    def logprobs(self, examples: list[Example], temperature: float) -> Tensor:
        return torch.cat(self.engine.logprobs(examples, temperature)).cpu()
