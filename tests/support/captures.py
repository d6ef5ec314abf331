"""Builders for small captures in each format, and helpers that parse them."""

import json
import time
from dataclasses import dataclass

from airtakt.adapters.ingest.sources import TelemetrySource
from airtakt.adapters.parsers.context import ParseContext
from airtakt.adapters.settings import SourceSettings
from airtakt.core.telemetry import CellLoad, Packets, Radio

START_S = 1_750_000_000  # 2025-06-15 15:06:40 UTC


@dataclass
class ParsedCapture:
    context: ParseContext
    packets: Packets
    radio: Radio
    cells: CellLoad
    row_labels: list[str]
    """The device label of each row of `packets` or `radio`."""

    @property
    def uplink(self):
        return self.radio.take(self.radio.direction == 0)

    @property
    def downlink(self):
        return self.radio.take(self.radio.direction == 1)


def merge_batches(batches, context):
    tables = [
        table_type.join([getattr(batch, name) for batch in batches])
        for table_type, name in ((Packets, "packets"), (Radio, "radio"), (CellLoad, "cells"))
    ]
    row_labels = [
        batch.names[index] for batch in batches for index in (*batch.packets.device, *batch.radio.device)
    ]
    return ParsedCapture(context, *tables, row_labels)


def read_capture_file(path, **settings):
    source = TelemetrySource(SourceSettings(location=str(path), **settings))
    return merge_batches(list(source.iter_batches()), source.parse_context)


def wait_until(condition, timeout_s=60):
    deadline_s = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline_s, f"condition not met within timeout_s={timeout_s}"
        time.sleep(0.05)
    return value


def make_ue_metrics(**overrides):
    """Return UE metrics with the keys common to all srsRAN releases. A value of `...` omits the key."""
    metrics = {"pci": 1, "rnti": 0x4601, "cqi": 12, "pusch_snr_db": 21.5, "bsr": 40, "dl_bs": 900}
    metrics |= {"dl_mcs": 20, "dl_brate": 5e6, "dl_nof_ok": 90, "dl_nof_nok": 10}
    metrics |= {"ul_mcs": 15, "ul_brate": 2e5, "ul_nof_ok": 48, "ul_nof_nok": 2}
    return {key: value for key, value in (metrics | overrides).items() if value is not ...}


def make_legacy_frame(offset_s, *ues, indent=None, **extra_fields):
    """Return a frame in the layout of srsRAN up to 25.04."""
    frame = {
        "timestamp": START_S + offset_s,
        **extra_fields,
        "ue_list": [{"ue_container": metrics} for metrics in ues],
    }
    return json.dumps(frame, indent=indent)


def make_cells_frame(second, *ues, **cell_metrics):
    """Return a frame in the layout of srsRAN 25.10 and OCUDU."""
    cell = {"cell_metrics": {"pci": 1, **cell_metrics}} | ({"ue_list": list(ues)} if ues else {})
    return json.dumps({"cells": [cell], "timestamp": f"2025-06-15T15:06:{40 + second:06.3f}"})


def make_oai_ue_lines(step, rnti="4a0f", sync="in-sync", snr_db=20.5):
    """Each step adds 100/10 transmissions and 16,000 bytes (downlink), 50/4/1 and 1,600 (uplink)."""
    return (
        f"UE RNTI {rnti} CU-UE-ID 1 {sync} PH 30 dB PCMAX 21 dBm, average RSRP -88 (16 meas)\n"
        f"UE {rnti}: dlsch_rounds {100 * step}/{10 * step}/0/0, dlsch_errors 0, pucch0_DTX 0, "
        "BLER 0.07 MCS (1) 17\n"
        f"UE {rnti}: ulsch_rounds {50 * step}/{4 * step}/{step}/0, ulsch_errors 0, ulsch_DTX 7, BLER 0.01 "
        f"MCS (1) 27 (Qm 8 deltaMCS 0 dB) NPRB 5  SNR {snr_db} dB\n"
        f"UE {rnti}: MAC:    TX {16000 * step:14} RX {1600 * step:14} bytes\n"
        f"UE {rnti}: LCID 1: TX            458 RX           1759 bytes\n"
    )


def make_oai_block(frame, *ues):
    return f"\x1b[0m[NR_MAC]   Frame.Slot {frame}.0\n" + "".join(ues)


def make_trace(packet_count=100, late=(40, 41, 42), device=None):
    """Return a packet CSV with a 10 ms interval and a 5 ms delay; packets in `late` have a 30 ms delay."""
    rows = [f"{n},{START_S + n / 100:.2f},{30 if n in late else 5}" for n in range(packet_count)]
    lines = ["seq,sent,delay_ms", *rows]
    if device:
        lines = [f"{line},{device if number else 'device'}" for number, line in enumerate(lines)]
    return "\n".join(lines) + "\n"


# With a 20 ms delay bound and a 10 ms survival time, `make_trace()` has an outage from 420 to 435 ms, which
# is 5 ms of downtime in 1,010 ms.
TRACE_AVAILABILITY = 1 - 5 / 1010
