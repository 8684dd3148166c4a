"""The command line and configs: what they print, and how they refuse."""

import json
import os
import pty
import re
import subprocess
import sys

import pytest

import drivetrain
from drivetrain.cli import reference
from drivetrain.cli.arguments import parse
from drivetrain.config.loading import load_config
from drivetrain.engine.engine import Engine
from drivetrain.recipes.registry import RECIPES
from drivetrain.recipes.sft.config import SftConfig
from tests.support import tiny
from tests.support.paths import ROOT

BASE = {"model.source": "m", "data.train": "d"}


def from_flags(*words):
    arguments = parse(["sft", *map(str, words)])
    return load_config(SftConfig, BASE, *arguments.configs, arguments.overrides)


def test_later_files_and_then_flags_win(tmp_path):
    (tmp_path / "a.toml").write_bytes(b"\xef\xbb\xbf[train]\r\nepochs = 3\r\nseed = 1\r\nbatch_size = 2\r\n")
    (tmp_path / "b.toml").write_text("train.seed = 2\ntrain.batch_size = 3")
    train = from_flags(tmp_path / "a.toml", "--train.batch_size=4", tmp_path / "b.toml", "--train.steps", 9).train
    assert (train.seed, train.batch_size, train.steps, train.epochs) == (2, 4, 9, None)


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (["--optim.lr", "1e-4"], 1e-4),
        (["--optim.lr", ".5"], 0.5),
        (["--optim.betas", "[0.8, 0.9]"], (0.8, 0.9)),
        (["--data.shuffle", "false"], False),
        (["--train.recompute"], True),
        (["--train.batch-size", "3"], 3),
        (["--data.split", "969,30,1"], "969,30,1"),
        *((["--run.dir", name], name) for name in ("2026", "1.10", "2026-01-02", "true", "1#2", "a b", "[x]")),
        (["--model.add_tokens", '["<a>", "<b>"]'], ("<a>", "<b>")),
        (["--model.add_tokens", "<a>"], ("<a>",)),
    ],
)
def test_flag_values(words, expected):
    section, key = words[0][2:].replace("-", "_").split(".")
    assert getattr(getattr(from_flags(*words), section), key) == expected


def test_flags_reach_into_tables():
    config = from_flags("--model.template_args.enable_thinking", "False", "--data.columns.prompt", "7")
    assert (config.model.template_args, config.data.columns) == ({"enable_thinking": False}, {"prompt": "7"})


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"optim.lrr": 1}, "unknown key optim.lrr (did you mean optim.lr?)"),
        ({"train.lr": 1}, "did you mean optim.lr?"),
        ({"learning_rate": 1}, "did you mean optim.lr?"),
        ({"trian.steps": 1}, "did you mean train.steps?"),
        ({"preference.beta": 1}, "unknown key preference.beta"),
        ({"data.train": '[{path = "a", spilt = "b"}]'}, "did you mean data.train.0.split?"),
        ({"data.columns.question": "prompt"}, "data.columns.question: input should be 'messages'"),
        ({"train.steps": 0}, "train.steps: input should be greater than 0"),
        ({"train.steps": 2, "train.epochs": 1}, "steps or epochs, not both"),
        ({"optim.warmup_steps": 2, "optim.warmup_ratio": 0.1}, "not both"),
        ({"optim.lr": "nan"}, "optim.lr: input should be a finite number"),
        ({"optim.schedule": "cos"}, "'constant', 'linear', 'cosine' or 'wsd'"),
        ({"optim": 3}, "optim"),
        ({"parallel.workers": 0}, "parallel.workers"),
        ({"data.weights": "[1, 2]"}, "one number for each of the 1 sources"),
        ({"data.split": "a,b"}, "up to three shares"),
        ({"data.split": "0.1"}, "the training share first"),
        ({"data.columns.system": "sys_promt"}, "no row has the column 'sys_promt'"),
        ({"data.split": "999,1"}, "leaves a part empty"),
        ({"run.keep_best": True}, "needs validation data"),
        ({"data.train": "missing.jsonl"}, "missing.jsonl does not exist"),
        ({"model.source": "./missing"}, "./missing does not exist"),
        ({"model.chat_template": "missing.jinja"}, "cannot read the chat template"),
        ({"model.chat_template": "{% if %}"}, "the chat template failed"),
        ({"data.max_length": 4}, "no targets to train on: 11 dropped: the prompt fills"),
    ],
)
def test_bad_input_exits_2_with_one_message_before_any_weights_load(config, cli, monkeypatch, flags, message):
    monkeypatch.delattr(Engine, "__init__")
    code, printed, messages = cli("sft", config | flags)
    assert (code, printed, messages.count("error: ")) == (2, "", 1)
    assert message in messages.splitlines()[-1]
    assert not config["run.dir"].exists()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["sft"], "model.source is required; data.train is required"),
        (["sft", "missing.toml"], "cannot read the config file"),
        (["sft", __file__], "not valid TOML"),
        (["sft", "--optim.lr"], "needs a value"),
        (["stf"], "invalid choice"),
        (["report", "run", "--open"], "unrecognized argument: --open"),
        (["sft", "[b]\x1b]0;x\x07\u2067\udcff.toml"], r"[b]\x1b]0;x\x07\u2067\udcff.toml"),
        (["generate", "m", "--temprature", "0"], "did you mean sampling.temperature"),
        (["generate", "m", "--samples", "0"], "sampling.samples"),
        (["generate", "m", "--input", "missing.jsonl"], "cannot read missing.jsonl"),
        (["generate", "m", "--prompt", "-a", "--output", "no/such/folder"], "cannot write"),
        (["generate", "m", "--prompt", "a", "--output", "~no-such-user/a"], "cannot write"),
        (["generate", "m", "--prompt", "a", "--output", "a" * 300], "cannot write"),
    ],
)
def test_bad_command_lines(cli, words, message):
    code, _, messages = cli(*words)
    assert (code, len(messages.splitlines()), message in messages) == (2, 1, True)


def test_the_log_accounts_for_every_row_and_says_where_the_model_is(config, cli):
    rows = [*tiny.chat_rows(3), {"prompt": "a", "completion": "cat " * 90}, {"prompt": "cat " * 90, "completion": "a"}]
    tiny.write_jsonl(config["data.train"], [*rows, {"messages": [{"role": "user", "content": "a"}]}])
    code, _, messages = cli("sft", config, {"data.max_length": 60})
    assert code == 0
    assert "6 rows read, 4 used, 1 cut, 2 dropped" in messages
    assert re.search(r"1 cut .*:4\n.*1 dropped: the prompt fills .*:5\n.*1 dropped: no reply .*:6\n", messages)
    assert messages.count("fp32 compute; ") == 1
    assert re.search(r"^step 1/1  loss [\d.]+  [\d,]+ tokens/s  0:00:00 left$", messages, re.MULTILINE)
    assert messages.endswith(f"The model is in {config['run.dir'] / 'model'}\n")
    assert "\x1b" not in messages
    assert (
        "6 rows read, 3 used, 0 cut, 3 dropped"
        in cli("inspect", "sft", config, {"data.max_length": 60, "data.overlong": "drop"})[2]
    )


def test_a_bad_record_is_named_by_file_and_line(config, cli):
    config["data.train"].write_text('{"text": "a"}\n\n{"txet": "b"}\n')
    code, _, messages = cli("sft", config)
    assert (code, f"{config['data.train']}:3: the row has txet" in messages) == (2, True)


def test_sources_are_renamed_capped_and_mixed(config, tmp_path, cli):
    (tmp_path / "qa.csv").write_text("Question,Answer,text\n" + "why,yes,other\n" * 9)
    sources = [{"path": tmp_path / "qa.csv", "columns": {"prompt": "Question", "completion": "answer"}, "max_rows": 2}]
    config |= {"data.train": [*sources, config["data.train"]], "data.max_rows": 10, "data.weights": [3, 1]}
    texts = [tiny.make_tokenizer().decode(row["tokens"]) for row in drivetrain.inspect("sft", config, count=99)]
    assert (len(texts), texts.count("<|im_start|>user\nwhy<|im_end|>\n<|im_start|>assistant\nyes<|im_end|>")) == (12, 9)


def test_a_folder_is_not_trained_on_its_validation_file(config, tmp_path):
    valid = tiny.write_jsonl(tmp_path / "valid.jsonl", tiny.chat_rows(3, seed=1))
    assert len(drivetrain.inspect("sft", config, {"data.train": tmp_path, "data.valid": valid}, count=99)) == 11


def test_held_out_rows_are_never_trained_on(config):
    everything = drivetrain.inspect("sft", config, count=99)
    kept = drivetrain.inspect("sft", config, {"data.split": "8,3"}, count=99)
    assert (len(everything), len(kept), all(row in everything for row in kept)) == (11, 8, True)


def test_inspect_marks_targets_and_keeps_text_as_text(config, pair_config, cli):
    tiny.write_jsonl(config["data.train"], [{"prompt": "[red]a[/red] :cat:", "completion": "\x1b[2J\u202eé"}])
    _, printed, _ = cli("inspect", "sft", config)
    assert "user\n[red]a[/red] :cat:<|im_end|>\n<|im_start|>assistant\n⟦\\x1b[2J\\u202eé<|im_end|>⟧" in printed
    _, printed, _ = cli("inspect", "dpo", pair_config, "--json", "--count", 2)
    pairs = [json.loads(line) for line in printed.splitlines()]
    assert [list(pair) for pair in pairs] == [["chosen", "rejected"]] * 2
    assert pairs[0]["chosen"]["targets"][-2:] == [2, None]
    assert not config["run.dir"].exists()


@pytest.mark.processes
def test_a_terminal_gets_a_progress_bar(config):
    ours, theirs = pty.openpty()
    flags = [str(word) for key, value in config.items() for word in (f"--{key}", value)]
    process = subprocess.Popen(
        [sys.executable, "-m", "drivetrain", "sft", *flags], stderr=theirs, env=os.environ | {"TERM": "xterm"}
    )
    os.close(theirs)
    screen = b""
    with pytest.raises((OSError, EOFError)):  # Linux ends a terminal with an error
        while chunk := os.read(ours, 4096):
            screen += chunk
        raise EOFError
    assert process.wait() == 0
    assert re.search(r"━.*step 3/3  loss .* tokens/s  0:00:00 left", screen.decode())


@pytest.mark.parametrize("words", [["--help"], ["dpo", "--help"], ["generate", "--help"], ["sft", "--typo", "1"]])
def test_help_and_config_errors_import_nothing_heavy(words):
    process = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "drivetrain", *words], capture_output=True, text=True
    )
    assert process.returncode == (0 if "--help" in words else 2)
    assert not re.search(r"\| +(torch|transformers|numpy|pyarrow)$", process.stderr, re.MULTILINE)


def test_the_config_reference_is_current():
    assert (ROOT / "docs/reference/config.md").read_text("utf-8") == reference.markdown(), "run `make docs`"


@pytest.mark.parametrize("path", sorted(ROOT.glob("experiments/*/*.toml")), ids=lambda path: path.stem)
def test_the_experiments_configs_load(path):
    recipe = "sft" if path.stem in ("sft", "control") else "selfplay"
    assert load_config(RECIPES[recipe].config, path).run.dir.endswith(path.stem)


# The others need data that their demos write, and run in the manual's tests or among their subjects' own.
@pytest.mark.parametrize(
    "path",
    sorted(path for path in ROOT.glob("examples/*/*.toml") if path.parent.name in ("captain", "sums")),
    ids=lambda p: f"{p.parent.name}/{p.stem}",
)
def test_shipped_configs_run(path, talker, tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    recipe = "online" if path.parent.name == "sums" else path.stem
    assert recipe in RECIPES
    small = {"model.source": talker, "run.dir": tmp_path, "train.steps": 1, "data.max_rows": 40}
    small |= {"sampling.max_new_tokens": 4} if recipe == "online" else {}  # some replies then stop, and some do not
    assert getattr(drivetrain, recipe)(path, small).model
