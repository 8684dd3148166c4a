"""What a rank is found to wait for, and how a hang report names ranks of several roles."""

import pickle
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch.distributed as dist

from drivetrain.activity import IDLE
from drivetrain.launch.supervision import status, watchdog
from drivetrain.launch.supervision.status import Status
from drivetrain.launch.supervision.watchdog import Watchdog
from drivetrain.parallel.dims import ParallelDims


def entry(name, group="pp_group", is_p2p=True):
    """As NCCL's flight recorder has an operation that is not retired."""
    return {"profiling_name": f"nccl:{name}", "process_group": (group, group), "is_p2p": is_p2p, "retired": False}


BATCH = [entry("send 0->1"), entry("recv 0<-1")]


@pytest.mark.parametrize(
    ("entries", "found"),
    [
        (BATCH, ("", ())),
        ([*BATCH, entry("coalesced")], ("a message to or from another rank", ())),
        ([*BATCH, entry("all_reduce", "tp_group", False)], ("all_reduce among its tp_group", range(8, 16))),
        ([entry("all_reduce", "gone", False)], ("", ())),
        ([{"another": "format"}], ("", ())),
    ],
)
def test_messages_that_nccl_never_retires_are_no_wait_and_no_record_is_an_error(monkeypatch, entries, found):
    recorder = SimpleNamespace(_dump_nccl_trace=lambda *options: pickle.dumps({"entries": entries}))
    monkeypatch.setattr(status, "torch", SimpleNamespace(_C=SimpleNamespace(_distributed_c10d=recorder)))
    monkeypatch.setattr(dist, "is_initialized", lambda: True)
    monkeypatch.setattr(dist.distributed_c10d, "_resolve_process_group", {"tp_group": [*range(8, 16)]}.__getitem__)
    monkeypatch.setattr(dist, "get_process_group_ranks", list)
    assert status._operation(saving=False) == found


def test_a_hang_report_names_roles_and_ends_with_those_that_only_wait_for_work(monkeypatch):
    dims, now = ParallelDims(1, roles=(("reference", ParallelDims(2)), ("reward", ParallelDims(1)))), [0]
    monkeypatch.setattr(watchdog, "time", SimpleNamespace(monotonic=lambda: now[0]))
    dog, message = Watchdog(4, 10, dims.rank_name), "a message to or from another rank"
    states = [("step 2", message, (3,)), (IDLE, message, (0,)), (IDLE, "", ()), ("the reward function", "", ())]
    while not (hang := dog.diagnosis()):
        now[0] += 1
        for rank, (doing, waits, peers) in enumerate(states):
            dog.note(Status(rank, f"node{rank}", 1, now[0], doing, "a.py:1", waits, peers, 2, 0))
    assert str(hang).splitlines()[1:] == [
        "  rank 3 (reward) on node3: stuck, in the reward function, at a.py:1",
        f"  rank 0 on node0: waiting for {message}, in step 2, at a.py:1; rank 3 (reward) never arrived",
        "  ranks 1, 2 (reference) on node1, node2: waiting for work",
    ]


_COLLECTING = """
import gc, sys, threading, time
from drivetrain.launch.supervision.status import _stack

def recurse(depth):
    return depth and recurse(depth - 1)

def watch(thread):
    for _ in range(300):
        assert _stack(thread)[0]
    print("walked", gc.isenabled())

gc.freeze()
gc.set_threshold(1)
gc.callbacks.append(lambda *_: time.sleep(1e-5))  # as a finalizer may, it lets the other thread run
sys.setswitchinterval(1e-5)
watcher = threading.Thread(target=watch, args=[threading.get_ident()])
watcher.start()
while watcher.is_alive():
    recurse(500)
"""


@pytest.mark.processes
def test_a_garbage_collection_cannot_crash_the_look_at_a_running_thread():
    result = subprocess.run([sys.executable, "-c", _COLLECTING], capture_output=True, text=True, timeout=120)
    assert (result.returncode, result.stdout) == (0, "walked True\n"), result.stderr
