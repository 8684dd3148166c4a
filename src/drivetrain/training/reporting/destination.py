"""Chooses the page that `report` writes, and where it goes."""

import os
from pathlib import Path

from drivetrain.errors import InputError
from drivetrain.training.reporting.comparison import write_comparison
from drivetrain.training.reporting.page import write_report, write_reports


def report(runs: list[str | os.PathLike[str]], name: str | os.PathLike[str] | None) -> Path:
    """Writes one run's page or the comparison of several, under `name` if given, and returns its path."""
    folders, output = list(map(_expanded, runs)), None if name is None else _expanded(name)
    if len(folders) > 1:
        return write_comparison(folders, _checked(output or Path("comparison.html")))
    if output is None or os.path.realpath(output) == os.path.realpath(folders[0] / "report.html"):
        return write_reports(folders[0])
    return write_report(folders[0], _checked(output))


def _expanded(name: str | os.PathLike[str]) -> Path:
    return Path(os.path.expanduser(name))  # noqa: PTH111 - pathlib's raises for an unknown user


def _checked(output: Path) -> Path:
    """Refuses a path at which the page would replace a run's own page, a log or a config."""
    if output.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--output {output} must be a file whose name ends in .html")
    if not os.path.isdir(output.parent):  # noqa: PTH112 - unlike Path.is_dir, it accepts names that are too long
        raise InputError(f"cannot write --output {output}: there is no folder {output.parent}")
    in_run = any((output.parent / name).exists() for name in ("config.json", "incidents.jsonl"))
    if in_run and output.name.lower() == "report.html":
        raise InputError(f"--output {output} would overwrite that run's own report; choose another name")
    return output
