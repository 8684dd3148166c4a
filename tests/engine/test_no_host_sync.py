"""A step reads no tensor's value, so it never waits for the device."""

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from drivetrain.config.sections import PreferenceConfig
from drivetrain.data.example import with_column
from drivetrain.engine.losses import CrossEntropyLoss, PairwiseLoss
from tests.support import tiny


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_dense_step_reads_no_tensor_s_value(model, precision):
    tiny.make_engine(model, precision=precision)  # the kernels' checks do read values, once
    with FakeTensorMode(allow_non_fake_inputs=True):
        engine = tiny.make_engine(model, micro_tokens=90, precision=precision, model={"init": "random"})
        metrics = engine.forward_backward(tiny.random_examples(5), CrossEntropyLoss())
        result = engine.step(metrics, max_loss=9)
    assert metrics["loss"].shape == () and result.lr > 0


@pytest.mark.gpu
@pytest.mark.parametrize("variant", ["qwen3", "qwen2-moe"])
def test_a_step_never_waits_for_the_gpu(model_of, variant):
    engine, pairs = tiny.make_engine(model_of(variant), "cuda", 130, "bf16"), tiny.random_examples(5, replies=2)
    for mode in ("default", "error"):
        torch.cuda.set_sync_debug_mode(mode)
        try:
            scored = with_column(pairs, "reference", engine.logprobs(pairs))
            result = engine.step(engine.forward_backward(scored, PairwiseLoss(PreferenceConfig())), max_loss=9)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert result.metrics["grad_norm"] > 0
