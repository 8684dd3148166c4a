"""KTO against TRL's trainer, and the rows that it reads."""

import pytest
from datasets import Dataset
from trl import KTOConfig, KTOTrainer

import drivetrain
from drivetrain import InputError
from tests.support import peers, tiny

ROWS = [
    {"prompt": row["prompt"], "completion": f" {row['completion']}", "label": index % 3 > 0}
    for index, row in enumerate(tiny.chat_rows(6))
]


@pytest.fixture(scope="module")
def worse(tmp_path_factory):
    """A reference that finds all replies less likely than the policy does, so the reference point is above 0."""
    return tiny.make_model(tmp_path_factory.mktemp("worse"), "qwen2", 3, initializer_range=0.2)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("loss", ["kto", "apo_zero_unpaired"])
def test_the_steps_equal_trls(config, model, worse, tmp_path, gradients, loss):
    weights = {"beta": 0.3, "desirable_weight": 0.7, "undesirable_weight": 1.6}
    arguments = peers.arguments(KTOConfig, tmp_path, 6, 3, loss_type=loss, **weights)
    trainer = KTOTrainer(tiny.oracle(model), tiny.oracle(worse), arguments, train_dataset=Dataset.from_list(ROWS))
    order = list(trainer.train_dataset["prompt"])  # it has shuffled them
    settings = {"data": {"train": sorted(ROWS, key=lambda row: order.index(row["prompt"])), "raw": True}}
    settings |= {"train": {"batch_size": 6, "steps": 3, "micro_tokens": 30}, "reference.source": worse}
    result = drivetrain.kto(config, peers.OPTIM, settings, {"preference": weights | {"loss": loss}})
    assert (result.metrics[0]["kl"] > 0) == (loss == "kto")
    peers.assert_same_steps(result, gradients, trainer)


def test_a_pair_is_a_good_and_a_bad_reply(config, worse, tmp_path, gradients):
    """Unpaired, with all good replies first, each prompt meets the same other replies."""
    pairs = tiny.pair_rows(3)
    rows = [
        {"prompt": r["prompt"], "completion": r[side], "label": side == "chosen"}
        for side in ("chosen", "rejected")
        for r in pairs
    ]
    settings = {"data.shuffle": False, "train.batch_size": 6, "reference.source": worse}
    found = drivetrain.kto(config, settings, {"data.train": pairs}).metrics[0]
    expected = drivetrain.kto(config, settings, {"data.train": rows, "run.dir": tmp_path / "rows"}).metrics[0]
    assert found["tokens"] < expected["tokens"] and found["kl"] > 0
    assert [found[key] for key in ("loss", "kl")] == pytest.approx([expected[key] for key in ("loss", "kl")], rel=1e-5)
    tiny.assert_gradients_match(*gradients)


def test_it_starts_at_a_half_learns_and_resumes_with_lora(config, tmp_path):
    settings = {"data.train": ROWS, "train.steps": 6, "lora.rank": 2, "data.valid": ROWS[:3]}
    whole = drivetrain.kto(config, settings, {"run.dir": tmp_path / "whole"})
    drivetrain.kto(config, settings, {"run.stop_at": 3})
    tiny.assert_identical(tiny.stored_weights(drivetrain.kto(config, settings).model), tiny.stored_weights(whole.model))
    first, last = whole.metrics[0]["eval"], whole.metrics[-1]["eval"]
    assert first["loss"] == pytest.approx(0.5) and last["reward_chosen"] > 0 > last["reward_rejected"]


def test_a_conversations_label_is_about_its_last_reply(config):
    turns = [{"role": role, "content": word} for role, word in zip(["user", "assistant"] * 2, tiny.WORDS, strict=False)]
    whole, last = (
        {"messages": turns, "kto_tag": "thumbs_down"},
        {"prompt": turns[:3], "completion": turns[3:], "label": 0},
    )
    assert drivetrain.inspect("kto", config, {"data.train": [whole]}) == drivetrain.inspect(
        "kto", config, {"data.train": [last]}
    )


@pytest.mark.parametrize(
    ("label", "message"), [(None, "needs a label"), ("", "needs a label"), (3, "neither good nor")]
)
def test_a_row_without_a_clear_label_is_refused(config, label, message):
    with pytest.raises(InputError, match=message):
        drivetrain.kto(config, {"data.train": [*ROWS, ROWS[0] | {"label": label}]})


def test_inspect_shows_each_label(config):
    shown = drivetrain.inspect("kto", config, {"data": {"train": ROWS, "shuffle": False}}, count=6)
    assert [each["label"] for each in shown] == [row["label"] for row in ROWS]


def test_lopsided_labels_get_a_warning_with_the_weight(config, caplog):
    drivetrain.inspect("kto", config, {"data.train": ROWS})
    assert "preference.undesirable_weight of 2 times" in caplog.text
