"""The config reference and the help text, both written from the config classes."""

import json
import textwrap
from collections.abc import Callable, Collection
from typing import Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from drivetrain.config.base import ConfigSection
from drivetrain.config.loading import keys
from drivetrain.recipes.registry import RECIPES

_INTRODUCTION = """\
# Config reference

<!-- Written by `make docs` from the classes in src/drivetrain/config/ and each recipe's config.py. Edit those. -->

```
drivetrain sft base.toml tuned.toml --optim.lr 1e-4 --data.train '["a.jsonl", "b.csv"]'
```

Config files are optional. Later files win, then flags. A flag's value is read as TOML, else as a string. Paths are
relative to the current folder. `train.steps` and `train.epochs` are alternatives, as are `optim.warmup_steps` and
`optim.warmup_ratio`: a later file or flag replaces the other, and giving both in one place is an error. In `selfplay`,
`selfplay.rounds` is a third alternative to the first two, as `train.samples` is in `pretrain`.
"""


def help_text(kind: type[ConfigSection], chosen: Collection[str] | None = None) -> str:
    """The settings for `--help`: the chosen keys in that order, or all of them."""
    fields, lines = dict(keys(kind)), ["settings:" if chosen is None else "main settings (--help-all lists all):"]
    for key in fields if chosen is None else chosen:
        default = _default(fields[key])
        lines.append(f"  --{key}  ({default})" if default else f"  --{key}")
        lines += textwrap.wrap(_meaning(fields[key]), 100, initial_indent=" " * 6, subsequent_indent=" " * 6)
    return "\n".join(lines).replace("`", "")


def markdown() -> str:
    """The config reference."""
    kinds = {name: recipe.config for name, recipe in RECIPES.items()}
    sections: dict[str, dict[str, dict[str, FieldInfo]]] = {}  # by section, key and recipe
    for recipe, kind in kinds.items():
        for key, field in keys(kind):
            sections.setdefault(key.partition(".")[0], {}).setdefault(key, {})[recipe] = field
    lines = [_INTRODUCTION.rstrip()]
    for section, fields in sections.items():
        users = [recipe for recipe, kind in kinds.items() if section in kind.model_fields]
        only = f" ({', '.join(users)} only)" if len(users) < len(RECIPES) else ""
        lines += ["", f"## `{section}`{only}", "", "| Key | Default | Meaning |", "| --- | --- | --- |"]
        for key, by_recipe in fields.items():
            only = f" Only in {', '.join(f'`{each}`' for each in by_recipe)}." * (len(by_recipe) < len(users))
            default = _by_recipe(_default, by_recipe, "; {}: {}")
            meaning = _by_recipe(_meaning, by_recipe, " In {}: {}")
            lines.append(f"| `{key}` | {default} | {meaning}{only} |")
    return "\n".join(lines) + "\n"


def _by_recipe(describe: Callable[[FieldInfo], str], fields: dict[str, FieldInfo], form: str) -> str:
    """The first recipe's, and then that of any recipes in which it differs."""
    found: dict[str, list[str]] = {}
    for recipe, field in fields.items():
        found.setdefault(describe(field), []).append(f"`{recipe}`")
    first, *others = found
    return first + "".join(form.format(", ".join(found[text]), text) for text in others)


def _default(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    return "" if field.default in (None, (), {}) else f"`{json.dumps(field.default)}`"


def _meaning(field: FieldInfo) -> str:
    text = " ".join((field.description or "").split())
    literals = [kind for kind in (field.annotation, *get_args(field.annotation)) if get_origin(kind) is Literal]
    if literals and len(choices := get_args(literals[0])) > 1:
        text += f" Choices: {', '.join(f'`{choice}`' for choice in choices)}."
    return text


if __name__ == "__main__":
    print(markdown(), end="")
