"""What a run says as it starts and as it ends."""

import math
from typing import TYPE_CHECKING, Any

from drivetrain.checkpoints.description import cautions, describe, notes
from drivetrain.checkpoints.locate import adapter_beside
from drivetrain.config.model import RopeConfig
from drivetrain.console import log, plural
from drivetrain.model.canonical import canonical_shapes
from drivetrain.model.lora import is_adapter
from drivetrain.training.monitoring.clock import Clock
from drivetrain.training.monitoring.incidents import INCIDENTS
from drivetrain.training.monitoring.progress import duration

if TYPE_CHECKING:
    from drivetrain.training.run import Run

_DIVERGED = 1.25  # times its first value, for a loss that training is meant to lower


def log_start(run: "Run") -> None:
    """Says what the run is about to do, and warns of settings that look unintended."""
    config, source, data, compute, dims = run.config, run.source, run.data, run.compute, run.mesh.dims
    step, total = run.step, run.total_steps
    spec, lora, epochs = source.spec, config.lora, total / (data.batches_per_epoch * config.steps_per_round)
    data.announce(epochs, spec.context_length)
    if not (config.optim.lr or config.vision.lr):
        log.warning("optim.lr is 0, so the weights will not change")
    log.info(f"{source.name}: {describe(source)}")
    for note in notes(source):
        log.info(note)
    for caution in cautions(source):
        log.warning(caution)
    if lora.rank:
        sizes = {name: math.prod(size) for name, size in canonical_shapes(spec, lora).items() if is_adapter(name)}
        targets = dict.fromkeys(name.split(".")[-3] for name in sizes if name.endswith(".lora_A.weight"))
        log.info(f"LoRA of rank {lora.rank} on {', '.join(targets)}: {sum(sizes.values()):,} parameters are trained")
        if spec.transformers and spec.transformers.has_experts:
            log.info("The routed experts of a transformers model get no adapters")
        if ids := spec.trained_ids:
            log.info(f"It also trains the rows of {' '.join(source.tokenizer.convert_ids_to_tokens(ids)):.200}")
        if not source.weights:
            log.warning("lora leaves these random weights frozen, which suits only a timing; no adapter is exported")
        elif config.model.rope != RopeConfig():
            other = ", or use model/" if config.run.export_merged else ""
            log.warning(f"PEFT does not read an adapter's rope settings, so load its base with the same{other}")
    log.info(f"{compute.describe(spec)}; microbatches of {compute.micro_tokens:,} tokens")
    if dims.processes > 1:
        log.info(dims.describe())
    for name, own in dims.roles:
        log.info(f"{name}, from rank {dims.role_ranks[name][0]}: {own.describe()}")
    resuming = f"; resuming after step {step}" if step else ""
    steps = f"{plural(total, 'step')} of up to {plural(config.train.batch_size, 'example')}"
    log.info(f"{steps}, {epochs:.3g} {'epoch' if epochs == 1 else 'epochs'}{resuming}")


def log_summary(run: "Run", clock: Clock, again: float | None) -> None:
    """Says how the run went. `again` is the final loss on the examples of the first step."""
    folder, lines, total = run.folder, run.metrics.lines, run.total_steps - run.data.start_step
    if steps := run.metrics.steps():
        seconds, tokens = (sum(line[key] for line in steps) for key in ("seconds", "tokens"))
        speed, first = f"in {duration(seconds)}, at {tokens / seconds:,.0f} tokens/s", steps[0]["loss"]
        log.info(f"Finished {plural(total, 'step')} {speed}.{_change(lines, first, again)}")
        if first is not None and again is not None and not again <= _DIVERGED * first + 0.1:
            log.warning(
                f"the run has diverged: the loss on its first step's examples rose from {first:.4f} to {again:.4f}. "
                "The model is likely worse than its source; try a lower optim.lr"
            )
    lost = {"waiting for other ranks": clock.waited} | {n: clock.totals[n] for n in ("saving", "restarts", "replays")}
    whole = sum(clock.totals.values())
    if shares := [f"{seconds / whole:.1%} to {name}" for name, seconds in lost.items() if seconds > whole / 1000]:
        log.info(f"Of {duration(whole)} in all, it lost {', '.join(shares)}.")
    if skips := sum("skipped" in line for line in steps):
        log.warning(f"{skips:,} of the {plural(total, 'step')} had bad numbers and made no update; see {INCIDENTS}")
    if idle := total - run.policy().updates - skips:
        log.warning(f"{idle:,} of the {plural(total, 'step')} made no update, because {run.idle_reason}")
    if folder.best_export:
        log.info(f"The best model by validation is in {folder.best_export}")
    if (adapter := adapter_beside(folder.model)).exists():
        log.info(f"The adapter is in {adapter}")
    if run.config.run.export_merged:
        log.info(f"The model is in {folder.model}")


def _change(lines: list[dict[str, Any]], first: float | None, again: float | None) -> str:
    """A sentence on what training changed. It compares only scores of the same examples."""
    held = [line["eval"] for line in lines if line.get("split") == "valid"]
    names = {"reward": "reward", "loss": "loss", "chrf": "chrF", "round_trip": "round trip"}
    for key, name in names.items() if len(held) > 1 else ():
        if held[0].get(key) is not None and held[-1].get(key) is not None:
            return f" The validation {name} went from {held[0][key]:.4f} to {held[-1][key]:.4f}."
    if first is None or again is None:
        return ""
    return f" On the first step's examples, the loss went from {first:.4f} to {again:.4f}."
