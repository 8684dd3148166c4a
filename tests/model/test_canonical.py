"""The shapes of canonical tensors, which are cached."""

from dataclasses import replace

from drivetrain.checkpoints.architecture import source_spec
from drivetrain.config.lora import LoraConfig
from drivetrain.config.model import ModelConfig
from drivetrain.model.canonical import canonical_shapes
from drivetrain.model.names import EMBEDDING


def test_a_caller_may_change_its_answer(model):
    spec = source_spec(ModelConfig(source=str(model)))
    canonical_shapes(spec).clear()
    assert canonical_shapes(spec)[EMBEDDING] == (spec.vocab_size, spec.hidden_size)


def test_each_rank_of_adapter_has_its_own_answer(model):
    spec, name = source_spec(ModelConfig(source=str(model))), "model.layers.0.self_attn.q_proj.lora_A.weight"
    assert [canonical_shapes(spec, LoraConfig(rank=rank))[name][0] for rank in (2, 3)] == [2, 3]
    assert name not in canonical_shapes(spec)


def test_specs_that_differ_only_in_their_config_are_told_apart(zoo_model):
    spec = source_spec(ModelConfig(source=str(zoo_model("gemma3_text"))))
    wider, name = replace(spec, config=spec.config | {"intermediate_size": 77}), "model.layers.0.mlp.up_proj.weight"
    assert [canonical_shapes(each)[name][0] for each in (spec, wider)] == [spec.config["intermediate_size"], 77]
