"""TensorBoard and Weights & Biases, which get copies of the numbers in `metrics.jsonl`."""

import hashlib
import importlib.util
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from drivetrain.config.run import RunConfig
from drivetrain.errors import InputError, StopRequested, first_line
from drivetrain.training.folder import RunFolder

Sink = Callable[[int, dict[str, float]], None]


def check_sinks(settings: RunConfig) -> None:
    """Raises if the package of a configured sink is not installed."""
    for name in ("tensorboard", "wandb"):
        if getattr(settings, name) and not importlib.util.find_spec(name):
            raise InputError(f"run.{name} needs a package that is not installed: pip install {name}")


def numbers(line: dict[str, Any]) -> dict[str, float]:
    """A line's numbers, flattened under names such as `train/loss` and `valid/sets/web/loss`."""

    def flat(value: Any, name: str) -> Iterator[tuple[str, float]]:
        if isinstance(value, dict):
            yield from (item for key, inner in value.items() if key != "step" for item in flat(inner, f"{name}/{key}"))
        elif isinstance(value, int | float):
            yield name, value

    return dict(flat(line.get("eval", line), line.get("split", "train")))


@contextmanager
def sinks(folder: RunFolder, step: int, is_rank0: bool) -> Iterator[list[Sink]]:
    """Opens the configured sinks, on rank 0 only, for a run that goes on after this step."""
    with ExitStack() as stack:
        wanted = (folder.config.run.tensorboard, _tensorboard), (folder.config.run.wandb, _wandb)
        yield [stack.enter_context(open_sink(folder, step)) for is_set, open_sink in wanted if is_set and is_rank0]


@contextmanager
def _tensorboard(folder: RunFolder, step: int) -> Iterator[Sink]:
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(str(folder.path / "tensorboard"), purge_step=step + 1 if step else 0, flush_secs=10) as writer:

        def write(step: int, values: dict[str, float]) -> None:
            for name, value in values.items():
                writer.add_scalar(name, value, step)

        yield write


@contextmanager
def _wandb(folder: RunFolder, step: int) -> Iterator[Sink]:
    """A Weights & Biases sink. The step is a metric, as the service's own counter cannot go back to a checkpoint's."""
    import wandb

    project, name, config = folder.config.run.wandb, folder.path.absolute().name, folder.config.model_dump(mode="json")
    identity = hashlib.sha256(f"{name} {folder.started}".encode()).hexdigest()[:16]
    try:
        run = wandb.init(project=project, name=name, id=identity, resume="allow", dir=folder.path, config=config)
    except wandb.Error as error:
        raise InputError(f"run.wandb: {first_line(error)}") from None
    try:
        run.define_metric("*", step_metric="step")
        yield lambda step, values: run.log(values | {"step": step})
    except BaseException as error:
        run.finish(exit_code=int(not isinstance(error, StopRequested)))
        raise
    run.finish()
