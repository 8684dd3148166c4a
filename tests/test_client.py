"""`drivetrain.load`: its calls against transformers and against one process, and what it refuses."""

import runpy
import subprocess
import sys

import psutil
import pytest
import torch

import drivetrain
from tests.support import tiny
from tests.support.paths import ROOT

SETTINGS = {"train.precision": "fp32", "train.device": "cpu", "optim.lr": 1e-2}
ROWS = tiny.chat_rows(5)


def calls(folder, output, settings):
    """Every call, with a refused one among them."""
    weighted = drivetrain.loss(per="example")(lambda x, batch: -batch.sum_by_reply(x) * batch.columns["weight"])
    with drivetrain.load(folder, SETTINGS, settings) as model:
        numbers = [model.forward_backward(ROWS)["loss"], model.step()["grad_norm"]]
        with pytest.raises(drivetrain.InputError, match="index 1: "):
            model.forward_backward([ROWS[0], {"nothing": 1}])
        numbers += [model.forward_backward(ROWS, weighted, {"weight": [1.0, -1.0, 0.5, 0.0, 2.0]})["loss"]]
        numbers += [*model.step(lr=1e-3).values(), *torch.cat(model.logprobs(ROWS)).tolist()]
        replies = [model.generate(["the cat", "a dog"], samples=2, max_new_tokens=6) for _ in range(2)]
        return numbers, replies, tiny.oracle(model.save(output))


def test_two_steps_equal_adamw_on_transformers(model, config, tmp_path):
    tiny.write_jsonl(config["data.train"], ROWS)
    encoded, plain = drivetrain.inspect("sft", config, {"data.shuffle": False}, count=5), tiny.oracle(model)

    def logprobs(model):
        scores = [model(torch.tensor([row["tokens"]])).logits[0].log_softmax(-1) for row in encoded]
        places = [[(at, id) for at, id in enumerate(row["targets"]) if id is not None] for row in encoded]
        return [torch.stack([own[place] for place in each]) for own, each in zip(scores, places, strict=True)]

    optimizer, expected = torch.optim.AdamW(plain.parameters(), weight_decay=0), []
    weights = torch.tensor([1.0, -1.0, 0.5, 0.0, 2.0])
    for lr, reduce in ((1e-2, torch.cat), (1e-3, lambda rows: weights * torch.stack([row.sum() for row in rows]))):
        optimizer.param_groups[0]["lr"], loss = lr, -reduce(logprobs(plain)).mean()
        loss.backward()
        expected += [loss.item(), torch.nn.utils.clip_grad_norm_(plain.parameters(), 1).item()]
        optimizer.step()
        optimizer.zero_grad()
    expected += [1e-3, *torch.cat(logprobs(plain)).tolist()]
    numbers, (first, second), saved = calls(model, tmp_path / "saved", {})
    assert numbers == pytest.approx(expected, rel=1e-3)
    assert torch.cat(logprobs(saved)).tolist() == pytest.approx(numbers[5:], rel=1e-4)
    assert first != second


@pytest.mark.parametrize(
    "settings", [{"parallel": {"tp": 2, "pp": 2}}, {"parallel.workers": 2, "lora.rank": 2}], ids=str
)
def test_workers_give_what_one_process_gives_and_end_with_it(model, tmp_path, settings):
    expected = calls(model, tmp_path / "alone", {"lora.rank": settings.get("lora.rank")})
    found = calls(model, tmp_path / "split", settings)
    assert (found[0], found[1]) == (pytest.approx(expected[0], rel=1e-3), expected[1])
    assert not [rank for server in psutil.Process().children() for rank in server.children()]


def test_a_failure_on_a_worker_is_told_and_does_not_hang(model):
    broken = drivetrain.loss(per="token")(lambda logprobs, batch: logprobs.mean())
    with drivetrain.load(model, SETTINGS, {"parallel.pp": 2}) as client:
        with pytest.raises(drivetrain.InputError, match="leave out any mean"):
            client.forward_backward(ROWS, broken)
        with pytest.raises(drivetrain.RunError, match="load the model again"):
            client.logprobs(ROWS)


def test_a_bad_gradient_changes_nothing(model):
    spoilt = drivetrain.loss(per="token")(lambda logprobs, batch: logprobs * torch.nan)
    with drivetrain.load(model, SETTINGS) as client, drivetrain.load(model, SETTINGS) as clean:
        client.forward_backward(ROWS, spoilt)
        with pytest.raises(drivetrain.RunError, match="weights were not changed"):
            client.step()
        for each in (client, clean):
            each.forward_backward(ROWS)
            each.step()
        assert torch.equal(torch.cat(client.logprobs(ROWS)), torch.cat(clean.logprobs(ROWS)))


def test_what_is_refused(model, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(drivetrain.InputError, match=r"train\.epochs is for a recipe's run"):
        drivetrain.load(model, {"train.epochs": 2})
    with drivetrain.load(model, SETTINGS) as client:
        for call, message in [
            (client.step, "call forward_backward first"),
            (lambda: client.forward_backward(ROWS[0]), "give a list"),
            (lambda: client.forward_backward(tiny.pair_rows(2)), "pairs need a loss of their own"),
            (lambda: client.forward_backward(ROWS, lambda logprobs, batch: -logprobs), "under `drivetrain.loss`"),
            (lambda: client.forward_backward(ROWS, columns={"weight": [1]}), "has 1 entries, for 5 rows"),
            (lambda: client.generate(["the cat"], temprature=0), r"did you mean sampling\.temperature"),
            (lambda: client.save(tmp_path), "already holds other files"),
        ]:
            with pytest.raises(drivetrain.InputError, match=message):
                call()
        assert client.save(tmp_path / "model") == client.save(tmp_path / "model")
    assert (tmp_path / "notes.txt").read_text() == "mine"
    with pytest.raises(drivetrain.InputError, match="has been closed"):
        client.logprobs(ROWS)


def test_the_rejection_sampling_example_learns(model):
    fine_tune = runpy.run_path(str(ROOT / "examples/python/rejection_sampling.py"))["fine_tune"]
    problems = [{"prompt": row["prompt"]} for row in tiny.chat_rows(16)]
    with drivetrain.load(model, SETTINGS) as client:
        shares = fine_tune(client, problems, lambda problem, reply: "the" in reply.text, 30, 16, 8, 6)
    assert shares[0] < 0.3 and shares[-1] > 0.7


def test_the_workers_and_their_weights_outlast_a_bad_column_and_a_failed_save(model, tmp_path):
    (tmp_path / "file").touch()
    with drivetrain.load(model, SETTINGS, {"parallel.tp": 2}) as client:
        with pytest.raises(drivetrain.InputError, match="must hold numbers"):
            client.forward_backward(ROWS, columns={"weight": [None] * 5})
        with pytest.raises(drivetrain.RunError, match="cannot write"):
            client.save(tmp_path / "file" / "model")
        assert tiny.oracle(client.save(tmp_path / "model"))


@pytest.mark.processes
def test_a_script_that_never_closes_its_workers_still_exits(model):
    program = f"import drivetrain; model = drivetrain.load({str(model)!r}, {{'parallel.workers': 2}})"
    subprocess.run([sys.executable, "-c", program], check=True, timeout=200)
