"""The C++ kernels against plain formulas in fp64, and the torch kernels that stand in for them."""

import functools
import platform
import random
from itertools import accumulate

import pytest
import torch
import torch.nn.functional as F

from drivetrain.kernels import elementwise
from drivetrain.kernels.cpu import attention, library, rows
from drivetrain.kernels.dispatch import using
from tests.support import tiny
from tests.support.oracles import plain_attention

pytestmark = pytest.mark.skipif(not library.available(torch.device("cpu"), torch.float32), reason="no C++ compiler")


@pytest.fixture(params=[torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
def dtype(request):
    torch.manual_seed(0)
    return request.param


def assert_rounded(found, exact):
    """To half of bf16's last place, and otherwise to fp32's errors in a sum."""
    rtol = 2**-8 if found.dtype == torch.bfloat16 else 1e-6
    torch.testing.assert_close(found.double(), exact, rtol=rtol, atol=2e-6 * max(1, exact.abs().sum() ** 0.25))


def assert_same_function(kernel, formula, *inputs):
    narrow, wide = ([x.detach().to(to).requires_grad_() for x in inputs] for to in (inputs[0].dtype, torch.float64))
    found, exact = kernel(*narrow), formula(*wide)
    grad = torch.randn_like(found)
    founds = found, *torch.autograd.grad(found, narrow, grad)
    for one, other in zip(founds, (exact, *torch.autograd.grad(exact, wide, grad.double())), strict=True):
        assert_rounded(one.detach(), other.detach())


def rotated(x, cos, sin):
    low, high = x.chunk(2, -1)
    return x * cos + torch.cat([-high * sin, low * sin], -1)


def check_rows(dtype):
    for tokens, heads, width in [(0, 1, 4), (1, 1, 2), (7, 3, 10), (130, 2, 64), (65, 4, 200)]:
        x, weight = torch.randn(tokens, heads + 1, width).to(dtype)[:, 1:], torch.randn(width).to(dtype)
        assert_same_function(
            lambda x, w: elementwise.rms_norm(x, w, 1e-5), lambda x, w: F.rms_norm(x, w.shape, w, 1e-5), x, weight
        )
        angles = torch.randn(tokens, 1, width // 2)
        waves = {"cos": angles.cos().repeat(1, 1, 2).to(dtype), "sin": angles.sin().to(dtype)}
        assert_same_function(functools.partial(elementwise.rotate, **waves), functools.partial(rotated, **waves), x)
        assert_same_function(elementwise.swiglu, lambda x: F.silu(x.chunk(2, 1)[0]) * x.chunk(2, 1)[1], 4 * x[:, 0])
        assert_rounded(rows.gelu(4 * x), F.gelu((4 * x).double(), approximate="tanh"))
        logits, wide, total = 9 * x.flatten(1), torch.empty(tokens, heads * width), torch.ones(tokens, width)
        exact = logits.double()
        assert_rounded(rows.softmax(logits, wide, 0.7), (exact / 0.7).logsumexp(1, keepdim=True))
        assert_rounded(wide, (exact / 0.7).softmax(1))
        rows.softmax(logits, logits)
        assert_rounded(logits, exact.softmax(1))
        assert_rounded(rows.accumulate(total, x[:, 0]), 1 + x[:, 0].double())


def random_heads(rng):
    """Groups, the heads in each, their width and a window."""
    return rng.randint(1, 3), rng.randint(1, 7), rng.choice([2, 8, 24, 64, 80]), rng.choice([None, None, 1, 5, 40])


def check_attention(dtype, seed):
    groups, group, width, window = random_heads(rng := random.Random(seed))
    queries = [rng.choice([1, rng.randint(1, 90)]) for _ in range(rng.randint(1, 4))]
    keys = [count + rng.choice([0, rng.randint(1, 70)]) for count in queries]
    bounds = torch.tensor([[0, *accumulate(queries)], [0, *accumulate(keys)]], dtype=torch.int32)

    def formula(q, k, v):
        segments = zip(q.split(queries), k.split(keys), v.split(keys), strict=True)
        return torch.cat([plain_attention(*segment, window) for segment in segments])

    q, (k, v) = torch.randn(sum(queries), groups * group, width), torch.randn(2, sum(keys), groups, width).to(dtype)
    assert_same_function(lambda *x: attention.attend(*x, bounds, max(keys), window), formula, q.to(dtype), k, v)


def check_decoding(dtype, seed):
    groups, group, width, window = random_heads(rng := random.Random(seed))
    prompts, replies = (torch.randn(2, slots, groups, room, width).to(dtype) for slots, room in ((3, 50), (6, 30)))
    table = torch.tensor([[rng.randrange(3), rng.randint(1, 50), rng.randrange(30)] for _ in range(5)]).T.contiguous()
    q, (k, v) = torch.randn(5, groups * group, width).to(dtype), torch.randn(2, 5, groups, width).to(dtype)
    stored = replies.clone()
    found = attention.decode(q, k, v, table, prompts, replies, window)
    for slot, (owner, shared, own) in enumerate(table.T.tolist()):
        stored[0, slot, :, own], stored[1, slot, :, own] = k[slot], v[slot]
        entries = torch.cat([prompts[:, owner, :, :shared], stored[:, slot, :, : own + 1]], 2).transpose(1, 2)
        assert_rounded(found[slot], plain_attention(q[slot, None].double(), *entries.double(), window)[0])
    assert torch.equal(replies, stored)


def check_all(dtype):
    with using(("cpp_norm", "cpp_rotate", "cpp_swiglu")):
        check_rows(dtype)
    for seed in range(40):
        check_attention(dtype, seed)
        check_decoding(dtype, seed)


def test_values_and_gradients_are_exact_but_for_one_rounding(dtype):
    check_all(dtype)


@pytest.fixture
def rebuilt(monkeypatch, tmp_path):
    monkeypatch.setattr(library, "_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(library, "_library", functools.cache(library._library.__wrapped__))
    return tmp_path / "cache"


@pytest.mark.skipif(platform.machine() != "x86_64", reason="these are x86's")
@pytest.mark.parametrize("cpu", ["haswell", pytest.param("x86-64", marks=pytest.mark.slow)])
def test_narrower_vectors(rebuilt, monkeypatch, cpu):
    monkeypatch.setattr(library, "_FLAGS", [flag.replace("native", cpu) for flag in library._FLAGS])
    check_all(torch.bfloat16)
    assert len(list(rebuilt.glob("*.so"))) == 1


def test_a_cache_that_cannot_be_written_is_done_without(rebuilt):
    rebuilt.write_text("not a folder")
    assert library.available(torch.device("cpu"), torch.float32)
    check_attention(torch.float32, 0)


@pytest.mark.parametrize("compiler", ["false", "no-such-compiler"])
def test_a_run_without_a_compiler_says_so_and_gives_the_same(config, cli, tmp_path, rebuilt, monkeypatch, compiler):
    monkeypatch.setenv("CXX", compiler)
    code, _, messages = cli("sft", config)
    assert (code, "no fused kernels, which need a C++ compiler" in messages) == (0, True)
    monkeypatch.undo()
    assert "fused CPU kernels" in cli("sft", config, {"run.dir": tmp_path / "fused"})[2]
    plain, fused = ([line["loss"] for line in tiny.metrics(tmp_path / name)] for name in ("run", "fused"))
    assert plain == pytest.approx(fused, rel=1e-5)


def test_the_number_of_threads_changes_no_bit(dtype):
    def results(threads):
        torch.set_num_threads(threads)
        out = attention.attend(elementwise.rms_norm(q, weight, 1e-5), k, k, bounds, 200, None)
        return out, *torch.autograd.grad(out, (q, k, weight), q.detach())

    q, k, weight = (torch.randn(size).to(dtype).requires_grad_() for size in ((300, 4, 32), (300, 2, 32), 32))
    bounds, before = torch.tensor([[0, 200, 300]] * 2, dtype=torch.int32), torch.get_num_threads()
    try:
        with using(("cpp_norm",)):
            assert all(map(torch.equal, results(1), results(3)))
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_number_that_is_not_finite_shows_in_the_result_and_stays_in_its_segment(dtype, bad):
    """The guards rely on the first. The second needs the scratch memory of one segment not to reach the next."""
    x = torch.randn(45, 1, 24).to(dtype)
    x[20, 0, 3] = bad
    assert rows.softmax(x[:, 0], None).isnan().nonzero()[:, 0].tolist() == [20]
    assert not rows.swiglu(x[:, 0])[20].isfinite().all()
    assert not rows.norm(x, torch.ones(24), 1e-5)[0][20].isfinite().all()
    out = attention.attend(x.requires_grad_(), x, x, torch.tensor([[0, 27, 45]] * 2, dtype=torch.int32), 27, None)
    for found in (out, *torch.autograd.grad(out.sum(), x)):
        assert not found[:27].isfinite().all() and found[27:].isfinite().all()


def test_a_library_that_is_cut_short_is_built_again(rebuilt):
    assert library.available(torch.device("cpu"), torch.float32)
    (path,) = rebuilt.glob("*.so")
    whole = path.read_bytes()
    path.unlink()  # this process has it mapped
    path.write_bytes(whole[:5000])
    library._library.cache_clear()
    check_attention(torch.float32, 0)
    assert path.stat().st_size == len(whole)
