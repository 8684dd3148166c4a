"""Data parallelism: where the fp32 master weights live, replicated (DDP) or sharded (FSDP and HSDP)."""

from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import ExitStack, nullcontext
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from drivetrain.kernels.elementwise import accumulate
from drivetrain.model.canonical import Region, Weighted, full_region
from drivetrain.model.decoder import Decoder
from drivetrain.model.moe import Experts
from drivetrain.parallel.comm_stats import comm_stats
from drivetrain.parallel.group import Group, reduce_scatter
from drivetrain.parallel.mesh import Mesh

Rounding = Mapping[str, Callable[[Tensor], Tensor]]
"""For quantisation-aware training: by parameter name, what gives a working copy's values from its master's.

The master takes the working copy's gradient as it is, which is the straight-through estimator.
"""


class ParameterStore(Protocol):
    """Materializes a model that is on the meta device, and holds its master weights.

    The master of a frozen parameter is in the compute precision. Without `master_weights` all are, and only the
    gradients are fp32.
    """

    regions: dict[str, Region]
    """The region of each parameter that this rank's master weights cover."""

    @property
    def masters(self) -> dict[str, Tensor]: ...

    def take_gradients(self) -> dict[str, Tensor | None]:
        """Returns the master weights' gradients and clears them."""

    def refresh(self) -> None:
        """Updates the working copies. Call it after the master weights change."""

    def full(self, name: str) -> Tensor:
        """An unsharded parameter, in the compute precision and on the device. It is a collective over the shards."""


class Replicated:
    """Unsharded parameters, as in DDP. In fp32 the working parameters are the master weights themselves."""

    def __init__(
        self, model: Weighted, device: torch.device, dtype: torch.dtype, master_weights: bool, rounding: Rounding
    ) -> None:
        self.masters: dict[str, Tensor] = {}
        self._rounding = rounding
        self._copies: list[tuple[Tensor, Tensor]] = []
        parameters: dict[str, nn.Parameter] = {}
        for name, empty in model.named_parameters():
            memory = torch.empty(empty.shape, dtype=dtype if empty.is_floating_point() else empty.dtype, device=device)
            self.masters[name] = working = nn.Parameter(memory, empty.requires_grad)
            if empty.requires_grad and (dtype != torch.float32 or name in rounding):
                master = torch.empty_like(working, dtype=torch.float32) if master_weights else working.detach()
                self.masters[name], master.grad_dtype = master, torch.float32
                if master_weights and name not in rounding:
                    self._copies.append((working.detach(), master))
                working.register_post_accumulate_grad_hook(partial(_move_gradient, master))
            parameters[name] = working
        model.adopt(parameters)
        self._model = model
        self.regions = {name: full_region(master.shape) for name, master in self.masters.items()}

    def take_gradients(self) -> dict[str, Tensor | None]:
        return _take_gradients(self.masters)

    def refresh(self) -> None:
        if self._copies:
            working, masters = zip(*self._copies, strict=True)
            torch._foreach_copy_(list(working), list(masters))
        for name, rounded in self._rounding.items():
            self.full(name).detach().copy_(rounded(self.masters[name]))

    def full(self, name: str) -> Tensor:
        return self._model.get_parameter(name)


class Sharded:
    """Parameters sharded by FSDP2, which all_gathers a block before it runs and reduce_scatters its gradients."""

    def __init__(
        self, model: Weighted, mesh: Mesh, dtype: torch.dtype, offload: bool, master_weights: bool, rounding: Rounding
    ) -> None:
        from torch.distributed import fsdp
        from torch.distributed.tensor import Shard

        for parameter in (parameter for parameter in model.parameters() if parameter.is_floating_point()):
            parameter.data = parameter.data.to(torch.float32 if parameter.requires_grad and master_weights else dtype)
        units: list[tuple[nn.Module, Group]] = []
        if mesh.ep_group.size > 1:
            units = [(module, mesh.expert_shard_group) for module in model.modules() if isinstance(module, Experts)]
        # The embedding and the head stay with the root, because tied weights must share a unit. So do tied blocks.
        uses = Counter(parameter for _, parameter in model.named_parameters(remove_duplicate=False))
        blocks = [block for block in model.blocks if all(uses[parameter] == 1 for parameter in block.parameters())]
        units += [(module, mesh.shard_group) for module in (*blocks, model)]
        self._units: list[Any] = []
        for module, group in units:
            assert group.device_mesh
            unit: Any = fsdp.fully_shard(
                module,
                mesh=group.device_mesh,
                reshard_after_forward=module is not model,  # the engine applies the head after the root's forward
                shard_placement_fn=partial(_placement, Shard, group.size),
                mp_policy=fsdp.MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False),
                offload_policy=fsdp.CPUOffloadPolicy(mesh.device.type != "cpu") if offload else fsdp.OffloadPolicy(),
            )
            # The loss is divided already. Both settings are needed, on every unit, or FSDP takes a mean.
            unit.set_gradient_divide_factor(1.0)
            unit.set_force_sum_reduction_for_comms(True)
            if group.size > 1:
                unit.set_custom_reduce_scatter(_RecordedReduceScatter(group.ranks))
                _time_all_gathers(module, group)
            if module is not model and not isinstance(model, Decoder):
                module.register_forward_pre_hook(_fill_unused_gradients, with_kwargs=True)
            self._units.append(unit)
        model.to_empty(device="cpu" if offload else mesh.device)
        self._device, self._dtype = mesh.device, dtype
        self._parameters: dict[str, Any] = dict(model.named_parameters())
        self.regions = {name: _held(parameter) for name, parameter in self._parameters.items()}
        self._rounding = rounding
        self._unrounded = {name: torch.empty_like(shard) for name, shard in self._shards().items() if name in rounding}
        self._gradients: dict[str, Tensor] = {}  # of bf16 parameters, for which FSDP would add them up in bf16
        for name, parameter in self._parameters.items():
            if parameter.requires_grad and parameter.dtype != torch.float32:
                parameter.register_post_accumulate_grad_hook(
                    partial(_collect_gradient, self._gradients, name, mesh.device)
                )

    @property
    def masters(self) -> dict[str, Tensor]:
        return self._shards() | self._unrounded

    def take_gradients(self) -> dict[str, Tensor | None]:
        taken = {name: g if g is None else g.to_local() for name, g in _take_gradients(self._parameters).items()}
        return taken | {name: self._gradients.pop(name) for name in list(self._gradients)}

    def refresh(self) -> None:
        for unit in self._units:
            unit.reshard()
        shards = self._shards() if self._rounding else {}
        for name, rounded in self._rounding.items():
            shards[name].copy_(rounded(self._unrounded[name]))

    @torch.no_grad()
    def _shards(self) -> dict[str, Tensor]:
        """What FSDP gathers from. It is looked up each time, since FSDP may move a shard to pad or pin it."""
        return {name: parameter.to_local().detach() for name, parameter in self._parameters.items()}

    @torch.no_grad()
    def full(self, name: str) -> Tensor:
        shard = self._parameters[name]
        return shard.to(self._device, self._dtype if shard.is_floating_point() else None).full_tensor()


def _fill_unused_gradients(block: nn.Module, arguments: Any, keywords: dict[str, Any]) -> None:
    """Gives a gradient of zeros to each of a block's parameters that a pass leaves out, such as an idle expert's.

    FSDP reduces only those that have one, so ranks would otherwise send different sizes.
    """
    parameters = [parameter for parameter in block.parameters() if parameter.requires_grad]

    def fill(_: Tensor) -> None:
        for parameter in (parameter for parameter in parameters if parameter.grad is None):
            parameter.grad = torch.zeros_like(parameter)

    inputs = (x for x in (*arguments, *keywords.values()) if isinstance(x, Tensor) and x.requires_grad)
    if torch.is_grad_enabled() and (x := next(inputs, None)) is not None:
        x.register_hook(fill)


class _RecordedReduceScatter:
    """FSDP's reduce_scatter, as one that `comm_stats` sees."""

    def __init__(self, ranks: tuple[int, ...]) -> None:
        self.ranks = ranks

    def allocate(self, size: Any, *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, group: Any, **options: Any) -> None:
        comm_stats.note(self.ranks, input_tensor)
        # On a GPU it runs on a stream of its own, and holds up nothing before the next all_gather.
        with comm_stats.waiting(self.ranks) if input_tensor.is_cpu else nullcontext():
            reduce_scatter(output_tensor, input_tensor, group)


def _time_all_gathers(unit: nn.Module, group: Group) -> None:
    """Counts FSDP's waits for a unit's all_gather in `comm_stats`, with a hook on each side of FSDP's own."""
    waiting = ExitStack()

    def begin(*_: Any) -> None:
        waiting.enter_context(comm_stats.waiting(group.ranks))

    def end(*_: Any) -> None:
        waiting.close()

    def hook_outputs(hook: Callable[..., None], module: nn.Module, inputs: Any, outputs: Any) -> None:
        for x in tree_leaves(outputs):
            if isinstance(x, Tensor) and x.requires_grad:
                x.register_hook(hook)

    for hook, first in ((begin, True), (end, False)):
        unit.register_forward_pre_hook(hook, prepend=first)
        unit.register_forward_hook(partial(hook_outputs, hook), prepend=first)


def _placement(shard: type, ranks: int, parameter: Tensor) -> Any:
    """The dimension that FSDP shards: the first, or the second for experts if only that one divides evenly."""
    return shard(int(parameter.ndim == 3 and len(parameter) % ranks > 0 and parameter.shape[1] % ranks == 0))


def _held(parameter: Any) -> Region:
    """The region of a DTensor on this rank. FSDP splits as `torch.chunk` does, so the last ranks may hold nothing."""
    region, dim, mesh = list(full_region(parameter.shape)), parameter.placements[0].dim, parameter.device_mesh
    chunk = -(-len(region[dim]) // mesh.size())
    region[dim] = region[dim][chunk * mesh.get_local_rank() :][:chunk]
    return tuple(region)


def _take_gradients(parameters: dict[str, Any]) -> dict[str, Any]:
    gradients = {name: parameter.grad for name, parameter in parameters.items()}
    for parameter in parameters.values():
        parameter.grad = None
    return gradients


def _move_gradient(master: Tensor, working: Tensor) -> None:
    """Accumulates a bf16 gradient into the master's fp32 gradient, and frees it."""
    assert working.grad is not None
    master.grad = working.grad.float() if master.grad is None else accumulate(master.grad, working.grad)
    working.grad = None


def _collect_gradient(gradients: dict[str, Tensor], name: str, device: torch.device, parameter: Any) -> None:
    """Does the same for a shard of FSDP's."""
    grad, parameter.grad = parameter.grad.to_local(), None
    if grad.is_cpu and device.type != "cpu":  # before 2.13, torch calls this while the copy to the host is under way
        torch.accelerator.current_stream(device).synchronize()
    gradients[name] = gradients[name].add_(grad) if name in gradients else grad.float()
