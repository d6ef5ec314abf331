"""Tests of the irtt, nlmt and ping parsers."""

import gzip
import json
from math import nan

import pytest
from tests.support.captures import START_S

from airtakt.adapters.ingest import files
from airtakt.core.errors import InputError


def make_approx(values):
    return pytest.approx(values, nan_ok=True, abs=1e-6, rel=0)


def make_irtt_json(loss_states, **json_options):
    def make_trip(sequence, lost):
        client = {"receive": {}, "send": {"wall": START_S * 10**9 + sequence * 10**7, "monotonic": 5}}
        delay = (
            {"receive": 4_000_000, "rtt": 11_000_000, "send": 7_000_000} if lost in ("false", False) else {}
        )
        return {"seqno": sequence, "lost": lost, "timestamps": {"client": client}, "delay": delay, "ipdv": {}}

    trips = [make_trip(*entry) for entry in enumerate(loss_states)]
    return json.dumps(
        {"version": {"irtt": "0.9.1"}, "stats": {"rtt": {"n": 2}}, "round_trips": trips}, **json_options
    )


LOSS_STATES = ["false", "true_up", "true_down", "true", False]


@pytest.mark.parametrize("json_options", [{}, {"indent": 4}, {"sort_keys": True}])
@pytest.mark.parametrize("block_bytes", [150, 2**20])
def test_irtt_defaults_to_round_trip_delays(read_capture, json_options, block_bytes, monkeypatch):
    monkeypatch.setattr(files, "BLOCK_BYTES", block_bytes)
    result = read_capture(
        gzip.compress(make_irtt_json(LOSS_STATES, **json_options).encode()),
        format="irtt" if block_bytes < 999 else None,
    )
    assert result.packets.delay_s == make_approx([0.011, nan, nan, nan, 0.011])
    assert result.packets.sent_s - START_S == make_approx([0, 0.01, 0.02, 0.03, 0.04])
    assert (result.context.format, result.packets.direction[0], result.context.skipped) == ("irtt", 2, {})


@pytest.mark.parametrize(
    ("direction", "delay_s", "lost_at_s"), [("uplink", 0.007, 0.01), ("downlink", 0.004, 0.02)]
)
def test_irtt_one_way_excludes_losses_in_opposite_direction(read_capture, direction, delay_s, lost_at_s):
    packets = read_capture(make_irtt_json(LOSS_STATES), direction=direction).packets
    assert packets.delay_s == make_approx([delay_s, nan, nan, delay_s])
    assert packets.sent_s - START_S == make_approx([0, lost_at_s, 0.03, 0.04])
    assert (packets.sequence == -1).all()


def test_truncated_irtt_keeps_complete_records(read_capture):
    result = read_capture(make_irtt_json(["false"] * 5)[:-60])
    assert (result.context.records, result.context.skipped) == (4, {"malformed": 1})


def test_irtt_with_fewer_records_than_its_stats_is_refused(read_capture):
    text = make_irtt_json(["false"] * 5).replace('"stats": {', '"stats": {"packets_sent": 5, ')
    assert read_capture(text).context.records == 5
    with pytest.raises(InputError, match="state 5 packets, but it contains 4"):
        read_capture(text[:-60])


def test_irtt_without_server_timestamps_rejects_one_way_direction(read_capture):
    with pytest.raises(InputError, match="no one-way delays"):
        read_capture(
            make_irtt_json(["false", "true"]).replace('"send": 7000000', '"other": 0'), direction="uplink"
        )


def test_nlmt_yields_uplink_packets_and_skips_empty_records(read_capture):
    sent = {"client": {"send": {"wall": START_S * 10**9}}}
    trips = [{"seqno": 0, "timestamps": sent, "delay": {"send": -2_000_000}}]
    trips.append({"seqno": 1, "timestamps": {"client": {"send": {}}}, "delay": {}})
    result = read_capture(json.dumps({"oneway_trips": trips, "packet_length": 100}))
    assert (result.context.format, result.packets.direction.tolist()) == ("nlmt", [0])
    assert (result.context.clock_offset_s, result.context.skipped) == (-0.002, {"empty": 1})


# Five pings, of which the first, the third and the last are lost.
PING_OUTPUTS = {
    "iputils": """PING upf (10.45.0.1) 56(84) bytes of data.
64 bytes from upf (10.45.0.1): icmp_seq=2 ttl=64 time=12.5 ms
64 bytes from upf (10.45.0.1): icmp_seq=2 ttl=64 time=14.1 ms (DUP!)
From 10.45.0.2 icmp_seq=3 Destination Host Unreachable
64 bytes from upf (10.45.0.1): icmp_seq=4 ttl=64 time=30 ms

--- upf ping statistics ---
5 packets transmitted, 2 received, +1 duplicates, +1 errors, 60% packet loss, time 4000ms
rtt min/avg/max/mdev = 12.500/18.867/30.000/7.899 ms
""",
    "iputils -D -O": """PING 10.45.0.1 (10.45.0.1) 56(84) bytes of data.
[1750000001.000000] no answer yet for icmp_seq=1
[1750000001.012500] 64 bytes from 10.45.0.1: icmp_seq=2 ttl=64 time=12.5 ms
[1750000003.000000] no answer yet for icmp_seq=3
[1750000003.030000] 64 bytes from 10.45.0.1: icmp_seq=4 ttl=64 time=30.0 ms
[1750000005.000000] no answer yet for icmp_seq=5
""",
    "iputils in German": """PING fd00::1(fd00::1) 56 Datenbytes
64 Bytes von fd00::1: icmp_seq=2 ttl=64 Zeit=12,5 ms
64 Bytes von fd00::1: icmp_seq=4 ttl=64 Zeit=30,0 ms

--- fd00::1 ping-Statistik ---
5 Pakete übertragen, 2 empfangen, 60% Paketverlust, Zeit 4000ms
""",
    "BusyBox": """PING 10.45.0.1 (10.45.0.1): 56 data bytes
64 bytes from 10.45.0.1: seq=1 ttl=64 time=12.500 ms
64 bytes from 10.45.0.1: seq=3 ttl=64 time=30.000 ms

--- 10.45.0.1 ping statistics ---
5 packets transmitted, 2 packets received, 60% packet loss
""",
    "macOS": """PING 10.45.0.1 (10.45.0.1): 56 data bytes
Request timeout for icmp_seq 0
64 bytes from 10.45.0.1: icmp_seq=1 ttl=64 time=12.500 ms
Request timeout for icmp_seq 2
64 bytes from 10.45.0.1: icmp_seq=3 ttl=64 time=30.000 ms
Request timeout for icmp_seq 4
""",
    "Windows": """
Pinging 10.45.0.1 with 32 bytes of data:
Request timed out.
Reply from 10.45.0.1: bytes=32 time=12.5ms TTL=64
Reply from 10.45.0.2: Destination host unreachable.
Reply from 10.45.0.1: bytes=32 time=30ms TTL=64
General failure.

Ping statistics for 10.45.0.1:
    Packets: Sent = 5, Received = 3, Lost = 2 (40% loss),
Approximate round trip times in milli-seconds:
    Minimum = 12ms, Maximum = 30ms, Average = 21ms
""".replace("\n", "\r\n"),
    "fping": """10.45.0.1 : [0], timed out (NaN avg, 100% loss)
10.45.0.1 : [1], 64 bytes, 12.5 ms (12.5 avg, 50% loss)
10.45.0.1 : [2], timed out (12.5 avg, 66% loss)
10.45.0.1 : [3], 64 bytes, 30.0 ms (21.2 avg, 50% loss)
10.45.0.1 : [4], timed out (21.2 avg, 60% loss)
""",
}


@pytest.mark.parametrize("dialect", PING_OUTPUTS)
def test_all_ping_dialects_yield_same_availability(write, airtakt, dialect):
    result = airtakt("inspect", write(PING_OUTPUTS[dialect]), "--delay-bound", "50ms")
    (flow,) = result["devices"][0]["flows"]
    assert (result["format"], flow["direction"], flow["packets"], flow["lost"]) == (
        "ping",
        "round_trip",
        5,
        3,
    )
    # Outages from 0.05 to 1.0125 s and from 2.05 to 3.03 s; the trace ends at the last deadline, 4.05 s.
    assert flow["availability"] == pytest.approx(1 - (0.9625 + 0.98) / 4.05, abs=1e-6)


def make_reply(sequence, timestamp=""):
    return f"{timestamp}64 bytes from 10.45.0.1: icmp_seq={sequence} ttl=64 time=10.0 ms\n"


def test_ping_interval_is_read_from_summary_or_settings(read_capture):
    text = make_reply(1) + make_reply(2) + make_reply(3)
    summary = "3 packets transmitted, 3 received, 0% packet loss, time 40ms\n"
    assert read_capture(text + summary).packets.sent_s == make_approx([0.02, 0.04, 0.06])
    assert read_capture(text, period_s=0.5).packets.sent_s == make_approx([0.5, 1, 1.5])
    assert "1 s apart" in read_capture(text).context.notes["period"]


def test_ping_sequence_is_unwrapped_and_continues_across_runs(read_capture):
    header = "PING a (10.45.0.1) 56(84) bytes of data.\n"
    packets = read_capture(
        make_reply(65535) + make_reply(1) + make_reply(0) + header + make_reply(1) + make_reply(2)
    ).packets
    assert packets.sequence.tolist() == packets.sent_s.tolist() == [65535, 65536, 65537, 65538, 65539]


def test_late_reply_is_not_lost_and_truncated_reply_is_skipped(read_capture):
    text = "[100.01] no answer yet for icmp_seq=1\n" + make_reply(1, "[100.01] ") + make_reply(2, "[100.02] ")
    result = read_capture(text + make_reply(3, "[100.03] ")[:-6])
    assert (result.packets.delay_s.tolist(), result.context.skipped) == ([0.01, 0.01], {"malformed": 1})


def test_ping_without_replies_is_total_loss(read_capture):
    text = "PING a (10.45.0.1) 56(84) bytes of data.\n\n"
    text += "3 packets transmitted, 0 received, 100% packet loss, time 2000ms\n"
    packets = read_capture(text).packets
    assert (packets.sent_s, packets.delay_s) == (make_approx([1, 2, 3]), make_approx([nan] * 3))


def test_replies_without_times_raise_input_error(read_capture):
    with pytest.raises(InputError, match="omit -q"):
        read_capture(
            "PING a (10.45.0.1) 56(84) bytes of data.\n3 packets transmitted, 3 received, 0% packet loss\n"
        )


def test_duplicated_timestamped_run_is_deduplicated(read_capture):
    assert read_capture(PING_OUTPUTS["iputils -D -O"] * 2).packets.sequence.tolist() == [1, 2, 3, 4, 5]


def test_ping_output_with_ansi_escapes_and_no_break_spaces_is_parsed(read_capture):
    text = PING_OUTPUTS["iputils"].replace("4000ms", "40ms").replace("5 packets", "\x1b[1m5\u00a0packets")
    assert read_capture(text.replace("\n", "\r")).packets.sent_s == make_approx(
        [0.01, 0.02, 0.03, 0.04, 0.05]
    )
