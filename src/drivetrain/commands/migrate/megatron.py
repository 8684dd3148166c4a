"""The flags of Megatron's `pretrain_gpt.py`."""

import math
import os
import re
from pathlib import Path

from drivetrain.commands.migrate import deepspeed, memory
from drivetrain.commands.migrate.launches import stem
from drivetrain.commands.migrate.megatron_flags import DEFAULTS, SWITCHES, UNNEEDED, UNSUPPORTED
from drivetrain.commands.migrate.megatron_model import architecture
from drivetrain.commands.migrate.setting_map import SettingMap
from drivetrain.commands.migrate.sources import Sources
from drivetrain.commands.migrate.trainer import BETAS, NO_SCHEDULE, folder, precision
from drivetrain.errors import InputError
from drivetrain.recipes.pretrain.batch_schedule import BatchSchedule
from drivetrain.recipes.pretrain.config import PretrainTrainConfig

MARKER_FLAGS = "train_iters train_samples num_attention_heads *_model_parallel_size lr_decay_style"
_OLD_NAMES = {
    "layernorm_epsilon": "norm_epsilon", "model_parallel_size": "tensor_model_parallel_size",
    "batch_size": "micro_batch_size", "warmup": "lr_warmup_fraction", "encoder_num_layers": "num_layers",
    "encoder_seq_length": "seq_length", "rope_theta": "rotary_base",
}  # fmt: skip
_AXES = {"tp": "tensor_model_parallel_size", "pp": "pipeline_model_parallel_size", "cp": "context_parallel_size"}
_WEIGHT = re.compile(r"([0-9]{1,18}(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]{1,2})?")
_RECOMPUTE = "recompute_granularity checkpoint_activations deepspeed_activation_checkpointing moe_layer_recompute"
_MAX_RAMP = 10**6  # steps


def migrate(sources: Sources, recipe: str | None) -> str:
    """Applies Megatron's rules, and gives the trainer's name for the report."""
    args = sources.args
    if recipe not in (None, "pretrain"):
        raise InputError(f"Megatron's flags migrate to pretrain, not to {recipe}")
    args.recipe, args.defaults = "pretrain", dict(DEFAULTS)
    args.spelled = lambda name: "--" + name.replace("_", "-")
    if (program := stem(sources.program)) and not program.startswith("pretrain_gpt"):
        args.actions.append(f"The flags were read as those of pretrain_gpt.py, but the program is {program}.")
    for old, new in _OLD_NAMES.items():
        args.rename(old, new)
    for name in args.matching(SWITCHES):
        if args.is_unread(name) and ":" not in name:  # a switch takes no value, so this stands for further flags
            args.add(f"word:{name}", "argument", args.raw(name))
            args.entries[name].value = True
    deepspeed.reconcile(args, deepspeed.MEGATRON_EQUIVALENTS)
    architecture(args, _checkpoints(args))
    _layout(args)
    _batch(args)
    _exchanges(args)
    _optimizer(args)
    memory.precision_aware_optimizer(args)
    _schedule(args)
    _data(args)
    _terms(args)
    _run(args)
    args.classify_rest(UNNEEDED, UNSUPPORTED)
    return "Megatron"


def _checkpoints(args: SettingMap) -> bool:
    """The rules for `--load` and `--save`, and whether the run starts from a checkpoint.

    Scripts name one folder for both before it has any.
    """
    load, save = args.get("load", str), args.get("save", str)
    folder(args, save, "save")
    is_there = bool(load) and os.path.isfile(Path(load, "latest_checkpointed_iteration.txt"))  # noqa: PTH113
    same = args.has("load") and os.path.normpath(str(args.raw("load"))) == os.path.normpath(str(args.raw("save")))
    if same and not is_there:
        args.skip("the same command resumes run.dir; to go on from Megatron's checkpoint, make it model.source", "load")
    elif args.has("load") and (is_there or not args.has("pretrained_checkpoint")):
        args.put("model.source", load, "load")
        if not args.has("finetune"):
            reason = "without --finetune, Megatron goes on with its samples and schedule"
            args.hardcode("train.resume_source", True, reason)
            args.switch("no_load_optim", "train.resume_optimizer", False)
        else:
            args.skip("--finetune takes only the weights", "no_load_optim")
        args.mark_known("pretrained_checkpoint")
        if not is_there:
            args.actions.append("No checkpoint was found at --load. To start from scratch, add: -- --load None")
        return True
    args.copy({"pretrained_checkpoint": ("model.source", str)})
    return args.has("pretrained_checkpoint")


def _layout(args: SettingMap) -> None:
    """The rules for parallelism, precision and recomputation."""
    for key, name in (_AXES | {"ep": "expert_model_parallel_size"}).items():
        args.put(f"parallel.{key}", args.count(name), name)
    stages, layers = args.count(_AXES["pp"]), args.count("num_layers")
    name = "num_layers_per_virtual_pipeline_stage"
    if (each := args.count(name)) and layers and stages > 1:
        args.put("parallel.interleave", max(layers // stages // each, 1), name)
    args.copy({"num_virtual_stages_per_pipeline_rank": ("parallel.interleave", int)})
    sharded = ("use_distributed_optimizer", "use_torch_fsdp2", "use_megatron_fsdp", "use_custom_fsdp")
    deepspeed.sharding(args, {name: args.has(name) for name in sharded})

    precision(args, [name for name in ("bf16", "fp16") if args.get(name, bool)])
    names = _RECOMPUTE.split()
    if args.has("recompute_activations") or args.get(names[0], str) == "selective":
        args.skip("attention's scores are never stored; train.recompute saves more", names[0], "recompute_activations")
    elif given := [name for name in names if args.has(name)]:
        args.put("train.recompute", True, *given)


def _batch(args: SettingMap) -> None:
    """The rules for the batch sizes, the seed and the run's length."""
    micro, size, length = map(args.count, ("micro_batch_size", "global_batch_size", "seq_length"))
    sizes = [args.count(name) for name in _AXES.values()]
    replicas = None
    if not args.devices:
        args.actions.append("The number of devices cannot be told. Give --devices N, or set parallel.workers.")
    elif args.devices % math.prod(sizes):
        product = " x ".join(f"{key} {size}" for key, size in zip(_AXES, sizes, strict=True))
        args.actions.append(f"Contradiction: {args.devices} devices cannot be divided by {product}.")
    elif not args.is_unread(*_AXES.values()):
        replicas = args.devices // math.prod(sizes)

    if args.has("global_batch_size"):
        args.put("train.batch_size", size, "global_batch_size")
    else:
        note = f"times a data-parallel size of {replicas or 1}"
        args.put("train.batch_size", micro and micro * (replicas or 1), "micro_batch_size", note=note)
    if micro and size and size % (micro * (replicas or 1)) and not args.has("decrease_batch_size_if_needed"):
        args.actions.append(
            f"Contradiction: the global batch of {size} is not a multiple of the microbatch of {micro} times the "
            f"data-parallel size of {replicas or 1}. Megatron refuses that; here it works, and {size} was taken."
        )
    deepspeed.check_accumulation(args, size // (micro * replicas) if micro and size and replicas else None)
    args.put("train.micro_tokens", micro and length and micro * length, "micro_batch_size", note="times the length")
    args.put("data.max_length", length, "seq_length")
    names = {"seed": "seed", "train_iters": "steps", "train_samples": "samples"}
    args.copy({name: (f"train.{key}", int) for name, key in names.items()})
    args.put("train.ramp", args.items("rampup_batch_size", int) or None, "rampup_batch_size")


def _exchanges(args: SettingMap) -> None:
    """The rules for context groups of different sizes and for overlapped experts. Both bear on a microbatch's size."""
    cp, length = args.count(_AXES["cp"]), args.count("seq_length")
    for name in (name for name in ("hybrid_context_parallel", "dynamic_context_parallel") if args.get(name, bool)):
        args.put("parallel.context_groups", "auto", name)
        if each := args.count("max_seqlen_per_dp_cp_rank"):
            args.put("train.micro_tokens", each * cp, "max_seqlen_per_dp_cp_rank", note="times the context size")
        args.actions.append(
            "A sample is not cut into its documents, and its context group has at most parallel.cp ranks. "
            "Check that parallel.cp is enough for data.max_length."
        )
    args.mark_known("max_seqlen_per_dp_cp_rank")

    name = "overlap_moe_expert_parallel_comm"
    if args.get(name, bool) and args.count("expert_model_parallel_size") > 1:
        args.put("parallel.overlap_experts", True, name)
        if length and 0 < args.config.get("train.micro_tokens", 0) < 2 * length:
            args.put("train.micro_tokens", 2 * length, name, note="two samples, one for each half")
            args.actions.append("To overlap the experts, a microbatch has two samples. Check that it fits in memory.")


def _optimizer(args: SettingMap) -> None:
    """The rules for the optimizer."""
    names = {"lr": "lr", "min_lr": "min_lr", "weight_decay": "weight_decay", "clip_grad": "clip", "adam_eps": "eps"}
    args.copy({name: (f"optim.{key}", float) for name, key in names.items()})
    args.put("optim.betas", [args.get(name, float) for name in BETAS], *BETAS)
    if (kind := args.get("optimizer", str)) in ("adam", "muon", "dist_muon"):
        args.put("optim.name", "adamw" if kind == "adam" else "muon", "optimizer")
    else:
        args.refuse("the optimizers are AdamW and Muon; AdamW is used", "optimizer")
    if kind in ("muon", "dist_muon"):
        args.copy({"muon_momentum": ("optim.momentum", float)})
        args.actions.append("Muon's update is scaled to suit AdamW's rate, unlike Megatron's default. Check optim.lr.")


def _schedule(args: SettingMap) -> None:
    """The rules for the learning rate's warm-up and decay."""

    def steps(part: str) -> tuple[int | None, str]:
        """Megatron has each length in iterations or in samples."""
        name = f"{part}_samples"
        if args.has(name):
            return _steps_of(args, args.get(name, int)), name
        return args.get(f"{part}_iters", int), f"{part}_iters"

    def put(key: str, count: int | None, name: str) -> None:
        lacks_size = name.endswith("samples") and args.is_unread("global_batch_size")
        args.put(f"optim.{key}", count or None, name, *(["global_batch_size"] if lacks_size else []))

    if (style := args.get("lr_decay_style", str).lower()) in ("constant", "linear", "cosine", "wsd"):
        args.put("optim.schedule", style, "lr_decay_style")
    else:
        args.refuse(NO_SCHEDULE, "lr_decay_style")
    (total, _), (decay, name), last = steps("train"), steps("lr_decay"), steps("lr_wsd_decay")
    if args.has("lr_warmup_fraction"):  # of the decay's length, which is the run's by default
        share = args.get("lr_warmup_fraction", float) or 0
        args.put("optim.warmup_steps", round(share * (decay or total or 0)), "lr_warmup_fraction")
    else:
        put("warmup_steps", *steps("lr_warmup"))
    if style == "wsd":
        put("decay_steps", *last)
        if decay not in (None, total):
            args.refuse("wsd's decay ends with the run", name)
        if args.get("lr_wsd_decay_style", str) != "linear":
            args.refuse("wsd's last decay is linear", "lr_wsd_decay_style")
    elif style != "constant":
        put("decay_steps", decay, name)
    if args.has("rampup_batch_size"):
        args.actions.append("While the batch grows, the learning rate follows the steps, and not the samples.")


def _steps_of(args: SettingMap, samples: int | None) -> int | None:
    """The steps that take that many samples, through any batch ramp."""
    size, ramp = args.config.get("train.batch_size"), args.config.get("train.ramp")
    if not samples or not size or size < 1:
        return None
    if ramp:
        if len(ramp) != 3 or min(ramp[:2]) < 1 or ramp[2] < 0 or ramp[0] > size or (size - ramp[0]) % ramp[1]:
            wanted = f"a start, an increment that leads to {size}, and a number of samples"
            raise args.wrong("rampup_batch_size", wanted)
        if min(ramp[2], samples) > _MAX_RAMP * (ramp[0] + size) // 2:
            raise args.wrong("rampup_batch_size", f"over within {_MAX_RAMP:,} steps")
    return BatchSchedule(PretrainTrainConfig.model_construct(batch_size=size, ramp=ramp, samples=samples), 0).steps


def _data(args: SettingMap) -> None:
    """The rules for the corpora, their split and the document masks."""
    if args.has("mock_data"):
        args.put("data.train", "mock", "mock_data")
        args.skip("the data is mock", *args.matching("*data_path *data_args_path"))
    else:
        for name, key in (("data_path", "train"), *((f"{key}_data_path", key) for key in ("train", "valid", "test"))):
            _blend(args, name, key)
        args.copy(dict.fromkeys(("data_args_path", "per_split_data_args_path"), ("data.blend", str)))
    if args.has("train_data_path", "per_split_data_args_path"):
        args.skip("each split has its own data", "split")
    else:  # Megatron takes any numbers that it finds in the text
        shares = re.findall(r"[.0-9]+", args.get("split", str) or "")
        args.put("data.split", ",".join(shares) or None, "split")
    switches = {"eod_mask_loss": "mask_eod", "reset_position_ids": "reset_positions", "reset_attention_mask": "isolate"}
    args.copy({name: (f"data.{key}", bool) for name, key in switches.items()})


def _blend(args: SettingMap, name: str, key: str) -> None:
    """Migrates a list of prefixes, each after its weight or all without."""
    paths, weights = args.items(name, str, separator=None), None
    if paths and not len(paths) % 2 and all(map(_WEIGHT.fullmatch, paths[::2])):
        paths, weights = paths[1::2], [float(word) for word in paths[::2]]
    args.put(f"data.{key}", paths if paths[1:] else next(iter(paths), None), name)
    if weights and (paths[1:] or name == "data_path"):
        args.put("data.weights" if key == "train" else f"data.{key}_weights", weights, name)


def _terms(args: SettingMap) -> None:
    """The rules for the MoE losses, multi-token prediction and fill-in-the-middle."""
    kinds, name = args.items("moe_router_load_balancing_type", str), "moe_router_load_balancing_type"
    if (args.get("num_experts", int) or 1) > 1:
        weight, kind = next(iter(args.items("moe_aux_loss_coeff", float)), None), next(iter(kinds), "none")
        if kinds[1:] or kind not in ("aux_loss", "seq_aux_loss", "global_aux_loss", "none"):
            args.refuse("there is one load-balancing loss, over an example or a step", name)
        if kind.endswith("aux_loss") and (weight or args.is_unread("moe_aux_loss_coeff")):
            args.put("moe.balance", weight, "moe_aux_loss_coeff")
            note = {"aux_loss": "over each example, not a microbatch", "global_aux_loss": "by the step before"}
            over = "step" if kind == "global_aux_loss" else "example"
            args.put("moe.balance_over", over, name, note=note.get(kind, ""))
        args.copy({"moe_z_loss_coeff": ("moe.z_loss", float)})
        if args.get("moe_router_score_function", str) == "sigmoid":
            names = "moe_router_enable_expert_bias", "moe_router_bias_update_rate"
            args.put("moe.bias_rate", args.get(names[1], float) if args.has(names[0]) else 0.0, *names)
    if args.get("mtp_num_layers", int):
        args.copy({"mtp_num_layers": ("mtp.depth", int), "mtp_loss_scaling_factor": ("mtp.weight", float)})
    args.mark_known("mtp_loss_scaling_factor")
    if not args.has("fim_data"):
        args.skip("--fim-data is off", *args.matching("fim_*"))
        return
    args.put("fim.rate", args.get("fim_rate", float), "fim_data", "fim_rate")
    args.copy({f"fim_{key}": (f"fim.{key}", float) for key in ("spm_rate", "fragment_rate")})
    args.copy({f"fim_{key}_token": (f"fim.{key}", str) for key in ("prefix", "middle", "suffix", "pad")})
    args.copy({"fim_split_sample": ("fim.split", str), "fim_no_prefix": ("fim.no_prefix", str)})
    args.skip("data.eod ends a document", "fim_eod_token")


def _run(args: SettingMap) -> None:
    """The rules for saving, stopping, logging and evaluating."""
    kept = "only the last run.keep checkpoints stay"
    args.put("run.save_every", args.get("save_interval", int), "save_interval", note=kept)
    args.copy({"exit_interval": ("run.stop_at", int), "wandb_project": ("run.wandb", str)})
    if args.has("tensorboard_dir"):
        args.hardcode("run.tensorboard", True, "it is written in the run folder")
        args.carried("run.tensorboard", "tensorboard_dir")
    for name, key in {"exit_duration_in_mins": "run.time_limit", "distributed_timeout_minutes": "run.timeout"}.items():
        if minutes := args.get(name, float):
            args.put(key, 60 * minutes, name)

    share = args.config.get("data.split", "").partition(",")[2].partition(",")[0]
    validates = share.strip("0.") or args.has("valid_data_path", "per_split_data_args_path")
    batches, size = args.get("eval_iters", int), args.config.get("train.batch_size")
    if not (validates and batches):
        args.skip("the run is not evaluated along the way", "eval_iters", "eval_interval", "full_validation")
        return
    args.copy({"eval_interval": ("run.eval_every", int)})
    if args.has("full_validation"):
        args.put("data.eval_samples", "all", "full_validation")
    else:
        args.put("data.eval_samples", size and batches * size, "eval_iters", note="times the batch size")
