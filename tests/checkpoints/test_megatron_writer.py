"""`convert --to megatron`, against our reader, torch's, and Megatron itself where that is installed."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file

import drivetrain
from drivetrain.checkpoints.megatron.checkpoint import MegatronCheckpoint
from drivetrain.checkpoints.megatron.sharded_tensor import standard_name
from drivetrain.errors import InputError
from tests.support import tiny

IDS = torch.randint(300, (2, 24), generator=torch.Generator().manual_seed(0))
_GROUPS = {"num_experts_per_tok": 4}  # Megatron ranks a group by top_k / top_groups scores, and transformers by two
_LLAMA3 = tiny.VARIANTS["llama3-rope"]["rope_parameters"] | {"original_max_position_embeddings": 8192}
CHANGES = {
    "deepseek": _GROUPS,
    "glm": _GROUPS,
    "llama3-rope": {"rope_parameters": _LLAMA3, "max_position_embeddings": 9000},
}
WRITTEN = [variant for variant in tiny.VARIANTS if variant != "deepseek-plain-queries"]


def written(variant, tmp_path, **changes):
    model = tiny.make_model(tmp_path / "model", variant, **CHANGES.get(variant, {}) | changes)
    return model, drivetrain.convert(model, tmp_path / "megatron", to="megatron")


@pytest.mark.parametrize("variant", WRITTEN)
@torch.no_grad()
def test_it_is_read_back_unaided_as_the_same_model(variant, tmp_path):
    model, checkpoint = written(variant, tmp_path)
    back = drivetrain.convert(checkpoint, tmp_path / "back")
    torch.testing.assert_close(tiny.oracle(back)(IDS).logits, tiny.oracle(model)(IDS).logits, atol=1e-5, rtol=0)
    for file, key in (
        ("config.json", "eos_token_id"),
        ("generation_config.json", "eos_token_id"),
        ("tokenizer.json", "model"),
    ):
        assert json.loads((back / file).read_text())[key] == json.loads((model / file).read_text())[key]


@pytest.mark.parametrize(
    "name", ["gpt_tp2", "deepseek_v3_ep2", "mixtral_ep2", "qwen2moe_shared_ep2", "qwen3moe_mixed_pp2"]
)
@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_megatrons_own_checkpoint_comes_back_tensor_for_tensor(real, name, tmp_path):
    """torch's own reader takes it too."""
    ours = drivetrain.convert(
        drivetrain.convert(real / name / "ckpt", tmp_path / "hf"), tmp_path / "ours", to="megatron"
    )
    entries = dcp.FileSystemReader(ours / "release").read_metadata().state_dict_metadata
    found = {
        key: torch.empty(each.size, dtype=each.properties.dtype) for key, each in entries.items() if "extra" not in key
    }
    dcp.load(found, checkpoint_id=ours / "release", no_dist=True)
    theirs = MegatronCheckpoint(real / name / "ckpt/iter_0000010")
    expected = {
        key: each for key, each in theirs.reader._entries.items() if key.startswith(("embedding", "decoder", "output"))
    }
    assert {key for key in expected if "extra" in key} <= entries.keys()
    assert {standard_name(key): x.shape for key, x in found.items()} == {
        standard_name(key): each["size"] for key, each in expected.items() if "extra" not in key
    }
    again = MegatronCheckpoint(ours / "release").tensors
    tiny.assert_identical(*({key: x.read() for key, x in each.items()} for each in (again, theirs.tensors)))


@pytest.mark.slow
@pytest.mark.parametrize("variant", [variant for variant in WRITTEN if not variant.startswith("qwen3.5")])
@torch.no_grad()
def test_real_megatron_loads_it_and_gives_our_logits(variant, tmp_path):
    tool = Path(os.environ.get("DRIVETRAIN_TEST_DATA", "."), "tools", "megatron-logits")
    if not (tool.exists() and (package := os.environ.get("DRIVETRAIN_TEST_MEGATRON"))):
        pytest.skip(
            "it needs tools/megatron-logits in DRIVETRAIN_TEST_DATA, and megatron-core in DRIVETRAIN_TEST_MEGATRON"
        )
    # The tool leaves the flags that start with --yarn at their defaults.
    yarn = {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 4096}}
    model, checkpoint = written(variant, tmp_path, **yarn if variant in ("gpt-oss", "qwen3-yarn") else {})
    engine = tiny.make_engine(model, frozen=True)
    logits = torch.stack([tiny.logits(engine, row.tolist()) for row in IDS])
    save_file({"input_ids": IDS, "logits": logits}, tmp_path / "ours.safetensors")
    flags = shlex.split((checkpoint / "flags.txt").read_text().replace("\\\n", ""))
    for given in [flags, []][: 1 + (variant in tiny.FAMILIES)]:  # without flags, it takes the recorded arguments
        command = [
            sys.executable,
            tool,
            checkpoint,
            tmp_path / "ours.safetensors",
            tmp_path / "theirs.safetensors",
            *given,
        ]
        done = subprocess.run(command, env=os.environ | {"PYTHONPATH": package}, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr[-1500:]
        torch.testing.assert_close(load_file(tmp_path / "theirs.safetensors")["logits"], logits, atol=1e-5, rtol=0)


def test_the_command_prints_the_flags_and_takes_a_lora_run(config, cli, tmp_path):
    run = drivetrain.sft(config | {"lora.rank": 2})
    code, text, _ = cli("convert", run.folder, tmp_path / "it's here", {"to": "megatron", "dtype": "bfloat16"})
    flags = shlex.split(text.replace("\\\n", ""))
    assert code == 0 and {"--swiglu", "--disable-bias-linear", "--finetune"} <= set(flags)
    assert flags[flags.index("--load") + 1] == str(tmp_path / "it's here")
    expected = {name: tensor.bfloat16() for name, tensor in tiny.stored_weights(run.model).items()}
    tiny.assert_identical(tiny.stored_weights(drivetrain.convert(tmp_path / "it's here", tmp_path / "back")), expected)


@pytest.mark.parametrize(
    ("variant", "changes", "message"),
    [
        ("llama3-rope", {}, "cannot express this rope"),
        ("deepseek", {}, "by their best 1, not two"),
        ("glm", _GROUPS | {"norm_topk_prob": False}, "cannot express renormalize = False in layer 1"),
        ("gpt-oss", {"swiglu_alpha": 1.0}, "cannot express clamp"),
        ("qwen3", {"attention_bias": True}, "add_bias_linear together with"),
        ("llama", {"hidden_act": "gelu"}, "only our decoder's families"),
    ],
)
def test_what_megatron_would_compute_otherwise_is_refused(tmp_path, variant, changes, message):
    with pytest.raises(InputError, match=message):
        drivetrain.convert(tiny.make_model(tmp_path / "model", variant, **changes), tmp_path / "out", to="megatron")
    assert not (tmp_path / "out").exists()
