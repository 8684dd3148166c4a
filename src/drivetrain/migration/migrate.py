"""Tells whose settings these are, and applies that trainer's rules."""

from collections.abc import Mapping
from pathlib import Path

from drivetrain.migration import factory, megatron, transzero, trl
from drivetrain.migration.documents import checked_text
from drivetrain.migration.launches import stem
from drivetrain.migration.report import finish
from drivetrain.migration.sources import Sources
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
    if program.startswith("llamafactory") or sheet.matching(factory.SIGNS):
        rules = factory.migrate
    elif program.startswith("pretrain_gpt") or sheet.matching(megatron.SIGNS):
        rules = megatron.migrate
    elif sheet.matching(transzero.SIGNS):
        rules = transzero.migrate
    else:
        rules = trl.migrate
    sheet.devices = devices or sources.count_devices("factory" if rules is factory.migrate else "")
    return finish(sheet, rules(sources, recipe))
