"""What a run says as it starts and as it ends."""

import math
from typing import Any

from drivetrain.config.commands import TrainingConfig
from drivetrain.config.sections import Rope
from drivetrain.console import log, plural
from drivetrain.engine.hardware import Compute
from drivetrain.formats.export import adapter_beside
from drivetrain.formats.source import Source
from drivetrain.model.lora import is_adapter
from drivetrain.model.parts import canonical_shapes
from drivetrain.parallel.grid import Grid
from drivetrain.run.clock import Clock
from drivetrain.run.feed import Feed
from drivetrain.run.folder import RunFolder
from drivetrain.run.incidents import INCIDENTS
from drivetrain.run.progress import duration


def announce(
    config: TrainingConfig, source: Source, data: Feed, compute: Compute, grid: Grid, step: int, total: int
) -> None:
    shape, lora, epochs = source.shape, config.lora, total / (data.batches_per_epoch * config.steps_per_batch)
    data.announce(epochs, shape.context_length)
    if not config.optim.lr:
        log.warning("optim.lr is 0, so the weights will not change")
    log.info(f"{source.name}: {source.describe()}")
    for caution in source.cautions():
        log.warning(caution)
    if lora.rank:
        count = sum(math.prod(size) for name, size in canonical_shapes(shape, lora).items() if is_adapter(name))
        log.info(f"LoRA of rank {lora.rank} on {', '.join(lora.targets)}: {count:,} parameters are trained")
        if not source.weights:
            log.warning("lora leaves these random weights frozen, which suits only a timing; no adapter is exported")
        elif config.model.rope != Rope():
            log.warning("an adapter cannot record model.rope, so load its base with the same settings, or use model/")
    log.info(f"{compute.describe(shape)}; microbatches of {compute.micro_tokens:,} tokens")
    if grid.workers > 1:
        log.info(grid.describe())
    resuming = f"; resuming after step {step}" if step else ""
    steps = f"{plural(total, 'step')} of up to {plural(config.train.batch_size, 'example')}"
    log.info(f"{steps}, {epochs:.3g} {'epoch' if epochs == 1 else 'epochs'}{resuming}")


def conclude(folder: RunFolder, steps: list[dict[str, Any]], total: int, updates: int, clock: Clock) -> None:
    if steps:
        seconds, tokens = (sum(line[key] for line in steps) for key in ("seconds", "tokens"))
        what = "reward" if "reward" in steps[0] else "loss"
        values = [line[what] for line in steps if line[what] is not None]
        change = f" The {what} went from {values[0]:.4f} to {values[-1]:.4f}." if values else ""
        log.info(
            f"Finished {plural(total, 'step')} in {duration(seconds)}, at {tokens / seconds:,.0f} tokens/s.{change}"
        )
    lost = {"waiting for other ranks": clock.waited} | {n: clock.totals[n] for n in ("saving", "restarts", "replays")}
    whole = sum(clock.totals.values())
    if shares := [f"{seconds / whole:.1%} to {name}" for name, seconds in lost.items() if seconds > whole / 1000]:
        log.info(f"Of {duration(whole)} in all, it lost {', '.join(shares)}.")
    if skips := sum("skipped" in line for line in steps):
        log.warning(f"{skips:,} of the {plural(total, 'step')} had bad numbers and made no update; see {INCIDENTS}")
    if idle := total - updates - skips:
        why = "their trees gave no example" if folder.config.recipe == "selfplay" else "the rewards tied"
        log.warning(f"{idle:,} of the {plural(total, 'step')} made no update, because {why}")
    if folder.best.exists():
        log.info(f"The best model by validation is in {folder.best}")
    if (adapter := adapter_beside(folder.model)).exists():
        log.info(f"The adapter is in {adapter}")
    log.info(f"The model is in {folder.model}")
