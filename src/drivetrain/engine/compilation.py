"""Regional `torch.compile` for the transformer blocks.

The parts of a layer that treat each token alone are compiled, each as one graph for every layer and any number of
tokens. Attention or DeltaNet, collectives and the routing of tokens to experts run between those parts, as they are.
"""

import weakref
from collections.abc import Callable, Hashable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from drivetrain.activity import phase
from drivetrain.engine.kernel_selection import report_fallback
from drivetrain.kernels.check import disagreement, failure
from drivetrain.model.block import TransformerBlock
from drivetrain.model.decoder import Decoder
from drivetrain.model.layers import Mlp
from drivetrain.model.lora import LoraAdapter
from drivetrain.model.moe import Experts
from drivetrain.parallel.mesh import Mesh

_TOLERANCE = {"fp32": 1e-3, "bf16": 5e-2, "fp8": 0.2}  # fused operators round less often than eager ones
# Otherwise a norm's backward pass is compiled again on each side of several thresholds in the number of tokens.
_ANY_SIZE = "triton.mix_order_reduction_non_strict_mode"


class Compiler:
    """An engine's compiled code. Each graph is compared with eager mode on the first inputs that it gets."""

    def __init__(self, precision: str, mesh: Mesh) -> None:
        import torch._dynamo

        # One process may hold several models, each of which is run with and without grad and adapters.
        torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, 64)
        torch._dynamo.config.skip_fsdp_guards = False  # or it would not see an adapter being switched off
        self.mesh, self.tolerance, self.enabled = mesh, _TOLERANCE[precision], True
        self.backend: Any = "inductor"
        self._compiled: dict[Callable[..., Any], Callable[..., Any]] = {}
        self._faults: dict[Hashable, str | None] = {}  # for each graph
        self._agreed: set[Hashable] = set()

    def apply(self, model: Decoder) -> None:
        """Replaces the blocks' compilable methods with ones that compile on first use."""
        for layer in model.blocks:
            vars(layer).pop("after_mixing", None)  # its MLP may have been tiled since an earlier call
            for owner, name in _regions(layer, self.mesh.dims.tp > 1):
                method = getattr(type(owner), name)
                shapes = tuple(parameter.shape for parameter in owner.parameters())
                adapter = next((module for module in owner.modules() if isinstance(module, LoraAdapter)), None)
                # A weak reference, so that a model's memory is freed as soon as it is dropped.
                setattr(owner, name, partial(self._call, method, weakref.ref(owner), shapes, adapter))

    def sync_fallback(self, kind: Hashable) -> None:
        """Has all ranks fall back to eager mode if a graph failed on any. Call it on all ranks after each pass.

        Only the first pass of each `kind` costs a collective.
        """
        if self.enabled and kind not in self._agreed:
            self._agreed.add(kind)
            fault = next(filter(None, self._faults.values()), None)
            self.enabled = not report_fallback("the compiled layer", self.mesh.world.all_gather_object(fault))

    def _call(self, method: Any, module: Any, shapes: Hashable, adapter: LoraAdapter | None, *arguments: Any) -> Any:
        """Runs a method's compiled graph, which is checked on first use, or the eager method if that check failed."""
        owner = module()
        if not self.enabled or len(arguments[0]) < 2:  # sizes of 0 and 1 would each be compiled anew
            return method(owner, *arguments)
        kinds = tuple((x.shape[1:], x.requires_grad) if isinstance(x, Tensor) else x for x in arguments)
        modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled(), adapter and adapter.enabled
        graph = method, shapes, kinds, modes
        if graph not in self._faults:
            self._check(graph, method, owner, arguments)
        if self._faults.get(graph, "unchecked"):
            return method(owner, *arguments)
        return self._compiled[method](owner, *_dynamic(arguments))

    @phase("compiling the layers")
    def _check(self, graph: Hashable, method: Any, owner: nn.Module, arguments: tuple[Any, ...]) -> None:
        """Compiles a graph, and records whether its outputs and gradients differ from eager mode's."""
        expected = _both_passes(method, owner, arguments)
        if not all(x.isfinite().all() for x in expected):  # these inputs can show nothing
            return
        try:
            if method not in self._compiled:
                self._compiled[method] = _compile(method, self.backend)
            found = _both_passes(self._compiled[method], owner, arguments)
            self._faults[graph] = disagreement(found, expected, self.tolerance)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # the compiler and its tools can raise anything
            self._faults[graph] = failure(getattr(error, "inner_exception", error))


def _compile(method: Callable[..., Any], backend: Any) -> Callable[..., Any]:
    options: Any = None
    if backend == "inductor" and _ANY_SIZE in torch._inductor.list_options():
        options = {_ANY_SIZE: True}
    return torch.compile(method, backend=backend, fullgraph=True, dynamic=False, options=options)


def _regions(layer: TransformerBlock, tensor_parallel: bool) -> Iterator[tuple[nn.Module, str]]:
    """The methods to compile. Under tensor parallelism they are smaller, as collectives are hooked between them.

    The loop over an MLP's tiles is left out too.
    """
    if tensor_parallel:
        yield from ((layer.input_layernorm, "forward"), (layer.mixer, "forward"))
    else:
        yield layer, "before_mixing"
    if isinstance(layer.mlp, Mlp) and not (tensor_parallel or layer.mlp.tile):
        yield layer, "after_mixing"
        return
    yield from ((layer.mixer.output, "forward"), (layer, "add_norm"))
    yield from ((module, "transform") for module in layer.mlp.modules() if isinstance(module, Mlp))
    yield from ((module, "activation") for module in layer.mlp.modules() if isinstance(module, Experts))


def _dynamic(arguments: Any) -> Any:
    """Marks each tensor's first dimension, that of the tokens, as dynamic."""
    for x in arguments:
        if isinstance(x, Tensor):
            torch._dynamo.maybe_mark_dynamic(x, 0)
    return arguments


def _both_passes(function: Any, owner: nn.Module, arguments: tuple[Any, ...]) -> list[Tensor]:
    """The results, and their gradients for the inputs and the weights. It leaves no trace in the step around it."""
    inputs = [x.detach().requires_grad_(x.requires_grad) if isinstance(x, Tensor) else x for x in arguments]
    with saved_tensors_hooks(lambda x: x.detach(), lambda x: x):  # these hide the hooks of recomputation
        results = function(owner, *_dynamic(inputs))
    outs = [x for x in (results if isinstance(results, tuple) else [results]) if x is not None]
    if not (learning := [x for x in outs if x.requires_grad]):
        return outs
    leaves = [x for x in (*inputs, *owner.parameters()) if isinstance(x, Tensor) and x.requires_grad]
    generator = torch.Generator(outs[0].device).manual_seed(0)
    upstream = [x.new_empty(x.shape).normal_(generator=generator) for x in learning]
    grads = torch.autograd.grad(learning, leaves, upstream, allow_unused=True)
    return [x.detach() for x in (*outs, *grads) if x is not None]
