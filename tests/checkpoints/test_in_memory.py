"""A loaded model as a folder, against the model itself."""

import subprocess
import sys

import peft
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import drivetrain
from drivetrain import InputError
from drivetrain.checkpoints.in_memory import is_loaded_model, is_loaded_tokenizer, save_loaded_model
from tests.support import tiny


@pytest.mark.parametrize("variant", ["llama", "qwen2-moe"])
def test_training_starts_from_the_weights_in_memory(model_of, variant, config, tmp_path):
    model, ids = tiny.oracle(model_of(variant)), torch.arange(5, 15)[None]
    with torch.no_grad():
        model.model.norm.weight *= 2
    model.generation_config.temperature = 0.5  # transformers refuses to save that without do_sample
    folder = save_loaded_model(model, None, tmp_path / "models")
    assert (folder / "tokenizer.json").read_bytes() == (model_of(variant) / "tokenizer.json").read_bytes()
    result = drivetrain.sft(config, {"model.source": folder, "data.train": [{"input_ids": ids[0]}], "train.steps": 1})
    assert tiny.metrics(result.folder)[0]["loss"] == pytest.approx(model(ids, labels=ids).loss.item(), rel=1e-5)


def test_the_name_follows_from_the_content(model, tmp_path):
    loaded, tokenizer = tiny.oracle(model), AutoTokenizer.from_pretrained(model)
    folder = save_loaded_model(loaded, tokenizer, tmp_path)
    written = (folder / "model.safetensors").stat().st_mtime_ns
    tokenizer("the cat runs", truncation=True, max_length=2)
    assert save_loaded_model(tiny.oracle(model), tokenizer, tmp_path) == folder
    assert save_loaded_model(torch.compile(loaded), AutoTokenizer.from_pretrained(model), tmp_path) == folder
    assert (folder / "model.safetensors").stat().st_mtime_ns == written

    folders = {folder}
    for change in (
        lambda: loaded.model.norm.weight.data[0].add_(1e-3),
        lambda: setattr(loaded.config, "rms_norm_eps", 1e-3),
        lambda: setattr(loaded.generation_config, "eos_token_id", 7),
        lambda: tokenizer.add_tokens(["<new>"]),
        lambda: setattr(tokenizer, "chat_template", "{{ messages }}"),
        lambda: loaded.bfloat16(),
    ):
        change()
        folders.add(folder := save_loaded_model(loaded, tokenizer, tmp_path))
    assert len(folders) == 7 and set(tmp_path.iterdir()) == folders
    again = AutoModelForCausalLM.from_pretrained(folder)
    tiny.assert_identical(again.state_dict(), loaded.state_dict())
    assert again.generation_config.eos_token_id == 7 and "<new>" in AutoTokenizer.from_pretrained(folder).get_vocab()


def test_a_new_model_has_no_tokenizer_and_stays_as_it_is(tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model("llama", vocab_size=32, **sizes)).bfloat16()
    before = model.config.to_dict(), model.generation_config.to_dict()
    folder = save_loaded_model(model, None, tmp_path)
    assert {file.name for file in folder.iterdir()} == {"config.json", "generation_config.json", "model.safetensors"}
    assert (model.config.to_dict(), model.generation_config.to_dict()) == before and model.training


def test_what_is_not_a_plain_model_is_refused(model, tmp_path):
    adapted = peft.get_peft_model(tiny.oracle(model), peft.LoraConfig(target_modules=["q_proj"]))
    quantised = tiny.oracle(model)
    quantised.config.quantization_config = {"quant_method": "bitsandbytes"}
    for given, message in (
        (adapted, "PeftModel has PEFT's adapters"),
        (adapted.get_base_model(), "has PEFT's adapters"),
        (quantised, "is quantised"),
        (tiny.oracle(model).to("meta"), "meta device"),
        (torch.nn.Linear(1, 1), "not a Linear"),
    ):
        assert is_loaded_model(given)
        with pytest.raises(InputError, match=message):
            save_loaded_model(given, None, tmp_path)
    assert not any(tmp_path.iterdir())
    assert save_loaded_model(adapted.merge_and_unload(), None, tmp_path).is_dir()


def test_names_are_told_from_objects_without_an_import():
    assert is_loaded_tokenizer(tiny.make_tokenizer()) and not is_loaded_model(tiny.make_tokenizer())
    code = (
        "import sys; from drivetrain.checkpoints.in_memory import is_loaded_model, is_loaded_tokenizer;"
        "assert not (is_loaded_model('a') or is_loaded_tokenizer('a') or {'torch', 'transformers'} & set(sys.modules))"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_any_rank_writes_the_weights(model, tmp_path, monkeypatch):
    loaded = tiny.oracle(model)
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "get_rank", lambda *group: 1)
    assert (save_loaded_model(loaded, None, tmp_path) / "model.safetensors").exists()
