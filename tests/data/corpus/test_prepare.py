"""Text in any of its files becomes the same corpus."""

import csv
import gzip
import json
import random

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

import drivetrain
from drivetrain import InputError
from drivetrain.data.corpus import documents, prepare
from tests.support import corpora, tiny

TEXTS = ["def f():\n\n    return 1\n", "  the cat\u2028sleeps ", "\tÜber den Fluß, 河", "yes"] * 30


def expected_files(tokenizer, texts, dtype="uint16"):
    ids = [[*tokenizer.encode(text), tokenizer.eos_token_id] for text in texts]
    tokens = np.array([token for each in ids for token in each], dtype).tobytes()
    return tokens, corpora.index_bytes(list(map(len, ids)), range(len(ids) + 1), dtype)


def files(prefix):
    return tuple(prefix.with_name(f"{prefix.name}.{kind}").read_bytes() for kind in ("bin", "idx"))


def save(path, texts):
    lines = "".join(json.dumps({"id": 1, "Text": text}) + "\r\n" for text in texts).encode()
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.table({"text": texts}), path, row_group_size=7)
    elif path.suffix == ".csv":
        with path.open("w", newline="", encoding="utf-8-sig") as file:
            csv.writer(file).writerows([["id", "text"], *enumerate(texts)])
    elif path.suffix == ".zst":
        path.write_bytes(b"".join(pyarrow.compress(part, "zstd", True) for part in (lines[:99], lines[99:])))
    else:
        path.write_bytes(gzip.compress(lines[:99]) + gzip.compress(lines[99:]) if path.suffix == ".gz" else lines)
    return path


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.JSONL.gz", "a.json.gz", "a.jsonl.zst", "a.parquet", "a.csv"])
def test_every_kind_of_rows_gives_megatrons_bytes(model, tmp_path, monkeypatch, name):
    monkeypatch.setattr(prepare, "_BATCH", 500)
    path = save(tmp_path / name, [*TEXTS[:50], "", " \n", *TEXTS[50:]])
    made = drivetrain.prepare(path, tokenizer=model, output=tmp_path / "out" / "web.v1")
    assert files(made.prefix) == expected_files(tiny.make_tokenizer(), TEXTS)
    assert (made.documents, made.empty, made.tokens * 2) == (120, 2, len(files(made.prefix)[0]))


@pytest.mark.parametrize("sentencepiece", [False, True])
@pytest.mark.parametrize("ending", ["\n", "\r\n"])
def test_a_long_text_in_pieces_is_tokenised_as_a_whole(tmp_path, monkeypatch, sentencepiece, ending):
    monkeypatch.setattr(documents, "PIECE", 40)
    rng, tokenizer = random.Random(0), tiny.make_tokenizer(sentencepiece=sentencepiece)
    tokenizer.save_pretrained(tmp_path / "words")
    text = "".join(tiny.sentence(rng) + rng.choice([".\n", "\n\n", "\n    ", "  ", "!" * 99]) for _ in range(300))
    (tmp_path / "book.txt").write_bytes(text.replace("\n", ending).encode("utf-8-sig"))
    made = drivetrain.prepare([tmp_path / "book.txt"], tokenizer=tmp_path / "words", output=tmp_path / "book")
    assert len(list(documents.read_chunks(tmp_path / "book.txt", "text", "file"))) > 50
    assert files(made.prefix) == expected_files(tokenizer, [text])


@pytest.mark.parametrize(
    ("kind", "texts"), [("line", ["the cat", "  runs", "a dog"]), ("paragraph", ["the cat\n  runs", "a dog"])]
)
def test_lines_and_paragraphs_as_documents(model, tmp_path, cli, kind, texts):
    (tmp_path / "a.txt").write_text("\nthe cat\n  runs\n \n\na dog")
    flags = {"tokenizer": model, "output": tmp_path / "c", "documents": kind}
    code, _, said = cli("prepare", tmp_path / "a.txt", flags)
    assert code == 0 and f"{len(texts)} documents" in said
    assert files(tmp_path / "c") == expected_files(tiny.make_tokenizer(), texts)


def test_a_large_vocabulary_gets_wider_tokens(tmp_path):
    words = Tokenizer(models.WordLevel({f"<{n}>": n for n in range(65500)}, "<0>"))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<0>")
    tokenizer.save_pretrained(tmp_path / "words")
    made = drivetrain.prepare(
        save(tmp_path / "a.jsonl", ["<65000>"]), tokenizer=tmp_path / "words", output=tmp_path / "c"
    )
    assert files(made.prefix) == expected_files(tokenizer, ["<65000>"], "int32")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"text": "a"}\n{"text": "b"\n', r"a\.jsonl:2: not valid JSON"),
        ("a.jsonl", b'{"content": "a"}\n', r"a\.jsonl:1: there is no column 'text', only content"),
        ("a.jsonl", b'{"text": ["a"]}\n', r"a\.jsonl:1: text should be text"),
        ("a.jsonl", b'{"text": "\\ud83d"}\n', r"a\.jsonl:1: .* surrogate"),
        ("a.jsonl.gz", gzip.compress(b'{"text": "a"}\n' * 999, mtime=0)[:-9], r"cannot read .*a\.jsonl\.gz"),
        ("a.txt.zst", b"plain", r"cannot read .*a\.txt\.zst"),
        ("a.txt", "café".encode("utf-16"), r"a\.txt:1: this is not UTF-8"),
        ("a.txt", b" \n", r"there is no text in .*a\.txt"),
    ],
)
def test_bad_input_is_named_and_leaves_the_old_corpus(model, tmp_path, name, content, message):
    settings = {"tokenizer": model, "output": tmp_path / "out" / "c"}
    before = files(drivetrain.prepare(save(tmp_path / "good.jsonl", TEXTS), **settings).prefix)
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match="--overwrite"):
        drivetrain.prepare(tmp_path / name, **settings)
    with pytest.raises(InputError, match=message):
        drivetrain.prepare(tmp_path / name, overwrite=True, **settings)
    assert files(tmp_path / "out" / "c") == before and len(list((tmp_path / "out").iterdir())) == 2


def test_pretrain_prepares_text_itself_once_and_again_when_it_changes(model, tmp_path, cli):
    path = save(tmp_path / "a.jsonl", TEXTS)
    config = {"model.source": model, "data.max_length": 16, "data.split": "9,1", "data.cache": tmp_path / "cache"}
    prefix = drivetrain.prepare(path, tokenizer=model, output=tmp_path / "c").prefix
    expected = cli("inspect", "pretrain", config, {"data.train": prefix}, "--json")[1]
    first, second = (cli("inspect", "pretrain", config, {"data.train": path}, "--json") for _ in range(2))
    assert first[1] == second[1] == expected and len(expected.splitlines()) == 3
    assert "Tokenised" in first[2] and "Tokenised" not in second[2]
    assert cli("inspect", "pretrain", config, {"data.train": save(path, TEXTS[1:])}, "--json")[1] != expected
