"""What names an entry: everything that could change one of its examples, or what is said about its rows."""

import hashlib
import json
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

from drivetrain.data.account import Records
from drivetrain.data.chat.render import Renderer
from drivetrain.data.chat.tokenizer import Tokenizer
from drivetrain.data.corpus.cache import name_of, stamp
from drivetrain.data.images.image import file_digest
from drivetrain.data.images.processor import FILES, ImageProcessor
from drivetrain.data.notices import collected_warnings
from drivetrain.data.row_cache.entry import FORMAT_VERSION
from drivetrain.data.row_cache.folder import RowFolder
from drivetrain.errors import InputError
from drivetrain.remote.path import DataPath
from drivetrain.storage import checksum

_LIBRARIES = ("transformers", "tokenizers", "sentencepiece", "jinja2", "pyarrow", "pillow", "numpy")
_SETTLED_SECONDS = 5  # a file's times may be that coarse
ALWAYS_HASHED = 2**28  # bytes; a larger source is hashed only when a stamp is new


def _code_digest() -> str:
    package, digest = Path(__file__).parents[2], hashlib.sha256()
    for path in sorted(package.rglob("*.py")):
        with suppress(OSError):
            digest.update(hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()


_CODE = _code_digest()  # now, since the files may be edited or upgraded under a running process


@cache
def software_key() -> str:
    """A digest of our own code, and of the versions of what it reads and tokenises with."""
    versions = []
    for name in _LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            versions.append((name, metadata.version(name)))
    return name_of(FORMAT_VERSION, _CODE, sys.version_info[:2], versions)


def renderer_key(renderer: Renderer) -> str:
    """A digest of all that a renderer's ids depend on."""
    template, exported = renderer.template, renderer.exported_tokenizer
    checks = renderer.check is not None, exported and _tokenizer_key(exported)
    images = renderer.processor and _processor_key(renderer.processor)
    tokens = _tokenizer_key(renderer.tokenizer), renderer.vocab_size
    return name_of(tokens, template.arguments, template.time_shown(), images, checks)


def _tokenizer_key(tokenizer: Tokenizer) -> str:
    settings = {key: value for key, value in tokenizer.init_kwargs.items() if not _is_place(key)}
    if tokenizer.is_fast:
        rules: object = tokenizer.backend_tokenizer.to_str()
    else:
        files = (tokenizer.init_kwargs.get(key) for key in tokenizer.vocab_files_names)
        rules = sorted(tokenizer.get_vocab().items()), [checksum(Path(file)) for file in files if file]
    special = tokenizer.special_tokens_map, tokenizer.added_tokens_decoder, tokenizer.split_special_tokens
    described = json.dumps([settings, special], default=repr, sort_keys=True)
    return name_of(type(tokenizer).__name__, rules, described, tokenizer.chat_template)


def _is_place(setting: str) -> bool:
    """Whether a tokenizer's setting says only where it was loaded from."""
    return setting in ("name_or_path", "is_local", "local_files_only") or setting.endswith("_file")


def _processor_key(processor: ImageProcessor) -> str:
    paths = [processor.folder / name for name in (*FILES, "config.json")]
    settings = processor.model_type, processor.placeholder, processor.mrope, processor.settings.frozen
    places = str(Path.cwd()), str(Path("~").expanduser())  # an image's path may count from these
    return name_of([path.is_file() and checksum(path) for path in paths], settings, places)


def files_key(files: Sequence[DataPath], folder: RowFolder) -> object:
    """The files' names and contents. It is None if one is a pipe or cannot be read, and so has no lasting content."""
    with suppress(OSError):
        if all(file.is_file() for file in files):
            local = [file for file in files if isinstance(file, Path)]
            remote = [stamp(file) for file in files if not isinstance(file, Path)]  # these have the server's version
            return list(map(str, files)), _checksums(local, folder), remote
    return None


def _checksums(files: list[Path], folder: RowFolder) -> str:
    """A digest of the files' contents."""
    stamps = list(map(settled_stamp, files))
    is_kept = all(stamps) and sum(file.stat().st_size for file in files) > ALWAYS_HASHED
    name = f"checksum-{name_of([str(file.resolve()) for file in files], stamps)}"
    if is_kept and (known := folder.recall(name)):
        return known
    digest = name_of(list(map(checksum, files)))
    if is_kept and list(map(settled_stamp, files)) == stamps:
        folder.remember(name, digest)
    return digest


def rows_key(records: Records) -> object:
    """A digest of the rows themselves, or None if they cannot all be read."""
    digest = hashlib.sha256()
    try:
        with collected_warnings() as warnings:
            for place, row in records:
                digest.update(ascii((place, row, row.written, row.repeats_header, str(row.folder))).encode())
    except InputError:  # an earlier row may have an error that only converting it shows
        return None
    return digest.hexdigest(), warnings


def settled_stamp(path: Path) -> list[int] | None:
    """Numbers that change whenever a file does, even if its time is then set back.

    There are none for a file that has just been written, as another write could leave them as they are.
    """
    status = path.stat()
    if max(status.st_mtime, status.st_ctime) > time.time() - _SETTLED_SECONDS:
        return None
    return [status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def images_are_unchanged(images: dict[str, list[Any]]) -> bool:
    """Whether the files that a manifest lists still have the content that was read."""
    try:
        return all(
            (known and settled_stamp(Path(path)) == known) or file_digest(Path(path)) == digest
            for path, (digest, known) in images.items()
        )
    except (OSError, InputError):
        return False
