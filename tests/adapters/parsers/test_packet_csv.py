from math import nan
from random import Random

import numpy as np
import pytest
from tests.support.captures import START_S, make_trace

from airtakt.adapters.ingest import files, ordering
from airtakt.core.errors import InputError
from airtakt.core.telemetry import Direction


def get_approx_delays_ms(result):
    return pytest.approx((result.packets.delay_s * 1e3).tolist(), nan_ok=True)


@pytest.mark.parametrize(
    "text",
    [
        "tx_time,rx_time\n1750000000.00,1750000000.02\n1750000000.01,\n1750000000.02,1750000000.02\n",
        "tx_time,rx_time\n1750000000.00,1750000000.02\n1750000000.01,0\n1750000000.02,1750000000.02\n",
        "sent_ms,received_ms\n100,120\n110,-1\n120,120\n",
        "sent_ms,received_ms,delay_ms\n100,120,20\n110,,0\n120,120,0\n",
        "sent_ms,received_ms,delay\n100,120,20000\n110,,\n120,120,0\n",
        "time,latency_ms\n0.1,20\n0.11,-1\n0.12,0\n",
        "time,latency_ms\n0.1,20\n0.11,timeout\n0.12,0\n",
        "time,latency_ms,lost\n0.1,20,false\n0.11,0,TRUE\n0.12,0,false\n",
        "time,latency_ms,received\n0.1,20,1\n0.11,0,0\n0.12,0,1\n",
        "time,latency_ms,status\n0.1,20,ok\n0.11,999,lost\n0.12,0,ok\n",
    ],
)
def test_loss_markers_parse_as_loss_and_zero_as_delay(read_capture, text):
    result = read_capture(text)
    assert get_approx_delays_ms(result) == [20, nan, 0]
    assert not result.context.skipped


def test_send_time_is_derived_from_arrival_or_period(read_capture):
    assert read_capture("arrival,delay_ms\n0.52,20\n0.61,10\n").packets.sent_s == pytest.approx([0.5, 0.6])
    assert read_capture("seq,delay_ms\n5,20\n6,10\n", period_s=0.1).packets.sent_s == pytest.approx(
        [0.5, 0.6]
    )


def test_summary_row_is_skipped_and_device_names_are_unicode_normalized(read_capture):
    result = read_capture("ue,time_ms,delay_ms\nS\u00fcd,10,1\nSu\u0308d,20,2\nTotal,30,3\n")
    assert (result.row_labels, result.context.skipped) == (["S\u00fcd"] * 2, {"malformed": 1})


def test_column_mapping_accepts_names_and_numbers(read_capture):
    named = read_capture(
        "wann;wie lang\n500;20\n600;10\n",
        columns={"sent": "Wann", "delay": "wie lang"},
        time_unit="ms",
        delay_unit="ms",
    )
    numbered = read_capture("0.5,20\n0.6,10\n", columns={"sent": "1", "delay": "2"}, delay_unit="ms")
    for result in (named, numbered):
        assert result.packets.sent_s.tolist() == [0.5, 0.6]
        assert get_approx_delays_ms(result) == [20, 10]


def test_device_and_direction_are_read_from_columns_file_name_or_settings(read_capture):
    result = read_capture("ue,dir,time_s,delay_ms\nagv,UL,0.1,1\nagv,Downlink,0.2,1\n007,round-trip,0.3,1\n")
    assert (result.row_labels, result.packets.direction.tolist()) == (["agv", "agv", "007"], [0, 1, 2])
    result = read_capture("time_s,rtt_ms\n0.1,1\n", file="press.csv")
    assert (result.row_labels, result.packets.direction[0]) == (["press"], Direction.ROUND_TRIP)
    result = read_capture("time_s,ul_delay_ms,dl_delay_ms\n0.1,1,2\n", device="arm", direction="downlink")
    assert (result.row_labels, result.packets.direction[0], get_approx_delays_ms(result)) == (
        ["arm"],
        Direction.DOWNLINK,
        [2],
    )


def test_out_of_range_values_and_truncated_lines_are_skipped_and_counted(read_capture):
    lines = make_trace(10, late=()).splitlines()
    lines[2] = "1,17500,5"
    lines[4] = f"3,{START_S},1e30"
    lines[6] = f"5.5,{START_S},5"
    lines[8] = "7,175000"
    result = read_capture("\n".join(lines))
    assert result.packets.sequence.tolist() == [0, 2, 4, 6, 8, 9]
    assert result.context.skipped == {"impossible value": 3, "malformed": 1}


def test_negative_delay_is_clock_offset_if_one_way_and_invalid_if_round_trip(read_capture):
    one_way = read_capture("time_s,delay_ms\n0.1,-3\n0.2,-1\n0.3,2\n")
    assert (get_approx_delays_ms(one_way), one_way.context.clock_offset_s) == ([-3, -1, 2], -0.003)
    assert "Clock offset" in one_way.context.notes["clock"]
    assert read_capture("time_s,rtt_ms\n0.1,-3\n0.3,2\n").context.skipped == {"impossible value": 1}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("time,value\n0.1,2\n", "no column contains the delay.*'time', 'value'"),
        ("seq,delay_ms\n1,2\n", "no column contains the send time"),
        ("time_s,delay\n0.1,2\n", "'delay' names no unit"),
        (
            "sent_s,received_s,delay_ms\n0.5,20.5,20\n10.5,30.5,20\n",
            "declared in ms, but the timestamps imply s",
        ),
        ("time,delay_ms,direction\n0.1,2,north\n", "direction 'north' is unknown"),
        (
            "ue,seq,time_s,delay_ms\n" + "".join(f"{'ab'[n % 2]},{n},{n}.5,2\n" for n in range(9)),
            "counts across devices",
        ),
        (
            "line,seq,time_s,delay_ms\n" + "".join(f"{'ab'[n % 2]},{n // 2},{n}.5,2\n" for n in range(9)),
            "indicates mixed flows.*'line'",
        ),
        ('{"end": {"streams": [1]}}', "neither srsRAN"),
    ],
)
def test_ambiguous_file_raises_specific_error(read_capture, text, message):
    with pytest.raises(InputError, match=message):
        read_capture(text)


def test_external_sort_orders_and_deduplicates_rows(read_capture, monkeypatch):
    monkeypatch.setattr(files, "BLOCK_BYTES", 4096)
    for name, value in {
        "RUN_BYTES": 15_000,
        "INDEX_STRIDE_ROWS": 16,
        "WINDOW_INDEX_ENTRIES": 8,
        "IN_MEMORY_BYTES": 1000,
    }.items():
        monkeypatch.setattr(ordering, name, value)
    rows = [f"{device},{n},{START_S + n // 2},{n % 50}\n" for device in "abc" for n in range(1000)]
    rows += [*rows[::7], f"a,0,{START_S},99\n"]  # For a duplicate packet, the earliest arrival is kept.
    Random(0).shuffle(rows)
    result = read_capture("device,seq,sent,delay_ms\n" + "".join(rows))
    assert (np.diff(result.packets.sent_s) >= 0).all()
    assert sorted(zip(result.row_labels, result.packets.sequence, strict=True)) == [
        (d, n) for d in "abc" for n in range(1000)
    ]
    assert get_approx_delays_ms(result) == (result.packets.sequence % 50).tolist()
    assert (result.context.records, result.context.skipped) == (3000, {"repeated": len(rows) - 3000})


@pytest.mark.parametrize(
    ("text", "settings", "expected_s"),
    [
        ("sent,delay_ms\n0.5,4\n0.51,4\n0.52,4\n", {}, 0.5),
        ("sent,received\n0.5,0.504\n10.5,10.504\n", {}, 0.5),
        ("sent,received,delay_ms\n0.5,4.5,4\n10.5,14.5,4\n", {}, 0.0005),
        ("sent,delay_ms\n0.5,4\n10.5,4\n20.5,4\n", {"period_s": 0.01}, 0.0005),
        ("sent,delay_ms\n0.5,4\n10.5,4\n20.5,4\n", {"period_s": 10}, 0.5),
    ],
)
def test_values_decide_the_unit_of_fractional_times(read_capture, text, settings, expected_s):
    packets = read_capture(text, **settings).packets
    assert (packets.sent_s[0], packets.delay_s[0]) == pytest.approx((expected_s, 0.004))


@pytest.mark.parametrize(
    "text",
    ["sent,received\n0.5,4.5\n10.5,14.5\n", "device,sent,delay_ms\na,0.5,4\nb,0.51,4\nc,0.52,4\na,10.5,4\n"],
)
def test_fractional_times_that_fit_several_units_are_refused(read_capture, text):
    with pytest.raises(InputError, match=r"fit several.*--time-unit"):
        read_capture(text)
