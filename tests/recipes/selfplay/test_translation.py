"""Language codes, text in the layouts that people have, faults in candidates, and scores."""

import json
import os
import random
import re
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import sacrebleu
import torch

import drivetrain
from drivetrain.errors import InputError
from drivetrain.recipes.selfplay.translation import corpus
from drivetrain.recipes.selfplay.translation.evaluation import Scores, cases
from drivetrain.recipes.selfplay.translation.faults import fault
from drivetrain.recipes.selfplay.translation.languages import (
    Detector,
    Direction,
    direction,
    directions,
    language,
    languages,
)
from drivetrain.recipes.selfplay.translation.prompts import Draft, PromptFormat, TranslationRequest, one_line
from tests.support import corpora, tiny

pytest.importorskip("lingua")  # `make gpu-check` collects this file on machines without it
THREE = languages(["en", "de", "fr"])
DE, EN, FR = THREE
TEXTS = {
    "de": ["Ein Hund läuft.", "Zwei Katzen."],
    "en": ["A dog runs.", "Two cats."],
    "fr": ["Un chien court.", "Deux chats."],
}
OPENINGS = ("Voici la traduction :", "**Français**:", "Sure!", "Here is the translation.", "The French translation is")
NTREX = {
    "arb_Arab": "ar", "deu_Latn": "de", "eng_Latn": "en", "fra_Latn": "fr", "heb_Hebr": "he", "hin_Deva": "hi",
    "ita_Latn": "it", "kor_Hang": "ko", "por_Latn": "pt", "rus_Cyrl": "ru", "spa_Latn": "es", "ukr_Cyrl": "uk",
    "vie_Latn": "vi", "zho_Hans": "zh",
}  # fmt: skip


def folder_of(path, name="{flores}.txt", join=lambda lines: "\n".join(lines) + "\n", texts=TEXTS):
    for iso, lines in texts.items():
        file = path / name.format(iso=iso, flores=language(iso).code)
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(join(lines).encode())
    return str(path)


def test_codes_in_any_spelling():
    for code, iso in NTREX.items():
        assert {language(each).code for each in (code, code.upper(), code[:3], iso, f" {iso.upper()}")} == {code}
    assert [language(each).code for each in ("pt-BR", "German", "zh-TW", "ara")] == [
        "por_Latn", "deu_Latn", "zho_Hant", "arb_Arab",
    ]  # fmt: skip
    for unknown in ("xx", "deu_Cyrl", ""):
        with pytest.raises(InputError, match=f"unknown language code '{unknown}'"):
            language(unknown)


def test_directions_by_name():
    assert directions([], THREE) == directions(["all"], THREE) and len(directions([], THREE)) == 6
    assert directions(["x-x", "de2fr,eng_Latn-x"], THREE) == [(DE, FR), (FR, DE), (DE, FR), (EN, DE), (EN, FR)]
    for name, message in (
        ("de", "is no direction"),
        ("de-it", "there is no direction de-it"),
        ("de-de", "no direction"),
    ):
        with pytest.raises(InputError, match=message):
            directions([name], THREE)


@pytest.mark.parametrize(
    "name",
    [
        "{flores}.txt",
        "{iso}.TXT",
        "train.{iso}",
        "{flores}.devtest",
        "news.{iso}.txt",
        "{flores}/merged.txt",
        "{iso}/merge.txt",
    ],
)
@pytest.mark.parametrize(
    "join", ["\n".join, lambda lines: "\ufeff" + "\r\n".join(lines) + "\r\n\r\n", lambda lines: " \r".join(lines)]
)
def test_folders_as_people_save_them(tmp_path, name, join):
    folder = folder_of(tmp_path, name, join)
    for other in ("README.txt", "LICENSE.md", "._de.txt"):
        (tmp_path / other).write_text("Not a language.")
    expected = {language(iso): lines for iso, lines in TEXTS.items()}
    found = corpus.monolingual((folder,), [], None)
    assert {each: [line.text for line in lines] for each, lines in found.items()} == expected
    rows = corpus.references((folder,), [], None)
    assert [row.texts for row in rows] == [{each: lines[at] for each, lines in expected.items()} for at in (0, 1)]


def test_the_original_s_layouts(tmp_path):
    folder_of(tmp_path, "dataset/monolingual/{flores}/merged.txt")
    for root in (tmp_path, tmp_path / "dataset"):
        assert sorted(corpus.monolingual((str(root),), [], 1)) == THREE
    rows = [{"deu_Latn": "Hund", "eng_Latn": "dog", "ast_Latn": "perru"}, {"fra_Latn": "chat", "eng_Latn": "cat"}]
    pyarrow.parquet.write_table(pyarrow.table({"translation": rows}), tmp_path / "flores.parquet")
    found = corpus.references((str(tmp_path / "flores.parquet"),), THREE, None)
    assert [row.texts for row in found] == [{DE: "Hund", EN: "dog"}, {FR: "chat", EN: "cat"}]


def test_a_blank_line_or_a_unicode_separator_keeps_the_alignment(tmp_path):
    texts = {"de": ["eins", "", "drei\u2028vier", "fünf\rsechs\r\r"], "en": ["one", "two", "three four", "five"]}
    rows = corpus.references((folder_of(tmp_path, texts=texts),), [], None)
    assert [(case.source, case.reference) for case in cases(rows, [Direction(DE, EN)], "")] == [
        ("eins", "one"), ("drei\u2028vier", "three four"), ("fünf sechs", "five"),
    ]  # fmt: skip


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("fra_Latn.txt", b"one\ntwo\nthree\n", "not aligned: deu_Latn.txt has 2 lines, .* fra_Latn.txt has 3 lines"),
        ("fra_Latn.txt", b"two\n\n", "not aligned: .* fra_Latn.txt has 1 line"),
        ("xyz_Latn.txt", b"one\ntwo\n", "xyz_Latn.txt .*unknown language code 'xyz_Latn'"),
        ("de.txt", b"one\ntwo\n", "de.txt and .*deu_Latn.txt are both German"),
        ("fra_Latn.txt", "un\ndeux\n".encode("utf-16"), "fra_Latn.txt:1: this is not UTF-8"),
        ("fra_Latn.txt", "un\ndeçà\n".encode("cp1252"), "fra_Latn.txt:2: this is not UTF-8"),
    ],
)
def test_a_bad_folder_is_refused(tmp_path, file, content, message):
    folder = folder_of(tmp_path)
    (tmp_path / file).write_bytes(content)
    with pytest.raises(InputError, match=message):
        corpus.references((folder,), [], 1)


def test_an_unknown_code_as_an_ending_is_refused(tmp_path):
    (tmp_path / "valid.cz").write_text("one\ntwo\n")
    with pytest.raises(InputError, match="unknown language code 'cz'"):
        corpus.references((folder_of(tmp_path, "valid.{iso}"),), [], None)


@pytest.mark.parametrize("archive", [True, False])
def test_saved_weights_are_not_portuguese(tmp_path, archive):
    folder = folder_of(tmp_path, "train.{iso}")
    torch.save({}, tmp_path / "model.pt", _use_new_zipfile_serialization=archive)
    assert sorted(corpus.monolingual((folder,), [], None)) == THREE
    (tmp_path / "train.pt").write_text("Um cão corre.\n", "utf-8")
    assert corpus.monolingual((folder,), [], None)[language("pt")][0].text == "Um cão corre."


def test_named_languages_leave_other_files_alone(tmp_path):
    folder = folder_of(tmp_path)
    (tmp_path / "xyz_Latn.txt").write_text("one\n")
    assert corpus.references((folder,), [DE, EN], 1)[0].texts == {DE: "Ein Hund läuft.", EN: "A dog runs."}
    with pytest.raises(InputError, match="no file named after any of ita_Latn"):
        corpus.monolingual((folder,), [language("it")], None)


def test_a_text_is_never_read_as_a_template():
    text, way = r"{target} {0} \1 %s", direction("de", "fr")
    assert PromptFormat(("{source}|{text}|{target}:",), True).prompt(text, way) == f"German|{text}|French:"
    ask = TranslationRequest("c", way, None, (("a", "A"), ("b", "B")))
    assert PromptFormat(("{text} {target}:",), True).start(ask).prompt == "a French: A\n\nb French: B\n\nc French:"
    said = [message["content"] for message in PromptFormat(("{text} {target}:",), False).start(ask).messages]
    assert said == ["a French:", "A", "b French:", "B", "c French:"]
    assert one_line("a\u00a0! \r\n\n b\u2028c\x85") == "a\u00a0! b c"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Un homme en chemise bleue joue de la guitare dans la rue.", None),
        ("", "empty"),
        (Draft("Un homme en chemise bleue joue de la", stopped=False), "cut off"),
        ("Un homme.", "cut off"),
        ("Here is the translation: Un homme en chemise bleue joue de la guitare.", "chatty"),
        *((f"{opening} Un homme en chemise bleue joue de la guitare.", "chatty") for opening in OPENINGS),
        ("Un homme en chemise bleue joue de la guitare dans la rue. I hope this helps!", "chatty"),
        ("Un hombre con una camisa azul toca la guitarra en la calle.", "wrong language"),
        ("French: Un homme en chemise bleue joue de la guitare dans la rue.", "chatty"),
        ("Un homme en chemise bleue joue de la guitare. (Note: la rue est implicite)", "chatty"),
        ("Un homme en chemise bleue joue de la guitare.\nCette phrase parle d'un homme.", "chatty"),
        ("Un homme en chemise bleue joue de la guitare dans la rue. " * 3, "chatty"),
        ("ein Mann in einem blauen Hemd spielt auf der Straße Gitarre", "copied"),
        ("A man in a blue shirt is playing the guitar on the street.", "wrong language"),
        ("1234567890 1234567890 1234567890", "wrong language"),
    ],
)
def test_faults(text, expected):
    draft, source = (
        text if isinstance(text, Draft) else Draft(text),
        "Ein Mann in einem blauen Hemd spielt auf der Straße Gitarre.",
    )
    assert fault(draft, source, direction("de", "fr"), Detector(THREE)) == expected


def test_human_translations_in_fourteen_languages_are_rarely_faulted():
    if not (root := os.environ.get("DRIVETRAIN_TEST_DATA")):
        pytest.skip("DRIVETRAIN_TEST_DATA does not name a folder with data/ntrex")
    rows, among = corpus.references((str(Path(root, "data", "ntrex")),), [], None), languages(NTREX)
    assert len(rows) == 300 and sorted(rows[0].texts) == among
    detect = Detector(among)
    for way in directions(["en-x", "x-en", "zh-x", "x-ko"], among):
        found = [fault(Draft(row.texts[way.target]), row.texts[way.source], way, detect) for row in rows[:100]]
        assert found.count(None) >= 90, (str(way), found)


def test_scores_and_intervals_are_sacrebleu_s():
    rng, among = random.Random(0), languages(["en", "de", "zh"])
    rows = [corpus.ParallelRow("", {each: tiny.sentence(rng, 4, 9) + " 猫坐" for each in among}) for _ in range(12)]
    held = cases(rows, directions(["en-x", "de-zh"], among), "")
    ours, theirs = (
        [" ".join(w for w in c.reference.split() if rng.random() < kept) for c in held] for kept in (0.9, 0.6)
    )
    one, other = (Scores(held, texts, lambda text: "deu", {}) for texts in (ours, theirs))

    def plain(texts, way, drawn=range(12)):
        lines = [(text, case.reference) for text, case in zip(texts, held, strict=True) if str(case.direction) == way]
        said, wanted = zip(*(lines[row] for row in drawn), strict=True)
        bleu = sacrebleu.corpus_bleu(said, [wanted], tokenize="zh" if "zho" in way else "13a")
        return {"chrf": sacrebleu.corpus_chrf(said, [wanted]).score, "bleu": bleu.score}

    table, ways = one.table(), ["eng_Latn-deu_Latn", "eng_Latn-zho_Hans", "deu_Latn-zho_Hans"]
    assert list(table) == [*ways, "en-x", "x-x", "all"]
    for way in ways:
        assert table[way] == pytest.approx(plain(ours, way) | {"off_target": 100 * ("zho" in way)})
    assert table["en-x"]["chrf"] == pytest.approx((table[ways[0]]["chrf"] + table[ways[1]]["chrf"]) / 2)
    assert [re.search(r"tok:(\w+)|chrF", each)[0] for each in one.signatures] == ["chrF", "tok:13a", "tok:zh"]

    draws = ([rng.randrange(12) for _ in range(12)] for _ in range(150))
    is_rank0 = [plain(ours, ways[0], drawn)["chrf"] - plain(theirs, ways[0], drawn)["chrf"] for drawn in draws]
    low, high = one.intervals(other, 0)[ways[0]]["chrf"]
    assert (low, high) == pytest.approx(np.percentile(is_rank0, [2.5, 97.5]), abs=0.15 * (high - low))
    assert json.dumps(one.intervals(one, 0)["all"]["chrf"]) == "[0.0, 0.0]"


@pytest.mark.parametrize("setting", ["isolate", "mask_eod", "reset_positions"])
def test_a_corpus_whose_documents_end_in_another_id_needs_data_eod(tmp_path, setting):
    tokenizer = tiny.make_tokenizer()
    tokenizer.eos_token = "<|im_end|>"
    corpora.write(tmp_path / "text", [[5, 6, 7, 0]] * 9)
    settings = {"model.source": tiny.make_model(tmp_path / "model", tokenizer=tokenizer)}
    settings |= {"data": {"train": tmp_path / "text", "max_length": 8, "cache": tmp_path / "cache", setting: True}}
    with pytest.raises(drivetrain.InputError, match=r"end in the id 0, .* end token is 2; set data\.eod to 0"):
        drivetrain.inspect("pretrain", settings)
    assert drivetrain.inspect("pretrain", settings, {"data.eod": 0})
