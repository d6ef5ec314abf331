"""Status columns and words in place of a delay, in a packet CSV."""

from math import nan

import pytest

from airtakt.core.errors import InputError


def make_csv(header, *cells):
    return f"time_s,rtt_ms,{header}\n" + "".join(f"{number},{row}\n" for number, row in enumerate(cells))


@pytest.mark.parametrize(
    ("header", "cells", "settings"),
    [
        ("status", ("12,Success", "0,TimedOut", "14,Success"), {}),
        ("Status", ("12,Success", "0,DestinationHostUnreachable", "14,Success"), {}),
        ("result", ("12,ok", "1000,error", "14,late"), {}),
        ("status", ("12,Erfolg", "0,Zeitfehler", "14,Erfolg"), {}),
        ("status", ("12,0", ",1", "14,0"), {}),
        ("status", ("12,1", "0,0", "14,1"), {}),
        ("status", ("12,200", "1000,504", "14,204"), {"lost_values": ["504"]}),
        ("lost", ("12,FALSCH", "99,WAHR", "14,FALSCH"), {}),
        ("error", ("12,", "99,connection refused", "14,"), {}),
        ("reachable", ("12,True", "0,False", "14,True"), {}),
        ("state", ("12,up", "0,down", "14,up"), {}),
        ("Ergebnis", ("12,ok", "1000,timeout", "14,ok"), {}),
        ("lost,status", ("12,0,ok", "0,0,timeout", "14,0,ok"), {}),
        ("packet_loss", ("12,0%", "0,100%", "14,0%"), {}),
        ("error_code", ("12,0", "0,11010", "14,0"), {}),
        ("state", ("<12,1", ">1000,0", "14,0"), {}),
        ("timeout", ("12,1000", "timed out,1000", "14,1000"), {}),
        ("note", ("12,", "Request timed out.,", "14,"), {}),
        ("note", ("12,", "*,", "14,"), {}),
        ("note", ("12,", "inf,", "14,"), {}),
        ("note", ("12,", "perdu,", "14,"), {"lost_values": ["Perdu"]}),
        ("battery", ("12,failed", "0.00,ok", "14,ok"), {"lost_values": ["0"]}),
        ("note", ("12,", "9999,", "14,"), {"lost_values": ["9999"]}),
    ],
)
def test_loss_is_read_where_header_or_values_decide_it(read_capture, header, cells, settings):
    result = read_capture(make_csv(header, *cells), **settings)
    assert result.packets.delay_s == pytest.approx([0.012, nan, 0.014], nan_ok=True)
    assert result.context.skipped == {}


@pytest.mark.parametrize(
    ("header", "cells", "value"),
    [
        ("status", ("12,ok", "1000,degraded", "14,ok"), "degraded"),
        ("status", ("12,0", "1000,1", "14,0"), "0"),
        ("note", ("12,", "perdu,", "14,"), "perdu"),
    ],
)
def test_undecidable_value_is_refused_by_name(read_capture, header, cells, value):
    with pytest.raises(InputError, match=f"'{value}'.*--lost-value"):
        read_capture(make_csv(header, *cells))


def test_lost_value_option_reaches_the_parser(write, airtakt):
    path = write(make_csv("status", "12,0", "1000,1", "14,0"))
    assert airtakt("inspect", path, "--lost-value", "1")["devices"][0]["flows"][0]["lost"] == 1


def test_mostly_lost_trace_is_read(read_capture):
    assert len(read_capture(make_csv("note", "12,", *["unreachable,"] * 5)).packets) == 6


def test_varying_target_column_separates_devices(read_capture):
    text = make_csv("source,target", "12,pc,a", "13,pc,b", "14,pc,a")
    assert read_capture(text).row_labels == ["a", "b", "a"]
    with pytest.raises(InputError, match="column 'target' has several"):
        read_capture(text, device="robot")


def test_zero_round_trip_without_status_gets_a_note(read_capture):
    assert "--lost-value 0" in read_capture(make_csv("note", "12,", "0,")).context.notes["zero"]
