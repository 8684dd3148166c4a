"""Expert exchanges overlapped with the other half of a microbatch: their order, and one process's gradients."""

import random
import re
import time
from functools import partial
from unittest import mock

import pytest
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

from drivetrain.commands import verify
from drivetrain.config.loading import load_config
from drivetrain.engine.losses import CrossEntropyLoss
from drivetrain.engine.passes import run_passes
from drivetrain.errors import Hang
from drivetrain.launch.start import launch
from drivetrain.parallel.group import _Transfer
from drivetrain.recipes.dpo.config import DpoConfig
from drivetrain.recipes.registry import RECIPES
from drivetrain.recipes.sft.config import SftConfig
from tests.parallel.steps import Case, assert_as_one_process, random_cases
from tests.support import tiny
from tests.support.marks import slow
from tests.support.ranks import on_ranks


def overlapped(micro_tokens=150, **compute):
    return {"micro_tokens": micro_tokens, "overlap_experts": True, **compute}


def test_it_equals_one_process_under_fsdp_and_recomputation(model_of):
    runs = [
        (Case(model_of("qwen2-moe-mixed"), "mtp", count=5, dropout=True), overlapped(recompute=True)),
        (Case(model_of("mixtral"), "dpo", count=3, long=(), lora=True, dropout=True), overlapped()),
    ]
    assert_as_one_process({"ep": 2, "workers": 4}, *runs)


class Timeline(TorchDispatchMode):
    """The collectives that a rank issues, and for each transfer of tokens whether a matmul ran while it travelled."""

    def __init__(self):
        super().__init__()
        self.collectives, self.matmuls, self.hidden = [], 0, []

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        if operator.namespace == "c10d":
            self.collectives.append(str(operator))
        self.matmuls += operator.overloadpacket.__name__ in ("mm", "addmm", "_grouped_mm")
        return operator(*arguments, **keywords or {})


def timelines(folder, settings, mesh):
    found = []
    for compute in settings:
        engine, timeline = tiny.make_engine(folder, mesh=mesh, **compute), Timeline()

        def start(transfer, *arguments, real=_Transfer.start, timeline=timeline, **keywords):
            transfer.matmuls = timeline.matmuls
            return real(transfer, *arguments, **keywords)

        def wait(transfer, real=_Transfer.wait, timeline=timeline):
            out = real(transfer)
            timeline.hidden += [timeline.matmuls > transfer.matmuls] * out.is_floating_point()
            return out

        with mock.patch.multiple(_Transfer, start=start, wait=wait), timeline:
            engine.forward_backward(tiny.random_examples(3), CrossEntropyLoss())  # one rank has an empty half
        assert mesh.world.all_gather_object(timeline.collectives) == [timeline.collectives] * dist.get_world_size()
        found.append((timeline.hidden, sum("alltoall" not in name for name in timeline.collectives)))
    return found


def test_tokens_travel_while_the_other_half_computes_and_ranks_keep_one_order(model_of):
    folder = model_of("qwen2-moe")
    settings = [{}, {"overlap_experts": True}, {"overlap_experts": True, "recompute": True}]
    plain, overlapping, recomputing = on_ranks(partial(timelines, folder, settings), folder, ep=2)
    layers = len(plain[0]) // 4  # a dispatch and a combine, in both passes
    assert layers and plain[0] == [False] * 4 * layers
    assert overlapping == ([True] * 8 * layers, plain[1])  # and FSDP gathers no more often
    assert recomputing == ([True] * 12 * layers, plain[1])


@pytest.mark.parametrize(
    "layout",
    [
        slow({"ep": 2, "shards": 1}),
        slow({"ep": 2, "workers": 4, "shards": 1}),
        slow({"ep": 3, "workers": 6}),
        slow({"ep": 2, "tp": 2}),
        slow({"ep": 2, "cp": 2, "workers": 4}),
        slow({"ep": 2, "pp": 2, "workers": 8}),
        slow({"ep": 2, "pp": 2, "tp": 2, "cp": 2}),
    ],
    ids=lambda layout: "-".join(f"{key}{size}" for key, size in layout.items()),
)
def test_every_family_and_task_equals_one_process(model_of, layout):
    rng, runs = random.Random(str(layout)), []
    for case in random_cases(rng, model_of):
        compute = {"recompute": rng.random() < 0.5, "offload": rng.random() < 0.2, "mlp_tile": rng.choice([0, 16])}
        compute |= {"offload_activations": compute["recompute"] and rng.random() < 0.5}
        runs.append((case, overlapped(rng.choice([100, 200, 4096]), **compute)))
    assert_as_one_process(layout, *runs)


@pytest.mark.slow
def test_compiled_layers_and_interleaved_stages(tmp_path):
    case = Case(tiny.make_model(tmp_path, "qwen2-moe-mixed", num_hidden_layers=4))
    assert_as_one_process({"ep": 2, "pp": 2, "interleave": 2}, (case, overlapped(compile=True, recompute=True)))


def stall_with_tokens_in_flight(folder, mesh):
    engine = tiny.make_engine(folder, mesh=mesh, overlap_experts=True)
    if mesh.world.rank == 1:
        engine.model.stages[0].blocks[1].mlp.experts.activation = lambda _: time.sleep(600)
    engine.forward_backward(tiny.random_examples(6), CrossEntropyLoss())


@pytest.mark.slow
def test_a_hang_names_the_exchange_and_the_rank_that_it_waits_for(model_of):
    folder = model_of("mixtral")
    settings = {"model.source": folder, "data.train": "unused", "parallel.ep": 2, "run.timeout": 10}
    with pytest.raises(Hang) as raised:
        launch(partial(stall_with_tokens_in_flight, folder), load_config(SftConfig, settings, {"run.max_restarts": 0}))
    print(raised.value)
    stuck, waiting = str(raised.value).splitlines()[1:]
    assert re.search(r"rank 1 on .*: stuck, in the forward and backward passes", stuck)
    assert re.search(r"waiting for all_to_all among its ep_group, .*\(combine\); rank 1 never arrived", waiting)


@pytest.mark.slow
def test_the_settings_reach_a_run_and_its_reference(pair_config, model_of):
    layout = {"cp": 2, "ep": 2, "overlap_experts": True, "context_groups": "per_sample"}
    settings = {"model.source": model_of("qwen2-moe"), "train.steps": 1, "parallel": layout}
    config = load_config(DpoConfig, pair_config, settings)
    assert launch(partial(settings_of_engines, config), config) == {("per_sample", True), ("whole", True)}


def settings_of_engines(config, mesh):
    """What the passes were given in `verify`, which also tries whole groups, and raises if any gradient differs."""
    with mock.patch("drivetrain.engine.engine.run_passes", wraps=run_passes) as calls:
        verify.verify(RECIPES["dpo"], config, 1, mesh)
    return {(call.args[2].context_groups, call.args[2].overlap_experts) for call in calls.call_args_list}
