"""Loopback servers and files that expose a `MockNetwork` as Open5GS and each supported gNB do."""

import hmac
import json
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count
from threading import Event, RLock, Thread
from urllib.parse import parse_qs, urlsplit

from tests.support.mock_gnb import MockGnb
from websockets.exceptions import ConnectionClosed
from websockets.sync.server import serve


class MockOpen5gs:
    """Serves the AMF's and the SMF's endpoints. `replies` overrides an endpoint's status and body."""

    def __init__(self, network, padding=None):
        self.lock, self.replies = RLock(), {}
        mock = self

        class InfoHandler(BaseHTTPRequestHandler):
            protocol_version, wbufsize = "HTTP/1.1", -1

            def do_GET(self):
                url = urlsplit(self.path)
                query = {key: int(values[0]) for key, values in parse_qs(url.query).items()}
                endpoint, page_size = url.path[1:], min(query.get("page_size", 100), 100)
                with mock.lock:
                    status, body = mock.replies.get(endpoint) or (
                        200,
                        network.render_page(
                            endpoint, query.get("page", 0), page_size, (padding or {}).get(endpoint)
                        ),
                    )
                self.send_response(status)
                self.send_header("Content-Length", str(len(body)))
                self.send_header("Location", "/redirected")
                self.end_headers()
                self.wfile.write(body)

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), InfoHandler)
        self._server.handle_error = lambda *_: None  # A killed daemon resets its connection.
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        Thread(target=self._server.serve_forever, args=[0.02], daemon=True).start()

    def stop(self):
        self._server.shutdown()
        self._server.server_close()


class MockAmarisoft:
    """The remote API of `lteenb`, which requires an Origin header and optionally a password."""

    def __init__(self, gnb, lock, password=None):
        self.requests, self._gnb, self._lock, self._password = [], gnb, lock, password
        self._server = serve(self._handle_connection, "127.0.0.1", 0)
        self.url = f"ws://127.0.0.1:{self._server.socket.getsockname()[1]}"
        Thread(target=self._server.serve_forever, daemon=True).start()

    def stop(self):
        self._server.shutdown()

    def _handle_connection(self, client):
        with suppress(ConnectionClosed):
            if "Origin" not in client.request.headers or not self._authenticate(client):
                return
            instance = self._gnb.instance
            for text in client:
                request = json.loads(text)
                self.requests.append(request["message"])
                with self._lock:
                    if self._gnb.instance != instance:
                        return
                    reply = {
                        "config_get": {"nr_cells": {"1": {"n_rb_dl": 106, "n_rb_ul": 106}}},
                        "stats": {
                            "instance_id": instance,
                            "cells": {"1": {"dl_use_avg": 0.5, "ul_use_avg": 0.25}},
                        },
                        "ue_get": {"ue_list": self._gnb.list_amarisoft_ues()},
                    }[request["message"]]
                client.send(json.dumps({"message": request["message"], "utc": time.time(), **reply}))

    def _authenticate(self, client):
        greeting = {"type": "ENB", "name": "gnb-1"}
        if self._password is None:
            client.send(json.dumps({"message": "ready", **greeting}))
            return True
        client.send(json.dumps({"message": "authenticate", "challenge": "f00d", **greeting}))
        expected = hmac.new(f"ENB:{self._password}:gnb-1".encode(), b"f00d", "sha256").hexdigest()
        is_valid = json.loads(client.recv())["res"] == expected
        result = {"ready": True} if is_valid else {"error": "Authentication failed"}
        client.send(json.dumps({"message": "authenticate", **result}))
        return is_valid


class MockSiteServers:
    """A core and the first gNB of `network`. Change the network only while holding `lock`."""

    def __init__(self, network, directory, period_s=0.25, padding=None):
        self.network, self.gnb, self.core = network, network.gnbs[0], MockOpen5gs(network, padding)
        self.lock, self.log_path, self._stop_event = self.core.lock, directory / "gnb.log", Event()
        self.server = {"ocudu": MockGnb, "amarisoft": lambda: MockAmarisoft(self.gnb, self.lock)}.get(
            self.gnb.ran, lambda: None
        )()
        self.location = self.server.url if self.server else str(self.log_path)
        self.log_path.touch()
        self._thread = Thread(target=self._write_reports, args=[1.28 if self.gnb.ran == "oai" else period_s])
        self._thread.start()

    def render_site_config(self, site="default", extra=""):
        """Return the TOML of a site that reads these servers."""
        options = {"oai": 'format = "oai", follow = true', "amarisoft": 'format = "amarisoft"'}
        source_options = options.get(self.gnb.ran, 'format = "srsran"')
        log = f'gnbs.gnb.log = "{self.log_path}"' * (self.gnb.ran == "ocudu")
        return f"""
            [sites.{site}]
            sources = [{{ name = "gnb", location = "{self.location}", {source_options} }}]
            {extra}
            [sites.{site}.core]
            type = "open5gs"
            amf = "{self.core.url}"
            smf = "{self.core.url}"
            {log}
        """

    def stop(self):
        self._stop_event.set()
        self._thread.join()
        for server in filter(None, (self.core, self.server)):
            server.stop()

    def _write_reports(self, period_s):
        instance, log_size, start_s = self.gnb.instance, 0, time.monotonic()
        for index in count():
            with self.lock, self.log_path.open("ab") as log, suppress(ConnectionClosed):
                if self.gnb.ran == "oai":
                    log.write(self.gnb.render_oai_block(index).encode())
                elif self.gnb.ran == "ocudu":
                    if instance != self.gnb.instance:
                        instance, log_size = self.gnb.instance, log.truncate(0)
                        self.server.drop_connections()
                    log_size += log.write(self.gnb.log[log_size:])
                    log.flush()
                    if self.server.subscribers:
                        self.server.subscribers[-1].send(self.gnb.render_ocudu_frame(time.time()))
            if self._stop_event.wait(start_s + (index + 1) * period_s - time.monotonic()):
                return

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()
