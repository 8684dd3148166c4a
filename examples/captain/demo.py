"""SFT and then DPO, with replies to unseen questions at each stage. Run it from the repository's root.

The conversations in this folder are model-written.
"""

import drivetrain

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = ["What do pandas eat?", "How do I make tea?", "Which animal is the largest?"]

sft = drivetrain.sft("examples/captain/sft.toml")
dpo = drivetrain.dpo("examples/captain/dpo.toml")

stages = {"before": BASE, "after SFT": sft.folder, "after DPO": dpo.folder}
replies = {
    name: drivetrain.generate(model, QUESTIONS, temperature=0, max_new_tokens=30) for name, model in stages.items()
}
for index, question in enumerate(QUESTIONS):
    print(f"\n{question}")
    for name, completions in replies.items():
        reply = completions[index][0]
        print(f"  {name:<10} {' '.join(reply.text.split())}{'' if reply.stopped else ' ...'}")
print(f"\nTalk to the captain: .venv/bin/drivetrain generate {dpo.folder} --temperature 0")
