"""What DeltaNet layers keep of each reply in place of keys and values. Its size does not grow with the reply."""

import torch
from torch import Tensor

from drivetrain.generation.inference_model import InferenceModel
from drivetrain.kernels.delta_rule import delta_step
from drivetrain.model.recurrence import split_channels


class RecurrentStates:
    """For each such layer and slot, the convolution's last inputs and the state. It is a step's `RecurrenceFn`."""

    def __init__(self, model: InferenceModel, slots: int) -> None:
        self.spec, self.slots = model.spec.deltanet, slots
        self._layers: dict[int, list[Tensor]] = {}

    def store(self, slot: int, states: dict[int, list[Tensor]]) -> None:
        """Starts a slot from the states at the end of a prompt."""
        for layer, ends in states.items():
            if layer not in self._layers:
                self._layers[layer] = [end.new_empty(self.slots, *end.shape) for end in ends]
            for held, end in zip(self._layers[layer], ends, strict=True):
                held[slot] = end

    def copy(self, slot: int) -> dict[int, list[Tensor]]:
        """A slot's states, as `store` takes them."""
        return {layer: [held[slot].clone() for held in both] for layer, both in self._layers.items()}

    def move(self, slot: int, last: int) -> None:
        """Moves the last slot's states into one that has been freed."""
        for held in (held for both in self._layers.values() for held in both if slot != last):
            held[slot] = held[last]

    def __call__(self, layer: int, qkv: Tensor, filters: Tensor, log_decay: Tensor, beta: Tensor) -> Tensor:
        assert self.spec
        tails, states = (held[: len(qkv)] for held in self._layers[layer])
        window = torch.cat([tails, qkv.unsqueeze(1)], 1)  # [replies, kernel_size, channels]
        tails.copy_(window[:, 1:])
        convolved = (window * filters.T.float()).sum(1).to(qkv.dtype)
        return delta_step(*split_channels(convolved, beta.shape[1], self.spec), log_decay, beta, states)
