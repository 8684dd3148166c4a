"""The Muon optimizer: Nesterov momentum, orthogonalized for each full canonical matrix."""

import math

import torch
from torch import Tensor

from drivetrain.config.sections import OptimConfig
from drivetrain.parallel.matrices import Matrices
from drivetrain.parallel.weights import ParallelModel

_NEWTON_SCHULZ = 3.4445, -4.7750, 2.0315


class Muon:
    """Updates the hidden matrices. Embeddings, the head, routers, vectors and a tower are left to AdamW."""

    def __init__(self, weights: ParallelModel, dtype: torch.dtype) -> None:
        self.names = {name for name in weights.optimized if weights.roles[name].is_hidden}
        self.matrices, self.device, self.dtype = Matrices(weights, self.names), weights.mesh.device, dtype

    def step(
        self,
        weights: dict[str, Tensor],
        gradients: dict[str, Tensor],
        momenta: dict[str, Tensor],
        settings: OptimConfig,
        lr: Tensor,
        divisor: Tensor | None,
        finite: Tensor,
    ) -> None:
        """Updates the weights, using the gradients' memory. Unless `finite`, the momenta stay and `lr` must be 0."""
        updates = {name: gradients[name] for name in self.names}
        for name, update in updates.items():
            torch.where(finite, update if divisor is None else update.div_(divisor), momenta[name], out=update)
            update.lerp_(momenta[name].lerp_(update, 1 - settings.momentum), settings.momentum)
        self.matrices.apply(updates, self._orthogonal)
        for name, update in updates.items():
            weights[name].addcmul_(update.add_(weights[name], alpha=settings.weight_decay), lr, value=-1)

    def _orthogonal(self, matrix: Tensor) -> Tensor:
        """Newton-Schulz orthogonalization, scaled to an RMS of about 0.2 to match AdamW's updates."""
        tall, (a, b, c) = matrix.shape[0] > matrix.shape[1], _NEWTON_SCHULZ
        x = matrix.to(self.device)  # an offloaded one would take the host minutes
        x = (x / x.norm().clamp(min=1e-7)).to(self.dtype)
        x = x.T if tall else x
        for _ in range(5):
            gram = x @ x.T
            x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
        return ((x.T if tall else x).float() * (0.2 * math.sqrt(max(matrix.shape)))).to(matrix.device)
