"""`evaluate` on a task, and the score that `sft`, `dpo` and `kto` track."""

import itertools
import json
from pathlib import Path

import numpy as np
import pytest

import drivetrain
from drivetrain import InputError
from drivetrain.commands.evaluate_task import bootstrap, pass_at
from tests.support import agents, tiny
from tests.support.pages import Page

ROWS = [row | {"parity": index % 2} for index, row in enumerate(tiny.chat_rows(9))]
SHORT = {"sampling.max_new_tokens": 6, "precision": "fp32"}


def matches(completion_ids, parity, **columns):
    return [float(ids[0] % 2 == wanted) for ids, wanted in zip(completion_ids, parity, strict=True)]


def test_the_scores_follow_from_the_replies_that_generate_gives(talker, model_of):
    other = model_of("qwen2")
    result = drivetrain.evaluate(talker, ROWS, reward=matches, against=other, settings=SHORT | {"sampling.samples": 3})
    passes = []
    for model, found in ((talker, result), (other, result.against)):
        groups = drivetrain.generate(model, ROWS, samples=3, max_new_tokens=6, precision="fp32")
        assert [[c["tokens"] for c in row["completions"]] for row in found.rows] == [
            [c.tokens for c in g] for g in groups
        ]
        passes.append(
            np.array([[c.tokens[0] % 2 == r["parity"] for c in g] for r, g in zip(ROWS, groups, strict=True)])
        )
        any_of_two = np.mean([passes[-1][:, pair].any(1) for pair in itertools.combinations(range(3), 2)])
        expected = {"reward": passes[-1].mean(), "pass@1": passes[-1].mean(), "pass@2": any_of_two}
        assert {k: v.mean for k, v in found.scores.items()} == pytest.approx(
            expected | {"pass@3": passes[-1].any(1).mean()}
        )
    lead = result.leads["reward"]
    assert lead.low < lead.mean == pytest.approx(passes[0].mean() - passes[1].mean()) and lead.mean < lead.high
    same = drivetrain.evaluate(talker, ROWS, reward=matches, against=talker, settings=SHORT)
    assert (
        same.leads["reward"] == drivetrain.Estimate(0, 0, 0) and same.scores["reward"].low < same.scores["reward"].high
    )


def test_the_interval_is_as_wide_as_theory_says_and_pass_at_k_has_no_bias():
    values = np.random.default_rng(0).normal(size=400)
    found = bootstrap(np.append(values, np.nan), 0)
    assert found.high - found.low == pytest.approx(2 * 1.96 * values.std() / 20, rel=0.08)
    outcomes = [(np.prod([0.3 if x else 0.7 for x in each]), sum(each)) for each in itertools.product((0, 1), repeat=5)]
    assert sum(chance * pass_at(2, 5, passed) for chance, passed in outcomes) == pytest.approx(1 - 0.7**2)


def test_the_command_saves_each_reply_beside_its_row_and_overwrites_nothing(cli, talker, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = tiny.write_jsonl(tmp_path / "rows.jsonl", [row | {"answer": 1, "x": float("nan")} for row in ROWS])
    words = (
        "evaluate",
        talker,
        {"data": rows, "reward": "exact_answer", "max-rows": 4},
        "--reward",
        "no_stop_penalty",
        SHORT,
    )
    code, out, _ = cli(*words, {"against": talker})
    assert code == 0 and "4 rows, 1 sample each" in out and "reward/no_stop_penalty" in out and "+0.000" in out
    summary = json.loads(cli(*words, "--json")[1])
    first, second = (tiny.metrics(Path("runs/evaluate"), f"rows-{number}.jsonl") for number in (1, 2))
    assert [line["row"]["prompt"] for line in second] == [row["prompt"] for row in ROWS[:4]]
    assert summary["scores"]["reward"]["mean"] == np.mean([line["completions"][0]["reward"] for line in second])
    assert all(line["against"] == line["completions"] for line in first) and summary["rows"] == 4
    assert cli(*words, {"output": rows})[0] == cli(*words, "--search")[0] == cli(*words, {"data.split": "1,1"})[0] == 2


def test_an_output_is_replaced_when_the_data_is_no_file(cli, talker, tmp_path):
    (output := tmp_path / "replies.jsonl").write_text("earlier")
    flags = {"data": "mock", "data.max_length": 64, "reward": "no_stop_penalty", "max-rows": 2, "output": output}
    assert cli("evaluate", talker, flags, SHORT)[0] == 0
    assert len(tiny.metrics(tmp_path, output.name)) == 2


def test_mock_data_needs_a_length(talker, monkeypatch):
    monkeypatch.delattr("drivetrain.data.dataset.mock_rows")  # without the check, its rows would fill the memory
    with pytest.raises(InputError, match=r"mock rows fill data\.max_length"):
        drivetrain.evaluate(talker, "mock", reward="no_stop_penalty")


def test_a_layout_and_tools_give_the_same_result(agent):
    settings = {"online.environment": "tests.support.agents:Counter", "precision": "fp32"}
    settings |= {"sampling": {"samples": 2, "max_new_tokens": 70}}
    alone = drivetrain.evaluate(agent, agents.prompts(5), settings=settings)
    split = drivetrain.evaluate(agent, agents.prompts(5), settings=settings | {"parallel.ep": 2})
    assert (split.rows, split.scores) == (alone.rows, alone.scores) and alone.scores["reward"].mean > 0.5


@pytest.mark.parametrize("recipe", ["sft", "dpo", "kto"])
def test_a_run_tracks_the_score_that_evaluate_gives_and_trains_as_without_it(config, talker, tmp_path, recipe):
    rows = ROWS if recipe == "sft" else [row | {"parity": n % 2} for n, row in enumerate(tiny.pair_rows(9))]
    settings = {"model.source": talker, "data": {"train": rows, "split": "6,3"}}
    plain = drivetrain.train(recipe, config, settings, {"run.dir": tmp_path / "plain"})
    tracked = {"reward.function": matches, "sampling.max_new_tokens": 6, "online.saved_prompts": 3}
    result = drivetrain.train(recipe, config, settings, tracked)
    tiny.assert_identical(tiny.stored_weights(result.model), tiny.stored_weights(plain.model))
    asked = {line["prompt"] for line in tiny.metrics(result.folder, "samples.jsonl")}
    held, last = [row for row in rows if row["prompt"] in asked], result.metrics[-1]["eval"]
    expected = drivetrain.evaluate(result.model, held, reward=matches, settings=SHORT)
    assert len(held) == 3 and last["loss"] == plain.metrics[-1]["eval"]["loss"]
    assert (last["reward"], last["reply_length"]) == pytest.approx(
        (expected.scores["reward"].mean, expected.metrics["reply_length"])
    )
    assert held[0]["prompt"] in Page(result.folder).text("samples")


def test_a_run_ends_once_its_score_has_stopped_rising_and_keeps_the_best(config, tmp_path):
    def peaks(completions, trainer_state):
        return [-abs(trainer_state.global_step - 2.0)] * len(completions)

    settings = {"data.valid": ROWS, "reward.function": peaks, "sampling.max_new_tokens": 2, "train.steps": 50}
    settings |= {"run": {"eval_every": 2, "patience": 2, "keep_best": True}}
    drivetrain.sft(config, settings, {"run.stop_at": 4})
    result = drivetrain.sft(config, settings)
    assert result.step == 6 and result.model and [line["step"] for line in result.metrics if line.get("best")] == [0, 2]
    assert drivetrain.sft(config, settings).step == 6


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"reward.function": "exact_answer"}, r"set data\.valid"),
        ({"sampling.samples": 2}, "no effect without reward"),
        ({"run.patience": 2}, "needs validation data"),
    ],
)
def test_tracking_needs_both_a_reward_and_held_out_rows(config, changes, message):
    with pytest.raises(InputError, match=message):
        drivetrain.sft(config, changes)
