"""LLaMA-Factory's preference stages migrate, and its v1 format is never misread."""

import pytest

import drivetrain
from drivetrain.config.lora import IN_LAYERS
from tests.commands.migrate.reports import TRL, loaded, named, saved


@pytest.fixture(autouse=True)
def _beside_datasets(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pairs = {"file_name": "pairs.json", "ranking": True, "columns": {"chosen": "good", "rejected": "bad"}}
    saved("data/dataset_info.json", {"pairs": pairs, "votes": {"file_name": "v.json", "columns": {"kto_tag": "up"}}})


def migrated(flags):
    return drivetrain.migrate(command=f"llamafactory-cli train --model_name_or_path m {flags}", devices=1)


def test_reward_models():
    result = migrated("--stage rm --dataset pairs --cutoff_len 512")
    config = loaded(result)
    assert (result.recipe, config.lora.targets, config.data.max_length) == ("reward", IN_LAYERS, 512)
    assert config.data.train[0].columns == {"chosen": "good", "rejected": "bad"}
    assert (named(result, "unsupported"), result.actions) == (set(), []) and "is dropped" in result.toml


def test_kto():
    flags = "--stage kto --dataset votes --pref_beta 0.2 --kto_chosen_weight 2 --kto_rejected_weight 3 --ref_model r"
    result = migrated(f"{flags} --pref_ftx 0 --lora_dropout 0.1")
    config, preference = loaded(result), loaded(result).preference
    assert (preference.beta, preference.desirable_weight, preference.undesirable_weight) == (0.2, 2, 3)
    assert (config.data.train[0].columns, config.reference.source, config.lora.dropout) == ({"label": "up"}, "r", 0)
    assert (result.recipe, named(result, "unsupported"), result.actions) == ("kto", set(), [])
    assert named(migrated(f"{flags} --pref_ftx 0.1"), "unsupported") == {"--pref_ftx"}


@pytest.mark.parametrize(
    ("flags", "expected", "unsupported"),
    [
        ("simpo", ("simpo", 0.5, 0), set()),
        ("simpo --simpo_gamma 1 --pref_ftx 0.2", ("simpo", 1, 0.2), set()),
        ("orpo --pref_ftx 0 --simpo_gamma 1", ("orpo", 0, 1), {"--pref_loss"}),
        ("orpo --pref_ftx 0.5", ("orpo", 0, 1.5), {"--pref_loss"}),
    ],
)
def test_losses_without_a_reference(flags, expected, unsupported):
    result = migrated(f"--stage dpo --dataset pairs --adapter_name_or_path a --ref_model r --pref_loss {flags}")
    preference = loaded(result).preference
    assert (preference.loss, preference.margin, preference.nll_weight) == expected
    assert (named(result, "unsupported"), result.actions) == (unsupported, [])


def test_early_stopping_needs_validation_data():
    flags = "--dataset pairs --stage dpo --early_stopping_steps 3"
    assert loaded(migrated(f"{flags} --val_size 0.1")).run.patience == 3
    assert named(migrated(flags), "unsupported") == {"--early_stopping_steps"}


@pytest.mark.parametrize("name", ["do_predict", "predict_with_generate", "compute_accuracy"])
def test_predictions_point_to_evaluate(name):
    (setting,) = [each for each in migrated(f"--{name}").settings if each.outcome == "unsupported"]
    assert "drivetrain evaluate" in setting.note


LORA = "peft_config:\n  name: lora\n  r: 16\n"


@pytest.mark.parametrize(
    ("text", "command"),
    [
        (f"model: m\n{LORA}dist_config:\n  name: fsdp2\ntrain_dataset: d.yaml\ncutoff_len: 2048\n", None),
        (LORA, None),
        (f"model_name_or_path: m\nstage: sft\n{LORA}", None),
        ("model: m\ndataset: d.yaml\ncutoff_len: 2048\n", None),
        ("model: m\nmicro_batch_size: 2\n", None),
        ("train_dataset: d.yaml\nlearning_rate: 1.0e-4\n", None),
        ("global_batch_size: 8\n", "llamafactory-cli train a.yaml"),
        ("max_steps: 5\n", "USE_V1=1 llamafactory-cli train a.yaml"),
        ("max_steps: 5\n", "export USE_V1=true\nlmf train a.yaml"),
        ("max_steps: 5\n", "llamafactory-cli sft a.yaml"),
        ("max_steps: 5\n", "torchrun src/llamafactory/v1/trainers/dpo_trainer.py a.yaml"),
    ],
)
def test_v1_is_refused_by_name(cli, text, command):
    saved("a.yaml", text)
    code, printed, error = cli("migrate", *(["--", command] if command else ["a.yaml"]))
    assert (code, printed, error.count("\n")) == (2, "", 1) and "LLaMA-Factory's v1 format" in error


def test_other_trainers_may_use_v1_s_names():
    result = drivetrain.migrate(command=f"python sft.py {TRL} --peft_config a.json --train_dataset d")
    assert named(result, "unsupported") == {"--peft_config", "--train_dataset"}
    assert drivetrain.migrate(command="USE_V1=0 llamafactory-cli train --stage kto").recipe == "kto"
