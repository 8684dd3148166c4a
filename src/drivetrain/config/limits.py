"""The largest input that is read. Each limit is far above real use, and keeps a wrong file from filling the memory."""

from typing import Any

from drivetrain.errors import InputError

MAX_RECORD = 64 * 2**20  # characters in a line or row
MAX_TOKENISED = 16 * 2**20  # characters in an example or prompt; a tokenizer needs over 100 bytes for each
MAX_DEPTH = 64  # copying, pickling and templates all recurse, and must have room on the stack
MAX_HEADER = 2**20  # characters in a table's first row
MAX_COLUMNS = 2**16  # a spreadsheet may pad its rows to 2**14
MAX_CONFIG = 8 * 2**20  # characters in a config file, a blend list or a chat template
MAX_IMAGE = 64 * 2**20  # bytes in an image's file
MAX_PIXELS = 80_000_000  # in an image; Pillow warns from 89 million
MAX_JSON = 128 * 2**20  # bytes in a model's config or index
MAX_MANIFEST = 4 * 2**30  # bytes; it lists every piece of every rank

TOO_DEEP = f"is nested too deeply; the limit is {MAX_DEPTH} levels"
_NESTING = (dict, list, tuple)


def check_depth(value: Any, name: object) -> None:
    """Refuses a value that is nested too deeply, without recursing."""
    level = [value] if isinstance(value, _NESTING) else []
    for _ in range(MAX_DEPTH):
        items = (item for each in level for item in (each.values() if isinstance(each, dict) else each))
        if not (level := [item for item in items if isinstance(item, _NESTING)]):
            return
    raise InputError(f"{name} {TOO_DEEP}")
