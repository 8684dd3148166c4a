"""`report` of several runs: the page's data against their logs, and where the page goes."""

import json
import re
import shutil
import subprocess
import sys

import pytest

import drivetrain
from tests.support import tiny
from tests.support.pages import SAVED, Page, append, points, steps


@pytest.fixture
def run_of(tmp_path, monkeypatch):
    """Makes a run folder, below the current one, from its metrics and changes to a saved config."""
    monkeypatch.chdir(tmp_path)

    def make(name, lines=(), **settings):
        (folder := tmp_path / name).mkdir(parents=True)
        shutil.copy(SAVED / "config.json", folder)
        tiny.edit_json(folder / "config.json", **settings)
        append(folder / "metrics.jsonl", lines)
        return folder

    return make


def evaluations(metric, values):
    return [{"step": step, "split": "valid", "eval": {metric: value}} for step, value in enumerate(values)]


def test_the_curves_and_results_are_those_of_the_logs(config, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shared = config | {"data.split": "8,3", "train.steps": 4, "run.eval_every": 2}
    fast = drivetrain.sft(shared, {"run.dir": "fast"}).folder
    slow = drivetrain.sft(shared, {"run.dir": "slow", "optim.lr": 1e-3, "run.stop_at": 3}).folder
    before = [(folder / "report.html").read_bytes() for folder in (fast, slow)]
    assert cli("report", fast, slow) == (0, "comparison.html\n", "")
    assert [(folder / "report.html").read_bytes() for folder in (fast, slow)] == before

    page = Page(fast, slow)
    for folder, row, status, count in zip(
        (fast, slow), page.rows("results")[1:], ("finished", "not finished"), ("4", "3 of 4"), strict=True
    ):
        trained, evaluated = ([line for line in tiny.metrics(folder) if key in line] for key in ("loss", "eval"))
        assert page.plots()["Loss"][folder.name] == points(trained, lambda m: m["loss"])
        assert page.plots()["Learning rate"][folder.name] == points(trained, lambda m: m["lr"])
        assert page.plots("evaluations")["Loss, valid"][folder.name] == points(evaluated, lambda m: m["eval"]["loss"])
        loss, step = min((line["eval"]["loss"], line["step"]) for line in evaluated)
        speed, time = (Page(folder).tiles[name][0] for name in ("Tokens per second", "Time"))
        final, best = f"{trained[-1]['loss']:.4g}", f"Loss {loss:.4g} at step {step}"
        assert row == [folder.name, "sft", status, count, final, best, speed, time]
    assert page.rows("differences")[1:] == [["optim.lr", "0.01", "0.001"], ["run.stop_at", "—", "3"]]


def test_runs_of_other_recipes_and_lengths_keep_their_colours(run_of, tmp_path):
    long = run_of("long", steps(range(1, 2001)) + evaluations("loss", [3, 1, 2]), total_steps=2000)
    own = run_of(
        "own", steps([1, 2], reward=0.5, mine=1) + evaluations("reward", [1, 3, 2]), recipe="mine", my={"a": 1}
    )
    append(tmp_path / "failed/incidents.jsonl", [{"step": 0, "kind": "crash"}])
    with (own / "metrics.jsonl").open("a") as file:
        file.write("damaged\n")
    page = Page(tmp_path / "failed", long, own)
    assert [row[:7] for row in page.rows("results")] == [
        ["Run", "Recipe", "", "Steps", "Final loss", "Final reward", "Best evaluation"],
        ["failed", "", "not started", "0", "", "", ""],
        ["long", "dpo", "not finished", "2,000", "0.0045", "", "Loss 1 at step 1"],
        ["own", "mine", "not finished", "2 of 5", "4.5", "0.5", "Reward 3 at step 1"],
    ]
    assert page.rows("differences")[1:] == [
        ["recipe", "—", '"dpo"', '"mine"'], ["total_steps", "—", "2000", "5"], ["my.a", "—", "—", "1"],
    ]  # fmt: skip
    assert page.notes == ["own: metrics.jsonl: damaged lines are left out (1, first at line 6)."]
    assert list(page.plots()["Loss"]) == ["long, extremes", "long", "own"] and list(page.plots()["Reward"]) == ["own"]
    legend = {key.getnext().text: key.get("style") for key in page.root.xpath("//*[@id='legend']//*[@class='key']")}
    for chart in map(json.loads, page.root.xpath("//figure/script/text()")):
        for trace in chart["traces"]:
            assert legend[trace["name"].removesuffix(", extremes")] == f"background: {trace['line']['color']}"


def test_a_metric_is_plotted_unless_it_is_the_same_throughout(run_of):
    page = Page(run_of("a", steps([1, 2], same=1, other=1)), run_of("b", steps([1], same=1, other=2)))
    assert page.plots("others") == {"other": {"a": [(1, 1), (2, 1)], "b": [(1, 2)]}}
    assert page.text("differences") == "Settings that differ None does."


def test_each_run_has_its_own_name_and_colour(run_of):
    names = ["a/x/run", "b/x/run", "y/run", "z/other", *(f"seed-{number}" for number in range(26))]
    folders = [run_of(name) for name in names]
    page = Page(*folders, "./y/run/")
    assert [row[0] for row in page.rows("results")[1:]] == [*names[:3], "other", *names[4:]]
    assert len(set(page.root.xpath("//*[@id='legend']//@style"))) == 30
    assert page.text("training") == "No step has been logged yet."


def test_the_output_of_one_run_is_its_own_page(run_of, cli, tmp_path):
    folder = run_of("a", steps([1]))
    assert Page("a", output="page.html").tiles["Step"] == ["1", "of 5"]
    assert (tmp_path / "page.html").exists() and not (folder / "report.html").exists()
    assert cli("report", "a", "--output", folder / "report.html") == (0, "a/report.html\n", "")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["a", "missing"], "missing is no run folder: it does not exist"),
        (["a", "b", "--output", "a/report.html"], "would overwrite that run's own report"),
        (["a", "b", "--output", "a/../c/report.html"], "would overwrite that run's own report"),
        (["a", "--output", "b/report.html"], "would overwrite that run's own report"),
        (["a", "b", "--output", "a/metrics.jsonl"], "ends in .html"),
        (["a", "b", "--output", "c"], "ends in .html"),
        (["a", "b", "--output", ""], "ends in .html"),
        (["a", "b", "--output", "missing/x.html"], "there is no folder missing"),
    ],
)
def test_bad_input_gets_one_message_and_no_page(run_of, cli, tmp_path, words, message):
    for name in "abc":
        run_of(name, steps([1]))
    code, _, messages = cli("report", *words)
    assert (code, len(messages.splitlines()), message in messages) == (2, 1, True)
    assert not list(tmp_path.rglob("*.html"))


def test_comparing_imports_nothing_heavy(run_of):
    words = [sys.executable, "-X", "importtime", "-m", "drivetrain", "report", run_of("a"), run_of("b")]
    process = subprocess.run(words, capture_output=True, text=True, check=True)
    assert not re.search(r"\| +(torch|transformers|numpy|plotly)$", process.stderr, re.MULTILINE)
