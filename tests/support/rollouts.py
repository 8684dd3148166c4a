"""An online run with experts, and its comparison between layouts."""

import pytest

from tests.support import tiny


def moe_case(folder):
    policy, reference = (tiny.stopping_often(tiny.ungated_moe(folder / str(seed), seed), 17) for seed in (0, 1))
    return {"model.source": policy, "reference.source": reference, "sampling.max_new_tokens": 48, "optim.eps": 1e-4}


def assert_same_run(found, expected):
    """Up to the first round in which rounding tips a draw. After that two runs rightly go their own ways."""
    samples = zip(*(tiny.metrics(folder, "samples.jsonl") for folder in (found, expected)), strict=True)
    parted = next((ours["step"] for ours, theirs in samples if ours != theirs), 10**6)
    print(f"rollouts first differ in step {parted}")
    assert parted > 1
    for ours, theirs in zip(tiny.untimed(found), tiny.untimed(expected), strict=True):
        if ours["step"] < parted:
            ours["reward_accuracy"] = theirs["reward_accuracy"] = 0  # it takes the sign of a margin that starts at zero
            ours, theirs = ({key: x for key, x in line.items() if x is not None} for line in (ours, theirs))
            assert ours == pytest.approx(theirs, rel=1e-3, abs=1e-4)
