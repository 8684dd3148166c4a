"""What sampling a round ahead gains beside a slow reward, and what it costs in learning.

The reward waits as long as an update takes, which a first run without it measures.
"""

import argparse
import logging
import statistics
import tempfile
import time
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import drivetrain

EXAMPLE, TOKENIZER = "examples/sums/grpo.toml", "HuggingFaceTB/SmolLM2-135M-Instruct"
ROLES = {
    "samplers and reward apart": {"sampling.workers": 1, "reward.workers": 1},
    "samplers apart": {"sampling.workers": 1},
    "reward apart": {"reward.workers": 1},
}
THREE_NODES = {"parallel": {"pp": 2, "ep": 2}, "reference.workers": 1, "reward.workers": 1}


def waiting_reward(seconds):
    def reward(completion_ids):
        time.sleep(seconds)
        return [-statistics.fmean(ids) / 1e4 for ids in completion_ids]

    return reward


def train(*configs):
    with tempfile.TemporaryDirectory() as folder:
        return drivetrain.online(EXAMPLE, *configs, {"run.dir": Path(folder, "run")}).metrics


def mean_seconds(*configs, key="seconds"):
    """Over the steps without the first two and the last, in which the roles start up and run out."""
    return statistics.fmean(line[key] for line in train(*configs)[2:-1])


def speed(name, config, steps):
    config = {"data.split": None, "run.eval_every": 0, "launch.cpus": 1, "reward.weights": [1]} | config
    update = mean_seconds(config, {"reward.function": waiting_reward(0), "train.steps": 6}, key="update_seconds")
    config |= {"reward.function": waiting_reward(update), "train.steps": steps}
    fresh, stale = (mean_seconds(config, {"online.staleness": staleness}) for staleness in (0, 1))
    print(f"| {name} | {update:.2f} s | {fresh:.2f} s | {stale:.2f} s | {fresh / stale:.2f} |", flush=True)


def random_moe(folder):
    """A Qwen3 MoE of four narrow layers."""
    tokenizer = AutoTokenizer.from_pretrained(TOKENIZER)
    sizes = {"hidden_size": 256, "num_hidden_layers": 4, "num_attention_heads": 4, "num_key_value_heads": 2}
    experts = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 512}
    torch.manual_seed(0)
    config = AutoConfig.for_model("qwen3_moe", vocab_size=len(tokenizer), **sizes, **experts)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["speed", "learning"])
    parser.add_argument("--steps", type=int, default=13, help="of each timed run")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    arguments = parser.parse_args()
    logging.getLogger("drivetrain").setLevel(logging.ERROR)
    if arguments.part == "learning":
        for seed in arguments.seeds:
            for staleness in (0, 1):
                lines = train({"train.seed": seed, "online.staleness": staleness})
                rewards = " ".join(f"{line['eval']['reward']:.3f}" for line in lines if "eval" in line)
                print(f"seed {seed}, staleness {staleness}: validation rewards {rewards}", flush=True)
        return
    print("| Job | Update and reward, each | A round | With staleness 1 | Gain |\n| --- | --- | --- | --- | --- |")
    with tempfile.TemporaryDirectory() as folder:
        job = {"model.source": random_moe(folder), "preference.loss": "sigmoid", "train.batch_size": 32}
        speed("online DPO at PP 2 x EP 2", job | THREE_NODES | {"sampling.max_new_tokens": 8}, arguments.steps)
    for name, roles in ROLES.items():
        speed(f"sums, {name}", roles, arguments.steps)


if __name__ == "__main__":
    main()
