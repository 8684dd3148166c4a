"""Peak memory per rank and time per step of the `sft` workload, under several layouts. Run it on an idle machine."""

import argparse
import json
import logging
import tempfile
from functools import partial
from pathlib import Path

import ours
import workloads
from drivetrain.checkpoints.architecture import source_spec
from drivetrain.config.loading import load_config
from drivetrain.engine.hardware import choose_device, hardware_name
from drivetrain.launch import local
from drivetrain.launch.supervision.restarts import SingleAttempt
from drivetrain.parallel.dims import choose_dims
from drivetrain.recipes.sft.config import SftConfig

LAYOUTS = [
    {"workers": 1, "cpus": 1}, {"workers": 1}, {"workers": 2, "shards": 1}, {"workers": 2}, {"workers": 4},
    {"tp": 3}, {"pp": 2}, {"cp": 2},
]  # fmt: skip


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("layouts", nargs="*", type=json.loads, default=LAYOUTS, help="such as '{\"tp\": 2}'")
    parser.add_argument("--model", default=workloads.SMOLLM, help="a hub id or folder")
    arguments = parser.parse_args()
    logging.getLogger("drivetrain").setLevel(logging.ERROR)
    device = choose_device("auto")
    workload = (workloads.GPU if device.type == "cuda" else workloads.CPU)["sft"]

    print(f"{hardware_name(device)}\n\n| Layout | Peak memory of the largest rank | A step |\n" + "| --- " * 3 + "|")
    for layout in arguments.layouts:
        with tempfile.TemporaryDirectory() as scratch:
            workloads.write_rows(workload, rows := Path(scratch, "rows.jsonl"), grouped=True)
            settings = ours.settings(arguments.model, rows, workload.batch, scratch)
            sizes = {key: size for key, size in layout.items() if key != "cpus"}
            config = load_config(SftConfig, settings, {"parallel": sizes, "launch.cpus": layout.get("cpus")})
            dims = choose_dims(config.parallel, [source_spec(config.model)])
            peak = local.run(partial(ours.train_on_mesh, config), dims, config, SingleAttempt(), None)
            seconds = ours.step_times(Path(scratch, "run"))["seconds"]
        name = ", ".join(f"`{key} = {size}`" for key, size in layout.items())
        print(f"| {name} | {peak / 2**30:.1f} GiB | {seconds:.3g} s |", flush=True)


if __name__ == "__main__":
    main()
