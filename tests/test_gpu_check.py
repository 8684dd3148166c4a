"""How `make gpu-check` treats a case that fails, falls back or runs out of time. CI also rehearses its cases."""

import importlib
import json
import sys
import time

import psutil
import pytest

from tests.support.paths import ROOT
from tests.support.ranks import alive, wait_until


@pytest.fixture
def gpu_check(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module("gpu_check")


@pytest.mark.parametrize(
    ("program", "status", "summary"),
    [
        ("print('fine')", "passed", "fine"),
        ("print('it needs trl'); exit(77)", "skipped", "it needs trl"),
        ("print('so far'); assert False, 'wrong'", "failed", "AssertionError: wrong"),
        ("import sys; print('x; this run uses the slower reference instead', file=sys.stderr)", "failed", "x; this"),
    ],
)
def test_a_case_s_outcome(gpu_check, program, status, summary):
    outcome = gpu_check.bounded.run("part", "case", ["-c", program], time.monotonic() + 60, {})
    assert (outcome.status, outcome.summary.startswith(summary)) == (status, True)


def test_a_case_is_ended_at_the_limit_with_its_children(gpu_check):
    program = "import subprocess; child = subprocess.Popen(['sleep', '99']); print(child.pid, flush=True); child.wait()"
    outcome = gpu_check.bounded.run("part", "case", ["-c", program], time.monotonic() + 1.5, {})
    assert (outcome.status, outcome.failed, outcome.seconds < 10) == ("timed out", True, True)
    wait_until(lambda: not alive(p for p in psutil.process_iter() if p.pid == int(outcome.log)), 5)


def test_a_failure_does_not_stop_the_rest_but_makes_the_exit_code_1(gpu_check, monkeypatch, tmp_path, capsys, caplog):
    caplog.set_level("NOTSET", "drivetrain")  # this puts the level back afterwards
    monkeypatch.setattr(gpu_check, "write_inputs", lambda *arguments: None)
    monkeypatch.setattr(gpu_check, "pytest_arguments", lambda name, *rest: ["-c", f"assert '{name}' != 'kernels'"])
    monkeypatch.setattr(sys, "argv", ["gpu_check", "--rehearse", "tests", "--output", str(tmp_path / "out.json")])
    assert gpu_check.main() == 1
    report = json.loads((tmp_path / "out.json").read_text())
    statuses = {case["name"]: case["status"] for case in report["cases"]}
    assert statuses == dict.fromkeys(["model", "engine", "generation", "others"], "passed") | {"kernels": "failed"}
    assert (report["format_version"], capsys.readouterr().out.count("passed")) == (1, 4)
