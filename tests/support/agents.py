"""A tiny model that calls a tool a few times and then answers, and tools and environments for it."""

import os
import random
from pathlib import Path

from transformers.utils import get_json_schema

import drivetrain
from drivetrain.data.chat.tokenizer import use_chatml
from tests.support import tiny

OPEN, CLOSE = '<tool_call>{"name": "look", "arguments": {"word": "', '"}}</tool_call>'


def look(word: str) -> str:
    """?

    Args:
        word: ?
    """
    if log := os.environ.get("CALL_LOG"):
        with Path(log).open("a") as file:
            file.write(f"{word!r}\n")
    if word == "no":
        raise KeyError("no such word")
    return " ".join([word] * (1 + len(word) % 3))


class Counter:
    """An environment whose reward is the number of its calls."""

    def reset(self, prompt, **row):
        self.calls = 0
        return f" {tiny.WORDS[len(str(prompt)) % 5]}"

    def look(self, word: str) -> str:
        """?

        Args:
            word: ?
        """
        self.calls += 1
        return look(word)

    def get_reward(self):
        return self.calls


def make_agent(folder):
    """It has experts. Its calls are a token, a word and a token, so a short training teaches them."""
    tokenizer, rng, rows = tiny.make_tokenizer(), random.Random(0), []
    use_chatml(tokenizer)
    tools = [get_json_schema(look)]
    described = tokenizer.apply_chat_template([{"role": "user", "content": ""}], tools=tools, tokenize=False)
    tokenizer.add_tokens([OPEN, CLOSE, described.split("\n")[1].removesuffix("<|im_end|>")])
    for _ in range(16 * 70):
        turns = []
        while rng.random() < (0.55 if turns else 0.85):
            call = {"type": "function", "function": {"name": "look", "arguments": {"word": rng.choice(tiny.WORDS)}}}
            turns += [{"role": "assistant", "content": "", "tool_calls": [call]}]
            turns += [{"role": "tool", "content": tiny.sentence(rng, 1, 3)}]
        turns.append({"role": "assistant", "content": tiny.sentence(rng, 1, 3)})
        rows.append({"prompt": [{"role": "user", "content": tiny.sentence(rng)}], "completion": turns, "tools": tools})
    model = tiny.make_model(folder / "random", "qwen3-moe", tokenizer=tokenizer, eos_token_id=2)
    settings = {"optim.lr": 2e-2, "train.precision": "fp32", "train.device": "cpu", "run.dir": folder / "run"}
    return drivetrain.sft({"model.source": model, "data.train": rows}, settings).model


def prompts(count):
    return [{"prompt": [{"role": "user", "content": row["prompt"][2:]}]} for row in tiny.chat_rows(count)]
