"""Recognises LLaMA-Factory's v1 format, which is refused.

It shares enough names with the classic format, and with transformers, to be misread as either.
"""

import re

from drivetrain.commands.migrate.sources import Sources
from drivetrain.errors import InputError

_OWN_KEYS = """
    model_class peft_config dist_config kernel_config quant_config init_config optim_config lr_scheduler_config
    mtp_config batching_strategy batching_workers enable_activation_checkpointing sample_backend"""
_COMMON_KEYS = "model train_dataset micro_batch_size global_batch_size"
"""Keys that other trainers have too."""
_PROGRAM = re.compile(r"llamafactory[./]v1[./]|^llamafactory-cli (sft|dpo|rm)$")


def refuse_v1(sources: Sources, is_factory: bool) -> None:
    """Raises if these are v1's settings. `is_factory` says whether the classic format's rules would take them."""
    if sign := _sign(sources, is_factory):
        raise InputError(
            f"this is LLaMA-Factory's v1 format, as {sign} shows, and migrate reads only the classic one, with "
            "model_name_or_path, stage and finetuning_type"
        )


def _sign(sources: Sources, is_factory: bool) -> str | None:
    """What gives v1 away, if anything does."""
    args = sources.args
    if _PROGRAM.search(sources.program):
        return "its command"
    if is_factory and str(sources.variable("USE_V1")).lower() in ("1", "true", "y"):
        return "USE_V1"
    names_model = "model_name_or_path" in args.entries  # which v1 never does
    found = args.matching(_OWN_KEYS) if is_factory or not names_model else []
    if not (found or names_model):
        common = args.matching(_COMMON_KEYS)
        found = common if is_factory or "train_dataset" in common or {"model", "micro_batch_size"} <= {*common} else []
    return args.label(found[0]) if found else None
