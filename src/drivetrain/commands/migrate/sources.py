"""Brings the settings of a script, a command line and the files that they name into one `SettingMap`."""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from drivetrain.commands.migrate import launches
from drivetrain.commands.migrate.documents import MAX_TEXT, Document, checked_text, is_document, leaves, parse_document
from drivetrain.commands.migrate.setting_map import DEEPSPEED, LAUNCH, SettingMap
from drivetrain.commands.migrate.shell.paths import find
from drivetrain.commands.migrate.shell.reader import Call, Reader
from drivetrain.commands.migrate.unknown import causes, is_unknown, spelled
from drivetrain.config.text import read_text
from drivetrain.errors import InputError

_MARKER_KEYS = {
    "deepspeed": {"zero_optimization", "train_batch_size", "train_micro_batch_size_per_gpu", "gradient_clipping"},
    "accelerate": {"distributed_type", "compute_environment"},
}
_PICKLE = "is a pickle, and loading it could run code; save the arguments with to_json_string()"
_PYTHON = "is Python, which is not read; give the command that starts it, or its arguments as YAML or JSON"
_TOML = "is TOML; migrate reads shell scripts, YAML and JSON"
_NOT_READ = {".bin": _PICKLE, ".pt": _PICKLE, ".pkl": _PICKLE, ".py": _PYTHON, ".ipynb": _PYTHON, ".toml": _TOML}
_FOR_LAUNCHER = (
    "accelerate_config num_processes num_machines nproc_per_node nnodes node_rank master_* rdzv_* main_process_*"
)


class Sources:
    """Everything that `migrate` was given, with its settings gathered in `args`."""

    def __init__(self, files: list[Path], command: str | None, variables: Mapping[str, str], launch: int) -> None:
        self.args, self.launcher, self.program = SettingMap(), "", ""
        self.documents: dict[str, list[Document]] = {"arguments": [], "deepspeed": [], "accelerate": [], "datasets": []}
        self._folders = [folder for file in files for folder in (file.parent, *list(file.absolute().parents)[1:4])]
        reader = Reader(variables, launches.is_training)
        for file in files:
            if why := _NOT_READ.get(file.suffix.lower()):
                raise InputError(f"{file} {why}")
            name, text = checked_text(str(file), "a file's name"), read_text(file, limit=MAX_TEXT)
            if is_document(name):
                document = parse_document(text, name)
                self.documents[_kind_of(document)].append(document)
            else:
                reader.read(text, name)
        if command is not None:
            reader.read(checked_text(command, "the command").replace("\r\n", "\n").lstrip("\ufeff"), "command")
        has_script = command is not None or not all(is_document(str(file)) for file in files)
        self.call = self._chosen(reader, launch) if has_script or launch > 1 else None
        self._add_arguments()
        self._add_accelerate()
        self._add_deepspeed()

    def variable(self, name: str) -> str | None:
        """A variable's value at the training command, if it is known."""
        value = self.call.value(name) if self.call else None
        return None if is_unknown(value) else value

    def find(self, name: str) -> tuple[str, str] | None:
        """The path and text of a named file.

        It is looked for where the script runs, and then beside and above the files that were given.
        """
        return find(name, self.variable("PWD"), self.call.files if self.call else {}, self._folders)

    def _chosen(self, reader: Reader, launch: int) -> Call:
        """The training command to migrate. What reading the scripts had to assume goes on the to-do list."""
        actions, calls = self.args.actions, list[Call]()
        for call in reader.calls:
            if not (calls and call.words[0].startswith("--")):
                calls.append(call)
                continue
            if not (call.place.startswith("command:") or calls[-1].words[0].startswith("--")):
                actions.append(f"{call.place} has flags that the shell would not pass on. They were read all the same.")
            calls[-1] = replace(calls[-1], words=calls[-1].words + call.words)
        if not calls:
            problem = "found no command that trains with Megatron, transformers, TRL, LLaMA-Factory or Trans-Zero."
            raise InputError(" ".join([problem, *reader.notes])[:1000])
        if launch > len(calls):
            raise InputError(f"launch is {launch}, but the last training command is number {len(calls)}")
        if calls[1:]:
            places = ", ".join(f"{number} at {call.place}" for number, call in enumerate(calls[:10], 1))
            actions.append(f"This is training command {launch} of {len(calls)} ({places}). --launch N takes another.")
        actions += map(spelled, reader.notes)
        if reader.assumed:
            actions.append(f"Taken as unset: {', '.join(reader.assumed)}. --set NAME=VALUE gives a value.")
        call = calls[launch - 1]
        if lost := [name for name, value in reader.given.items() if not name.isdigit() and call.value(name) != value]:
            actions.append(f"The script sets {', '.join(lost)} itself, and its own value was taken over yours.")
        if (folder := call.value("PWD")) not in (".", None):
            actions.append(f"The script changes to the folder {spelled(str(folder))}, so relative paths start there.")
        return call

    def _add_arguments(self) -> None:
        """Adds the environment, the launcher's flags, any files of arguments and then the program's own flags."""
        args, call = self.args, self.call
        before, self.program, own = launches.split(call.words) if call else ([], "", [])
        self.launcher, given = launches.launcher_of(before), list(launches.flags(own))
        args.spelled = "--{}".format if any(flag for flag, _ in given) else str
        for name in call.exported if call else ():
            args.add(f"env:{name}", f"${name}", "")
        for name in ("NPROC_PER_NODE", "NNODES", "WANDB_PROJECT"):
            if f"env:{name}" in args.entries and (value := self.variable(name)):
                args.entries[f"env:{name}"].value = value
        launches.add_launcher(args, before)

        stand_ins = self.documents["arguments"]
        names = [value for flag, value in given if flag in ("", "--config") and _names_document(value)]
        named = {name: self._named(name, bool(stand_ins)) for name in names}
        for document in stand_ins or filter(None, named.values()):
            for key, value in document.items():
                args.add(launches.name_of(key), key, value)
        for number, (flag, value) in enumerate(given):
            if value in names and flag in ("", "--config"):
                args.add(f"file:{number}", flag or "config", value)
                self._account_for(f"file:{number}", bool(stand_ins or named[value]))
            elif flag:
                args.add(launches.name_of(flag), flag, value)
            elif pair := re.fullmatch(r"([a-z_0-9]+)=(.*)", value, re.DOTALL):
                args.add(pair[1], pair[1], pair[2])
            else:
                args.add(f"word:{number}", "argument", value)
        for name in args.matching(_FOR_LAUNCHER):
            args.rename(name, LAUNCH + name)

    def _add_accelerate(self) -> None:
        """Adds Accelerate's config. Its keys are named like the flags of `accelerate launch`, which win."""
        self.args.rename(LAUNCH + "accelerate_config", LAUNCH + "config_file")
        name = self.args.raw(LAUNCH + "config_file")
        if shipped := re.fullmatch(r"(?:deepspeed_)?zero([123])|(fsdp)[12]|multi_gpu", str(name)):
            kind = {"zero_stage": shipped[1]} if shipped[1] else {"use_fsdp": True} if shipped[2] else {}
            self.documents["accelerate"].insert(0, kind | {"num_processes": 8, "mixed_precision": "bf16"})
        elif isinstance(name, dict) or str(name).startswith("{"):  # TrainingArguments has a setting of that name
            self.args.rename(LAUNCH + "config_file", "accelerator_config")
        for key, value in leaves(self._only("accelerate", LAUNCH + "config_file")):
            self.args.add(f"file:{key}", f"accelerate {key}", value)
            self.args.rename(f"file:{key}", LAUNCH + key.rpartition(".")[2])

    def _add_deepspeed(self) -> None:
        """Adds DeepSpeed's config."""
        names = ["deepspeed_config", LAUNCH + "deepspeed_config_file", "deepspeed"]
        name = next((name for name in names if self.args.has(name)), names[-1])
        for key, value in leaves(self._only("deepspeed", name)):
            self.args.add(DEEPSPEED + key, self.args.label(DEEPSPEED + key), value)

    def _only(self, kind: str, name: str) -> Document:
        """The one config of a kind. A file that was given takes the place of the one that the setting names."""
        value = self.args.raw(name)
        if self.documents[kind][1:]:
            raise InputError(f"give one {kind} config, not {len(self.documents[kind])}")
        if self.documents[kind]:
            document: Document | None = self.documents[kind][0]
        elif isinstance(value, dict) or str(value).startswith("{"):
            document = self.args.table(name)
        else:
            document = self._named(value, False) if isinstance(value, str) and value else None
        if document or (isinstance(value, str) and value):
            self._account_for(name, bool(document))
        return document or {}

    def _account_for(self, name: str, is_read: bool) -> None:
        """Gives its outcome to a setting that names a file."""
        if is_read:
            self.args.carried("the file's settings are listed on their own", name)
        else:
            self.args.unread("the file's settings are missing", name)

    def _named(self, name: str, has_stand_in: bool) -> Document | None:
        """The settings in a file that the command names, or None if it cannot be read."""
        found = self.find(name)
        if found and not is_unknown(found[1]):
            return parse_document(found[1], found[0])
        if not has_stand_in:
            self.args.lacks_file = True
            why = f"is written with {', '.join(causes(found[1]))}, which is not known" if found else "was not found"
            self.args.actions.append(f"{spelled(name)} {why}, so its settings are missing. Give it as another FILE.")
        return None


def _names_document(value: Any) -> bool:
    return isinstance(value, str) and is_document(value) and "=" not in value


def _kind_of(document: Document) -> str:
    """Whose settings a file holds, by its keys."""
    places = {"file_name", "hf_hub_url", "script_url", "ms_hub_url"}
    if all(isinstance(each, dict) and each.keys() & places for each in document.values()):
        return "datasets"
    if document.keys() & {"output_dir", "learning_rate", "model_name_or_path"}:
        return "arguments"
    if any(isinstance(document.get(key), dict) for key in ("optimizer", "scheduler", "bf16", "fp16")):
        return "deepspeed"
    return next((kind for kind, marks in _MARKER_KEYS.items() if document.keys() & marks), "arguments")
