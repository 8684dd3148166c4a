"""Divides Multi30k's training lines, and writes the shape and tokenizer of a small model."""

import argparse
import json
import sys
import tomllib
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import LlamaConfig, PreTrainedTokenizerFast

from drivetrain.errors import InputError
from drivetrain.recipes.selfplay.translation.corpus import ParallelRow, references
from drivetrain.recipes.selfplay.translation.languages import Direction, directions, languages
from drivetrain.recipes.selfplay.translation.prompts import PromptFormat
from drivetrain.storage import publish

PARALLEL_LINES = 14_000
VOCABULARY = 6144


def write_shape(folder: Path, texts: list[str]) -> None:
    tokenizer, alphabet = Tokenizer(models.BPE()), pre_tokenizers.ByteLevel.alphabet()
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    settings = {"special_tokens": ["<end>"], "initial_alphabet": alphabet, "show_progress": False}
    tokenizer.train_from_iterator(texts, trainers.BpeTrainer(vocab_size=VOCABULARY, **settings))
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>").save_pretrained(folder)
    LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=256,
        intermediate_size=704,
        num_hidden_layers=4,
        num_attention_heads=4,
        max_position_embeddings=512,
        tie_word_embeddings=True,
        bos_token_id=None,
        eos_token_id=0,
    ).save_pretrained(folder)


def sft_rows(parallel: list[ParallelRow], ways: list[Direction]) -> str:
    """JSON lines for `sft`, in self-play's wording."""
    settings = tomllib.loads(Path(__file__).with_name("selfplay.toml").read_text("utf-8"))
    wording = PromptFormat((settings["translation"]["instructions"],), raw=True)
    rows = (
        wording.row(r.texts[way.source], way, None, completion=r.texts[way.target]) for r in parallel for way in ways
    )
    return "".join(json.dumps(row) + "\n" for row in rows)


def prepare(source: Path, destination: Path, codes: str) -> None:
    chosen = languages(codes.split(","))
    train, valid = (references((str(source / part),), chosen, None) for part in ("train", "valid"))
    parallel, rest = train[:PARALLEL_LINES], train[PARALLEL_LINES:]
    if len(rest) < len(chosen) or any(len(row.texts) < len(chosen) for row in train + valid):
        raise InputError(f"{source} is not Multi30k: train/ needs over {PARALLEL_LINES:,} lines in each of {codes}")
    with publish(destination) as folder:
        for place, language in enumerate(chosen):
            # No two languages get the same lines, so the monolingual text holds no translations.
            share = rest[place * len(rest) // len(chosen) : (place + 1) * len(rest) // len(chosen)]
            for name, rows in (("parallel", parallel), ("monolingual", share), ("valid", valid)):
                (folder / name).mkdir(parents=True, exist_ok=True)
                (folder / name / f"{language}.txt").write_text("".join(f"{r.texts[language]}\n" for r in rows), "utf-8")
        (folder / "parallel.jsonl").write_text(sft_rows(parallel, directions(["en-x", "x-en"], chosen)))
        # Only the supervised control reads these.
        (folder / "withheld.jsonl").write_text(sft_rows(rest, directions(["x-x"], chosen)))
        write_shape(folder / "shape", [f"{each.name}: {row.texts[each]}" for each in chosen for row in parallel])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help="has train/ and valid/, each with a file for each language")
    parser.add_argument("destination", type=Path)
    parser.add_argument("--languages", dest="codes", default="en,de,fr")
    try:
        prepare(**vars(parser.parse_args()))
    except InputError as error:
        sys.exit(f"error: {error}")
