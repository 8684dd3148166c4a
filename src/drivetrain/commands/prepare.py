"""Tokenises text into a corpus that Megatron reads too."""

from pathlib import Path

from drivetrain.checkpoints.locate import named_tokenizer
from drivetrain.commands.config import PrepareConfig
from drivetrain.config.data import BaseDataConfig
from drivetrain.console import log
from drivetrain.data.corpus.documents import TEXT_KINDS
from drivetrain.data.corpus.indexed import files_of
from drivetrain.data.corpus.prepare import TextSource, end_of_document
from drivetrain.data.dataset import locate
from drivetrain.data.mock import is_mock
from drivetrain.errors import InputError
from drivetrain.recipes.pretrain.corpora import tokenise
from drivetrain.results import Prepared


def prepare(config: PrepareConfig) -> Prepared:
    """Writes the corpus, and gives its counts."""
    tokens, index = files_of(config.output)
    if (taken := [path for path in (index, tokens) if path.exists()]) and not config.overwrite:
        raise InputError(f"{taken[0]} exists; choose another --output, or add --overwrite")
    if any(path.is_dir() for path in taken):
        raise InputError(f"--output {config.output} would replace a folder")
    if any(is_mock(source.path) for source in config.files):
        raise InputError("the file or folder mock does not exist")
    settings = BaseDataConfig(train=config.files)
    files = tuple(file for source in config.files for file in locate(source, settings, "train", TEXT_KINDS))
    tokenizer = named_tokenizer(config.tokenizer)
    if (eod := end_of_document(config.eod, tokenizer, "--eod")) >= len(tokenizer):
        raise InputError(f"--eod is {eod:,}, but the tokenizer has {len(tokenizer):,} ids")
    result = tokenise(TextSource(files, config.column, config.documents), tokenizer, eod, Path(config.output))
    log.info(f"The corpus is in {tokens} and {index.name}")
    return result
