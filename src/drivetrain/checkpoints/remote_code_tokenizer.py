"""A tokenizer that has its own code. Its files are copied, and none of them is run."""

import shutil
from pathlib import Path

from drivetrain.config.text import library_errors
from drivetrain.data.chat.tokenizer import Tokenizer, has_tokenizer
from drivetrain.storage import read_json

FILES = ["*.py", "*.json", "*.txt", "*.model", "*.tiktoken", "*.vocab", "*.bpe", "*.jinja"]
_OF_THE_MODEL = ["config.json", "generation_config.json", "adapter_config.json", "*.index.json", "modeling_*.py"]


def has_own_code(path: Path) -> bool:
    return (config := path / "tokenizer_config.json").exists() and bool(read_json(config).get("auto_map"))


def has_any_tokenizer(path: Path) -> bool:
    return has_tokenizer(path) or has_own_code(path)


def plain_part(folder: Path) -> Tokenizer | None:
    """The tokenizer that its `tokenizer.json` describes, if it has one.

    Otherwise only its code knows all of its ids.
    """
    if not (folder / "tokenizer.json").exists():
        return None
    from transformers import PreTrainedTokenizerFast

    with library_errors(f"cannot read the tokenizer in {folder}"):
        return PreTrainedTokenizerFast.from_pretrained(folder, trust_remote_code=False)


def copy(folder: Path, destination: Path) -> None:
    """Copies the tokenizer's files, and none of the model's."""
    for path in folder.iterdir():
        if path.is_file() and any(map(path.match, FILES)) and not any(map(path.match, _OF_THE_MODEL)):
            shutil.copyfile(path, destination / path.name)
