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
from drivetrain.training.reporting.history import Incidents, Metrics, Timings
from drivetrain.training.reporting.logs import following

_HERE = Path(__file__).parent
_ABANDONED_SECONDS = 60


def write_report(folder: Path) -> Path:
    """Any thread or process may call this at any time, also while the run goes on."""
    settings, nonce = overview.read_settings(folder), secrets.token_hex(16)
    body = _body(folder.resolve(), settings, nonce).encode()
    scripts = [part for code in _scripts() for part in (f'<script nonce="{nonce}">'.encode(), code, b"</script>\n")]
    _replace(path := folder / "report.html", [body, *scripts, b"</body>\n</html>\n"])
    return path


def write_reports(folder: Path) -> Path:
    """The cold start's comes first, so that the run's can link to it."""
    overview.read_settings(folder)
    if (folder / overview.COLD_START / "config.json").exists():
        write_report(folder / overview.COLD_START)
    return write_report(folder)


def _body(folder: Path, settings: dict[str, object], nonce: str) -> str:
    notes: list[str] = []
    prompts, translations = samples.samples(folder / "samples.jsonl", notes)
    searched, trees = samples.trees(folder, notes)
    with (
        following(folder / "metrics.jsonl", Metrics, notes) as metrics,
        following(folder / "timings.jsonl", Timings, notes) as timings,
        following(folder / "incidents.jsonl", Incidents, notes) as incidents,
    ):
        times = timings if timings.phases.first else metrics.times
        return _TEMPLATE.render(
            folder=folder,
            settings=settings,
            metrics=metrics,
            timings=timings,
            times=times,
            incidents=incidents,
            prompts=prompts,
            translations=translations,
            searched=searched,
            trees=trees,
            notes=dict.fromkeys([*notes, *overview.omissions(metrics, times)]),
            has_cold_start=(folder / overview.COLD_START / "report.html").exists(),
            written=datetime.now().astimezone(),
            nonce=nonce,
        )


def _template() -> jinja2.Template:
    """Every value is escaped, and every text is also made printable and cut to size."""
    environment = jinja2.Environment(
        autoescape=True,
        finalize=lambda value: text.shortened(value) if type(value) is str else value,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        optimized=False,
    )
    environment.filters |= {"number": text.number, "duration": text.duration, "metric": text.title}
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    helpers = {"charts": charts, "overview": overview, "samples": samples, "style": _read("page.css")}
    return environment.from_string(_read("page.html"), helpers)


@cache
def _scripts() -> tuple[bytes, bytes]:
    """Plotly's bundle is read without importing its package, which takes longer than the whole report."""
    if not ((plotly := importlib.util.find_spec("plotly")) and plotly.origin):
        raise RunError("the report needs a package that is not installed: pip install plotly")
    return (Path(plotly.origin).parent / "package_data" / "plotly.min.js").read_bytes(), _read("page.js").encode()


def _read(name: str) -> str:
    return (_HERE / name).read_text("utf-8")


def _replace(path: Path, parts: Iterable[bytes]) -> None:
    """Each writer has its own hidden file, and clears away those that a kill left."""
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


_TEMPLATE = _template()  # on import, so that ranks forked from one process compile it once between them
