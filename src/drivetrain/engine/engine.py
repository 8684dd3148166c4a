"""The calls that recipes are made of. Every rank makes the same calls with the same examples."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from itertools import accumulate, chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from drivetrain.activity import phase
from drivetrain.checkpoints.digest import bit_sum, digest
from drivetrain.checkpoints.export import export_adapted, export_model
from drivetrain.checkpoints.run_checkpoint import has_own_head
from drivetrain.checkpoints.sharded import Snapshot, State, StepCounts, load_checkpoint
from drivetrain.checkpoints.source import ModelSource
from drivetrain.config.lora import LoraConfig
from drivetrain.config.sections import SamplingConfig
from drivetrain.data.example import Example
from drivetrain.data.microbatches import plan_step
from drivetrain.data.packing import Batch, pack, to_device
from drivetrain.engine.allocator import forget_old_matmuls, keep_freed_memory
from drivetrain.engine.compilation import Compiler
from drivetrain.engine.hardware import ComputeSettings, free_share, usual_slots, worth_copying
from drivetrain.engine.head_outputs import Reading, read_targets, read_top, unpacked
from drivetrain.engine.kernel_selection import with_checked_kernels
from drivetrain.engine.losses import CrossEntropyLoss, Loss
from drivetrain.engine.model_setup import set_up_model
from drivetrain.engine.muon import Muon
from drivetrain.engine.optimizer import Optimizer
from drivetrain.engine.router_losses import RouterLosses
from drivetrain.engine.schedule import LrSchedule
from drivetrain.errors import InputError, RunError
from drivetrain.generation.inference_model import InferenceModel
from drivetrain.generation.scheduler import Reply, Request, Scheduler, SchedulerLimits
from drivetrain.kernels.dispatch import using
from drivetrain.kernels.gpu.graphs import EarlyValues
from drivetrain.model.attention import PackedAttention
from drivetrain.model.canonical import TensorShard
from drivetrain.model.decoder import Decoder
from drivetrain.model.lora import without_adapters
from drivetrain.parallel.comm_stats import comm_stats
from drivetrain.parallel.context import ContextShard
from drivetrain.parallel.mesh import Mesh
from drivetrain.parallel.pipeline import run_pipeline
from drivetrain.parallel.weights import ParallelModel
from drivetrain.seeds import derive_seed
from drivetrain.training.rounds import Round

Metrics = dict[str, Any]
"""Numbers, or None where there is no such number. Tensors stay on the device until someone reads them."""


class Engine:
    @phase("loading")
    def __init__(
        self,
        source: ModelSource,
        compute: ComputeSettings,
        schedule: LrSchedule | None = None,
        checkpoint: Path | None = None,
        mesh: Mesh | None = None,
        lora: LoraConfig | None = None,
    ) -> None:
        """Without a schedule the engine is frozen. A checkpoint replaces the weights that are trained."""
        if compute.device.type == "cpu":
            keep_freed_memory()
            forget_old_matmuls()
        read = source.reader() if lora or not checkpoint else None  # this checks the files before memory is taken
        if checkpoint and has_own_head(checkpoint):
            source.untie()
        self.source, self.mesh = source, mesh or Mesh(compute.device)
        self.compute = with_checked_kernels(compute, source.spec, self.mesh)
        self.compiler = Compiler(compute.precision, self.mesh) if compute.compile else None
        self._adapted, self._decodes = True, False
        self.weights = ParallelModel(source.spec, self.mesh, compute.dtype, schedule is not None, compute.offload, lora)
        muon = Muon(self.weights, compute.dtype) if schedule and schedule.settings.name == "muon" else None
        self.optimizer = Optimizer(self.weights.trained(self.weights.masters), schedule, muon) if schedule else None
        self._inference_model: InferenceModel | None = None
        self.expert_load: Tensor | None = None
        """That of the last update, where the next is balanced by it."""
        self._next_load: Tensor | None = None
        self.max_loss: float | None = None
        """If set, an update is `held` back unless all its numbers are finite, and its loss is at most this."""
        self.last_batch: tuple[list[Example], Loss] | None = None
        """What the last gradient was of."""
        self._numbers: Metrics = {}  # and the means that came with it
        self._early: EarlyValues | None = None
        self._earlier_load: Tensor | None = None
        self._snapshot_released: threading.Event | None = None  # set once a snapshot has no more use for the state
        for stage in self.weights.stages:
            set_up_model(stage, compute, self.mesh.tp_group)
            if self.compiler:
                self.compiler.apply(stage)
        if read:
            # Random values are drawn on the host, at about 8 s a billion on one core.
            drawn = source.weights is None and compute.device.type != "cpu"
            self.weights.fill(read, torch.get_num_threads() if drawn else 1)
            self.weights_changed()
        if checkpoint:
            self.load(checkpoint)

    @property
    def model(self) -> Decoder:
        assert self.mesh.world.process_group is None, "only a lone process has the whole model"
        return self.weights.stages[0]

    @phase("the forward and backward passes")
    def forward_backward(self, examples: list[Example], loss: Loss) -> Metrics:
        """Adds the gradient of the loss over all the examples, and returns its means. Without grad, only those."""
        counts = loss.counts(examples)
        weights = {name: weight for name, weight in loss.weights.items() if name in counts}
        routing = RouterLosses(self.source.spec, self.mesh, loss.moe, counts, self.expert_load) if loss.moe else None
        own = [name for name in counts if not (routing and name in routing.names)]
        means = torch.zeros(len(own), dtype=torch.float64, device=self.mesh.device)

        def objective(members: list[int], batch: Batch, scores: Tensor) -> Tensor:
            # A rank without examples still runs backward, because others may wait on its collectives.
            sums = loss.sums(*unpacked(scores, batch, loss.mtp_depth)) if members else dict.fromkeys(own, scores.sum())
            shares = {name: sums[name] / counts[name] for name in own}
            if self.mesh.owns_results:
                means.add_(torch.stack([share.detach() for share in shares.values()]))
            return torch.stack([weight * shares[name] for name, weight in weights.items() if name in own]).sum()

        grads = loss.logprob_grads(counts) if isinstance(loss, CrossEntropyLoss) else None
        with comm_stats.passes(self.mesh.device):
            self._run(examples, partial(read_targets, loss.temperature, grads), objective, loss.mtp_depth, routing)
            named = dict(zip(own, self.mesh.world.all_reduce(means), strict=True)) | (
                routing.metrics() if routing else {}
            )
        if routing and routing.settings.balance_over == "step":
            self._next_load = routing.load
        metrics = {"loss": sum(weight * named[name] for name, weight in weights.items()), **named}
        if torch.is_grad_enabled():
            self.last_batch, self._numbers = (examples, loss), metrics
        return metrics

    def step(self) -> Metrics:
        """Updates the weights with the gradients added since the last step."""
        if self._snapshot_released:
            with phase("saving"):
                self._snapshot_released.wait()
            self._snapshot_released = None
        with phase("the update"):
            return self._update(self.weights.gradients())

    def read_early(self, metrics: Metrics) -> Metrics:
        """Reads those that the last step gave without waiting for its update, which thus overlaps the host's work."""
        return self._early.replace(metrics) if self._early else metrics

    def retract(self) -> None:
        """After an update that was held back, leaves the engine as it was before the step."""
        assert self.optimizer, "this engine is frozen"
        self.optimizer.steps -= 1
        self.expert_load = self._next_load = self._earlier_load

    def probe(self, examples: list[Example], loss: Loss) -> Metrics:
        """The means and the gradient's norm, with no update and no trace."""
        load, metrics = self._next_load, self.forward_backward(examples, loss)
        self._next_load = load
        return metrics | {"grad_norm": self.weights.norm(self.weights.gradients()).to(self.mesh.device)}

    def skip(self) -> Metrics:
        """In place of a step that has no examples. The schedule moves on, and nothing else does."""
        assert self.optimizer, "this engine is frozen"
        return {"loss": None, "grad_norm": None, "lr": self.optimizer.skip()}

    @property
    def updates(self) -> int:
        return self.optimizer.steps - self.optimizer.skipped if self.optimizer else 0

    @torch.no_grad()
    def evaluate(self, examples: list[Example], loss: Loss) -> Metrics:
        return self.forward_backward(examples, loss)

    def logprobs(self, examples: list[Example], temperature: float = 1) -> list[Tensor]:
        """For each example, the log-probability of each of its targets."""
        return [values.squeeze(1) for values in self._scores(examples, partial(read_targets, temperature, None), 1)]

    def topk_logprobs(self, examples: list[Example], count: int, below: int) -> list[tuple[Tensor, Tensor]]:
        """For each example, the likeliest ids below a limit at each of its targets, and their log-probabilities."""
        found = self._scores(examples, partial(read_top, count, below), 2 * count)
        return [(values[:, :count].int(), values[:, count:]) for values in found]

    @contextmanager
    def as_base(self) -> Iterator[None]:
        """Within this, the adapters do nothing."""
        self._adapted = False
        try:
            with without_adapters(self.weights.stages):
                yield
        finally:
            self._adapted = True

    @phase("generation")
    def generate(
        self, requests: list[Request], sampling: SamplingConfig, watch: Callable[[Reply], None] | None = None
    ) -> list[list[Reply]]:
        """Each request's replies, from the current weights. `watch` sees this rank's, each time that one has grown."""
        done, scheduler = [], self._scheduler(requests, sampling)
        with self._fast_path("decoding"):
            for reply in scheduler.run(requests):
                if watch:
                    watch(reply)
                if reply.done and self.mesh.tp_group.rank == self.mesh.pp_group.rank == 0:
                    done.append(reply)
        groups: list[list[Reply]] = [[] for _ in requests]
        for reply in sorted(chain(*self.mesh.world.all_gather_object(done)), key=lambda reply: reply.sample):
            groups[reply.request].append(reply)
        return groups

    def only_generate(self) -> InferenceModel:
        """Frees the weights that decoding has its own form of. Afterwards only `generate` may be called."""
        self._inference_model = self._new_inference_model(consume=True)
        return self._inference_model

    def snapshot(self, unfinished: Round | None = None) -> Snapshot:
        """The state, for another thread to write. Unless it is copied, the next update waits for that."""
        assert self.optimizer, "this engine is frozen"
        self._check_finite()
        state, released = self._state(self.weights.owned), threading.Event()
        if worth_copying([shard.view for shards in state.values() for shard in shards.values()]):
            state = {
                group: {
                    name: TensorShard(shard.region, shard.view.to("cpu", copy=True)) for name, shard in shards.items()
                }
                for group, shards in state.items()
            }
        else:
            self._snapshot_released = released
        load = None if self.expert_load is None else self.expert_load.long().tolist()
        counts = StepCounts(self.optimizer.steps, self.optimizer.skipped, load)
        return Snapshot(counts, state, self.weights.trained(self.weights.sizes), unfinished, released)

    def load(self, folder: Path) -> None:
        counts = load_checkpoint(folder, self._state(dict), self.weights.trained(self.weights.sizes))
        if self.optimizer:
            self.optimizer.steps, self.optimizer.skipped = counts.step, counts.skipped
        if counts.expert_load:
            self.expert_load = torch.tensor(counts.expert_load, dtype=torch.float64, device=self.mesh.device)
        self.weights_changed()

    @phase("exporting")
    def export(self, destination: Path, dtype: str = "float32") -> None:
        """With LoRA, the adapter goes beside the merged model."""
        self._check_finite()
        trained = self.weights.trained(self.weights.masters).items()
        tensors = self.weights.gather_to_rank0(
            {name: master for name, master in trained if not name.startswith("ahead.")}
        )
        if self.mesh.is_rank0 and (lora := self.weights.lora):
            export_adapted(destination, self.source, lora, dict(tensors), dtype)
        elif self.mesh.is_rank0:
            export_model(destination, self.source, tensors, dtype)
        next(tensors, None)  # here the other ranks send theirs
        self.mesh.world.barrier()

    def digest(self) -> str:
        """Names the weights, whatever the layout and precision: frozen ones may be held in bf16, so count as that."""
        shards = self.weights.shards(self.weights.owned(self.weights.masters)).items()
        mine = bit_sum((name, p.view if self.weights.trains(name) else p.view.bfloat16()) for name, p in shards)
        return digest(sum(self.mesh.world.all_gather_object(mine)))

    def weights_changed(self) -> None:
        self.weights.refresh()
        self._inference_model = None

    def _update(self, gradients: dict[str, Tensor]) -> Metrics:
        assert self.optimizer, "this engine is frozen"
        with comm_stats.passes(self.mesh.device):
            norm = self.weights.norm(gradients)
        metrics, gated = {"grad_norm": norm.to(self.mesh.device)}, norm
        if self.max_loss is not None:
            numbers = torch.stack([value.double() for value in (self._numbers | metrics).values()])
            metrics["held"] = ~numbers.isfinite().all() | (self._numbers["loss"] > self.max_loss)
            self._early = EarlyValues([*self._numbers.values(), *metrics.values()])
            gated = norm.masked_fill(metrics["held"].to(norm.device), torch.nan)
        lr = self.optimizer.step(self.weights.trained(self.weights.masters), gradients, gated)
        self._earlier_load, self.expert_load = self.expert_load, self._next_load
        self.weights_changed()
        return metrics | {"lr": lr}

    @torch.no_grad()
    @phase("scoring targets")
    def _scores(self, examples: list[Example], read: Reading, width: int) -> list[Tensor]:
        if not examples:
            return []
        counts = [example.target_count for example in examples]
        starts = [0, *accumulate(counts)]
        flat = torch.zeros(starts[-1], width, device=self.mesh.device)

        def record(members: list[int], batch: Batch, values: Tensor) -> None:
            if members and self.mesh.owns_results:
                places = [flat[starts[index] : starts[index + 1]] for index in members]
                torch._foreach_copy_(places, values.split([counts[index] for index in members]))

        with comm_stats.passes(self.mesh.device):
            self._run(examples, read, record)
            return list(self.mesh.world.all_reduce(flat).split(counts))

    def _run(
        self,
        examples: list[Example],
        read: Reading,
        finish: Callable[[list[int], Batch, Tensor], Tensor | None],
        ahead: int = 0,
        routing: RouterLosses | None = None,
    ) -> None:
        """Runs this rank's microbatches. On the last stage, `finish` gets each one's members and what was read."""
        mesh, dims, spec, dtype = self.mesh, self.mesh.dims, self.source.spec, self.compute.dtype
        self._inference_model = None  # the activations need its memory
        sizes = [example.size for example in examples]
        costs = [spec.forward_macs(example.size, example.target_count) for example in examples]
        wanted = 2 * dims.pp if dims.pp > 1 else 1  # a pipeline idles while it fills and drains
        plan = plan_step(sizes, costs, dims.dp, self.compute.micro_tokens, wanted)[mesh.dp_rank]
        comm_stats.work += self.weights.forward_macs([examples[index] for index in chain(*plan)])
        lora, dropout = self.weights.lora, None
        if lora and lora.dropout and self.optimizer and torch.is_grad_enabled():
            dropout = derive_seed(self.source.seed, "dropout", self.optimizer.steps)

        @cache
        def packed(microbatch: int) -> Batch:
            return pack([examples[index] for index in plan[microbatch]], mesh.device, dims.cp * dims.tp)

        def forward(microbatch: int, index: int, x: Tensor | None) -> Tensor | None:
            batch, stage = packed(microbatch), self.weights.stages[index]
            span, *deeper = (
                ContextShard(batch, mesh.cp_group, depth) for depth in range(1 + ahead * stage.is_last_stage)
            )
            out = stage(
                span.tokens if x is None else x,
                span.positions,
                PackedAttention(batch.layout, spec, mesh.device),
                span.target_indices,
                None if dropout is None else to_device(batch.layout.dropout_seeds(dropout)[span.own], mesh.device),
                partial(read, batch, [span, *deeper]),
                [(each.tokens, each.target_indices) for each in deeper],
                routing and routing.hook([examples[index] for index in plan[microbatch]], batch.layout),
            )
            return finish(plan[microbatch], batch, out) if stage.is_last_stage else out

        def buffer(microbatch: int) -> Tensor:
            tokens = len(packed(microbatch).tokens) // (dims.cp * dims.tp)
            return torch.empty(tokens, spec.hidden_size, dtype=dtype, device=mesh.device)

        if torch.is_grad_enabled():
            self.weights.grad_reducer.expect(len(plan))
        with self._fast_path("training" if torch.is_grad_enabled() else "scoring"):
            run_pipeline(mesh.pp_group, dims.interleave, len(plan), forward, buffer)

    @contextmanager
    def _fast_path(self, kind: str) -> Iterator[None]:
        with using(self.compute.kernels or ()):
            yield
        if self.compiler:
            self.compiler.agree((kind, self._adapted))

    def _new_inference_model(self, consume: bool = False) -> InferenceModel:
        if not self._decodes:
            self.compute, self._decodes = (
                with_checked_kernels(self.compute, self.source.spec, self.mesh, decoding=True),
                True,
            )
        view = InferenceModel(self.weights, self.compute.kernels or (), consume)
        if self.compiler and not view.packed:
            for stage in view.stages:
                self.compiler.apply(stage)
        return view

    def _scheduler(self, requests: list[Request], sampling: SamplingConfig) -> Scheduler:
        view = self._inference_model = self._inference_model or self._new_inference_model()
        budget = sampling.cache_gib * 2**30 if sampling.cache_gib else free_share(self.mesh) / 2
        room = min(self.mesh.world.all_gather_object(int(budget / view.bytes_per_token)))
        slots = sampling.batch_size or usual_slots(view.device.type)
        limits = SchedulerLimits(slots, room, min(room, self.compute.micro_tokens // self.mesh.dims.cp))
        scheduler = Scheduler(view, sampling, self.source.stop_tokens, limits)
        longest = max((len(request.prompt) + scheduler.limit(request) for request in requests), default=0)
        if sampling.cache_gib and longest > room:
            raise InputError(
                f"sampling.cache_gib ({sampling.cache_gib:g}) has room for {room:,} tokens, "
                f"but one prompt with its longest reply needs {longest:,}"
            )
        return scheduler

    def _state(self, select: Callable[[dict[str, Tensor]], dict[str, Tensor]]) -> State:
        groups = {
            "model": self.weights.trained(self.weights.masters),
            **(self.optimizer.moments if self.optimizer else {}),
        }
        return {group: self.weights.shards(select(tensors)) for group, tensors in groups.items()}

    def _check_finite(self) -> None:
        if not self.weights.norm(self.weights.trained(self.weights.masters)).isfinite():
            raise RunError("the weights are no longer finite, so they were not saved; try a lower optim.lr")


class BaseModelReference:
    """A policy as it was before its adapters, to serve as the reference without a second copy."""

    def __init__(self, policy: Engine) -> None:
        self.policy = policy

    def logprobs(self, examples: list[Example], temperature: float = 1) -> list[Tensor]:
        with self.policy.as_base():
            return self.policy.logprobs(examples, temperature)
