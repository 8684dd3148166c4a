"""The flags of Trans-Zero's `main.py`."""

from pathlib import Path
from typing import Any

from drivetrain.commands.migrate import trainer
from drivetrain.commands.migrate.setting_map import SettingMap, Tables
from drivetrain.commands.migrate.sources import Sources
from drivetrain.errors import InputError

MARKER_FLAGS = "llm_path self_play_languages nas_base_path mcts_sample_size rl_loss_type rl_learning_rate"
DEFAULTS: dict[str, Any] = {
    "mode": "SFT", "nas_base_path": "/mnt/bn/v2024/", "llm_path": "models/huggingface/Llama-3.1-8b",
    "train_data_path": "dataset/flores200_dataset/sample_5k/", "bleurt_ckpt": "models/huggingface/bleurt20/",
    "self_play_languages": ["eng_Latn", "por_Latn", "deu_Latn", "arb_Arab", "ita_Latn", "zho_Hans", "hin_Deva"],
    "max_length": 2048, "max_new_tokens": 200, "mcts_sample_size": 4, "use_lora": False, "learning_rate": 1e-4,
    "lr_scheduler_type": "cosine", "num_train_epochs": 1.0, "per_device_train_batch_size": 2, "save_steps": 10,
    "save_total_limit": 2, "rl_loss_type": "sppo_hard", "rl_learning_rate": 1e-5, "rl_lr_scheduler_type": "cosine",
    "rl_batch_size": 1024,
}  # fmt: skip
UNNEEDED: Tables = [{
    "Trans-Zero's training never reads it": """
        instruct_batch_size dev_data_path test_data_path support_languages add_sep_token resize_vocab pooling_type
        clip_range length_penalty lm_sft_coeff lm_kl_coeff valid_data_size truncation_side valid_type""",
    "evaluation covers every direction that is trained": "src_code trg_code",
    "a run evaluates by chrF and BLEU; `drivetrain evaluate --scorers` adds others": "comet_ckpt",
}, *trainer.UNNEEDED]  # fmt: skip
UNSUPPORTED: Tables = [{
    "dataset scripts are never run; give FLORES's devtest folder as data.valid": "flores_script",
}, *trainer.UNSUPPORTED]  # fmt: skip

_ROUNDS, _SENTENCES_A_DEVICE = 200, 10
_SUPERVISED_KEYS = {"sft": ("data.train", "train", "optim"), "selfplay": ("cold.data", "cold", "cold.optim")}
_SELFPLAY_ONLY = "rl_* mcts_sample_size self_play_languages max_new_tokens bleurt_ckpt flores_script"


def migrate(sources: Sources, recipe: str | None) -> str:
    """Applies Trans-Zero's rules, and gives the trainer's name for the report."""
    args = sources.args
    args.rename("m", "mode")
    trainer.begin(args, DEFAULTS)
    mode = args.get("mode", str)
    if (recipe := recipe or {"SFT": "sft", "RL": "selfplay"}.get(mode)) not in ("sft", "selfplay"):
        raise InputError("of Trans-Zero's modes, SFT migrates to the recipe sft, and RL to selfplay")
    args.recipe = str(recipe)
    args.carried(f"the recipe {recipe}", "mode")

    def located(name: str) -> str | None:
        return (path := args.get(name, str)) and str(Path(args.get("nas_base_path", str), path))

    args.put("model.source", located("llm_path"), "llm_path", "nas_base_path")
    args.copy({"max_length": ("data.max_length", int)})
    data, train, optim = _SUPERVISED_KEYS[args.recipe]
    args.put(data, located("train_data_path"), "train_data_path", "nas_base_path")
    args.put(f"{train}.batch_size", trainer.batch_size(args), *trainer.BATCH, note=trainer.formula(args))
    trainer.update(args, optim, train)
    if recipe == "selfplay":
        _selfplay(args, located("bleurt_ckpt"))
    else:
        _sft(args)
    trainer.machine(args)
    trainer.folder(args, located("output_dir"), "output_dir")
    trainer.run(args)
    args.classify_rest(UNNEEDED, UNSUPPORTED)
    return "Trans-Zero"


def _sft(args: SettingMap) -> None:
    """The rules for the mode SFT."""
    args.skip("only self-play uses it", *args.matching(_SELFPLAY_ONLY))
    args.actions.append(
        "sft reads rows with an instruction and an output. Rows with a translation column need selfplay's cold "
        "start: give --recipe selfplay, and take that run's cold/ model."
    )
    if args.get("use_lora", bool):
        _adapters(args, 0.05, ["q_proj", "v_proj", "o_proj"])


def _selfplay(args: SettingMap, scorer: str | None) -> None:
    """The rules for the mode RL."""
    folder = Path(args.get("nas_base_path", str), "dataset", "monolingual")
    args.put("data.train", str(folder), "nas_base_path")
    args.put("translation.languages", args.items("self_play_languages", str), "self_play_languages")
    args.put("search.preset", "original", "mode")
    args.put("search.scorer", f"bleurt:{scorer}", "bleurt_ckpt", "nas_base_path")
    for key in ("sampling.samples", "search.width"):
        args.put(key, args.count("mcts_sample_size"), "mcts_sample_size")
    args.put("sampling.max_new_tokens", args.count("max_new_tokens"), "max_new_tokens")

    sentences = _SENTENCES_A_DEVICE * (args.devices or 1)
    args.hardcode("selfplay.rounds", _ROUNDS, "fixed in Trans-Zero's code")
    args.hardcode("selfplay.sentences", sentences, f"{_SENTENCES_A_DEVICE} a device, fixed in Trans-Zero's code")
    args.put("train.batch_size", min(sentences, args.count("rl_batch_size")), "rl_batch_size")
    args.refuse("it counts pairs, but train.batch_size counts trees, up to a whole round's", "rl_batch_size")
    why_not = "the losses are sigmoid, ipo and sppo; sppo_hard is used"
    args.choose("rl_loss_type", "preference.loss", ("sigmoid", "ipo", "sppo_hard"), why_not)
    args.copy({"rl_learning_rate": ("optim.lr", float)})
    note = "over the whole run, and not each round"
    args.choose("rl_lr_scheduler_type", "optim.schedule", ("constant", "linear", "cosine"), trainer.NO_SCHEDULE, note)

    if args.get("use_lora", bool):
        _adapters(args, 0.1, None)
    else:
        args.actions.append(
            "Trans-Zero's cold start always uses LoRA. Here it trains all the weights, as the rounds do, so "
            "cold.optim.lr may need to be ten times lower."
        )


def _adapters(args: SettingMap, dropout: float, targets: list[str] | None) -> None:
    """Sets the LoRA settings that Trans-Zero's code fixes."""
    for key, value in {"rank": 64, "alpha": 128, "dropout": dropout, "targets": targets}.items():
        args.put(f"lora.{key}", value, "use_lora")
