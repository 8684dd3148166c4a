"""LoRA against PEFT, under layouts, and as a source."""

import json
import math
import shutil
import warnings
from functools import partial

import numpy as np
import pytest
import torch
from peft import LoraConfig as PeftLoraConfig
from peft import PeftModel, get_peft_model

import drivetrain
from drivetrain import InputError
from drivetrain.checkpoints.source import ModelSource
from drivetrain.config.lora import LoraConfig
from drivetrain.config.model import ModelConfig
from drivetrain.data.packing import pack
from drivetrain.engine.engine import Engine
from drivetrain.engine.losses import CrossEntropyLoss
from drivetrain.engine.scoring import BaseModelReference
from drivetrain.model.layers import Linear
from drivetrain.model.lora import LoraAdapter
from tests.support import tiny
from tests.support.ranks import losses, on_ranks

LORA = {"lora.rank": 4, "lora.alpha": 6}
TOKENS = torch.randint(0, tiny.VOCAB, (1, 40), generator=torch.Generator().manual_seed(0))


def with_peft(base, adapter):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*(missing|[Uu]nexpected).*")
        return PeftModel.from_pretrained(tiny.oracle(base), adapter)


@torch.no_grad()
def assert_same_logits(found, expected):
    torch.testing.assert_close(found(TOKENS).logits, expected(TOKENS).logits, rtol=0, atol=2e-5)


@pytest.mark.parametrize(
    ("variant", "targets"),
    [
        ("llama", None), ("llama-biased", ["q_proj", "v_proj", "up_proj"]), ("qwen3", "o_proj"), ("mixtral", None),
        ("qwen2-moe-mixed", None), ("ungated", None), ("qwen3-moe", ["k_proj", "up_proj"]), ("qwen2-moe", "down_proj"),
    ],
)  # fmt: skip
def test_peft_loads_the_adapter_and_gives_the_merged_logits(config, model_of, tmp_path, variant, targets):
    base = tiny.ungated_moe(tmp_path / "base") if variant == "ungated" else model_of(variant)
    chosen = {"lora.targets": targets} if targets else {}
    run = drivetrain.sft(config, LORA, chosen, {"model.source": base, "lora.dropout": 0.1})
    merged = tiny.oracle(run.model)
    assert_same_logits(with_peft(base, run.folder / "adapter"), merged)
    assert (merged(TOKENS).logits - tiny.oracle(base)(TOKENS).logits).abs().max() > 0.01

    before, after = tiny.stored_weights(base), tiny.stored_weights(run.model)
    changed = {name.split(".")[-2] for name in before if not torch.equal(before[name], after[name])}
    assert changed == set(LoraConfig(rank=1, **{"targets": targets} if targets else {}).targets)
    for folder in (run.folder / "adapter", run.model):
        found = tiny.logits(tiny.make_engine(folder), TOKENS[0].tolist())
        torch.testing.assert_close(found, merged(TOKENS).logits[0].detach(), rtol=0, atol=2e-5)


@pytest.mark.parametrize("targets", [LoraConfig().targets, ["k_proj", "gate_proj"]])
def test_gradients_equal_peft_s(model, tmp_path, device, targets):
    engine = tiny.make_engine(model, device, 90, lora={"rank": 3, "alpha": 5, "targets": targets})
    examples = tiny.random_examples(5)
    engine.forward_backward(examples, CrossEntropyLoss())
    engine.step()
    engine.export(tmp_path / "model")
    peft = PeftModel.from_pretrained(tiny.oracle(model), tmp_path / "adapter", is_trainable=True)
    loss = -torch.cat([tiny.plain_logprobs(peft, example.sequences[0]) for example in examples]).mean()
    loss.backward()
    expected = {
        name.removeprefix("base_model.model.").replace(".default", ""): parameter.grad
        for name, parameter in peft.named_parameters()
        if parameter.requires_grad
    }
    assert engine.forward_backward(examples, CrossEntropyLoss())["loss"].item() == pytest.approx(loss.item(), rel=1e-5)
    tiny.assert_gradients_match(tiny.gradients(engine), expected)
    base = torch.cat([tiny.plain_logprobs(tiny.oracle(model), example.sequences[0]) for example in examples])
    torch.testing.assert_close(torch.cat(BaseModelReference(engine).logprobs(examples)).cpu(), base.detach())


def second_step(folder, lora, tuning, mesh=None):
    """At the first, the second factors are zero, and so are the gradients of the first."""
    engine, examples = tiny.make_engine(folder, mesh=mesh, lora=lora, **tuning), tiny.random_examples(7, replies=2)
    generator = torch.Generator().manual_seed(0)
    values = {
        n: 0.1 * torch.randn(s, generator=generator)
        for n, s in engine.model.trainable(engine.model.canonical_shapes).items()
    }
    read = engine.source.reader()
    engine.model.load_weights(lambda name, size: values[name] if name in values else read(name, size))
    engine.weights_changed()
    evaluated, loss = (
        call(examples, CrossEntropyLoss())["loss"].item() for call in (engine.evaluate, engine.forward_backward)
    )
    return evaluated, loss, {name: grad.numpy() for name, grad in tiny.gradients(engine).items()}


@pytest.mark.parametrize(
    ("variant", "layout", "targets", "tuning"),
    [
        ("qwen2-moe-mixed", {"tp": 2, "ep": 2, "workers": 4}, None, {"recompute": True}),
        ("llama-biased", {"cp": 2, "pp": 3}, None, {"micro_tokens": 1}),
        ("qwen3", {"workers": 3}, ["q_proj", "v_proj"], {"offload": True}),
        ("mixtral", {"workers": 4, "ep": 2, "pp": 2}, ["down_proj"], {"micro_tokens": 100}),
    ],
)
def test_a_layout_equals_one_process_even_with_dropout(model_of, variant, layout, targets, tuning):
    lora = {"rank": 4, "dropout": 0.3} | ({"targets": targets} if targets else {})
    *found, gradients = on_ranks(partial(second_step, model_of(variant), lora, tuning), model_of(variant), **layout)
    *expected, wanted = second_step(model_of(variant), lora, {})
    assert found == pytest.approx(expected, rel=1e-5)
    assert expected[0] == pytest.approx(second_step(model_of(variant), lora | {"dropout": 0}, {})[1], rel=1e-6)
    assert expected[0] != pytest.approx(expected[1], rel=1e-4)
    tiny.assert_gradients_match(*({n: torch.from_numpy(g) for n, g in each.items()} for each in (gradients, wanted)))


def test_dropout_is_even_and_unrelated_between_tokens_columns_and_steps():
    layout = pack(tiny.random_examples(80), torch.device("cpu")).layout
    adapter = LoraAdapter(Linear(500, 4), [""], LoraConfig(rank=1, dropout=0.25), "name", torch.device("cpu"))
    mask, later = (adapter.dropped(torch.from_numpy(layout.dropout_seeds(seed))).numpy() for seed in (0, 1))
    assert mask.mean() == pytest.approx(0.25, abs=0.002)
    assert np.abs(mask.mean(0) - 0.25).max() < 0.05 and np.abs(mask.mean(1) - 0.25).max() < 0.09
    for other in (later, np.roll(mask, 1, 0), np.roll(mask, 1, 1)):
        assert abs(np.corrcoef(mask.ravel(), other.ravel())[0, 1]) < 0.005


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_dpo_has_one_model_and_resumes_from_a_checkpoint_of_adapters(pair_config, tmp_path, monkeypatch, precision):
    config = pair_config | LORA | {"train.precision": precision, "lora.dropout": 0.2, "train.steps": 4}
    engines, create = [], Engine.__init__
    monkeypatch.setattr(Engine, "__init__", lambda self, *arguments: engines.append(self) or create(self, *arguments))
    whole = drivetrain.dpo(config, {"run.dir": tmp_path / "whole"})
    assert (len(engines), losses(whole.folder)[0]) == (1, pytest.approx(math.log(2), abs=1e-6))

    checkpoint = drivetrain.dpo(config, {"run.stop_at": 2}).folder / "checkpoints" / "step-000002"
    assert all(".lora_" in name for name in json.loads((checkpoint / "manifest.json").read_text())["tensors"])
    run = drivetrain.dpo(config)
    tiny.assert_identical(tiny.stored_weights(run.model), tiny.stored_weights(whole.model))
    assert_same_logits(with_peft(config["model.source"], run.folder / "adapter"), tiny.oracle(run.model))


@pytest.mark.slow
def test_a_run_resumes_under_another_layout_but_not_on_another_base(config, model_of, tmp_path):
    base = shutil.copytree(model_of("qwen2-moe"), tmp_path / "base")
    config |= LORA | {"model.source": base, "data.split": "9,2", "run.keep_best": True, "optim.eps": 1e-5}
    whole = drivetrain.sft(config, {"run.dir": tmp_path / "whole"})
    drivetrain.sft(config, {"run.stop_at": 1, "parallel": {"tp": 2, "ep": 2}})
    shutil.copy(model_of("qwen2-moe", 1) / "model.safetensors", base)
    with pytest.raises(InputError, match="the model under the adapters changed"):
        drivetrain.sft(config)
    shutil.copy(model_of("qwen2-moe") / "model.safetensors", base)
    run = drivetrain.sft(config, {"parallel": {"pp": 2, "workers": 4}})
    assert_same_logits(tiny.oracle(run.model), tiny.oracle(whole.model))
    assert_same_logits(with_peft(base, run.folder / "best-adapter"), tiny.oracle(run.folder / "best"))


def test_bf16_under_sharding_stays_close(config, tmp_path):
    alone = drivetrain.sft(config, LORA, {"run.dir": tmp_path / "alone"})
    run = drivetrain.sft(config, LORA, {"train.precision": "bf16", "parallel.workers": 2})
    assert losses(run.folder) == pytest.approx(losses(alone.folder), rel=5e-3)


def peft_adapter(base, folder, **settings):
    torch.manual_seed(0)
    model = get_peft_model(tiny.oracle(base), PeftLoraConfig(**{"r": 3, "task_type": "CAUSAL_LM"} | settings))
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter += 0.05 * torch.randn_like(parameter) * ("lora_" in name or "modules_to_save" in name)
    model.save_pretrained(folder)
    return model.eval()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("variant", "settings"),
    [
        ("llama", {"target_modules": "all-linear", "use_rslora": True}),
        ("qwen2", {"target_modules": ["q_proj", "lm_head"], "rank_pattern": {"1.self_attn.q_proj": 5}}),
        ("qwen3", {"target_modules": ["up_proj"], "layers_to_transform": [1], "alpha_pattern": {"up_proj": 20}}),
        ("mixtral", {"target_modules": ["w1", "w2", "w3", "o_proj", "gate"]}),
        ("qwen3-moe", {"target_modules": ["v_proj"], "target_parameters": ["mlp.experts.gate_up_proj"]}),
    ],
)
def test_an_adapter_from_peft_is_a_source_and_can_be_trained_on(config, model_of, tmp_path, variant, settings):
    base, folder = model_of(variant), tmp_path / "given"
    peft = peft_adapter(base, folder, **settings)
    found = tiny.logits(tiny.make_engine(folder), TOKENS[0].tolist())
    torch.testing.assert_close(found, peft(TOKENS).logits[0].detach(), rtol=0, atol=2e-5)
    run = drivetrain.sft(config, LORA, {"model.source": folder, "lora.targets": ["q_proj", "down_proj"]})
    assert_same_logits(with_peft(base, run.folder / "adapter"), tiny.oracle(run.model))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("settings", "edit", "message"),
    [
        ({"use_dora": True}, {}, "use_dora = True; merge it"),
        ({"target_modules": ["embed_tokens"]}, {}, "also holds .*lora_embedding_A"),
        ({}, {"init_lora_weights": "pissa"}, "init_lora_weights = 'pissa'"),
        ({}, {"peft_type": "IA3"}, "peft_type = 'IA3'"),
        ({}, {"r": 4}, "has rank 3, but adapter_config.json says 4"),
        ({}, {"lora_alpha": "many"}, "a bad rank or alpha"),
        ({}, {"base_model_name_or_path": "/moved/away"}, "base_model_name_or_path .* /moved/away does not exist"),
        ({}, {"base_model_name_or_path": None}, "names no model"),
    ],
)
def test_an_adapter_that_would_be_read_wrongly_is_refused(model, tmp_path, settings, edit, message):
    peft_adapter(model, tmp_path, **settings)
    tiny.edit_json(tmp_path / "adapter_config.json", **edit)
    with pytest.raises(InputError, match=message):
        drivetrain.generate(tmp_path, ["a"], max_new_tokens=1)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"lora.alpha": 8}, "set lora.rank too"),
        (LORA | {"lora.targets": "query"}, "names query, but this model has q_proj, k_proj"),
    ],
)
def test_settings_that_cannot_work(config, cli, flags, message):
    code, _, messages = cli("sft", config, flags)
    assert (code, message in messages, config["run.dir"].exists()) == (2, True, False), messages


def test_on_random_weights_it_exports_the_merged_model_and_no_adapter(config, cli, tmp_path):
    config |= LORA | {"model.init": "random", "run.export_dtype": "float32"}
    cli("sft", config, {"run.stop_at": 1})
    code, _, messages = cli("sft", config)
    assert (code, "no adapter is exported" in messages, (config["run.dir"] / "adapter").exists()) == (0, True, False)
    start = dict(ModelSource(ModelConfig(source=str(config["model.source"]), init="random")).tensors())
    merged = dict(ModelSource(ModelConfig(source=str(config["run.dir"] / "model"))).tensors())
    changed = {name.split(".")[-2] for name in start if not torch.equal(start[name], merged[name])}
    assert changed == {"q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"}
