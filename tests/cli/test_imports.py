"""lingua is large, so only what works with languages may import it."""

import json
import subprocess
import sys

import pytest

from tests.support import tiny
from tests.support.paths import ROOT

RUN_EACH = """
import json, sys
from drivetrain.cli.main import main

for words, needs_lingua in json.loads(sys.argv[1]):
    assert main(words) == 0, words
    assert ("lingua" in sys.modules) == needs_lingua, words
"""


@pytest.mark.processes
def test_only_translating_imports_lingua(online_config, config, model, tmp_path):
    config = config | {"train.steps": 1}
    pairs = {"data.train": tiny.write_jsonl(tmp_path / "pairs.jsonl", tiny.pair_rows(4)), "run.dir": "dpo"}
    tree = {"source": "a", "target": "b", "text": "c", "nodes": [], "pairs": []}
    text = tiny.write_jsonl(tmp_path / "text.jsonl", [{"text": " ".join(tiny.WORDS * 9)}])
    corpus = {"data.train": text, "data.max_length": 8, "data.cache": "cache", "run.dir": "pretrain"}
    (tmp_path / "sft.yaml").write_text(f"model_name_or_path: {model}\ndataset_name: a/b\n")
    reward = {"reward.function": f"{ROOT}/tests/support/scorers.py:low_ids"}
    others = [
        ["sft", config],
        ["dpo", config | pairs],
        ["online", online_config | {"train.steps": 1, "run.dir": "online"} | reward],
        ["pretrain", config | corpus],
        ["inspect", "sft", config],
        ["plan", "sft", config, "--devices", 1],
        ["generate", model, "--prompt", "a", "--max-new-tokens", 1],
        ["prepare", text, "--tokenizer", model, "--output", "corpus"],
        ["convert", "run", "converted"],
        ["migrate", "sft.yaml"],
        ["report", "run", "dpo"],
        ["trees", tiny.write_jsonl(tmp_path / "trees.jsonl", [tree])],
    ]
    translating = [
        "inspect",
        "selfplay",
        "--model.source",
        model,
        "--data.train",
        ROOT / "examples/phrases/monolingual",
    ]
    commands = [(tiny.words(*each), each is translating) for each in [*others, translating]]
    words = [sys.executable, "-c", RUN_EACH, json.dumps(commands)]
    process = subprocess.run(words, cwd=tmp_path, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
