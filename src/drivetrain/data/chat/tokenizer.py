"""Loads a tokenizer, and gives it the user's chat template and added tokens."""

import json
import re
import shutil
import tempfile
from pathlib import Path
from typing import Any

from drivetrain.config.text import library_errors
from drivetrain.errors import InputError

Tokenizer = Any  # transformers' PreTrainedTokenizerBase, which takes seconds to import

_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "spm.model", "sentencepiece.bpe.model")
_DESCRIPTIONS = ("tokenizer.json", "tokenizer_config.json", "config.json")
_END, _PAD = "<|endoftext|>", "<|padding|>"
CHATML_TOKENS = ("<|im_start|>", "<|im_end|>")
_CHATML = """\
{%- if tools %}{{ '<|im_start|>tools\\n' + tools | tojson + '<|im_end|>\\n' }}{% endif %}
{%- for message in messages %}
    {{- '<|im_start|>' + message.role + '\\n' + message.content }}
    {%- for call in message.tool_calls or [] %}
        {{- '<tool_call>' + (call.function or call) | tojson + '</tool_call>' }}
    {%- endfor %}
    {{- '<|im_end|>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"""


def has_tokenizer(path: Path) -> bool:
    return path.is_file() or any((path / file).exists() for file in _VOCABULARIES)


def load_tokenizer(path: Path, name: str, merges: Path | None = None) -> Tokenizer:
    """Loads a Hugging Face folder's tokenizer, or a bare vocabulary or SentencePiece model, or a folder with one."""
    if not has_tokenizer(path):  # transformers would return one with an empty vocabulary
        raise InputError(f"{name} has no tokenizer files; name a tokenizer with model.tokenizer")
    path = path.parent if path.name in _DESCRIPTIONS and path.is_file() else path
    if path.is_dir() and not any((path / file).exists() for file in _DESCRIPTIONS):
        path = next(path / file for file in _VOCABULARIES if (path / file).exists())
    with library_errors(f"cannot load the tokenizer of {name}"):
        if path.is_dir():
            return _from_folder(path)
        if path.suffix == ".json":
            return _from_merges(path, merges or path.with_name(path.name.replace("vocab.json", "merges.txt")))
        return _from_sentencepiece(path)


def _from_folder(folder: Path) -> Tokenizer:
    """Loads a tokenizer as its `tokenizer.json` says.

    `AutoTokenizer` may choose a class by the model's type, with rules of its own.
    """
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    config = json.loads(path.read_bytes()) if (path := folder / "tokenizer_config.json").exists() else {}
    if not (folder / "tokenizer.json").exists() or config.get("auto_map"):
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
    if not tokenizer.eos_token or (tokenizer.encode("") and not tokenizer.bos_token):  # the files leave them to a class
        usual, vocabulary = AutoTokenizer.from_pretrained(folder, trust_remote_code=False), tokenizer.get_vocab()
        for key in ("bos_token", "eos_token"):
            if not getattr(tokenizer, key) and getattr(usual, key) in vocabulary:
                tokenizer.add_special_tokens({key: getattr(usual, key)})
    starts = config.get("add_bos_token")  # Llama's class lets this overrule tokenizer.json
    if str(config.get("tokenizer_class")).startswith("Llama") and starts not in (None, bool(start_tokens(tokenizer))):
        tokenizer.add_bos_token = starts
    return tokenizer


def _from_merges(vocabulary: Path, merges: Path) -> Tokenizer:
    """Loads GPT-2's kind of tokenizer, whose one special token ends documents."""
    from transformers import GPT2Tokenizer

    if merges == vocabulary or not merges.is_file():
        raise ValueError(f"{vocabulary.name} has no merges.txt beside it")
    ids, lines = json.loads(vocabulary.read_bytes()), merges.read_text("utf-8-sig").splitlines()
    pairs = [tuple(line.split()) for line in lines if line.strip() and not line.startswith("#version")]
    end = _END if _END in ids else None
    return GPT2Tokenizer(vocab=ids, merges=pairs, unk_token=end, bos_token=end, eos_token=end)


def _from_sentencepiece(path: Path) -> Tokenizer:
    """Loads a bare SentencePiece model. As in Megatron's corpora, it puts no start token before a text."""
    from sentencepiece import SentencePieceProcessor
    from transformers import PreTrainedTokenizerFast

    try:
        pieces = SentencePieceProcessor(model_proto=path.read_bytes())
    except RuntimeError:
        raise ValueError(f"{path.name} is no SentencePiece model") from None
    ids = {"bos_token": pieces.bos_id(), "eos_token": pieces.eos_id(), "unk_token": pieces.unk_id()}
    special = {key: pieces.id_to_piece(index) for key, index in ids.items() if index >= 0}
    with tempfile.TemporaryDirectory() as folder:  # transformers goes by the file's name
        shutil.copyfile(path, Path(folder, "tokenizer.model"))
        return PreTrainedTokenizerFast.from_pretrained(folder, **special)


def use_chatml(tokenizer: Tokenizer) -> None:
    """Gives a tokenizer the ChatML template, and any of its tokens that it lacks."""
    missing = [token for token in CHATML_TOKENS if token not in tokenizer.get_vocab()]
    tokenizer.add_tokens(missing, special_tokens=True)
    tokenizer.chat_template = ("{{- bos_token }}\n" if start_tokens(tokenizer) else "") + _CHATML


def use_distinct_pad(tokenizer: Tokenizer) -> int:
    """Gives a tokenizer a padding token that ends no text, and returns its id. It adds one if it has none to spare.

    transformers reads a classifier's score at the last token that is not padding.
    """
    template, used = str(tokenizer.chat_template), (tokenizer.eos_token, tokenizer.bos_token)
    special = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
    spare = [token for token in special if re.search(r"(?<![a-z])pad|unused|reserved|endoftext", token.lower())]
    candidates = (token for token in (tokenizer.pad_token, *spare) if token and token not in used)
    tokenizer.add_special_tokens({"pad_token": next((each for each in candidates if each not in template), _PAD)})
    return tokenizer.pad_token_id


def has_our_chatml(tokenizer: Tokenizer) -> bool:
    return str(tokenizer.chat_template).endswith(_CHATML)


def borrow_template(tokenizer: Tokenizer, donor: Tokenizer) -> None:
    """Takes another tokenizer's template, with the added tokens that it is written in."""
    text, vocabulary = str(donor.chat_template), tokenizer.get_vocab()
    added = donor.added_tokens_decoder.values()
    tokenizer.add_tokens([t for t in added if t.content.strip() and t.content in text and t.content not in vocabulary])
    tokenizer.chat_template = donor.chat_template


def start_tokens(tokenizer: Tokenizer) -> list[int]:
    """The start token, if the tokenizer puts one before plain text."""
    starts = tokenizer.bos_token_id is not None and tokenizer.encode("a")[:1] == [tokenizer.bos_token_id]
    return [tokenizer.bos_token_id] if starts else []


def token_bytes(tokenizer: Tokenizer) -> dict[int, int]:
    """How much UTF-8 text each id stands for. Decoding cannot tell, because a token may be part of a character."""
    byte_level = tokenizer.convert_tokens_to_string(["\u0120"]) == " "  # then each letter of a token spells a byte

    def size(token: str) -> int:
        return len(token) if byte_level else len(re.sub("\u2581|^<0x[0-9A-F]{2}>$", " ", token).encode())

    added = {index: 0 if t.special else len(t.content.encode()) for index, t in tokenizer.added_tokens_decoder.items()}
    return {index: size(token) for token, index in tokenizer.get_vocab().items()} | added


def pin_end_token(tokenizer: Tokenizer) -> bool:
    """Makes a template that prints `eos_token` print today's, even once that is another. Says whether it is one."""
    template, pin = tokenizer.chat_template, f"{{%- set eos_token = {json.dumps(tokenizer.eos_token)} %}}"
    if not tokenizer.eos_token or "eos_token" not in str(template):
        return False
    is_named = isinstance(template, dict)
    tokenizer.chat_template = {name: pin + text for name, text in template.items()} if is_named else pin + template
    return True
