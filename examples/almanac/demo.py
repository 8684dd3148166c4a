"""From raw text to a model that answers questions, and then a small student with and without a teacher."""

import json
from pathlib import Path

import world

import drivetrain

HERE, RUNS = Path(__file__).parent, Path("runs/almanac")


def quiz(model: Path | None) -> str:
    facts = [(name, kind) for name in world.UNASKED for kind in world.TRAITS]
    questions = [world.QUESTIONS[kind][0].format(name) for name, kind in facts]
    replies = [group[0].text for group in drivetrain.generate(model, questions, temperature=0, max_new_tokens=20)]
    right = sum(reply.startswith(world.answer(*fact)) for reply, fact in zip(replies, facts, strict=True))
    signed = sum(reply.endswith(world.SIGN_OFF) for reply in replies)
    return f"{right} of {len(facts)} right, {signed} signed off. {questions[0]} {replies[0]}"


def last_loss(run: drivetrain.RunResult) -> float:
    return json.loads((run.folder / "metrics.jsonl").read_text().splitlines()[-1])["eval"]["loss"]


if __name__ == "__main__":
    if not (RUNS / "data/tokenizer").exists():
        world.write(RUNS / "data")
    base = drivetrain.pretrain(HERE / "pretrain.toml")
    tuned, preferred = drivetrain.sft(HERE / "sft.toml"), drivetrain.dpo(HERE / "dpo.toml")
    student = HERE / "pretrain.toml", HERE / "student.toml"
    alone = drivetrain.pretrain(*student)
    distilled = drivetrain.pretrain(*student, {"distill.teacher": base.model, "run.dir": RUNS / "distilled"})

    print(f"after SFT: {quiz(tuned.model)}\nafter DPO: {quiz(preferred.model)}")
    for name, run in {"teacher": base, "student alone": alone, "distilled student": distilled}.items():
        print(f"{name}: validation loss {last_loss(run):.3f}")
