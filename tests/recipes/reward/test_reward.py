"""Reward models: their steps against TRL's, and their exports in transformers, PEFT and `reward.model`."""

import shutil

import pytest
import torch
from datasets import Dataset
from transformers import AutoModelForSequenceClassification, AutoTokenizer
from trl import RewardConfig, RewardTrainer

import drivetrain
from drivetrain import InputError
from drivetrain.rollouts.rewards import classifier
from tests.support import peers, tiny
from tests.support.paths import ROOT

PAIRS = [
    {"prompt": [{"role": "user", "content": row["prompt"]}]}
    | {side: [{"role": "assistant", "content": row[side]}] for side in ("chosen", "rejected")}
    for row in tiny.pair_rows(5)
]
ENDS_WITH_EOS = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|endoftext|>{% endfor %}"


def load(folder):
    model, info = AutoModelForSequenceClassification.from_pretrained(folder, output_loading_info=True)
    assert not any(info.values()), info
    return model.eval()


@torch.no_grad()
def scores(model, folder, conversations):
    """As its users would get them, from one padded batch."""
    inputs = AutoTokenizer.from_pretrained(folder).apply_chat_template(conversations, padding=True, return_tensors="pt")
    return model(**inputs).logits[:, 0]


def assert_export_scores_as_trained(result, model=None):
    model, last = model or load(result.model), result.metrics[-1]["eval"]
    chosen, rejected = (
        scores(model, result.model, [r["prompt"] + r[side] for r in PAIRS]) for side in ("chosen", "rejected")
    )
    expected = [chosen.mean().item(), rejected.mean().item(), (chosen > rejected).double().mean().item()]
    assert [last[f"reward_{key}"] for key in ("chosen", "rejected", "accuracy")] == pytest.approx(expected, abs=2e-5)
    assert last["loss"] < result.metrics[0]["eval"]["loss"]


@pytest.fixture
def run(config):
    own = {"data.train": PAIRS, "data.valid": PAIRS, "train.steps": 3, "optim.lr": 3e-3}
    return lambda *changes: drivetrain.reward(config, own, *changes)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("plain", [False, True])
def test_the_steps_equal_trls(run, tmp_path, gradients, plain):
    start = run({"run.dir": tmp_path / "start", "train.steps": 1}).model
    rows = [{key: f" {text}" for key, text in row.items()} for row in tiny.pair_rows(5)] if plain else PAIRS
    rows = [row | {"margin": index / 4} for index, row in enumerate(rows)]
    settings = {"model.source": start, "preference.center_rewards": 0.2, "train": {"batch_size": 5, "micro_tokens": 60}}
    result = run(peers.OPTIM, settings, {"data": {"train": rows, "valid": [], "raw": plain}})
    arguments = peers.arguments(RewardConfig, tmp_path, 5, 3, center_rewards_coefficient=0.2)
    peers.assert_same_steps(
        result, gradients[1:], RewardTrainer(load(start), arguments, train_dataset=Dataset.from_list(rows))
    )


def test_mock_pairs_fill_the_length(run):
    (pair,) = drivetrain.inspect(
        "reward", {"model.source": run().model, "data": {"train": "mock", "max_length": 64}}, count=1
    )
    assert len(pair["chosen"]["tokens"]) == len(pair["rejected"]["tokens"]) == 64


def test_the_prompt_is_computed_once(run):
    rows = [row | {"prompt": [{"role": "user", "content": "the cat " * 100}]} for row in PAIRS[:1]]
    assert 200 < run({"data.train": rows}).metrics[1]["tokens"] < 260


@pytest.mark.parametrize("variant", ["llama", "qwen3-moe", "qwen3.5", "deepseek", "gpt-oss", "gpt2", "gemma2"])
def test_transformers_loads_the_export_and_gives_its_scores(run, model_of, zoo_model, variant, device):
    source = zoo_model(variant) if variant == "gemma2" else model_of(variant)
    assert_export_scores_as_trained(run({"model.source": source, "train.device": device}))


def test_a_pad_that_ends_the_text_is_replaced(run, tmp_path):
    tokenizer = tiny.make_tokenizer(ENDS_WITH_EOS)
    tokenizer.pad_token = tokenizer.eos_token
    result = run({"model.source": tiny.make_model(tmp_path / "model", tokenizer=tokenizer, pad_token_id=0)})
    assert load(result.model).config.pad_token_id == AutoTokenizer.from_pretrained(result.model).pad_token_id != 0
    assert_export_scores_as_trained(result)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("variant", ["llama", "qwen2", "gemma2"])
def test_with_lora_it_resumes_and_peft_loads_the_adapter(run, model_of, zoo_model, tmp_path, variant):
    from peft import PeftModel

    source = zoo_model(variant) if variant == "gemma2" else model_of(variant)
    settings = {"lora.rank": 2, "model.source": source, "optim.lr": 1e-2}
    run(settings, {"run.stop_at": 1})
    result, whole = run(settings), run(settings, {"run.dir": tmp_path / "whole"})
    tiny.assert_identical(load(result.model).state_dict(), load(whole.model).state_dict())
    assert run(settings).model == result.model
    assert_export_scores_as_trained(result)
    pad = load(result.model).config.pad_token_id
    base = AutoModelForSequenceClassification.from_pretrained(source, num_labels=1, pad_token_id=pad)
    assert_export_scores_as_trained(result, PeftModel.from_pretrained(base, result.folder / "adapter").eval())


@pytest.mark.parametrize("place", ["", "adapter", "checkpoints/step-000003"])
def test_online_takes_it_on_the_engine(run, online_config, tmp_path, monkeypatch, place):
    trained = run({"lora.rank": 2, "run.dir": tmp_path / "reward"})
    monkeypatch.delattr(classifier, "_load")
    rewards = {"reward": {"function": [], "model": trained.folder / place}, "train.steps": 1}
    for line in tiny.metrics(drivetrain.online(online_config, rewards).folder, "samples.jsonl"):
        asked = [{"role": "user", "content": line["prompt"]}]
        texts = [[*asked, {"role": "assistant", "content": each["text"]}] for each in line["completions"]]
        expected = scores(load(trained.model), trained.model, texts).tolist()
        assert [each["reward"] for each in line["completions"]] == pytest.approx(expected, abs=2e-5)


def test_plain_text_is_scored_at_its_end_token_in_use_too(run, talker):
    rows = [{key: f" {text}" for key, text in row.items()} for row in tiny.pair_rows(5)]
    trained = run({"data": {"train": rows, "valid": [], "raw": True}}).model
    settings = {"reward.model": trained, "raw": True, "sampling.max_new_tokens": 5, "precision": "fp32"}
    (reply,) = drivetrain.evaluate(talker, [{"prompt": "the cat"}], settings=settings).rows[0]["completions"]
    ids = AutoTokenizer.from_pretrained(trained)(f"the cat{reply['text']}<|endoftext|>", return_tensors="pt")
    assert reply["reward"] == pytest.approx(load(trained)(**ids).logits.item(), abs=2e-5)


def test_the_example_trains_a_reward_model_and_then_trains_on_it(talker, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (folder := tmp_path / "runs/judge/data").mkdir(parents=True)
    for name in ("pairs", "prompts"):
        tiny.write_jsonl(folder / f"{name}.jsonl", tiny.pair_rows(8))
    for recipe in ("reward", "online"):
        assert drivetrain.train(recipe, ROOT / f"examples/judge/{recipe}.toml", {"model.source": talker}).model


def test_a_checkpoint_converts_to_the_same_classifier(run, tmp_path):
    result = run()
    expected = load(result.model).state_dict()
    shutil.rmtree(result.model)
    tiny.assert_identical(load(drivetrain.convert(result.folder, tmp_path / "converted")).state_dict(), expected)
    with pytest.raises(InputError, match="classifier"):
        drivetrain.convert(tmp_path / "converted", tmp_path / "megatron", to="megatron")


def test_a_pair_that_is_too_long_is_dropped_and_not_scored_in_its_middle(run, caplog):
    long = PAIRS[0] | {"chosen": [{"role": "assistant", "content": "the cat " * 100}]}
    run({"data": {"train": [*PAIRS, long], "max_length": 100}})
    assert "1 dropped: longer than data.max_length (100)" in caplog.text


def test_what_cannot_be_a_reward_model_or_a_language_model_is_refused(run, config, model_of, vision_model, tmp_path):
    with pytest.raises(InputError, match="no sequence classifier for a glm4_moe"):
        run({"model.source": model_of("glm")})
    with pytest.raises(InputError, match="vision tower"):
        run({"model.source": vision_model("gemma3")})
    with pytest.raises(InputError, match="margin must be a number"):
        run({"data.train": [PAIRS[0] | {"margin": "high"}]})
    trained = run().model
    with pytest.raises(InputError, match="is a sequence classifier"):
        drivetrain.sft(config, {"model.source": trained, "run.dir": tmp_path / "sft"})
    with pytest.raises(InputError, match="is a sequence classifier"):
        drivetrain.generate(trained, ["the"])
