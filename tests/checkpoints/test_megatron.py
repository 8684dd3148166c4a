"""Reading Megatron's checkpoints, against its own logits and against the models that they were made from."""

import argparse
import os
import pickle
import random
import shutil
from pathlib import Path

import pytest
import torch
import yaml
from safetensors.torch import load_file

import drivetrain
from drivetrain.checkpoints.megatron import pickles
from drivetrain.checkpoints.megatron.arguments import read_arguments
from tests.support import megatron, tiny
from tests.support.marks import slow
from tests.support.megatron import Layout

REAL = {
    "llama_tp2_pp2": "llama", "qwen2_tied_pp2": "qwen2", "qwen3_tp2": "qwen3", "mixtral_ep2": "mixtral",
    "qwen2moe_shared_ep2": "qwen2_moe", "qwen3moe_mixed_pp2": "qwen3_moe", "llama_legacy_tp2": "llama",
    "llama_v015_tp2": "llama", "llama_v012_tp2": "llama", "gpt_tp2": "gpt2", "deepseek_v3_ep2": "deepseek_v3",
    "llama_optim_full_tp2": "llama", "llama_optim_plain_pp2": "llama",
}  # fmt: skip
IDS = torch.randint(300, (2, 24), generator=torch.Generator().manual_seed(0))
LAYER = "decoder.layers.1."


@torch.no_grad()
def assert_megatrons_logits(folder, fixture):
    expected = load_file(fixture / "expected.safetensors")
    torch.testing.assert_close(tiny.oracle(folder)(expected["input_ids"]).logits, expected["logits"], rtol=0, atol=1e-5)


@torch.no_grad()
def assert_same_model(converted, original):
    found, expected = (tiny.oracle(folder)(IDS).logits for folder in (converted, original))
    assert found.shape[-1] == len(tiny.make_tokenizer())
    torch.testing.assert_close(found, expected[..., : found.shape[-1]], rtol=0, atol=1e-5)


@pytest.mark.parametrize("name", REAL)
def test_real_checkpoints_give_megatrons_logits(name, real, tmp_path):
    folder = drivetrain.convert(real / name / "ckpt", tmp_path / "model")
    assert tiny.oracle(folder).config.model_type == REAL[name]
    assert_megatrons_logits(folder, real / name)


@pytest.mark.parametrize("flat", [False, True])
@pytest.mark.parametrize("name", ["qwen2_tied_pp2", "qwen3_tp2", "qwen2moe_shared_ep2"])
def test_run_config_stands_in_for_the_arguments(name, flat, real, tmp_path):
    """Megatron-Bridge saves no arguments, and has the transformer's fields among the model's."""
    folder = shutil.copytree(real / name / "ckpt/iter_0000010", tmp_path / "saved", copy_function=shutil.copyfile)
    index = (folder / ".metadata").read_bytes()
    (folder / ".metadata").write_bytes(index.replace(b"common_state/", b"rerun_state_/"))
    config = yaml.load((folder / "run_config.yaml").read_text(), yaml.CSafeLoader)
    config["model"] |= config["model"].pop("transformer") if flat else {}
    (folder / "run_config.yaml").write_text(yaml.dump(config, Dumper=yaml.CSafeDumper))
    assert_megatrons_logits(drivetrain.convert(folder, tmp_path / "model"), real / name)


SHARDED = sorted(set(tiny.LLAMA_LIKE) - {"llama3-rope"})


@pytest.mark.parametrize(
    ("seed", "variant"), [*enumerate(SHARDED), *(slow(*again) for again in enumerate(SHARDED, len(SHARDED)))]
)
def test_any_layout_of_any_family_gives_the_model_back(seed, variant, model_of, tmp_path):
    rng, model = random.Random(seed), model_of(variant)
    args = megatron.arguments(model, rotary_interleaved=rng.random() < 0.5, apply_layernorm_1p=rng.random() < 0.5)
    tensors, pp = megatron.fused(model, args), rng.choice([1, 2, 2])
    stages = pp * rng.choice([1, pp])
    owners = [rng.randrange(stages) for _ in range(args["num_layers"])]
    layout = Layout(
        legacy=seed % 2 == 0,
        tp=1 if "unaligned" in variant else rng.choice([1, 2, 2]),
        stages=tuple(map(owners.count, range(stages))),
        pp=pp,
        ep=rng.choice([ep for ep in (1, 2, 3) if (args["num_experts"] or 1) % ep == 0]),
        stacked=variant not in ("qwen2-moe-mixed", "qwen3-moe") and rng.random() < 0.8,
        engine=rng.random() < 0.5,
    )
    megatron.save(tmp_path / "saved", tensors, args, layout)
    assert_same_model(drivetrain.convert(tmp_path / "saved", tmp_path / "model"), model)


@pytest.mark.parametrize("name", ["mlp.shared_experts", "mlp.shared_mlp", "shared_mlp"])
def test_an_ungated_shared_expert(name, tmp_path):
    args = megatron.arguments(
        model := tiny.ungated_moe(tmp_path / "original"), moe_shared_expert_intermediate_size=None
    )
    tensors = {
        key.replace("mlp.shared_experts", name): value / 2 if "shared_experts.linear_fc2" in key else value
        for key, value in megatron.fused(model, args).items()
        if "gate_weight" not in key
    }
    megatron.save(tmp_path / "saved", tensors, args, Layout(tp=2))
    assert_same_model(drivetrain.convert(tmp_path / "saved", tmp_path / "model"), model)


def test_what_a_family_insists_on_is_made_up_exactly(tmp_path):
    for variant, changes, dropped in (
        ("qwen2-moe", {"shared_expert_intermediate_size": 0}, "shared_experts"),
        ("qwen3", {"attention_bias": True}, "linear_proj.bias"),
        ("qwen2", {}, "linear_qkv.bias"),
    ):
        model = tiny.make_model(tmp_path / variant, variant, **changes)
        oracle = tiny.oracle(model)
        zeroed = ".bias" if variant == "qwen2" else "o_proj.bias"
        for bias in (value for name, value in oracle.named_parameters() if name.endswith(zeroed)):
            bias.data.zero_()
        oracle.save_pretrained(model)
        args = megatron.arguments(model, add_qkv_bias=variant != "qwen2")
        tensors = {name: value for name, value in megatron.fused(model, args).items() if dropped not in name}
        megatron.save(saved := tmp_path / f"{variant}-saved", tensors, args)
        assert_same_model(drivetrain.convert(saved, tmp_path / f"{variant}-model"), model)


def test_the_old_grouped_experts(model_of, tmp_path):
    args = megatron.arguments(model := model_of("mixtral"))
    megatron.save(tmp_path / "saved", megatron.fused(model, args), args, Layout(legacy=True, tp=2, ep=2))
    for path in tmp_path.glob("saved/*/*/*.pt"):
        state = torch.load(path, weights_only=False)
        for layer, number in ((layer, number) for layer in range(3) for number in (1, 2)):
            prefix = f"decoder.layers.{layer}.mlp.experts."
            flat = torch.stack([state["model"].pop(f"{prefix}linear_fc{number}.weight{e}").T for e in (0, 1)])
            state["model"][f"{prefix}weight{number}"] = flat.view(32, -1) if number == 1 else flat.view(-1, 32)
        torch.save(state, path)
    assert_same_model(drivetrain.convert(tmp_path / "saved", tmp_path / "model"), model)


def test_legacy_experts_that_tensor_ranks_do_not_split(model_of, tmp_path):
    model, rank = model_of("qwen2-moe"), "iter_0000010/mp_rank_{:02}_{:03}/model_optim_rng.pt".format
    saved = megatron.checkpoint(tmp_path / "saved", model, Layout(True, tp=2, ep=4), expert_tensor_parallel_size=1)
    unsplit = megatron.checkpoint(tmp_path / "unsplit", model, Layout(True, ep=4))
    with pytest.raises(drivetrain.InputError, match="mp_rank_00_001, which is no rank"):
        drivetrain.convert(saved, tmp_path / "model")
    for expert in range(4):
        state, other = (
            torch.load(p, weights_only=False) for p in (saved / rank(expert % 2, expert), unsplit / rank(0, expert))
        )
        state["model"] |= {name: value for name, value in other["model"].items() if ".experts." in name}
        torch.save(state, saved / rank(expert % 2, expert))
        shutil.rmtree((saved / rank(1 - expert % 2, expert)).parent)
    assert_same_model(drivetrain.convert(saved, tmp_path / "model"), model)


def test_yarn_without_its_options_in_a_run_config(real, tmp_path):
    config = yaml.load((real / "qwen3_tp2/ckpt/iter_0000010/run_config.yaml").read_text(), yaml.CSafeLoader)
    config["model"] |= {"yarn_correction_range_round_to_int": None, "yarn_mscale": 0.7, "yarn_mscale_all_dim": None}
    (tmp_path / "run_config.yaml").write_text(yaml.dump(config, Dumper=yaml.CSafeDumper))
    args = read_arguments({}, tmp_path)
    assert (args.yarn_correction_range_round_to_int, args.mscale, args.mscale_all_dim) == (False, 1, 0)


def test_the_rope_factor_is_the_one_that_megatron_used(model, tmp_path, cli):
    saved = megatron.checkpoint(tmp_path / "saved", model, use_rope_scaling=True, rope_scaling_factor=32.0)
    expected = {"rope_type": "llama3", "rope_theta": 1e4, "low_freq_factor": 1, "high_freq_factor": 4}
    for name, flags, factor in (("old", {}, 8), ("own", {"model.rope.factor": 32}, 32), ("new", {}, 32)):
        if name == "new":
            (saved / "iter_0000010/run_config.yaml").touch()
        code, _, messages = cli("convert", saved, tmp_path / name, flags)
        assert code == 0 and ("always used 8" in messages) == (name == "old")
        rope = tiny.oracle(tmp_path / name).config.rope_parameters
        assert rope == expected | {"factor": factor, "original_max_position_embeddings": 8192}


def test_nothing_is_rounded_unless_asked_for(model, tmp_path):
    args = megatron.arguments(model, apply_layernorm_1p=True)
    tensors = {name: value.bfloat16() for name, value in megatron.fused(model, args).items()}
    saved = megatron.save(tmp_path / "saved", tensors, args)
    kept, wide, narrow = (
        load_file(drivetrain.convert(saved, tmp_path / str(dtype), dtype=dtype) / "model.safetensors")
        for dtype in (None, "float32", "bfloat16")
    )
    assert torch.equal(kept["model.norm.weight"], tensors["decoder.final_layernorm.weight"].float() + 1)
    assert {value.dtype for name, value in kept.items() if "norm" not in name} == {torch.bfloat16}
    torch.testing.assert_close(wide, {name: value.float() for name, value in kept.items()}, rtol=0, atol=0)
    torch.testing.assert_close(narrow, {name: value.bfloat16() for name, value in kept.items()}, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("variant", "changes", "message"),
    [
        ("llama", {"rotary_percent": 0.5}, "rotary_percent = 0.5"),
        ("llama", {"swiglu": False, "normalization": "LayerNorm"}, "normalization = LayerNorm, an MLP other than"),
        ("llama", {"position_embedding_type": "learned_absolute"}, "position_embedding_type = learned_absolute"),
        ("llama", {"no_rope_freq": [0, 0, 1], "qk_layernorm": True}, "no_rope_freq"),
        ("llama", {"softmax_scale": 1.0}, "softmax_scale = 1.0"),
        ("qwen3-moe", {"window_size": (4, 0), "window_attn_skip_freq": 2}, "a sliding window on only some layers"),
        ("llama", {"add_qkv_bias": True}, "lacks decoder.layers.0.self_attention.linear_qkv.bias"),
        ("llama", {"untie_embeddings_and_output_weights": True}, "lacks output_layer.weight"),
        ("llama", {"group_query_attention": False}, "has the shape [64, 32], but its arguments imply [96, 32]"),
        ("llama", {"hidden_size": "wide"}, "its recorded hidden_size is 'wide'"),
        ("qwen2", {"untie_embeddings_and_output_weights": False}, "but the two differ"),
        ("mixtral", {"moe_router_score_function": "sqrtsoftplus"}, "moe_router_score_function = sqrtsoftplus"),
        ("mixtral", {"moe_router_topk_scaling_factor": 2.5}, "moe_router_topk_scaling_factor = 2.5"),
        ("qwen3-moe", {"moe_shared_expert_intermediate_size": 8}, "a shared expert together with QK norms"),
    ],
)
def test_an_architecture_that_cannot_be_kept_is_named(variant, changes, message, model_of, tmp_path, cli):
    saved = megatron.checkpoint(tmp_path / "saved", model_of(variant), Layout(stacked=False), **changes)
    code, _, messages = cli("convert", saved, tmp_path / "model")
    assert code == 2 and message in messages.splitlines()[-1]
    assert list(tmp_path.iterdir()) == [saved]


def test_every_tensor_is_accounted_for(model, tmp_path, cli):
    tensors = megatron.fused(model, args := megatron.arguments(model, moe_router_score_function="sigmoid"))
    matrix = f"{LAYER}mlp.linear_fc2.weight"
    cases = {
        "left out": tensors | {"mtp.layers.0.eh_proj.weight": torch.ones(2, 2)},
        f"{LAYER}post_norm.weight, which has no place": tensors | {f"{LAYER}post_norm.weight": torch.ones(32)},
        f"lacks {matrix}": {name: value for name, value in tensors.items() if name != matrix},
        "only bf16, fp16 and fp32": tensors | {matrix: tensors[matrix].to(torch.int8)},
    }
    for number, ((message, held), legacy) in enumerate((case, legacy) for case in cases.items() for legacy in (0, 1)):
        saved = megatron.save(tmp_path / f"saved{number}", held, args, Layout(legacy, stacked=False))
        code, _, messages = cli("convert", saved, tmp_path / f"model{number}")
        assert message in messages and (code == 0) == (message == "left out") == (tmp_path / f"model{number}").exists()


@pytest.mark.parametrize("legacy", [False, True])
def test_a_missing_short_or_damaged_file_is_named(legacy, model, tmp_path, cli):
    saved = megatron.checkpoint(tmp_path / "saved", model, Layout(legacy, tp=2))
    row = load_file(model / "model.safetensors")["model.embed_tokens.weight"][3].numpy().tobytes()
    for path in [path for path in saved.glob("*/**/*") if path.is_file()]:
        content = path.read_bytes()
        flipped = content if path.name == "__1_0.distcp" else content.replace(row, row[::-1])  # not that rank's row
        for damaged in {None, b"", content[: len(content) // 2], flipped} - {content}:
            path.unlink() if damaged is None else path.write_bytes(damaged)
            code, _, messages = cli("convert", saved, tmp_path / "model")
            if "optimizer" in path.name:
                assert code == 0
                shutil.rmtree(tmp_path / "model")
            else:
                assert code == 2 and path.name in messages.splitlines()[-1], messages
            assert list(tmp_path.iterdir()) == [saved]
            path.write_bytes(content)


def test_a_piece_that_the_index_lacks_is_noticed(model, tmp_path):
    path = megatron.checkpoint(tmp_path / "saved", model, Layout(tp=2)) / "iter_0000010/.metadata"
    index = pickle.loads(path.read_bytes())
    index.state_dict_metadata["decoder.layers.mlp.linear_fc1.weight"].chunks.pop()
    path.write_bytes(pickle.dumps(index))
    with pytest.raises(
        drivetrain.InputError, match=r"pieces of decoder.layers.\d.mlp.linear_fc1.weight do not make up"
    ):
        drivetrain.convert(tmp_path / "saved", tmp_path / "model")


def test_scrambled_pickles_give_one_message_or_the_same_tensors(model, tmp_path):
    folder, rng = (
        megatron.checkpoint(tmp_path / "saved", model, tokenizer_model=None) / "iter_0000010",
        random.Random(0),
    )
    content, refused = (folder / ".metadata").read_bytes(), 0
    expected = load_file(drivetrain.convert(folder, tmp_path / "whole") / "model.safetensors")
    for number in range(40):
        at = rng.randrange(len(content))
        (folder / ".metadata").write_bytes(content[:at] + bytes([rng.randrange(256)]) + content[at + 1 :])
        try:
            found = load_file(drivetrain.convert(folder, tmp_path / str(number)) / "model.safetensors")
        except drivetrain.InputError:
            refused += 1
        else:
            tiny.assert_identical(found, expected)
    assert refused > 20


class Calls:
    def __init__(self, function, *arguments):
        self.reduced = function, arguments

    def __reduce__(self):
        return self.reduced


class Table(dict):
    pass


@pytest.mark.parametrize("legacy", [False, True])
def test_no_code_of_a_pickle_runs(legacy, model, tmp_path):
    mark = tmp_path / "mark"
    calls = [Calls(open, str(mark), "w"), Calls(os.mkdir, str(mark)), Calls(exec, f"open({str(mark)!r}, 'w')")]
    calls.append(Calls(torch.storage._load_from_bytes, pickle.dumps(calls[0])))
    unknown = {"calls": calls, "table": Table(a=1), "set": {1, 2}, "nested": argparse.Namespace(a=Path("b"))}
    saved = megatron.checkpoint(tmp_path / "saved", model, Layout(legacy), **unknown)
    for path in saved.glob("*/.metadata"):
        index = pickle.loads(path.read_bytes())
        index.planner_data = unknown
        path.write_bytes(pickle.dumps(index))
    assert_same_model(drivetrain.convert(saved, tmp_path / "model"), model)
    for path in saved.glob("*/__0_0.distcp"):
        torch.save(calls[0], path)
        assert isinstance(pickles.read_archive(path), pickles.Stub)
    assert not mark.exists()


def test_the_iteration_is_the_recorded_or_the_chosen_one(model_of, tmp_path, cli):
    root, models = tmp_path / "saved", {number: model_of("llama", number) for number in (0, 1)}
    for number in (1, 0):
        args = megatron.arguments(models[number])
        megatron.save(root, megatron.fused(models[number], args), args, iteration=number)
    (root / "latest_checkpointed_iteration.txt").write_bytes(b"\xef\xbb\xbf0\r\n")
    assert_same_model(drivetrain.convert(root, tmp_path / "a"), models[0])
    assert_same_model(drivetrain.convert(root, tmp_path / "b", iteration=1), models[1])
    assert "no iteration 7; it has 0, 1" in cli("convert", root, tmp_path / "c", "--iteration", 7)[2]
    (root / "iter_0000001").rename(root / "release")
    (root / "latest_checkpointed_iteration.txt").write_text("release")
    assert_same_model(drivetrain.convert(root, tmp_path / "c"), models[1])
