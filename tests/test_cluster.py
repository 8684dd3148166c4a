"""torchrun and Ray, each as several nodes on this machine."""

import os
import re
import signal
import socket
import subprocess
import sys
import time

import pytest

import drivetrain
import tiny
from ranks import alive, command, listening, losses, training, wait_until
from test_online import SCORERS
from test_rollouts import assert_same_run, moe_case

pytestmark = pytest.mark.cluster


@pytest.fixture(params=["tiny", pytest.param("SmolLM2", marks=[pytest.mark.slow, pytest.mark.hub])])
def checked(request, config, tmp_path):
    """A config, and its losses in one process."""
    if request.param == "SmolLM2":
        config |= {"model.source": tiny.SMOLLM, "optim.lr": 1e-4}
    return config, pytest.approx(losses(drivetrain.sft(config, {"run.dir": tmp_path / "alone"}).folder), rel=1e-4)


def torchrun(*nodes, each=2):
    """Each node's exit code and messages."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    shared = {"nnodes": len(nodes), "nproc-per-node": each, "master-addr": "127.0.0.1", "master-port": port}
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


def test_torchrun_on_two_nodes(checked):
    config, expected = checked
    results = torchrun(*[command("sft", config, {"parallel.tp": 2})] * 2)
    assert [code for code, _ in results] == [0, 0], results
    assert [messages.count("4 workers: data 2 x tensor 2") for _, messages in results] == [1, 0]
    assert losses(config["run.dir"]) == expected
    assert (config["run.dir"] / "model" / "model.safetensors").exists()


@pytest.mark.slow
def test_under_torchrun_a_node_gives_its_own_error_and_the_other_points_to_it(config):
    (_, other), (_, own) = torchrun(command("sft", config), command("sft", config | {"data.train": "./absent.jsonl"}))
    assert own.count("absent.jsonl does not exist") == 1
    assert other.count("lost another rank, whose own error says why") == 1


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
    flags = {"reward.function": f"{SCORERS}:asleep", "run.timeout": 8}
    results = torchrun(*[command("online", online_config, flags)] * 2, each=1)
    assert [code for code, _ in results] == [1, 1]
    assert re.search(r"rank 0 on \S+: stuck, in the reward function .*\n  rank 1 on \S+: waiting for", results[0][1])


@pytest.mark.slow
def test_generate_under_torchrun_writes_once(model, tmp_path):
    flags = {"prompt": "the cat", "output": tmp_path / "out.jsonl", "max-new-tokens": 9, "precision": "fp32"}
    assert [code for code, _ in torchrun(command("generate", model, flags, {"parallel.pp": 2}))] == [0]
    ((expected,),) = drivetrain.generate(model, ["the cat"], max_new_tokens=9, precision="fp32")
    assert [line["completions"][0]["tokens"] for line in tiny.metrics(tmp_path, "out.jsonl")] == [expected.tokens]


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
        assert "Traceback" not in launcher.stderr.read()
