"""`report.html`: its data against the logs, bad input, and the page in a real browser."""

import json
import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import drivetrain
from drivetrain.checkpoints.run_record import FORMAT_VERSION
from drivetrain.training.monitoring.metrics import StepLog
from drivetrain.training.reporting import history, overview
from drivetrain.training.reporting.page import write_report
from tests.support import tiny
from tests.support.pages import SAVED, Page, append, points, steps
from tests.support.paths import ROOT

PHRASES = ROOT / "examples" / "phrases"
MARKUP = "</script><script>window.hit=1</script><img src=x.png onerror='window.hit=1'><!-- {{ 7 * 7 }} &amp; "
HOSTILE, SPELLED = MARKUP + "\x1b[2J\x00\u202e\ud800", MARKUP + r"\x1b[2J\x00\u202e\ud800"
NAME = "<a href='x'>a</a><br>%{y}$x$&lt;"


@pytest.fixture
def folder(tmp_path):
    """A run that has logged nothing yet."""
    (folder := tmp_path / "run").mkdir()
    shutil.copy(SAVED / "config.json", folder)
    return folder


def test_a_finished_run_s_plots_are_its_log(config, cli):
    folder = drivetrain.sft(config, {"data.split": "8,3", "train.steps": 4, "run.eval_every": 2}).folder
    assert cli("report", folder) == (0, f"{folder / 'report.html'}\n", "")
    page, lines = Page(folder), tiny.metrics(folder)
    trained, evaluated = ([line for line in lines if key in line] for key in ("loss", "eval"))
    assert page.plots() == {
        "Loss": {
            "train": points(trained, lambda m: m["loss"]),
            "valid": points(evaluated, lambda m: m["eval"]["loss"]),
        },
        "Gradient norm": {"train": points(trained, lambda m: m["grad_norm"])},
        "Learning rate": {"train": points(trained, lambda m: m["lr"])},
        "Tokens per second": {"train": points(trained, lambda m: m["tokens"] / m["seconds"])},
    }
    first, *_, last = (line["eval"]["loss"] for line in evaluated)
    assert page.rows("evaluations")[1] == ["valid", "4", f"{last:.4g}", f"{last - first:+.4g}"]
    assert (page.status, page.tiles["Step"], page.notes) == ("finished", ["4", "of 4"], [])
    assert ["optim.lr", "0.01"] in page.rows("settings")


def test_online_shows_rewards_replies_and_tied_rounds(online_config):
    settings = {
        "reward.function": "tests.support.scorers:tied_in_even_steps",
        "train.steps": 3,
        "online.saved_prompts": 1,
    }
    folder = drivetrain.online(online_config, settings).folder
    (folder / "timings.jsonl").unlink(missing_ok=True)
    page, lines, samples = Page(folder), tiny.metrics(folder), tiny.metrics(folder, "samples.jsonl")
    assert page.plots()["Reward"]["train"] == points(lines, lambda m: m["reward"])
    assert [step for step, _ in page.plots()["Loss"]["train"]] == [1, 3]
    assert page.tiles["Step"] == ["3", "of 3, 1 without an update"]
    rewards = [sorted((reply["reward"] for reply in samples[at]["completions"]), reverse=True) for at in (-1, 0)]
    assert [row[0] for row in page.rows("samples") if row[0] != "Reward"] == [f"{r:.4g}" for e in rewards for r in e]
    share = sum(line["generate_seconds"] for line in lines) / sum(line["seconds"] for line in lines)
    assert {row[0]: row[2] for row in page.rows("time")}["generate"] == f"{share:.1%}"


def test_self_play_shows_directions_trees_and_its_cold_start(tmp_path):
    data = {"data.train": PHRASES / "monolingual", "data.valid": PHRASES / "valid", "cold.data": PHRASES / "parallel"}
    small = {"data.max_rows": 2, "cold.steps": 2, "cold.optim.warmup_steps": 0, "sampling.max_new_tokens": 3}
    small |= {"selfplay": {"rounds": 1, "sentences": 2, "passes": 1}, "run.dir": tmp_path}
    small |= {"search": {"expansions": 1, "scorer": "chrf"}}
    drivetrain.selfplay(PHRASES / "selfplay.toml", data, small, {"model.source": PHRASES / "shape"})
    page, evaluated = Page(tmp_path), [line for line in tiny.metrics(tmp_path) if "eval" in line]
    latest = evaluated[-1]["eval"]["directions"]
    expected = [(name.replace("-", " → "), f"{scores['chrf']:.4g}") for name, scores in latest.items()]
    assert [(row[0], row[2]) for row in page.rows("directions")[1:]] == expected
    assert len(page.rows("translations")) == 2 * len(latest) == 12
    utilities = [f"{node['utility']:.3f}" for tree in drivetrain.trees(tmp_path) for node in tree["nodes"]]
    assert sorted(row[3] for row in page.rows("trees") if len(row) == 5 and row[3] != "Utility") == sorted(utilities)
    assert (tmp_path / page.root.xpath("//a/@href")[0]).is_file()
    cold = Page(tmp_path / "cold-start")
    assert (cold.status, len(cold.plots()["Loss"]["train"])) == ("finished", 2)


def test_the_command_reads_the_first_format_and_imports_nothing_heavy(tmp_path):
    folder = shutil.copytree(SAVED, tmp_path / "run")
    words = [sys.executable, "-X", "importtime", "-m", "drivetrain", "report", folder]
    process = subprocess.run(words, capture_output=True, text=True, check=True)
    assert not re.search(r"\| +(torch|transformers|numpy|plotly)$", process.stderr, re.MULTILINE)
    page = Page(folder)
    assert (page.status, page.tiles["Step"], overview.FORMAT_VERSION) == ("not finished", ["2", "of 5"], FORMAT_VERSION)
    assert page.plots("others")["reward_accuracy"] == {"train": [(1, 0), (2, 0.5)]}


def test_time_per_phase_and_what_was_lost(folder):
    first = {"step": 1, "seconds": {"start-up": 5, "the update": 5}, "waiting": 1}
    second = {"step": 2, "seconds": {"the update": 15, "saving": 10, "restarts": 3, "replays": 2}, "waiting": 1}
    append(folder / "timings.jsonl", [first, second])
    page = Page(folder)
    assert [row[:3] for row in page.rows("time")[:2]] == [["the update", "20 s", "50.0%"], ["saving", "10 s", "25.0%"]]
    assert [page.tiles[f"Lost to {cause}"][0] for cause in ("waiting", "saving", "restarts")] == [
        "5.0%",
        "25.0%",
        "12.5%",
    ]
    assert page.plots("time")["Share of the time, %"]["start-up"] == [(1, 50), (2, 0)]


def test_incidents_are_listed_and_marked_even_before_there_is_a_config(tmp_path):
    append(tmp_path / "incidents.jsonl", [{"time": "2026-12-27T06:14:53", "step": 0, "kind": "new", "message": "a\nb"}])
    page = Page(tmp_path)
    assert (page.status, page.rows("incidents")) == ("not started", [["set-up", "new", "a\nb", "2026-12-27 06:14:53"]])

    append(tmp_path / "metrics.jsonl", steps([1]) + steps([2], loss=None, grad_norm=None, skipped=True))
    append(tmp_path / "incidents.jsonl", [{"step": step, "kind": "spike", "message": ""} for step in range(1, 151)])
    page = Page(tmp_path)
    assert page.plots()["Loss"] == {"train": [(1, 9)], "incidents": [(step, 1) for step in range(51, 151)]}
    assert (page.tiles["Incidents"], page.tiles["Step"]) == (["151", "150 spike, 1 new"], ["2", "1 skipped"])
    assert "The latest 100 are listed" in page.text("incidents")


def test_a_long_run_is_thinned_and_keeps_its_spikes(folder):
    lines = steps(range(1, 12801), loss=2.0)
    lines[4320]["loss"], lines[9998]["loss"] = 66.0, 0.5
    append(folder / "metrics.jsonl", lines)
    mean, extremes = (Page(folder).plots()["Loss"][name] for name in ("train", "train, extremes"))
    assert (len(mean), mean[0], max(value for _, value in mean)) == (400, (16, 2), 2 + 64 / 32)
    assert [point for point in extremes if point[1] != 2] == [(4321, 66), (9999, 0.5)] and len(extremes) <= 800


def test_many_names_and_long_texts_are_capped(folder):
    append(folder / "metrics.jsonl", [line | {f"m{line['step']}": 1} for line in steps(range(1, 300))])
    for step in (0, 299):
        scores = {"directions": {f"d{number}": {"chrf": step} for number in range(300)}}
        append(folder / "metrics.jsonl", [{"step": step, "eval": scores}])
    replies = [{"text": f"start{'x' * 10**5}end", "reward": number, "stopped": True} for number in range(20)]
    append(folder / "samples.jsonl", [{"step": 1, "row": "r", "prompt": "p", "completions": replies}] * 3)
    page = Page(folder)
    assert page.notes == ["Only the first 64 metrics of metrics.jsonl are plotted."]
    assert page.plots("directions")["chrF"] == {f"d{number}": [(0, 0), (299, 299)] for number in range(36)}
    assert "only the first rows. The rows after the first 200" in page.text("directions")
    assert [row[0] for row in page.rows("samples")[1:9]] == ["19", "18", "17", "16", "3", "2", "1", "0"]
    assert re.fullmatch(r"startx{995} \[… 98,008 characters …\] x{997}end", page.rows("samples")[1][1])


def test_a_later_report_reads_only_new_lines_unless_the_log_was_rewound(folder, monkeypatch):
    read, add, log = [], history.MetricsSummary.add, folder / "metrics.jsonl"
    monkeypatch.setattr(
        history.MetricsSummary, "add", lambda self, step, line: (read.append(step), add(self, step, line))
    )
    whole = "".join(json.dumps(line) + "\n" for line in steps([1, 2, 3]))
    log.write_text(whole[:-9])
    assert ((page := Page(folder)).tiles["Step"][0], page.notes) == ("2", [])
    with log.open("a") as file:
        file.write(whole[-9:])
    assert (Page(folder).plots()["Loss"]["train"], read) == ([(1, 9), (2, 4.5), (3, 3)], [1, 2, 3])
    StepLog(log).rewind(1)
    append(log, steps([2, 3, 4], loss=7.5))
    assert Page(folder).plots()["Loss"]["train"] == [(1, 9), (2, 7.5), (3, 7.5), (4, 7.5)]


def test_damaged_lines_are_left_out_with_a_note(folder):
    damaged = b'{"step": 2, "lo\n\xff\x00\n[]\n{"step": "x"}\n' + b"[" * 10**5 + b"\n"
    append(folder / "metrics.jsonl", steps([1]))
    for name in ("metrics.jsonl", "incidents.jsonl", "samples.jsonl", "trees/round-0001.jsonl"):
        append(folder / name, [])
        with (folder / name).open("ab") as file:
            file.write(damaged)
    append(folder / "metrics.jsonl", [{"step": 2, "eval": 3}, *steps([3]), *steps([4], loss=float("nan"), lr=10**400)])
    (folder / "timings.jsonl").mkdir()
    page = Page(folder)
    assert page.plots()["Loss"]["train"] == [(1, 9), (3, 3)]
    assert page.notes == [
        "samples.jsonl: damaged lines are left out.",
        "round-0001.jsonl: damaged lines are left out.",
        "metrics.jsonl: damaged lines are left out (6, first at line 2).",
        "timings.jsonl cannot be read: Is a directory.",
        "incidents.jsonl: damaged lines are left out (5, first at line 1).",
    ]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("missing\x1b[2J", None, r"missing\x1b[2J is no run folder: it does not exist"),
        ("~no-such-user", None, "it does not exist"),
        (".", None, "it has no config.json"),
        ("config.json", "{}", "it is a file"),
        (".", '{"model_type": "llama"}', "not written by Drivetrain"),
        (".", "[1]", "not written by Drivetrain"),
        (".", '{"format_ver', "not valid JSON"),
        (".", '{"format_version": 99}', "upgrade Drivetrain"),
    ],
)
def test_what_is_no_run_folder_gets_one_message_and_no_page(cli, tmp_path, monkeypatch, name, content, message):
    monkeypatch.chdir(tmp_path)
    if content:
        (tmp_path / "config.json").write_text(content)
    code, _, messages = cli("report", name)
    assert (code, len(messages.splitlines()), message in messages) == (2, 1, True)
    assert not (tmp_path / "report.html").exists()


def test_writers_do_not_clash_and_leave_nothing_behind(folder, cli):
    append(folder / "metrics.jsonl", steps(range(1, 51)))
    (killed := folder / ".report.html.0123.partial").touch()
    os.utime(killed, (0, 0))
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(lambda _: write_report(folder).read_bytes().endswith(b"</html>\n"), range(8)))
    assert Page(folder).plots()["Loss"]["train"] == points(steps(range(1, 51)), lambda m: m["loss"])
    (folder / "report.html").unlink()
    (folder / "report.html").mkdir()
    assert cli("report", folder) == (1, "", f"error: cannot write {folder / 'report.html'}: Is a directory\n")
    assert sorted(path.name for path in folder.iterdir()) == ["config.json", "metrics.jsonl", "report.html"]


@pytest.fixture
def hostile(folder):
    """A run with every kind of section, and markup wherever a user's text can be."""
    folder = folder.rename(folder.with_name("<i>run&amp;"))
    tiny.edit_json(folder / "config.json", model={"source": MARKUP})
    append(folder / "metrics.jsonl", [*steps([1], **{HOSTILE: 1}), *steps(range(2, 500), **{HOSTILE: 2})])
    for step in (1, 499):
        scores = {"loss": 1, "directions": {NAME: {"chrf": step}, HOSTILE: {"chrf": 2}}}
        append(folder / "metrics.jsonl", [{"step": step, "split": "valid", "eval": scores}])
    append(folder / "timings.jsonl", [{"step": 1, "seconds": {HOSTILE: 1, NAME: 2}}])
    append(folder / "incidents.jsonl", [{"time": HOSTILE, "step": 250, "kind": NAME, "message": HOSTILE}])
    asked = {"row": HOSTILE, "prompt": [{"role": "user", "content": HOSTILE}]}
    replied = {"step": 1, "completions": [{"text": HOSTILE, "reward": None, "stopped": False}]}
    translated = {"step": 1, "direction": HOSTILE, "text": HOSTILE, "translation": HOSTILE}
    append(folder / "samples.jsonl", [asked | replied, translated])
    node = dict.fromkeys(("text", "how", "fault"), HOSTILE) | {"parent": None, "reward": 1, "utility": 1, "visits": 1}
    tree = dict.fromkeys(("source", "target", "text", "best"), HOSTILE) | {"nodes": [node, node | {"parent": 0}]}
    pair = {"chosen": HOSTILE, "rejected": HOSTILE, "win_rate": 1}
    append(folder / "trees/round-0001.jsonl", [tree | {"pairs": [pair]}])
    return folder


@pytest.fixture
def tab():
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("there is no chromium on PATH")
    from playwright.sync_api import sync_playwright

    quiet = ["background-networking", "component-update", "sync", "quic", "gpu"]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=[f"--disable-{each}" for each in quiet])
        yield browser.new_page(offline=True, viewport={"width": 400, "height": 800})
        browser.close()


@pytest.mark.browser
def test_a_browser_draws_the_plots_offline_and_shows_text_as_text(hostile, tab):
    requests, errors, address = [], [], drivetrain.report(hostile).as_uri()
    tab.on("request", lambda request: requests.append(request.url))
    tab.on("console", lambda message: errors.append(message.text))
    tab.on("pageerror", lambda error: errors.append(str(error)))
    tab.goto(address)
    tab.wait_for_selector("body.drawn")

    widths = "plots => plots.map(plot => plot.querySelector('.js-line, .bars .point')?.getBBox().width ?? 0)"
    assert [width > 100 for width in tab.eval_on_selector_all(".plot", widths)] == [True] * 7
    assert tab.evaluate("document.documentElement.scrollWidth") == 400

    assert tab.title() == "<i>run&amp; · Drivetrain" and MARKUP in tab.text_content(".facts")
    counts = {"incidents": 2, "directions": 1, "time": 1, "samples": 3, "translations": 3, "trees": 11, "others": 1}
    assert {name: tab.inner_text(f"#{name}").count(SPELLED) for name in counts} == counts
    tab.locator("#directions .point").nth(1).hover(force=True)
    assert tab.text_content("#directions .hovertext .name") == NAME
    tab.locator("#training .xy2 .point").hover(force=True)
    assert f"{NAME}: </script><script>window.hit" in tab.text_content("#training .hovertext")
    assert (tab.evaluate("window.hit"), tab.locator("img, i, svg a").count()) == (None, 0)
    assert (requests, errors) == ([address], [])

    # Were an escape ever missed, the page's policy would still refuse to run or load anything.
    injected = """() => new Promise(done => {
        const refused = new Set();
        document.addEventListener("securitypolicyviolation", event => {
            if (refused.add(event.effectiveDirective).size == 2) done([...refused].sort());
        });
        document.body.insertAdjacentHTML("beforeend", "<img src='x.png' onerror='window.hit=1'>");
        setTimeout(done, 5000);
    })"""
    assert (tab.evaluate(injected), tab.evaluate("window.hit")) == (["img-src", "script-src-attr"], None)


@pytest.mark.browser
def test_a_browser_draws_a_comparison_and_shows_text_as_text(hostile, tab, tmp_path):
    other = shutil.copytree(hostile, tmp_path / "<b>%{y}")
    tiny.edit_json(other / "config.json", recipe=HOSTILE, model={"source": HOSTILE, HOSTILE: 1})
    requests, errors, address = [], [], drivetrain.report(hostile, other, output=tmp_path / "both.html").as_uri()
    tab.on("request", lambda request: requests.append(request.url))
    tab.on("console", lambda message: errors.append(message.text))
    tab.on("pageerror", lambda error: errors.append(str(error)))
    tab.goto(address)
    tab.wait_for_selector("body.drawn")

    colours = "plots => plots.map(p => new Set([...p.querySelectorAll('.js-line')].map(l => l.style.stroke)).size)"
    assert tab.eval_on_selector_all(".plot", colours) == [2] * 8
    assert tab.evaluate("document.documentElement.scrollWidth") == 400
    names = [hostile.name, other.name]
    assert tab.locator(".legendtext").all_text_contents() == tab.locator("#legend bdi").all_text_contents() == names
    assert tab.title() == f"{hostile.name}, {other.name} · Drivetrain"
    assert all(SPELLED in tab.inner_text(f"#{name}") for name in ("results", "differences", "directions", "others"))
    assert (tab.evaluate("window.hit"), tab.locator("img, i, b, svg a").count()) == (None, 0)
    assert (requests, errors) == ([address], [])
