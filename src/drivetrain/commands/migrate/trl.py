"""TRL's trainers, and scripts on transformers' own `Trainer`."""

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from drivetrain.commands.migrate import trainer
from drivetrain.commands.migrate.deepspeed import rounded
from drivetrain.commands.migrate.launches import stem
from drivetrain.commands.migrate.setting_map import SettingMap, Tables
from drivetrain.commands.migrate.sources import Sources
from drivetrain.data.readers.files import read_rows
from drivetrain.data.readers.folders import data_files
from drivetrain.errors import InputError

_SHARED: dict[str, Any] = {"bf16": True, "activation_checkpointing": True, "logging_steps": 10}
_ROLLOUTS: dict[str, Any] = {"top_p": 1.0, "top_k": 0}
DEFAULTS: dict[str, dict[str, Any]] = {
    "Trainer": {},
    "SFTTrainer": _SHARED | {"learning_rate": 2e-5, "max_length": 1024, "assistant_only_loss": False},
    "DPOTrainer": _SHARED | {"learning_rate": 1e-6, "max_length": 1024, "beta": 0.1, "loss_type": ["sigmoid"]},
    "GRPOTrainer": _SHARED | _ROLLOUTS | {
        "learning_rate": 1e-6, "beta": 0.0, "loss_type": "dapo", "num_generations": 8, "max_completion_length": 512,
        "temperature": 1.0, "epsilon": 0.2, "num_iterations": 1,
    },
    "OnlineDPOTrainer": _SHARED | _ROLLOUTS | {
        "learning_rate": 5e-7, "beta": [0.1], "loss_type": "sigmoid", "max_new_tokens": 64, "max_length": 512,
        "temperature": 0.9,
    },
}  # fmt: skip
SCRIPT_DEFAULTS: dict[str, Any] = {
    "lora_r": 16, "lora_alpha": 32, "lora_dropout": 0.05, "lora_target_modules": ["q_proj", "v_proj"],
    "dataset_train_split": "train", "dataset_test_split": "test",
}  # fmt: skip
UNNEEDED: Tables = [{
    "the policy generates for itself, with no second engine": """
        use_vllm vllm_* ds3_gather_for_generation cache_implementation use_transformers_* transformers_continuous_*""",
    "the reference scores each batch just before its step": "precompute_ref_*",
    "samples.jsonl has some of each round's replies": "num_completions_to_print wandb_log_unique_prompts",
    "it belongs to a variant that is reported under its own switch": """
        ref_model_mixup_alpha ref_model_sync_steps discopop_tau f_alpha_divergence_coef sapo_* vespo_* entropy_coef_*
        entropy_target packing_strategy""",
    "the softmax is always in fp32": "cast_lm_head_to_fp32",
}, *trainer.UNNEEDED]  # fmt: skip
UNSUPPORTED: Tables = [{
    "batch_size counts rows and not packed sequences, so raise it to keep a step's tokens": "packing",
    "a long example loses its end, within data.max_length": """
        truncation_mode=keep_start max_prompt_length max_completion_length max_target_length""",
    "this variant of the loss has no counterpart": """
        loss_type=nll|chunked_nll label_smoothing ld_alpha f_divergence_type=reverse_kl use_weighting sync_ref_model
        reference_free delta importance_sampling_level=token multi_objective_aggregation=sum_then_normalize
        scale_rewards=group|true mask_truncated_completions top_entropy_quantile=1 entropy_coef use_adaptive_entropy
        off_policy_mask_threshold use_bias_correction_kl=true""",
    "sampling has only a temperature, top_k and top_p": "min_p repetition_penalty=1 generation_kwargs",
    "a reply ends with the token that the chat template ends it with": "eos_token=<eos_token>",
    "rewards come from functions and classifiers, for one turn": "judge max_tool_calling_iterations tools",
    "evaluation draws sampling.samples replies too": "num_generations_eval",
    "rows are always tokenised here": "dataset_kwargs",
    "the whole validation set is scored": "max_eval_samples",
}, *trainer.UNSUPPORTED]  # fmt: skip

_RECIPES = {"SFTTrainer": "sft", "DPOTrainer": "dpo", "GRPOTrainer": "online", "OnlineDPOTrainer": "online"}
_MARKERS = {
    "OnlineDPOTrainer": ("online_?dpo", "missing_eos_penalty reward_model_path"),
    "GRPOTrainer": ("grpo", "num_generations reward_funcs reward_model_name_or_path"),
    "DPOTrainer": ("dpo", "beta rpo_alpha precompute_ref_log_probs"),
    "SFTTrainer": ("sft", "packing dataset_text_field *_only_loss max_seq_length use_peft dataset_train_split"),
}
_OTHER_TRAINERS = "kto|orpo|cpo|ppo|rloo|reward|gkd|bco|xpo|nash|prm|distillation"
_OTHER_NAMES = {
    "max_seq_length": "max_length", "model_max_length": "max_length", "block_size": "max_length",
    "dataset_config_name": "dataset_config", "data_path": "train_file", "eval_data_path": "validation_file",
    "reward_model_path": "reward_model_name_or_path", "tokenizer_name": "tokenizer_name_or_path",
}  # fmt: skip
_SHIPPED_REWARDS = ("accuracy_reward", "reasoning_accuracy_reward", "think_format_reward")
_NO_LIMIT = 2**20


def migrate(sources: Sources, recipe: str | None) -> str:
    """Applies the rules of TRL's or transformers' trainer, and gives its name for the report."""
    args = sources.args
    kind = _trainer(args, stem(sources.program), recipe)
    for old, new in _OTHER_NAMES.items():
        args.rename(old, new)
    trainer.begin(args, SCRIPT_DEFAULTS | DEFAULTS[kind])
    _model(args)
    _data(args)
    size = trainer.batch_size(args)
    if kind == "GRPOTrainer":
        _grpo(args, size)
    else:
        args.put("train.batch_size", size, *trainer.BATCH, note=trainer.formula(args))
        is_unlimited = "max_length" in args.entries and not args.has("max_length")
        args.put("data.max_length", _NO_LIMIT if is_unlimited else args.count("max_length"), "max_length")
    if kind != "Trainer":
        args.hardcode("data.raw", True, "TRL puts only lists of messages in the chat template")
    else:
        args.actions.append("Your script's own code made the examples. Compare them with `drivetrain inspect`.")
    if rules := {"SFTTrainer": _sft, "DPOTrainer": _dpo, "OnlineDPOTrainer": _online_dpo}.get(kind):
        rules(args)
    trainer.update(args)
    trainer.machine(args)
    trainer.folder(args, args.get("output_dir", str), "output_dir")
    trainer.run(args)
    args.classify_rest(UNNEEDED, UNSUPPORTED)
    return "transformers' Trainer" if kind == "Trainer" else f"TRL's {kind}"


def _trainer(args: SettingMap, program: str, recipe: str | None) -> str:
    """The trainer class that the program and its settings point to. It also sets the recipe."""
    if not recipe and (other := re.search(rf"(?<![a-z])({_OTHER_TRAINERS})(?![a-z])", program)):
        raise InputError(f"there is no recipe for {other[1]}; give another recipe to migrate the rest of its settings")
    by_name = [kind for kind, (name, _) in _MARKERS.items() if re.search(name, program)]
    by_settings = [kind for kind, (_, names) in _MARKERS.items() if args.matching(names)]
    found = [kind for kind in by_name + by_settings if recipe in (None, _RECIPES[kind])]
    kind = found[0] if found else {"dpo": "DPOTrainer", "online": "GRPOTrainer"}.get(recipe or "", "Trainer")
    is_clm = "clm" in program or args.has("block_size")
    args.recipe = recipe or _RECIPES.get(kind) or ("pretrain" if is_clm else "sft")
    if args.recipe == "selfplay":
        raise InputError("only Trans-Zero's flags migrate to selfplay")
    if not (recipe or is_clm or by_name) and kind in ("Trainer", "SFTTrainer"):
        args.actions.append("Nothing names the recipe, so it was taken to be sft. --recipe gives another.")
    return kind


def _model(args: SettingMap) -> None:
    """The rules for the model, its template and LoRA."""
    args.copy({"model_name_or_path": ("model.source", str), "tokenizer_name_or_path": ("model.tokenizer", str)})
    if args.get("model_revision", str) != "main":
        args.copy({"model_revision": ("model.revision", str)})
    args.copy({"chat_template_path": ("model.chat_template", str), "chat_template": ("model.chat_template", str)})
    args.put("model.template_args", args.table("chat_template_kwargs") or None, "chat_template_kwargs")
    if args.get("use_peft", bool) or args.get("use_lora", bool):
        trainer.lora(args, "lora_r", "lora_target_modules", "use_peft", "use_lora")
    else:
        args.skip("use_peft is off", *args.matching("lora_* use_rslora use_dora"))


def _data(args: SettingMap) -> None:
    """The rules for the datasets and files."""
    evaluates = args.get("eval_strategy", str) != "no"
    name, subset = args.get("dataset_name", str), args.get("dataset_config", str)
    listed = args.raw("datasets")
    if isinstance(listed, list) and listed:
        args.put("data.train", [_mixed(args, entry) for entry in listed], "datasets")
        held_out(args, "test_split_size")
    elif args.has("train_file"):
        args.copy({"train_file": ("data.train", str)})
    elif name and os.path.exists(name):  # noqa: PTH110 - it never raises
        args.put("data.train", name, "dataset_name")
        if not os.path.isfile(name):  # noqa: PTH113
            args.actions.append(f"Every file in {name} is trained on. Name any held-out ones in data.valid.")
    else:
        args.put("data.train", name, "dataset_name")
        args.copy({"dataset_config": ("data.hub_subset", str), "dataset_train_split": ("data.hub_split", str)})
        if name and evaluates and not args.has("validation_file", "validation_split_percentage"):
            valid = {"path": name, "subset": subset, "split": args.get("dataset_test_split", str)}
            args.put("data.valid", [{key: value for key, value in valid.items() if value}], "dataset_test_split")
    args.copy({"validation_file": ("data.valid", str), "max_train_samples": ("data.max_rows", int)})
    if (percent := args.get("validation_split_percentage", int)) and not args.has("validation_file"):
        args.put("data.split", f"{100 - percent},{percent}", "validation_split_percentage")
    if (column := args.get("dataset_text_field", str)) not in (None, "text"):
        args.put("data.columns", {"text": column}, "dataset_text_field")
    args.mark_known("dataset_train_split", "dataset_test_split", "test_split_size")


def _mixed(args: SettingMap, entry: Any) -> dict[str, Any]:
    """The entry of `data.train` for one of a mixture's datasets."""
    if not (isinstance(entry, dict) and isinstance(entry.get("path"), str)):
        raise args.wrong("datasets", "a list of datasets, each with a path")
    if isinstance(entry.get("data_files"), str):
        source, used = {"path": entry["data_files"]}, {"path", "data_files", "split"}
    else:
        source = {"path": entry["path"], "subset": entry.get("name"), "split": entry.get("split")}
        used = {"path", "name", "split", "columns"}
    if left := [key for key, value in entry.items() if key not in used and value is not None]:
        args.refuse(f"{entry['path']} is in data.train, but without its {', '.join(left)}", "datasets")
    return {key: value for key, value in source.items() if value}


def held_out(args: SettingMap, name: str) -> None:
    """Sets `data.split` from a setting that holds out a share."""
    if (share := args.get(name, float) or 0) >= 1:
        args.refuse("data.split takes shares, not a number of rows", name)
    else:
        args.put("data.split", f"{rounded(100 - 100 * share):g},{rounded(100 * share):g}" if share else None, name)


def _sft(args: SettingMap) -> None:
    """The rules for SFT's targets.

    By default TRL trains on the whole of a conversation, but only on the completion of a prompt.
    """
    names = ("assistant_only_loss", "completion_only_loss")
    only_replies, only_completion = (args.get(name, bool) for name in names)
    has_prompts = _has_prompts(args.config.get("data.train"))
    if has_prompts is None and not only_replies and only_completion is None:
        args.actions.append(
            'TRL trains on all of a conversation, hence data.train_on = "all". If your rows are a prompt and a '
            "completion, it trains only on the completion: remove that key."
        )
    spares_prompt = only_replies or (has_prompts if only_completion is None else only_completion)
    args.put("data.train_on", "assistant" if spares_prompt else "all", *names)
    args.skip("each epoch has its own seeded order", "shuffle_dataset")


def _has_prompts(source: Any) -> bool | None:
    """Whether the rows are prompts with completions, or None unless the data is on this machine."""
    with suppress(InputError, OSError, ValueError, RuntimeError):
        if isinstance(source, str) and (file := data_files(Path(source).expanduser())[0]).is_file():
            return next(({"prompt", "completion"} <= row.keys() for _, row in read_rows(file)), None)
    return None


def _dpo(args: SettingMap) -> None:
    """The rules for DPO's losses."""
    kinds = args.items("loss_type", str)
    weights = args.items("loss_weights", float) or [1.0] * len(kinds)
    if len(weights) != len(kinds):
        raise args.wrong("loss_weights", "one number for each loss_type")
    terms = dict(zip(kinds, weights, strict=True))
    likelihood = terms.pop("sft", 0) + (args.get("rpo_alpha", float) or 0)
    loss = next((kind for kind in terms if kind in ("sigmoid", "ipo", "sppo_hard") and terms[kind]), None)
    args.put("preference.loss", loss, "loss_type")
    if list(terms) != [loss]:
        why = f"a run has one of the losses sigmoid, ipo and sppo_hard; {loss or 'sigmoid'} is used"
        args.refuse(why, "loss_type")
    args.copy({"beta": ("preference.beta", float)})
    share = rounded(likelihood / terms.get(loss or "", 1)) or None
    args.put("preference.nll_weight", share, "rpo_alpha", "loss_weights", note="relative to the pairwise loss")


def _grpo(args: SettingMap, replies: int) -> None:
    """The rules for GRPO. TRL's batch counts replies, and ours prompts."""
    samples = args.count("num_generations")
    if replies % samples:
        args.actions.append(f"Contradiction: a step's {replies} replies are not whole groups of {samples}.")
    note = f"{trainer.formula(args)} / {samples} replies a prompt"
    args.put("train.batch_size", max(replies // samples, 1), *trainer.BATCH, "num_generations", note=note)
    for name, same in (("generation_batch_size", replies), ("steps_per_generation", args.count(trainer.BATCH[1]))):
        if args.count(name) not in (None, same):
            args.refuse("a round samples just what one step trains on", name)
    if args.get("loss_type", str) not in ("dapo", "bnpo"):
        args.refuse("the loss is averaged over all reply tokens of a step, as with dapo", "loss_type")
    if args.get("epsilon_high", float) not in (None, args.get("epsilon", float)):
        args.refuse("preference.clip is the same on both sides", "epsilon_high")
    args.put("preference.loss", "grpo", "loss_type")
    args.copy({
        "beta": ("preference.beta", float), "epsilon": ("preference.clip", float),
        "num_generations": ("sampling.samples", int), "max_completion_length": ("sampling.max_new_tokens", int),
        "num_iterations": ("online.updates", int), "shuffle_dataset": ("data.shuffle", bool),
    })  # fmt: skip
    if prompt := args.count("max_prompt_length"):
        length = prompt + args.count("max_completion_length")
        args.put("data.max_length", length, "max_prompt_length", note="with the reply; a prompt is never cut")
    else:
        args.hardcode("data.max_length", _NO_LIMIT, "only the model's context limits a prompt")
    _rollouts(args)


def _online_dpo(args: SettingMap) -> None:
    """The rules for online DPO."""
    betas, loss = args.items("beta", float), args.get("loss_type", str)
    args.put("preference.beta", next(iter(betas), None), "beta")
    if betas[1:]:
        args.refuse("the first value holds for all epochs", "beta")
    args.put("preference.loss", loss, "loss_type")
    if loss == "ipo":
        args.refuse("ipo is used, but it divides each log-ratio by its reply's length", "loss_type")
    args.hardcode("sampling.samples", 2, "TRL samples two replies to a prompt")
    args.copy({"max_new_tokens": ("sampling.max_new_tokens", int)})
    _rollouts(args)


def _rollouts(args: SettingMap) -> None:
    """The rules for sampling and rewards."""
    args.copy({"temperature": ("sampling.temperature", float), "top_p": ("sampling.top_p", float)})
    args.put("sampling.top_k", max(args.get("top_k", int), 0), "top_k")
    model, names = args.get("reward_model_name_or_path", str), args.items("reward_funcs", str)
    functions = [f"trl.rewards:{name}" if name in _SHIPPED_REWARDS else ":".join(name.rsplit(".", 1)) for name in names]
    if own := [name for name in functions if ":" not in name]:
        args.actions.append(f"In reward.function, write {', '.join(own)} as file.py:name.")
    if any(name in _SHIPPED_REWARDS for name in names):
        args.actions.append("TRL's own reward functions need TRL. The shipped exact_answer does not.")
    if not (model or functions):
        args.to_fill["reward.function"] = "your rewards, as file.py:name"
    weights = args.items("reward_weights", float) or [1.0] * (len(names) + bool(model))
    of_model, weights = (weights[:1], weights[1:]) if model else ([], weights)  # TRL lists the model first
    if penalty := args.get("missing_eos_penalty", float):
        functions, weights = [*functions, "no_stop_penalty"], [*weights, penalty]
    args.put("reward.function", functions or None, "reward_funcs", "missing_eos_penalty")
    args.put("reward.model", model, "reward_model_name_or_path")
    if args.has("reward_weights") or penalty:
        args.put("reward.weights", weights + of_model, "reward_weights", "missing_eos_penalty")
