"""The data axis: who holds the fp32 master weights, and how the model gets its working copy of them."""

from functools import partial

import torch
from torch import Tensor
from torch.nn import Parameter

from drivetrain.model.decoder import Decoder
from drivetrain.parallel.mesh import Mesh


class Replicated:
    """Every rank holds all the weights. In fp32 the model's parameters are the masters themselves."""

    def __init__(self, model: Decoder, mesh: Mesh, dtype: torch.dtype, trained: bool) -> None:
        """Gives memory to a model on the meta device. A frozen model has only its working weights."""
        self.mesh = mesh
        self.masters: dict[str, Tensor] = {}
        self._copies: list[tuple[Tensor, Tensor]] = []
        made: dict[Tensor, Parameter] = {}  # tied modules keep sharing their parameter
        for name, empty in list(model.named_parameters(remove_duplicate=False)):
            if empty not in made:
                made[empty] = self._allocate(name, empty.shape, dtype, trained)
            owner, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(owner), attribute, made[empty])

    def refresh(self) -> None:
        """Call after the masters change."""
        if self._copies:
            working, masters = zip(*self._copies, strict=True)
            torch._foreach_copy_(list(working), list(masters))

    def gradients(self) -> dict[str, Tensor]:
        """Takes the masters' gradients, summed over the ranks. The next backward pass starts from none."""
        gradients = {}
        for name, master in self.masters.items():
            gradients[name] = self.mesh.sum(torch.zeros_like(master) if master.grad is None else master.grad)
            master.grad = None
        return gradients

    def _allocate(self, name: str, size: torch.Size, dtype: torch.dtype, trained: bool) -> Parameter:
        self.masters[name] = working = Parameter(torch.empty(size, dtype=dtype, device=self.mesh.device), trained)
        if trained and dtype != torch.float32:
            self.masters[name] = master = torch.empty_like(working, dtype=torch.float32)
            self._copies.append((working.detach(), master))
            working.register_post_accumulate_grad_hook(partial(_move_gradient, master))
        return working


def _move_gradient(master: Tensor, working: Tensor) -> None:
    """Microbatches add up in fp32, and a bf16 gradient lives only until it is added."""
    assert working.grad is not None
    master.grad = working.grad.float() if master.grad is None else master.grad.add_(working.grad)
    working.grad = None
