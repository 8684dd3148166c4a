"""Decoding through the paged KV cache. On a CPU most of these run its kernel's reference, which is quicker."""

import gc
import weakref
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from drivetrain.config.sections import SamplingConfig
from drivetrain.errors import RetryableError
from drivetrain.generation import paged_cache, scheduler
from drivetrain.generation.paged_cache import PagedCache
from drivetrain.generation.request import Request
from drivetrain.kernels.paged_attention import PAGE
from tests.support import tiny
from tests.support.decoding import STOPS, decode, greedy, requests
from tests.support.ranks import on_ranks


def paged(engine):
    """On a CPU, it also fills steps up to a graph's size, as a GPU does."""
    new_view = engine._new_inference_model

    def view():
        made = new_view()
        made.paged = True
        made.uses_graphs |= made.device.type == "cpu" and engine.mesh.world.size == 1
        return made

    engine._new_inference_model = view
    return engine


@pytest.fixture(autouse=True, scope="module")
def no_capture():
    with pytest.MonkeyPatch.context() as patch:
        if not torch.cuda.is_available():
            patch.setattr(paged_cache, "Graphs", lambda: SimpleNamespace(run=lambda step, inputs: step(inputs)))
        yield


@pytest.fixture
def device(device):
    if device == "cpu" and torch.cuda.is_available():
        pytest.skip("the GPU's run covers this")
    return device


@pytest.mark.parametrize("variant", ["llama", "mistral", "qwen3", "qwen2-moe"])
def test_greedy_equals_transformers_while_pages_are_reused(model_of, variant, device):
    asked, plain = [*requests(9), Request([5], 9)], tiny.oracle(model_of(variant))
    found = decode(paged(tiny.make_engine(model_of(variant), device)), asked, 4, 12 * PAGE, temperature=0)
    assert found == {(request.seed, 0): greedy(plain, request.prompt, 20, STOPS) for request in asked}


def test_the_kernels_draw_what_the_references_draw(model_of, triton_device):
    asked, sampling = requests(2), SamplingConfig(samples=2, max_new_tokens=3, temperature=0.8, top_k=30)
    fast, plain = (tiny.make_engine(model_of("mistral"), triton_device, kernels=kernels) for kernels in (None, ()))
    found, expected = ([reply for group in e.generate(asked, sampling) for reply in group] for e in (fast, plain))
    assert fast._inference_model.paged and not plain._inference_model.paged and not tiny.fell_back(fast)
    assert fast._inference_model.uses_graphs == (triton_device == "cuda")
    for one, other in zip(found, expected, strict=True):
        assert (one.tokens, one.logprobs) == (other.tokens, pytest.approx(other.logprobs, abs=1e-4))


@pytest.fixture(scope="module")
def expected(model_of):
    return decode(tiny.make_engine(model_of("llama")), requests(6), samples=5, top_p=0.9)


@settings(max_examples=8)
@given(st.permutations(range(6)), st.integers(1, 6), st.integers(1, 5), st.integers(1, 20), st.integers(1, 600))
def test_samples_depend_only_on_the_seed_and_the_request(model_of, expected, order, count, samples, slots, room):
    engine, asked = paged(tiny.make_engine(model_of("llama"), "auto")), [requests(6)[at] for at in order[:count]]
    found = decode(engine, asked, slots, room, samples=samples, top_p=0.9)
    assert len(found) == count * samples and found.items() <= expected.items()


def test_a_prompt_is_held_once_and_every_page_comes_back(model, device, monkeypatch):
    caches, used, step = [], [], PagedCache.step
    monkeypatch.setattr(
        PagedCache, "step", lambda *a: caches.append(a[0]) or used.append(len(a[0]._running)) or step(*a)
    )
    asked = [Request(list(range(5, 6 + 4 * PAGE)), 0)]
    decode(paged(tiny.make_engine(model, device)), asked, samples=8, max_new_tokens=PAGE)
    assert (used[0], caches[0].entries.shape[2] // PAGE) == (8, 1 + 4 + 8)
    assert sorted(caches[0]._free_pages) == list(range(1, 13))


def test_the_host_queues_a_step_before_it_reads_the_last(model, device, monkeypatch):
    events, read_later = [], scheduler.read_later

    def noting(chosen):
        read = read_later(chosen)
        events.append("queued")
        return lambda: events.append("read") or read()

    monkeypatch.setattr(scheduler, "read_later", noting)
    (reply,) = decode(paged(tiny.make_engine(model, device)), requests(1), temperature=0, max_new_tokens=3).values()
    assert (len(reply), events) == (3, ["queued", "queued", "read", "queued", "read", "read"])


def test_scores_that_are_not_finite_are_named(model, device):
    engine = paged(tiny.make_engine(model, device))
    engine.model.stages[0].norm.weight.data.fill_(torch.nan)
    with pytest.raises(RetryableError, match="scores are not finite"):
        decode(engine, requests(3))


def test_the_cache_s_memory_is_free_as_soon_as_the_replies_are_done(model, device, monkeypatch):
    alive, step = weakref.WeakSet(), PagedCache.step
    monkeypatch.setattr(PagedCache, "step", lambda *a: alive.add(a[0]) or step(*a))
    engine = paged(tiny.make_engine(model, device))
    gc.disable()
    try:
        assert engine.generate(requests(2), SamplingConfig(max_new_tokens=3)) and not alive
    finally:
        gc.enable()


class Sampled:
    def __init__(self, folder):
        self.folder = folder

    def __call__(self, mesh=None):
        engine = tiny.make_engine(self.folder, mesh=mesh)
        groups = (paged(engine) if mesh else engine).generate(requests(5), SamplingConfig(samples=2, max_new_tokens=30))
        return [reply.tokens for group in groups for reply in group]


@pytest.mark.parametrize("layout", [{"workers": 4, "tp": 2, "pp": 2}, {"workers": 2, "ep": 2}], ids=str)
def test_a_split_model_draws_the_same(model_of, layout):
    job = Sampled(model_of("qwen2-moe"))
    assert on_ranks(job, job.folder, **layout) == job()
