"""Finds the network interface by which a rank's peers can reach it, and whether another host answers.

Left alone, gloo listens on whatever the host's own name resolves to. On stock Debian that is 127.0.1.1.
"""

import ipaddress
import os
import socket
import time
from collections.abc import Iterable
from contextlib import suppress

import psutil


def source_address(host: str) -> str | None:
    """The address from which this machine sends to that host, or None if it has no route there."""
    with suppress(OSError):
        for family, kind, _, _, target in socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM):
            with suppress(OSError), socket.socket(family, kind) as probe:
                probe.connect(target)  # for UDP, this only looks the route up
                return probe.getsockname()[0]
    return None


def outward_address(hosts: Iterable[str]) -> str | None:
    """The source address for the first of these hosts that is not reached over loopback, or else loopback's."""
    found = None
    for address in filter(None, map(source_address, hosts)):
        if not ipaddress.ip_address(address).is_loopback:
            return address
        found = address
    return found and ("::1" if ":" in found else "127.0.0.1")


def interface_of(address: str) -> str | None:
    """The name of the interface that has this address."""
    for interface, entries in psutil.net_if_addrs().items():
        if any(entry.address.partition("%")[0] == address.partition("%")[0] for entry in entries):
            return interface
    return None


def bind_gloo(address: str | None) -> None:
    """Has gloo listen on the interface with this address, unless the user has chosen one."""
    if address and (interface := interface_of(address)):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)


def knock(address: str, seconds: float) -> None:
    """Raises an `OSError` unless `HOST:PORT` accepts a connection. An address without a port passes."""
    host, _, port = address.rpartition("://")[2].rpartition(":")
    if port.isdecimal():
        socket.create_connection((host.strip("[]"), int(port)), seconds).close()


def answers(address: str, seconds: float) -> bool:
    """Whether `HOST:PORT` accepts a connection at some time within so many seconds."""
    deadline = time.monotonic() + seconds
    while (left := deadline - time.monotonic()) > 0:
        with suppress(OSError):
            knock(address, left)
            return True
        time.sleep(1)
    return False
