"""Text that only running a script would tell. It travels inside ordinary strings, between two NULs."""

import re

PLACEHOLDER = "a placeholder in the script"

_MARK = re.compile("\0((?:[0-9a-f]{2})+)\0")


def unknown(name: str, why: str) -> str:
    """The mark for an unknown part of a text. It is spelled in hex, so that splitting and quoting leave it whole."""
    return "\0" + f"{name:.80}\0{why:.300}".encode().hex() + "\0"


def is_unknown(value: object) -> bool:
    """Whether a text, or any in a list, has an unknown part."""
    if isinstance(value, list):
        return any(map(is_unknown, value))
    return isinstance(value, str) and "\0" in value


def is_wholly_unknown(text: str) -> bool:
    return bool(text) and not _MARK.sub("", text)


def causes(text: str) -> dict[str, str]:
    """Each unknown part's name, and why it is unknown."""
    return dict(map(_cause, _MARK.finditer(text)))


def spelled(text: str) -> str:
    """A text with each unknown part under its name."""
    return _MARK.sub(lambda mark: _cause(mark)[0], text)


def _cause(mark: re.Match[str]) -> tuple[str, str]:
    name, _, why = bytes.fromhex(mark[1]).decode(errors="replace").partition("\0")
    return name, why
