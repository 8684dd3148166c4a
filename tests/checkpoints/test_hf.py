"""Loading Hugging Face folders, and exports as transformers reads them."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoTokenizer, GenerationConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

import drivetrain
from drivetrain import InputError
from drivetrain.checkpoints import export_plan
from drivetrain.checkpoints.source import ModelSource
from drivetrain.config.model import ModelConfig
from drivetrain.engine.losses import CrossEntropyLoss
from drivetrain.model.canonical import canonical
from drivetrain.model.names import EMBEDDING, HEAD
from drivetrain.model.rope import frequencies
from tests.support import tiny

TOKENS = np.random.default_rng(0).integers(0, 300, 200).tolist()


def assert_same_logits(engine, folder):
    expected = tiny.oracle(folder)(torch.tensor([TOKENS])).logits[0]
    assert (tiny.logits(engine, TOKENS) - expected).abs().max() < 1e-5


def trained(folder, **model):
    engine = tiny.make_engine(folder, model=model)
    engine.forward_backward(tiny.random_examples(3), CrossEntropyLoss())
    engine.step()
    return engine


def weights(engine):
    return canonical(engine.model.stages[0], engine.model.masters)


def edit_weights(folder, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


@pytest.fixture
def copy_of(model_of, tmp_path):
    return lambda variant: shutil.copytree(model_of(variant), tmp_path / variant)


@pytest.mark.parametrize("variant", tiny.VARIANTS)
def test_transformers_gets_the_trained_logits_from_a_sharded_export(model_of, variant, tmp_path, monkeypatch):
    monkeypatch.setattr(export_plan, "SHARD_BYTES", 60_000)
    engine = trained(model_of(variant))
    engine.export(tmp_path / "out")
    assert len(list((tmp_path / "out").glob("*.safetensors"))) > 1
    assert_same_logits(engine, tmp_path / "out")
    tiny.assert_identical(weights(tiny.make_engine(tmp_path / "out")), weights(engine))


@pytest.mark.parametrize("variant", ["llama", "mixtral", "qwen2-moe"])
@pytest.mark.parametrize("saving", [{"max_shard_size": "40KB"}, {"save_original_format": False}])
def test_other_ways_that_transformers_saves(model_of, variant, saving, tmp_path):
    tiny.oracle(model_of(variant), dtype=torch.bfloat16).save_pretrained(tmp_path, **saving)
    assert_same_logits(tiny.make_engine(tmp_path, model={"tokenizer": str(model_of(variant))}), tmp_path)


@pytest.mark.parametrize("variant", ["llama3-rope", "linear-rope", "qwen3-yarn", "qwen2"])
def test_old_config_spellings_are_read_and_written(copy_of, variant, tmp_path):
    folder = copy_of(variant)
    rope = json.loads((folder / "config.json").read_text())["rope_parameters"]
    scaling = {"type" if key == "rope_type" else key: value for key, value in rope.items() if key != "rope_theta"}
    old = {"rope_theta": 777.0, "rope_scaling": None if variant == "qwen2" else scaling, "torch_dtype": "float32"}
    tiny.edit_json(folder / "config.json", rope_parameters=..., dtype=..., layer_types=..., **old)
    engine = tiny.make_engine(folder)
    assert engine.model.spec.rope == rope | {"rope_theta": 777.0}
    assert_same_logits(engine, folder)
    engine.export(tmp_path / "out")
    tiny.edit_json(tmp_path / "out" / "config.json", rope_parameters=...)  # what an old reader sees
    assert_same_logits(engine, tmp_path / "out")


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0},
        {"rope_type": "llama3", "factor": 7.0, "low_freq_factor": 1.5, "high_freq_factor": 5.0},
        {"rope_type": "linear", "factor": 3.0},
        {"rope_type": "yarn", "factor": 4.0},
        {"rope_type": "yarn", "factor": 6.0, "truncate": False, "beta_fast": 20, "mscale": 1.0, "mscale_all_dim": 0.7},
        {"rope_type": "yarn", "factor": 3.0, "attention_factor": 1.5},
    ],
)
@pytest.mark.parametrize("theta", [1e4, 5e5])
def test_frequencies_equal_transformers_to_the_bit_so_distant_positions_do_too(rope, theta):
    rope = (
        rope
        | {"rope_theta": theta}
        | ({} if rope["rope_type"] == "linear" else {"original_max_position_embeddings": 8192})
    )
    config = AutoConfig.for_model("llama", rope_parameters=dict(rope), max_position_embeddings=131072)
    ours, theirs = frequencies(rope, 128), ROPE_INIT_FUNCTIONS[rope["rope_type"]](config)
    assert torch.equal(ours[0], theirs[0])
    assert ours[1] == pytest.approx(theirs[1], rel=1e-12)


def test_rope_overrides_reach_the_export(model_of, tmp_path):
    engine = trained(model_of("llama3-rope"), rope={"rope_type": "yarn", "factor": 4, "rope_theta": 5e4})
    engine.export(tmp_path / "out")
    config = AutoConfig.from_pretrained(tmp_path / "out")
    expected = {"rope_type": "yarn", "factor": 4, "rope_theta": 5e4, "original_max_position_embeddings": 64}
    assert (config.rope_parameters, config.max_position_embeddings) == (expected, 256)
    assert_same_logits(engine, tmp_path / "out")


@pytest.mark.parametrize(
    ("variant", "rope", "context"),
    [
        ("llama", {"rope_type": "linear", "factor": 2}, 1024),
        ("linear-rope", {"factor": 3}, 512),  # it is scaled by 3 already, from 171
        ("linear-rope", {"factor": 6}, 1026),
        ("llama3-rope", {"factor": 2}, 128),
        ("llama3-rope", {"rope_type": "linear", "factor": 16}, 1024),
    ],
)
def test_the_context_follows_from_the_unscaled_one_and_the_final_factor(model_of, variant, rope, context):
    assert ModelSource(ModelConfig(source=str(model_of(variant)), rope=rope)).spec.context_length == context


@pytest.mark.parametrize("gate", ["absent", "zero"])
def test_an_ungated_shared_expert(copy_of, tmp_path, gate):
    """The plain route is transformers with a gate that is forced fully open."""

    def ungate(tensors):
        for name in [name for name in tensors if "shared_expert_gate" in name]:
            if gate == "absent":
                del tensors[name]
            else:
                tensors[name].zero_()
                tensors[name.replace("_gate", ".down_proj")] *= 2

    folder, examples = copy_of("qwen2-moe"), tiny.random_examples(4)
    plain = tiny.oracle(folder)
    for layer in plain.model.layers:
        layer.mlp.shared_expert_gate.register_forward_hook(lambda module, inputs, out: torch.full_like(out, 100))
    (-torch.cat([tiny.plain_logprobs(plain, example.sequences[0]) for example in examples]).mean()).backward()
    expected = {name: grad for name, grad in tiny.oracle_gradients(plain).items() if "shared_expert_gate" not in name}

    edit_weights(folder, ungate)
    tiny.edit_json(folder / "config.json", shared_expert_gated=False)
    engine = tiny.make_engine(folder)
    engine.forward_backward(examples, CrossEntropyLoss())
    tiny.assert_gradients_match(tiny.gradients(engine), expected)
    (engine := trained(folder)).export(tmp_path / "out")
    assert_same_logits(engine, tmp_path / "out")
    tiny.assert_identical(weights(tiny.make_engine(tmp_path / "out")), weights(engine))


@pytest.mark.filterwarnings("ignore:Initializing zero-element")
def test_a_qwen2_moe_without_a_shared_expert(tmp_path):
    engine = trained(tiny.make_model(tmp_path / "in", "qwen2-moe", shared_expert_intermediate_size=0))
    engine.export(tmp_path / "out")
    assert_same_logits(engine, tmp_path / "out")


@pytest.mark.parametrize(("variant", "count"), [("llama", 2), ("mistral", 2), ("llama", 200), ("mistral", 200)])
def test_added_tokens_take_spare_rows_and_then_grow_the_matrices(model_of, tmp_path, variant, count):
    tokens, known = [f"<new{index}>" for index in range(count)], len(tiny.make_tokenizer())
    engine = tiny.make_engine(model_of(variant), model={"add_tokens": [*tokens, "<|im_end|>"]})
    before, after = tiny.stored_weights(model_of(variant)), weights(engine)
    for name in {EMBEDDING, HEAD} & before.keys():
        assert len(after[name]) == max(tiny.VOCAB, len(engine.source.tokenizer))
        assert torch.equal(after[name][:known], before[name][:known])
        torch.testing.assert_close(after[name][known : known + count], before[name][:known].mean(0).expand(count, -1))
    engine.export(tmp_path / "out")
    assert AutoTokenizer.from_pretrained(tmp_path / "out").encode("".join(tokens)) == list(range(known, known + count))
    assert_same_logits(engine, tmp_path / "out")


def test_a_base_model_is_given_a_template_and_learns_to_stop(config, tmp_path):
    base = tiny.make_model(tmp_path / "base", "mistral", tokenizer=tiny.make_tokenizer(None, ()), eos_token_id=0)
    tiny.edit_json(base / "generation_config.json", do_sample=True, temperature=0.6)
    rows = [{"messages": [{"role": "user", "content": w}, {"role": "assistant", "content": "yes"}]} for w in tiny.WORDS]
    config |= {"model.source": base, "data.train": tiny.write_jsonl(tmp_path / "chats.jsonl", rows), "train.steps": 30}
    with pytest.raises(InputError, match=r"chats\.jsonl:1: .* no chat template"):
        drivetrain.sft(config)
    result = drivetrain.sft(config, {"model.chat_template": "chatml", "run.export_dtype": "bfloat16"})

    tokenizer, generation = AutoTokenizer.from_pretrained(result.model), GenerationConfig.from_pretrained(result.model)
    assert (generation.eos_token_id, generation.temperature) == ([0, tokenizer.encode("<|im_end|>")[0]], 0.6)
    plain = tiny.oracle(result.model, dtype="auto")
    prompt = tokenizer.apply_chat_template(rows[0]["messages"][:1], add_generation_prompt=True, return_tensors="pt")
    reply = plain.generate(**prompt, do_sample=False, max_new_tokens=9)[0, prompt["input_ids"].shape[1] :]
    assert (tokenizer.decode(reply), plain.dtype) == ("yes<|im_end|>", torch.bfloat16)
    assert drivetrain.generate(result.folder, ["the"], temperature=0)[0][0].text == "yes"


def test_a_template_comes_from_text_a_file_or_a_model(model, tmp_path):
    base = tiny.make_model(tmp_path / "base", tokenizer=tiny.make_tokenizer(None))
    (tmp_path / "chat.jinja").write_text("\ufeff" + tiny.TEMPLATE, "utf-8", newline="\r\n")
    for given in (tiny.TEMPLATE, tmp_path / "chat.jinja", model):
        assert (
            ModelSource(ModelConfig(source=str(base), chat_template=str(given))).tokenizer.chat_template
            == tiny.TEMPLATE
        )


def test_a_borrowed_template_brings_its_tokens(model, tmp_path):
    base = tiny.make_model(tmp_path / "base", tokenizer=tiny.make_tokenizer(None, ()), eos_token_id=0)
    source = ModelSource(ModelConfig(source=str(base), chat_template=str(model)))
    assert source.tokenizer.convert_ids_to_tokens(source.stop_tokens) == ["<|endoftext|>", "<|im_end|>"]


def test_another_vocabulary_brings_its_own_special_ids(model, tmp_path):
    tiny.make_tokenizer(None, (), sentencepiece=True).save_pretrained(tmp_path)
    source = ModelSource(ModelConfig(source=str(model), init="random", tokenizer=str(tmp_path)))
    assert (source.stop_tokens, source.spec.padding_id, source.config["bos_token_id"]) == ([0], None, 1)


def test_random_weights_follow_the_seed_and_need_no_weight_files(copy_of):
    folder = copy_of("qwen2-moe")
    (folder / "model.safetensors").unlink()
    first, again = (weights(tiny.make_engine(folder, model={"init": "random"})) for _ in range(2))
    tiny.assert_identical(first, again)
    assert first[EMBEDDING].std().item() == pytest.approx(0.1, rel=0.05)
    assert not torch.equal(first[EMBEDDING], first[HEAD])
    other = ModelSource(ModelConfig(source=str(folder), init="random"), seed=1).reader()(HEAD, first[HEAD].shape)
    assert not torch.equal(other, first[HEAD])


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model_type": "gemma2", "architectures": None}, "gemma2"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "dynamic"),
        ({"model_type": "mistral", "architectures": None, "layer_types": ["full_attention"] * 3}, "layer_types"),
    ],
)
def test_what_our_decoder_lacks_is_named_and_left_to_transformers(copy_of, changes, named):
    tiny.edit_json((folder := copy_of("llama")) / "config.json", **changes)
    with pytest.raises(InputError, match=named):
        ModelSource(ModelConfig(source=str(folder), implementation="native"))
    assert named in ModelSource(ModelConfig(source=str(folder))).spec.transformers.reason


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"architectures": ["LlamaForSequenceClassification"]}, "is a sequence classifier, which predicts no text"),
        ({"architectures": ["LlamaForTokenClassification"]}, "Classification, but only LlamaForCausalLM is trained"),
        ({"auto_map": {"AutoModelForCausalLM": "mine.Model"}}, r"its own code \(auto_map\) is never run"),
        ({"quantization_config": {"bits": 4}}, "its weights are quantised"),
    ],
)
def test_what_neither_backbone_runs_is_refused_by_name(copy_of, changes, message):
    tiny.edit_json((folder := copy_of("llama")) / "config.json", **changes)
    with pytest.raises(InputError, match=message):
        ModelSource(ModelConfig(source=str(folder)))


@pytest.mark.parametrize(
    ("rope", "message"),
    [({"factor": 2}, "has no effect on default rope"), ({"rope_type": "yarn"}, "needs model.rope.factor")],
)
def test_incomplete_rope_overrides_are_refused(model, rope, message):
    with pytest.raises(InputError, match=message):
        ModelSource(ModelConfig(source=str(model), rope=rope))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.pop("model.norm.weight"), "the weights lack model.norm.weight"),
        (
            lambda t: t.update({"model.layers.9.mlp.up_proj.weight": torch.ones(2)}),
            "layers.9.mlp.up_proj.weight, which",
        ),
        (
            lambda t: t.update({"model.norm.weight": torch.ones(5)}),
            r"has the shape \[5\], but config.json implies \[32\]",
        ),
        (lambda t: t.update({"model.norm.weight": torch.ones(32, dtype=torch.int8)}), "quantised"),
    ],
)
def test_every_tensor_is_accounted_for(copy_of, change, message):
    edit_weights(folder := copy_of("llama"), change)
    with pytest.raises(InputError, match=message):
        tiny.make_engine(folder)


def test_harmless_spare_tensors_are_passed_over(copy_of):
    spare = {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(4)}
    plain = weights(tiny.make_engine(folder := copy_of("llama")))
    edit_weights(folder, lambda tensors: tensors.update(spare | {HEAD: tensors[EMBEDDING].clone()}))
    tiny.assert_identical(weights(tiny.make_engine(folder)), plain)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: (f / "model.safetensors").write_bytes((f / "model.safetensors").read_bytes()[:-9]), "cut short"),
        (lambda f: (f / "model.safetensors").rename(f / "pytorch_model.bin"), "pickled weights"),
        (lambda f: (f / "tokenizer.json").unlink(), "has no tokenizer files"),
        (lambda f: (f / "tokenizer.json").write_text("{"), "cannot load the tokenizer"),
        (lambda f: (f / "config.json").write_text("{"), "not valid JSON"),
        (lambda f: (f / "config.json").unlink(), "config.json"),
        (lambda f: tiny.edit_json(f / "config.json", hidden_size="wide"), "hidden_size"),
    ],
)
def test_damaged_folders_get_one_message(copy_of, damage, message):
    damage(folder := copy_of("llama"))
    with pytest.raises(InputError, match=message):
        tiny.make_engine(folder)
