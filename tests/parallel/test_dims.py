"""Layouts on paper: groups, refusals, and the pipeline's schedule."""

import re
from dataclasses import replace

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from drivetrain import InputError
from drivetrain.config.sections import ParallelConfig
from drivetrain.launch.ray_cluster import block_size
from drivetrain.model.layer_specs import MoeSpec
from drivetrain.parallel.dims import ParallelDims, choose_dims, stage_layers
from drivetrain.parallel.pipeline import Pass, schedule_1f1b
from tests.support import tiny

DENSE = tiny.llama_spec(1000, 64, 128, (8, 4, 8), 6)
SPARSE = tiny.llama_spec(1000, 64, 128, (8, 4, 8), 6, {1: MoeSpec(6, 2, 32, True)})
sizes = st.integers(1, 6)
layouts = st.builds(
    ParallelConfig,
    workers=st.none() | st.integers(1, 48),
    tp=sizes,
    pp=sizes,
    cp=sizes,
    ep=sizes,
    interleave=st.integers(1, 3),
    shards=st.none() | sizes,
)


@given(layouts, st.sampled_from([DENSE, SPARSE]))
def test_a_layout_is_accepted_or_its_suggestions_are(settings, shape):
    try:
        grids = [choose_dims(settings, [shape])]
    except InputError as error:
        changes = [re.findall(r"--parallel\.(\w+) (\d+)", line) for line in str(error).splitlines()[1:]]
        grids = [choose_dims(ParallelConfig(**settings.model_dump() | dict(flags)), [shape]) for flags in changes]
    assert grids
    for dims in grids:
        groups = dims.groups()
        for kind in groups.keys() - {"embedding_group"}:
            assert sorted(rank for members in groups[kind] for rank in members) == list(range(dims.workers))
        size = {kind: len(lists[0]) for kind, lists in groups.items()}
        assert (
            size["shard_group"] * size["replica_group"]
            == dims.ep * size["expert_shard_group"] * size["expert_replica_group"]
        )


@pytest.mark.parametrize(
    ("settings", "problem", "nearest"),
    [
        ({"tp": 16}, "8 attention heads", "--parallel.workers 16 --parallel.tp 8"),
        ({"workers": 3, "tp": 2}, "does not divide 3 workers", "--parallel.workers 4"),
        (
            {"pp": 4, "interleave": 2},
            "8 stages, but the model has 6 layers",
            "--parallel.workers 4 --parallel.interleave 1",
        ),
        ({"ep": 2}, "no experts", "--parallel.workers 2 --parallel.ep 1"),
        ({"tp": 4, "cp": 4}, "only 2 attention heads", "--parallel.workers 16 --parallel.tp 2"),
        ({"workers": 4, "shards": 3}, "parallel.shards must divide", "--parallel.workers 3"),
        ({"interleave": 2}, "needs a pipeline", "--parallel.workers 1 --parallel.interleave 1"),
    ],
)
def test_a_refusal_names_the_cause_and_the_nearest_layout(settings, problem, nearest):
    with pytest.raises(InputError, match=problem) as error:
        choose_dims(ParallelConfig(**settings), [DENSE])
    assert str(error.value).splitlines()[1].strip() == nearest


def test_started_processes_fix_the_number_of_workers():
    assert choose_dims(ParallelConfig(tp=2), [DENSE], started=6) == ParallelDims(6, tp=2, shards=3)
    with pytest.raises(InputError, match="but 6 processes were started"):
        choose_dims(ParallelConfig(workers=4), [DENSE], started=6)
    with pytest.raises(InputError) as error:
        choose_dims(ParallelConfig(tp=4), [DENSE], started=6)
    assert set(re.findall(r"--parallel.workers (\d+)", str(error.value))) == {"6"}


def test_the_reference_must_suit_the_layout_too():
    assert choose_dims(ParallelConfig(ep=2), [SPARSE, DENSE]).ep == 2
    with pytest.raises(InputError, match="2 layers"):
        choose_dims(ParallelConfig(pp=3), [DENSE, replace(DENSE, layers=DENSE.layers[:2])])


@given(st.integers(1, 40), st.integers(1, 12), st.integers(10, 10**5))
def test_stages_cover_the_layers(layers, stages, vocab_size):
    assume(stages <= layers)
    ranges = stage_layers(replace(DENSE, layers=DENSE.layers[:1] * layers, vocab_size=vocab_size), stages)
    assert (len(ranges), all(ranges), [i for run in ranges for i in run]) == (stages, True, list(range(layers)))


def test_the_last_stage_makes_room_for_the_head():
    assert stage_layers(replace(DENSE, vocab_size=1152), 2) == [range(4), range(4, 6)]  # a head of two layers' work


@given(st.integers(1, 6), st.integers(1, 4), st.integers(1, 20), st.booleans())
def test_a_schedule_keeps_order_and_memory_and_has_the_known_bubble(ranks, interleave, microbatches, backward):
    assume(ranks > 1 or interleave == 1)
    ticks, stages = schedule_1f1b(ranks, interleave, microbatches, backward), ranks * interleave
    when = {task: time for time, tick in enumerate(ticks) for task in tick}
    assert len(when) == sum(map(len, ticks)) == microbatches * stages * (1 + backward)
    for index in range(microbatches):
        path = [Pass(index, stage, False) for stage in range(stages)]
        times = [when[task] for task in path + [task._replace(backward=True) for task in reversed(path)] * backward]
        assert times == sorted(set(times))
    held = [0] * ranks
    for tick in ticks:
        assert len({task.stage % ranks for task in tick}) == len(tick)
        for task in tick * backward:
            held[task.stage % ranks] += -1 if task.backward else 1
        assert max(held) <= stages + (ranks - 1) * (interleave > 1)
    if interleave == 1 or microbatches % ranks == 0:
        assert len(ticks) == (1 + backward) * (microbatches * interleave + ranks - 1)


@pytest.mark.parametrize(("gpus", "block"), [([8, 8], 8), ([4, 4, 4, 4], 2), ([7, 9], 1), ([1], 2)])
def test_ray_keeps_groups_on_a_node_where_they_fit(gpus, block):
    nodes = [{"CPU": 64, "GPU": count} for count in gpus] + [{"CPU": 64}]
    assert block_size(ParallelDims(16, tp=2, ep=4), {"CPU": 2, "GPU": 1}, nodes) == block
