"""ORPO and SimPO, against TRL's trainers."""

import pytest
from datasets import Dataset
from transformers import AutoTokenizer

import drivetrain
from drivetrain.training.run import Run
from tests.support import peers, tiny


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({"loss": "orpo", "beta": 0.4}, {"beta": 0.4}),
        ({"loss": "simpo", "beta": 2}, {"beta": 2, "cpo_alpha": 0}),
        ({"loss": "simpo", "margin": 1.5, "nll_weight": 0.3}, {"simpo_gamma": 1.5, "cpo_alpha": 0.3}),
    ],
)
def test_the_steps_equal_trls_and_load_no_reference(config, model, tmp_path, gradients, monkeypatch, ours, theirs):
    from trl.experimental import cpo, orpo

    monkeypatch.delattr(Run, "reference")
    rows = [{key: f" {text}" for key, text in row.items()} for row in tiny.pair_rows(5)]
    settings = {"data.train": rows, "data.raw": True, "train": {"batch_size": 5, "steps": 2, "micro_tokens": 40}}
    result = drivetrain.dpo(config, peers.OPTIM, settings, {"preference": ours})
    tokenizer = AutoTokenizer.from_pretrained(model, pad_token="<|im_start|>")
    if ours["loss"] == "orpo":
        trainer, arguments = orpo.ORPOTrainer, peers.arguments(orpo.ORPOConfig, tmp_path, 5, 2, **theirs)
    else:
        trainer, arguments = cpo.CPOTrainer, peers.arguments(cpo.CPOConfig, tmp_path, 5, 2, loss_type="simpo", **theirs)
    trainer = trainer(tiny.oracle(model), arguments, train_dataset=Dataset.from_list(rows), processing_class=tokenizer)
    peers.assert_same_steps(result, gradients, trainer)
