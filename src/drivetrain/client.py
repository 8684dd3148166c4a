"""An engine to drive call by call, as from a notebook: `drivetrain.load`."""

from __future__ import annotations

import os
import weakref
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from drivetrain.api import PromptLike
from drivetrain.commands.config import SessionConfig
from drivetrain.commands.loaded_models import loaded_config
from drivetrain.config.loading import ConfigSource
from drivetrain.errors import InputError
from drivetrain.results import Completion

if TYPE_CHECKING:
    from torch import Tensor

    from drivetrain.engine.losses import Loss

Rows = Iterable[Mapping[str, Any]]


def load(model: Any, *configs: ConfigSource) -> TrainingClient:
    """Loads a model for training call by call. `model` is anything that `model.source` takes.

    The configs may set `model`, `lora`, `optim`, `parallel`, and those keys of `train` and `data` that say how a row
    is read and a step is computed.
    """
    return TrainingClient(model, *configs)


class TrainingClient:
    """A model with its optimizer, in this process or on workers. Use `load` to make one, and `close` it when done.

    Rows are in any format that `sft` or `dpo` reads. None is ever dropped in silence: a row without a target is an
    error, so the results are always in the order of the rows.
    """

    def __init__(self, model: Any, *configs: ConfigSource) -> None:
        with ExitStack() as opening:
            config = opening.enter_context(loaded_config(SessionConfig, *configs, {"model.source": model}))
            from drivetrain.launch.client_workers import open_session

            self._call = opening.enter_context(open_session(config))
            self._close = weakref.finalize(self, opening.pop_all().close)

    def forward_backward(
        self, rows: Rows, loss: Loss | None = None, columns: Mapping[str, Sequence[Any]] | None = None
    ) -> dict[str, float]:
        """Adds the gradient of the loss's mean over these rows, and returns `loss` and `tokens`.

        The loss is a function under `drivetrain.loss`, and by default cross-entropy. Each of `columns` has a number or
        a tensor for each row, and the loss finds those end to end in `batch.columns`.
        """
        return self._call("forward_backward", _listed(rows), loss, dict(columns or {}))

    def step(self, lr: float | None = None) -> dict[str, float]:
        """Updates the weights with the gradients added since the last step, and returns `grad_norm` and `lr`.

        The rate is `optim.lr` after any warm-up, unless one is given. If the gradient is not finite, it is discarded,
        and `RunError` is raised.
        """
        return self._call("step", lr)

    def logprobs(self, rows: Rows) -> list[Tensor]:
        """For each row, the log-probability of each of its target tokens, on the CPU."""
        return self._call("logprobs", _listed(rows))

    def generate(self, prompts: Iterable[PromptLike], **sampling: Any) -> list[list[Completion]]:
        """The completions of each prompt, from the current weights. Each call draws new samples.

        It takes the keys of the `sampling` section, such as `samples`, `temperature` and `max_new_tokens`.
        """
        return self._call("generate", _listed(prompts), sampling)

    def save(self, folder: str | os.PathLike[str]) -> Path:
        """Writes a Hugging Face model to a new folder. With LoRA, the adapter goes beside it, in `FOLDER-adapter`.

        It returns the model's folder, or with `run.export_merged` false the adapter's, as it then writes only that.
        """
        return self._call("save", Path(folder).expanduser().absolute())

    def close(self) -> None:
        """Frees the model, and ends any workers."""
        self._call = _closed
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


def _listed(items: Iterable[Any]) -> list[Any]:
    if isinstance(items, str | Mapping):
        raise InputError("give a list of rows or prompts, and not a single one")
    return items.to_dict("records") if hasattr(items, "to_dict") and hasattr(items, "iloc") else list(items)


def _closed(*arguments: Any) -> Any:
    raise InputError("this model has been closed; load it again")
