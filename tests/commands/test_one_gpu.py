"""Large models on one GPU: the settings that `plan` chooses, taken by the real engine on fake tensors."""

import pytest
import torch

from drivetrain.checkpoints import initial_weights
from drivetrain.engine import model_setup, narrow_state, offload
from drivetrain.engine.hardware import logit_bytes
from drivetrain.kernels import attention, quantization, softmax
from drivetrain.model import quantized_matrix
from drivetrain.parallel.dims import ParallelDims
from tests.support.fakes import fake_rank
from tests.support.one_gpu import CASES, QLORA, Case


def counted(case, layout, monkeypatch):
    """The peak GiB of loading and a step, with a GPU's sizes of chunks. Weights are read into the host's memory."""
    monkeypatch.setattr(model_setup, "logit_bytes", lambda *_: logit_bytes("cuda", case.memory * 2**30))
    monkeypatch.setattr(attention, "widens_backward", lambda *_: False)
    for sizes in (narrow_state._CHUNK, quantization._CHUNK, softmax._BLOCK_LOGITS, quantized_matrix.WIDENED):
        monkeypatch.setitem(sizes, "cpu", sizes["cuda"])
    with fake_rank(ParallelDims()) as (mesh, ledger):
        on_host = ledger.host_tensor
        monkeypatch.setattr(offload, "host_like", lambda x: on_host(x.shape, x.dtype))
        monkeypatch.setattr(initial_weights, "initial_value", lambda _, size, *rest: on_host(size, torch.float32))
        case.take_step(layout, mesh, kernels=())
    return ledger.peak / 2**30


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(Case("8b", QLORA | {"model.shape.num_hidden_layers": 3}, 4096, 7), id="short"),
        *(pytest.param(case, id=name, marks=pytest.mark.slow) for name, case in CASES.items()),
    ],
)
def test_it_fits_and_the_estimate_is_within_15_percent(monkeypatch, case):
    """A fake device has no CUDA context and no allocator, so the estimate's allowance for those is added."""
    layout = case.layout()
    peak, runtime = counted(case, layout, monkeypatch), layout.memory["runtime"]
    print(f"estimated {layout.peak - runtime:.1f} GiB, counted {peak:.1f}, runtime {runtime:.1f}; {layout.flags}")
    assert peak + runtime <= case.memory
    assert layout.peak - runtime == pytest.approx(peak, rel=0.15)
