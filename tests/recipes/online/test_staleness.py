"""Sampling ahead of training, in one process: which weights draw a round, the loss's correction, and resuming."""

import json

import pytest
import torch
from transformers import AutoTokenizer

import drivetrain
from drivetrain import InputError, RunError
from drivetrain.data.example import TokenSequence
from drivetrain.engine.engine import Engine
from tests.support import peers, scorers, tiny
from tests.support.marks import slow

ENVIRONMENT = {"online": {"tools": [], "environment": "tests.support.agents:Counter"}}


def assert_identical_runs(found, expected):
    assert tiny.metrics(found.folder, "samples.jsonl") == tiny.metrics(expected.folder, "samples.jsonl")
    assert tiny.untimed(found.folder) == tiny.untimed(expected.folder)
    tiny.assert_identical(tiny.stored_weights(found.model), tiny.stored_weights(expected.model))


@pytest.mark.parametrize(
    ("staleness", "updates", "expected"), [(1, 1, [0, 0, 1, 2, 3, 4]), (2, 2, [0, 0, 0, 2, 4, 6]), (9, 1, [0] * 6)]
)
def test_a_round_is_drawn_by_the_weights_of_so_many_rounds_before(
    online_config, monkeypatch, staleness, updates, expected
):
    seen, states, generate = [], [], Engine.generate
    monkeypatch.setattr(Engine, "generate", lambda self, *rest: seen.append(self.updates) or generate(self, *rest))

    def reward(completion_ids, trainer_state):
        states.append(trainer_state.global_step)
        return scorers.low_ids(completion_ids)

    settings = {"online": {"staleness": staleness, "updates": updates}, "train.steps": 6 * updates}
    drivetrain.online(online_config, settings, {"reward.function": reward, "sampling.max_new_tokens": 2})
    assert (seen, states) == (expected, list(range(0, 6 * updates, updates)))


@pytest.mark.parametrize(("loss", "updates"), [("grpo", 1), slow("grpo", 2), ("rloo", 1), slow("gspo", 1)])
def test_a_stale_rounds_gradient_is_the_importance_weighted_one_in_transformers(
    online_config, talker, tmp_path, gradients, loss, updates
):
    """The second round is drawn by the first weights. The weights that it trains are those of a run of one round."""
    beta = 0.5 * (loss == "grpo")
    preference = {"loss": loss, "beta": beta, "normalizer": "token", "baseline": "mean", "scale_rewards": "none"}
    config = peers.OPTIM | {"preference": preference, "sampling.max_new_tokens": 4, "online.updates": updates}
    settings = {"online": {"staleness": 1, "importance_cap": 1.02}, "optim.lr": 0.3}
    first = drivetrain.online(online_config, config, settings, {"train.steps": updates, "run.dir": tmp_path / "first"})
    gradients.clear()
    run = drivetrain.online(online_config, config, settings, {"train.steps": updates + 1})
    policy, behaviour, tokenizer = tiny.oracle(first.model), tiny.oracle(talker), AutoTokenizer.from_pretrained(talker)
    terms, ratios, divergences = [], [], []
    for line in (line for line in tiny.metrics(run.folder, "samples.jsonl") if line["step"] == updates + 1):
        chat = [{"role": "user", "content": line["prompt"]}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        mean = sum(each["reward"] for each in line["completions"]) / 3
        for each in line["completions"]:
            sequence = TokenSequence.completing(prompt, each["tokens"])
            logprobs = tiny.plain_logprobs(policy, sequence)
            moved = (logprobs - tiny.plain_logprobs(behaviour, sequence)).detach()
            whole = {"grpo": lambda x: x, "gspo": torch.mean, "rloo": torch.sum}[loss]
            ratios.append(whole(moved).exp().expand_as(moved))
            terms.append(-ratios[-1].clamp(max=1.02) * (each["reward"] - mean) * whole(logprobs).expand_as(moved))
            behind = tiny.plain_logprobs(behaviour, sequence).detach() - logprobs  # it is the reference too
            unit = (logprobs - logprobs.detach()).exp()
            divergences.append(ratios[-1].clamp(max=1.02) * unit * (behind.expm1() - behind))
    (torch.cat(terms).mean() + beta * torch.cat(divergences).mean()).backward()
    assert not beta or run.metrics[updates]["kl"] == pytest.approx(torch.cat(divergences).mean().item(), rel=1e-3)
    tiny.assert_gradients_match(gradients[updates], tiny.oracle_gradients(policy), 1e-4)
    assert 0 < run.metrics[updates]["capped"] == pytest.approx((torch.cat(ratios) > 1.02).float().mean().item())


@pytest.mark.parametrize(
    ("settings", "stops"),
    [
        ({"online.staleness": 1}, [2]),
        ({"online": {"staleness": 2, "updates": 2}, "preference.loss": "grpo"}, [1, 4]),
        slow({"online.staleness": 3, "lora.rank": 2, "preference.loss": "rloo"}, [1, 2, 3, 4, 5]),
    ],
)
def test_a_run_resumes_exactly(online_config, tmp_path, settings, stops):
    config = online_config | {"train.steps": 6, "sampling.max_new_tokens": 4}
    for stop in stops:
        drivetrain.online(config, settings, {"run.stop_at": stop})
    assert_identical_runs(
        *(drivetrain.online(config, settings, own) for own in ({}, {"run.dir": tmp_path / "whole"})),
    )


@pytest.mark.parametrize("changes", [slow({}), ENVIRONMENT])
def test_episodes_that_were_drawn_ahead_are_resumed_without_their_environments(agent_config, tmp_path, changes):
    settings = {"online.staleness": 1, "train": {"steps": 3, "batch_size": 2}}
    drivetrain.online(agent_config, changes, settings, {"run.stop_at": 2})
    runs = (drivetrain.online(agent_config, changes, settings, own) for own in ({}, {"run.dir": tmp_path / "whole"}))
    assert_identical_runs(*runs)


def test_replies_outlive_a_reward_that_fails_on_them(online_config, tmp_path):
    def failing(completion_ids, trainer_state):
        assert trainer_state.global_step < 3
        return scorers.low_ids(completion_ids)

    config = online_config | {"online.staleness": 1, "train.steps": 5, "sampling.max_new_tokens": 4}
    with pytest.raises(
        RunError, match=r"step 3: the reward function .*failing raised AssertionError.* Step 2 is saved"
    ):
        drivetrain.online(config, {"reward.function": failing})
    (saved,) = config["run.dir"].glob("checkpoints/*/ahead.json")
    assert json.loads(saved.read_text())["rounds"].keys() == {"3", "4"}
    runs = [drivetrain.online(config, own) for own in ({}, {"run.dir": tmp_path / "whole"})]
    tiny.assert_identical(*(tiny.stored_weights(run.model) for run in runs))


def test_a_cap_without_a_use_is_refused(online_config):
    for settings in ({"preference.loss": "grpo"}, {"online.staleness": 1}):
        with pytest.raises(InputError, match=r"online\.importance_cap has no effect"):
            drivetrain.online(online_config, settings, {"online.importance_cap": 3})
