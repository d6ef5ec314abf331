"""Sends a packet with a sequence number and timestamp every 10 ms. It does not depend on airtakt.

python examples/packets/sender.py robot-1 --port 5005
"""

import argparse
import socket
import time

PERIOD_S = 0.01

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device")
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=5005)
    parser.add_argument("--packets", type=int, default=1000)
    options = parser.parse_args()
    with socket.socket(type=socket.SOCK_DGRAM) as sender:
        start_s = time.monotonic()
        for sequence in range(options.packets):
            time.sleep(max(start_s + sequence * PERIOD_S - time.monotonic(), 0))
            sender.sendto(f"{options.device} {sequence} {time.time()}".encode(), (options.host, options.port))
