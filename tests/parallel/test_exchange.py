"""Ranks share the export, the drawing of random weights and the hashing of stored ones, as if they were one."""

import hashlib
import os
import random
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

from drivetrain import RunError, storage
from drivetrain.checkpoints import export_plan, initial_weights
from drivetrain.checkpoints.export import ExportSettings
from drivetrain.checkpoints.export_plan import ExportPlan
from drivetrain.checkpoints.ranks import checksums, with_shared_hashing
from drivetrain.checkpoints.source import ModelSource
from drivetrain.config.lora import LoraConfig
from drivetrain.config.model import ModelConfig
from drivetrain.config.sections import OptimConfig
from drivetrain.engine.engine import Engine
from drivetrain.engine.hardware import ComputeSettings
from drivetrain.engine.schedule import LrSchedule
from drivetrain.parallel import exchange
from drivetrain.seeds import derive_seed
from tests.support import tiny
from tests.support.marks import slow
from tests.support.ranks import on_ranks

CASES = {
    "float32": {},
    "bfloat16": {"dtype": "bfloat16"},
    "lora": {"dtype": "bfloat16", "lora": {"rank": 2}},
    "qat": {"dtype": "bfloat16", "qat": "int8"},
    "qlora": {"lora": {"rank": 2}, "quantize": "nf4"},
}


def small_pieces():
    return mock.patch.object(export_plan, "SHARD_BYTES", 12_000), mock.patch.object(exchange, "_STEP_VALUES", 3000)


def trained_engine(folder, mesh, lora=None, qat=None, **model):
    """An engine whose trained tensors have other values than the source's, and the same ones under any layout."""
    source = ModelSource(ModelConfig(source=str(folder), **model))
    source.train_through(qat)
    compute, schedule = ComputeSettings(torch.device("cpu"), "fp32", 64), LrSchedule(OptimConfig(), 1)
    engine, stored = Engine(source, compute, schedule, mesh=mesh, lora=lora and LoraConfig(**lora)), source.reader()

    def read(name, size):
        generator = torch.Generator().manual_seed(derive_seed(name))
        return torch.randn(size, generator=generator) / 10 if engine.model.is_trainable(name) else stored(name, size)

    engine.model.load_weights(read)
    return engine


def exported(folder, cases, out, mesh=None):
    """Exports each case. Gives the bytes of weights that each rank has written, and the types that have travelled."""
    found, (shards, steps) = {}, small_pieces()
    for case in cases:
        settings = dict(CASES[case])
        dtype = settings.pop("dtype", "float32")
        engine = trained_engine(folder, mesh, **settings)
        writes = mock.patch.object(export_plan, "write_tensors", wraps=storage.write_tensors)
        with shards, steps, writes as written, mock.patch.object(exchange, "_views", wraps=exchange._views) as views:
            engine.export(out / case / "model", ExportSettings(dtype))
        size = sum(tensor.nbytes for call in written.call_args_list for tensor in call.args[1].values())
        types = {dtype for call in views.call_args_list for headers in call.args[1] for *_, dtype in headers}
        found[case] = engine.mesh.world.all_gather_object(size), types
    return found


def in_files(folder):
    return {key: tensor for file in folder.glob("*.safetensors") for key, tensor in load_file(file).items()}


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("kind", "layout", "cases"),
    [
        ("llama", {"workers": 3}, ["bfloat16", "lora"]),
        slow("llama", {"workers": 4, "tp": 2, "pp": 2}, list(CASES)),
        slow("llama", {"workers": 3, "shards": 1}, ["float32", "lora"]),
        slow("qwen2-moe-mixed", {"workers": 4, "ep": 2, "pp": 2}, ["bfloat16", "lora", "qat"]),
        slow("gpt-oss", {"workers": 2, "ep": 2}, ["bfloat16", "lora"]),
        slow("deepseek", {"workers": 2, "tp": 2}, ["bfloat16"]),
        slow("gpt2", {"workers": 3}, ["float32"]),
        slow("olmoe", {"workers": 3}, ["bfloat16", "lora"]),
        slow("phi3", {"workers": 2}, ["qat"]),
        slow("qwen3_vl", {"workers": 2}, ["bfloat16"]),
    ],
)
def test_all_ranks_write_the_files_that_one_process_writes(request, tmp_path, kind, layout, cases):
    maker = "model_of" if kind in tiny.VARIANTS else "vision_model" if kind.endswith("vl") else "zoo_model"
    folder = request.getfixturevalue(maker)(kind)
    found = on_ranks(partial(exported, folder, cases, tmp_path / "ranks"), folder, **layout)
    alone = exported(folder, cases, tmp_path / "alone")
    assert contents(tmp_path / "ranks") == contents(tmp_path / "alone")
    for case, (sizes, types) in found.items():
        largest = max(file.stat().st_size for file in (tmp_path / "alone" / case / "model").glob("*.safetensors"))
        assert sum(sizes) == sum(alone[case][0]) > max(sizes)
        assert kind not in tiny.VARIANTS or max(sizes) <= sum(sizes) / len(sizes) + largest
        assert case != "bfloat16" or kind != "llama" or types == {torch.bfloat16}


@pytest.mark.parametrize("variant", ["qwen2-moe-mixed", "gpt-oss", "gpt2"])
def test_any_share_can_be_written_from_its_own_tensors(model_of, tmp_path, monkeypatch, variant):
    source, rng = ModelSource(ModelConfig(source=str(model_of(variant)))), random.Random(0)
    tensors, expected = dict(source.tensors()), in_files(model_of(variant))
    for writers in (2, 5, 200):
        monkeypatch.setattr(export_plan, "SHARD_BYTES", rng.randrange(1, 40_000))
        plan, folder = ExportPlan(source, None), tmp_path / str(writers)
        folder.mkdir()
        with mock.patch.object(export_plan, "sync"):
            for share in plan.shares(writers):
                plan.write(folder, share, ((name, tensors[name]) for name in share.names))
        tiny.assert_identical(in_files(folder), expected)


def troubled_exports(folder, out, mesh):
    """Rank 1 has a full disk, and then does not see the folder. Gives each rank's error."""
    engine, (shards, steps), is_odd = trained_engine(folder, mesh), small_pieces(), mesh.world.rank == 1

    def write(*arguments):
        return os.write(os.open("/dev/full", os.O_WRONLY), b"x") if is_odd else storage.write_tensors(*arguments)

    with shards, steps:
        with mock.patch.object(export_plan, "write_tensors", write), pytest.raises(RunError) as failure:
            engine.export(out / "model")
        left = list(out.iterdir()) if mesh.is_rank0 else None
        engine.export(out / "elsewhere" / "model" if is_odd else out / "model")
    return mesh.world.all_gather_object(str(failure.value)), left


def test_an_export_fails_on_all_ranks_or_is_whole(model, tmp_path):
    (out := tmp_path / "ranks").mkdir()
    errors, left = on_ranks(partial(troubled_exports, model, out), model, workers=2)
    assert errors[0] == errors[1] and "rank 1 on" in errors[0] and "No space left" in errors[0] and not left
    exported(model, ["float32"], tmp_path)
    assert contents(out) == contents(tmp_path / "float32")


def drawn(folder, mesh=None):
    """A random model's weights, and how many values each rank has drawn."""
    counting = mock.patch.object(initial_weights, "initial_value", wraps=initial_weights.initial_value)
    with counting as draws, small_pieces()[1]:
        engine = tiny.make_engine(folder, mesh=mesh, model={"init": "random"})
    count = sum(torch.Size(call.args[1]).numel() for call in draws.call_args_list)
    mine = {name: (each.region, each.view.numpy()) for name, each in engine.model.shards(engine.model.masters).items()}
    return engine.mesh.world.all_gather_object((mine, count))


@pytest.mark.parametrize(
    ("variant", "layout", "copies"),
    [
        ("llama", {"workers": 3}, 1),
        slow("llama", {"workers": 4, "shards": 2}, 2),
        slow("llama-biased", {"workers": 4, "tp": 2, "pp": 2}, 1),
        slow("qwen2-moe", {"workers": 4, "ep": 2, "tp": 2}, 1),
    ],
)
def test_each_random_tensor_is_drawn_once_for_a_copy_of_the_model(model_of, variant, layout, copies):
    folder = model_of(variant)
    ((whole, total),), ranks = drawn(folder), on_ranks(partial(drawn, folder), folder, **layout)
    for name, (region, values) in (item for mine, _ in ranks for item in mine.items()):
        assert (values == whole[name][1][tuple(slice(side.start, side.stop) for side in region)]).all()
    counts, norms = [count for _, count in ranks], sum(values.size for _, values in whole.values() if values.ndim == 1)
    assert copies * total <= sum(counts) <= copies * total + len(ranks) * (norms + 0.02 * total)
    assert max(counts) < 0.7 * total


def hashed(folder, mesh):
    """The checksums of a folder's files, and each rank's count of those that it read. Rank 2 has other files."""
    os.chdir(folder / ("other" if mesh.world.rank == 2 else "own"))
    stat = Path.stat
    elsewhere = mock.patch.object(Path, "stat", lambda path, **options: stat(Path(path.name), **options))
    with mock.patch.object(storage, "checksum", wraps=storage.checksum) as reads, elsewhere:
        found = with_shared_hashing(mesh.world, lambda: checksums([Path(str(number)) for number in range(6)]))
    return mesh.world.all_gather_object((found, reads.call_count))


def test_the_ranks_that_see_rank_0_s_files_share_their_hashing(model, tmp_path):
    for place, content in (("own", b"a"), ("other", b"bb")):
        (tmp_path / place).mkdir()
        for number in range(6):
            (tmp_path / place / str(number)).write_bytes(content * (number + 1))
    expected = [hashlib.sha256(b"a" * (number + 1)).hexdigest() for number in range(6)]
    assert on_ranks(partial(hashed, tmp_path), model, workers=3) == [(expected, 3), (expected, 3), (expected, 0)]
