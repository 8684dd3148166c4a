"""Seeded damage to valid input. Each parser gives a result or an InputError, and agrees with a library that has one.

DRIVETRAIN_FUZZ=100 makes every test run a hundred times as long.
"""

import csv
import gzip
import io
import json
import os
import pickle
import random
import time
from contextlib import suppress
from datetime import date

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import drivetrain
from drivetrain import InputError
from drivetrain.checkpoints.megatron.pickles import read_archive, read_pickle
from drivetrain.cli.arguments import parse
from drivetrain.config.corpus import CorpusConfig
from drivetrain.config.data import DataConfig
from drivetrain.config.loading import flag_value, keys, load_config
from drivetrain.data.chat.render import Renderer
from drivetrain.data.corpus.cache import Cache
from drivetrain.data.corpus.documents import read_chunks
from drivetrain.data.corpus.indexed import IndexedDataset
from drivetrain.data.corpus.listing import with_listed
from drivetrain.data.dataset import RowEncoder
from drivetrain.data.readers import files, json_values
from drivetrain.data.readers.row_formats import Dropped
from drivetrain.data.row_cache.records import decode, encode
from drivetrain.recipes.registry import RECIPES
from tests.support import corpora, tiny
from tests.support.scripts import LAUNCH, SCRIPTS

SCALE = int(os.environ.get("DRIVETRAIN_FUZZ", 1))
LETTERS = ['"', ",", ";", "\t", "\n", "\r\n", "\\", " ", "a", "the cat", "é", "🙂", "\u2028", "{", "]", "0", "#", "."]
ODD = [None, True, 0, -1, 1.5, 1e308, float("inf"), 10**30, "", " ", "\ud800", [], {}, [[]], [None], {"": {}}]


def seeded(count):
    """A generator for each case, none of which may stall."""
    for seed in range(count * SCALE):
        began = time.process_time()
        print(seed)
        yield random.Random(seed)
        assert time.process_time() - began < 5


def text(rng, longest=6):
    return "".join(rng.choices(LETTERS, k=rng.randint(0, longest)))


def value(rng, depth=3):
    kind = rng.randrange(5 if depth else 3)
    if kind < 3:
        return text(rng) if kind else rng.choice([None, False, -12.5e-7, 1234567890123456789012, float("-inf")])
    items = [value(rng, depth - 1) for _ in range(rng.randrange(4))]
    return items if kind == 3 else {text(rng): item for item in items}


def damaged(rng, content, read_chunks=LETTERS):
    """Up to three insertions, deletions, repetitions or cuts, in text or bytes."""
    for _ in range(rng.randint(1, 3)):
        start = rng.randint(0, len(content))
        end = start + rng.choice([1, 1, 2, 8])
        new = rng.choice(read_chunks) if isinstance(content, str) else rng.randbytes(rng.choice([1, end - start]))
        middle = rng.choice([new, new, new + content[start:end], new[:0], content[start:end] * rng.choice([2, 300])])
        content = content[:start] + middle + content[end:] if rng.random() < 0.95 else content[:start]
    return content


def overwritten(rng, content):
    """For formats that would notice any change of length at once."""
    content = bytearray(content)
    for _ in range(rng.randint(1, 3)):
        content[rng.randrange(len(content))] = rng.choice([0, 1, 127, 255, rng.randrange(256), rng.randrange(256)])
    return bytes(content)


def outcome(function, *arguments, refusal=InputError):
    try:
        return function(*arguments)
    except refusal:
        return None


def rows_in(path, content):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return [row.written for _, row in files.read_rows(path)]


def test_json_arrays_are_those_of_json_wherever_the_parts_end(monkeypatch):
    monkeypatch.setattr(json_values, "_STEP", 1)

    def ours(content, size):
        parts = (content[at : at + size] for at in range(0, len(content), size))
        try:
            return list(json_values.json_values(parts, "a"))
        except InputError as error:
            return str(error)

    for rng in seeded(1000):
        items = [value(rng) for _ in range(rng.randrange(6))]
        content = json.dumps(items, indent=rng.choice([None, 1]), ensure_ascii=rng.random() < 0.5)
        if rng.random() < 0.7:
            content = "[" + damaged(rng, content[1:], [each for each in LETTERS if each != "\u2028"])
        whole = ours(content, len(content))
        assert ours(content, rng.randint(1, 9)) == whole  # also the lines, and a message's column
        try:
            expected = json.loads(content)
        except json.JSONDecodeError as error:
            assert "\u2028" in content or whole.startswith(f"a:{error.lineno}: not valid JSON at column {error.colno},")
        except (RecursionError, ValueError):
            assert isinstance(whole, str)
        else:
            assert [item for _, item in whole] == expected


def ambiguous(path, separator):
    """Whether a TSV is refused because each line of some quoted cell could also be a whole row."""
    with pytest.raises(InputError, match="these lines may be one row or"):
        list(files.read_rows(path))
    return separator == "\t"


def test_tables_are_those_that_csv_wrote_or_reads(tmp_path):
    for rng in seeded(500):
        separator, header = rng.choice(",;\t"), ["prompt", "completion", "note"][: rng.randint(2, 3)]
        rows = [[f"{text(rng)}x", *(text(rng) for _ in header[1:])] for _ in range(rng.randint(1, 4))]
        style = {"delimiter": separator, "quoting": rng.choice([csv.QUOTE_ALL, csv.QUOTE_MINIMAL])}
        csv.writer(written := io.StringIO(), **style).writerows([header, *rows])
        path, content = tmp_path / rng.choice(["a.csv", "a.tsv"]), written.getvalue()
        found = outcome(rows_in, path, content)
        assert found == [dict(zip(header, row, strict=True)) for row in rows] or ambiguous(path, separator)

        top, _, body = content.partition("\n")
        found = outcome(rows_in, path, content := f"{top}\n{damaged(rng, body)}")
        with suppress(csv.Error):
            cells = list(csv.reader(io.StringIO(content, newline=""), delimiter=separator, strict=True))[1:]
            filled = [row for row in cells if "".join(row).strip()]
            if all(len(row) >= len(header) and not any(row[len(header) :]) for row in filled):
                assert found == [dict(zip(header, row, strict=False)) for row in filled] or ambiguous(path, separator)
            else:
                assert found is None


def test_plain_text_has_the_lines_and_documents_of_split(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_PART", 3)
    for rng in seeded(500):
        content = damaged(rng, text(rng, 30), [*LETTERS, "\r"]) + "\n"
        (path := tmp_path / "a.txt").write_bytes(content.encode())
        expected = [" ".join(map(str.strip, line.split("\r"))).strip() for line in content.split("\n")[:-1]]
        assert list(files.read_lines(path)) == expected
        unix = content.replace("\r\n", "\n").replace("\r", "\n")
        assert [piece.text for piece in read_chunks(path, "", "file")] == [unix if unix.strip() else ""]
        lines = [line for piece in read_chunks(path, "", "paragraph") for line in piece.text.split("\n")]
        assert lines == [line for line in unix.split("\n") if line.strip()]


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv", "a.tsv", "a.jsonl.gz", "a.parquet"])
def test_damaged_bytes_give_rows_or_a_message(tmp_path, name):
    rows = [{"prompt": [{"role": "user", "content": "é" * n}], "day": date(2020, 1, n), "n": n} for n in (1, 2, 3)]
    lines = "".join(json.dumps(row, default=str, ensure_ascii=False) + "\n" for row in rows).encode()
    pq.write_table(pa.Table.from_pylist(rows), table := io.BytesIO(), compression="none")
    content = {
        "a.csv": 'sep=,\nprompt,n\n"a,\n""b""",1\né,2\nc,3\n'.encode(),
        "a.tsv": b'prompt\tn\n"a" b\t1\n"c"\t2\nd\t3\n',
        "a.jsonl.gz": gzip.compress(lines, mtime=0),
        "a.parquet": table.getvalue(),
    }.get(name, lines)
    assert len(rows_in(tmp_path / name, content)) == 3
    found = [outcome(rows_in, tmp_path / name, rng.choice([damaged, overwritten])(rng, content)) for rng in seeded(200)]
    assert 0 < found.count(None) < len(found)


def test_rows_of_any_shape_give_an_example_or_a_message():
    call = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
    user, bot = {"role": "user", "content": "why"}, {"role": "assistant", "content": [{"type": "text", "text": "no"}]}
    shared = [{"from": "human", "value": "a"}, {"from": "function_call", "value": json.dumps(call)}]
    valid = [
        {"messages": [user, {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": {}}, bot]},
        {"conversations": shared, "tools": [call], "system": "s", "chat_template_kwargs": {"a": 1}},
        {"instruction": "a", "input": "b", "output": "c", "history": [["d", "e"]]},
        {"prompt": [user], "completion": [bot], "chosen": [bot], "rejected": "no", "win_rate": 0.5},
        {"chosen": [user, bot], "rejected": [user, bot, user, bot]},
        {"text": "a", "chosen": "the cat", "rejected": "the dog"},
    ]
    names = [*{name: None for row in (*valid, user, shared[0]) for name in row}, "tool_calls", "weight", "tokenize"]

    def changed(rng, item):
        if not (item and isinstance(item, dict | list)) or rng.random() < 0.15:
            return rng.choice([rng.choice(ODD), value(rng), json.dumps(item), [item], user, [bot], "assistant"])
        if isinstance(item, list):
            at = rng.randrange(len(item))
            return [*item[:at], *[changed(rng, item[at])] * rng.randrange(3), *item[at + 1 :]]
        name = rng.choice([*item, *item, rng.choice(names)])
        return {**item, name: changed(rng, item.get(name))}

    tokenizer, used = tiny.make_tokenizer(), 0
    readers = [
        RowEncoder(Renderer(tokenizer, len(tokenizer), {}), DataConfig(train="-", raw=raw), 2048)
        for raw in (False, True)
    ]
    for rng in seeded(1000):
        row, reader = rng.choice(valid), rng.choice(readers)
        for name in rng.choices([*row, *row, *row, rng.choice(names)], k=rng.randint(1, 2)):
            row = row | {name: changed(rng, row.get(name))}
        for convert in (reader.supervised, reader.rated_pair, reader.prompt):
            if example := outcome(convert, files.FileRow(row, row), set(), refusal=(InputError, Dropped)):
                again = decode(encode(example))
                assert again.extras() == example.extras()
                assert again.as_given if convert == reader.prompt else min(again.lengths) > 0
                used += 1
    assert used > 500


def test_flags_and_config_files_give_a_config_or_a_message(tmp_path):
    marks = [*LETTERS, "[", "=", "'", "-", "1e999", "nan", "9" * 30, "~", "\0"]
    base = {"model.source": "m", "data.train": "d"}
    values = ["3", "true", "0.5", "[1, 2]", '["a", "b"]', "{ a = 1 }", "a/b", "2020-01-01", "95,5", '[{ path = "a" }]']
    known, accepted = {kind: [key for key, _ in keys(kind)] for kind in (r.config for r in RECIPES.values())}, 0
    for rng in seeded(1500):
        kind = rng.choice(list(known))
        key, given = rng.choice(known[kind]), rng.choice(values)
        key = rng.choice([key, key, key, key.rpartition(".")[0], f"{key}.a", damaged(rng, key, marks)])
        given = rng.choice([given, damaged(rng, given, marks), json.dumps(rng.choice(ODD))])
        own = base | ({"reward.function": "exact_answer"} if "reward" in kind.model_fields else {})
        from_flag = outcome(load_config, kind, own, {key: flag_value(kind, key, given)})
        (tmp_path / "a.toml").write_text(f"{key} = {given}\n", "utf-8")
        from_file = outcome(load_config, kind, own, tmp_path / "a.toml")
        if from_file and key in known[kind] and not set(given) & set("#\n"):
            assert from_flag == from_file
            accepted += 1
    assert accepted > 20


def test_command_lines_give_arguments_or_a_message():
    words = ["--optim.lr", "3", "--data.shuffle", "--", "-", "--=", "--count", "--json=1", "a.toml", "sft", "--prompt"]
    found = []
    for rng in seeded(15):
        line = [rng.choice([word, damaged(rng, word)]) for word in rng.choices(words, k=rng.randrange(5))]
        found.append(outcome(parse, [rng.choice(["sft", "inspect", "generate", "migrate"]), *line]))
    assert 0 < found.count(None) < len(found)


def test_blends_give_their_words_or_a_message(tmp_path):
    settings, found = CorpusConfig(blend=str(path := tmp_path / "blend")), []
    for rng in seeded(300):
        weights, names = [rng.randint(1, 99) / 10 for _ in range(3)], ["web", "a/b#c", "é{1}"]
        words = [word for pair in zip(weights, names, strict=True) for word in pair]
        plain = "".join(f"{word}{rng.choice([' ', chr(9), chr(10), ' # note' + chr(10)])}" for word in words)
        path.write_text(content := rng.choice([plain, json.dumps({"train": words, "test": None})]), "utf-8")
        listed = with_listed(settings)
        assert ([source.path for source in listed.train], list(listed.weights)) == (names, weights)
        odd = json.dumps({"train": words, rng.choice(["train", "valid"]): rng.choice([*ODD, [10**400, "a"]])})
        path.write_text(rng.choice([odd, damaged(rng, content, [*LETTERS, "-", "e999", "nan"])]), "utf-8")
        found.append(outcome(with_listed, settings))
    assert 0 < found.count(None) < len(found)


def test_a_damaged_index_is_refused_or_still_covers_its_tokens(tmp_path):
    documents = corpora.documents(4)
    prefix, refused = corpora.write(tmp_path / "c", documents), 0
    content = (index := tmp_path / "c.idx").read_bytes()
    for number, rng in enumerate(seeded(200)):
        index.write_bytes(rng.choice([damaged, overwritten, overwritten])(rng, content))
        if corpus := outcome(IndexedDataset, prefix, Cache(tmp_path / str(number))):
            runs = [(corpus.offset(at), int(length)) for at, length in enumerate(corpus.lengths)]
            assert corpus.read(runs).tobytes() == (tmp_path / "c.bin").read_bytes()
        refused += not corpus
    assert refused > 150


@pytest.mark.filterwarnings("ignore:invalid escape sequence")
@pytest.mark.parametrize("protocol", [0, 2, 4])
def test_damaged_pickles_give_a_value_or_a_message(tmp_path, protocol):
    plain = {"names": [f"layer {n}" for n in range(300)], "sizes": [(n, 2**n, n / 3) for n in range(70)], "é": None}
    (path := tmp_path / "a").write_bytes(pickle.dumps(plain, protocol))
    assert read_pickle(path) == plain
    content, found = pickle.dumps({"size": torch.Size([1, 2]), "day": date.min, "b": [b"x", {3}, 2**70]}, protocol), []
    for rng in seeded(500):
        path.write_bytes(rng.choice([damaged, overwritten])(rng, content))
        found.append(outcome(read_pickle, path) is None)
    assert 0 < sum(found) < len(found)


def test_a_damaged_archive_never_gives_another_tensor(tmp_path):
    torch.save({"a": torch.arange(6.0)}, path := tmp_path / "a.pt")
    content, refused = path.read_bytes(), 0
    for rng in seeded(300):
        path.write_bytes(overwritten(rng, content))
        tensor = outcome(lambda: read_archive(path)["a"].read())
        assert tensor is None or tensor.tolist() == list(range(6))
        refused += tensor is None
    assert refused > 50
    size = content.rindex(b"PK\x01\x02", 0, content.rindex(b"a/data/0")) + 24
    path.write_bytes(content[:size] + b"\x7f" + content[size + 1 :])
    with pytest.raises(InputError, match="two sizes"):
        read_archive(path)


def test_damaged_scripts_give_a_config_or_a_message(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    marks = [*"\"'`\\$(){}[]<>|&;!*?#=:%/-+@~^,.0 \n", "$((", "${", "<<", "[[", "9" * 30, "fi", "done", "é"]
    found = []
    for rng in seeded(300):
        script = damaged(rng, rng.choice(SCRIPTS), marks) + rng.choice([LAUNCH, damaged(rng, LAUNCH, marks)])
        found.append(outcome(lambda script: drivetrain.migrate(command=script, devices=1).toml, script))
    assert 0 < found.count(None) < len(found) and not list(tmp_path.iterdir())
