"""CUDA graphs: their bookkeeping against a stand-in for `torch.cuda`, and their memory on a GPU."""

from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from drivetrain.kernels.gpu import graphs
from drivetrain.kernels.gpu.graphs import Graphs


@pytest.fixture
def cuda(monkeypatch):
    """Its `launch` runs a kernel or records it, and notes where. A replay runs the recorded ones."""
    state = SimpleNamespace(stream="current", recording=None, launches=[], pools=[])

    class Graph(list):
        def capture_begin(self, pool, capture_error_mode):
            state.recording = self
            state.pools.append(pool)

        def capture_end(self):
            state.recording = None

        def pool(self):
            return "pool"

        def replay(self):
            for kernel in self:
                kernel()

    @contextmanager
    def stream(side):
        with mock.patch.object(state, "stream", "side"):
            yield

    def launch(kernel):
        state.launches.append((state.stream, state.recording is not None))
        kernel() if state.recording is None else state.recording.append(kernel)

    state.launch = launch
    monkeypatch.setattr(graphs, "_side_stream", mock.Mock())
    monkeypatch.setattr(Graphs, "_latest", {})
    monkeypatch.setattr(Graphs, "failed", False)
    stand_ins = {"CUDAGraph": Graph, "stream": stream, "current_stream": mock.Mock(), "mem_get_info": lambda: [2**40]}
    with mock.patch.multiple(torch.cuda, **stand_ins):
        yield state


def test_each_shape_is_captured_once_in_one_pool_and_the_side_stream_only_captures(cuda):
    def double(x):
        out = torch.zeros_like(x)
        cuda.launch(lambda: torch.mul(x, 2, out=out))
        return out

    for own in (Graphs(), Graphs()):
        for x in (torch.rand(3), torch.rand(5), torch.rand(3)):
            assert torch.equal(own.run(double, x), 2 * x)
    assert cuda.launches == [("current", False), ("side", True)] * 4
    assert cuda.pools == [None, "pool", "pool", "pool"]


@pytest.mark.parametrize("why", ["its replay gave another result", "not permitted when stream is capturing"])
def test_a_step_that_cannot_be_captured_runs_as_it_is(cuda, caplog, why):
    def step(x):
        if cuda.recording is not None and "capturing" in why:
            raise RuntimeError(why)
        return x + (cuda.recording is None)

    own = Graphs()
    assert [own.run(step, torch.full([2], value)).tolist() for value in (1.0, 5.0)] == [[2, 2], [6, 6]]
    assert (caplog.text.count(why), len(cuda.pools), cuda.recording) == (1, 1, None)


@pytest.mark.gpu
def test_a_graph_outlives_an_earlier_one_and_the_emptying_of_the_cache():
    """A matmul with a long inner side and few rows uses cuBLAS's workspace."""
    weight = torch.randn(2**16, 64, device="cuda", dtype=torch.bfloat16) / 2**8
    for _ in range(3):
        own, x = Graphs(), torch.randn(16, 2**16, device="cuda", dtype=torch.bfloat16)
        own.run(lambda x: x @ weight, x)
        torch.cuda.empty_cache()
        bystander = torch.ones(2**23, device="cuda")
        torch.testing.assert_close(own.run(lambda x: x @ weight, x), x @ weight, atol=0.05, rtol=0.02)
        assert bystander.eq(1).all() and not Graphs.failed
