"""`verify` passes sound layouts, and catches planted faults."""

from functools import partial

import pytest
import torch

import drivetrain
from drivetrain import RunError
from drivetrain.checkpoints.source import ModelSource
from drivetrain.cli.main import main
from drivetrain.commands import verify
from drivetrain.config.loading import load_config
from drivetrain.config.model import ModelConfig
from drivetrain.launch import start
from drivetrain.model.router import Router
from drivetrain.parallel import group, weights
from drivetrain.parallel.replicas import OverlappedGradReducer
from drivetrain.recipes.registry import RECIPES
from tests.support import tiny


def test_a_sound_layout_passes_and_nothing_is_written(pair_config, model_of, cli):
    flags = {"model.source": model_of("qwen2-moe"), "reference.source": model_of("llama"), "train.precision": "bf16"}
    code, _, messages = cli("verify", "dpo", pair_config, flags, {"parallel.tp": 2, "parallel.ep": 2, "steps": 3})
    assert (code, "agrees with one process over 3 steps" in messages, "fp32 compute" in messages) == (0, True, True)
    assert not pair_config["run.dir"].exists()


def dropping(kind):
    weights._REPLICA_GROUPS = tuple(other for other in weights._REPLICA_GROUPS if other != kind)
    watch = OverlappedGradReducer.watch
    OverlappedGradReducer.watch = lambda self, name, *rest: (
        weights._replica_group(name) == kind or watch(self, name, *rest)
    )


def doubled_total():
    group.Group.all_reduce_forward = lambda self, x: group._Collective.apply(
        x, lambda x: self.all_reduce(x.clone()), lambda grad: 2 * grad
    )


def no_room():
    verify._BYTES_PER_PARAMETER = 10**12


def tipped_tie():
    """Once, one token goes to other experts than it does in one process."""
    forward, calls = Router.forward, []

    def tipped(self, x):
        calls.append(self)
        return forward(self, torch.cat([-x[:1], x[1:]]) if len(calls) == 1 else x)

    Router.forward = tipped


def planted(fault, recipe, config, steps, mesh, original=verify.verify):
    fault()
    return original(recipe, config, steps, mesh)


def verify_with(fault, recipe, *configs):
    config = load_config(RECIPES[recipe].config, *configs)
    return start.launch(partial(planted, fault, RECIPES[recipe], config, 2), config)


@pytest.mark.parametrize(
    ("fault", "variant", "layout", "named"),
    [
        (partial(dropping, "tp_group"), "qwen3", {"tp": 2}, "model.norm.weight"),
        (partial(dropping, "embedding_group"), "llama", {"pp": 2}, "model.embed_tokens.weight"),
        (
            partial(dropping, "expert_replica_group"),
            "mixtral",
            {"workers": 2, "shards": 1},
            "model.layers.2.mlp.experts.3",
        ),
        (doubled_total, "qwen2", {"cp": 2}, "lm_head.weight"),
    ],
)
def test_a_planted_fault_is_named(config, model_of, fault, variant, layout, named):
    with pytest.raises(RunError, match=f"^this layout differs from one process: the gradient of {named}"):
        verify_with(fault, "sft", config, {"model.source": model_of(variant), "parallel": layout})


def test_the_command_exits_1_on_a_fault(config, monkeypatch):
    monkeypatch.setattr(verify, "verify", partial(planted, partial(dropping, "replica_group")))
    assert main(tiny.words("verify", "sft", config, {"parallel.workers": 2, "parallel.shards": 1})) == 1


def test_a_tipped_router_tie_is_no_fault(config, model_of):
    assert verify_with(tipped_tie, "sft", config, {"model.source": model_of("mixtral"), "parallel.ep": 2}).error < 1e-5


def test_a_model_that_is_too_large_is_shrunk(pair_config, tmp_path, capsys):
    sizes = {"num_hidden_layers": 12, "hidden_size": 128, "max_window_layers": 8, "mlp_only_layers": [10]}
    source = tiny.make_model(tmp_path / "large", "qwen2-moe", **sizes)
    result = verify_with(no_room, "dpo", pair_config, {"model.source": source, "parallel": {"pp": 2, "ep": 2}})
    assert (result.shrunk, result.error < 1e-5, "too large" in capsys.readouterr().err) == (True, True, True)

    def structure(shape):
        kinds = {(layer.mixer.window, type(layer.mlp)) for layer in shape.layers}
        return kinds, shape.attention.num_heads, shape.attention.num_kv_heads, shape.moe.num_experts, shape.vocab_size

    large = ModelSource(ModelConfig(source=str(source))).spec
    assert structure(small := verify.shrink(large, 2)) == structure(large)
    assert (small.num_layers < 8, small.hidden_size) == (True, 64)


def test_one_process_can_be_verified_too(config):
    """The comparison is then between two divisions into microbatches, which differ by rounding."""
    found = drivetrain.verify("sft", config, steps=9)
    assert (found.steps, found.shrunk) == (3, False) and 0 < found.error < 2e-6
