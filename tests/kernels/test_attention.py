"""The choice among a GPU's attention kernels, and the calls to them. On a CPU, plain formulas stand in for them."""

import json
import sys
from contextlib import nullcontext
from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch

import drivetrain
from drivetrain.data.example import Example, TokenSequence
from drivetrain.data.packing import pack
from drivetrain.engine import kernel_selection
from drivetrain.engine.losses import CrossEntropyLoss
from drivetrain.kernels import attention, check
from drivetrain.model.attention import PackedAttention
from drivetrain.parallel.mesh import Mesh
from tests.support import tiny
from tests.support.oracles import plain_attention, plain_sft

FLASH = torch.ops.aten._flash_attention_forward
NAMES = ["flash", "fa3", "fa4", "cudnn"]


def plain_varlen(q, k, v, query_bounds, key_bounds, longest_q, longest_k, left):
    assert all(x.dtype == torch.int32 and x.is_contiguous() for x in (query_bounds, key_bounds))
    assert q.stride(-1) == k.stride(-1) == v.stride(-1) == 1
    assert (query_bounds.diff().max(), key_bounds.diff().max()) == (longest_q, longest_k)
    segments = zip(pairwise(query_bounds), pairwise(key_bounds), strict=True)
    window = None if left is None else left + 1
    return torch.cat([plain_attention(q[a:b], k[c:d], v[c:d], window) for (a, b), (c, d) in segments])


@pytest.fixture
def stand_ins(monkeypatch, model):  # making a model imports modules that need the real operator
    """Offers all four kernels on a CPU. It counts their calls, and each adds that kernel's `seconds` to the clock."""
    state = SimpleNamespace(calls=[], seconds=dict.fromkeys(NAMES, 0.001), now=0.0)

    def called(name):
        state.calls.append(name)
        state.now += state.seconds[name]
        return nullcontext()

    def flash(*arguments, **sides):
        FLASH(*(x.detach().to("meta") if torch.is_tensor(x) else x for x in arguments), **sides)  # its signature
        assert arguments[8] and called("flash")  # causal
        return (plain_varlen(*arguments[:7], sides.get("window_size_left")),)

    def package(name, wrap):
        def varlen(q, k, v, *, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, causal, window_size=(None, 0)):
            assert causal and window_size[1] == 0 and called(name)
            return wrap(plain_varlen(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, window_size[0]))

        monkeypatch.setitem(attention.FLASH_PACKAGES, name, f"plain_{name}")
        monkeypatch.setitem(sys.modules, f"plain_{name}", SimpleNamespace(flash_attn_varlen_func=varlen))

    package("fa3", lambda out: out)
    package("fa4", lambda out: (out, None))
    monkeypatch.setattr(torch.ops.aten, FLASH.__name__, flash)
    monkeypatch.setattr(attention, "sdpa_kernel", lambda backend: called("cudnn"))
    monkeypatch.setattr(kernel_selection, "available_kernels", lambda *arguments: NAMES)
    monkeypatch.setattr(kernel_selection, "time", SimpleNamespace(perf_counter=lambda: state.now))
    yield state
    check.check.cache_clear()


def equally_long(count):
    tokens = torch.randint(tiny.VOCAB, (count, 25), generator=torch.Generator().manual_seed(0)).tolist()
    return [Example((TokenSequence.completing(each[:1], each[1:]),)) for each in tokens]


@pytest.mark.parametrize("variant", ["llama", "mistral"])
@pytest.mark.parametrize("name", NAMES[:3])
def test_training_with_shared_prefixes_and_windows(model_of, variant, name, stand_ins):
    examples, engine = tiny.random_examples(6, replies=2), tiny.make_engine(model_of(variant), kernels=(name,))
    stand_ins.calls.clear()
    engine.forward_backward(examples, CrossEntropyLoss())
    tiny.assert_gradients_match(tiny.gradients(engine), plain_sft(tiny.oracle(model_of(variant)), examples)[1])
    assert stand_ins.calls == [name] * engine.model.spec.num_layers


def test_cudnn_takes_only_equally_long_sequences(model, stand_ins):
    engine = tiny.make_engine(model, kernels=("cudnn", "flash"))
    for examples, name in ((equally_long(3), "cudnn"), (tiny.random_examples(3), "flash")):
        stand_ins.calls.clear()
        engine.forward_backward(examples, CrossEntropyLoss())
        tiny.assert_gradients_match(tiny.gradients(engine), plain_sft(tiny.oracle(model), examples)[1])
        assert set(stand_ins.calls) == {name}
    cpu = torch.device("cpu")
    assert not PackedAttention(pack([], cpu).layout, engine.model.spec, cpu).segments.dense


@pytest.mark.parametrize("fastest", NAMES)
def test_the_fastest_is_chosen(model, stand_ins, fastest):
    engine = tiny.make_engine(model, micro_tokens=100, kernels=tuple(NAMES))
    stand_ins.seconds |= {name: 0.03 for name in NAMES if name != fastest}
    chosen = kernel_selection.fastest_attention(
        engine.compute, engine.source.spec, equally_long(2), Mesh(torch.device("cpu"))
    )
    assert (chosen.attention, set(chosen.kernels)) == (fastest, {fastest, "flash" if fastest == "cudnn" else fastest})


def test_only_the_start_of_a_very_long_sequence_is_timed(model, stand_ins, monkeypatch):
    engine, lengths = tiny.make_engine(model, micro_tokens=50, kernels=tuple(NAMES)), set()
    monkeypatch.setattr(kernel_selection, "_LONGEST_TIMED", 10)
    monkeypatch.setattr(kernel_selection, "_seconds", lambda *arguments: lengths.add(arguments[2].longest) or 1)
    kernel_selection.fastest_attention(engine.compute, engine.source.spec, equally_long(2), engine.mesh)
    assert lengths == {(10, 10)}


def test_sdpa_may_not_choose_cudnn_which_plans_anew_for_each_length(model):
    torch.backends.cuda.enable_cudnn_sdp(True)
    tiny.make_engine(model)
    assert not torch.backends.cuda.cudnn_sdp_enabled()


def test_the_choice_is_logged_once_recorded_and_kept_on_resuming(config, cli, stand_ins):
    stand_ins.seconds |= {"flash": 0.05, "fa4": 0.05}  # cuDNN is as quick, but these rows differ in length
    assert cli("sft", config, {"run.stop_at": 1})[2].count("FlashAttention 3") == 1
    assert json.loads((config["run.dir"] / "config.json").read_text())["automatic"]["attention"] == "fa3"
    stand_ins.seconds |= {"flash": 0, "fa3": 0.05}
    assert "FlashAttention 3" in cli("sft", config, {"run.stop_at": 2})[2]
    assert "FlashAttention 4" in cli("sft", config, {"train.attention": "fa4"})[2]
    assert "cudnn" not in stand_ins.calls


def test_a_kernel_that_cannot_run_here_is_refused_by_name(config):
    with pytest.raises(drivetrain.InputError, match="attention is fa3, which cannot run this model here"):
        drivetrain.sft(config, {"train.attention": "fa3"})
