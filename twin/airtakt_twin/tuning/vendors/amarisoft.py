"""Amarisoft's NR cell keys (the `lteenb` manual of 2025-12-12, sections 8.7.4 to 8.7.7)."""

import json
from typing import Any

from airtakt_twin.scenario.ran import DB_PER_CQI
from airtakt_twin.tuning.changes import MCS_TABLE_NAMES, ChangeSet, get_link_values

OTHER_BWP_ID, URLLC_BWP_ID = 1, 2
_PREFIXES, _CHANNELS = ("ul", "dl"), ("pusch", "pdsch")


def format_settings(changes: ChangeSet) -> str:
    """Return the members of `nr_cell_default` and of each entry of `nr_cell_list`, as JSON."""
    common = {
        channel: _encode_link(changes.get_link_changes(direction), direction)
        for direction, channel in enumerate(_CHANNELS)
    }
    if changes.power_step_db:
        common["pusch"]["p0_nominal_with_grant"] = changes.p0_dbm
    carrier = changes.after.carrier
    if changes.has_new_tdd_pattern:
        common["tdd_ul_dl_config"] = {
            "pattern1": {
                "period": round(len(carrier.tdd_pattern) * carrier.slot_s * 1e3, 3),
                "dl_slots": carrier.tdd_pattern.count("D"),
                "ul_slots": carrier.tdd_pattern.count("U"),
            }
        }
    objects = {"nr_cell_default": {name: keys for name, keys in common.items() if keys}}
    if changes.has_new_ranges or changes.has_urllc_bandwidth_part:
        for cell, label in enumerate(changes.cell_labels):
            objects[f"the nr_cell_list entry of {label}"] = _encode_bandwidth_parts(changes, cell)
    return "\n".join(
        f"/* In {title} */\n" + "".join(f'"{key}": {json.dumps(value)},\n' for key, value in members.items())
        for title, members in objects.items()
        if members
    )


def list_notes(changes: ChangeSet) -> list[str]:
    """Return what applying the settings needs, and what is unverified."""
    notes = [
        "Merge these members into the existing objects, and restart the gNB, which disconnects its devices. "
        "Only pusch.max_mcs can change at run time, with `config_set`.",
        "Unverified: the gNB's link adaptation and grant position, which the twin infers from the manual.",
    ]
    if changes.has_new_ranges:
        notes.append("Unverified: bandwidth parts that exclude the SSB, which not every device supports.")
    if changes.has_urllc_bandwidth_part:
        notes.append(
            f"After each attach or handover, move every URLLC device to bandwidth part {URLLC_BWP_ID} "
            "with the `dci_bwp_switch` message; in FDD it needs a non-zero pdsch.bwp_switch_k0. "
            "Unverified: one bandwidth part per class."
        )
    return notes


def _encode_link(values: dict[str, Any], direction: int) -> dict[str, Any]:
    """Return the keys of `pusch` or `pdsch` for the cell-wide `LinkSettings` fields in `values`."""
    keys: dict[str, Any] = {}
    loop = "cqi_adapt" if direction else "ul_snr_adapt"
    for name, value in values.items():
        match name:
            case "mcs_table":
                keys[name] = MCS_TABLE_NAMES[value]
            case "max_rank" if direction:
                keys["n_layer"] = value % 2  # 0 follows the CSI reports.
            case "max_rank" | "max_mcs":
                keys[name] = value
            case "target_bler":
                keys[f"{loop}_fer"] = value
            case "outer_loop_limit_db":
                keys[f"{loop}_amp"] = round(value / (DB_PER_CQI if direction else 1), 1)
    return keys


def _encode_bandwidth_parts(changes: ChangeSet, cell: int) -> dict[str, Any]:
    members: dict[str, Any] = {}
    for direction, (prefix, channel) in enumerate(zip(_PREFIXES, _CHANNELS, strict=True)):
        urllc_ranges, other_ranges = changes.get_ranges(direction)
        parts: list[dict[str, Any]] = [
            {"bwp_id": bwp_id, f"{prefix}_bwp_rb_start": first, f"{prefix}_bwp_l_crb": end - first}
            for bwp_id, (first, end) in (
                (OTHER_BWP_ID, other_ranges[cell]),
                (URLLC_BWP_ID, urllc_ranges[cell]),
            )
        ]
        values = get_link_values(changes.after, direction).items()
        if own := {key.removeprefix("urllc_"): value for key, value in values if key.startswith("urllc_")}:
            parts[1][channel] = _encode_link(own, direction)
        members[f"first_active_{prefix}_bwp_id"] = OTHER_BWP_ID
        members[f"{prefix}_bwp"] = parts[: 1 + changes.has_urllc_bandwidth_part]
    return members
