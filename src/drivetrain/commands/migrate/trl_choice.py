"""Tells which of TRL's trainers a run used, from its program's name and its settings."""

import re
from typing import NamedTuple

from drivetrain.commands.migrate.setting_map import SettingMap
from drivetrain.errors import InputError

NO_PPO = "there is no recipe for PPO; `drivetrain online` trains on a reward with GRPO or RLOO, without a value model"


class _Trainer(NamedTuple):
    """A trainer's recipe, and the signs by which it is known."""

    recipe: str
    program: str
    """A pattern for its program's name."""
    settings: str = ""
    losses: tuple[str, ...] = ()


def _word(pattern: str) -> str:
    """A pattern that matches only whole words, since `desktop` has `kto` in it."""
    return f"(?<![a-z])({pattern})(?![a-z])"


_TRAINERS = {
    "OnlineDPOTrainer": _Trainer("online", "online_?dpo", "missing_eos_penalty reward_model_path"),
    "RLOOTrainer": _Trainer("online", "rloo", "normalize_advantages reward_clip_range"),
    "GRPOTrainer": _Trainer(
        "online", "grpo|gspo", "num_generations reward_funcs reward_model_name_or_path epsilon_high scale_rewards",
        ("grpo", "dapo", "bnpo", "dr_grpo", "cispo"),
    ),
    "GKDTrainer": _Trainer("online", _word("gkd"), "lmbda seq_kd"),
    "DistillationTrainer": _Trainer("online", _word("distillation"), "teacher_model_name_or_path"),
    "ORPOTrainer": _Trainer("dpo", _word("orpo")),
    "CPOTrainer": _Trainer("dpo", _word("cpo"), "cpo_alpha simpo_gamma", ("simpo", "alphapo")),
    "KTOTrainer": _Trainer("kto", _word("kto"), "desirable_weight undesirable_weight", ("kto", "apo_zero_unpaired")),
    "DPOTrainer": _Trainer("dpo", "dpo", "beta rpo_alpha precompute_ref_log_probs"),
    "RewardTrainer": _Trainer("reward", _word("reward|rm"), "center_rewards_coefficient"),
    "SFTTrainer": _Trainer(
        "sft", "sft", "packing dataset_text_field *_only_loss max_seq_length use_peft dataset_train_split"
    ),
}  # fmt: skip
"""The first that matches is taken, so one whose signs another has too comes after that other."""
_USUAL = {"dpo": "DPOTrainer", "kto": "KTOTrainer", "reward": "RewardTrainer", "online": "GRPOTrainer"}
_PPO_SETTINGS = "num_ppo_epochs vf_coef cliprange_value"


def choose_trainer(args: SettingMap, program: str, recipe: str | None) -> str:
    """The trainer class that the program and its settings point to. It also sets the recipe."""
    if not recipe:
        _refuse_others(args, program)
    by_name = [kind for kind, signs in _TRAINERS.items() if re.search(signs.program, program)]
    loss = args.entries["loss_type"].value if "loss_type" in args.entries else None
    by_settings = [kind for kind, signs in _TRAINERS.items() if args.matching(signs.settings) or loss in signs.losses]
    if set(by_settings) - {"RewardTrainer", "SFTTrainer"}:  # a script may be named for the reward that it trains on
        by_name = [kind for kind in by_name if kind != "RewardTrainer"]
    found = [kind for kind in by_name + by_settings if recipe in (None, _TRAINERS[kind].recipe)]
    kind = found[0] if found else _USUAL.get(recipe or "", "Trainer")
    is_clm = "clm" in program or args.has("block_size")
    args.recipe = recipe or (_TRAINERS[kind].recipe if found else "pretrain" if is_clm else "sft")
    if args.recipe == "selfplay":
        raise InputError("only Trans-Zero's flags migrate to selfplay")
    if recipe or by_name:
        return kind
    if kind in ("Trainer", "SFTTrainer") and not is_clm:
        args.actions.append("Nothing names the recipe, so it was taken to be sft. --recipe gives another.")
    elif other := {"DPOTrainer": "trl kto", "GRPOTrainer": "trl rloo"}.get(kind):
        args.actions.append(f"Nothing names the trainer, so it was taken to be {kind}. `-- {other}` names another.")
    return kind


def _refuse_others(args: SettingMap, program: str) -> None:
    """Raises for a trainer that no recipe stands for."""
    if re.search(_word("ppo"), program) or args.matching(_PPO_SETTINGS):
        raise InputError(f"{NO_PPO}. Give the recipe online to migrate the rest of its settings")
    if other := re.search(_word("bco|xpo|nash|prm|sdpo|sdft|gmpo"), program):
        raise InputError(f"there is no recipe for {other[1]}; give another recipe to migrate the rest of its settings")
