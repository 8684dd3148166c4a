"""Trains a reward model on pairs, and then trains SmolLM2 on that reward, to write kinder reviews.

The pairs are SmolLM2's own continuations, ranked by a sentiment classifier that stands in for people. That classifier
also scores the result, which it never trains. Run this from the repository's root.
"""

import itertools
import json
import random
from pathlib import Path

import drivetrain

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
RATER = {"reward.model": "distilbert/distilbert-base-uncased-finetuned-sst-2-english"}
SAMPLING = {"raw": True, "sampling": {"temperature": 1.0, "max_new_tokens": 16}}
THINGS = "film book hotel meal concert play album museum tour game course café show laptop flight camera".split()  # noqa: SIM905
OPENINGS = [
    "The {} was", "I thought the {} was", "My review of the {}: it", "Honestly, this {}", "All in all, the {} felt",
    "We found the {}", "After an hour, the {}", "To sum up, that {} is", "My friends said the {}", "This {} made me",
]  # fmt: skip


def write(path: Path, rows: list[dict]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def ranked_pairs(prompts: list[dict]) -> list[dict]:
    """For each prompt, the best of four continuations and the worst."""
    pairs = []
    for row in drivetrain.evaluate(BASE, prompts, settings=RATER | SAMPLING | {"sampling.samples": 4}).rows:
        worst, *_, best = sorted(row["completions"], key=lambda reply: reply["reward"])
        pairs.append(row["row"] | {"chosen": best["text"], "rejected": worst["text"]})
    return pairs


if __name__ == "__main__":
    prompts = [{"prompt": opening.format(thing)} for opening, thing in itertools.product(OPENINGS, THINGS)]
    random.Random(0).shuffle(prompts)
    unseen, prompts = prompts[:32], prompts[32:]
    write(Path("runs/judge/data/prompts.jsonl"), prompts)
    write(Path("runs/judge/data/pairs.jsonl"), ranked_pairs(prompts))
    accuracy = drivetrain.reward("examples/judge/reward.toml").metrics[-1]["eval"]["reward_accuracy"]
    model = drivetrain.online("examples/judge/online.toml").model
    settings = RATER | SAMPLING | {"sampling.samples": 4, "pass_threshold": 0}
    result = drivetrain.evaluate(model, unseen, against=BASE, settings=settings)
    before, after, lead = result.against.scores["pass@1"], result.scores["pass@1"], result.leads["pass@1"]
    print(f"The reward model ranks {accuracy:.0%} of held-out pairs as the classifier does.")
    print(f"Kind reviews of unseen prompts: {before.mean:.0%} before, and {after.mean:.0%} after.")
    print(f"The 95% interval of that gain is {lead.low:.0%} to {lead.high:.0%}.")
