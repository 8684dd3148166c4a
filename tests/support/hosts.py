"""Several hosts on this machine, made of Linux namespaces on a bridge. It needs root and iproute2.

Each host has its own address, name, process ids, temporary folder (`/var/tmp`), `/dev/shm` and `/run`. Its own name
resolves to 127.0.1.1, as on stock Debian, and it has an interface that leads nowhere, as Docker leaves. All other files
are shared. No route leads out of the hosts' network, and the hosts end with the process that made them.
"""

import itertools
import os
import secrets
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

_MOST = 9
_SLOW_SWITCH = Path(__file__).with_name("slow_switch.py")
_UNSET = "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"
_VARIABLES = {"TMPDIR": "/var/tmp", "RAY_AUTH_TOKEN": secrets.token_hex()}
_BOOT = """
hostname {name}
mount --bind {names} /etc/hosts
for folder in /var/tmp /dev/shm /run; do mount -t tmpfs tmpfs $folder; done
ip link set lo up
ip link add name docker0 up type bridge
ip address add 172.17.0.1/16 dev docker0
"""


class Command:
    """A command that runs on a host. Its output and its messages go to one file."""

    def __init__(self, words, environment, log):
        self.log = log
        with log.open("wb") as file:
            pipes = {"stdin": subprocess.DEVNULL, "stdout": file, "stderr": file}
            self._entry = psutil.Popen(words, env=environment, start_new_session=True, **pipes)

    @property
    def output(self):
        return self.log.read_text(errors="replace")

    @property
    def running(self):
        return self._entry.poll() is None

    @property
    def process(self):
        return self._entry.children()[0]

    def wait(self, seconds=600):
        """Its exit code, and all that it wrote."""
        try:
            return self._entry.wait(seconds), self.output
        except psutil.TimeoutExpired:
            raise AssertionError(f"still running after {seconds} s:\n{self.output}") from None


class _Namespaces:
    """New namespaces, held by a shell that reaps orphans. At a line or the end of its input, it ends all in them."""

    def __init__(self, script=""):
        kinds = ["--net", "--uts", "--mount", "--pid"]
        words = ["unshare", *kinds, "--fork", "--mount-proc", "bash", "-ec", f"{script}\necho\nread || true"]
        self._holder = psutil.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True)
        assert self._holder.stdout.readline(), "the namespaces could not be made"
        (self.init,) = self._holder.children()
        self.enter = ["nsenter", "--target", str(self.init.pid), *kinds]

    def ip(self, *lines):
        words = ["nsenter", "--target", str(self.init.pid), "--net", "ip", "-batch", "-"]
        subprocess.run(words, input="\n".join(lines), text=True, check=True)

    def close(self):
        self._holder.communicate(b"\n")


class Host:
    """One of the hosts."""

    def __init__(self, number, folder):
        self.number, self.name, self.address = number, f"host{number}", f"192.0.2.{10 + number}"
        self.mac, self._folder = f"02:00:00:00:00:{number:02}", folder
        others = [f"192.0.2.{10 + other} host{other}\n" for other in range(_MOST) if other != number]
        names = folder / f"{self.name}.hosts"
        names.write_text("".join(["127.0.0.1 localhost\n", f"127.0.1.1 {self.name}\n", *others]))
        self.namespaces = _Namespaces(_BOOT.format(name=self.name, names=names))

    def start(self, words, **variables):
        """Starts a command in this working directory, with this environment and those variables."""
        environment = {name: value for name, value in os.environ.items() if name not in _UNSET}
        logs = (self._folder / f"{self.name}-{count}.log" for count in itertools.count())
        log = next(log for log in logs if not log.exists())
        entry = [*self.namespaces.enter, "env", f"--chdir={Path.cwd()}"]
        return Command([*entry, *map(str, words)], environment | _VARIABLES | variables, log)

    def run(self, words, **variables):
        """The output of a command that must succeed."""
        code, output = self.start(words, **variables).wait()
        assert code == 0, output
        return output

    def processes(self):
        """Those that are running on it."""
        init, found = self.namespaces.init, []
        own = Path(f"/proc/{init.pid}/ns/pid").readlink()
        for process in psutil.process_iter():
            with suppress(OSError, psutil.Error):
                inside = process != init and Path(f"/proc/{process.pid}/ns/pid").readlink() == own
                found += [process] * (inside and process.status() != psutil.STATUS_ZOMBIE)
        return found


class Hosts:
    """Hosts on one switch, named host0, host1 and so on. `folder` takes their commands' logs."""

    def __init__(self, folder, count=3):
        self.folder, self._hosts, self._apart = Path(folder), {}, set()
        self._slowness, self._slow_switches, self._ports = None, [], itertools.count(29500)
        self.folder.mkdir(parents=True, exist_ok=True)
        self._switch = _Namespaces("ip link add name main up type bridge; ip link add name apart up type bridge")
        for _ in range(count):
            self.add()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self._stop_slow_switches()
        for namespaces in [*(host.namespaces for host in self), self._switch]:
            namespaces.close()

    def __getitem__(self, number):
        return self._hosts[number]

    def __iter__(self):
        return iter([self._hosts[number] for number in sorted(self._hosts)])

    def __len__(self):
        return len(self._hosts)

    def add(self, number=None):
        """Boots a host, with an empty disk of its own. With a lost host's number, it takes that name and address."""
        host = Host(max(self._hosts, default=-1) + 1 if number is None else number, self.folder)
        far_end = f"name eth0 address {host.mac} netns {host.namespaces.init.pid}"
        self._switch.ip(f"link add name {host.name} up type veth peer {far_end}")
        host.namespaces.ip(f"address add {host.address}/24 dev eth0", "link set eth0 up")
        self._hosts[host.number] = host
        self._wire()
        return host

    def lose(self, host):
        """Cuts a host's power. Its peers hear nothing of that: no connection is closed."""
        self._switch.ip(f"link delete {host.name}")
        self._hosts.pop(host.number).namespaces.close()
        self._apart.discard(host)

    def replace(self, host):
        """Loses a host, and returns a new one with its name and address."""
        self.lose(host)
        return self.add(host.number)

    def partition(self, *apart):
        """Drops all frames between these hosts and the others."""
        self._apart = set(apart)
        self._wire()

    def heal(self):
        self.partition()

    def slow(self, delay=0.0, rate=0.0):
        """Delays each frame by so many seconds, one way, and lets each host send so many bytes a second (0 is any)."""
        self._slowness = [str(delay), str(rate)] if delay or rate else None
        self._wire()

    def left(self, seconds=20, besides=()):
        """The host and command line of each process that is still running after up to so long."""
        deadline = time.monotonic() + seconds
        while True:
            found = []
            for host in self:
                for process in set(host.processes()) - set(besides):
                    with suppress(psutil.Error):
                        found.append((host.name, " ".join(process.cmdline())))
            if not found or time.monotonic() >= deadline:
                return found
            time.sleep(0.1)

    def torchrun(self, words, each=1, **variables):
        """Starts `python WORDS...` under torchrun on every host, and returns their commands. Ranks go by host.

        `each` is the number of processes on a host, or a list of them. A first word that is Python itself is left out.
        """
        sizes, port = [each] * len(self) if isinstance(each, int) else each, next(self._ports)
        words = words[1:] if words[0] == sys.executable else words
        shared = [sys.executable, "-m", "torch.distributed.run", f"--nnodes={len(sizes)}"]
        shared += [f"--master-addr={next(iter(self)).name}", f"--master-port={port}"]
        return [
            host.start([*shared, f"--node-rank={index}", f"--nproc-per-node={size}", *words], **variables)
            for index, (host, size) in enumerate(zip(self, sizes, strict=False))
        ]

    def ray(self, cpus=1):
        """Starts Ray on every host, with the first as its head, and returns its address. `cpus` may be a list."""
        sizes = [cpus] * len(self) if isinstance(cpus, int) else cpus
        for host, size in zip(self, sizes, strict=False):
            self.join_ray(host, size)
        return f"{self[0].address}:6379"

    def join_ray(self, host, cpus=1, flags=(), **variables):
        """Starts one node of Ray, which is the head on host0."""
        head = ["--head", "--port=6379", "--include-dashboard=false", "--disable-usage-stats"]
        words = [sys.executable, "-m", "ray.scripts.scripts", "start", f"--node-ip-address={host.address}"]
        words += [f"--num-cpus={cpus}", f"--object-store-memory={10**8}", *flags]
        host.run([*words, *([f"--address={self[0].address}:6379"] if host.number else head)], **variables)

    def _wire(self):
        """Joins each side of the network by a bridge, or by a slow switch."""
        self._stop_slow_switches()
        sides = {"main": [host for host in self if host not in self._apart], "apart": list(self._apart)}
        for bridge, side in sides.items():
            master = "nomaster" if self._slowness else f"master {bridge}"
            self._switch.ip(*(f"link set {host.name} {master}" for host in side))
            if self._slowness and side:
                words = [*self._switch.enter, sys.executable, "-I", _SLOW_SWITCH, *self._slowness]
                words += [f"{host.name}={host.mac}" for host in side]
                self._slow_switches.append(subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
                assert self._slow_switches[-1].stdout.readline(), "the slow switch did not start"

    def _stop_slow_switches(self):
        while self._slow_switches:
            self._slow_switches.pop().communicate(b"stop")


@pytest.fixture
def hosts(tmp_path):
    """Three hosts. A test that takes them is marked `cluster`."""
    if subprocess.run("unshare --net --pid --fork ip link add name probe type bridge", shell=True).returncode:
        pytest.skip("test hosts need root, network namespaces and iproute2")
    with Hosts(tmp_path / "hosts") as made:
        yield made
