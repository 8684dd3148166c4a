"""A run's checkpoints: the one to resume from, and writing the next while training goes on."""

import threading
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

from drivetrain.activity import SAVING_THREAD, phase
from drivetrain.checkpoints.sharded import Snapshot, find_damage
from drivetrain.engine.engine import Engine
from drivetrain.errors import InputError, RunError
from drivetrain.parallel.mesh import Mesh
from drivetrain.storage import discard, writing
from drivetrain.training.folder import RunFolder
from drivetrain.training.mirror.sync import restore_checkpoint
from drivetrain.training.monitoring.incidents import Incidents

_MOST_FAILED = 3
_BYTES_PER_SECOND = 3e8  # to write and checksum, until a save has been timed

Extras = Mapping[str, Callable[[Path], None]]
"""Further files of a checkpoint by name, each with the function that writes it in the saving thread."""


class SaveCost(NamedTuple):
    """The seconds that a checkpoint takes."""

    work: float  # seconds that it takes from training, if the two share a core
    duration: float


class Checkpoints:
    """Finds the checkpoint to resume from, and saves new ones in a thread.

    Every rank makes the same calls. They look at a save's outcome only where they all wait for it.
    """

    def __init__(self, folder: RunFolder, mesh: Mesh, incidents: Incidents) -> None:
        self.folder, self.mesh, self.incidents = folder, mesh, incidents
        self._cost: SaveCost | None = None
        self._thread: threading.Thread | None = None
        self._error: BaseException | None = None  # of the last save, until `finish` raises it
        self._failed = 0  # saves in a row
        self.last_saved: int | None = None
        """The step of the last checkpoint that is known to be whole."""

    @phase("checking the checkpoint")
    def last_intact(self, step: int) -> int:
        """The last step with an intact checkpoint, or `step` if none was saved. Damaged ones are moved aside."""
        damaged: dict[int, str] = {}
        for saved in reversed(self.mesh.world.broadcast_object(self.folder.saved_steps())):
            found = find_damage(self.folder.checkpoint(saved), self.mesh.world)
            if found and restore_checkpoint(self.folder, self.mesh.world, saved):
                self.incidents.warn("damaged", saved, f"{found}. The checkpoint is restored from run.mirror")
                found = None
            if not found:
                for later, problem in damaged.items() if self.mesh.is_rank0 else ():
                    aside = (path := self.folder.checkpoint(later)).with_name(f"damaged-{path.name}")
                    with writing(aside):
                        discard(aside)
                        path.rename(aside)
                    outcome = f"The run goes back to step {saved}; the damaged checkpoint is now {aside}"
                    self.incidents.warn("damaged", later, f"{problem}. {outcome}")
                self.last_saved = saved
                return saved
            damaged[saved] = found
        if damaged:
            raise InputError(
                f"{damaged[max(damaged)]}, and there is no intact checkpoint before it; "
                f"restore it from a copy, or delete {self.folder.path} to start again"
            )
        return step

    def cost(self, policy: Engine) -> SaveCost:
        """The cost of this rank's part of the last save."""
        if self._cost is None:
            weights = policy.model.owned(policy.model.trainable(policy.model.masters)).values()
            seconds = 3 * sum(weight.nbytes for weight in weights) / _BYTES_PER_SECOND
            self._cost = SaveCost(seconds, seconds)
        return self._cost

    @phase("saving")
    def start(
        self, policy: Engine, step: int, extras: Extras, spare: bool, prune: bool = True, last: bool = False
    ) -> None:
        """Starts a save. A failed one need not end the run, since room may be made before the next."""
        try:
            self.finish()
            self._failed = 0
        except RunError:
            self._failed += 1
        began = time.perf_counter()
        arguments = policy.snapshot(dict(extras)), step, spare, prune, began
        self._thread = threading.Thread(target=self._save, args=arguments, name=SAVING_THREAD, daemon=True)
        self._thread.start()
        if self._failed + 1 >= _MOST_FAILED and not last:
            self.finish()

    @phase("saving")
    def finish(self) -> None:
        """Waits for the save that is under way, and raises its error."""
        if self._thread:
            self._thread.join()  # one that still frees its tensors as Python exits aborts the process
        error, self._error = self._error, None
        if error:
            raise error

    def close(self) -> None:
        """Waits for the last step's save, and prunes."""
        self.finish()
        if self.mesh.is_rank0:
            with writing(self.folder.path):
                self.folder.prune(every_spare=True)

    def check(self) -> None:
        """Raises at once any error that the other ranks do not know of, as they would wait for this one."""
        if not isinstance(self._error, RunError | None):
            self.finish()

    def join(self) -> None:
        """Waits for the thread of a failing run, unless that may be waiting for ranks that are gone."""
        if self._thread and self.mesh.world.size == 1:
            self._thread.join()

    def _save(self, snapshot: Snapshot, step: int, spare: bool, prune: bool, began: float) -> None:
        blocked = time.perf_counter() - began
        try:
            snapshot.save(self.folder.checkpoint(step), self.mesh.checkpoint_group, self.folder.metrics)
            self.last_saved = step
            self._cost = SaveCost(blocked + time.thread_time(), time.perf_counter() - began)
            if self.mesh.is_rank0:
                self._tidy(step, spare, prune)
                self.folder.report()
                if self.folder.mirror:
                    self.folder.mirror.request()
        except BaseException as error:
            if isinstance(error, RunError):
                self.incidents.warn("unsaved", step, f"step {step} was not saved: {error}")
            self._error = error

    def _tidy(self, step: int, spare: bool, prune: bool) -> None:
        try:
            with writing(self.folder.path):
                if spare:
                    self.folder.mark_spare(step)
                if prune:
                    self.folder.prune()
        except RunError as error:
            message = f"step {step} is saved, but an earlier checkpoint is still there: {error}"
            self.incidents.warn("unsaved", step, message)
