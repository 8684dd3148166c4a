"""The settings that save memory: a quantised base, narrow optimizer state and weights, and offloaded activations."""

from drivetrain.commands.migrate.setting_map import DEEPSPEED, SettingMap

_ADAMW = ("adamw_torch", "adamw_torch_fused", "adamw_hf", "adamw_apex_fused", "paged_adamw_32bit")
_ADAMW_8BIT = ("adamw_8bit", "adamw_bnb_8bit", "paged_adamw_8bit", "adamw_torch_8bit")
_MEGATRON_STATES = {"fp32": "fp32", "bf16": "bf16", "fp16": "bf16", "fp8": "int8"}  # the widest first
_MOMENTS = ("exp_avg_dtype", "exp_avg_sq_dtype")
_ONLY_ADAMW = "Muon's state and master weights are fp32"
_BF16_WEIGHTS = "the weights are bf16, and each update is rounded stochastically, not to the nearest"


def trl_quantization(args: SettingMap) -> None:
    """The rules for TRL's `load_in_4bit` and `load_in_8bit`. They come after those for LoRA."""
    args.defaults |= {"bnb_4bit_quant_type": "nf4"}
    if args.get("load_in_4bit", bool):
        _quantize(args, 4, "load_in_4bit", "bnb_4bit_quant_type", "use_bnb_nested_quant")
    elif args.get("load_in_8bit", bool):
        _quantize(args, 8, "load_in_8bit", "bnb_4bit_quant_type", "use_bnb_nested_quant")
    elif not args.is_unread("load_in_4bit"):
        args.skip("nothing is held in 4 bits", "bnb_4bit_quant_type", "use_bnb_nested_quant")
    args.skip("quantised weights work under FSDP as they are", "bnb_4bit_quant_storage")


def llama_factory_quantization(args: SettingMap) -> None:
    """The rules for LLaMA-Factory's `quantization_bit`. They come after those for LoRA."""
    args.defaults |= {"quantization_method": "bnb", "quantization_type": "nf4", "double_quantization": True}
    name, method, details = "quantization_bit", "quantization_method", ("quantization_type", "double_quantization")
    args.skip("every worker holds its own part of the model", "quantization_device_map")
    if args.is_unread(name):
        args.put("model.quantize", None, name)
        args.skip("it depends on quantization_bit", method, *details)
    elif not (bits := args.get(name, int)):
        args.skip("nothing is quantised without quantization_bit", name, method, *details)
    elif args.get(method, str) in ("bnb", "bitsandbytes") and bits in (4, 8):
        _quantize(args, bits, name, *details)
        args.carried("model.quantize", method)
    else:
        kind = "nf4" if bits <= 4 else "int8"
        if _has_lora(args, name):
            args.put("model.quantize", kind, name)
            args.refuse(f"the types are bitsandbytes' nf4 and int8; {kind} is used", name, method)
        args.skip("only bitsandbytes' 4 bits use it", *details)


def _quantize(args: SettingMap, bits: int, name: str, kind: str, double: str) -> None:
    """Sets `model.quantize` for bitsandbytes' 4 or 8 bits, given the names of the switch and of its 4-bit details."""
    if not _has_lora(args, name):
        args.skip("nothing is held in 4 bits", kind, double)
    elif bits == 8:
        args.put("model.quantize", "int8", name)
        args.refuse('model.quantize = "int8" rounds only the weights, whereas LLM.int8() rounds activations too', name)
        args.skip("nothing is held in 4 bits", kind, double)
    else:
        args.put("model.quantize", "nf4", name)
        if args.get(kind, str) == "nf4":
            args.carried("model.quantize", kind)
        else:
            args.refuse("4-bit weights are NF4, which is used", kind)
        if args.get(double, bool):
            args.refuse("the blocks' scales are not quantised, which takes 0.4 bits more a weight", double)


def _has_lora(args: SettingMap, name: str) -> bool:
    """Whether the run trains adapters. If not, it refuses this setting, which asks for a quantised base."""
    if "lora.rank" in args.config or "lora.rank" in args.to_fill:
        return True
    args.refuse("model.quantize holds only LoRA's frozen base; the weights are not quantised", name)
    return False


def optimizer_state(args: SettingMap, section: str) -> None:
    """The rules for transformers' `optim`."""
    kind = args.get("optim", str)
    if kind in _ADAMW:
        args.carried(f"{section}.name, which is AdamW by default", "optim")
    elif kind not in (*_ADAMW_8BIT, "adamw_torch_4bit"):
        args.refuse("the optimizers are AdamW and Muon; AdamW is used", "optim")
    elif args.config.get(f"{section}.name") == "muon":
        args.skip("Muon replaces it", "optim")
    elif not args.has(f"{DEEPSPEED}optimizer.type"):  # which replaces it
        args.put(f"{section}.state", "int8", "optim")
        if kind not in _ADAMW_8BIT:
            args.refuse("the narrowest optim.state is int8, which is used", "optim")


def pure_bf16(args: SettingMap, name: str) -> None:
    """The rules for a switch that keeps the trained weights in bf16, and with them the moments of torch's AdamW."""
    if args.config.get("optim.name") == "muon":
        args.refuse(_ONLY_ADAMW, name)
        return
    args.put("optim.master_weights", False, name)
    if "optim.state" not in args.config:
        args.put("optim.state", "bf16", name)
    args.refuse(f"with optim.master_weights = false {_BF16_WEIGHTS}", name)


def precision_aware_optimizer(args: SettingMap) -> None:
    """The rules for Megatron's narrow moments and main weights."""
    switch, weights = "use_precision_aware_optimizer", "main_params_dtype"
    if not args.get(switch, bool):
        args.skip("it needs --use-precision-aware-optimizer", *_MOMENTS, weights)
        return
    if args.config.get("optim.name") == "muon":
        args.refuse(_ONLY_ADAMW, switch, *_MOMENTS, weights)
        return
    kinds = {name: args.get(name, str) or "fp32" for name in _MOMENTS}
    state = next((ours for theirs, ours in _MEGATRON_STATES.items() if theirs in kinds.values()), "fp32")
    args.put("optim.state", state, switch, *_MOMENTS)
    for name, kind in kinds.items():
        if kind != state and not args.is_unread(*_MOMENTS):
            args.refuse(f"both moments have one type, of fp32, bf16 and int8; {state} is used", name)
    if args.get(weights, str) in (None, "fp32"):
        args.carried("optim.master_weights, which are fp32 by default", weights)
    else:
        args.put("optim.master_weights", False, weights)
        args.refuse(f"there are no 16-bit main weights; with optim.master_weights = false {_BF16_WEIGHTS}", weights)


def offloaded_activations(args: SettingMap, name: str) -> None:
    """The rules for a switch that keeps activations in CPU memory."""
    if not args.get(name, bool):
        args.skip("activations are offloaded only if a step would not fit otherwise", name)
    elif args.config.get("train.recompute") is False:
        args.skip("it has no effect without gradient checkpointing", name)
    else:
        args.put("train.offload_activations", True, name, note="each layer's input; the rest is recomputed")
