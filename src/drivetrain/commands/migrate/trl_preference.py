"""TRL's trainers on fixed preferences: DPO, ORPO, CPO, KTO and reward models."""

from drivetrain.commands.migrate import trainer
from drivetrain.commands.migrate.deepspeed import rounded
from drivetrain.commands.migrate.local_rows import first_columns
from drivetrain.commands.migrate.setting_map import SettingMap


def dpo(args: SettingMap) -> None:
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
        why = f"of DPOTrainer's losses a run takes one of sigmoid, ipo and sppo_hard; {loss or 'sigmoid'} is used"
        args.refuse(why, "loss_type")
    args.copy({"beta": ("preference.beta", float)})
    share = rounded(likelihood / terms.get(loss or "", 1)) or None
    args.put("preference.nll_weight", share, "rpo_alpha", "loss_weights", note="relative to the pairwise loss")


def orpo(args: SettingMap) -> None:
    """The rules for ORPO."""
    args.hardcode("preference.loss", "orpo", "the loss of ORPOTrainer")
    args.copy({"beta": ("preference.beta", float)})


def cpo(args: SettingMap) -> None:
    """The rules for CPOTrainer, of whose losses only SimPO has a counterpart."""
    kind = args.get("loss_type", str)
    args.put("preference.loss", "simpo", "loss_type")
    args.copy({"beta": ("preference.beta", float)})
    if kind in ("simpo", "alphapo") or args.is_unread("loss_type"):
        args.copy({"simpo_gamma": ("preference.margin", float)})
    else:
        why = "simpo is used without a margin, which is CPO's sigmoid loss on each reply's mean log-probability"
        args.refuse(why, "loss_type")
        args.put("preference.margin", 0.0, "loss_type")
        args.mark_known("simpo_gamma")
    if kind == "alphapo":
        args.skip("alphapo sets it to 0", "cpo_alpha")
    else:
        args.copy({"cpo_alpha": ("preference.nll_weight", float)})


def kto(args: SettingMap) -> None:
    """The rules for KTO. TRL splits pairs into rows before it forms batches, and our batch counts a pair as one."""
    why_not = "the losses are kto and apo_zero_unpaired; kto is used"
    args.choose("loss_type", "preference.loss", ("kto", "apo_zero_unpaired"), why_not)
    args.copy({name: (f"preference.{name}", float) for name in ("beta", "desirable_weight", "undesirable_weight")})
    if args.get("train_sampling_strategy", str) == "sequential":
        args.skip("TRL shuffles the rows once, and here each epoch has its own order", "train_sampling_strategy")

    replies, note = trainer.batch_size(args), trainer.formula(args)
    columns = first_columns(args.config.get("data.train"))
    if columns is None:
        args.actions.append(
            "If your rows are pairs with `chosen` and `rejected`, halve train.batch_size: TRL counts a pair as two."
        )
    if {"chosen", "rejected"} <= (columns or set()):
        args.put("train.batch_size", max(replies // 2, 2), *trainer.BATCH, note=f"{note} / 2 a pair, and at least 2")
    else:
        args.put("train.batch_size", replies, *trainer.BATCH, note=note)


def reward(args: SettingMap) -> None:
    """The rules for reward models."""
    args.copy({"center_rewards_coefficient": ("preference.center_rewards", float)})
    why = "the score head is always trained in full"
    if str(args.get("lora_task_type", str)).upper() == "SEQ_CLS":
        args.skip(why, "lora_task_type")
    if args.items("lora_modules_to_save", str) == ["score"]:
        args.skip(why, "lora_modules_to_save")
