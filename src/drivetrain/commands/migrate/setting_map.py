"""The user's settings, what has become of each, and the config that they make."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import Any, TypeVar

from pydantic import ConfigDict, TypeAdapter, ValidationError

from drivetrain.commands.migrate.unknown import is_unknown, spelled
from drivetrain.config.loading import keys
from drivetrain.errors import InputError
from drivetrain.recipes.registry import RECIPES
from drivetrain.results import Outcome, Setting

DEEPSPEED, LAUNCH = "ds:", "launch:"
"""The prefixes of DeepSpeed's and the launcher's settings, beside the trainer's own."""

T = TypeVar("T")
Tables = list[dict[str, str]]
"""For each reason, the names that it holds for. A name may have wildcards, and `=value` for its value when off."""

_RANKS: tuple[Outcome, ...] = ("unneeded", "carried", "unread", "unsupported")
_KINDS = {int: "a whole number", float: "a number", bool: "true or false", str: "one piece of text"}
_ADAPTERS: dict[type, TypeAdapter[Any]] = {
    kind: TypeAdapter(kind, config=ConfigDict(allow_inf_nan=False)) for kind in (*_KINDS, dict)
}
_HOLDS_SECRET = re.compile(r'(token|api_key|secret|password)"?[=:]', re.IGNORECASE)
_SECRET = re.compile(r"(hub|auth|access|hf)_token$|^_*token$|api_key|secret|password|webhook")


@dataclass
class Entry:
    """One of the other trainer's settings, and what the rules have made of it."""

    label: str
    """Its name as the user wrote it."""
    value: Any
    given: bool = True
    asked: bool = False
    notes: dict[Outcome, dict[str, None]] = field(default_factory=dict)
    """The reasons for each outcome that a rule gave it, in order and each once."""


class SettingMap:
    """The other trainer's arguments, which its rules turn into our config key by key.

    A value that could not be read counts as not given, and keeps whatever depends on it out of the config.
    """

    def __init__(self) -> None:
        self.recipe = ""
        self.entries: dict[str, Entry] = {}
        self.defaults: dict[str, Any] = {}
        """The other trainer's defaults."""
        self.config: dict[str, Any] = {}
        self.to_fill: dict[str, str] = {}
        """The keys that the user must fill in, and with what."""
        self.remarks: dict[str, str] = {}
        """The reasons for keys that follow from no setting."""
        self.actions: list[str] = []
        self.devices: int | None = None
        self.lacks_file = False
        self.spelled: Callable[[str], str] = str
        """How the user would write a name."""
        self._replaced: list[Entry] = []

    def add(self, name: str, label: str, value: Any) -> None:
        """Adds a setting, in the place of any earlier one of that name."""
        if old := self.entries.pop(name, None):
            old.notes = {"unneeded": {"a later value replaces it": None}}
            self._replaced.append(old)
        self.entries[name] = Entry(label, value)

    def rename(self, old: str, new: str) -> None:
        """Files a setting under another name. If both are given, the one that has the new name wins."""
        if old in self.entries and self.has(new):
            self.skip(f"{self.entries[new].label} replaces it", old)
        elif entry := self.entries.pop(old, None):
            self.add(new, entry.label, entry.value)

    def has(self, *names: str) -> bool:
        """Whether the user gave any of these a value."""
        return any(name in self.entries and self.entries[name].given and self.raw(name) is not None for name in names)

    def raw(self, name: str) -> Any:
        """A setting's value as it was given, or None. Asking marks it as known."""
        if entry := self.entries.get(name):
            entry.asked = True
        return entry.value if entry and entry.given and entry.value not in ("None", "null") else None

    def is_unread(self, *names: str) -> bool:
        """Whether any of these has a value that only running the script would tell."""
        return any(name in self.entries and is_unknown(self.entries[name].value) for name in names)

    def get(self, name: str, kind: type[T]) -> T:
        """A setting's value, or else its default, which may be None."""
        if (value := self.raw(name)) is None or is_unknown(value):
            return self.defaults.get(name)  # type: ignore[return-value]
        return self._converted(name, value[0] if isinstance(value, list) and len(value) == 1 else value, kind)

    def count(self, name: str) -> int:
        """`get` for a whole number above 0."""
        if (value := self.get(name, int)) is not None and value < 1:
            raise self.wrong(name, "a whole number above 0")
        return value

    def items(self, name: str, kind: type[T], separator: str | None = ",") -> list[T]:
        """A setting's list of values, also from one text."""
        if (value := self.raw(name)) is None or is_unknown(value):
            value = self.defaults.get(name, [])
        items = [item.strip() for item in value.split(separator)] if isinstance(value, str) else value
        items = items if isinstance(items, list) else [items]
        return [self._converted(name, item, kind) for item in items if item != ""]

    def table(self, name: str) -> dict[str, Any]:
        """A setting's mapping, also from JSON text."""
        if (value := self.raw(name)) is None or is_unknown(value):
            return {}
        try:
            return _ADAPTERS[dict].validate_json(value if isinstance(value, str) else json.dumps(value))
        except ValidationError:
            raise self.wrong(name, "a JSON object") from None

    def wrong(self, name: str, wanted: str) -> InputError:
        """The error for a value of the wrong kind."""
        entry = self.entries[name]
        return InputError(f"{entry.label} should be {wanted}, not {_shown(entry.value)!r:.80}")

    def label(self, name: str) -> str:
        """A setting's name as the user wrote it, or would."""
        if name in self.entries:
            return self.entries[name].label
        return name.replace(DEEPSPEED, "DeepSpeed ") if name.startswith(DEEPSPEED) else self.spelled(name)

    def put(self, key: str, value: Any, *names: str, note: str = "") -> None:
        """Sets a key from these settings. What nobody gave is left out if it is our default too.

        A learning rate never is, since its default depends on LoRA.
        """
        if unread := list(filter(self.is_unread, names)):
            self.to_fill[key] = f"it follows from {self.label(unread[0])}, which could not be read"
            self._mark("unread", f"for {key}", [name for name in names if self.has(name)])
        elif value is not None and (
            self.has(*names)
            or key.endswith("optim.lr")
            or value != _default(self.recipe, key, self.config.get("preference.loss"))
        ):
            self.config[key] = value
            self._mark("carried", f"{key} ({note})" if note else key, names)

    def copy(self, pairs: Mapping[str, tuple[str, type]]) -> None:
        """Sets a key from each of these settings, read as that type."""
        for name, (key, kind) in pairs.items():
            self.put(key, self.get(name, kind), name)

    def switch(self, name: str, key: str, value: Any) -> None:
        """Sets a key to `value` if the setting `name` is on."""
        if self.get(name, bool):
            self.put(key, value, name)

    def choose(self, name: str, key: str, allowed: tuple[str, ...], why_not: str, note: str = "") -> None:
        """Copies a setting whose value is one of those allowed here, and refuses any other."""
        if self.get(name, str) in allowed:
            self.put(key, self.get(name, str), name, note=note)
        else:
            self.refuse(why_not, name)

    def hardcode(self, key: str, value: Any, why: str) -> None:
        """Sets a key to what the other trainer always does."""
        self.config[key], self.remarks[key] = value, why

    def unread(self, why: str, name: str) -> None:
        """Reports a setting as one that could not be read."""
        self._mark("unread", why, [name])

    def carried(self, note: str, *names: str) -> None:
        """Reports settings as carried over, though they set no key."""
        self._mark("carried", note, [name for name in names if self.has(name) and not self.is_unread(name)])

    def mark_known(self, *names: str) -> None:
        """Marks settings as known. They have no effect unless a rule takes them."""
        for name in names:
            self.raw(name)

    def skip(self, why: str, *names: str) -> None:
        """Reports settings as not needed here."""
        self._mark("unneeded", why, [name for name in names if name in self.entries])

    def refuse(self, why: str, *names: str) -> None:
        """Reports settings as unsupported. A default is listed too, since it shaped the run all the same."""
        self._mark("unsupported", why, [name for name in names if not self.is_unread(name)])

    def matching(self, patterns: str) -> list[str]:
        """The names of the settings that match any of these space-separated wildcards."""
        return [name for name in self.entries if any(fnmatchcase(name, pattern) for pattern in patterns.split())]

    def classify_rest(self, unneeded: Tables, unsupported: Tables) -> None:
        """Gives an outcome to each setting that no rule has taken."""
        for name, entry in self.entries.items():
            if entry.notes:
                continue
            refusal, reason = next(_rows(unsupported, name), None), next(_rows(unneeded, name), None)
            if reason and (not refusal or reason[2] == name):
                self.skip(reason[0], name)
            elif is_unknown(entry.value):
                self._mark("unread", "", [name])
            elif entry.value in (None, "None", "null") or (refusal and _is_off(entry.value, refusal[1])):
                self.skip("this value changes nothing", name)
            elif entry.asked and not refusal:
                self.skip("it changes nothing, given the other settings", name)
            else:
                self.refuse(refusal[0] if refusal else f"migrate does not know it as a setting for {self.recipe}", name)

    def settings(self) -> Iterator[tuple[Setting, Any]]:
        """Each setting as the report lists it, with its value as it was read."""
        for entry in (*self._replaced, *self.entries.values()):
            outcome = max(entry.notes, key=_RANKS.index)
            value, note = _shown(entry.value), ", ".join(entry.notes[outcome])
            if value and (_SECRET.search(entry.label.lower().replace("-", "_")) or _HOLDS_SECRET.search(value)):
                value = "(hidden)"
            yield Setting(spelled(entry.label), value, outcome, spelled(note), entry.given), entry.value

    def _mark(self, outcome: Outcome, note: str, names: list[str] | tuple[str, ...]) -> None:
        """Notes an outcome for these settings. One that has only its default is listed from now on."""
        for name in names:
            if name not in self.entries and self.defaults.get(name) is not None:
                self.entries[name] = Entry(self.label(name), self.defaults[name], given=False)
            if name in self.entries:
                self.entries[name].notes.setdefault(outcome, {})[note] = None

    def _converted(self, name: str, value: Any, kind: type[T]) -> T:
        if kind is str and isinstance(value, int | float) and value is not True:
            value = "no" if value is False else str(value)  # YAML reads a bare `no` as false
        try:
            converted = _ADAPTERS[kind].validate_python(value)
        except ValidationError:
            raise self.wrong(name, _KINDS[kind]) from None
        if kind in (int, float) and (isinstance(value, bool) or abs(converted) >= 2**63):
            raise self.wrong(name, _KINDS[kind])
        return converted


@lru_cache(maxsize=1024)
def _default(recipe: str, key: str, loss: str | None) -> Any:
    """Our default for a key, as TOML would give it. In `preference` it depends on the loss."""
    section, _, name = key.partition(".")
    if section == "preference" and name != "loss" and loss:
        with suppress(ValidationError):
            preference = RECIPES[recipe].config.model_fields[section].default
            return getattr(preference.model_validate({"loss": loss}), name)
    default = dict(keys(RECIPES[recipe].config))[key].default
    return list(default) if isinstance(default, tuple) else default


def _rows(tables: Tables, name: str) -> Iterator[tuple[str, str, str]]:
    """The reason, value when off and pattern of each row of the tables that names a setting."""
    for reason, patterns in (row for table in tables for row in table.items()):
        for pattern, _, off in (word.partition("=") for word in patterns.split()):
            if pattern == name or ("*" in pattern and fnmatchcase(name, pattern)):
                yield reason, off, pattern


def _is_off(value: Any, off: str) -> bool:
    text = _shown(value).lower()
    return text.removesuffix(".0") in (off.split("|") if off else ("", "false", "none", "no", "0", "{}"))


def _shown(value: Any) -> str:
    if isinstance(value, list):
        return " ".join(map(_shown, value))
    return spelled(value) if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
