# ruff: noqa: E501, RUF001  (the lines are as the tools print them)
"""Ping output in other locales, with prefixes, with several targets, and as a live stream."""

from datetime import UTC, datetime
from math import nan
from random import Random

import numpy as np
import pytest
from tests.support.captures import START_S, merge_batches

from airtakt.adapters.ingest import sources
from airtakt.adapters.parsers.context import ParseContext
from airtakt.adapters.parsers.ping.parser import parse_blocks
from airtakt.adapters.settings import SourceSettings
from airtakt.core.errors import InputError

HEADER = "PING 10.0.0.7 (10.0.0.7) 56(84) bytes of data.\n"


def make_reply(sequence, delay_ms=10.0, address="10.0.0.7", sent_s=None):
    prefix = "" if sent_s is None else f"[{START_S + sent_s + delay_ms / 1e3:.6f}] "
    return f"{prefix}64 bytes from {address}: icmp_seq={sequence % 2**16} ttl=64 time={delay_ms} ms\n"


def make_summary(sent_count, received_count, host="10.0.0.7"):
    return (
        f"\n--- {host} ping statistics ---\n{sent_count} packets transmitted, {received_count} received, "
        f"0% packet loss, time {200 * (sent_count - 1)}ms\nrtt min/avg/max/mdev = 1/2/3/4 ms\n"
    )


@pytest.fixture
def count_packets(write, airtakt):
    """Return the packet and loss counts of each device, asserting that no line is skipped."""

    def inspect_content(content, *options):
        result = airtakt("inspect", write(content, "robot.txt"), *options)
        assert result["skipped"] == 0
        return {
            entry["name"]: (entry["flows"][0]["packets"], entry["flows"][0]["lost"])
            for entry in result["devices"]
        }

    return inspect_content


# The header, a reply, a failure and the totals, and the console's code page.
WINDOWS_LOCALES = {
    "French": ("Envoi d\u2019une requ\u00eate 'Ping'  {} avec 32 octets de donn\u00e9es\u00a0:", "R\u00e9ponse de {}\u00a0: octets=32 temps={} ms TTL=64", "D\u00e9lai d\u2019attente de la demande d\u00e9pass\u00e9.", "Paquets\u00a0: envoy\u00e9s = 4, re\u00e7us = 2, perdus = 2 (perte 50%),", "cp1252"),
    "German": ("Ping wird ausgeführt für {} mit 32 Bytes Daten:", "Antwort von {}: Bytes=32 Zeit={}ms TTL=64", "PING: Fehler bei der Übertragung. Allgemeiner Fehler.", "Pakete: Gesendet = 4, Empfangen = 2, Verloren = 2\n    (50% Verlust),", "cp850"),
    "Spanish": ("Haciendo ping a {} con 32 bytes de datos:", "Respuesta desde {}: bytes=32 tiempo<{}m TTL=64", "Tiempo de espera agotado para esta solicitud.", "Paquetes: enviados = 4, recibidos = 2, perdidos = 2\n    (50% perdidos),", "cp850"),
    "Russian": ("Обмен пакетами с {} по с 32 байтами данных:", "Ответ от {}: число байт=32 время={}мс TTL=64", "Превышен интервал ожидания для запроса.", "Пакетов: отправлено = 4, получено = 2, потеряно = 2", "cp866"),
    "Japanese": ("{} に ping を送信しています 32 バイトのデータ:", "{} からの応答: バイト数 =32 時間 ={}ms TTL=64", "要求がタイムアウトしました。", "パケット数: 送信 = 4、受信 = 2、損失 = 2 (50% の損失)、", "cp932"),
    "Chinese": ("正在 Ping {} 具有 32 字节的数据:", "来自 {} 的回复: 字节=32 时间={}ms TTL=64", "请求超时。", "数据包: 已发送 = 4，已接收 = 2，丢失 = 2 (50% 丢失)，", "gbk"),
}  # fmt: skip


@pytest.mark.parametrize("locale", WINDOWS_LOCALES)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", None])
@pytest.mark.parametrize("address", ["10.0.0.7", "fd00::7"])
def test_windows_ping_is_read_in_any_locale_and_encoding(read_capture, locale, encoding, address):
    header, reply, failure, totals, code_page = WINDOWS_LOCALES[locale]
    reply = reply.removesuffix(" TTL=64") if ":" in address else reply
    lines = [header.format(address), reply.format(address, 7), failure, reply.format(address, 9), failure]
    result = read_capture("\r\n".join([*lines, "", f"    {totals}", ""]).encode(encoding or code_page))
    assert result.packets.delay_s == pytest.approx([0.007, nan, 0.009, nan], nan_ok=True)
    assert result.context.skipped == {}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (HEADER + "64 字节，来自 10.0.0.7: icmp_seq=2 ttl=64 时间=12.1 毫秒\n已发送 3 个包， 已接收 1 个包, 66% 包丢失, 耗时 2002 毫秒\n", (3, 2)),
        (HEADER + make_reply(1) + make_reply(2).replace("ms", "ms (BAD CHECKSUM!)") + make_summary(2, 1), (2, 1)),
        ("PING fd00::7 (fd00::7) from fd00::1 tun0: 56 data bytes\n" + make_reply(1, address="fd00::7"), (1, 0)),
        ("PING6(56=40+8+8 bytes) fd00::1 --> fd00::7\n16 bytes from fd00::7, icmp_seq=1 hlim=64 time=3.1 ms\n", (2, 1)),
        ("HPING a (tun0 10.0.0.7): S set, 40 headers + 0 data bytes\nlen=40 ip=10.0.0.7 ttl=64 seq=1 win=0 rtt=9.0 ms\n", (2, 1)),
        ("Pinging 10.0.0.7 with 32 bytes of data:\n3 iterations (warmup 1) ping test:\nReply from 10.0.0.7: 9.10ms\nRequest timed out.\n", (2, 1)),
        (HEADER + make_summary(11, 0), (11, 11)),
        (HEADER + make_reply(1) + "ping: sendmsg: Network is unreachable\n" * 3, (4, 3)),
        ("".join(f"ue-1  | {line}" for line in (HEADER + make_reply(2) + make_summary(3, 1)).splitlines(True)), (3, 2)),
        ("".join(f"Jun 14 10:00:0{n} plc ping[7]: {line}" for n, line in enumerate([HEADER, make_reply(2)])), (2, 1)),
        ("Reply from fe80::7%12: time<1ms\nReply from fe80::7%12: Destination host unreachable.\n", (2, 1)),
        ("Risposta da 10.0.0.7: byte=32 durata=3ms TTL=64\n    Pacchetti: Trasmessi = 2, Ricevuti = 1,\n    Persi = 1 (50% persi),\n", (2, 1)),
    ],
    ids=["Chinese", "checksum", "IPv6 interface", "BSD IPv6", "hping3", "PsPing", "no reply", "send errors", "container log", "syslog", "zone index", "wrapped totals"],
)  # fmt: skip
def test_dialect_yields_packet_and_loss_counts(count_packets, text, expected):
    assert count_packets(text) == {"robot": expected}


@pytest.mark.parametrize("has_timestamps", [False, True])
def test_fping_counts_trailing_losses_and_dead_hosts(count_packets, has_timestamps):
    outcomes = {"a.lan": ["64 bytes, 9.0 ms", "timed out", "timed out"], "b.lan": ["timed out"] * 3}
    lines = [
        f"[{START_S + number}.50000] " * has_timestamps
        + f"{host} : [{number}], {results[number]} (9.0 avg, 0% loss)\n"
        for number in range(3)
        for host, results in outcomes.items()
    ]
    assert count_packets("".join(lines)) == {"a.lan": (3, 2), "b.lan": (3, 3)}


def test_fping_summary_and_delay_list_give_losses(count_packets):
    reply = "a.lan : [0], 84 bytes, 9.0 ms (9.0 avg, 0% loss)\n"
    assert count_packets(reply + "a.lan : xmt/rcv/%loss = 5/1/80%\n") == {"a.lan": (5, 4)}
    assert count_packets("a.lan : 9.0 - 8.0\nb.lan : - - -\n") == {"a.lan": (3, 1), "b.lan": (3, 3)}
    assert count_packets(reply + "a.lan : 9.0 -\n") == {"a.lan": (2, 1)}


@pytest.mark.parametrize(
    "prefix",
    [
        "[%Y-%m-%d %H:%M:%S.%f] ",
        "%Y-%m-%dT%H:%M:%S.%f+00:00 ",
        "%d.%m.%Y %H:%M:%S,%f - ",
        "%m/%d/%Y %I:%M:%S.%f %p - ",
        "%a %b %d %H:%M:%S.%f UTC %Y: ",
        "%b %d %H:%M:%S.%f ",
        "%H:%M:%S.%f ",
        "%s%f ",
    ],
)
def test_date_prefix_gives_send_times_across_midnight(read_capture, prefix):
    start_s = datetime(2025, 3, 4, 23, 59, 59, tzinfo=UTC).timestamp()
    lines = [f"{datetime.fromtimestamp(start_s + 0.4 * n, UTC):{prefix}}{make_reply(n)}" for n in (1, 2, 4)]
    result = read_capture(HEADER + "".join(lines))
    assert (np.diff(result.packets.sent_s), result.context.notes) == (pytest.approx([0.4, 0.8], abs=1e-5), {})


def test_whole_second_prefixes_keep_faster_pings_in_order(read_capture):
    lines = [f"2025-06-14 10:00:{n // 5:02} {make_reply(n, delay_ms=10 + 7 * (n % 3))}" for n in range(5, 40)]
    assert np.diff(read_capture("".join(lines)).packets.sent_s) == pytest.approx([0.2] * 34, abs=0.01)


def test_windows_timeout_is_timed_from_previous_line(read_capture):
    outcomes = {
        0: "Reply from 10.0.0.7: bytes=32 time=0ms TTL=64",
        5: "Request timed out.",
        10: "Request timed out.",
    }
    text = "".join(
        f"14/06/2025 10:00:{s:02} - {line}\n" for s, line in (outcomes | {11: outcomes[0]}).items()
    )
    sent_s = read_capture(text).packets.sent_s
    assert sent_s - sent_s[0] == pytest.approx([0, 1, 5, 11])


@pytest.mark.parametrize("is_interleaved", [False, True])
def test_targets_are_separate_devices(count_packets, read_capture, is_interleaved):
    runs = [
        [
            HEADER.replace("10.0.0.7", host),
            *(make_reply(n, address=host) for n in numbers),
            make_summary(4, 3, host),
        ]
        for host, numbers in (("10.0.0.7", (1, 2, 3)), ("10.0.0.8", (1, 3, 4)))
    ]
    text = "".join(map("".join, zip(*runs, strict=True) if is_interleaved else runs))
    assert count_packets(text) == {"10.0.0.7": (4, 1), "10.0.0.8": (4, 1)}
    with pytest.raises(InputError, match="omit --device"):
        read_capture(text, device="robot")


@pytest.mark.parametrize("lost_count", [32_000, 40_000, 65_535, 200_000])
def test_outage_longer_than_half_the_sequence_range_counts_in_full(read_capture, lost_count):
    numbers = [*range(1, 51), *range(52 + lost_count, 100 + lost_count)]
    text = HEADER + "".join(make_reply(n, sent_s=n / 100) for n in numbers)
    assert read_capture(text).packets.sequence.tolist() == numbers


def test_restart_without_header_is_not_a_loss(count_packets):
    numbers = [40_000, 40_001, 40_002, 1, 2, 3, 1, 2]
    text = "".join(make_reply(n, sent_s=index * 2) for index, n in enumerate(numbers))
    assert count_packets(text) == {"robot": (8, 0)}


def test_run_without_replies_takes_its_time_from_other_runs(read_capture):
    answered = HEADER + make_reply(1, sent_s=0) + make_reply(2, sent_s=0.2) + make_summary(2, 2)
    sent_s = read_capture(HEADER + make_summary(2, 0) + answered + HEADER + make_summary(2, 0)).packets.sent_s
    assert sent_s - START_S == pytest.approx([-0.4, -0.2, 0, 0.2, 0.4, 0.6], abs=0.02)


@pytest.mark.parametrize(
    "text",
    [
        HEADER + make_reply(1) + make_reply(3) + make_summary(3, 3),
        HEADER + make_reply(1) + make_reply(4) + make_summary(3, 2),
        "a.lan : [0], 84 bytes, 9.0 ms (9.0 avg, 0% loss)\na.lan : xmt/rcv/%loss = 5/2/60%\n",
        "Reply from 10.0.0.7: bytes=32 time=9ms TTL=64\n    Packets: Sent = 5, Received = 1, Lost = 4 (80% loss),\n",
    ],
)
def test_mismatch_with_summary_is_refused(read_capture, text):
    with pytest.raises(InputError, match=r"summary of .* states \d sent and \d received, but the lines show"):
        read_capture(text)


def test_unrecognized_lines_are_counted_and_are_not_losses(read_capture):
    result = read_capture(f"$ ping robot\n{HEADER}{make_reply(1)}The door was opened.\n{make_reply(2)}^C\n")
    assert (result.packets.sequence.tolist(), result.context.skipped) == ([1, 2], {"unrecognized": 2})


def read_live_ping(monkeypatch, delays_ms, period_s, line_count_per_read):
    """Stream the output of `ping -D -O`, and return the batches and the parse context. None is a loss."""
    events = []
    for number, delay_ms in enumerate(delays_ms, 1):
        sent_s = number * period_s
        if delay_ms is not None:
            events.append((sent_s + delay_ms / 1e3, make_reply(number, delay_ms, sent_s=sent_s)))
        if delay_ms is None or delay_ms / 1e3 > period_s:
            events.append(
                (
                    sent_s + period_s,
                    f"[{START_S + sent_s + period_s:.6f}] no answer yet for icmp_seq={number}\n",
                )
            )
    lines = [HEADER, *(line for _, line in sorted(events))]
    blocks = [
        "".join(lines[n : n + line_count_per_read]).encode()
        for n in range(0, len(lines), line_count_per_read)
    ]
    monkeypatch.setattr(sources, "open_transport", lambda *_: iter(blocks))
    source = sources.TelemetrySource(SourceSettings(location="-", device="robot"))
    return list(source.iter_batches()), source.parse_context


@pytest.mark.parametrize("line_count_per_read", [1, 7, 300])
@pytest.mark.parametrize("loss_rate", [0, 0.2])
def test_live_ping_slower_than_its_interval_reports_each_request_once(
    monkeypatch, line_count_per_read, loss_rate
):
    random = Random(line_count_per_read)
    delays_ms = [None if random.random() < loss_rate else random.randrange(15, 90) for _ in range(150)]
    delays_ms += [None] * 150 * bool(loss_rate) + [35]
    batches, context = read_live_ping(monkeypatch, delays_ms, 0.01, line_count_per_read)
    packets = merge_batches(batches, context).packets
    assert packets.sequence.tolist() == list(range(1, len(delays_ms) + 1))
    assert packets.delay_s * 1e3 == pytest.approx(np.array(delays_ms, float), nan_ok=True)
    assert packets.sent_s - START_S == pytest.approx(packets.sequence / 100, abs=1e-5)


def test_live_outage_is_reported_while_it_lasts(monkeypatch):
    batches, _ = read_live_ping(monkeypatch, [10] * 5 + [None] * 30, 0.1, 1)
    loss_counts = [np.isnan(batch.packets.delay_s).sum() for batch in batches]
    assert (sum(loss_counts), max(loss_counts) <= 11) == (30, True)


def test_requests_in_flight_at_interrupt_are_not_losses(read_capture):
    lines = [f"[{START_S + (n + 1) / 100:.6f}] no answer yet for icmp_seq={n}\n" for n in range(1, 5)]
    result = read_capture(HEADER + "".join(lines) + make_reply(1, 35.0, sent_s=0.01))
    assert (result.packets.sequence.tolist(), result.context.skipped) == ([1], {"still in flight": 3})


@pytest.mark.parametrize("step_s", [-600, 600])
def test_live_losses_are_reported_promptly_after_a_clock_step(step_s):
    lines = [HEADER] + [make_reply(n, sent_s=n / 10 + step_s * (n > 12)) for n in range(1, 80) if n % 10]
    settings = SourceSettings(location="-", device="robot")
    tables = list(parse_blocks(map(str.encode, lines), settings, ParseContext()))
    assert max(len(table) for block in tables for table in block) <= 11
