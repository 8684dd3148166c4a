"""Prints a plan."""

import json
from dataclasses import asdict

from rich.console import Console
from rich.table import Column, Table

from drivetrain.console import plural, printable
from drivetrain.results import Layout, Plan

_AXES = ("tp", "pp", "cp", "ep", "interleave", "shards")
_KINDS = ("weights", "gradients", "optimizer", "reference", "activations", "cache", "buffers", "runtime")


def show_plan(plan: Plan, count: int, as_json: bool) -> None:
    """Prints the best `count` layouts with their memory, or the whole plan as JSON."""
    if as_json:
        print(json.dumps(asdict(plan)))
        return
    print(printable("\n".join(plan.assumptions)))
    if not plan.layouts:
        print("\nNo layout is estimated to fit. Any one of these would:", *plan.remedies, sep="\n  ")
        return
    shown = plan.layouts[:count]
    fitting = plural(len(plan.layouts), "layout")
    print(f"\nEstimates, not measurements, for the best {len(shown)} of {fitting} that fit:")
    _table([_row(each) for each in shown])
    print("\nEstimated GiB on the fullest device, at its peak:")
    kinds = [kind for kind in _KINDS if any(kind in each.memory for each in shown)]
    sizes = [{kind: each.memory.get(kind, 0) for kind in kinds} | {"total": each.peak} for each in shown]
    _table([{kind: f"{gib:.2f}" for kind, gib in row.items()} for row in sizes])
    print(f"\nThe flags for the best:\n{shown[0].flags}")


def _row(layout: Layout) -> dict[str, str]:
    """A layout's sizes and estimated speed, by column."""
    sizes = {axis: layout.settings[f"parallel.{axis}"] for axis in _AXES}
    data = layout.settings["parallel.workers"] // (sizes["tp"] * sizes["pp"] * sizes["cp"])
    return {key: str(size) for key, size in ({"dp": data} | sizes).items()} | {
        "micro_tokens": str(layout.settings["train.micro_tokens"]),
        "recompute": _recomputation(layout),
        "GiB sent": f"{sum(layout.sent.values()):,.1f}",
        "communication": f"{layout.communication:.0%}",
        "bubble": f"{layout.bubble:.0%}",
        "MFU": f"{layout.mfu:.0%}",
        "step": f"{layout.seconds:,.0f} s" if layout.seconds >= 100 else f"{layout.seconds:.3g} s",
    }


def _recomputation(layout: Layout) -> str:
    """Whether or how many layers are recomputed, and what else saves activations' memory."""
    layers = layout.settings.get("train.recompute_layers")
    words = [plural(layers, "layer") if layers else "yes" if layout.settings["train.recompute"] else "no"]
    further = {"train.offload_activations": "offloaded", "train.mlp_tile": "tiled"}
    return ", ".join([*words, *(word for key, word in further.items() if key in layout.settings)])


def _table(rows: list[dict[str, str]]) -> None:
    """Prints the rows, numbered from 1, under their keys."""
    table = Table(*(Column(name, justify="right") for name in ("", *rows[0])), box=None, pad_edge=False)
    for number, row in enumerate(rows, 1):
        table.add_row(str(number), *row.values())
    Console(width=200).print(table)  # a narrow terminal wraps the lines, and no digit is cut
