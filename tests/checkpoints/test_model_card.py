import json
import re
import shutil
import tomllib
from pathlib import Path
from typing import Literal

import huggingface_hub
import pytest
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt

import drivetrain
from drivetrain.checkpoints.model_card import Training, write_card
from drivetrain.checkpoints.public_names import HIDDEN, public_name
from drivetrain.checkpoints.source import ModelSource
from drivetrain.config.base import ConfigSection
from drivetrain.config.loading import keys, load_config
from drivetrain.config.model import ModelConfig
from drivetrain.recipes.registry import RECIPES
from drivetrain.recipes.sft.config import SftConfig
from tests.support import tiny


def card(folder):
    return ModelCard.load(folder / "README.md")


def settings(folder):
    return tomllib.loads(card(folder).text.split("```toml")[1].rpartition("```")[0])


def with_value(section, key, value):
    """A config with one key replaced, and not validated."""
    name, _, rest = key.partition(".")
    return section.model_copy(update={name: with_value(getattr(section, name), rest, value) if rest else value})


def test_a_hub_model_and_dataset_are_named_in_the_hub_s_metadata(server, config, model, tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    server.repos["org/model"] = {file.name: file.read_bytes() for file in model.iterdir()}
    server.repos["org/data"] = {"train.jsonl": config["data.train"].read_bytes()}
    config |= {"model.source": "org/model", "data.train": ["org/data", config["data.train"]], "train.steps": 2}
    run = drivetrain.sft(config, {"lora.rank": 2, "optim.weight_decay": 0.25, "train.micro_tokens": 512}).folder

    common = {"base_model": "org/model", "datasets": ["org/data"], "pipeline_tag": "text-generation"}
    common |= {"tags": ["drivetrain", "sft", "lora"]}
    merged, adapter = card(run / "model"), card(run / "adapter")
    assert merged.data.to_dict() == common | {"base_model_relation": "finetune", "library_name": "transformers"}
    assert adapter.data.to_dict() == common | {"base_model_relation": "adapter", "library_name": "peft"}
    for said in ("`org/data`, `train.jsonl`", "cross-entropy", "LoRA of rank 2, for 2 steps"):
        assert said in merged.text and said in adapter.text
    listed = settings(run / "model")
    assert listed.keys() == {"train", "optim", "lora"} and "micro_tokens" not in listed["train"]
    assert (listed["optim"]["weight_decay"], listed["optim"]["lr"], listed["train"]["seed"]) == (0.25, 0.01, 0)
    assert card(drivetrain.convert(run, tmp_path / "converted")).content == merged.content
    assert "merged into `org/model`" in card(drivetrain.convert(run / "adapter", tmp_path / "again")).text


def test_no_file_of_an_export_has_a_local_path_but_the_adapter_s_config(config, model, tmp_path):
    base = Path(shutil.copytree(model, tmp_path / "base"))
    tiny.edit_json(base / "config.json", _name_or_path=str(base))
    stale = {"name_or_path": str(base), "special_tokens_map_file": str(base / "special_tokens_map.json")}
    tiny.edit_json(base / "tokenizer_config.json", **stale)
    config |= {"model.source": base, "model.tokenizer": base, "model.implementation": "transformers", "lora.rank": 2}
    config |= {"train.steps": 1, "data.valid": tiny.chat_rows(2), "run.keep_best": True}
    run = drivetrain.sft(config).folder

    folders = [run / name for name in ("model", "adapter", "best", "best-adapter")]
    leaking = {file.name for each in folders for file in each.iterdir() if tmp_path.name.encode() in file.read_bytes()}
    assert leaking == {"adapter_config.json"}
    assert json.loads((run / "adapter" / "adapter_config.json").read_text())["base_model_name_or_path"] == str(base)
    for each in folders:
        assert "the local model `base`" in card(each).text and "rows from Python" in card(each).text
        assert card(each).data.base_model is None


PRIVATE = [
    "/srv/SECRET/thing",
    "SECRET/thing",  # a relative path that looks like a hub id
    "C:\\SECRET\\thing",
    "/home/SECRET",
    "~SECRET",
    "https://SECRET:SECRET@SECRET.example/thing?key=SECRET#SECRET",
    "https://SECRET.example/thing?next=https://x/SECRET",
    "file:///home/SECRET/thing",
    "{{ 'SECRET' }}",
    "/SECRET/rewards.py:thing",
    "hf_SECRET" + "x" * 28,
]


@pytest.mark.parametrize("recipe", RECIPES)
def test_no_key_of_any_recipe_can_bring_a_path_or_secret_into_the_card(recipe, model, tmp_path):
    kind, source = RECIPES[recipe].config, ModelSource(ModelConfig(source=str(model)))
    config = load_config(kind, {"model.source": model, "data.train": "mock"}, fallback=kind.plan_fallback)
    text_keys = [key for key, field in keys(kind) if re.search(r"\bstr\b|DataSource", str(field.annotation))]
    assert {"model.source", "data.train", "model.template_args", "run.wandb", "launch.ray"} <= set(text_keys)
    for private in PRIVATE:
        changed = config
        for key in text_keys:
            value = {private: True, "key": private} if key.endswith(("template_args", "columns")) else private
            changed = with_value(changed, key, f"comet:{private}" if key == "search.scorer" else value)
        with pytest.warns(UserWarning, match="serializer"):  # the values are not of their keys' types
            write_card(tmp_path, source, Training(changed, recipe, 1))
        assert "SECRET" not in card(tmp_path).content, private
        assert settings(tmp_path)


def test_a_new_key_is_listed_and_only_its_fixed_choices_are_shown(config, model, tmp_path):
    class New(ConfigSection):
        scheme: Literal["a", "b"] | None = None
        size: int = 1
        password: str = ""

    class Later(SftConfig):
        new: New = New()

    given = {"new": {"scheme": "b", "size": 2, "password": "swordfish"}}
    given |= {"model.template_args": {"enable_thinking": False, "pin": 1234}}
    write_card(
        tmp_path, ModelSource(ModelConfig(source=str(model))), Training(load_config(Later, config, given), "x", 1)
    )
    assert settings(tmp_path)["new"] == {"scheme": "b", "size": 2, "password": HIDDEN}
    assert settings(tmp_path)["model"] == {"template_args": {"enable_thinking": False}}


def test_the_user_s_name_is_no_name_for_a_folder(monkeypatch):
    monkeypatch.setenv("HOME", "/nfs/people/alice")
    monkeypatch.setenv("LOGNAME", "asmith")
    assert {public_name(name) for name in ("/nfs/people/alice/", "/scratch/asmith", "~", ".", "..")} == {HIDDEN}
    assert public_name("~/chats.jsonl") == "chats.jsonl"


def test_a_file_s_name_stays_text(config, model, tmp_path):
    name = "`` <img src=x> [a](b)\n# ``` *c*.jsonl"
    given = load_config(SftConfig, config, {"data.train": name, "model.chat_template": name})
    write_card(tmp_path, ModelSource(ModelConfig(source=str(model))), Training(given, "sft", 1))
    page = MarkdownIt().render(card(tmp_path).text)
    assert not any(tag in page for tag in ("<img", "<a ", "<h1", "<em"))
    assert "<code>`` &lt;img src=x&gt; [a](b)?# ``` *c*.jsonl</code>" in page


def test_a_reward_model_from_random_weights_claims_no_base(pair_config):
    written = card(drivetrain.reward(pair_config, {"model.init": "random", "train.steps": 1}).model)
    assert (written.data.base_model, written.data.pipeline_tag) == (None, "text-classification")
    assert "from random weights" in written.text and "Bradley-Terry" in written.text
