"""The engine: forward and backward passes, optimizer steps, scoring, generation and saving."""

import gc
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from math import inf
from pathlib import Path
from typing import TypeVar

import torch
from torch import Tensor

from drivetrain.activity import phase
from drivetrain.checkpoints.export import ExportSettings
from drivetrain.checkpoints.run_checkpoint import has_own_head
from drivetrain.checkpoints.sharded import Snapshot, StepCounts
from drivetrain.checkpoints.source import ModelSource
from drivetrain.config.lora import LoraConfig
from drivetrain.config.sections import SamplingConfig
from drivetrain.console import log
from drivetrain.data.example import Example
from drivetrain.data.step_batch import StepBatch, has_images
from drivetrain.engine.allocator import keep_freed_memory, limit_onednn_cache
from drivetrain.engine.backbone_check import checked_decoding, checked_spec, checked_with_images
from drivetrain.engine.compilation import Compiler
from drivetrain.engine.decoding import gather_replies, make_scheduler, own_replies
from drivetrain.engine.exporting import export_weights
from drivetrain.engine.hardware import ComputeSettings, is_out_of_memory, should_copy_to_host
from drivetrain.engine.kernel_selection import with_checked_kernels
from drivetrain.engine.losses import Loss
from drivetrain.engine.model_setup import set_up_model
from drivetrain.engine.optimizer import make_optimizer
from drivetrain.engine.out_of_memory import changes, with_less_memory
from drivetrain.engine.passes import FinalStates, HeadFn, run_passes
from drivetrain.engine.rank_share import RankShare
from drivetrain.engine.router_losses import RouterLosses, bias_changes
from drivetrain.engine.saved_state import (
    ReadState,
    check_finite,
    copy_to_host,
    load_state,
    overwrite_state,
    state_of,
    weights_digest,
)
from drivetrain.engine.schedule import LrSchedule
from drivetrain.engine.step_result import LaterValues, Metrics, StepResult
from drivetrain.engine.target_scores import TargetScores
from drivetrain.errors import InputError
from drivetrain.generation.inference_model import InferenceModel, StaticDecoding
from drivetrain.generation.request import OnToken, Reply, Request, Turns
from drivetrain.kernels.devices import widest_float
from drivetrain.kernels.dispatch import using
from drivetrain.model.decoder import Decoder
from drivetrain.model.image_encoder import ImageEncoder
from drivetrain.model.lora import without_adapters
from drivetrain.model.spec import ModelSpec
from drivetrain.model.transformers_backbone.build import without_kernel_packages
from drivetrain.parallel.comm_stats import comm_stats
from drivetrain.parallel.group import Group
from drivetrain.parallel.mesh import Mesh
from drivetrain.parallel.weights import ParallelModel
from drivetrain.seeds import derive_seed

Result = TypeVar("Result")


class Engine:
    """Holds one model's weights and optimizer on a mesh, and runs training steps, scoring and generation on them.

    Every rank makes the same calls with the same examples, and gets the same results. Of a `StepBatch`, it reads only
    its own examples.
    """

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
        """Loads the model. Without a schedule it is frozen. A checkpoint replaces the weights that are trained."""
        if compute.device.type == "cpu":
            keep_freed_memory()
            limit_onednn_cache()
        source.device = compute.device
        has_frozen = lora or source.spec.config
        read = source.reader() if has_frozen or not checkpoint else None  # this checks the files before memory is taken
        if checkpoint and has_own_head(checkpoint):
            source.untie()
        self.source, self.mesh = source, mesh or Mesh(compute.device)
        self.compute = with_checked_kernels(compute, source.spec, self.mesh)
        self.compiler = Compiler(compute.precision, self.mesh) if compute.compile else None
        trained, has_masters = schedule is not None, not schedule or schedule.settings.master_weights
        self.model = ParallelModel(source.spec, self.mesh, compute.dtype, trained, compute.offload, lora, has_masters)
        self.optimizer = make_optimizer(self.model, schedule, source) if schedule else None
        self.expert_load: Tensor | None = None
        """Tokens routed to each expert in the previous step, for the global load-balancing loss."""
        self._next_load: Tensor | None = None
        self._routed: list[RouterLosses] = []  # the passes since the last step whose load moves the expert biases
        self._adapters_enabled, self._decoding_checked, self._has_gradients = True, False, False
        self.on_out_of_memory: Callable[[ComputeSettings, str, bool], None] = lambda compute, what, _: log.warning(what)
        """Gets the settings for the next try, a message, and whether the engine can make that try by itself."""
        self._inference_model: InferenceModel | None = None
        self._static_decoding: StaticDecoding | None = None
        self._snapshot_released: threading.Event | None = None  # set once a snapshot has no more use for the state
        self.set_compute(self.compute)
        if (tower := self.model.tower) and source.has_tokenizer:
            is_changed = source.vision.train != "none" and (schedule or checkpoint)
            cache = None if is_changed else source.image_features
            self.model.encoder = ImageEncoder(tower, source.image_loader, cache, compute.dtype)
        if read:
            # Random values are drawn on the host, at about 8 s a billion on one core.
            drawn = source.weights is None
            threads = torch.get_num_threads() if drawn and compute.device.type != "cpu" else 1
            self.model.load_weights(read, threads, not checkpoint, drawn)
            self.model.load_quantized(source.initial.stored_matrix, source.initial.factors)
            self.weights_changed()
        if checkpoint:
            self.load(checkpoint)
        if source.spec.transformers and not source.spec.transformers.checked:
            self._configure(checked_spec(self.model))
        if source.has_tokenizer and source.processor and source.processor.used:
            self._accept_images()

    @property
    def updates(self) -> int:
        """The steps that have changed the weights."""
        return self.optimizer.steps - self.optimizer.skipped if self.optimizer else 0

    def set_compute(self, compute: ComputeSettings) -> None:
        """Takes other settings for the microbatches and their activations. All ranks must take the same."""
        self.compute = compute
        for module in self.model.modules:
            set_up_model(module, compute, self.mesh)
            if self.compiler and isinstance(module, Decoder):
                self.compiler.apply(module)

    @property
    def share(self) -> RankShare:
        """This rank's share of a batch, at the present size of a microbatch."""
        return RankShare(self.model, self.compute.micro_tokens)

    @phase("the forward and backward passes")
    def forward_backward(self, examples: Sequence[Example], loss: Loss) -> Metrics:
        """Adds the gradient of the loss over all the examples, and returns its means. Without grad, only those."""
        metrics = self._within_memory(examples, partial(self._forward_backward, examples, loss))
        self._has_gradients |= torch.is_grad_enabled()
        return metrics

    def _forward_backward(self, examples: Sequence[Example], loss: Loss) -> Metrics:
        found, mesh = self.share.counts(examples, loss.counts), self.mesh
        counts = {name: max(count, 1) for name, count in found.items() if count or name in loss.weights}
        weights = {name: weight for name, weight in loss.weights.items() if name in counts}
        routers = RouterLosses(self.source.spec, mesh, loss.moe, counts, self.expert_load) if loss.moe else None
        names = [name for name in counts if not (routers and name in routers.names)]
        totals = torch.zeros(len(names), dtype=widest_float(mesh.device), device=mesh.device)
        grads = loss.logprob_grads(counts)

        def objective(final: FinalStates) -> Tensor:
            values, further = final.for_loss(loss, grads)
            batch = replace(final.batch, columns=final.batch.columns | further)
            # A rank without examples still runs backward, because others may wait on its collectives.
            sums = loss.sums(values, batch) if final.example_indices else dict.fromkeys(names, values.sum())
            shares = {name: sums[name] / counts[name] for name in names}
            if final.owns_results:
                totals.add_(torch.stack([share.detach() for share in shares.values()]))
            return torch.stack([weight * shares[name] for name, weight in weights.items() if name in names]).sum()

        with comm_stats.passes(mesh.device):
            self._run_passes(examples, objective, loss.mtp_depth, routers)
            means = dict(zip(names, mesh.world.all_reduce(totals), strict=True))
            means |= routers.metrics() if routers else {}
        if routers and routers.settings.balance_over == "step":
            self._next_load = routers.load
        if routers and routers.settings.bias_rate and torch.is_grad_enabled():
            self._routed.append(routers)
        return {"loss": sum(weight * means[name] for name, weight in weights.items()), **means}

    def step(self, losses: Metrics | None = None, max_loss: float = inf) -> StepResult:
        """Updates the weights with the gradients added since the last step.

        The device leaves the update out if the gradient is not finite. Given the `losses` of `forward_backward`, it
        also does if one of those is not finite, or if the loss is above `max_loss`.
        """
        if self._snapshot_released:
            with phase("saving"):
                self._snapshot_released.wait()
            self._snapshot_released = None
        with phase("the update"):
            return self._update(self.model.reduce_gradients(), losses, max_loss)

    def rewind_step(self, result: StepResult) -> None:
        """After a step that was not applied, takes back its count, so that it can be taken again."""
        assert self.optimizer and not result.applied
        self.optimizer.steps -= 1
        self.source.image_features.clear()  # the fault may have been the tower's
        self.expert_load = self._next_load = result.last_expert_load

    def probe(self, examples: Sequence[Example], loss: Loss) -> Metrics:
        """The means and the gradient's norm, with no update. It consumes any gradients added before."""
        load, metrics = self._next_load, self.forward_backward(examples, loss)
        self._next_load, self._routed, self._has_gradients = load, [], False
        return metrics | {"grad_norm": self.model.norm(self.model.reduce_gradients()).to(self.mesh.device)}

    def skip(self) -> Metrics:
        """Counts a step that has no examples: the learning rate's schedule moves on, and nothing else does."""
        assert self.optimizer, "this engine is frozen"
        return {"loss": None, "grad_norm": None, "lr": self.optimizer.skip()}

    @torch.no_grad()
    def evaluate(
        self,
        examples: Sequence[Example],
        loss: Loss,
        prepare: Callable[[Sequence[Example]], Sequence[Example]] = lambda part: part,
    ) -> Metrics:
        """The means of `forward_backward`, with no gradient. `prepare` adds the columns to each of a set's `parts`."""
        sums: Metrics = {}
        counts = Counter[str]()
        for part in map(prepare, self.share.parts(examples)):
            means = self.forward_backward(part, loss)
            if len(part) == len(examples):
                return means
            own = {name: count for name, count in self.share.counts(part, loss.counts).items() if count}
            sums |= {name: sums.get(name, 0) + means[name] * count for name, count in own.items()}
            counts.update(own)
        means = {name: total / counts[name] for name, total in sums.items()}
        return {"loss": sum(weight * means[name] for name, weight in loss.weights.items() if name in means), **means}

    def logprobs(self, examples: list[Example], temperature: float = 1) -> list[Tensor]:
        """For each example, the log-probability of each of its targets."""
        return [values.squeeze(1) for values in self._scores(examples, lambda final: final.logprobs(temperature), 1)]

    def scores(self, examples: list[Example]) -> list[Tensor]:
        """For each example, a classifier's scores at its targets, as [targets, labels]."""
        return self._scores(examples, FinalStates.scores, self.source.spec.num_labels)

    def final_states(self, examples: list[Example]) -> list[Tensor]:
        """For each example, what the head gets at its targets, as [targets, hidden_size]."""
        found = self._scores(examples, FinalStates.states, self.source.spec.hidden_size)
        return [states.to(self.compute.dtype) for states in found]

    def topk_logprobs(self, examples: list[Example], count: int, below: int) -> list[tuple[Tensor, Tensor]]:
        """For each example, the likeliest ids below a limit at each of its targets, and their log-probabilities."""
        found = self._scores(examples, lambda final: final.topk(count, below), 2 * count)
        return [(values[:, :count].int(), values[:, count:]) for values in found]

    def own_logprobs(self, batch: StepBatch) -> dict[int, Tensor]:
        """`logprobs` for this rank's examples, by index. No value leaves its data-parallel replica."""
        found = self._own_scores(batch, lambda final: final.logprobs(1), 1)
        return {index: values.squeeze(1) for index, values in found.items()}

    def own_final_states(self, batch: StepBatch) -> dict[int, Tensor]:
        """`final_states` for this rank's examples, likewise."""
        found = self._own_scores(batch, FinalStates.states, self.source.spec.hidden_size)
        return {index: states.to(self.compute.dtype) for index, states in found.items()}

    def own_topk_logprobs(self, batch: StepBatch, count: int, below: int) -> dict[int, tuple[Tensor, Tensor]]:
        """`topk_logprobs` for this rank's examples, likewise."""
        found = self._own_scores(batch, lambda final: final.topk(count, below), 2 * count)
        return {index: (values[:, :count].int(), values[:, count:]) for index, values in found.items()}

    @contextmanager
    def as_base(self) -> Iterator[None]:
        """Within this, the adapters do nothing."""
        self._adapters_enabled = False
        try:
            with without_adapters(self.model.stages):
                yield
        finally:
            self._adapters_enabled = True

    @phase("generation")
    def generate(
        self, requests: list[Request], sampling: SamplingConfig, watch: OnToken = None, turns: Turns | None = None
    ) -> list[list[Reply]]:
        """Each request's replies, from the current weights. `watch` sees this rank's, each time that one has grown.

        With `turns`, a reply that has stopped may be given more tokens, and go on after them.
        """
        if any(request.images for request in requests):
            self._accept_images()
        self._inference_model = self._inference_model or self._new_inference_model()
        scheduler = make_scheduler(
            self._inference_model, requests, sampling, self.source.stop_tokens, self.compute, turns
        )
        with self._using_fast_kernels("decoding"):
            own = own_replies(scheduler, requests, watch, self.mesh)
        return gather_replies(own, len(requests), self.mesh)

    def convert_to_inference(self) -> InferenceModel:
        """Frees the weights that decoding has its own form of. Afterwards only `generate` may be called."""
        self._inference_model = self._new_inference_model(consume=True)
        return self._inference_model

    def snapshot(self, extras: dict[str, Callable[[Path], None]]) -> Snapshot:
        """This rank's state, for another thread to write. Unless it is copied, the next update waits for that."""
        assert self.optimizer, "this engine is frozen"
        check_finite(self.model)
        state, released = state_of(self.model, self.optimizer, owned=True), threading.Event()
        if should_copy_to_host([shard.view for shards in state.values() for shard in shards.values()]):
            copy_to_host(state)
        else:
            self._snapshot_released = released
        load = None if self.expert_load is None else self.expert_load.long().tolist()
        counts = StepCounts(self.optimizer.steps, self.optimizer.skipped, load, self.optimizer.inherited)
        return Snapshot(counts, state, self.model.trainable(self.model.canonical_shapes), extras, released)

    def load(self, folder: Path) -> None:
        """Loads a checkpoint, which any layout may have written."""
        counts = load_state(self.model, self.optimizer, folder)
        if counts.expert_load:
            device = self.mesh.device
            self.expert_load = torch.tensor(counts.expert_load, dtype=widest_float(device), device=device)
        self.weights_changed()

    @phase("loading")
    def take_over(self, read: ReadState, updates: int) -> None:
        """Takes master weights and moments from another trainer's Adam, which has made that many updates."""
        assert self.optimizer, "this engine is frozen"
        self.optimizer.inherited = updates
        overwrite_state(self.model, self.optimizer, read)
        self.weights_changed()

    @phase("exporting")
    def export(self, destination: Path, settings: ExportSettings | None = None) -> None:
        """Writes the model as Hugging Face's libraries load it."""
        check_finite(self.model)
        export_weights(self.model, self.source, destination, settings or ExportSettings())

    def digest(self) -> str:
        """A short hash of the weights, the same under any layout and precision."""
        return weights_digest(self.model)

    def weights_changed(self) -> None:
        """Brings the working copies up to date with the master weights."""
        self.model.sync_working_weights()
        self._inference_model = None

    def _configure(self, spec: ModelSpec) -> None:
        """Takes a checked spec, and leaves it with the source, so that another engine need not check again."""
        self.source.spec, self._inference_model = spec, None
        self.model.configure(spec)
        self.compute = with_checked_kernels(self.compute, spec, self.mesh)

    def _accept_images(self) -> None:
        """Refuses a model that takes no images, and checks a transformers model with one, if that is yet to be done."""
        spec, processor = self.model.spec, self.source.processor
        if not (spec.vision and processor):
            raise InputError(f"there are images, and {self.source.name} takes only text")
        if spec.transformers and not spec.vision.checked:
            known = self.source.spec
            self._configure(
                known if known.vision and known.vision.checked else checked_with_images(self.model, processor)
            )

    def _update(self, gradients: dict[str, Tensor], losses: Metrics | None = None, max_loss: float = inf) -> StepResult:
        assert self.optimizer, "this engine is frozen"
        with comm_stats.passes(self.mesh.device):
            norm = self.model.norm(gradients)
        metrics = (losses or {}) | {"grad_norm": norm.to(self.mesh.device)}
        applied = torch.stack([value.to(widest_float(value.device)) for value in metrics.values()]).isfinite().all()
        if losses:
            applied &= losses["loss"] <= max_loss
        values = LaterValues(metrics | {"applied": applied})
        gated = norm.masked_fill(~applied.to(norm.device), torch.nan)  # the optimizer then changes nothing
        lr = self.optimizer.step(self.model.trainable(self.model.masters), gradients, gated)
        if self._routed:
            self.model.add_to_expert_biases(bias_changes(self._routed, applied))
            self._routed = []
        result = StepResult(lr, values, self.expert_load)
        self.expert_load, self._has_gradients = self._next_load, False
        self.weights_changed()
        return result

    def _scores(self, examples: Sequence[Example], read: HeadFn, width: int) -> list[Tensor]:
        """For each example, [targets, width]: what `read` makes of its final states. Every rank gets them all."""
        whole = list(examples)
        counts = {index: example.target_count for index, example in enumerate(whole)}
        return list(self._collect_scores(whole, counts, read, width, [self.mesh.world]).values()) if whole else []

    def _own_scores(self, batch: StepBatch, read: HeadFn, width: int) -> dict[int, Tensor]:
        """`_scores` for this rank's examples, by index."""
        mesh, indices = self.mesh, self.share.indices(batch)
        self.share.sum_over(batch, lambda own: {})  # here all ranks learn of an example that cannot be read
        counts = {index: batch[index].target_count for index in indices}
        return self._collect_scores(batch, counts, read, width, [mesh.tp_group, mesh.cp_group, mesh.pp_group])

    @torch.no_grad()
    @phase("scoring targets")
    def _collect_scores(
        self, examples: Sequence[Example], counts: dict[int, int], read: HeadFn, width: int, groups: list[Group]
    ) -> dict[int, Tensor]:
        """The scores of the examples whose numbers of targets are given, from whichever rank of the groups has them."""
        scores = TargetScores(counts, read, width, self.mesh.device)
        with comm_stats.passes(self.mesh.device):
            self._within_memory(examples, partial(self._run_passes, examples, scores.record))
            return scores.all_reduce(groups)

    def _within_memory(self, examples: Sequence[Example], attempt: Callable[[], Result]) -> Result:
        """Makes an attempt at the examples, and after each lack of memory another that needs less.

        It cannot where other ranks or FSDP are in the middle of the pass, or where earlier gradients would be lost.
        """
        while True:
            try:
                return attempt()
            except (MemoryError, RuntimeError) as error:
                spec, dims, training = self.model.spec, self.mesh.dims, torch.is_grad_enabled()
                if not (is_out_of_memory(error) and (less := with_less_memory(self.compute, spec, dims, examples))):
                    raise
                can_retry = dims.workers == 1 and not self.compute.offload and not (training and self._has_gradients)
                self.on_out_of_memory(less, f"out of memory; the next try has {changes(self.compute, less)}", can_retry)
                if not can_retry:
                    raise
            if training:
                self.model.discard_gradients()
            gc.collect()  # the failed pass's graph
            self.set_compute(less)

    def _run_passes(
        self, examples: Sequence[Example], head_fn: HeadFn, mtp_depth: int = 0, routers: RouterLosses | None = None
    ) -> None:
        if has_images(examples):
            self._accept_images()
        self._inference_model = None  # the activations need its memory
        training, lora, seed = torch.is_grad_enabled(), self.model.lora, None
        drops = (lora and lora.dropout) or self.model.spec.dropout or self.model.spec.attention_dropout
        if training and drops and self.optimizer:
            seed = derive_seed(self.source.seed, "dropout", self.optimizer.steps)
        with self._using_fast_kernels("training" if training else "scoring"):
            run_passes(self.model, examples, self.compute, head_fn, mtp_depth, routers, seed)

    @contextmanager
    def _using_fast_kernels(self, kind: str) -> Iterator[None]:
        """Enables the fast kernels. Afterwards the ranks agree on whether this kind of pass may stay compiled."""
        is_plain = self.model.spec.transformers and (self.compute.precision == "fp32" or not self.compute.kernels)
        with using(self.compute.kernels or ()), without_kernel_packages() if is_plain else nullcontext():
            yield
        if self.compiler:
            self.compiler.sync_fallback((kind, self._adapters_enabled))

    def _new_inference_model(self, consume: bool = False) -> InferenceModel:
        if not self._decoding_checked:
            self.compute = with_checked_kernels(self.compute, self.source.spec, self.mesh, decoding=True)
            self._decoding_checked = True
        if (running := self.model.spec.transformers) and not running.kv_cache and not self._static_decoding:
            self._static_decoding = checked_decoding(self.model)
        model = InferenceModel(self.model, self.compute.kernels or (), consume, self._static_decoding)
        if self.compiler and not model.packed:
            for stage in (stage for stage in model.stages if isinstance(stage, Decoder)):
                self.compiler.apply(stage)
        return model
