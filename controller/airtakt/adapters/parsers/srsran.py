"""Parses the JSON metrics of srsRAN Project (23.10 and later) and OCUDU.

Up to 25.04, a frame is one cell's report, each UE is wrapped in `ue_container`, and unmeasured values are 0.
From 25.10, a frame contains `cells`, and unmeasured values are absent or -1.
"""

import re
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from math import isnan
from typing import Any

import numpy as np

from airtakt.adapters.parsers.collisions import LabelCollisionDetector
from airtakt.adapters.parsers.context import MALFORMED, ParseContext, ParsedTables
from airtakt.adapters.parsers.json_objects import iter_json_objects, to_floats
from airtakt.adapters.parsers.reports import build_radio_table, mask_unmeasured, register_rnti_labels
from airtakt.adapters.settings import SourceSettings
from airtakt.core.arrays import Floats, fill_nan
from airtakt.core.errors import InputError
from airtakt.core.telemetry import MAX_TIME_S, CellLoad, Direction, Radio

DEFAULT_PERIOD_S = 1.0

NO_SNR_DB = -99.89
"""Minus infinity is written as -99.9."""
MAX_DEPTH = 4
MAX_KNOWN_UES = 30_000

# A brace at the start of a line or after another object, or one before a frame's first key.
_FRAME_START = re.compile(
    rb'\{(?:(?<=[\n}]\{)(?!\s*"ue_container")|(?<=\} \{)|(?<!":\{)(?<!": \{)(?=\s*"(?:timestamp|cells)"))'
)
_UE_METRIC_KEYS = ("dl_brate", "ul_brate", "dl_nof_ok", "ul_nof_ok", "cqi", "pusch_snr_db")
# Only a TDD cell reports these, so an FDD cell has no load.
_PRB_KEYS = {
    Direction.UPLINK: "pusch_prbs_used_per_tdd_slot_idx",
    Direction.DOWNLINK: "pdsch_prbs_used_per_tdd_slot_idx",
}


def parse_blocks(
    blocks: Iterable[bytes], settings: SourceSettings, context: ParseContext
) -> Iterator[ParsedTables]:
    """Yield the radio and cell load rows of each block, counting malformed frames in `context`."""
    known_ues: set[tuple[Any, Any]] = set()
    collisions = LabelCollisionDetector()
    # The receiver script in srsRAN's manual prints frames as Python dicts, with single quotes.
    for frames in iter_json_objects((block.replace(b"'", b'"') for block in blocks), _FRAME_START, context):
        ues: list[dict[str, Any]] = []
        ue_metadata: list[tuple[float, Any, bool]] = []
        loads: list[tuple[float, Any, int, float]] = []
        for frame in frames:
            if "error" in frame:
                context.notes["error"] = f"The gNB rejected a command: {str(frame['error'])[:200]!r}."
            if "cmd" in frame:
                continue
            try:
                cells = list(_iter_cells(frame, None, MAX_DEPTH))
                for cell, timestamp in cells:
                    _add_cell(
                        cell,
                        time_s := _parse_timestamp_s(timestamp),
                        settings.cell or 0,
                        ues,
                        ue_metadata,
                        loads,
                    )
                    context.last_report_time_s = time_s
                    if settings.scheme == "udp":  # There is no connection whose loss would show a restart.
                        context.has_ran_restarted |= _detect_rnti_reuse(cell, known_ues)
                if not cells and isnan(context.last_report_time_s):
                    context.last_report_time_s = _parse_timestamp_s(frame["timestamp"])
            except (AttributeError, KeyError, TypeError, ValueError, OverflowError):
                context.skip(MALFORMED)
                context.notes[MALFORMED] = (
                    "Some JSON is not from srsRAN or OCUDU, whose frames have an ISO 8601 or epoch "
                    "`timestamp` and per-UE metrics such as `dl_brate`."
                )
        radios = [_build_radio(ues, ue_metadata, context)] if ues else []
        if radios and not settings.is_live:
            collisions.add_reports(radios[0])
        yield [*radios, *([_build_cell_load(loads, context)] if loads else [])]
    if (device := collisions.find_shared_device()) is not None:
        raise InputError(
            f"several gNBs report {context.labels[device]} without naming themselves; save each gNB's "
            "metrics to its own file, or give the cells different PCIs"
        )


def _iter_cells(node: dict[str, Any], timestamp: Any, depth: int) -> Iterator[tuple[dict[str, Any], Any]]:
    """Yield each cell's report and timestamp, searching `depth` levels of a logger's wrapper objects."""
    timestamp = node.get("timestamp", timestamp)
    if "ue_list" in node or "cell_metrics" in node:
        yield node, timestamp
    elif depth:
        for child in node.get("cells") or node.values():
            if isinstance(child, dict):
                yield from _iter_cells(child, timestamp, depth - 1)


def _detect_rnti_reuse(cell: dict[str, Any], known_ues: set[tuple[Any, Any]]) -> bool:
    """Return whether `cell` creates a UE with a (PCI, RNTI) in `known_ues`, and update that set."""
    events = (entry.get("cell_events", entry) for entry in cell.get("event_list") or ())
    created_rntis = {event.get("rnti") for event in events if event.get("event_type") == "ue_create"}
    ues = (entry.get("ue_container", entry) for entry in cell.get("ue_list") or ())
    keys = {(ue.get("pci"), ue.get("rnti")) for ue in ues}
    is_reused = any(rnti in created_rntis for _, rnti in keys & known_ues)
    if is_reused or len(known_ues) > MAX_KNOWN_UES:
        known_ues.clear()
    known_ues |= keys
    return is_reused


def _parse_timestamp_s(timestamp: str | float) -> float:
    if isinstance(timestamp, str) and not timestamp.replace(".", "").isdecimal():
        parsed = datetime.fromisoformat(timestamp)
        return parsed.replace(tzinfo=parsed.tzinfo or UTC).timestamp()
    # A logger's timestamp may be in milliseconds.
    time_s = float(timestamp) / (1e3 if float(timestamp) > MAX_TIME_S else 1)
    if not 0 <= time_s <= MAX_TIME_S:
        raise ValueError(timestamp)
    return time_s


def _add_cell(
    cell: dict[str, Any],
    time_s: float,
    default_pci: int,
    ues: list[dict[str, Any]],
    ue_metadata: list[tuple[float, Any, bool]],
    loads: list[tuple[float, Any, int, float]],
) -> None:
    metrics, entries = cell.get("cell_metrics") or {}, cell.get("ue_list") or []
    cell_ues = [dict(entry.get("ue_container", entry)) for entry in entries]
    if any(ue.keys().isdisjoint(_UE_METRIC_KEYS) for ue in cell_ues):
        raise ValueError("a UE has no metrics")
    pci = metrics.get("pci", cell_ues[0].get("pci", default_pci) if cell_ues else default_pci)
    ue_metadata += [(time_s, pci, bool(entries) and "ue_container" in entries[0])] * len(cell_ues)
    ues += cell_ues
    for direction, key in _PRB_KEYS.items():
        if prbs_by_slot := metrics.get(key):
            loads.append((time_s, pci, direction, sum(map(float, prbs_by_slot)) / len(prbs_by_slot)))


def _build_radio(
    ues: list[dict[str, Any]], ue_metadata: list[tuple[float, Any, bool]], context: ParseContext
) -> Radio:
    def get_field(key: str) -> Floats:
        return to_floats([ue.get(key) for ue in ues])

    def build_link_columns(prefix: str, buffer_key: str) -> dict[str, Floats]:
        errors = get_field(f"{prefix}_nof_nok")
        blocks = get_field(f"{prefix}_nof_ok") + errors
        return {
            "blocks": blocks,
            "block_errors": errors,
            "mcs": mask_unmeasured(blocks != 0, get_field(f"{prefix}_mcs")),
            "throughput_bps": get_field(f"{prefix}_brate"),
            "buffer_bytes": get_field(buffer_key),
        }

    end_s, cell_pci, zero_is_missing = (to_floats(values) for values in zip(*ue_metadata, strict=True))
    uplink, downlink = build_link_columns("ul", "bsr"), build_link_columns("dl", "dl_bs")
    snr_db, cqi = get_field("pusch_snr_db"), get_field("cqi")
    cqi = mask_unmeasured((cqi != -1) & ((cqi != 0) | (zero_is_missing == 0)), cqi)
    # Without a CSI report, the rank is written as 0 or 1.
    ul_rank, dl_rank = get_field("ul_ri"), fill_nan(get_field("dl_ri"), get_field("ri"))
    uplink |= {
        "sinr_db": mask_unmeasured((snr_db != 0) & (snr_db > NO_SNR_DB), snr_db),
        "samples": uplink["blocks"],
        "rank": mask_unmeasured((ul_rank != 0) & (uplink["blocks"] != 0), ul_rank),
    }
    downlink |= {"cqi": cqi, "rank": mask_unmeasured((dl_rank != 0) & ~np.isnan(cqi), dl_rank)}
    pci = fill_nan(get_field("pci"), cell_pci)
    shared = {"cell": pci, "end_s": end_s, "interval_s": np.full(len(ues), DEFAULT_PERIOD_S)}
    return build_radio_table(
        context, {"device": register_rnti_labels(pci, get_field("rnti"), context), **shared}, uplink, downlink
    )


def _build_cell_load(loads: list[tuple[float, Any, int, float]], context: ParseContext) -> CellLoad:
    names = ("end_s", "cell", "direction", "used_prbs")
    columns = {name: to_floats(values) for name, values in zip(names, zip(*loads, strict=True), strict=True)}
    return context.build_table(CellLoad, columns | {"interval_s": np.full(len(loads), DEFAULT_PERIOD_S)})
