"""The in-memory checkpoint: a recent copy of each rank's state, in memory that outlives the rank.

A copy costs about a tenth of a save, so it can be made that much more often, and a restart then repeats few steps. It
only ever stands in for a later step of a checkpoint on disk, and only within one command, whose layout cannot change.
"""

import ctypes
import json
import math
import mmap
import os
import struct
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from drivetrain.activity import current, phase
from drivetrain.engine.engine import Engine
from drivetrain.engine.hardware import has_room_to_keep
from drivetrain.engine.saved_state import state_of
from drivetrain.errors import RetryableError
from drivetrain.kernels.devices import widest_float
from drivetrain.training.checkpoints import Checkpoints

# The file holds the place and length of a JSON record, then the tensors, then that record. A length of 0 voids it.
_POINTER = struct.Struct("<QQ")
_ALIGNMENT = 64
_BYTES_PER_SECOND = 4e9  # until a copy has been timed


class MemoryCheckpoint:
    """One rank's in-memory checkpoint, if its launcher keeps memory for it. Every rank makes the same calls.

    There is one copy, so a fault while any rank renews it sends the run back to the checkpoint on disk.
    """

    def __init__(self, on_disk: Checkpoints) -> None:
        self.on_disk, self.folder, self.mesh = on_disk, on_disk.folder, on_disk.mesh
        self._file = Path(current.memory_file) if current.memory_file else None
        self._record: dict[str, Any] | None = None  # of the copy that this attempt goes on from
        self._memory: Tensor | None = None
        self._outline: list[str] = []
        self._seconds: float | None = None

    def last_step(self, saved: int) -> int:
        """The step to go on from: that of the copies, if all ranks have one of the same step, or else `saved`."""
        if not current.restarts:
            return saved
        record = self._read_record()
        if record and record["folder"] != str(self.folder.path):  # it is the cold start's
            record = None
        # After damage on disk, the run goes back as far as it has said.
        step = record["step"] if record and record["saved"] <= saved < record["step"] else saved
        if set(self.mesh.world.all_gather_object(step)) == {step} and step != saved:
            self._record = record
            return step
        if record:  # the logs are about to lose its steps
            self._void()
        return saved

    @phase("loading")
    def restore(self, policy: Engine) -> None:
        """Takes a policy that has loaded the checkpoint on disk on to the step that `last_step` has chosen."""
        if not (record := self._record):
            return
        assert policy.optimizer
        if _outline(policy) != record["tensors"]:
            self._void()
            raise RetryableError("the in-memory checkpoint does not match the model")
        for _, tensor, copy in self._pairs(policy):
            tensor.copy_(copy)
        policy.optimizer.steps, policy.optimizer.skipped, policy.optimizer.inherited = record["counts"]
        if record["expert_load"]:
            device = self.mesh.device
            policy.expert_load = torch.tensor(record["expert_load"], dtype=widest_float(device), device=device)
        policy.weights_changed()

    def cost(self, policy: Engine) -> float:
        """The seconds that this rank's copy takes, which is infinite if it can have none. Call it after a step."""
        if self.on_disk.last_saved is None:
            return math.inf
        if self._seconds is None:
            self._seconds = math.inf
            with suppress(OSError):
                size = _size(policy)
                if self._file and (self._file.stat().st_size >= size or has_room_to_keep(size)):
                    self._file.open("r+b").close()
                    self._seconds = size / _BYTES_PER_SECOND
        return self._seconds

    @phase("saving")
    def take(self, policy: Engine, step: int) -> None:
        """Renews the copy. Call it between steps, and not while a save is under way, which a restart would not redo."""
        assert self._file and policy.optimizer
        began, is_mapped = time.perf_counter(), self._memory is not None
        self._void()
        self._outline = self._outline or _outline(policy)
        for group, tensor, copy in self._pairs(policy):
            _copy(copy, tensor)
            if group == "model" and not copy.sum().isfinite():
                return
        optimizer, load = policy.optimizer, policy.expert_load
        record = {
            "folder": str(self.folder.path),
            "saved": self.on_disk.last_saved,
            "step": step,
            "tensors": self._outline,
            "counts": [optimizer.steps, optimizer.skipped, optimizer.inherited],
            "expert_load": None if load is None else load.tolist(),
        }
        assert self._memory is not None
        text, place = json.dumps(record).encode(), len(self._memory)
        with self._file.open("r+b", buffering=0) as file:
            os.pwrite(file.fileno(), text, place)
            os.pwrite(file.fileno(), _POINTER.pack(place, len(text)), 0)
        if is_mapped:  # the first copy also pays for its pages
            self._seconds = time.perf_counter() - began

    def _pairs(self, policy: Engine) -> Iterator[tuple[str, Tensor, Tensor]]:
        """Each of the rank's shards: its group, its tensor, and its place in the file."""
        assert self._file
        if self._memory is None:
            with self._file.open("r+b", buffering=0) as file:
                size = _size(policy)
                file.truncate(max(size, os.fstat(file.fileno()).st_size))
                self._memory = torch.frombuffer(mmap.mmap(file.fileno(), size), dtype=torch.uint8)
        place = _ALIGNMENT
        for group, _, tensor in _shards(policy):
            yield group, tensor, self._memory[place : place + tensor.nbytes].view(tensor.dtype).view(tensor.shape)
            place += _aligned(tensor.nbytes)

    def _read_record(self) -> dict[str, Any] | None:
        if self._file:
            with suppress(OSError, struct.error, ValueError), self._file.open("rb", buffering=0) as file:
                place, length = _POINTER.unpack(file.read(_POINTER.size))
                return json.loads(os.pread(file.fileno(), length, place))
        return None

    def _void(self) -> None:
        if self._file:
            with suppress(OSError), self._file.open("r+b", buffering=0) as file:
                file.write(_POINTER.pack(0, 0))


def _shards(policy: Engine) -> Iterator[tuple[str, str, Tensor]]:
    """The rank's state by group and name, with whatever other ranks hold too, so that it needs none of them."""
    for group, shards in state_of(policy.model, policy.optimizer).items():
        for name, shard in shards.items():
            yield group, name, shard.view.detach()


def _copy(destination: Tensor, source: Tensor) -> None:
    """`copy_`, but on one CPU thread by `memcpy`, which does not first read the memory that it overwrites."""
    if source.is_cpu and source.is_contiguous() and torch.get_num_threads() == 1:
        ctypes.memmove(destination.data_ptr(), source.data_ptr(), source.nbytes)
    else:
        destination.copy_(source)


def _outline(policy: Engine) -> list[str]:
    return [f"{group} {name} {tensor.dtype} {list(tensor.shape)}" for group, name, tensor in _shards(policy)]


def _size(policy: Engine) -> int:
    return _ALIGNMENT + sum(_aligned(tensor.nbytes) for _, _, tensor in _shards(policy))


def _aligned(size: int) -> int:
    return math.ceil(size / _ALIGNMENT) * _ALIGNMENT
