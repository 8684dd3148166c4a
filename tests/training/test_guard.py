"""Bad numbers: a replay tells a transient fault from one that repeats, and the weights take neither."""

import random
import re

import pytest
import torch

import drivetrain
from drivetrain import RunError
from drivetrain.engine.engine import Engine
from drivetrain.engine.losses import CrossEntropyLoss
from drivetrain.parallel.comm_stats import first_to_differ
from drivetrain.recipes.online.losses import PolicyLoss
from drivetrain.training import start
from tests.support import saboteur, tiny
from tests.support.faults import assert_undisturbed, incidents
from tests.support.ranks import losses
from tests.support.saboteur import Mishap

SAME = {"prompt": "the cat", "completion": "the cat sat"}


def with_rows(config, rows, name="rows"):
    data = tiny.write_jsonl(config["run.dir"].with_name(f"{name}.jsonl"), rows)
    settings = {"data.train": data, "data.shuffle": False, "optim.schedule": "constant"}
    return config | settings | {"run.dir": config["run.dir"].with_name(name)}


@pytest.fixture
def poisoned(config, monkeypatch):
    """Six steps. The loss has no gradient but NaN where it meets `~`, as in lines 10 and 19."""
    sums, (poison,) = CrossEntropyLoss.sums, tiny.make_tokenizer().encode("~", add_special_tokens=False)

    def spoilt(loss, logprobs, batch):
        if (batch.labels == poison).any():
            logprobs.register_hook(lambda grad: grad * torch.nan)
        return sums(loss, logprobs, batch)

    monkeypatch.setattr(CrossEntropyLoss, "sums", spoilt)
    rows = tiny.chat_rows(24)
    rows[9] = rows[18] = SAME | {"completion": "~"}
    return with_rows(config, rows), with_rows(config, rows[:8] + rows[12:16] + rows[20:], "clean")


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_a_step_that_is_bad_again_stops_the_run_or_leaves_no_trace(poisoned, optimizer):
    config, clean = (each | {"optim.name": optimizer} for each in poisoned)
    with pytest.raises(RunError, match=r"step 3: grad_norm is nan, and again .* from \S+rows.jsonl:10\. .* Step 2 is"):
        drivetrain.sft(config)
    with pytest.raises(RunError, match=r"step 5: .*rows.jsonl:19\. run.max_skips allows no more than 1 .* Step 4 is"):
        drivetrain.sft(config, {"run.on_nonfinite": "skip", "run.max_skips": 1})
    with pytest.raises(RunError, match="allows no more than 1"):  # the count outlives the process
        drivetrain.sft(config, {"run.on_nonfinite": "skip", "run.max_skips": 1})

    result, expected = drivetrain.sft(config, {"run.on_nonfinite": "skip"}), drivetrain.sft(clean)
    tiny.assert_identical(tiny.stored_weights(result.model), tiny.stored_weights(expected.model))
    lines = tiny.metrics(result.folder)
    assert [(x["step"], x["loss"], x["grad_norm"]) for x in lines if "skipped" in x] == [
        (3, None, None),
        (5, None, None),
    ]
    assert [each[:2] for each in incidents(result.folder) if each[0] == "skipped"] == [("skipped", 3), ("skipped", 5)]


def test_a_run_that_skips_every_step_fails(poisoned):
    config = with_rows(poisoned[0], [SAME | {"completion": "~"}] * 8)
    with pytest.raises(RunError, match="nothing was learned"):
        drivetrain.sft(config, {"run.on_nonfinite": "skip"})
    assert "points to the weights" in incidents(config["run.dir"])[0][2]


@pytest.mark.parametrize("choice", ["train", "skip", "stop"])
def test_a_spike_that_repeats_is_traced_to_its_line(config, choice):
    rows = [SAME] * 360
    rows[353] = SAME | {"completion": tiny.sentence(random.Random(0), 30, 30)}
    config = with_rows(config, rows) | {"run.on_spike": choice}
    if choice == "stop":
        with pytest.raises(RunError, match=r"set run.on_spike to skip.* Step 88 is saved"):
            drivetrain.sft(config)
    else:
        drivetrain.sft(config, {"run.stop_at": 85})
        assert (losses(drivetrain.sft(config).folder)[88] is None) == (choice == "skip")
    ((_, step, message),) = incidents(config["run.dir"])
    assert step == 89 and re.search(r"the loss is \S+, after at most .* It comes from \S+rows.jsonl:354\.", message)
    if choice == "train":
        unguarded = drivetrain.sft(config, {"run.spike": 0, "run.dir": config["run.dir"].with_name("unguarded")})
        assert_undisturbed(config["run.dir"], unguarded.folder)


def test_a_spike_that_does_not_repeat_is_left_out(config, tmp_path, monkeypatch):
    config |= {"train.steps": 14, "train.precision": "bf16"}
    whole, forward_backward, pending = (
        drivetrain.sft(config, {"run.dir": tmp_path / "whole"}),
        Engine.forward_backward,
        [1],
    )

    def flipping(engine, examples, loss):
        if engine.updates == 12 and pending and pending.pop():
            engine.model.stages[0].norm.weight.data *= 64  # the working copy, which each update makes anew
        return forward_backward(engine, examples, loss)

    monkeypatch.setattr(Engine, "forward_backward", flipping)
    assert_undisturbed(drivetrain.sft(config).folder, whole.folder)
    assert [each[:2] for each in incidents(config["run.dir"])] == [("transient", 13)]


@pytest.mark.parametrize(
    ("variant", "layout"),
    [("llama", {"tp": 2, "pp": 2}), pytest.param("mixtral", {"cp": 2, "ep": 2, "workers": 4}, marks=pytest.mark.slow)],
)
def test_the_rank_that_made_a_nan_is_named_though_all_get_it(config, model_of, tmp_path, monkeypatch, variant, layout):
    planned = [Mishap(kind, 1, rank, rank) for kind in ("nan forward", "nan backward") for rank in range(4)]
    monkeypatch.setattr(start, "train", saboteur.plan(tmp_path / "plan", planned))
    folder = drivetrain.sft(
        config, {"model.source": model_of(variant), "parallel": layout, "train.steps": 8, "run.trace_collectives": True}
    ).folder
    named = [re.findall(r"rank (\d)", message) for kind, _, message in incidents(folder) if kind == "transient"]
    assert named == [[str(mishap.rank)] for mishap in planned]


@pytest.mark.parametrize(("noise", "blamed"), [(0, "a transient fault of rank 0"), (1, "The replay had other rewards")])
def test_no_rank_is_blamed_where_the_replay_had_other_rewards(online_config, monkeypatch, noise, blamed):
    rng, sums, faults = random.Random(0), PolicyLoss.sums, [torch.nan]

    def reward(completion_ids, **_):
        return [sum(ids) + noise * rng.random() for ids in completion_ids]

    monkeypatch.setattr(
        PolicyLoss, "sums", lambda self, x, batch: sums(self, x * (faults.pop() if faults else 1), batch)
    )
    result = drivetrain.online(online_config, {"preference.loss": "grpo", "reward.function": reward})
    ((_, _, message),) = incidents(result.folder)
    assert blamed in message


def test_the_first_transient_fault_switches_tracing_on_for_good(config, tmp_path, monkeypatch):
    planned = [Mishap("nan forward", 1, 0), Mishap("nan forward", 2, 1), Mishap("nan backward", 6, 0)]
    monkeypatch.setattr(start, "train", saboteur.plan(tmp_path / "plan", planned))
    config |= {"parallel.workers": 2, "train.steps": 8}
    drivetrain.sft(config, {"run.stop_at": 5})
    said = [message for kind, _, message in incidents(drivetrain.sft(config).folder) if kind == "transient"]
    assert [re.findall(r"rank (\d)", message) for message in said] == [[], ["1"], ["0"]]


@pytest.mark.parametrize("seed", range(20))
def test_blame_follows_a_wrong_value_back_through_any_exchanges(seed):
    rng, traces = random.Random(seed), [([], []) for _ in range(6)]
    culprit, wrong = rng.randrange(6), set()
    for turn in range(60):
        wrong |= {culprit} if turn == 20 else set()
        parties = tuple(range(6)) if turn == 59 else tuple(sorted(rng.sample(range(6), rng.choice([2, 3]))))
        for rank in parties:
            traces[rank][0].append((parties, 2.0 if rank in wrong else 1.0))
            traces[rank][1].append((parties, 1.0 + 1e-4 * rng.random()))
        wrong |= set(parties) if wrong & set(parties) else set()
    assert first_to_differ(traces) == [culprit]
