"""torchrun and Ray, each as several nodes on this machine."""

import os
import re
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import drivetrain
from tests.support import saboteur, tiny
from tests.support.faults import assert_explained, assert_undisturbed, incidents
from tests.support.paths import SCORERS
from tests.support.ranks import alive, command, listening, losses, training, wait_until
from tests.support.rollouts import assert_same_run, moe_case
from tests.support.saboteur import Mishap

pytestmark = pytest.mark.cluster


@pytest.fixture(params=["tiny", pytest.param("SmolLM2", marks=[pytest.mark.slow, pytest.mark.hub])])
def checked(request, config, tmp_path):
    """A config, and its losses in one process."""
    if request.param == "SmolLM2":
        config |= {"model.source": tiny.SMOLLM, "optim.lr": 1e-4}
    return config, pytest.approx(losses(drivetrain.sft(config, {"run.dir": tmp_path / "alone"}).folder), rel=1e-4)


def torchrun(*nodes, each=2, restarts=0):
    """Each node's exit code and messages."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    shared = {"nnodes": len(nodes), "nproc-per-node": each, "master-addr": "127.0.0.1", "master-port": port}
    shared["max-restarts"] = restarts
    started = [
        subprocess.Popen(
            [sys.executable, "-m", "torch.distributed.run", *tiny.words(shared, {"node-rank": index}), *node[1:]],
            stderr=subprocess.PIPE,
            text=True,
        )
        for index, node in enumerate(nodes)
    ]
    try:
        return [(node.communicate(timeout=600)[1], node.returncode)[::-1] for node in started]
    finally:
        for node in started:
            node.terminate()


@pytest.mark.slow
def test_torchrun_on_two_nodes_outlasts_a_kill(checked, tmp_path):
    config, expected = checked
    saboteur.plan(plan := tmp_path / "plan", planned := [Mishap("kill", 2, 3)])
    words = [
        sys.executable,
        saboteur.__file__,
        *tiny.words(plan, "sft", config, {"parallel.tp": 2, "run.save_every": 1}),
    ]
    results = torchrun(words, words)
    assert [code for code, _ in results] == [0, 0], results
    assert [messages.count("4 workers: data 2 x tensor 2") for _, messages in results] == [2, 0]
    assert [messages.count("Restarting") for _, messages in results] == [1, 0]
    assert losses(config["run.dir"]) == expected
    assert (config["run.dir"] / "model" / "model.safetensors").exists()
    assert_explained(config["run.dir"], planned, saboteur.happened(plan))


@pytest.mark.slow
def test_under_torchrun_a_frozen_first_rank_and_a_killed_keeper_change_nothing(config, tmp_path):
    """The keepers restart the one. The other takes torchrun's own restart."""
    config |= {"train.steps": 16, "run.save_every": 2, "run.timeout": 8}
    whole = drivetrain.sft(config, {"parallel.workers": 2, "run.dir": tmp_path / "whole"}).folder
    saboteur.plan(plan := tmp_path / "plan", planned := [Mishap("freeze", 4), Mishap("kill keeper", 9, 1)])
    ((code, messages),) = torchrun([sys.executable, saboteur.__file__, *tiny.words(plan, "sft", config)], restarts=1)
    assert code == 0, messages
    assert_undisturbed(config["run.dir"], whole)
    assert_explained(config["run.dir"], planned, saboteur.happened(plan))


@pytest.mark.slow
def test_torchrun_passes_sigterm_on_and_the_step_is_saved(config):
    before = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", "--master-addr", "127.0.0.1"]
    with training(config, before=before) as (launcher, below):
        launcher.terminate()
        wait_until(lambda: not alive([launcher, *below]), 25)
        assert f"Step {len(losses(config['run.dir']))} is saved" in launcher.stderr.read()


@pytest.mark.slow
def test_under_torchrun_every_node_gives_the_error_of_one(config):
    results = torchrun(command("sft", config), command("sft", config | {"data.train": "./absent.jsonl"}))
    assert [(messages.count("absent.jsonl does not exist"), "Restart" in messages) for _, messages in results] == [
        (1, False)
    ] * 2


@pytest.fixture
def cluster(request):
    """A test may give each node's number of cores."""
    from ray.cluster_utils import Cluster

    head, *others = ({"num_cpus": n, "object_store_memory": 10**8} for n in getattr(request, "param", (2, 2)))
    nodes = Cluster(initialize_head=True, head_node_args=head | {"include_dashboard": False})
    try:
        for node in others:
            nodes.add_node(**node)
        yield nodes
    finally:
        nodes.shutdown()


@pytest.mark.slow
def test_ray_on_two_nodes(checked, cluster, cli):
    config, expected = checked
    code, _, messages = cli("sft", config, {"launch.ray": cluster.address, "parallel.pp": 2, "parallel.tp": 2})
    assert (code, messages.count("4 workers: tensor 2 x pipeline 2")) == (0, 1), messages
    assert losses(config["run.dir"]) == expected


@pytest.mark.slow
@pytest.mark.parametrize("cluster", [(1, 1)], indirect=True)
def test_a_run_outlasts_the_loss_of_a_ray_node(config, cluster, tmp_path):
    config |= {"train.steps": 30, "run.save_every": 2, "parallel.workers": 2}
    whole = drivetrain.sft(config, {"run.dir": tmp_path / "whole"}).folder

    with ThreadPoolExecutor() as pool:  # only the main thread can add a node
        running = pool.submit(drivetrain.sft, config, {"launch.ray": cluster.address})
        wait_until(lambda: running.done() or list(config["run.dir"].glob("checkpoints/step-*")))
        cluster.remove_node(*cluster.worker_nodes, allow_graceful=False)
        cluster.add_node(num_cpus=1, object_store_memory=10**8, wait=False)
    found = running.result().folder
    assert_undisturbed(found, whole)
    assert [kind for kind, *_ in incidents(found) if kind != "straggler"] == ["crash"]


@pytest.mark.parametrize("cluster", [(2, 1, 1)], indirect=True)
def test_online_dpo_runs_twenty_rounds_at_pp_2_and_ep_2_on_three_nodes(online_config, cluster, tmp_path, cli):
    """Other trainers hang here, in the second round of generation. The four ranks need all three nodes."""
    config = online_config | moe_case(tmp_path) | {"reward.function": f"{SCORERS}:low_ids", "train.steps": 20}
    layout = {"launch.ray": cluster.address, "parallel.pp": 2, "parallel.ep": 2}
    code, _, messages = cli("online", config, layout)
    assert (code, "4 workers: data 2 x pipeline 2, experts split over 2" in messages) == (0, True), messages
    lines = tiny.metrics(config["run.dir"], "samples.jsonl")
    lengths = [len(reply["tokens"]) for line in lines for reply in line["completions"]]
    assert (min(lengths), max(lengths), len(losses(config["run.dir"]))) == (1, 48, 20)
    assert_same_run(config["run.dir"], drivetrain.online(config, {"run.dir": tmp_path / "alone"}).folder)


def test_under_torchrun_a_stalled_rank_is_named(online_config):
    flags = {"reward.function": f"{SCORERS}:asleep", "run.timeout": 8, "run.max_restarts": 0}
    results = torchrun(*[command("online", online_config, flags)] * 2, each=1)
    assert [code for code, _ in results] == [1, 1]
    assert re.search(r"rank 0 on \S+: stuck, in the reward function .*\n  rank 1 on \S+: waiting for", results[0][1])


@pytest.mark.slow
def test_generate_under_torchrun_writes_once(model, tmp_path):
    flags = {"prompt": "the cat", "output": tmp_path / "out.jsonl", "max-new-tokens": 9, "precision": "fp32"}
    assert [code for code, _ in torchrun(command("generate", model, flags, {"parallel.pp": 2}))] == [0]
    ((expected,),) = drivetrain.generate(model, ["the cat"], max_new_tokens=9, precision="fp32")
    assert [line["completions"][0]["tokens"] for line in tiny.metrics(tmp_path, "out.jsonl")] == [expected.tokens]


def test_a_command_under_torchrun_ends_gloo_s_threads_before_it_exits(model, tmp_path):
    (script := tmp_path / "command.py").write_text(
        "from pathlib import Path\n"
        "from drivetrain.cli.main import main\n"
        "assert main() == 0\n"
        "assert not any('gloo_run' in name.read_text() for name in Path('/proc/self/task').glob('*/comm'))\n"
    )
    words = tiny.words("generate", model, {"prompt": "the cat", "max-new-tokens": 2, "parallel.pp": 2})
    ((code, messages),) = torchrun([sys.executable, script, *words])
    assert code == 0, messages


def test_ray_names_what_it_lacks_within_the_deadline(config, cluster, cli):
    for flags, message in [
        ({"parallel.workers": 5}, "they need 5 CPUs, and 4 of its 4 are free"),
        ({"train.device": "cuda"}, "they need 1 GPUs, and 0 of its 0 are free"),
        ({"launch.cpus": 3}, "3 CPUs on one node"),
        ({"launch.ray": "127.0.0.1:9"}, "cannot reach Ray at 127.0.0.1:9"),
    ]:
        began = time.monotonic()
        code, _, messages = cli("sft", config, {"launch.ray": cluster.address, "launch.timeout": 2}, flags)
        assert (code, message in messages, time.monotonic() - began < 20) == (1, True, True), messages


@pytest.mark.parametrize("ending", ["ctrl-c", pytest.param("launcher killed", marks=pytest.mark.slow)])
def test_a_local_ray_stays_on_loopback_and_leaves_nothing(config, monkeypatch, ending):
    for name in ("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "RAY_USAGE_STATS_ENABLED", "GLOO_SOCKET_IFNAME"):
        monkeypatch.delenv(name, raising=False)
    with training(config | {"launch.ray": "local", "parallel.workers": 2}) as (launcher, below):
        assert set().union(*listening([launcher, *below]).values()) <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
        os.killpg(launcher.pid, signal.SIGINT) if ending == "ctrl-c" else launcher.kill()
        wait_until(lambda: not alive([launcher, *below]), 90)
        messages = launcher.stderr.read()
    assert "Traceback" not in messages
    assert (f"Step {len(losses(config['run.dir']))} is saved" in messages) == (ending == "ctrl-c")
