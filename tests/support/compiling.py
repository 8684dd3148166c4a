"""Counts what `torch.compile` does over uneven batches."""

from torch._dynamo.utils import counters

from drivetrain.engine.losses import CrossEntropyLoss
from tests.support import tiny


def uneven_steps(engine, count):
    """The graphs after the first batch and after all, and the graph breaks."""
    engine.forward_backward(tiny.random_examples(6), CrossEntropyLoss())
    first = counters["stats"]["unique_graphs"]
    for seed in range(1, count):
        engine.forward_backward(tiny.random_examples(1 + seed % 7, seed, replies=1 + seed % 2), CrossEntropyLoss())
        engine.step()
    assert not tiny.fell_back(engine)
    return first, counters["stats"]["unique_graphs"], sum(counters["graph_break"].values())
