"""Runs one of `gpu_check.py`'s processes until a deadline, and says how it went."""

import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil

ROOT = Path(__file__).resolve().parent.parent
SKIPPED = 77  # the exit code of a process that lacks something, and whose last line says what
_FALLBACKS = ("the slower reference instead", "without CUDA graphs")


@dataclass
class Outcome:
    part: str
    name: str
    status: str  # passed, failed, skipped or timed out
    summary: str = ""
    seconds: float = 0
    figures: dict = field(default_factory=dict)
    log: str = ""  # its end

    @property
    def failed(self) -> bool:
        return self.status not in ("passed", "skipped")


def run(part: str, name: str, arguments: list, deadline: float, environment: dict[str, str]) -> Outcome:
    """A run that fell back to a reference has failed too: it is right, but does not show that the fast path is."""
    began = time.monotonic()
    if began >= deadline:
        return Outcome(part, name, "timed out", "no time was left to start it")
    with tempfile.TemporaryFile("w+", errors="replace") as out, tempfile.TemporaryFile("w+", errors="replace") as err:
        command, pipes = (
            [sys.executable, *map(str, arguments)],
            {"stdin": subprocess.DEVNULL, "stdout": out, "stderr": err},
        )
        process = psutil.Popen(command, cwd=ROOT, env=os.environ | environment, **pipes)
        try:
            code = process.wait(deadline - began)
        except psutil.TimeoutExpired:
            code = None
        finally:
            _kill(process)
        out.seek(0)
        err.seek(0)
        said, messages = out.read(), err.read()
    outcome = Outcome(part, name, "passed", _last_line(said), time.monotonic() - began)
    outcome.log = f"{said[-6000:]}\n{messages[-6000:]}".strip().replace(str(Path.home()), "~")
    if code is None:
        outcome.status, outcome.summary = "timed out", _last_line(messages)
    elif code == SKIPPED:
        outcome.status = "skipped"
    elif code:
        raised = _last_line(messages) if "Traceback" in messages else ""
        outcome.status, outcome.summary = "failed", raised or outcome.summary or f"exit code {code}"
    elif fallback := next((line for line in messages.splitlines() if any(each in line for each in _FALLBACKS)), None):
        outcome.status, outcome.summary = "failed", fallback
    return outcome


def _kill(process: psutil.Popen) -> None:
    with suppress(psutil.NoSuchProcess):
        for each in [process, *process.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                each.kill()
    process.wait()


def _last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2].strip("= ")
