"""Times the work on whole models that ranks divide among them: drawing, exporting and hashing the weights.

It gives the CPU seconds of the busiest rank, which is what the work takes where each rank has a core of its own.
"""

import argparse
import tempfile
import time
from functools import partial
from pathlib import Path

import torch

from drivetrain.checkpoints import export_plan
from drivetrain.checkpoints.export import ExportSettings
from drivetrain.checkpoints.ranks import checksums, with_shared_hashing
from drivetrain.checkpoints.source import ModelSource
from drivetrain.checkpoints.tensor_files import weight_files
from drivetrain.config.loading import load_config
from drivetrain.engine.engine import Engine
from drivetrain.engine.hardware import ComputeSettings
from drivetrain.engine.schedule import LrSchedule
from drivetrain.launch.start import launch
from drivetrain.parallel.mesh import Mesh
from drivetrain.recipes.pretrain.config import PretrainConfig


def measure(config: PretrainConfig, folder: Path, file_mib: int, mesh: Mesh) -> list[float]:
    export_plan.SHARD_BYTES = file_mib * 2**20
    source, compute = ModelSource(config.model), ComputeSettings(torch.device("cpu"), "fp32", 64)
    engine = Engine(source, compute, LrSchedule(config.optim, 1), mesh=mesh)
    tasks = (
        lambda: engine.model.load_weights(source.reader(), drawn=True),
        lambda: engine.export(folder / "model", ExportSettings("bfloat16")),
        lambda: with_shared_hashing(mesh.world, lambda: checksums(weight_files(folder / "model"))),
    )
    seconds = []
    for task in tasks:
        began = time.process_time()
        task()
        seconds.append(max(mesh.world.all_gather_object(time.process_time() - began)))
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="preset:360m")
    parser.add_argument("--workers", type=int, nargs="+", default=[1, 2, 4, 8])
    parser.add_argument("--file-mib", type=int, default=32, help="so that a small model has a large one's many files")
    arguments = parser.parse_args()
    print("| Ranks | Drawing | Export in bf16 | Hashing |\n| --- | --- | --- | --- |")
    for workers in arguments.workers:
        # One tensor has one maker, so the embedding is as small a part as in a large model.
        model = {"model.source": arguments.model, "model.shape.vocab_size": 4096, "data.train": "mock"}
        config = load_config(PretrainConfig, model, {"parallel.workers": workers, "train.device": "cpu"})
        with tempfile.TemporaryDirectory() as folder:
            seconds = launch(partial(measure, config, Path(folder), arguments.file_mib), config)
        print(f"| {workers} | {' | '.join(f'{each:.2f} s' for each in seconds)} |", flush=True)


if __name__ == "__main__":
    main()
