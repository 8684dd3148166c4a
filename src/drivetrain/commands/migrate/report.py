"""Checks the config, and writes it with its report as comments."""

import re
import textwrap
from collections.abc import Iterator
from typing import Any

import tomlkit

from drivetrain.commands.migrate.setting_map import SettingMap
from drivetrain.commands.migrate.unknown import causes, spelled
from drivetrain.config.loading import keys, load_config
from drivetrain.console import printable
from drivetrain.errors import InputError, blame
from drivetrain.recipes.registry import RECIPES
from drivetrain.results import Migration, Outcome, Setting

HEADINGS: dict[Outcome, str] = {
    "unread": "Could not be read",
    "unsupported": "Unsupported",
    "unneeded": "Not needed here",
    "carried": "Carried over",
}
_REQUIRED = {"model.source": "the model", "data.train": "the training data"}
_NAMES = ("reward.function", "reward.model", "distill.teacher", "online.tools", "online.environment")
_STAND_INS = {"model.source": "model.shape.hidden_size", "data.train": "data.blend"}
_SPELLED_OUT = re.compile("[\n\u2028\u2029]")


def finish(args: SettingMap, origin: str) -> Migration:
    """The result, with its to-do list. `origin` names the other trainer."""
    for key, what in _REQUIRED.items():
        if not (args.config.keys() | args.to_fill.keys()) & {key, _STAND_INS[key]}:
            args.to_fill[key] = what
    listed = list(args.settings())
    actions = [f"Fill in {key}: {what}." for key, what in args.to_fill.items()]
    unread = [value for setting, value in listed if setting.outcome == "unread"]
    actions += [*_unknowns(unread), *args.actions, *_faults(args)]
    actions = [_line(spelled(item)) for item in dict.fromkeys(actions)]
    settings = [setting for setting, _ in listed]

    head = [f"For `drivetrain {args.recipe}`, migrated from {origin}."]
    if actions:
        head += ["", "To do", *(line for item in actions for line in _wrapped(item))]
    text = "\n".join([_comment(head), *_tables(args), _comment(listing(settings))])
    return Migration(args.recipe, text, settings, actions)


def listing(settings: list[Setting]) -> list[str]:
    """The report's lines. Under each heading, settings with the same note share it."""
    lines: list[str] = []
    for outcome, heading in HEADINGS.items():
        groups: dict[str, list[str]] = {}
        for setting in settings:
            if setting.outcome == outcome:
                value = "" if setting.value == "true" and setting.name.startswith("-") else setting.value
                named = f"{setting.name} {textwrap.shorten(value, 300, break_on_hyphens=False) or value[:300]}".strip()
                groups.setdefault(setting.note, []).append(named if setting.given else f"{named} (by default)")
        lines += ["", heading] if groups else []
        for note, names in groups.items():
            sign = " -> " if outcome == "carried" else ": "
            lines += _wrapped(_line(", ".join(names) + (sign + note if note else "")))
    return lines[1:]


def _unknowns(values: list[Any]) -> Iterator[str]:
    """A to-do for each reason that these values could not be read."""
    by_cause: dict[str, list[str]] = {}
    texts = [item for value in values for item in (value if isinstance(value, list) else [value])]
    for name, why in causes("".join(text for text in texts if isinstance(text, str))).items():
        by_cause.setdefault(why, []).append(name)
    for why, names in by_cause.items():
        can_be_given = all(re.fullmatch(r"\$\w+", name) for name in names)
        advice = f" Give --set {names[0][1:]}=VALUE{', and so on' if names[1:] else ''}." if can_be_given else ""
        yield f"{', '.join(names)}: {why}.{advice}"


def _faults(args: SettingMap) -> Iterator[str]:
    """What our own loader says, once the required keys that are still open have stand-ins."""
    config = dict.fromkeys(args.to_fill.keys() & {*_REQUIRED, *_NAMES}, "open") | args.config
    try:
        load_config(RECIPES[args.recipe].config, config)
    except InputError as error:
        yield f"The config is refused as it stands: {error}."


def _tables(args: SettingMap) -> Iterator[str]:
    """The config's tables as TOML, in the order of our sections."""
    tables: dict[str, Any] = {}
    for key in dict(keys(RECIPES[args.recipe].config)):
        section, _, name = key.rpartition(".")
        if key in args.config:
            with blame(key):
                item = _item(args.config[key])
            table = tables.setdefault(section, tomlkit.document())
            table.add(name, item.comment(args.remarks[key]) if key in args.remarks else item)
        elif key in args.to_fill:
            tables.setdefault(section, tomlkit.document()).add(tomlkit.comment(f"{name} = (fill in)"))
    return (f"[{section}]\n{tomlkit.dumps(table)}" for section, table in tables.items())


def _item(value: Any) -> Any:
    """A value as tomlkit's item, on one line if it is short."""
    if isinstance(value, str) and printable(value) != value:
        raise InputError(f"{value!r:.80} has a control character")
    if isinstance(value, dict):
        table = tomlkit.inline_table()
        table.update({str(_item(key)): _item(item) for key, item in value.items()})
        return table
    if isinstance(value, list):
        array = tomlkit.array()
        array.extend(map(_item, value))
        return array.multiline(len(array.as_string()) > 90)
    return tomlkit.item(value)


def _line(text: str) -> str:
    """Text with its line breaks and control characters spelled out."""
    return _SPELLED_OUT.sub(lambda found: repr(found[0])[1:-1], printable(text))


def _wrapped(text: str) -> list[str]:
    indents: dict[str, Any] = {"initial_indent": "- ", "subsequent_indent": "  "}
    return textwrap.wrap(text, 116, break_long_words=False, break_on_hyphens=False, **indents)


def _comment(lines: list[str]) -> str:
    return "".join(f"# {line}".rstrip() + "\n" for line in lines)
