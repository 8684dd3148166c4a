"""What torchrun's processes do in their store, with threads for processes."""

import os
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch.distributed as dist

from drivetrain import RunError
from drivetrain.launch import network
from drivetrain.launch.rendezvous import Member, meet
from drivetrain.launch.supervision import watchdog
from drivetrain.launch.supervision.board import StatusBoard
from drivetrain.launch.supervision.names import plain_name
from drivetrain.launch.supervision.status import Status
from drivetrain.launch.supervision.store import StoreLost, TimedStore
from drivetrain.launch.supervision.watchdog import Watchdog


def meeting(store, ranks, size, seconds, host="node", restarts=lambda rank: 0):
    """Each rank's meeting, or its error. They arrive in the order given."""

    def join(rank):
        try:
            own = Member(rank, f"{host}{rank}", None, restarts(rank))
            return meet(TimedStore(store, "node0", 60), own, size, seconds, plain_name)
        except RunError as error:
            return str(error)

    with ThreadPoolExecutor(len(ranks)) as pool:
        return dict(zip(ranks, pool.map(join, ranks), strict=True))


@pytest.mark.parametrize("seed", range(4))
def test_ranks_agree_on_a_new_part_of_the_store_whatever_earlier_starts_left(seed):
    rng, store = random.Random(seed), dist.HashStore()
    for start in range(3):
        meeting(store, rng.sample(range(4), rng.randint(1, 3)), 4, 0.03, host="gone")
        met = meeting(store, rng.sample(range(4), 4), 4, 60, restarts=lambda rank: rng.randrange(3))
        assert sorted(each.store.add("count", 1) for each in met.values()) == [1, 2, 3, 4]
        assert {member.host for each in met.values() for member in each.members} == {f"node{n}" for n in range(4)}
        assert len({each.restarts for each in met.values()}) == 1 and met[0].restarts >= start


def test_ranks_that_never_start_are_named():
    store = dist.HashStore()
    assert meeting(store, [1], 3, 0.05) == {1: "rank 0 on node0 never started, in 0.05 s"}
    assert meeting(store, [0], 3, 0.05) == {0: "ranks 1, 2 never started, though rank 0 on node0 waited for 0.05 s"}


def test_a_store_that_stops_answering_is_given_up_until_it_answers_again():
    class Silent:
        def add(self, key, amount):
            return answering.wait() and amount

    answering, threads, store = threading.Event(), set(threading.enumerate()), TimedStore(Silent(), "node0", 0.1)
    for _ in range(2):
        with pytest.raises(StoreLost, match=r"node0, which has torchrun's store, has not answered for 0\.1 s"):
            store.add("key", 1)
    (caller,) = set(threading.enumerate()) - threads
    answering.set()
    caller.join()
    store.patience = 60
    assert store.add("key", 7) == 7


class Counted:
    """A store that counts the bytes which go to and from it, and needs no threads."""

    def __init__(self):
        self.values, self.bytes = {}, 0

    def set(self, key, value):
        self.values[key] = value
        self.bytes += len(key) + len(value)

    def add(self, key, amount):
        self.values[key] = self.values.get(key, 0) + amount
        self.bytes += len(key) + 16
        return self.values[key]

    def get_all(self, keys):
        found = [self.values[key] for key in keys if key in self.values]
        self.bytes += sum(map(len, [*keys, *found]))
        return found


def run_seconds(monkeypatch, size, seconds, moving, frozen=()):
    """The first diagnosis or None, and the bytes for each rank and second. Ranks that do not move wait for all."""
    store, now = Counted(), [0.0]
    monkeypatch.setattr(watchdog, "time", type("Clock", (), {"monotonic": lambda: now[0]}))
    dogs = [Watchdog(size, 10, board=StatusBoard(store, rank, size)) for rank in range(size)]
    waiting = Status(0, "", 1, 0, "step 3", "a.py:1", "all_reduce among all ranks", range(size), 3, 0)
    for second in range(1, seconds + 1):
        now[0] = second
        for rank, dog in enumerate(dogs):
            if rank not in frozen or second < 3:
                moves = second if rank in moving else 1
                dog.note(replace(waiting, rank=rank, host=f"node{rank // 8}", heartbeats=second, moves=moves))
            if hang := dog.diagnosis():
                return str(hang), store.bytes / size / second
    return None, store.bytes / size / seconds


def test_a_rank_s_traffic_with_the_store_does_not_grow_with_their_number(monkeypatch):
    """All wait for one that works, for longer than the timeout, as they do during an export."""
    (few, small), (many, large) = (run_seconds(monkeypatch, size, 13, moving=[size - 1]) for size in (8, 512))
    assert (few, many) == (None, None) and large < 1.1 * small < 400


def test_among_512_ranks_the_frozen_one_is_found_by_one_reading(monkeypatch):
    message, traffic = run_seconds(monkeypatch, 512, 20, moving=[], frozen=[300])
    _, frozen, others = message.splitlines()
    assert frozen.startswith("  rank 300 on node37: no answer, so it is frozen or cut off; it was last seen in step 3")
    assert "and 503 more on node0, node1, node2 and 61 more: waiting for all_reduce" in others
    assert others.endswith("; rank 300 never arrived") and traffic < 400


@pytest.mark.parametrize(
    ("routes", "address"),
    [
        ({"head": "10.0.0.7", "10.0.0.9": "172.16.0.7"}, "10.0.0.7"),
        ({"head": "127.0.0.1", "127.0.0.1": "127.0.0.1", "10.0.0.9": "10.0.0.7"}, "10.0.0.7"),
        ({"head": "127.0.1.1"}, "127.0.0.1"),
        ({"head": None}, None),
    ],
)
def test_a_rank_listens_where_the_route_to_another_host_starts(monkeypatch, routes, address):
    monkeypatch.setattr(network, "source_address", routes.get)
    assert network.outward_address(routes) == address


def test_the_user_s_choice_of_interface_stands(monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    network.bind_gloo(network.outward_address(["127.0.0.1"]))
    assert os.environ["GLOO_SOCKET_IFNAME"].startswith("lo")
    os.environ["GLOO_SOCKET_IFNAME"] = "ib0"
    network.bind_gloo("127.0.0.1")
    assert os.environ["GLOO_SOCKET_IFNAME"] == "ib0"
