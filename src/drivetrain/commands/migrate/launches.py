"""A command line's launcher, program and flags."""

import re
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import Any

from drivetrain.commands.migrate.documents import is_document
from drivetrain.commands.migrate.setting_map import LAUNCH, SettingMap
from drivetrain.commands.migrate.shell.reader import Call
from drivetrain.commands.migrate.unknown import is_unknown, is_wholly_unknown, spelled

_LAUNCHERS = {
    "torchrun": "torchrun", "torch.distributed.run": "torchrun", "torch.distributed.launch": "torchrun",
    "accelerate": "accelerate", "accelerate.commands.launch": "accelerate", "deepspeed": "deepspeed",
    "srun": "mpi", "mpirun": "mpi", "mpiexec": "mpi",
}  # fmt: skip
_FACTORY = ("llamafactory-cli", "lmf", "llamafactory.cli")
_FACTORY_TRAINS = ("train", "sft", "dpo", "rm")  # all but the first are those of its v1
_TRL_OTHERS = ("env", "chat", "vllm-serve", "skills")
_TRAINING_FLAGS = {
    "lr", "train_iters", "train_samples", "learning_rate", "per_device_train_batch_size", "num_train_epochs",
    "max_steps", "do_train", "llm_path", "self_play_languages",
}  # fmt: skip
_TRAINING_NAMES = re.compile(
    "train|sft|dpo|grpo|gspo|rloo|run_clm|(?<![a-z])(kto|orpo|cpo|ppo|gkd|distillation)|^reward(_modeling)?$"
)
_LISTS = re.compile(r".*(data_path|languages|modules|funcs|rampup_batch_size)")
_FLAG = re.compile(r"--?[A-Za-z][\w.-]*(=.*)?", re.DOTALL)


def name_of(flag: str) -> str:
    """A flag's name, with underscores for dashes."""
    return flag.partition("=")[0].lstrip("-").replace("-", "_")


def split(words: list[str]) -> tuple[list[str], str, list[str]]:
    """Divides a command into the launcher's words, the program and its own words."""
    if words[0].startswith("--"):
        return [], "", words
    for at, word in enumerate(words):
        name = word.rpartition("/")[2]
        if name in ("trl", *_FACTORY) and words[at + 1 :]:
            return words[:at], f"{'trl' if name == 'trl' else _FACTORY[0]} {words[at + 1]}", words[at + 2 :]
        is_module = at and words[at - 1] in ("-m", "--module") and word not in _LAUNCHERS
        if (word.endswith(".py") and not word.startswith("-")) or is_module:
            return words[:at], word, words[at + 1 :]
        if name_of(word) in _TRAINING_FLAGS and word.startswith("--"):
            break
    bare = [n for n in range(1, at + 1) if not (words[n].startswith("-") or _takes_value(words[n - 1]))]
    at = next((n for n in bare if is_unknown(words[n]) or "/" in words[n]), 0)
    return words[:at], words[at], words[at + 1 :]


def is_training(words: list[str]) -> bool:
    """Whether a command looks like a training run."""
    before, program, own = split(words)
    if not program or program.startswith(("trl ", _FACTORY[0])):
        tool, _, action = program.partition(" ")
        return action in _FACTORY_TRAINS if tool == _FACTORY[0] else action not in _TRL_OTHERS
    given = {name_of(flag): value for flag, value in flags(own)}
    if given.get("mode", given.get("m")) in ("test", "valid", "valid++", "air", "simulate"):
        return False
    if given.keys() & _TRAINING_FLAGS:
        return True
    has_model = "model_name_or_path" in given or is_document(str(given.get("config"))) or is_document("".join(own[:1]))
    is_launched = bool(launcher_of(before)) or bool(_TRAINING_NAMES.search(stem(program)))
    return bool(before) and ((has_model and is_launched) or stem(program).startswith("pretrain_"))


def stem(program: str) -> str:
    """A program's name in lower case, without its folder and ending."""
    return PurePosixPath(spelled(program)).name.removesuffix(".py").lower()


def launcher_of(words: list[str]) -> str:
    """The innermost launcher among these words, if any."""
    return next((_LAUNCHERS[name] for word in reversed(words) if (name := word.rpartition("/")[2]) in _LAUNCHERS), "")


def flags(words: list[str]) -> Iterator[tuple[str, Any]]:
    """Each flag with its value, its list of values or True. Any other word comes under the empty name."""
    groups: list[list[str]] = [[""]]
    for word in words:
        flag, *values = groups[-1]
        if _FLAG.fullmatch(word):
            groups.append(word.split("=", 1))
        elif word.startswith("--") or not flag or (values and _stands_alone(word, name_of(flag))):
            groups.append(["", word])
        else:
            groups[-1].append(word)
    for flag, *values in groups[1:]:
        yield flag, values if values[1:] else values[0] if values else True


def add_launcher(args: SettingMap, words: list[str]) -> None:
    """Adds the launcher's flags to the settings."""
    for at, word in enumerate(words):
        if _FLAG.fullmatch(word) and word != "-m":
            flag, equals, value = word.partition("=")
            after = words[at + 1] if words[at + 1 :] else "-"
            is_switch = not equals and (after.startswith(("-", "python")) or after in _LAUNCHERS)
            args.add(LAUNCH + name_of(flag), flag, value if equals else is_switch or after)


def count_devices(args: SettingMap, launcher: str, call: Call | None) -> int | None:
    """The number of devices over all machines, or None where the launcher would take whatever a machine has."""

    def number(*names: str, otherwise: int | None) -> int | None:
        for name in names:
            value = (call and call.value(name)) if name.isupper() else args.raw(LAUNCH + name)
            if re.fullmatch("[1-9][0-9]{0,5}", str(value)):
                used.append(f"env:{name}" if name.isupper() else LAUNCH + name)
                return int(str(value))
            if value is not None:
                return visible if value in ("gpu", "auto") else None
        return otherwise

    used: list[str] = []
    listed = str(call and call.value("CUDA_VISIBLE_DEVICES"))
    visible = listed.count(",") + 1 if re.fullmatch(r"[0-9]+(,[0-9]+)*", listed) else None
    nodes: int | None = 1
    if args.has(LAUNCH + "num_processes"):
        each = number("num_processes", otherwise=None)
    elif launcher == "torchrun" or args.has(LAUNCH + "nproc_per_node"):
        each, nodes = number("nproc_per_node", otherwise=1), number("nnodes", otherwise=1)
    elif launcher == "deepspeed" and re.fullmatch(r"([^:@]+:[0-9,]+@?)+", chosen := str(args.raw(LAUNCH + "include"))):
        each, used = chosen.count(":") + chosen.count(","), [LAUNCH + "include"]
    elif launcher == "deepspeed":
        each = number("num_gpus", otherwise=visible)
        nodes = number("num_nodes", otherwise=None if args.has(LAUNCH + "hostfile") else 1)
    elif launcher == "mpi" or (not launcher and int(number("SLURM_NTASKS", otherwise=1) or 1) > 1):
        each = number("ntasks", "np", "n", "SLURM_NTASKS", otherwise=None)
    elif launcher == "factory":
        each, nodes = number("NPROC_PER_NODE", otherwise=visible), number("NNODES", otherwise=1)
    else:
        each = visible
    if not (each and nodes):
        return None
    args.carried("the number of devices", *used)
    if max(nodes, number("num_machines", "SLURM_NNODES", otherwise=1) or 1) > 1:
        args.actions.append("The run spans several machines, so start it with torchrun or on Ray.")
    return each * nodes


def _takes_value(word: str) -> bool:
    return word.startswith("--") and "=" not in word


def _stands_alone(word: str, name: str) -> bool:
    """Whether a word is no further value of the flag before it.

    After a flag's value, `$EXTRA` is further flags, and `key=value` is one of LLaMA-Factory's overrides.
    """
    return (is_wholly_unknown(word) and not _LISTS.fullmatch(name)) or bool(re.match(r"[a-z_]+=", word))
