"""TRL's trainers that sample their own replies: GRPO, RLOO, online DPO and on-policy distillation."""

from drivetrain.commands.migrate import trainer
from drivetrain.commands.migrate.deepspeed import rounded
from drivetrain.commands.migrate.setting_map import SettingMap
from drivetrain.commands.migrate.trl_settings import NO_LIMIT

_NORMALIZERS = {
    "grpo": "sequence", "dapo": "token", "bnpo": "token", "dr_grpo": "constant", "cispo": "token",
    "sapo": "sequence", "vespo": "token", "luspo": "constant",
}  # fmt: skip
"""For each `loss_type` its normalizer. Those of the second line have no counterpart, and get the nearest."""
_SCALES = {"group": "group", "true": "group", "batch": "batch", "none": "none", "false": "none", "no": "none"}
_SHIPPED_REWARDS = ("accuracy_reward", "reasoning_accuracy_reward", "think_format_reward")


def grpo(args: SettingMap) -> None:
    """The rules for GRPO. Its `loss_type` is less than our preset of that name, so each switch is set on its own."""
    kind = args.get("loss_type", str)
    args.put("preference.loss", kind if kind in ("dr_grpo", "cispo") else "grpo", "loss_type")
    note = "over the step's tokens, not each microbatch's" if kind == "bnpo" else ""
    args.put("preference.normalizer", _NORMALIZERS.get(kind, "token"), "loss_type", note=note)
    if kind not in ("grpo", "dapo", "bnpo", "dr_grpo", "cispo"):
        args.refuse("this loss has no counterpart; GRPO's clipped loss is used", "loss_type")
    if kind == "cispo":
        _cispo_cap(args)
    else:
        _clipping(args)
    why_not = "the ratio is taken for each token or each sequence; token is used"
    args.choose("importance_sampling_level", "preference.ratio", ("token", "sequence"), why_not)
    scale = "true" if args.raw("scale_rewards") is True else args.get("scale_rewards", str).lower()
    if scale not in _SCALES:
        raise args.wrong("scale_rewards", "group, batch or none")
    args.put("preference.scale_rewards", _SCALES[scale], "scale_rewards")
    _groups(args)
    _tools(args)
    _rewards(args)


def rloo(args: SettingMap) -> None:
    """The rules for RLOO."""
    args.hardcode("preference.loss", "rloo", "the loss of RLOOTrainer")
    _clipping(args)
    name = "normalize_advantages"
    args.put("preference.scale_rewards", "batch" if args.get(name, bool) else "none", name)
    if args.get(name, bool):
        args.refuse('scale_rewards = "batch" is used, which is close to it, but not the same', name)
    _groups(args)
    _rewards(args)


def online_dpo(args: SettingMap) -> None:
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
    _sampling(args)
    _rewards(args)


def distillation(args: SettingMap) -> None:
    """The rules for DistillationTrainer."""
    _teacher(args)
    args.copy({"shuffle_dataset": ("data.shuffle", bool)})
    _lengths(args)
    _sampling(args)
    _tools(args)


def gkd(args: SettingMap) -> None:
    """The rules for GKD, which is our loss with `lmbda`, `beta` and `temperature` all at 1."""
    _teacher(args)
    args.copy({"max_new_tokens": ("sampling.max_new_tokens", int), "temperature": ("sampling.temperature", float)})
    if args.get("temperature", float) != 1:
        args.refuse(
            "it is sampling.temperature, at which the divergence is taken too; GKD takes it at 1", "temperature"
        )
    if args.get("lmbda", float) == 1:
        args.carried("the student samples every reply", "lmbda")
        args.mark_known("seq_kd")
    else:
        why = "the student samples every reply, as with lmbda 1; sft with distill.teacher trains on the data's replies"
        args.refuse(why, "lmbda", *(["seq_kd"] if args.get("seq_kd", bool) else []))
    args.skip("only the sampled reply is trained on", "assistant_only_loss", "completion_only_loss")
    args.skip("each epoch has its own seeded order", "shuffle_dataset")


def _teacher(args: SettingMap) -> None:
    """The rules for the teacher, and for the divergence from it."""
    args.hardcode("preference.loss", "distill", "the reverse KL divergence from the teacher")
    args.hardcode("sampling.samples", 1, "TRL samples one reply to a prompt")
    name = "teacher_model_name_or_path"
    if isinstance(args.raw(name), dict) or str(args.raw(name)).startswith("{"):
        args.refuse("a run has one teacher for all rows", name)
    else:
        args.copy({name: ("distill.teacher", str)})
    if "distill.teacher" not in args.config:
        args.to_fill.setdefault("distill.teacher", "the teacher")
    if args.get("beta", float) == 1:
        args.carried("preference.loss", "beta")
    else:
        args.refuse("the divergence is the reverse KL, as with beta 1", "beta")


def _clipping(args: SettingMap) -> None:
    args.copy({"epsilon": ("preference.clip", float), "epsilon_high": ("preference.clip_high", float)})


def _cispo_cap(args: SettingMap) -> None:
    """The rules for CISPO's cap on the ratio, which is `epsilon_high` there and `1 + clip_high` here."""
    args.skip("cispo has no lower bound", "epsilon")
    cap = args.get("epsilon_high", float)
    if cap is not None and cap <= 1:
        args.refuse("cispo's cap on the ratio must be above 1; it is 5", "epsilon_high")
    else:
        args.put("preference.clip_high", cap and rounded(cap - 1), "epsilon_high", note="the cap less 1")


def _groups(args: SettingMap) -> None:
    """The rules that GRPO and RLOO share. TRL's batch counts replies, and ours prompts."""
    replies, samples = trainer.batch_size(args), args.count("num_generations")
    if replies % samples:
        args.actions.append(f"Contradiction: a step's {replies} replies are not whole groups of {samples}.")
    note = f"{trainer.formula(args)} / {samples} replies a prompt"
    args.put("train.batch_size", max(replies // samples, 1), *trainer.BATCH, "num_generations", note=note)
    for name, same in (("generation_batch_size", replies), ("steps_per_generation", args.count(trainer.BATCH[1]))):
        if args.count(name) not in (None, same):
            args.refuse("a round samples just what one step trains on", name)
    args.copy({
        "beta": ("preference.beta", float), "mask_truncated_completions": ("preference.mask_truncated", bool),
        "num_generations": ("sampling.samples", int), "num_iterations": ("online.updates", int),
        "shuffle_dataset": ("data.shuffle", bool),
    })  # fmt: skip
    _lengths(args)
    _sampling(args)


def _lengths(args: SettingMap) -> None:
    """The rules for trainers that limit the reply, and not the whole example."""
    args.copy({"max_completion_length": ("sampling.max_new_tokens", int)})
    if prompt := args.count("max_prompt_length"):
        length = prompt + args.count("max_completion_length")
        args.put("data.max_length", length, "max_prompt_length", note="with the reply; a prompt is never cut")
    else:
        args.hardcode("data.max_length", NO_LIMIT, "only the model's context limits a prompt")


def _sampling(args: SettingMap) -> None:
    args.copy({"temperature": ("sampling.temperature", float), "top_p": ("sampling.top_p", float)})
    args.put("sampling.top_k", max(args.get("top_k", int), 0), "top_k")


def _tools(args: SettingMap) -> None:
    """The rules for tools and environments. They are Python arguments there, unless a script takes their paths."""
    tools, factory = args.items("tools", str), args.get("environment_factory", str)
    args.put("online.tools", _importable(args, "online.tools", tools) or None, "tools")
    found = _importable(args, "online.environment", [factory] if factory else [])
    args.put("online.environment", next(iter(found), None), "environment_factory")
    name = "max_tool_calling_iterations"
    if (iterations := args.get(name, int)) is not None and iterations < 0:
        raise args.wrong(name, "a whole number from 0")
    args.put("online.max_turns", None if iterations is None else iterations + 1, name, note="one more, for the answer")
    if args.has(name) and not args.has("tools", "environment_factory"):
        args.to_fill["online.tools"] = (
            "the trainer's `tools`, each as file.py:name. Its `environment_factory` is online.environment. Without "
            "either, remove online.max_turns"
        )


def _importable(args: SettingMap, key: str, names: list[str]) -> list[str]:
    """Dotted paths as `module:name`. A bare name stays, and goes on the to-do list."""
    paths = [name if ":" in name else ":".join(name.rsplit(".", 1)) for name in names]
    if bare := [path for path in paths if ":" not in path]:
        args.actions.append(f"In {key}, write {', '.join(bare)} as file.py:name.")
    return paths


def _rewards(args: SettingMap) -> None:
    """The rules for reward functions and models."""
    model, names = args.get("reward_model_name_or_path", str), args.items("reward_funcs", str)
    paths = [f"trl.rewards.{name}" if name in _SHIPPED_REWARDS else name for name in names]
    functions = _importable(args, "reward.function", paths)
    if any(name in _SHIPPED_REWARDS for name in names):
        args.actions.append("TRL's own reward functions need TRL. The shipped exact_answer does not.")
    if not (model or functions or args.has("environment_factory")):
        args.to_fill["reward.function"] = "your rewards, as file.py:name"
    weights = args.items("reward_weights", float) or [1.0] * (len(names) + bool(model))
    of_model, weights = (weights[:1], weights[1:]) if model else ([], weights)  # TRL lists the model first
    if penalty := args.get("missing_eos_penalty", float):
        functions, weights = [*functions, "no_stop_penalty"], [*weights, penalty]
    args.put("reward.function", functions or None, "reward_funcs", "missing_eos_penalty")
    args.put("reward.model", model, "reward_model_name_or_path")
    if args.has("reward_weights") or penalty:
        args.put("reward.weights", weights + of_model, "reward_weights", "missing_eos_penalty")
