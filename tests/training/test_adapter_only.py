import shutil
from types import SimpleNamespace
from unittest import mock

import pytest

import drivetrain
from drivetrain import InputError, RunError
from drivetrain.checkpoints.source import ModelSource
from drivetrain.config.model import ModelConfig
from drivetrain.recipes.selfplay.translation.prompts import recorded
from drivetrain.training.reporting.overview import read_run
from tests.support import tiny


@pytest.fixture
def lora(config):
    return config | {"lora.rank": 2, "train.steps": 2, "optim.schedule": "constant"}


@pytest.fixture
def alone(lora):
    return lora | {"run.export_merged": False}


def exports(folder):
    return sorted(path.parent.name for path in folder.glob("*/README.md"))


def status(folder):
    with read_run(folder) as overview:
        return overview.status


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_run_with_only_an_adapter_is_finished_and_can_be_named_as_a_model(alone, config, cli, tmp_path):
    alone |= {"data.split": "9,2", "run.keep_best": True}
    code, _, said = cli("sft", alone)
    run = alone["run.dir"]
    assert (code, exports(run)) == (0, ["adapter", "best-adapter"])
    assert "best-adapter" in said and "The adapter is in" in said and "The model is in" not in said
    assert status(run) == "finished"
    assert "already finished. The adapter is in" in cli("sft", alone)[2]
    assert drivetrain.sft(alone).model == run / "adapter"

    def first_loss(source, name):
        onward = {"model.source": source, "train.steps": 1, "run.dir": tmp_path / name}
        return drivetrain.sft(config, onward).metrics[0]["loss"]

    merged = drivetrain.convert(run / "adapter", tmp_path / "merged")
    assert first_loss(run, "a") == pytest.approx(first_loss(merged, "b"), abs=1e-5)
    assert first_loss(run / "checkpoints" / "step-000002", "c") == pytest.approx(first_loss(merged, "b"), abs=1e-5)


def test_the_merged_model_can_be_asked_for_afterwards(alone, lora, tmp_path):
    before = drivetrain.sft(alone)
    after, at_once = drivetrain.sft(lora), drivetrain.sft(lora, {"run.dir": tmp_path / "other"})
    assert (after.model, after.metrics) == (before.folder / "model", before.metrics)
    assert files(after.model) == files(at_once.model)
    assert drivetrain.sft(alone).model == after.model


def test_without_its_checkpoint_it_is_not_trained_again_for_the_merged_model(alone, lora):
    shutil.rmtree(drivetrain.sft(alone).folder / "checkpoints")
    with pytest.raises(InputError, match=r"exported only its adapter.*drivetrain convert"):
        drivetrain.sft(lora)
    assert drivetrain.sft(alone).step == 2


def test_a_longer_run_keeps_the_earlier_adapter_and_is_unfinished_until_its_new_end(alone, tmp_path):
    earlier = files(drivetrain.sft(alone).model)
    stopped = drivetrain.sft(alone, {"train.steps": 4, "run.stop_at": 3})
    assert stopped.model is None and files(stopped.folder / "model-2-adapter") == earlier
    longer = drivetrain.sft(alone, {"train.steps": 4})
    assert files(longer.model) == files(drivetrain.sft(alone, {"train.steps": 4, "run.dir": tmp_path / "b"}).model)


def test_an_adapter_whose_merged_model_failed_is_no_finished_run(lora, alone):
    failing = mock.patch("drivetrain.checkpoints.export.export_together", side_effect=RunError("the disk is full"))
    with failing, pytest.raises(RunError, match="the disk is full"):
        drivetrain.sft(lora)
    run = lora["run.dir"]
    assert exports(run) == ["adapter"] and status(run) == "not finished"
    with pytest.raises(InputError, match="is not finished"):
        drivetrain.generate(run, ["hi"])
    assert drivetrain.sft(alone, {"train.steps": 3, "run.stop_at": 2}).model is None


def test_a_damaged_adapter_is_named_and_exported_again(alone):
    adapter = drivetrain.sft(alone).model
    whole = files(adapter)
    (adapter / "adapter_model.safetensors").write_bytes(b"cut")
    with pytest.raises(InputError, match=r"the adapter of the finished run.*Delete .*adapter, and"):
        drivetrain.sft(alone)
    shutil.rmtree(adapter)
    assert files(drivetrain.sft(alone).model) == whole


def test_a_merged_best_model_does_not_outlast_a_better_adapter(lora, alone):
    held = {"data.valid": lora["data.train"], "run.keep_best": True}
    assert exports(drivetrain.sft(lora, held, {"run.stop_at": 1}).folder) == ["best", "best-adapter"]
    assert exports(drivetrain.sft(alone, held).folder) == ["adapter", "best-adapter"]


def test_the_disk_needs_no_room_for_a_merged_model(lora, alone):
    with mock.patch("shutil.disk_usage", return_value=SimpleNamespace(free=4 * 36_064)):
        with pytest.raises(InputError, match=r"run\.export_merged = false exports only the adapter"):
            drivetrain.sft(lora)
        assert drivetrain.sft(alone).model


@pytest.mark.parametrize(
    ("change", "needs"), [({}, r"lora\.rank"), ({"lora.rank": 2, "model.init": "random"}, "pretrained weights")]
)
def test_it_is_refused_where_there_is_no_adapter(config, model, change, needs):
    change = change | {"run.export_merged": False}
    with pytest.raises(InputError, match=rf"run\.export_merged = false needs {needs}"):
        drivetrain.sft(config, change)
    with pytest.raises(InputError, match=rf"run\.export_merged = false needs {needs}"):
        drivetrain.load(model, change)
    assert not config["run.dir"].exists()


def test_a_reward_model_and_a_reference_can_be_such_runs(pair_config, online_config, tmp_path):
    small = {
        "lora.rank": 2,
        "run.export_merged": False,
        "train.steps": 1,
        "model.source": online_config["model.source"],
    }
    judge = drivetrain.reward(pair_config, small, {"run.dir": tmp_path / "judge"}).folder
    reference = drivetrain.dpo(pair_config, small, {"run.dir": tmp_path / "reference"}).folder
    assert drivetrain.online(online_config, small, {"reward.model": judge, "reference.source": reference}).step == 1


@pytest.mark.slow
def test_self_play_keeps_its_cold_start_merged_and_needs_one(config_of):
    small = {"lora.rank": 2, "run.export_merged": False, "selfplay.rounds": 1}
    run = drivetrain.selfplay(config_of("selfplay", {}), small).folder
    assert {"adapter", "cold"} <= set(exports(run)) and not {"model", "best"} & set(exports(run))
    assert recorded(ModelSource(ModelConfig(source=str(run))))["languages"]
    with pytest.raises(InputError, match="needs a cold start"):
        drivetrain.selfplay({"model.source": run, "data.train": "text"}, small)


def test_a_client_saves_only_its_adapter(model, tmp_path):
    with drivetrain.load(model, {"lora.rank": 2, "run.export_merged": False, "train.device": "cpu"}) as client:
        client.forward_backward(tiny.chat_rows(2))
        client.step()
        assert client.save(tmp_path / "out") == tmp_path / "out-adapter"
    assert exports(tmp_path) == ["out-adapter"]
    assert "call by call" in (tmp_path / "out-adapter" / "README.md").read_text()
