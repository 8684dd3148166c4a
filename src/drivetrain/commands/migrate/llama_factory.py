"""LLaMA-Factory's settings, and its `dataset_info.json`."""

from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from drivetrain.commands.migrate import memory, trainer
from drivetrain.commands.migrate.documents import Document, parse_document
from drivetrain.commands.migrate.setting_map import SettingMap, Tables
from drivetrain.commands.migrate.sources import Sources
from drivetrain.commands.migrate.trl import held_out
from drivetrain.commands.migrate.trl_choice import NO_PPO
from drivetrain.errors import InputError

MARKER_FLAGS = "stage finetuning_type cutoff_len lora_target pref_*"
DEFAULTS: dict[str, Any] = {
    "stage": "sft", "finetuning_type": "lora", "lora_rank": 8, "lora_dropout": 0.0, "lora_target": "all",
    "cutoff_len": 2048, "dataset_dir": "data", "mix_strategy": "concat", "pref_beta": 0.1, "pref_loss": "sigmoid",
    "disable_gradient_checkpointing": False, "image_max_pixels": 768 * 768, "simpo_gamma": 0.5,
    "kto_chosen_weight": 1.0, "kto_rejected_weight": 1.0,
}  # fmt: skip
UNNEEDED: Tables = [{
    "Drivetrain chooses its own kernels": """
        flash_attn use_unsloth* enable_liger_kernel use_reentrant_gc upcast_* use_kt kt_* use_v1_kernels cpu_infer
        chunk_size infer_* vllm_*""",
    "the metrics are in metrics.jsonl, for any plotting tool": "plot_loss include_effective_tokens_per_second",
    "the data is prepared anew for each run": """
        tokenized_path preprocessing_batch_size buffer_size data_shared_file_system ignore_pad_token_for_loss""",
    "new tokens always grow the embedding": "resize_vocab",
    "downloads use your Hugging Face login": "hf_hub_token ms_hub_token om_hub_token",
    "set launch.ray to run on Ray": "ray_* resources_per_worker placement_strategy",
    "it belongs to a method that is reported under its own switch": """
        galore_* apollo_* badam_* swanlab_* pissa_iter pissa_convert oft_* freeze_trainable_* freeze_extra_modules
        ppo_* kto_* pref_beta pref_loss pref_ftx simpo_gamma eaft_alpha asft_alpha loraplus_lr_embedding""",
    "a run always trains new adapters": "create_new_adapter",
}, *trainer.UNNEEDED]  # fmt: skip
UNSUPPORTED: Tables = [{
    "batch_size counts rows and not packed sequences, so raise it to keep a step's tokens": "packing neat_packing",
    "the optimizers are AdamW and Muon; AdamW is used": "use_galore use_apollo use_badam use_adam_mini",
    "only plain LoRA is trained, on attention and the MLPs": """
        use_dora pissa_init loraplus_lr_ratio additional_target use_llama_pro""",
    "this variant of the loss has no counterpart": """
        dpo_label_smoothing ld_alpha pref_bco_weight use_dft_loss use_eaft_loss use_asft_loss""",
    "video and sound are not read": "video_* audio_* use_audio_in_video",
    "the model's own processor decides this": "image_min_pixels image_do_pan_and_scan crop_to_patches",
    "an image's path counts from the folder of its data file": "media_dir",
    "to train only the projector or the tower, set optim.lr to 0 and give vision.lr": "freeze_language_model",
    "set model.rope yourself": "rope_scaling",
    "this change to the model has no counterpart": "shift_attn mixture_of_depths fp8* train_from_scratch",
    "metrics go to metrics.jsonl, TensorBoard and Weights & Biases": "use_swanlab",
    "the chat template decides this; a row may have its own `system`": "default_system tool_format",
    "all validation data is evaluated together": "eval_on_each_dataset",
    "there is no accuracy by token; `drivetrain evaluate MODEL --data FILE --reward FUNCTION` scores whole replies": """
        compute_accuracy""",
    "give the reference as one model or adapter": "ref_model_adapters ref_model_quantization_bit",
}, *trainer.UNSUPPORTED]  # fmt: skip

_RECIPES = {"pt": "pretrain", "sft": "sft", "rm": "reward", "dpo": "dpo", "kto": "kto"}
_ROLES = {
    "prompt": "instruction", "query": "input", "response": "output", "messages": "conversations", "system": "system",
    "tools": "tools", "chosen": "chosen", "rejected": "rejected", "images": "images",
}  # fmt: skip
_TAGS = {
    "from", "value", "role", "content", "human", "gpt", "user", "assistant", "system", "observation", "tool",
    "function_call",
}  # fmt: skip


class _Dataset(BaseModel):
    """An entry of `dataset_info.json`."""

    file_name: str | None = None
    hf_hub_url: str | None = None
    subset: str | None = None
    split: str | None = None
    folder: str | None = None
    num_samples: int | None = None
    columns: dict[str, str | None] = {}
    tags: dict[str, str | None] = {}


def migrate(sources: Sources, recipe: str | None) -> str:
    """Applies LLaMA-Factory's rules, and gives the trainer's name for the report."""
    args = sources.args
    trainer.begin(args, DEFAULTS | {"wsd_in_thirds": True})
    stage = args.get("stage", str)
    if (recipe := recipe or _RECIPES.get(stage)) not in _RECIPES.values():
        problem = NO_PPO if stage == "ppo" else f"stage {stage:.40} has no recipe"
        problem = f"LLaMA-Factory's settings do not migrate to {recipe}" if recipe else problem
        raise InputError(f"{problem}. Give one of {', '.join(_RECIPES.values())} to migrate the rest of its settings")
    args.recipe = str(recipe)
    if _RECIPES.get(stage) == recipe:
        args.carried(f"the recipe {recipe}", "stage")
    else:
        args.refuse(f"the recipe {recipe} is used", "stage")
    args.defaults["disable_dropout"] = recipe in ("dpo", "kto")
    _model(args)
    memory.llama_factory_quantization(args)
    _data(sources)
    args.put("train.batch_size", trainer.batch_size(args), *trainer.BATCH, note=trainer.formula(args))
    if recipe == "dpo":
        _dpo(args)
    elif recipe == "kto":
        _kto(args)
    args.switch("use_muon", "optim.name", "muon")
    trainer.update(args)
    if args.get("pure_bf16", bool):
        args.defaults["bf16"] = True
        memory.pure_bf16(args, "pure_bf16")
    trainer.machine(args)
    if not args.config.get("train.recompute"):
        name = "disable_gradient_checkpointing"
        args.put("train.recompute", not args.get(name, bool), name)
    memory.offloaded_activations(args, "use_unsloth_gc")
    trainer.folder(args, args.get("output_dir", str), "output_dir")
    trainer.run(args)
    _early_stopping(args)
    args.classify_rest(UNNEEDED, UNSUPPORTED)
    return "LLaMA-Factory"


def _model(args: SettingMap) -> None:
    """The rules for the model, its template and LoRA."""
    if len(adapters := args.items("adapter_name_or_path", str)) == 1:
        args.put("model.source", adapters[0], "adapter_name_or_path", note="merged into its base")
        args.skip("the adapter names its base", "model_name_or_path")
    else:
        args.copy({"model_name_or_path": ("model.source", str)})
        if adapters:
            args.refuse("model.source takes one adapter; merge the others first", "adapter_name_or_path")
    if args.get("model_revision", str) != "main":
        args.copy({"model_revision": ("model.revision", str)})
    args.switch("train_from_scratch", "model.init", "random")
    names = ("add_tokens", "add_special_tokens", "new_special_tokens")
    args.put("model.add_tokens", [token for name in names for token in args.items(name, str)] or None, *names)

    template, thinks = args.get("template", str), args.get("enable_thinking", bool)
    if args.recipe == "pretrain":
        args.skip("pretraining has no chat template", "template")
    elif template == "chatml":
        args.put("model.chat_template", "chatml", "template")
    elif template == "empty":
        args.put("data.raw", True, "template")
    elif template in ("default", "alpaca", "vicuna", "fewshot"):
        args.refuse("the tokenizer's own chat template is used; model.chat_template takes a Jinja file", "template")
    else:
        args.skip("the tokenizer's own chat template is used; check it with `drivetrain inspect`", "template")
    args.put("model.template_args", None if thinks is None else {"enable_thinking": thinks}, "enable_thinking")

    if (method := args.get("finetuning_type", str)) == "lora":
        trainer.lora(args, "lora_rank", "lora_target", "finetuning_type")
        return
    args.skip("the run does not use LoRA", *args.matching("lora_* use_rslora"))
    if method == "full":
        args.carried("all the weights are trained by default", "finetuning_type")
    else:
        args.refuse("a run trains LoRA adapters or, as here, all the weights", "finetuning_type")


def _data(sources: Sources) -> None:
    """The rules for the datasets, which `dataset_info.json` describes."""
    args = sources.args
    folder, info = args.get("dataset_dir", str), None
    if given := sources.documents["datasets"]:
        info = {name: entry for document in given for name, entry in document.items()}
    elif folder != "ONLINE" and (found := sources.find(str(Path(folder, "dataset_info.json")))):
        info, folder = parse_document(found[1], found[0]), str(Path(found[0]).parent)
    has_images = False
    for name, key in (("dataset", "data.train"), ("eval_dataset", "data.valid")):
        names = args.items(name, str)
        if folder != "ONLINE" and (missing := [each for each in names if each not in (info or {})]):
            problem = f"has no {missing[0]}" if info else "was not found; give it as another FILE"
            args.unread(f"{Path(folder, 'dataset_info.json')} {problem}", name)
            args.to_fill[key] = f"the files of {', '.join(names)}"
            continue
        entries = [_source(args, name, each, info, folder) if info else each for each in names]
        args.put(key, entries or None, name, "dataset_dir")
        has_images |= any("images" in (info[each].get("columns") or {}) for each in names) if info else False
    _vision(args, has_images)
    note = "a longer pair is dropped, not cut" if args.recipe == "reward" else ""
    args.put("data.max_length", args.get("cutoff_len", int), "cutoff_len", note=note)
    args.copy({"max_samples": ("data.max_rows", int)})
    held_out(args, "val_size")
    if args.get("mix_strategy", str) != "concat":
        weights = args.items("interleave_probs", float) or [1] * len(args.items("dataset", str))
        note = "an epoch is as long as all sources"
        args.put("data.weights", weights, "mix_strategy", "interleave_probs", note=note)
    args.switch("disable_shuffling", "data.shuffle", False)
    if args.recipe == "pretrain":
        if args.get("packing", bool) is not False:
            args.skip("pretrain always joins documents into samples", "packing")
        return
    for name, targets in (("mask_history", "last"), ("train_on_prompt", "all")):
        args.put("data.train_on", targets if args.get(name, bool) else None, name)


def _vision(args: SettingMap, has_images: bool) -> None:
    """The rules for images. Without a dataset that is known to have some, only what was given is carried."""
    if args.recipe == "pretrain":
        args.skip("pretraining takes no images", *args.matching("image_* freeze_vision_* freeze_multi_*"))
        return
    if has_images or args.has("image_max_pixels"):
        args.put("vision.max_pixels", args.count("image_max_pixels"), "image_max_pixels")
    names = "freeze_vision_tower", "freeze_multi_modal_projector"
    tower, projector = (args.get(name, bool) is False for name in names)
    note = "in full, also under LoRA" if tower or projector else ""
    args.put("vision.train", "all" if tower else "projector" if projector else "none", *names, note=note)
    if tower and not projector:
        args.refuse("a trained tower's projector is trained too", "freeze_vision_tower")


def _source(args: SettingMap, setting: str, name: str, info: Document, folder: str) -> str | dict[str, Any]:
    """The entry of `data.train` or `data.valid` for a named dataset."""
    try:
        dataset = _Dataset.model_validate(info[name])
    except ValidationError as error:
        raise InputError(f"dataset_info.json: {name} is not valid: {error.errors()[0]['msg']}") from None
    roles = _ROLES | {"pretrain": {"prompt": "text"}, "kto": {"kto_tag": "label"}}.get(args.recipe, {})
    named = {role: column for role, column in dataset.columns.items() if column}
    source = {
        "path": dataset.hf_hub_url or str(Path(folder, dataset.file_name or name)),
        "subset": dataset.hf_hub_url and dataset.subset,
        "split": dataset.hf_hub_url and (dataset.split or ("train" if setting == "eval_dataset" else None)),
        "columns": {roles[role]: column for role, column in named.items() if roles.get(role, column) != column},
        "max_rows": dataset.num_samples,
    }
    unread = [column for role, column in named.items() if role not in roles and {role, column} != {"history"}]
    lost = [f"the column {column}" for column in unread]
    lost += [f"the tag {tag}" for tag in dataset.tags.values() if tag and tag not in _TAGS]
    lost += ["a folder of a hub dataset"] if dataset.folder else []
    lost += [] if dataset.hf_hub_url or dataset.file_name else ["a script or another hub"]
    if lost:
        args.refuse(f"{name} is in the config, but needs {', '.join(lost)}, which cannot be read", setting)
    source = {key: value for key, value in source.items() if value}
    return source if len(source) > 1 else str(source["path"])


def _dpo(args: SettingMap) -> None:
    """The rules for the pairwise losses."""
    why_not = "of its losses there are sigmoid, ipo, orpo and simpo; sigmoid is used"
    args.choose("pref_loss", "preference.loss", ("sigmoid", "ipo", "orpo", "simpo"), why_not)
    args.copy({"pref_beta": ("preference.beta", float)})
    loss, weight = args.get("pref_loss", str), args.get("pref_ftx", float)
    if loss == "orpo":
        why = "orpo is used, but its likelihood term is a mean over the tokens of the prompts too, and not over replies"
        args.refuse(why, "pref_loss")
        args.put("preference.nll_weight", 1 + weight if weight else None, "pref_ftx", note="added to ORPO's own 1")
    else:
        args.put("preference.nll_weight", weight, "pref_ftx", note="a mean over tokens, not replies")
    if loss == "simpo":
        args.copy({"simpo_gamma": ("preference.margin", float)})
    if loss in ("orpo", "simpo"):
        args.skip(f"{loss} has no reference", *args.matching("ref_model*"))
    else:
        _reference(args)


def _kto(args: SettingMap) -> None:
    """The rules for KTO."""
    args.copy({
        "pref_beta": ("preference.beta", float), "kto_chosen_weight": ("preference.desirable_weight", float),
        "kto_rejected_weight": ("preference.undesirable_weight", float),
    })  # fmt: skip
    if args.get("pref_ftx", float):
        args.refuse("kto has no term for the likelihood of the good replies", "pref_ftx")
    _reference(args)


def _reference(args: SettingMap) -> None:
    """The rules for the reference. With LoRA it is by default the base, without any adapter that the run continues."""
    args.copy({"ref_model": ("reference.source", str)})
    if args.has("adapter_name_or_path") and not args.has("ref_model") and "lora.rank" in args.config:
        args.put("reference.source", args.get("model_name_or_path", str), "model_name_or_path")


def _early_stopping(args: SettingMap) -> None:
    """The rule for `early_stopping_steps`, which counts evaluations."""
    name = "early_stopping_steps"
    if args.config.keys() & {"data.valid", "data.split"}:
        args.put("run.patience", args.count(name), name)
    elif args.has(name):
        args.refuse("no validation data was found; set data.valid, and then run.patience", name)
