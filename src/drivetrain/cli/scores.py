"""An evaluation as a table."""

import argparse
import json
from dataclasses import asdict

from drivetrain.console import output, printable
from drivetrain.launch import torchrun
from drivetrain.recipes.selfplay.translation.evaluation import RESAMPLES
from drivetrain.results import Evaluation

_HEADINGS = {"chrf": "chrF", "bleu": "BLEU", "off_target": "off-target %"}


def show_scores(result: Evaluation, arguments: argparse.Namespace) -> None:
    """Prints an evaluation, as a table with sacreBLEU's signatures or as JSON."""
    if torchrun.is_nonzero_rank():
        return
    if arguments.json:
        print(json.dumps(asdict(result)))
        return
    lines = [f"{arguments.model} (weights {result.weights}), {'by search' if arguments.search else 'greedy'}"]
    if result.against:
        lines.append(
            f"Each score is followed by its lead over {arguments.against} (weights {result.against.weights}, greedy), "
            f"with a 95% interval from {RESAMPLES:,} resamples; * marks one that excludes 0."
        )
    metrics = list(result.scores["all"])
    rows = [["", *(_HEADINGS.get(metric, metric) for metric in metrics)]]
    rows += [[name.replace("-", "→"), *(_cell(result, name, metric) for metric in metrics)] for name in result.scores]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines += ["", *("   ".join(map(str.ljust, row, widths)).rstrip() for row in rows), ""]
    everywhere = max(map(len, result.signatures.values()))
    for signature, directions in result.signatures.items():
        lines.append(f"{signature}  ({', '.join(directions)})" if len(directions) < everywhere else signature)
    output.print(printable("\n".join(lines)))


def _cell(result: Evaluation, name: str, metric: str) -> str:
    """A score, with its lead over any second model and that lead's interval."""
    score = result.scores[name][metric]
    if not (result.against and result.intervals):
        return f"{score:5.1f}"
    lead, (low, high) = score - result.against.scores[name][metric], result.intervals[name][metric]
    return f"{score:5.1f} {lead:+5.1f} [{low:+.1f}, {high:+.1f}]{'*' if low > 0 or high < 0 else ''}"
