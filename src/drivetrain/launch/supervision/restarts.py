"""Tries a run again after a fault. Each attempt resumes from the last checkpoint, as the same command would."""

import gc
import time
from collections.abc import Callable
from contextlib import nullcontext
from itertools import count

import psutil

from drivetrain.activity import current
from drivetrain.config.recipe import RecipeConfig
from drivetrain.console import log
from drivetrain.errors import DrivetrainError, InputError, OutOfMemory, RankLost, RetryableError
from drivetrain.launch.rank import Result
from drivetrain.launch.supervision.kept_memory import keeping_memory
from drivetrain.launch.supervision.signals import heeding
from drivetrain.training.folder import RunFolder
from drivetrain.training.monitoring.incidents import Incidents


class SingleAttempt:
    """One attempt, for a job that has nothing to resume from."""

    limit = 0

    def run(self, attempt: Callable[[], Result], records: Callable[[], bool] = lambda: True) -> Result:
        """Runs the attempt. `records` says after a failure whether this process is the one to write it down."""
        current.restarts = current.stop = 0
        return attempt()

    def record(self, error: DrivetrainError) -> None:
        pass


class Restarts(SingleAttempt):
    """Attempts at a run, up to `run.max_restarts`. An error's class says whether it is tried again."""

    def __init__(self, config: RecipeConfig) -> None:
        self.folder, self.limit = RunFolder(config), config.run.max_restarts
        current.began = psutil.Process().create_time() if current.command else time.time()

    def run(self, attempt: Callable[[], Result], records: Callable[[], bool] = lambda: True) -> Result:
        """Runs attempts until one succeeds, or fails in a way that a restart cannot mend."""
        before, numbers, current.stop = None, count(), 0
        with heeding(), keeping_memory() if self.limit else nullcontext():
            while True:
                current.restarts, current.stoppable = next(numbers), False
                try:
                    return attempt()
                except DrivetrainError as error:
                    current.stoppable = False
                    if records():
                        self.record(error)
                    if not isinstance(error, RetryableError) or current.stop or not self.limit:
                        raise
                    if (type(error), error.step) == before and not isinstance(error, RankLost | OutOfMemory):
                        reason = "This came again after a restart, so it would only recur."
                        raise error.saying(f"{error}\n{reason}") from None
                    if current.restarts == self.limit:
                        reason = f"The restarts are used up: run.max_restarts is {self.limit}."
                        raise error.saying(f"{error}\n{reason}") from None
                    before = type(error), error.step
                    log.warning(f"{error}\nRestarting ({current.restarts + 1} of at most {self.limit}).")
                gc.collect()  # in this process, the error's traceback has held on to the model

    def record(self, error: DrivetrainError) -> None:
        """Adds the failure to the run's incidents. Bad input leaves the folder as it was."""
        begun = (self.folder.path / "config.json").exists()
        if isinstance(error, RetryableError) or (begun and not isinstance(error, InputError)):
            Incidents(self.folder.path).record(getattr(error, "kind", "failure"), error.step, str(error))
            self.folder.report()
