"""Draws the guide's loss curves from the demo's runs. It needs matplotlib."""

import json
from pathlib import Path

from matplotlib.figure import Figure

figure = Figure((8, 3), layout="constrained")
left, right = figure.subplots(1, 2, sharey=True)
curves = [(left, "pretrain", "validation"), (right, "student", "alone"), (right, "distilled", "distilled")]
for axes, run, label in curves:
    lines = list(map(json.loads, Path("runs/almanac", run, "metrics.jsonl").read_text().splitlines()))
    if axes is left:
        axes.plot([line["loss"] for line in lines if "loss" in line], color="silver", label="training")
    steps, losses = zip(*((line["step"], line["eval"]["loss"]) for line in lines if "eval" in line), strict=True)
    axes.plot(steps, losses, label=label)
    axes.legend()
left.set(title="The model", xlabel="step", ylabel="loss", ylim=(0.5, 1.6))
right.set(title="A small student, on validation data", xlabel="step")
figure.savefig("docs/images/almanac.png", dpi=100)
