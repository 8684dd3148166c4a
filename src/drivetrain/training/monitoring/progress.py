"""A progress bar on a terminal, and plain lines anywhere else."""

import html
import logging
import time
from collections import deque
from collections.abc import Callable
from contextvars import ContextVar
from datetime import timedelta
from typing import Any, Self

from rich import progress

from drivetrain.console import console, log

_QUIET_SECONDS = 10  # between plain lines
_REDRAW_SECONDS = 0.2
_SHOWN = {"loss": "loss {:.4f}", "reward_margin": "margin {:.3f}", "reward_accuracy": "accuracy {:.2f}"}
_SHOWN |= {"distill": "KL {:.4f}", "perplexity": "perplexity {:,.2f}", "bits_per_byte": "bits per byte {:.4f}"}
_SHOWN_ONLINE = {
    "reward": "reward {:.3f}", "loss": "loss {:.4f}", "kl": "KL {:.4f}", "reply_length": "length {:.0f}",
    "cut_off": "cut off {:.0%}", "entropy": "entropy {:.2f}", "tool_calls": "calls {:.1f}",
}  # fmt: skip
_SHOWN_SELFPLAY = {
    "off_target": "off-target {:.1f}%",
    "round_trip": "round trip {:.1f}",
    "agreement": "agreement {:.1f}",
}


def summary(values: dict[str, Any]) -> str:
    """A line's main numbers, as text."""
    if "translations" in values and "weights" in values:
        scores = [form.format(values[name]) for name, form in _SHOWN_SELFPLAY.items() if name in values]
        if "chrf" in values:
            groups = ", ".join(f"{name} {each['chrf']:.1f}" for name, each in values["groups"].items())
            scores.insert(0, f"chrF {values['chrf']:.1f} ({groups})")
        return "  ".join([*scores, f"round {values['round']}, weights {values['weights']}"])
    shown = _SHOWN_ONLINE if "reply_length" in values else _SHOWN
    return "  ".join(form.format(values[name]) for name, form in shown.items() if values.get(name) is not None)


def duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


class Progress:
    """Shows how far some work is: as a bar in a terminal or a notebook, and otherwise as a line now and then."""

    def __init__(self, unit: str, done: int, total: int, quiet: bool = False) -> None:
        """A quiet display leaves no bar behind, and prints no plain line for short work."""
        self.unit, self.total, self.quiet = unit, total, quiet
        self._recent = deque([(time.perf_counter(), done, 0)], maxlen=50)  # times, with the units and tokens by then
        self._tokens, self._printed = 0, time.perf_counter() if quiet else -float("inf")
        self._bar = progress.Progress(
            progress.BarColumn(24),
            progress.TextColumn("{task.description}", markup=False),
            console=console,
            disable=console.is_jupyter or not (console.is_terminal and log.isEnabledFor(logging.INFO)),
            transient=quiet,
            redirect_stdout=False,
        )
        self._task = self._bar.add_task(f"{unit} {done}/{total}", total=total, completed=done)
        self._cell = _NotebookBar(total) if console.is_jupyter and log.isEnabledFor(logging.INFO) else None

    def __enter__(self) -> Self:
        if not self._bar.disable:
            self._bar.start()
        return self

    def __exit__(self, *error: object) -> None:
        if not self._bar.disable:
            self._bar.stop()
        if self._cell and self.quiet:
            self._cell.clear()

    def update(self, done: int, tokens: int, note: str = "") -> None:
        """`tokens` counts those since the last update."""
        now = time.perf_counter()
        self._tokens += tokens
        then, done_then, tokens_then = self._recent[0]
        self._recent.append((now, done, self._tokens))
        left = duration((self.total - done) * (now - then) / max(done - done_then, 1))
        rate = (self._tokens - tokens_then) / (now - then)
        speed = f"{rate:,.0f} tokens/s" if self._tokens else ""
        parts = (f"{self.unit} {done}/{self.total}", note, speed, f"{left} left")
        text = "  ".join(part for part in parts if part)
        if self._cell:
            self._cell.update(done, text)
        elif not self._bar.disable:
            self._bar.update(self._task, completed=done, description=text)
        elif now - self._printed >= _QUIET_SECONDS or (done == self.total and not self.quiet):
            log.info(text)
            self._printed = now


class _NotebookBar:
    """A bar in a notebook's output, which is updated in place. Unlike rich's own, it needs no ipywidgets."""

    def __init__(self, total: int) -> None:
        from IPython.display import DisplayHandle

        self.total, self._handle, self._drawn = total, DisplayHandle(), 0.0
        self._handle.display({"text/plain": ""}, raw=True)

    def update(self, done: int, text: str) -> None:
        if time.monotonic() > self._drawn + _REDRAW_SECONDS or done == self.total:
            bar = f'<progress value="{done}" max="{self.total}"></progress> <code>{html.escape(text)}</code>'
            self._handle.update({"text/plain": text, "text/html": bar}, raw=True)
            self._drawn = time.monotonic()

    def clear(self) -> None:
        self._handle.update({"text/plain": ""}, raw=True)


display: ContextVar[Callable[..., Any]] = ContextVar("display", default=Progress)
"""What shows a run's progress. A launched rank replaces it, so that the launcher's terminal gets the bar."""
