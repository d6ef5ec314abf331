"""The receiver of a control loop, which reports each received packet to airtakt.

    python examples/packets/receiver.py --port 5005

A datagram contains the device name, sequence number and send time: `robot-1 17 1750000000.25`.
"""

import argparse
import socket
import time
from contextlib import suppress

from airtakt.adapters.push import PacketReporter
from airtakt.wire.client import Client


def receive_packets(listener: socket.socket, client: Client, lateness_s: float) -> None:
    """Report packets until an empty datagram is received."""
    with PacketReporter(client, source="control-loop", lateness_s=lateness_s) as reporter:
        while datagram := listener.recv(1500):
            with suppress(ValueError):  # Ignore malformed datagrams.
                device, sequence, sent_s = datagram.decode().split()
                reporter.add(device, float(sent_s), time.time(), int(sequence))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--host", default="127.0.0.1", help="address to listen on")
    parser.add_argument("--port", type=int, default=5005)
    parser.add_argument("--to", default="127.0.0.1:50551", help="daemon address")
    parser.add_argument("--lateness", type=float, default=1.0, help="maximum record lateness, in seconds")
    parser.add_argument("--site", default="default")
    options = parser.parse_args()
    with socket.socket(type=socket.SOCK_DGRAM) as listener, Client(options.to, options.site) as client:
        listener.bind((options.host, options.port))
        print(f"listening on port {listener.getsockname()[1]}", flush=True)
        with suppress(KeyboardInterrupt):
            receive_packets(listener, client, options.lateness)
