"""Whole runs of the newer families: recipes, resuming, adapters, expert biases and the files that they come in."""

import json
import shutil

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import drivetrain
from drivetrain.commands import verify
from drivetrain.config.objective import MoeLossConfig
from drivetrain.config.sections import OptimConfig
from drivetrain.engine.losses import CrossEntropyLoss
from drivetrain.errors import InputError
from drivetrain.model.families import FAMILIES
from tests.support import tiny, zoo
from tests.support.ranks import losses

BIAS = "model.layers.1.mlp.gate.e_score_correction_bias"
SEQUENCES = tiny.random_examples(2, seed=1)


@torch.no_grad()
def logprobs(model):
    return tiny.plain_logprobs(model, SEQUENCES[1].sequences[0])


def engine_logprobs(folder):
    engine = tiny.make_engine(folder, frozen=True, model={"implementation": "native"})
    return engine.logprobs(SEQUENCES)[1]


def stored(folder):
    return load_file(folder / "model.safetensors")


def tokenizer_for(family, model, tmp_path):
    """The model's tokenizer as transformers would read it in that family. Some rebuild it in a class of their own."""
    AutoTokenizer.from_pretrained(model, config=AutoConfig.for_model(family)).save_pretrained(tmp_path / "tokenizer")
    return tmp_path / "tokenizer"


@pytest.fixture
def text_config(config, tmp_path):
    texts = [{"text": f"{row['prompt']} {row['completion']}"} for row in tiny.chat_rows(60)]
    return config | {"data.train": tiny.write_jsonl(tmp_path / "texts.jsonl", texts), "data.max_length": 16}


def _recipes():
    """Without `--slow`, each family takes one recipe."""
    recipes = ["online", "dpo", "pretrain", "sft"]
    for at, variant in enumerate(tiny.FAMILIES):
        for recipe in recipes:
            yield pytest.param(variant, recipe, marks=[pytest.mark.slow] * (recipe != recipes[at % 4]))


@pytest.mark.parametrize(("variant", "recipe"), list(_recipes()))
def test_every_recipe_learns_and_exports(request, model_of, tmp_path, variant, recipe):
    fixture = {"dpo": "pair_config", "online": "online_config", "pretrain": "text_config"}.get(recipe, "config")
    config = request.getfixturevalue(fixture) | {"model.source": model_of(variant), "train.steps": 3}
    config["model.tokenizer"] = tokenizer_for(tiny.VARIANTS[variant]["model_type"], model_of(variant), tmp_path)
    result = getattr(drivetrain, recipe)(config | ({"mtp.depth": 1} if recipe == "pretrain" else {}))
    trained = logprobs(tiny.oracle(result.model))
    assert not torch.allclose(trained, logprobs(tiny.oracle(model_of(variant))), atol=1e-4)
    torch.testing.assert_close(engine_logprobs(result.model), trained, atol=1e-5, rtol=0)
    assert stored(result.model).keys() == stored(model_of(variant)).keys()


@pytest.mark.parametrize("variant", [*tiny.FAMILIES, "deepseek-plain-queries"])
@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_peft_and_we_read_the_adapter_as_the_merged_model(config, model_of, variant):
    result = drivetrain.sft(config | {"model.source": model_of(variant), "lora.rank": 2})
    adapter, merged = config["run.dir"] / "adapter", logprobs(tiny.oracle(result.model))
    assert not torch.allclose(merged, logprobs(tiny.oracle(model_of(variant))), atol=1e-3)
    torch.testing.assert_close(engine_logprobs(adapter), merged, atol=1e-5, rtol=0)
    adapted = peft.PeftModel.from_pretrained(tiny.oracle(model_of(variant)), adapter)
    torch.testing.assert_close(logprobs(adapted), merged, atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("variant", "targets"),
    [
        ("gpt2", {"target_modules": "all-linear", "fan_in_fan_out": True}),
        ("qwen3.5", {"target_modules": "all-linear"}),
        ("gpt-oss", {"target_modules": ["q_proj"], "target_parameters": ["gate_up_proj", "down_proj"]}),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_we_read_peft_s_own_adapters_on_fused_matrices(model_of, tmp_path, variant, targets):
    torch.manual_seed(0)
    settings = peft.LoraConfig(r=2, lora_alpha=1, init_lora_weights=False, **targets)
    (adapted := peft.get_peft_model(tiny.oracle(model_of(variant)), settings)).save_pretrained(tmp_path)
    torch.testing.assert_close(engine_logprobs(tmp_path), logprobs(adapted), atol=1e-5, rtol=0)


@pytest.mark.parametrize("variant", ["deepseek", "qwen3.5"])
def test_decoding_with_adapters_gives_the_logprobs_of_training(model_of, variant, online_config):
    drivetrain.verify("online", online_config | {"model.source": model_of(variant), "lora.rank": 2, "optim.lr": 0.03})


@pytest.mark.parametrize("variant", tiny.FAMILIES)
def test_a_stand_in_for_a_large_model_has_every_kind_of_layer(model_of, variant):
    source = tiny.make_engine(model_of(variant)).source
    small = verify.shrink(source.spec, 1)
    assert len(small.layer_counts) == len(source.spec.layer_counts)
    engine = tiny.Engine(source.with_random_weights(small), tiny.make_engine(model_of(variant)).compute)
    assert engine.logprobs(SEQUENCES)[0].isfinite().all()


@pytest.mark.parametrize("family", sorted(FAMILIES.keys() - {"llama"}))
def test_a_shape_alone_makes_a_model_of_any_family(text_config, tmp_path, family):
    shape = {"model_type": family, "hidden_size": 32, "num_hidden_layers": 4, "num_attention_heads": 2}
    shape |= {"intermediate_size": 24, "vocab_size": 400}
    shape |= (
        {"num_experts": 16, "num_experts_per_tok": 2} if "moe" in family or family in ("deepseek_v3", "gpt_oss") else {}
    )
    shape |= {"moe_intermediate_size": 8} if "moe" in family or family == "deepseek_v3" else {}
    shape |= {"linear_key_head_dim": 8, "linear_value_head_dim": 8} if "3_5" in family else {}
    model = {
        "source": "preset:blank",
        "shape": shape,
        "tokenizer": str(tokenizer_for(family, text_config.pop("model.source"), tmp_path)),
    }
    result = drivetrain.pretrain(text_config | {"model": model, "train.steps": 2})
    assert losses(text_config["run.dir"])[0] == pytest.approx(5.99, abs=0.1)
    torch.testing.assert_close(engine_logprobs(result.model), logprobs(tiny.oracle(result.model)), atol=1e-5, rtol=0)


def test_balance_and_expert_biases_follow_the_choices_that_transformers_router_makes(model_of):
    examples, model, routed = tiny.random_examples(5, replies=2), tiny.oracle(model_of("deepseek")), {1: [], 2: []}
    for layer, seen in routed.items():
        model.model.layers[layer].mlp.gate.register_forward_hook(lambda module, x, out, seen=seen: seen.append(out))
    balance = 0
    for example in examples:
        for sequence, length in zip(example.sequences, example.lengths, strict=True):
            model(torch.tensor(sequence.tokens[None, :length]).long())
        for seen in routed.values():
            logits, _, chosen = (torch.cat(each) for each in zip(*seen[-2:], strict=True))
            shares = logits.sigmoid() / logits.sigmoid().sum(1, keepdim=True)
            balance += 8 / 3 * (shares.mean(0) @ (chosen.flatten().bincount(minlength=8) / len(chosen))).item() / 5

    engine = tiny.make_engine(model_of("deepseek"), micro_tokens=90)
    loss, before = CrossEntropyLoss(MoeLossConfig(balance=1, bias_rate=0.25)), stored(model_of("deepseek"))[BIAS]
    engine.evaluate(examples[:1], loss)
    assert not engine.step(engine.forward_backward(examples, loss), max_loss=0).applied
    assert torch.equal(engine.model.masters[BIAS.removeprefix("model.")], before)
    engine.step(metrics := engine.forward_backward(examples, loss))
    assert metrics["balance"].item() == pytest.approx(balance, rel=1e-5)
    load = torch.cat([chosen for _, _, chosen in routed[1]]).flatten().bincount(minlength=8).float()
    assert torch.equal(engine.model.masters[BIAS.removeprefix("model.")], before + 0.25 * (load.mean() - load).sign())


def test_expert_biases_move_in_pretraining_only_and_resume_exactly_in_fp32(config, text_config, model_of, tmp_path):
    base, given = model_of("deepseek"), {"model.source": model_of("deepseek"), "train.steps": 4}
    given |= {"train.precision": "bf16", "run.export_dtype": "bfloat16"}
    whole = stored(drivetrain.pretrain(text_config | given | {"run.dir": tmp_path / "whole"}).model)
    assert (whole[BIAS] - stored(base)[BIAS]).abs().max().item() == pytest.approx(4e-3, rel=1e-3)
    drivetrain.pretrain(text_config | given | {"run.stop_at": 2})
    tiny.assert_identical(stored(drivetrain.pretrain(text_config | given).model), whole)
    tuned = drivetrain.sft(config | given | {"run.dir": tmp_path / "tuned"})
    assert torch.equal(stored(tuned.model)[BIAS], stored(base)[BIAS])


@pytest.mark.parametrize("lora", [{}, {"lora.rank": 2}], ids=["full", "lora"])
@pytest.mark.parametrize("family", ["qwen3_5_moe", "qwen3_vl_moe"])
@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_a_multimodal_moe_runs_on_our_decoder_and_keeps_its_other_tensors(config, vision_model, tmp_path, family, lora):
    folder = shutil.copytree(vision_model(family), tmp_path / "base")
    save_file(before := stored(folder) | {"mtp.fc.weight": torch.randn(3, 5)}, folder / "model.safetensors")
    result = drivetrain.sft(config | lora | {"model.source": folder, "model.implementation": "native"})
    after, trained = stored(result.model), logprobs(zoo.oracle(result.model))
    assert after.keys() == before.keys()
    assert all(torch.equal(after[name], before[name]) for name in before if "visual" in name or "mtp" in name)
    assert not torch.allclose(trained, logprobs(zoo.oracle(folder)), atol=1e-3)
    for source in (result.model, *[config["run.dir"] / "adapter"] * bool(lora)):
        torch.testing.assert_close(engine_logprobs(source), trained, atol=1e-5, rtol=0)
    if lora:
        adapted = peft.PeftModel.from_pretrained(zoo.oracle(folder), config["run.dir"] / "adapter")
        torch.testing.assert_close(logprobs(adapted), trained, atol=1e-5, rtol=0)


def test_weight_decay_and_muon_follow_declared_roles(model_of):
    def untouched_by_decay(variant):
        engine = tiny.make_engine(model_of(variant), optim=OptimConfig(name="muon", lr=0.1, weight_decay=0.5))
        before = {name: master.clone() for name, master in engine.model.masters.items()}
        engine.step()
        kept = {name for name, master in engine.model.masters.items() if torch.equal(master, before[name])}
        return ({name.split(".", 2)[-1] for name in each} for each in (kept, engine.optimizer.muon.names))

    kept, muon = untouched_by_decay("gpt-oss")
    assert {"mlp.experts.down_proj.bias", "self_attn.sinks"} <= kept and not kept & muon
    assert muon == {
        f"{name}_proj.weight" for name in ("self_attn.qkv", "self_attn.o", "mlp.experts.gate_up", "mlp.experts.down")
    }
    kept, muon = untouched_by_decay("qwen3.5")
    assert "linear_attn.A_log" in kept and not {"linear_attn.conv1d.weight", "linear_attn.in_gates.weight"} & (
        kept | muon
    )
    assert not any("positions" in name or name == "weight" for name in list(untouched_by_decay("gpt2"))[1])


def test_block_fp8_files_are_widened_and_the_layer_for_prediction_survives(config, model_of, tmp_path):
    folder, plain = (shutil.copytree(model_of("deepseek"), tmp_path / name) for name in ("fp8", "plain"))
    tensors, narrow, spare = stored(folder), {}, "model.layers.3.mlp.experts.0.up_proj.weight"
    tensors[spare] = torch.randn(16, 32)
    for name, tensor in [
        each for each in tensors.items() if "_proj" in each[0]
    ]:  # no side is a multiple of the block's
        scales = 0.01 * (1 + torch.rand(-(-len(tensor) // 7), -(-tensor.shape[1] // 9)))
        each = scales[torch.arange(len(tensor))[:, None] // 7, torch.arange(tensor.shape[1]) // 9]
        narrow |= {name: (tensor / each).to(torch.float8_e4m3fn), f"{name}_scale_inv": scales}
        tensors[name] = narrow[name].float() * each
    save_file(tensors | narrow, folder / "model.safetensors")
    save_file({name: tensor for name, tensor in tensors.items() if name != spare}, plain / "model.safetensors")
    own_code = {"AutoModelForCausalLM": "modeling_deepseek.DeepseekV3ForCausalLM"}
    method = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [7, 9]}
    tiny.edit_json(folder / "config.json", quantization_config=method, auto_map=own_code)
    torch.testing.assert_close(engine_logprobs(folder), logprobs(tiny.oracle(plain)), atol=1e-5, rtol=0)
    exported = drivetrain.sft(config | {"model.source": folder}).model
    assert stored(exported).keys() == tensors.keys() and torch.equal(stored(exported)[spare], tensors[spare].bfloat16())
    assert not {"quantization_config", "auto_map"} & json.loads((exported / "config.json").read_text()).keys()

    save_file(tensors | narrow | {f"{spare}_scale_inv": torch.ones(1, 1)}, folder / "model.safetensors")
    with pytest.raises(InputError, match=r"up_proj\.weight_scale_inv with the shape \[3, 4\]"):
        engine_logprobs(folder)


def test_the_layers_for_prediction_are_those_that_the_config_counts(config, model_of, tmp_path):
    folder, table = shutil.copytree(model_of("glm"), tmp_path / "base"), "model.layers.4.shared_head.head.weight"
    save_file(stored(folder) | {table: torch.randn(400, 32)}, folder / "model.safetensors")
    with pytest.raises(InputError, match=f"{table}, which has no place"):
        engine_logprobs(folder)
    tiny.edit_json(folder / "config.json", num_nextn_predict_layers=2, num_mtp_layers=...)
    config |= {"model.source": folder, "model.add_tokens": [f"<{number}>" for number in range(99)], "train.steps": 1}
    grown = stored(drivetrain.sft(config).model)
    assert len(grown[table]) == len(grown["lm_head.weight"]) > 400
    exported = drivetrain.sft(config | {"model.init": "random", "run.dir": tmp_path / "random"}).model
    saved = json.loads((exported / "config.json").read_text())
    assert (saved["num_nextn_predict_layers"], saved["partial_rotary_factor"]) == (0, 0.5)


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_a_multimodal_qwen3_5_takes_yarn(config, vision_model):
    rope = {"rope_type": "yarn", "factor": 4.0}
    result = drivetrain.sft(config | {"model.source": vision_model("qwen3_5"), "model.rope": rope, "lora.rank": 2})
    model = zoo.oracle(result.model)
    assert (rope | {"mrope_section": [1, 1, 0]}).items() <= model.config.text_config.rope_parameters.items()
    for source in (result.model, config["run.dir"] / "adapter"):
        torch.testing.assert_close(engine_logprobs(source), logprobs(model), atol=1e-5, rtol=0)


def test_a_loaded_gpt2_refuses_a_row_beyond_its_positions(model_of):
    with (
        drivetrain.load(model_of("gpt2"), {"data.max_length": 2000}) as client,
        pytest.raises(InputError, match="512 positions"),
    ):
        client.forward_backward([{"prompt": "a cat " * 600, "completion": "yes"}])


def test_mxfp4_files_are_widened(model_of, tmp_path):
    folder, plain = (shutil.copytree(model_of("gpt-oss"), tmp_path / name) for name in ("mxfp4", "plain"))
    tensors, narrow, values = stored(folder), {}, torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    stacks = [name for name in tensors if name.endswith("_proj")]
    for name in stacks:
        experts, inputs, outputs = tensors[name].shape
        codes = torch.randint(16, (experts, outputs, inputs // 32, 32))
        exponents = torch.randint(-6, -3, codes.shape[:3])
        narrow[f"{name}_blocks"] = (codes[..., 0::2] + 16 * codes[..., 1::2]).to(torch.uint8)
        narrow[f"{name}_scales"] = (exponents + 127).to(torch.uint8)
        tensors[name] = (
            (values[codes % 8] * (-1) ** (codes // 8) * 2.0 ** exponents[..., None]).flatten(2).mT.contiguous()
        )
    save_file(
        {name: tensor for name, tensor in tensors.items() if name not in stacks} | narrow, folder / "model.safetensors"
    )
    save_file(tensors, plain / "model.safetensors")
    tiny.edit_json(folder / "config.json", quantization_config={"quant_method": "mxfp4"})
    torch.testing.assert_close(engine_logprobs(folder), logprobs(tiny.oracle(plain)), atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("variant", "settings", "message"),
    [
        ("gpt2", {"model.rope.rope_theta": 500}, "learned positions"),
        ("gpt2", {"model.context_length": 1024}, "has learned 512 positions"),
        ("gpt2", {"model.dropout": 0.1, "model.implementation": "transformers"}, "dropout works only with our decoder"),
        ("gpt-oss", {"moe.bias_rate": 0.1}, "no expert bias"),
        ("glm", {"moe.bias_rate": 0.1, "lora.rank": 2}, "does not work with LoRA"),
        ("deepseek", {"lora.rank": 2, "lora.targets": "v_proj"}, "names v_proj, but this model has q_a_proj"),
        ("qwen3.5", {"parallel.tp": 2, "parallel.cp": 3}, "a rank has only 2 attention heads"),
    ],
)
def test_what_cannot_work_is_refused_by_name(config, model_of, variant, settings, message):
    with pytest.raises(InputError, match=message):
        drivetrain.sft(config | settings | {"model.source": model_of(variant)})


@pytest.mark.hub
@pytest.mark.slow
def test_distilgpt2_trains_and_generates_with_its_real_weights(config):
    name, prompt = "distilbert/distilgpt2", "The harbour was quiet, and"
    ids = AutoTokenizer.from_pretrained(name)(prompt, return_tensors="pt")
    config |= {"model": {"source": name, "implementation": "native"}, "optim.lr": 1e-4, "train.steps": 8}
    config.pop("model.source")
    result = drivetrain.sft(config | {"data.train": [{"text": f"{prompt} the owls were counting boats."}] * 4})
    assert losses(config["run.dir"])[-1] < losses(config["run.dir"])[0] / 3
    for model in (name, result.model):
        settings = {"temperature": 0, "max_new_tokens": 12, "precision": "fp32", "settings": {"raw": True}}
        ((reply,),) = drivetrain.generate(model, [prompt], **settings)
        expected = AutoModelForCausalLM.from_pretrained(model).generate(**ids, max_new_tokens=12, do_sample=False)
        assert reply.tokens == expected[0, ids["input_ids"].shape[1] :].tolist()
    assert reply.text.startswith(" the owls were")
