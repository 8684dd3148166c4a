"""SmolLM2 learns to use a calculator: evaluate, SFT on a few calls, GRPO on word problems, and evaluate again.

Run it from the repository's root.
"""

import shlex
import subprocess
import sys
from pathlib import Path

import problems

TASK = "--data runs/calculator/data/test.jsonl --reward exact_answer --max-new-tokens 80"
TOOL = "--tools examples/calculator/calculator.py:calculator --max-turns 2"
COMMANDS = [
    f"evaluate HuggingFaceTB/SmolLM2-135M-Instruct {TASK}",
    "sft examples/calculator/sft.toml",
    "online examples/calculator/grpo.toml",
    f"evaluate runs/calculator/grpo {TASK} {TOOL} --against runs/calculator/sft",
    f"evaluate runs/calculator/grpo {TASK}",
]

if __name__ == "__main__":
    problems.write(Path("runs/calculator/data"))
    for command in COMMANDS:
        print(f"\n$ drivetrain {command}", flush=True)
        if failed := subprocess.run([sys.executable, "-m", "drivetrain", *shlex.split(command)]).returncode:
            sys.exit(failed)
