"""Debian's Slurm on the test hosts, with its controller on the first."""

import shutil
import time

import pytest

from tests.support.ranks import wait_until

# Nothing can reach the hosts, so they do without authentication. The timeouts are short, for a lost node's sake.
_CONFIG = """
ClusterName=test
SlurmctldHost={first.name}({first.address})
SlurmUser=root
AuthType=auth/none
AuthInfo=cred_expire=10
CredType=cred/none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SlurmdSpoolDir=/var/tmp/slurmd
StateSaveLocation=/var/tmp/slurmctld
SlurmdTimeout=40
KillWait=5
ReturnToService=2
{nodes}
PartitionName=all Nodes=ALL Default=YES State=UP
"""


class Slurm:
    """A cluster of all the hosts, each with room for two jobs of one core."""

    def __init__(self, hosts):
        if not (shutil.which("slurmctld") and shutil.which("slurmd")):
            pytest.skip("this needs Debian's slurmctld, slurmd and slurm-client")
        self.hosts, self.config, self._daemons = hosts, hosts.folder / "slurm.conf", []
        nodes = "\n".join(f"NodeName={host.name} NodeAddr={host.address} CPUs=2" for host in hosts)
        self.config.write_text(_CONFIG.format(first=hosts[0], nodes=nodes))
        self._daemons.append(hosts[0].start(["slurmctld", "-D"], SLURM_CONF=str(self.config)))
        for host in hosts:
            self.join(host)
        wait_until(lambda: self.run("sinfo", "--noheader", "--format=%D %t").split() == [str(len(hosts)), "idle"])

    @property
    def daemons(self):
        """Slurm's own processes that outlast a job."""
        running = [daemon.process for daemon in self._daemons if daemon.running]
        return running + running[0].children()

    def join(self, host):
        self._daemons.append(host.start(["slurmd", "-D"], SLURM_CONF=str(self.config)))

    def run(self, *words):
        return self.hosts[0].run(words, SLURM_CONF=str(self.config))

    def submit(self, script, output):
        """Returns the job's id."""
        return self.run("sbatch", "--parsable", f"--chdir={script.parent}", f"--output={output}", script).strip()

    def wait(self, job, seconds=900):
        """The state in which a job ends."""
        deadline, ask = time.monotonic() + seconds, ["squeue", "--noheader", "--states=all", "--format=%T"]
        while (state := self.run(*ask, f"--jobs={job}").strip()) not in ("COMPLETED", "FAILED"):
            assert time.monotonic() < deadline, state
            time.sleep(2)
        return state
