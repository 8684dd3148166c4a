"""`incidents.jsonl`: what went wrong in a run. Unlike the other logs, it is never rewound."""

import json
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any

from drivetrain.console import log

INCIDENTS, DIAGNOSIS = "incidents.jsonl", "diagnosis.txt"


class Incidents:
    """The writer of a run's incident log. With no folder, as on all ranks but 0, it writes nothing."""

    def __init__(self, folder: Path | None) -> None:
        self.folder = folder

    def has(self, kind: str) -> bool:
        """Whether the run has had an incident of this kind."""
        return self.folder is not None and any(line.get("kind") == kind for line in read_log(self.folder / INCIDENTS))

    def warn(self, kind: str, step: int, message: str) -> None:
        log.warning(message)
        self.record(kind, step, message)

    def record(self, kind: str, step: int, message: str) -> None:
        """Appends an incident. The terminal has the message too, so a full disk is no reason to fail here."""
        if not self.folder:
            return
        now = datetime.now().astimezone().isoformat(timespec="seconds")
        with suppress(OSError):
            self.folder.mkdir(parents=True, exist_ok=True)
            with (self.folder / INCIDENTS).open("a") as file:
                file.write(json.dumps({"time": now, "step": step, "kind": kind, "message": message}) + "\n")
            if kind == "hang":
                (self.folder / DIAGNOSIS).write_text(f"{now}\n{message}\n", "utf-8", "backslashreplace")


def read_log(path: Path) -> list[dict[str, Any]]:
    """A log's lines. One that is damaged is left out."""
    lines = []
    for text in path.read_bytes().splitlines() if path.exists() else ():
        with suppress(ValueError):
            lines.append(json.loads(text))
    return lines
