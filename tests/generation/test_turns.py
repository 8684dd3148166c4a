"""Replies that go on after inserted tokens, in each kind of cache, against transformers."""

import numpy as np
import pytest
import torch

from drivetrain.config.sections import SamplingConfig
from drivetrain.generation.inference_model import InferenceModel
from tests.generation.test_paged_cache import no_capture, paged  # noqa: F401
from tests.support import tiny, zoo
from tests.support.decoding import STOPS, requests
from tests.support.marks import slow


class Echo:
    """Answers up to three turns with tokens that follow from the reply, after a delay that does too."""

    def __init__(self, delay=3):
        self.delay, self.waiting = delay, []

    def exchange(self, stopped, busy):
        self.waiting = [(left - 1, r) for left, r in self.waiting] + [(sum(r.tokens) % self.delay, r) for r in stopped]
        if not (busy or self.waiting):
            return None
        ready, self.waiting = ([each for each in self.waiting if (each[0] < 1) == now] for now in (True, False))
        return {reply.key: self.answer(reply) for _, reply in ready}

    def answer(self, reply):
        rng = np.random.default_rng(reply.tokens)
        tokens = rng.integers(0, tiny.VOCAB, rng.integers(1, 20)).tolist()
        return tokens if len(reply.inserted) < 3 and len(reply.tokens) + len(tokens) < reply.limit else []


def episodes(engine, asked, delay=3, **settings):
    engine.source.stop_tokens = STOPS
    sampling = SamplingConfig(**{"samples": 3, "max_new_tokens": 50, "batch_size": 5} | settings)
    return [reply for group in engine.generate(asked, sampling, turns=Echo(delay)) for reply in group]


@pytest.mark.parametrize(
    "kind", ["llama", "mistral", "qwen3.5", "deepseek", "gpt-oss", "gpt2", "mistral paged", "gemma3_text", "lfm2"]
)
def test_each_turn_is_sampled_after_all_that_came_before(model_of, zoo_model, kind, device):
    ours = kind.split()[0] in tiny.VARIANTS
    folder = model_of(kind.split()[0]) if ours else zoo_model(kind)
    engine, asked = tiny.make_engine(folder, device, 60, frozen=True), requests(5)
    replies, model = episodes(paged(engine) if "paged" in kind else engine, asked), zoo.oracle(folder)
    assert {len(reply.inserted) for reply in replies} >= {1, 2} and len(replies) == 15
    for reply in replies:
        expected = tiny.plain_logprobs(model, reply.sequence(asked[reply.request]))
        torch.testing.assert_close(torch.tensor(reply.logprobs), expected, atol=5e-5, rtol=0)


@pytest.mark.parametrize("samples", [1, slow(3)])
@pytest.mark.parametrize("cache", [lambda engine: engine, paged])
def test_the_ids_depend_on_neither_the_delays_nor_the_room(model, cache, samples):
    engine, asked = cache(tiny.make_engine(model, micro_tokens=60, frozen=True)), requests(16)[1::2]
    expected = [reply.tokens for reply in episodes(engine, asked, 1, batch_size=64, samples=samples)]
    for changes in ({"batch_size": 1}, {"cache_gib": 384 * 2 * 130 / 2**30}, {}):
        assert [reply.tokens for reply in episodes(engine, asked, 7, samples=samples, **changes)] == expected


def test_no_token_is_computed_twice(model, monkeypatch):
    counts, forward = [], InferenceModel._pass
    monkeypatch.setattr(InferenceModel, "_pass", lambda self, x: counts.append(len(x.tokens)) or forward(self, x))
    asked = requests(8)[::2]
    replies = episodes(tiny.make_engine(model, frozen=True), asked)
    assert sum(counts) == sum(len(each.prompt) for each in asked) + sum(len(each.tokens) - 1 for each in replies)
