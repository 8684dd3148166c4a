"""An export gives the ids that were trained on, in transformers 5 and 4.57, and stops at the trained end of a turn."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers import AutoModelForCausalLM, AutoTokenizer

import drivetrain
from drivetrain.checkpoints.source import ModelSource
from drivetrain.config.model import ModelConfig
from tests.support import tiny

OLDER = Path(sys.prefix, "transformers4")
TEXTS = ["the cat  12 runs", " a\n\nb", "<|im_start|>user\nthe <new> cat<|im_end|>\n", "</s>the cat<s> a"]
READ = """
import json, sys
from transformers import AutoTokenizer, __version__
tokenizers = [AutoTokenizer.from_pretrained(folder) for folder in sys.argv[2:]]
print(json.dumps([__version__, [[[t.encode(x) for x in json.loads(sys.argv[1])], t.eos_token] for t in tokenizers]]))
"""


def byte_level():
    """As SmolLM2's: its digits are split apart by a step that GPT-2's class does not have."""
    backend = tiny.make_tokenizer().backend_tokenizer
    backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Digits(True), pre_tokenizers.ByteLevel(False)])
    return backend, {"tokenizer_class": "GPT2Tokenizer", "eos_token": "<|endoftext|>", "own_setting": 1}


def pieces(legacy):
    """As Llama 2's. A legacy one puts a space after every special token too."""
    letters = ["\u2581", *map(chr, range(33, 127)), *(f"<0x{byte:02X}>" for byte in range(256))]
    merges = [("\u2581", "t"), ("\u2581t", "h"), ("\u2581th", "e"), ("\u2581", "a")]
    tokens = ["<unk>", "<s>", "</s>", *letters, *map("".join, merges)]
    backend = Tokenizer(
        models.BPE(dict(map(reversed, enumerate(tokens))), merges, unk_token="<unk>", byte_fallback=True)
    )
    if legacy:
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("\u2581"), normalizers.Replace(" ", "\u2581")])
    else:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    backend.decoder = decoders.Sequence([decoders.Replace("\u2581", " "), decoders.ByteFallback(), decoders.Fuse()])
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    backend.add_special_tokens(tokens[:3])
    special = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    return backend, {"tokenizer_class": "LlamaTokenizer", "legacy": legacy, "add_bos_token": True, **special}


def mismatched():
    backend, config = byte_level()
    return backend, config | {"tokenizer_class": "LlamaTokenizerFast"}


LAYOUTS = {
    "byte-level": (byte_level, "llama", {}),
    "legacy": (lambda: pieces(True), "llama", {}),
    "not legacy": (lambda: pieces(False), "mistral", {}),
    "added": (lambda: pieces(False), "llama", {"model.add_tokens": "<new>", "lora.rank": 2}),
    "mismatched": (mismatched, "qwen3", {}),
}


def source_with(folder, variant, backend, config):
    tiny.make_model(folder, variant)
    for name in ("chat_template.jinja", "tokenizer_config.json"):
        (folder / name).unlink()
    backend.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    (folder / "special_tokens_map.json").write_text(json.dumps({"eos_token": config["eos_token"]}))
    (folder / "tokenizer.model").write_bytes(b"only copied")
    return folder


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    """Each exported folder, with the ids that `tokenizers` gives from the source's file and the run's added tokens."""
    found = {}
    for make, variant, flags in LAYOUTS.values():
        folder, (backend, config) = tmp_path_factory.mktemp("layout"), make()
        settings = {
            "model.source": source_with(folder / "source", variant, backend, config),
            "model.chat_template": "chatml",
        }
        settings |= {
            "data.train": tiny.write_jsonl(folder / "rows.jsonl", tiny.chat_rows(2)),
            "run.dir": folder / "run",
        }
        run = drivetrain.sft(settings, flags).folder
        backend.add_special_tokens(["<|im_start|>", "<|im_end|>"])
        backend.add_tokens(["<new>"] * bool(flags))
        expected = [backend.encode(text).ids for text in TEXTS]
        trained = ModelSource(
            ModelConfig(source=str(folder / "source"), chat_template="chatml", add_tokens=["<new>"] * bool(flags))
        )
        assert [trained.tokenizer.encode(text) for text in TEXTS] == expected
        found |= {run / each: expected for each in ("model", "adapter") if (run / each).exists()}
    return found


def test_transformers_5_gives_the_trained_ids_and_the_end_of_a_turn(exports):
    for folder, expected in exports.items():
        tokenizer = AutoTokenizer.from_pretrained(folder)
        assert ([tokenizer.encode(text) for text in TEXTS], tokenizer.eos_token) == (expected, "<|im_end|>")
        for name in ("generation_config.json", *["config.json"] * (folder.name == "model")):
            assert tokenizer.eos_token_id in torch.tensor(json.loads((folder / name).read_text())["eos_token_id"])
        assert (folder / "tokenizer.model").read_bytes() == b"only copied"
    assert json.loads((next(iter(exports)) / "tokenizer_config.json").read_text())["own_setting"] == 1


@pytest.mark.skipif(not OLDER.is_dir(), reason="transformers 4 is not installed in the environment's folder")
def test_transformers_4_does_too(exports):
    environment = os.environ | {"PYTHONPATH": str(OLDER), "USE_TORCH": "0"}
    command = [sys.executable, "-c", READ, json.dumps(TEXTS), *exports]
    version, found = json.loads(subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout)
    assert (version[:4], found) == ("4.57", [[expected, "<|im_end|>"] for expected in exports.values()])


def test_a_tokenizer_that_the_model_s_type_would_override_is_refused_before_training(config, tmp_path):
    config |= {
        "model.source": source_with(tmp_path / "source", "qwen2", *pieces(False)),
        "model.chat_template": "chatml",
    }
    with pytest.raises(drivetrain.InputError, match="as a Qwen2Tokenizer, whatever its files say"):
        drivetrain.sft(config)
    assert not config["run.dir"].exists()


def test_a_run_that_trains_no_turns_leaves_the_tokenizer_s_files_as_they_are(config, tmp_path):
    backend, settings = pieces(False)
    source = source_with(tmp_path / "source", "llama", backend, settings | {"chat_template": tiny.TEMPLATE})
    exported = drivetrain.sft(config, {"model.source": source, "data.raw": True}).model
    for name in ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"):
        assert (exported / name).read_bytes() == (source / name).read_bytes()


def test_a_template_that_prints_the_old_end_token_goes_on_doing_so(config, model):
    template = "{% for m in messages %}{{ eos_token }}<|im_start|>{{ m.content }}<|im_end|>{% endfor %}"
    template += "{% if add_generation_prompt %}{{ eos_token }}<|im_start|>{% endif %}"
    before = AutoTokenizer.from_pretrained(model)
    after = AutoTokenizer.from_pretrained(drivetrain.sft(config, {"model.chat_template": template}).model)
    chat = [{"role": "user", "content": "hi"}]
    assert after.eos_token == "<|im_end|>" != before.eos_token
    assert after.apply_chat_template(chat) == before.apply_chat_template(chat, chat_template=template)


def test_the_token_that_ends_a_tool_call_stops_the_export(config, tmp_path):
    template = (
        "{% for m in messages %}{{ m.role }} {% if m.tool_calls %}{{ m.tool_calls | tojson }}<|im_start|>"
        "{% else %}{{ m.content }}<|im_end|>{% endif %}{% endfor %}{{ 'assistant ' if add_generation_prompt }}"
    )
    call = {"role": "assistant", "tool_calls": [{"name": "tide", "arguments": {}}]}
    rows = tiny.write_jsonl(tmp_path / "calls.jsonl", [{"messages": [{"role": "user", "content": "q"}, call]}])
    result = drivetrain.sft(config, {"model.chat_template": template, "data.train": rows}).model
    stops = json.loads((result / "generation_config.json").read_text())["eos_token_id"]
    assert AutoTokenizer.from_pretrained(result).convert_tokens_to_ids("<|im_start|>") in stops


def test_convert_writes_the_end_of_a_turn_too(config, tmp_path):
    source = source_with(tmp_path / "source", "llama", *byte_level())
    run = drivetrain.sft(config, {"model.source": source, "model.chat_template": "chatml", "run.stop_at": 1}).folder
    assert AutoTokenizer.from_pretrained(drivetrain.convert(run, tmp_path / "model")).eos_token == "<|im_end|>"


def test_a_stored_head_that_differs_is_kept_though_the_config_says_tied(config, tmp_path):
    source = tiny.make_model(tmp_path / "source", tie_word_embeddings=True)
    weights = load_file(source / "model.safetensors")
    save_file(
        weights | {"lm_head.weight": torch.randn_like(weights["model.embed_tokens.weight"])},
        source / "model.safetensors",
    )
    config |= {"model.source": source, "optim.lr": 0}
    drivetrain.sft(config, {"run.stop_at": 1})
    exported, ids = drivetrain.sft(config).model, torch.arange(9)[None]
    assert json.loads((exported / "config.json").read_text())["tie_word_embeddings"] is False
    torch.testing.assert_close(*(AutoModelForCausalLM.from_pretrained(each)(ids).logits for each in (exported, source)))
    shutil.rmtree(exported)
    assert "lm_head.weight" in load_file(
        drivetrain.convert(config["run.dir"], tmp_path / "again") / "model.safetensors"
    )
