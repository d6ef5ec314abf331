import json
from math import nan

import numpy as np
import pytest
from tests.support.captures import START_S, make_cells_frame, make_legacy_frame, make_ue_metrics

from airtakt.adapters.ingest import files
from airtakt.core.errors import InputError

EVENTS = [{"cell_events": {"rnti": 17922, "event_type": "ue_create"}}]
RELEASES = {
    "23.10": lambda s: make_legacy_frame(s, make_ue_metrics(ri=2), indent=2),
    "24.10": lambda s: make_legacy_frame(
        s, make_ue_metrics(ri=2.0, ta_ns="n/a"), cell_metrics={"average_latency": 5}, event_list=EVENTS
    ),
    "25.04": lambda s: make_legacy_frame(
        s, make_ue_metrics(dl_ri=2.0, ul_ri=1.0, avg_crc_delay=None, last_phr=None)
    ),
    "25.10": lambda s: make_cells_frame(s, make_ue_metrics(dl_ri=2.0, ul_ri=1.0, avg_crc_delay=0.0)),
    "wrapped by a logger": lambda s: (
        f'{{"at_ns": 5, "payload": {make_cells_frame(s, make_ue_metrics(dl_ri=2.0))}}}'
    ),
    "sorted keys": lambda s: json.dumps(
        json.loads(make_legacy_frame(s, make_ue_metrics(ri=2), cell_metrics={})), sort_keys=True
    ),
    "printed by Python": lambda s: (
        f"Received JSON: {json.loads(make_legacy_frame(s, make_ue_metrics(ri=2, last_phr=None)))}"
    ),
    "OCUDU": lambda s: make_cells_frame(s, make_ue_metrics(dl_ri=2.0, ue=0, pci=...)),
}


def make_approx(values):
    return pytest.approx(values, nan_ok=True)


@pytest.mark.parametrize("release", RELEASES)
@pytest.mark.parametrize("separator", ["\n", "", " ", "\r\n", ",\n", ", "])
def test_all_releases_yield_same_rows(read_capture, release, separator, monkeypatch):
    monkeypatch.setattr(files, "BLOCK_BYTES", 197)
    text = separator.join(RELEASES[release](offset_s) for offset_s in (0, 0.5, 1))
    result = read_capture(f"[{text}]" if "," in separator else text)
    assert (set(result.row_labels), result.context.records, result.context.skipped) == (
        {"rnti:1:0x4601"},
        3,
        {},
    )
    assert (result.uplink.end_s - START_S).tolist() == [0, 0.5, 1]
    assert set(result.radio.interval_s) == {0.5}
    for table, values in (
        (
            result.uplink,
            {"sinr_db": 21.5, "mcs": 15, "blocks": 50, "block_errors": 2, "buffer_bytes": 40, "cqi": nan},
        ),
        (
            result.downlink,
            {"sinr_db": nan, "mcs": 20, "blocks": 100, "throughput_bps": 5e6, "cqi": 12, "rank": 2},
        ),
    ):
        assert {name: getattr(table, name)[2] for name in values} == make_approx(values)


IDLE = {"ul_mcs": 0, "ul_nof_ok": 0, "ul_nof_nok": 0, "ul_brate": 0.0, "bsr": 0}


@pytest.mark.parametrize(
    "frame",
    [
        make_legacy_frame(0, make_ue_metrics(**IDLE, cqi=0, ri=0, pusch_snr_db=0.0)),
        make_legacy_frame(0, make_ue_metrics(**IDLE, cqi=None, dl_ri=None, ul_ri=None, pusch_snr_db=None)),
        make_legacy_frame(0, make_ue_metrics(**IDLE, cqi=0, pusch_snr_db=7.5)).replace("7.5", "-nan"),
        make_cells_frame(0, make_ue_metrics(**IDLE, cqi=..., dl_ri=1.0, ul_ri=1.0, pusch_snr_db=...)),
        make_cells_frame(0, make_ue_metrics(**IDLE, cqi=-1, pusch_snr_db=-99.9000015258789)),
        make_cells_frame(0, make_ue_metrics(**IDLE, cqi=-1, dl_ri=1.0, ul_ri=1.0, pusch_snr_db=...)),
    ],
)
def test_missing_value_markers_are_distinguished_from_zeros(read_capture, frame):
    result = read_capture(frame)
    uplink, downlink = result.uplink, result.downlink
    assert [
        uplink.sinr_db[0],
        uplink.mcs[0],
        uplink.rank[0],
        downlink.cqi[0],
        downlink.rank[0],
    ] == make_approx([nan] * 5)
    assert [uplink.blocks[0], uplink.throughput_bps[0], uplink.buffer_bytes[0]] == [0, 0, 0]
    assert not result.context.skipped


def test_cqi_and_mcs_can_be_zero(read_capture):
    downlink = read_capture(make_cells_frame(0, make_ue_metrics(cqi=0, dl_mcs=0))).downlink
    assert (downlink.cqi[0], downlink.mcs[0]) == (0, 0)


def test_out_of_range_value_does_not_affect_other_values(read_capture):
    result = read_capture(
        make_cells_frame(
            0, make_ue_metrics(cqi=1835), make_ue_metrics(rnti=2, dl_bs="full"), make_ue_metrics(rnti=70_000)
        )
    )
    assert (result.downlink.cqi, result.downlink.buffer_bytes) == (
        make_approx([nan, 12]),
        make_approx([900, nan]),
    )
    assert result.context.skipped == {"impossible value": 3}


@pytest.mark.parametrize("separator", ["\n", ""])
def test_truncated_duplicate_and_reordered_frames(read_capture, separator):
    frames = [make_legacy_frame(second, make_ue_metrics(cqi=second + 1)) for second in range(5)]
    result = read_capture(
        separator.join(
            [frames[0][40:], frames[3], frames[1], frames[2][:90], frames[1], frames[4], frames[0][:30]]
        )
    )
    assert result.downlink.cqi.tolist() == [2, 4, 5]
    assert result.context.skipped == {"malformed": 3, "repeated": 1}


def test_cells_are_distinguished_and_load_is_averaged_over_slots(read_capture):
    frame = json.loads(make_cells_frame(0, make_ue_metrics(), pdsch_prbs_used_per_tdd_slot_idx=[12, 8, 0, 0]))
    frame["cells"].append({"cell_metrics": {"pci": 7}, "ue_list": [make_ue_metrics(pci=7)]})
    other_layer = '{"buffer_pool": {"size": 1}, "timestamp": "2025-06-15T15:06:40.100"}'
    result = read_capture("\n".join(['{"cmd": "metrics_subscribe"}', other_layer, json.dumps(frame)]))
    assert (set(result.row_labels), result.context.skipped) == ({"rnti:1:0x4601", "rnti:7:0x4601"}, {})
    assert (result.cells.cell.tolist(), result.cells.direction.tolist(), result.cells.used_prbs.tolist()) == (
        [1],
        [1],
        [5],
    )


def test_capture_without_devices_raises_input_error(read_capture):
    with pytest.raises(InputError, match="connected, no devices"):
        read_capture(make_cells_frame(0) + make_cells_frame(1))


def test_frame_after_truncation_behind_a_key_is_read(read_capture):
    frames = [make_legacy_frame(second, make_ue_metrics(), indent=1) for second in range(3)]
    result = read_capture(frames[0] + frames[1].partition('"rnti":')[0] + '"rnti":' + frames[2])
    assert (result.context.records, result.context.skipped) == (2, {"malformed": 1})


def test_text_between_frames_is_counted(read_capture):
    frames = [make_cells_frame(second, make_ue_metrics()) for second in range(2)]
    result = read_capture(f"Connected\n{frames[0]}\nConnection lost\nConnected\n{frames[1]}\n")
    assert (result.context.records, result.context.skipped) == (2, {"unrecognized": 3})


def test_fdd_cell_has_links_but_no_load(read_capture):
    result = read_capture(make_cells_frame(0, make_ue_metrics(), average_latency=5))
    assert (len(result.radio), len(result.cells), result.context.skipped) == (2, 0, {})


@pytest.mark.parametrize("offsets_s", [(0, 0), (0, 0.003), (0, 0.3), (0, 0.9), (0, 0.2, 0.7)])
@pytest.mark.parametrize("is_interleaved", [True, False])
def test_gnbs_with_equal_pci_and_rnti_are_refused(read_capture, offsets_s, is_interleaved):
    reports = [(second + offset_s, gnb) for gnb, offset_s in enumerate(offsets_s) for second in range(5)]
    frames = [
        make_legacy_frame(time_s, make_ue_metrics(pusch_snr_db=10 + gnb))
        for time_s, gnb in (sorted(reports) if is_interleaved else reports)
    ]
    with pytest.raises(InputError, match="several gNBs report rnti:1:0x4601"):
        read_capture("\n".join(frames))


@pytest.mark.parametrize("seed", range(5))
def test_dropouts_and_jitter_of_one_gnb_are_accepted(read_capture, seed):
    rng = np.random.default_rng(seed)
    times_s = (np.arange(200) + rng.normal(0, 0.01, 200))[rng.random(200) < 0.6].tolist()
    result = read_capture("\n".join(make_legacy_frame(time_s, make_ue_metrics()) for time_s in times_s))
    assert len(result.uplink) == len(times_s)
