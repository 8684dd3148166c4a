"""Rejection-sampling fine-tuning, call by call: sample answers to sums, keep the right ones, and train on those.

python examples/python/rejection_sampling.py [MODEL [FOLDER]]
"""

import random
import re
import sys

import drivetrain


def is_right(problem, reply):
    """The reply must end by itself, and its last number must be the answer."""
    return reply.stopped and re.findall(r"\d+", reply.text)[-1:] == [problem["answer"]]


def fine_tune(model, problems, check, rounds=6, prompts=16, samples=4, max_new_tokens=24):
    """Returns each round's share of right replies, before that round's update."""
    rng, shares = random.Random(0), []
    for number in range(1, rounds + 1):
        batch = rng.sample(problems, prompts)
        groups = model.generate([each["prompt"] for each in batch], samples=samples, max_new_tokens=max_new_tokens)
        rows = [
            {"prompt": problem["prompt"], "completion": reply.text}
            for problem, replies in zip(batch, groups, strict=True)
            for reply in replies
            if check(problem, reply)
        ]
        shares.append(len(rows) / (prompts * samples))
        if rows:
            model.forward_backward(rows)
            model.step()
        print(f"round {number}: {shares[-1]:.0%} right")
    return shares


if __name__ == "__main__":
    source = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
    sums = [{"prompt": f"What is {a} + {b}?", "answer": str(a + b)} for a in range(10) for b in range(10)]
    with drivetrain.load(source, {"optim.lr": 5e-5}) as model:
        fine_tune(model, sums, is_right)
        print(model.save(sys.argv[2] if len(sys.argv) > 2 else "runs/rejection-sampling"))
