"""Logits, losses and raw gradients against transformers, which sees one sequence at a time."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from drivetrain.config.sections import OptimConfig, PreferenceConfig
from drivetrain.data.example import Example, TokenSequence, with_column
from drivetrain.data.packing import pack
from drivetrain.engine.losses import CrossEntropyLoss, PairwiseLoss
from drivetrain.kernels import attention, softmax
from drivetrain.model.attention import PackedAttention
from drivetrain.model.head import LMHead
from tests.support import tiny
from tests.support.marks import SAMPLED_VARIANTS, slow, variants_and_kernels
from tests.support.oracles import plain_sft


def plain_dpo(policy, reference, pairs, settings):
    beta, losses, chosen_logprobs = settings.beta, [], []
    for pair in pairs:
        ours = [tiny.plain_logprobs(policy, sequence) for sequence in pair.sequences]
        theirs = [tiny.plain_logprobs(reference, sequence).detach() for sequence in pair.sequences]
        won, lost = (a.double().sum() - b.double().sum() for a, b in zip(ours, theirs, strict=True))
        goal = (pair.columns["win_rate"][0] - 0.5) / beta
        by_name = {
            "sigmoid": -F.logsigmoid(beta * (won - lost)),
            "ipo": (won / len(ours[0]) - lost / len(ours[1]) - 1 / (2 * beta)) ** 2,
            "sppo": (won - goal) ** 2 + (lost + goal) ** 2,
            "sppo_hard": (won - 0.5 / beta) ** 2 + (lost + 0.5 / beta) ** 2,
        }
        losses.append(by_name[settings.loss])
        chosen_logprobs.append(ours[0])
    loss = torch.stack(losses).mean() - settings.nll_weight * torch.cat(chosen_logprobs).mean()
    loss.backward()
    return loss.item(), tiny.oracle_gradients(policy)


def scored(pairs, reference):
    return with_column(pairs, "reference", reference.logprobs(pairs))


@pytest.mark.parametrize("variant", tiny.VARIANTS)
def test_logits(model_of, variant, device):
    tokens = np.random.default_rng(0).integers(0, tiny.VOCAB, 300).tolist()
    expected = tiny.oracle(model_of(variant))(torch.tensor([tokens])).logits[0]
    assert (tiny.logits(tiny.make_engine(model_of(variant), device), tokens) - expected).abs().max() < 1e-5


@pytest.mark.parametrize("variant", tiny.VARIANTS)
@pytest.mark.usefixtures("kernels")
def test_sft_loss_and_gradients_however_the_batch_is_split(model_of, variant, device):
    examples = tiny.random_examples(7)
    loss, gradients = plain_sft(tiny.oracle(model_of(variant)), examples)
    for micro_tokens in (1, 90, 4096):
        engine = tiny.make_engine(model_of(variant), device, micro_tokens)
        assert engine.forward_backward(examples, CrossEntropyLoss())["loss"].item() == pytest.approx(loss, abs=1e-5)
        tiny.assert_gradients_match(tiny.gradients(engine), gradients)


@pytest.mark.parametrize(
    ("variant", "name", "nll_weight"),
    [(variant, "sigmoid", 0) for variant in SAMPLED_VARIANTS]
    + [slow(variant, "sigmoid", 0) for variant in tiny.VARIANTS if variant not in SAMPLED_VARIANTS]
    + [(variant, name, 0.3) for variant in ("llama", "qwen2-moe") for name in ("sigmoid", "ipo", "sppo", "sppo_hard")],
)
def test_dpo_loss_and_gradients_however_the_batch_is_split(model_of, variant, name, nll_weight, device):
    settings = PreferenceConfig(loss=name, beta=0.2, nll_weight=nll_weight)
    pairs = with_column(tiny.random_examples(5, replies=2), "win_rate", list(torch.linspace(0.4, 1, 5).split(1)))
    loss, gradients = plain_dpo(tiny.oracle(model_of(variant)), tiny.oracle(model_of(variant, 1)), pairs, settings)
    for micro_tokens in (1, 130, 4096):
        engine, reference = (tiny.make_engine(model_of(variant, seed), device, micro_tokens) for seed in (0, 1))
        found = engine.forward_backward(scored(pairs, reference), PairwiseLoss(settings))
        assert found["loss"].item() == pytest.approx(loss, rel=1e-5)
        tiny.assert_gradients_match(tiny.gradients(engine), gradients)


@pytest.mark.parametrize("variant", ["llama", "mistral", "qwen2"])
@pytest.mark.usefixtures("kernels")
def test_long_segments_in_tiles_and_chunks(model_of, variant, device, monkeypatch):
    monkeypatch.setattr(attention, "QUERY_TILE", 4)
    monkeypatch.setitem(softmax._BLOCK_LOGITS, device, 5 * tiny.VOCAB)
    examples = tiny.random_examples(4, replies=3)
    engine = tiny.make_engine(model_of(variant), device)
    engine.model.stages[0].lm_head.chunk_logits = 13 * tiny.VOCAB
    engine.forward_backward(examples, CrossEntropyLoss())
    tiny.assert_gradients_match(tiny.gradients(engine), plain_sft(tiny.oracle(model_of(variant)), examples)[1])


@pytest.mark.parametrize("variant", ["qwen3", "qwen2-moe"])
def test_recomputation_changes_nothing(model_of, variant, device):
    examples, engine = tiny.random_examples(7), tiny.make_engine(model_of(variant), device, 90, recompute=True)
    engine.forward_backward(examples, CrossEntropyLoss())
    tiny.assert_gradients_match(tiny.gradients(engine), plain_sft(tiny.oracle(model_of(variant)), examples)[1])


def test_recomputation_keeps_fewer_activations(model):
    def kept(recompute):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.numel()) or x, lambda x: x):
            tiny.make_engine(model, recompute=recompute).forward_backward(tiny.random_examples(30), CrossEntropyLoss())
        return sum(sizes)

    assert kept(True) < kept(False) / 4


@variants_and_kernels
def test_bf16_is_as_near_to_fp32_as_transformers_in_bf16(tmp_path, variant, device):
    def error(found):
        return torch.stack([(found[name].float() - grad).norm() for name, grad in exact.items()]).norm()

    # Every expert is active. Otherwise the error is that of whichever tokens a rounding happens to reroute.
    experts = tiny.VARIANTS[variant].get("num_experts") or tiny.VARIANTS[variant].get("num_local_experts")
    folder = tiny.make_model(tmp_path, variant, **{"num_experts_per_tok": experts} if experts else {})
    examples = tiny.random_examples(12, replies=2)
    loss, exact = plain_sft(tiny.oracle(folder), examples)
    peer = plain_sft(tiny.oracle(folder, dtype=torch.bfloat16), examples)[1]
    engine = tiny.make_engine(folder, device, 300, "bf16")
    assert engine.forward_backward(examples, CrossEntropyLoss())["loss"].item() == pytest.approx(loss, rel=2e-3)
    gradients = tiny.gradients(engine)
    assert {grad.dtype for grad in gradients.values()} == {torch.float32}
    assert error(gradients) < 1.5 * error(peer)


def test_master_weights_keep_updates_that_bf16_would_lose(model, device):
    engine = tiny.make_engine(model, device, precision="bf16", optim=OptimConfig(lr=1e-5, schedule="constant"))
    master = engine.model.masters["norm.weight"]
    before = master.clone()
    engine.forward_backward(tiny.random_examples(4), CrossEntropyLoss())
    engine.step()
    assert (master - before).abs().median().item() == pytest.approx(1e-5, rel=0.02)
    assert all(
        torch.equal(p, engine.model.masters[name].bfloat16()) for name, p in engine.model.stages[0].named_parameters()
    )


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("variant", ["llama", "mistral"])
def test_changing_an_example_leaves_its_neighbours_alone(model_of, variant, precision, device):
    engine, examples = tiny.make_engine(model_of(variant), device, precision=precision), tiny.random_examples(6)
    tokens, targets = examples[2].sequences[0].tokens.copy(), examples[2].sequences[0].targets
    tokens[14:] = (tokens[14:] + 1) % tiny.VOCAB  # after the shared system prompt, so the layout stays
    before = engine.logprobs(examples)
    after = engine.logprobs([*examples[:2], Example((TokenSequence(tokens, targets),)), *examples[3:]])
    assert [torch.allclose(a, b, rtol=0, atol=1e-6) for a, b in zip(before, after, strict=True)] == [
        index != 2 for index in range(6)
    ]


@pytest.mark.usefixtures("kernels")
def test_head_scores_several_ids_a_position():
    torch.manual_seed(0)
    head, hidden, weights = LMHead(8, range(50)), torch.randn(11, 8, requires_grad=True), torch.randn(11, 3)
    torch.nn.init.normal_(head.weight)
    head.chunk_logits, ids = 4 * 50, torch.rand(11, 50).argsort(1)[:, :3]
    weights[0], weights[1], ids[2, 2] = 0, torch.tensor([1.0, -1.0, 0.0]), ids[2, 0]
    ours, plain = head(hidden, ids), (hidden @ head.weight.T).log_softmax(1).gather(1, ids)
    torch.testing.assert_close(ours, plain)
    torch.testing.assert_close(*(torch.autograd.grad(out, (hidden, head.weight), weights) for out in (ours, plain)))


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_dpo_starts_at_ln_2(model, precision, device):
    policy, reference = (tiny.make_engine(model, device, 130, precision) for _ in range(2))
    found = policy.forward_backward(
        scored(tiny.random_examples(6, replies=2), reference), PairwiseLoss(PreferenceConfig())
    )
    assert found["loss"].item() == pytest.approx(np.log(2), abs=1e-7)


def test_identical_replies_have_no_margin_and_a_first_token_has_a_gradient(model_of):
    def run(rejected):
        prompt = list(range(20))
        pair = Example(
            (TokenSequence.completing(prompt, [5, 6]), replace(TokenSequence.completing(prompt, rejected), reply=1))
        )
        found = policy.forward_backward(scored([pair], reference), PairwiseLoss(PreferenceConfig()))
        return abs(found["reward_margin"].item()), policy.step().metrics["grad_norm"]

    policy, reference = tiny.make_engine(model_of("llama")), tiny.make_engine(model_of("llama", 1))
    assert max(run([5, 6])) < 1e-6
    assert min(run([7, 6])) > 1e-3


@pytest.mark.parametrize(("variant", "length"), [("llama", 40), ("llama", 450), ("mistral", 450), ("qwen2", 600)])
@pytest.mark.usefixtures("kernels")
def test_attention_of_any_length_equals_a_dense_mask(model_of, variant, length):
    """Short, halved and long segments each take a path of their own on a CPU."""
    spec, tokens = tiny.make_engine(model_of(variant)).source.spec, list(range(length))
    layout = pack([Example((TokenSequence.completing(tokens[:1], [*tokens[1:], 0]),))], torch.device("cpu")).layout
    torch.manual_seed(0)
    *inputs, grad = (torch.randn(length, heads, 16).bfloat16().float() for heads in (4, 2, 2, 4))
    q, k, v = (x.requires_grad_().transpose(0, 1).repeat_interleave(4 // x.shape[1], 0) for x in inputs)
    distance = torch.arange(length)[:, None] - torch.arange(length)
    hidden = (distance < 0) | (distance >= (spec.sliding_windows[-1] or length))
    plain = ((q @ k.mT / 4).masked_fill(hidden, -torch.inf).softmax(-1) @ v).transpose(0, 1)
    expected = plain, *torch.autograd.grad(plain, inputs, grad)
    for dtype, tolerance in ((torch.float32, 1e-5), (torch.bfloat16, 2**-7)):
        out = PackedAttention(layout, spec, torch.device("cpu"))(-1, *(x.to(dtype) for x in inputs))
        for found, wanted in zip((out, *torch.autograd.grad(out, inputs, grad.to(dtype))), expected, strict=True):
            assert (found - wanted).norm() < tolerance * wanted.norm()
