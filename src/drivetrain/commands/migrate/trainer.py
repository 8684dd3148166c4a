"""transformers' `TrainingArguments`, which TRL, LLaMA-Factory and Trans-Zero all extend."""

import math
from contextlib import suppress
from pathlib import Path
from typing import Any

from drivetrain.commands.migrate import deepspeed, memory
from drivetrain.commands.migrate.setting_map import LAUNCH, SettingMap, Tables
from drivetrain.config.lora import IN_LAYERS

DEFAULTS: dict[str, Any] = {
    "learning_rate": 5e-5, "lr_scheduler_type": "linear", "warmup_steps": 0.0, "weight_decay": 0.0, "adam_beta1": 0.9,
    "adam_beta2": 0.999, "adam_epsilon": 1e-8, "max_grad_norm": 1.0, "optim": "adamw_torch", "num_train_epochs": 3.0,
    "max_steps": -1, "per_device_train_batch_size": 8, "gradient_accumulation_steps": 1, "seed": 42, "bf16": False,
    "fp16": False, "save_strategy": "steps", "save_steps": 500, "eval_strategy": "no", "logging_steps": 500,
}  # fmt: skip
UNNEEDED: Tables = [{
    "each step's metrics go to metrics.jsonl": """
        logging_* log_* disable_tqdm run_name project trackio_* include_num_input_tokens_seen include_tokens_per_second
        skip_memory_metrics debug debug_mode""",
    "Drivetrain chooses its own kernels": """
        attn_implementation use_flash_attention_2 use_flash_attn tf32 use_liger* liger_kernel_config torch_compile_*
        *_checkpointing_kwargs use_cache torch_empty_cache_steps half_precision_backend fp16_opt_level fp16_backend
        low_cpu_mem_usage jit_mode_eval use_ipex use_mps_device""",
    "optim.master_weights decides the weights' type, and train.precision what is computed in": """
        dtype torch_dtype *16_full_eval""",
    "it tunes the workers' communication, and not the result": """
        ddp_* fsdp_* local_rank accelerator_config save_on_each_node ignore_bias_buffers tpu_* mp_parameters _n_gpu""",
    "batches are packed by a token budget, without padding": """
        per_device_eval_batch_size eval_accumulation_steps auto_find_batch_size group_by_length length_column_name
        pad_to_multiple_of padding_free pad_token padding_side eval_do_concat_batches eval_use_gather_object
        batch_eval_metrics eval_packing average_tokens_across_devices""",
    "rows are read and tokenised before step 1": """
        dataloader_* remove_unused_columns label_names dataset_num_proc preprocessing_num_workers overwrite_cache
        cache_dir keep_linebreaks lazy_preprocess dataset_batch_size""",
    "the same command resumes its run folder, and overwrites nothing": """
        overwrite_output_dir ignore_data_skip restore_callback_states_from_checkpoint save_only_model save_safetensors
        enable_jit_checkpoint""",
    "a run trains, and evaluates if it has validation data": """
        do_train do_eval prediction_loss_only include_for_metrics include_inputs_for_metrics greater_is_better""",
    "no code from a model or dataset is ever run": "trust_remote_code",
    "nothing is uploaded, and downloads use your Hugging Face login": "hub_* push_to_hub_* token use_auth_token",
    "the models have no dropout": "disable_dropout",
    "a run on CPUs is reproducible as it is": "full_determinism",
    "the fast tokenizer is always used": "use_fast_tokenizer",
}, *deepspeed.UNNEEDED]  # fmt: skip
UNSUPPORTED: Tables = [{
    "upload the run's model/ or adapter/ folder with `hf upload`": "push_to_hub",
    "it changes the loss, and has no counterpart": "label_smoothing_factor neftune_noise_alpha",
    "only AdamW's own settings are taken": "optim_args optim_target_modules",
    "set model.quantize yourself, with LoRA": """
        load_in_?bit* bnb_*=nf4|none use_bnb_* quantization_* double_quantization""",
    "an epoch's last, shorter batch is trained on": "dataloader_drop_last",
    "the data is downloaded whole before step 1": "streaming dataset_streaming",
    "evaluations come every run.eval_every steps, and after the last": "eval_on_start eval_delay",
    "after the run, `drivetrain evaluate MODEL --data FILE --reward FUNCTION` scores the model's replies, and "
    "`drivetrain generate` writes them": "do_predict predict_with_generate",
    "another trainer's checkpoint cannot be resumed; give its folder as model.source": "resume_from_checkpoint",
    "train.seed is the one seed": "data_seed",
    "set parallel.* yourself, and count only data-parallel devices in the batch": """
        parallelism_config *_parallel_size=1""",
    "the order is random, or with data.shuffle = false the file's": "train_sampling_strategy=random",
    "the model is loaded as its config says": "model_init_kwargs config_overrides config_name model_type",
    "moe.balance is a term of its own, on another scale": "router_aux_loss_coef moe_aux_loss_coef",
    "only plain LoRA is trained, on attention and the MLPs": """
        use_dora lora_modules_to_save lora_target_parameters lora_task_type=causal_lm""",
}, *deepspeed.UNSUPPORTED]  # fmt: skip

_OLD_NAMES = {
    "evaluation_strategy": "eval_strategy", "gradient_checkpointing": "activation_checkpointing", "no_cuda": "use_cpu",
    "per_gpu_train_batch_size": "per_device_train_batch_size",
}  # fmt: skip
_SCHEDULES = {
    "linear": "linear", "cosine": "cosine", "constant": "constant", "constant_with_warmup": "constant",
    "cosine_with_min_lr": "cosine", "cosine_with_restarts": "cosine", "polynomial": "linear",
    "warmup_stable_decay": "wsd",
}  # fmt: skip
BETAS = ("adam_beta1", "adam_beta2")
NO_SCHEDULE = "the schedules are constant, linear, cosine and wsd; linear is used"
BATCH = ("per_device_train_batch_size", "gradient_accumulation_steps")
_UNADAPTED = ("embed_tokens", "wte", "wpe", "gate", "router")  # embeddings and routers


def begin(args: SettingMap, defaults: dict[str, Any]) -> None:
    """Settles names, defaults and DeepSpeed's values, for the rules that follow."""
    args.defaults |= DEFAULTS | defaults
    for old, new in _OLD_NAMES.items():
        args.rename(old, new)
    for name in args.matching("no_*"):
        if args.raw(name) is True:  # HfArgumentParser's way to turn a setting off
            args.entries[name].value = False
            args.rename(name, name.removeprefix("no_"))
    mixed = args.get(LAUNCH + "mixed_precision", str)
    if mixed in ("bf16", "fp16") and not args.has("bf16", "fp16"):
        args.defaults |= {"bf16": mixed == "bf16", "fp16": mixed == "fp16"}
        args.carried("train.precision", LAUNCH + "mixed_precision")
    elif mixed == "fp8":
        args.refuse('train.precision = "fp8" has a recipe of its own', LAUNCH + "mixed_precision")
    else:
        args.skip("the training arguments set the precision", LAUNCH + "mixed_precision")
    args.defaults["bf16"] &= not args.get("fp16", bool)
    deepspeed.reconcile(args, deepspeed.TRAINER_EQUIVALENTS)
    deepspeed.complete_batch(args, *BATCH)


def batch_size(args: SettingMap) -> int:
    """The rows of an optimizer step, over all devices."""
    each, steps, devices = *map(args.count, BATCH), args.devices or 1
    if not args.devices:
        args.actions.append("The number of devices cannot be told, so the batch is that of one. Give --devices N.")
    if not args.is_unread(*BATCH):
        deepspeed.check_batch(args, each * steps * devices, formula(args))
    return each * steps * devices


def formula(args: SettingMap) -> str:
    """How the batch size comes about, for the report."""
    each, steps = map(args.count, BATCH)
    return f"{each} a device x {steps} accumulated x {args.devices or 1} devices".replace("x 1 devices", "x 1 device")


def update(args: SettingMap, section: str = "optim", train: str = "train") -> None:
    """The rules for the optimizer, its schedule and the run's length."""
    if (steps := args.get("max_steps", int)) > 0 or args.is_unread("max_steps"):
        args.put(f"{train}.steps", steps, "max_steps")
        args.skip("max_steps replaces it", "num_train_epochs")
    else:
        args.put(f"{train}.epochs", _whole(args.get("num_train_epochs", float)), "num_train_epochs")
    names = {"learning_rate": "lr", "weight_decay": "weight_decay", "adam_epsilon": "eps", "max_grad_norm": "clip"}
    args.copy({name: (f"{section}.{key}", float) for name, key in names.items()})
    args.put(f"{section}.betas", [args.get(name, float) for name in BETAS], *BETAS)
    deepspeed.optimizer(args)
    memory.optimizer_state(args, section)

    if not deepspeed.schedule(args, section):
        _schedule(args, section)
        if args.get("lr_scheduler_type", str) == "constant":
            args.skip("transformers' constant schedule has no warm-up", "warmup_steps", "warmup_ratio")
            return
    name = "warmup_steps" if args.get("warmup_steps", float) or not args.has("warmup_ratio") else "warmup_ratio"
    if (warmup := args.get(name, float)) or args.is_unread(name):
        is_share = name == "warmup_ratio" or 0 < warmup < 1
        args.put(f"{section}.warmup_{'ratio' if is_share else 'steps'}", warmup if is_share else int(warmup), name)


def _schedule(args: SettingMap, section: str) -> None:
    """The rules for `lr_scheduler_type` and its options."""
    name, extra = "lr_scheduler_type", "lr_scheduler_kwargs"
    if not (ours := _SCHEDULES.get(kind := args.get(name, str))):
        args.refuse(NO_SCHEDULE, name, extra)
        return
    args.put(f"{section}.schedule", ours, name)
    options = {key: value for key, value in args.table(extra).items() if value is not None}
    peak = args.get("learning_rate", float)

    def number(key: str, default: float = 0) -> float:
        with suppress(TypeError, ValueError, OverflowError):
            value = float(options.pop(key, default))
            if math.isfinite(value):
                return value
        raise args.wrong(extra, f"a JSON object with a number for {key}")

    floor = number("min_lr") or number("lr_end", 1e-7 if kind == "polynomial" else 0)
    floor = floor or deepspeed.rounded(peak * (number("min_lr_rate") or number("min_lr_ratio")))
    args.put(f"{section}.min_lr", floor or None, *([name, extra] if kind == "polynomial" else [extra]))
    if ours == "wsd":
        _wsd_lengths(args, section, int(number("num_stable_steps", -1)), int(number("num_decay_steps", -1)))
        if floor and _warmup(args):
            args.refuse("the warm-up starts at zero, and not at the lowest rate", extra)
        if options.pop("decay_type", "cosine") != "linear":
            args.refuse("wsd's last decay is linear, not a cosine", name)
    usual = {"power": 1, "num_cycles": 1 if kind == "cosine_with_restarts" else 0.5, "warmup_type": "linear"}
    if left := [key for key, value in options.items() if usual.get(key) != value]:
        args.refuse(f"the schedule has no {', '.join(left)}", extra)


def _wsd_lengths(args: SettingMap, section: str, stable: int, decay: int) -> None:
    """The rules for the phases of a warm-up, stable and decay schedule.

    A length that is not given is -1. LLaMA-Factory then holds the rate for a third of what follows the warm-up.
    """
    steps, warmup = args.get("max_steps", int), _warmup(args)
    rest = steps - (math.ceil(steps * warmup) if warmup < 1 else int(warmup)) if steps > 0 else None
    thirds = args.defaults.get("wsd_in_thirds")
    if thirds and rest is not None:
        stable, decay = stable if stable >= 0 else rest // 3, decay if decay >= 0 else rest - rest // 3
    if decay > 0:
        args.put(f"{section}.decay_steps", decay, "lr_scheduler_type", "lr_scheduler_kwargs")
    if decay <= 0 or ((thirds or stable >= 0) and stable + decay != rest):
        why = "it holds the rate for a third of the steps after the warm-up"
        why = why if thirds else "its phases have no set length"
        advice = f"set {section}.decay_steps to the length of a decay that ends with the run"
        args.refuse(f"{why}; {advice}", "lr_scheduler_type")


def _warmup(args: SettingMap) -> float:
    """The warm-up's length in steps, or below 1 as a share."""
    return args.get("warmup_steps", float) or args.get("warmup_ratio", float) or 0


def machine(args: SettingMap) -> None:
    """The rules for the seed, precision, recomputation, compilation, devices and sharding."""
    args.put("train.seed", args.get("seed", int), "seed")
    halves = [name for name in ("bf16", "fp16") if args.get(name, bool) or args.is_unread(name)]
    loaded = [name for name in ("dtype", "torch_dtype") if args.get(name, str) in ("bfloat16", "float16")]
    precision(args, halves or loaded)
    if args.get(LAUNCH + "fsdp_activation_checkpointing", bool):
        args.put("train.recompute", True, LAUNCH + "fsdp_activation_checkpointing")
    elif args.get("activation_checkpointing", bool) is False:
        args.skip("activations are recomputed only if a step would not fit otherwise", "activation_checkpointing")
    else:
        args.copy({"activation_checkpointing": ("train.recompute", bool)})
    memory.offloaded_activations(args, "activation_offloading")
    if args.get("torch_compile", bool):
        args.put("train.compile", True, "torch_compile")
    else:
        args.skip("the layers are compiled wherever that saves time", "torch_compile")
    args.put("train.device", "cpu" if args.get("use_cpu", bool) else None, "use_cpu")
    fsdp = str(args.raw("fsdp")).lower()
    deepspeed.sharding(args, {"fsdp": fsdp not in ("none", "false", "", "[]") and "no_shard" not in fsdp})
    if "offload" in fsdp:
        args.put("parallel.offload", True, "fsdp")


def precision(args: SettingMap, halves: list[str]) -> None:
    """Sets `train.precision`, given the settings that ask for 16 bits."""
    args.put("train.precision", "bf16" if halves else "fp32", *(halves or ["bf16"]))
    if "fp16" in halves:
        args.refuse("there is no fp16; bf16 is used, which needs no loss scaling", "fp16")


def folder(args: SettingMap, path: str | None, name: str) -> None:
    """Sets `run.dir`. Our run folder must be empty, and theirs may hold their checkpoints."""
    try:
        is_taken = bool(path) and any(Path(str(path)).expanduser().iterdir())
    except (OSError, ValueError, RuntimeError):
        is_taken = False
    beside = f"{path}".rstrip("/") + "-drivetrain"
    args.put("run.dir", beside if is_taken else path, name, note="beside it, since it holds files" if is_taken else "")


def run(args: SettingMap) -> None:
    """The rules for saving, evaluating and reporting. They come after those for the data."""
    strategy = args.get("save_strategy", str)
    if strategy == "steps":
        kept = "" if args.has("save_total_limit") else "only the last run.keep checkpoints stay"
        args.put("run.save_every", _interval(args, "save_steps"), "save_strategy", "save_steps", note=kept)
    elif strategy == "no":
        args.put("run.save_every", 0, "save_strategy")
    else:
        args.refuse("checkpoints come every run.save_every steps, and after the last", "save_strategy")
    args.put("run.keep", _whole(args.get("save_total_limit", float)) or None, "save_total_limit")

    strategy, validates = args.get("eval_strategy", str), bool(args.config.keys() & {"data.valid", "data.split"})
    if strategy != "no" and not validates:
        why = "no validation data was found; set data.valid, and then run.eval_every"
        args.refuse(why, "eval_strategy", "eval_steps")
    elif strategy == "steps":
        name = "eval_steps" if args.has("eval_steps") else "logging_steps"
        args.put("run.eval_every", _interval(args, name), "eval_strategy", name)
    elif strategy != "no":
        args.refuse("evaluations come every run.eval_every steps, and after the last", "eval_strategy")
    args.mark_known("save_steps", "eval_steps")
    if args.get("load_best_model_at_end", bool) and validates:
        args.put("run.keep_best", True, "load_best_model_at_end", note="in best/, beside the last model")
    if args.get("metric_for_best_model", str) not in (None, "loss", "eval_loss"):
        args.refuse("the best model has the lowest validation loss, or the highest reward", "metric_for_best_model")

    sinks = set(args.items("report_to", str)) - {"none", "no"}
    if sinks & {"tensorboard", "all"}:
        args.put("run.tensorboard", True, "report_to")
    if sinks & {"wandb", "all"}:
        args.put("run.wandb", args.raw("env:WANDB_PROJECT") or "huggingface", "report_to", "env:WANDB_PROJECT")
    if others := ", ".join(sorted(sinks - {"tensorboard", "wandb", "all"})):
        args.refuse(f"metrics go to metrics.jsonl, TensorBoard and Weights & Biases, not {others}", "report_to")


def lora(args: SettingMap, rank: str, targets: str, *switches: str) -> None:
    """The rules for LoRA, given the trainer's names for the rank, the targets and what turns it on."""
    size, alpha = args.count(rank), args.get("lora_alpha", float)
    args.put("lora.rank", size, rank, *switches)
    if args.get("use_rslora", bool):
        alpha = deepspeed.rounded((alpha or 2 * size) * math.sqrt(size))
        args.put("lora.alpha", alpha, "lora_alpha", "use_rslora", note="times the root of the rank")
    else:
        args.put("lora.alpha", _whole(alpha), "lora_alpha")
    if args.get("disable_dropout", bool):
        args.skip("the trainer turns dropout off, in the adapters too", "lora_dropout")
    else:
        args.copy({"lora_dropout": ("lora.dropout", float)})
    wanted = [name.rpartition(".")[2] for name in args.items(targets, str)]
    wanted = list(IN_LAYERS) if wanted in (["all"], ["all-linear"]) else wanted
    if args.recipe == "reward":  # its head is trained in full
        wanted = [name for name in wanted if name not in ("score", "lm_head")]
    others = [name for name in wanted if not name.isidentifier() or name in _UNADAPTED]
    args.put("lora.targets", [name for name in wanted if name not in others] or None, targets)
    if others:
        args.refuse(f"there are no adapters for {', '.join(others)}; see lora.targets", targets)


def _interval(args: SettingMap, name: str) -> int | None:
    """An interval in steps. Below 1 it is given as a share of the run."""
    if not 0 < (every := args.get(name, float) or 0) < 1:
        return int(every)
    if steps := args.config.get("train.steps"):
        return math.ceil(steps * every)
    args.refuse("an interval is a number of steps, and the run's length follows from its data", name)
    return None


def _whole(number: float | None) -> float | None:
    """A number as an int if it is whole."""
    return int(number) if number is not None and number == int(number) else number
