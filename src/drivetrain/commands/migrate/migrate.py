"""Tells whose settings these are, and applies that trainer's rules."""

from collections.abc import Mapping
from pathlib import Path

from drivetrain.commands.migrate import llama_factory, megatron, transzero, trl
from drivetrain.commands.migrate.documents import checked_text
from drivetrain.commands.migrate.launches import count_devices, stem
from drivetrain.commands.migrate.report import finish
from drivetrain.commands.migrate.sources import Sources
from drivetrain.results import Migration


def migrate(
    files: list[Path],
    command: str | None,
    recipe: str | None,
    devices: int | None,
    variables: Mapping[str, str],
    launch: int,
) -> Migration:
    variables = {checked_text(name, "a variable"): checked_text(value, name) for name, value in variables.items()}
    sources = Sources(files, command, variables, launch)
    sheet, program = sources.sheet, stem(sources.program)
    if program.startswith("llamafactory") or sheet.matching(llama_factory.SIGNS):
        rules = llama_factory.migrate
    elif program.startswith("pretrain_gpt") or sheet.matching(megatron.SIGNS):
        rules = megatron.migrate
    elif sheet.matching(transzero.SIGNS):
        rules = transzero.migrate
    else:
        rules = trl.migrate
    launcher = sources.launcher or ("factory" if rules is llama_factory.migrate else "")
    sheet.devices = devices or count_devices(sheet, launcher, sources.call)
    return finish(sheet, rules(sources, recipe))
