"""The layouts and the models that the parallel tests share."""

import pytest

from drivetrain import InputError
from drivetrain.config.sections import ParallelConfig
from drivetrain.model.layer_specs import MoeSpec
from drivetrain.parallel.dims import choose_dims
from tests.support import tiny

SIZES = {"num_hidden_layers": 5, "num_attention_heads": 9, "num_key_value_heads": 3, "head_dim": 8, "hidden_size": 36}
MODELS = {
    "dense-tied": ("qwen3", {"pad_token_id": 2}),
    "dense-untied": ("llama-biased", {"pad_token_id": 399}),
    "moe-tied": ("qwen2-moe-mixed", {"num_experts": 5, "tie_word_embeddings": True, "qkv_bias": True}),
    "moe-untied": ("mixtral", {"num_local_experts": 5}),
}
SHAPE = tiny.llama_spec(401, 36, 50, (9, 3, 8), 5, {0: MoeSpec(5, 2, 16, True)})


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """A policy and a reference of each kind."""
    return {
        name: [tiny.make_model(tmp_path_factory.mktemp(name), variant, seed, **SIZES | changes) for seed in (0, 1)]
        for name, (variant, changes) in MODELS.items()
    }


def layout_of(axes, size=2):
    """`ep` brings the data ranks that it needs, unless there are context ranks."""
    layout = {axis: size for axis in axes if axis != "dp"}
    data = size ** ("dp" in axes) * size ** ("cp" in axes or "ep" in axes)
    return layout | {"workers": data * size ** (("tp" in axes) + ("pp" in axes))}


AXES = ["dp", "tp", "pp", "cp", "ep"]


def random_layout(rng):
    """With a model that it suits."""
    while True:
        layout = {key: rng.choice([1, 1, 2, 2, 3, 4]) for key in ("tp", "pp", "cp", "ep", "interleave")}
        layout |= {"workers": rng.randint(2, 8), "shards": rng.choice([None, None, 1, 2, 3])}
        try:
            choose_dims(ParallelConfig(**layout), [SHAPE])
        except InputError:
            continue
        if layout["workers"] > 3:
            return layout, rng.choice([name for name in MODELS if layout["ep"] == 1 or name.startswith("moe")])
