"""A run folder never passes for the result of other inputs, and a run loses no work."""

import json
import shutil
import sys
from functools import partial
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
from safetensors.torch import load_file

import drivetrain
from drivetrain import InputError, RunError
from drivetrain.checkpoints.sharded import Snapshot
from drivetrain.config.rollouts import RewardConfig
from drivetrain.launch.supervision import supervisor
from drivetrain.rollouts.fingerprints import reward_fingerprint
from tests.support import tiny
from tests.support.ranks import losses

REWARD = (
    "from helper import SIGN\n\ndef score(completion_ids):\n    return [SIGN * sum(ids) for ids in completion_ids]\n"
)


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def incidents(folder):
    return [json.loads(line)["kind"] for line in (folder / "incidents.jsonl").read_text().splitlines()]


@pytest.fixture
def own(config, model, tmp_path):
    """A config with a source that the test may change."""
    return config | {"model.source": shutil.copytree(model, tmp_path / "source")}


@pytest.mark.parametrize("stop", [{}, {"run.stop_at": 1}], ids=["finished", "stopped"])
@pytest.mark.parametrize("what", ["the data", "the weights of model.source"])
def test_a_changed_input_is_named_and_can_start_anew(own, model_of, cli, tmp_path, what, stop):
    assert cli("sft", own, stop)[0] == 0
    before = contents(own["run.dir"])
    assert cli("sft", own, stop, {"run.on_change": "new"})[0] == 0
    if what == "the data":
        tiny.write_jsonl(own["data.train"], tiny.chat_rows(11, seed=1))
    else:
        shutil.copy(model_of("llama", 1) / "model.safetensors", own["model.source"])
    code, _, messages = cli("sft", own, stop)
    assert (code, messages.startswith(f"error: {what}"), contents(own["run.dir"])) == (2, True, before), messages
    assert cli("sft", own, {"run.on_change": "new"})[0] == cli("sft", own, {"run.dir": tmp_path / "fresh"})[0] == 0
    assert (contents(tmp_path / "run-1"), losses(own["run.dir"])) == (before, losses(tmp_path / "fresh"))


def test_starting_anew_with_several_workers_and_never_in_a_restart(config, tmp_path, monkeypatch):
    drivetrain.sft(config)
    for number, rate in ((1, 1e-3), (2, 1e-4)):
        drivetrain.sft(config, {"optim.lr": rate, "run.on_change": "new", "parallel.workers": number})
        assert (tmp_path / f"run-{number}/model").is_dir()
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    with pytest.raises(InputError, match=r"optim\.lr was 0\.0001"):
        drivetrain.sft(config, {"run.on_change": "new"})


def test_a_new_upstream_run_makes_the_next_one_stale(config, pair_config, tmp_path):
    upstream = config | {
        "data.train": tiny.write_jsonl(tmp_path / "sft.jsonl", tiny.chat_rows(4)),
        "run.dir": tmp_path / "up",
    }
    pair_config |= {"model.source": drivetrain.sft(upstream).folder}
    drivetrain.dpo(pair_config)
    drivetrain.sft(upstream, {"train.seed": 1, "optim.lr": 1e-3, "run.on_change": "new"})
    with pytest.raises(InputError, match=r"the weights of model\.source.* changed"):
        drivetrain.dpo(pair_config)


def test_a_model_that_has_lost_its_weights_is_not_returned(config):
    weights = drivetrain.sft(config).model / "model.safetensors"
    before = weights.read_bytes()
    weights.unlink()
    with pytest.raises(InputError, match=r"has changed: .*no model\.safetensors.*Delete"):
        drivetrain.sft(config)
    shutil.rmtree(weights.parent)
    assert (drivetrain.sft(config).model / weights.name).read_bytes() == before


@pytest.mark.parametrize("more", [{"train.steps": 6}, {"train.epochs": 2}], ids=str)
def test_a_finished_run_can_be_made_longer_but_not_shorter(config, tmp_path, more):
    config |= {"optim.schedule": "constant"}
    first = contents(drivetrain.sft(config).model)
    longer, whole = drivetrain.sft(config, more), drivetrain.sft(config, more, {"run.dir": tmp_path / "whole"})
    assert (losses(longer.folder), contents(longer.model)) == (losses(whole.folder), contents(whole.model))
    assert contents(longer.folder / "model-3") == first
    with pytest.raises(InputError, match="holds a longer run"):
        drivetrain.sft(config)


def test_only_an_unfinished_run_goes_on_with_another_reward(online_config, tmp_path):
    (tmp_path / "reward.py").write_text(REWARD)
    (helper := tmp_path / "helper.py").write_text("SIGN = 1\n")
    online_config |= {"reward.function": f"{tmp_path}/reward.py:score"}
    folder = drivetrain.online(online_config, {"run.stop_at": 1}).folder
    helper.write_text("SIGN = -1\n")
    assert (drivetrain.online(online_config).step, incidents(folder)) == (3, ["reward"])
    helper.write_text("SIGN = -1  # a comment changes nothing\n")
    assert drivetrain.online(online_config).step == 3
    helper.write_text("SIGN = 2\n")
    with pytest.raises(InputError, match="the reward changed"):
        drivetrain.online(online_config)


def test_the_fingerprint_of_a_function_follows_its_constants_and_not_its_state(model_of):
    def made(bonus):
        def reward(completions, factor=1):
            calls.append(1)
            return [bonus * factor] * len(completions)

        return reward

    def of(**settings):
        return reward_fingerprint(RewardConfig(**settings))

    calls, before = [], of(function=made(1))
    made(1)([])
    assert of(function=made(1)) == before
    others = [of(function=made(2)), *(of(function=partial(made(1), factor=n)) for n in (2, 3))]
    others += [of(model=str(model_of("llama", seed))) for seed in (0, 1)]
    assert len({before, *others}) == 6


@pytest.mark.parametrize(
    ("file", "old", "new"),
    [("signs.py", "1", "-7"), ("scores.py", '"a"', '"b"'), ("scores.py", "return 2", "return 3")],
    ids=["helper", "list", "method"],
)
def test_the_fingerprint_follows_the_user_s_own_code(tmp_path, monkeypatch, file, old, new):
    (package := tmp_path / "judges").mkdir()
    (package / "signs.py").write_text("def sign():\n    return 1\n")
    (package / "scores.py").write_text(
        'from judges.signs import sign\nGOOD = ["a"]\nclass Scale:\n    def of(self):\n        return 2\n'
        "def score(completions):\n    return [sign() * Scale().of() * (each in GOOD) for each in completions]\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def fingerprints():
        with mock.patch.dict(sys.modules):
            given = ("judges.scores:score", f"{package}/scores.py:score", import_module("judges.scores").score)
            return [reward_fingerprint(RewardConfig(function=each)) for each in given]

    before = fingerprints()
    assert fingerprints() == before
    (package / file).write_text((package / file).read_text().replace(old, new) + "\n")
    assert not set(fingerprints()) & set(before)


def test_a_run_keeps_its_name_unless_the_new_one_can_start(config):
    run = drivetrain.sft(config).folder
    for change, message in (({"model.source": run}, "would rename"), ({"data.train": "mistyped.jsonl"}, "not exist")):
        with pytest.raises(InputError, match=message):
            drivetrain.sft(config, change, {"run.on_change": "new"})
        assert (run / "model").exists()


@pytest.mark.parametrize("lost", ["adapter", "model/chat_template.jinja"])
def test_a_result_that_has_lost_a_part_is_not_returned(config, tmp_path, lost):
    (drivetrain.sft(config, {"lora.rank": 2}).folder / lost).rename(tmp_path / "gone")
    with pytest.raises(InputError, match="has changed"):
        drivetrain.sft(config, {"lora.rank": 2})


def test_a_run_folder_works_from_any_directory(own, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    near = {"model.source": "source", "data.train": "train.jsonl", "run.dir": "run", "lora.rank": 2}
    drivetrain.sft(own, near, {"run.stop_at": 2})
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    converted = drivetrain.convert("../run", "converted")
    settings = {"temperature": 0, "max_new_tokens": 9}
    replies = [
        drivetrain.generate(name, ["the cat"], **settings) for name in (converted, "../run/checkpoints/step-000002")
    ]
    assert replies[0] == replies[1]
    assert drivetrain.sft(own, {"lora.rank": 2}).step == 3


def test_a_checkpoint_is_a_source(config, tmp_path):
    checkpoint = (
        drivetrain.sft(config, {"model.add_tokens": "<new>", "run.stop_at": 2}).folder / "checkpoints/step-000002"
    )
    sources = {"saved": checkpoint, "converted": drivetrain.convert(checkpoint, tmp_path / "model")}
    runs = [
        drivetrain.sft(config, {"model.source": source, "run.dir": tmp_path / name}) for name, source in sources.items()
    ]
    assert losses(runs[0].folder) == losses(runs[1].folder)


@pytest.fixture
def first_release(config):
    """Takes out of a run's record what the first release did not write."""

    def edit():
        record = json.loads((path := config["run.dir"] / "config.json").read_text())
        del record["fingerprints"]["source"]
        tiny.edit_json(path, cwd=..., lora_tokens=..., end_token=..., fingerprints=record["fingerprints"])

    return edit


def test_a_resumed_lora_run_keeps_the_rate_that_it_had(config, first_release, tmp_path):
    del config["optim.lr"]
    config |= {"lora.rank": 2, "optim.schedule": "constant"}
    drivetrain.sft(config, {"optim.lr": 2e-5, "run.stop_at": 1})
    first_release()
    for folder, rate in ((config["run.dir"], 2e-5), (tmp_path / "new", 2e-4)):
        assert {line["lr"] for line in tiny.metrics(drivetrain.sft(config, {"run.dir": folder}).folder)} == {rate}


def test_an_earlier_run_whose_rows_now_read_otherwise_says_how_to_go_on(config, first_release, tmp_path):
    drivetrain.sft(config, {"run.stop_at": 1})
    first_release()
    tiny.write_jsonl(config["data.train"], [row | {"context": "once ignored"} for row in tiny.chat_rows(11)])
    with pytest.raises(InputError, match=r"CHANGELOG.*give model\.source (\S+) and") as refusal:
        drivetrain.sft(config)
    checkpoint = str(refusal.value).partition("model.source ")[2].split()[0]
    assert drivetrain.sft(config, {"model.source": checkpoint, "run.dir": tmp_path / "onward"}).model


def test_a_disk_that_is_too_small_is_named_before_the_first_step(config, tmp_path):
    needed = 36_064 * (12 + 4)
    with mock.patch("shutil.disk_usage", return_value=SimpleNamespace(free=needed - 1)):
        with pytest.raises(InputError, match="for checkpoints and 1 x"):
            drivetrain.sft(config)
        assert not config["run.dir"].exists()
        assert drivetrain.sft(config, {"run.export_dtype": "bfloat16"}).model
    written = sum(
        path.stat().st_size
        for path in drivetrain.sft(config, {"run.dir": tmp_path / "b"}).folder.rglob("*.safetensors")
    )
    assert written == pytest.approx(needed, rel=0.05)


def test_the_model_is_exported_even_if_the_last_checkpoint_cannot_be_written(config):
    def full(snapshot, *arguments):
        snapshot.released.set()
        raise RunError("No space left on device")

    with mock.patch.object(Snapshot, "save", full):
        result = drivetrain.sft(config)
    assert load_file(result.model / "model.safetensors") and incidents(result.folder) == ["unsaved"]
    assert drivetrain.sft(config).model == result.model


def test_a_failed_write_leaves_the_earlier_output(model, cli, tmp_path):
    (output := tmp_path / "out.jsonl").write_text("earlier")

    def torn(path, text, *arguments):
        path.write_bytes(text[:3].encode())
        raise OSError(28, "No space left on device")

    with mock.patch.object(Path, "write_text", torn):
        code = cli("generate", model, "--prompt", "a", "--output", output, "--max-new-tokens", 2)[0]
    assert (code, output.read_text(), len(list(tmp_path.iterdir()))) == (1, "earlier", 1)


def test_the_closing_line_compares_the_same_examples_and_names_a_divergence(config, cli, tmp_path):
    assert "On the first step's examples, the loss went from" in (messages := cli("sft", config)[2])
    assert "diverged" not in messages
    assert "has diverged" in cli("sft", config, {"optim.lr": 3, "run.dir": tmp_path / "wild"})[2]
    kept = {"data.split": "8,3", "run.keep_best": True, "train.steps": 20, "run.dir": tmp_path / "kept"}
    messages = cli("sft", config, kept)[2]
    scores = {line["step"]: line["eval"]["loss"] for line in tiny.metrics(tmp_path / "kept") if "eval" in line}
    assert list(scores) == list(range(0, 21, 2))
    assert f"The validation loss went from {scores[0]:.4f} to {scores[20]:.4f}" in messages


def test_steps_are_shown_as_steps_after_a_search_has_ended(caplog):
    caplog.set_level("INFO", "drivetrain")
    events = [
        ("open", "step", 0, 342),
        ("open", "tree", 0, 3000, True),
        ("close",),
        ("update", 342, 9),
        ("done", 0, None),
    ]
    supervisor.supervise(1, 0, lambda: events)
    assert "step 342/342" in caplog.text
