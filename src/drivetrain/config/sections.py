"""Every setting, with its default. The docstrings become the config reference and `--help`."""

from operator import attrgetter
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

PRESET = "preset:"

Name = Annotated[str, Field(min_length=1)]
Ranks = Annotated[int, Field(ge=1, le=2**16)]
Beta = Annotated[float, Field(ge=0, lt=1)]
Precision = Literal["auto", "fp32", "bf16"]
Device = Literal["auto", "cpu", "cuda"]
Column = Literal[
    "messages", "conversations", "prompt", "completion", "instruction", "input", "output", "text",
    "chosen", "rejected", "win_rate", "system", "tools", "label",
]  # fmt: skip


def _as_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def _known_encoding(name: str) -> str:
    try:
        b"a".decode(name, "ignore")
    except (LookupError, ValueError):
        raise ValueError(f"there is no text encoding {name!r:.40}; try utf-8, utf-16 or cp1252") from None
    return name


OneOrMore = BeforeValidator(_as_list)
Encoding = Annotated[str, AfterValidator(_known_encoding)]


class Section(BaseModel):
    """The base of every table in a config. It is immutable, and refuses unknown keys."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True)

    alternatives: ClassVar[tuple[str, ...]] = ()
    """Keys that set the same thing: a later file or flag replaces the other, and one file cannot give both."""

    @model_validator(mode="after")
    def _one_alternative(self) -> Self:
        given = [key for key in self.alternatives if attrgetter(key)(self) is not None]
        if len(given) > 1:
            raise ValueError(f"give {' or '.join(given)}, not both")
        return self


class Rope(Section):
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


class Sizes(Section):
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


class Model(Section):
    """The `model` section: the model to start from, with its tokenizer and chat template."""

    pretrains: ClassVar[bool] = False
    """Random weights then start as Megatron's do, and the model may lack a tokenizer."""

    source: Name
    """A Hugging Face model or PEFT adapter, as a hub id or folder; a finished run's folder; a Megatron checkpoint;
    or a shape such as `preset:30m`. It can be left out if `shape` gives the sizes."""
    revision: Name | None = None
    """The branch, tag or commit of a hub model."""
    init: Literal["pretrained", "random"] = "pretrained"
    """`random` takes only the shape from the source."""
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
    rope: Rope = Rope()
    shape: Sizes = Sizes()

    @model_validator(mode="before")
    @classmethod
    def _presets_are_random(cls, given: Any) -> Any:
        if isinstance(given, dict) and given.get("shape"):
            given = {"source": f"{PRESET}blank"} | given
        is_preset = isinstance(given, dict) and str(given.get("source")).startswith(PRESET)
        return {"init": "random"} | given if is_preset else given

    @model_validator(mode="after")
    def _has_weights_of_its_shape(self) -> Self:
        if self.init == "pretrained" and (self.shape != Sizes() or self.source.startswith(PRESET)):
            raise ValueError('a preset or a changed shape has no pretrained weights; set init to "random"')
        needed = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
        if self.source == f"{PRESET}blank" and (missing := [key for key in needed if not getattr(self.shape, key)]):
            raise ValueError(f"without a source, shape also needs {', '.join(missing)}")
        return self


class Reference(Section):
    """The `reference` section: the frozen model that the policy is held to."""

    source: Name | None = None
    """The frozen reference; by default the policy as it started. It must have the policy's vocabulary."""
    offload: bool = False
    """Keeps the reference's weights in CPU memory, and brings each layer to the GPU as it is needed."""


class DataSource(Section):
    """One file, folder or hub dataset in a list of them."""

    path: Name
    subset: Name | None = None
    split: Name | None = None
    columns: dict[Column, str] = {}
    max_rows: PositiveInt | None = None


def _as_sources(value: Any) -> list[Any]:
    return [{"path": item} if isinstance(item, str) else item for item in _as_list(value)]


Sources = Annotated[tuple[DataSource, ...], BeforeValidator(_as_sources)]


class Sourced(Section):
    """The keys that rows and corpora have in common."""

    train: Sources
    valid: Sources = ()
    """Validation data, given like `train`."""
    split: str | None = None
    columns: dict[Column, str] = {}
    """Which of your columns fills which role, as in `--data.columns.prompt question`."""
    encoding: Encoding = "utf-8"
    """That of text files, such as `cp1252` or `utf-16`."""
    max_rows: PositiveInt | None = None
    """Reads at most this many rows from each source."""
    hub_subset: Name | None = None
    """The subset of a hub dataset."""
    hub_split: Name = "train"
    """The split of a hub dataset to train on. In `valid`, a hub dataset's split is `validation` by default."""
    shuffle: bool = True
    """Whether each epoch has its own seeded order."""

    @field_validator("split")
    @classmethod
    def _two_or_three_shares(cls, split: str | None) -> str | None:
        if split is not None and _shares(split)[0] == 1 and "," not in split and float(split) < 1:
            raise ValueError('give the training share first, such as "90,10"')
        return split

    @property
    def shares(self) -> tuple[float, float, float]:
        """The fractions for training, validation and test."""
        return _shares(self.split or "1")

    @property
    def validates(self) -> bool:
        return bool(self.valid or self.shares[1])


class Data(Sourced):
    """The `data` section of the recipes that read rows."""

    train: Annotated[Sources, Field(min_length=1)]
    """A file, a folder, a hub dataset or `mock`, or a list of them. An entry may be a table of `path` with its own
    `subset`, `split`, `columns` and `max_rows`."""
    weights: tuple[NonNegativeFloat, ...] | None = None
    """Each training source's share of an epoch; by default every row is seen once."""
    split: str | None = None
    """Holds out seeded random shares of the training rows: `"95,5"` for validation, `"90,5,5"` for a test set too."""
    max_length: Annotated[int, Field(ge=2)] = 2048
    """Tokens per example, prompt included. The default is the model's context, if that is less."""
    ignore: Annotated[tuple[Name, ...], OneOrMore] = ()
    """Columns to keep from the model, such as a `context` or a `label` that means something else. Rewards get them."""
    overlong: Literal["cut", "drop"] = "cut"
    """Whether a longer example loses its end, or is dropped. One with no target left is always dropped."""
    train_on: Literal["assistant", "last", "all"] = "assistant"
    """The targets: every assistant turn, the last one only, or (`sft` only) the prompt too."""
    raw: bool = False
    """Joins string prompts and replies as they are, instead of putting them in the chat template."""

    @model_validator(mode="after")
    def _agree(self) -> Self:
        if self.weights is not None and (len(self.weights) != len(self.train) or not any(self.weights)):
            raise ValueError(f"weights needs one number for each of the {len(self.train)} sources, not all zero")
        if self.valid and self.shares[1]:
            raise ValueError("give valid or a validation share in split, not both")
        return self


def _shares(split: str) -> tuple[float, float, float]:
    parts = [part.strip() for part in split.split(",")]
    if len(parts) > 3 or not all(part.replace(".", "", 1).isdecimal() for part in parts) or not float(parts[0]):
        raise ValueError('expected up to three shares, the first above zero, such as "95,5"')
    train, valid, test = [*map(float, parts), 0.0, 0.0][:3]
    total = train + valid + test
    return train / total, valid / total, test / total


class Train(Section):
    """The `train` section: the run's length, batch, precision and device."""

    alternatives: ClassVar[tuple[str, ...]] = ("steps", "epochs")

    steps: PositiveInt | None = None
    """Optimizer steps; also the length of the schedule."""
    epochs: PositiveFloat | None = None
    """Passes over the data, in place of `steps`; one by default."""
    batch_size: PositiveInt = 16
    """Examples, pairs or prompts per optimizer step. An epoch's last batch may be shorter."""
    micro_tokens: PositiveInt | None = None
    """The token budget of a microbatch; by default the best that is estimated to fit. A longer example runs alone."""
    precision: Literal["auto", "fp32", "bf16", "fp8"] = "auto"
    """The compute precision; master weights are always fp32. `auto` is bf16 where the hardware is fast at it. `fp8` is
    bf16 with the layers' matmuls in FP8, and needs torchao."""
    device: Device = "auto"
    """`auto` is CUDA where there is one."""
    recompute: bool | None = None
    """Recomputes each layer's activations in the backward pass: far less memory for about a third more work. By default
    it is on if the estimate says that a step needs it."""
    compile: bool | None = None
    """Compiles the layers with `torch.compile`. By default it is on for a GPU run that is long enough to repay it."""
    fast_kernels: bool = True
    """Uses the C++, Triton and attention kernels that pass their checks. Without it, torch's references run."""
    attention: Literal["auto", "flash", "triton", "cudnn", "fa3", "fa4"] = "auto"
    """The attention kernel on a GPU: torch's, ours, cuDNN's, or FlashAttention 3 or 4. `auto` times them."""
    seed: NonNegativeInt = 0
    """The one seed, for data order, held-out rows, random weights, rollouts and dropout."""

    @model_validator(mode="after")
    def _has_that_kernel(self) -> Self:
        if self.attention != "auto" and not self.fast_kernels:
            raise ValueError(f"attention = {self.attention!r} names a fast kernel, and fast_kernels is false")
        return self


class Optim(Section):
    """The `optim` section: the optimizer and its learning rate schedule."""

    alternatives = ("warmup_steps", "warmup_ratio")

    name: Literal["adamw", "muon"] = "adamw"
    """`muon` updates the layers' matrices, scaled to suit AdamW's rate. AdamW still updates everything else."""
    lr: NonNegativeFloat = 2e-5
    """The peak learning rate. With LoRA, the default is ten times as high."""
    schedule: Literal["constant", "linear", "cosine", "wsd"] = "linear"
    """What follows the warm-up. `wsd` holds the peak, then falls linearly."""
    warmup_steps: NonNegativeInt | None = None
    """Steps over which the rate rises from zero; none by default."""
    warmup_ratio: Annotated[float, Field(ge=0, le=1)] | None = None
    """The warm-up as a share of the run, rounded up."""
    min_lr: NonNegativeFloat = 0.0
    """Where the decay ends."""
    decay_steps: PositiveInt | None = None
    """`linear` and `cosine`: the step count at which `min_lr` is reached, by default the whole run. `wsd`: the length
    of the final decay, by default a tenth of the run."""
    weight_decay: NonNegativeFloat = 0.0
    """Decoupled weight decay. Norms and biases have none."""
    clip: NonNegativeFloat = 1.0
    """The largest gradient norm; 0 turns clipping off."""
    betas: tuple[Beta, Beta] = (0.9, 0.999)
    """AdamW's decay rates."""
    eps: PositiveFloat = 1e-8
    """AdamW's epsilon."""
    momentum: Beta = 0.95
    """Muon's Nesterov momentum."""

    @model_validator(mode="after")
    def _falls(self) -> Self:
        if self.min_lr > self.lr:
            raise ValueError(f"min_lr ({self.min_lr}) is above lr ({self.lr})")
        if self.name != "muon" and self.momentum != Optim.model_fields["momentum"].default:
            raise ValueError("momentum is Muon's; AdamW has betas")
        return self


class PreferenceOptim(Optim):
    """The `optim` section with preference training's lower default rate."""

    lr: NonNegativeFloat = 1e-6
    """The peak learning rate. With LoRA, the default is ten times as high."""


class Preference(Section):
    """The `preference` section: the pairwise loss."""

    loss: Literal["sigmoid", "ipo", "sppo", "sppo_hard"] = "sigmoid"
    """The pairwise loss. `sppo` reads each row's `win_rate`."""
    beta: PositiveFloat = 0.1
    """How tightly the policy is held to the reference."""
    nll_weight: NonNegativeFloat = 0.0
    """Adds this much of the chosen replies' negative log-likelihood per token."""


class Parallel(Section):
    """The `parallel` section: the number of workers, and the size of each axis."""

    workers: Ranks | None = None
    """Processes, one per device. By default the fewest that the other sizes need, or as many as `torchrun` started.
    The data-parallel size is `workers / (tp * pp * cp)`."""
    tp: Ranks = 1
    """Tensor-parallel size: splits each layer's matrices, and the vocabulary."""
    pp: Ranks = 1
    """Pipeline-parallel size: splits the layers."""
    cp: Ranks = 1
    """Context-parallel size: splits each microbatch's tokens."""
    ep: Ranks = 1
    """Expert-parallel size: splits the experts, among the data and context ranks."""
    interleave: Ranks = 1
    """Pipeline stages per rank. More stages shorten the idle time, and send more messages."""
    shards: Ranks | None = None
    """Over how many of the data and context ranks the weights, gradients and optimizer state are sharded. By default
    over all; 1 is plain replication, and a number between is hybrid sharding."""
    offload: bool = False
    """Keeps the weights, gradients and optimizer state in CPU memory, and updates them there."""


class Launch(Section):
    """The `launch` section: where the workers are started."""

    ray: Name | None = None
    """Runs the workers on the Ray cluster at this address, or with `local` on a new one on this machine."""
    cpus: PositiveInt | None = None
    """Cores per worker. By default this machine's are divided among its workers; on a Ray cluster, 1."""
    timeout: PositiveFloat = 120
    """Seconds to wait for a Ray cluster to have room for the workers."""


class Sampling(Section):
    """The `sampling` section: how replies are decoded."""

    samples: PositiveInt = 1
    """Replies per prompt."""
    temperature: NonNegativeFloat = 1.0
    """0 is greedy."""
    top_k: NonNegativeInt = 0
    """Samples among this many likeliest tokens; 0 means all."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Samples among the fewest likeliest tokens that hold this much probability."""
    max_new_tokens: PositiveInt = 256
    """The longest reply, stop token included."""
    batch_size: PositiveInt | None = None
    """Replies that a worker decodes at once; by default 128 on a CPU and 256 on a GPU, or fewer if memory is short."""
    cache_gib: PositiveFloat | None = None
    """The most memory for each worker's KV cache, in GiB; by default half of what is free. Replies wait for room."""
