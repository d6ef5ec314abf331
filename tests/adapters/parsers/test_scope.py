from math import nan

import pytest

HEADER = (
    "Timestamp,IMSI,RNTI,,dl_mcs,dl_n_samples,dl_buffer [bytes],tx_brate downlink [Mbps],tx_pkts downlink,"
    "tx_errors downlink (%),dl_cqi,,ul_mcs,ul_n_samples,rx_brate uplink [Mbps],rx_pkts uplink,ul_sinr,"
    "sum_granted_prbs\n"
)
SCOPE_CSV = HEADER + (
    "1750000000000,1010123456002,70,,12.5,33,800,1.5,40,5,9,,11,42,0.25,12,35.5,1000\n"
    "1750000000500,1010123456002,70,,0,0,0,0,0,0,0.1,,0,0,0,0,0,0\n"
    "1750000001000,1010123456002,70,,0,9,0,0.01,4,0,8,,0,3,0.1,1,0,5\n"
    "1750000900000,1010123456002,71,,1,9,0,0.01,4,0,8,,1,3,0.2,1,3,5\n"
)


@pytest.mark.parametrize("text", [SCOPE_CSV, SCOPE_CSV.replace(",", ";").replace(".", ",").upper()])
def test_units_are_converted_and_missing_markers_are_distinguished_from_zeros(read_capture, text):
    result = read_capture(text)
    assert (result.context.format, result.context.skipped) == ("scope", {})
    for values, expected in [
        (result.uplink.sinr_db, [35.5, nan, nan, 3]),
        (result.uplink.mcs, [11, nan, nan, 1]),
        (result.uplink.throughput_bps, [2.5e5, 0, nan, 2e5]),
        (result.downlink.mcs, [12.5, nan, 0, 1]),
        (result.downlink.cqi, [9, nan, 8, 8]),
        (result.downlink.block_errors, [2, 0, 0, 0]),
        (result.downlink.buffer_bytes, [800, 0, 0, 0]),
        (result.downlink.prbs, [2, 0, 0.01, 0.01]),
    ]:
        assert values == pytest.approx(expected, nan_ok=True)


def test_label_and_report_period_persist_across_reconnection(read_capture):
    result = read_capture(SCOPE_CSV)
    assert (set(result.row_labels), set(result.radio.interval_s)) == ({"imsi:1010123456002"}, {0.5})


def test_ue_without_imsi_is_labelled_by_rnti(read_capture):
    assert set(read_capture(SCOPE_CSV.replace("1010123456002", "0")).row_labels) == {
        "rnti:0:0x0046",
        "rnti:0:0x0047",
    }
