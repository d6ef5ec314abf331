import asyncio
import json
from contextlib import aclosing

import pytest
from tests.support.captures import make_ue_metrics
from tests.support.mock_network import MockNetwork
from tests.support.mock_servers import MockOpen5gs

from airtakt.adapters.identity.ocudu_log import OcuduLogParser, OcuduLogReader
from airtakt.adapters.identity.open5gs import CoreApiError, Open5gsClient, parse_addresses, parse_ue
from airtakt.adapters.identity.settings import CoreSettings
from airtakt.adapters.ingest.sources import TelemetrySource
from airtakt.adapters.parsers import srsran
from airtakt.adapters.parsers.context import ParseContext
from airtakt.adapters.settings import SourceSettings
from airtakt.core.telemetry import Radio, Telemetry

ATTACH_LOG = """\
2026-06-09T12:40:01.1 [CU-CP   ] [I] ue=3 c-rnti=0x4604: UE created
2026-06-09T12:40:01.2 [DU-MNG  ] [I] ue=3 rnti=0x4699 proc="UE Create": Procedure started....
2026-06-09T12:40:01.3 [NGAP    ] [I] Tx PDU ue=3 ran_ue=7: InitialUEMessage
2026-06-09T12:40:01.4 [NGAP    ] [I] Rx PDU ue=3 ran_ue=7 amf_ue=12: DownlinkNASTransport
2026-06-09T12:40:01.5 [CU-CP-E1] [I] Tx PDU ue=3 cu_cp_ue=9: BearerContextSetupRequest
"""


@pytest.fixture(scope="module")
def core():
    network = MockNetwork("oai")
    for ue in range(1, 231):
        network.attach_ue(ue)
    network.release_ue(230)
    server = MockOpen5gs(network)
    yield server
    server.stop()


def fetch_ues(url):
    async def fetch_and_close():
        async with aclosing(Open5gsClient()) as client:
            return await client.fetch_ues(url)

    return asyncio.run(fetch_and_close())


def list_ids(connections):
    return {rnti: (each.ran_ue_id, each.amf_ue_id) for rnti, each in connections.items()}


def test_all_pages_are_read(core):
    ues = fetch_ues(core.url)
    assert [ue.ran_ue_id for ue in ues] == [*range(1, 230), -1]
    assert ues[0].imsi_label == "imsi:001010000000001"


@pytest.mark.parametrize(
    ("status", "body", "message"),
    [
        (200, b"{}", "empty"),
        (200, b"[]", "empty"),
        (200, b'{"items":[],"pager":{"truncated":true}}', "truncated"),
        (200, b'{"items":[{"supi":"imsi-001010000000001","cm_', "not a complete page"),
        (200, b'{"items":[{"supi":1}],"pager":{}}', "not a complete page"),
        (200, b" " * 2**22 + b"{}", "exceeds"),
        (400, b"Bad Request\n", "HTTP status 400"),
        (302, b"", "HTTP status 302"),
    ],
    ids=range(8),
)
def test_unusable_reply_fails_the_poll_without_quoting_it(core, monkeypatch, status, body, message):
    monkeypatch.setitem(core.replies, "ue-info", (status, body))
    with pytest.raises(CoreApiError, match=message) as raised:
        fetch_ues(core.url)
    assert "00101000" not in str(raised.value)


def test_unauthenticated_ue_and_ipv6_session():
    assert list(parse_ue({"suci": "suci-0-001-01", "cm_state": "connected", "gnb": {}})) == []
    item = {
        "supi": "001010000000001",
        "pdu": [{"ipv4": "10.45.0.9", "ipv6": "2001:db8:cafe:9::9"}, {"psi": 2}],
    }
    assert [each.ip_label for each in parse_addresses(item)] == ["ip:10.45.0.9", "ip:2001:db8:cafe:9::"]


@pytest.mark.parametrize("text", ["127.0.0.5", "127.0.0.5:9090", "http://127.0.0.5:9090/ue-info"])
def test_forms_of_the_core_address(text):
    assert CoreSettings(type="open5gs", amf=text).amf == "http://127.0.0.5:9090"


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        ([], {0x4604: (7, 12)}),
        (['[CU-CP   ] [I] ue=3: "UE Removal Routine" finalized'], {}),
        (["[NGAP    ] [I] Tx PDU: NGSetupRequest"], {}),
        (["[CU-CP   ] [I] ue=3 c-rnti=0x4610: UE created (RRC Resume)"], {0x4610: (7, 12)}),
        (["[CU-CP   ] [I] ue=3 c-rnti=0x4610: UE created"], {}),
        (["[CU-CP   ] [I] ue=4 c-rnti=0x4604: UE created"], {}),
        (
            [
                "[CU-CP   ] [I] ue=4 c-rnti=0x4605: UE created",
                "[CU-CP-E1] [I] Tx PDU ue=4 cu_cp_ue=9 cu_up_ue=9: BearerContextModificationRequest",
            ],
            {0x4605: (7, 12)},
        ),
        (
            [
                "[CU-CP   ] [I] ue=4 c-rnti=0x4605: UE created",
                "[NGAP    ] [I] Tx PDU ue=4 ran_ue=7 amf_ue=12: UplinkNASTransport",
            ],
            {0x4605: (7, 12)},
        ),
        (
            [
                "[CU-CP   ] [I] ue=4 c-rnti=0x4605: UE created",
                "[CU-CP-E1] [I] Tx PDU ue=4 cu_cp_ue=9: BearerContextSetupRequest",
                "[CU-CP-E1] [I] Tx PDU ue=4 cu_cp_ue=9 cu_up_ue=9: BearerContextModificationRequest",
            ],
            {0x4604: (7, 12)},
        ),
    ],
)
def test_ocudu_log_in_blocks_of_any_size(lines, expected):
    text = (ATTACH_LOG + "".join(f"{line}\n" for line in lines)).encode()
    for block_size in (7, len(text)):
        parser = OcuduLogParser()
        for start in range(0, len(text), block_size):
            parser.parse_block(text[start : start + block_size])
        assert list_ids(parser.get_connections()) == expected


def test_ocudu_log_that_is_replaced_by_a_longer_one(tmp_path):
    reader = OcuduLogReader(tmp_path / "gnb.log")
    reader.path.write_text(ATTACH_LOG)
    assert list_ids(reader.read_connections()) == {0x4604: (7, 12)}
    reader.path.write_text(ATTACH_LOG.replace("4604", "4601").replace("=3", "=0").replace("=7", "=0") * 2)
    assert list_ids(reader.read_connections()) == {0x4601: (0, 12)}
    reader.path.write_text("")
    assert reader.read_connections() == {}


def test_udp_frames_show_a_restart_when_a_known_rnti_is_created():
    context, flags = ParseContext(), []
    event = {"cell_events": {"rnti": 0x4601, "event_type": "ue_create"}}
    frames = [
        json.dumps(
            {"timestamp": 1, "ue_list": [{"ue_container": make_ue_metrics()}], "event_list": events}
        ).encode()
        for events in ([event], [], [event])
    ]
    for _ in srsran.parse_blocks(frames, SourceSettings(location="udp://127.0.0.1:55555"), context):
        flags.append(context.has_ran_restarted)
    assert flags[:3] == [False, False, True]


def test_oai_captures_have_their_ngap_ids(reference_dir):
    source = TelemetrySource(
        SourceSettings(location=str(reference_dir / "captures/oai/gnb_stdout_2025-02.log"))
    )
    [batch] = source.iter_batches()
    pairs = {
        (batch.names[index], ran_ue_id)
        for index, ran_ue_id in zip(batch.radio.device, batch.radio.ran_ue_id, strict=True)
    }
    assert pairs == {("rnti:0:0x9dcc", 1), ("rnti:0:0xa199", 2)}


def test_unbound_subscriber_labels_are_not_exported(site):
    radio = Radio(device=[0, 1], direction=[1, 1], end_s=[1, 1], interval_s=[1, 1], cqi=[7, 7])
    names = ("imsi:1010123456002", "rnti:1:0x4601")
    site.client.report(
        Telemetry(source="ran", epoch=0, sequence=0, complete_until_s=1, names=names, radio=radio)
    )
    assert [site.get_metric("radio_cqi", device=name) for name in names] == [None, 7]
