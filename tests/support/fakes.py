"""Runs one rank of the real engine with tensors that have no memory, and peers that do not exist."""

import weakref
from contextlib import contextmanager
from unittest import mock

import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.debug import _clear_sharding_prop_cache
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from drivetrain.parallel.mesh import Mesh
from drivetrain.parallel.weights import ParallelModel


class Ledger(TorchDispatchMode):
    """The bytes that all tensors made within it would take."""

    def __init__(self):
        super().__init__()
        self.sizes, self.total, self.peak = {}, 0, 0
        self.on_host, self.fake_mode = weakref.WeakSet(), FakeTensorMode(allow_non_fake_inputs=True)

    def host_tensor(self, size, dtype):
        """Stands in for a GPU run's host memory, which is not counted."""
        with _disable_current_modes(), self.fake_mode:
            tensor = torch.empty(size, dtype=dtype)
        self.on_host.add(tensor.untyped_storage())
        return tensor

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        if DTensor in types:  # its own operators then come here
            return NotImplemented
        result = operator(*arguments, **keywords or {})
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and not tensor.is_meta:
                self.enter(tensor.untyped_storage())
        return result

    def enter(self, storage):
        if storage in self.on_host:
            return
        if id(storage) not in self.sizes:
            weakref.finalize(storage, self.leave, id(storage))
        self.total += storage.nbytes() - self.sizes.get(id(storage), 0)
        self.sizes[id(storage)], self.peak = storage.nbytes(), max(self.peak, self.total)

    def leave(self, key):
        self.total -= self.sizes.pop(key)


@contextmanager
def fake_rank(dims, rank=0):
    """Yields its mesh and its ledger. FSDP frees a layer by resizing its storage, which is no operator."""
    ledger, resize = Ledger(), torch.UntypedStorage.resize_

    def resized(storage, size):
        resize(storage, size)
        ledger.enter(storage)

    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=dims.workers)
    try:
        mesh = Mesh.of_process_group(torch.device("cpu"), dims)
        alone = mock.patch.object(ParallelModel, "_ranks_of_copy", lambda self: [rank])  # no peer draws its weights
        with alone, mock.patch.object(torch.UntypedStorage, "resize_", resized), ledger.fake_mode, ledger:
            yield mesh, ledger
    finally:
        dist.destroy_process_group()
        _clear_sharding_prop_cache()  # it would give a later, equal mesh these groups' names
