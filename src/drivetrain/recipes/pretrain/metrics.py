"""What pretraining reports besides its loss: its speed, and how well it predicts held-out text."""

import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from drivetrain.data.chat.tokenizer import token_bytes
from drivetrain.data.example import Example
from drivetrain.engine.engine import Engine
from drivetrain.engine.hardware import peak_flops
from drivetrain.engine.losses import CrossEntropyLoss
from drivetrain.engine.step_result import Metrics
from drivetrain.errors import LateInputError
from drivetrain.recipes.pretrain.dataset import HeldOutSets


class Throughput:
    """Measures tokens per second and MFU."""

    def __init__(self, policy: Engine, peak_tflops: float | None) -> None:
        own = peak_tflops * 1e12 if peak_tflops else peak_flops(policy.mesh.device, policy.compute.dtype)
        self.policy, self.peak = policy, sum(policy.mesh.world.all_gather_object(own))
        self.passes = 2 if policy.model.lora else 3  # frozen matrices need no gradient of their own

    def __call__(self, examples: Sequence[Example], seconds: float) -> Metrics:
        """The metrics of one step. MFU counts neither recomputation nor a teacher as useful work."""
        tokens, _, work = self.policy.share.totals(examples)
        return {"tokens_per_second": tokens / seconds, "mfu": 2 * self.passes * work / seconds / self.peak}


class PerplexityEvaluator:
    """Measures the loss, perplexity and bits per byte on held-out text."""

    def __init__(self, policy: Engine) -> None:
        self.policy = policy

    def __call__(self, held: HeldOutSets) -> Metrics:
        """The metrics over all the sets' targets together, and with several sets also for each."""
        sums = {name: self._sums(held, name) for name in held.sets}
        each = {"sets": {name: _figures(*own) for name, own in sums.items()}} if len(sums) > 1 else {}
        return _figures(*np.sum(list(sums.values()), 0).tolist()) | each

    def _sums(self, held: HeldOutSets, name: str) -> list[float]:
        """A set's summed loss in nats, its number of targets, and their bytes."""
        total = np.zeros(3)
        for part in self.policy.share.parts(held.examples(name)):
            targets, size = self.policy.share.sum_over(part, self._measure).values()
            if targets:
                total += self.policy.evaluate(part, CrossEntropyLoss())["loss"].item() * targets, targets, size
        if not total[1]:
            raise LateInputError(f"the held-out set {name} has nothing to predict once data.mask_eod is applied")
        return total.tolist()

    def _measure(self, samples: list[Example]) -> dict[str, float]:
        ids = [each.targets[each.target_positions] for sample in samples for each in sample.sequences]
        return {"targets": sum(map(len, ids)), "bytes": sum(int(self._bytes[each].sum()) for each in ids)}

    @cached_property
    def _bytes(self) -> np.ndarray:
        """Each token's length in bytes, or 0 where that is unknown."""
        source = self.policy.source
        sizes = token_bytes(source.tokenizer) if source.has_tokenizer else {}
        return np.array([sizes.get(token, 0) for token in range(source.spec.vocab_size)])


def _figures(nats: float, targets: float, size: float) -> Metrics:
    loss, per_byte = nats / targets, nats / math.log(2) / size if size else None
    return {"loss": loss, "perplexity": math.exp(min(loss, 700)), "bits_per_byte": per_byte, "targets": int(targets)}
