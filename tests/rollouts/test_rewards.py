"""Reward functions and models: what they are given, and how they fail."""

import asyncio
import csv
import datetime
import textwrap
import threading
from functools import partial

import pyarrow.parquet
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer

import drivetrain
from drivetrain import InputError
from drivetrain.rollouts.rewards.shipped import exact_answer
from tests.support import scorers, tiny


def replies(folder):
    lines = tiny.metrics(folder, "samples.jsonl")
    return [reply | {"prompt": line["prompt"]} for line in lines for reply in line["completions"]]


def test_a_function_is_called_as_trl_calls_it(online_config, tmp_path):
    with (tmp_path / "rows.csv").open("w", encoding="utf-8-sig") as file:
        csv.writer(file).writerows([["Question", "Gold "], ["the cat", "1"], ["a dog", "2"]])
    other = tiny.write_jsonl(tmp_path / "more.jsonl", [{"prompt": "why", "tests": [1]}])
    calls = []

    def reward(completions, log_metric, log_extra, **rest):
        calls.append(rest | {"tests": [tests and list(tests) for tests in rest["tests"]]})
        rest["tests"][-1].append("edited")
        log_metric("mine", 6)
        log_metric("mine", 8)
        log_extra("place", range(len(completions)))
        return torch.arange(len(completions))

    data = {"train": [tmp_path / "rows.csv", other], "columns.prompt": "question", "shuffle": False}
    folder = drivetrain.online(online_config, {"data": data, "reward.function": reward, "train.steps": 2}).folder
    for step, call in enumerate(calls):
        assert call["prompts"] == ["the cat"] * 3 + ["a dog"] * 3 + ["why"] * 3
        assert call["Gold"] == call["gold"] == ["1"] * 3 + ["2"] * 3 + [None] * 3
        assert call["tests"] == [None] * 6 + [[1]] * 3
        assert call["completion_ids"] == [reply["tokens"] for reply in replies(folder)[9 * step :][:9]]
        assert (call["trainer_state"].global_step, call["trainer_state"].max_steps) == (step, 2)
    assert (len(calls), tiny.metrics(folder)[0]["reward/mine"], replies(folder)[4]["place"]) == (2, 7, 4)


def test_rewards_are_weighted_and_none_counts_as_nothing(online_config):
    async def sometimes(completions, factor):
        return [None if len(text) % 2 else factor for text in completions]

    functions = [scorers.low_ids, partial(sometimes, factor=3), "no_stop_penalty"]

    async def in_a_notebook():
        return drivetrain.online(online_config, {"reward": {"function": functions, "weights": [1, 0.5, 2]}}).folder

    folder = asyncio.run(in_a_notebook())
    for reply in replies(folder):
        expected = scorers.low_ids([reply["tokens"]])[0] + 1.5 * (len(reply["text"]) % 2 == 0)
        assert reply["reward"] == pytest.approx(expected - 2 * (not reply["stopped"]))
    line = tiny.metrics(folder)[0]
    assert (line["reward/sometimes"], line["reward/no_stop_penalty"]) == (3, -line["cut_off"])


@pytest.mark.parametrize(
    ("fault", "said", "layout"),
    [
        ("return [1 / 0]", "raised ZeroDivisionError at {file}:5 (division by zero), on {row}", {}),
        ("return [1 / 0]", "raised ZeroDivisionError", {"parallel.pp": 2}),
        ("raise SystemExit", "raised SystemExit", {}),
        ("return [float('inf') if p[0] == '9' else 0 for p in prompts]", "returned inf for a reply to {row}", {}),
        ("return ['1'] * len(prompts)", "returned '1' for a reply to", {}),
        ("return [0 for p in prompts if p[0] != '9']", "6 instead of a reward for each of 9 replies, on {row}", {}),
        ("return", "returned None instead", {}),
    ],
)  # fmt: skip
def test_a_fault_saves_and_names_the_function_and_the_row(online_config, tmp_path, cli, fault, said, layout):
    text = """
        def judge(prompts, completion_ids, **columns):
            if any(prompt[0] == "9" for prompt in prompts):
                pass
                {}
            return [sum(ids) for ids in completion_ids]
    """
    (file := tmp_path / "mine.py").write_text(textwrap.dedent(text).format(fault))
    config = online_config | {"reward.function": f"{file}:judge", "data.shuffle": False}
    code, _, messages = cli("online", config, layout)
    assert (code, messages.count("error"), "Traceback" in messages) == (1, 1, False)
    assert f"error: step 3: the reward function {file}:judge " in messages
    assert said.format(file=file, row=f"{config['data.train']}:10") in messages
    assert [path.name for path in config["run.dir"].glob("checkpoints/*")] == ["step-000002"]

    file.write_text(textwrap.dedent(text).format("pass"))
    run, whole = drivetrain.online(config), drivetrain.online(config, {"run.dir": tmp_path / "whole"})
    torch.testing.assert_close(*map(tiny.stored_weights, (run.model, whole.model)), rtol=0, atol=1e-4 * len(layout))


def test_a_fault_in_an_evaluation_saves_and_the_evaluation_is_made_up(online_config):
    def judge(completion_ids, trainer_state):
        return scorers.low_ids(completion_ids)[: 0 if trainer_state.global_step == broken else None]

    config, broken = online_config | {"reward.function": judge, "data.split": "8,3"}, 2
    with pytest.raises(drivetrain.RunError, match="Step 2 is saved"):
        drivetrain.online(config)
    broken = None
    lines = tiny.metrics(drivetrain.online(config).folder)
    assert [(line["step"], "eval" in line) for line in lines] == [(0, True), (1, False), (2, False), (2, True)]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("{}/absent.py:f", "absent.py does not exist"),
        ("{}/mine.py:other", "has no function 'other'"),
        ("{}/mine.py:needy", "it takes 'gold', but is called with prompts, completions"),
        ("{}/mine.py", "expected file.py:name"),
        ("{}/broken.py:f", "raised SyntaxError"),
        ("no_such_module:f", "raised ModuleNotFoundError"),
        ("exact_answer", "train.jsonl:2 has no answer"),
    ],
)
def test_a_function_that_cannot_work_is_refused_before_the_run(online_config, tmp_path, cli, name, message):
    (tmp_path / "mine.py").write_text("def needy(completions, gold): ...")
    (tmp_path / "broken.py").write_text("def f(:")
    tiny.write_jsonl(
        online_config["data.train"], [{"prompt": "a", "answer": 0}, {"prompt": "b", "answer": float("nan")}]
    )
    code, _, messages = cli("online", online_config, {"reward.function": name.format(tmp_path)})
    assert (code, message in messages, online_config["run.dir"].exists()) == (2, True, False), messages


def test_a_file_runs_once_and_any_message_can_be_saved(online_config, tmp_path, capsys):
    (file := tmp_path / "mine.py").write_text("print('loaded')\nfrom tests.support.scorers import low_ids, constant")
    message = {"role": "user", "content": "a", "sent": datetime.date(2020, 1, 1), "mood": float("nan")}
    pyarrow.parquet.write_table(pyarrow.table({"prompt": [[message]]}), tmp_path / "rows.parquet")
    settings = {"reward.function": [f"{file}:low_ids", f"{file}:constant"], "data.train": tmp_path / "rows.parquet"}
    assert replies(drivetrain.online(online_config, settings).folder)[0]["prompt"] == [{"role": "user", "content": "a"}]
    assert capsys.readouterr().out == "loaded\n"


def test_workers_cannot_take_a_function_that_holds_a_lock(online_config):
    lock = threading.Lock()
    with pytest.raises(InputError, match="put it in a file"):
        drivetrain.online(online_config, {"reward.function": lambda **columns: [lock], "parallel.workers": 2})


@pytest.mark.parametrize(
    ("answer", "right", "wrong"),
    [
        (72, ["48 + 24 = 72.", "$72.00", "#### 72\nThat took 3 steps", r"\boxed{72} of 80"], ["720", "72 or 7", ""]),
        ("So 5.\n#### 1,200", ["1200", "It is $1,200.", "<answer> 1200 </answer> 4"], ["200", "1.200", "5"]),
        (12, ["#### 12 eggs\nNext: 4 + 5", "#### **12**\n7", "#### Answer: $12.\nOr 9", "#### 12 (3 x 4)"], []),
        (12, ["#### 2. Add\nSo 12"], ["#### Eggs: 11\nOr 12"]),
        (12, [], ["#### 11 eggs\nNext: 4 + 8 = 12", "#### **11**\nNot 12", "#### 11. Then 12", "#### \\boxed{11}\n12"]),
        (-3, ["2 - 5 = -3", "-$3"], ["3", "5-3"]),
        (3, ["5-3", "1,2,3", "#### Step 1\nWe get 3"], ["1/3", "1.3", "9" * 5000]),
        (2, [r"\boxed{x = 2}", r"\boxed{2 \text{ m}}"], [r"\boxed{\frac{1}{2}}", r"\boxed{\sqrt{2}}", "#### 1 or 2"]),
        (-5, ["It is \u22125", r"\boxed{-\frac{10}{2}}"], ["5", r"\boxed{x^{-5}}"]),
        (1200, [r"\boxed{\$1{,}200}", r"\(1,\!200\)"], ["1, 200"]),
        ("x < 3", ["<answer>\nx < 3\n</answer>"], ["3"]),
        (1e-5, ["0.00001"], ["1", "-5"]),
        (0.5, ["1/2", ".5", "0.50"], ["5", "1/0"]),
        (r"Thus \boxed{\frac{1}{2}}", [r"\boxed{2} no, \boxed{\frac{1}{2}}"], [r"\boxed{\frac{1}{3}}", "2"]),
        ("Paris", ["paris.", " PARIS\n", "I say <answer>Paris</answer>"], ["not Paris", "Rome"]),
        ("Paris", ["#### **Paris**\nIn France"], ["#### Rome\nParis"]),
        ([{"role": "assistant", "content": "#### 0"}], ["0"], ["10"]),
    ],
)  # fmt: skip
def test_exact_answer(answer, right, wrong):
    texts = right + wrong
    for completions in (texts, [[{"role": "assistant", "content": text}] for text in texts]):
        assert exact_answer(completions, answer=[answer] * len(texts)) == [1] * len(right) + [0] * len(wrong)


@given(st.integers(-(10**9), 10**9), st.text("0123456789-.,/$#{}\\ a\n", max_size=30))
def test_exact_answer_finds_a_closing_number_after_any_text(number, noise):
    assert exact_answer([noise], answer=[noise or "a"])[0] in (0, 1)
    text = f"{noise.replace('#', '')} so {number:,}."
    assert exact_answer([text, text], solution=[number, number + 1]) == [1, 0]


def classifier(folder, kind="llama", tokenizer=None, **changes):
    sizes = {"vocab_size": tiny.VOCAB, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    settings = sizes | {"num_attention_heads": 2, "initializer_range": 0.3, "num_labels": 1} | changes
    torch.manual_seed(0)
    model = AutoModelForSequenceClassification.from_config(AutoConfig.for_model(kind, **settings)).eval()
    model.save_pretrained(folder)
    (tokenizer := tokenizer or tiny.make_tokenizer()).save_pretrained(folder)
    return model, tokenizer


@pytest.mark.parametrize(("pad", "layout"), [(None, {}), (-1, {}), (0, {}), (2, {"workers": 3})])
def test_a_chat_classifier_scores_as_in_transformers(online_config, tmp_path, pad, layout):
    model, tokenizer = classifier(tmp_path / "judge", pad_token_id=pad)
    settings = {"reward": {"function": [], "model": tmp_path / "judge"}, "parallel": layout}
    for reply in replies(drivetrain.online(online_config, settings).folder):
        turns = [{"role": "user", "content": reply["prompt"]}, {"role": "assistant", "content": reply["text"]}]
        expected = model(**tokenizer.apply_chat_template(turns, return_tensors="pt")).logits.item()
        assert reply["reward"] == pytest.approx(expected, abs=1e-5)


@pytest.mark.hub
def test_a_sentiment_classifier_from_the_hub_gives_log_odds_and_cuts_long_texts(online_config):
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    tiny.write_jsonl(online_config["data.train"], [{"prompt": "what a fine day"}, {"prompt": "!" * 600}])
    settings = {"reward": {"function": [], "model": name}, "model.context_length": 999}
    found = replies(drivetrain.online(online_config, settings).folder)
    model, tokenizer = AutoModelForSequenceClassification.from_pretrained(name), AutoTokenizer.from_pretrained(name)
    for reply in (reply for reply in found if reply["prompt"].startswith("what")):
        bad, good = model(**tokenizer([reply["prompt"]], [reply["text"]], return_tensors="pt")).logits[0].tolist()
        assert reply["reward"] == pytest.approx(good - bad, abs=1e-3)
    assert len(found) == 6


def test_a_classifier_s_positions_limit_the_text_and_its_failure_is_named(online_config, tmp_path):
    classifier(tmp_path / "short", "roberta", max_position_embeddings=20)
    assert drivetrain.online(online_config, {"reward.model": tmp_path / "short", "run.dir": tmp_path / "a"}).step == 3
    classifier(tmp_path / "narrow", vocab_size=9)
    with pytest.raises(drivetrain.RunError, match=r"narrow gave an error \(index out of range.* a reply to .*jsonl:\d"):
        drivetrain.online(online_config, {"reward.model": tmp_path / "narrow", "parallel.workers": 2})


def test_a_model_that_gives_no_reward_is_refused(online_config, tmp_path, model):
    with pytest.raises(InputError, match=r"no trained sequence classifier: its weights lack score\.weight"):
        drivetrain.online(online_config, {"reward.model": model})
    classifier(tmp_path / "judge", num_labels=3)
    with pytest.raises(InputError, match=r"set reward\.label to one of its labels: LABEL_0, LABEL_1, LABEL_2"):
        drivetrain.online(online_config, {"reward.model": tmp_path / "judge"})
    assert drivetrain.online(online_config, {"reward": {"model": tmp_path / "judge", "label": "label_2"}}).step == 3


def test_nan_counts_as_none_and_a_reward_that_scores_nothing_stops_the_run(online_config, tmp_path):
    def partly(missing):
        return lambda completion_ids: [missing if at % 3 == 0 else sum(ids) for at, ids in enumerate(completion_ids)]

    runs = [
        drivetrain.online(online_config, {"reward.function": partly(each), "run.dir": tmp_path / str(each)})
        for each in (None, float("nan"))
    ]
    assert tiny.untimed(runs[0].folder) == tiny.untimed(runs[1].folder)
    assert tiny.metrics(runs[1].folder)[0]["unscored"] == pytest.approx(1 / 3)
    with pytest.raises(drivetrain.RunError, match="none at all"):
        drivetrain.online(online_config, {"reward.function": lambda prompts: [float("nan")] * len(prompts)})
