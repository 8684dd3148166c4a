"""Context groups sized for each sample: the plans, what is exchanged, and one process's gradients."""

import random
from functools import partial
from unittest import mock

import numpy as np
import pytest

from drivetrain.data.example import Example, TokenSequence
from drivetrain.engine.losses import CrossEntropyLoss
from drivetrain.parallel.context_plan import IMBALANCE, ContextPlanner, assignment_of
from drivetrain.parallel.dims import ParallelDims
from drivetrain.parallel.group import Group
from tests.model.test_vision import assert_parity, step
from tests.parallel.steps import Case, assert_as_one_process, of_length, random_cases
from tests.support import tiny, vision
from tests.support.marks import slow
from tests.support.ranks import on_ranks


def random_planner(rng, count):
    cp = rng.choice([2, 3, 4, 6, 8, 12])
    tokens = np.array([max(1, int(rng.lognormvariate(4, 1.2))) for _ in range(count)], np.int64)
    budget = rng.choice([1, 100, 300, 1000]) * rng.choice([1, cp])
    return ContextPlanner(tokens, tokens * (1 + tokens / 500), ParallelDims(cp, cp=cp).context_sizes, budget)


def test_each_example_has_the_least_group_that_holds_it():
    rng = random.Random(0)
    for _ in range(200):
        planner, wanted = random_planner(rng, rng.randrange(40)), rng.randint(1, 4)
        cp, plan, seen = planner.sizes[-1], planner.plan(planner.least_groups(), wanted), []
        assert len(plan) >= wanted
        for groups in plan:
            assert sum(size for size, _ in groups) == cp
            for rank in range(cp):  # the ranks of a subgroup of the mesh have one assignment
                own = assignment_of(groups, rank)
                assert assignment_of(groups, rank // own.size * own.size) is own
            for size, members in groups:
                seen += members
                assert len(members) == 1 or planner.tokens[members].sum() * cp <= planner.budget * size
                for tokens in planner.tokens[members]:
                    assert size == next((each for each in planner.sizes if tokens * cp <= planner.budget * each), cp)
        assert sorted(seen) == list(range(len(planner.tokens)))


def test_widened_groups_balance_the_work():
    rng = random.Random(1)
    for _ in range(40):
        planner = random_planner(rng, rng.randint(1, 60))
        groups = planner.balanced_groups(1)
        assert (groups >= planner.least_groups()).all()
        work = sum(
            max(planner.costs[members].sum() / size for size, members in each) for each in planner.plan(groups, 1)
        )
        assert work <= IMBALANCE * planner.costs.sum() / planner.sizes[-1]


def exchanged(folder, runs, mesh):
    """For each run of a mode and examples, the tokens of each microbatch that a rank has exchanged, by group size."""
    found = []
    for mode, examples in runs:
        engine = tiny.make_engine(folder, micro_tokens=400, mesh=mesh, context_groups=mode)
        with mock.patch.object(Group, "_all_to_all", autospec=True, side_effect=Group._all_to_all) as calls:
            engine.evaluate(examples, CrossEntropyLoss())
        own = {(call.args[0].size, call.args[0].size * call.args[1].shape[1]) for call in calls.call_args_list}
        found.append(set().union(*mesh.world.all_gather_object(own)))
    return found


def test_only_long_examples_are_exchanged_unless_ranks_would_idle_or_repeat_work(model_of):
    short = [of_length(length) for length in range(20, 52)]
    prompt = list(range(3, 83))
    same_prompt = [Example((TokenSequence.completing(prompt, [first] * 5),)) for first in range(4)]
    runs = [
        ("per_sample", [*short, of_length(120), of_length(320)]),
        ("auto", [*short, of_length(120), of_length(320)]),
        ("auto", short),
        ("per_sample", [of_length(40)]),
        ("auto", [of_length(40)]),
        ("auto", same_prompt),
        ("whole", short[:4]),
    ]
    folder = model_of("llama")
    found = on_ranks(partial(exchanged, folder, runs), folder, cp=4, shards=1)
    assert found == [{(2, 120), (4, 320)}, {(2, 120), (4, 320)}, set(), set(), {(4, 40)}, {(4, 100)}, {(4, 88)}]


def sized(micro_tokens, mode="per_sample", **compute):
    return {"micro_tokens": micro_tokens, "context_groups": mode, **compute}


def test_groups_of_three_sizes_equal_one_process(model_of):
    case = Case(model_of("qwen2-moe"), count=7, lora=True, dropout=True)
    assert_as_one_process({"cp": 4, "ep": 2}, (case, sized(200, recompute=True)))


@pytest.mark.slow
def test_replicas_that_need_unequally_many_rounds_stay_in_step(model_of):
    case = Case(model_of("qwen3"), count=5, long=(61,))
    assert_as_one_process({"cp": 2, "workers": 4}, (case, sized(120)), (case, sized(120, "auto")))


@pytest.mark.parametrize(
    "layout",
    [
        slow({"cp": 4}),
        slow({"cp": 4, "shards": 1, "pp": 2}),
        slow({"cp": 2, "tp": 2, "ep": 2}),
        slow({"cp": 2, "workers": 6, "shards": 2, "ep": 3}),
        slow({"cp": 2, "workers": 8, "pp": 2, "ep": 4}),
    ],
    ids=lambda layout: "-".join(f"{key}{size}" for key, size in layout.items()),
)
def test_every_family_and_task_equals_one_process(model_of, layout):
    rng, runs = random.Random(str(layout)), []
    for case in random_cases(rng, model_of):
        compute = {"recompute": rng.random() < 0.5, "overlap_experts": rng.random() < 0.3}
        mode = rng.choice(["auto", "per_sample", "per_sample"])
        runs.append((case, sized(rng.choice([50, 90]) * layout["cp"], mode, **compute)))
    assert_as_one_process(layout, *runs)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "layout"), [("qwen3_vl", {"cp": 2, "pp": 2}), ("qwen3_5_moe", {"cp": 2, "ep": 2, "tp": 2})]
)
def test_images_with_sized_groups_and_overlap_equal_transformers(tmp_path, family, layout):
    job = vision.make_model(tmp_path / "model", family), vision.mixed_rows(tmp_path), tmp_path, "auto"
    one_step = partial(step, *job, context_groups="per_sample", overlap_experts=True)
    assert_parity(*job, *on_ranks(one_step, job[0], **layout)[:2])
