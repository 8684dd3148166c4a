"""A stand-in for an accelerator that is not CUDA. As a program, it runs `drivetrain` commands with that as `npu`.

The program takes a JSON list of the commands, and ends by printing a list of their exit codes or tracebacks.

Its tensors wrap the CPU's, whose operators do the arithmetic. Like the least able of real devices, it refuses
float64, an operator on tensors of two devices, and the operators that only some devices have. An index out of range
ends the process, as on a GPU. It has no collectives.
"""

import json
import sys
import traceback
from functools import partial

import torch
from torch.utils._pytree import tree_flatten, tree_map
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

aten = torch.ops.aten
_LACKING = "_fused_adam", "_grouped_mm", "_scaled_mm", "mkldnn", "_for_cpu", "_flash_attention"
_CROSSING = aten.copy_, aten._to_copy, aten._copy_from, aten.index, aten.index_put_, aten._index_put_impl_
_MEMORY = 2**33


class _Module(_DummyBackendModule):
    """What `torch.npu` is."""

    def get_device_name(self, device=None):
        return "Simulated NPU"

    def is_bf16_supported(self):
        return False

    def mem_get_info(self, device=None):
        return _MEMORY, _MEMORY

    def memory_reserved(self, device=None):
        return 0

    memory_allocated = memory_reserved

    def get_amp_supported_dtype(self):
        return [torch.bfloat16]


class NpuTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, host):
        if host.dtype == torch.float64:
            raise TypeError("this device has no float64")
        layout = {"strides": host.stride(), "storage_offset": host.storage_offset(), "dtype": host.dtype}
        tensor = torch.Tensor._make_wrapper_subclass(cls, host.shape, device="npu:0", **layout)
        tensor.host = host
        return tensor

    def __repr__(self):
        return f"npu {self.host}"

    def tolist(self):
        return self.host.tolist()

    @classmethod
    def __torch_dispatch__(cls, operator, types, arguments=(), options=None):
        return _run(operator, *arguments, **options or {})


def _run(operator, *arguments, **options):
    if any(part in str(operator) for part in _LACKING):
        raise NotImplementedError(f"this device has no {operator}")
    if operator.overloadpacket in (aten.to, aten.type_as):  # in inference mode, these arrive as they were called
        return operator.decompose(*arguments, **options)
    if operator is aten._copy_from.default:
        operator, arguments = aten.copy_.default, (arguments[1], arguments[0])
    tensors = [each for each in tree_flatten((arguments, options))[0] if isinstance(each, torch.Tensor)]
    if operator.overloadpacket not in _CROSSING and any(each.is_cpu and each.dim() for each in tensors):
        raise RuntimeError(f"{operator} got tensors on two devices")
    target = options.get("device")
    if target is not None and torch.device(target).type == "npu":
        options["device"], target = torch.device("cpu"), None
    given = {id(_host(each)): each for each in tensors}
    try:
        result = operator(*tree_map(_host, arguments), **tree_map(_host, options))
    except IndexError as error:
        sys.exit(f"device-side assert in {operator}: {error}")

    def placed(value):
        if not isinstance(value, torch.Tensor) or target is not None:
            return value
        if operator._schema.is_mutable and id(value) in given:
            return _in_step(given[id(value)])
        with torch.inference_mode(value.is_inference()):
            return NpuTensor(value)

    return tree_map(placed, result)


def _host(value):
    return value.host if isinstance(value, NpuTensor) else value


def _in_step(tensor):
    """The tensor, with the shape that an operator may have given the one that it wraps."""
    if isinstance(tensor, NpuTensor) and (tensor.shape, tensor.stride()) != (tensor.host.shape, tensor.host.stride()):
        tensor.data = NpuTensor(tensor.host)
    return tensor


def install():
    """Makes it this process's accelerator, for good. The result must be kept."""
    _setup_privateuseone_for_python_backend("npu", _Module())
    torch.accelerator.synchronize = lambda device=None: None  # a back end in Python cannot supply that
    libraries = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    libraries[0].fallback(_run, "PrivateUse1")
    for operator in (aten.empty_strided.default, aten.empty.memory_format, aten._copy_from.default):
        libraries[1].impl(operator, partial(_run, operator), "PrivateUse1")  # `torch.tensor` goes past the fallback
    return libraries


if __name__ == "__main__":
    from drivetrain.cli.main import main

    kept, codes = install(), []
    for words in json.loads(sys.argv[1]):
        try:
            codes.append(main(words))
        except Exception:
            codes.append(traceback.format_exc())
    print(json.dumps(codes))
