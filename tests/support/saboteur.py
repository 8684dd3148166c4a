"""Brings about planned faults in a run's ranks. As a program it is `drivetrain`, with a plan's folder first."""

import json
import os
import random
import resource
import signal
import sys
import threading
import time
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

import torch

from drivetrain import storage
from drivetrain.activity import SAVING_THREAD
from drivetrain.cli.main import main
from drivetrain.model.layers import RMSNorm
from drivetrain.training import start
from drivetrain.training.run import Run

_TRAIN, _NEXT_BATCH, _NORM, _WRITE = start.train, Run._next_batch, RMSNorm.forward, storage.write_tensors
_SIGNALS = {"kill": signal.SIGKILL, "freeze": signal.SIGSTOP, "terminate": signal.SIGTERM, "crash": signal.SIGSEGV}


@dataclass(frozen=True)
class Mishap:
    kind: str
    step: int  # the first in which it may happen; a cold start's last step is 0
    rank: int = 0
    seed: int = 0


def plan(folder, mishaps):
    """Returns what stands in for `start.train`. The mishaps happen in order, once each, and in different steps."""
    folder.mkdir()
    (folder / "plan.json").write_text(json.dumps([asdict(mishap) for mishap in mishaps]))
    return partial(_train, folder)


def happened(folder):
    """The step of each so far."""
    return [int(path.suffix[1:]) for path in sorted(folder.glob("done-*"))]


def _train(folder, recipe, config, callback, mesh):
    saboteur = _Saboteur(folder, mesh.world.rank)
    Run._next_batch = lambda run: saboteur.next_batch(run)
    RMSNorm.forward = lambda norm, x: saboteur.spoilt(_NORM(norm, x))
    storage.write_tensors = saboteur.write
    try:
        return _TRAIN(recipe, config, callback, mesh)
    finally:
        Run._next_batch, RMSNorm.forward, storage.write_tensors = _NEXT_BATCH, _NORM, _WRITE


class _Saboteur:
    def __init__(self, folder, rank):
        self.folder, self.rank, self.armed, self.timer = folder, rank, None, None
        self.mishaps = [Mishap(**each) for each in json.loads((folder / "plan.json").read_text())]

    def next_batch(self, run):
        if self.timer:
            self.timer.join()
        batch, done = _NEXT_BATCH(run), happened(self.folder)
        self.step = run.step - run.total_steps * bool(run.folder.prefix)
        for mishap in self.mishaps[len(done) :][:1]:
            if mishap.rank == self.rank and self.step >= max(mishap.step, *(step + 1 for step in done), -(10**9)):
                self.number, self.rng = len(done), random.Random(mishap.seed)
                self._begin(mishap.kind, run)
        return batch

    def _begin(self, kind, run):
        if kind in _SIGNALS:  # at some moment of the step, or of the save beside it
            self.timer = threading.Timer(self.rng.uniform(0, 0.04), self._signal, [_SIGNALS[kind]])
            self.timer.start()
        elif kind == "kill keeper":
            self._mark()
            os.kill(os.getppid(), signal.SIGKILL)
            threading.Event().wait()
        elif kind == "wait":  # while a test does something from outside. Two sleeps keep it from being a hang.
            self._mark()
            while not (self.folder / "go").exists():
                time.sleep(0.02)
                time.sleep(0.03)
        elif kind == "damage":
            self._damage(run.folder)
        elif kind == "full log":  # every write fails from here on, and the next line is torn
            self._mark()
            resource.setrlimit(resource.RLIMIT_FSIZE, (run.folder.metrics.stat().st_size + 9, resource.RLIM_INFINITY))
        elif not self.armed:
            self.armed, self.wait = kind, self.rng.randrange(3)

    def spoilt(self, x):
        """`nan` takes whichever pass comes first, which may be the reference's or the sampler's."""
        if self.armed != "nan" and not (self.armed in ("nan forward", "nan backward") and x.requires_grad):
            return x
        self.wait -= 1
        if self.wait >= 0:
            return x
        backward, self.armed = self.armed == "nan backward", None
        self._mark()
        if backward:
            x.register_hook(lambda grad: grad * torch.nan)
        return x if backward else x * torch.nan

    def write(self, path, *arguments):
        _WRITE(path, *arguments)
        if self.armed == "full checkpoint" and threading.current_thread().name == SAVING_THREAD:
            self.armed = None
            self._mark()
            os.truncate(path, 100)
            with Path("/dev/full").open("wb", buffering=0) as full:
                full.write(b"the rest")

    def _damage(self, folder):
        for thread in (each for each in threading.enumerate() if each.name == SAVING_THREAD):
            thread.join()
        if len(saved := folder.saved_steps()) > 1:
            file = self.rng.choice(sorted(folder.checkpoint(saved[-1]).glob("*.*")))
            content = bytearray(file.read_bytes())
            content[at := self.rng.randrange(30, len(content) - 2)] ^= 1
            self.rng.choice([file.unlink, partial(os.truncate, file, at), partial(file.write_bytes, content)])()
            self._signal(signal.SIGKILL)

    def _signal(self, number):
        self._mark()
        os.kill(os.getpid(), number)

    def _mark(self):
        (self.folder / f"done-{self.number:03}.{self.step}").touch()


if __name__ == "__main__":
    import saboteur  # under the name by which the ranks can import it

    start.train = partial(saboteur._train, Path(sys.argv.pop(1)))
    sys.exit(main())
