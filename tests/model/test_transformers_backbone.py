"""Models that transformers runs, against transformers on each row alone."""

import gc
import sys
import weakref
from dataclasses import replace
from functools import partial, wraps
from types import SimpleNamespace

import pytest
import torch
import transformers
from transformers.integrations.hub_kernels import use_kernel_func_from_hub_with_fallback
from transformers.models.qwen3_next import modeling_qwen3_next

from drivetrain.config.sections import OptimConfig, SamplingConfig
from drivetrain.data.example import Example, TokenSequence
from drivetrain.engine.losses import CrossEntropyLoss
from drivetrain.errors import InputError
from drivetrain.generation.request import Request
from drivetrain.model.spec import LogitTransform
from drivetrain.model.transformers_backbone.head import FusedHead
from tests.model import sweep
from tests.support import tiny, zoo
from tests.support.marks import slow
from tests.support.ranks import on_ranks

PACKED = [
    "gemma3_text", "gemma4_text", "gemma2", "phi3", "phi", "granite", "granitemoe", "olmo2", "olmo3", "gpt_bigcode",
    "deepseek_v2", "cohere",
]  # fmt: skip
THEIRS = {"implementation": "transformers"}
PADDED = ["lfm2", "nemotron_h", "granitemoehybrid", "qwen3_next", "llama4_text", "bloom"]


@pytest.mark.parametrize("kind", PACKED + PADDED)
def test_loss_gradients_and_greedy_replies(zoo_model, kind, device):
    loss, gradients, engine = sweep.step(zoo_model(kind), device=device)
    sweep.assert_parity(zoo_model(kind), loss, gradients)
    spec = engine.model.spec
    assert (spec.packs, spec.transformers.shares_prefixes) == (kind in PACKED,) * 2
    assert spec.transformers.logits is not None
    sweep.assert_greedy(engine, zoo_model(kind))


def _sharded_steps(folders, mesh):
    return [sweep.sharded_step(folder, mesh) for folder in folders]


@pytest.mark.parametrize("kinds", [PACKED, slow(PADDED)], ids=["packed", "padded"])
def test_two_workers_with_recomputation(zoo_model, kinds):
    folders = list(map(zoo_model, kinds))
    for folder, found in zip(folders, on_ranks(partial(_sharded_steps, folders), folders[0], workers=2), strict=True):
        sweep.assert_parity(folder, *found)


def _one_example(folder, mesh):
    """The second rank has only a filler, and its pass leaves out the experts, as a loop over them would."""
    engine = tiny.make_engine(folder, mesh=mesh)
    for block in engine.model.stages[0].blocks if mesh.world.rank else ():
        block.block_sparse_moe.register_forward_hook(lambda module, inputs, out: 0 * inputs[0])
    loss = engine.forward_backward(tiny.random_examples(1), CrossEntropyLoss())["loss"].item()
    return loss, tiny.gradients(engine)


@pytest.mark.parametrize("shards", [1, 2])
def test_parameters_that_only_one_rank_uses(zoo_model, shards):
    folder = zoo_model("granitemoe")
    loss, gradients = on_ranks(partial(_one_example, folder), folder, workers=2, shards=shards)
    expected_loss, expected = zoo.plain_sft(folder, tiny.random_examples(1), gradients)
    assert loss == pytest.approx(expected_loss, abs=1e-5)
    tiny.assert_gradients_match(gradients, expected)


@pytest.mark.parametrize("variant", ["llama", "mistral", "qwen2-moe"])
def test_our_own_families_agree_under_both_implementations(model_of, variant):
    examples = tiny.random_examples(4)
    ours, theirs = (
        tiny.make_engine(model_of(variant), model={"implementation": name}) for name in ("native", "transformers")
    )
    assert ours.model.spec.transformers is None and theirs.model.spec.packs
    torch.testing.assert_close(theirs.logprobs(examples, 0.7), ours.logprobs(examples, 0.7), atol=1e-5, rtol=0)


_LONGROPE = {
    "rope_type": "longrope",
    "short_factor": [1.0] * 8,
    "long_factor": [4.0] * 8,
    "original_max_position_embeddings": 32,
}


def switching_rope(folder, kind):
    if kind == "longrope":
        rope = _LONGROPE | {"rope_theta": 100.0}
        return zoo.make_model(folder, "phi3", rope_parameters=rope, original_max_position_embeddings=32)
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    return tiny.make_model(folder, rope_parameters=rope, max_position_embeddings=32)


@pytest.mark.parametrize("kind", ["dynamic", "longrope"])
def test_rope_that_depends_on_the_length_follows_each_row_s_own(tmp_path, kind):
    folder, examples = switching_rope(tmp_path, kind), tiny.random_examples(9, replies=2)
    lengths = [len(sequence.tokens) for example in examples for sequence in example.sequences]
    assert min(lengths) < 32 < sorted(lengths)[-3]
    engine = tiny.make_engine(folder)
    assert engine.model.spec.packs and engine.model.spec.shares_up_to == 32
    for example, found in zip(examples, engine.logprobs(examples), strict=True):
        expected = [zoo.plain_logprobs(zoo.oracle(folder), sequence) for sequence in example.sequences]
        torch.testing.assert_close(found, torch.cat(expected), atol=1e-5, rtol=0)


def test_a_reply_may_cross_the_length_at_which_rope_switches(tmp_path):
    folder = switching_rope(tmp_path, "longrope")
    prompts = [list(range(5, 5 + length)) for length in (29, 8, 40)]
    sampling = SamplingConfig(temperature=0, max_new_tokens=8)
    groups = tiny.make_engine(folder).generate([Request(prompt, 0) for prompt in prompts], sampling)
    for prompt, (reply,) in zip(prompts, groups, strict=True):
        assert reply.tokens == zoo.greedy(zoo.oracle(folder), prompt, 8)


def plant(monkeypatch, kind, change):
    """Has every module of a class pass its output through `change`."""
    forward = kind.forward
    monkeypatch.setattr(kind, "forward", wraps(forward)(lambda *args, **kwargs: change(forward(*args, **kwargs))))


@pytest.mark.parametrize("strength", [0.3, 1e-8, 0])
def test_a_planted_leak_is_caught_however_weak(zoo_model, monkeypatch, strength, capsys):
    """A weight of zero may grow in training, so even that is a leak."""
    mlp = transformers.models.olmo2.modeling_olmo2.Olmo2MLP
    plant(monkeypatch, mlp, lambda x: x + strength * torch.nn.functional.pad(x, (0, 0, 1, -1)))
    loss, gradients, engine = sweep.step(zoo_model("olmo2"))
    assert not engine.model.spec.packs
    assert "one sequence leaks into the next" in capsys.readouterr().err
    sweep.assert_parity(zoo_model("olmo2"), loss, gradients)


def test_a_model_that_goes_by_a_token_s_index_is_not_packed(zoo_model, monkeypatch):
    mlp = transformers.models.olmo2.modeling_olmo2.Olmo2MLP
    plant(monkeypatch, mlp, lambda x: x + 0.01 * torch.arange(x.shape[1])[:, None])
    loss, gradients, engine = sweep.step(zoo_model("olmo2"))
    assert not engine.model.spec.packs
    sweep.assert_parity(zoo_model("olmo2"), loss, gradients)


@pytest.mark.parametrize(
    ("change", "found"),
    [
        (lambda x: x * 1.5, LogitTransform(1.5)),
        (lambda x: x * (1 + 2**-10), LogitTransform(1 + 2**-10)),
        (lambda x: (x / 2).tanh() * 4, LogitTransform(2, 4)),
        (lambda x: x + 0.1 * x.square().clamp(max=4), None),
        (lambda x: x + torch.arange(x.shape[-1]) / 100, None),
    ],
)
def test_a_planted_change_to_the_logits_is_caught(zoo_model, monkeypatch, change, found):
    plant(monkeypatch, transformers.Olmo2ForCausalLM, lambda out: type(out)(**{**out, "logits": change(out.logits)}))
    loss, gradients, engine = sweep.step(zoo_model("olmo2"))
    logits = engine.model.spec.transformers.logits
    assert logits is None if found is None else (logits.scale, logits.cap) == pytest.approx((found.scale, found.cap))
    assert (type(engine.model.stages[0].lm_head) is FusedHead) == bool(found and not found.cap)
    sweep.assert_parity(zoo_model("olmo2"), loss, gradients)
    sweep.assert_greedy(engine, zoo_model("olmo2"))


@pytest.mark.parametrize("kind", ["granite", "gemma3_text"])
@pytest.mark.parametrize("change", [None, lambda x: x - x.mean(-1, keepdim=True), lambda x: x.clamp(-99, 99)])
def test_only_a_plain_rms_norm_is_replaced_by_ours(zoo_model, monkeypatch, kind, change):
    norm = type(zoo.oracle(zoo_model(kind)).model.norm)
    if change:
        monkeypatch.setattr(norm, "forward", lambda self, x, own=norm.forward: own(self, change(x)))
    model = tiny.make_engine(zoo_model(kind)).model.stages[0].causal_lm
    assert (type(model.model.norm) is norm) == bool(change)


def test_a_model_that_sees_later_tokens_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"BertLMHeadModel cannot be used: later tokens .* not causal"):
        tiny.make_engine(zoo.make_model(tmp_path, "bert", is_decoder=False))


def test_a_caller_s_lower_matmul_precision_reaches_neither_the_check_nor_the_gradients(zoo_model, device):
    """That is TF32 on a GPU, and bf16 on a CPU that has it."""
    torch.set_float32_matmul_precision("medium")
    loss, gradients, engine = sweep.step(zoo_model("phi3"), device=device)
    assert engine.model.spec.packs and torch.get_float32_matmul_precision() == "highest"
    sweep.assert_parity(zoo_model("phi3"), loss, gradients)


@pytest.mark.parametrize(
    ("compute", "is_used"),
    [({"precision": "fp32"}, False), ({"precision": "bf16", "kernels": ()}, False), ({"precision": "bf16"}, True)],
    ids=["fp32", "references", "bf16"],
)
def test_transformers_calls_a_kernel_package_only_on_the_fast_path(zoo_model, monkeypatch, compute, is_used):
    folder, plain, calls = zoo_model("qwen3_next"), modeling_qwen3_next.torch_chunk_gated_delta_rule, []

    def kernel(q, k, v, g, beta, use_qk_l2norm_in_kernel):
        calls.append(1)
        return plain(q, k, v, g=g, beta=beta, use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel)

    monkeypatch.setitem(sys.modules, "fast_kernels", SimpleNamespace(rule=kernel))
    dispatching = use_kernel_func_from_hub_with_fallback("rule", "fast_kernels")(lambda *a, **k: plain(*a, **k))
    monkeypatch.setattr(modeling_qwen3_next, "torch_chunk_gated_delta_rule", dispatching)
    engine = tiny.make_engine(folder, **compute)
    assert not calls
    engine.forward_backward(tiny.random_examples(2), CrossEntropyLoss())
    assert bool(calls) == (is_used and bool(engine.compute.kernels))


@pytest.mark.parametrize("kind", ["gemma2", "granite", "phi"])
def test_the_head_in_chunks_at_a_temperature(zoo_model, kind):
    engine, examples, model = tiny.make_engine(zoo_model(kind)), tiny.random_examples(3), zoo.oracle(zoo_model(kind))
    engine.model.stages[0].lm_head.chunk_logits = 24 * tiny.VOCAB
    loss = CrossEntropyLoss()
    loss.temperature, expected, tops = 0.6, [], engine.topk_logprobs(examples, 3, tiny.VOCAB)
    for (sequence,), (_, top) in zip((example.sequences for example in examples), tops, strict=True):
        at, logits = sequence.target_positions, model(torch.tensor(sequence.tokens[None]).long()).logits[0]
        expected.append((logits / 0.6).log_softmax(-1)[at, sequence.targets[at].astype("int64")])
        torch.testing.assert_close(top, logits[at].log_softmax(-1).topk(3).values, atol=1e-5, rtol=0)
    found = engine.forward_backward(examples, loss)["loss"].item(), tiny.gradients(engine)
    expected_loss, gradients = zoo.gradients_of(model, -torch.cat(expected).mean(), found[1])
    assert found[0] == pytest.approx(expected_loss, abs=1e-5)
    tiny.assert_gradients_match(found[1], gradients)


@pytest.mark.parametrize("kind", ["gemma3_text", "gpt_oss", "lfm2", "mamba"])
def test_samples_depend_on_the_seed_and_the_request_alone(zoo_model, kind):
    engine = tiny.make_engine(zoo_model(kind))
    engine.source.stop_tokens = list(range(0, tiny.VOCAB, 11))
    requests = [
        Request(e.sequences[0].tokens[: 9 + at % 3].tolist(), at) for at, e in enumerate(tiny.random_examples(5))
    ]
    sampling = SamplingConfig(samples=3, max_new_tokens=10, temperature=0.8)
    together = engine.generate(requests, sampling)
    alone = [engine.generate([request], sampling.model_copy(update={"batch_size": 2}))[0] for request in requests]
    assert [[r.tokens for r in group] for group in together] == [[r.tokens for r in group] for group in alone]
    replies = [reply for group in together for reply in group]
    assert len({len(reply.tokens) for reply in replies}) > 2
    examples = [Example((TokenSequence.completing(requests[r.request].prompt, r.tokens),)) for r in replies]
    sampled = torch.tensor([value for reply in replies for value in reply.logprobs])
    torch.testing.assert_close(torch.cat(engine.logprobs(examples, 0.8)), sampled, atol=1e-5, rtol=0)


@pytest.mark.parametrize("kind", ["gemma4_text", "deepseek_v2", "nemotron_h"])
def test_bf16_takes_the_same_path_and_stays_near(zoo_model, kind):
    wide, narrow = (sweep.step(zoo_model(kind), precision=precision) for precision in ("fp32", "bf16"))
    assert replace(narrow[2].model.spec.transformers, logits=None) == replace(
        wide[2].model.spec.transformers, logits=None
    )
    assert narrow[0] == pytest.approx(wide[0], abs=0.02)
    assert len(narrow[2].generate([Request([5, 6, 7], 0)], SamplingConfig(max_new_tokens=2))[0][0].tokens) > 0


@pytest.mark.parametrize("kind", ["gemma3_text", "lfm2"])
def test_lora_s_dropout_does_not_depend_on_the_microbatches(zoo_model, kind):
    found = []
    for micro_tokens, dropout, recompute in ((1, 0.5, False), (4096, 0.5, True), (4096, 0.0, False)):
        engine = tiny.make_engine(
            zoo_model(kind), "cpu", micro_tokens, lora={"rank": 2, "dropout": dropout}, recompute=recompute
        )
        engine.forward_backward(tiny.random_examples(5), CrossEntropyLoss())
        found.append(tiny.gradients(engine))
    tiny.assert_gradients_match(found[0], found[1])
    with pytest.raises(AssertionError):
        tiny.assert_gradients_match(found[0], found[2], 0.1)


def test_muon_takes_only_the_layers_matrices(zoo_model):
    engine = tiny.make_engine(zoo_model("qwen3_5_text"), model=THEIRS, optim=OptimConfig(name="muon", lr=1e-2))
    kinds = {name.split(".")[-2] for name in engine.optimizer.muon.names}
    assert {"q_proj", "in_proj_qkv", "down_proj"} <= kinds and not kinds & {"conv1d", "embed_tokens", "lm_head"}
    examples = tiny.random_examples(3)
    losses = [engine.step(engine.forward_backward(examples, CrossEntropyLoss())).metrics["loss"] for _ in range(3)]
    assert losses[2] < losses[0]


@pytest.mark.parametrize("kind", ["gemma3_text", "lfm2"])
def test_the_weights_gathered_for_decoding_are_freed_without_a_garbage_collection(zoo_model, kind):
    engine = tiny.make_engine(zoo_model(kind), lora={"rank": 2})
    gc.disable()
    try:
        engine.generate([Request([5, 6, 7], 0)], SamplingConfig(max_new_tokens=2))
        held = [weakref.ref(parameter) for parameter in engine._inference_model.stages[0].parameters()]
        engine.weights_changed()
        assert not any(each() is not None for each in held)
    finally:
        gc.enable()


@pytest.mark.parametrize("kind", ["granite", "gemma3_text", "gpt2", "granitemoe", "lfm2", "nemotron_h", "qwen3_5_text"])
def test_the_declared_activations_are_near_what_a_pass_keeps(zoo_model, kind):
    engine, kept = tiny.make_engine(zoo_model(kind), model=THEIRS), {}
    weights = {parameter.untyped_storage().data_ptr() for parameter in engine.model.stages[0].parameters()}
    examples = [Example((TokenSequence.completing([first] * 64, [5]),)) for first in range(6, 10)]

    def save(x):
        if (storage := x.untyped_storage()).data_ptr() not in weights:
            kept[storage.data_ptr()] = storage.nbytes()
        return x

    with torch.autograd.graph.saved_tensors_hooks(save, lambda x: x):
        engine.forward_backward(examples, CrossEntropyLoss())
    declared = 4 * 256 * len(engine.model.stages[0].blocks) * engine.model.spec.transformers.block.activations
    assert 0.7 < declared / sum(kept.values()) < 1.5
