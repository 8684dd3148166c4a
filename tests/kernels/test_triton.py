"""The Triton kernels against plain formulas in fp64, on a GPU or under Triton's interpreter."""

import os
import random
import subprocess
import sys
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from transformers import TopKLogitsWarper, TopPLogitsWarper

from drivetrain.config.sections import SamplingConfig
from drivetrain.kernels.attention import Segments, attention
from drivetrain.kernels.cases import CASES
from drivetrain.kernels.dispatch import using
from drivetrain.kernels.elementwise import split_heads, swiglu
from drivetrain.kernels.paged_attention import PAGE, Pages, paged_attention
from drivetrain.kernels.permute import Permutation
from drivetrain.kernels.sampling import sample
from drivetrain.kernels.softmax import logsumexp
from tests.support.oracles import plain_attention
from tests.support.paths import ROOT

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, in the interpreter, about inf and NaN


@pytest.fixture(params=[torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
def normal(request, triton_device):
    torch.manual_seed(0)
    with using([name for name in CASES if name.startswith("triton")]):
        yield lambda *size, std=1: (std * torch.randn(size)).to(triton_device, request.param)


def assert_rounded(found, exact, atol=2e-6):
    """To bf16's last place, since the interpreter rounds toward zero, and otherwise to fp32's errors in a sum."""
    rtol = 2**-7 if found.dtype == torch.bfloat16 else 1e-5
    torch.testing.assert_close(found.detach().double(), exact.detach(), rtol=rtol, atol=atol)


def assert_same_function(normal, kernel, formula, inputs, atol=1e-5):
    """Their results and their gradients. The formula runs in fp64."""
    wide = [x.double().requires_grad_() for x in inputs]
    found, exact = kernel(*(x.requires_grad_() for x in inputs)), formula(*wide)
    grad = normal(*reversed(found.shape)).permute(*reversed(range(found.ndim)))  # it need not be contiguous
    founds = found, *torch.autograd.grad(found, inputs, grad)
    for one, other in zip(founds, (exact, *torch.autograd.grad(exact, wide, grad.double())), strict=True):
        assert_rounded(one, other, atol)


@pytest.mark.parametrize(("rows", "width"), [(0, 8), (1, 1), (7, 301), (3, 2048)])
def test_swiglu(normal, rows, width):
    inputs = [normal(rows, 2 * width, std=4)]
    assert_same_function(normal, swiglu, lambda x: F.silu(x[:, :width]) * x[:, width:], inputs)


@pytest.mark.parametrize("normed", [False, True], ids=["plain", "normed"])
@pytest.mark.parametrize(("tokens", "heads", "kv_heads", "head_dim"), [(0, 1, 1, 2), (19, 9, 3, 24), (9, 28, 4, 128)])
def test_splitting_heads(normal, normed, tokens, heads, kv_heads, head_dim):
    cos, sin = normal(2, tokens, 1, head_dim // 2)

    def kernel(qkv, *norms):
        return torch.cat(split_heads(qkv, kv_heads, cos.repeat(1, 1, 2), sin, norms or None, 1e-5), 1)

    def formula(qkv, *norms):
        q, k, v = qkv.split([heads, kv_heads, kv_heads], 1)
        if norms:
            q, k = (F.rms_norm(x, [head_dim], weight, 1e-5) for x, weight in zip((q, k), norms, strict=True))
        low, high = torch.cat([q, k], 1).chunk(2, -1)
        return torch.cat([torch.cat([low * cos - high * sin, high * cos + low * sin], -1), v], 1)

    inputs = [normal(tokens, heads + 2 * kv_heads, head_dim), *(normal(head_dim) for _ in range(2 * normed))]
    assert_same_function(normal, kernel, formula, inputs, atol=1e-4)


@pytest.mark.parametrize("seed", range(5))
def test_attention(normal, seed):
    if normal(1).is_cuda and normal(1).dtype == torch.float32:
        pytest.skip("a GPU runs it in bf16 only")
    rng = random.Random(seed)
    kv_heads, group, head_dim = rng.randint(1, 2), (1, 3, 7, 2, 2)[seed], (8, 24, 64, 128, 256)[seed]
    queries, window = [1, rng.randint(2, 63), 64, rng.randint(65, 200)], (None, 1, 70, None, 17)[seed]
    keys = [count + rng.choice([0, rng.randint(1, 150)]) for count in queries]

    def formula(q, k, v):
        each = zip(q.cpu().split(queries), k.cpu().split(keys), v.cpu().split(keys), strict=True)
        return torch.cat([plain_attention(*segment, window) for segment in each]).to(q.device)

    q, (k, v) = normal(sum(queries), kv_heads * group, head_dim), normal(2, sum(keys), kv_heads, head_dim)
    kernel = partial(attention, segments=Segments(queries, keys, q.device), window=window)
    assert_same_function(normal, kernel, formula, [q, k, v], atol=0.06 if q.dtype == torch.bfloat16 else 1e-5)


def test_attention_past_two_billion_values(triton_device):
    """Only the last tile runs, so on a CPU the rest of these 4 GiB tensors never takes memory."""
    from drivetrain.kernels.gpu.attention import VarlenAttention

    tokens, heads, width = 2**18 + 8, 64, 128
    q = torch.empty(tokens, heads, width, dtype=torch.bfloat16, device=triton_device)
    q[-1], (k, v) = 1, torch.zeros(2, tokens, 1, width).to(q)
    k[-1], v[-2], v[-1] = 1, 3, 7  # the last query all but ignores the key before its own
    last = Segments([tokens], [tokens], q.device).tiles(64, heads)[:1]
    out = VarlenAttention.apply(q, k, v, lambda size, group: last, 2, None)
    assert_rounded(out[-1], torch.full_like(out[-1], 7, dtype=torch.float64))


@pytest.mark.parametrize(("rows", "vocab"), [(0, 5), (1, 1), (3, 2), (5, 301), (2, 8192), (2, 20_011)])
def test_softmax(normal, rows, vocab):
    logits = normal(rows, vocab, std=9)
    logits[1:, : vocab // 2] = -torch.inf
    exact = logits.double()
    assert_rounded(logsumexp(logits), exact.logsumexp(1, keepdim=True))
    assert torch.equal(logits.double(), exact)
    logsumexp(logits, overwrite=True)
    assert_rounded(logits, exact.softmax(1), atol=1e-30)


@pytest.mark.gpu
def test_softmax_past_two_billion_logits():
    logits = torch.zeros(14_200, 151_936, dtype=torch.bfloat16, device="cuda")
    logits[-1, 7] = 30
    with using(("triton_softmax",)):
        assert logsumexp(logits, overwrite=True)[-1].item() == pytest.approx(30)
    assert logits[-1, 7].item() == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize(
    ("vocab", "temperature", "top_k", "top_p"),
    [(1, 1, 0, 1), (301, 0.5, 0, 1), (301, 1.5, 7, 1), (77, 1, 1, 1), (301, 3, 0, 0.95), (17_001, 2, 2000, 0.7)],
)
def test_the_sampler_inverts_the_distribution_that_transformers_gives(normal, vocab, temperature, top_k, top_p):
    logits = normal(4, vocab, std=3) - 4 * torch.arange(4, device=normal(1).device).unsqueeze(1).bfloat16()
    draws, exact = torch.rand(4, dtype=torch.float64).to(logits.device), logits.double() / temperature
    scores = TopKLogitsWarper(top_k or vocab)(None, exact)
    scores = TopPLogitsWarper(top_p)(None, scores) if top_p < 1 else scores
    least = scores.where(scores.isfinite(), torch.inf).amin(1, keepdim=True)  # ties at the edge all stay
    expected = (exact.where(exact >= least, -torch.inf).softmax(1).cumsum(1) < draws.unsqueeze(1)).sum(1)
    settings = SamplingConfig(temperature=temperature, top_k=top_k, top_p=top_p)
    tokens, logprobs = sample(logits, draws, settings)
    assert tokens.tolist() == expected.tolist()
    assert_rounded(logprobs, exact.log_softmax(1)[range(4), tokens], atol=1e-5)
    with using(()):
        assert sample(logits, draws, settings)[0].tolist() == expected.tolist()


def test_the_sampler_at_its_edges(normal):
    logits = normal(6, 37)
    logits[0, 5], logits[1, 36], logits[2] = torch.nan, torch.inf, -torch.inf
    logits[3:], logits[3:, [4, 9, 30]] = -torch.inf, torch.tensor([0.0, -0.0, 0.0]).to(logits)
    draws = torch.tensor([0.5, 0.5, 0.5, 2**-53, 0.5, 1 - 2**-53], dtype=torch.float64, device=logits.device)
    for settings in (SamplingConfig(), SamplingConfig(top_k=9, top_p=1e-9), SamplingConfig(temperature=1e-40, top_k=2)):
        assert sample(logits, draws, settings)[0].tolist() == [-1, -1, -1, 4, 9, 30]


@pytest.mark.parametrize(("tokens", "active", "experts", "width"), [(0, 2, 3, 8), (1, 1, 1, 1), (9, 3, 7, 50)])
def test_the_movement_of_tokens(normal, tokens, active, experts, width):
    x, rows, weights = normal(tokens, width), normal(tokens * active, width), normal(tokens, active).float()
    chosen = torch.rand(tokens, experts).topk(active).indices.to(x.device)
    order = Permutation(chosen, experts)
    pairs = sorted(range(tokens * active), key=lambda pair: chosen.flatten()[pair].item())
    pairs = torch.tensor(pairs, dtype=torch.long, device=x.device)
    assert order.ends.tolist() == chosen.flatten().bincount(minlength=experts).cumsum(0).tolist()

    def unpermuted(rows, weights):
        return rows.new_zeros(tokens, width).index_add(0, pairs // active, rows * weights.flatten()[pairs, None])

    assert_same_function(normal, order.permute, lambda x: x[pairs // active], [x])
    assert_same_function(normal, order.unpermute, unpermuted, [rows, weights])


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("kernel", ["triton_paged_attention", "the reference"])
def test_paged_attention(normal, kernel, seed):
    rng = random.Random(seed)
    kv_heads, group, head_dim = rng.randint(1, 2), (1, 3, 7, 17, 2)[seed], (2, 24, 64, 80, 128)[seed]
    window, width = (None, 1, 70, None, 300)[seed], (14, 14, 14, 50, 70)[seed]  # a wide table splits the keys
    replies = [(0, 0), (PAGE, PAGE), (5, 140), (rng.randint(1, 99), rng.randint(99, width * PAGE - PAGE - 1))]
    cache = normal(2, 4 * width * PAGE, kv_heads, head_dim)
    table = torch.randperm(4 * width, dtype=torch.int32).view(4, width).to(cache.device)
    slots, columns = [2, 0, 3, 1], torch.tensor(replies, device=cache.device).T.contiguous()
    q, k, v = (normal(4, heads, head_dim) for heads in (kv_heads * group, kv_heads, kv_heads))
    stored = cache.clone()
    with using((kernel,)):
        found = paged_attention(q, k, v, cache, Pages(table, torch.tensor(slots).to(cache.device), *columns), window)
    for reply, (slot, (shared, newest)) in enumerate(zip(slots, replies, strict=True)):
        rows = [page * PAGE + place for page in table[slot].tolist() for place in range(PAGE)]
        rows = rows[:shared] + rows[-(-shared // PAGE) * PAGE :][: newest + 1 - shared]
        stored[0, rows[-1]], stored[1, rows[-1]] = k[reply], v[reply]
        exact = plain_attention(q[reply, None].double().cpu(), *stored[:, rows].double().cpu(), window)[0]
        assert_rounded(found[reply].cpu(), exact, atol=1e-2 if q.dtype == torch.bfloat16 else 1e-5)
    assert torch.equal(cache, stored)


@pytest.mark.parametrize("capability", [90, *(pytest.param(each, marks=pytest.mark.slow) for each in (80, 100))])
@pytest.mark.processes
def test_every_kernel_builds_for(capability, tmp_path):
    pytest.importorskip("triton")
    command = [sys.executable, ROOT / "tests/support/build_kernels.py", str(capability)]
    result = subprocess.run(command, env=os.environ | {"TRITON_CACHE_DIR": tmp_path}, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    built = {line.split()[0] for line in result.stdout.splitlines()}
    attention = {"_forward", "_query_grad", "_key_value_grad", "_attend"}
    assert built == attention | {"_logsumexp", "_sample", "_scatter", "_gather", "_split", "_join", "_swiglu"}
