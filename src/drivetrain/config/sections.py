"""The sections on how to train and decode: the step, the optimizer, the layout and sampling."""

from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from drivetrain.config.base import ConfigSection, Name, OneOrMore

Ranks = Annotated[int, Field(ge=1, le=2**16)]
Beta = Annotated[float, Field(ge=0, lt=1)]
Precision = Literal["auto", "fp32", "bf16"]
Device = Literal["auto", "cpu", "cuda", "xpu", "npu", "mps"]


class TrainConfig(ConfigSection):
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
    """The compute precision. `auto` is bf16 where the hardware is fast at it. `fp8` is bf16 with the layers' matmuls in
    FP8, and needs torchao."""
    qat: Literal["int4", "int8", "fp8"] | None = None
    """Quantisation-aware training: the layers' matrices are rounded to this type for every pass, and exported in it. It
    needs compressed-tensors."""
    device: Device = "auto"
    """`auto` is torch's accelerator where there is one, other than `mps`."""
    recompute: bool | None = None
    """Recomputes each layer's activations in the backward pass: far less memory for about a third more work. By default
    it is on if the estimate says that a step needs it."""
    recompute_layers: PositiveInt | None = None
    """How many of each pipeline stage's layers are recomputed; by default all if `recompute` is true, and otherwise as
    few as are estimated to fit."""
    offload_activations: bool | None = None
    """Keeps the recomputed layers' inputs in CPU memory. By default it is on if a step on a GPU needs it."""
    mlp_tile: NonNegativeInt | None = None
    """Runs each MLP on this many tokens at a time, and again in the backward pass; 0 never does. By default it does if
    a step needs it."""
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

    @model_validator(mode="after")
    def _recomputes(self) -> Self:
        for key in ("recompute_layers", "offload_activations"):
            if getattr(self, key) and self.recompute is False:
                raise ValueError(f"{key} has no effect: recompute is false")
        return self


class OptimConfig(ConfigSection):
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
    state: Literal["fp32", "bf16", "int8"] = "fp32"
    """How AdamW's moments are held: in 8, 4 or about 2 bytes a parameter. `int8` needs bitsandbytes."""
    master_weights: bool = True
    """Keeps the trained weights in fp32. Without it they are bf16, and each update is rounded stochastically."""

    @property
    def state_bytes(self) -> float:
        """The size of AdamW's two moments for one parameter. In 8 bits, 64 values share an fp32 scale."""
        return {"fp32": 8, "bf16": 4, "int8": 2 * (1 + 4 / 64)}[self.state]

    @property
    def is_narrow(self) -> bool:
        """Whether it holds anything in fewer than 32 bits."""
        return self.state != "fp32" or not self.master_weights

    @model_validator(mode="after")
    def _suits_the_optimizer(self) -> Self:
        if self.name != "muon" and self.momentum != OptimConfig.model_fields["momentum"].default:
            raise ValueError("momentum is Muon's; AdamW has betas")
        if self.name == "muon" and self.is_narrow:
            raise ValueError("Muon works only with fp32 state and master_weights")
        return self


class PreferenceConfig(ConfigSection):
    """The `preference` section: the pairwise loss."""

    loss: Literal["sigmoid", "ipo", "sppo", "sppo_hard"] = "sigmoid"
    """The pairwise loss. `sppo` reads each row's `win_rate`."""
    beta: PositiveFloat = 0.1
    """How tightly the policy is held to the reference."""
    nll_weight: NonNegativeFloat = 0.0
    """Adds this much of the chosen replies' negative log-likelihood per token."""


class ParallelConfig(ConfigSection):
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
    context_groups: Literal["auto", "per_sample", "whole"] = "auto"
    """Which of the `cp` ranks share an example. `per_sample` gives it the least group that holds it, at
    `train.micro_tokens / cp` tokens a rank, and `whole` gives it all. `auto` sizes the groups in the steps where that
    sends less and keeps the work balanced."""
    overlap_experts: bool = False
    """With `ep`, runs each microbatch as two halves, so that one computes while the other's tokens travel to and from
    the experts. A microbatch must hold at least two examples to gain from it."""


class LaunchConfig(ConfigSection):
    """The `launch` section: where the workers are started."""

    ray: Annotated[str, Field(min_length=1)] | None = None
    """Runs the workers on the Ray cluster at this address, or with `local` on a new one on this machine."""
    cpus: PositiveInt | None = None
    """Cores per worker. By default this machine's are divided among its workers; on a Ray cluster, 1."""
    timeout: PositiveFloat = 120
    """Seconds to wait for a Ray cluster to have room for the workers."""
    env: Annotated[tuple[Name, ...], OneOrMore] = ()
    """Further environment variables that Ray's workers take from this process, by name, such as a reward's API key."""


class SamplingConfig(ConfigSection):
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
