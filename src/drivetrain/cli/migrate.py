"""A migration's config and report."""

import argparse
import io
import shlex
import sys
from collections import Counter
from pathlib import Path

from drivetrain import api
from drivetrain.commands.migrate.report import HEADINGS, listing
from drivetrain.console import log
from drivetrain.errors import InputError


def migrate(arguments: argparse.Namespace) -> None:
    """Runs the command. Without `--output`, standard output is the config, whose comments hold the report."""
    if wrong := [pair for pair in arguments.set if "=" not in pair]:
        raise InputError(f"--set takes NAME=VALUE, not {wrong[0]!r:.80}")
    words = arguments.pasted
    command = shlex.join(words) if words[1:] else next(iter(words), None)
    variables = dict(pair.split("=", 1) for pair in arguments.set)
    choices = {key: getattr(arguments, key) for key in ("recipe", "devices", "launch")}
    result = api.migrate(*arguments.files, command=command, variables=variables, **choices)
    if arguments.output is None:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(encoding="utf-8")
        print(result.toml, end="", flush=True)
    else:
        _write(Path(arguments.output), result.toml, arguments)
        print("\n".join(listing(result.settings)), flush=True)

    counts = Counter(setting.outcome for setting in result.settings)
    log.info(", ".join(f"{counts[key]} {HEADINGS[key].lower()}" for key in reversed(HEADINGS) if counts[key]))
    if names := [setting.name for setting in result.settings if setting.outcome == "unsupported"]:
        log.warning(f"unsupported: {', '.join(names):.1000}")
    for item in result.actions:
        log.warning(item)
    if arguments.output is not None:
        path = f"./{arguments.output}" if arguments.output.startswith("-") else arguments.output
        log.info(f"{'then' if result.actions else 'next'}: {shlex.join(['drivetrain', result.recipe, path])}")


def _write(path: Path, text: str, arguments: argparse.Namespace) -> None:
    """Writes the config, but never over an input, and over another file only with `--overwrite`."""
    try:
        path = path.expanduser()
        if path.exists() and any(path.samefile(Path(file).expanduser()) for file in arguments.files):
            raise InputError(f"--output {path} would overwrite the input")
        with path.open("w" if arguments.overwrite else "x", encoding="utf-8") as file:
            file.write(text)
    except FileExistsError:
        raise InputError(f"{path} exists; choose another --output, or add --overwrite") from None
    except (OSError, RuntimeError) as error:
        raise InputError(f"cannot write --output {path}: {getattr(error, 'strerror', error)}") from None
