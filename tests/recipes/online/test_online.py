"""The online recipe in one process, against transformers and TRL."""

import json
import math
import signal
from functools import partial

import pytest
import torch
from transformers import AutoTokenizer

import drivetrain
from drivetrain import RunError
from drivetrain.config.sections import PreferenceConfig, SamplingConfig
from drivetrain.data.example import Example, TokenSequence, with_column
from drivetrain.engine.engine import Engine
from drivetrain.engine.losses import PairwiseLoss
from tests.support import tiny
from tests.support.decoding import requests
from tests.support.paths import SCORERS
from tests.support.ranks import training, wait_until


def rollouts(folder, model, step=1):
    """Each prompt's sequences and rewards."""
    tokenizer, groups = AutoTokenizer.from_pretrained(model), []
    for line in (line for line in tiny.metrics(folder, "samples.jsonl") if line["step"] == step):
        prompt = tokenizer.apply_chat_template(
            [{"role": "user", "content": line["prompt"]}], add_generation_prompt=True
        )
        groups.append(
            [(TokenSequence.completing(prompt["input_ids"], c["tokens"]), c["reward"]) for c in line["completions"]]
        )
    return groups


@pytest.mark.parametrize("loss", ["sigmoid", "ipo", "sppo", "sppo_hard"])
def test_a_pairwise_step_equals_transformers_on_the_sampled_ids(online_config, model_of, gradients, loss, device):
    source, settings = online_config["model.source"], {"preference.loss": loss, "sampling.temperature": 0.8}
    settings |= {"reference.source": model_of("llama", 1), "run.stop_at": 1, "train.device": device}
    folder = drivetrain.online(online_config, settings).folder
    policy, reference, terms = tiny.oracle(source), tiny.oracle(model_of("llama", 1)), []
    for group in rollouts(folder, source):
        (best, high), (worst, low) = (pick(group, key=lambda reply: reply[1]) for pick in (max, min))
        won, lost = (tiny.plain_logprobs(policy, s) - tiny.plain_logprobs(reference, s).detach() for s in (best, worst))
        goal = 10 * ((1 / (1 + math.exp(low - high)) if loss == "sppo" else 1) - 0.5)
        terms.append(
            {
                "sigmoid": -torch.nn.functional.logsigmoid(0.1 * (won.sum() - lost.sum())),
                "ipo": (won.mean() - lost.mean() - 5) ** 2,
            }.get(loss, (won.sum() - goal) ** 2 + (lost.sum() + goal) ** 2)
        )
    (expected := torch.stack(terms).mean()).backward()
    assert tiny.metrics(folder)[0]["loss"] == pytest.approx(expected.item(), rel=1e-5)
    tiny.assert_gradients_match(gradients[0], tiny.oracle_gradients(policy))

    # A random model's replies do not survive decoding and encoding, so training on the text would have shown.
    tokenizer, replies = AutoTokenizer.from_pretrained(source), tiny.metrics(folder, "samples.jsonl")[0]["completions"]
    assert any(tokenizer.encode(tokenizer.decode(reply["tokens"])) != reply["tokens"] for reply in replies)


@pytest.mark.parametrize("extra", [{}, {"train.precision": "bf16"}, {"lora.rank": 2}])
def test_the_first_sigmoid_loss_is_ln_2_and_a_line_has_all_the_metrics(online_config, extra):
    folder = drivetrain.online(online_config, extra).folder
    first, *_, last = tiny.metrics(folder)
    assert (first["loss"], first["kl"], last["kl"] > 0) == (pytest.approx(math.log(2), abs=1e-6), 0, True)
    replies = [c for line in tiny.metrics(folder, "samples.jsonl") if line["step"] == 1 for c in line["completions"]]
    assert first["reward"] == pytest.approx(sum(reply["reward"] for reply in replies) / 12)
    assert first["reply_length"] == pytest.approx(sum(len(reply["tokens"]) for reply in replies) / 12)
    assert 0 < first["cut_off"] == pytest.approx(sum(not reply["stopped"] for reply in replies) / 12)
    phases = [first[f"{phase}_seconds"] for phase in ("generate", "reward", "reference", "update")]
    assert min(phases) > 0 and sum(phases) <= first["seconds"]


@pytest.mark.parametrize("loss", ["sigmoid", "grpo"])
def test_the_reward_rises_on_unseen_prompts_and_the_best_model_is_kept(online_config, loss):
    settings = {"preference.loss": loss, "train.steps": 12, "data.split": "7,4", "optim.lr": 2e-2}
    settings |= {"sampling.samples": 32, "sampling.max_new_tokens": 2}
    run = drivetrain.online(online_config, settings, {"run": {"eval_every": 6, "keep_best": True}})
    lines = [line for line in tiny.metrics(run.folder) if "eval" in line]
    rewards = [line["eval"]["reward"] for line in lines]
    assert ([line["step"] for line in lines], rewards[2] > rewards[0] + 0.25) == ([0, 6, 12], True), rewards
    assert [line.get("best", False) for line in lines] == [r == max(rewards[: n + 1]) for n, r in enumerate(rewards)]


def test_nothing_is_computed_twice(online_config, monkeypatch):
    calls, run = [], Engine._run_passes

    def counting(self, examples, *rest):
        calls.append((self.optimizer is not None, examples))
        return run(self, examples, *rest)

    monkeypatch.setattr(Engine, "_run_passes", counting)
    folder = drivetrain.online(online_config, {"preference.loss": "grpo", "online.updates": 2, "train.steps": 4}).folder
    assert [trained for trained, _ in calls] == [False, True, True] * 2
    groups = rollouts(folder, online_config["model.source"])
    once = sum(group[0][0].target_positions[0] + sum(len(s.target_positions) for s, _ in group) for group in groups)
    assert sum(example.size for example in calls[1][1]) == tiny.metrics(folder)[0]["tokens"] == once
    assert {line["step"] for line in tiny.metrics(folder, "samples.jsonl")} == {1, 3}


def test_identical_replies_give_no_margin_and_a_first_token_gives_a_gradient(model, model_of):
    policy, reference = tiny.make_engine(model), tiny.make_engine(model_of("llama", 1), frozen=True)
    for rejected, alike in (([7, 8, 9], True), ([6, 8, 9], False)):
        sides = TokenSequence.completing([*range(20)], [7, 8, 9]), TokenSequence.completing([*range(20)], rejected)
        pairs = [Example((sides[0], TokenSequence(sides[1].tokens, sides[1].targets, 1)))]
        pairs = with_column(pairs, "reference", reference.logprobs(pairs))
        margin = policy.forward_backward(pairs, PairwiseLoss(PreferenceConfig()))["reward_margin"].abs()
        assert (margin < 1e-6, policy.model.norm(policy.model.reduce_gradients()) < 1e-6) == (alike, alike)


def test_a_tied_round_makes_no_update_and_adam_does_not_count_it(online_config, gradients, capsys):
    settings = {"reward.function": "tests.support.scorers:tied_in_even_steps", "train.steps": 5, "optim.clip": 0}
    drivetrain.online(online_config, settings, {"run.stop_at": 2})
    run = drivetrain.online(online_config, settings)
    lines = tiny.metrics(run.folder)
    assert [(line["loss"] is None, line["tied"]) for line in lines] == [(False, 0), (True, 1)] * 2 + [(False, 0)]
    assert "2 of the 5 steps made no update" in capsys.readouterr().err

    weights = {name: torch.nn.Parameter(w) for name, w in tiny.stored_weights(online_config["model.source"]).items()}
    adam = torch.optim.Adam(weights.values())
    for lr, step in zip((1e-3, 0.6e-3, 0.2e-3), gradients, strict=True):
        adam.param_groups[0]["lr"] = lr
        for name, weight in weights.items():
            weight.grad = step[name]
        adam.step()
    torch.testing.assert_close(tiny.stored_weights(run.model), weights, rtol=0, atol=1e-6)


@pytest.mark.parametrize(("flags", "rounds"), [({}, 3), ({"preference.loss": "grpo", "online.patience": 2}, 2)])
def test_a_run_in_which_nothing_ranks_fails(online_config, cli, flags, rounds):
    code, _, messages = cli(
        "online", online_config, flags, {"reward.function": "tests.support.scorers:constant", "run.save_every": 1}
    )
    assert (code, f"nothing was learned: in {rounds} rounds" in messages) == (1, True)
    assert not any((online_config["run.dir"] / name).exists() for name in ("model", "checkpoints"))
    assert cli("online", online_config, {"sampling.samples": 4})[0] == 0  # the folder does not refuse a correction


def test_an_unscored_reply_is_in_no_pair(online_config):
    def judge(completions, trainer_state):
        return [[None, None, None], [-1, None, -1], [-1, None, -3]][trainer_state.global_step] * (len(completions) // 3)

    folder = drivetrain.online(online_config, {"reward.function": judge}).folder
    lines, last = tiny.metrics(folder), rollouts(folder, online_config["model.source"], 3)
    assert [(line["reward"], line["tied"]) for line in lines] == [(None, 1), (-1, 1), (-2, 0)]
    assert lines[2]["targets"] == sum(len(group[n][0].target_positions) for group in last for n in (0, 2))


@pytest.mark.parametrize("extra", [{"preference.loss": "sppo"}, {"preference.loss": "grpo", "lora.rank": 2}])
def test_resuming_at_any_step_changes_no_bit(online_config, tmp_path, extra):
    config = online_config | extra | {"online.updates": 3, "train.steps": 10, "data.split": "8,3", "run.eval_every": 4}
    whole = drivetrain.online(config, {"run.dir": tmp_path / "whole"})
    for stop in (1, 2, 3, 4, 8, 10):
        run = drivetrain.online(config, {"run.stop_at": stop})
    tiny.assert_identical(tiny.stored_weights(run.model), tiny.stored_weights(whole.model))
    assert tiny.untimed(run.folder) == tiny.untimed(whole.folder)
    assert tiny.metrics(run.folder, "samples.jsonl") == tiny.metrics(whole.folder, "samples.jsonl")


@pytest.mark.slow
def test_killed_and_resumed_a_run_ends_with_the_same_weights(online_config, tmp_path):
    config = online_config | {"reward.function": f"{SCORERS}:low_ids", "online.updates": 2, "preference.loss": "grpo"}
    config |= {"parallel.workers": 2, "train.steps": 24, "run.save_every": 3}
    with training(config, "online") as (launcher, _):
        wait_until(lambda: (config["run.dir"] / "metrics.jsonl").read_text().count("\n") > 4)
        launcher.kill()
    assert launcher.returncode == -signal.SIGKILL and not (config["run.dir"] / "model").exists()
    run, whole = drivetrain.online(config), drivetrain.online(config, {"run.dir": tmp_path / "whole"})
    tiny.assert_identical(tiny.stored_weights(run.model), tiny.stored_weights(whole.model))
    assert tiny.untimed(run.folder) == tiny.untimed(whole.folder)


def test_each_round_and_sample_has_its_own_draws(online_config):
    online_config["data.train"].write_text('{"prompt": "a"}\n' * 2)
    folder = drivetrain.online(online_config, {"optim.lr": 0, "train.steps": 4}).folder
    replies = [c["tokens"] for line in tiny.metrics(folder, "samples.jsonl") for c in line["completions"]]
    assert len(set(map(tuple, replies))) == len(replies) == 24


def test_a_reply_ends_at_max_length(online_config, talker):
    folder = drivetrain.online(online_config, {"data.max_length": 28, "sampling.max_new_tokens": 10**9}).folder
    assert max(len(s.tokens) for step in (1, 2) for group in rollouts(folder, talker, step) for s, _ in group) == 28


def test_the_budget_of_the_cache_makes_replies_wait_or_is_refused(model, monkeypatch):
    from drivetrain.generation import scheduler

    engine, sizes, make = tiny.make_engine(model), [], scheduler.SharedPrefixCache
    monkeypatch.setattr(
        scheduler,
        "SharedPrefixCache",
        lambda m, s, slots, *n: sizes.append(slots * sum(n[:2])) or make(m, s, slots, *n),
    )
    settings, per_token = partial(SamplingConfig, samples=4, max_new_tokens=9), 2 * 3 * 2 * 8 * 4

    def tokens(sampling):
        return [[reply.tokens for reply in group] for group in engine.generate(requests(9), sampling)]

    assert tokens(settings()) == tokens(settings(cache_gib=120 * per_token / 2**30))
    assert sizes[0] > 1000 and max(sizes[1:]) <= 120
    with pytest.raises(drivetrain.InputError, match="has room for 20 tokens"):
        tokens(settings(cache_gib=20 * per_token / 2**30))


USER, BOT = {"role": "user", "content": "the cat"}, {"role": "assistant", "content": "yes"}


@pytest.mark.parametrize(
    ("row", "given"),
    [
        ({"prompt": "the cat"}, "the cat"),
        ({"prompt": "the cat", "completion": "yes"}, "the cat"),
        ({"prompt": [USER], "completion": [BOT]}, [USER]),
        ({"messages": [USER, BOT]}, [USER]),
        ({"messages": [USER]}, [USER]),
        ({"conversations": [{"from": "human", "value": "the cat"}, {"from": "gpt", "value": "yes"}]}, [USER]),
        ({"instruction": "the cat", "input": "", "output": "yes"}, "the cat"),
        ({"prompt": "the cat", "chosen": "yes", "rejected": "no"}, "the cat"),
        ({"chosen": [USER, BOT], "rejected": [USER, BOT | {"content": "no"}]}, [USER]),
        ({"text": "the cat"}, None),
        ({"chosen": "the cat yes", "rejected": "the cat no"}, None),
    ],
)
def test_prompts_come_from_every_format_and_keep_their_form(online_config, talker, row, given):
    tiny.write_jsonl(online_config["data.train"], [row])
    tokenizer, seen = AutoTokenizer.from_pretrained(talker), {}
    expected = tokenizer.apply_chat_template([USER], add_generation_prompt=True) if given else tokenizer("the cat")
    (record,) = drivetrain.inspect("online", online_config)
    assert record == {"tokens": expected["input_ids"], "targets": [None] * len(expected["input_ids"])}
    drivetrain.online(online_config, {"reward.function": lambda **all_: seen.update(all_) or [0, 1, 2]})
    assert seen["prompts"] == [given or "the cat"] * 3
    reply = seen["completions"][0]
    assert reply[0]["role"] == "assistant" if isinstance(given, list) else isinstance(reply, str)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"sampling.samples": 1}, "sampling.samples must be at least 2 for sigmoid"),
        ({"sampling.temperature": 0}, "sampling.temperature"),
        ({"sampling.top_k": 1}, "all the same"),
        ({"reward.function": "[]"}, "give reward.function or reward.model"),
        ({"reward.weights": "[1, 2]"}, "one number for each of the 1"),
        ({"preference.beta": 0}, "beta must be above 0 for sigmoid"),
        ({"preference.clip": 0.3}, "clip has no effect on sigmoid"),
        ({"preference.loss": "grpo", "preference.beta": 0, "reference.source": "x"}, "have no effect"),
        ({"data.max_length": 5}, "the prompt fills data.max_length"),
    ],
)
def test_settings_that_cannot_work(online_config, cli, flags, message):
    code, _, messages = cli("online", online_config, flags)
    assert (code, message in messages, online_config["run.dir"].exists()) == (2, True, False), messages


def test_a_changed_answer_is_a_change_of_the_data(online_config):
    drivetrain.online(online_config, {"run.stop_at": 1})
    rows = [json.loads(line) for line in online_config["data.train"].read_text().splitlines()]
    tiny.write_jsonl(online_config["data.train"], [rows[0] | {"completion": "another"}, *rows[1:]])
    with pytest.raises(drivetrain.InputError, match=r"the data, .* changed"):
        drivetrain.online(online_config)


def test_verify_checks_the_sampler_too(online_config, monkeypatch):
    from drivetrain.generation import inference_model

    settings = {"preference.loss": "grpo", "lora": {"rank": 2, "dropout": 0.1}, "sampling.temperature": 0.7}
    assert drivetrain.verify("online", online_config, settings, {"parallel": {"pp": 2, "cp": 2}}).error < 1e-5
    assert not online_config["run.dir"].exists()
    monkeypatch.setattr(
        inference_model, "sample", lambda logits, *rest, sample=inference_model.sample: sample(1.1 * logits, *rest)
    )
    with pytest.raises(RunError, match="the sampler's log-probabilities"):
        drivetrain.verify("online", online_config)
