"""Generation and online training under layouts, against one process. `make layouts` runs the random mixes."""

import json
import random
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

import drivetrain
from drivetrain.config.sections import SamplingConfig
from drivetrain.data.example import Example, TokenSequence
from drivetrain.engine.losses import CrossEntropyLoss
from drivetrain.generation import scheduler
from drivetrain.generation.request import Request
from drivetrain.kernels.sampling import uniforms
from drivetrain.model.router import Router
from tests.support import tiny
from tests.support.decoding import requests
from tests.support.layouts import AXES, MODELS, SIZES, layout_of, random_layout
from tests.support.marks import slow
from tests.support.ranks import on_ranks
from tests.support.rollouts import assert_same_run, moe_case


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {
        name: tiny.stopping_often(tiny.make_model(tmp_path_factory.mktemp(name), variant, **SIZES | changes))
        for name, (variant, changes) in MODELS.items()
    }


def assert_same_replies(found, expected, asked, folder, temperature):
    """Two may part only where transformers finds the draw within rounding of the boundary between their tokens."""
    for ours, theirs in zip(
        *([reply for group in groups for reply in group] for groups in (found, expected)), strict=True
    ):
        assert (ours.request, ours.sample, ours.seed) == (theirs.request, theirs.sample, theirs.seed)
        if ours.tokens != theirs.tokens:
            at = next(at for at, (a, b) in enumerate(zip(ours.tokens, theirs.tokens, strict=False)) if a != b)
            logits = tiny.oracle(folder)(torch.tensor([asked[ours.request].prompt + ours.tokens[:at]])).logits[0, -1]
            ends = (logits / temperature).double().softmax(0).cumsum(0)
            boundaries = ends[slice(*sorted([ours.tokens[at], theirs.tokens[at]]))]
            assert (boundaries - uniforms(np.array([ours.seed]), np.array([at]))[0]).abs().max() < 1e-5


def sampled(asked, groups):
    return [Example((TokenSequence.completing(asked[r.request].prompt, r.tokens),)) for group in groups for r in group]


def three_updates(folder, asked, sampling, lora, out, mesh):
    engine, rounds = tiny.make_engine(folder, mesh.device.type, 90, mesh=mesh, lora=lora), []
    for update in range(4):
        engine.export(out / str(update))
        groups = engine.generate(asked, sampling)
        examples = sampled(asked, groups)
        trainer = torch.cat(engine.logprobs(examples, sampling.temperature)).tolist()
        engine.forward_backward(examples, CrossEntropyLoss())
        gradients = engine.model.reduce_gradients()
        rounds.append((groups, trainer, {n: g.numpy().copy() for n, g in engine.model.gather_to_rank0(gradients)}))
        engine._update(gradients)
    return rounds


def check(folder, layout, asked, sampling, out, lora=None, device="cpu"):
    rounds = on_ranks(partial(three_updates, folder, asked, sampling, lora, out), folder, device, **layout)
    for update, (groups, trainer, gradients) in enumerate(rounds):
        sampler = [logprob for group in groups for reply in group for logprob in reply.logprobs]
        assert sampler == pytest.approx(trainer, abs=2e-5)
        fresh = tiny.make_engine(out / str(update))
        expected = fresh.generate(asked, sampling.model_copy(update={"batch_size": None}))
        assert_same_replies(groups, expected, asked, out / str(update), sampling.temperature)
        if not lora:
            fresh.forward_backward(sampled(asked, groups), CrossEntropyLoss())
            tiny.assert_gradients_match({n: torch.from_numpy(g) for n, g in gradients.items()}, tiny.gradients(fresh))
    assert len({tuple(trainer) for _, trainer, _ in rounds}) == 4


@pytest.mark.parametrize(
    ("layout", "lora"),
    [
        *(slow(layout_of([axis], 3), None, id=f"{axis}3") for axis in AXES),
        pytest.param(layout_of(["cp"]), None, id="cp"),
        pytest.param({"tp": 2, "ep": 2}, {"rank": 4}, id="lora"),
        pytest.param({"pp": 2, "interleave": 2, "offload": True}, None, id="interleaved-offloaded"),
        pytest.param(layout_of(AXES), None, id="all", marks=pytest.mark.slow),
        pytest.param(layout_of(AXES), {"rank": 2}, id="all-lora", marks=pytest.mark.slow),
    ],
)
def test_after_each_update_a_layout_samples_as_its_export_does(folders, tmp_path, layout, lora):
    sampling = SamplingConfig(samples=2, temperature=0.8, max_new_tokens=8, batch_size=3)
    check(folders["moe-tied"], layout, requests(4), sampling, tmp_path, lora)


@pytest.mark.gpu
@pytest.mark.parametrize("layout", [{"offload": True}, *(layout_of([axis]) for axis in AXES)], ids=["offload", *AXES])
def test_a_layout_on_gpus_samples_as_its_export_does(folders, tmp_path, layout):
    if torch.cuda.device_count() < layout.get("workers", 1):
        pytest.skip("there is only one GPU")
    check(
        folders["moe-tied"], layout, requests(4), SamplingConfig(samples=2, max_new_tokens=8), tmp_path, device="cuda"
    )


def uneven(folder, asked, mesh=None):
    """Every token goes to the first two experts, so the last expert rank gets nothing."""
    route = Router.forward

    def lopsided(self, x):
        return (routing := route(self, x))._replace(chosen=torch.arange(2).expand_as(routing.chosen).clone())

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Router, "forward", lopsided)
        engine = tiny.make_engine(folder, mesh=mesh)
        engine.source.stop_tokens = []
        return [
            [[r.tokens for r in g] for g in engine.generate(each, SamplingConfig(max_new_tokens=30))] for each in asked
        ]


def test_ranks_agree_when_one_ends_early_has_no_prompt_or_gets_no_token(folders):
    long, short = requests(2)
    short = replace(short, limit=1)
    asked, folder = [[long, short], [], [long], [short, short, long, short]], folders["moe-untied"]
    found = on_ranks(partial(uneven, folder, asked), folder, pp=2, ep=3)
    assert found == uneven(folder, asked)
    assert [[len(group[0]) for group in groups] for groups in found] == [[30, 1], [], [30], [1, 1, 30, 1]]


def held_in_decoding(folder, mesh=None):
    """Each rank's share of the weights and of the KV cache, in values."""
    engine, caches, make = tiny.make_engine(folder, mesh=mesh, frozen=True), [], scheduler.SharedPrefixCache
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("drivetrain.generation.inference_model.packs_weights", lambda *arguments: False)
        patch.setattr(scheduler, "SharedPrefixCache", lambda *arguments: caches.append(make(*arguments)) or caches[-1])
        view = engine.convert_to_inference()
        engine.generate([Request([1, 2, 3], 0)], SamplingConfig(max_new_tokens=4))
    tensors = [*engine.model.masters.values(), *(p for stage in view.stages for p in stage.parameters())]
    weights = sum({tensor.data_ptr(): tensor.numel() for tensor in tensors}.values())
    return engine.mesh.world.all_gather_object((weights, caches[0].reply_entries.numel()))


def test_a_pipeline_s_rank_holds_only_its_own_layers_and_their_cache(folders):
    folder = folders["dense-untied"]
    (whole,), shares = held_in_decoding(folder), np.array(on_ranks(partial(held_in_decoding, folder), folder, pp=3))
    assert (tuple(shares.sum(0)), (shares < 0.5 * np.array(whole)).all()) == (whole, True)


def test_generate_takes_the_parallel_settings(folders, tmp_path, cli):
    rows, folder = tiny.chat_rows(5), folders["moe-tied"]
    flags = {"input": tiny.write_jsonl(tmp_path / "in.jsonl", rows), "output": tmp_path / "out.jsonl", "samples": 2}
    layout = {"parallel.tp": 2, "parallel.pp": 2, "parallel.ep": 2}
    code, printed, _ = cli("generate", folder, flags, {"max-new-tokens": 9, "precision": "fp32"}, layout)
    expected = drivetrain.generate(folder, rows, samples=2, max_new_tokens=9, precision="fp32")
    found = [json.loads(line)["completions"] for line in flags["output"].read_text().splitlines()]
    assert [[drivetrain.Completion(**reply) for reply in group] for group in found] == expected
    assert (code, printed.startswith(f"generated {sum(len(r.tokens) for g in expected for r in g)} tokens")) == (
        0,
        True,
    )
    settings = {"parallel.workers": 2}
    assert (
        drivetrain.generate(folder, rows, samples=2, max_new_tokens=9, precision="fp32", settings=settings) == expected
    )
    assert cli("generate", folder, layout)[0] == 2


def test_online_dpo_on_an_ungated_moe_at_pp_2_and_ep_2(online_config, tmp_path):
    config = online_config | moe_case(tmp_path) | {"train.steps": 4}
    run = drivetrain.online(config, {"parallel": {"pp": 2, "ep": 2}})
    assert_same_run(run.folder, drivetrain.online(config, {"run.dir": tmp_path / "alone"}).folder)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(50))
def test_a_random_mix_of_layout_prompts_and_stops_runs_every_round(online_config, tmp_path, seed):
    layout, model = random_layout(rng := random.Random(f"online {seed}"))
    variant, changes = MODELS[model]
    source = tiny.stopping_often(tiny.make_model(tmp_path / "m", variant, **SIZES | changes), rng.choice([2, 5, 17]))
    rounds = 20
    config = online_config | {
        "model.source": source,
        "train": {"steps": rounds, "batch_size": rng.choice([1, 2, 3, 5]), "micro_tokens": rng.choice([40, 4096])},
        "sampling": {"samples": rng.randint(2, 3), "max_new_tokens": rng.randint(1, 9)},
        "sampling.batch_size": rng.choice([2, 64]),
        "preference.loss": rng.choice(["sigmoid", "grpo"]),
        "lora.rank": rng.choice([None, None, 2]),
        "optim.eps": 1e-4,
        "run.timeout": 60,
    }  # fmt: skip
    drivetrain.online(config, {"parallel": layout, "run.stop_at": rng.randint(1, rounds - 1)})
    run = drivetrain.online(config, {"parallel": layout})
    assert_same_run(run.folder, drivetrain.online(config, {"run.dir": tmp_path / "alone"}).folder)
