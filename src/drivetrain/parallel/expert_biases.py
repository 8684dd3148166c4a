"""The routers' expert biases: state that is saved with the weights, and updated from the experts' load."""

import torch
from torch import Tensor

from drivetrain.model.canonical import full_region
from drivetrain.model.decoder import Decoder


class ExpertBiases:
    """A `ParameterStore` for a stage's expert biases. Each of its ranks has them whole, in fp32 and on the device."""

    def __init__(self, stage: Decoder, device: torch.device) -> None:
        self.masters = {name: torch.empty(bias.shape, device=device) for name, bias in stage.expert_biases.items()}
        self.regions = {name: full_region(bias.shape) for name, bias in self.masters.items()}
        stage.adopt(self.masters)
        first_ahead = stage.spec.num_layers
        self._layers = {
            name: int(name.split(".")[1]) + first_ahead * name.startswith("ahead.") for name in self.masters
        }

    def take_gradients(self) -> dict[str, Tensor | None]:
        return {}

    def refresh(self) -> None:
        """The routers use the masters themselves."""

    def full(self, name: str) -> Tensor:
        return self.masters[name]

    def add(self, changes: dict[int, Tensor]) -> None:
        """Adds a change to each layer's bias."""
        for name, layer in self._layers.items():
            self.masters[name].add_(changes[layer])
