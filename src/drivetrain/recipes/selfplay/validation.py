"""Self-play's evaluation: against references if there are any, and by consistency on held-out sentences."""

import hashlib
from typing import cast

from drivetrain.console import log
from drivetrain.engine.step_result import Metrics
from drivetrain.recipes.selfplay.config import SelfplayConfig
from drivetrain.recipes.selfplay.dataset import SelfplayDataset
from drivetrain.recipes.selfplay.translation.consistency import consistency
from drivetrain.recipes.selfplay.translation.evaluation import GROUPS, Scores
from drivetrain.recipes.selfplay.translation.faults import Detect
from drivetrain.recipes.selfplay.translation.prompts import one_line
from drivetrain.recipes.selfplay.translation.translator import Translator
from drivetrain.training.run import Run

_USUALLY_CUT = 0.02  # greedy decoding repeats itself now and then, whatever the limit


def evaluate(config: SelfplayConfig, run: Run, detect: Detect, _: object) -> Metrics:
    """Scores the policy's greedy translations, and keeps each direction's first as a sample."""
    data, policy = cast(SelfplayDataset, run.data), run.policy()
    translate = Translator(policy, data.wording, config.sampling)
    requests = [case.request for case in data.cases] or data.held_out
    drafts = translate(requests)
    texts = [one_line(drafts[request].text) for request in requests]
    for at, request in enumerate(requests):
        if not at or request.direction != requests[at - 1].direction:
            shown = {"direction": str(request.direction), "text": request.text, "translation": texts[at]}
            run.samples.append({"step": run.step, "evaluation": True, **shown})
    if (cut := sum(not drafts[request].stopped for request in requests)) > _USUALLY_CUT * len(requests):
        advice = "sampling.max_new_tokens may be too low"
        log.warning(f"{cut:,} of the {len(requests):,} translations were cut off; {advice}")

    values: Metrics = {"round": run.round_number, "weights": policy.digest()}
    values["translations"] = hashlib.sha256(ascii(texts).encode()).hexdigest()[:12]
    _warn_if_unchanged(run, values)
    if data.cases:
        table = Scores(data.cases, texts, detect, {}).table()
        groups = {name: table.pop(name) for name in GROUPS if name in table}
        values |= {**groups.pop("all"), "groups": groups, "directions": table}
    if data.held_out:
        values |= consistency(data.held_out, translate, data.bridges, detect)
    return values


def _warn_if_unchanged(run: Run, values: Metrics) -> None:
    """At the end of a round, warns if its weights or translations are those of the round before."""
    period = run.config.steps_per_round
    earlier = [line for line in run.metrics.lines if "eval" in line and not line["step"] % period]
    if not earlier or (run.step % period and run.step != run.total_steps):
        return
    step, before = earlier[-1]["step"], earlier[-1]["eval"]
    if before["weights"] == values["weights"]:
        log.warning(f"round {run.round_number} changed nothing: the weights are those of step {step}")
    elif before["translations"] == values["translations"]:
        what = f"round {run.round_number} changed the weights, but not one translation since step {step}"
        log.warning(f"{what}; optim.lr may be too low")
