"""torchrun, Ray and Slurm on three hosts that are lost, replaced and cut off.

Each fault ends in the undisturbed run's weights, or in a message with the host and the cause, and leaves no process.
"""

import re
import secrets
import sys
import time
from pathlib import Path

import pytest

import drivetrain
from tests.support import saboteur, tiny
from tests.support.faults import assert_undisturbed, incidents
from tests.support.ranks import command, losses, wait_until
from tests.support.saboteur import Mishap
from tests.support.slurm import Slurm

pytestmark = pytest.mark.cluster

GUIDE = Path(__file__).parents[2] / "docs" / "guide" / "parallel.md"
OWN_STORE = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}


class Job:
    """A run on three ranks that waits in its fifth step, for a test to bring a fault about."""

    def __init__(self, config, folder):
        own = {"train.steps": 8, "run.save_every": 2, "parallel.workers": 3, "launch.cpus": 1, "run.timeout": 30}
        self.config, self.plan, self.folder = config | own, folder / "plan", config["run.dir"]

    def words(self, flags=None, mishaps=()):
        if not self.plan.exists():
            saboteur.plan(self.plan, planned := [*mishaps, Mishap("wait", 5, 1)])
            self._planned = len(planned)
        return [sys.executable, saboteur.__file__, *tiny.words(self.plan, "sft", self.config | (flags or {}))]

    def pause(self, *commands):
        """Returns once the run waits, with step 4 saved."""

        def waits():
            assert all(each.running for each in commands), [each.output for each in commands]
            saved = (self.folder / "checkpoints" / "step-000004").exists()
            return saved and len(saboteur.happened(self.plan)) == self._planned

        wait_until(waits, 300)

    def go_on(self):
        (self.plan / "go").touch()

    def assert_undisturbed(self):
        whole = drivetrain.sft(self.config, {"run.dir": self.folder.with_name("whole"), "run.timeout": 600})
        assert_undisturbed(self.folder, whole.folder)

    @property
    def faults(self):
        return [message for kind, _, message in incidents(self.folder) if kind in ("crash", "hang", "failure")]


@pytest.fixture
def job(config, tmp_path):
    return Job(config, tmp_path)


def elastic(host, words, **variables):
    """Starts torchrun on a host as the guide does."""
    flags = ["--nnodes=3", "--max-restarts=3", "--rdzv-backend=c10d", "--rdzv-endpoint=host0:29500", "--rdzv-id=1"]
    return host.start([sys.executable, "-m", "torch.distributed.run", *flags, *words[1:]], **variables)


def assert_ends(commands, code, pattern=""):
    for found, output in [each.wait() for each in commands]:
        assert found == code and re.search(pattern, output), output


def test_torchrun_outlasts_a_kill_and_names_a_lost_host(hosts, job, tmp_path):
    commands = hosts.torchrun(job.words({"run.timeout": 15}, [Mishap("kill", 3, 2)]))
    job.pause(*commands)
    hosts.lose(hosts[2])
    job.go_on()
    assert_ends(commands[:2], 1, r"error: [\s\S]*Only torchrun can restart the run: no answer from rank 2 on host2")
    assert hosts.left() == []
    killed, lost = job.faults
    assert "rank 2 was ended by SIGKILL; it was last seen on host2" in killed and "host2" in lost
    alone = drivetrain.sft(job.config, {"run.dir": tmp_path / "alone", "parallel.workers": 1})
    assert losses(job.folder) == pytest.approx(losses(alone.folder)[:4], rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("when", ["at once", "later"])
def test_torchrun_takes_a_new_host_for_a_lost_one(hosts, job, when):
    """At once, it has the same address, and resets the connections. Later, torchrun has counted a restart."""
    commands = [elastic(host, job.words(), **OWN_STORE) for host in hosts]
    job.pause(*commands)
    hosts.lose(hosts[2])
    job.go_on()
    if when == "later":
        wait_until(lambda: "rank 2 on host2 has not answered for 30 s" in "".join(job.faults))
    commands[2] = elastic(hosts.add(2 if when == "at once" else 3), job.words(), **OWN_STORE)
    assert_ends(commands, 0)
    assert hosts.left() == []
    job.assert_undisturbed()


@pytest.mark.slow
def test_nodes_meet_again_though_they_count_torchrun_s_restarts_differently(hosts, job):
    """In the store that outlives a restart. One node's process fails, and the others see its members change."""
    commands = [elastic(host, job.words(mishaps=[Mishap("kill keeper", 3, 1)])) for host in hosts]
    job.go_on()
    assert_ends(commands, 0)
    assert [each.output.count("Sending process") for each in commands] == [1, 0, 1]
    assert hosts.left() == []
    job.assert_undisturbed()


@pytest.mark.slow
def test_torchrun_sits_out_a_short_partition(hosts, job):
    commands = hosts.torchrun(job.words({"run.timeout": 600}))
    job.pause(*commands)
    hosts.partition(hosts[2])
    job.go_on()
    time.sleep(10)
    assert len(losses(job.folder)) == 4
    hosts.heal()
    assert_ends(commands, 0)
    assert (job.faults, hosts.left()) == ([], [])
    job.assert_undisturbed()


@pytest.mark.slow
def test_both_sides_of_a_lasting_partition_end_and_the_run_resumes(hosts, job):
    """With a timeout of a minute or less, the hang's report would be due at the same moment."""
    commands = hosts.torchrun(job.words({"run.timeout": 120}))
    job.pause(*commands)
    hosts.partition(hosts[2])
    job.go_on()
    assert_ends(commands[:2], 1, "error: rank 2 on host2 has not answered for 60 s, so that host is down or cut off")
    assert_ends(commands[2:], 1, "error: rank 2 on host2 cannot go on: host0, .* is down or the network is cut")
    assert hosts.left() == []
    hosts.heal()
    assert_ends(hosts.torchrun(job.words()), 0)
    job.assert_undisturbed()


@pytest.mark.slow
def test_the_loss_of_the_host_with_torchrun_s_store_is_named(hosts, job):
    """torchrun itself leaves only when TCP gives up, which the hosts are told to do sooner than after 15 minutes."""
    for host in hosts:
        host.run(["sh", "-c", "echo 8 > /proc/sys/net/ipv4/tcp_retries2"])
    commands = [elastic(host, job.words(), **OWN_STORE) for host in hosts]
    job.pause(*commands)
    hosts.lose(hosts[0])
    job.go_on()
    assert_ends(commands[1:], 1, r"error: rank \d on host\d cannot go on: host0, .* has not answered for 30 s")
    assert (len(job.faults), hosts.left()) == (1, [])
    hosts.add(0)
    assert_ends([elastic(host, job.words(), **OWN_STORE) for host in hosts], 0)
    job.assert_undisturbed()


@pytest.mark.slow
def test_a_second_torchrun_job_in_the_same_folder_is_refused(hosts, job):
    first = hosts.torchrun(job.words())
    job.pause(*first)
    assert_ends(hosts.torchrun(job.words()), 1, "error: .*another process.* is running in")
    job.go_on()
    assert_ends(first, 0)
    assert (job.faults, hosts.left()) == ([], [])
    job.assert_undisturbed()


@pytest.mark.slow
def test_a_program_under_torchrun_names_a_lost_host(hosts, job):
    """A call from Python cannot fork its rank, so each rank watches for itself."""
    script = job.plan.with_name("program.py")
    script.write_text(
        "import sys; from functools import partial; from pathlib import Path\n"
        "from drivetrain.cli.main import main; from drivetrain.training import start\n"
        "from tests.support import saboteur\n"
        "start.train = partial(saboteur._train, Path(sys.argv[1]))\n"
        "sys.exit(main(sys.argv[2:]))\n"
    )
    path = f"{Path(drivetrain.__file__).parents[1]}:{Path(__file__).parents[2]}"
    commands = hosts.torchrun([script, *job.words({"run.timeout": 15})[2:]], PYTHONPATH=path)
    job.pause(*commands)
    hosts.lose(hosts[2])
    job.go_on()
    assert_ends(commands[:1], 1, r"rank 2 on host2: no answer, so it is frozen or cut off; it was last seen in .*step")
    assert_ends(commands[1:2], 1, "error: nothing has progressed for 15 s")
    assert hosts.left() == []


def ray_workers(hosts):
    """The processes of Ray's actors and of the command. Ray's own stay."""
    ours = re.compile(r"ray::Worker|saboteur|-m drivetrain")
    deadline = time.monotonic() + 120  # workers that are cut off end themselves within a minute
    while (found := [each for each in hosts.left(0) if ours.search(each[1])]) and time.monotonic() < deadline:
        time.sleep(1)
    return found


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["lost", "cut off"])
def test_ray_takes_a_new_host_for_one_that_is_gone(hosts, job, fault):
    running = hosts[0].start(job.words({"launch.ray": hosts.ray(), "launch.timeout": 300, "run.timeout": 600}))
    job.pause(running)
    hosts.lose(hosts[2]) if fault == "lost" else hosts.partition(hosts[2])
    job.go_on()
    hosts.join_ray(hosts.add(3))
    assert_ends([running], 0, "warning: Ray lost rank 2 on host2: ")
    assert ray_workers(hosts) == []
    job.assert_undisturbed()


@pytest.mark.slow
def test_ray_refuses_a_second_job_and_names_a_host_that_is_not_replaced(hosts, job):
    flags = {"launch.ray": hosts.ray(cpus=[2, 2, 2]), "launch.timeout": 30, "run.timeout": 600}
    running = hosts[0].start(job.words(flags))
    job.pause(running)
    assert_ends([hosts[1].start(job.words(flags))], 2, "error: .*another process.* is running in")
    for number in (1, 2):
        hosts.lose(hosts[number])
    job.go_on()
    assert_ends([running], 1, "error: Ray had no room for 3 workers .* It has lost host1, host2")
    assert ray_workers(hosts) == []


@pytest.mark.slow
def test_ray_s_head_is_named_if_it_is_lost(hosts, job):
    running = hosts[1].start(job.words({"launch.ray": hosts.ray(), "launch.timeout": 30, "run.timeout": 600}))
    job.pause(running)
    hosts.lose(hosts[0])
    job.go_on()
    assert_ends([running], 1, "error: Ray lost rank . on host0.*\nRay's head at 192.0.2.10:6379 does not answer")
    assert ray_workers(hosts) == []


LOOK = """
import os, socket
from pathlib import Path
import huggingface_hub.constants, torch.distributed as dist
from drivetrain.activity import current

def reward(completions, **others):
    seen = [os.environ.get(name) for name in ("HF_TOKEN", "JUDGE_KEY", "UNRELATED", "NCCL_IB_HCA")]
    seen += [huggingface_hub.constants.HF_HUB_ETAG_TIMEOUT, socket.gethostname(), current.ranks_on_host]
    Path(__file__).with_name("seen").write_text(" ".join(map(str, seen)))
    return [len(each) for each in completions]
"""


@pytest.mark.slow
def test_ray_s_workers_get_the_user_s_variables_and_no_file_does(hosts, online_config, tmp_path):
    (tmp_path / "look.py").write_text(LOOK)
    hosts.join_ray(hosts[0], cpus=0)
    hosts.join_ray(hosts[1], cpus=2, NCCL_IB_HCA="the_node_s")
    flags = {"reward.function": f"{tmp_path}/look.py:reward", "train.steps": 2, "parallel.workers": 2}
    flags |= {"launch.ray": f"{hosts[0].address}:6379", "launch.env": "JUDGE_KEY"}
    token, key = secrets.token_hex(), secrets.token_hex()
    variables = {"HF_TOKEN": token, "JUDGE_KEY": key, "UNRELATED": "x", "NCCL_IB_HCA": "the_launcher_s"}
    output = hosts[0].run(command("online", online_config, flags), HF_HUB_ETAG_TIMEOUT="77", **variables)
    assert (tmp_path / "seen").read_text().split() == [token, key, "None", "the_node_s", "77", "host1", "2"]
    assert token not in output and key not in output
    for host in (hosts[0], hosts[1]):
        search = ["grep", "-rl", "-D", "skip", "-e", token, "-e", key, "/var/tmp/ray", online_config["run.dir"]]
        assert host.start(search).wait() == (1, "")


PLACES = """
import socket, sys
from drivetrain.config.loading import load_config
from drivetrain.launch.start import launch
from drivetrain.recipes.sft.config import SftConfig

settings = {"model.source": sys.argv[1], "data.train": "unused", "launch.ray": sys.argv[2], "parallel.workers": 6}
config = load_config(SftConfig, settings)
print("hosts:", *launch(lambda mesh: mesh.world.all_gather_object(socket.gethostname()), config))
"""


@pytest.mark.slow
def test_ray_gives_neighbouring_ranks_one_host_and_rank_0_the_launcher_s(hosts, model):
    output = hosts[1].run([sys.executable, "-c", PLACES, model, hosts.ray(cpus=2)])
    assert "hosts: host1 host1 host0 host0 host2 host2" in output


AUTOSCALING = """
cluster_name: test
max_workers: 2
provider:
  type: external
  module: ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider
  gcs_address: 192.0.2.10:6379
  head_node_id: {head}
  use_node_id_as_ip: true
  disable_node_updaters: true
  disable_launch_config_check: true
  launch_multiple: true
available_node_types:
  ray.head.default: {{resources: {{CPU: 1}}, node_config: {{}}, max_workers: 0}}
  worker: {{resources: {resources}, node_config: {{}}, min_workers: 0, max_workers: 2}}
head_node_type: ray.head.default
auth: {{}}
upscaling_speed: 1.0
idle_timeout_minutes: 5
docker: {{}}
file_mounts: {{}}
cluster_synced_files: []
initialization_commands: []
setup_commands: []
head_setup_commands: []
worker_setup_commands: []
head_start_ray_commands: []
worker_start_ray_commands: []
"""
DEVICE = """
import ray
from drivetrain.launch.ray_devices import _status, cluster_device
ray.init("auto")
print("before:", "GPU" in ray.cluster_resources(), "device:", cluster_device(ray, "auto"))
assert _status(ray).autoscaling_state.autoscaler_state_version, "the autoscaler is not running"
"""


@pytest.mark.slow
@pytest.mark.parametrize(("resources", "device"), [("{CPU: 1, GPU: 1}", "cuda"), ("{CPU: 1}", "cpu")])
def test_an_autoscaler_with_no_gpu_node_yet_is_asked_for_one(hosts, tmp_path, resources, device):
    """Ray's own autoscaler, with the provider that its tests use, whose nodes only claim to have a GPU."""
    from ray.autoscaler._private.fake_multi_node.node_provider import FAKE_HEAD_NODE_ID as HEAD

    (tmp_path / "cluster.yaml").write_text(AUTOSCALING.format(head=HEAD, resources=resources))
    variables = {"RAY_FAKE_CLUSTER": "1", "RAY_CLOUD_INSTANCE_ID": HEAD, "RAY_OVERRIDE_NODE_ID_FOR_TESTING": HEAD}
    variables |= {"RAY_enable_autoscaler_v2": "1", "RAY_NODE_TYPE_NAME": "ray.head.default"}
    hosts.join_ray(hosts[0], flags=[f"--autoscaling-config={tmp_path}/cluster.yaml"], **variables)
    assert f"before: False device: {device}" in hosts[0].run([sys.executable, "-c", DEVICE])


def guide_s_script(job):
    """The guide's script for Slurm, cut down to three nodes of one core, and with the test's run."""
    (script,) = re.findall(r"```sh\n(#!/bin/bash\n#SBATCH.*?)```", GUIDE.read_text(), re.DOTALL)
    for old, new in [
        ("--nodes=4", "--nodes=3"),
        (" --gpus-per-node=8 --cpus-per-task=64", ""),
        ("--nproc-per-node 8", "--nproc-per-node 1"),
        ("srun torchrun", f"srun {Path(sys.executable).with_name('torchrun')}"),
        ("-m drivetrain sft run.toml --parallel.tp 2 --parallel.shards 4", " ".join(job.words()[1:])),
    ]:
        assert old in script
        script = script.replace(old, new)
    (path := job.plan.with_name("job.sh")).write_text(script)
    return path


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["replaced", "cut off"])
def test_slurm_requeues_the_guide_s_job_when_a_node_is_gone(hosts, job, tmp_path, fault):
    slurm = Slurm(hosts)
    number = slurm.submit(guide_s_script(job), output := tmp_path / "job.out")
    job.pause()
    hosts.lose(hosts[2]) if fault == "replaced" else hosts.partition(hosts[2])
    job.go_on()
    wait_until(lambda: "DUE TO NODE FAILURE" in output.read_text(), 300)
    slurm.join(hosts.add(2)) if fault == "replaced" else hosts.heal()
    assert slurm.wait(number) == "COMPLETED", output.read_text()
    assert "Restarts=1" in slurm.run("scontrol", "show", "job", number)
    assert hosts.left(besides=slurm.daemons) == []
    job.assert_undisturbed()


@pytest.mark.slow
def test_the_guide_s_job_submitted_twice_to_slurm_runs_once(hosts, job, tmp_path):
    slurm, script = Slurm(hosts), guide_s_script(job)
    outputs = [tmp_path / "first.out", tmp_path / "second.out"]
    first = slurm.submit(script, outputs[0])
    job.pause()
    assert slurm.wait(slurm.submit(script, outputs[1])) == "FAILED"
    assert re.search("error: .*another process.* is running in", outputs[1].read_text())
    job.go_on()
    assert slurm.wait(first) == "COMPLETED", outputs[0].read_text()
    assert (job.faults, hosts.left(besides=slurm.daemons)) == ([], [])
    job.assert_undisturbed()
