"""Writes what `migrate` reads, and reads what it gives."""

import json
import tomllib
from pathlib import Path

from drivetrain.config.loading import load_config
from drivetrain.recipes.registry import RECIPES

TRL = "--model_name_or_path m --dataset_name d"


def saved(name, content):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(content if isinstance(content, str) else json.dumps(content), "utf-8")
    return name


def loaded(result):
    return load_config(RECIPES[result.recipe].config, tomllib.loads(result.toml))


def named(result, outcome):
    return {each.name for each in result.settings if each.outcome == outcome}
