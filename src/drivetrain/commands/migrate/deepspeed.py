"""DeepSpeed's and Accelerate's settings, reconciled with the trainer's own."""

from collections.abc import Mapping
from typing import Any

from drivetrain.commands.migrate.setting_map import DEEPSPEED, LAUNCH, SettingMap, Tables

TRAINER_EQUIVALENTS: dict[str, tuple[str, type]] = {
    "train_micro_batch_size_per_gpu": ("per_device_train_batch_size", int),
    "gradient_accumulation_steps": ("gradient_accumulation_steps", int),
    "gradient_clipping": ("max_grad_norm", float),
    "optimizer.params.lr": ("learning_rate", float),
    "optimizer.params.betas.0": ("adam_beta1", float),
    "optimizer.params.betas.1": ("adam_beta2", float),
    "optimizer.params.eps": ("adam_epsilon", float),
    "optimizer.params.weight_decay": ("weight_decay", float),
    "scheduler.params.warmup_max_lr": ("learning_rate", float),
    "scheduler.params.warmup_num_steps": ("warmup_steps", float),
    "scheduler.params.total_num_steps": ("max_steps", int),
    "fp16.enabled": ("fp16", bool),
    "bf16.enabled": ("bf16", bool),
}
MEGATRON_EQUIVALENTS: dict[str, tuple[str, type]] = {
    "train_micro_batch_size_per_gpu": ("micro_batch_size", int),
    "train_batch_size": ("global_batch_size", int),
    "gradient_clipping": ("clip_grad", float),
    "fp16.enabled": ("fp16", bool),
    "bf16.enabled": ("bf16", bool),
}
UNNEEDED: Tables = [{
    "Drivetrain starts its own workers": "launch:*",
    "an environment variable; set it as before if you still need it": "env:* env",
    "bf16 needs no loss scaling": "ds:fp16.* ds:bf16.*",
    "it tunes DeepSpeed's memory or communication, and not the result": """
        ds:zero_optimization.* ds:zero_allow_* ds:zero_force_* ds:prescale_gradients ds:gradient_predivide_factor
        ds:communication_data_type ds:data_types.* ds:activation_checkpointing.* ds:aio.* ds:sparse_gradients
        ds:checkpoint.* ds:memory_breakdown ds:disable_allgather ds:torch_autocast.* ds:compile.* ds:hybrid_engine.*
        ds:optimizer.params.torch_adam ds:optimizer.params.fused""",
    "each step's metrics go to metrics.jsonl": """
        ds:steps_per_print ds:wall_clock_breakdown ds:dump_state ds:flops_profiler.* ds:comms_logger.* ds:tensorboard.*
        ds:wandb.* ds:csv_monitor.* ds:comet.* ds:comms_config.* ds:monitor_config.*""",
}]  # fmt: skip
UNSUPPORTED: Tables = [{
    "this DeepSpeed feature has no counterpart": """
        ds:curriculum_learning.* ds:data_efficiency.* ds:compression_training.* ds:progressive_layer_drop.* ds:amp.*
        ds:sparse_attention.* ds:autotuning.* ds:elasticity.* ds:quantize_training.*""",
    "set parallel.tp yourself, and count only data-parallel devices in the batch": """
        ds:tensor_parallel.* launch:parallelism_config_*_size=1 launch:*megatron_lm*""",
    "the warm-up starts at zero": "ds:scheduler.params.warmup_min_lr=0|auto ds:scheduler.params.warmup_min_ratio",
}]  # fmt: skip
_SCHEDULES = {"WarmupLR": "constant", "WarmupDecayLR": "linear", "WarmupCosineLR": "cosine"}
_TOTAL, _MICRO, _STEPS = (DEEPSPEED + key for key in ("train_batch_size", *list(TRAINER_EQUIVALENTS)[:2]))


def reconcile(args: SettingMap, equivalents: Mapping[str, tuple[str, type]]) -> None:
    """Settles the values that both DeepSpeed and the trainer have a setting for.

    `auto` takes the argument's value. A value of its own stands in for a missing argument, or must equal it.
    """
    name = DEEPSPEED + "optimizer.params.betas"
    if betas := args.entries.get(name):
        pair = ["auto"] * 2 if betas.value == "auto" else args.items(name, float)
        del args.entries[name]
        for index, beta in enumerate(pair):
            args.add(f"{name}.{index}", f"{betas.label}.{index}", beta)
    args.rename(DEEPSPEED + "bfloat16.enabled", DEEPSPEED + "bf16.enabled")
    for key, (argument, kind) in equivalents.items():
        for name in (DEEPSPEED + key, LAUNCH + key):
            _reconcile(args, name, argument, kind)
    for name in args.matching(f"{DEEPSPEED}*.enabled"):
        if args.raw(name) is False:
            args.skip("it is off", *args.matching(name.replace(".enabled", ".*")))


def _reconcile(args: SettingMap, name: str, argument: str, kind: type) -> None:
    if not args.has(name):
        return
    is_ratio = argument == "warmup_steps" and (args.has("warmup_ratio") or 0 < args.get(argument, float) < 1)
    theirs: Any = args.get(argument, kind)
    if args.is_unread(argument):
        args.unread(f"it follows {args.label(argument)}", name)
    elif args.raw(name) == "auto":
        found = "the run's length" if theirs == -1 else "the warm-up's share of the run" if is_ratio else f"{theirs:g}"
        args.carried(f"resolved to {str(theirs).lower() if kind is bool else found}", name)
    elif not args.has(argument) or (is_ratio and not theirs):
        args.rename(name, argument)
    elif args.get(name, kind) == theirs:
        args.carried(f"it agrees with {args.label(argument)}", name)
    else:
        clash = f"{args.label(argument)} is {theirs}"
        _contradict(args, name, clash, f"{clash}, which was taken")


def _contradict(args: SettingMap, name: str, note: str, action: str) -> None:
    """Refuses a setting that disagrees with the others, and puts that on the to-do list."""
    args.refuse(f"it contradicts the rest: {note}", name)
    args.actions.append(f"Contradiction: {args.label(name)} is {args.raw(name)}, but {action}.")


def complete_batch(args: SettingMap, micro: str, steps: str) -> None:
    """Derives whichever of the three batch settings is missing, as DeepSpeed does.

    All three give the number of devices.
    """
    if args.raw(_TOTAL) in (None, "auto"):
        return
    total, each = args.count(_TOTAL), args.count(micro) * args.count(steps)
    is_set = [args.has(name, equivalent) for name, equivalent in ((micro, _MICRO), (steps, _STEPS))]
    if all(is_set):
        args.devices = args.devices or (None if total % each else total // each)
        return
    known, missing = (micro, steps) if is_set[0] else (steps, micro)
    divisor = args.count(known) * (args.devices or 1)
    if not total % divisor:
        args.defaults[missing] = total // divisor


def check_batch(args: SettingMap, size: int, formula: str) -> None:
    """Compares DeepSpeed's `train_batch_size` with the size that the trainer's settings give."""
    if args.raw(_TOTAL) == "auto":
        args.carried(f"resolved to {size}", _TOTAL)
    elif args.count(_TOTAL) in (None, size):
        args.carried("train.batch_size", _TOTAL)
    else:
        _contradict(args, _TOTAL, f"{formula} is {size}", f"{formula} is {size}, which was taken")


def check_accumulation(args: SettingMap, steps: int | None) -> None:
    """Compares DeepSpeed's accumulation with what Megatron's batch sizes need, as Megatron has no setting for it."""
    if steps is None or args.raw(_STEPS) in (None, "auto") or args.count(_STEPS) == steps:
        args.skip("accumulation follows from train.batch_size", _STEPS)
    else:
        _contradict(args, _STEPS, f"the batch sizes need {steps}", f"the batch needs {steps}")


def optimizer(args: SettingMap) -> None:
    """The rules for DeepSpeed's optimizer and clipping."""
    name, mode = DEEPSPEED + "optimizer.type", DEEPSPEED + "optimizer.params.adam_w_mode"
    kind = (args.get(name, str) or "adamw").lower()
    if kind not in ("adam", "adamw"):
        args.refuse("the optimizers are AdamW and Muon; AdamW is used", name)
    elif kind == "adam" and args.get(mode, bool) is False:
        args.refuse("weight decay is always decoupled", mode)
    if args.has(name):
        args.carried("optim.name (AdamW, which here spares norms and biases from decay)", name)
        args.skip("DeepSpeed's optimizer replaces it", "optim")
    labels = [entry.label for entry in args.entries.values()]
    if args.matching(f"{DEEPSPEED}*") and not any(label.endswith("gradient_clipping") for label in labels):
        args.actions.append("DeepSpeed's config has no gradient_clipping, so it may not have clipped. optim.clip does.")


def schedule(args: SettingMap, section: str) -> str | None:
    """Migrates DeepSpeed's scheduler, which replaces the trainer's, and gives our name for it."""
    name, params = f"{DEEPSPEED}scheduler.type", f"{DEEPSPEED}scheduler.params"
    shape, floor = f"{params}.warmup_type", f"{params}.cos_min_ratio"
    if not args.has(name):
        return None
    if not (ours := _SCHEDULES.get(args.get(name, str))):
        args.refuse("the schedules are constant, linear, cosine and wsd", *args.matching(f"{DEEPSPEED}scheduler.*"))
        return None
    args.defaults |= {shape: "log", floor: 1e-4}
    args.put(f"{section}.schedule", ours, name)
    args.skip("DeepSpeed's scheduler replaces it", "lr_scheduler_type", "lr_scheduler_kwargs")
    if ours == "cosine":
        args.put(f"{section}.min_lr", rounded(args.get(floor, float) * args.get("learning_rate", float)), floor)
    if args.get(shape, str) == "linear":
        args.carried("the warm-up is linear", shape)
    elif args.get("warmup_steps", float) or args.get("warmup_ratio", float):
        args.refuse("the warm-up is linear, not logarithmic", shape)
    return ours


def sharding(args: SettingMap, switches: Mapping[str, bool]) -> None:
    """The rules for the number of workers, sharding and offloading.

    `switches` are the trainer's own ways to shard, and whether each is on.
    """
    if (args.devices or 1) > 1:
        args.hardcode("parallel.workers", args.devices, "the devices of the original run")
    stages = [f"{DEEPSPEED}zero_optimization.stage", LAUNCH + "zero_stage", "zero_stage"]
    ways = {name: args.get(name, str) not in ("0", None) for name in stages}
    ways |= {LAUNCH + "use_fsdp": args.has(LAUNCH + "use_fsdp"), **switches}
    ways[LAUNCH + "distributed_type"] = args.get(LAUNCH + "distributed_type", str) == "FSDP"
    if on := [name for name, is_on in ways.items() if is_on]:
        args.carried("parallel.shards, whose default shards the weights, gradients and optimizer state", *on)
    elif (args.devices or 1) > 1 and not args.is_unread(*ways) and not args.lacks_file:
        args.hardcode("parallel.shards", 1, "plain replication, as in the original run")
        args.carried("parallel.shards", *stages)

    places = "offload_optimizer.device offload_param.device cpu_offload".split()  # noqa: SIM905
    names = [f"{DEEPSPEED}zero_optimization.{place}" for place in places]
    names += [LAUNCH + key for key in ("offload_optimizer_device", "offload_param_device", "fsdp_offload_params")]
    for name in [*names, "optimizer_cpu_offload", "cpu_optimizer"]:
        if (place := str(args.raw(name)).lower()) in ("cpu", "nvme", "true"):
            args.put("parallel.offload", True, name, note="weights, gradients and optimizer state together")
        if place == "nvme":
            args.refuse("parallel.offload uses CPU memory, and never a disk", name)


def rounded(number: float) -> float:
    """A number without the noise of binary arithmetic."""
    return float(f"{number:.12g}")
