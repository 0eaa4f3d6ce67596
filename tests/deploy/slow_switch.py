"""slow_switch.py SECONDS: an Ethernet switch between the `cable` interfaces that holds each frame for that long.

It needs no `netem` in the kernel, and ends with its standard input.
"""

import collections
import contextlib
import select
import socket
import sys
import time

SOL_PACKET, PACKET_VNET_HDR, ALL_PROTOCOLS, HEADER = 263, 15, 3, 10


def switch(delay):
    wire = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(ALL_PROTOCOLS))
    wire.setsockopt(SOL_PACKET, PACKET_VNET_HDR, 1)  # a header that lets frames keep their checksum and size offloads
    wire.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**24)
    cable_of, waiting = {}, collections.deque()
    while True:
        timeout = max(0, waiting[0][0] - time.monotonic()) if waiting else None
        readable, _, _ = select.select([wire, sys.stdin], [], [], timeout)
        if sys.stdin in readable:
            return
        if readable:
            frame, (cable, protocol, kind, _, sender) = wire.recvfrom(2**17)
            if kind != socket.PACKET_OUTGOING and cable.startswith("cable"):
                cable_of[sender] = cable
                waiting.append((time.monotonic() + delay, frame, cable, protocol))
        while waiting and waiting[0][0] <= time.monotonic():
            _, frame, came_by, protocol = waiting.popleft()
            known = cable_of.get(frame[HEADER : HEADER + 6])
            for cable in [known] if known else [name for _, name in socket.if_nameindex() if name.startswith("cable")]:
                if cable != came_by:
                    with contextlib.suppress(OSError):  # the cable is down or gone
                        wire.sendto(frame, (cable, protocol))


if __name__ == "__main__":
    switch(float(sys.argv[1]))
