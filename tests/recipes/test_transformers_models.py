"""Whole runs of models that transformers runs: recipes, resuming, LoRA, exports and what is refused."""

import json
import shutil

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

import drivetrain
from drivetrain.commands import verify
from drivetrain.engine.reverse_kl import TeacherHead
from drivetrain.errors import InputError
from tests.support import tiny, zoo
from tests.support.marks import slow
from tests.support.ranks import losses


@pytest.fixture
def config(config):
    """Some of these types are our decoder's too."""
    return config | {"model.implementation": "transformers"}


@pytest.fixture
def gemma(config, zoo_model):
    return config | {"model.source": zoo_model("gemma3_text")}


def logprobs(model):
    with torch.no_grad():
        return zoo.plain_logprobs(model, tiny.random_examples(2, seed=1)[1].sequences[0])


def engine_logprobs(folder):
    return tiny.make_engine(folder, frozen=True).logprobs(tiny.random_examples(2, seed=1))[1]


@pytest.mark.parametrize(
    ("kind", "lora"),
    [("gemma3_text", {}), ("lfm2", {"lora.rank": 2}), slow("gemma3_text", {"lora.rank": 2}), slow("lfm2", {})],
    ids=["gemma3_text-full", "lfm2-lora", "gemma3_text-lora", "lfm2-full"],
)
@pytest.mark.parametrize("recipe", ["sft", "dpo", "online", "pretrain"])
def test_every_recipe_learns_and_exports(request, zoo_model, tmp_path, kind, lora, recipe):
    config = request.getfixturevalue({"dpo": "pair_config", "online": "online_config"}.get(recipe, "config"))
    if recipe == "pretrain":
        texts = [{"text": f"{row['prompt']} {row['completion']}"} for row in tiny.chat_rows(60)]
        config |= {"data.train": tiny.write_jsonl(tmp_path / "texts.jsonl", texts), "data.max_length": 16}
    result = getattr(drivetrain, recipe)(config | lora | {"model.source": zoo_model(kind), "train.steps": 3})
    trained = logprobs(zoo.oracle(result.model))
    assert not torch.allclose(trained, logprobs(zoo.oracle(zoo_model(kind))), atol=1e-4)
    torch.testing.assert_close(engine_logprobs(result.model), trained, atol=1e-5, rtol=0)
    if recipe in ("dpo", "online"):
        assert losses(config["run.dir"])[0] == pytest.approx(0.6931, abs=1e-4)


def test_a_teacher_and_its_student_may_each_run_on_either_backbone(config, model_of, tmp_path):
    config |= {"distill.teacher": model_of("qwen3", 1), "distill.top_k": 9}
    ours = drivetrain.sft(config | {"model.implementation": "auto"}).metrics
    theirs = drivetrain.sft(config | {"model.implementation": "transformers", "run.dir": tmp_path / "other"}).metrics
    assert [line["distill"] for line in theirs] == pytest.approx([line["distill"] for line in ours], rel=1e-4)


def test_a_model_with_scaled_logits_has_nothing_to_learn_from_itself(config, zoo_model):
    granite = zoo_model("granite")
    result = drivetrain.sft(config | {"model.source": granite, "distill.teacher": granite, "train.steps": 1})
    assert result.metrics[0]["distill"] == pytest.approx(0, abs=1e-5)


@pytest.mark.parametrize(("kind", "lora"), [("deepseek_v3", {}), ("nemotron_h", {"lora.rank": 2})])
def test_a_run_resumes_under_another_worker_count(config, zoo_model, tmp_path, kind, lora):
    config |= lora | {"model.source": zoo_model(kind), "train.steps": 4, "optim.eps": 1e-4}
    whole = drivetrain.sft(config | {"run.dir": tmp_path / "whole"})
    drivetrain.sft(config | {"run.stop_at": 2})
    resumed = drivetrain.sft(config | {"parallel.workers": 2, "train.recompute": True})
    assert losses(config["run.dir"]) == pytest.approx(losses(tmp_path / "whole"), abs=1e-5)
    ours, theirs = (load_file(result.model / "model.safetensors") for result in (resumed, whole))
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)


def test_resuming_is_exact(gemma, tmp_path):
    gemma |= {"train.steps": 4}
    whole = drivetrain.sft(gemma | {"run.dir": tmp_path / "whole"})
    drivetrain.sft(gemma | {"run.stop_at": 2})
    tiny.assert_identical(*(load_file(each.model / "model.safetensors") for each in (drivetrain.sft(gemma), whole)))


@pytest.mark.parametrize("kind", ["gpt2", "phi3", "gemma3_text", "nemotron_h", "deepseek_v3", "granitemoehybrid"])
@pytest.mark.parametrize("more", [{}, {"model.add_tokens": ["<new>"]}], ids=["plain", "tokens"])
@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_peft_and_we_read_the_adapter_as_the_merged_model(config, zoo_model, kind, more):
    config["data.train"] = [{"prompt": f"the {index} <new>", "completion": "<new> cat"} for index in range(8)]
    result = drivetrain.sft(config | more | {"model.source": zoo_model(kind), "lora.rank": 2})
    adapter, merged = config["run.dir"] / "adapter", logprobs(zoo.oracle(result.model))
    assert not torch.allclose(merged, logprobs(zoo.oracle(zoo_model(kind))), atol=1e-3)
    torch.testing.assert_close(engine_logprobs(adapter), merged, atol=1e-5, rtol=0)
    adapted = peft.PeftModel.from_pretrained(zoo.oracle(zoo_model(kind)), adapter)
    torch.testing.assert_close(logprobs(adapted), merged, atol=1e-5, rtol=0)


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_lora_s_targets_are_the_model_s_own_names(config, zoo_model):
    config |= {"model.source": zoo_model("gpt2"), "lora.rank": 2}
    with pytest.raises(
        InputError, match=r"lora\.targets names q_proj, but this model has c_attn, c_proj, c_fc, lm_head"
    ):
        drivetrain.sft(config | {"lora.targets": "q_proj"})
    result = drivetrain.sft(config | {"lora.targets": ["c_attn", "lm_head"]})
    adapter = config["run.dir"] / "adapter"
    assert {key.split(".")[-3] for key in load_file(adapter / "adapter_model.safetensors")} == {"c_attn", "lm_head"}
    adapted = peft.PeftModel.from_pretrained(zoo.oracle(zoo_model("gpt2")), adapter)
    torch.testing.assert_close(logprobs(adapted), logprobs(zoo.oracle(result.model)), atol=1e-5, rtol=0)


@pytest.mark.parametrize("lora", [{}, {"lora.rank": 2}], ids=["full", "lora"])
def test_an_export_has_every_stored_tensor_under_its_own_name(config, zoo_model, tmp_path, capsys, lora):
    folder = shutil.copytree(zoo_model("deepseek_v3"), tmp_path / "base")
    spare = {"mtp.0.eh_proj.weight": torch.randn(3, 5).bfloat16(), "mtp.steps": torch.arange(3)}
    save_file(stored := load_file(folder / "model.safetensors") | spare, folder / "model.safetensors", {"format": "pt"})
    assert any(".experts.3." in name for name in stored)
    config |= lora | {"model.source": folder, "train.precision": "bf16", "train.steps": 2, "run.save_every": 1}
    result = drivetrain.sft(config | {"run.export_dtype": "bfloat16"})
    assert "transformers does not load 2 of its tensors, such as mtp.0.eh_proj.weight" in capsys.readouterr().err
    shutil.move(result.model, tmp_path / "kept")  # so that the checkpoint must turn to the source
    converted = drivetrain.convert(config["run.dir"], tmp_path / "converted")
    for exported in (load_file(each / "model.safetensors") for each in (tmp_path / "kept", converted)):
        assert exported.keys() == stored.keys()
        frozen = [name for name in stored if name in spare or name.endswith("e_score_correction_bias")]
        assert len(frozen) > 2
        tiny.assert_identical({name: exported[name] for name in frozen}, {name: stored[name] for name in frozen})


def test_added_tokens_grow_the_embedding_and_a_biased_head(config, tmp_path):
    folder = zoo.make_model(tmp_path / "base", "phi", vocab_size=len(tiny.make_tokenizer()))
    result = drivetrain.sft(config | {"model.source": folder, "model.add_tokens": ["<a>", "<b>"]})
    assert len(zoo.oracle(result.model).lm_head.bias) == len(tiny.make_tokenizer()) + 2


def test_a_teacher_with_a_biased_head_has_logits_for_added_tokens(tmp_path):
    folder = zoo.make_model(tmp_path / "base", "phi", vocab_size=(known := len(tiny.make_tokenizer())))
    source = tiny.make_engine(folder, model={"add_tokens": ["<a>", "<b>"]}).source
    states = torch.randn(3, source.spec.hidden_size)
    stored = zoo.oracle(folder).lm_head(states)
    expected = torch.cat([stored, stored.mean(1, keepdim=True).expand(-1, 2)], 1)
    torch.testing.assert_close(TeacherHead(source).logits(states, range(known + 2)), expected)


@pytest.mark.parametrize("kind", ["gpt2", "gemma3_text", "nemotron_h"])
def test_random_weights_follow_the_model_s_own_rules(config, zoo_model, kind):
    config |= {"model.source": zoo_model(kind), "model.init": "random", "optim.lr": 0, "train.steps": 1}
    ours = zoo.oracle(drivetrain.sft(config).model)
    theirs = type(ours)(ours.config).state_dict()
    for name, tensor in ours.state_dict().items():
        if theirs[name].numel() > 1000:
            assert tensor.std() == pytest.approx(theirs[name].std().item(), rel=0.15), name
        elif theirs[name].unique().numel() == 1:
            assert torch.equal(tensor, theirs[name]), name


def test_dropout_is_off_and_the_log_says_whose_code_runs(cli, config, model, tmp_path):
    noisy = zoo.make_model(tmp_path / "bigcode", "gpt_bigcode", resid_pdrop=0.5)
    llama = shutil.copytree(model, tmp_path / "llama")
    tiny.edit_json(llama / "config.json", attention_dropout=0.5)
    for folder, said in ((noisy, "runs on transformers' GPTBigCodeForCausalLM"), (llama, "runs on our decoder")):
        run = {
            "model.source": folder,
            "model.implementation": "auto",
            "run.dir": tmp_path / f"run-{folder.name}",
            "optim.lr": 0,
            "train.batch_size": 11,
        }
        code, _, messages = cli("sft", config | run | {"train.steps": 2})
        assert code == 0 and said in messages and "Dropout is off" in messages
        first, second = losses(run["run.dir"])
        assert first == pytest.approx(second, abs=1e-6)


def test_a_model_s_own_code_is_never_run(config, zoo_model, tmp_path):
    folder = shutil.copytree(zoo_model("phi3"), tmp_path / "base")
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    kernels = {"attn_implementation": "someone/kernels", "_attn_implementation": "someone/kernels"}
    tiny.edit_json(folder / "config.json", auto_map={"AutoModelForCausalLM": "own.Phi3ForCausalLM"}, **kernels)
    result = drivetrain.sft(config | {"model.source": folder})
    assert "auto_map" not in json.loads((result.model / "config.json").read_text())
    for changes in ({"auto_map": {"AutoModelForCausalLM": "own.Other"}}, {"model_type": "other"}):
        tiny.edit_json(folder / "config.json", **changes)
        with pytest.raises(InputError, match=r"its own code \(auto_map\) is never run"):
            drivetrain.sft(config | {"model.source": folder, "run.dir": tmp_path / "other"})
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        *(
            ({f"parallel.{axis}": 2}, f"parallel.{axis} is 2, but only data parallelism")
            for axis in ("tp", "pp", "cp", "ep")
        ),
        ({"train.compile": True}, "train.compile works only with our decoder"),
        ({"train.precision": "fp8"}, '"fp8" works only with our decoder'),
        ({"moe.balance": 0.1}, "the moe settings work only with our decoder"),
        ({"model.rope.rope_theta": 10.0}, "model.rope is only for"),
        ({"model.implementation": "native"}, "our decoder does not have the model type 'gemma3_text'"),
        ({"vision.train": "all"}, "vision.train has no effect"),
    ],
)
def test_what_it_cannot_do_is_refused_by_name_before_loading(cli, gemma, monkeypatch, settings, message):
    monkeypatch.setattr("drivetrain.engine.engine.ParallelModel", None)
    code, _, messages = cli("sft", gemma | settings)
    assert code == 2 and message in messages and not gemma["run.dir"].joinpath("config.json").exists()


def test_rows_beyond_a_table_of_positions_are_refused(config, tmp_path):
    folder = zoo.make_model(tmp_path / "base", "gpt2", n_positions=24)
    with pytest.raises(InputError, match=r"has 24 positions; lower data\.max_length"):
        drivetrain.sft(config | {"model.source": folder, "data.max_length": 100})
    assert drivetrain.sft(config | {"model.source": folder}).model.exists()


@pytest.mark.parametrize(("recipe", "kind"), [("dpo", "gemma3_text"), ("online", "lfm2")])
def test_verify(request, zoo_model, recipe, kind):
    config = request.getfixturevalue({"dpo": "pair_config", "online": "online_config"}[recipe])
    found = drivetrain.verify(recipe, config | {"model.source": zoo_model(kind), "parallel.workers": 2})
    assert found.steps and found.error < 1e-4


def test_verify_takes_a_small_stand_in_for_a_large_model(config, tmp_path, monkeypatch, capsys):
    folder = zoo.make_model(tmp_path / "base", "olmo2", num_hidden_layers=6, hidden_size=128)
    monkeypatch.setattr(verify, "_BYTES_PER_PARAMETER", 10**12)
    assert drivetrain.verify("sft", config | {"model.source": folder}).error < 1e-4
    assert "3 layers of width 64" in capsys.readouterr().err


def test_plan_goes_by_the_declared_cost_and_offers_only_data_parallelism(tmp_path):
    """A Llama costs the same whoever runs it, apart from its activations."""
    settings = {"model.source": "preset:8b", "data.train": "unused", "data.max_length": 4096, "train.batch_size": 64}
    settings |= {
        "parallel": {"tp": 1, "pp": 1, "cp": 1, "shards": 8},
        "train.micro_tokens": 4096,
        "train.recompute": False,
    }
    ours, theirs = (
        drivetrain.plan("sft", settings | {"model.implementation": name}, devices=8, memory=200).layouts[0]
        for name in ("native", "transformers")
    )
    assert theirs.memory["optimizer"] == pytest.approx(ours.memory["optimizer"], rel=1e-3)
    assert 1 < theirs.memory["activations"] / ours.memory["activations"] < 2
    assert 1 <= theirs.seconds / ours.seconds < 1.3
    free = {key: value for key, value in settings.items() if key.startswith(("model", "data"))}
    layouts = drivetrain.plan("sft", free | {"model.implementation": "transformers"}, devices=8, memory=40).layouts
    assert [(each.settings["parallel.tp"], each.settings["train.recompute"]) for each in layouts] == [(1, True)]
