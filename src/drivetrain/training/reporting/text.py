"""How the page writes texts and numbers."""

import re
from datetime import timedelta

from drivetrain.console import printable

_TITLES = {
    "loss": "Loss", "grad_norm": "Gradient norm", "lr": "Learning rate", "tokens_per_second": "Tokens per second",
    "reward": "Reward", "seconds": "Seconds per step", "chrf": "chrF", "bleu": "BLEU", "off_target": "Off-target %",
    "perplexity": "Perplexity", "bits_per_byte": "Bits per byte", "round_trip": "Round trip", "agreement": "Agreement",
}  # fmt: skip


def shortened(text: str, most: int = 2000) -> str:
    """A printable text of about `most` characters. Both ends stay, as an answer or an error comes last."""
    if len(text) > most + 40:
        text = f"{text[: most // 2]} [… {len(text) - most:,} characters …] {text[-most // 2 :]}"
    return printable(text)


def label(text: str, most: int = 40) -> str:
    """A short text that is safe inside a plot. Plotly reads tags, entities, `%{templates}` and `$TeX$`."""
    text = text if len(text) <= most else f"{text[: most // 2]}…{text[-most // 2 :]}"
    return "".join(f"&#{ord(c)};" if c in "<>&%$" else c for c in printable(text).replace("\n", " "))


def title(metric: str) -> str:
    return _TITLES.get(metric, metric)


def direction(name: str) -> str:
    return re.sub(r"^(\w+)-(\w+)$", r"\1 → \2", name)


def number(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e15 else f"{value:.4g}"


def duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds))) if 60 <= seconds < 1e12 else f"{seconds:.3g} s"
