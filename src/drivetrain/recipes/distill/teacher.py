"""A teacher's predictions as columns of a step's examples, and the checks that a cache of them suits a run."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from torch import Tensor

from drivetrain.checkpoints.compatible import compatible_source
from drivetrain.checkpoints.source import ModelSource
from drivetrain.config.objective import DistillConfig
from drivetrain.config.recipe import SupervisedRecipeConfig
from drivetrain.data.corpus.cache import name_of
from drivetrain.data.example import Example
from drivetrain.data.step_batch import StepBatch
from drivetrain.errors import InputError
from drivetrain.recipes.distill.predictions import Manifest, Predictions, Top
from drivetrain.training.batch_source import BatchSource, total_steps
from drivetrain.training.run import Run

_USUAL_TOP_K = 32
_ORDER_KEYS = "train.seed, train.batch_size, the run's length and the data and fim settings"


def with_teacher(examples: Sequence[Example], top: Callable[[int], tuple[Tensor, Tensor] | None]) -> StepBatch:
    """The examples with the columns `teacher_ids` and `teacher`, where `top` has those for an example's index."""
    names = "teacher_ids", "teacher"
    return StepBatch.of(examples).with_columns(lambda index: dict(zip(names, top(index) or (), strict=False)))


def real_ids(student: ModelSource) -> int:
    """The number of real token ids. Further rows are padding, which two models need not share."""
    return min(student.spec.vocab_size, len(student.tokenizer)) if student.has_tokenizer else student.spec.vocab_size


def top_size(settings: DistillConfig, student: ModelSource, teacher: ModelSource) -> tuple[int, int]:
    """The k of the teacher's top-k, and the limit that its ids are below."""
    below = min(real_ids(student), teacher.spec.vocab_size)
    return min(settings.top_k or _USUAL_TOP_K, below), below


def vocabulary_of(student: ModelSource) -> str:
    """A fingerprint of the student's vocabulary."""
    return name_of(real_ids(student), student.has_tokenizer and sorted(student.tokenizer.get_vocab().items()))


def teacher_columns(settings: DistillConfig, run: Run) -> Callable[[Sequence[Example]], Sequence[Example]]:
    """A function that gives the step's examples the teacher's columns, if there is a teacher."""
    source = compatible_source(run.source, settings.teacher) if settings.teacher else None
    if settings.cache:  # `fingerprints` has compared it with any teacher
        stored = StoredTeacher(settings, run.source, run.data, run.total_steps, None)
        return lambda examples: with_teacher(examples, stored.top(examples, run.step))
    if not source:
        return lambda examples: examples
    count, below = top_size(settings, run.source, source)
    precision = "bf16" if run.compute.precision == "fp8" else run.compute.precision  # as `teach` stores it
    engine = run.frozen(source, precision=precision)

    def scored(examples: Sequence[Example]) -> StepBatch:
        batch = run.policy().share.placed(examples)
        return with_teacher(batch, engine.own_topk_logprobs(batch, count, below).get)

    return scored


def fingerprints(config: SupervisedRecipeConfig, source: ModelSource, data: BatchSource) -> dict[str, str]:
    """`Recipe.fingerprints` for a recipe that may have a teacher."""
    settings = config.distill
    teacher = compatible_source(source, settings.teacher).fingerprint if settings.teacher else None
    if settings.cache:
        steps = total_steps(config, data)
        stored = StoredTeacher(settings, source, data, steps, teacher)
        for step in (data.start_step + 1, steps):
            read_step(stored.stored, step, data.batch(step), stored.count)
        teacher = stored.fingerprint
    return {"teacher": teacher} if teacher else {}


def trained_data(data: Any) -> str:
    """The fingerprint of the training data alone. No teacher sees the held-out sets."""
    return data.trained_fingerprint


def check_manifest(stored: Predictions, manifest: Manifest, student: ModelSource, data: BatchSource) -> None:
    """Raises unless the cache was written for this student's vocabulary and this run's data."""
    if manifest.vocabulary != vocabulary_of(student):
        raise InputError(f"{stored.folder} was written for another vocabulary than that of {student.name}")
    if manifest.data != trained_data(data):
        raise InputError(f"{stored.folder} was written for other data than this run's")


def read_step(stored: Predictions, step: int, examples: Sequence[Example], count: int) -> Top:
    """A step's stored predictions. It raises if they are for other examples."""
    if (top := stored.read(step, examples, count)) is None:
        raise InputError(
            f"{stored.folder} was written for another order of the data: step {step} has other examples. "
            f"It needs the same {_ORDER_KEYS}"
        )
    return top


class StoredTeacher:
    """The predictions in `distill.cache`, checked against the run that reads them."""

    def __init__(
        self, settings: DistillConfig, student: ModelSource, data: BatchSource, steps: int, teacher: str | None
    ) -> None:
        """`teacher` is the fingerprint of the one that the settings name."""
        self.stored = stored = Predictions(settings.cache or "")
        advice = "run `drivetrain teach` with this config and distill.teacher"
        if not (manifest := stored.manifest()):
            raise InputError(f"{stored.folder} holds no teacher's predictions; {advice}")
        check_manifest(stored, manifest, student, data)
        self.count, self.fingerprint = min(settings.top_k or manifest.top_k, real_ids(student)), repr(manifest)
        if self.count > manifest.top_k:
            raise InputError(f"distill.top_k is {settings.top_k}, but {stored.folder} has only {manifest.top_k}")
        if teacher not in (None, manifest.teacher):
            raise InputError(f"{stored.folder} was written by another teacher than {settings.teacher}")
        if missing := stored.missing(data.start_step, steps):
            raise InputError(f"{stored.folder} lacks step {missing[0]}; {advice}")

    def top(self, examples: Sequence[Example], step: int) -> Callable[[int], tuple[Tensor, Tensor]]:
        """A function that reads the predictions for one of a step's examples."""
        whole = cache(lambda: read_step(self.stored, step, examples, self.count))
        return lambda index: self.stored.read_one(step, examples, index, self.count) or whole()[index]
