"""The test hosts are what the tests that use them take them for."""

import sys

import pytest

pytestmark = pytest.mark.cluster

ECHO = """
import socket
with socket.create_server(("", 7000)) as server:
    while True:
        with server.accept()[0] as peer:
            while peer.recv(2**20):
                pass
"""
SEND = """
import socket, sys, time
for _ in range(int(sys.argv[2])):
    try:
        began = time.monotonic()
        with socket.create_connection(("host0", 7000), 1) as peer:
            peer.settimeout(60)
            peer.sendall(bytes(int(sys.argv[1])))
            peer.shutdown(socket.SHUT_WR)
            peer.recv(1)
        sys.exit(print(time.monotonic() - began))
    except OSError:
        time.sleep(0.1)
print("inf")
"""


def seconds_to_send(host, size=1, tries=50):
    return float(host.run([sys.executable, "-I", "-c", SEND, size, tries]))


def test_hosts_are_apart_and_can_be_cut_off_slowed_and_replaced(hosts):
    hosts[0].start([sys.executable, "-I", "-c", ECHO])
    hosts[1].run(["sh", "-c", "touch $TMPDIR/own"])
    look = ["sh", "-c", "getent hosts $(hostname); ls $TMPDIR; echo $GLOO_SOCKET_IFNAME"]
    assert [host.run(look).split() for host in hosts] == [
        ["127.0.1.1", "host0"],
        ["127.0.1.1", "host1", "own"],
        ["127.0.1.1", "host2"],
    ]
    hosts.partition(hosts[2])
    assert seconds_to_send(hosts[1]) < seconds_to_send(hosts[2], tries=1) == float("inf")
    hosts.heal()
    hosts.slow(delay=0.05)
    assert 0.2 <= seconds_to_send(hosts[2]) < float("inf")  # two round trips
    hosts.slow(rate=10**7)
    assert 0.3 <= seconds_to_send(hosts[2], 3 * 10**6) < float("inf")
    assert [name for name, _ in hosts.left(0)] == ["host0"]
    assert hosts.replace(hosts[1]).run(look).split() == ["127.0.1.1", "host1"]
    assert seconds_to_send(hosts[1]) < float("inf")
    hosts.lose(hosts[0])
    assert hosts.left(0) == []
