"""QLoRA, against PEFT on bitsandbytes' own layers."""

import math
import shutil
from functools import partial

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

import drivetrain
from drivetrain import InputError
from drivetrain.config.sections import SamplingConfig
from drivetrain.data.example import Example
from drivetrain.engine.losses import CrossEntropyLoss
from drivetrain.generation.request import Request
from drivetrain.kernels.quantization import bitsandbytes
from drivetrain.model.quantized_matrix import WIDENED, QuantizedMatrix
from tests.support import tiny, vision
from tests.support.marks import slow
from tests.support.paths import ROOT
from tests.support.ranks import losses, on_ranks

SIZES = {"hidden_size": 64, "intermediate_size": 80, "num_hidden_layers": 2}  # some rows are whole blocks, some are not
EXAMPLES = tiny.random_examples(5)
QLORA = {"lora.rank": 4, "model.quantize": "nf4"}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny.make_model(tmp_path_factory.mktemp("base"), "llama-biased", **SIZES)


@pytest.fixture(autouse=True)
def _widened_in_blocks(monkeypatch):
    """Some matrices are then one block, and others several, of which the last is shorter."""
    monkeypatch.setitem(WIDENED, "cpu", 4200)


def in_bitsandbytes(folder, scheme=None, **options):
    """On a CPU with bf16 instructions, its layers would leave fp32 outside training."""
    bitsandbytes()
    schemes = {"nf4": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}, "int8": {"load_in_8bit": True}}
    given = {"quantization_config": BitsAndBytesConfig(**schemes[scheme] | options)} if scheme else {}
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, device_map="cpu", **given).train()


def widened(quantized, base):
    """The plain model with a quantised one's values. bitsandbytes' 8-bit layers would round their inputs too."""
    library, plain = bitsandbytes(), tiny.oracle(base)
    for path, layer in quantized.named_modules():
        if isinstance(layer, library.nn.Linear4bit):
            values = library.functional.dequantize_4bit(layer.weight.data, layer.weight.quant_state)
            plain.get_submodule(path).weight.data = values
        elif isinstance(layer, library.nn.Linear8bitLt):
            plain.get_submodule(path).weight.data = layer.weight.data * layer.weight.SCB[:, None] / 127
    return plain


def theirs(model):
    return torch.cat([tiny.plain_logprobs(model, example.sequences[0]) for example in EXAMPLES])


def ours(engine):
    return torch.cat(engine.logprobs(EXAMPLES)).cpu()


def assert_close(found, expected):
    torch.testing.assert_close(found.detach(), expected.detach(), rtol=0, atol=3e-5)


def held(engine):
    return [module for module in engine.model.stages[0].modules() if isinstance(module, QuantizedMatrix)]


def trained(folder, scheme="nf4", model=None, **settings):
    engine = tiny.make_engine(
        folder, micro_tokens=90, model={"quantize": scheme} | (model or {}), **{"lora": {"rank": 3}} | settings
    )
    engine.step(engine.forward_backward(EXAMPLES, CrossEntropyLoss()))
    return engine


@pytest.mark.parametrize(("scheme", "implementation"), [("nf4", "native"), ("nf4", "transformers"), ("int8", "native")])
def test_the_gradients_are_peft_s_and_the_merged_model_is_the_trained_one(
    model, tmp_path, device, scheme, implementation
):
    engine = trained(model, scheme, {"implementation": implementation}, device=device)
    engine.export(tmp_path / "model")
    base = in_bitsandbytes(model, scheme)
    peft = PeftModel.from_pretrained(
        base if scheme == "nf4" else widened(base, model), tmp_path / "adapter", is_trainable=True
    )
    (-(logprobs := theirs(peft)).mean()).backward()
    expected = {
        name.removeprefix("base_model.model.").replace(".default", ""): parameter.grad
        for name, parameter in peft.named_parameters()
        if parameter.requires_grad
    }
    engine.forward_backward(EXAMPLES, CrossEntropyLoss())
    tiny.assert_gradients_match(tiny.gradients(engine), expected)
    assert_close(ours(engine), logprobs)
    assert_close(theirs(tiny.oracle(tmp_path / "model")), logprobs)
    assert_close(ours(tiny.make_engine(tmp_path / "adapter", frozen=True)), logprobs)


@pytest.mark.parametrize(
    ("kind", "scheme"),
    [
        ("qwen2-moe-mixed", "nf4"), ("deepseek", "int8"), ("olmoe", "nf4"),
        *(slow(kind, "nf4") for kind in (*tiny.FAMILIES, "mixtral-unaligned")),
        *(slow(kind, "nf4") for kind in ("gemma2", "phi3", "lfm2", "nemotron_h", "granitemoehybrid")),
    ],
)  # fmt: skip
def test_experts_and_other_layers_are_held_so_in_training_and_in_decoding(
    model_of, zoo_model, tmp_path, device, kind, scheme
):
    folder = model_of(kind) if kind in tiny.VARIANTS else zoo_model(kind)
    engine = trained(folder, scheme, device=device, recompute=True)
    engine.export(tmp_path / "model")
    merged = tiny.oracle(tmp_path / "model")
    assert_close(ours(engine), theirs(merged))
    sizes = [math.prod(engine.model.canonical_shapes[name]) for name in engine.source.spec.quantize.matrices]
    assert sum(matrix.codes.nbytes for matrix in held(engine)) == sum(sizes) // (2 if scheme == "nf4" else 1)
    assert ("moe" not in kind) or any(matrix.codes.ndim == 3 for matrix in held(engine))

    request = Request([5, 6, 7, 8], 0)
    ((reply,),) = engine.generate([request], SamplingConfig(max_new_tokens=8))
    assert_close(
        torch.tensor(reply.logprobs), tiny.plain_logprobs(merged, Example((reply.sequence(request),)).sequences[0])
    )


def test_no_widened_matrix_is_kept_for_the_backward_pass_even_if_compiled(model):
    engine, sizes = trained(model, compile=True), set()
    with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.add((x.numel(), x.dtype)) or x, lambda x: x):
        engine.forward_backward(EXAMPLES[:1], CrossEntropyLoss())
    assert (
        not tiny.fell_back(engine) and (160 * 64 // 2, torch.uint8) in sizes and (160 * 64, torch.float32) not in sizes
    )
    plain = trained(model)
    plain.forward_backward(EXAMPLES[:1], CrossEntropyLoss())
    tiny.assert_gradients_match(tiny.gradients(engine), tiny.gradients(plain), 1e-4)


@pytest.mark.parametrize(
    ("scheme", "options"),
    [
        ("nf4", {"bnb_4bit_use_double_quant": True, "llm_int8_skip_modules": ["lm_head", "model.layers.0.mlp"]}),
        ("int8", {}),
        slow("nf4", {"bnb_4bit_quant_storage": torch.bfloat16}),
        slow("nf4", {"bnb_4bit_quant_type": "fp4"}),
    ],
)
def test_a_bitsandbytes_checkpoint_loads_and_so_does_an_adapter_that_names_it(model, tmp_path, scheme, options):
    (quantized := in_bitsandbytes(model, scheme, **options)).save_pretrained(folder := tmp_path / "base")
    tiny.make_tokenizer().save_pretrained(folder)
    plain = widened(quantized, model)
    for asked in (None, scheme) if "bnb_4bit_quant_type" not in options else (None,):
        engine = tiny.make_engine(folder, lora={"rank": 3}, model={"quantize": asked})
        assert_close(ours(engine), theirs(plain))
        assert len(held(engine)) == (0 if "bnb_4bit_quant_type" in options else 6 if len(options) == 2 else 8)
    assert_close(ours(tiny.make_engine(folder)), theirs(plain))

    engine.step(engine.forward_backward(EXAMPLES, CrossEntropyLoss()))
    engine.export(tmp_path / "model")
    peft = PeftModel.from_pretrained(
        plain if scheme == "int8" else in_bitsandbytes(folder), tmp_path / "adapter"
    ).train()
    assert_close(ours(tiny.make_engine(tmp_path / "adapter", frozen=True)), theirs(peft))
    assert_close(ours(engine), theirs(peft))


@pytest.mark.parametrize("part", ["", ".absmax", ".quant_map", ".quant_state.bitsandbytes__nf4"])
def test_a_checkpoint_whose_parts_do_not_fit_is_refused_before_a_kernel_reads_it(model, tmp_path, part):
    in_bitsandbytes(model, "nf4").save_pretrained(tmp_path)
    tiny.make_tokenizer().save_pretrained(tmp_path)
    tensors, name = load_file(tmp_path / "model.safetensors"), f"model.layers.1.mlp.up_proj.weight{part}"
    save_file(tensors | {name: tensors[name][:-3].clone()}, tmp_path / "model.safetensors")
    with pytest.raises(InputError, match=name):
        tiny.make_engine(tmp_path)


def gradients_on(folder, scheme, mesh=None):
    engine = trained(folder, scheme, mesh=mesh, optim=tiny.OptimConfig(lr=1e-2, eps=1e-3))
    engine.forward_backward(EXAMPLES, CrossEntropyLoss())
    ((reply,),) = engine.generate([Request([5, 6, 7], 0)], SamplingConfig(max_new_tokens=5))
    return reply.tokens, {name: grad.numpy() for name, grad in tiny.gradients(engine).items()}


@pytest.mark.parametrize(
    ("kind", "scheme", "layout"),
    [
        ("qwen2-moe-mixed", "nf4", {"workers": 4, "tp": 2, "ep": 2}),
        slow("qwen2-moe-mixed", "int8", {"workers": 6, "tp": 2, "cp": 3}),
        slow("llama-biased", "nf4", {"workers": 6, "tp": 3, "pp": 2}),
        slow("mixtral", "nf4", {"workers": 3}),
        slow("olmoe", "nf4", {"workers": 2}),
    ],
)
def test_any_layout_holds_the_same_values_with_an_earlier_adapter_too(zoo_model, tmp_path, kind, scheme, layout):
    sizes = {"hidden_size": 96, "intermediate_size": 128, "num_attention_heads": 6, "num_key_value_heads": 6}
    folder = tiny.make_model(tmp_path / "base", kind, **sizes) if kind in tiny.VARIANTS else zoo_model(kind)
    trained(folder, scheme).export(tmp_path / "model")
    job = partial(gradients_on, tmp_path / "model", scheme)
    found, expected = on_ranks(job, folder, **layout), job()
    assert found[0] == expected[0]
    tiny.assert_gradients_match(
        *({n: torch.from_numpy(x) for n, x in each[1].items()} for each in (found, expected)), 1e-4
    )


def test_a_second_run_starts_from_all_that_the_first_has_learned(config, pair_config, model, tmp_path):
    """Quantising the merged model again would round most of that away."""
    first = drivetrain.sft(config, QLORA, {"optim.lr": 3e-4})
    learned = theirs(tiny.oracle(first.model))
    for source in (first.folder, first.folder / "adapter", first.folder / "checkpoints/step-000003"):
        engine = tiny.make_engine(source, lora={"rank": 2}, model={"quantize": "nf4"})
        assert_close(ours(engine), learned)
        assert len(held(engine)) == 8

    second = drivetrain.dpo(pair_config, QLORA, {"model.source": first.folder, "run.dir": tmp_path / "dpo"})
    assert losses(second.folder)[0] == pytest.approx(math.log(2))
    peft = PeftModel.from_pretrained(in_bitsandbytes(model, "nf4"), second.folder / "adapter").train()
    assert_close(theirs(peft), theirs(tiny.oracle(second.model)))

    shutil.copy(second.model / "model.safetensors", first.model)
    with pytest.raises(InputError, match="no longer gives it"):
        tiny.make_engine(first.model, lora={"rank": 2}, model={"quantize": "nf4"})


@pytest.mark.parametrize("scheme", ["nf4", slow("int8")])
def test_a_run_resumes_bit_for_bit(config, tmp_path, scheme):
    config |= QLORA | {"model.quantize": scheme, "train.steps": 4, "lora.dropout": 0.1, "optim.state": "int8"}
    whole = drivetrain.sft(config, {"run.dir": tmp_path / "whole"})
    drivetrain.sft(config, {"run.stop_at": 2})
    resumed = drivetrain.sft(config)
    tiny.assert_identical(tiny.stored_weights(resumed.model), tiny.stored_weights(whole.model))
    assert losses(resumed.folder) == losses(whole.folder)


@pytest.mark.parametrize("recipe", ["online", "reward", slow("kto"), slow("dpo")])
def test_the_other_recipes_train_as_lora_does_on_the_rounded_model(recipe, pair_config, online_config, tmp_path):
    config = (online_config if recipe == "online" else pair_config) | {"lora.rank": 4, "train.steps": 2}
    tiny.make_engine(config["model.source"], lora={"rank": 1}, model={"quantize": "nf4"}).export(tmp_path / "rounded")
    found = getattr(drivetrain, recipe)(config, QLORA)
    expected = getattr(drivetrain, recipe)(
        config, {"model.source": tmp_path / "rounded", "run.dir": tmp_path / "plain"}
    )
    assert losses(found.folder) == pytest.approx(losses(expected.folder), rel=1e-4)


def test_generate_holds_a_model_so_too(talker, tmp_path):
    tiny.make_engine(talker, lora={"rank": 1}, model={"quantize": "nf4"}).export(tmp_path / "rounded")
    reply = partial(drivetrain.generate, prompts=["why", "a cat"], max_new_tokens=8, precision="fp32")
    found, expected = reply(talker, settings={"model.quantize": "nf4"}), reply(tmp_path / "rounded")
    assert [each.tokens for (each,) in found] == [each.tokens for (each,) in expected]


@pytest.mark.parametrize("family", ["qwen3_vl", slow("gemma3")])
def test_a_model_with_a_tower_trains_as_lora_does_on_the_rounded_one(config, vision_model, tmp_path, family):
    rows = tiny.write_jsonl(tmp_path / "rows.jsonl", vision.mixed_rows(tmp_path, (1, 0, 2, 1)))
    config |= {"model.source": vision_model(family), "data.train": rows, "lora.rank": 4, "train.steps": 2}
    tiny.make_engine(config["model.source"], lora={"rank": 1}, model={"quantize": "nf4"}).export(tmp_path / "rounded")
    expected = drivetrain.sft(config, {"model.source": tmp_path / "rounded", "run.dir": tmp_path / "plain"})
    assert losses(drivetrain.sft(config, QLORA).folder) == pytest.approx(losses(expected.folder), rel=1e-4)


@pytest.mark.parametrize(
    "settings", [QLORA, slow({"train.qat": "int4"}), slow({"optim.state": "int8", "optim.master_weights": False})]
)
def test_verify_agrees(config, model, settings):
    assert drivetrain.verify("sft", config, settings, {"model.source": model, "parallel.workers": 2}).error < 1e-4


@pytest.mark.slow
def test_self_play_goes_on_from_a_cold_start_s_adapter(tmp_path):
    example, short = ROOT / "examples/phrases/selfplay.toml", {"rounds": 1, "sentences": 12, "passes": 1}
    first = drivetrain.selfplay(example, {"cold.steps": 150, "selfplay": short, "run.dir": tmp_path / "first"})
    again = {"model": {"source": first.model, "init": "pretrained"}, "cold.steps": 3, "run.dir": tmp_path / "second"}
    second = drivetrain.selfplay(example, {"selfplay": short}, again, QLORA)
    assert drivetrain.trees(second.folder) and (second.folder / "adapter/adapter_quantization.json").exists()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model.quantize": "nf4"}, "set lora.rank too"),
        (QLORA | {"train.precision": "fp8"}, "model.quantize does not work with"),
        ({"optim.state": "int8", "optim.name": "muon"}, "Muon works only with fp32"),
        ({"train.recompute": False, "train.offload_activations": True}, "offload_activations has no effect"),
        ({"train.mlp_tile": 64, "model.implementation": "transformers"}, "train.mlp_tile works only with our decoder"),
    ],
)
def test_what_does_not_go_together_is_refused_before_loading(config, settings, message):
    with pytest.raises(InputError, match=message):
        drivetrain.sft(config, settings)
    assert not config["run.dir"].exists()


@pytest.mark.parametrize("settings", [QLORA, {"optim.state": "int8"}, {"train.qat": "int4"}])
def test_a_missing_package_is_named(config, monkeypatch, settings):
    monkeypatch.setattr("drivetrain.kernels.quantization.find_spec", lambda name: None)
    with pytest.raises(InputError, match=r"pip install \"drivetrain\[quantize\]\""):
        drivetrain.sft(config, settings)
