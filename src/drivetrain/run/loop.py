"""One training run. Resuming, saving, evaluating and exporting are written here once, for every recipe."""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from drivetrain.config.sections import TrainingConfig
from drivetrain.console import log, plural
from drivetrain.data.dataset import Dataset
from drivetrain.data.example import Example
from drivetrain.data.order import Order
from drivetrain.engine.engine import Engine, Metrics
from drivetrain.engine.hardware import Compute, choose_compute, hardware_name
from drivetrain.engine.schedule import Schedule
from drivetrain.errors import InputError, RunError
from drivetrain.formats.source import Source
from drivetrain.formats.storage import checksum, sync
from drivetrain.run.folder import RunFolder
from drivetrain.run.metrics import MetricsLog, read_values
from drivetrain.run.progress import Progress, duration, summary

Evaluate = Callable[[list[Example]], Metrics]

# What a resumed run must find as it was, by its key among the recorded fingerprints.
_INPUTS = {
    "config": "the model's config",
    "data": "the data, the tokenizer or the chat template",
    "reference": "the reference model",
}


def training_order(config: TrainingConfig, data: Dataset) -> Order:
    seed = config.train.seed if config.data.shuffle else None
    return Order(data.train, config.data.weights, config.train.batch_size, seed)


class Run:
    def __init__(self, config: TrainingConfig, folder: RunFolder, source: Source, data: Dataset) -> None:
        self.config, self.folder, self.source, self.data = config, folder, source, data
        self.order = training_order(config, data)
        self.total = config.train.steps or math.ceil(round((config.train.epochs or 1) * self.order.steps_per_epoch, 9))
        self.schedule = Schedule(config.optim, self.total)
        self.step = max(folder.saved_steps(), default=0)
        self.compute = self._compute()
        self._fingerprints: dict[str, str] = {}
        self._pending: Metrics = {}
        self._unchanged("config", checksum(source.folder / "config.json"))
        self._unchanged("data", data.fingerprint())
        self._announce()

    def policy(self) -> Engine:
        """The model to train, as the last checkpoint left it."""
        return Engine(
            self.source, self.compute, self.schedule, self.folder.checkpoint(self.step) if self.step else None
        )

    def frozen(self, source: Source) -> Engine:
        self._unchanged("reference", source.fingerprint())
        return Engine(source, self.compute)

    def steps(self, policy: Engine, evaluate: Evaluate) -> Iterator[list[Example]]:
        """Yields each step's examples. The loop's body updates the policy, and passes its metrics to `log`."""
        settings = self.config.run
        automatic = {"hardware": hardware_name(self.compute.device)}
        automatic |= {key: getattr(self.compute, key) for key in self._automatic_keys()}
        self.folder.begin({"total_steps": self.total, "automatic": automatic, "fingerprints": self._fingerprints})
        metrics = MetricsLog(self.folder.metrics, self.step)
        last, clock = min(settings.stop_at or self.total, self.total), time.perf_counter()

        with Progress("step", self.step, self.total) as progress:
            while self.step < last:
                self.step += 1
                examples = self.order.batch(self.step)
                yield examples
                line = self._step_line(examples)
                line["seconds"], clock = (now := time.perf_counter()) - clock, now
                metrics.append(line)
                progress.update(self.step, line["tokens"], summary(line))

                if self._due(settings.eval_every, self.total):
                    self._evaluate(policy, evaluate, metrics)
                if self._due(settings.save_every, last):
                    sync(metrics.path)  # a checkpoint is never ahead of its metrics
                    policy.save(self.folder.checkpoint(self.step))
                    self.folder.prune()
        self._close(policy, metrics)

    def log(self, *metrics: Metrics) -> None:
        for group in metrics:
            self._pending |= group

    def _due(self, every: int, last: int) -> bool:
        return self.step == last or bool(every and self.step % every == 0)

    def _step_line(self, examples: list[Example]) -> dict[str, Any]:
        values, self._pending = self._finite(self._pending, examples), {}
        tokens, targets = sum(e.size for e in examples), sum(e.target_count for e in examples)
        return {"step": self.step, **values, "tokens": tokens, "targets": targets}

    def _finite(self, metrics: Metrics, examples: list[Example]) -> dict[str, float]:
        values = read_values(metrics)
        if bad := [name for name, value in values.items() if not math.isfinite(value)]:
            saved = self.folder.saved_steps()
            raise RunError(
                f"step {self.step}: {bad[0]} is {values[bad[0]]}, on a batch that starts at {examples[0].origin}. "
                f"{f'The checkpoint of step {saved[-1]} is intact' if saved else 'Nothing was saved'}; "
                "try a lower optim.lr in a new run.dir"
            )
        return values

    def _evaluate(self, policy: Engine, evaluate: Evaluate, metrics: MetricsLog) -> None:
        for split, examples in (("valid", self.data.valid), ("test", self.data.test * (self.step == self.total))):
            if examples:
                values = self._finite(evaluate(examples), examples)
                line = {"step": self.step, "split": split, "eval": values}
                log.info(f"step {self.step}, {split}: {summary(values)}")
                if split == "valid" and self.config.run.keep_best and values["loss"] < metrics.best_loss():
                    policy.export(self.folder.best, self.config.run.export_dtype)
                    line["best"] = True
                metrics.append(line)

    def _close(self, policy: Engine, metrics: MetricsLog) -> None:
        if self.step < self.total:
            log.info(f"Stopped after step {self.step} of {self.total}. Run it again without run.stop_at to go on.")
            return
        policy.export(self.folder.model, self.config.run.export_dtype)
        if steps := metrics.steps():
            seconds, tokens = (sum(line[key] for line in steps) for key in ("seconds", "tokens"))
            log.info(
                f"Finished {plural(self.total, 'step')} in {duration(seconds)}, at {tokens / seconds:,.0f} tokens/s. "
                f"The loss went from {steps[0]['loss']:.4f} to {steps[-1]['loss']:.4f}."
            )
        if self.folder.best.exists():
            log.info(f"The best model by validation loss is in {self.folder.best}")
        log.info(f"The model is in {self.folder.model}")

    def _automatic_keys(self) -> list[str]:
        return [key for key in ("precision", "micro_tokens") if getattr(self.config.train, key) in ("auto", None)]

    def _compute(self) -> Compute:
        """A resumed run keeps its automatic choices, while the hardware and the settings behind them are the same."""
        settings, record = self.config.train, self.folder.record
        compute = choose_compute(settings, self.source.shape)
        if not record or record["automatic"]["hardware"] != hardware_name(compute.device):
            return compute
        if any(record["train"][key] != getattr(settings, key) for key in ("precision", "recompute")):
            return compute
        return replace(
            compute, **{k: record["automatic"][k] for k in self._automatic_keys() if k in record["automatic"]}
        )

    def _unchanged(self, what: str, fingerprint: str) -> None:
        self._fingerprints[what] = fingerprint
        if self.step and self.folder.record["fingerprints"].get(what, fingerprint) != fingerprint:
            raise InputError(
                f"{_INPUTS[what]} changed since the run in {self.folder.path} began, so it cannot be resumed. "
                "Undo the change, or choose another run.dir"
            )

    def _announce(self) -> None:
        config, shape, order = self.config, self.source.shape, self.order
        epochs = self.total / order.steps_per_epoch
        if order.weighted:
            for source, examples, count in zip(config.data.train, order.sources, order.counts, strict=True):
                log.info(f"{source.path}: each example is seen about {epochs * count / len(examples):.3g} times")
        longest = max(len(sequence.tokens) for part in order.sources for e in part for sequence in e.sequences)
        if longest > shape.context_length:
            log.warning(f"an example has {longest:,} tokens, but the model's context is {shape.context_length:,}")
        if not config.optim.lr:
            log.warning("optim.lr is 0, so the weights will not change")
        log.info(f"{self.source.name}: {self.source.describe()}")
        log.info(f"{self.compute.describe(shape)}; microbatches of {self.compute.micro_tokens:,} tokens")
        resuming = f"; resuming after step {self.step}" if self.step else ""
        log.info(
            f"{plural(self.total, 'step')} of up to {config.train.batch_size} examples, {epochs:.3g} epochs{resuming}"
        )
