"""Each added loss and Muon against plain code on transformers, and under layouts against one process."""

import math
import random
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from drivetrain.checkpoints.source import ModelSource
from drivetrain.config.corpus import CorpusConfig
from drivetrain.config.model import ModelConfig
from drivetrain.config.objective import MoeLossConfig, MtpConfig
from drivetrain.config.sections import OptimConfig
from drivetrain.data.corpus.sample import sample_of
from drivetrain.engine.engine import Engine
from drivetrain.engine.hardware import ComputeSettings
from drivetrain.engine.losses import CrossEntropyLoss
from drivetrain.engine.schedule import LrSchedule
from drivetrain.recipes.distill.teacher import with_teacher
from tests.support import corpora, tiny
from tests.support.layouts import layout_of, random_layout
from tests.support.marks import slow
from tests.support.ranks import on_ranks

MOE = MoeLossConfig(balance=0.3, z_loss=0.05)


def samples(count, length=24, **masks):
    stream = np.array([token for each in corpora.documents(10 * count, longest=16, vocab=tiny.VOCAB) for token in each])
    settings = CorpusConfig(train="unused", **masks)
    return [sample_of(stream[n * length :][: length + 1], "", settings, 0) for n in range(count)]


def engine_with(folder, depth=0, mesh=None, optim=None, micro_tokens=60, **tuning):
    source = ModelSource(ModelConfig(source=str(folder)))
    source.add_mtp_layers(depth)
    compute = ComputeSettings(torch.device("cpu"), "fp32", micro_tokens, **tuning)
    return tiny.traced(Engine(source, compute, LrSchedule(optim or OptimConfig(lr=1e-2), 10), mesh=mesh))


def ids_of(sequence):
    return torch.tensor(sequence.tokens[None], dtype=torch.long)


def assert_same(engine, metrics, expected, objective, gradients):
    objective.backward()
    assert {name: metrics[name].item() for name in expected} == pytest.approx(
        {name: value.item() for name, value in expected.items()}, rel=1e-5
    )
    tiny.assert_gradients_match(tiny.gradients(engine), gradients())


@pytest.mark.parametrize(
    "masks", [["mask_eod"], ["reset_positions"], ["isolate"], ["isolate", "reset_positions", "mask_eod"]]
)
def test_document_masks_equal_a_dense_mask_with_positions(model, masks):
    examples, engine, oracle = samples(4, **dict.fromkeys(masks, True)), engine_with(model), tiny.oracle(model)
    losses = []
    for plain in samples(4):
        tokens, labels = ids_of(plain.whole)[0], torch.tensor(plain.whole.targets, dtype=torch.long)
        document, places = (tokens == 0).cumsum(0) - (tokens == 0).long(), torch.arange(24)
        same = document[:, None] == document
        positions = same.tril().sum(1) - 1 if "reset_positions" in masks else places
        seen = (same | ("isolate" not in masks)).tril()
        mask = torch.zeros(24, 24).masked_fill(~seen, -torch.inf)[None, None]
        logits = oracle(tokens[None], attention_mask=mask, position_ids=positions[None]).logits[0]
        losses.append(F.cross_entropy(logits, labels, reduction="none")[(tokens != 0) | ("mask_eod" not in masks)])
    loss = torch.cat(losses).mean()
    metrics = engine.forward_backward(examples, CrossEntropyLoss())
    assert_same(engine, metrics, {"loss": loss}, loss, partial(tiny.oracle_gradients, oracle))


@pytest.mark.parametrize(
    ("variant", "over"), [("mixtral", "example"), ("qwen2-moe-mixed", "example"), ("mixtral", "step")]
)
def test_the_routers_losses_follow_megatrons_formulas(model_of, variant, over):
    """Some examples share a prefix, which the engine computes once."""
    examples, engine, oracle = tiny.random_examples(6), engine_with(model_of(variant)), tiny.oracle(model_of(variant))
    routed, balance, squares, loads, mass = [], [], [], 0, 0
    for name, module in oracle.named_modules():
        if name.endswith("mlp.gate"):
            module.register_forward_hook(
                lambda gate, inputs, _: routed.append(inputs[0].flatten(0, -2) @ gate.weight.T)
            )
    logprobs = []
    for example in examples:
        routed.clear()
        logprobs.append(tiny.plain_logprobs(oracle, example.sequences[0]))
        logits = torch.stack(routed)[:, : example.sequences[0].target_positions[-1] + 1]
        counts = F.one_hot(logits.topk(2).indices, 4).sum((1, 2))
        balance.append(4 / (2 * logits.shape[1] ** 2) * (logits.softmax(-1).sum(1) * counts).sum())
        squares.append(logits.logsumexp(-1).square().sum(0))
        loads, mass = loads + counts, mass + logits.softmax(-1).sum(1)
    expected = {"loss": -torch.cat(logprobs).mean(), "balance": torch.stack(balance).mean()}
    expected |= {"z_loss": torch.cat(squares).mean(), "expert_load_max": (4 * loads / loads.sum(1, True)).max()}
    loss = CrossEntropyLoss(MOE.model_copy(update={"balance_over": over}))
    if over == "step":  # a step without any change leaves the counts that the same examples give again
        engine = engine_with(model_of(variant), optim=OptimConfig(lr=0))
        assert engine.step(engine.forward_backward(examples, loss)).metrics["balance"] == pytest.approx(3)
        expected["balance"] = 4 / (2 * len(torch.cat(squares)) ** 2) * (mass * loads).sum()
    objective = expected["loss"] + 0.3 * expected["balance"] + 0.05 * expected["z_loss"]
    metrics = engine.forward_backward(examples, loss)
    assert_same(engine, metrics, expected, objective, partial(tiny.oracle_gradients, oracle))


@pytest.mark.parametrize(("variant", "depth"), [("qwen3", 1), ("llama-biased", 3)])
def test_multi_token_prediction_equals_rolling_the_tokens(model_of, variant, depth):
    engine, oracle = engine_with(model_of(variant), depth), tiny.oracle(model_of(variant))
    start, examples = dict(engine.model.gather_to_rank0(engine.model.masters)), samples(3, mask_eod=True)
    own = {name: value.clone().requires_grad_() for name, value in start.items() if ".ahead." in name}

    def norm(x, name):
        return F.rms_norm(x, x.shape[-1:], own[name], oracle.config.rms_norm_eps)

    tokens = torch.cat([ids_of(each.whole) for each in examples])
    labels = torch.tensor(np.array([each.whole.targets for each in examples]), dtype=torch.long)
    state = oracle.model(tokens).last_hidden_state
    expected = {"loss": F.cross_entropy(oracle.lm_head(state).mT, labels, ignore_index=-1)}
    inputs = {"position_embeddings": oracle.model.rotary_emb(state, torch.arange(24)[None])}
    inputs["attention_mask"] = torch.full((1, 1, 24, 24), -torch.inf).triu(1)
    for number in range(depth):
        tokens, labels, at = (
            F.pad(tokens[:, 1:], (0, 1)),
            F.pad(labels[:, 1:], (0, 1), value=-1),
            f"model.ahead.{number}.",
        )
        both = norm(oracle.model.embed_tokens(tokens), f"{at}token_norm.weight"), norm(state, f"{at}state_norm.weight")
        layer = {name.removeprefix(f"{at}layer."): value for name, value in own.items() if f"{at}layer." in name}
        joined = torch.cat(both, -1) @ own[f"{at}join_proj.weight"].T
        state = torch.func.functional_call(oracle.model.layers[-1], layer, (joined,), inputs, strict=True)
        state = norm(state, f"{at}norm.weight")
        expected[f"mtp_{number + 1}"] = F.cross_entropy(oracle.lm_head(state).mT, labels, ignore_index=-1)
    objective = expected["loss"] + 0.7 * sum(expected[f"mtp_{n + 1}"] for n in range(depth)) / depth
    metrics = engine.forward_backward(examples, CrossEntropyLoss(mtp=MtpConfig(depth=depth, weight=0.7)))
    assert_same(
        engine,
        metrics,
        expected,
        objective,
        lambda: tiny.oracle_gradients(oracle) | {n: v.grad for n, v in own.items()},
    )


@pytest.mark.parametrize(("count", "alpha"), [(1, 1.0), (150, 0.4)])
def test_distillation_is_the_divergence_over_the_top_and_the_rest(model, model_of, count, alpha):
    examples, engine, oracle = tiny.random_examples(5), engine_with(model), tiny.oracle(model)
    teacher, divergences, logprobs = tiny.oracle(model_of("qwen3", 1)).requires_grad_(False), [], []
    for (sequence,) in (example.sequences for example in examples):
        theirs, ours = (m(ids_of(sequence)).logits[0, sequence.target_positions].softmax(-1) for m in (teacher, oracle))
        top, ids = theirs[:, :390].topk(count)
        p, q = (torch.cat([x, 1 - x.sum(1, True)], 1) for x in (top, ours.gather(1, ids)))
        divergences.append((p * (p / q).log()).sum(1))
        logprobs.append(tiny.plain_logprobs(oracle, sequence))
    expected = {"loss": -torch.cat(logprobs).mean(), "distill": torch.cat(divergences).mean()}
    top = tiny.make_engine(model_of("qwen3", 1), frozen=True).topk_logprobs(examples, count, 390)
    metrics = engine.forward_backward(with_teacher(examples, top.__getitem__), CrossEntropyLoss(distill=alpha))
    objective = (1 - alpha) * expected["loss"] + alpha * expected["distill"]
    assert_same(engine, metrics, expected, objective, partial(tiny.oracle_gradients, oracle))


def plain_orthogonal(matrix):
    """Newton-Schulz acts on each singular value alone."""
    u, values, v = torch.linalg.svd(matrix.double() / matrix.double().norm(), full_matrices=False)
    for _ in range(5):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    return (u * values @ v).float() * 0.2 * math.sqrt(max(matrix.shape))


def test_muon_updates_each_matrix_alone_and_leaves_the_rest_to_adamw(model_of):
    engine = engine_with(
        model_of("qwen2-moe"), optim=OptimConfig(name="muon", lr=1e-2, weight_decay=0.3, clip=0.5, schedule="constant")
    )
    start = {name: value.clone() for name, value in engine.model.gather_to_rank0(engine.model.masters)}
    plain, theirs = ({name: value.clone() for name, value in start.items()} for _ in range(2))
    momenta = {name: torch.zeros_like(value) for name, value in start.items() if name.endswith("_proj.weight")}
    rest = [{"params": [v], "weight_decay": 0.3 * (v.ndim > 1)} for name, v in plain.items() if name not in momenta]
    adam = torch.optim.AdamW(rest, 1e-2)
    muon = torch.optim.Muon([theirs[name] for name in momenta], 1e-2, 0.3, adjust_lr_fn="match_rms_adamw")
    for step in range(3):
        engine.forward_backward(tiny.random_examples(9, step), CrossEntropyLoss())
        gradients = engine.model.reduce_gradients()
        for name, gradient in engine.model.gather_to_rank0(gradients):
            plain[name].grad = theirs[name].grad = gradient.clone()
        assert torch.nn.utils.clip_grad_norm_(plain.values(), 0.5) > 0.5
        for name, momentum in momenta.items():
            update = plain[name].grad + 0.95 * momentum.mul_(0.95).add_(plain[name].grad)
            plain[name].mul_(1 - 0.3e-2).sub_(1e-2 * plain_orthogonal(update))
        adam.step(), muon.step(), engine._update(gradients)
    moved = {name: value - start[name] for name, value in engine.model.gather_to_rank0(engine.model.masters)}
    tiny.assert_gradients_match(moved, {name: value - start[name] for name, value in plain.items()}, 1e-4)
    for name in momenta:  # torch's works in bf16
        assert (moved[name] - (theirs[name] - start[name])).norm() < 0.1 * moved[name].norm()


def test_muon_changes_nothing_on_a_gradient_that_is_not_finite(model):
    engine = engine_with(model, optim=OptimConfig(name="muon", lr=1e-2, weight_decay=0.1))
    for poisoned in (False, True):
        state = [*engine.model.masters.values(), *engine.optimizer.moments["exp_avg"].values()]
        before = [tensor.clone() for tensor in state]
        engine.forward_backward(tiny.random_examples(3), CrossEntropyLoss())
        gradients = engine.model.reduce_gradients()
        gradients["layers.1.mlp.down_proj.weight"][0, 0] += torch.nan if poisoned else 0
        engine._update(gradients)
        assert all(torch.equal(old, new) == poisoned for old, new in zip(before, state, strict=True))


def everything(pair, count, tuning, mesh=None):
    """All the terms at once, and then Muon on gradients that are the same for every layout."""
    engine = engine_with(pair[0], 2, mesh, OptimConfig(name="muon", lr=1e-2, weight_decay=0.1), **tuning)
    examples = samples(count, isolate=count % 2, mask_eod=True, reset_positions=True)
    top = tiny.make_engine(pair[1], mesh=mesh, frozen=True, micro_tokens=50).topk_logprobs(examples, 200, 390)
    loss = CrossEntropyLoss(MOE if engine.source.spec.moe else None, 0.5, MtpConfig(depth=2, weight=0.7))
    metrics = engine.forward_backward(with_teacher(examples, top.__getitem__), loss)
    assert not tiny.fell_back(engine)
    weights, gradients = engine.model, engine.model.reduce_gradients()
    found = [{name: tensor.numpy().copy() for name, tensor in weights.gather_to_rank0(gradients)}]
    with torch.no_grad():
        engine._update({name: (50 * master).sin() for name, master in weights.masters.items()})
    mine = {(name, p.region): p.view.numpy().tobytes() for name, p in weights.shards(weights.masters).items()}
    for theirs in engine.mesh.world.all_gather_object(mine):
        assert all(theirs[place] == mine[place] for place in theirs.keys() & mine.keys())
    found.append({name: tensor.numpy() for name, tensor in weights.gather_to_rank0(weights.masters)})
    return {name: value.item() for name, value in metrics.items()}, found


def each_of(cases, mesh):
    return [everything(*case, mesh) for case in cases]


def check(layout, cases):
    for case, (metrics, found) in zip(cases, on_ranks(partial(each_of, cases), cases[0][0][0], **layout), strict=True):
        expected, wanted = everything(*case[:2], {"micro_tokens": 4096})
        assert metrics == pytest.approx(expected, rel=1e-5)
        for both in zip(found, wanted, strict=True):
            tiny.assert_gradients_match(*({name: torch.from_numpy(x) for name, x in each.items()} for each in both))


@pytest.mark.parametrize(
    "layout",
    [
        *(pytest.param(layout_of([axis], 3), id=f"{axis}3") for axis in ("pp", "tp")),
        *(slow(layout_of([axis], 3), id=f"{axis}3") for axis in ("dp", "cp", "ep")),
        pytest.param({"pp": 2, "tp": 2, "cp": 2, "ep": 2, "interleave": 2}, id="all", marks=pytest.mark.slow),
    ],
)
def test_every_term_and_muon_under_a_layout_equal_one_process(folders, layout):
    check(layout, [(folders["moe-tied"], 5, {}), (folders["moe-untied"], 2, {"recompute": True})])


@pytest.mark.parametrize("seed", [pytest.param(s, marks=[pytest.mark.slow] * (s >= 1)) for s in range(16)])
def test_every_term_and_muon_under_a_random_layout(folders, seed):
    layout, name = random_layout(rng := random.Random(f"objectives {seed}"))
    tuning = {"recompute": rng.random() < 0.4, "offload": rng.random() < 0.2, "micro_tokens": rng.choice([1, 60, 999])}
    check(layout, [(folders[name], rng.choice([1, 2, 5, 8]), tuning | {"compile": seed == 15})])
