"""What pretraining reports besides its loss: its speed, and how well it predicts held-out text."""

import math
from collections import Counter
from itertools import islice

from drivetrain.data.example import Example
from drivetrain.engine.engine import Engine, Metrics
from drivetrain.engine.hardware import peak_flops
from drivetrain.losses import Likelihood
from drivetrain.run.tokens import Held

_TOKENS_AT_ONCE = 2**20


class Speed:
    def __init__(self, policy: Engine, peak_tflops: float | None) -> None:
        own = peak_tflops * 1e12 if peak_tflops else peak_flops(policy.mesh.device, policy.compute.dtype)
        self.shape, self.peak = policy.source.shape, sum(policy.mesh.world.collect(own))
        self.passes = 2 if policy.weights.lora else 3  # frozen matrices need no gradient of their own

    def __call__(self, examples: list[Example], seconds: float) -> Metrics:
        """Recomputation and a teacher are no useful work."""
        sequences = (sequence for example in examples for sequence in example.sequences)
        work = sum(self.shape.work(len(each.tokens), len(each.target_positions)) for each in sequences)
        tokens = sum(example.size for example in examples)
        return {"tokens_per_second": tokens / seconds, "mfu": 2 * self.passes * work / seconds / self.peak}


def perplexities(policy: Engine, held: Held) -> Metrics:
    """Over all the sets' targets together, and with several sets also for each."""
    sums = {name: Counter[str]() for name in held.sets}
    for name, total in sums.items():
        samples = held.examples(name)
        while chunk := list(islice(samples, max(_TOKENS_AT_ONCE // held.length, policy.mesh.grid.dp))):
            targets = sum(example.target_count for example in chunk)
            nats = policy.evaluate(chunk, Likelihood())["loss"].item() * targets
            total.update({"nats": nats, "targets": targets, "bytes": _bytes(policy, chunk)})
    every = Counter[str]()
    for total in sums.values():
        every.update(total)
    return _figures(every) | (
        {"sets": {name: _figures(total) for name, total in sums.items()}} if len(sums) > 1 else {}
    )


def _bytes(policy: Engine, examples: list[Example]) -> int:
    """Of the targets' text in UTF-8, to which special tokens add nothing."""
    if not policy.source.has_tokenizer:
        return 0
    ids = [each.targets[each.target_positions].tolist() for example in examples for each in example.sequences]
    texts = policy.source.tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
    return sum(len(text.encode()) for text in texts)


def _figures(total: Counter[str]) -> Metrics:
    loss, bits = total["nats"] / max(total["targets"], 1), total["nats"] / math.log(2)
    per_byte = bits / total["bytes"] if total["bytes"] else None
    return {
        "loss": loss,
        "perplexity": math.exp(min(loss, 700)),
        "bits_per_byte": per_byte,
        "targets": total["targets"],
    }
