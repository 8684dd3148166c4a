"""Tokenises text into a corpus that Megatron reads too."""

from itertools import chain
from pathlib import Path

from drivetrain.config.pretrain import Preparation
from drivetrain.config.sections import Sourced
from drivetrain.console import log
from drivetrain.corpus.documents import TEXT_KINDS
from drivetrain.corpus.indexed import files_of
from drivetrain.corpus.prepare import Text, end_of_document
from drivetrain.data.dataset import locate
from drivetrain.errors import InputError
from drivetrain.formats.source import named_tokenizer
from drivetrain.results import Prepared
from drivetrain.run.corpora import tokenise


def prepare(config: Preparation) -> Prepared:
    tokens, index = files_of(config.output)
    if (taken := [path for path in (index, tokens) if path.exists()]) and not config.overwrite:
        raise InputError(f"{taken[0]} exists; choose another --output, or add --overwrite")
    if any(path.is_dir() for path in taken):
        raise InputError(f"--output {config.output} would replace a folder")
    defaults = Sourced(train=config.files)
    files = tuple(chain.from_iterable(locate(source, defaults, "train", TEXT_KINDS) for source in config.files))
    tokenizer = named_tokenizer(config.tokenizer)
    if (eod := end_of_document(config.eod, tokenizer, "--eod")) >= 2**31:
        raise InputError(f"--eod {eod} is too large for a token id")
    result = tokenise(Text(files, config.column, config.documents), tokenizer, eod, Path(config.output))
    log.info(f"The corpus is in {tokens} and {index.name}")
    return result
