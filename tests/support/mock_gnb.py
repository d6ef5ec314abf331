"""A mock gNB metrics WebSocket on loopback, which can drop its connections and restart."""

import json
import socket
from contextlib import suppress
from threading import Thread

from tests.support.captures import wait_until
from websockets.exceptions import ConnectionClosed
from websockets.sync.server import serve


class MockGnb:
    def __init__(self):
        self.port, self.subscribers, self.is_json_enabled = 0, [], True
        self.start()

    @property
    def url(self):
        return f"ws://127.0.0.1:{self.port}"

    def start(self):
        self._server = serve(self._handle_connection, "127.0.0.1", self.port)
        self.port = self._server.socket.getsockname()[1]
        Thread(target=self._server.serve_forever, daemon=True).start()

    def send(self, frame):
        wait_until(lambda: self.subscribers)[-1].send(frame)

    def drop_connections(self):
        """Close all connections without a closing handshake, as when the gNB process is killed."""
        while self.subscribers:
            with suppress(OSError):
                self.subscribers.pop().socket.shutdown(socket.SHUT_RDWR)

    def stop(self):
        self._server.shutdown()
        self.drop_connections()

    def _handle_connection(self, client):
        with suppress(ConnectionClosed):
            for message in client:
                if not self.is_json_enabled:
                    client.send(
                        '{"cmd": "metrics_subscribe", "error": "Unknown command type: metrics_subscribe"}'
                    )
                elif json.loads(message) == {"cmd": "metrics_subscribe"}:
                    client.send('{"cmd": "metrics_subscribe", "timestamp": "2025-06-15T15:06:39.000"}')
                    self.subscribers.append(client)


def find_free_udp_port():
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def send_datagram(port, text):
    with socket.socket(type=socket.SOCK_DGRAM) as sender:
        sender.sendto(text.encode(), ("127.0.0.1", port))
