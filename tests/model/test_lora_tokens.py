"""LoRA at the embedding and the head: new and untrained tokens, `lm_head`, and PEFT's `modules_to_save`."""

import json
import shutil

import pytest
import torch
from peft import AutoPeftModelForCausalLM, LoraConfig, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

import drivetrain
from drivetrain.checkpoints.source import ModelSource
from drivetrain.checkpoints.untrained_tokens import untrained_tokens
from drivetrain.config.model import ModelConfig
from tests.support import tiny

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # PEFT's, about tied weights


def base_model(folder, tied):
    """It has no template, and no spare rows for ChatML's tokens."""
    tokenizer = tiny.make_tokenizer(None, specials=())
    return tiny.make_model(folder, tokenizer=tokenizer, vocab_size=len(tokenizer), tie_word_embeddings=tied)


def logits(model):
    size = model.get_input_embeddings().weight.shape[0]
    return model.eval()(torch.tensor([[5, size - 1, 9, size - 2, 7]])).logits


def assert_one_model(run):
    """The merged model, the adapter in PEFT, and the adapter read back."""
    expected = logits(AutoModelForCausalLM.from_pretrained(run / "model"))
    torch.testing.assert_close(logits(AutoPeftModelForCausalLM.from_pretrained(run / "adapter")), expected)
    again = drivetrain.convert(run / "adapter", run / "again")
    torch.testing.assert_close(logits(AutoModelForCausalLM.from_pretrained(again)), expected)


@pytest.mark.parametrize("tied", [True, False], ids=["tied", "untied"])
@pytest.mark.parametrize("targets", [["q_proj"], ["q_proj", "lm_head"]], ids=["rows", "head"])
def test_new_tokens_are_learned_and_a_second_run_names_the_same_base(config, tmp_path, tied, targets):
    base = base_model(tmp_path / "base", tied)
    config |= {"model.source": base, "lora": {"rank": 2, "targets": targets}, "optim.lr": 1e-3}
    first = drivetrain.sft(config, {"model.chat_template": "chatml"}).folder
    before, after = (
        load_file(each / "model.safetensors")["model.embed_tokens.weight"] for each in (base, first / "model")
    )
    assert torch.equal(after[:-2], before) and (after[-2:] - before.mean(0)).abs().mean() > 0.01
    assert_one_model(first)
    second = drivetrain.sft(
        config, {"model.source": first, "model.add_tokens": "cat runs", "run.dir": tmp_path / "second"}
    ).folder
    assert json.loads((second / "adapter/adapter_config.json").read_text())["base_model_name_or_path"] == str(base)
    assert_one_model(second)


def test_tokens_that_convert_added_are_learned_once(config, tmp_path):
    def rows_trained(source, name):
        run = drivetrain.sft(config, {"model.source": source, "lora.rank": 2, "run.dir": tmp_path / name}).folder
        return json.loads((run / "config.json").read_text())["lora_tokens"]

    base = base_model(tmp_path / "base", tied=True)
    chat = drivetrain.convert(base, tmp_path / "chat", settings={"model.chat_template": "chatml"})
    size = len(AutoTokenizer.from_pretrained(chat))
    assert rows_trained(chat, "first") == [size - 2, size - 1]
    assert rows_trained(tmp_path / "first", "second") == []


def test_a_converted_adapter_keeps_its_end_token(config, tmp_path):
    settings = {"model": {"source": base_model(tmp_path / "base", True), "chat_template": "chatml"}, "lora.rank": 2}
    run = drivetrain.sft(config, settings).folder
    again = drivetrain.convert(run / "adapter", tmp_path / "again")
    assert json.loads((again / "config.json").read_text()) == json.loads((run / "model/config.json").read_text())


def test_a_spare_row_can_become_a_token_under_an_adapter_on_the_head(config, model, tmp_path):
    first = drivetrain.sft(config, {"lora": {"rank": 2, "targets": "lm_head"}, "optim.lr": 1e-2}).folder
    settings = {"model": {"source": first, "add_tokens": "cat runs"}, "lora.rank": 2, "run.dir": tmp_path / "second"}
    second = drivetrain.sft(config, settings).folder
    assert json.loads((second / "adapter/adapter_config.json").read_text())["base_model_name_or_path"] == str(model)
    assert_one_model(second)


@pytest.mark.parametrize("layout", [{"tp": 2, "pp": 2}, {"workers": 2}], ids=str)
def test_a_layout_equals_one_process(config, tmp_path, layout):
    config |= {"model.source": base_model(tmp_path / "base", True), "model.chat_template": "chatml", "optim.lr": 1e-3}
    lora = {"lora": {"rank": 2, "targets": ["v_proj", "lm_head"]}}
    assert drivetrain.verify("sft", config, lora, {"parallel": layout}).error < 1e-4


def test_the_sampler_sees_the_trained_rows(online_config):
    settings = {"lora": {"rank": 2, "targets": "lm_head"}, "model.add_tokens": "<new>", "preference.loss": "grpo"}
    lines = tiny.metrics(drivetrain.online(online_config, settings, {"optim.lr": 1e-2}).folder)
    lines = [line for line in lines if "sampler_gap" in line]
    assert max(line["sampler_gap"] for line in lines) < 1e-4 < lines[-1]["kl"]


@pytest.mark.parametrize(("stops", "untrained"), [(0, ["<|im_start|>", "<|im_end|>"]), (2, [])])
def test_a_model_that_stops_at_the_end_of_a_turn_has_learned_its_template(model, tmp_path, stops, untrained):
    tiny.edit_json(shutil.copytree(model, tmp_path / "model") / "config.json", eos_token_id=stops)
    source = ModelSource(ModelConfig(source=str(tmp_path / "model")))
    source.renderer.has_turns = True
    assert source.tokenizer.convert_ids_to_tokens(untrained_tokens(source)) == untrained


@pytest.mark.parametrize("tied", [True, False], ids=["tied", "untied"])
@pytest.mark.parametrize(
    "saved", [["lm_head"], ["embed_tokens", "input_layernorm"], ["embed_tokens", "lm_head"]], ids=str
)
def test_an_adapter_with_modules_to_save_is_read_and_trained_on(config, tmp_path, tied, saved):
    base = AutoModelForCausalLM.from_pretrained(base_model(tmp_path / "base", tied))
    adapted = get_peft_model(base, LoraConfig(target_modules=["q_proj"], modules_to_save=saved, task_type="CAUSAL_LM"))
    for parameter in (each for each in adapted.parameters() if each.requires_grad):
        parameter.data += 0.1 * torch.randn_like(parameter)
    adapted.save_pretrained(tmp_path / "peft")
    merged = drivetrain.convert(tmp_path / "peft", tmp_path / "merged")
    torch.testing.assert_close(logits(AutoModelForCausalLM.from_pretrained(merged)), logits(adapted))
    assert_one_model(drivetrain.sft(config, {"model.source": tmp_path / "peft", "lora.rank": 2}).folder)


def test_an_error_in_an_adapter_s_base_names_the_base(config, model, tmp_path):
    base = shutil.copytree(model, tmp_path / "base")
    adapter = drivetrain.sft(config, {"model.source": base, "lora.rank": 2}).folder / "adapter"
    tiny.edit_json(base / "config.json", model_type="other")
    with pytest.raises(drivetrain.InputError, match=f"the base of the adapter {adapter}: {base}: .*the type 'other'"):
        drivetrain.generate(adapter, ["a"])


def test_an_adapter_keeps_its_rope_through_a_second_run(config, tmp_path):
    first = drivetrain.sft(config, {"lora.rank": 2, "model.rope": {"rope_type": "linear", "factor": 2}}).folder
    second = drivetrain.sft(config, {"lora.rank": 2, "model.source": first, "run.dir": tmp_path / "second"}).folder
    for run in (first, second):
        assert (
            ModelSource(ModelConfig(source=str(run / "adapter"))).spec == ModelSource(ModelConfig(source=str(run))).spec
        )


def test_plan_takes_a_preset_with_lora():
    settings = {"model.source": "preset:8b", "data.train": "mock", "lora.rank": 16}
    assert drivetrain.plan("sft", settings, devices=1, memory=80).layouts


FOUR_ROWS = {
    "What colour is the sky?": "Blue.",
    "Name a fruit.": "An apple.",
    "Who are you?": "I am a helper.",
    "How many legs has a cat?": "A cat has four legs.",
}
SUMS = {f"What is {a} plus {b}?": f"It is {a + b}." for a in range(2, 10) for b in range(2, 18)}


@pytest.mark.hub
@pytest.mark.slow
@pytest.mark.parametrize(
    ("answers", "prompts"),
    [
        (FOUR_ROWS, [*FOUR_ROWS, "Hello!", "Name a colour.", "What do owls eat?", "Is ice cold?"]),
        (dict(list(SUMS.items())[8:]), [*list(SUMS)[:8], "Name a colour."]),
        pytest.param(
            dict(list(SUMS.items())[8:]),
            ["Hello!"],
            marks=pytest.mark.xfail(
                reason="this reply repeats a sentence without end", raises=AssertionError, strict=True
            ),
        ),
    ],
    ids=["four rows", "sums", "a greeting after sums"],
)
def test_smollm2_s_base_learns_to_stop_in_thirty_steps(tmp_path, answers, prompts):
    rows = [{"prompt": prompt, "completion": answer} for prompt, answer in answers.items()]
    settings = {"model": {"source": "HuggingFaceTB/SmolLM2-135M", "chat_template": "chatml"}, "lora.rank": 8}
    settings |= {"data.train": tiny.write_jsonl(tmp_path / "rows.jsonl", rows), "train": {"batch_size": 4, "steps": 30}}
    run = drivetrain.sft(settings, {"run.dir": tmp_path / "run"}).folder
    replies = drivetrain.generate(run, prompts, temperature=0, max_new_tokens=40)
    assert all(reply.stopped for (reply,) in replies)
    tokenizer, model = (
        AutoTokenizer.from_pretrained(run / "adapter"),
        AutoPeftModelForCausalLM.from_pretrained(run / "adapter"),
    )
    for prompt in prompts:
        inputs = tokenizer.apply_chat_template(
            [{"role": "user", "content": prompt}], add_generation_prompt=True, return_tensors="pt"
        )
        generation = GenerationConfig.from_pretrained(run / "adapter", max_new_tokens=40)
        assert model.generate(**inputs, generation_config=generation)[0, -1] == tokenizer.eos_token_id == 2
