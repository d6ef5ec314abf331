"""Tests of live sources (mock gNBs, followed files), in the daemon's config and with `airtakt feed`."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import pytest
from tests.support.captures import (
    START_S,
    TRACE_AVAILABILITY,
    make_cells_frame,
    make_legacy_frame,
    make_oai_block,
    make_oai_ue_lines,
    make_trace,
    make_ue_metrics,
    wait_until,
)
from tests.support.mock_gnb import MockGnb, find_free_udp_port, send_datagram

from airtakt.adapters.ingest.sources import TelemetrySource
from airtakt.adapters.settings import SourceSettings
from airtakt.core.errors import InputError
from airtakt.core.rounds import RoundRequest
from airtakt.daemon.process import DaemonProcess

CONFIG = """
[sites.ws]
sources = [{{ name = "gnb", location = "{url}" }}]

[sites.udp]
sources = [{{ name = "gnb", location = "udp://127.0.0.1:{port}" }}]
devices = [{{ name = "cam", role = "learner", bindings = [{{ label = "rnti:1:0x4601", source = "gnb" }}] }}]

[sites.stats]
sources = [{{ location = "nrMAC_stats.log", follow = true }}]

[sites.log]
sources = [{{ location = "gnb.log", follow = true, cell = 2 }}]

[sites.growing]
sources = [{{ location = "growing.csv", follow = true, lateness_s = 0 }}]
[[sites.growing.devices]]
name = "growing"
role = "urllc"
requirement = {{ delay_bound_s = 0.02, survival_time_s = 0 }}

[sites.files]
sources = [
    {{ location = "custom_columns.csv", device = "arm", columns = {{ sent = "wann" }} }},
    {{ location = "empty.csv" }},
]
[[sites.files.devices]]
name = "arm"
role = "urllc"
requirement = {{ delay_bound_s = 0.02, survival_time_s = 0.01 }}
"""


@pytest.fixture(scope="module")
def configured_daemon(tmp_path_factory):
    """A shared daemon with one configured site per test."""
    directory, gnb, port = tmp_path_factory.mktemp("site"), MockGnb(), find_free_udp_port()
    (directory / "custom_columns.csv").write_text(make_trace().replace("sent", "wann") + "100,17")
    (directory / "empty.csv").touch()
    (directory / "daemon.toml").write_text(CONFIG.format(url=gnb.url, port=port))
    with DaemonProcess(directory / "daemon.toml") as daemon:
        daemon.directory, daemon.gnb, daemon.port = directory, gnb, port
        yield daemon
        assert "Traceback" not in daemon.read_log()
    gnb.stop()


def get_sources(daemon, site):
    with daemon.create_client(site) as client:
        return client.status().sites[0].sources


def wait_for_state(daemon, site, state):
    wait_until(lambda: get_sources(daemon, site)[0].state.startswith(state))


def wait_for_metric(daemon, site, name, value, **labels):
    wait_until(lambda: daemon.get_metric(f"airtakt_{name}", site=site, **labels) == pytest.approx(value))


def test_websocket_source_binds_device_and_reconnects_after_drop_and_restart(configured_daemon, airtakt):
    gnb, target_options = configured_daemon.gnb, ("--to", configured_daemon.address, "--site", "ws")
    gnb.send(make_cells_frame(0))
    wait_for_state(configured_daemon, "ws", "connected, no devices")
    assert "connected, no devices" in airtakt("status", *target_options, as_json=False)

    gnb.send(make_cells_frame(1, make_ue_metrics(cqi=5)))
    wait_for_metric(configured_daemon, "ws", "radio_cqi", 5, device="rnti:1:0x4601")
    assert [entry["label"] for entry in airtakt("status", *target_options)["sites"][0]["unbound"]] == [
        "rnti:1:0x4601"
    ]
    airtakt("devices", "--bind", "cam=rnti:1:0x4601", *target_options)
    [status] = airtakt("status", *target_options)["sites"]
    assert (status["unbound"], status["devices"][0]["link"]["cqi"]) == ([], 5)
    assert {entry["coverage"] for entry in status["inputs"]} == {"measured", "derived", "missing"}

    gnb.drop_connections()
    gnb.send(make_cells_frame(2, make_ue_metrics(cqi=6))[:50])
    gnb.send(make_cells_frame(2, make_ue_metrics(cqi=6)))
    wait_for_metric(configured_daemon, "ws", "radio_cqi", 6, device="rnti:1:0x4601")
    assert configured_daemon.get_metric("airtakt_radio_cqi", site="ws", device="cam") == 5
    assert get_sources(configured_daemon, "ws")[0].skipped == {"malformed": 1}

    gnb.stop()
    wait_for_state(configured_daemon, "ws", "reconnecting")
    gnb.start()
    gnb.send(
        make_cells_frame(0, make_ue_metrics(cqi=7)).replace("2025", "2024")
    )  # The restart also reset its clock.
    wait_for_metric(configured_daemon, "ws", "radio_cqi", 7, device="rnti:1:0x4601")
    airtakt("devices", "--bind", "cam=rnti:1:0x4601", *target_options)
    with configured_daemon.create_client("ws") as client:
        plan = client.plan_round(RoundRequest(run="job", round=0, min_updates=1))
    assert (plan.devices, plan.fallback) == (("cam",), "")


def test_udp_source_handles_split_lost_duplicate_datagrams_and_gnb_restart(configured_daemon):
    wait_for_state(configured_daemon, "udp", "listening")
    send_datagram(configured_daemon.port, '{"other": 1}')
    wait_for_state(configured_daemon, "udp", "connected, nothing readable")
    send_datagram(configured_daemon.port, make_legacy_frame(0))
    wait_for_state(configured_daemon, "udp", "connected, no devices")
    frames = [make_legacy_frame(second, make_ue_metrics(cqi=second), indent=2) for second in range(5)]
    for text in (frames[1][:99], frames[1][99:], frames[2][:99], frames[4], frames[4], frames[3]):
        send_datagram(configured_daemon.port, text)
    wait_until(lambda: get_sources(configured_daemon, "udp")[0].rows == 8)
    assert configured_daemon.get_metric("airtakt_radio_cqi", site="udp", device="cam") == 4
    assert get_sources(configured_daemon, "udp")[0].skipped == {"malformed": 2}

    send_datagram(
        configured_daemon.port,
        make_legacy_frame(-START_S + 9, make_ue_metrics(cqi=9), make_ue_metrics(rnti=0x4602)),
    )
    wait_for_metric(configured_daemon, "udp", "radio_cqi", 9, device="rnti:1:0x4601")
    assert configured_daemon.get_metric("airtakt_unbound_labels", site="udp") == 2


def test_stats_file_is_reread_after_each_rewrite(configured_daemon):
    path, steps = configured_daemon.directory / "nrMAC_stats.log", count(1000)
    wait_for_state(configured_daemon, "stats", "waiting for the file")

    def rewrite_until(snr_db, mode, *other_rntis):
        def rewrite_file():
            step = next(steps)
            with path.open(mode) as file:
                file.write(
                    make_oai_ue_lines(step, snr_db=snr_db)
                    + "".join(make_oai_ue_lines(step, rnti) for rnti in other_rntis)
                )
            return (
                configured_daemon.get_metric("airtakt_radio_sinr_db", site="stats", device="rnti:0:0x4a0f")
                == snr_db
            )

        wait_until(rewrite_file)

    rewrite_until(11.5, "w", "0b0b")
    rewrite_until(-3.5, "r+")  # Without truncation, the detached UE's lines remain at the end.
    steps = count(1)  # The gNB has restarted and reassigned the same RNTI.
    rewrite_until(8.5, "w")
    rewrite_until(9.5, "w")
    blocks = configured_daemon.get_metric(
        "airtakt_radio_blocks", site="stats", device="rnti:0:0x4a0f", direction="uplink"
    )
    assert blocks in range(55, 55 * next(steps), 55)


def test_log_is_followed_across_frame_wraparound_and_rotation(configured_daemon):
    path, uplink_labels = (
        configured_daemon.directory / "gnb.log",
        {"device": "rnti:2:0x4a0f", "direction": "uplink"},
    )
    wait_for_state(configured_daemon, "log", "waiting for the file")
    path.write_text(make_oai_block(768) + make_oai_block(896, make_oai_ue_lines(1)))
    wait_for_metric(configured_daemon, "log", "radio_sinr_db", 20.5, **uplink_labels)
    with path.open("a") as file:
        file.write(make_oai_block(0, make_oai_ue_lines(3)))
    wait_for_metric(configured_daemon, "log", "radio_throughput_bps", 2e4, **uplink_labels)
    path.rename(path.with_suffix(".1"))
    path.write_text(make_oai_block(128, make_oai_ue_lines(4)))
    wait_for_metric(configured_daemon, "log", "radio_throughput_bps", 1e4, **uplink_labels)


def test_appended_trace_rows_are_ingested(configured_daemon):
    wait_for_state(configured_daemon, "growing", "waiting for the file")
    text = make_trace()
    with (configured_daemon.directory / "growing.csv").open("w", buffering=1) as file:
        for chunk, packet_count in ((text[:700], text[:700].count("\n") - 1), (text[700:], 100)):
            file.write(chunk)
            file.flush()
            wait_for_metric(configured_daemon, "growing", "urllc_packets_total", packet_count)
    assert configured_daemon.get_metric(
        "airtakt_urllc_downtime_seconds_total", site="growing"
    ) == pytest.approx(0.015, abs=1e-6)


def test_configured_file_is_ingested_although_another_source_fails(configured_daemon):
    wait_until(
        lambda: [entry.state[:5] for entry in get_sources(configured_daemon, "files")] == ["ended", "faile"]
    )
    wait_for_metric(configured_daemon, "files", "urllc_availability_ratio", TRACE_AVAILABILITY, device="arm")
    assert configured_daemon.get_metric("airtakt_source_skipped_records_total", site="files") == 1
    assert "the input is empty" in get_sources(configured_daemon, "files")[1].state


def test_feed_reports_state_survives_daemon_restart_and_exits_cleanly(
    gnb, spawn_python, start_daemon, tmp_path
):
    daemon = start_daemon(state_dir=tmp_path / "state")
    feed = spawn_python(
        "-m", "airtakt", "feed", gnb.url, "--to", daemon.address, "--role", "learner", "--json"
    )
    gnb.send(make_cells_frame(0))
    assert any("connected, no devices" in line for line in feed.stderr)
    gnb.send(make_cells_frame(1, make_ue_metrics(cqi=5)))
    wait_for_metric(daemon, "default", "radio_cqi", 5)

    daemon.stop()
    gnb.drop_connections()
    gnb.send(make_cells_frame(2, make_ue_metrics(cqi=6)))
    daemon = start_daemon(state_dir=tmp_path / "state", listen=daemon.address)
    wait_for_metric(daemon, "default", "radio_cqi", 6)

    feed.send_signal(signal.SIGINT)
    result = json.loads(feed.communicate(timeout=60)[0])
    assert (feed.returncode, result["records"], result["entered"]) == (0, 2, ["rnti:1:0x4601"])
    assert get_sources(daemon, "default")[0].state == "ended"


def test_unanswered_pings_on_stdin_accrue_downtime(site, spawn_python):
    target_options = ("--to", site.address, "--site", site.name)
    feed = spawn_python(
        "-m", "airtakt", "feed", "-", "--device", "agv", "--delay-bound", "50ms", *target_options
    )
    feed.stdin.write("PING 10.45.0.2 (10.45.0.2) 56(84) bytes of data.\n")
    for number in (1, 2):
        feed.stdin.write(
            f"[{START_S + number}.01] 64 bytes from 10.45.0.2: icmp_seq={number} ttl=64 time=10 ms\n"
        )
    for number in range(3, 9):
        feed.stdin.write(f"[{START_S + number + 1}.00] no answer yet for icmp_seq={number}\n")
    feed.stdin.flush()
    wait_until(lambda: site.get_metric("urllc_downtime_seconds_total", device="agv"))
    feed.communicate(timeout=60)
    assert site.get_metric("urllc_availability_ratio") == pytest.approx(1 - 5 / 7.05, abs=1e-6)


@pytest.mark.parametrize(
    ("block", "message"), [(b"", "the input is empty"), (b"Frame.Slot 0.0\n", "no devices")]
)
def test_stdin_without_records_raises_input_error(monkeypatch, block, message):
    monkeypatch.setattr("airtakt.adapters.ingest.sources.open_transport", lambda *_: iter([block]))
    with pytest.raises(InputError, match=message):
        list(TelemetrySource(SourceSettings(location="-")).iter_batches())


def test_rejected_subscription_is_reported_and_retried(gnb):
    gnb.is_json_enabled = False
    source = TelemetrySource(SourceSettings(location=gnb.url))
    with ThreadPoolExecutor(1) as executor:
        first_batch = executor.submit(next, source.iter_batches(), None)
        try:
            wait_until(lambda: "rejected the subscription with 'Unknown command type" in source.state)
            gnb.is_json_enabled = True
            gnb.send(make_cells_frame(0, make_ue_metrics()))
            assert len(first_batch.result(60).radio) == 2
        finally:
            source.stop()
