"""`generate` on a file that is too long to hold."""

import os
import threading

import pytest

from drivetrain.cli import generate as command
from drivetrain.commands import generate
from drivetrain.commands.generate import GenerateCommand
from drivetrain.engine.engine import Engine
from tests.support import tiny
from tests.support.marks import slow


@pytest.fixture
def flags(tmp_path):
    rows = tiny.write_jsonl(tmp_path / "in.jsonl", tiny.chat_rows(7))
    return {"input": rows, "samples": 2, "max-new-tokens": 4, "precision": "fp32"}


def in_parts_of_two(monkeypatch):
    monkeypatch.setattr(command, "ROWS_AT_ONCE", 4)
    monkeypatch.setattr(generate, "ROWS_AT_ONCE", 4)
    monkeypatch.setattr(generate, "_REPLIES_PER_REPLICA", 1)


@pytest.mark.parametrize("workers", [1, slow(2)])
def test_parts_give_the_lines_of_the_whole(model, flags, cli, tmp_path, monkeypatch, workers):
    _, expected, closing = cli("generate", model, flags)
    sizes, complete = [], GenerateCommand.complete
    in_parts_of_two(monkeypatch)
    monkeypatch.setattr(GenerateCommand, "complete", lambda *given: sizes.append(len(given[2])) or complete(*given))
    flags |= {"parallel.workers": workers}
    assert cli("generate", model, flags)[:2] == (0, expected)
    assert workers > 1 or sizes == [2, 2, 2, 1]
    code, printed, _ = cli("generate", model, flags, {"output": tmp_path / "out.jsonl"})
    assert (code, (tmp_path / "out.jsonl").read_text()) == (0, expected)
    assert printed.partition(" in ")[0] in closing


def test_a_pipe_is_read_once(model, flags, cli, tmp_path, monkeypatch):
    in_parts_of_two(monkeypatch)
    os.mkfifo(pipe := tmp_path / "pipe.jsonl")
    threading.Thread(target=pipe.write_bytes, args=(flags["input"].read_bytes(),), daemon=True).start()
    assert len(cli("generate", model, flags | {"input": pipe})[1].splitlines()) == 7


def test_a_late_bad_row_is_refused_before_loading(model, flags, cli, tmp_path, monkeypatch):
    in_parts_of_two(monkeypatch)
    monkeypatch.delattr(Engine, "__init__")
    tiny.write_jsonl(flags["input"], [*tiny.chat_rows(7), {"prompt": "a", "seed": "x"}])
    code, _, messages = cli("generate", model, flags, {"output": tmp_path / "out.jsonl"})
    assert (code, "in.jsonl:8: seed must be" in messages, len(list(tmp_path.iterdir()))) == (2, True, 1)


def test_an_input_that_changes_leaves_the_earlier_output(model, flags, cli, tmp_path, monkeypatch):
    in_parts_of_two(monkeypatch)
    (output := tmp_path / "out.jsonl").write_text("earlier")
    load = GenerateCommand.load
    monkeypatch.setattr(
        GenerateCommand, "load", lambda *given: tiny.write_jsonl(flags["input"], tiny.chat_rows(3)) and load(*given)
    )
    code, _, messages = cli("generate", model, flags, {"output": output})
    assert (code, "it had 7 rows, and then 3" in messages) == (2, True)
    assert (output.read_text(), len(list(tmp_path.iterdir()))) == ("earlier", 2)
