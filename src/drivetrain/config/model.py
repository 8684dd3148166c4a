"""The sections that name a model."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, JsonValue, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from drivetrain.config.base import ConfigSection, Name, OneOrMore
from drivetrain.config.roles import RoleConfig

PRESET = "preset:"


class RopeConfig(ConfigSection):
    """The `model.rope` section: rotary position settings that replace the source's."""

    rope_type: Literal["default", "linear", "llama3", "yarn"] | None = None
    """Replaces the source's rope scaling. The `rope` keys are named as in transformers."""
    rope_theta: Annotated[float, Field(gt=1)] | None = None
    """The rope base."""
    factor: Annotated[float, Field(ge=1)] | None = None
    """How many times longer the context becomes."""
    original_max_position_embeddings: PositiveInt | None = None
    """`llama3` and `yarn`: the context before scaling; by default the source's."""
    low_freq_factor: PositiveFloat | None = None
    """`llama3`: waves that turn fewer times than this within the original context are slowed in full."""
    high_freq_factor: PositiveFloat | None = None
    """`llama3`: waves that turn more times than this are left alone."""
    beta_slow: PositiveFloat | None = None
    """`yarn`: like `low_freq_factor`; 1 by default."""
    beta_fast: PositiveFloat | None = None
    """`yarn`: like `high_freq_factor`; 32 by default."""
    attention_factor: PositiveFloat | None = None
    """`yarn`: the scale of queries and keys; by default it follows from `factor`."""
    mscale_all_dim: PositiveFloat | None = None
    """`yarn` with latent attention: how strongly all of the scores are scaled with `factor`."""
    partial_rotary_factor: Annotated[float, Field(gt=0, le=1)] | None = None
    """The share of a head's channels that are turned, in the families that have such a setting."""


class ShapeConfig(ConfigSection):
    """The `model.shape` section: the architecture of a model with random weights."""

    model_type: Name | None = None
    """The family. The `shape` keys replace the source's, for random weights, and are named as in transformers."""
    hidden_size: PositiveInt | None = None
    intermediate_size: PositiveInt | None = None
    num_hidden_layers: Annotated[int, Field(ge=1, le=4096)] | None = None
    num_attention_heads: PositiveInt | None = None
    num_key_value_heads: PositiveInt | None = None
    head_dim: PositiveInt | None = None
    vocab_size: PositiveInt | None = None
    """It is raised to the tokenizer's."""
    tie_word_embeddings: bool | None = None
    initializer_range: PositiveFloat | None = None
    rms_norm_eps: PositiveFloat | None = None
    num_experts: PositiveInt | None = None
    num_experts_per_tok: PositiveInt | None = None
    moe_intermediate_size: PositiveInt | None = None
    shared_expert_intermediate_size: NonNegativeInt | None = None
    norm_topk_prob: bool | None = None
    attention_bias: bool | None = None
    use_qk_norm: bool | None = None
    activation_function: Literal["gelu", "gelu_new"] | None = None
    first_k_dense_replace: NonNegativeInt | None = None
    n_shared_experts: NonNegativeInt | None = None
    n_group: PositiveInt | None = None
    topk_group: PositiveInt | None = None
    routed_scaling_factor: PositiveFloat | None = None
    q_lora_rank: NonNegativeInt | None = None
    """0 gives the queries a plain projection."""
    kv_lora_rank: PositiveInt | None = None
    qk_nope_head_dim: PositiveInt | None = None
    qk_rope_head_dim: PositiveInt | None = None
    v_head_dim: PositiveInt | None = None
    linear_num_key_heads: PositiveInt | None = None
    linear_num_value_heads: PositiveInt | None = None
    linear_key_head_dim: PositiveInt | None = None
    linear_value_head_dim: PositiveInt | None = None


class ModelConfig(ConfigSection):
    """The `model` section: the model to start from, with its tokenizer and chat template."""

    pretrains: ClassVar[bool] = False
    """Random weights then start as Megatron's do, and the model may lack a tokenizer."""
    head: ClassVar[Literal["lm", "score", "stored"]] = "lm"
    """The head that the model must have. A language model that needs a `score` head gets a new one."""

    source: Name
    """A Hugging Face model or PEFT adapter, as a hub id or folder; a finished run's folder; a Megatron checkpoint;
    or a shape such as `preset:30m`. It can be left out if `shape` gives the sizes."""
    revision: Name | None = None
    """The branch, tag or commit of a hub model."""
    init: Literal["pretrained", "random"] = "pretrained"
    """`random` takes only the shape from the source."""
    implementation: Literal["auto", "native", "transformers"] = "auto"
    """Whose code runs the model: our decoder, which has every parallel axis, or transformers', which has every model.
    `auto` takes our decoder where it can."""
    quantize: Literal["nf4", "int8"] | None = None
    """Holds the layers' frozen matrices in 4 or 8 bits, for QLoRA. It needs bitsandbytes. A checkpoint or an adapter
    that was stored so is held so by default."""
    tokenizer: Name | None = None
    """A hub id, a folder, a `vocab.json` or a SentencePiece model; by default the source's."""
    add_tokens: Annotated[tuple[Name, ...], OneOrMore] = ()
    """Tokens to add. Their rows of the embedding and head start as the mean of the others."""
    chat_template: Name | None = None
    """`chatml`, a Jinja file, the text of a template, or a model to take it from; by default the tokenizer's."""
    template_args: dict[str, JsonValue] = {}
    """Passed to the chat template, as in `--model.template_args.enable_thinking false`."""
    context_length: PositiveInt | None = None
    """The exported `max_position_embeddings`; by default the source's, raised to suit `rope.factor`."""
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """The share that training drops of the embeddings, and of each attention's and MLP's output. The model's own config
    has no say."""
    attention_dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """The share that training drops of attention's weights. Attention then runs without a fused kernel."""
    rope: RopeConfig = RopeConfig()
    shape: ShapeConfig = ShapeConfig()

    @model_validator(mode="before")
    @classmethod
    def _presets_are_random(cls, given: Any) -> Any:
        if isinstance(given, dict) and given.get("shape"):
            given = {"source": f"{PRESET}blank"} | given
        is_preset = isinstance(given, dict) and str(given.get("source")).startswith(PRESET)
        return {"init": "random"} | given if is_preset else given

    @model_validator(mode="after")
    def _has_weights_of_its_shape(self) -> Self:
        if self.init == "pretrained" and (self.shape != ShapeConfig() or self.source.startswith(PRESET)):
            raise ValueError('a preset or a changed shape has no pretrained weights; set init to "random"')
        needed = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
        if self.source == f"{PRESET}blank" and (missing := [key for key in needed if not getattr(self.shape, key)]):
            raise ValueError(f"without a source, shape also needs {', '.join(missing)}")
        return self

    def exported_to(self, folder: object) -> Self:
        """The settings for this model's export, whose files have taken in all the others."""
        kept = {"template_args", "implementation", "quantize", "dropout", "attention_dropout"}
        return type(self)(source=str(folder), **self.model_dump(include=kept))


class PretrainModelConfig(ModelConfig):
    """The `model` section of `pretrain` and `convert`, where a model may lack a tokenizer."""

    pretrains = True


class ClassifierConfig(ModelConfig):
    """The `model` section of `reward`."""

    head = "score"


class StoredModelConfig(ModelConfig):
    """The settings of a model that is taken as it is, whichever head it has."""

    head = "stored"


class _ReferenceModel(ConfigSection):
    """The keys of `reference` that say which model it is, and where its weights stay."""

    source: Name | None = None
    """The frozen reference; by default the policy as it started. It must have the policy's vocabulary."""
    offload: bool = False
    """Keeps the reference's weights in CPU memory, and brings each layer to the GPU as it is needed."""


class ReferenceConfig(RoleConfig, _ReferenceModel):
    """The `reference` section: the frozen model that the policy is held to."""
