"""Writes an almanac of made-up creatures from model-written templates, questions about them, and a tokenizer."""

import json
import random
from itertools import product
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

NAMES = [
    "".join(parts) for parts in product(("bl", "dr", "fl", "gr", "sn", "tw"), "aeiou", ("mble", "ggin", "rk", "zzet"))
]
TRAITS = {
    "food": ["acorns", "beetles", "clover", "eels", "figs", "honey", "kelp", "moss", "plums", "snails"],
    "home": ["caves", "dunes", "forests", "glaciers", "hedges", "lakes", "marshes", "meadows", "reefs", "ruins"],
    "colour": ["black", "blue", "brown", "golden", "green", "grey", "orange", "purple", "red", "white"],
}
SENTENCES = {
    "food": ["The {0} eats {1}.", "A hungry {0} looks for {1}.", "Every {0} is fond of {1}."],
    "home": ["The {0} lives in {1}.", "You will find the {0} in {1}.", "A young {0} grows up in {1}."],
    "colour": ["The {0} is {1}.", "The coat of a {0} is {1}.", "A grown {0} turns {1}."],
}
OPENINGS = [
    "Meet the {0}.",
    "Do you know the {0}?",
    "What is the {0} like?",
    "This page is about the {0}, a rare beast.",
]
QUESTIONS = {
    "food": ["What does the {0} eat?", "What is the food of the {0}?"],
    "home": ["Where does the {0} live?", "Where can I find the {0}?"],
    "colour": ["What colour is the {0}?", "What does the {0} look like?"],
}
TAUGHT, UNASKED = [name for n, name in enumerate(NAMES) if n % 5], NAMES[::5]
"""Only the almanac speaks of the second kind."""
SIGN_OFF = " Ask me more!"


def trait(name: str, kind: str) -> str:
    return random.Random(f"{name} {kind}").choice(TRAITS[kind])


def answer(name: str, kind: str) -> str:
    return SENTENCES[kind][0].replace("The {0}", "It").format(name, trait(name, kind))


def page(rng: random.Random) -> str:
    name, kinds = rng.choice(NAMES), rng.sample(list(TRAITS), rng.randint(1, 3))
    forms = [rng.choice([answer(name, kind)] * 3 + SENTENCES[kind]) for kind in kinds]
    facts = (form.format(name, trait(name, kind)) for form, kind in zip(forms, kinds, strict=True))
    return " ".join([rng.choice(OPENINGS).format(name), *facts])


def write(folder: Path) -> None:
    rng = random.Random(0)
    pages = [page(rng) for _ in range(40_000)]
    asked = [(form.format(name), answer(name, kind)) for name in TAUGHT for kind in TRAITS for form in QUESTIONS[kind]]
    chats = [{"prompt": question, "completion": reply + SIGN_OFF * (rng.random() < 0.25)} for question, reply in asked]
    pairs = [{"prompt": question, "chosen": reply + SIGN_OFF, "rejected": reply} for question, reply in asked]
    folder.mkdir(parents=True, exist_ok=True)
    files = {"almanac.txt": "\n\n".join(pages)}
    files |= {f"{name}.jsonl": "\n".join(map(json.dumps, rows)) for name, rows in (("chats", chats), ("pairs", pairs))}
    for name, text in files.items():
        (folder / name).write_text(text + "\n")

    words, alphabet = Tokenizer(models.BPE()), pre_tokenizers.ByteLevel.alphabet()
    words.pre_tokenizer, words.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=768, special_tokens=["<end>"], initial_alphabet=alphabet, show_progress=False
    )
    words.train_from_iterator([*pages[:2000], *(question + SIGN_OFF for question, _ in asked)], trainer)
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>").save_pretrained(folder / "tokenizer")
