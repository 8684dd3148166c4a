"""A user's own recipe and loss: against transformers and the shipped recipes, under layouts, and when wrong."""

import json
import shutil

import numpy as np
import pytest
import torch

import drivetrain
from drivetrain.recipes.registry import find_recipe
from tests.support import tiny
from tests.support.faults import assert_undisturbed
from tests.support.paths import ROOT
from tests.support.ranks import losses

EXAMPLE = ROOT / "examples/python/hinge.py"
HINGE = f"{EXAMPLE}:hinge"


def reply_logprob(model, reply):
    tokens = torch.tensor([reply["tokens"]])
    logprobs = model(tokens).logits[0].log_softmax(-1)
    return sum(logprobs[place, target] for place, target in enumerate(reply["targets"]) if target is not None)


def test_the_examples_are_short():
    assert all(len(path.read_text().splitlines()) < 60 for path in EXAMPLE.parent.glob("*.py"))


def test_the_hinge_example_equals_plain_code_on_transformers(pair_config, model_of):
    config = pair_config | {"reference.source": model_of("llama", 1), "settings.beta": 0.3, "train.micro_tokens": 60}
    policy, reference = tiny.oracle(config["model.source"]), tiny.oracle(config["reference.source"])
    values = []
    for pair in drivetrain.inspect(HINGE, config, count=4):
        chosen, rejected = (reply_logprob(policy, each) - reply_logprob(reference, each) for each in pair.values())
        values.append((1 - 0.3 * (chosen - rejected)).relu())
    (loss := torch.stack(values).mean()).backward()
    norm = torch.cat([weight.grad.flatten() for weight in policy.parameters()]).norm()
    first = drivetrain.train(HINGE, config).metrics[0]
    assert (first["loss"], first["grad_norm"]) == pytest.approx((loss.item(), norm.item()), rel=1e-4)


def test_the_hinge_example_passes_verify_at_tp_2_and_pp_2(pair_config, cli):
    code, _, messages = cli("verify", HINGE, pair_config, {"parallel.tp": 2, "parallel.pp": 2})
    assert code == 0 and "agrees with one process over 2 steps" in messages, messages


@pytest.mark.parametrize("layout", [{}, {"tp": 2, "pp": 2}], ids=["alone", "tp-pp"])
def test_the_hinge_example_resumes_exactly_and_has_a_report(pair_config, tmp_path, cli, layout):
    config = pair_config | {"train.steps": 5, "data.split": "9,2"} | {f"parallel.{k}": v for k, v in layout.items()}
    whole = drivetrain.train(find_recipe(HINGE), config, {"run.dir": tmp_path / "whole"})
    assert cli(HINGE, config, {"run.stop_at": 2})[0] == 0
    assert_undisturbed(drivetrain.train(HINGE, config).folder, whole.folder)
    assert [line["step"] for line in whole.metrics if "eval" in line] == [0, 5]
    assert "hinge" in (whole.folder / "report.html").read_text("utf-8")
    assert drivetrain.generate(whole.folder / "checkpoints/step-000005", ["the cat"], max_new_tokens=2)


def test_a_run_is_not_resumed_with_other_code_or_settings(pair_config, tmp_path):
    copy = shutil.copy(EXAMPLE, tmp_path / "mine.py")
    drivetrain.train(f"{copy}:hinge", pair_config, {"run.stop_at": 1})
    with pytest.raises(drivetrain.InputError, match=r"settings\.beta was 0\.1 and is now 0\.2"):
        drivetrain.train(f"{copy}:hinge", pair_config, {"settings.beta": 0.2})
    with pytest.raises(drivetrain.InputError, match=r"unknown key settings\.bta"):
        drivetrain.train(f"{copy}:hinge", pair_config, {"settings.bta": 0.2})
    copy.write_text(copy.read_text().replace("(1 - config", "(2 - config"))
    with pytest.raises(drivetrain.InputError, match="the recipe's code changed"):
        drivetrain.train(f"{copy}:hinge", pair_config)


def test_a_recipe_in_a_function_equals_sft_on_workers_and_with_lora(config, tmp_path):
    nll = drivetrain.loss(per="token")(lambda logprobs, batch: -logprobs)

    @drivetrain.recipe(data="conversations")
    def mine(config, run):
        for examples in run.steps():
            run.update(examples, nll)
            run.log({"examples": len(examples)})

    config |= {"lora.rank": 2}
    found = drivetrain.train(mine, config, {"parallel.workers": 2, "run.dir": tmp_path / "mine"})
    assert losses(found.folder) == pytest.approx(losses(drivetrain.sft(config).folder), rel=1e-5)
    assert [line["examples"] for line in found.metrics] == [4, 4, 3]
    assert drivetrain.plan(mine, config, devices=2).layouts


def test_the_guard_replays_a_step_of_one_s_own(config):
    faults = [torch.nan]

    @drivetrain.loss(per="token")
    def flaky(logprobs, batch):
        return -logprobs * (faults.pop() if faults else 1)

    @drivetrain.recipe(data="conversations")
    def mine(config, run):
        for examples in run.steps():
            run.update(examples, flaky)

    folder = drivetrain.train(mine, config).folder
    assert json.loads((folder / "incidents.jsonl").read_text())["kind"] == "transient"
    assert losses(folder) == pytest.approx(losses(drivetrain.sft(config, {"run.dir": folder.with_name("b")}).folder))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda run, examples, loss: None, "did not call run.update"),
        (lambda run, examples, loss: [run.update(examples, loss) for _ in range(2)] and None, "once in each turn"),
        (lambda run, examples, loss: run.update(examples, loss) or "break", "did not loop over run.steps to its end"),
        (lambda run, examples, loss: run.update(examples, loss) or run.log({"loss": 0}), "cannot take the name loss"),
        (lambda run, examples, _: run.update(examples, per_token(lambda x, _: x.mean())), "leave out any mean or sum"),
        (lambda run, examples, _: run.update(examples, per_token(lambda x, _: x.detach())), "it has no gradient"),
    ],
)
def test_a_mistake_is_named(config, body, message):
    @drivetrain.recipe(data="conversations")
    def mine(config, run):
        for examples in run.steps():
            if body(run, examples, per_token(lambda logprobs, batch: -logprobs)):
                break

    with pytest.raises(drivetrain.InputError, match=message):
        drivetrain.train(mine, config)


def per_token(function):
    return drivetrain.loss(per="token")(function)


def test_held_out_data_is_not_ignored(config):
    @drivetrain.recipe(data="conversations")
    def mine(config, run):
        list(run.steps())

    with pytest.raises(drivetrain.InputError, match="no way to evaluate"):
        drivetrain.train(mine, config, {"data.split": "9,2"})


@pytest.mark.parametrize(
    ("name", "message"), [("absent.py:x", "does not exist"), (f"{EXAMPLE}:drivetrain", "is no recipe")]
)
def test_a_name_that_is_no_recipe(cli, name, message):
    code, _, messages = cli(name)
    assert (code, message in messages, "Traceback" in messages) == (2, True, False)


def test_verify_catches_a_loss_that_depends_on_its_microbatch_even_in_one_process(config):
    @drivetrain.recipe(data="conversations")
    def mine(config, run):
        for examples in run.steps():
            run.update(examples, per_token(lambda logprobs, batch: -logprobs / len(logprobs)))

    with pytest.raises(drivetrain.RunError, match="differs from one process"):
        drivetrain.verify(mine, config)


def test_logged_numbers_columns_and_evaluations_may_have_any_name_and_value(config):
    @drivetrain.recipe(data="conversations")
    def mine(config, run):
        for examples in run.steps(lambda held_out: {"rows": len(held_out)}):
            twos = [torch.full([example.target_count], 2.0) for example in examples]
            examples = drivetrain.with_column(examples, "student", twos)
            run.update(examples, per_token(lambda logprobs, batch: -logprobs * batch.columns["student"]))
            run.log({"empty": torch.zeros(0).mean(), "narrow": np.float32(0.5)})

    held_out, first, *_ = drivetrain.train(mine, config, {"data.split": "9,2"}).metrics
    assert (held_out["eval"], first["empty"], first["narrow"]) == ({"rows": 2}, None, 0.5)
