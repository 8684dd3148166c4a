"""What a checkpoint records of its model and its run, under the names of Megatron's own arguments."""

import reprlib
from pathlib import Path
from typing import Annotated, Any

import yaml
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, NonNegativeInt, PositiveInt, ValidationError

from drivetrain.checkpoints.megatron.pickles import parsing, read_archive
from drivetrain.errors import InputError

RUN_CONFIG = "run_config.yaml"

Count = Annotated[int, Field(ge=1, le=4096)]
Text = Annotated[str, BeforeValidator(lambda value: value if isinstance(value, str) else "")]  # a fork may have objects

# Other names for the same, in old versions and in run_config.yaml.
_RENAMED = {
    "norm_epsilon": "layernorm_epsilon",
    "apply_layernorm_1p": "layernorm_zero_centered_gamma",
    "num_moe_experts": "num_experts",
    "seq_len_interpolation_factor": "rotary_seq_len_interpolation_factor",
    "yarn_rotary_scaling_factor": "rotary_scaling_factor",
    "yarn_mscale": "mscale",
    "yarn_mscale_all_dim": "mscale_all_dim",
}


class Arguments(BaseModel):
    """Megatron's arguments, as far as they are used.

    Those that are not listed stay in `model_extra`. One that is missing or None has Megatron's default.
    """

    model_config = ConfigDict(frozen=True, extra="allow", allow_inf_nan=False)

    num_layers: Count
    hidden_size: PositiveInt
    ffn_hidden_size: PositiveInt
    num_attention_heads: PositiveInt
    max_position_embeddings: PositiveInt
    kv_channels: PositiveInt | None = None
    group_query_attention: bool = False
    num_query_groups: PositiveInt | None = None
    untie_embeddings_and_output_weights: bool = False
    add_bias_linear: bool = True
    add_qkv_bias: bool = False
    qk_layernorm: bool = False
    swiglu: bool = False
    quick_geglu: bool = False
    bias_gelu_fusion: bool = True  # the fused GELU is the one with tanh
    glu_linear_offset: float = 0
    activation_func_clamp_value: float | None = None
    normalization: str = "LayerNorm"
    layernorm_epsilon: float = 1e-5
    layernorm_zero_centered_gamma: bool = False
    init_method_std: float = 0.02
    softmax_scale: float | None = None
    softmax_type: str = "vanilla"
    attention_output_gate: bool = False
    window_size: tuple[int, int] | None = None
    window_attn_skip_freq: PositiveInt | list[int] | None = None

    multi_latent_attention: bool = False
    q_lora_rank: PositiveInt | None = None
    kv_lora_rank: PositiveInt = 32
    qk_head_dim: PositiveInt = 128
    qk_pos_emb_head_dim: PositiveInt = 64
    v_head_dim: PositiveInt = 128
    rope_type: str = "yarn"
    original_max_position_embeddings: PositiveInt = 4096
    beta_fast: float = 32
    beta_slow: float = 1

    experimental_attention_variant: str = ""
    linear_attention_freq: PositiveInt | list[int] | None = None
    linear_conv_kernel_dim: PositiveInt = 4
    linear_key_head_dim: PositiveInt = 128
    linear_value_head_dim: PositiveInt = 128
    linear_num_key_heads: PositiveInt = 16
    linear_num_value_heads: PositiveInt = 32

    position_embedding_type: str = "learned_absolute"
    rotary_base: float = 10000
    rotary_percent: float = 1
    no_rope_freq: NonNegativeInt | list[int] | None = None
    rotary_interleaved: bool = False
    rotary_seq_len_interpolation_factor: float = 1
    use_rope_scaling: bool = False
    rope_scaling_factor: float = 8
    passes_rope_factor: bool
    """Ours: whether the model was given that factor. Megatron's stock script long left it at 8."""
    low_freq_factor: float = 1
    high_freq_factor: float = 4
    old_context_len: PositiveInt = 8192
    rotary_scaling_factor: float = 1
    yarn_original_max_position_embeddings: PositiveInt = 4096
    yarn_beta_fast: float = 32
    yarn_beta_slow: float = 1
    yarn_correction_range_round_to_int: bool = True
    mscale: float = 1
    mscale_all_dim: float = 0

    num_experts: Annotated[int, Field(ge=0, le=2**16)] | None = None
    moe_router_topk: PositiveInt = 2
    moe_ffn_hidden_size: PositiveInt | None = None
    moe_layer_freq: PositiveInt | list[int] = 1
    moe_router_score_function: str = "softmax"
    moe_router_enable_expert_bias: bool = False
    moe_router_topk_scaling_factor: float = 1
    moe_router_num_groups: NonNegativeInt = 0
    moe_router_group_topk: NonNegativeInt = 0
    moe_router_pre_softmax: bool = False
    moe_router_load_balancing_type: str | list[str] = "aux_loss"
    moe_shared_expert_intermediate_size: NonNegativeInt = 0
    moe_shared_expert_gate: bool = False
    moe_expert_capacity_factor: float | None = None

    tensor_model_parallel_size: Count = 1
    pipeline_model_parallel_size: Count = 1
    expert_model_parallel_size: Count = 1
    expert_tensor_parallel_size: Count | None = None

    vocab_size: PositiveInt | None = None
    make_vocab_size_divisible_by: PositiveInt = 128
    tokenizer_type: Text = ""
    tokenizer_model: Text = ""
    vocab_file: Text = ""
    merge_file: Text = ""

    consumed_train_samples: NonNegativeInt = 0
    optimizer: Text = "adam"
    seed: int | None = None
    seq_length: int | None = None
    lr: float | None = None
    global_batch_size: int | None = None
    train_iters: int | None = None
    train_samples: int | None = None

    @property
    def planned_samples(self) -> int | None:
        return self.train_samples or (self.train_iters or 0) * (self.global_batch_size or 0) or None


def read_arguments(common: Any, folder: Path) -> Arguments:
    """The arguments that a checkpoint records. `common` is the part of the checkpoint that is not split over ranks."""
    has_config = (folder / RUN_CONFIG).exists()
    with parsing(folder):
        if args := common.get("args"):
            recent = has_config or common.get("checkpoint_version", 0) >= 3.1
            given = _renamed(args if isinstance(args, dict) else args.fields) | {"passes_rope_factor": recent}
        elif has_config:
            given = _renamed(_run_config(folder / RUN_CONFIG)) | {"passes_rope_factor": True}
        else:
            raise InputError(
                f"it records no arguments and has no {RUN_CONFIG}: common.pt is missing, "
                "or its format is torch_dcp or fsdp_dtensor, which are not read"
            )
    if (path := folder / "train_state.pt").exists():
        with parsing(path):
            given["consumed_train_samples"] = int(read_archive(path)["consumed_train_samples"].read())
    try:
        return Arguments.model_validate(given)
    except ValidationError as error:
        first = error.errors()[0]
        found = "missing" if first["type"] == "missing" else reprlib.repr(first["input"])
        raise InputError(f"its recorded {first['loc'][0]} is {found}") from None


def _renamed(given: dict[str, Any]) -> dict[str, Any]:
    given = {key: value for key, value in given.items() if value is not None}
    return {new: given[old] for old, new in _RENAMED.items() if old in given} | given


class _Loader(yaml.SafeLoader):
    """A YAML loader that reads a value with a tag, such as a Python object's, as a list or as nothing."""


_Loader.add_multi_constructor(
    "", lambda loader, tag, node: loader.construct_sequence(node) if node.id == "sequence" else None
)


def _run_config(path: Path) -> dict[str, Any]:
    """The arguments in `run_config.yaml`.

    Megatron-Bridge has the model's fields in one section, and Megatron itself has most of them one level down.
    """
    with parsing(path):
        config = yaml.load(path.read_bytes(), _Loader)
        model = config["model"] | (config["model"].get("transformer") or {})
        given: dict[str, Any] = {}
        for section in ("optimizer", "rng", "train", "tokenizer"):
            given |= config.get(section) or {}
        activation, data = model.get("activation_func"), config.get("dataset") or {}
        activation = activation.get("_target_") if isinstance(activation, dict) else activation
        silu = isinstance(activation, str) and activation.lower().endswith("silu")
        scaled = "scale_factor" in model and "old_context_len" in model  # as Bridge's first Llama 3.1 was
        own = {
            "max_position_embeddings": model.get("seq_length"),
            "seq_length": data.get("seq_length") or data.get("sequence_length"),
            "vocab_size": given.get("vocab_size"),
            "group_query_attention": True,
            "untie_embeddings_and_output_weights": not model["share_embeddings_and_output_weights"],
            "swiglu": bool(silu and model.get("gated_linear_unit")),
            "quick_geglu": str(activation).endswith("quick_gelu") and bool(model.get("gated_linear_unit")),
            "bias_gelu_fusion": bool(model.get("bias_activation_fusion")),
            "activation": None if silu or str(activation).endswith(("quick_gelu", ".gelu")) else str(activation),
            "geglu": str(activation).endswith(".gelu") and bool(model.get("gated_linear_unit")),
            "use_rope_scaling": scaled or model.get("rope_scaling"),
            "rope_scaling_factor": model.get("scale_factor" if scaled else "rope_scaling_factor"),
        }
        # In a model's own config, None is not YaRN's default, as it is among the arguments.
        if model.get("yarn_correction_range_round_to_int", True) is None:
            own["yarn_correction_range_round_to_int"] = False
        if None in (model.get("yarn_mscale"), model.get("yarn_mscale_all_dim")) and not model.get(
            "multi_latent_attention"
        ):
            own |= {"mscale": 1, "mscale_all_dim": 0}
        return given | model | own
