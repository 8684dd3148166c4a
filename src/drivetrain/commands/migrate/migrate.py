"""Tells whose settings these are, and applies that trainer's rules."""

from pathlib import Path

from drivetrain.commands.migrate import llama_factory, megatron, transzero, trl
from drivetrain.commands.migrate.documents import checked_text
from drivetrain.commands.migrate.launches import count_devices, stem
from drivetrain.commands.migrate.llama_factory_v1 import refuse_v1
from drivetrain.commands.migrate.report import finish
from drivetrain.commands.migrate.sources import Sources
from drivetrain.results import Migration


def migrate(
    files: list[Path],
    command: str | None,
    recipe: str | None,
    devices: int | None,
    variables: dict[str, str],
    launch: int,
) -> Migration:
    """Reads the files and the command, and gives the config with its report."""
    variables = {checked_text(name, "a variable"): checked_text(value, name) for name, value in variables.items()}
    sources = Sources(files, command, variables, launch)
    args, program = sources.args, stem(sources.program)
    if program.startswith("llamafactory") or args.matching(llama_factory.MARKER_FLAGS):
        rules = llama_factory.migrate
    elif program.startswith("pretrain_gpt") or args.matching(megatron.MARKER_FLAGS):
        rules = megatron.migrate
    elif args.matching(transzero.MARKER_FLAGS):
        rules = transzero.migrate
    else:
        rules = trl.migrate
    if rules in (llama_factory.migrate, trl.migrate):
        refuse_v1(sources, is_factory=rules is llama_factory.migrate)
    launcher = sources.launcher or ("factory" if rules is llama_factory.migrate else "")
    args.devices = devices or count_devices(args, launcher, sources.call)
    return finish(args, rules(sources, recipe))
