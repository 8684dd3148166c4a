"""Cases that run only with `--slow`."""

import pytest

from tests.support import tiny

SAMPLED_VARIANTS = "llama", "qwen2-moe", "qwen3.5", "deepseek", "gpt-oss", "gpt2"


def slow(*values, id=None):
    return pytest.param(*values, id=id, marks=pytest.mark.slow)


def variants_and_kernels(test):
    """Runs a test on every variant with the fast kernels. With their references, all but a sample are slow."""
    cases = [(variant, "fused") for variant in tiny.VARIANTS] + [(variant, "torch") for variant in SAMPLED_VARIANTS]
    cases += [slow(variant, "torch") for variant in tiny.VARIANTS if variant not in SAMPLED_VARIANTS]
    marked = pytest.mark.usefixtures("kernels")(test)
    return pytest.mark.parametrize(("variant", "kernels"), cases, indirect=["kernels"])(marked)
