"""Whole runs: what they write, how they resume, and how they fail."""

import errno
import json
import math
import os
import shutil
import zlib
from contextlib import suppress
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from safetensors.torch import load_file
from torch._inductor.exc import InvalidCxxCompiler

import drivetrain
from drivetrain import InputError, RunError, storage
from drivetrain.config.loading import load_config
from drivetrain.engine.engine import Engine
from drivetrain.recipes.sft.config import SftConfig
from drivetrain.training.folder import RunFolder
from tests.support import tiny
from tests.support.marks import slow
from tests.support.paths import SAVED

# Three steps an epoch, so seven steps cross two epoch boundaries.
LONG = {"train.steps": 7, "optim.warmup_steps": 2, "optim.schedule": "cosine", "optim.weight_decay": 0.1}


class Crash(BaseException):
    pass


def final_state(folder):
    last = sorted((folder / "checkpoints").glob("step-*"))[-1]
    files = [*last.glob("*.safetensors"), *(folder / "model").glob("*.safetensors")]
    return {f"{f.parent.name}/{f.name}/{name}": tensor for f in files for name, tensor in load_file(f).items()}


def timeless(folder):
    return [{key: value for key, value in line.items() if key != "seconds"} for line in tiny.metrics(folder)]


def assert_same_run(found, expected):
    tiny.assert_identical(final_state(found), final_state(expected))
    assert timeless(found) == timeless(expected)


def snapshot(folder):
    return {path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in folder.rglob("*")}


@pytest.mark.parametrize(
    ("recipe", "variant", "precision"),
    [
        slow("sft", "llama", "fp32"),
        ("sft", "qwen2-moe", "bf16"),
        ("dpo", "mixtral", "fp32"),
        slow("dpo", "qwen3", "bf16"),
    ],
)
def test_stopping_at_every_step_changes_no_bit(config, pair_config, model_of, tmp_path, recipe, variant, precision):
    config = (config if recipe == "sft" else pair_config) | LONG | {"model.source": model_of(variant)}
    config |= {"train.precision": precision, "data.split": "9,2", "run.eval_every": 2, "run.keep": 1}
    train = getattr(drivetrain, recipe)
    whole = train(config, {"run.dir": tmp_path / "whole"})
    for step in range(1, 7):
        assert train(config, {"run.stop_at": step}) == drivetrain.RunResult(tmp_path / "run", step, None)
    assert_same_run(train(config).folder, whole.folder)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_gpu_run_resumes_to_within_rounding_and_moves_to_the_cpu(pair_config, tmp_path, precision):
    config = pair_config | LONG | {"train.device": "cuda", "train.precision": precision, "optim.lr": 1e-3}
    whole = drivetrain.dpo(config, {"run.dir": tmp_path / "whole"})
    drivetrain.dpo(config, {"run.stop_at": 2})
    drivetrain.dpo(config, {"run.stop_at": 5})
    losses = [
        [line["loss"] for line in tiny.metrics(run.folder)]
        for run in (drivetrain.dpo(config, {"train.device": "cpu"}), whole)
    ]
    assert losses[0] == pytest.approx(losses[1], abs=1e-5 if precision == "fp32" else 1e-2)


def test_a_run_follows_a_plain_training_loop(config):
    config |= {"train.epochs": 2, "optim.eps": 1e-4, "optim.schedule": "constant", "data.shuffle": False}
    lines, rows = tiny.metrics(drivetrain.sft(config).folder), drivetrain.inspect("sft", config, count=99)
    plain = tiny.oracle(config["model.source"])
    optimizer = torch.optim.AdamW(plain.parameters(), lr=1e-2, eps=1e-4, weight_decay=0)
    assert [line["step"] for line in lines] == [1, 2, 3, 4, 5, 6]
    for line, start in zip(lines, (0, 4, 8, 0, 4, 8), strict=True):
        batch = rows[start : start + 4]
        logits = torch.cat([plain(torch.tensor([row["tokens"]])).logits[0] for row in batch])
        labels = torch.tensor([-100 if target is None else target for row in batch for target in row["targets"]])
        (loss := torch.nn.functional.cross_entropy(logits, labels)).backward()
        norm = torch.nn.utils.clip_grad_norm_(plain.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        expected = {"loss": loss.item(), "grad_norm": norm.item(), "lr": 1e-2, "tokens": len(labels) - len(batch)}
        assert {key: line[key] for key in expected} == pytest.approx(expected, rel=1e-5)
        assert line["seconds"] > 0


@pytest.mark.parametrize(("loss", "nll_weight"), [("sigmoid", 0), ("ipo", 0), ("sppo_hard", 0), ("sigmoid", 0.5)])
def test_dpo_equals_trl(pair_config, model, model_of, tmp_path, loss, nll_weight):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    # TRL also trains on what follows the end-of-turn token, so here nothing does.
    tokenizer = tiny.make_tokenizer(tiny.TEMPLATE.replace("<|im_end|>{{ '\n' }}", "<|im_end|>"))
    settings = {"model.chat_template": tokenizer.chat_template, "reference.source": model_of("llama", 1)}
    settings |= {
        "preference": {"loss": loss, "nll_weight": nll_weight},
        "train.batch_size": 11,
        "train.micro_tokens": 99,
    }
    (ours,) = tiny.metrics(drivetrain.dpo(pair_config, settings).folder)

    roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
    rows = [{key: [{"role": role, "content": row[key]}] for key, role in roles.items()} for row in tiny.pair_rows(11)]
    arguments = trl.DPOConfig(
        tmp_path / "trl", per_device_train_batch_size=11, max_steps=1, logging_steps=1, use_cpu=True, bf16=False,
        loss_type=[loss, "sft"], loss_weights=[1, nll_weight], save_strategy="no", report_to="none", disable_tqdm=True,
    )  # fmt: skip
    trainer = trl.DPOTrainer(
        tiny.oracle(model), tiny.oracle(model_of("llama", 1)), arguments,
        train_dataset=datasets.Dataset.from_list(rows), processing_class=tokenizer,
    )  # fmt: skip
    trainer.train()
    names = {
        "loss": "loss",
        "grad_norm": "grad_norm",
        "reward_margin": "rewards/margins",
        "reward_accuracy": "rewards/accuracies",
    }
    theirs = {name: trainer.state.log_history[0][key] for name, key in names.items()}
    assert {name: ours[name] for name in names} == pytest.approx(theirs, rel=1e-5, abs=1e-6)


def test_dpo_learns_its_pairs(pair_config):
    first, *_, last = tiny.metrics(drivetrain.dpo(pair_config, {"train.epochs": 4}).folder)
    assert (first["loss"], first["reward_margin"]) == (pytest.approx(math.log(2)), 0)
    assert (last["reward_accuracy"], last["reward_margin"] > 1) == (1, True)


def test_validation_is_the_exported_model_s_loss_and_the_best_is_kept(config, tmp_path):
    valid = tiny.write_jsonl(tmp_path / "valid.jsonl", tiny.chat_rows(7, seed=1))
    settings = {"data.valid": valid, "run.eval_every": 6, "run.keep_best": True, "train.steps": 50, "optim.lr": 3e-2}
    drivetrain.sft(config, settings, {"run.stop_at": 45})
    folder = drivetrain.sft(config, settings).folder
    evaluations = [line for line in tiny.metrics(folder) if "eval" in line]
    assert [(line["step"], "loss" in line) for line in evaluations] == [
        (step, False) for step in (*range(0, 50, 6), 50)
    ]
    losses = [line["eval"]["loss"] for line in evaluations]
    assert min(losses) < losses[-1] - 0.1  # it overfits
    for name, expected in (("model", losses[-1]), ("best", min(losses))):
        plain, rows = tiny.oracle(folder / name), drivetrain.inspect("sft", config, {"data.train": valid}, count=7)
        logits = torch.cat([plain(torch.tensor([row["tokens"]])).logits[0] for row in rows])
        labels = torch.tensor([-100 if target is None else target for row in rows for target in row["targets"]])
        assert torch.nn.functional.cross_entropy(logits, labels).item() == pytest.approx(expected, rel=1e-5)


def test_keeping_the_best_can_begin_on_resuming(config):
    config |= {"data.split": "8,3", "run.eval_every": 1, "train.steps": 3, "optim.lr": 1.0, "optim.warmup_steps": 1}
    drivetrain.sft(config, {"run.stop_at": 1})
    folder = drivetrain.sft(config, {"run.keep_best": True}).folder
    _, first, *later = (line["eval"]["loss"] for line in tiny.metrics(folder) if "eval" in line)
    assert (first < min(later), (folder / "best").is_dir()) == (True, True)


@pytest.mark.parametrize(
    ("error", "message"),
    [(torch.OutOfMemoryError(), "out of memory"), (InvalidCxxCompiler(), "compiling failed")],
    ids=["memory", "compiler"],
)
def test_a_first_step_that_the_machine_cannot_take_is_explained_and_can_be_corrected(
    config, monkeypatch, error, message
):
    with monkeypatch.context() as patch, pytest.raises(RunError, match=message):
        patch.setattr(Engine, "forward_backward", Mock(side_effect=error))
        drivetrain.sft(config)
    assert drivetrain.sft(config, {"data.max_length": 64}).model


def test_a_test_share_is_scored_once_at_the_end(config):
    lines = tiny.metrics(drivetrain.sft(config, {"data.split": "7,2,2", "run.eval_every": 1}).folder)
    assert [(line["step"], line["split"]) for line in lines if "eval" in line] == [
        (0, "valid"),
        (1, "valid"),
        (2, "valid"),
        (2, "test"),
    ]


@pytest.mark.parametrize("failure", [Crash(), slow(OSError(errno.ENOSPC, "No space left"))], ids=["kill", "disk"])
def test_a_failure_at_any_point_of_any_save_leaves_a_checkpoint_to_resume_from(config, tmp_path, monkeypatch, failure):
    config |= {"train.steps": 2, "run.keep": 1}
    whole = drivetrain.sft(config, {"run.dir": tmp_path / "whole"}).folder
    drivetrain.sft(config, {"run.dir": tmp_path / "start", "run.stop_at": 1})
    points = [(storage, "write_tensors"), (os, "fsync"), (Path, "replace"), (Path, "rename"), (shutil, "rmtree")]

    for allowed in range(100):
        folder, calls = shutil.copytree(tmp_path / "start", tmp_path / f"run{allowed}"), []

        def failing(function, calls=calls, allowed=allowed):
            def call(*arguments, **keywords):
                calls.append(function)
                # After a kill nothing runs, not even cleaning up.
                if len(calls) == allowed + 1 or (len(calls) > allowed and isinstance(failure, Crash)):
                    raise failure
                return function(*arguments, **keywords)

            return call

        with monkeypatch.context() as patch:
            for owner, name in points:
                patch.setattr(owner, name, failing(getattr(owner, name)))
            with suppress(Crash, RunError):
                drivetrain.sft(config, {"run.dir": folder})
        if len(calls) <= allowed:
            break
        if (folder / "model").exists() and "unsaved" in "".join(map(Path.read_text, folder.glob("incidents.jsonl"))):
            shutil.rmtree(folder / "model")  # it was exported without its last checkpoint
        assert list(folder.glob("checkpoints/step-*"))
        drivetrain.sft(config, {"run.dir": folder})
        assert_same_run(folder, whole)
    assert 20 < allowed < 99


def test_steps_after_the_checkpoint_are_logged_once(config, tmp_path, monkeypatch):
    config |= LONG | {"run.save_every": 2}
    whole, step = drivetrain.sft(config, {"run.dir": tmp_path / "whole"}).folder, Engine.step

    def crashing(engine, *arguments):
        if engine.optimizer.steps == 5:
            raise Crash
        return step(engine, *arguments)

    with monkeypatch.context() as patch, pytest.raises(Crash):
        patch.setattr(Engine, "step", crashing)
        drivetrain.sft(config)
    with (tmp_path / "run" / "metrics.jsonl").open("a") as file:
        file.write('{"step": 6, "lo')
    assert_same_run(drivetrain.sft(config).folder, whole)
    assert sorted(path.name for path in (tmp_path / "run" / "checkpoints").iterdir()) == ["step-000006", "step-000007"]


def test_a_finished_or_stopped_run_changes_nothing(config, cli):
    for extra, message in (({"run.stop_at": 1}, "already at step 1 of 3"), ({}, "already finished")):
        assert cli("sft", config, extra)[0] == 0
        before = snapshot(config["run.dir"])
        code, _, messages = cli("sft", config, extra)
        assert (code, message in messages, snapshot(config["run.dir"])) == (0, True, before)


def test_only_how_a_step_is_computed_may_change(config, tmp_path):
    whole = drivetrain.sft(config, {"run.dir": tmp_path / "whole"}).folder
    drivetrain.sft(config, {"run.stop_at": 1})
    before = snapshot(config["run.dir"])
    with pytest.raises(InputError, match=r"train.seed was 0 and is now 1; optim.lr was 0.01 and is now 0.5"):
        drivetrain.sft(config, {"optim.lr": 0.5, "train.seed": 1})
    with pytest.raises(InputError, match="holds a run of sft"):
        drivetrain.dpo(config)
    assert snapshot(config["run.dir"]) == before
    folder = drivetrain.sft(config, {"train": {"micro_tokens": 30, "recompute": True}, "run.keep": 5}).folder
    for found, expected in zip(timeless(folder), timeless(whole), strict=True):
        assert found == pytest.approx(expected, rel=1e-5)


def test_automatic_choices_are_kept_on_the_same_hardware(config, monkeypatch):
    def automatic(step):
        drivetrain.sft(config, {"train.precision": "auto", "run.stop_at": step})
        return json.loads((config["run.dir"] / "config.json").read_text())["automatic"]["micro_tokens"]

    first = automatic(1)
    monkeypatch.setattr("drivetrain.planning.choice._budgets", lambda *arguments: [77])
    assert automatic(2) == first
    monkeypatch.setattr("drivetrain.training.automatic.hardware_name", lambda device: "another machine")
    assert automatic(3) == 77


@pytest.mark.parametrize("changed", ["data", "template", "weights", "config"])
def test_a_run_whose_inputs_moved_is_not_resumed(pair_config, model, model_of, tmp_path, changed):
    source = pair_config["model.source"] = shutil.copytree(model, tmp_path / "source")
    drivetrain.dpo(pair_config, {"run.stop_at": 1})
    {
        "data": lambda: tiny.write_jsonl(pair_config["data.train"], tiny.pair_rows(11, seed=1)),
        "template": lambda: (source / "chat_template.jinja").write_text("Hello" + tiny.TEMPLATE),
        "weights": lambda: shutil.copy(model_of("llama", 1) / "model.safetensors", source),
        "config": lambda: tiny.edit_json(source / "config.json", rms_norm_eps=0.1),
    }[changed]()
    with pytest.raises(InputError, match=f"{changed.replace('weights', 'reference')}.* changed since"):
        drivetrain.dpo(pair_config)


def test_a_reference_with_another_vocabulary_is_refused(pair_config, tmp_path):
    other = tiny.make_model(tmp_path / "other", tokenizer=tiny.make_tokenizer(sentencepiece=True))
    with pytest.raises(InputError, match="another vocabulary"):
        drivetrain.dpo(pair_config, {"reference.source": other})


def rewritten(checkpoint, old, new):
    """As a faulty writer would, with a checksum that agrees."""
    manifest = json.loads((path := checkpoint / "manifest.json").read_text().replace(old, new))
    del manifest["manifest_crc32"]
    path.write_text(json.dumps(manifest | {"manifest_crc32": f"{zlib.crc32(json.dumps(manifest).encode()):08x}"}))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda c: (c / "exp_avg-00000.safetensors").unlink(), "exp_avg-00000.safetensors is missing or damaged"),
        (
            lambda c: (f := c / "model-00000.safetensors").write_bytes(f.read_bytes()[:-4] + b"oops"),
            "damaged",
        ),
        (lambda c: (c / "manifest.json").unlink(), "manifest.json"),
        (lambda c: rewritten(c, "model.norm", "model.other"), "does not match the model"),
        (lambda c: tiny.edit_json(c / "manifest.json", crc32=...), "manifest.json is damaged"),
        (lambda c: tiny.edit_json(c / "manifest.json", skipped=1), "manifest.json is damaged"),
        (lambda c: rewritten(c, "[0, 32]]", "[0, 31]]"), "add up"),
        (lambda c: tiny.edit_json(c / "manifest.json", format_version=99), "format version 99"),
    ],
)
def test_missing_state_is_an_error(config, damage, message):
    damage(drivetrain.sft(config, {"run.stop_at": 1}).folder / "checkpoints" / "step-000001")
    with pytest.raises(InputError, match=message):
        drivetrain.sft(config)


def test_a_non_finite_step_fails_and_leaves_good_state(config, cli, monkeypatch):
    forward_backward = Engine.forward_backward

    def diverging(engine, examples, loss):
        if engine.optimizer.steps == 2:
            engine.model.stages[0].norm.weight.data[0] = torch.inf
        return forward_backward(engine, examples, loss)

    monkeypatch.setattr(Engine, "forward_backward", diverging)
    code, _, messages = cli("sft", config, {"run.save_every": 1, "run.keep": 1})
    assert (code, "error: step 3: loss is nan" in messages) == (1, True)
    assert [line["step"] for line in tiny.metrics(config["run.dir"])] == [1, 2]
    assert not (config["run.dir"] / "model").exists()
    assert all(tensor.isfinite().all() for tensor in final_state(config["run.dir"]).values())


def test_weights_that_overflow_in_the_last_step_are_not_published(config):
    with pytest.raises(RunError, match="no longer finite"):
        drivetrain.sft(config, {"train.steps": 1, "optim.lr": 1e38})
    assert not [*config["run.dir"].rglob("*.safetensors")]


def test_a_folder_with_other_files_or_another_process_is_left_alone(config, model, tmp_path):
    for taken in (model, tmp_path, config["data.train"], config["data.train"] / "below"):
        with pytest.raises(InputError, match=r"run\.dir"):
            drivetrain.sft(config, {"run.dir": taken})
    drivetrain.sft(config, {"run.stop_at": 1})
    holder = RunFolder(load_config(SftConfig, config))
    holder.lock()
    with pytest.raises(InputError, match="another process"):
        drivetrain.sft(config)
    holder.unlock()


def test_a_run_folder_of_the_first_release_resumes(tmp_path, monkeypatch):
    """Every later release must pass this with the saved files as they are."""
    monkeypatch.chdir(shutil.copytree(SAVED / "format-2", tmp_path / "saved"))
    expected = [json.loads(line) for line in Path("whole.jsonl").read_text().splitlines()]
    found = tiny.metrics(drivetrain.dpo("dpo.toml").folder)
    assert [line["loss"] for line in found] == pytest.approx([line["loss"] for line in expected], rel=1e-4)
