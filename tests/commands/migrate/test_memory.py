"""Quantisation, narrow optimizer state and offloaded activations are carried, and what differs is reported."""

import tomllib

import pytest
from transformers.training_args import OptimizerNames
from trl import ModelConfig, SFTConfig

import drivetrain
from tests.commands.migrate.reports import TRL, loaded, named, saved
from tests.support.scripts import LLAMA

SFT = f"trl sft {TRL}"
QLORA = f"{SFT} --use_peft --load_in_4bit"
FACTORY = "llamafactory-cli train --stage sft --model_name_or_path m --dataset d"
MEGATRON = f"python pretrain_gpt.py {LLAMA} --mock-data --tokenizer-type NullTokenizer --vocab-size 100"
MEGATRON += " --micro-batch-size 2 --train-iters 3"
AWARE = f"{MEGATRON} --use-precision-aware-optimizer"
KEYS = ("model.quantize", "optim.state", "optim.master_weights", "train.offload_activations")
NF4, INT8, STATE8 = {"model.quantize": "nf4"}, {"model.quantize": "int8"}, {"optim.state": "int8"}
BF16, OFFLOAD = {"optim.state": "bf16"}, {"train.offload_activations": True}
NO_MASTERS = {"optim.master_weights": False}


@pytest.fixture(autouse=True)
def _in_a_folder_with_a_dataset(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    saved("data/dataset_info.json", {"d": {"file_name": "d.json"}})


@pytest.mark.parametrize(
    ("command", "expected", "unsupported"),
    [
        (SFT, {}, ""),
        (f"{QLORA} --bnb_4bit_quant_type nf4 --bnb_4bit_quant_storage bfloat16", NF4, ""),
        (f"{QLORA} --bnb_4bit_quant_type fp4", NF4, "--bnb_4bit_quant_type"),
        (f"{QLORA} --use_bnb_nested_quant", NF4, "--use_bnb_nested_quant"),
        (f"{QLORA} --use_bnb_nested_quant false", NF4, ""),
        (f"{SFT} --use_peft --load_in_8bit --bnb_4bit_quant_type fp4", INT8, "--load_in_8bit"),
        (f"{SFT} --load_in_4bit", {}, "--load_in_4bit"),
        (f"{SFT} --use_peft --load_in_4bit false --use_bnb_nested_quant", {}, ""),
        *((f"{SFT} --optim {name}", STATE8, "") for name in ("adamw_8bit", "adamw_bnb_8bit", "paged_adamw_8bit")),
        (f"{SFT} --optim adamw_torch_8bit", STATE8, ""),
        (f"{SFT} --optim adamw_torch_4bit", STATE8, "--optim"),
        (f"{SFT} --optim paged_adamw_32bit", {}, ""),
        (f"{SFT} --optim lion_8bit", {}, "--optim"),
        (f"{SFT} --activation_offloading --gradient_checkpointing false", OFFLOAD, ""),
        (f"{FACTORY} --quantization_bit 4", NF4, "--double_quantization"),
        (f"{FACTORY} --quantization_bit 4 --quantization_method bnb --double_quantization false", NF4, ""),
        (f"{FACTORY} --quantization_bit 8", INT8, "--quantization_bit"),
        (
            f"{FACTORY} --quantization_bit 3 --quantization_method hqq",
            NF4,
            "--quantization_bit --quantization_method",
        ),
        (f"{FACTORY} --quantization_method hqq --quantization_type fp4", {}, ""),
        (f"{FACTORY} --pure_bf16", BF16 | NO_MASTERS, "--pure_bf16"),
        (f"{FACTORY} --pure_bf16 --optim adamw_8bit", STATE8 | NO_MASTERS, "--pure_bf16"),
        (f"{FACTORY} --pure_bf16 --optim adamw_8bit --use_muon", {}, "--pure_bf16"),
        (f"{FACTORY} --use_unsloth_gc", OFFLOAD, ""),
        (f"{FACTORY} --use_unsloth_gc --disable_gradient_checkpointing", {}, ""),
        (f"{AWARE} --exp-avg-dtype bf16 --exp-avg-sq-dtype bf16 --main-params-dtype fp32", BF16, ""),
        (f"{AWARE} --exp-avg-dtype fp8 --exp-avg-sq-dtype bf16", BF16, "--exp-avg-dtype"),
        (f"{AWARE} --exp-avg-dtype fp8 --exp-avg-sq-dtype fp8", STATE8, "--exp-avg-dtype --exp-avg-sq-dtype"),
        (f"{AWARE} --exp-avg-dtype bf16", {"optim.state": "fp32"}, "--exp-avg-dtype"),
        (f"{AWARE} --main-params-dtype fp16", {"optim.state": "fp32"} | NO_MASTERS, "--main-params-dtype"),
        (f"{MEGATRON} --exp-avg-dtype bf16 --exp-avg-sq-dtype bf16", {}, ""),
    ],
)
def test_the_keys_and_what_differs(command, expected, unsupported):
    result = drivetrain.migrate(command=command, devices=1)
    tables = tomllib.loads(result.toml)
    found = {f"{section}.{key}": value for section, table in tables.items() for key, value in table.items()}
    assert {key: found[key] for key in KEYS if key in found} == expected
    assert named(result, "unsupported") == set(unsupported.split())
    assert loaded(result)


def test_deepspeed_s_optimizer_replaces_an_8_bit_one():
    config = saved("ds.json", {"optimizer": {"type": "AdamW"}, "gradient_clipping": 1.0})
    result = drivetrain.migrate(config, command=f"{SFT} --optim adamw_8bit", devices=1)
    assert loaded(result).optim.state == "fp32" and "--optim" in named(result, "unneeded")


def test_a_width_that_only_the_script_knows_is_left_to_fill_in():
    result = drivetrain.migrate(saved("run.sh", f"{FACTORY} --quantization_bit $BITS"), devices=1)
    assert any(action.startswith("Fill in model.quantize") for action in result.actions)


def test_the_names_are_trl_s_own():
    fields = ModelConfig.__dataclass_fields__.keys() | SFTConfig.__dataclass_fields__.keys()
    used = "load_in_4bit load_in_8bit bnb_4bit_quant_type bnb_4bit_quant_storage use_bnb_nested_quant"
    assert {*used.split(), "activation_offloading"} <= fields
    plain = {name.value for name in OptimizerNames if name.value.startswith(("adamw", "paged_adamw"))}
    for name in (name for name in plain if "8bit" in name):
        assert loaded(drivetrain.migrate(command=f"{SFT} --optim {name}")).optim.state == "int8"
