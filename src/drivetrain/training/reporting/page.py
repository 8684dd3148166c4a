"""Puts the page together, and replaces `report.html` with it."""

import importlib.util
import secrets
import time
from collections.abc import Iterable
from contextlib import suppress
from datetime import datetime
from functools import cache
from pathlib import Path

import jinja2

from drivetrain.errors import RunError, first_line
from drivetrain.training.reporting import charts, overview, samples, text

_HERE = Path(__file__).parent
_ABANDONED_SECONDS = 60

# Every value is escaped, and every text is also made printable and cut to size.
_TEMPLATES = jinja2.Environment(
    loader=jinja2.DictLoader({path.name: path.read_text("utf-8") for path in _HERE.glob("*.html")}),
    autoescape=True,
    finalize=lambda value: text.shortened(value) if type(value) is str else value,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    optimized=False,
)
_TEMPLATES.filters |= {"number": text.number, "duration": text.duration, "metric": text.title}
_TEMPLATES.globals |= {"charts": charts, "samples": samples, "style": (_HERE / "page.css").read_text("utf-8")}
_TEMPLATES.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
for _name in ("shared.html", "page.html"):  # on import, so that ranks forked from one process compile them once
    _TEMPLATES.get_template(_name)


def write_report(folder: Path, output: Path | None = None) -> Path:
    """Writes a run's page, by default as its `report.html`. Any thread or process may call this at any time."""
    with overview.read_run(folder) as run:
        notes: list[str] = []
        prompts, translations = samples.samples(folder / "samples.jsonl", notes)
        searched, trees = samples.trees(folder, notes)
        shown = {"prompts": prompts, "translations": translations, "searched": searched, "trees": trees}
        has_cold_start = not output and (folder / overview.COLD_START / "report.html").exists()
        path = output or folder / "report.html"
        return write_page(path, "page.html", notes + run.notes, run=run, has_cold_start=has_cold_start, **shown)


def write_reports(folder: Path) -> Path:
    """Writes a run's page, and first that of any cold start, so that the run's can link to it."""
    overview.read_settings(folder)
    if (folder / overview.COLD_START / "config.json").exists():
        write_report(folder / overview.COLD_START)
    return write_report(folder)


def write_page(path: Path, template: str, notes: list[str], **values: object) -> Path:
    """Renders a template, adds the scripts that draw its plots, and replaces the file with the result."""
    nonce, written = secrets.token_hex(16), datetime.now().astimezone()
    body = _TEMPLATES.get_template(template).render(values, notes=dict.fromkeys(notes), nonce=nonce, written=written)
    scripts = [part for code in _scripts() for part in (f'<script nonce="{nonce}">'.encode(), code, b"</script>\n")]
    _replace(path, [body.encode(), *scripts, b"</body>\n</html>\n"])
    return path


@cache
def _scripts() -> tuple[bytes, bytes]:
    """Plotly's code and ours.

    Plotly's bundle is read without importing its package, which takes longer than the whole report.
    """
    if not ((plotly := importlib.util.find_spec("plotly")) and plotly.origin):
        raise RunError("the report needs a package that is not installed: pip install plotly")
    bundle = Path(plotly.origin).parent / "package_data" / "plotly.min.js"
    return bundle.read_bytes(), (_HERE / "page.js").read_bytes()


def _replace(path: Path, parts: Iterable[bytes]) -> None:
    """Replaces a file atomically. Each writer has its own hidden file, and clears away those that a kill left."""
    for other in path.parent.glob(f".{path.name}.*.partial"):
        with suppress(OSError):
            if other.stat().st_mtime < time.time() - _ABANDONED_SECONDS:
                other.unlink()
    partial = path.with_name(f".{path.name}.{secrets.token_hex(8)}.partial")
    try:
        with partial.open("xb") as file:
            file.writelines(parts)
        partial.replace(path)
    except OSError as error:
        raise RunError(f"cannot write {path}: {error.strerror or first_line(error)}") from error
    finally:
        with suppress(OSError):
            partial.unlink()
