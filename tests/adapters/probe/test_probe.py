"""The STAMP sender against an independent reflector, and the reflector against an independent sender."""

import heapq
import json
import select
import signal
import socket
import subprocess
import sys
import time
import tomllib
from contextlib import ExitStack, contextmanager
from pathlib import Path
from threading import Event, Thread

import numpy as np
import pytest
from pydantic import ValidationError
from tests.support.hall import get_site_status, wait_until

from airtakt.adapters.ingest.sources import TelemetrySource
from airtakt.adapters.probe import kernel, stamp
from airtakt.adapters.probe.reflector import RateLimiter, Reflector
from airtakt.adapters.probe.source import find_unobserved_spans
from airtakt.adapters.settings import SourceSettings
from airtakt.core.errors import InputError
from airtakt.core.telemetry import Direction, Packets
from airtakt.wire.address import Address

NTP_TO_UNIX_S = 2_208_988_800


def pack_ntp_time(unix_s):
    return (int(unix_s) + NTP_TO_UNIX_S).to_bytes(4) + int(unix_s % 1 * 2**32).to_bytes(4)


class ScriptedReflector(Thread):
    """A stateful reflector written from RFC 8762, figure 5, that drops, delays and duplicates replies.

    Its timestamps exclude `forward_s` and `get_return_s(sequence)` from the residence time, so these appear
    as network delay.
    """

    def __init__(self, dropped=(), get_return_s=lambda _: 0.0, forward_s=0.0, offset_s=0.0, flags=0):
        super().__init__(daemon=True)
        self.dropped, self.get_return_s, self.forward_s = set(dropped), get_return_s, forward_s
        self.offset_s, self.flags = offset_s, flags
        self.socket = socket.socket(type=socket.SOCK_DGRAM)
        self.socket.setsockopt(socket.IPPROTO_IP, socket.IP_RECVTOS, 1)
        self.socket.setsockopt(socket.SOL_SOCKET, 35, 1)  # SO_TIMESTAMPNS
        self.socket.bind(("127.0.0.1", 0))
        self.location = f"stamp://127.0.0.1:{self.socket.getsockname()[1]}"
        self.requests, self.traffic_classes, self.stop_event = [], set(), Event()

    def run(self):
        queue = []
        while not self.stop_event.is_set():
            if select.select([self.socket], [], [], 0.002)[0]:
                request, (timestamp, traffic_class), _, sender = self.socket.recvmsg(9_000, 128)
                arrival_s = np.frombuffer(timestamp[2], np.int64) @ [1, 1e-9] + self.forward_s
                self.requests.append(request)
                self.traffic_classes.add(traffic_class[2][0])
                if (sequence := int.from_bytes(request[:4])) not in self.dropped:
                    return_s = self.get_return_s(sequence)
                    heapq.heappush(queue, (arrival_s + return_s, arrival_s, return_s, request, sender))
            while queue and queue[0][0] <= time.time():
                _, arrival_s, return_s, request, sender = heapq.heappop(queue)
                tail = (
                    (self.flags | 1).to_bytes(2) + request[14:16] + pack_ntp_time(arrival_s + self.offset_s)
                )
                tail += request[:14] + bytes([0, 0, 64, 0, 0, 0])
                reply = bytes([0, 0, 1, 7]) + pack_ntp_time(time.time() - return_s + self.offset_s) + tail
                for _ in range(2):
                    self.socket.sendto(reply, sender)

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop_event.set()
        self.join()
        self.socket.close()


def collect_packets(location, row_count, **settings):
    source = TelemetrySource(SourceSettings(location=location, device="arm", period_s=0.005, **settings))
    batches = []
    for batch in source.iter_batches():
        batches.append(batch)
        if sum(len(batch.packets) for batch in batches) >= row_count:
            source.stop()
    assert batches[-1].final
    return Packets.join([batch.packets for batch in batches])


def test_sender_reports_the_drops_and_delays_of_an_independent_reflector():
    dropped, delays_s = [3, 20, 21, 22, 23, 57], np.array([0.004, 0.030, 0.011])  # Reorders the replies.
    with ScriptedReflector(dropped, lambda sequence: delays_s[sequence % 3], offset_s=-1234.5) as reflector:
        packets = collect_packets(reflector.location, 90, packet_bytes=200, dscp=46)

    assert packets.sequence.tolist() == list(range(len(reflector.requests)))
    assert np.isnan(packets.delay_s).nonzero()[0].tolist() == dropped
    assert set(packets.direction) == {Direction.ROUND_TRIP}
    errors_s = packets.delay_s - delays_s[packets.sequence % 3]
    assert np.nanmin(errors_s) > -1e-5
    assert np.nanmedian(errors_s) < 1e-3
    assert reflector.traffic_classes == {46 << 2}
    assert {request[16:] for request in reflector.requests} == {bytes(28) + b"\x80\x01\x00\x98" + bytes(152)}


@pytest.mark.parametrize(
    ("sender_flags", "reflector_flags", "offset_s", "expected_s"),
    [
        (0x8000, 0x8000, 0, (0.01, 0.02)),
        (0, 0x8000, 0, (0.03, 0.03)),
        (0x8000, 0, 0, (0.03, 0.03)),
        (0x8000, 0x8000, 5, (0.03, 0.03)),
    ],
)
def test_one_way_delays_need_two_synchronized_clocks(
    monkeypatch, sender_flags, reflector_flags, offset_s, expected_s
):
    monkeypatch.setattr(kernel, "read_clock_status", lambda: kernel.ClockStatus(sender_flags | 1, 0))
    with ScriptedReflector((), lambda _: 0.02, 0.01, offset_s, reflector_flags) as reflector:
        packets = collect_packets(reflector.location, 30, direction="downlink")
    medians_s = [
        np.median(packets.delay_s[packets.direction == way]) for way in (Direction.DOWNLINK, Direction.UPLINK)
    ]
    assert medians_s == pytest.approx(expected_s, abs=1e-3)


def test_unobserved_spans_cover_late_packets_only():
    sent_s = np.array([[0, 0.1], [1, 1.1], [2, 5.1], [5.2, 5.3], [6.2, 6.3], [9, 9.1]])
    spans = find_unobserved_spans(sent_s, 1.0)
    assert (spans.start_s.tolist(), spans.end_s.tolist()) == ([2.1, 7.2], [5.2, 9.1])
    assert not len(find_unobserved_spans(sent_s[:2], 1.0))


def test_timestamps_match_known_values_across_the_ntp_era():
    assert stamp.encode_timestamp(500_000_000) == NTP_TO_UNIX_S << 32 | 2**31
    after_rollover_ns = (2**32 - NTP_TO_UNIX_S + 3) * 10**9
    assert stamp.decode_timestamp_ns(3 << 32, 0, after_rollover_ns - 10**10) == after_rollover_ns
    assert stamp.decode_timestamp_ns(3 << 32 | 7, stamp.PTP_FORMAT_FLAG, 0) == 3_000_000_007


@contextmanager
def run_reflector(host="127.0.0.1"):
    stop_event = Event()
    with Reflector([Address(host, 0)], 2_000) as reflector:
        thread = Thread(target=reflector.serve_until, args=[stop_event])
        thread.start()
        try:
            yield reflector
        finally:
            stop_event.set()
            thread.join()


def test_reflector_follows_the_layout_and_never_amplifies():
    with run_reflector() as reflector, socket.socket(type=socket.SOCK_DGRAM) as sender:
        sender.settimeout(10)
        for option, value in ((socket.IP_TOS, 184), (socket.IP_TTL, 17), (socket.IP_RECVTOS, 1)):
            sender.setsockopt(socket.IPPROTO_IP, option, value)
        sender.connect(reflector.addresses[0])
        before_s = time.time()
        header = (77).to_bytes(4) + pack_ntp_time(before_s) + b"\x00\x01\xab\xcd"
        reply = b""
        for size in (41, 44, 1_400):
            for ignored in (b"", header, reply):
                sender.send(ignored)
            sender.send(header.ljust(size, b"\0"))
            reply, [(_, _, traffic_class)], _, _ = sender.recvmsg(9_000, 64)
            assert (len(reply), traffic_class[0]) == (size, 184)
            assert (reply[:4], reply[14:16], reply[24:41]) == (
                header[:4],
                b"\xab\xcd",
                header[:14] + b"\0\0\x11",
            )
            assert pack_ntp_time(before_s) <= reply[16:24] <= reply[4:12] <= pack_ntp_time(time.time())
            assert reply[13] > 0
    assert (reflector.counts["reflected"], reflector.counts["invalid"]) == (3, 9)


def test_rate_limit_applies_per_host_and_in_total():
    limiter = RateLimiter(10)
    assert sum(limiter.admit_packet("a", 0) for _ in range(100)) == 10
    assert sum(limiter.admit_packet(str(host), 0) for host in range(100)) == 40
    assert limiter.admit_packet("a", 10**9)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"period_s": None}, "period"),
        ({"device": ""}, "device"),
        ({"targets": {"b": "nowhere"}}, "HOST:PORT"),
        ({"location": "a.csv", "dscp": 4}, "only to a stamp"),
        ({"targets": {str(index): "127.0.0.1:1" for index in range(300)}}, "20,000"),
    ],
)
def test_invalid_probe_settings_are_rejected(settings, message):
    with pytest.raises(ValidationError, match=message):
        SourceSettings(**{"location": "stamp://127.0.0.1", "device": "a", "period_s": 0.01} | settings)


def test_a_suspended_feed_causes_no_downtime(client, shared_daemon):
    def start_command(*arguments):
        return subprocess.Popen(
            [sys.executable, "-m", "airtakt", *arguments, "--json"], stdout=subprocess.PIPE
        )

    def count_packets():
        return sum(flow.packets for flow in get_site_status(client).flows)

    client.update_inventory()
    with start_command("reflect", "--listen", "127.0.0.1:0") as reflector:
        [address] = json.loads(reflector.stdout.readline())["listen"]
        options = ["--period", "10ms", "--delay-bound", "500ms", "--device", "arm", "--lateness", "10s"]
        with start_command(
            "feed", f"stamp://{address}", *options, "--to", shared_daemon.address, "--site", client.site
        ) as feed:
            try:
                wait_until(count_packets)
                feed.send_signal(signal.SIGSTOP)
                time.sleep(1.5)
                packet_count = count_packets()
                feed.send_signal(signal.SIGCONT)
                wait_until(lambda: count_packets() > packet_count + 100)
            finally:
                feed.terminate()
                result = json.loads(feed.stdout.read() or "{}")
                reflector.terminate()
        reflected_count = json.loads(reflector.stdout.readline())["reflected"]
    [flow] = get_site_status(client).flows
    assert (flow.device, flow.direction, flow.downtime_s) == ("arm", "round_trip", 0)
    assert flow.packets == result["records"] == reflected_count


def test_config_source_reports_a_silent_reflector_as_an_outage(start_daemon):
    with run_reflector() as reflector, ScriptedReflector(range(10**5)) as silent:
        config = f"""
            [[sites.default.sources]]
            location = "{silent.location}"
            device = "dead"
            period_s = 0.02
            targets = {{ alive = "{reflector.addresses[0]}" }}
        """ + "".join(
            f'[[sites.default.devices]]\nname = "{name}"\nrole = "urllc"\n'
            "requirement = { delay_bound_s = 0.2, survival_time_s = 0, period_s = 0.02 }\n"
            for name in ("dead", "alive")
        )
        with start_daemon(config) as daemon, daemon.create_client() as client:
            wait_until(lambda: sum(flow.downtime_s for flow in get_site_status(client).flows) > 0.3)
            status = get_site_status(client)
    assert {flow.device: flow.downtime_s > 0 for flow in status.flows} == {"dead": True, "alive": False}
    assert status.sources[0].state == "no reply from dead"


def test_a_clock_step_is_compensated_without_losses(monkeypatch):
    with ScriptedReflector() as reflector:
        monkeypatch.setattr(
            kernel, "read_wall_clock_offset_ns", lambda: -(10**9) * (len(reflector.requests) >= 10)
        )
        packets = collect_packets(reflector.location, 30)
    assert not np.isnan(packets.delay_s).any()
    assert packets.sequence.tolist() == list(range(len(packets)))
    # Only the reported offset stepped, so the compensation appears as a jump.
    assert np.diff(packets.sent_s).max() >= 1


def test_reflector_and_sender_support_ipv6():
    with ExitStack() as stack:
        try:
            reflector = stack.enter_context(run_reflector("::1"))
        except (InputError, OSError):
            pytest.skip("no IPv6 loopback address")
        packets = collect_packets(f"stamp://{reflector.addresses[0]}", 5, dscp=46, lateness_s=10)
    assert (packets.delay_s >= 0).all()


def test_documented_config_loads():
    page = (Path(__file__).parents[3] / "docs/probe.md").read_text()
    [table] = tomllib.loads(page.split("```toml")[1].split("```")[0])["sites"]["hall"]["sources"]
    assert list(SourceSettings(**table).reflectors) == ["robot-1", "robot-2"]
