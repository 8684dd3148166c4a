"""DeepSpeed's and Accelerate's settings, reconciled with the trainer's own."""

from collections.abc import Mapping
from typing import Any

from drivetrain.commands.migrate.setting_map import DEEPSPEED, LAUNCH, SettingMap, Tables

TRAINER_TWINS: dict[str, tuple[str, type]] = {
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
MEGATRON_TWINS: dict[str, tuple[str, type]] = {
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
_TOTAL, _MICRO, _STEPS = (DEEPSPEED + key for key in ("train_batch_size", *list(TRAINER_TWINS)[:2]))


def reconcile(sheet: SettingMap, twins: Mapping[str, tuple[str, type]]) -> None:
    """`auto` takes the argument's value. A value of its own stands in for a missing argument, or must equal it."""
    name = DEEPSPEED + "optimizer.params.betas"
    if betas := sheet.entries.get(name):
        pair = ["auto"] * 2 if betas.value == "auto" else sheet.items(name, float)
        del sheet.entries[name]
        for index, beta in enumerate(pair):
            sheet.add(f"{name}.{index}", f"{betas.label}.{index}", beta)
    sheet.rename(DEEPSPEED + "bfloat16.enabled", DEEPSPEED + "bf16.enabled")
    for key, (argument, kind) in twins.items():
        for name in (DEEPSPEED + key, LAUNCH + key):
            _reconcile(sheet, name, argument, kind)
    for name in sheet.matching(f"{DEEPSPEED}*.enabled"):
        if sheet.raw(name) is False:
            sheet.skip("it is off", *sheet.matching(name.replace(".enabled", ".*")))


def _reconcile(sheet: SettingMap, name: str, argument: str, kind: type) -> None:
    if not sheet.has(name):
        return
    is_ratio = argument == "warmup_steps" and (sheet.has("warmup_ratio") or 0 < sheet.get(argument, float) < 1)
    theirs: Any = sheet.get(argument, kind)
    if sheet.is_unread(argument):
        sheet.unread(f"it follows {sheet.label(argument)}", name)
    elif sheet.raw(name) == "auto":
        found = "the run's length" if theirs == -1 else "the warm-up's share of the run" if is_ratio else f"{theirs:g}"
        sheet.carried(f"resolved to {str(theirs).lower() if kind is bool else found}", name)
    elif not sheet.has(argument) or (is_ratio and not theirs):
        sheet.rename(name, argument)
    elif sheet.get(name, kind) == theirs:
        sheet.carried(f"it agrees with {sheet.label(argument)}", name)
    else:
        clash = f"{sheet.label(argument)} is {theirs}"
        _contradict(sheet, name, clash, f"{clash}, which was taken")


def _contradict(sheet: SettingMap, name: str, note: str, action: str) -> None:
    """Refuses a setting that disagrees with the others, and puts that on the to-do list."""
    sheet.refuse(f"it contradicts the rest: {note}", name)
    sheet.actions.append(f"Contradiction: {sheet.label(name)} is {sheet.raw(name)}, but {action}.")


def complete_batch(sheet: SettingMap, micro: str, steps: str) -> None:
    """DeepSpeed derives whichever of its three batch settings is missing. All three give the number of devices."""
    if sheet.raw(_TOTAL) in (None, "auto"):
        return
    total, each = sheet.count(_TOTAL), sheet.count(micro) * sheet.count(steps)
    is_set = [sheet.has(name, twin) for name, twin in ((micro, _MICRO), (steps, _STEPS))]
    if all(is_set):
        sheet.devices = sheet.devices or (None if total % each else total // each)
        return
    known, missing = (micro, steps) if is_set[0] else (steps, micro)
    divisor = sheet.count(known) * (sheet.devices or 1)
    if not total % divisor:
        sheet.defaults[missing] = total // divisor


def check_batch(sheet: SettingMap, size: int, formula: str) -> None:
    if sheet.raw(_TOTAL) == "auto":
        sheet.carried(f"resolved to {size}", _TOTAL)
    elif sheet.count(_TOTAL) in (None, size):
        sheet.carried("train.batch_size", _TOTAL)
    else:
        _contradict(sheet, _TOTAL, f"{formula} is {size}", f"{formula} is {size}, which was taken")


def check_accumulation(sheet: SettingMap, steps: int | None) -> None:
    """For Megatron, which has no setting for it."""
    if steps is None or sheet.raw(_STEPS) in (None, "auto") or sheet.count(_STEPS) == steps:
        sheet.skip("accumulation follows from train.batch_size", _STEPS)
    else:
        _contradict(sheet, _STEPS, f"the batch sizes need {steps}", f"the batch needs {steps}")


def optimizer(sheet: SettingMap) -> None:
    name, mode = DEEPSPEED + "optimizer.type", DEEPSPEED + "optimizer.params.adam_w_mode"
    kind = (sheet.get(name, str) or "adamw").lower()
    if kind not in ("adam", "adamw"):
        sheet.refuse("the optimizers are AdamW and Muon; AdamW is used", name)
    elif kind == "adam" and sheet.get(mode, bool) is False:
        sheet.refuse("weight decay is always decoupled", mode)
    if sheet.has(name):
        sheet.carried("optim.name (AdamW, which here spares norms and biases from decay)", name)
        sheet.skip("DeepSpeed's optimizer replaces it", "optim")
    labels = [entry.label for entry in sheet.entries.values()]
    if sheet.matching(f"{DEEPSPEED}*") and not any(label.endswith("gradient_clipping") for label in labels):
        sheet.actions.append(
            "DeepSpeed's config has no gradient_clipping, so it may not have clipped. optim.clip does."
        )


def schedule(sheet: SettingMap, section: str) -> str | None:
    """Ours for DeepSpeed's scheduler, which replaces the trainer's."""
    name, params = f"{DEEPSPEED}scheduler.type", f"{DEEPSPEED}scheduler.params"
    shape, floor = f"{params}.warmup_type", f"{params}.cos_min_ratio"
    if not sheet.has(name):
        return None
    if not (ours := _SCHEDULES.get(sheet.get(name, str))):
        sheet.refuse("the schedules are constant, linear, cosine and wsd", *sheet.matching(f"{DEEPSPEED}scheduler.*"))
        return None
    sheet.defaults |= {shape: "log", floor: 1e-4}
    sheet.put(f"{section}.schedule", ours, name)
    sheet.skip("DeepSpeed's scheduler replaces it", "lr_scheduler_type", "lr_scheduler_kwargs")
    if ours == "cosine":
        sheet.put(f"{section}.min_lr", rounded(sheet.get(floor, float) * sheet.get("learning_rate", float)), floor)
    if sheet.get(shape, str) == "linear":
        sheet.carried("the warm-up is linear", shape)
    elif sheet.get("warmup_steps", float) or sheet.get("warmup_ratio", float):
        sheet.refuse("the warm-up is linear, not logarithmic", shape)
    return ours


def sharding(sheet: SettingMap, switches: Mapping[str, bool]) -> None:
    """`switches` are the trainer's own ways to shard, and whether each is on."""
    if (sheet.devices or 1) > 1:
        sheet.fix("parallel.workers", sheet.devices, "the devices of the original run")
    stages = [f"{DEEPSPEED}zero_optimization.stage", LAUNCH + "zero_stage", "zero_stage"]
    ways = {name: sheet.get(name, str) not in ("0", None) for name in stages}
    ways |= {LAUNCH + "use_fsdp": sheet.has(LAUNCH + "use_fsdp"), **switches}
    ways[LAUNCH + "distributed_type"] = sheet.get(LAUNCH + "distributed_type", str) == "FSDP"
    if on := [name for name, is_on in ways.items() if is_on]:
        sheet.carried("parallel.shards, whose default shards the weights, gradients and optimizer state", *on)
    elif (sheet.devices or 1) > 1 and not sheet.is_unread(*ways) and not sheet.lacks_file:
        sheet.fix("parallel.shards", 1, "plain replication, as in the original run")
        sheet.carried("parallel.shards", *stages)

    places = "offload_optimizer.device offload_param.device cpu_offload".split()  # noqa: SIM905
    names = [f"{DEEPSPEED}zero_optimization.{place}" for place in places]
    names += [LAUNCH + key for key in ("offload_optimizer_device", "offload_param_device", "fsdp_offload_params")]
    for name in [*names, "optimizer_cpu_offload", "cpu_optimizer"]:
        if (place := str(sheet.raw(name)).lower()) in ("cpu", "nvme", "true"):
            sheet.put("parallel.offload", True, name, note="weights, gradients and optimizer state together")
        if place == "nvme":
            sheet.refuse("parallel.offload uses CPU memory, and never a disk", name)


def rounded(number: float) -> float:
    """Without the noise of binary arithmetic."""
    return float(f"{number:.12g}")
