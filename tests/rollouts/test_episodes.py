"""Episodes with tools and environments: against TRL, under layouts, and when calls or steps go wrong."""

import asyncio
import subprocess
import threading
import time
from functools import wraps

import pytest
import torch
from datasets import Dataset
from transformers import AutoTokenizer

import drivetrain
from drivetrain import InputError, RunError
from drivetrain.recipes.online.losses import PolicyLoss
from tests.support import agents, peers, tiny
from tests.support.pages import Page
from tests.support.paths import ROOT
from tests.support.ranks import command
from tests.support.scorers import low_ids

ENVIRONMENT = {"online": {"tools": [], "environment": "tests.support.agents:Counter"}}


def replies(folder):
    return [reply for line in tiny.metrics(folder, "samples.jsonl") for reply in line["completions"]]


def results(folder):
    return [each["content"] for reply in replies(folder) for each in reply["messages"] if each["role"] == "tool"]


@pytest.fixture
def calls(tmp_path, monkeypatch):
    """The file that has a line for each call of the tool."""
    monkeypatch.setenv("CALL_LOG", str(path := tmp_path / "calls"))
    return path


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("in_environment", [False, True])
def test_trl_builds_the_same_episodes_from_the_same_turns_and_takes_the_same_step(
    agent_config, agent, tmp_path, gradients, in_environment
):
    from trl import GRPOConfig, GRPOTrainer
    from trl.chat_template_utils import qwen3_template

    rows, seen = agents.prompts(4), []

    def reward(prompts, completions, completion_ids, **more):
        seen.append(
            sorted(
                map(str, zip(completion_ids, prompts, [[m["content"] for m in c] for c in completions], strict=True))
            )
        )
        assert len(more.get("environments", ())) == 12 * in_environment
        return low_ids(completion_ids=completion_ids)

    settings = {"data.train": rows, "train.steps": 1, "reward.function": reward, "preference.mask_truncated": False}
    settings |= {"sampling": {"top_k": 8, "max_new_tokens": 200}, "online.max_turns": 3, "train.micro_tokens": 100}
    result = drivetrain.online(agent_config, peers.OPTIM, settings, ENVIRONMENT if in_environment else {})
    assert result.metrics[0]["tool_calls"] > 0.5

    tokenizer, turns = AutoTokenizer.from_pretrained(agent), {}
    tokenizer.response_template = qwen3_template
    for line in tiny.metrics(result.folder, "samples.jsonl"):
        tools = [agents.Counter().look if in_environment else agents.look]
        prompt = tokenizer.apply_chat_template(line["prompt"], tools=tools, add_generation_prompt=True)["input_ids"]
        for tokens in (prompt + reply["tokens"] for reply in line["completions"]):
            for start in range(len(prompt), len(tokens)):
                if tokenizer.decode(tokens[:start]).endswith("<|im_start|>assistant\n"):
                    turns.setdefault(tuple(tokens[:start]), []).append(tokens[start : tokens.index(2, start) + 1])
    arguments = peers.arguments(
        GRPOConfig, tmp_path, 12, 1, num_generations=3, max_tool_calling_iterations=2, router_aux_loss_coef=0.0
    )
    own = {"environment_factory": agents.Counter} if in_environment else {"tools": [agents.look]}
    trainer = GRPOTrainer(
        tiny.oracle(agent), reward, arguments, Dataset.from_list(rows), processing_class=tokenizer, **own
    )
    trainer._generate_single_turn = lambda ids, *a, **k: ([turns[tuple(each)].pop(0) for each in ids], None, None)
    peers.assert_same_steps(result, gradients, trainer)
    assert seen[0] == seen[1]


@pytest.mark.parametrize(
    ("layout", "changes"),
    [
        ({"pp": 2, "ep": 2}, {}),
        pytest.param({"tp": 2, "cp": 2}, ENVIRONMENT, marks=pytest.mark.slow),
        pytest.param({"workers": 3}, ENVIRONMENT | {"lora.rank": 2}, marks=pytest.mark.slow),
    ],
)
def test_a_layout_gives_the_ids_and_gradients_of_one_process(agent_config, tmp_path, layout, changes):
    """The last round has one prompt, so some ranks have no episode at all."""
    settings = changes | {"train.batch_size": 7, "sampling.batch_size": 4, "optim.eps": 1e-3}
    alone = drivetrain.online(agent_config, settings)
    split = drivetrain.online(agent_config, settings, {"parallel": layout, "run.dir": tmp_path / "split"})
    assert (
        replies(split.folder) == replies(alone.folder)
        and len({len(each["messages"]) for each in replies(alone.folder)}) > 1
    )
    for found, expected in zip(split.metrics, alone.metrics, strict=True):
        assert (found["loss"], found["grad_norm"]) == pytest.approx((expected["loss"], expected["grad_norm"]), rel=1e-4)
    assert drivetrain.verify("online", agent_config, settings, {"parallel": layout}, steps=1).error < 1e-5


@pytest.mark.processes
def test_a_run_that_is_killed_within_a_round_resumes_to_the_same_weights(agent_config, tmp_path):
    tool = tmp_path / "tool.py"
    tool.write_text(
        "import os, pathlib, functools, itertools\nfrom tests.support import agents\ncount = itertools.count()\n"
        "@functools.wraps(agents.look)\ndef look(word):\n"
        f"    if next(count) == 70 and not (mark := pathlib.Path({str(tmp_path / 'killed')!r})).exists():\n"
        "        mark.touch()\n        os.kill(os.getpid(), 9)\n    return agents.look(word)\n"
    )
    settings = {"online.tools": f"{tool}:look", "online.updates": 2, "train.steps": 10, "run.save_every": 3}
    assert subprocess.run(command("online", agent_config | settings | {"run.max_restarts": 0}), cwd=ROOT).returncode
    assert (tmp_path / "killed").exists() and 3 < len(tiny.metrics(agent_config["run.dir"])) < 10
    resumed, whole = (drivetrain.online(agent_config, settings, own) for own in ({}, {"run.dir": tmp_path / "whole"}))
    assert replies(resumed.folder) == replies(whole.folder)
    tiny.assert_identical(tiny.stored_weights(resumed.model), tiny.stored_weights(whole.model))


def test_a_replay_calls_no_tool_again(agent_config, tmp_path, calls, monkeypatch):
    clean = drivetrain.online(agent_config, ENVIRONMENT, {"run.dir": tmp_path / "clean"})
    expected, sums, faults = sorted(calls.read_text().splitlines()), PolicyLoss.sums, [torch.nan]
    calls.unlink()
    monkeypatch.setattr(
        PolicyLoss, "sums", lambda self, x, batch: sums(self, x * (faults.pop() if faults else 1), batch)
    )
    replayed = drivetrain.online(agent_config, ENVIRONMENT)
    assert "transient" in (replayed.folder / "incidents.jsonl").read_text()
    assert sorted(calls.read_text().splitlines()) == expected and replies(replayed.folder) == replies(clean.folder)
    tiny.assert_identical(tiny.stored_weights(replayed.model), tiny.stored_weights(clean.model))


@pytest.mark.parametrize("kind", ["waits", "awaits", "loops"])
def test_a_call_that_hangs_holds_up_no_other_episode_and_is_given_up(agent_config, kind, caplog):
    began, released = [], threading.Event()

    def hangs():
        began.append(time.monotonic())
        return began[0] == began[-1]

    def plain(word):
        return released.wait() if hangs() else word

    def looping(word):
        if hangs():
            try:
                while True:
                    time.sleep(0.001)
            finally:
                released.set()
        return word

    async def awaited(word):
        return await asyncio.sleep(1000) if hangs() else word

    settings = {
        "online": {
            "tools": [wraps(agents.look)({"waits": plain, "awaits": awaited, "loops": looping}[kind])],
            "tool_timeout": 2,
        }
    }
    folder = drivetrain.online(agent_config, settings, {"train.steps": 1, "sampling.max_new_tokens": 200}).folder
    assert kind != "loops" or released.wait(5)
    released.set()
    assert results(folder).count("{'error': 'The call took more than 2 s.'}") == 1
    assert "took more than online.tool_timeout" in caplog.text
    lengths = [len(each["messages"]) for each in replies(folder) if "took more" not in str(each)]
    assert max(lengths) > 3 and sum(at < began[0] + 2 for at in began) > sum(length // 2 for length in lengths)


def test_calls_run_at_the_same_time(agent_config):
    barrier = threading.Barrier(3)

    @wraps(agents.look)
    def look(word):
        if not barrier.broken and barrier.wait(20) == 0:
            met.append(True)
        return word

    met = []
    drivetrain.online(agent_config, {"online": {"tools": [look], "max_turns": 2, "tool_timeout": 1}, "train.steps": 1})
    barrier.abort()
    assert met


def test_failures_go_back_to_the_model_and_the_report_shows_whole_episodes(agent_config, caplog):
    settings = {"sampling": {"samples": 24, "temperature": 1.5, "max_new_tokens": 160}, "train.steps": 1}
    result = drivetrain.online(agent_config, settings)
    told = results(result.folder)
    assert "{'error': \"'no such word'\"}" in told and any("cannot be read" in each for each in told)
    assert caplog.text.count("the tool look raised KeyError") == 1 and result.metrics[0]["tool_errors"] > 0
    assert 'assistant calls look({"word": ' in (shown := Page(result.folder).text("samples")) and "tool: " in shown


def test_an_episode_keeps_to_its_turns_and_its_tokens(agent_config, calls):
    folder = drivetrain.online(agent_config, {"online.max_turns": 2, "sampling.samples": 8, "train.steps": 1}).folder
    assert {len(each["messages"]) for each in replies(folder)} == {1, 3}
    ended = {(each["stopped"], "tool_calls" in each["messages"][-1]) for each in replies(folder)}
    assert (False, True) in ended and (True, True) not in ended and len(calls.read_text().splitlines()) <= 32
    assert max(len(each["tokens"]) for each in replies(folder)) <= 70


def test_rows_choose_among_environments_whose_threads_and_objects_are_reused(agent_config):
    made = []

    class Bound(agents.Counter):
        def __init__(self):
            self.thread = threading.get_ident()
            made.append(self)

        async def get_reward(self):
            return -1 - self.calls

        def reset(self, prompt):
            assert self.thread == threading.get_ident()
            return super().reset(prompt)

    rows = [row | {"environment": "ab"[index % 2]} for index, row in enumerate(agents.prompts(8))]
    settings = {"online": {"tools": [], "environment": {"a": agents.Counter, "b": Bound}}, "reward.function": []}
    folder = drivetrain.online(
        agent_config, settings, {"data": {"train": rows, "valid": rows, "shuffle": False}}
    ).folder
    assert [each["reward"] < 0 for each in replies(folder)] == ([False] * 3 + [True] * 3) * 12 and len(made) == 6


def test_a_broken_environment_fails_the_run_with_its_row(agent_config):
    class Broken(agents.Counter):
        def reset(self, **row):
            raise OSError("no sandbox")

    with pytest.raises(RunError, match=r"reset raised OSError.*no sandbox.*asked\.jsonl:\d"):
        drivetrain.online(agent_config, {"online": {"tools": [], "environment": Broken}})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"online.tools": "tests.support.agents:prompts"}, "needs a type hint"),
        ({"online.tools": "tests.support.agents:missing"}, "has no 'missing'"),
        ({"online.environment": "tests.support.agents:Counter"}, "same name"),
        ({"data.train": [{"text": "the cat"}]}, "plain text"),
        ({"online.environment": {"a": "tests.support.agents:Counter"}}, "its environment is None"),
    ],
)
def test_bad_tools_are_refused(agent_config, changes, message):
    with pytest.raises(InputError, match=message):
        drivetrain.online(agent_config, changes)


def test_a_run_is_not_resumed_with_other_code_for_its_tools(agent_config, tmp_path):
    (tool := tmp_path / "tool.py").write_text("from tests.support.agents import look\n")
    drivetrain.online(agent_config, {"online.tools": f"{tool}:look", "run.stop_at": 1})
    tool.write_text(tool.read_text() + "more = 1\n")
    with pytest.raises(InputError, match="the code of the tools or the environment changed"):
        drivetrain.online(agent_config, {"online.tools": f"{tool}:look"})
