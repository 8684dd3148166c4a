"""What a run keeps of its steps, and when: a checkpoint on disk, a copy in memory, or nothing."""

import math
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from drivetrain.engine.engine import Engine
from drivetrain.errors import RunError
from drivetrain.parallel.mesh import Mesh
from drivetrain.training.checkpoints import Checkpoints, Extras
from drivetrain.training.folder import RunFolder
from drivetrain.training.memory_checkpoint import MemoryCheckpoint
from drivetrain.training.monitoring.clock import Clock, Due
from drivetrain.training.monitoring.incidents import Incidents
from drivetrain.training.rounds import ROUND_FILE, Round


class Saver:
    """A run's saved state: the step that it goes on from, and the checkpoints of later ones.

    Every rank makes the same calls.
    """

    def __init__(self, folder: RunFolder, mesh: Mesh, incidents: Incidents, start_step: int) -> None:
        self.folder, self.mesh = folder, mesh
        self.on_disk = Checkpoints(folder, mesh, incidents)
        self._in_memory, saved = MemoryCheckpoint(self.on_disk), self.on_disk.last_intact(start_step)
        self.step = self._in_memory.last_step(saved)
        """The last completed step, which is the one that a checkpoint would hold."""
        self.resumed_from = folder.checkpoint(saved) if saved > start_step else None
        """The checkpoint that this attempt goes on from."""
        self.files: dict[str, Callable[[], Callable[[Path], None]]] = {}
        """A recipe's own files in each checkpoint, by name. Each function returns what writes that step's."""
        self.unfinished: Round | None = None
        """The round that the next step goes on with."""

    def restore(self, policy: Engine) -> None:
        """Takes a policy that has loaded `resumed_from` on to `step`, and reads any round that it is in."""
        if self.resumed_from and self.step % self.folder.config.steps_per_round:
            self.unfinished = Round.read(self.resumed_from / ROUND_FILE)
        self._in_memory.restore(policy)

    def complete(self, step: int, of_round: Round | None) -> None:
        """Notes that a step, which may be of a round, has been taken."""
        self.step = step
        self.unfinished = of_round if step % self.folder.config.steps_per_round else None

    def tick(self, policy: Engine, clock: Clock, saves_rounds: bool) -> Due:
        """Ends a step on the clock, with what each kind of checkpoint would cost, and returns what is due."""
        self.on_disk.check()
        # A copy in memory holds the policy's state and nothing else.
        copy_cost = math.inf if self.files or saves_rounds else self._in_memory.cost(policy)
        return clock.tick(self.step, self.on_disk.cost(policy), copy_cost)

    def save(self, policy: Engine, clock: Clock, spare: bool, last: bool) -> None:
        """Starts this step's checkpoint on disk. A `spare` one, which only the time asks for, is pruned first."""
        self.on_disk.start(policy, self.step, self._extras(), spare, last=last)
        clock.saved()

    def copy(self, policy: Engine, clock: Clock) -> None:
        """Renews the copy in memory, except within a round."""
        if not self.unfinished:
            self._in_memory.take(policy, self.step)
            clock.copied()

    def save_now(self, policy: Engine, prune: bool) -> None:
        """Returns once `step` is on disk."""
        with suppress(RunError):  # it has had its warning
            self.on_disk.finish()
        if self.step not in self.mesh.world.broadcast_object(self.folder.saved_steps()):
            self.on_disk.start(policy, self.step, self._extras(), False, prune)
            self.on_disk.finish()

    def _extras(self) -> Extras:
        """What writes each of the files that this step's checkpoint has besides the policy's state."""
        extras = {name: writer() for name, writer in self.files.items()}
        return extras | ({ROUND_FILE: self.unfinished.write} if self.unfinished else {})
