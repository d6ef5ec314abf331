import gzip
from datetime import UTC, datetime, timedelta, timezone

import numpy as np
import pytest
from tests.support.captures import START_S

from airtakt.core.errors import InputError

DELAYS_MS = [12.5, 7.25, 1234.5, 9.0]
SENT_S = START_S + np.arange(4) * 0.25
ROWS = [(str(n), f"{SENT_S[n]:.2f}", str(DELAYS_MS[n])) for n in range(4)]


def make_csv(separator=",", header=("seq", "sent", "delay_ms"), rows=ROWS, end="\n", cell=str):
    return "".join(separator.join(line) + end for line in [header, *([*map(cell, row)] for row in rows)])


def to_decimal_comma(cell):
    return cell.replace(".", ",")


def format_row_times(format_time):
    return [(n, format_time(datetime.fromtimestamp(float(sent), UTC)), delay) for n, sent, delay in ROWS]


CSV_VARIANTS = {
    "plain": make_csv(),
    "semicolons": make_csv(";"),
    "decimal commas": make_csv(";", cell=to_decimal_comma),
    "quoted decimal commas": make_csv(cell=lambda cell: f'"{to_decimal_comma(cell)}"'),
    "tabs and decimal commas": make_csv("\t", cell=to_decimal_comma),
    "spaces and decimal commas": make_csv(" ", cell=to_decimal_comma),
    "aligned": make_csv("   ", cell=lambda cell: cell.rjust(14)),
    "pipes": make_csv(" | "),
    "thousands": make_csv(";", cell=to_decimal_comma).replace("1234,5", "1.234,5"),
    "byte-order mark": "\ufeff" + make_csv(),
    "CRLF": make_csv(end="\r\n"),
    "CR": make_csv(end="\r"),
    "no final newline": make_csv().rstrip(),
    "title rows": "Line 3, press shop\nExported;2025-06-15;\n\n" + make_csv(";"),
    "title containing PING": "PING test\n" + make_csv(),
    "padded title": "Latency,,\n,,\n" + make_csv(),
    "blank rows": make_csv(end="\n\n,,\n"),
    "trailing separators": make_csv(end=",\n"),
    "commented header": "# " + make_csv(),
    "capitals": make_csv(header=("SEQ", " Sent ", "Delay [MS]")),
    "camel case": make_csv(header=("seqNo", "sendTime", "latencyMs")),
    "units row": make_csv(header=("seq", "sent", "delay"), rows=[("-", "s", "ms"), *ROWS]),
    "units in cells": make_csv(header=("seq", "sent", "delay"), rows=[(n, s, f"{d} ms") for n, s, d in ROWS]),
    "units in a space-separated header": make_csv(" ", header=("seq", "sent (s)", "delay (ms)")),
    "more columns than header names": make_csv(" ", rows=[(*row, "3.1", "4.1") for row in ROWS]),
    "full-width digits": make_csv().replace("7.25", "\uff17.25"),
    "Latin-1": ("Prüfstand\n" + make_csv()).encode("latin-1"),
    "UTF-16": make_csv(end="\r\n").encode("utf-16"),
    "quoted line break": make_csv(
        header=("seq", "sent", "delay_ms", "note"), rows=[(*row, '"door\n\n""A"", open"') for row in ROWS]
    ),
    "date and time columns": make_csv(
        header=("seq", "Date", "Time", "delay_ms"),
        rows=format_row_times(lambda t: f"{t:%d.%m.%Y,%H:%M:%S.%f}"),
    ),
    "gzip": gzip.compress(make_csv().encode(), mtime=0),
    "epoch ms": make_csv(rows=format_row_times(lambda t: f"{t.timestamp() * 1e3:.0f}")),
    "epoch ns": make_csv(rows=format_row_times(lambda t: f"{t.timestamp() * 1e3:.0f}000000")),
    "ISO": make_csv(rows=format_row_times(lambda t: f"{t:%Y-%m-%d %H:%M:%S.%f}")),
    "ISO with zone": make_csv(
        rows=format_row_times(lambda t: t.astimezone(timezone(timedelta(hours=2))).isoformat())
    ),
    "dotted date": make_csv(";", rows=format_row_times(lambda t: f"{t:%d.%m.%Y %H:%M:%S,%f}")),
    "American date": make_csv(rows=format_row_times(lambda t: f"{t:%m/%d/%Y %I:%M:%S.%f %p}")),
    "month by name": make_csv(rows=format_row_times(lambda t: f'"{t:%b %d, %Y %H:%M:%S.%f} UTC"')),
}


@pytest.mark.parametrize("variant", CSV_VARIANTS)
def test_all_csv_variants_parse_identically(read_capture, variant):
    result = read_capture(CSV_VARIANTS[variant])
    assert result.packets.sequence.tolist() == [0, 1, 2, 3]
    assert result.packets.sent_s == pytest.approx(SENT_S, abs=1e-6, rel=0)
    assert result.packets.delay_s * 1e3 == pytest.approx(DELAYS_MS)
    assert not result.context.skipped


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "empty"),
        ("seq,sent,delay_ms\n", "no row of numbers"),
        (make_csv().encode("utf-16-le"), "UTF-16 without a byte-order mark"),
        ("sent,delay_ms\n03/04/2025 10:00:00,5\n03/04/2025 10:00:01,5\n", "day or its month first"),
        ("sent,delay_ms\n10:00:00.1,5\n10:00:00.2,5\n", "with their date"),
        ("sent\tdelay_ms\n1750000000\t1,234\n1750000001\t2,345\n", "decimals or thousands"),
        ("sent,delay_ms\n10,5\n20,5\n", "names no unit"),
        ("sent,delay_ms\n45730.5451,5\n45730.5452,5\n", "spreadsheet days"),
        (make_csv(cell=to_decimal_comma), "3 columns but the rows have 5"),
        ("sent,delay\n0.1,950us\n0.2,1.2ms\n", "mixes ms and us"),
        ("sent,delay_ms,delay_ms\n0.1,5,6\n0.2,5,6\n", "two columns are named"),
        ("sent,delay_ms\n0.1,slow\n0.2,slow\n", "non-numeric 'slow'"),
        ("sent_s,delay_ms\n0.1,1e30\n", "impossible value of: delay"),
        (b"PK\x03\x04" + bytes(99), "workbook"),
        ("seq=0 rtt=3.2ms rd=54.3µs sd=3.14ms\n", "option -o"),
        (" pci rnti | cqi  ri\n   1 4601 |  15   1\n", "console table"),
        ('{"cell_list": [{"cell_container": {"ue_list": []}}]}', "srsRAN 4G"),
        ('{"timestamp": 1750000000, "delay_ms": 5}\n', "neither srsRAN"),
        (gzip.compress(make_csv().encode(), mtime=0)[:-8] + b"12345678", "gzip data is corrupt"),
    ],
)
def test_invalid_or_ambiguous_input_raises_specific_error(read_capture, text, message):
    with pytest.raises(InputError, match=message):
        read_capture(text)


def test_unclosed_quote_skips_only_its_row(read_capture):
    result = read_capture(make_csv().replace("\n1,", '\n"1,'))
    assert result.packets.sequence.tolist() == [0, 2, 3]
    assert result.context.skipped == {"malformed": 1}


def test_truncated_gzip_is_read_up_to_truncation(read_capture):
    rows = [(str(n), f"{START_S + n}", f"{n * 7919 % 1000}.5") for n in range(5000)]
    compressed = gzip.compress(make_csv(rows=rows).encode(), mtime=0)
    result = read_capture(compressed[: len(compressed) // 2])
    packet_count = len(result.packets)
    assert 2000 < packet_count < 3000
    assert result.packets.delay_s * 1e3 == pytest.approx([float(row[2]) for row in rows[:packet_count]])
    assert result.context.skipped == {"malformed": 1}


def test_data_row_above_the_header_is_counted(read_capture):
    assert read_capture("9,1750000009.0,5\n" + make_csv()).context.skipped == {"malformed": 1}
