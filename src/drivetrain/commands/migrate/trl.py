"""TRL's trainers, and scripts on transformers' own `Trainer`."""

import os
from typing import Any

from drivetrain.commands.migrate import memory, trainer, trl_online, trl_preference
from drivetrain.commands.migrate.deepspeed import rounded
from drivetrain.commands.migrate.launches import stem
from drivetrain.commands.migrate.local_rows import first_columns
from drivetrain.commands.migrate.setting_map import SettingMap
from drivetrain.commands.migrate.sources import Sources
from drivetrain.commands.migrate.trl_choice import choose_trainer
from drivetrain.commands.migrate.trl_settings import DEFAULTS, NO_LIMIT, SCRIPT_DEFAULTS, UNNEEDED, UNSUPPORTED

_OTHER_NAMES = {
    "max_seq_length": "max_length", "model_max_length": "max_length", "block_size": "max_length",
    "dataset_config_name": "dataset_config", "data_path": "train_file", "eval_data_path": "validation_file",
    "reward_model_path": "reward_model_name_or_path", "tokenizer_name": "tokenizer_name_or_path",
}  # fmt: skip
_RULES = {
    "DPOTrainer": trl_preference.dpo, "ORPOTrainer": trl_preference.orpo, "CPOTrainer": trl_preference.cpo,
    "KTOTrainer": trl_preference.kto, "RewardTrainer": trl_preference.reward, "GRPOTrainer": trl_online.grpo,
    "RLOOTrainer": trl_online.rloo, "OnlineDPOTrainer": trl_online.online_dpo,
    "DistillationTrainer": trl_online.distillation, "GKDTrainer": trl_online.gkd,
}  # fmt: skip
_COUNT_REPLIES = ("GRPOTrainer", "RLOOTrainer", "KTOTrainer")
"""The trainers whose batch may count other things than our rows. Their own rules set it."""
_LIMIT_REPLIES = ("GRPOTrainer", "RLOOTrainer", "DistillationTrainer")
"""The trainers without a `max_length`."""


def migrate(sources: Sources, recipe: str | None) -> str:
    """Applies the rules of TRL's or transformers' trainer, and gives its name for the report."""
    args = sources.args
    kind = choose_trainer(args, stem(sources.program), recipe)
    for old, new in _OTHER_NAMES.items():
        args.rename(old, new)
    trainer.begin(args, SCRIPT_DEFAULTS | DEFAULTS[kind])
    _model(args)
    memory.trl_quantization(args)
    _data(args)
    if kind not in _COUNT_REPLIES:
        args.put("train.batch_size", trainer.batch_size(args), *trainer.BATCH, note=trainer.formula(args))
    if kind not in _LIMIT_REPLIES:
        is_none = "max_length" in args.entries and not args.has("max_length")
        for_none = 512 if kind in ("ORPOTrainer", "CPOTrainer") else NO_LIMIT
        args.put("data.max_length", for_none if is_none else args.count("max_length"), "max_length")
    if kind != "Trainer":
        args.hardcode("data.raw", True, "TRL puts only lists of messages in the chat template")
    else:
        args.actions.append("Your script's own code made the examples. Compare them with `drivetrain inspect`.")
    if rules := _sft if kind == "SFTTrainer" else _RULES.get(kind):
        rules(args)
    trainer.update(args)
    trainer.machine(args)
    trainer.folder(args, args.get("output_dir", str), "output_dir")
    trainer.run(args)
    args.classify_rest(UNNEEDED, UNSUPPORTED)
    return "transformers' Trainer" if kind == "Trainer" else f"TRL's {kind}"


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
    columns = first_columns(args.config.get("data.train"))
    has_prompts = None if columns is None else {"prompt", "completion"} <= columns
    if has_prompts is None and not only_replies and only_completion is None:
        args.actions.append(
            'TRL trains on all of a conversation, hence data.train_on = "all". If your rows are a prompt and a '
            "completion, it trains only on the completion: remove that key."
        )
    spares_prompt = only_replies or (has_prompts if only_completion is None else only_completion)
    args.put("data.train_on", "assistant" if spares_prompt else "all", *names)
    args.skip("each epoch has its own seeded order", "shuffle_dataset")
