"""TRL's trainers become the recipes and switches that compute the same."""

import dataclasses
import json
import math
import tomllib

import pytest

import drivetrain
from drivetrain.commands.migrate.trl_settings import DEFAULTS
from drivetrain.config.lora import IN_LAYERS
from tests.commands.migrate.reports import TRL, loaded, named, saved

pytestmark = pytest.mark.filterwarnings("ignore:You are importing from 'trl.experimental'")

REWARD, TEACHER = "--reward_model_name_or_path r", "--teacher_model_name_or_path t"
CONFIGS = {
    "SFT": ("trl", ""), "DPO": ("trl", ""), "KTO": ("trl", ""), "Reward": ("trl", ""), "GRPO": ("trl", REWARD),
    "RLOO": ("trl", REWARD), "Distillation": ("trl", TEACHER), "OnlineDPO": ("trl.experimental.online_dpo", REWARD),
    "ORPO": ("trl.experimental.orpo", ""), "CPO": ("trl.experimental.cpo", ""),
    "GKD": ("trl.experimental.gkd", TEACHER),
}  # fmt: skip


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def migrated(program, flags=""):
    return drivetrain.migrate(command=f"{program} {TRL} {flags}", devices=1)


def holds(section, **expected):
    return {key: getattr(section, key) for key in expected} == expected


def config_class(kind):
    return getattr(pytest.importorskip(CONFIGS[kind][0]), f"{kind}Config")


@pytest.mark.parametrize("kind", ["Trainer", *CONFIGS])
def test_defaults_are_those_of_transformers_and_trl(kind):
    """Giving no argument is the same as giving all that the library fills in, and each of those is known."""
    theirs = config_class(kind) if kind in CONFIGS else pytest.importorskip("transformers").TrainingArguments
    arguments, flags = theirs(use_cpu=True), CONFIGS.get(kind, ("", ""))[1]
    command = f"python {kind}.py {TRL} --use_cpu --output_dir o {flags}"
    whole = drivetrain.migrate(saved("all.json", arguments.to_json_string()), command=command, devices=1)
    bare = drivetrain.migrate(command=command, devices=1)
    assert loaded(whole) == loaded(bare) and kind in bare.toml.splitlines()[0]
    differing = {"CPO": {"loss_type"}, "GKD": {"beta", "lmbda", "temperature"}}.get(kind, set())
    assert named(whole, "unsupported") == {name.lstrip("-") for name in named(bare, "unsupported")} == differing
    assert (loaded(whole).optim.lr, loaded(whole).train.seed) == (arguments.learning_rate, arguments.seed)


@pytest.mark.parametrize("kind", CONFIGS)
def test_the_table_of_defaults_is_trl_s(kind):
    theirs, ours = config_class(kind)(use_cpu=True), DEFAULTS[f"{kind}Trainer"]
    for name in ours.keys() - {"activation_checkpointing"}:
        assert ours[name] in (getattr(theirs, name), [getattr(theirs, name)]), name
    assert ours.get("disable_dropout", False) == getattr(theirs, "disable_dropout", False)


@pytest.mark.parametrize("kind", CONFIGS)
def test_each_of_trl_s_own_fields_has_a_rule_when_it_is_set(kind):
    inherited = {field.name for field in dataclasses.fields(pytest.importorskip("transformers").TrainingArguments)}
    unset = [each.name for each in dataclasses.fields(config_class(kind)) if each.default is None]
    flags = [f"--{name} {'{}' if name.endswith('kwargs') else 1}" for name in unset if name not in inherited]
    result = migrated(f"python {kind}.py", " ".join(flags))
    assert not [each.name for each in result.settings if "does not know" in each.note]


def test_lora_has_trl_s_defaults():
    defaults = {field.name: field.default for field in dataclasses.fields(pytest.importorskip("trl").ModelConfig)}
    lora = loaded(migrated("trl sft", "--use_peft --use_rslora")).lora
    assert holds(lora, rank=defaults["lora_r"], dropout=defaults["lora_dropout"], targets=("q_proj", "v_proj"))
    assert lora.scale == defaults["lora_alpha"] / math.sqrt(defaults["lora_r"])


def test_all_linear_leaves_out_the_head():
    assert loaded(migrated("trl sft", "--use_peft --lora_target_modules all-linear")).lora.targets == IN_LAYERS


def test_disable_dropout_reaches_the_adapters():
    assert loaded(migrated("trl kto", "--use_peft --lora_dropout 0.1")).lora.dropout == 0
    assert loaded(migrated("trl dpo", "--use_peft --disable_dropout false")).lora.dropout == 0.05


@pytest.mark.parametrize(
    ("program", "flags", "kind"),
    [
        ("python reward_modeling.py", "", "RewardTrainer"),
        ("python grpo_with_reward.py", "", "GRPOTrainer"),
        ("python train_on_reward.py", "--num_generations 4", "GRPOTrainer"),
        ("python reward_server.py --model_name_or_path r\ntrl rloo", "", "RLOOTrainer"),
        ("python desktop_corporate_sft.py", "", "SFTTrainer"),
        ("python train.py", "--center_rewards_coefficient 0.01 --use_peft", "RewardTrainer"),
        ("python train.py", "--beta 0.2 --undesirable_weight 2", "KTOTrainer"),
        ("python train.py", "--beta 0.2 --loss_type apo_zero_unpaired", "KTOTrainer"),
        ("python train.py", "--beta 2 --loss_type simpo", "CPOTrainer"),
        ("python train.py", "--num_generations 4 --normalize_advantages", "RLOOTrainer"),
        ("python train.py", f"{TEACHER} --beta 1", "DistillationTrainer"),
        ("python train.py", f"{TEACHER} --lmbda 1", "GKDTrainer"),
    ],
)
def test_the_trainer_follows_from_the_program_or_its_settings(program, flags, kind):
    assert f"TRL's {kind}." in migrated(program, flags).toml


def test_a_trainer_that_is_only_guessed_is_a_to_do():
    saved("a.yaml", "model_name_or_path: m\ndataset_name: d\nbeta: 0.2\n")
    assert "taken to be DPOTrainer" in drivetrain.migrate("a.yaml").actions[0]
    assert drivetrain.migrate("a.yaml", command="trl kto").recipe == "kto"
    assert loaded(drivetrain.migrate("a.yaml", recipe="kto")).preference.beta == 0.2
    assert loaded(drivetrain.migrate(command="python orpo.py --config a.yaml")).preference.loss == "orpo"


@pytest.mark.parametrize("command", ["python ppo_tldr.py", "python train.py --num_ppo_epochs 2"])
def test_ppo_is_refused_by_name(command):
    with pytest.raises(drivetrain.InputError, match="no recipe for PPO; `drivetrain online`"):
        migrated(command)
    assert drivetrain.migrate(command=f"{command} {TRL}", recipe="online").recipe == "online"


def test_reward_models():
    flags = "--center_rewards_coefficient 0.01 --pad_token x --use_peft --lora_task_type SEQ_CLS "
    result = migrated("trl reward", flags + "--lora_modules_to_save score --lora_target_modules q_proj score")
    config = loaded(result)
    assert (result.recipe, config.preference.center_rewards, config.optim.lr) == ("reward", 0.01, 1e-4)
    assert (config.data.max_length, config.lora.targets, result.actions) == (1024, ("q_proj",), [])
    assert named(result, "unneeded") == {"--pad_token", "--lora_task_type", "--lora_modules_to_save"}
    result = migrated("trl reward", "--use_peft --lora_modules_to_save score embed_tokens")
    assert named(result, "unsupported") == {"--lora_modules_to_save"}


def test_kto():
    result = migrated("trl kto", "--loss_type apo_zero_unpaired --beta 0.3 --desirable_weight 2 --undesirable_weight 3")
    assert holds(
        loaded(result).preference, loss="apo_zero_unpaired", beta=0.3, desirable_weight=2, undesirable_weight=3
    )
    assert not named(result, "unsupported") and "halve train.batch_size" in result.actions[0]


@pytest.mark.parametrize(("row", "size"), [({"chosen": "a", "rejected": "b"}, 4), ({"completion": "a", "label": 1}, 8)])
def test_kto_s_batch_holds_as_many_replies(row, size):
    result = migrated("trl kto", f"--dataset_name {saved('rows.jsonl', json.dumps({'prompt': 'p'} | row))}")
    assert (loaded(result).train.batch_size, result.actions) == (size, [])


@pytest.mark.parametrize(
    ("program", "flags", "expected", "unsupported"),
    [
        ("orpo", "--beta 0.2", ("orpo", 0.2, 0, 1), ""),
        ("cpo", "--loss_type simpo", ("simpo", 0.1, 0.5, 1), ""),
        ("cpo", "--loss_type simpo --beta 2 --simpo_gamma 0 --cpo_alpha 0", ("simpo", 2, 0, 0), ""),
        ("cpo", "--loss_type alphapo --cpo_alpha 1 --alpha 0.5", ("simpo", 0.1, 0.5, 0), "--alpha"),
        ("cpo", "--simpo_gamma 1", ("simpo", 0.1, 0, 1), "--loss_type"),
    ],
)
def test_losses_without_a_reference(program, flags, expected, unsupported):
    result = migrated(f"python {program}.py", f"{flags} --max_length None")
    preference = loaded(result).preference
    assert (preference.loss, preference.beta, preference.margin, preference.nll_weight) == expected
    assert (named(result, "unsupported"), loaded(result).data.max_length) == (set(unsupported.split()), 512)


GRPO = {
    "loss": "grpo", "beta": 0, "clip": 0.2, "clip_high": None, "ratio": "token", "normalizer": "token",
    "baseline": "mean", "scale_rewards": "group", "mask_truncated": False,
}  # fmt: skip
RLOO = GRPO | {
    "loss": "rloo", "beta": 0.05, "ratio": "product", "normalizer": "sequence", "baseline": "leave_one_out",
    "scale_rewards": "none",
}  # fmt: skip


@pytest.mark.parametrize(
    ("flags", "changed", "unsupported"),
    [
        ("", {}, ""),
        ("--loss_type dapo --epsilon_high 0.28", {"clip_high": 0.28}, ""),
        ("--loss_type bnpo --mask_truncated_completions", {"mask_truncated": True}, ""),
        ("--loss_type grpo --beta 0.04", {"normalizer": "sequence", "beta": 0.04}, ""),
        ("--loss_type dr_grpo", {"loss": "dr_grpo", "normalizer": "constant"}, ""),
        ("--loss_type cispo --epsilon 0.1", {"loss": "cispo", "clip_high": 4}, ""),
        ("--loss_type cispo --epsilon_high 1.28", {"loss": "cispo", "clip_high": 0.28}, ""),
        ("--loss_type cispo --epsilon_high 0.28", {"loss": "cispo", "clip_high": 4}, "--epsilon_high"),
        ("--importance_sampling_level sequence --epsilon 3e-4", {"ratio": "sequence", "clip": 3e-4}, ""),
        ("--scale_rewards batch", {"scale_rewards": "batch"}, ""),
        ("--scale_rewards False", {"scale_rewards": "none"}, ""),
        ("--scale_rewards", {}, ""),
        ("--loss_type sapo --delta 2", {"normalizer": "sequence"}, "--loss_type --delta"),
    ],
)
def test_grpo_s_switches(flags, changed, unsupported):
    result = migrated("trl grpo", f"{REWARD} {flags}")
    assert holds(loaded(result).preference, **GRPO | changed)
    assert (named(result, "unsupported"), result.actions) == (set(unsupported.split()), [])


def test_cispo_s_default_cap_is_trl_s():
    cap = config_class("GRPO")(use_cpu=True, loss_type="cispo").epsilon_high
    assert 1 + loaded(migrated("trl grpo", f"{REWARD} --loss_type cispo")).preference.clip_high == cap


def test_scale_rewards_may_be_yaml_s_false():
    result = drivetrain.migrate(saved("a.yaml", "scale_rewards: false"), command=f"trl grpo {TRL} {REWARD}")
    assert loaded(result).preference.scale_rewards == "none"


def test_rloo():
    config = loaded(migrated("trl rloo", REWARD))
    assert holds(config.preference, **RLOO) and (config.sampling.samples, config.train.batch_size) == (2, 4)
    result = migrated(
        "trl rloo", f"{REWARD} --beta 0 --epsilon_high 0.3 --normalize_advantages --reward_clip_range 0 1"
    )
    assert holds(loaded(result).preference, **RLOO | {"beta": 0, "clip_high": 0.3, "scale_rewards": "batch"})
    assert named(result, "unsupported") == {"--normalize_advantages", "--reward_clip_range"}


def test_tools():
    result = migrated("trl grpo", f"{REWARD} --max_tool_calling_iterations 3")
    assert tomllib.loads(result.toml)["online"] == {"max_turns": 4}
    assert [item.partition(":")[0] for item in result.actions] == ["Fill in online.tools"]
    result = migrated("python grpo.py", "--max_tool_calling_iterations 0 --tools a.b c.py:d --environment_factory e.F")
    assert holds(loaded(result).online, max_turns=1, tools=("a:b", "c.py:d"), environment="e:F") and not result.actions


def test_distillation():
    result = migrated("trl distillation", f"{TEACHER} --temperature 0.7")
    config = loaded(result)
    assert (config.preference.loss, config.distill.teacher, config.train.batch_size) == ("distill", "t", 8)
    assert holds(config.sampling, samples=1, temperature=0.7, max_new_tokens=512) and not result.actions
    assert named(migrated("trl distillation", f"{TEACHER} --beta 0.5"), "unsupported") == {"--beta"}
    result = migrated("trl distillation", """--teacher_model_name_or_path '{"math": "a", "code": "b"}'""")
    assert named(result, "unsupported") == {"--teacher_model_name_or_path"}
    assert result.actions == ["Fill in distill.teacher: the teacher."]


def test_gkd_is_distillation_only_on_policy_and_with_the_reverse_kl():
    result = migrated("python gkd.py", f"{TEACHER} --lmbda 1 --beta 1 --temperature 1 --seq_kd")
    assert holds(loaded(result).sampling, samples=1, max_new_tokens=128) and not named(result, "unsupported")
    result = migrated("python gkd.py", f"{TEACHER} --seq_kd")
    assert named(result, "unsupported") == {"--lmbda", "--beta", "--temperature", "--seq_kd"}
