"""Every layout gives one process's loss and raw gradients. `make layouts` runs the whole matrix."""

import functools
import itertools
import random
import resource
from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest
import torch

from drivetrain.checkpoints.source import ModelSource
from drivetrain.config.model import ModelConfig
from drivetrain.config.sections import PreferenceConfig
from drivetrain.data.example import Example, TokenSequence, with_column
from drivetrain.engine.losses import CrossEntropyLoss, PairwiseLoss
from tests.support import tiny
from tests.support.layouts import AXES, MODELS, SHAPE, SIZES, layout_of, random_layout
from tests.support.ranks import on_ranks

# Nothing here divides evenly: 5 layers, 9 heads on 3 key-value heads, 5 experts, 401 ids and odd widths.
SIZES |= {"vocab_size": 401, "intermediate_size": 50}


@dataclass(frozen=True)
class Case:
    model: str
    recipe: str
    examples: int = 5
    micro_tokens: int = 100
    recompute: bool = False
    offload: bool = False
    precision: str = "fp32"
    compile: bool = False


def one_step(folders, case, mesh=None):
    device = mesh.device.type if mesh else "cpu"
    engine = partial(
        tiny.make_engine, device=device, micro_tokens=case.micro_tokens, precision=case.precision, mesh=mesh
    )
    policy = engine(folders[case.model][0], recompute=case.recompute, offload=case.offload, compile=case.compile)
    examples, loss = tiny.random_examples(case.examples, replies=1 + (case.recipe == "dpo")), CrossEntropyLoss()
    if case.recipe == "dpo":
        reference = engine(folders[case.model][1], offload=case.offload, frozen=True)
        examples, loss = (
            with_column(examples, "reference", reference.logprobs(examples)),
            PairwiseLoss(PreferenceConfig(nll_weight=0.5)),
        )

    evaluated = policy.evaluate(examples, loss)["loss"]
    metrics = policy.forward_backward(examples, loss) | {"evaluated": evaluated}
    assert not tiny.fell_back(policy)
    gradients = policy.model.reduce_gradients()
    metrics["norm"] = policy.model.norm(gradients)
    mine = {(name, p.region): p.view.cpu().numpy().tobytes() for name, p in policy.model.shards(gradients).items()}
    for theirs in policy.mesh.world.all_gather_object(mine):  # or the ranks' copies of a weight would drift apart
        assert all(theirs[place] == mine[place] for place in theirs.keys() & mine.keys())
    whole = {name: tensor.numpy() for name, tensor in policy.model.gather_to_rank0(gradients)}
    return {name: value.item() for name, value in metrics.items()}, whole


def all_steps(folders, cases, mesh):
    return [one_step(folders, case, mesh) for case in cases]


def check(folders, layout, cases, device="cpu", tolerance=1e-5):
    results = on_ranks(partial(all_steps, folders, cases), folders[cases[0].model][0], device, **layout)
    for case, (metrics, gradients) in zip(cases, results, strict=True):
        expected = one_step(folders, Case(case.model, case.recipe, case.examples, micro_tokens=4096))
        assert metrics == pytest.approx(expected[0], rel=tolerance, abs=tolerance), case
        found, wanted = ({name: torch.from_numpy(g) for name, g in each.items()} for each in (gradients, expected[1]))
        tiny.assert_gradients_match(found, wanted, tolerance)


def in_two_calls(folder, mesh=None):
    """Also counts the sums that had started before the gradients were asked for."""
    engine, examples = tiny.make_engine(folder, micro_tokens=60, mesh=mesh), tiny.random_examples(9)
    for part in (examples[:5], examples[5:]):
        engine.forward_backward(part, CrossEntropyLoss())
    early = sum(len(bucket) for bucket, _ in engine.model.grad_reducer._started) / len(engine.model.masters)
    return early, {
        name: tensor.numpy() for name, tensor in engine.model.gather_to_rank0(engine.model.reduce_gradients())
    }


def test_replicas_sum_during_the_backward_pass_and_count_each_call_once(folders):
    folder = folders["moe-tied"][0]
    early, gradients = on_ranks(partial(in_two_calls, folder), folder, workers=2, shards=1)
    found, wanted = ({name: torch.from_numpy(g) for name, g in x.items()} for x in (gradients, in_two_calls(folder)[1]))
    tiny.assert_gradients_match(found, wanted)
    assert early == 1


MATRIX = [
    *(pytest.param(layout_of([axis], 3), id=f"{axis}3") for axis in AXES),
    *(pytest.param(layout_of([axis]), id=axis, marks=pytest.mark.slow) for axis in AXES),
    *(
        pytest.param(layout_of(two), id="-".join(two), marks=pytest.mark.slow)
        for two in itertools.combinations(AXES, 2)
    ),
    pytest.param(layout_of(AXES), id="all"),
    pytest.param(layout_of(AXES) | {"interleave": 2, "shards": 2}, id="all-interleaved-hybrid", marks=pytest.mark.slow),
]


@pytest.mark.parametrize("layout", MATRIX)
def test_a_layout_equals_one_process(folders, request, layout):
    """Without `--slow`, each model takes one of the two recipes."""
    cases = [Case(model, recipe) for model in MODELS for recipe in ("sft", "dpo")]
    if not request.config.getoption("slow"):
        cases = [case for case in cases if (case.recipe == "dpo") == (case.model in ("dense-untied", "moe-tied"))]
    check(folders, layout, [case for case in cases if "ep" not in layout or case.model.startswith("moe")])


@pytest.mark.parametrize("seed", [pytest.param(s, marks=[pytest.mark.slow] * (s >= 3)) for s in range(80)])
def test_a_random_layout_equals_one_process(folders, seed):
    layout, model = random_layout(rng := random.Random(seed))
    sizes = rng.choice([1, 2, 5, 11]), rng.choice([1, 90, 4096])
    check(folders, layout, [Case(model, rng.choice(["sft", "dpo"]), *sizes, rng.random() < 0.4, rng.random() < 0.2)])


@pytest.mark.parametrize(
    ("layout", "case"),
    [
        ({"workers": 3, "shards": 1}, Case("moe-tied", "dpo", examples=1)),
        ({"workers": 4, "shards": 2}, Case("dense-tied", "sft", examples=3)),
        ({"workers": 5, "ep": 5}, Case("moe-untied", "sft", examples=1)),
        ({"workers": 4, "ep": 2}, Case("moe-tied", "dpo", recompute=True)),
        ({"pp": 2, "interleave": 2, "workers": 4}, Case("dense-tied", "dpo", examples=11, micro_tokens=1)),
        ({"cp": 7}, Case("dense-tied", "dpo", examples=1)),
        ({"offload": True}, Case("moe-tied", "dpo", offload=True)),
        pytest.param(
            {"tp": 2, "workers": 4}, Case("dense-untied", "sft", compile=True, recompute=True), marks=pytest.mark.slow
        ),
    ],
    ids=["idle-replicas", "hybrid", "idle-experts", "recomputed", "interleaved", "no-target", "offloaded", "compiled"],
)
def test_awkward_cases(folders, layout, case):
    check(folders, layout, [case])


@pytest.mark.parametrize("layout", [{"tp": 2, "workers": 4}, {"pp": 2, "cp": 2, "shards": 1}], ids=["tp-dp", "pp-cp"])
def test_bf16_stays_close(folders, layout):
    check(folders, layout, [Case("dense-tied", "sft", precision="bf16")], tolerance=0.06)


@pytest.mark.gpu
@pytest.mark.parametrize("layout", [{"offload": True}, *(layout_of([axis]) for axis in AXES)], ids=["offload", *AXES])
def test_a_layout_on_gpus_equals_one_process(folders, layout):
    if torch.cuda.device_count() < layout.get("workers", 1):
        pytest.skip("there is only one GPU")
    check(folders, layout, [Case("moe-tied", recipe, offload="offload" in layout) for recipe in ("sft", "dpo")], "cuda")


def initial_weights(folder, mesh=None):
    engine = tiny.make_engine(folder, mesh=mesh, model={"init": "random", "add_tokens": [f"<{n}>" for n in range(99)]})
    held = engine.mesh.world.all_gather_object(sum(master.numel() for master in engine.model.masters.values()))
    return {name: tensor.numpy() for name, tensor in engine.model.gather_to_rank0(engine.model.masters)}, held


def test_random_weights_are_the_same_under_any_layout_and_held_once(folders):
    folder = folders["moe-untied"][0]
    found, held = on_ranks(partial(initial_weights, folder), folder, tp=2, pp=2, ep=2)
    expected, (total,) = initial_weights(folder)
    assert list(found) == list(expected)
    assert all(np.array_equal(found[name], expected[name]) for name in expected)
    assert total <= sum(held) < 1.01 * total  # norms and routers are whole on each tensor rank


def long_step(folder, length, mesh=None):
    """The loss, the norm, and how far the step raised the ranks' peak memory."""
    engine = tiny.make_engine(folder, mesh=mesh)
    engine.forward_backward(tiny.random_examples(1), CrossEntropyLoss())
    engine.step()
    ids = np.random.default_rng(0).integers(0, tiny.VOCAB, length + 1).tolist()
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    example = Example((TokenSequence.completing(ids[:9], ids[9:]),))
    metrics = engine.step(engine.forward_backward([example], CrossEntropyLoss())).metrics
    growth = engine.mesh.world.all_gather_object(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)
    return [metrics["loss"], metrics["grad_norm"]], max(growth) / 1024


@pytest.mark.slow
def test_32768_tokens_train_in_memory_linear_in_length(tmp_path):
    folder = tiny.make_model(tmp_path, num_hidden_layers=1, max_position_embeddings=32768)
    run = functools.cache(lambda cp, length: on_ranks(partial(long_step, folder, length), folder, cp=cp))
    expected, _ = long_step(folder, 32768)
    for cp in (2, 4):
        (_, quarter), (values, whole) = run(cp, 8192), run(cp, 32768)
        print(f"cp {cp}: {quarter:.0f} MiB for 8,192 tokens, {whole:.0f} MiB for 32,768")
        assert values == pytest.approx(expected, rel=1e-5)
        assert whole < min(6 * quarter, 256)  # quadratic would be 16 times as much, and one dense mask 1 GiB


def test_the_models_have_the_shape_that_layouts_are_drawn_for(folders):
    for policy, _ in folders.values():
        spec = ModelSource(ModelConfig(source=str(policy))).spec
        assert (spec.num_layers, spec.attention.num_heads, spec.attention.num_kv_heads) == (
            SHAPE.num_layers,
            SHAPE.attention.num_heads,
            SHAPE.attention.num_kv_heads,
        )
