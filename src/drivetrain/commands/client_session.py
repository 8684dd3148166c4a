"""Each rank's side of `drivetrain.load`: the calls of a `TrainingClient`, on rows and prompts as users have them."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from drivetrain.checkpoints.description import describe, notes
from drivetrain.checkpoints.export import ExportSettings, check_tokenizer
from drivetrain.checkpoints.locate import adapter_beside
from drivetrain.checkpoints.model_card import Training
from drivetrain.checkpoints.source import ModelSource
from drivetrain.commands.config import GenerateConfig, SessionConfig
from drivetrain.commands.generate import GenerateCommand
from drivetrain.config.loading import load_config
from drivetrain.config.lora import LoraConfig
from drivetrain.config.memory import memory_advice
from drivetrain.config.rows import InMemoryRows
from drivetrain.console import log, plural
from drivetrain.data.dataset import RowEncoder
from drivetrain.data.example import Example
from drivetrain.data.readers.files import read_rows
from drivetrain.data.readers.row_formats import Dropped
from drivetrain.engine.engine import Engine
from drivetrain.engine.hardware import explain_failures
from drivetrain.engine.losses import CrossEntropyLoss, Loss
from drivetrain.engine.schedule import LrSchedule
from drivetrain.engine.step_result import Metrics, read_values
from drivetrain.errors import InputError, RecoverableError, RunError, blame, first_line
from drivetrain.parallel.mesh import Mesh
from drivetrain.planning.local import estimate_locally
from drivetrain.planning.workload import plain_workload
from drivetrain.recipes.custom import with_column
from drivetrain.results import Completion
from drivetrain.seeds import derive_seed
from drivetrain.training.start import adopt_template_tokens

_ENDLESS = 10**9  # steps


class Session:
    """An engine, with what turns rows into its examples. Every rank makes the same calls."""

    def __init__(self, config: SessionConfig, mesh: Mesh) -> None:
        self.config, self.source = config, ModelSource(config.model, config.train.seed, vision=config.vision)
        self.source.train_through(config.train.qat)
        check_tokenizer(self.source)
        self.encoder = RowEncoder(self.source.renderer, config.data, self.source.spec.context_length)
        self.source.renderer.has_turns |= not self.encoder.raw
        adopt_template_tokens(self.source, config.lora)
        work = plain_workload(config, self.source.spec, None, [])
        compute = estimate_locally(config.train, work, mesh, config.parallel).compute
        self.schedule, lora = LrSchedule(config.optim, _ENDLESS), config.lora if config.lora.rank else None
        with explain_failures(memory_advice(config)):
            self.engine = Engine(self.source, compute, self.schedule, mesh=mesh, lora=lora)
        lines = f"{self.source.name}: {describe(self.source)}", *notes(self.source)
        log.info("\n".join([*lines, self.engine.compute.describe(self.source.spec)]))
        self._has_gradient, self._generations, self._longest, self._saved = False, 0, 0, set[Path]()
        self.in_step = False
        """Whether the last forward and backward passes have yet to end."""

    def call(self, method: str, *arguments: Any) -> Any:
        with explain_failures(memory_advice(self.config)):
            return getattr(self, method)(*arguments)

    def forward_backward(self, rows: list[Any], loss: Loss | None, columns: dict[str, Sequence[Any]]) -> Metrics:
        examples = self._examples(rows)
        if loss is None and any(len(example.reply_sizes) > 1 for example in examples):
            raise InputError("pairs need a loss of their own; cross-entropy would also learn the rejected replies")
        if loss is not None and not hasattr(loss, "sums"):
            raise InputError("the loss must be a function under `drivetrain.loss`")
        for name, values in columns.items():
            if len(values) != len(examples):
                raise InputError(f"the column {name} has {len(values)} entries, for {plural(len(examples), 'row')}")
            try:
                tensors = [torch.atleast_1d(torch.as_tensor(value)) for value in values]
                torch.cat(tensors)
            except (RuntimeError, TypeError, ValueError) as error:
                raise InputError(f"the column {name} must hold numbers or like tensors: {first_line(error)}") from None
            examples = with_column(examples, name, tensors)
        self.in_step = True
        try:
            metrics = self.engine.forward_backward(examples, loss or CrossEntropyLoss())
        except BaseException:  # a part of a gradient must not reach the next step
            self.engine.model.discard_gradients()
            self._has_gradient = False
            raise
        self._has_gradient, self.in_step = True, False
        self._longest = max(self._longest, *(length for example in examples for length in example.lengths))
        return read_values(metrics) | {"tokens": sum(example.size for example in examples)}

    def step(self, lr: float | None) -> Metrics:
        if not self._has_gradient:
            raise InputError("there is no gradient to step with; call forward_backward first")
        settings = self.config.optim
        if lr is not None:
            settings = load_config(type(settings), settings.model_dump(), {"lr": lr})
        self.schedule.settings, self.schedule.warmup = settings, 0 if lr is not None else settings.warmup_steps or 0
        result, self._has_gradient = self.engine.step(), False
        if not result.applied:
            self.engine.rewind_step(result)
            raise RecoverableError(
                f"the gradient's norm is {result.metrics['grad_norm']}, so the weights were not changed"
            )
        return result.metrics

    def logprobs(self, rows: list[Any]) -> list[Tensor]:
        return [values.cpu().clone() for values in self.engine.logprobs(self._examples(rows))] if rows else []

    def generate(self, prompts: list[Any], sampling: dict[str, Any]) -> list[list[Completion]]:
        seed = derive_seed(self.config.train.seed, "generate", self._generations + 1)
        given = {"sampling": sampling, "seed": seed, "raw": self.encoder.raw, "model.source": self.source.name}
        command = GenerateCommand(load_config(GenerateConfig, given), self.source)
        completions = command.complete(self.engine, command.requests(prompts))
        self._generations += 1
        return completions

    def save(self, folder: Path) -> Path:
        written = [folder] if self.config.run.export_merged else []
        written += [adapter_beside(folder)] if self.config.lora.rank else []
        taken = [path for path in written if path not in self._saved and (path.is_file() or any(path.glob("*")))]
        if taken := self.engine.mesh.world.broadcast_object(taken):
            raise InputError(f"{taken[0]} already holds other files; choose a new folder")
        self.source.trained_up_to(self._longest)
        adopt_template_tokens(self.source, LoraConfig())  # the rows may have ended turns in further ways
        self._saved.update(written)
        try:
            self.engine.export(folder, ExportSettings.of(Training(self.config, None, self.engine.updates)))
        except RunError as error:  # all ranks get it, and the weights must outlast it
            raise RecoverableError(str(error)) from None
        return written[0]

    def _examples(self, rows: list[Any]) -> list[Example]:
        if not rows:
            raise InputError("there are no rows")
        examples, remarks = [], set[str]()
        for place, row in read_rows(InMemoryRows(rows, "rows")):
            with blame(place):
                convert = self.encoder.pair if "chosen" in row else self.encoder.supervised
                try:
                    examples.append(convert(row, remarks))
                except Dropped as reason:
                    raise InputError(str(reason)) from None
        if len(examples) < len(rows):
            raise InputError("one of the rows is empty")
        for remark in sorted(remarks):
            log.warning(f"there are rows {remark}")
        return examples
