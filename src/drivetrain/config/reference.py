"""The config reference and the help text, both written from the config classes."""

import json
import textwrap
from typing import Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from drivetrain.config.commands import RECIPES
from drivetrain.config.loading import keys
from drivetrain.config.sections import Section

_INTRODUCTION = """\
# Config reference

<!-- Written by `make docs` from src/drivetrain/config/sections.py. Edit that file. -->

```
drivetrain sft base.toml tuned.toml --optim.lr 1e-4 --data.train '["a.jsonl", "b.csv"]'
```

Config files are optional. Later files win, then flags. A flag's value is read as TOML, else as a string. Paths are
relative to the current folder. `train.steps` and `train.epochs` are alternatives, as are `optim.warmup_steps` and
`optim.warmup_ratio`: a later file or flag replaces the other, and giving both in one place is an error.
"""


def help_text(kind: type[Section]) -> str:
    lines = ["settings:"]
    for key, field in keys(kind):
        lines.append(f"  --{key}" + (f"  ({default})" if (default := _default(field)) else ""))
        lines += textwrap.wrap(_meaning(field), 100, initial_indent=" " * 6, subsequent_indent=" " * 6)
    return "\n".join(lines).replace("`", "")


def markdown() -> str:
    fields: dict[str, dict[str, FieldInfo]] = {}
    for recipe, kind in RECIPES.items():
        for key, field in keys(kind):
            fields.setdefault(key, {})[recipe] = field
    lines, section = [_INTRODUCTION.rstrip()], ""
    for key, by_recipe in fields.items():
        if not key.startswith(f"{section}."):
            section = key.partition(".")[0]
            only = f" ({', '.join(by_recipe)} only)" if len(by_recipe) < len(RECIPES) else ""
            lines += ["", f"## `{section}`{only}", "", "| Key | Default | Meaning |", "| --- | --- | --- |"]
        defaults = {recipe: _default(field) for recipe, field in by_recipe.items()}
        distinct = set(defaults.values())
        default = distinct.pop() if len(distinct) == 1 else ", ".join(f"{r}: {d}" for r, d in defaults.items())
        lines.append(f"| `{key}` | {default} | {_meanings(by_recipe)} |")
    return "\n".join(lines) + "\n"


def _meanings(by_recipe: dict[str, FieldInfo]) -> str:
    """The first recipe's, and then that of any recipe in which it differs."""
    first, *others = (_meaning(field) for field in by_recipe.values())
    return " ".join(
        [first, *(f"In `{r}`: {m}" for r, m in zip(list(by_recipe)[1:], others, strict=True) if m != first)]
    )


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
