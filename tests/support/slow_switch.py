"""An Ethernet switch that delays frames and limits each port's rate, for kernels that have no `tc netem`.

Usage: slow_switch.py DELAY RATE PORT=MAC... in seconds and bytes a second (0 for no limit). It needs only the standard
library. Frames keep their offload headers, so one can hold 64 KiB of a TCP stream, and little CPU time goes here.
"""

import heapq
import itertools
import select
import socket
import sys
import time
from contextlib import suppress

_ALL_PROTOCOLS, _SOL_PACKET, _PACKET_VNET_HDR, _PACKET_IGNORE_OUTGOING, _SO_RCVBUFFORCE = 3, 263, 15, 23, 33
_DESTINATION = slice(10, 16)  # after the offload header


def open_port(name):
    port = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, 0)
    port.setsockopt(_SOL_PACKET, _PACKET_VNET_HDR, 1)
    port.setsockopt(_SOL_PACKET, _PACKET_IGNORE_OUTGOING, 1)
    port.setsockopt(socket.SOL_SOCKET, _SO_RCVBUFFORCE, 2**26)
    port.bind((name, _ALL_PROTOCOLS))
    return port


def forward(ports, delay, rate):
    """Passes frames between the ports, given by their hosts' hardware addresses, until standard input ends."""
    queue, order, busy_until = [], itertools.count(), dict.fromkeys(ports.values(), 0.0)
    while True:
        patience = max(queue[0][0] - time.monotonic(), 0) if queue else None
        readable = select.select([sys.stdin, *busy_until], [], [], patience)[0]
        if sys.stdin in readable:
            return
        for source in readable:
            with suppress(OSError):  # its host is gone
                frame = source.recv(2**17)
                busy_until[source] = max(busy_until[source], time.monotonic()) + (len(frame) / rate if rate else 0)
                heapq.heappush(queue, (busy_until[source] + delay, next(order), source, frame))
        while queue and queue[0][0] <= time.monotonic():
            *_, source, frame = heapq.heappop(queue)
            known = ports.get(frame[_DESTINATION])
            for target in [known] if known else busy_until.keys() - {source}:
                with suppress(OSError):
                    target.send(frame)


if __name__ == "__main__":
    named = (word.split("=") for word in sys.argv[3:])
    opened = {bytes.fromhex(mac.replace(":", "")): open_port(name) for name, mac in named}
    print(flush=True)
    forward(opened, float(sys.argv[1]), float(sys.argv[2]))
