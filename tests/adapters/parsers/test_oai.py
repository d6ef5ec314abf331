# ruff: noqa: E501  (the lines are as long as the gNB prints them)
from math import nan

import pytest
from tests.support.captures import make_oai_block, make_oai_ue_lines

from airtakt.adapters.ingest import files
from airtakt.core.errors import InputError


def make_approx(values):
    return pytest.approx(values, nan_ok=True)


LAYOUTS = {
    "2022": """UE ID 0 RNTI 4a0f (1/1) PH 49 dB PCMAX 21 dBm, average RSRP -88 (16 meas)
UE 0: CQI 14, RI 2, PMI (0,0)
UE 0: dlsch_rounds {dl}/{dl_retx}/0/0, dlsch_errors 0, pucch0_DTX 108, BLER 0.93539 MCS 17
UE 0: dlsch_total_bytes {dl_bytes}
UE 0: ulsch_rounds {ul}/{ul_retx}/0/0, ulsch_DTX 100, ulsch_errors {lost}, BLER 0.92023 MCS 27
UE 0: ulsch_total_bytes_scheduled 99999, ulsch_total_bytes_received {ul_bytes}
""",
    "2023": """UE RNTI 4a0f (1) PH 49 dB PCMAX 21 dBm, average RSRP -88 (16 meas)
UE 4a0f: CQI 14, RI 2, PMI (0,0)
UE 4a0f: dlsch_rounds {dl}/{dl_retx}/0/0, dlsch_errors 0, pucch0_DTX 108, BLER 0.93539 MCS 17
UE 4a0f: dlsch_total_bytes {dl_bytes}
UE 4a0f: ulsch_rounds {ul}/{ul_retx}/0/0, ulsch_DTX 100, ulsch_errors {lost}, BLER 0.92023 MCS 27
UE 4a0f: ulsch_total_bytes_scheduled 99999, ulsch_total_bytes_received {ul_bytes}
UE 4a0f: LCID 1: 3 bytes TX
""",
    "2025, through a container's log": """gnb | UE RNTI 4a0f CU-UE-ID (none) in-sync PH 0 dB PCMAX 0 dBm, average RSRP -88 (16 meas)
gnb | UE 4a0f: CQI 14, RI 2, PMI (0,0)
gnb | UE 4a0f: UL-RI 1, TPMI 0
gnb | [NR_MAC] UE 4a0f: Received Ack of Msg4. CBRA procedure succeeded!
gnb | [NR_RRC] UE RNTI 4a0f has been reconfigured
gnb | UE 4a0f: dlsch_rounds {dl}/{dl_retx}, dlsch_errors 0, pucch0_DTX 0, BLER 0.00000 MCS (0) 17
gnb | UE 4a0f: ulsch_rounds {ul}/{ul_retx}, ulsch_errors {lost}, ulsch_DTX 0, BLER 0.0 MCS (0) 27 (Qm 6  dB) NPRB 5  SNR 20.5 dB
gnb | UE 4a0f: MAC:    TX      {dl_bytes} RX       {ul_bytes} bytes
gnb | UE 4a0f: LCID 4: TX      220041600 RX        2070380 bytes
""",
    "early 2026": """UE RNTI 4a0f CU-UE-ID 1 in-sync PH 44 dB PCMAX 20 dBm, average RSRP -88 (16 meas)
UE 4a0f: CQI 14, RI 2, PMI (0,0)
UE 4a0f: dlsch_rounds {dl}/{dl_retx}/0/0, dlsch_errors 0, pucch0_DTX 8 (SNR 9.8+1.8 dB), BLER 0.1 MCS (0) 17 CCE fail 6, goodput 0.10 Mbps
UE 4a0f: ulsch_rounds {ul}/{ul_retx}/0/0, ulsch_errors {lost}, ulsch_DTX 21, BLER 0.1 MCS (0) 27 (Qm 4 deltaMCS 0 dB) NPRB 5 SNR 20.5 (+1.6) dB CCE fail 0, goodput 0.01 Mbps
""",
    "late 2026": """UE RNTI 4a0f CU-UE-ID 2 in-sync PH 28 dB PCMAX 24 dBm, average RSRP -88 (8 meas), average SINR -3.-5 (32 meas)
UE 4a0f: CSI [CQI 14 RI 2 PMI (14,1)] SRS [UL-RI 1 TPMI 0]
UE 4a0f: dlsch_rounds {dl}/{dl_retx}/0/0, dlsch_errors 0, pucch0_DTX 5 (SNR 9.8+0.2) RSSI -44.2, BLER 0.1 MCS (1) 17 (Qm 8) CCE fail 3
UE 4a0f: ulsch_rounds {ul}/{ul_retx}/0/0, ulsch_errors {lost}, ulsch_DTX 2, BLER 0.3 MCS (1) 27 (Qm 8 deltaMCS 0) NPRB 5 SNR 20.5 (-1.0) RSSI -39.8 CCE fail 0
UE 4a0f: LCID 1,2,4, goodput DL    0.10 UL    0.01 Mbps
""",
}  # fmt: skip


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_yields_counter_deltas(read_capture, layout):
    increments = {
        "dl": 100,
        "dl_retx": 10,
        "ul": 50,
        "ul_retx": 5,
        "lost": 1,
        "dl_bytes": 16000,
        "ul_bytes": 1600,
    }
    blocks = [LAYOUTS[layout].format(**{name: n * step for name, step in increments.items()}) for n in (7, 8)]
    result = read_capture(make_oai_block(896, blocks[0]) + make_oai_block(0, blocks[1]), cell=3)
    uplink, downlink = result.uplink, result.downlink
    assert (set(result.row_labels), result.context.skipped) == ({"rnti:3:0x4a0f"}, {})
    assert uplink.end_s.tolist() == [0, 1.28]
    assert (uplink.blocks, uplink.block_errors) == (make_approx([nan, 55]), make_approx([nan, 6]))
    assert (downlink.blocks, downlink.block_errors) == (make_approx([nan, 110]), make_approx([nan, 10]))
    assert [uplink.throughput_bps[1], downlink.throughput_bps[1]] == make_approx([1e4, 1e5])
    assert [uplink.mcs[1], downlink.mcs[1], downlink.cqi[1], downlink.rank[1], downlink.rsrp_dbm[1]] == [
        27,
        17,
        14,
        2,
        -88,
    ]
    assert [uplink.sinr_db[1], downlink.sinr_db[1]] == make_approx(
        [nan if layout in ("2022", "2023") else 20.5, nan]
    )
    assert downlink.reference_sinr_db[1] == make_approx(-3.5 if layout == "late 2026" else nan)


def test_stale_values_of_idle_link_are_unmeasured(read_capture):
    result = read_capture(
        make_oai_block(0, make_oai_ue_lines(1))
        + make_oai_block(128, make_oai_ue_lines(2, sync="out-of-sync"))
        + make_oai_block(256, make_oai_ue_lines(2))
    )
    assert (result.uplink.sinr_db, result.uplink.mcs) == (
        make_approx([20.5, nan, nan]),
        make_approx([27, nan, nan]),
    )
    assert (result.downlink.rsrp_dbm, result.uplink.blocks) == (
        make_approx([-88, nan, -88]),
        make_approx([nan, 55, 0]),
    )


def test_missing_value_markers_are_distinguished_from_zeros(read_capture):
    unreported = LAYOUTS["2023"].replace("-88 (16", "0 (0").replace("CQI 14, RI 2", "CQI 0, RI 1")
    downlink = read_capture(
        make_oai_block(
            0,
            unreported.format_map(
                dict.fromkeys(("dl", "dl_retx", "ul", "ul_retx", "lost", "dl_bytes", "ul_bytes"), 0)
            ),
        )
    ).downlink
    assert [downlink.rsrp_dbm[0], downlink.cqi[0], downlink.rank[0], downlink.mcs[0]] == make_approx(
        [nan] * 4
    )
    result = read_capture(
        make_oai_block(0, make_oai_ue_lines(1, snr_db=0.0), "UE 4a0f: CQI 0, RI 1, PMI (0,0)\n")
    )
    assert (result.uplink.sinr_db[0], result.downlink.cqi[0]) == (0, 0)


def test_gnb_restart_yields_no_invalid_counter_delta(read_capture):
    text = "".join(
        make_oai_block(frame, make_oai_ue_lines(step))
        for frame, step in [(0, 500), (128, 501), (512, 1), (640, 2)]
    )
    assert read_capture(text).uplink.blocks == make_approx([nan, 55, nan, 55])


@pytest.mark.parametrize("block_bytes", [333, 2**20])
def test_missing_unframed_duplicate_reordered_and_truncated_blocks(read_capture, block_bytes, monkeypatch):
    monkeypatch.setattr(files, "BLOCK_BYTES", block_bytes)
    block = {
        step: make_oai_block(step * 128 % 1024, make_oai_ue_lines(step), make_oai_ue_lines(step, "0b0b"))
        for step in range(5, 13)
    }
    without_frame_line = block[11].partition("\n")[2]
    result = read_capture(
        block[5]
        + block[7]
        + block[7]
        + block[9]
        + block[8]
        + block[10]
        + without_frame_line
        + block[12][:170]
    )
    first_ue = result.uplink.take(slice(None, None, 2))
    assert (first_ue.end_s, first_ue.blocks) == (
        make_approx([0, 2.56, 5.12, 6.4, 7.68]),
        make_approx([nan, 110, 110, 55, 55]),
    )
    assert first_ue.throughput_bps[1:] == make_approx([1e4] * 4)
    assert result.context.skipped == {"repeated": 4, "malformed": 1}


def test_interleaved_lines_of_two_ues_are_separated(read_capture):
    lines = zip(
        make_oai_ue_lines(1).splitlines(True),
        make_oai_ue_lines(1, "0b0b", snr_db=3.0).splitlines(True),
        strict=True,
    )
    result = read_capture(make_oai_block(0, *(line for pair in lines for line in pair)))
    assert dict(zip(result.row_labels[:2], result.uplink.sinr_db, strict=True)) == {
        "rnti:0:0x4a0f": 20.5,
        "rnti:0:0x0b0b": 3,
    }


def test_stats_snapshots_are_one_second_apart_and_stale_text_is_ignored(read_capture):
    stale_report = make_oai_ue_lines(1, snr_db=1.0)
    result = read_capture(
        make_oai_ue_lines(2) + stale_report[150:] + make_oai_ue_lines(2) + make_oai_ue_lines(3) + stale_report
    )
    assert (result.uplink.end_s.tolist(), result.uplink.sinr_db.tolist()) == ([0, 1], [20.5, 20.5])
    assert result.uplink.throughput_bps[1] == 12_800


def test_duplicate_blocks_are_ignored_and_idle_ue_reports_are_kept(read_capture):
    blocks = [make_oai_block(step * 128 % 1024, make_oai_ue_lines(min(step, 6))) for step in range(1, 20)]
    clean = read_capture("".join(blocks)).uplink
    assert clean.blocks == make_approx([nan] + [55] * 5 + [0] * 13)
    for with_duplicates in (blocks[:5] + blocks[:2] + blocks[5:], blocks * 2):
        uplink = read_capture("".join(with_duplicates)).uplink
        assert (uplink.end_s.tolist(), uplink.blocks) == (clean.end_s.tolist(), make_approx(clean.blocks))


@pytest.mark.parametrize("block_bytes", [333, 2**20])
def test_duplicate_lines_are_ignored(read_capture, block_bytes, monkeypatch):
    monkeypatch.setattr(files, "BLOCK_BYTES", block_bytes)
    lines = "".join(make_oai_block(step * 128, make_oai_ue_lines(step)) for step in (1, 2, 3)).splitlines(
        keepends=True
    )
    result = read_capture("".join(line * 2 for line in lines))
    assert (result.uplink.throughput_bps, result.context.skipped) == (make_approx([nan, 1e4, 1e4]), {})


def make_two_gnb_log(prefixes, rntis):
    return "".join(
        prefix + line
        for step in (1, 2, 3)
        for prefix, rnti, first_frame in zip(prefixes, rntis, (0, 384), strict=True)
        for line in make_oai_block(first_frame + 128 * step, make_oai_ue_lines(step, rnti)).splitlines(True)
    )


@pytest.mark.parametrize("block_bytes", [333, 2**20])
@pytest.mark.parametrize(
    "prefix", ["du{}  | ", "[pod/du{}/gnb] ", "Jun 14 10:00:00 host{} nr-softmodem[7]: "]
)
def test_prefixed_gnbs_get_their_own_timelines_and_cells(read_capture, prefix, block_bytes, monkeypatch):
    monkeypatch.setattr(files, "BLOCK_BYTES", block_bytes)
    result = read_capture(make_two_gnb_log([prefix.format(1), prefix.format(2)], ["4a0f"] * 2))
    assert set(result.row_labels) == {"rnti:0:0x4a0f", "rnti:1:0x4a0f"}
    assert result.uplink.end_s == make_approx([0, 0, 1.28, 1.28, 2.56, 2.56])
    assert result.uplink.throughput_bps[2:] == make_approx([1e4] * 4)


def test_interleaved_gnbs_without_prefix_are_refused(read_capture):
    with pytest.raises(InputError, match="several gNBs"):
        read_capture(make_two_gnb_log(["", ""], ["4a0f", "0b0b"]))


@pytest.mark.parametrize(
    ("counts", "expected_dbm"),
    [
        ((7500, 7512, 7525), [nan] * 3),
        ((4, 16, 29, 41, 41, 3), [-88, -88, nan, nan, nan, -88]),
        ((12, 9, 5, 2, 14, 11, 7, 4, 16), [-88] * 9),
    ],
)
def test_snapshot_means_since_attachment_are_dropped(read_capture, counts, expected_dbm):
    text = "".join(
        make_oai_ue_lines(step).replace("(16 meas", f"({count} meas") for step, count in enumerate(counts, 1)
    )
    assert read_capture(text).downlink.rsrp_dbm == make_approx(expected_dbm)
