"""Runs whose reference, reward or samplers have workers of their own, against the same run in one process."""

import os
import re
import signal
from pathlib import Path

import pytest

import drivetrain
from drivetrain import InputError, RunError
from drivetrain.config.loading import load_config
from drivetrain.launch import start
from drivetrain.parallel.dims import choose_dims
from drivetrain.recipes.online.config import OnlineConfig
from tests.rollouts.test_rewards import classifier
from tests.support import scorers, tiny, vision
from tests.support.layouts import SIZES
from tests.support.marks import slow
from tests.support.ranks import command, on_ranks
from tests.support.rollouts import moe_case

ALL = {"reference.workers": 1, "reward.workers": 1, "sampling.workers": 1}
ENVIRONMENT = {"online": {"tools": [], "environment": "tests.support.agents:Counter"}}


def replies(folder):
    lines = tiny.metrics(folder, "samples.jsonl")
    return [(line["step"], each["tokens"]) for line in lines for each in line["completions"]]


def assert_as_in_one_process(found, expected, rel=1e-3):
    """It wants the same replies throughout, so a case must be one in which rounding tips no draw."""
    if (expected.folder / "samples.jsonl").exists():
        assert replies(found.folder) == replies(expected.folder)
    for ours, theirs in zip(tiny.untimed(found.folder), tiny.untimed(expected.folder), strict=True):
        ours, theirs = (line.get("eval", line) | {"reward_accuracy": 0} for line in (ours, theirs))
        assert ours == pytest.approx(theirs, rel=rel, abs=1e-4)


def both(config, settings, layout, recipe=drivetrain.online):
    alone = config["run.dir"].with_name("alone")
    return recipe(config, settings, layout), recipe(config, settings, {"run.dir": alone})


def test_three_roles_a_round_ahead_equal_one_process_and_resume_under_another_layout(online_config, tmp_path, caplog):
    classifier(tmp_path / "judge")
    settings = {"train.steps": 5, "online.staleness": 1, "preference.loss": "grpo", "optim.eps": 1e-4}
    settings |= {"reward.model": tmp_path / "judge", "data.valid": tiny.chat_rows(2), "run.eval_every": 2}
    drivetrain.online(online_config, settings, ALL, {"run.stop_at": 3})
    assert "sampling, from rank 3: 1 worker" in caplog.text
    assert_as_in_one_process(*both(online_config, settings, {}))


@pytest.mark.slow
@pytest.mark.parametrize("staleness", [0, 1])
def test_online_dpo_at_pp_2_and_ep_2_beside_a_reference_and_a_reward_for_20_rounds(online_config, tmp_path, staleness):
    classifier(tmp_path / "judge")
    config = online_config | moe_case(tmp_path) | {"sampling.max_new_tokens": 12}
    settings = {"train.steps": 20, "online.staleness": staleness, "reward.model": tmp_path / "judge"}
    layout = {"parallel": {"pp": 2, "ep": 2}, "reference": {"workers": 2, "ep": 2}, "reward.workers": 2}
    apart, alone = both(config, settings, layout)
    assert_as_in_one_process(apart, alone)
    drivetrain.online(config, settings, layout, {"run": {"dir": tmp_path / "stopped", "stop_at": 9}})
    resumed = drivetrain.online(config, settings, layout, {"run.dir": tmp_path / "stopped"})
    tiny.assert_identical(tiny.stored_weights(resumed.model), tiny.stored_weights(apart.model))


@pytest.mark.slow
@pytest.mark.cluster
@pytest.mark.parametrize("launcher", ["torchrun", "ray"])
def test_that_job_on_three_hosts_with_samplers_beside_the_reward(online_config, tmp_path, hosts, launcher):
    classifier(tmp_path / "judge")
    config = online_config | moe_case(tmp_path) | {"sampling.max_new_tokens": 12, "reward.model": tmp_path / "judge"}
    config |= {"train.steps": 20, "online.staleness": 1}
    layout = ALL | {"parallel.pp": 2, "parallel.ep": 2}
    if launcher == "ray":
        hosts[0].run(command("online", config, layout, {"launch.ray": hosts.ray(cpus=[4, 1, 2])}))
    else:
        for code, output in [each.wait() for each in hosts.torchrun(command("online", config, layout), [4, 1, 2])]:
            assert code == 0, output
        assert not hosts.left()
    assert_as_in_one_process(drivetrain.online(config), drivetrain.online(config, {"run.dir": tmp_path / "alone"}))


@pytest.mark.parametrize(
    ("variant", "settings", "layout"),
    [
        ("qwen3-moe", {}, {"parallel": {"ep": 2}, "sampling": {"workers": 2, "tp": 2}}),
        slow("qwen3-moe", {}, {"parallel": {"tp": 2, "pp": 2}, "sampling": {"workers": 4, "pp": 2, "ep": 2}}),
        slow(
            "qwen3-moe",
            {"lora.rank": 2},
            {"parallel": {"cp": 2}, "sampling": {"workers": 3, "tp": 3}} | {"reference.workers": 1},
        ),
        slow("llama", {"lora.rank": 2, "model.quantize": "int8"}, ALL | {"parallel.workers": 2}),
        slow("llama", {"train.qat": "int8"}, {"parallel.workers": 2, "sampling.workers": 1}),
        slow("llama", {"train.qat": "int8"}, {"sampling": {"workers": 2, "tp": 2}}),
        slow("llama", {"model.implementation": "transformers"}, ALL | {"parallel.workers": 2}),
        slow("llama", {"model.implementation": "transformers", "lora.rank": 2}, {"sampling.workers": 2}),
        slow("llama", {"online": {"staleness": 2, "updates": 2}}, {"parallel.offload": True, "sampling.workers": 1}),
    ],
)
def test_samplers_of_another_layout_have_the_policys_weights(online_config, tmp_path, variant, settings, layout):
    model = tiny.stopping_often(tiny.make_model(tmp_path / "m", variant, **SIZES))
    config = online_config | {"model.source": model, "preference.loss": "grpo", "optim": {"eps": 1e-3, "lr": 1e-2}}
    apart, alone = both({key: x for key, x in config.items() if key != "optim.lr"}, settings, layout)
    assert_as_in_one_process(apart, alone)
    assert "online" in settings or max(line["sampler_gap"] for line in apart.metrics) < 1e-5


@pytest.mark.slow
def test_samplers_in_bf16_get_the_weights_that_the_policy_decodes_with(online_config):
    assert_as_in_one_process(*both(online_config, {"train.precision": "bf16"}, ALL), rel=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("train", ["none", "all"])
def test_images_reach_every_role_and_a_trained_tower_the_samplers(online_config, vision_model, tmp_path, train):
    rows = tiny.write_jsonl(tmp_path / "rows.jsonl", vision.mixed_rows(tmp_path, (1, 0, 2, 1)))
    config = online_config | {"model.source": vision_model("qwen2_5_vl"), "data.train": rows, "train.steps": 3}
    apart, alone = both(config, {"preference.loss": "grpo", "vision.train": train}, ALL)
    assert_as_in_one_process(apart, alone)
    assert max(line["sampler_gap"] for line in apart.metrics) < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize("layout", [{"sampling": {"workers": 2, "ep": 2}}, {"reward.workers": 1}, ALL])
def test_environments_live_where_the_replies_are_sampled(agent_config, tmp_path, layout):
    classifier(tmp_path / "judge")
    config = agent_config | {"reward.model": tmp_path / "judge", "optim.eps": 1e-3, "preference.beta": 0.1}
    settings = {"online": ENVIRONMENT["online"] | {"staleness": 1}, "train.steps": 3}
    drivetrain.online(config, settings, layout, {"run.stop_at": 1})
    assert_as_in_one_process(*both(config, settings, layout))


@pytest.mark.slow
@pytest.mark.parametrize(("recipe", "settings"), [("dpo", {}), ("dpo", {"lora.rank": 2}), ("kto", {})])
def test_a_recipe_on_pairs_takes_a_separate_reference(pair_config, recipe, settings):
    layout = {"parallel.workers": 2, "reference": {"workers": 2, "pp": 2}}
    assert_as_in_one_process(*both(pair_config | {"optim.eps": 1e-4}, settings, layout, getattr(drivetrain, recipe)))


@pytest.mark.slow
def test_verify_checks_every_roles_layout(online_config, tmp_path):
    layout = ALL | {"reference": {"workers": 2, "tp": 2}, "sampling": {"workers": 2, "pp": 2}}
    layout = {key: value for key, value in layout.items() if key not in ("reference.workers", "sampling.workers")}
    found = drivetrain.verify("online", online_config, layout, {"online.staleness": 1}, steps=3)
    assert (found.steps, found.error < 1e-5, online_config["run.dir"].exists()) == (3, True, False)


def large_and_small(mesh):
    values = [
        bytes([mesh.world.rank + 1]) * size
        for size in (3, 2**17 * (1 + mesh.world.rank), 2**17 * (1 - mesh.world.rank))
    ]
    return mesh.world.all_gather_object([mesh.world.broadcast_object(value) for value in values])


@pytest.mark.slow
def test_an_answer_of_any_size_reaches_all_ranks(model):
    assert on_ranks(large_and_small, model, workers=2) == [[b"\1" * size for size in (3, 2**17, 2**17)]] * 2


def failing(completion_ids, trainer_state):
    assert trainer_state.global_step < 2, "no more"
    return scorers.low_ids(completion_ids)


def dying_once(completion_ids, prompts, trainer_state):
    if trainer_state.global_step == 3 and not (mark := Path(os.environ["MARK"])).exists():
        mark.touch()
        os.kill(os.getpid(), int(os.environ["SIGNAL"]))
    return scorers.low_ids(completion_ids)


@pytest.mark.slow
def test_a_roles_reward_that_fails_saves_the_run(online_config):
    with pytest.raises(
        RunError, match=r"step 3: the reward function .* raised AssertionError .*no more.* Step 2 is saved"
    ):
        drivetrain.online(online_config, ALL, {"reward.function": failing, "online.staleness": 1})
    with pytest.raises(InputError, match=r"reward\.function nowhere\.py:f"):
        drivetrain.online(online_config, ALL, {"reward.function": "nowhere.py:f", "run.on_change": "new"})


@pytest.mark.processes
def test_a_role_that_is_killed_is_named_and_the_restart_ends_in_the_same_weights(online_config, tmp_path, monkeypatch):
    monkeypatch.setenv("MARK", str(tmp_path / "mark"))
    monkeypatch.setenv("SIGNAL", str(signal.SIGKILL.value))
    config = online_config | {"reward.function": f"{__name__}:dying_once", "online.staleness": 1, "train.steps": 5}
    apart, alone = both(config | {"run.save_every": 1, "launch.cpus": 1}, {}, {"reward.workers": 1})
    assert "rank 1 (reward)" in (apart.folder / "incidents.jsonl").read_text()
    tiny.assert_identical(tiny.stored_weights(apart.model), tiny.stored_weights(alone.model))


@pytest.mark.slow
def test_a_signal_to_a_role_alone_saves_the_run(online_config, tmp_path, monkeypatch):
    monkeypatch.setenv("MARK", str(tmp_path / "mark"))
    monkeypatch.setenv("SIGNAL", str(signal.SIGTERM.value))
    config = online_config | {"reward.function": f"{__name__}:dying_once", "train.steps": 6, "reward.workers": 1}
    with pytest.raises(SystemExit, match="143"):
        drivetrain.online(config)
    assert [path.name for path in config["run.dir"].glob("checkpoints/*")] == ["step-000004"]


@pytest.mark.slow
def test_a_hang_report_starts_with_the_role_that_is_stuck(online_config):
    settings = {"reward.function": "tests.support.scorers:asleep", "run": {"timeout": 6, "max_restarts": 0}}
    with pytest.raises(RunError) as caught:
        drivetrain.online(online_config, ALL, settings)
    _, stuck, waiting, *idle = str(caught.value).splitlines()
    assert re.match(r"  rank 2 \(reward\) on .* stuck, in the reward function .*asleep of step 1", stuck)
    assert re.match(r"  rank 0 on .* in a call to reward\.workers of step 1.*rank 2 \(reward\) never arrived", waiting)
    assert "rank 1 (reference)" in idle[0]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"reference.tp": 2}, "reference: tp has no effect without workers"),
        ({"sampling": {"workers": 3, "tp": 2}}, r"the layout of sampling\.workers cannot work: tp \* pp \* cp is 2"),
        ({"reference": {"workers": 2, "ep": 2}}, r"reference\.ep is 2, but the model has no experts"),
        ({"reference.workers": 1, "preference.loss": "dapo"}, "the reference settings have no effect"),
    ],
)
def test_a_layout_that_cannot_work_is_refused(online_config, settings, message):
    with pytest.raises(InputError, match=message):
        drivetrain.online(online_config, settings)


def test_torchruns_processes_go_to_the_policy_unless_a_role_takes_them(online_config):
    config = load_config(OnlineConfig, online_config, ALL)
    dims = choose_dims(config.parallel, [], 7, start._roles(config))
    assert (dims.workers, dims.rank_name(3), dims.rank_name(5)) == (4, "rank 3", "rank 5 (reward)")
    with pytest.raises(InputError, match=r"is at least 1 and reference\.workers is 1 .* but 3 processes were started"):
        choose_dims(config.parallel, [], 3, dims.roles)
