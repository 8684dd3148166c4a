"""Keeps recomputed layers' inputs in host memory. The copies run on a stream of their own, beside the layers."""

import weakref
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

_PIECE = 2**26  # bytes. torch rounds each pinned block up to a power of two


def host_like(x: Tensor) -> Tensor:
    """Host memory for a copy of a tensor, pinned so that the copy does not hold the host up."""
    return torch.empty(x.shape, dtype=x.dtype, pin_memory=x.device.type != "cpu")


class ActivationOffload:
    """Sends a layer's input to the host while that layer runs, and fetches it while the next one runs backward."""

    def __init__(self, device: torch.device) -> None:
        self._streams: Any = torch.get_device_module(device)
        self._side = self._streams.Stream()
        self._last: weakref.ref[_Offloaded] | None = None

    def hooks(self, is_first: bool) -> saved_tensors_hooks:
        """The context for one layer's `checkpoint`. `is_first` says that no layer runs backward after it."""

        def pack(x: Tensor) -> Any:
            if not x.requires_grad:
                return x
            if before := self._last and self._last():
                before.release()
            saved = _Offloaded(x.detach(), None if is_first else self._last, self._streams, self._side)
            self._last = weakref.ref(saved)
            return saved

        return saved_tensors_hooks(pack, lambda saved: saved.take() if isinstance(saved, _Offloaded) else saved)


class _Offloaded:
    """One tensor on its way to the host and back."""

    def __init__(self, x: Tensor, before: "weakref.ref[_Offloaded] | None", streams: Any, side: Any) -> None:
        self._shape, self._device, self._before, self._streams, self._side = x.shape, x.device, before, streams, side
        self._flat: Tensor | None = x.contiguous().view(-1)
        self._host = [host_like(piece) for piece in self._pieces()]
        self._copy(self._host, self._pieces())

    def release(self) -> None:
        """Gives up the device's copy. No later kernel can get its memory before the transfer has ended."""
        self._streams.current_stream().wait_event(self._copied)
        self._flat = None

    def fetch(self) -> None:
        """Starts bringing it back."""
        if self._flat is None:
            self._flat = torch.empty(self._shape.numel(), dtype=self._host[0].dtype, device=self._device)
            self._copy(self._pieces(), self._host)

    def take(self) -> Tensor:
        """The tensor, on its device. The one before it sets out meanwhile."""
        self.fetch()
        flat = self._flat
        assert flat is not None
        self.release()
        if before := self._before and self._before():
            before.fetch()
        return flat.view(self._shape)

    def _pieces(self) -> list[Tensor]:
        assert self._flat is not None
        return list(self._flat.split(_PIECE // self._flat.itemsize))

    def _copy(self, destinations: list[Tensor], sources: list[Tensor]) -> None:
        self._side.wait_stream(self._streams.current_stream())
        with self._streams.stream(self._side):
            for destination, source in zip(destinations, sources, strict=True):
                destination.copy_(source, non_blocking=True)
        self._copied = self._side.record_event()
