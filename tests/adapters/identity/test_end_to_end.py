"""A daemon reads mock gNBs and a mock core on loopback. A link's SINR is the number of its true UE."""

import json
import re
import shlex
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path
from threading import RLock

import pytest
from tests.support.captures import wait_until
from tests.support.mock_gnb import find_free_udp_port
from tests.support.mock_network import MockNetwork, format_imsi
from tests.support.mock_servers import MockAmarisoft, MockSiteServers
from typer.testing import CliRunner

from airtakt.adapters.ingest.sources import TelemetrySource
from airtakt.adapters.recording import read_events
from airtakt.adapters.settings import SourceSettings
from airtakt.cli.main import app
from airtakt.core.rounds import RoundRequest
from airtakt.core.telemetry import Telemetry

DOCS = Path(__file__).parents[3] / "docs"
RANS = ("ocudu", "oai", "amarisoft")
EXPECTED_SINR_DB = {"agv": 27, "agv-camera": 27, "press": 2}
DEVICES = f"""
    recording = {{ path = "SITE.arrows" }}
    devices = [
        {{ name = "agv", role = "urllc", requirement = {{ delay_bound_s = 0.02, survival_time_s = 0 }}, bindings = [{{ label = "imsi:{format_imsi(27)}" }}] }},
        {{ name = "agv-camera", role = "learner", bindings = [{{ label = "imsi:{format_imsi(27)}" }}] }},
        {{ name = "press", role = "learner", bindings = [{{ label = "ip:10.45.0.3" }}] }},
    ]
"""  # noqa: E501


@pytest.fixture
def start_servers(tmp_path):
    with ExitStack() as stack:

        def start_site_servers(ran):
            network = MockNetwork(ran, reuses_rntis=True)
            for ue in (27, 2, 9):
                network.attach_ue(ue)
            (tmp_path / ran).mkdir()
            return stack.enter_context(MockSiteServers(network, tmp_path / ran))

        yield start_site_servers


def get_site_status(daemon, site):
    with daemon.create_client(site) as client:
        return client.status().sites[0]


def wait_for_links(daemon, site, cell=None):
    """Wait until every device has a current link, optionally in `cell`. Fails on any wrong SINR."""

    def has_all_links():
        status = get_site_status(daemon, site)
        links = {device.name: device.link for device in status.devices if device.link.HasField("age_s")}
        assert {name: link.uplink_sinr_db for name, link in links.items()}.items() <= EXPECTED_SINR_DB.items()
        current = [link for link in links.values() if link.age_s == 0 and cell in (None, link.cell)]
        return len(current) == len(EXPECTED_SINR_DB) and status

    return wait_until(has_all_links)


def test_devices_keep_their_links_when_a_gnb_restart_swaps_rntis(
    start_servers, start_daemon, airtakt, tmp_path
):
    servers = {ran: start_servers(ran) for ran in RANS}
    config = "".join(servers[ran].render_site_config(ran, DEVICES.replace("SITE", ran)) for ran in RANS)
    daemon = start_daemon(config + "[sites.replay]")
    for ran, site in servers.items():
        status = wait_for_links(daemon, ran)
        assert [entry.identity for entry in status.unbound] == [f"imsi:{format_imsi(9)} ip:10.45.0.4"]
        assert not status.unresolved
        with site.lock:
            site.network.restart_gnb(site.gnb)
            for ue in (2, 27, 9, 13):
                site.network.attach_ue(ue, cell=2)
            site.network.hand_over_within_gnb(2)
            site.network.hand_over_within_gnb(2)
    for ran in RANS:
        wait_until(lambda ran=ran: format_imsi(13) in str(get_site_status(daemon, ran).unbound))
        wait_for_links(daemon, ran, None if ran == "oai" else 2)
    assert daemon.get_metric("airtakt_radio_sinr_db", site="oai", role="urllc") == 27
    with daemon.create_client("ocudu") as client:
        assert client.plan_round(RoundRequest(run="job", round=0, min_updates=1)).devices == ("agv-camera",)

    servers["ocudu"].core.replies["ue-info"] = (200, b"{}")
    wait_until(lambda: daemon.get_metric("airtakt_identity_input_up", site="ocudu", input="amf") == 0)
    assert "the reply is empty" in airtakt("status", "--to", daemon.address, "--site", "ocudu", as_json=False)
    for text in (daemon.scrape(), daemon.read_log()):
        assert not any(secret in text for secret in ("0010100000000", "10.45.0.", "Traceback"))
    assert set(servers["amarisoft"].server.requests) == {"config_get", "stats", "ue_get"}

    wait_until(
        lambda: any(hasattr(each.event, "decision") for each in read_events(tmp_path / "ocudu.arrows"))
    )
    replay = airtakt("feed", tmp_path / "ocudu.arrows", "--to", daemon.address, "--site", "replay")
    assert (replay["rounds"], replay["same_plans"]) == (1, 1)
    for ran in RANS:
        batches = [
            each.event
            for each in read_events(tmp_path / f"{ran}.arrows")
            if isinstance(each.event, Telemetry)
        ]
        pairs = {
            (batch.identities[index].partition(" ")[0], sinr_db)
            for batch in batches
            for index, sinr_db in zip(batch.radio.device, batch.radio.sinr_db, strict=True)
            if batch.identities[index] and sinr_db > 0
        }
        assert pairs == {(f"imsi:{format_imsi(ue)}", ue) for ue in (27, 2, 9, 13)}


def test_rnti_binding_expires_at_a_gnb_restart_and_stays_expired(
    start_servers, start_daemon, airtakt, tmp_path
):
    site = start_servers("ocudu")
    config = f"""
        [sites.default]
        sources = [{{ name = "gnb", location = "{site.location}" }}]
        devices = [{{ name = "near", role = "learner", bindings = [{{ label = "rnti:1:0x4601" }}] }}]
    """
    daemon = start_daemon(config, state_dir=tmp_path / "state")
    wait_until(lambda: daemon.get_metric("airtakt_radio_sinr_db", device="near") == 27)
    with site.lock:
        site.network.restart_gnb(site.gnb)
        site.network.attach_ue(2)
    wait_until(lambda: daemon.get_metric("airtakt_radio_sinr_db", device="rnti:1:0x4601") == 2)
    assert daemon.get_metric("airtakt_radio_sinr_db", device="near") == 27
    assert daemon.get_metric("airtakt_device_unresolved", device="near", reason="gnb_restarted") == 1
    with daemon.create_client() as client:
        reasons = client.plan_round(RoundRequest(run="job", round=0, min_updates=1)).reasons
    assert "identity: no radio link is identified for near" in reasons

    daemon.process.send_signal(signal.SIGKILL)
    daemon.process.wait()
    edited = config.replace('0x4601" }', '0x4601" }, { label = "camera 7" }')
    daemon = start_daemon(edited, state_dir=tmp_path / "state")
    assert "bind it again" in airtakt("status", "--to", daemon.address, as_json=False)
    airtakt("devices", "--bind", "near=rnti:1:0x4601", "--to", daemon.address)
    wait_until(lambda: daemon.get_metric("airtakt_radio_sinr_db", device="near") == 2)
    assert not get_site_status(daemon, "default").unresolved


@pytest.mark.parametrize(
    ("password", "expected"), [("secret", ""), ("other", "rejected"), (None, "password_file")]
)
def test_amarisoft_authentication(tmp_path, password, expected):
    network, password_file = MockNetwork("amarisoft"), password and tmp_path / "password"
    network.attach_ue(27)
    if password_file:
        password_file.write_text(f"{password}\n")
    server = MockAmarisoft(network.gnbs[0], RLock(), "secret")
    source = TelemetrySource(
        SourceSettings(location=server.url, format="amarisoft", password_file=password_file)
    )
    with ThreadPoolExecutor(1) as executor, closing(source.iter_batches()) as batches:
        first_batch = executor.submit(next, batches, None)
        wait_until(lambda: expected in source.state if expected else first_batch.done())
        source.stop()
        batch = first_batch.result()
    server.stop()
    if not expected:
        assert (batch.names, batch.radio.amf_ue_id[0], batch.radio.mcs.tolist()) == (
            ("rnti:1:0x4601",),
            1,
            [25.5, 26],
        )
        assert batch.cells.used_prbs.tolist() == [26.5, 53]


def test_init_then_doctor_finds_each_missing_input(start_servers, tmp_path):
    site, path = start_servers("ocudu"), tmp_path / "airtakt.toml"
    options = ["--ran", "ocudu", "--ran-location", site.location, "--gnb-log", site.log_path]
    options += ["--amf", site.core.url, "--smf", site.core.url, "--learner", "press=ip:10.45.0.3"]

    def run_command(*arguments):
        result = CliRunner().invoke(app, [*map(str, arguments), "--json"], catch_exceptions=False)
        return result.exit_code, {
            check["subject"]: check for check in json.loads(result.stdout).get("checks", ())
        }

    assert run_command("init", path, *options)[0] == 0
    exit_code, checks = run_command("doctor", path, "--timeout", "50s")
    assert (exit_code, {check["status"] for check in checks.values()}) == (0, {"ok"})
    assert checks["amf"]["detail"] == "gNB IDs: 411; UEs: 3 connected, 0 idle"
    assert checks["radio links"]["detail"] == "1 of 1 devices"

    site.core.replies["pdu-info"], site.server.is_json_enabled = (400, b"Bad Request\n"), False
    path.write_text(path.read_text().replace("gnb.log", "other.log"))
    exit_code, checks = run_command("doctor", path, "--timeout", "0.5s")
    assert exit_code == 1
    for subject, remedy in {
        "smf": "2.7.7",
        "source gnb": "enable_json",
        "log of gnb": "log.filename",
    }.items():
        assert (checks[subject]["status"], remedy in checks[subject]["remedy"]) == ("failed", True)


def test_guide_leads_to_named_devices_and_availability(
    start_servers, start_daemon, airtakt, spawn_python, tmp_path
):
    """Runs the pages' commands, with the default addresses replaced by those of the mocks."""
    site, port, path = start_servers("ocudu"), find_free_udp_port(), tmp_path / "airtakt.toml"
    spawn_python("-m", "airtakt", "reflect", "--listen", f"127.0.0.1:{port}")
    pages = "".join((DOCS / page).read_text() for page in ("real-networks.md", "identity.md"))
    lines = "".join(re.findall(r"```sh\n(.*?)```", pages, re.DOTALL)).replace("\\\n", "").splitlines()
    init, doctor, serve, status, *others = (
        shlex.split(line.replace(path.name, str(path)))[1:] for line in lines
    )
    addresses = ["--ran-location", site.location, "--gnb-log", site.log_path, "--amf", site.core.url]
    airtakt(*init, *addresses, "--smf", site.core.url)
    path.write_text(path.read_text().replace("10.45.0.2:862", f"127.0.0.1:{port}"))
    assert {check["status"] for check in airtakt(*doctor, "--timeout", "50s")["checks"]} == {"ok"}
    assert serve == ["serve", str(path)]
    daemon = start_daemon(path.read_text())

    def has_links_and_availability():
        [result] = airtakt(*status, "--to", daemon.address)["sites"]
        links = {device["name"]: device["link"]["uplink_sinr_db"] for device in result["devices"]}
        return links == {"agv": 27, "agv-lidar": 27, "camera-1": 2} and result["flows"]

    assert wait_until(has_links_and_availability)[0]["device"] == "agv"
    for arguments in others:
        assert airtakt(*arguments, "--to", daemon.address)
