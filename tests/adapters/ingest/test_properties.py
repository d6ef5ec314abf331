"""Property-based tests that apply to every parser."""

import gzip
import json
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tests.adapters.parsers.test_scope import HEADER
from tests.support.captures import (
    START_S,
    make_cells_frame,
    make_legacy_frame,
    make_oai_block,
    make_oai_ue_lines,
    make_ue_metrics,
    read_capture_file,
)

from airtakt.adapters.ingest import files
from airtakt.core.errors import InputError

reduced_examples = settings(max_examples=max(settings().max_examples // 4, 25))


def make_irtt_trip(number, value):
    sent = {"client": {"send": {"wall": (START_S + number) * 10**9}}}
    return json.dumps(
        {"seqno": number, "timestamps": sent, "delay": dict.fromkeys(("rtt", "send"), value * 1e6)}
    )


@dataclass
class CaptureFormat:
    """Builds a capture.

    `make_record(n, value)` has time n seconds and measures a delay (ms) or uplink SINR.
    """

    make_record: Any
    header: str = ""
    separator: str = "\n"
    footer: str = "\n"
    has_timestamps: bool = True

    def build_content(self, records):
        return (self.header + self.separator.join(records) + self.footer).encode()

    def make_records(self, values):
        return [self.make_record(number, value) for number, value in enumerate(values)]


FORMATS = {
    "csv": CaptureFormat(lambda n, value: f"{n},{START_S + n},{value},end", "seq,sent,delay_ms,note\n"),
    "european csv": CaptureFormat(
        lambda n, value: f"15.06.2025 15:07:{n:02},0;" + f"{value:.2f};end".replace(".", ","),
        "Line 3\r\nTime;Delay (ms);Note\r\n",
        "\r\n",
    ),
    "ping": CaptureFormat(
        lambda n, value: f"[{START_S + n}.5] 64 bytes from a: icmp_seq={n + 1} time={value} ms"
    ),
    "irtt": CaptureFormat(make_irtt_trip, '{"round_trips": [', ", ", "]}"),
    "nlmt": CaptureFormat(make_irtt_trip, '{"oneway_trips":[', ",", '],"packet_length":100}'),
    "srsran 24": CaptureFormat(
        lambda n, value: make_legacy_frame(n, make_ue_metrics(pusch_snr_db=value), indent=1), separator=""
    ),
    "ocudu": CaptureFormat(lambda n, value: make_cells_frame(n, make_ue_metrics(pusch_snr_db=value))),
    "scope": CaptureFormat(
        lambda n, value: f"{START_S + n}000,101,70,,1,9,0,1,4,0,8,,1,3,2,1,{value},5", HEADER
    ),
    "oai": CaptureFormat(
        lambda n, value: make_oai_block(n * 128 % 1024, make_oai_ue_lines(n + 1, snr_db=value)),
        has_timestamps=False,
    ),
    "nrMAC_stats": CaptureFormat(
        lambda n, value: make_oai_ue_lines(n + 1, snr_db=value), has_timestamps=False
    ),
}
for_each_format = pytest.mark.parametrize("capture_format", FORMATS.values(), ids=FORMATS)
measurements = st.lists(st.integers(1, 200).map(lambda quarters: quarters / 4), min_size=6, max_size=15)


@pytest.fixture(scope="module")
def parse_measurements(tmp_path_factory):
    path = tmp_path_factory.mktemp("generated") / "capture"

    def parse_content(content):
        path.write_bytes(content)
        result = read_capture_file(path)
        values = np.append(result.packets.delay_s * 1e3, result.uplink.sinr_db)
        return values[~np.isnan(values)].round(4).tolist(), result.context

    return parse_content


@for_each_format
@reduced_examples
@given(measurements, st.integers(450, 2000), st.booleans())
def test_values_round_trip_for_any_block_size(
    parse_measurements, capture_format, values, block_bytes, is_compressed
):
    content = capture_format.build_content(capture_format.make_records(values))
    with patch.object(files, "BLOCK_BYTES", block_bytes):
        actual, context = parse_measurements(gzip.compress(content) if is_compressed else content)
    assert (actual, context.records, context.skipped) == (values, len(values), {})


@for_each_format
@reduced_examples
@given(measurements, st.randoms(use_true_random=True))
def test_result_is_invariant_to_duplicates_and_order(parse_measurements, capture_format, values, random):
    records = [
        record for record in capture_format.make_records(values) for _ in range(random.choice([1, 1, 2, 3]))
    ]
    if capture_format.has_timestamps:  # Without timestamps, record order determines the time.
        random.shuffle(records)
    actual, context = parse_measurements(capture_format.build_content(records))
    assert (actual, context.skipped["repeated"]) == (values, len(records) - len(values))


@for_each_format
@reduced_examples
@given(measurements, st.data())
def test_truncated_record_does_not_affect_other_records(parse_measurements, capture_format, values, data):
    records, index = capture_format.make_records(values), data.draw(st.integers(1, len(values) - 1))
    records[index] = records[index][: data.draw(st.integers(1, len(records[index]) - 1))]
    assert parse_measurements(capture_format.build_content(records))[0] in (
        values,
        values[:index] + values[index + 1 :],
    )


NOISE = [b"", b"\n", b"\r", b'"', b",", b";", b" ", b"{", b"}", b"[", b"-", b".", b":", b"/", b"\0", b"\xff"]
NOISE += [b"9" * 30, b"1e999", b"nan", b"null", b"true", b"[]", b"{}", b'"x"', b"0"]


@for_each_format
@settings(max_examples=2 * reduced_examples.max_examples)
@given(
    st.lists(st.tuples(st.floats(0, 1), st.integers(0, 12), st.sampled_from(NOISE)), min_size=1, max_size=6)
)
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_corrupt_input_yields_records_or_input_error(parse_measurements, capture_format, edits):
    content = bytearray(capture_format.build_content(capture_format.make_records([5.5, 6.5, 7.5, 8.5])))
    for fraction, length, noise in edits:
        index = int(fraction * 7919 * len(content)) % len(content)
        content[index : index + length] = noise
    with suppress(InputError):
        assert parse_measurements(bytes(content))[1].records >= 1
