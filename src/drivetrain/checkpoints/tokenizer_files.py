"""A tokenizer's files in an export: the source's own, with what the run has changed written in, and read back."""

import json
import shutil
from pathlib import Path
from typing import Any

from drivetrain.config.text import library_errors
from drivetrain.data.chat.tokenizer import Tokenizer
from drivetrain.errors import InputError
from drivetrain.storage import read_json, write_json

FILES = [
    "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "vocab.json",
    "merges.txt", "vocab.txt", "tokenizer.model", "tokenizer.model.v*", "spm.model", "sentencepiece.bpe.model",
    "tekken.json", "chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja",
]  # fmt: skip
PLAIN_TEXT = "Hello, it's 2048 (or 3.14)! The cat's caf\u00e9: \u4f60\u597d.\nNext line"
ODD_TEXT = " a\n\nb  1\t\tc   \n x\n\n\ncafe\u0301 \U0001f600"
_GENERIC = "PreTrainedTokenizerFast"  # in every release, it does what tokenizer.json says and no more
_ONLY_IN_5 = ("TokenizersBackend", "PythonBackend", "SentencePieceBackend", "MistralCommonBackend")


def write_tokenizer(
    folder: Path, tokenizer: Tokenizer, original: Path, new_template: bool, end: int | None, new_pad: bool = False
) -> Tokenizer | None:
    """Writes a tokenizer, with `end` as its end token.

    If transformers will read the folder in some other way, it returns what that reads. The folder must have its
    `config.json` by now, since the model's type can decide the tokenizer's class.
    """
    if (original / "tokenizer_config.json").is_file():
        copy_files(original, folder)
    else:
        tokenizer.save_pretrained(folder)
    config = read_json(folder / "tokenizer_config.json")
    before = json.dumps(config)
    _write_vocabulary(folder, tokenizer, config)
    if new_template:
        _write_template(folder, tokenizer.chat_template, config)
    _write_special_tokens(folder, tokenizer, config, end, new_pad)
    generic = config | {"tokenizer_class": _ONLY_IN_5[0]}
    for settings in (_portable(config, tokenizer), _portable(generic, tokenizer)):
        if json.dumps(settings) != before:
            write_json(folder / "tokenizer_config.json", settings)
            before = json.dumps(settings)
        found, named = _read_back(folder), settings["tokenizer_class"]
        # transformers 4 takes the class at its word, even where 5 does not, and then adds that class's special tokens.
        is_named_right = named == _GENERIC or named.removesuffix("Fast") == type(found).__name__
        if is_named_right and _rules(found) == _rules(tokenizer):
            return None
    check_ids(found, tokenizer, "")
    return found


def copy_files(original: Path, folder: Path) -> None:
    """Copies a tokenizer's files as they are."""
    for pattern in FILES:
        for path in original.glob(pattern):
            copy = folder / path.relative_to(original)
            copy.parent.mkdir(exist_ok=True)
            shutil.copyfile(path, copy)


def check_ids(found: Tokenizer, trained: Tokenizer, text: str) -> None:
    """Checks that two tokenizers agree on that text, on a plain one, and on one with special tokens."""
    marks = [token.content for token in trained.added_tokens_decoder.values()]
    for each in (text, PLAIN_TEXT, "".join(f"{mark}user\nhi" for mark in marks[:8] + marks[-8:])):
        if found.encode(each, verbose=False) != trained.encode(each, verbose=False):
            raise unreadable(found, each)


def unreadable(found: Tokenizer, text: str) -> InputError:
    """The error for a text to which the exported tokenizer would give other ids."""
    return InputError(
        f"transformers reads this type of model's tokenizer as a {type(found).__name__}, whatever its files say, and "
        f"that gives other ids for {text!r:.60}. So the export would not get the ids that it was trained on. Give "
        "model.tokenizer one of that kind, or train another type of model"
    )


def _write_vocabulary(folder: Path, tokenizer: Tokenizer, config: dict[str, Any]) -> None:
    """Adds the run's new tokens to the files and to `config`."""
    from tokenizers import Tokenizer as Backend

    path, backend = folder / "tokenizer.json", tokenizer.backend_tokenizer
    stored = Backend.from_file(str(path)) if path.exists() else None
    known = stored.get_added_tokens_decoder() if stored else {}
    added = {index: token for index, token in tokenizer.added_tokens_decoder.items() if index not in known}
    if stored is None or added or stored.encode("a").ids != tokenizer.encode("a"):
        backend.save(str(path))
    if added and "added_tokens_decoder" in config:
        entries = {str(index): token.__getstate__() for index, token in added.items()}
        config["added_tokens_decoder"] = entries | config["added_tokens_decoder"]
    if added and (listing := folder / "added_tokens.json").exists():
        new = {token.content: index for index, token in added.items() if index >= tokenizer.vocab_size}
        write_json(listing, read_json(listing) | new)


def _write_template(folder: Path, template: str | dict[str, str], config: dict[str, Any]) -> None:
    """Replaces the chat template in the files and in `config`."""
    for old in (*folder.glob("chat_template.*"), *folder.glob("additional_chat_templates/*")):
        old.unlink()
    if isinstance(template, dict):
        config["chat_template"] = [{"name": name, "template": text} for name, text in template.items()]
        return
    (folder / "chat_template.jinja").write_text(template, "utf-8")
    if "chat_template" in config:
        config["chat_template"] = template


def _write_special_tokens(
    folder: Path, tokenizer: Tokenizer, config: dict[str, Any], end: int | None, new_pad: bool
) -> None:
    """Records the start, end and any new padding token in the files and in `config`."""
    mapping = read_json(path) if (path := folder / "special_tokens_map.json").exists() else {}
    for key in ("bos_token", "eos_token"):  # these may have come from the defaults of a class
        if getattr(tokenizer, key) and key not in config and key not in mapping:
            config[key] = getattr(tokenizer, key)
    changed = {"pad_token": tokenizer.pad_token} if new_pad and tokenizer.pad_token else {}
    if end is not None and end != tokenizer.eos_token_id and (token := tokenizer.added_tokens_decoder.get(end)):
        changed["eos_token"] = token.content
    config |= changed
    if changed.keys() & mapping.keys():
        write_json(path, mapping | changed)


def _portable(config: dict[str, Any], tokenizer: Tokenizer) -> dict[str, Any]:
    """Settings under which transformers 4 follows tokenizer.json too. Its Llama class rebuilds parts of that."""
    name, config = config.get("tokenizer_class") or _ONLY_IN_5[0], dict(config)
    if isinstance(extra := config.get("extra_special_tokens"), list):
        config["additional_special_tokens"] = [*(config.pop("additional_special_tokens", None) or ()), *extra]
        del config["extra_special_tokens"]
    rebuilds = name.startswith(("Llama", "CodeLlama", "Gemma"))
    if name in _ONLY_IN_5 or "auto_map" in config or (rebuilds and config.get("add_prefix_space") is not None):
        config.pop("auto_map", None)
        config |= {"tokenizer_class": _GENERIC}
        config.setdefault("model_input_names", ["input_ids", "attention_mask"])
    elif rebuilds:
        ids = tokenizer.encode("")
        for key, default in (("bos", True), ("eos", False)):
            if config.get(f"add_{key}_token", default) != (adds := getattr(tokenizer, f"{key}_token_id") in ids):
                config[f"add_{key}_token"] = adds
    spaced = (_state(tokenizer.backend_tokenizer.pre_tokenizer) or {}).get("add_prefix_space")
    if spaced is not None and bool(config.get("add_prefix_space")) != spaced:
        config["add_prefix_space"] = spaced
    return config


def _read_back(folder: Path) -> Tokenizer:
    from transformers import AutoTokenizer

    with library_errors("transformers could not load the exported tokenizer"):
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)


def _rules(tokenizer: Tokenizer) -> Any:
    """All that decides a text's ids, besides the merges, which no class changes."""
    if (backend := getattr(tokenizer, "backend_tokenizer", None)) is None:
        return None
    model = [bool(getattr(backend.model, key, None)) for key in ("ignore_merges", "byte_fallback")]
    steps = _state(backend.normalizer), _state(backend.pre_tokenizer)
    ids = tokenizer.encode(ODD_TEXT + PLAIN_TEXT)
    return steps, type(backend.model), model, len(tokenizer), ids, tokenizer.chat_template


def _state(step: Any) -> Any:
    """The settings of a normalizer or pre-tokenizer that bear on the ids."""

    def relevant(settings: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in settings.items() if key != "trim_offsets"}

    return None if step is None else json.loads(step.__getstate__(), object_hook=relevant)
