"""A teacher's predictions as columns of a step's examples, and the checks that a cache of them suits a run."""

from dataclasses import replace

from drivetrain.checkpoints.source import ModelSource
from drivetrain.config.objective import DistillConfig
from drivetrain.data.corpus.cache import name_of
from drivetrain.data.example import Example, with_column
from drivetrain.errors import InputError, LateInputError
from drivetrain.recipes.distill.predictions import Manifest, Predictions, Top
from drivetrain.recipes.pretrain.dataset import PretrainDataset
from drivetrain.training.batch_source import BatchSource, RowDataset

_USUAL_TOP_K = 32
_ORDER_KEYS = "train.seed, train.batch_size, the run's length and the data and fim settings"


def with_teacher(examples: list[Example], top: Top) -> list[Example]:
    ids, logprobs = map(list, zip(*top, strict=True))
    return with_column(with_column(examples, "teacher_ids", ids), "teacher", logprobs)


def real_ids(student: ModelSource) -> int:
    """Rows beyond the tokenizer are padding, which two models with the same vocabulary need not share."""
    return min(student.spec.vocab_size, len(student.tokenizer)) if student.has_tokenizer else student.spec.vocab_size


def top_size(settings: DistillConfig, student: ModelSource, teacher: ModelSource) -> tuple[int, int]:
    """How many ids count at each target, and the limit that they are below."""
    below = min(real_ids(student), teacher.spec.vocab_size)
    return min(settings.top_k or _USUAL_TOP_K, below), below


def vocabulary_of(student: ModelSource) -> str:
    return name_of(real_ids(student), student.has_tokenizer and sorted(student.tokenizer.get_vocab().items()))


def trained_data(data: BatchSource) -> str:
    """A fingerprint that leaves out the held-out sets, which no teacher sees."""
    assert isinstance(data, RowDataset | PretrainDataset)
    return (
        data.trained_fingerprint
        if isinstance(data, PretrainDataset)
        else replace(data.data, valid=[], test=[]).fingerprint()
    )


def check_manifest(stored: Predictions, manifest: Manifest, student: ModelSource, data: BatchSource) -> None:
    if manifest.vocabulary != vocabulary_of(student):
        raise InputError(f"{stored.folder} was written for another vocabulary than that of {student.name}")
    if manifest.data != trained_data(data):
        raise InputError(f"{stored.folder} was written for other data than this run's")


def read_step(stored: Predictions, step: int, examples: list[Example], count: int) -> Top:
    if (top := stored.read(step, examples, count)) is None:
        raise InputError(
            f"{stored.folder} was written for another order of the data: step {step} has other examples. "
            f"It needs the same {_ORDER_KEYS}"
        )
    return top


class StoredTeacher:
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
        if missing := stored.missing(data.done, steps):
            raise InputError(f"{stored.folder} lacks step {missing[0]}; {advice}")
        for step in (data.done + 1, steps):
            read_step(stored, step, data.batch(step), self.count)

    def top(self, examples: list[Example], step: int) -> Top:
        try:
            return read_step(self.stored, step, examples, self.count)
        except InputError as error:
            raise LateInputError(str(error)) from None
