"""The head's two ways through its chunks, against `log_softmax` over all logits."""

from functools import partial
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from drivetrain.config.sections import PreferenceConfig
from drivetrain.data.example import with_column
from drivetrain.engine.losses import CrossEntropyLoss, PairwiseLoss
from drivetrain.model import head
from tests.support import tiny
from tests.support.oracles import plain_sft
from tests.support.ranks import on_ranks


@given(
    st.integers(0, 30),
    st.integers(1, 12),
    st.sampled_from(["known", "zero", "unknown", "frozen"]),
    st.sampled_from([1, 8]),
    st.integers(0, 99),
)
def test_values_and_gradients(positions, chunk, kind, multiple, seed):
    torch.manual_seed(seed)
    module = head.LMHead(8, range(37))
    module.chunk_logits, grad = chunk * 37, {"known": -0.3, "zero": 0.0}.get(kind)
    module.weight = torch.nn.Parameter(2 * torch.randn(37, 8), kind != "frozen")
    hidden, ids = torch.randn(positions, 8, requires_grad=True), torch.randint(37, (positions, 1))
    upstream = torch.randn(positions, 1) if grad is None else torch.full((positions, 1), grad)
    leaves = [x for x in (hidden, module.weight) if x.requires_grad]
    with mock.patch.dict(head.VOCAB_MULTIPLE, cpu=multiple):
        found, expected = module(hidden, ids, grad), F.linear(hidden, module.weight).log_softmax(1).gather(1, ids)
    each = ([out, *torch.autograd.grad(out, leaves, upstream)] for out in (found, expected))
    torch.testing.assert_close(*each, rtol=1e-4, atol=1e-5)


def rows_computed(engine, examples, loss):
    engine.model.stages[0].lm_head.chunk_logits = 13 * tiny.VOCAB
    with mock.patch.object(head, "logsumexp", wraps=head.logsumexp) as spy:
        engine.forward_backward(examples, loss)
    return sum(len(call.args[0]) for call in spy.call_args_list)


def test_no_chunk_is_computed_twice_for_a_likelihood_or_under_a_frozen_head(model, device):
    pairs = tiny.random_examples(4, replies=2)
    targets, engine = sum(pair.target_count for pair in pairs), tiny.make_engine(model, device)
    assert rows_computed(engine, pairs, CrossEntropyLoss()) == targets
    tiny.assert_gradients_match(tiny.gradients(engine), plain_sft(tiny.oracle(model), pairs)[1])
    scored, loss = with_column(pairs, "reference", engine.logprobs(pairs)), PairwiseLoss(PreferenceConfig())
    assert rows_computed(tiny.make_engine(model, device, lora={"rank": 2}), scored, loss) == targets
    assert rows_computed(engine, scored, loss) == 2 * targets - 13


@pytest.mark.parametrize("implementation", ["auto", "transformers"])
def test_a_tied_head_has_aligned_logits_for_an_odd_vocabulary(tmp_path, monkeypatch, implementation, device):
    monkeypatch.setitem(head.VOCAB_MULTIPLE, "cpu", head.VOCAB_MULTIPLE["cuda"])
    folder = tiny.make_model(tmp_path, "llama", vocab_size=tiny.VOCAB // 8 * 8 + 9, tie_word_embeddings=True)
    engine, examples = (
        tiny.make_engine(folder, device, model={"implementation": implementation}),
        tiny.random_examples(4),
    )
    with mock.patch.object(head, "logsumexp", wraps=head.logsumexp) as spy:
        engine.forward_backward(examples, CrossEntropyLoss())
    assert {call.args[0].shape[1] for call in spy.call_args_list} == {tiny.VOCAB // 8 * 8 + 16}
    tiny.assert_gradients_match(tiny.gradients(engine), plain_sft(tiny.oracle(folder), examples)[1])


def test_a_subclass_that_weighs_its_targets_gets_its_own_gradient(model):
    class Weighted(CrossEntropyLoss):
        def sums(self, logprobs, batch):
            return {"loss": -(logprobs * (batch.labels % 3)).sum()}

    examples, (chunked, whole) = tiny.random_examples(4), (tiny.make_engine(model) for _ in range(2))
    rows_computed(chunked, examples, Weighted())
    whole.forward_backward(examples, Weighted())
    tiny.assert_gradients_match(tiny.gradients(chunked), tiny.gradients(whole))


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_the_triton_kernels_give_the_references_gradients(model_of, triton_device, precision):
    examples, found = tiny.random_examples(2), []
    for kernels in (("triton_softmax", "triton_permute"), ()):
        engine = tiny.make_engine(model_of("qwen3-moe"), triton_device, precision=precision, kernels=kernels)
        rows_computed(engine, examples, CrossEntropyLoss())
        found.append(torch.cat([grad.flatten() for grad in tiny.gradients(engine).values()]))
        assert engine.compute.kernels == kernels
    assert (found[0] - found[1]).norm() < {"fp32": 1e-5, "bf16": 0.05}[precision] * found[1].norm()


def in_chunks(folder, mesh):
    head.VOCAB_MULTIPLE["cpu"] = head.VOCAB_MULTIPLE["cuda"]  # each rank pads its share, as on a GPU
    engine = tiny.make_engine(folder, mesh=mesh)
    engine.model.stages[-1].lm_head.chunk_logits = 13 * (tiny.VOCAB // 3)
    engine.forward_backward(tiny.random_examples(5), CrossEntropyLoss())
    return {name: gradient.numpy() for name, gradient in tiny.gradients(engine).items()}


def test_tensor_ranks_with_unequal_shares_of_the_vocabulary_take_the_same_chunks(tmp_path):
    assert tiny.VOCAB % 3
    folder = tiny.make_model(tmp_path, "llama", num_attention_heads=6, num_key_value_heads=3, hidden_size=48)
    found = {name: torch.from_numpy(each) for name, each in on_ranks(partial(in_chunks, folder), folder, tp=3).items()}
    tiny.assert_gradients_match(found, plain_sft(tiny.oracle(folder), tiny.random_examples(5))[1])
