"""`convert`'s tokenizers and destinations, a run's own checkpoints, and training straight from Megatron's."""

import json
import random
import shutil

import pytest
import sentencepiece
import torch
from safetensors.torch import load_file
from transformers import AutoTokenizer

import drivetrain
from tests.support import megatron, tiny
from tests.support.megatron import Layout

TEXTS = ["the red cat sings", "why  no\nriver", "Stone é, 12!"]


@pytest.fixture
def saved(model, tmp_path):
    return megatron.checkpoint(tmp_path / "saved", model, Layout(tp=2))


@pytest.fixture
def bare(model, tmp_path):
    """Its recorded tokenizer is on another machine."""
    return megatron.checkpoint(tmp_path / "bare", model, tokenizer_model="/elsewhere/tokenizer")


def weights(folder):
    return load_file(folder / "model.safetensors")


def assert_trimmed(folder, size, eos):
    config = tiny.oracle(folder).config
    assert (config.vocab_size, config.eos_token_id, config.pad_token_id) == (size, eos, None)


def test_without_a_tokenizer_the_padding_stays(bare, tmp_path, cli):
    code, _, messages = cli("convert", bare, tmp_path / "model")
    assert code == 0 and "keeps its padding" in messages and "TP 1" in messages and "4 heads of 8" in messages
    assert_trimmed(tmp_path / "model", tiny.VOCAB + megatron.PADDING, None)


def test_a_vocabulary_with_merges(model, bare, tmp_path):
    original, folder = tiny.make_tokenizer(), tmp_path / "words"
    folder.mkdir()
    vocabulary, merges = original.backend_tokenizer.model.save(str(folder))
    for path in folder.iterdir():  # as an editor on Windows leaves them
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    files = {
        "vocab_file": shutil.copy(vocabulary, tmp_path / "a.json"),
        "merge_file": shutil.copy(merges, tmp_path / "b"),
    }
    recorded = {key: str(path) for key, path in files.items()} | {"tokenizer_model": None}
    sources = [(bare, folder), (bare, vocabulary), (megatron.checkpoint(tmp_path / "saved", model, **recorded), None)]
    for number, (source, tokenizer) in enumerate(sources):
        converted = drivetrain.convert(source, tmp_path / str(number), tokenizer=tokenizer)
        assert AutoTokenizer.from_pretrained(converted)(TEXTS).input_ids == original(TEXTS).input_ids
        assert_trimmed(converted, len(original), 0)


@pytest.mark.parametrize("kind", ["bpe", "unigram"])
def test_a_sentencepiece_model(kind, bare, tmp_path):
    rng, path = random.Random(0), tmp_path / "pieces.spm"
    with path.open("wb") as file:
        lines = (tiny.sentence(rng) for _ in range(200))
        settings = {"model_type": kind, "vocab_size": 300, "byte_fallback": True, "hard_vocab_limit": False}
        sentencepiece.SentencePieceTrainer.train(sentence_iterator=lines, model_writer=file, minloglevel=2, **settings)
    original = sentencepiece.SentencePieceProcessor(model_file=str(path))
    converted = drivetrain.convert(bare, tmp_path / "model", tokenizer=path)
    assert AutoTokenizer.from_pretrained(converted)(TEXTS).input_ids == original.encode(TEXTS)
    assert_trimmed(converted, original.vocab_size(), original.eos_id())


@pytest.mark.parametrize("complete", [True, False])
def test_a_tokenizers_own_code_is_copied_and_not_run(complete, model, tmp_path, cli):
    folder = shutil.copytree(model, tmp_path / "words")
    (folder / "own.py").write_text(f"open({str(tmp_path / 'mark')!r}, 'w')")
    tiny.edit_json(
        folder / "tokenizer_config.json", tokenizer_class="Own", auto_map={"AutoTokenizer": ["own.Own", None]}
    )
    if not complete:
        (folder / "tokenizer.json").rename(folder / "own.tiktoken")
    saved = megatron.checkpoint(tmp_path / "saved", model, tokenizer_model=str(folder))
    named = ["--tokenizer", folder / "tokenizer.json"] * complete
    code, _, messages = cli("convert", saved, tmp_path / "model", *named)
    assert code == 0 and "was not run" in messages and not (tmp_path / "mark").exists()
    for name in ("own.py", "tokenizer_config.json", "tokenizer.json" if complete else "own.tiktoken"):
        assert (tmp_path / "model" / name).read_bytes() == (folder / name).read_bytes()
    assert_trimmed(tmp_path / "model", *(len(tiny.make_tokenizer()), 0) if complete else (416, None))


def test_a_tokenizer_that_does_not_fit_is_refused(bare, tmp_path, cli):
    (large := tiny.make_tokenizer()).add_tokens([f"<{number}>" for number in range(100)])
    large.save_pretrained(tmp_path / "large")
    (tmp_path / "notes.txt").write_text("words")
    for name, message in (
        ("large", "has only 416 rows"),
        ("notes.txt", "no SentencePiece model"),
        ("bare", "no token"),
    ):
        code, _, messages = cli("convert", bare, tmp_path / "model", "--tokenizer", tmp_path / name)
        assert code == 2 and message in messages and not (tmp_path / "model").exists()


@pytest.mark.parametrize("multiple", [72, 128])
def test_cutting_more_than_padding_is_said(multiple, model, tmp_path, cli):
    saved = megatron.checkpoint(tmp_path / "saved", model, make_vocab_size_divisible_by=multiple)
    assert ("more than padding is cut" in cli("convert", saved, tmp_path / "model")[2]) == (multiple == 72)


def test_a_tokenizer_far_smaller_than_the_vocabulary_is_refused(model, config, tmp_path, cli):
    saved = megatron.checkpoint(tmp_path / "saved", model, make_vocab_size_divisible_by=64)
    code, _, messages = cli("convert", saved, tmp_path / "model")
    assert code == 2 and "was trained with 353 or more" in messages and not (tmp_path / "model").exists()
    with pytest.raises(drivetrain.InputError, match="was trained with 353 or more"):
        drivetrain.sft(config, {"model.source": saved})


def test_a_destination_must_be_new_or_empty(saved, tmp_path, cli):
    (folder := tmp_path / "model").mkdir()
    (folder / "notes.txt").write_text("mine")
    for destination, message in ((folder, "such as notes.txt"), (folder / "notes.txt/model", "is not a folder")):
        code, _, messages = cli("convert", saved, destination)
        assert code == 2 and message in messages and (folder / "notes.txt").read_text() == "mine"
    (folder / "notes.txt").unlink()
    (tmp_path / "link").symlink_to(folder)
    assert cli("convert", saved, tmp_path / "link")[0] == 0 and weights(folder)


@pytest.mark.parametrize("own", [{}, {"lora.rank": 2}, {"model.add_tokens": ["<new>"]}])
def test_sft_from_a_checkpoint_equals_sft_from_its_conversion(own, config, saved, tmp_path):
    sources = saved, drivetrain.convert(saved, tmp_path / "converted")
    runs = [drivetrain.sft(config, own, {"model.source": s, "run.dir": tmp_path / f"{s.name}-run"}) for s in sources]
    assert tiny.untimed(runs[0].folder) == tiny.untimed(runs[1].folder)
    tiny.assert_identical(*(weights(run.model) for run in runs))
    for name in ("generation_config.json", "tokenizer.json"):
        assert (runs[0].model / name).read_text() == (runs[1].model / name).read_text()
    if "lora.rank" in own:
        merged = drivetrain.convert(runs[0].folder / "adapter", tmp_path / "merged")
        torch.testing.assert_close(weights(merged), weights(runs[0].model))


def test_generating_from_a_checkpoint_under_a_layout(model_of, tmp_path):
    saved = megatron.checkpoint(tmp_path / "saved", model_of("mixtral"), Layout(legacy=True, tp=2, ep=4))
    converted, settings = (
        drivetrain.convert(saved, tmp_path / "model"),
        {"precision": "fp32", "sampling.max_new_tokens": 8},
    )
    layout = {"parallel.workers": 2, "parallel.pp": 2}
    found = drivetrain.generate(saved, TEXTS, settings=settings | layout)
    assert found == drivetrain.generate(converted, TEXTS, settings=settings)


@pytest.mark.parametrize("own", [{}, {"lora.rank": 2}, {"parallel.workers": 2, "parallel.tp": 2}])
def test_any_step_of_a_run_is_exported(own, config, tmp_path, cli):
    settings = config | own | {"optim.schedule": "constant", "run.save_every": 1, "run.keep": 3}
    drivetrain.sft(settings, {"train.steps": 3, "run.stop_at": 2})
    for path in tmp_path.glob("run/checkpoints/*/exp_avg*"):
        path.unlink()
    expected = drivetrain.sft(
        settings, {"train.steps": 1, "run.dir": tmp_path / "short", "parallel": {"workers": 1, "tp": 1}}
    )
    first = drivetrain.convert(tmp_path / "run", tmp_path / "first", iteration=1)
    torch.testing.assert_close(
        weights(first), weights(expected.model), rtol=0, atol=1e-3 if "parallel.tp" in own else 0
    )
    assert (first / "config.json").read_text() == (expected.model / "config.json").read_text()
    last, second = (
        weights(drivetrain.convert(tmp_path / source, tmp_path / name))
        for source, name in (("run", "last"), ("run/checkpoints/step-000002", "second"))
    )
    tiny.assert_identical(last, second)
    assert (
        "no checkpoint of step 3; it has 1, 2" in cli("convert", tmp_path / "run", tmp_path / "x", "--iteration", 3)[2]
    )


@pytest.fixture
def onward(model, tmp_path):
    """Megatron has taken three steps of 4 samples."""
    recorded = {"consumed_train_samples": 12, "seed": 1234, "seq_length": 16, "train_iters": 6, "global_batch_size": 4}
    rng = random.Random(0)
    return {
        "model.source": megatron.checkpoint(tmp_path / "saved", model, **recorded),
        "data.train": tiny.write_jsonl(tmp_path / "text.jsonl", [{"text": tiny.sentence(rng)} for _ in range(99)]),
        "data.max_length": 16, "data.cache": tmp_path / "cache", "run.dir": tmp_path / "run",
        "train.steps": 6, "train.batch_size": 4, "train.seed": 1234, "train.precision": "fp32", "train.device": "cpu",
        "optim.lr": 1e-2, "optim.schedule": "cosine", "train.resume_source": True,
    }  # fmt: skip


def test_pretraining_goes_on_with_megatrons_next_samples_and_rate(onward, tmp_path, cli):
    anew = {"train.resume_source": False, "run.dir": tmp_path / "anew"}
    assert (
        drivetrain.inspect("pretrain", onward, count=99) == drivetrain.inspect("pretrain", onward, anew, count=99)[12:]
    )
    code, _, messages = cli("pretrain", onward, {"run.stop_at": 4})
    assert code == 0 and "moments start anew" in messages and "warning" not in messages
    lines, whole = tiny.metrics(tmp_path / "run"), tiny.metrics(drivetrain.pretrain(onward, anew).folder)
    assert [(line["step"], line["lr"]) for line in lines] == [(4, whole[3]["lr"])]

    # Adam's first update moves a weight by the rate, which it would not if its steps were counted from Megatron's.
    before, after = (weights(drivetrain.convert(tmp_path / n, tmp_path / f"{n}-model")) for n in ("saved", "run"))
    moved = (after["model.norm.weight"] - before["model.norm.weight"]).abs()
    torch.testing.assert_close(moved, torch.full_like(moved, lines[0]["lr"]), rtol=1e-2, atol=0)

    assert "warning" not in cli("pretrain", onward)[2]
    straight = drivetrain.pretrain(onward, {"run.dir": tmp_path / "straight"})
    tiny.assert_identical(weights(tmp_path / "run/model"), weights(straight.model))
    assert json.loads((straight.folder / "config.json").read_text())["total_steps"] == 6


def test_going_on_with_other_settings_is_explained(onward, model, cli):
    for changes, message in (
        ({"train.steps": 3}, "count from Megatron's first step"),
        ({"train.batch_size": 5}, "no whole number of this run's batches"),
        ({"model.source": model}, "needs the weights of a Megatron checkpoint"),
    ):
        code, _, messages = cli("pretrain", onward | changes)
        assert code == 2 and message in messages
    code, _, messages = cli("pretrain", onward | {"train.seed": 0, "train.batch_size": 6, "train.steps": 4})
    assert code == 0 and "train.seed is 0, and Megatron's was 1234" in messages and "count as 2 steps" in messages


def test_a_migrated_command_goes_on_from_its_checkpoint(onward, tmp_path):
    vocabulary, merges = tiny.make_tokenizer().backend_tokenizer.model.save(str(tmp_path), "gpt2")
    migration = drivetrain.migrate(
        command=f"""python pretrain_gpt.py --load {onward["model.source"]} --data-path {onward["data.train"]}
        --vocab-file {vocabulary} --merge-file {merges} --seq-length 16 --micro-batch-size 2 --global-batch-size 4
        --train-iters 6 --lr 1e-3 --split 1,0,0""".replace("\n", " ")
    )
    (tmp_path / "run.toml").write_text(migration.toml)
    run = drivetrain.pretrain(tmp_path / "run.toml", {key: onward[key] for key in ("run.dir", "data.cache")})
    assert [line["step"] for line in tiny.metrics(run.folder)] == [4, 5, 6]


def test_a_finished_run_needs_its_source_no_more(onward, tmp_path):
    run = drivetrain.pretrain(onward, {"mtp.depth": 1, "data.eod": 5})
    shutil.rmtree(onward["model.source"])
    converted = drivetrain.convert(run.folder, tmp_path / "model")
    tiny.assert_identical(weights(converted), weights(run.model))
    for name in ("config.json", "generation_config.json", "tokenizer.json"):
        assert json.loads((converted / name).read_text()) == json.loads((run.model / name).read_text())
