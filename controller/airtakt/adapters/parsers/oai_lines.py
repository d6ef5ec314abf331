"""Groups OpenAirInterface MAC statistics lines into reports, by keywords that are stable across releases."""

import re
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from airtakt.core.arrays import Bools, Floats, Ints, find_run_starts

_NUMBER = r"-?\d{1,20}(?:\.\d+)?"
_MCS = r"MCS (?:\(\d\) )?(?P<{}_mcs>\d+)"
_ROUNDS = r"sch_rounds (?P<{0}_first>\d+)(?P<{0}_rounds>(?:/\d+)*),"
# Excludes other gNB messages that contain an RNTI.
_HEADER = r"UE RNTI [0-9a-f]{4} (?:\(\d|PH |(?:PCI \d+ CellID \d+ )?CU-UE-ID .*(?:-sync|PH )|\S*-sync)"

# Value patterns for each line type, keyed by its keyword. `#` is a placeholder for a number.
_PATTERNS = {
    "UE RNTI ": (
        r"CU-UE-ID (?P<ran_ue_id>\d{1,9}) ",
        r"RSRP (?P<rsrp_dbm>#) \((?P<rsrp_count>#) meas",
        r"SINR (?P<sinr_db>#) \((?P<sinr_count>#) meas",
    ),
    "dlsch_rounds": (_ROUNDS.format("dl"), r"sch_errors (?P<dl_errors>#),", _MCS.format("dl")),
    "ulsch_rounds": (
        *(_ROUNDS.format("ul"), r"sch_errors (?P<ul_errors>#)", _MCS.format("ul")),
        r"SNR (?P<ul_snr_db>#) ",
    ),
    "MAC:": (r"TX +(?P<dl_bytes>#) RX +(?P<ul_bytes>#) bytes",),
    "_total_bytes": (r"dlsch_total_bytes (?P<dl_bytes>#)", r"_received (?P<ul_bytes>#)"),
    "goodput": (
        r"dlsch_rounds.*goodput (?P<dl_mbps>#) M",
        r"ulsch_rounds.*goodput (?P<ul_mbps>#) M",
        r"goodput DL +(?P<dl_mbps>#) UL +(?P<ul_mbps>#) M",
    ),
    "RI ": (r"CQI (?P<cqi>#),? RI (?P<dl_rank>#)", r"UL-RI (?P<ul_rank>#)"),
}


@dataclass(frozen=True)
class OaiReports:
    """One row per UE per block, in input order. NaN means that the report omits the value."""

    frames: list[int]
    """Frame numbers of blocks 1, 2, and so on. Block 0 is the text before the first `Frame.Slot` line."""
    block: Ints
    rnti: Ints
    values: dict[str, Floats]

    def __getitem__(self, name: str) -> Floats:
        return self.values[name] if name in self.values else np.full(len(self.rnti), np.nan)


def normalize_legacy_lines(text: bytes) -> bytes:
    """Replace UE indices (releases up to early 2022) with RNTIs, and rewrite SINR `-3.-5` as `-3.5`."""
    rntis: dict[bytes, bytes] = {}

    def replace_index(match: re.Match[bytes]) -> bytes:
        if match[2]:
            rntis[match[1]] = match[2]
            return b"UE RNTI " + match[2]
        return b"UE %b:" % rntis.get(match[3], match[3])

    if b"UE ID " in text:
        text = re.sub(rb"UE (?:ID (\d+) RNTI (\w{4})(?= \(\d)|(\d{1,3}):)", replace_index, text)
    return re.sub(rb"SINR -?(\d+)\.-", rb"SINR -\1.", text)


def extract_reports(text: bytes, *, has_frame_numbers: bool) -> OaiReports:
    """Parse `text` into reports.

    Without frame numbers (nrMAC_stats.log), each `UE RNTI` line starts a block.
    """
    lines = pc.split_pattern(pa.array([text], pa.binary()), "\n").flatten()
    lines = lines.filter(np.append(True, pc.not_equal(lines[1:], lines[:-1])).astype(bool))
    is_frame = _match_lines(lines, r"Frame\.Slot +\d+\.")
    frames = (
        _extract_groups(lines.filter(is_frame), r"Slot +(?P<frame>\d+)")["frame"]
        .cast(pa.float64())
        .to_numpy()
    )
    is_header = _match_lines(lines, _HEADER)
    block = np.cumsum(is_frame if has_frame_numbers else is_header)

    is_ue_line = is_header | _match_lines(lines, r"UE [0-9a-f]{4}: (?:[^L]|LCID [\d,]+ goodput)")
    lines, block, is_header = lines.filter(is_ue_line), block[is_ue_line], is_header[is_ue_line]
    names = _extract_groups(lines, "UE (?:RNTI )?(?P<rnti>[0-9a-f]{4})[: ]")["rnti"].dictionary_encode()
    rnti = np.array([int(name, 16) for name in names.dictionary.to_pylist()], int)[names.indices.to_numpy()]
    occurrence = _count_report_occurrences(block << 16 | rnti, is_header)
    keys, report_index = np.unique(block << 40 | occurrence << 16 | rnti, return_inverse=True)

    values: dict[str, Floats] = {}

    def store_values(name: str, report_indices: Ints, numbers: Floats) -> None:
        """The first line takes precedence, because an overwritten file may end in stale lines."""
        is_present = ~np.isnan(numbers)
        values.setdefault(name, np.full(len(keys), np.nan))[report_indices[is_present][::-1]] = numbers[
            is_present
        ][::-1]

    for keyword, patterns in _PATTERNS.items():
        if keyword.encode() not in text:
            continue
        is_selected = is_header if keyword == "UE RNTI " else _match_lines(lines, keyword)
        selected_lines, report_indices = lines.filter(is_selected), report_index[is_selected]
        if keyword == "UE RNTI ":
            store_values("has_sync_state", report_indices, 1.0 * _match_lines(selected_lines, "-sync"))
            store_values("out_of_sync", report_indices, 1.0 * _match_lines(selected_lines, "out-of-sync"))
        for pattern in patterns:
            for name, cells in _extract_groups(selected_lines, pattern.replace("#", _NUMBER)).items():
                store_values(
                    name,
                    report_indices,
                    _sum_harq_rounds(cells) if name.endswith("_rounds") else _cast_to_floats(cells),
                )
    return OaiReports((frames % 1024).astype(int).tolist(), keys >> 40, keys & 0xFFFF, values)


def _count_report_occurrences(ue_keys: Ints, is_header: Bools) -> Ints:
    """Return, for each line, the 1-based index of its report among that UE's reports in the block."""
    order = ue_keys.argsort(kind="stable")
    group_starts, header_counts = find_run_starts(ue_keys[order]), np.cumsum(is_header[order])
    preceding_counts: Ints = np.repeat(
        header_counts[group_starts] - is_header[order][group_starts],
        np.diff(group_starts, append=len(ue_keys)),
    )
    occurrence = np.empty_like(ue_keys)
    occurrence[order] = np.maximum(header_counts - preceding_counts, 1)
    return occurrence


def _match_lines(lines: pa.Array, pattern: str) -> Bools:
    return np.asarray(pc.match_substring_regex(lines, pattern).to_numpy(zero_copy_only=False))


def _extract_groups(lines: pa.Array, pattern: str) -> dict[str, pa.Array]:
    match = pc.extract_regex(lines, pattern)
    return {
        field.name: cells.cast(pa.string()) for field, cells in zip(match.type, match.flatten(), strict=True)
    }


def _cast_to_floats(cells: pa.Array) -> Floats:
    return np.asarray(cells.cast(pa.float64()).to_numpy(zero_copy_only=False))


def _sum_harq_rounds(cells: pa.Array) -> Floats:
    """Sum the HARQ round counts: `/212/117/0` gives 329. The number of rounds is a gNB setting."""
    parts = pc.split_pattern(pc.binary_join_element_wise("0", cells, ""), "/")
    total = np.bincount(
        pc.list_parent_indices(parts).to_numpy(), _cast_to_floats(parts.flatten()), len(cells)
    )
    return np.where(cells.is_valid(), total, np.nan)
