"""transformers' `TrainingArguments`, which TRL, LLaMA-Factory and Trans-Zero all extend."""

import math
from contextlib import suppress
from pathlib import Path
from typing import Any, get_args

from drivetrain.commands.migrate import deepspeed
from drivetrain.commands.migrate.setting_map import LAUNCH, SettingMap, Tables
from drivetrain.config.lora import Matrix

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
    "master weights are fp32, and train.precision is what is computed in": "dtype torch_dtype *16_full_eval",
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
    "upload the run's model/ folder with `hf upload`": "push_to_hub",
    "it changes the loss, and has no counterpart": "label_smoothing_factor neftune_noise_alpha",
    "only AdamW's own settings are taken": "optim_args optim_target_modules",
    "weights are never quantised": "load_in_?bit* bnb_*=nf4|none use_bnb_* quantization_* double_quantization",
    "an epoch's last, shorter batch is trained on": "dataloader_drop_last",
    "the data is downloaded whole before step 1": "streaming dataset_streaming",
    "evaluations come every run.eval_every steps, and after the last": "eval_on_start eval_delay",
    "use `drivetrain generate` after the run": "do_predict predict_with_generate",
    "another trainer's checkpoint cannot be resumed; give its folder as model.source": "resume_from_checkpoint",
    "train.seed is the one seed": "data_seed",
    "set parallel.* yourself, and count only data-parallel devices in the batch": """
        parallelism_config *_parallel_size=1""",
    "activations are never offloaded; train.recompute shrinks them": "activation_offloading",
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
_ADAMW = ("adamw_torch", "adamw_torch_fused", "adamw_hf", "adamw_apex_fused")
BETAS = ("adam_beta1", "adam_beta2")
NO_SCHEDULE = "the schedules are constant, linear, cosine and wsd; linear is used"
BATCH = ("per_device_train_batch_size", "gradient_accumulation_steps")


def begin(sheet: SettingMap, defaults: dict[str, Any]) -> None:
    """Settles names, defaults and DeepSpeed's values, for the rules that follow."""
    sheet.defaults |= DEFAULTS | defaults
    for old, new in _OLD_NAMES.items():
        sheet.rename(old, new)
    for name in sheet.matching("no_*"):
        if sheet.raw(name) is True:  # HfArgumentParser's way to turn a setting off
            sheet.entries[name].value = False
            sheet.rename(name, name.removeprefix("no_"))
    mixed = sheet.get(LAUNCH + "mixed_precision", str)
    if mixed in ("bf16", "fp16") and not sheet.has("bf16", "fp16"):
        sheet.defaults |= {"bf16": mixed == "bf16", "fp16": mixed == "fp16"}
        sheet.carried("train.precision", LAUNCH + "mixed_precision")
    elif mixed == "fp8":
        sheet.refuse('train.precision = "fp8" has a recipe of its own', LAUNCH + "mixed_precision")
    else:
        sheet.skip("the training arguments set the precision", LAUNCH + "mixed_precision")
    sheet.defaults["bf16"] &= not sheet.get("fp16", bool)
    deepspeed.reconcile(sheet, deepspeed.TRAINER_TWINS)
    deepspeed.complete_batch(sheet, *BATCH)


def batch_size(sheet: SettingMap) -> int:
    """The rows of an optimizer step, over all devices."""
    each, steps, devices = *map(sheet.count, BATCH), sheet.devices or 1
    if not sheet.devices:
        sheet.actions.append("The number of devices cannot be told, so the batch is that of one. Give --devices N.")
    if not sheet.is_unread(*BATCH):
        deepspeed.check_batch(sheet, each * steps * devices, formula(sheet))
    return each * steps * devices


def formula(sheet: SettingMap) -> str:
    each, steps = map(sheet.count, BATCH)
    return f"{each} a device x {steps} accumulated x {sheet.devices or 1} devices".replace("x 1 devices", "x 1 device")


def update(sheet: SettingMap, section: str = "optim", train: str = "train") -> None:
    """The optimizer, its schedule and the run's length."""
    if (steps := sheet.get("max_steps", int)) > 0 or sheet.is_unread("max_steps"):
        sheet.put(f"{train}.steps", steps, "max_steps")
        sheet.skip("max_steps replaces it", "num_train_epochs")
    else:
        sheet.put(f"{train}.epochs", _whole(sheet.get("num_train_epochs", float)), "num_train_epochs")
    names = {"learning_rate": "lr", "weight_decay": "weight_decay", "adam_epsilon": "eps", "max_grad_norm": "clip"}
    sheet.copy({name: (f"{section}.{key}", float) for name, key in names.items()})
    sheet.put(f"{section}.betas", [sheet.get(name, float) for name in BETAS], *BETAS)
    deepspeed.optimizer(sheet)
    if sheet.get("optim", str) in _ADAMW:
        sheet.carried(f"{section}.name, which is AdamW by default", "optim")
    else:
        sheet.refuse("the optimizers are AdamW and Muon, with fp32 state; AdamW is used", "optim")

    if not deepspeed.schedule(sheet, section):
        _schedule(sheet, section)
        if sheet.get("lr_scheduler_type", str) == "constant":
            sheet.skip("transformers' constant schedule has no warm-up", "warmup_steps", "warmup_ratio")
            return
    name = "warmup_steps" if sheet.get("warmup_steps", float) or not sheet.has("warmup_ratio") else "warmup_ratio"
    if (warmup := sheet.get(name, float)) or sheet.is_unread(name):
        is_share = name == "warmup_ratio" or 0 < warmup < 1
        sheet.put(f"{section}.warmup_{'ratio' if is_share else 'steps'}", warmup if is_share else int(warmup), name)


def _schedule(sheet: SettingMap, section: str) -> None:
    name, extra = "lr_scheduler_type", "lr_scheduler_kwargs"
    if not (ours := _SCHEDULES.get(kind := sheet.get(name, str))):
        sheet.refuse(NO_SCHEDULE, name, extra)
        return
    sheet.put(f"{section}.schedule", ours, name)
    options = {key: value for key, value in sheet.table(extra).items() if value is not None}
    peak = sheet.get("learning_rate", float)

    def number(key: str, default: float = 0) -> float:
        with suppress(TypeError, ValueError, OverflowError):
            value = float(options.pop(key, default))
            if math.isfinite(value):
                return value
        raise sheet.wrong(extra, f"a JSON object with a number for {key}")

    floor = number("min_lr") or number("lr_end", 1e-7 if kind == "polynomial" else 0)
    floor = floor or deepspeed.rounded(peak * (number("min_lr_rate") or number("min_lr_ratio")))
    sheet.put(f"{section}.min_lr", floor or None, *([name, extra] if kind == "polynomial" else [extra]))
    if ours == "wsd":
        _wsd_lengths(sheet, section, int(number("num_stable_steps", -1)), int(number("num_decay_steps", -1)))
        if floor and _warmup(sheet):
            sheet.refuse("the warm-up starts at zero, and not at the lowest rate", extra)
        if options.pop("decay_type", "cosine") != "linear":
            sheet.refuse("wsd's last decay is linear, not a cosine", name)
    usual = {"power": 1, "num_cycles": 1 if kind == "cosine_with_restarts" else 0.5, "warmup_type": "linear"}
    if left := [key for key, value in options.items() if usual.get(key) != value]:
        sheet.refuse(f"the schedule has no {', '.join(left)}", extra)


def _wsd_lengths(sheet: SettingMap, section: str, stable: int, decay: int) -> None:
    """A length that is not given is -1. LLaMA-Factory then holds the rate for a third of what follows the warm-up."""
    steps, warmup = sheet.get("max_steps", int), _warmup(sheet)
    rest = steps - (math.ceil(steps * warmup) if warmup < 1 else int(warmup)) if steps > 0 else None
    thirds = sheet.defaults.get("wsd_in_thirds")
    if thirds and rest is not None:
        stable, decay = stable if stable >= 0 else rest // 3, decay if decay >= 0 else rest - rest // 3
    if decay > 0:
        sheet.put(f"{section}.decay_steps", decay, "lr_scheduler_type", "lr_scheduler_kwargs")
    if decay <= 0 or ((thirds or stable >= 0) and stable + decay != rest):
        why = "it holds the rate for a third of the steps after the warm-up"
        why = why if thirds else "its phases have no set length"
        advice = f"set {section}.decay_steps to the length of a decay that ends with the run"
        sheet.refuse(f"{why}; {advice}", "lr_scheduler_type")


def _warmup(sheet: SettingMap) -> float:
    """In steps, or below 1 as a share."""
    return sheet.get("warmup_steps", float) or sheet.get("warmup_ratio", float) or 0


def machine(sheet: SettingMap) -> None:
    sheet.put("train.seed", sheet.get("seed", int), "seed")
    halves = [name for name in ("bf16", "fp16") if sheet.get(name, bool) or sheet.is_unread(name)]
    loaded = [name for name in ("dtype", "torch_dtype") if sheet.get(name, str) in ("bfloat16", "float16")]
    precision(sheet, halves or loaded)
    if sheet.get(LAUNCH + "fsdp_activation_checkpointing", bool):
        sheet.put("train.recompute", True, LAUNCH + "fsdp_activation_checkpointing")
    elif sheet.get("activation_checkpointing", bool) is False:
        sheet.skip("activations are recomputed only if a step would not fit otherwise", "activation_checkpointing")
    else:
        sheet.copy({"activation_checkpointing": ("train.recompute", bool)})
    if sheet.get("torch_compile", bool):
        sheet.put("train.compile", True, "torch_compile")
    else:
        sheet.skip("the layers are compiled wherever that saves time", "torch_compile")
    sheet.put("train.device", "cpu" if sheet.get("use_cpu", bool) else None, "use_cpu")
    fsdp = str(sheet.raw("fsdp")).lower()
    deepspeed.sharding(sheet, {"fsdp": fsdp not in ("none", "false", "", "[]") and "no_shard" not in fsdp})
    if "offload" in fsdp:
        sheet.put("parallel.offload", True, "fsdp")


def precision(sheet: SettingMap, halves: list[str]) -> None:
    """Sets `train.precision`, given the settings that ask for 16 bits."""
    sheet.put("train.precision", "bf16" if halves else "fp32", *(halves or ["bf16"]))
    if "fp16" in halves:
        sheet.refuse("there is no fp16; bf16 is used, which needs no loss scaling", "fp16")


def folder(sheet: SettingMap, path: str | None, name: str) -> None:
    """Our run folder must be empty, and theirs may hold their checkpoints."""
    try:
        is_taken = bool(path) and any(Path(str(path)).expanduser().iterdir())
    except (OSError, ValueError, RuntimeError):
        is_taken = False
    beside = f"{path}".rstrip("/") + "-drivetrain"
    sheet.put("run.dir", beside if is_taken else path, name, note="beside it, since it holds files" if is_taken else "")


def run(sheet: SettingMap) -> None:
    """Saving, evaluating and reporting. It comes after the data."""
    strategy = sheet.get("save_strategy", str)
    if strategy == "steps":
        kept = "" if sheet.has("save_total_limit") else "only the last run.keep checkpoints stay"
        sheet.put("run.save_every", _interval(sheet, "save_steps"), "save_strategy", "save_steps", note=kept)
    elif strategy == "no":
        sheet.put("run.save_every", 0, "save_strategy")
    else:
        sheet.refuse("checkpoints come every run.save_every steps, and after the last", "save_strategy")
    sheet.put("run.keep", _whole(sheet.get("save_total_limit", float)) or None, "save_total_limit")

    strategy, validates = sheet.get("eval_strategy", str), bool(sheet.config.keys() & {"data.valid", "data.split"})
    if strategy != "no" and not validates:
        why = "no validation data was found; set data.valid, and then run.eval_every"
        sheet.refuse(why, "eval_strategy", "eval_steps")
    elif strategy == "steps":
        name = "eval_steps" if sheet.has("eval_steps") else "logging_steps"
        sheet.put("run.eval_every", _interval(sheet, name), "eval_strategy", name)
    elif strategy != "no":
        sheet.refuse("evaluations come every run.eval_every steps, and after the last", "eval_strategy")
    sheet.consider("save_steps", "eval_steps")
    if sheet.get("load_best_model_at_end", bool) and validates:
        sheet.put("run.keep_best", True, "load_best_model_at_end", note="in best/, beside the last model")
    if sheet.get("metric_for_best_model", str) not in (None, "loss", "eval_loss"):
        sheet.refuse("the best model has the lowest validation loss, or the highest reward", "metric_for_best_model")

    sinks = set(sheet.items("report_to", str)) - {"none", "no"}
    if sinks & {"tensorboard", "all"}:
        sheet.put("run.tensorboard", True, "report_to")
    if sinks & {"wandb", "all"}:
        sheet.put("run.wandb", sheet.raw("env:WANDB_PROJECT") or "huggingface", "report_to", "env:WANDB_PROJECT")
    if others := ", ".join(sorted(sinks - {"tensorboard", "wandb", "all"})):
        sheet.refuse(f"metrics go to metrics.jsonl, TensorBoard and Weights & Biases, not {others}", "report_to")


def lora(sheet: SettingMap, rank: str, targets: str, *switches: str) -> None:
    size, alpha = sheet.count(rank), sheet.get("lora_alpha", float)
    sheet.put("lora.rank", size, rank, *switches)
    if sheet.get("use_rslora", bool):
        alpha = deepspeed.rounded((alpha or 2 * size) * math.sqrt(size))
        sheet.put("lora.alpha", alpha, "lora_alpha", "use_rslora", note="times the root of the rank")
    else:
        sheet.put("lora.alpha", _whole(alpha), "lora_alpha")
    sheet.copy({"lora_dropout": ("lora.dropout", float)})
    wanted = [name.rpartition(".")[2] for name in sheet.items(targets, str)]
    wanted = list(get_args(Matrix)) if wanted in (["all"], ["all-linear"]) else wanted
    sheet.put("lora.targets", [name for name in get_args(Matrix) if name in wanted] or None, targets)
    if others := [name for name in wanted if name not in get_args(Matrix)]:
        sheet.refuse(f"there are no adapters for {', '.join(others)}; see lora.targets", targets)


def _interval(sheet: SettingMap, name: str) -> int | None:
    if not 0 < (every := sheet.get(name, float) or 0) < 1:
        return int(every)
    if steps := sheet.config.get("train.steps"):
        return math.ceil(steps * every)
    sheet.refuse("an interval is a number of steps, and the run's length follows from its data", name)
    return None


def _whole(number: float | None) -> float | None:
    return int(number) if number is not None and number == int(number) else number
