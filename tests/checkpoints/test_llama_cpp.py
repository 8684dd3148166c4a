"""llama.cpp converts an export of SmolLM2, reads a prompt as we do, gives our greedy reply, and stops.

It needs `llama-completion`, `llama-quantize` and a checkout of llama.cpp, for its conversion scripts, on PATH.
"""

import re
import shutil
import subprocess
import sys

import pytest
from transformers import AutoTokenizer

import drivetrain
from drivetrain.checkpoints.source import ModelSource
from drivetrain.config.model import ModelConfig
from tests.support import tiny
from tests.support.paths import ROOT

PROGRAMS = ("llama-completion", "llama-quantize", "convert_hf_to_gguf.py", "convert_lora_to_gguf.py")
MISSING = [name for name in PROGRAMS if not shutil.which(name)]
pytestmark = [
    pytest.mark.slow,
    pytest.mark.hub,
    pytest.mark.skipif(bool(MISSING), reason=f"llama.cpp's {', '.join(MISSING)} must be on PATH"),
]

QUESTIONS = ["What is the capital of Spain?", "Name a colour.", "Is 91 a prime?", "Wie heißt du? 😀"]
NEW_END = "<|over|>"
NEW_TEMPLATE = (
    "{% for message in messages %}{{ message.role + ': ' + message.content + '<|over|>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ 'assistant:' }}{% endif %}"
)


def trained(folder, changes=None):
    config = {"model.source": tiny.SMOLLM, "data.train": ROOT / "examples/captain/chats.jsonl", "run.dir": folder}
    config |= {"train.steps": 12, "train.batch_size": 4, "train.precision": "fp32", "lora.rank": 16, "optim.lr": 1e-3}
    return drivetrain.sft(config, changes or {}).model


def run(*command):
    done = subprocess.run(list(map(str, command)), stdin=subprocess.DEVNULL, capture_output=True, timeout=300)
    output, log = done.stdout.decode(), done.stderr.decode(errors="replace")  # the log has parts of characters
    assert done.returncode == 0, log[-2000:]
    return output, log


def converted(folder, file, *flags, script="convert_hf_to_gguf.py"):
    run(sys.executable, shutil.which(script), folder, "--outtype", "f32", "--outfile", file, *flags)
    return file


def reply(gguf, question, *flags):
    """The prompt's ids, and the greedy reply with its special tokens and llama.cpp's mark of a stop."""
    chat = "--jinja --conversation --single-turn --special --verbose-prompt --no-display-prompt --offline"
    exact = "--temp 0 --n-predict 100 --ctx-size 512 --threads 1 --cache-type-k f32 --cache-type-v f32 --flash-attn off"
    output, log = run("llama-completion", "-m", gguf, "-p", question, *chat.split(), *exact.split(), *flags)
    return [int(token) for token in re.findall(r"(\d+) -> '", log)], output.strip()


def assert_agrees(export, end, gguf, *flags):
    tokenizer = AutoTokenizer.from_pretrained(export)
    ours = drivetrain.generate(export, QUESTIONS, temperature=0, max_new_tokens=100, precision="fp32")
    for question, [completion] in zip(QUESTIONS, ours, strict=True):
        prompt = tokenizer.apply_chat_template([{"role": "user", "content": question}], add_generation_prompt=True)
        expected = f"{completion.text.strip()}{end} [end of text]"
        assert reply(gguf, question, *flags) == (prompt["input_ids"], expected)


@pytest.fixture(scope="module")
def captain(tmp_path_factory):
    return trained(tmp_path_factory.mktemp("captain"))


def test_the_merged_model_agrees_and_still_stops_in_four_bits(captain, tmp_path):
    gguf, small = converted(captain, tmp_path / "f32.gguf"), tmp_path / "q4.gguf"
    assert_agrees(captain, "<|im_end|>", gguf)
    run("llama-quantize", gguf, small, "Q4_K_M", 1)
    assert all(reply(small, question)[1].endswith("<|im_end|> [end of text]") for question in QUESTIONS)


def test_the_adapter_agrees_on_its_base(captain, tmp_path):
    base, adapter = ModelSource(ModelConfig(source=tiny.SMOLLM)).folder, captain.with_name("adapter")
    lora = converted(adapter, tmp_path / "lora.gguf", "--base", base, script="convert_lora_to_gguf.py")
    assert_agrees(adapter, "<|im_end|>", converted(base, tmp_path / "base.gguf"), "--lora", lora)


def test_a_reply_stops_at_an_end_token_that_training_added(tmp_path):
    changes = {"model.add_tokens": NEW_END, "model.chat_template": NEW_TEMPLATE, "train.steps": 30}
    export = trained(tmp_path / "run", changes)
    assert_agrees(export, NEW_END, converted(export, tmp_path / "f32.gguf"))
